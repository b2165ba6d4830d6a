//! A rule that would drop the tunnel, a port of the cluster or the pods' traffic. No packet is sent: each
//! is replayed through the node's rules.

use std::net::IpAddr;

use super::firewall_fix;
use super::traffic::{Peers, Traffic, required_traffic};
use super::{CheckResult, Facts};
use crate::Finding;
use crate::consistency::Cluster;
use crate::diagnose::Cause;
use crate::kubernetes::Objects;
use crate::policy::{self, Allowance, DropContext};
use crate::prose;
use podpath_netfilter::{Decision, Ending, Query, Replay, Ruleset, Way};
use podpath_recording::Section;

/// A node's rules, and what their explanation takes.
#[derive(Clone, Copy)]
pub(super) struct Firewall<'a> {
    pub facts: &'a Facts,
    pub ruleset: &'a Ruleset,
    pub objects: &'a Objects,
}

impl<'a> Firewall<'a> {
    fn context(&self, traffic: &Traffic<'_>, packet: &Query<'_>, ending: &'a Ending) -> DropContext<'a> {
        DropContext {
            node: Some(&self.facts.node),
            host: Some(&self.facts.snapshot),
            is_tunnel: traffic.is_tunnel,
            tracking: packet.tracking,
            ..DropContext::new(self.ruleset, ending, self.objects)
        }
    }

    pub fn explain(
        &self,
        traffic: &Traffic<'_>,
        packet: &Query<'_>,
        ending: &Ending,
        allowance: Option<Allowance>,
    ) -> Option<Finding> {
        policy::explain_drop(&DropContext { allowance, ..self.context(traffic, packet, ending) })
    }

    /// Says too whether it took the objects to decide.
    fn replay(&self, traffic: &Traffic<'_>, packet: &Query<'_>) -> (Replay, bool) {
        let replay = self.ruleset.replay(packet);
        match policy::settled(&replay, |ending| self.context(traffic, packet, ending)) {
            Some(settled) => (settled, true),
            None => (replay, false),
        }
    }

    /// Whether nothing but a NetworkPolicy could stop the packet.
    fn is_up_to_policy(&self, traffic: &Traffic<'_>, packet: &Query<'_>, replay: &Replay) -> bool {
        let is_policy = |ending| {
            self.explain(traffic, packet, ending, None).is_some_and(|it| it.cause == Cause::NetworkPolicy)
        };
        replay.omitted == 0
            && replay.endings.iter().all(|ending| ending.result == Decision::Accept || is_policy(ending))
    }
}

/// Packets of one kind that one rule is certain to discard.
pub(super) struct Blocked<'a> {
    pub traffic: &'a Traffic<'a>,
    /// The first of them, with its ending and its explanation.
    pub packet: &'a Query<'a>,
    pub ending: Ending,
    pub finding: Finding,
    pub packets: Vec<Query<'a>>,
}

impl Blocked<'_> {
    pub fn far_ends(&self) -> impl Iterator<Item = IpAddr> {
        self.packets.iter().map(|packet| ends(packet).1)
    }

    /// One finding tells of all that one rule blocks for the same peers.
    fn goes_with(&self, other: &Self) -> bool {
        let is_outward = |it: &Self| it.packet.way == Way::FromNode;
        self.ending.rule == other.ending.rule
            && is_outward(self) == is_outward(other)
            && self.whom() == other.whom()
    }

    fn whom(&self) -> String {
        let way = if self.packet.way == Way::FromNode { "to" } else { "from" };
        let named: Vec<String> = self.far_ends().take(3).map(|it| it.to_string()).collect();
        let count = prose::number(self.packets.len() as u64);
        match self.traffic.peers {
            Peers::Nodes if self.packets.len() > named.len() => {
                format!(" {way} {count} nodes, such as {}", prose::list(&named, 3))
            }
            Peers::Nodes => format!(" {way} {}", prose::list(&named, 3)),
            Peers::Subnet(subnet) => format!(" {way} any host of the node's subnet {subnet}"),
            Peers::Pods if self.packet.way == Way::ToNode => " from the node's own pods".to_owned(),
            Peers::Pods => String::new(),
            Peers::SomeNode => " from every other node".to_owned(),
        }
    }
}

pub fn check(facts: &Facts, cluster: &Cluster<'_>) -> CheckResult {
    let Some(firewall) = &facts.snapshot.firewall else {
        return CheckResult::Unknown("The rules were not read.".into());
    };
    // A bundle's check stays open for what it lacks, so that need not hide a fault in the rest.
    let mut shown = firewall.clone();
    if facts.bundle.is_some() {
        shown.unread.iter_mut().for_each(|(_, why)| *why = podpath_recording::Firewall::NOT_COLLECTED.into());
    } else if let Some(section) =
        [Section::Fdb, Section::Listeners].into_iter().find(|&it| !facts.snapshot.has(it))
    {
        return CheckResult::unread(section);
    }
    let (ruleset, required) = (Ruleset::from_firewall(&shown), required_traffic(facts, cluster));
    let rules = Firewall { facts, ruleset: &ruleset, objects: cluster.objects };
    let mut groups: Vec<Vec<Blocked<'_>>> = Vec::new();
    let unread = firewall.unread.first().filter(|_| facts.bundle.is_none());
    let mut unknown_reason = unread.map(|(_, why)| format!("Some rules can't be read: {why}."));
    for traffic in &required {
        let blocked = judge(rules, traffic).unwrap_or_else(|why| {
            unknown_reason.get_or_insert(why);
            Vec::new()
        });
        for blocked in blocked {
            match groups.iter_mut().find(|group| group[0].goes_with(&blocked)) {
                Some(group) => group.push(blocked),
                None => groups.push(vec![blocked]),
            }
        }
    }
    match unknown_reason {
        Some(why) => CheckResult::Unknown(why),
        None if required.is_empty() => {
            CheckResult::Skipped("The node knows no other node, and has no subnet where one could be.".into())
        }
        None => CheckResult::Passed(passed(&required)),
    }
    .found_or(groups.iter().map(|group| finding(rules, group)).collect())
}

fn passed(required: &[Traffic<'_>]) -> String {
    let tunnel = if required.iter().any(|traffic| traffic.is_tunnel) { "the tunnel, " } else { "" };
    let to_node = required.iter().filter(|traffic| !traffic.is_tunnel).filter_map(|it| it.packets.first());
    let mut ports: Vec<u16> = to_node.map(|packet| packet.tuple.dport).collect();
    ports.sort_unstable();
    ports.dedup();
    let ports: Vec<String> = ports.iter().map(ToString::to_string).collect();
    format!("No rule blocks {tunnel}TCP {} or the pods' traffic.", ports.join(", "))
}

/// The error says why there is no answer.
fn judge<'a>(firewall: Firewall<'_>, traffic: &'a Traffic<'a>) -> Result<Vec<Blocked<'a>>, String> {
    let (mut blocked, mut unknown_reason): (Vec<Blocked<'a>>, _) = (Vec::new(), None);
    for packet in &traffic.packets {
        let (replay, is_settled) = firewall.replay(traffic, packet);
        match (replay.result, traffic.peers) {
            (Decision::Accept, Peers::Nodes) => continue,
            (Decision::Accept, _) => return Ok(Vec::new()),
            (Decision::Drop | Decision::Reject, _) => {}
            (Decision::Unknown, Peers::Pods) if firewall.is_up_to_policy(traffic, packet, &replay) => {
                return Ok(Vec::new());
            }
            (Decision::Unknown, _) => {
                let reason =
                    replay.doubts.iter().chain(replay.endings.iter().flat_map(|it| &it.reasons)).next();
                let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                unknown_reason.get_or_insert(format!(
                    "podpath can't tell whether the rules block {}{reason}.",
                    traffic.what
                ));
                continue;
            }
        }
        // Of several, this one stops the packet even if it gets past the others.
        let Some(ending) = replay.endings.into_iter().rev().max_by_key(|it| it.steps.len()) else { continue };
        let (near, _) = ends(packet);
        let is_alike = |it: &&mut Blocked<'_>| {
            it.ending.rule == ending.rule && (ends(it.packet).0 == near || traffic.peers == Peers::Pods)
        };
        if let Some(alike) = blocked.iter_mut().find(is_alike) {
            alike.packets.push(*packet);
            continue;
        }
        let finding = firewall.explain(traffic, packet, &ending, None);
        let finding = finding.map(|it| it.noting(is_settled.then(|| policy::SETTLED.to_owned())));
        blocked.extend(finding.map(|finding| Blocked {
            traffic,
            packet,
            ending,
            finding,
            packets: vec![*packet],
        }));
    }
    blocked.retain(|blocked| !is_intended(blocked));
    if traffic.peers != Peers::Nodes {
        blocked.truncate(1);
    }
    match unknown_reason {
        Some(why) if blocked.is_empty() || traffic.peers != Peers::Nodes => Err(why),
        _ => Ok(blocked),
    }
}

/// The node's own end, and the far one.
fn ends(packet: &Query<'_>) -> (IpAddr, IpAddr) {
    let (src, dst) = (packet.tuple.src, packet.tuple.dst);
    if packet.way == Way::FromNode { (src, dst) } else { (dst, src) }
}

fn is_intended(blocked: &Blocked<'_>) -> bool {
    match blocked.traffic.peers {
        Peers::Pods => blocked.finding.cause == Cause::NetworkPolicy,
        // Calico accepts tunnel packets only from the nodes that it knows, and allows each as it joins.
        Peers::Subnet(_) => {
            blocked.traffic.is_tunnel
                && blocked.ending.rule.as_ref().is_some_and(|it| it.chain.contains("cali-"))
        }
        Peers::Nodes | Peers::SomeNode => false,
    }
}

fn finding(firewall: Firewall<'_>, group: &[Blocked<'_>]) -> Finding {
    let first @ Blocked { ending, finding, .. } = &group[0];
    let does = if ending.result == Decision::Reject { "rejects" } else { "drops" };
    let who = if finding.cause == Cause::NetworkPolicy { "a NetworkPolicy" } else { "the firewall" };
    let what: Vec<&str> = group.iter().map(|blocked| blocked.traffic.what.as_str()).collect();
    let mut purposes: Vec<String> = group.iter().map(|blocked| blocked.traffic.purpose.to_owned()).collect();
    purposes.dedup();
    // An explanation names its packet's addresses, which are only examples unless they are a node's.
    let is_real = |sentence: &&String| {
        let (_, far) = ends(first.packet);
        first.traffic.peers == Peers::Nodes
            || first.traffic.peers == Peers::SomeNode
            || !sentence.contains(&far.to_string())
    };
    let summary = format!("{who} {does} {}{}", prose::list(&what, usize::MAX), first.whom());
    let mut found = Finding::new(finding.cause, finding.evidence, summary)
        .noting(purposes)
        .noting(finding.why.iter().filter(is_real).cloned())
        .fix(firewall_fix::allow(firewall, group));
    found.rules.culprit = Some(ending.clone());
    found.rules.policies.clone_from(&finding.rules.policies);
    if found.cause != Cause::NetworkPolicy {
        firewall_fix::try_fix(firewall, group, &mut found);
    }
    found
}
