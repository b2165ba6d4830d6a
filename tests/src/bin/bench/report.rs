//! `podpath report` on large recordings, and on many. All are made by real traces.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use podpath_lab::{Cluster, Dual, Lab, Pod, Scratch, Wiring};
use podpath_tests::load::{ShortCalls, knock, paced};
use podpath_tests::pair::plain;

use crate::table::{Sample, Table};
use crate::tracers::{TRACED, UNRELATED};

const EVENTS: usize = 1_000_000;
/// Of 100 nodes' traces, this many run at once.
const GROUP: u8 = 5;
const GROUPS: u8 = 20;
const RATE: u32 = 2000;
/// One connection in this many meets a firewall rule.
const DROPPED_ONE_IN: u32 = 50;
const RUNS: usize = 5;

pub fn measure(keep: Option<&Path>, table: &mut Table) -> Result<()> {
    let scratch = Scratch::new()?;
    let folder = |name| keep.unwrap_or(scratch.path()).join(name);
    let trial = 4 * DROPPED_ONE_IN;
    let for_each = events(&record(0, 3, trial, &folder("trial"))?)? as f64 / f64::from(trial);
    let connections = (EVENTS as f64 * 1.005 / for_each) as u32;

    let tenth = record(0, 3, connections / 10, &folder("tenth"))?;
    compare(&tenth, &record(0, 3, connections, &folder("million"))?, table)?;
    let groups =
        (0..GROUPS).map(|group| record(group, GROUP, connections / u32::from(GROUPS), &folder("hundred")));
    let hundred = groups.collect::<Result<Vec<_>>>()?.concat();
    compare(&hundred[..hundred.len() / 10], &hundred, table)
}

/// Each node's pod calls the next node's in turn. Every group has names and addresses of its own.
fn record(group: u8, nodes: u8, connections: u32, folder: &Path) -> Result<Vec<PathBuf>> {
    let names: Vec<String> = (0..nodes).map(|index| format!("node-{group}-{index}")).collect();
    let pod = |index: usize| format!("on-{}", names[index % names.len()]);
    let mut cluster = Cluster::new(Wiring::CALICO);
    cluster.node_range = Dual::ranges([10, 100 + group], 0x100 + u16::from(group));
    cluster.pod_range = Dual::ranges([10, 200 + group], 0x200 + u16::from(group));
    let with_pod =
        |cluster: Cluster, (index, name): (_, &String)| cluster.node(name).pod(Pod::new(&pod(index), name));
    let lab = Lab::up(names.iter().enumerate().fold(cluster, with_pod))?;
    for name in &names {
        lab.at(name)?.run(&format!("iptables-nft -I FORWARD -o cali+ -p tcp --dport {UNRELATED} -j DROP"))?;
    }

    let recording = lab.record(&plain(), &names, &[""; 0])?;
    for index in 0..names.len() {
        let server = lab.ip(&pod(index + 1))?;
        let calls = ShortCalls::new(lab.at(&pod(index + 1))?, (server, TRACED).into())?;
        lab.at(&pod(index))?.enter(|| {
            paced(connections.div_ceil(nodes.into()), RATE, |number| match number % DROPPED_ONE_IN {
                0 => knock(0, (server, UNRELATED)).map(drop),
                _ => calls.call(10_000 + number as u16),
            })
        })?;
    }
    fs::create_dir_all(folder)?;
    let copy = |file: PathBuf| {
        let copy = folder.join(file.file_name().context("a recording has no name")?);
        fs::copy(file, &copy)?;
        Ok(copy)
    };
    recording.stop()?.into_iter().map(copy).collect()
}

fn events(files: &[PathBuf]) -> Result<usize> {
    let count = |file| {
        let mut inspect = plain().command(None).arg("inspect").arg(file).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(inspect.stdout.take().context("no pipe")?).lines();
        let count = lines.map_while(Result::ok).filter(|line| line.contains(r#""record":"event""#)).count();
        ensure!(inspect.wait()?.success(), "podpath inspect failed");
        Ok(count)
    };
    files.iter().map(count).sum()
}

fn compare(tenth: &[PathBuf], whole: &[PathBuf], table: &mut Table) -> Result<()> {
    let (mut small, mut large, mut peak) = (Sample::default(), Sample::default(), 0.0_f64);
    for _ in 0..RUNS {
        small.0.push(run("report", tenth)?.0);
        let (seconds, mib) = run("report", whole)?;
        large.0.push(seconds);
        peak = peak.max(mib);
    }
    table.goal(
        &format!("`report` on {} events from {} nodes", events(whole)?, whole.len()),
        format_args!("{}, {peak:.0} MiB", large.show(2, " s")),
        "under 3 s and 500 MiB",
        large.median() < 3.0 && peak < 500.0,
    );
    let ratio = large.against(&small, |large, small| large / small);
    let what = format!("… against a tenth of that, from {} nodes", tenth.len());
    table.goal(&what, ratio.show(1, " times"), "at most 12 times", ratio.median() <= 12.0);
    Ok(())
}

/// The seconds of each run, and the most MiB of any.
pub fn timed(runs: usize, run: impl Fn() -> Result<(f64, f64)>) -> Result<(Sample, f64)> {
    let (seconds, mib): (Vec<f64>, Vec<f64>) = (0..runs).map(|_| run()).collect::<Result<_>>()?;
    Ok((Sample(seconds), mib.into_iter().fold(0.0, f64::max)))
}

/// The seconds and the MiB that the command takes to find a fault.
pub fn run(command: &str, args: &[impl AsRef<std::ffi::OsStr>]) -> Result<(f64, f64)> {
    run_to_exit(1, command, args)
}

pub fn run_to_exit(code: i32, command: &str, args: &[impl AsRef<std::ffi::OsStr>]) -> Result<(f64, f64)> {
    let began = Instant::now();

    let id = plain()
        .command(None)
        .arg(command)
        .args(args)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?
        .id();
    // SAFETY: a `rusage` is all integers, and both pointers are to live values.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        ensure!(
            libc::wait4(id.try_into()?, &mut status, 0, &mut usage) > 0,
            "cannot wait for podpath {command}"
        );
        (status, usage)
    };
    ensure!(
        libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == code,
        "podpath {command} did not exit with {code}"
    );
    Ok((began.elapsed().as_secs_f64(), usage.ru_maxrss as f64 / 1024.0))
}
