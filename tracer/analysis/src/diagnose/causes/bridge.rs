//! `bridge`: a bridge on the node does not pass the frame between two of its ports.

use super::other;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::Fate;
use crate::{Finding, Fix};
use podpath_recording::{BridgePort, EventKind, IfIndex, Link, NetnsId, PortState, Snapshot};

const FORWARDING: &[&str] = &["br_handle_frame", "br_forward", "br_flood", "br_dev_xmit"];
/// A port that stops a packet stops ARP too, and the packet then waits in vain for its next hop.
const RESOLVING: &[&str] = &["arp_error_report", "ndisc_error_report", "neigh_", "__neigh_"];

/// The ports by which a packet enters and leaves a bridge, as far as it uses any.
struct Ports<'a> {
    state: &'a Snapshot,
    input: Option<&'a Link>,
    output: Option<&'a Link>,
}

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let by_bridge = case
        .dropped_by(&["BRIDGE_INGRESS_STP_STATE"], FORWARDING)
        .or_else(|| case.site.filter(|site| site.function_in(FORWARDING)).map(|_| Evidence::Observed));
    // A frame for a port that is closed is flooded to the others, where its trail ends.
    let is_flooded = case.trail.fate == Fate::Arrived && case.last.event.kind == EventKind::Transmit;
    let is_stuck = case.trail.fate == Fate::Vanished
        || is_flooded
        || case.dropped_by(&["NEIGH_FAILED", "NEIGH_QUEUEFULL"], RESOLVING).is_some();
    let evidence = by_bridge.or(is_stuck.then_some(Evidence::Inferred))?;
    // A port's flags change without an event that would bring a snapshot, so the one after the drop comes first.
    let (node, time) = (case.node, case.trail.last_hop().since);
    let state = node.full_near(node.netns, time).map(AsRef::as_ref).or(node.at(node.netns, time))?;
    let ports = Ports::of(case, state);
    let finding = (not_forwarding(case, &ports, evidence))
        .or_else(|| no_hairpin(case, &ports, evidence).filter(|_| by_bridge.is_some()))
        .or_else(|| isolated(case, &ports, evidence));
    match finding {
        Some(finding) => Some(finding.dropped()),
        None => Some(other::by_reason(Cause::Bridge, by_bridge?, case.site?.explained()?)),
    }
}

impl<'a> Ports<'a> {
    fn of(case: &Case<'_>, state: &'a Snapshot) -> Self {
        let (node, event) = (case.node, &case.last.event);
        let port = |index: IfIndex| {
            let link = state.link(index)?;
            (state.link(link.master?)?.kind.as_deref() == Some("bridge")).then_some(link)
        };
        let veth_of = |netns: NetnsId| node.at(netns, event.time)?.host_device;
        let destination = node.netns_of(case.last.outermost().dst);
        let input = match case.in_pod() {
            true => veth_of(event.netns).filter(|_| destination != Some(event.netns)),
            false => case
                .trail
                .steps()
                .rfind(|step| step.event.kind == EventKind::Receive && step.node == case.last.node)
                .and_then(|step| step.event.device),
        };
        let output = destination.filter(|&netns| netns != event.netns).and_then(veth_of);
        Self { state, input: input.and_then(port), output: output.and_then(port) }
    }

    /// None in a recording without that section.
    fn settings(&self, port: &Link) -> Option<&'a BridgePort> {
        self.state.bridge_ports.iter().find(|settings| settings.device == port.index)
    }

    fn bridge_of(&self, port: &Link) -> &'a str {
        port.master.and_then(|index| self.state.link(index)).map_or("the bridge", |bridge| &bridge.name)
    }
}

fn set_port(case: &Case<'_>, port: &Link, setting: &str, value: &str) -> Fix {
    Fix::on_node(&case.node.name, ["bridge", "link", "set", "dev", &port.name, setting, value])
}

fn not_forwarding(case: &Case<'_>, ports: &Ports<'_>, evidence: Evidence) -> Option<Finding> {
    let (port, state) = [ports.input, ports.output].into_iter().flatten().find_map(|port| {
        Some((port, ports.settings(port)?.state)).filter(|&(_, state)| state != PortState::Forwarding)
    })?;
    let (name, bridge) = (&port.name, ports.bridge_of(port));
    let finding =
        |how: &str| Finding::new(Cause::Bridge, evidence, format!("the port {name} of {bridge} {how}"));
    Some(match state {
        _ if !port.up => finding("is down").fix_command(&case.node.name, ["ip", "link", "set", name, "up"]),
        _ if !port.carrier => finding("has no carrier").fix_advice(format!("Bring up the other end of {name}.")),
        PortState::Disabled => finding("is disabled").fix(set_port(case, port, "state", "3")),
        PortState::Blocking => finding("is blocked by the spanning tree protocol")
            .fix_advice(format!("Look for a second path between {bridge} and what is behind {name}.")),
        _ => finding("is not forwarding yet")
            .because("With the spanning tree protocol on, a new port first listens and learns, by default for 30 s.")
            .fix(
                Fix::advice(format!("If {bridge} cannot be part of a loop, turn the protocol off, and open the port."))
                    .with_node_command(&case.node.name, ["ip", "link", "set", bridge, "type", "bridge", "stp_state", "0"])
.with_node_command(&case.node.name, ["bridge", "link", "set", "dev", name, "state", "3"]),
            ),
    })
}

fn no_hairpin(case: &Case<'_>, ports: &Ports<'_>, evidence: Evidence) -> Option<Finding> {
    let port = ports.input.filter(|_| ports.input == ports.output)?;
    let settings = ports.settings(port);
    // Without the port's settings, only the name of the function says that the bridge dropped it.
    if settings.map_or(case.site?.function.is_none(), |settings| settings.hairpin) {
        return None;
    }
    let (name, bridge) = (&port.name, ports.bridge_of(port));
    let evidence = if settings.is_some() { evidence } else { Evidence::Inferred };
    Some(
        Finding::new(Cause::Bridge, evidence, format!("the pod calls itself, and hairpin mode is off on its port {name} of {bridge}"))
            .because(format!(
                "NAT sent the packet for {} back to the pod that it came from. Without hairpin mode, a bridge sends no frame out of the port that it came in by.",
                words::destination(case.flow.tuple())
            ))
            .noting(settings.is_none().then(|| "This recording lacks the port's settings.".to_owned()))
            .fix(set_port(case, port, "hairpin", "on").with_note(
                "That lasts as long as the pod. For new pods, set \"hairpinMode\": true for the bridge plugin in /etc/cni/net.d. With flannel it goes under \"delegate\".",
            )),
    )
}

fn isolated(case: &Case<'_>, ports: &Ports<'_>, evidence: Evidence) -> Option<Finding> {
    let (input, output) = ports.input.zip(ports.output).filter(|(a, b)| a.master == b.master)?;
    if !ports.settings(input)?.isolated || !ports.settings(output)?.isolated {
        return None;
    }
    let what = format!(
        "the ports {} and {} of {} are both isolated",
        input.name,
        output.name,
        ports.bridge_of(input)
    );
    let note = format!(
        "Every pod on the bridge can then reach {}. The bridge plugin isolates new pods while its \"portIsolation\" is true.",
        output.name
    );
    Some(
        Finding::new(Cause::Bridge, evidence, what)
            .fix(set_port(case, output, "isolated", "off").with_note(note)),
    )
}
