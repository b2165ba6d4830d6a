//! What is different about the packet, for each condition of a rule that it does not meet.

use std::net::IpAddr;

use super::DeniedPacket;
use crate::kubernetes::Protocol;
use crate::kubernetes::policy::{Condition, End, Part, Term, is_own_label};
use crate::policy::context::proto_and_port;
use crate::policy::reach::{Endpoint, Miss, RuleWalk, Why};
use crate::prose::list;

const MAX_CLAUSES: usize = 4;

impl DeniedPacket<'_> {
    pub(in crate::policy) fn misses(&self, walk: &RuleWalk<'_>) -> String {
        let mut clauses = Vec::new();
        for clause in walk.misses.iter().flat_map(|miss| self.miss(miss)) {
            if !clauses.contains(&clause) {
                clauses.push(clause);
            }
        }
        clauses.truncate(MAX_CLAUSES);
        list(&clauses, MAX_CLAUSES)
    }

    fn miss(&self, miss: &Miss<'_>) -> Vec<String> {
        let end = end_of(miss.condition);
        let seen = self.seen;
        let address = if end == End::Source { seen.src } else { seen.dst };
        let who = match (end == End::Source) != self.is_reply {
            _ if self.is_tunnel => "that end of the tunnel",
            true => "the client",
            false => "the target",
        };
        let clause = match miss.why {
            Why::Differs => self.difference(miss.condition, address),
            Why::Excluded(range) => format!("{address} is in the exception {range}"),
            Why::NoEndpoint => self.no_pod(who, address),
            Why::Term { term, endpoint } => match (term.part, endpoint.namespace()) {
                (Part::Pod, _) | (Part::NamespaceName | Part::Namespace | Part::ServiceAccount, None) => {
                    self.no_pod(who, address)
                }
                _ => failed_term(who, term, endpoint),
            },
            Why::Selected(endpoint) => format!("the notSelector picks the {endpoint}"),
            // What a name stands for is told before the port that was asked for.
            Why::NamedPort { name, number: Some(number) } => {
                return vec![format!("{name} is port {number}"), self.difference(miss.condition, address)];
            }
            Why::NamedPort { name, number: None } => {
                format!("{who} has no {} port named {name}", Protocol(seen.proto))
            }
            Why::NotBackend if end == End::Source => format!("{address} is not one of its backends"),
            Why::NotBackend => format!("{} of {address} is not one of its backends", proto_and_port(seen)),
            Why::Unknown(unknown) => unknown.to_string(),
        };
        vec![clause]
    }

    fn difference(&self, condition: &Condition, address: IpAddr) -> String {
        match condition {
            Condition::IpVersion(_) => format!("this is IPv{}", if address.is_ipv6() { 6 } else { 4 }),
            Condition::Nets { negated: true, .. } => {
                format!("none of its exceptions has the IP version of {address}")
            }
            Condition::Nets { .. } => format!("{address} is outside its address ranges"),
            // The client's port differs with each connection, and similar flows must get the same words.
            Condition::Ports { end: End::Source, .. } => "the source port is another".to_owned(),
            _ if self.is_reply && !self.is_tunnel => "this is a reply, to the client's own port".to_owned(),
            _ => format!("this is {}", proto_and_port(self.seen)),
        }
    }

    fn no_pod(&self, who: &str, address: IpAddr) -> String {
        match self.addresses.is_node(address) {
            true => format!("{who} is a node, not a pod"),
            false => format!("no pod in the saved objects has the address {address}"),
        }
    }
}

fn end_of(condition: &Condition) -> End {
    match condition {
        Condition::Nets { end, .. }
        | Condition::Selector { end, .. }
        | Condition::Ports { end, .. }
        | Condition::Service { end, .. } => *end,
        _ => End::Destination,
    }
}

fn failed_term(who: &str, term: &Term, endpoint: Endpoint<'_>) -> String {
    let who = if let Endpoint::Pod(_) = endpoint { who.to_owned() } else { format!("the {endpoint}") };
    match (term.part, endpoint) {
        (Part::NamespaceName | Part::Namespace, _) => {
            format!("{who} is in the namespace {}", endpoint.namespace().unwrap_or_default())
        }
        (Part::ServiceAccount, Endpoint::Pod(pod)) => {
            format!("{who} has the service account {}", pod.service_account())
        }
        _ => {
            let held =
                term.expression.keys().into_iter().map(|key| match (endpoint.labels().get(key), endpoint) {
                    (Some(value), _) => format!("{key}={value}"),
                    (None, _) if is_own_label(key) => format!("no label {key}"),
                    (None, _) => format!("a {key} that does not match"),
                });
            match list(&held.collect::<Vec<_>>(), MAX_CLAUSES) {
                labels if labels.is_empty() => format!("its selector does not pick {who}"),
                labels => format!("{who} has {labels}"),
            }
        }
    }
}
