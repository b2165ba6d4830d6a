//! `no_route` for a reply that leaves by another network than its request came from, and does not arrive.

use ipnet::IpNet;

use super::diverted::{BEFORE_MAIN, FOREIGN_RULES, device_of, unused_routes};
use super::{Suspects, edits};
use crate::diagnose::steering::routing::RouteChoice;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::Direction;
use crate::{Finding, Fix, prose};

pub fn leaves_by_another_device(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let case = suspects.case;
    if case.direction != Direction::Reply || !suspects.is_one_of_or_unexplained(&[Cause::Underlay]) {
        return None;
    }
    let reply = suspects.passages.last().filter(|it| it.first.packet.tunnel.is_none())?;
    let (input, output) = (suspects.request_beside(reply)?.input()?, reply.output()?);
    let taken = RouteChoice::of(reply)?;
    // A host's request comes through the overlay, and its reply may go around it.
    let is_overlay = matches!(input.kind.as_deref(), Some("vxlan" | "ipip" | "geneve"));
    let could_use_input = taken.routed.next_hops().iter().any(|hop| hop.device == input.index);
    if could_use_input || is_overlay || input.leads_to_pods(taken.state) || !is_unanswered(suspects) {
        return None;
    }
    let (node, client, source) = (&reply.node.name, reply.after.dst, reply.before.src);
    let what =
        format!("the request came in by {}, and {node} sends the reply out of {}", input.name, output.name);
    let finding = Finding::new(Cause::NoRoute, Evidence::Inferred, what)
        .because(prose::sentence(&taken.in_words()))
        .because("Stateful firewalls, NAT gateways and clouds' source checks drop a reply whose request they did not carry.");
    let by_input = |route: &&_| device_of(taken.state, route).is_some_and(|link| link.index == input.index);
    let Some(unused) = unused_routes(reply).find(by_input) else {
        return Some(finding.fix(Fix::advice(format!(
            "Route {client} through {0} on {node}. Or give {0} a routing table of its own, and select it by the \
             reply's source or by a connection mark.",
            input.name
        ))));
    };
    let edit =
        edits::add_routing_rule(BEFORE_MAIN, Some(IpNet::from(source)), Some(client.into()), unused.table);
    let note = format!(
        "That rule covers only this client. Restart the program that owns the table. {FOREIGN_RULES}"
    );
    let finding = finding.because(format!("No routing rule selects {}.", words::route(taken.state, unused)));
    Some(finding.fix(edits::fix(reply.location(), [edit])?.with_note(note)))
}

/// An asymmetric path may well work. This one did not: the client never acknowledged a reply.
fn is_unanswered(suspects: &Suspects<'_, '_>) -> bool {
    let case = suspects.case;
    let mut requests = case.flow.sent(Direction::Request);
    let is_repeated = case.last.packet.ack().is_some() && case.trail.attempts.len() > 1;
    (suspects.symptom.is_some() || is_repeated) && requests.all(|step| step.packet.ack().is_none())
}
