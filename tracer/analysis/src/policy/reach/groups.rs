//! Groups the endpoints that no policy can tell apart, so that one of them answers for all.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::parties::Member;
use super::{Endpoint, Evaluator, Subject};
use crate::kubernetes::policy::{Condition, EndpointSelector, Expression};
use crate::kubernetes::{Labels, Name};
use crate::policy::Side;

/// Equal endpoints. The second is on another node than the first, if any is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group<'a> {
    pub first: Member<'a>,
    pub second: Option<Member<'a>>,
}

impl<'a> Group<'a> {
    pub fn of(member: Member<'a>) -> Self {
        Self { first: member, second: None }
    }

    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        [Some(self.first), self.second].into_iter().flatten()
    }

    /// A client of this group and a server of the other: on different nodes if possible, or else different pods.
    pub fn pair(&self, servers: &Self) -> (Member<'a>, Member<'a>) {
        let pairs = self.members().flat_map(|client| servers.members().map(move |server| (client, server)));
        let closeness = |(client, server): &(Member, Member)| {
            (client.node == server.node, client.address == server.address)
        };
        pairs.min_by_key(closeness).unwrap_or((self.first, servers.first))
    }
}

fn digest(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// All that some sets of objects' policies ask about an endpoint.
pub(super) struct Grouper<'e, 'a> {
    evaluators: &'e [&'e Evaluator<'a>],
    /// The values that each label is compared with. None where a part of the value is enough.
    labels: HashMap<&'a str, Option<HashSet<&'a str>>>,
    nets: HashSet<IpNet>,
    prefix_lengths: BTreeSet<u8>,
    /// A digest of the Services that rules name, by the address of each backend.
    backends: HashMap<IpAddr, u64>,
    has_early_policies: bool,
    nodes: HashMap<&'a str, u64>,
}

impl<'e, 'a> Grouper<'e, 'a> {
    pub fn new(evaluators: &'e [&'e Evaluator<'a>]) -> Self {
        let (labels, nets, prefix_lengths, backends, nodes) = Default::default();
        let mut grouper =
            Self { evaluators, labels, nets, prefix_lengths, backends, has_early_policies: false, nodes };
        evaluators.iter().for_each(|evaluator| grouper.learn(evaluator));
        grouper.prefix_lengths = grouper.nets.iter().map(IpNet::prefix_len).collect();
        let nodes = evaluators.iter().flat_map(|evaluator| evaluator.objects.nodes());
        grouper.nodes = nodes.map(|node| (node.name.as_str(), grouper.node_digest(&node.name))).collect();
        grouper
    }

    fn learn(&mut self, evaluator: &Evaluator<'a>) {
        let policies = evaluator.objects.policy_objects();
        let mut services: BTreeSet<&Name> = BTreeSet::new();
        for policy in policies.policies() {
            self.has_early_policies |= policy.pre_dnat || policy.do_not_track;
            self.learn_labels(&policy.subject);
            for condition in
                [Side::Ingress, Side::Egress].into_iter().flat_map(|side| policy.conditions(side))
            {
                match condition {
                    Condition::Selector { selector, .. } => self.learn_labels(selector),
                    Condition::Nets { nets, .. } => self.nets.extend(nets.iter().map(IpNet::trunc)),
                    Condition::Service { name, .. } => services.extend([name]),
                    _ => {}
                }
            }
        }
        self.nets.extend(policies.network_sets().flat_map(|set| &set.nets).map(IpNet::trunc));
        self.nets.extend(policies.pools().map(|pool| pool.range.trunc()));
        for slice in services.into_iter().flat_map(|service| evaluator.objects.slices_of(service)) {
            let ports: Vec<_> = slice.ports.iter().map(|port| (port.protocol, port.port)).collect();
            for backend in &slice.backends {
                let sum = self.backends.entry(backend.address).or_default();
                *sum = sum.wrapping_add(digest((&slice.name.namespace, &slice.service, &ports)));
            }
        }
    }

    fn learn_labels(&mut self, selector: &'a EndpointSelector) {
        let mut learn = |leaf: &'a Expression| match leaf {
            Expression::Has(key) => drop(self.labels.entry(key).or_insert_with(|| Some(HashSet::default()))),
            Expression::In(key, values) => {
                let known = self.labels.entry(key).or_insert_with(|| Some(HashSet::default()));
                known.iter_mut().for_each(|known| known.extend(values.iter().map(String::as_str)));
            }
            Expression::Contains(key, _) | Expression::StartsWith(key, _) | Expression::EndsWith(key, _) => {
                self.labels.insert(key, None);
            }
            _ => {}
        };
        selector.terms.iter().for_each(|term| term.expression.for_each_leaf(&mut learn));
    }

    /// In the order of their first members.
    pub fn groups(&self, members: impl IntoIterator<Item = Member<'a>>) -> Vec<Group<'a>> {
        let (mut groups, mut places) = (Vec::<Group>::new(), HashMap::default());
        for member in members {
            let place = *places.entry(self.member_digest(&member)).or_insert(groups.len());
            match groups.get_mut(place) {
                None => groups.push(Group::of(member)),
                Some(group) if group.second.is_none_or(|it| it.node == group.first.node) => {
                    group.second = Some(member);
                }
                Some(_) => {}
            }
        }
        groups
    }

    fn member_digest(&self, member: &Member<'a>) -> u64 {
        let node = member.node.and_then(|node| self.nodes.get(node));
        let own = match (member.isolated_pod(), member.node) {
            (None, Some(node)) => self.addresses_digest(node),
            _ => 0,
        };
        digest((node, own, self.address_digest(member.address)))
    }

    /// A node's own packets come from any of these.
    fn addresses_digest(&self, node: &str) -> u64 {
        let nodes = self.evaluators.iter().filter_map(|evaluator| evaluator.objects.node(node));
        let addresses = nodes.flat_map(|node| node.addresses.iter().chain(&node.tunnel_addresses));
        digest(addresses.map(|&address| self.address_digest(address)).collect::<Vec<_>>())
    }

    fn address_digest(&self, address: IpAddr) -> u64 {
        let around = self.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok());
        let nets: Vec<_> = around.map(|net| net.trunc()).filter(|net| self.nets.contains(net)).collect();
        let mut endpoints = Vec::new();
        for evaluator in self.evaluators {
            match evaluator.objects.pod_at(address) {
                Some(pod) => endpoints.push(self.endpoint_digest(Endpoint::Pod(pod))),
                None => endpoints.extend(
                    evaluator.endpoints_at(address).iter().map(|it| self.endpoint_digest(it.endpoint)),
                ),
            }
        }
        digest((address.is_ipv6(), nets, self.backends.get(&address), endpoints))
    }

    fn endpoint_digest(&self, endpoint: Endpoint<'_>) -> u64 {
        let rest = match endpoint {
            Endpoint::Pod(pod) => digest((pod.service_account(), &pod.ports)),
            Endpoint::Host(host) => digest((&host.profiles, &host.ports)),
            Endpoint::Set(_) => 0,
        };
        digest((endpoint.namespace(), self.labels_digest(endpoint.labels()), rest))
    }

    fn labels_digest(&self, labels: &Labels) -> u64 {
        let compared = labels.0.iter().filter_map(|(key, value)| {
            let matters =
                self.labels.get(key.as_str())?.as_ref().is_none_or(|known| known.contains(value.as_str()));
            Some((key, matters.then_some(value)))
        });
        digest(compared.collect::<Vec<_>>())
    }

    /// What a node does to the packets that pass it.
    pub fn node_class(&self, node: Option<&str>) -> Option<u64> {
        self.nodes.get(node?).copied()
    }

    fn node_digest(&self, name: &'a str) -> u64 {
        let mut parts = Vec::new();
        for evaluator in self.evaluators {
            let policies = evaluator.objects.policy_objects();
            for host in policies.host_endpoints_on(name) {
                let selected = evaluator.selected(Subject::Host(host), evaluator.dialects[0]);
                let ids: Vec<_> = selected.iter().map(|it| &it.policy.id).collect();
                parts.push(digest((&host.interface, &host.profiles, ids)));
            }
            parts.push(digest(policies.felix_setting(name, |_| Some(())).map(|((), name)| name)));
            let Some(node) = evaluator.objects.node(name) else { continue };
            parts.extend(node.tunnels.iter().map(|(tunnel, _)| digest(tunnel)));
            if policies.pools().any(|pool| pool.cross_subnet) {
                parts.extend(node.calico_addresses.iter().map(|own| digest(own.trunc())));
            }
            // These also see the tunnel's own packets.
            if self.has_early_policies || (node.has_flannel && policies.host_endpoints().next().is_some()) {
                parts.extend(node.addresses.iter().map(|&address| self.address_digest(address)));
            }
        }
        digest(parts)
    }
}
