//! The question that `policy` is asked about a discarded packet, and its answer.

use std::net::{IpAddr, SocketAddr};

use super::{Admit, Objects};
use crate::cause::Cause;
use crate::netfilter::{Ending, RuleRef, Ruleset, Step, Tracking};
use crate::recording::{RouteQuery, Snapshot, Tuple};

/// A packet that a rule discarded, and all that is known around it.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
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
    pub owner: &'a dyn Fn(IpAddr) -> Option<Owner>,
}

/// The node that has an address on one of its own devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub node: String,
    /// That device is a tunnel.
    pub tunnel: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub cause: Cause,
    /// What follows "dropped on NODE", as in `by the NetworkPolicy default/deny-all`.
    pub summary: String,
    pub policies: Vec<String>,
    pub why: Vec<String>,
    pub fix: Option<Fix>,
    /// What the fix does not do.
    pub fix_note: Option<String>,
    /// For a NetworkPolicy: what `-o fix` needs.
    pub admit: Option<Admit>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fix {
    /// To run as root on the node that has the rule.
    Command(String),
    Advice(String),
}

impl Account {
    pub(super) fn new(cause: Cause, summary: impl Into<String>) -> Self {
        Self {
            cause,
            summary: summary.into(),
            policies: Vec::new(),
            why: Vec::new(),
            fix: None,
            fix_note: None,
            admit: None,
        }
    }

    pub(super) fn because(mut self, why: impl Into<String>) -> Self {
        self.why.push(why.into());
        self
    }

    pub(super) fn advising(self, advice: impl Into<String>) -> Self {
        Self { fix: Some(Fix::Advice(advice.into())), ..self }
    }
}

/// What an address is, where it is not a known pod's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// Without a name where only this node's routes say so.
    Tunnel(Option<String>),
    Node(String),
    /// An address of the pod network.
    SomePod,
    Unknown,
}

impl<'a> Scene<'a> {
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
        }
    }

    /// The packet as the rule saw it.
    pub(super) fn seen(&self) -> Tuple {
        self.ending.packet.tuple
    }

    pub(super) fn node_name(&self) -> &str {
        self.node.unwrap_or("the node")
    }

    /// The steps that led into the deciding rule's chain, the innermost first, after the rule's own.
    pub(super) fn stack(&self) -> impl Iterator<Item = &'a Step> {
        Step::enclosing(&self.ending.steps)
    }

    /// All the steps in the deciding rule's table and hook.
    pub(super) fn steps_beside(&self, rule: &'a RuleRef) -> impl Iterator<Item = &'a Step> {
        let key = |rule: &'a RuleRef| (rule.backend, rule.family, &rule.table, rule.hook);
        self.ending.steps.iter().filter(move |step| key(&step.rule) == key(rule))
    }

    pub(super) fn holder(&self, address: IpAddr) -> Holder {
        if let Some(Owner { node, tunnel }) = (self.owner)(address) {
            return if tunnel { Holder::Tunnel(Some(node)) } else { Holder::Node(node) };
        }
        if let Some(node) = self.objects.tunnel_owner(address) {
            return Holder::Tunnel(Some(node.to_owned()));
        }
        if let Some(node) = self.objects.node_at(address) {
            return Holder::Node(node.to_owned());
        }
        match self.holder_by_routes(address) {
            Holder::Unknown if self.objects.node_of_pod_address(address).is_some() => Holder::SomePod,
            holder => holder,
        }
    }

    /// Calico and flannel route each node's pods by way of that node's tunnel address.
    fn holder_by_routes(&self, address: IpAddr) -> Holder {
        let Some(host) = self.host else { return Holder::Unknown };
        let Some(hop) = host.route(&RouteQuery::to(address)).next_hops().first() else {
            return Holder::Unknown;
        };
        match host.link(hop.device) {
            Some(link) if link.tunnel.is_some() && hop.gateway == Some(address) => Holder::Tunnel(None),
            Some(link) if link.to_pod || link.tunnel.as_ref().is_some_and(|tunnel| tunnel.vni.is_some()) => {
                Holder::SomePod
            }
            _ => Holder::Unknown,
        }
    }

    /// As in `the pod kube-system/coredns-x2x`, or `the pod at 10.42.0.7`.
    pub(super) fn pod_name(&self, address: IpAddr) -> String {
        match self.objects.pod_at(address) {
            Some(pod) => format!("the pod {}", pod.name),
            None => format!("the pod at {address}"),
        }
    }
}

/// As in `TCP 10250`, or `ICMP`. Port 0 stands for one that is not known.
pub(super) fn service_of(tuple: Tuple) -> String {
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
pub(super) fn says(rule: &RuleRef, words: &str) -> bool {
    rule.comments.iter().any(|comment| comment.contains(words))
}

impl Step {
    /// The last step, and then those that led into its chain, the innermost first.
    pub fn enclosing(steps: &[Self]) -> impl Iterator<Item = &Self> {
        let mut depth = usize::MAX;
        steps.iter().rev().filter(move |step| {
            let encloses = step.depth < depth;
            depth = depth.min(step.depth);
            encloses
        })
    }
}
