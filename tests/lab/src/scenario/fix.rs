//! Applies the fix that podpath gave, and sends the failed traffic again.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::judge::{Reported, Sent};
use super::{Scenario, Stage};
use crate::lab::in_parallel;
use crate::netns::commands;
use crate::rules::{firewalld, ufw};
use crate::{Family, Missing, Netns, Podpath, Seen};

/// The programs that change nothing outside the network namespace that they run in. On a live node, the real
/// `firewall-cmd` or `systemctl` would act on the host.
const CONFINED: [&str; 8] = ["ip", "bridge", "tc", "nft", "ipset", "conntrack", "ethtool", "ipvsadm"];

pub(super) struct Inputs<'a> {
    pub podpath: &'a Podpath,
    pub files: &'a [PathBuf],
    pub objects: &'a Path,
    pub report: &'a Value,
}

pub(super) fn apply_and_retry(
    scenario: &Scenario,
    stage: &mut Stage,
    sent: &[Sent<'_>],
    from: &Inputs<'_>,
) -> Result<()> {
    let (mut commands, mut hints, mut fixed, mut by_policy) = (Vec::new(), Vec::new(), Vec::new(), false);
    let flows = Reported::all(from.report);
    for one in sent.iter().filter(|one| one.failed() || one.flow.cause.is_some()) {
        let Some(Reported { json: flow, .. }) = flows.iter().find(|flow| one.is(flow)) else { continue };
        let verdict = &flow["verdict"];
        let is_policy = one.flow.cause == Some("network_policy") && !verdict["fix_node"].is_string();
        // A command that comes with untested advice may only show something.
        if !is_policy && !verdict["fix_node"].is_string() && verdict["fix_tested"] != true {
            add_commands(&mut hints, verdict);
            continue;
        }
        let mut fixes =
            [verdict].into_iter().chain(verdict["next_obstacles"].as_array().into_iter().flatten());
        fixes.clone().for_each(|fix| add_commands(&mut commands, fix));
        by_policy |= is_policy;
        // Some obstacles get their fix only from the next trace.
        let is_complete =
            !fixes.clone().skip(1).any(|it| it["fix"].is_string() && it["fix_commands"].is_null());
        if is_complete && (is_policy || fixes.any(|it| it["fix_commands"].is_array())) {
            fixed.push(one.flow);
        }
    }
    for printed in &commands {
        run(scenario, stage, printed).with_context(|| format!("the fix {printed}"))?;
    }
    if by_policy {
        let fix = from.podpath.fix(from.files, from.objects)?;
        std::fs::write(stage.lab.scratch().path().join("fix.yaml"), &fix)?;
        stage.lab.apply(&fix)?;
    }

    fixed.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let still_blocked = scenario.still_blocked.iter().map(|flow| (flow, flow.seen));
    let again = fixed.into_iter().map(|flow| (flow, Seen::Answered)).chain(still_blocked);
    let stage = &*stage;
    in_parallel::<_, _, ()>(again, |(flow, seen)| flow.expect(stage, seen)).with_context(|| {
        let fixes = commands.iter().map(Printed::to_string);
        format!(
            "after {}",
            fixes.chain(by_policy.then(|| "`-o fix`".into())).collect::<Vec<_>>().join(" and ")
        )
    })?;
    for hint in hints.iter().filter(|hint| hint.is_confined()) {
        match run(scenario, stage, hint) {
            Err(error) if !error.is::<Missing>() => return Err(error.context(format!("the advice {hint}"))),
            _ => {}
        }
    }
    Ok(())
}

/// A command of a fix, and where it is to run.
#[derive(PartialEq)]
struct Printed<'a> {
    script: &'a str,
    node: &'a str,
    pod: Option<IpAddr>,
}

fn add_commands<'a>(known: &mut Vec<Printed<'a>>, fix: &'a Value) {
    for entry in fix["fix_commands"].as_array().into_iter().flatten() {
        let (Some(script), Some(node)) = (entry["command"].as_str(), entry["node"].as_str()) else {
            continue;
        };
        let printed = Printed { script, node, pod: entry["address"].as_str().and_then(|it| it.parse().ok()) };
        if !known.contains(&printed) {
            known.push(printed);
        }
    }
}

impl Printed<'_> {
    fn is_confined(&self) -> bool {
        let is_plain = |words: &Vec<String>| {
            words.first().is_some_and(|it| is_confined(it)) && !words.contains(&"|".into())
        };
        commands(self.script).is_ok_and(|all| all.iter().all(is_plain))
    }

    fn netns<'a>(&self, stage: &'a Stage) -> Result<&'a Netns> {
        let Some(address) = self.pod else { return stage.lab.at(self.node) };
        let (cluster, family) = (&stage.lab.cluster, if address.is_ipv6() { Family::V6 } else { Family::V4 });
        let pod = cluster.pods.iter().find(|pod| cluster.ip(&pod.name, family).is_ok_and(|it| it == address));
        stage.lab.at(&pod.with_context(|| format!("no pod has {address}"))?.name)
    }
}

impl fmt::Display for Printed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` on {}", self.script, self.node)
    }
}

fn is_confined(program: &str) -> bool {
    CONFINED.contains(&program) || program.starts_with("iptables") || program.starts_with("ip6tables")
}

fn run(scenario: &Scenario, stage: &Stage, printed: &Printed<'_>) -> Result<()> {
    let netns = printed.netns(stage)?;
    for words in commands(printed.script)? {
        let Some((program, arguments)) = words.split_first() else { continue };
        // A node's own copy of a program may have a path that only the node knows.
        let program = program.rsplit('/').next().unwrap_or(program);
        if let Some(installed) = stage.installed(printed.node, program) {
            installed(arguments)?;
            continue;
        }
        match program {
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
            name if is_confined(name) => {
                netns.feed(name, arguments, "")?;
            }
            name => bail!("the lab does not run {name}, which could reach beyond its namespaces"),
        }
    }
    netns.settle()
}
