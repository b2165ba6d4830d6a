//! What a change does to every pair of workloads, and to the paths that the cluster needs itself.

mod bits;
mod cluster;
mod results;
mod sweep;

use serde::Serialize;

use super::groups::{Group, Grouper};
use super::parties::{api_server_is_tunnelled, tunnel_end};
use super::{Evaluator, Packet, Question, Reach, Reply, Subject};
use crate::kubernetes::Objects;
use crate::kubernetes::policy::Policy;
use crate::policy::Side;
use cluster::{Client, ClientKind, Cluster, Target};
use results::{Ends, Pair, Results, Sweeps};

/// A default-deny policy in a large cluster changes millions of answers.
pub const MAX_LISTED: usize = 50_000;

#[derive(Clone, Debug, Default)]
pub struct Impact {
    /// At most [`MAX_LISTED`]: first what is denied, and of that first what the cluster needs itself.
    pub changes: Vec<Reply>,
    pub summary: Summary,
}

/// Counts of a client with one port of a target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub workloads: usize,
    pub compared: usize,
    pub newly_denied: usize,
    pub newly_allowed: usize,
    /// The change bears on them, and their result is unknown before it or after it.
    pub unknown: usize,
    pub not_listed: usize,
}

/// In the order in which they are listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Denies,
    Unknown,
    Allows,
}

pub fn impact(before: &Objects, after: &Objects) -> Impact {
    let evaluators = [&Evaluator::new(before), &Evaluator::new(after)];
    let changed = changed_policies(before, after);
    let grouper = Grouper::new(&evaluators);
    let cluster = Cluster::new(evaluators, &grouper, &changed);
    let ends = Ends::of(&cluster);

    // Where only policies differ, the peers are the same before and after, and so is what they meet.
    let only_policies =
        after.differs_only_in_policies(before) && evaluators[0].dialects == evaluators[1].dialects;
    let later = Sweeps::new(evaluators[1], &ends);
    let earlier = (!only_policies).then(|| Sweeps::new(evaluators[0], &ends));
    let results = [(evaluators[0], earlier.as_ref().unwrap_or(&later)), (evaluators[1], &later)]
        .map(|(evaluator, sweeps)| Results::new(evaluator, &cluster, &grouper, &ends, sweeps));
    let end = |group: &Group<'_>, side| End {
        is_touched: !only_policies || evaluators.iter().any(|it| is_touched(it, group, side, &changed)),
        is_pod: group.first.isolated_pod().is_some()
            && evaluators.iter().all(|it| it.objects.pod_at(group.first.address).is_some()),
    };
    let comparison = Comparison {
        senders: cluster.senders.iter().map(|group| end(group, Side::Egress)).collect(),
        receivers: cluster.receivers.iter().map(|it| end(&it.group, Side::Ingress)).collect(),
        tunnelled: api_server_is_tunnelled(after).then_some(after),
        cluster: &cluster,
        results,
    };
    comparison.impact(evaluators[1])
}

/// Both forms of each policy that differs, by their place in memory.
fn changed_policies<'a>(before: &'a Objects, after: &'a Objects) -> Vec<&'a Policy> {
    let only_in = |one: &'a Objects, other: &'a Objects| {
        one.policy_objects().policies().filter(move |&it| other.policy_objects().policy(&it.id) != Some(it))
    };
    let mut changed: Vec<_> = only_in(before, after).chain(only_in(after, before)).collect();
    changed.sort_by_key(|policy| std::ptr::from_ref(*policy));
    changed
}

fn is_among(policy: &Policy, changed: &[&Policy]) -> bool {
    changed.binary_search_by_key(&std::ptr::from_ref(policy), |it| std::ptr::from_ref(*it)).is_ok()
}

/// Whether a changed policy selects the group's pods on that side, or a host endpoint of their node.
fn is_touched(evaluator: &Evaluator<'_>, group: &Group<'_>, side: Side, changed: &[&Policy]) -> bool {
    let (objects, member) = (evaluator.objects, group.first);
    let hosts = member.node.into_iter().flat_map(|node| objects.policy_objects().host_endpoints_on(node));
    let pod = objects.pod_at(member.address).map(Subject::Pod);
    pod.into_iter().chain(hosts.map(Subject::Host)).any(|subject| {
        evaluator.selected(subject, evaluator.dialects[0]).iter().any(|selected| {
            let policy = selected.policy;
            (matches!(subject, Subject::Host(_)) || policy.rules(side).is_some())
                && !policy.id.kind.is_staged()
                && is_among(policy, changed)
        })
    })
}

#[derive(Clone, Copy)]
struct End {
    is_touched: bool,
    /// Before and after the change.
    is_pod: bool,
}

struct Comparison<'e, 'a> {
    cluster: &'e Cluster<'a>,
    senders: Vec<End>,
    receivers: Vec<End>,
    /// The objects, where the API server calls a pod from the pod's own node.
    tunnelled: Option<&'a Objects>,
    results: [Results<'e, 'a>; 2],
}

struct Difference {
    effect: Effect,
    before: Reach,
    question: Question,
}

impl Comparison<'_, '_> {
    fn impact(&self, after: &Evaluator<'_>) -> Impact {
        let mut summary = Summary { workloads: self.cluster.workloads, ..Summary::default() };
        // By effect, and within it those with a role first.
        let mut lists: [Vec<_>; 6] = Default::default();
        for target in &self.cluster.targets {
            for client in self.cluster.clients.iter().filter(|client| target.is_called_by(client)) {
                summary.compared += 1;
                let Some(difference) = self.difference(client, target) else { continue };
                *match difference.effect {
                    Effect::Denies => &mut summary.newly_denied,
                    Effect::Unknown => &mut summary.unknown,
                    Effect::Allows => &mut summary.newly_allowed,
                } += 1;
                let list = &mut lists
                    [2 * difference.effect as usize + usize::from(target.role_for(client).is_none())];
                if list.len() < MAX_LISTED {
                    list.push((client, target, difference));
                }
            }
        }
        let reply = |(client, target, difference): (&Client, &Target, Difference)| Reply {
            before: Some(difference.before),
            role: target.role_for(client).map(str::to_owned),
            ..Reply::new(&client.name, &target.name, target.proto, Some(target.port)).answered(
                &[difference.question],
                after,
                None,
            )
        };
        let changes: Vec<_> = lists.into_iter().flatten().take(MAX_LISTED).map(reply).collect();
        summary.not_listed = summary.newly_denied + summary.unknown + summary.newly_allowed - changes.len();
        Impact { changes, summary }
    }

    /// The worst effect on any of their members.
    fn difference(&self, client: &Client, target: &Target) -> Option<Difference> {
        let mut worst: Option<Difference> = None;
        for receiver in target.receivers.clone() {
            for sender in client.senders.clone() {
                let ends = [self.senders[sender], self.receivers[receiver]];
                if !ends.iter().any(|end| end.is_touched) {
                    continue;
                }
                let Some(pair) = self.pair(client, sender, receiver) else { continue };
                let are_pods = ends.iter().all(|end| end.is_pod);
                let [before, after] = [&self.results[0], &self.results[1]].map(|it| it.of(&pair, are_pods));
                let effect = match (before, after) {
                    (Reach::Unknown, _) | (_, Reach::Unknown) => Effect::Unknown,
                    (Reach::Allowed, Reach::Denied) => Effect::Denies,
                    (Reach::Denied, Reach::Allowed) => Effect::Allows,
                    _ => continue,
                };
                if worst.as_ref().is_none_or(|worst| effect < worst.effect) {
                    worst = Some(Difference { effect, before, question: pair.question });
                }
            }
        }
        worst
    }

    /// None for a pod or a node with itself.
    fn pair(&self, client: &Client, sender: usize, receiver: usize) -> Option<Pair> {
        let target = &self.cluster.receivers[receiver];
        let (mut from, to) = self.cluster.senders[sender].pair(&target.group);
        if let Some(objects) = self.tunnelled.filter(|_| client.kind == ClientKind::ApiServer) {
            from = tunnel_end(&to, objects).unwrap_or(from);
        }
        let (source, destination) = (from.address, to.address);
        let packet =
            Packet { proto: target.proto, source, source_port: None, destination, port: target.port };
        let pair = Pair { sender, receiver, question: packet.into(), on_one_node: from.node == to.node };
        (source != destination).then_some(pair)
    }
}
