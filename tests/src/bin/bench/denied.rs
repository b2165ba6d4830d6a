//! `podpath report` on one client that many nodes deny, each by 10,000 rules of its own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use podpath_lab::{Backend, Cluster, Lab, Pod, Proxy, Scratch, Wiring};
use podpath_tests::load::{knock, paced};
use podpath_tests::pair::plain;

use crate::big_rules::BigRules;
use crate::report::{run, timed};
use crate::table::Table;

const RULES: u32 = 10_000;
const CLOSED: u16 = 7001;
/// The client tries the nodes in turn, so that their flows alternate.
const ROUNDS: u32 = 20;
const FEW: u32 = 6;
const MANY: u32 = 100;

pub fn measure(keep: Option<&Path>, table: &mut Table) -> Result<()> {
    let scratch = Scratch::new()?;
    let time = |nodes: u32| {
        let files = record(nodes, &keep.unwrap_or(scratch.path()).join(format!("denied-{nodes}")))?;
        timed(3, || run("report", &files))
    };
    let ((few, few_mib), (many, many_mib)) = (time(FEW)?, time(MANY)?);
    table.goal(
        &format!("`report`: one client denied by {FEW} nodes with {RULES} rules each"),
        format_args!("{}, {few_mib:.0} MiB", few.show(2, " s")),
        "under 1.5 s",
        few.median() < 1.5,
    );
    let for_each = many.median() / f64::from(MANY) / (few.median() / f64::from(FEW));
    table.goal(
        &format!("… by {MANY} nodes"),
        format_args!("{}, {many_mib:.0} MiB; {for_each:.2} times as long for each node", many.show(2, " s")),
        "at most 1.2 times",
        for_each <= 1.2,
    );
    Ok(())
}

fn record(nodes: u32, folder: &Path) -> Result<Vec<PathBuf>> {
    let names: Vec<String> = (0..=nodes).map(|index| format!("node-{index}")).collect();
    let with_pod =
        |cluster: Cluster, name: &String| cluster.node(name).pod(Pod::new(&format!("on-{name}"), name));
    let cluster = Cluster { backend: Backend::Legacy, proxy: Proxy::None, ..Cluster::new(Wiring::CALICO) };
    let lab = Lab::up(names.iter().fold(cluster, with_pod))?;
    for (index, name) in names.iter().enumerate() {
        BigRules::load(lab.at(name)?, Backend::Legacy, RULES, if index == 0 { &[] } else { &[CLOSED] })?;
    }
    let servers = names[1..].iter().map(|name| lab.ip(&format!("on-{name}"))).collect::<Result<Vec<_>>>()?;
    let mut recordings = Vec::new();
    for some in names.chunks(4) {
        recordings.push(lab.record(&plain(), some, &[""; 0])?);
    }
    lab.at("on-node-0")?.enter(|| {
        paced(ROUNDS, 4, |_| servers.iter().try_for_each(|&server| knock(0, (server, CLOSED)).map(drop)))
    })?;
    fs::create_dir_all(folder)?;
    let mut files = Vec::new();
    for recording in recordings {
        for file in recording.stop()? {
            files.push(folder.join(file.file_name().context("a recording has no name")?));
            fs::copy(file, &files[files.len() - 1])?;
        }
    }
    Ok(files)
}
