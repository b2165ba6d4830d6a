//! `no_listener`: the packet reached its address, and nothing there has its port.

use std::net::SocketAddr;

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Direction, IcmpErrorKind};
use crate::prose;
use crate::{Clause, Finding};
use podpath_recording::Section;
use podpath_recording::{Listener, Proto, Tuple};

const MAX_LISTED: usize = 8;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let (packet, tuple) = (&case.last.packet, case.last.packet.tuple);
    let opens = packet.is_syn() || tuple.proto == Proto::UDP;
    if !opens || packet.tunnel.is_some() || case.direction != Direction::Request || case.is_in_transit() {
        return None;
    }
    let refused = case.refusal.is_some_and(|refusal| {
        let first = refusal.first();
        let closed = first.packet.error().is_none_or(|error| error.kind() == IcmpErrorKind::PortUnreachable);
        closed && first.node == case.last.node && case.departure().is_none()
    });

    let evidence = match case.site {
        Some(_) => case.dropped_for_no_socket()?,
        None => Some(Evidence::Inferred).filter(|_| refused)?,
    };
    let listeners = case
        .full_states()
        .find(|state| state.has(Section::Listeners))
        .map(|state| state.listeners.as_slice());
    let absent = listeners.is_some_and(|all| !all.iter().any(|listener| takes(listener, tuple)));
    if case.site.is_none_or(|site| site.reason().is_none()) && !refused && !absent {
        return None;
    }
    let proto = tuple.proto.to_string().to_uppercase();
    let finding = Finding::new(
        Cause::NoListener,
        evidence,
        format!("nothing listens on {proto} {}", tuple.destination()),
    )
    .dropped()
    .because("The packet arrived, so the network is not at fault.");
    let requested = case.flow.tuple().destination();
    let finding = finding.noting((requested != tuple.destination()).then(|| {
        format!("The client connected to {requested}, which NAT translates to that address and port.")
    }));
    // Under IPVS a Service's address is the node's own, so its other ports lead to the node's sockets.
    let servers = case.full_states().take(1).flat_map(|state| &state.virtual_servers);
    let ports: Vec<_> = servers
        .filter(|server| server.address.ip() == tuple.dst)
        .map(|server| format!("{}/{}", server.address.port(), server.proto))
        .collect();
    if !ports.is_empty() {
        return Some(
            finding
                .because(format!(
                    "{} is a Service's address, and IPVS serves only {} on it.",
                    tuple.dst,
                    ports.join(", ")
                ))
                .fix_advice(
                    "Use one of the Service's ports, not its pods' port, or add this port to the Service.",
                ),
        );
    }
    let Some(listeners) = listeners else {
        return Some(
            finding.fix_advice("Start the server, or correct the address and port that the client uses."),
        );
    };
    let list = |wanted: &dyn Fn(&Listener) -> bool| {
        let mut names: Vec<_> = listeners
            .iter()
            .filter(|one| one.proto == tuple.proto && wanted(one))
            .map(|one| (one.port, one.address))
            .collect();
        names.sort_unstable();
        names.dedup();
        let names: Vec<_> =
            names.iter().map(|&(port, address)| SocketAddr::new(address, port).to_string()).collect();
        (!names.is_empty()).then(|| prose::list(&names, MAX_LISTED))
    };
    let by_other_proto = listeners.iter().find(|one| takes(one, Tuple { proto: one.proto, ..tuple }));
    let finding = finding.noting(by_other_proto.filter(|_| absent).map(|one| {
        format!(
            "A {} socket has that port. Check that the client uses the right protocol.",
            one.proto.to_string().to_uppercase()
        )
    }));
    Some(match (absent, list(&|listener| listener.port == tuple.dport)) {
        (true, Some(elsewhere)) => Finding {
            what: Clause::Statement(format!(
                "{}; that port is bound only to {elsewhere}",
                finding.what.statement()
            )),
            ..finding
        }
        .fix_advice(format!(
            "Make the server listen on {} too, or on all addresses. Or connect to the address that it listens on.",
            tuple.dst
        )),
        (false, Some(bound)) => finding
            .because(format!(
                "At another time in the trace a server listened on {bound}: it was starting or stopping."
            ))
            .fix_advice("Check whether the server keeps restarting."),
        (_, None) => finding
            .because(match list(&|_| true) {
                Some(others) => {
                    format!("No {proto} socket there has port {}. The listening sockets are {others}.", tuple.dport)
                }
                None => format!("There is no {proto} listener there at all."),
            })
            .fix_advice(format!(
                "Start the server on port {}, or correct the port that the client or the Service uses.",
                tuple.dport
            )),
    })
}

/// A socket on `::` takes IPv4 too, unless it has opted out.
pub fn takes(listener: &Listener, tuple: Tuple) -> bool {
    let address = listener.address.to_canonical();
    let any = address.is_unspecified()
        && (address.is_ipv4() == tuple.dst.is_ipv4() || (address.is_ipv6() && !listener.ipv6_only));
    listener.proto == tuple.proto && listener.port == tuple.dport && (any || address == tuple.dst)
}
