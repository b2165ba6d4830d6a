//! A path that passes some packets and loses this one: `packet_loss`, `middlebox`, or `underlay` for what sets it apart.

use super::reset::KEEP_ALIVE;
use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::diagnose::paths::{Feature, LossPattern};
use crate::diagnose::transit::Count;
use crate::diagnose::{Cause, Evidence, words};
use crate::{Finding, prose};

pub const POD_SOURCES: &str = "Turn off the cloud's source/destination check (or port security, or anti-spoofing) on the nodes, \
                               or give the routers the pod routes, or have the network plugin always encapsulate.";
pub const FIND_THE_LOSS: &str = "Look for errors and drops on both nodes' NICs, and on the switches, links and hypervisors between them. \
                                 A full link and a rate limit lose packets too.";

/// None where nothing of the packet's kind passes, which is for `underlay` to say.
pub fn explain(
    case: &Case<'_>,
    far: &NodeAt<'_>,
    pattern: LossPattern,
    evidence: Evidence,
) -> Option<Finding> {
    let (near, packet) = (&case.node.name, &case.last.packet);
    let count = case.context.paths().total(case.last.node, far.id);
    let underlay = |what: String| Finding::new(Cause::Underlay, evidence, what);
    let finding = match pattern {
        LossPattern::Blocked => return None,
        LossPattern::Only { feature: Feature::Port(..), .. } if packet.tunnel.is_none() => return None,
        LossPattern::Only { feature, lost, others } => {
            let (kind, advice) = only(feature, packet.tunnel.is_some());
            let proof = format!(
                "None of {} arrived, and {} of other kinds did.",
                prose::counted(lost, "such packet"),
                prose::number(others)
            );
            return Some(
                underlay(format!("the network between them does not pass {kind}"))
                    .because(proof)
                    .fix_advice(advice),
            );
        }
        LossPattern::AfterIdle { idle, others_pass } => {
            let evidence = if others_pass { evidence } else { Evidence::Inferred };
            let others = match others_pass {
                true => "Other flows' packets still arrive.",
                false => {
                    "No other flow took that path afterwards, so an outage that began meanwhile would look the same."
                }
            };
            let finding = Finding::new(
                Cause::Middlebox,
                evidence,
                "something between the nodes forgot the connection while it was idle",
            );
            let story = format!(
                "The connection worked, was idle for {}, and then none of its packets arrived.",
                words::seconds(idle)
            );
            return Some(finding.because(story).because(others).fix_advice(KEEP_ALIVE));
        }
        LossPattern::Outage { from, until } => {
            let [from, until] =
                [Some(from), until].map(|time| time.map(|time| words::time_of_day(case.node.wall(time))));
            let span = until.map_or_else(|| "on".to_owned(), |until| format!("to {until}"));
            underlay("the network between them stopped passing this traffic".to_owned())
                .because(format!("Nothing of its kind arrived from {} {span}. At other times it did.", from.unwrap_or_default()))
                .fix_advice("Find out what changed at that time between the nodes: a link, a route, a security group or a firewall.")
        }
        LossPattern::SomeFlows { dead, all } => {
            let port = if packet.tunnel.is_some() { "the tunnel's source port" } else { "the source port" };
            underlay("the network between them loses all packets of some flows, and passes the others".to_owned())
                .because(format!("It stopped {} of {}.", prose::number(dead), prose::counted(all, "flow")))
                .fix_advice(format!(
                    "Look for one broken path among several: ECMP and bonds choose a path by a hash of the addresses and {port}. \
                     A firewall that lost a connection's state looks the same."
                ))
        }
        LossPattern::Chance => {
            Finding::new(Cause::PacketLoss, evidence, "the network between them loses some packets")
                .fix_advice(FIND_THE_LOSS)
        }
    };
    Some(finding.because(share(count, near, far.name())))
}

/// As in `From a to b, 75 of 1,500 packets were lost (5%).`
pub fn share(count: Count, from: &str, to: &str) -> String {
    let percent = 100.0 * count.lost() as f64 / count.sent.max(1) as f64;
    let decimals = if percent < 10.0 { 1 } else { 0 };
    let (lost, sent) = (prose::number(count.lost()), prose::counted(count.sent, "packet"));
    format!("From {from} to {to}, {lost} of {sent} did not arrive ({percent:.decimals$}%).")
}

/// The kind of packet in words, and the advice.
fn only(feature: Feature, is_tunnelled: bool) -> (String, String) {
    let (kind, what_to_allow) = match feature {
        Feature::LaterFragment => {
            let advice = "Allow IP fragments between the nodes: a rule that matches ports misses all but the first. Or avoid them, \
                          for DNS by a smaller EDNS buffer size or by TCP.";
            return ("the later fragments of a datagram".to_owned(), advice.to_owned());
        }
        Feature::PodSource(_) if !is_tunnelled => {
            return ("packets with a pod's source address".to_owned(), POD_SOURCES.to_owned());
        }
        Feature::PodSource(_) => ("packets from pods".to_owned(), "the pods' addresses".to_owned()),
        Feature::Port(proto, port) => (words::service(proto, port), words::service(proto, port)),
        Feature::Source(address) => (format!("packets from {address}"), format!("the source {address}")),
        Feature::Destination(address) => {
            (format!("packets to {address}"), format!("the destination {address}"))
        }
    };
    match is_tunnelled {
        true => (
            format!("{kind} inside the tunnel"),
            format!(
                "Look for a firewall between the nodes that inspects the tunnel's contents, and allow {what_to_allow} there."
            ),
        ),
        false => (kind, format!("Check the filters and routes between the nodes for {what_to_allow}.")),
    }
}
