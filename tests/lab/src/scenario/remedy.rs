//! For a fault that no one command fixes: follows the advice, and asks `doctor` about the same recordings.

use std::collections::BTreeSet;
use std::ffi::OsStr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::fix::Inputs;
use super::judge::Sent;
use super::{Act, Stage};
use crate::netns::commands;
use crate::{Netns, Seen};

/// Runs the commands that come with the advice, and then `remedy`, which does what the advice says in words.
pub(super) fn follow(remedy: &Act, stage: &mut Stage, sent: &[Sent<'_>], report: &Value) -> Result<()> {
    let printed = list(&report["flows"]).flat_map(|flow| list(&flow["verdict"]["fix_commands"]));
    let on_nodes: BTreeSet<_> =
        printed.filter_map(|it| it["node"].as_str().zip(it["command"].as_str())).collect();
    for (node, command) in on_nodes {
        pipeline(stage.lab.at(node)?, command)
            .with_context(|| format!("the command `{command}` on {node}"))?;
    }
    remedy(stage)?;
    let mut failed = sent.iter().filter(|one| one.failed());
    failed.try_for_each(|one| one.flow.expect(stage, Seen::Answered)).context("after following the advice")
}

fn pipeline(netns: &Netns, script: &str) -> Result<()> {
    for words in commands(script)? {
        let mut text = String::new();
        for (program, arguments) in words.split(|word| word == "|").filter_map(<[String]>::split_first) {
            let is_confined =
                ["ip", "nft", "grep"].contains(&program.as_str()) || program.contains("tables-");
            ensure!(is_confined, "the lab does not run {program}, which could reach beyond its namespaces");
            text = netns.feed(program, arguments, &text)?;
        }
    }
    netns.settle()
}

/// What is wrong, unless exactly the `expected` checks fail.
pub(super) fn ask_doctor(expected: &[&str], inputs: &Inputs<'_>) -> Result<Option<String>> {
    let mut arguments: Vec<&OsStr> = ["doctor", "-o", "json", "--objects"].map(OsStr::new).into();
    arguments.push(inputs.objects.as_os_str());
    arguments.extend(inputs.files.iter().map(|file| file.as_os_str()));
    let checkup = inputs.podpath.run(None, &arguments)?.json()?;
    let failed: BTreeSet<&str> = list(&checkup["findings"]).filter_map(|it| it["check"].as_str()).collect();
    let summaries: Vec<_> = list(&checkup["findings"]).filter_map(|it| it["summary"].as_str()).collect();
    Ok((failed != expected.iter().copied().collect())
        .then(|| format!("doctor fails the checks {failed:?}, not {expected:?}: {}", summaries.join(" "))))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
