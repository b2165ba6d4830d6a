//! The steps of a scenario that set the wire between its nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::{Flow, Scenario, Stage};
use crate::wire::Conditions;
use crate::wiring::{Cni, Encapsulation};
use crate::{Missing, Wiring};

/// One way. With it, a request and its answer are on the wire long enough to cross other packets.
const USUAL_DELAY: Duration = Duration::from_millis(1);

fn usual() -> Conditions {
    Conditions::default().delay(USUAL_DELAY)
}

/// On a machine that lacks what the wire needs, only the scenarios that change it are skipped.
pub(super) fn add_usual_wire(scenario: &Scenario, stage: &Stage) -> Result<()> {
    match work_around_double_nat(scenario, stage).and_then(|()| stage.lab.wire()) {
        Ok(wire) => wire.set(usual()),
        Err(error) if error.is::<Missing>() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Calico masquerades a node's own packet to a Service before kube-proxy can clear its mark, so kube-proxy then
/// masquerades the VXLAN packet. With checksum offload, that leaves the outer checksum wrong, which a veth hides and
/// the wire does not. This turns the offload off where it matters, as Felix does with `ChecksumOffloadBroken=true`.
fn work_around_double_nat(scenario: &Scenario, stage: &Stage) -> Result<()> {
    let Wiring { cni: Cni::Calico, encapsulation: Encapsulation::Vxlan { .. }, tunnel, .. } =
        stage.lab.cluster.wiring
    else {
        return Ok(());
    };
    let to_service =
        |flow: &&Flow| flow.to.map_or(stage.plan.through_service, |(to, _)| to.starts_with("svc/"));
    let clients: BTreeSet<_> = scenario.flows().filter(to_service).map(|flow| flow.from).collect();
    for node in clients.into_iter().filter(|name| stage.lab.cluster.find_node(name).is_ok()) {
        stage.run(node, &format!("ethtool -K {} tx-checksum-ip-generic off", tunnel.v4))?;
    }
    Ok(())
}

impl Scenario {
    /// Changes the usual conditions in every direction.
    pub fn wire(
        self,
        change: impl Fn(&Stage, Conditions) -> Result<Conditions> + Send + Sync + 'static,
    ) -> Self {
        self.step(move |stage| {
            stage.lab.wire()?.set(change(stage, usual())?);
            Ok(())
        })
    }

    /// Changes them in one direction.
    pub fn wire_from_to(
        self,
        from: &'static str,
        to: &'static str,
        change: impl Fn(&Stage, Conditions) -> Result<Conditions> + Send + Sync + 'static,
    ) -> Self {
        self.step(move |stage| stage.lab.wire()?.set_from_to(from, to, change(stage, usual())?))
    }

    /// Lets the packets that are under way arrive, and those that they cause.
    pub fn drain_wire(self) -> Self {
        self.step(|stage| stage.lab.drain_wire())
    }

    /// For a fabric that translates addresses: it would forward each packet twice, and conntrack cannot follow that.
    pub fn without_wire(self) -> Self {
        Self { has_wire: false, ..self }
    }
}
