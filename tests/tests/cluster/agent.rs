//! Which program is sent to the nodes. The other tests' podpath has its agent beside it.

use std::fs;
use std::path::Path;

use podpath_tests::AGENT;

use crate::shell::{leftovers, sh};

const INSTALLED: &str = "/run/cluster/bin";
const TARGET: &str = "node/agent-2:10250 --from node/agent-2";

/// A folder with podpath in it, and nothing else.
fn lone_podpath() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(Path::new(INSTALLED).join("podpath"), folder.path().join("podpath")).unwrap();
    folder
}

#[test]
fn a_lone_podpath_sends_itself() {
    let folder = lone_podpath();
    let report = sh(&format!("{}/podpath check {TARGET} -o json", folder.path().display())).exits(0).json();
    assert_eq!(report["flows"][0]["verdict"]["outcome"], "delivered", "{report:#}");
    assert_eq!(report["nodes"].as_array().unwrap().len(), 1, "{report:#}");
    assert_eq!(leftovers(), "");
}

#[test]
fn the_agent_behind_a_link_is_sent_and_another_version_is_named() {
    let (own, other) = (env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_VERSION").replace(char::is_numeric, "9"));
    let (folder, links) = (lone_podpath(), tempfile::tempdir().unwrap());
    let (agent, link) = (folder.path().join(AGENT), links.path().join("kubectl-podpath"));
    std::os::unix::fs::symlink(folder.path().join("podpath"), &link).unwrap();
    let (own_pattern, agent) = (own.replace('.', r"\."), agent.display());
    sh(&format!("LC_ALL=C sed 's/{own_pattern}/{other}/g' {INSTALLED}/{AGENT} > {agent}")).exits(0);
    sh(&format!("{} check {TARGET}", link.display()))
        .exits(2)
        .says(&[&format!("{agent} is version {other}, and this podpath is {own}")]);
    assert_eq!(leftovers(), "");
}
