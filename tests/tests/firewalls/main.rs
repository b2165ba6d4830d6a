//! podpath's fixes against the real firewalld and ufw. Each runs inside one node of the lab, with its own `/etc`
//! and its own D-Bus. Every fix is run by the real program, must cure its flow, and must leave strangers blocked.

mod firewalld;
mod system;
mod ufw;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use podpath_lab::scenario::{A, B, C, Scenario, Suite};
use podpath_lab::{Pod, Serve, Tools, Wiring};

/// The kubelet's port and RKE2's.
const KUBELET: u16 = 10250;
const SUPERVISOR: u16 = 9345;

/// The firewall is to run on node B. Node C and the pod `stranger` are the strangers.
fn cluster(name: &str, wiring: Wiring) -> Scenario {
    let scenario = Scenario::new(name, "").wiring(wiring).third_node().unrecorded(C);
    let scenario = scenario.edit(|cluster| cluster.pod(Pod::new("other/stranger", A)));
    let servers = [(B, KUBELET), (B, SUPERVISOR), (A, KUBELET), (C, KUBELET)];
    servers.into_iter().fold(scenario, |scenario, (node, port)| scenario.serve(node, Serve::Tcp, port))
}

/// `scenario` gets the root of that Debian release.
fn passes(release: &str, scenario: impl FnOnce(PathBuf) -> Scenario) -> Result<()> {
    let Some(roots) = std::env::var_os("PODPATH_FIREWALLS") else {
        podpath_tests::skip("Debian's firewalld and ufw");
        return Ok(());
    };
    let suite = Suite::new(podpath_tests::pair::plain(), Tools::default(), None)?;
    let trial = suite.run(&scenario(PathBuf::from(roots).join(release)));
    ensure!(trial.passed(), "{trial:#?}");
    Ok(())
}
