//! Closes the loop: applies the fix that podpath gave, and sends the failed traffic again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::judge::{Reported, Sent};
use super::{Scenario, Stage};
use crate::lab::in_parallel;
use crate::netns::commands;
use crate::rules::{firewalld, ufw};
use crate::{Podpath, Seen};

/// The programs that change nothing outside the network namespace that they run in. On a live node, the real
/// `firewall-cmd` or `systemctl` would act on the host.
const CONFINED: [&str; 8] = ["ip", "bridge", "tc", "nft", "ipset", "conntrack", "ethtool", "ipvsadm"];

pub(super) struct Evidence<'a> {
    pub podpath: &'a Podpath,
    pub files: &'a [PathBuf],
    pub objects: &'a Path,
    pub report: &'a Value,
}

pub(super) fn mend(
    scenario: &Scenario,
    stage: &mut Stage,
    sent: &[Sent<'_>],
    from: &Evidence<'_>,
) -> Result<()> {
    let (mut commands, mut mended, mut by_policy) = (BTreeSet::new(), Vec::new(), false);
    let flows = Reported::all(from.report);
    for one in sent.iter().filter(|one| one.failed()) {
        let Some(Reported { json: flow, .. }) = flows.iter().find(|flow| one.is(flow)) else { continue };
        match (flow["verdict"]["fix_node"].as_str(), flow["verdict"]["fix"].as_str()) {
            (Some(node), Some(command)) => drop(commands.insert((node, command))),
            _ if one.flow.cause == Some("network_policy") => by_policy = true,
            _ => continue,
        }
        mended.push(one.flow);
    }
    if mended.is_empty() {
        return Ok(());
    }
    for (node, command) in &commands {
        run(scenario, stage, node, command).with_context(|| format!("the fix `{command}` on {node}"))?;
    }
    if by_policy {
        let fix = from.podpath.fix(from.files, from.objects)?;
        std::fs::write(stage.lab.scratch().path().join("fix.yaml"), &fix)?;
        stage.lab.apply(&fix)?;
    }

    mended.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let strangers = scenario.strangers.iter().map(|flow| (flow, flow.seen));
    let again = mended.into_iter().map(|flow| (flow, Seen::Answered)).chain(strangers);
    let stage = &*stage;
    in_parallel(again, |(flow, seen)| flow.expect(stage, seen)).with_context(|| {
        let fixes = commands.iter().map(|(node, command)| format!("`{command}` on {node}"));
        format!(
            "after {}",
            fixes.chain(by_policy.then(|| "`-o fix`".into())).collect::<Vec<_>>().join(" and ")
        )
    })
}

fn run(scenario: &Scenario, stage: &Stage, node: &str, script: &str) -> Result<()> {
    let netns = stage.lab.at(node)?;
    for words in commands(script)? {
        let Some((program, arguments)) = words.split_first() else { continue };
        match program.as_str() {
            "firewall-cmd" => firewalld::command(netns, arguments)?,
            "ufw" => ufw::command(netns, stage.lab.cluster.backend, arguments)?,
            "sysctl" => {
                for (name, value) in arguments.iter().filter_map(|setting| setting.split_once('=')) {
                    match netns.sysctl(&[(name, value)]) {
                        Err(_) if scenario.machine_wide => stage.machine_sysctl(name, value)?,
                        result => result?,
                    }
                }
            }
            name if CONFINED.contains(&name)
                || name.starts_with("iptables")
                || name.starts_with("ip6tables") =>
            {
                netns.feed(name, arguments, "")?;
            }
            name => bail!("the lab does not run {name}, which could reach beyond its namespaces"),
        }
    }
    netns.settle()
}
