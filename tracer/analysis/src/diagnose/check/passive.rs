//! The trials of real traffic: one for each client and target that it had, graded by its worst flow.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::untested::short_list;
use super::{Client, ConnectOutcome, Destination, Expect, Grade, Log, Trial, judge};
use crate::diagnose::{FlowReport, Party};

/// Keeps the flows of the watched clients, and notes the targets that none of them called.
pub fn select(log: &mut Log, flows: &mut Vec<FlowReport>) {
    let is_client = |client: &Client, party: &Party| match client.addresses.as_slice() {
        [] => party.host_network && party.node.as_ref() == Some(&client.node),
        addresses => addresses.contains(&party.address),
    };
    let clients = &log.watched_clients;
    flows.retain(|flow| clients.is_empty() || clients.iter().any(|it| is_client(it, &flow.client)));

    let is_called = |destination: &Destination| {
        let wanted = (destination.address.ip(), destination.address.port());
        flows.iter().any(|flow| {
            let ends = [(flow.dst, flow.dport), (flow.server.address, flow.server.port)];
            let fits = flow.dport.is_none() || flow.proto == destination.app_protocol.proto().to_string();
            fits && ends.iter().any(|&(address, port)| (address, port.unwrap_or(0)) == wanted)
        })
    };
    let idle = log.watched_destinations.iter().filter(|destination| !is_called(destination));
    let idle = short_list(
        idle.map(|destination| format!("{} {destination}", destination.name).trim_start().to_owned())
            .collect(),
    );
    log.not_tested.extend(idle.map(|idle| format!("{idle}, to which no traffic was seen")));
}

/// `first` is the place of the first of these flows in the report.
pub fn trials(flows: &[FlowReport], first: usize, expect: Expect) -> Vec<Trial> {
    let mut cells: BTreeMap<_, Vec<(Grade, usize)>> = BTreeMap::new();
    for (place, flow) in flows.iter().enumerate() {
        let key = (target_name(flow), address(flow), party_name(&flow.client));
        cells.entry(key).or_default().push((judge(expect, &ConnectOutcome::Sent, &flow.verdict), place));
    }
    let trial = |((target, address, client), graded): (_, Vec<(Grade, usize)>)| {
        let &(result, place) =
            graded.iter().min_by_key(|&&(grade, place)| (grade, flows[place].verdict.degraded.is_none()))?;
        let (flow, alike) = (&flows[place], graded.iter().filter(|(grade, _)| *grade == result).count());
        Some(Trial {
            group: "Real traffic".into(),
            client,
            target,
            address,
            result,
            seen: format!("{alike} of {} flows", graded.len()),
            flow: Some(first + place),
            cause: flow.verdict.cause,
            ms: flow.timing.round_trip_ms.filter(|_| result == Grade::Passed),
            is_service: flow.service.is_some(),
            port: format!("{}/{}", flow.dport.unwrap_or_default(), flow.proto),
            ..Trial::default()
        })
    };
    cells.into_iter().filter_map(trial).collect()
}

fn party_name(party: &Party) -> String {
    let host = party.node.clone().filter(|_| party.host_network);
    party.pod.clone().or(host).unwrap_or_else(|| party.address.to_string())
}

fn target_name(flow: &FlowReport) -> String {
    match (&flow.service, &flow.server) {
        (Some(service), _) => format!("svc/{service}"),
        (_, server) if server.address != flow.dst => String::new(),
        (_, Party { pod: Some(pod), .. }) => format!("pod/{pod}"),
        (_, Party { node: Some(node), host_network: true, .. }) => format!("node/{node}"),
        _ => String::new(),
    }
}

fn address(flow: &FlowReport) -> String {
    let address = flow.dport.map_or(flow.dst.to_string(), |port| SocketAddr::new(flow.dst, port).to_string());
    if flow.proto == "tcp" { address } else { format!("{address}/{}", flow.proto) }
}
