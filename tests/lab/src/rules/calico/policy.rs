//! A NetworkPolicy as Calico's chain of allow rules.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde_json::Value;

use super::rule::{Action, End, Match, Rule};
use super::selector::{self, list};
use super::{ACCEPT, Felix, Set, short_hash};
use crate::{Calico, Family, Pod, Protocol};

/// How many ports one `multiport` match takes. A range counts as two.
const MULTIPORT_SLOTS: usize = 15;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn pick<T>(self, ingress: T, egress: T) -> T {
        if self == Self::Ingress { ingress } else { egress }
    }

    pub fn name(self) -> &'static str {
        self.pick("ingress", "egress")
    }
}

#[derive(Clone, Copy)]
pub(super) struct Policy<'a>(pub &'a Value);

impl<'a> Policy<'a> {
    pub fn name(self) -> &'a str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn namespace(self) -> &'a str {
        self.0["metadata"]["namespace"].as_str().unwrap_or("default")
    }

    pub fn selector(self) -> &'a Value {
        &self.0["spec"]["podSelector"]
    }

    fn rules(self, direction: Direction) -> &'a [Value] {
        list(&self.0["spec"][direction.name()])
    }

    pub fn applies(self, pod: &Pod, direction: Direction) -> bool {
        let isolates = match list(&self.0["spec"]["policyTypes"]) {
            [] => direction == Direction::Ingress || !self.rules(direction).is_empty(),
            types => types.iter().any(|kind| kind == direction.pick("Ingress", "Egress")),
        };
        isolates && self.namespace() == pod.namespace && selector::matches(self.selector(), &pod.labels)
    }
}

/// The ports that a rule admits for one protocol. With none listed, it admits all.
#[derive(Default)]
struct Ports<'a> {
    all: bool,
    ranges: Vec<(u16, u16)>,
    names: Vec<&'a str>,
}

fn ports_by_protocol(rule: &Value) -> BTreeMap<Protocol, Ports<'_>> {
    let number = |value: &Value| value.as_u64().and_then(|port| u16::try_from(port).ok());
    let mut protocols: BTreeMap<_, Ports> = BTreeMap::new();
    for entry in list(&rule["ports"]) {
        let ports = protocols.entry(Protocol::from_field(entry["protocol"].as_str())).or_default();
        match (number(&entry["port"]), entry["port"].as_str()) {
            (Some(first), _) => ports.ranges.push((first, number(&entry["endPort"]).unwrap_or(first))),
            (None, Some(name)) => ports.names.push(name),
            (None, None) => ports.all = true,
        }
    }
    protocols
}

impl<'a> Felix<'a> {
    /// Adds a policy's chain for one direction, and returns its name.
    pub(super) fn policy_chain(&mut self, policy: Policy, direction: Direction) -> String {
        let (namespace, name) = (policy.namespace(), policy.name());
        let old_name = format!("{namespace}/knp.default.{name}");
        let (id, owner) = match self.cluster.calico {
            Calico::V3_27 | Calico::V3_28 => (old_name.clone(), format!("Policy {old_name}")),
            Calico::V3_29 | Calico::V3_30 => (format!("default/{old_name}"), format!("Policy {old_name}")),
            Calico::V3_32 => {
                (format!("knp/{namespace}/{name}"), format!("KubernetesNetworkPolicy {namespace}/{name}"))
            }
        };
        let mut rules = Vec::new();
        for rule in policy.rules(direction) {
            let protocols = ports_by_protocol(rule);
            let mut protocols: Vec<_> = protocols.iter().map(Some).collect();
            let mut peers: Vec<_> = list(&rule[direction.pick("from", "to")]).iter().map(Some).collect();
            if protocols.is_empty() {
                protocols.push(None);
            }
            if peers.is_empty() {
                peers.push(None);
            }
            for ports in protocols {
                for &peer in &peers {
                    rules.extend(self.allow(namespace, direction, peer, ports).into_iter().flatten());
                }
            }
        }
        let chain = self.chain_name(direction.pick("cali-pi-", "cali-po-"), &id);
        self.named_chain(&chain, &format!("{owner} {}", direction.name()), rules);
        chain
    }

    /// The rules that admit one peer on one protocol's ports, unless the peer is of the other family.
    fn allow(
        &mut self,
        namespace: &str,
        direction: Direction,
        peer: Option<&Value>,
        ports: Option<(&Protocol, &Ports)>,
    ) -> Option<Vec<Rule>> {
        let end = direction.pick(End::Source, End::Destination);
        let mut matches: Vec<_> = ports.map(|(&protocol, _)| Match::Proto(protocol)).into_iter().collect();
        let mut exceptions = Vec::new();
        let mut servers = ("all()".to_owned(), self.cluster.pods.iter().collect());
        if let Some(block) = peer.and_then(|peer| peer.get("ipBlock")).filter(|block| block.is_object()) {
            let network = |value: &Value| value.as_str()?.parse::<IpNet>().ok();
            let cidr = network(&block["cidr"]).filter(|cidr| Family::of(cidr.addr()) == self.family)?;
            matches.push(Match::Net(end, cidr.trunc().to_string()));
            exceptions.extend(list(&block["except"]).iter().filter_map(network));
        } else if let Some(peer) = peer {
            let (selector, pods) = self.selected(namespace, peer);
            let members = pods.iter().map(|pod| pod.address[self.family].to_string()).collect();
            let set =
                self.set(&format!("s:{}", short_hash(&format!("s:{selector}"))), Set::Networks(members));
            matches.push(Match::InSet(end, set));
            if direction == Direction::Egress {
                servers = (selector, pods);
            }
        }

        // One rule can only say "and". Alternatives and exceptions work on a scratch bit, which it then requires.
        let [hit, spare] = self.scratch();
        let mut rules = Vec::new();
        let mut alternatives =
            ports.map(|(&protocol, ports)| self.port_matches(protocol, ports, &servers)).unwrap_or_default();
        if let (Some((&protocol, _)), 2..) = (ports, alternatives.len()) {
            rules.push(Action::clear(hit | spare).always());
            rules.extend(
                alternatives.drain(..).map(|ports| Action::set(hit).when([Match::Proto(protocol), ports])),
            );
        } else if !exceptions.is_empty() {
            rules.push(Action::Mark(hit, hit | spare).always());
        }
        rules.extend(
            exceptions.iter().map(|net| Action::clear(hit).when([Match::Net(end, net.trunc().to_string())])),
        );
        matches.extend(alternatives);
        if !rules.is_empty() {
            matches.push(Match::MarkSet(hit));
        }
        rules.extend([Action::set(ACCEPT).when(matches), Action::Return.when([Match::MarkSet(ACCEPT)])]);
        Some(rules)
    }

    /// A text that stands for a peer's selectors, and the pods of all nodes that they pick.
    fn selected(&self, namespace: &str, peer: &Value) -> (String, Vec<&'a Pod>) {
        let (of_pods, of_namespaces) = (&peer["podSelector"], &peer["namespaceSelector"]);
        let in_namespace = |pod: &Pod| match of_namespaces {
            Value::Null => pod.namespace == namespace,
            _ => selector::matches(of_namespaces, &self.cluster.labels_of_namespace(&pod.namespace)),
        };
        let pods = self
            .cluster
            .pods
            .iter()
            .filter(|pod| in_namespace(pod) && selector::matches(of_pods, &pod.labels));
        let scope = if of_namespaces.is_null() { namespace.to_owned() } else { of_namespaces.to_string() };
        (format!("{scope} && {of_pods}"), pods.collect())
    }

    /// Matches of which one must hold. A named port is looked up in each of the `servers`.
    fn port_matches(
        &mut self,
        protocol: Protocol,
        ports: &Ports,
        servers: &(String, Vec<&Pod>),
    ) -> Vec<Match> {
        if ports.all {
            return Vec::new();
        }
        let slots = |ranges: &[(u16, u16)]| {
            ranges.iter().map(|(first, last)| 1 + usize::from(first != last)).sum::<usize>()
        };
        let mut lists: Vec<Vec<(u16, u16)>> = Vec::new();
        for &range in &ports.ranges {
            match lists.last_mut().filter(|list| slots(list) + slots(&[range]) <= MULTIPORT_SLOTS) {
                Some(list) => list.push(range),
                None => lists.push(vec![range]),
            }
        }
        let mut matches: Vec<_> = lists.into_iter().map(|ranges| Match::Ports(protocol, ranges)).collect();
        let (selector, pods) = servers;
        for &name in &ports.names {
            let family = self.family;
            let members = pods.iter().flat_map(|pod| {
                let named = pod.ports.iter().filter(|port| port.name == name && port.protocol == protocol);
                named.map(move |port| (pod.address[family], protocol, port.number))
            });
            let id = format!("n:{}", short_hash(&format!("n:{selector},{},{name}", protocol.name())));
            matches.push(Match::NamedPort(self.set(&id, Set::Ports(members.collect()))));
        }
        matches
    }
}
