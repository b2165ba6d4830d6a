//! Finds each attempt's flow among the recorded ones, and decides where the client and the recordings disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use jiff::Timestamp;

use super::{Attempt, Client, ConnectOutcome, Role, TargetObject};
use crate::diagnose::{Cause, Evidence, FlowReport, Outcome, Party, Verdict};
use crate::path::Direction;
use podpath_recording::{Proto, Tuple};

/// Each attempt's flow, in the attempts' order; and then the flows of others.
pub fn claim(attempts: &[Attempt], flows: Vec<FlowReport>) -> (Vec<Option<FlowReport>>, Vec<FlowReport>) {
    let mut by_source: BTreeMap<(Proto, SocketAddr), Vec<FlowReport>> = BTreeMap::new();
    let mut others = Vec::new();
    for flow in flows {
        match flow.tuples.first().map(|tuple| (proto(tuple), tuple.source())) {
            Some(source) => by_source.entry(source).or_default().push(flow),
            None => others.push(flow),
        }
    }
    let destination_addresses: BTreeSet<IpAddr> =
        attempts.iter().map(|attempt| attempt.destination.address.ip()).collect();
    let mut claim = |attempt: &Attempt| {
        let flows = by_source.get_mut(&(attempt.destination.app_protocol.proto(), attempt.seen.source?))?;
        let destination = attempt.destination.address;
        // Every node has the loopback address, so a source alone may be two clients'.
        let here = |flow: &FlowReport| {
            !flow.src.is_loopback() || flow.client.node.as_ref() == Some(&attempt.client.node)
        };
        let exact =
            |flow: &FlowReport| flow.dst == destination.ip() && flow.dport.unwrap_or(0) == destination.port();
        // A Service's address is never seen where the client's node was not recorded, or translates in the socket.
        let translated = |flow: &FlowReport| {
            attempt.destination.node.is_none() && destination_addresses.contains(&flow.dst)
        };
        let place = flows.iter().position(|flow| here(flow) && exact(flow));
        let place = place.or_else(|| flows.iter().position(|flow| here(flow) && translated(flow)))?;
        Some(flows.swap_remove(place))
    };
    let mut own: Vec<_> = attempts.iter().map(&mut claim).collect();
    others.extend(by_source.into_values().flatten());
    // A NAT in front of the cluster changes the source address, and mostly keeps the port.
    for (attempt, own) in
        attempts.iter().zip(&mut own).filter(|(it, own)| it.client.is_outside && own.is_none())
    {
        let (source, destination) = (attempt.seen.source, attempt.destination.address);
        let is_it = |flow: &FlowReport| {
            let is_called =
                flow.dport == Some(destination.port()) || attempt.destination.role == Role::LoadBalancer;
            is_called && flow.client.pod.is_none() && source.is_some_and(|it| flow.sport == Some(it.port()))
        };
        *own = others.iter().position(is_it).map(|place| others.swap_remove(place));
    }
    (own, others)
}

fn proto(tuple: &Tuple) -> Proto {
    if tuple.proto.is_icmp() { Proto::ICMP } else { tuple.proto }
}

/// The flow to report for an attempt. None where nothing was sent.
pub fn flow(attempt: &Attempt, recorded: Option<FlowReport>, time: Timestamp) -> Option<FlowReport> {
    let ending = &attempt.seen.ending;
    if let ConnectOutcome::NotTried(_) = ending {
        return None;
    }
    let Some(mut flow) = recorded else {
        return Some(unrecorded(attempt, time));
    };
    match flow.verdict.outcome {
        Outcome::Delivered if ending.is_failure() => {
            flow.verdict = by_client(attempt, flow.verdict.node.take());
            if flow.verdict.outcome == Outcome::Unknown {
                flow.verdict.why.push("The recordings show no failed packet of this connection.".to_owned());
            }
        }
        Outcome::Unknown
            if matches!(
                ending,
                ConnectOutcome::Answered
                    | ConnectOutcome::Silent
                    | ConnectOutcome::ServerFailure(_)
                    | ConnectOutcome::NoSuchName
            ) =>
        {
            flow.verdict = by_client(attempt, flow.server.node.clone());
        }
        // The server may reset a connection that it has answered, as one does that wants a client certificate.
        _ if *ending == ConnectOutcome::Answered && flow.verdict.cause == Some(Cause::Application) => {
            flow.verdict = by_client(attempt, flow.server.node.clone());
        }
        Outcome::Unknown if ending.is_failure() => {
            flow.verdict.why.insert(0, format!("The connection did fail: {ending}."));
        }
        _ => {}
    }
    Some(flow)
}

fn node_of(client: &Client) -> Option<String> {
    (!client.is_outside).then(|| client.node.clone())
}

/// For a connection that only had to reach its host.
pub fn reached(attempt: &Attempt, node: Option<String>) -> Verdict {
    let summary = format!("From {} to {}, the packet arrived", attempt.client.name(), attempt.destination);
    Verdict { node, ..Verdict::new(Outcome::Delivered, Evidence::Observed, summary) }
}

/// The verdict that the client's result alone supports.
fn by_client(attempt: &Attempt, server_node: Option<String>) -> Verdict {
    let ending = &attempt.seen.ending;
    let (client_node, server_node) =
        (node_of(&attempt.client), server_node.or(attempt.destination.node.clone()));
    let (outcome, cause, node) = match ending {
        ConnectOutcome::Answered => (Outcome::Delivered, None, server_node),
        ConnectOutcome::Silent => (Outcome::Unanswered, Some(Cause::Application), server_node),
        ConnectOutcome::ServerFailure(_) | ConnectOutcome::NoSuchName => {
            (Outcome::Refused, Some(Cause::Application), server_node)
        }
        ConnectOutcome::NoRoute(_) => (Outcome::Refused, Some(Cause::NoRoute), client_node),
        ConnectOutcome::Refused(_) => (Outcome::Refused, None, None),
        _ => (Outcome::Unknown, None, client_node),
    };
    let client = attempt.client.name();
    // A lost reply looks like silence from the client's side.
    let evidence = if *ending == ConnectOutcome::Silent { Evidence::Inferred } else { Evidence::Observed };
    let summary = format!("From {client} to {}, {ending}", attempt.destination);
    let direction = outcome.is_failure().then_some(Direction::Request);
    Verdict { cause, node, direction, ..Verdict::new(outcome, evidence, summary) }
}

fn unrecorded(attempt: &Attempt, time: Timestamp) -> FlowReport {
    let Attempt { client, destination, seen, .. } = attempt;
    let proto = destination.app_protocol.proto();
    let nobody: IpAddr = if destination.address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let (src, dst) = (seen.source.map_or(nobody, |source| source.ip()), destination.address.ip());
    let sport = seen.source.map(|source| source.port()).filter(|_| proto.has_ports());
    let dport = proto.has_ports().then_some(destination.address.port());
    let (service, pod, host_network) = match destination.object() {
        Some(TargetObject::Service(name)) => (Some(name.to_owned()), None, false),
        Some(TargetObject::Pod(name)) => (None, Some(name.to_owned()), false),
        Some(TargetObject::Node(_)) => (None, None, true),
        None => (None, None, false),
    };

    let mut verdict = by_client(attempt, None);
    if verdict.outcome != Outcome::Delivered && verdict.cause != Some(Cause::NoRoute) {
        verdict
            .why
            .push("No recording has this connection, so only the client's result is known.".to_owned());
    }
    FlowReport {
        proto: proto.to_string(),
        src,
        sport,
        dst,
        dport,
        first_seen: time,
        last_seen: time,
        client: Party {
            address: src,
            port: sport,
            node: node_of(client),
            pod: client.pod.clone(),
            host_network: client.addresses.is_empty() && !client.is_outside,
        },
        server: Party { address: dst, port: dport, node: destination.node.clone(), pod, host_network },
        service,
        verdict,
        timing: Default::default(),
        hops: Vec::new(),
        tuples: Vec::new(),
        headers: Default::default(),
        is_final: true,
    }
}
