//! The result for each pair of a sender and a receiver, under one set of objects. Between two pods it is the worst
//! of three parts, each of which many pairs share: the client's egress, the server's ingress, and their nodes.

use std::cell::{OnceCell, RefCell};

use foldhash::HashMap;

use super::cluster::Cluster;
use super::sweep::{Outcomes, Sweep};
use crate::kubernetes::policy::{Condition, End, Policy};
use crate::policy::Side;
use crate::policy::reach::groups::{Group, Grouper};
use crate::policy::reach::matching::Matcher;
use crate::policy::reach::{Evaluator, Packet, Question, Reach, Subject};

/// A sender and a receiver, by their places in the cluster, and two of their members' connection.
#[derive(Clone, Copy)]
pub struct Pair {
    pub sender: usize,
    pub receiver: usize,
    pub question: Question,
    pub on_one_node: bool,
}

/// Each sender and each receiver as a packet of which only its own end counts.
pub struct Ends {
    pub senders: Vec<Packet>,
    pub receivers: Vec<Packet>,
}

impl Ends {
    pub fn of(cluster: &Cluster<'_>) -> Self {
        let packet = |group: &Group, proto, port| {
            let address = group.first.address;
            Packet { proto, source: address, source_port: None, destination: address, port }
        };
        Self {
            senders: cluster.senders.iter().map(|it| packet(it, podpath_recording::Proto::TCP, 0)).collect(),
            receivers: cluster.receivers.iter().map(|it| packet(&it.group, it.proto, it.port)).collect(),
        }
    }
}

pub struct Sweeps<'e, 'a> {
    egress: Sweep<'e, 'a>,
    ingress: Sweep<'e, 'a>,
}

impl<'e, 'a> Sweeps<'e, 'a> {
    pub fn new(evaluator: &'e Evaluator<'a>, ends: &'e Ends) -> Self {
        Self {
            egress: Sweep::new(evaluator, Side::Egress, &ends.receivers),
            ingress: Sweep::new(evaluator, Side::Ingress, &ends.senders),
        }
    }
}

pub struct Results<'e, 'a> {
    evaluator: &'e Evaluator<'a>,
    ends: &'e Ends,
    sweeps: &'e Sweeps<'e, 'a>,
    egress: Vec<OnceCell<Outcomes>>,
    ingress: Vec<OnceCell<Outcomes>>,
    /// None where no node has a say in what passes between pods.
    hosts: Option<Hosts>,
}

/// Senders, and receivers, that are alike to all host endpoints have one class.
struct Hosts {
    senders: Vec<usize>,
    receivers: Vec<usize>,
    known: RefCell<HashMap<(usize, usize, bool), Reach>>,
}

impl<'e, 'a> Results<'e, 'a> {
    pub fn new(
        evaluator: &'e Evaluator<'a>,
        cluster: &Cluster<'a>,
        grouper: &Grouper<'_, 'a>,
        ends: &'e Ends,
        sweeps: &'e Sweeps<'e, 'a>,
    ) -> Self {
        let cells = |count| std::iter::repeat_with(OnceCell::new).take(count).collect();
        let (egress, ingress) = (cells(ends.senders.len()), cells(ends.receivers.len()));
        Self {
            evaluator,
            ends,
            sweeps,
            egress,
            ingress,
            hosts: Hosts::new(evaluator, cluster, grouper, ends),
        }
    }

    pub fn of(&self, pair: &Pair, are_pods: bool) -> Reach {
        let Pair { sender, receiver, question, on_one_node } = *pair;
        if !are_pods {
            return self.evaluator.answer(&question).result;
        }
        let outcomes = |sweep: &Sweep<'e, 'a>, packet: Packet| {
            let pod = self.evaluator.objects.pod_at(packet.source).expect("both ends are pods");
            sweep.outcomes(self.evaluator, pod, packet)
        };
        let egress =
            self.egress[sender].get_or_init(|| outcomes(&self.sweeps.egress, self.ends.senders[sender]));
        let ingress = self.ingress[receiver]
            .get_or_init(|| outcomes(&self.sweeps.ingress, self.ends.receivers[receiver]));
        let of_pods = egress.of(receiver).min(ingress.of(sender));
        let Some(hosts) = self.hosts.as_ref().filter(|_| of_pods != Reach::Denied) else { return of_pods };
        let mut known = hosts.known.borrow_mut();
        let of_hosts = known
            .entry((hosts.senders[sender], hosts.receivers[receiver], on_one_node))
            .or_insert_with(|| {
                let checks = self.evaluator.answer(&question).checks;
                let on_hosts = checks.iter().filter(|check| check.at.host_endpoint().is_some());
                on_hosts.map(|check| check.result).min().unwrap_or(Reach::Allowed)
            });
        of_pods.min(*of_hosts)
    }
}

impl Hosts {
    fn new<'a>(
        evaluator: &Evaluator<'a>,
        cluster: &Cluster<'a>,
        grouper: &Grouper<'_, 'a>,
        ends: &Ends,
    ) -> Option<Self> {
        let objects = evaluator.objects;
        let mut policies: Vec<&Policy> = Vec::new();
        for host in objects.policy_objects().host_endpoints() {
            let selected = evaluator.selected(Subject::Host(host), evaluator.dialects[0]);
            let forwarding = selected.iter().map(|it| it.policy).filter(|it| it.sees_forwarded_traffic());
            policies.extend(forwarding);
        }
        policies.sort_by_key(|policy| &policy.id);
        policies.dedup_by_key(|policy| &policy.id);
        // flannel's own packets meet a host endpoint's normal policy.
        let filters_tunnel = objects.policy_objects().host_endpoints().next().is_some()
            && objects.nodes().any(|it| it.has_flannel);
        if policies.is_empty() && !filters_tunnel {
            return None;
        }
        let senders = classes(evaluator, &policies, grouper, cluster.senders.iter().zip(&ends.senders));
        let receivers = cluster.receivers.iter().map(|it| &it.group).zip(&ends.receivers);
        Some(Self {
            senders,
            receivers: classes(evaluator, &policies, grouper, receivers),
            known: RefCell::default(),
        })
    }
}

/// Each end is tried as both the source and the destination, because untracked policy also sees replies. The port
/// counts whole, because of the failsafe ports.
fn classes<'g, 'a: 'g>(
    evaluator: &Evaluator<'a>,
    policies: &[&'a Policy],
    grouper: &Grouper<'_, 'a>,
    ends: impl Iterator<Item = (&'g Group<'a>, &'g Packet)>,
) -> Vec<usize> {
    let of_policy = |policy: &'a Policy| {
        let conditions =
            [Side::Ingress, Side::Egress].into_iter().flat_map(move |side| policy.conditions(side));
        conditions.map(move |condition| (policy, condition))
    };
    let conditions: Vec<(_, &Condition)> = policies.iter().copied().flat_map(of_policy).collect();
    let mut known = HashMap::default();
    let class = |(group, &packet): (&Group<'a>, &Packet)| {
        let meets = |&(policy, condition): &(&'a Policy, &'a Condition)| {
            let is_reply = matches!(condition, Condition::Ports { end: End::Source, .. });
            let packet = Packet { source_port: is_reply.then_some(packet.port), ..packet };
            Matcher { evaluator, dialect: evaluator.dialects[0], policy, packet }.meets(condition).ok()
        };
        let meets: Vec<_> = conditions.iter().map(meets).collect();
        let next = known.len();
        *known.entry((grouper.node_class(group.first.node), packet.proto, packet.port, meets)).or_insert(next)
    };
    ends.map(class).collect()
}
