//! Why NetworkPolicy denied a packet. The rule that drops names no policy: the answer is the list of those that
//! select the pod, and why none of their rules matched the packet as they saw it.

use super::admission::{Admission, Miss};
use super::calico::Policy;
use super::network_policy::{NetworkPolicy, Rule, describe};
use super::objects::Name;
use super::scene::{Holder, destination_of, says, service_of};
use super::{Account, Admit, Fix, Scene, Side};
use crate::cause::Cause;
use crate::netfilter::RuleRef;
use crate::prose::{counted, list};

/// How many policies, and how many rules of each, get a sentence.
const MOST_EXPLAINED: usize = 8;
const MOST_IN_SUMMARY: usize = 3;

/// What `profile: cis` writes, in kube-system, kube-public and default.
const CIS_POLICIES: [&str; 3] =
    ["default-network-policy", "default-network-dns-policy", "default-network-metrics-server-policy"];

/// `programmed` are the policies that the node's rules have for the pod.
pub fn account(scene: &Scene<'_>, side: Side, programmed: &[Policy]) -> Account {
    let seen = scene.seen();
    let pod = scene.objects.pod_at(side.own_address(seen));
    let admission = pod.map(|pod| Admission { objects: scene.objects, pod, side, tuple: seen });
    let isolating: Vec<_> = admission.into_iter().flat_map(Admission::isolating).collect();
    let denial = Denial { scene, side, programmed, admission, isolating };

    let policies = denial.policy_names();
    let subject = match policies.len() {
        0 => "NetworkPolicy".to_owned(),
        1 => format!("the NetworkPolicy {}", list(&policies, 1)),
        _ => format!("the NetworkPolicies {}", list(&policies, MOST_IN_SUMMARY)),
    };
    let admit = (!scene.is_reply).then(|| Admit::new(scene, admission, programmed));
    let mut why = denial.policies();
    let circumstances =
        [denial.remote(), denial.tunnel(), denial.translation(), denial.own_node(), denial.cis()];
    why.extend(circumstances.into_iter().flatten());
    let fix = Some(Fix::Advice(denial.advice(admit.as_ref())));
    let summary = format!("by {subject}, on {side}");
    Account { policies, why, fix, admit, ..Account::new(Cause::NetworkPolicy, summary) }
}

/// k3s and kube-router enforce NetworkPolicy in a chain for each pod, whose names are all hashes.
pub fn by_kube_router(scene: &Scene<'_>, rule: &RuleRef) -> Option<Account> {
    let leaves = || scene.stack().any(|step| says(&step.rule, "traffic from POD"));
    (rule.chain.starts_with("KUBE-POD-FW-"))
        .then(|| account(scene, if leaves() { Side::Egress } else { Side::Ingress }, &[]))
}

struct Denial<'a> {
    scene: &'a Scene<'a>,
    side: Side,
    programmed: &'a [Policy],
    /// Absent where the objects lack the pod.
    admission: Option<Admission<'a>>,
    /// The policies that select the pod, by the objects.
    isolating: Vec<&'a NetworkPolicy>,
}

impl Denial<'_> {
    /// The pod whose policies these are, by its part in the flow.
    fn pod(&self) -> &'static str {
        if (self.side == Side::Ingress) != self.scene.is_reply { "the target" } else { "the client" }
    }

    /// The node's rules dropped the packet, so their list counts. The objects stand in for what it can't name.
    fn policy_names(&self) -> Vec<String> {
        let named: Vec<_> = self.programmed.iter().filter_map(Policy::name).collect();
        if named.is_empty() {
            self.isolating.iter().map(|policy| policy.name.to_string()).collect()
        } else {
            named
        }
    }

    fn policies(&self) -> Vec<String> {
        let mut why = Vec::new();
        let (side, pod) = (self.side, self.pod());
        if self.scene.is_reply {
            why.push("Policy lets replies through, but conntrack on this node did not see the request, and took the reply for a new connection.".to_owned());
        }
        match self.admission.filter(|_| self.scene.objects.policies().next().is_some()) {
            None => {
                let names = self.policy_names();
                let subject = match (names.len(), self.programmed.len()) {
                    (1, 1) => "That policy selects".to_owned(),
                    (named @ 2..=MOST_IN_SUMMARY, all) if named == all => "Those policies select".to_owned(),
                    (0, 0 | 1) => "A policy selects".to_owned(),
                    (0, count) => format!("{count} policies select"),
                    _ => format!("{} select", list(&names, MOST_EXPLAINED)),
                };
                why.push(format!("{subject} {pod}, and no {side} rule admits this flow."));
                why.extend(self.admission.map(|_| {
                    "The objects have no NetworkPolicy at all: they were saved without, or the node's rules are stale."
                        .to_owned()
                }));
            }
            Some(admission) => {
                if !admission.is_denied() {
                    why.push(self.disagreement(admission));
                } else {
                    let explained = self.isolating.iter().take(MOST_EXPLAINED);
                    why.extend(explained.flat_map(|policy| self.policy(admission, policy)));
                }
                why.extend(self.only_on_the_node());
            }
        }
        why.extend(self.other_kinds());
        why
    }

    fn disagreement(&self, admission: Admission<'_>) -> String {
        let by_objects = match admission.admitted_by() {
            Some((policy, number)) => {
                format!("{} rule {number} of {} admits this flow", self.side, policy.name)
            }
            None => format!("no NetworkPolicy selects {} for {}", self.pod(), self.side),
        };
        format!(
            "By the objects, {by_objects}. So the node's rules are stale, or come from Calico's own policy kinds, \
             or the objects are not those of that moment."
        )
    }

    fn only_on_the_node(&self) -> Option<String> {
        let is_known = |name: &Name| self.isolating.iter().any(|policy| policy.name == *name);
        let strangers =
            self.programmed.iter().filter(|it| matches!(it, Policy::Kubernetes(name) if !is_known(name)));
        let names: Vec<_> = strangers.filter_map(Policy::name).collect();
        (!names.is_empty()).then(|| {
            format!("The node's rules apply {} to {}, and the objects do not.", list(&names, 3), self.pod())
        })
    }

    fn other_kinds(&self) -> Option<String> {
        let others = self.programmed.iter().filter(|policy| matches!(policy, Policy::Other(_)));
        let names: Vec<_> = others.filter_map(Policy::name).collect();
        (!names.is_empty()).then(|| {
            format!(
                "Of Calico's own policy kinds, which podpath does not read, the pod has {}.",
                list(&names, 3)
            )
        })
    }

    fn policy(&self, admission: Admission<'_>, policy: &NetworkPolicy) -> Vec<String> {
        let (name, side, pod) = (&policy.name, self.side, self.pod());
        let admits = |rule| {
            let only = if side == Side::Egress { "only egress to" } else { "only" };
            format!("admits {only} {}; {}", describe(rule), self.misses(admission, rule))
        };
        match policy.rules(side) {
            [] => vec![format!("{name} selects {pod} and has no {side} rule, so it admits nothing.")],
            [rule] => vec![format!("{name} selects {pod} and {}.", admits(rule))],
            rules => {
                let count = counted(rules.len() as u64, &format!("{side} rule"));
                let each = rules.iter().zip(1..).take(MOST_EXPLAINED);
                let each =
                    each.map(|(rule, number)| format!("Rule {number} of {} {}.", name.name, admits(rule)));
                [format!("{name} selects {pod}, and none of its {count} matches.")]
                    .into_iter()
                    .chain(each)
                    .collect()
            }
        }
    }

    fn misses(&self, admission: Admission<'_>, rule: &Rule) -> String {
        let (mut clauses, mut misses) = (Vec::new(), admission.misses(rule));
        // What a name stands for is told before the port that was asked for.
        if misses.iter().any(|miss| matches!(miss, Miss::NamedPort(_, Some(_)))) {
            misses.retain(|miss| *miss != Miss::Port);
            misses.push(Miss::Port);
        }
        for clause in misses.iter().map(|miss| self.miss(admission, miss)) {
            if !clauses.contains(&clause) {
                clauses.push(clause);
            }
        }
        clauses.truncate(4);
        list(&clauses, 4)
    }

    fn miss(&self, admission: Admission<'_>, miss: &Miss<'_>) -> String {
        let (address, service) = (admission.remote(), service_of(admission.tuple));
        let remote = if self.pod() == "the target" { "the client" } else { "the target" };
        match miss {
            Miss::Port => format!("this is {service}"),
            Miss::NamedPort(name, Some(number)) => format!("{name} is port {number}"),
            Miss::NamedPort(name, None) => {
                format!(
                    "the target has no {} port named {name}",
                    admission.tuple.proto.to_string().to_uppercase()
                )
            }
            Miss::OutsideBlock => format!("{address} is outside its ipBlocks"),
            Miss::Excepted(range) => format!("{address} is in the exception {range}"),
            Miss::NoPod => match self.scene.holder(address) {
                Holder::Tunnel(_) | Holder::Node(_) => format!("{remote} is a node, not a pod"),
                Holder::SomePod | Holder::Unknown => {
                    format!("no pod in the objects has the address {address}")
                }
            },
            Miss::Namespace(namespace) => format!("{remote} is in the namespace {namespace}"),
            Miss::UnknownNamespace(namespace) => {
                format!("the objects lack the labels of the namespace {namespace}")
            }
            Miss::Labels(selector, labels) => {
                let held = selector.keys().map(|key| match labels.get(key) {
                    Some(value) => format!("{key}={value}"),
                    None => format!("no label {key}"),
                });
                format!("{remote} has {}", list(&held.collect::<Vec<_>>(), 4))
            }
        }
    }

    /// Who the other end was to the policy.
    fn remote(&self) -> Option<String> {
        let scene = self.scene;
        let address = self.side.remote_address(scene.seen());
        let holder = scene.holder(address);
        if self.side == Side::Egress {
            let (Holder::Node(node) | Holder::Tunnel(Some(node))) = holder else { return None };
            return Some(format!(
                "{address} is an address of the node {node}, which only an ipBlock can match."
            ));
        }
        let original = scene.client.map(|client| client.src).filter(|&src| src != address && !scene.is_reply);
        let saw = match original {
            Some(original) => {
                format!("The client's {original} was masqueraded, so the policy saw the source {address}")
            }
            None => format!("The policy saw the source {address}"),
        };
        Some(match (scene.objects.pod_at(address), holder) {
            (_, Holder::Tunnel(node)) => {
                format!("{saw}, {}'s tunnel address.", node.as_deref().unwrap_or("another node"))
            }
            (_, Holder::Node(node)) => format!("{saw}, an address of the node {node}."),
            (Some(pod), _) => format!("{saw}, the pod {}.", pod.name),
            (None, _) => format!("{saw}."),
        })
    }

    fn tunnel(&self) -> Option<String> {
        let (scene, src) = (self.scene, self.scene.seen().src);
        let is_own = scene.client.is_none_or(|client| client.src == src);
        (self.side == Side::Ingress && is_own && matches!(scene.holder(src), Holder::Tunnel(_)))
            .then(|| "A node reaches other nodes' pods from its tunnel address, not its NIC's.".to_owned())
    }

    fn translation(&self) -> Option<String> {
        let seen = self.scene.seen();
        let client =
            self.scene.client.filter(|it| !self.scene.is_reply && it.destination() != seen.destination())?;
        let (after, before) = (destination_of(seen), destination_of(client));
        Some(format!("Policies apply after a Service's translation, so they saw {after} and not {before}."))
    }

    fn own_node(&self) -> Option<String> {
        let from_node =
            matches!(self.scene.holder(self.scene.seen().src), Holder::Tunnel(_) | Holder::Node(_));
        let node =
            self.scene.node.or_else(|| self.admission?.pod.node.as_deref()).unwrap_or("the pod's own node");
        (from_node && self.side == Side::Ingress && !self.programmed.is_empty()).then(|| {
            format!(
                "From {node} itself it gets through: Calico never filters a node's traffic to its own pods."
            )
        })
    }

    fn cis(&self) -> Option<String> {
        let is_cis = |name: &String| {
            name.split_once('/').is_some_and(|(namespace, name)| {
                ["kube-system", "kube-public", "default"].contains(&namespace) && CIS_POLICIES.contains(&name)
            })
        };
        let names: Vec<_> = self.policy_names().into_iter().filter(is_cis).collect();
        (!names.is_empty())
            .then(|| format!("RKE2's CIS profile (`profile: cis`) creates {}.", list(&names, 3)))
    }

    fn advice(&self, admit: Option<&Admit>) -> String {
        let seen = self.scene.seen();
        let (service, pod) = (service_of(seen), self.scene.pod_name(self.side.own_address(seen)));
        let change = match self.side {
            Side::Ingress => format!("Admit the client to {service} of {pod}"),
            Side::Egress => format!("Let {pod} out to {service} of the target"),
        };
        match admit {
            None => "Make the request and the reply pass the same node, and exempt neither from conntrack."
                .to_owned(),
            Some(Admit::Openings(_)) => format!("{change}. `-o fix` writes the NetworkPolicy."),
            Some(Admit::NeedsObjects(lacking)) => {
                format!("{change}. `-o fix` writes the NetworkPolicy once `--objects` has {lacking}.")
            }
            Some(Admit::Impossible(advice)) => advice.clone(),
        }
    }
}
