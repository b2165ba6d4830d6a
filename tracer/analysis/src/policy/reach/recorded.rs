//! What a change would do to the flows of a report.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::{Evaluator, Packet, Question, Reply};
use crate::diagnose::FlowReport;
use crate::kubernetes::Objects;

/// One reply for each client, server and port, in the order denied, unknown, allowed.
pub fn replay_flows(flows: &[FlowReport], objects: &Objects, changed: &Objects) -> Vec<Reply> {
    let mut counts: BTreeMap<Question, usize> = BTreeMap::new();
    flows.iter().filter_map(question).for_each(|question| *counts.entry(question).or_default() += 1);
    let (before, after) = (Evaluator::new(objects), Evaluator::new(changed));
    let reply = |(question, count): (Question, usize)| {
        let Packet { proto, source, destination, port, .. } = question.packet;
        let (from, to) = (name(source, objects), name(destination, objects));
        let reply = Reply::new(&from, &to, proto, proto.has_ports().then_some(port));
        Reply { flows: Some(count), ..reply.answered(&[question], &after, Some(&before)) }
    };
    let mut replies: Vec<_> = counts.into_iter().map(reply).collect();
    replies.sort_by_key(|reply| (reply.result, std::cmp::Reverse(reply.before)));
    replies
}

/// A flow's next connection has another source port.
fn question(flow: &FlowReport) -> Option<Question> {
    let sent = flow.tuples.first()?;
    let (destination, port) = (flow.server.address, flow.server.port.unwrap_or(sent.dport));
    let packet = Packet { source_port: None, destination, port, ..Packet::from(*sent) };
    let packet = if sent.proto.has_ports() { packet } else { Packet { port: 0, ..packet } };
    let is_translated = sent.proto.has_ports() && sent.destination() != SocketAddr::new(destination, port);
    Some(Question { packet, service: is_translated.then(|| sent.destination()) })
}

fn name(address: IpAddr, objects: &Objects) -> String {
    (objects.pod_at(address).map(|pod| format!("pod/{}", pod.name)))
        .or_else(|| objects.node_at(address).map(|node| format!("node/{node}")))
        .unwrap_or_else(|| address.to_string())
}
