//! The question that `policy` is asked about a discarded packet.

use std::net::{IpAddr, SocketAddr};

pub(super) use super::addresses::AddressKind;
use super::{Addresses, Allowance, DeniedPacket, NodeAddress};
use crate::Location;
use crate::kubernetes::Objects;
use podpath_netfilter::{Ending, RuleRef, RuleStep, Ruleset, Tracking};
use podpath_recording::{Snapshot, Tuple};

/// A packet that a rule discarded, and all that is known around it.
#[derive(Clone, Copy)]
pub struct DropContext<'a> {
    pub ruleset: &'a Ruleset,
    pub ending: &'a Ending,
    pub objects: &'a Objects,
    pub node: Option<&'a str>,
    /// The namespace that the rules are in.
    pub host: Option<&'a Snapshot>,
    /// Where the rules are a pod's own: its address.
    pub in_pod: Option<IpAddr>,
    /// The flow as its client named it, before any NAT.
    pub client: Option<Tuple>,
    /// The rule saw the tunnel packet, and not the flow inside it.
    pub is_tunnel: bool,
    pub is_reply: bool,
    pub tracking: Tracking,
    /// Whose address this is, by the nodes' snapshots.
    pub owner: &'a dyn Fn(IpAddr) -> Option<NodeAddress>,
    /// Whether the node's rules, as they were last read, accept the packet.
    pub is_accepted_later: &'a dyn Fn() -> bool,
    pub allowance: Option<Allowance>,
}

impl<'a> DropContext<'a> {
    pub fn new(ruleset: &'a Ruleset, ending: &'a Ending, objects: &'a Objects) -> Self {
        Self {
            ruleset,
            ending,
            objects,
            node: None,
            host: None,
            in_pod: None,
            client: None,
            is_tunnel: false,
            is_reply: false,
            tracking: Tracking::Unknown,
            owner: &|_| None,
            is_accepted_later: &|| false,
            allowance: None,
        }
    }

    /// The packet as the rule saw it.
    pub(super) fn seen(&self) -> Tuple {
        self.ending.packet.tuple
    }

    pub(super) fn node_name(&self) -> &str {
        self.node.unwrap_or("the node")
    }

    /// The network namespace that the rules are in.
    pub(super) fn location(&self) -> Location {
        let node = self.node.map(str::to_owned);
        match self.in_pod {
            Some(address) => Location::Pod { node, address },
            None => Location::Node { node },
        }
    }

    /// The steps that led into the deciding rule's chain, the innermost first, after the rule's own.
    pub(super) fn stack(&self) -> impl Iterator<Item = &'a RuleStep> {
        RuleStep::enclosing(&self.ending.steps)
    }

    /// All the steps in the deciding rule's table and hook.
    pub(super) fn steps_beside(&self, rule: &'a RuleRef) -> impl Iterator<Item = &'a RuleStep> {
        let key = |rule: &'a RuleRef| (rule.backend, rule.family, &rule.table, rule.hook);
        self.ending.steps.iter().filter(move |step| key(&step.rule) == key(rule))
    }

    pub(super) fn addresses(&self) -> Addresses<'a> {
        Addresses { objects: self.objects, host: self.host, owner: self.owner }
    }

    pub(super) fn address_kind(&self, address: IpAddr) -> AddressKind {
        self.addresses().kind(address)
    }

    pub(super) fn pod_name(&self, address: IpAddr) -> String {
        self.addresses().pod_name(address)
    }

    pub(super) fn denied_packet(&self) -> DeniedPacket<'a> {
        let Self { node, client, is_tunnel, is_reply, is_accepted_later, .. } = *self;
        let (addresses, seen) = (self.addresses(), self.seen());
        DeniedPacket { addresses, node, seen, client, is_tunnel, is_reply, is_accepted_later }
    }
}

/// As in `TCP 10250`, or `ICMP`. Port 0 stands for one that is not known.
pub(super) fn proto_and_port(tuple: Tuple) -> String {
    let proto = tuple.proto.to_string().to_uppercase();
    match (tuple.proto.has_ports(), tuple.dport) {
        (true, 1..) => format!("{proto} {}", tuple.dport),
        _ if proto.starts_with(|c: char| c.is_ascii_digit()) => format!("IP protocol {proto}"),
        _ => proto,
    }
}

pub(super) fn destination_of(tuple: Tuple) -> String {
    if tuple.proto.has_ports() {
        SocketAddr::new(tuple.dst, tuple.dport).to_string()
    } else {
        tuple.dst.to_string()
    }
}

/// Whether any of a rule's comments holds these words.
pub(super) fn has_comment(rule: &RuleRef, words: &str) -> bool {
    rule.comments.iter().any(|comment| comment.contains(words))
}

/// A rule's words outside its comments, which may say anything.
pub(super) fn unquoted_words(text: &str) -> impl Iterator<Item = &str> {
    text.split('"').step_by(2).flat_map(str::split_whitespace)
}
