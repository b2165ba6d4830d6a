//! NetworkPolicy semantics: whether the policies that select a pod admit a packet, and why each rule does not.

use std::net::IpAddr;

use super::network_policy::{NetworkPolicy, Peer, Port, PortName, Rule, Side};
use super::objects::{NAMESPACE_NAME, Objects, Pod};
use super::selector::{Labels, Selector};
use crate::recording::Tuple;

/// A packet, as the policies on one side of one pod see it.
#[derive(Clone, Copy)]
pub struct Admission<'a> {
    pub objects: &'a Objects,
    pub pod: &'a Pod,
    pub side: Side,
    pub tuple: Tuple,
}

/// Why a peer or a port of a rule does not match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss<'a> {
    Port,
    /// The destination has no port of that name and protocol, or it has this other number.
    NamedPort(&'a str, Option<u16>),
    OutsideBlock,
    Excepted(ipnet::IpNet),
    /// Selectors match only pods, and no known pod has the address.
    NoPod,
    Namespace(&'a str),
    /// The selector needs the labels of a namespace that the objects lack.
    UnknownNamespace(&'a str),
    Labels(&'a Selector, &'a Labels),
}

impl<'a> Admission<'a> {
    /// The other end's address.
    pub fn remote(&self) -> IpAddr {
        self.side.remote_address(self.tuple)
    }

    /// The policies that select the pod on this side.
    pub fn isolating(self) -> impl Iterator<Item = &'a NetworkPolicy> {
        self.objects
            .policies_in(&self.pod.name.namespace)
            .filter(move |policy| policy.isolates(self.pod, self.side))
    }

    /// The first policy that admits the packet, with the number of its rule.
    pub fn admitted_by(&self) -> Option<(&'a NetworkPolicy, usize)> {
        self.isolating().find_map(|policy| {
            let place = policy.rules(self.side).iter().position(|rule| self.misses(rule).is_empty())?;
            Some((policy, place + 1))
        })
    }

    /// A pod that no policy selects is open.
    pub fn is_denied(&self) -> bool {
        self.isolating().next().is_some() && self.admitted_by().is_none()
    }

    /// Empty where the rule admits the packet. A rule needs one of its peers and one of its ports.
    pub fn misses(&self, rule: &'a Rule) -> Vec<Miss<'a>> {
        let peers: Option<Vec<_>> = rule.peers.iter().map(|peer| self.peer_miss(peer)).collect();
        let ports: Option<Vec<_>> = rule.ports.iter().map(|port| self.port_miss(port)).collect();
        peers.into_iter().chain(ports).flatten().collect()
    }

    fn peer_miss(&self, peer: &'a Peer) -> Option<Miss<'a>> {
        let address = self.remote();
        if let Some(block) = &peer.ip_block {
            if !block.cidr.contains(&address) {
                return Some(Miss::OutsideBlock);
            }
            return block.except.iter().find(|except| except.contains(&address)).copied().map(Miss::Excepted);
        }
        let Some(remote) = self.objects.pod_at(address) else { return Some(Miss::NoPod) };
        let namespace = remote.name.namespace.as_str();
        let in_scope = match &peer.namespace_selector {
            None => Some(namespace == self.pod.name.namespace),
            Some(selector) => self.selects_namespace(selector, namespace),
        };
        let mismatch = peer.pod_selector.as_ref().filter(|selector| !selector.matches(&remote.labels));
        match (in_scope, mismatch) {
            (Some(false), _) => Some(Miss::Namespace(namespace)),
            (_, Some(selector)) => Some(Miss::Labels(selector, &remote.labels)),
            (None, None) => Some(Miss::UnknownNamespace(namespace)),
            (Some(true), None) => None,
        }
    }

    /// Of a namespace that the objects lack, only the label with its name is known.
    fn selects_namespace(&self, selector: &Selector, namespace: &str) -> Option<bool> {
        if let Some(labels) = self.objects.namespace_labels(namespace) {
            return Some(selector.matches(labels));
        }
        let known = Labels([(NAMESPACE_NAME.to_owned(), namespace.to_owned())].into());
        selector.keys().all(|key| key == NAMESPACE_NAME).then(|| selector.matches(&known))
    }

    fn port_miss(&self, port: &'a Port) -> Option<Miss<'a>> {
        if port.protocol.0 != self.tuple.proto {
            return Some(Miss::Port);
        }
        match port.port.as_ref()? {
            &PortName::Number(first) => {
                (!(first..=port.end_port.unwrap_or(first)).contains(&self.tuple.dport)).then_some(Miss::Port)
            }
            // On both sides, a name is that of a port of the destination pod.
            PortName::Name(name) => {
                let declared = self.objects.pod_at(self.tuple.dst).into_iter().flat_map(|pod| &pod.ports);
                let named = declared.filter(|it| it.name == *name && it.protocol == port.protocol);
                let numbers: Vec<_> = named.map(|it| it.container_port).collect();
                (!numbers.contains(&self.tuple.dport))
                    .then(|| Miss::NamedPort(name, numbers.first().copied()))
            }
        }
    }
}
