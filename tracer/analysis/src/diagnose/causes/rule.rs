//! A netfilter rule dropped the packet. Replay says which, and `policy` what it stands for: `network_policy`,
//! `no_endpoints`, `conntrack_invalid` or `firewall`.

use std::cell::OnceCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::conntrack_invalid;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Body, Direction, Place, Step};
use crate::policy::{self, NodeAddress};
use crate::prose;
use crate::{Finding, Fix};
use podpath_netfilter::{
    Basis, Blame, Decision, Ending, HookPoint, ObservedDrop, Query, RuleRef, Ruleset, Tracking, Way,
};
use podpath_recording::{Event, EventKind, Firewall, Hook, HookVerdict, Mark, Snapshot, Time};

const MAX_NAMED: usize = 4;

/// One replay, with what it was made from.
struct Replayed {
    blame: Blame,
    state: Arc<Snapshot>,
    rules: Rc<Ruleset>,
    /// The rules before the drop. An ending may be at one that only these have.
    earlier: Option<Rc<Ruleset>>,
}

/// A case's replays, one for each pair of snapshots. Each runs at most once, when it is first needed.
#[derive(Default)]
pub struct ReplayCache([OnceCell<Option<Replayed>>; 4]);

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let evidence = evidence(case)?;
    let first = replays(case).find(|it| it.culprit().is_some())?;
    let short_lived = short_lived(case, first);
    // One that counted nothing may have been deleted just before the packet came.
    let (replayed, rival) = match short_lived {
        Some(other) if other.has_counted() || !first.has_counted() => (other, None),
        other => (first, other.and_then(Replayed::culprit)),
    };
    let (ending, basis) = replayed.blame.culprit.as_ref()?;
    // Where the kernel does not say that netfilter did it, the rule must lie on the part of the path that is left.
    let hook = ending.rule.as_ref()?.hook;
    let after_routing = matches!(hook, Some(HookPoint::Input | HookPoint::Forward | HookPoint::Postrouting));
    if evidence == Evidence::Inferred && after_routing && case.last.event.route_device.is_none() {
        return None;
    }
    let meaning = rule_finding(case, replayed, ending)?;
    let chosen = match basis {
        Basis::Counters => {
            Some("Replay found several possible rules, and only this rule's counter increased.".to_owned())
        }
        Basis::Replay | Basis::EndState => None,
    };
    let mut finding = Finding { evidence, ..meaning }.noting(chosen).noting(replayed.blame.notes.clone());
    if let Some(rival) = rival {
        finding.evidence = Evidence::Inferred;
        finding = finding
            .because(format!("Another rule that drops this packet came and went at that time: {rival}."));
    }
    finding.rules.culprit = Some(ending.clone());
    Some(finding)
}

/// Where the first culprit came or went between its two snapshots: a replay by rules that were read nearer to the
/// drop, whose own culprit is in neither of those two.
fn short_lived<'a>(case: &'a Case<'a>, first: &Replayed) -> Option<&'a Replayed> {
    let outer = || [Some(&first.rules), first.earlier.as_ref()].into_iter().flatten();
    let culprit = first.culprit()?;
    if first.earlier.is_some() && outer().all(|rules| rules.has(culprit)) {
        return None;
    }
    let (before, since) = (case.before_and_after().0, case.trail.last_hop().since);
    let meanwhile = case.latest().filter(|latest| latest.finished > since && before.is_some());
    let counted =
        meanwhile.and_then(|latest| case.replays.0[3].get_or_init(|| replay(case, before, latest)).as_ref());
    let nearer = counted.into_iter().chain(replays(case)).filter(|it| it.state.time < first.state.time);
    let mut others = nearer.filter(|it| it.state.finished > since);
    others.find(|it| it.culprit().is_some_and(|rule| !outer().any(|rules| rules.has(rule))))
}

/// The kernel says that netfilter dropped it, and no one rule can be named.
pub fn find_unnamed(case: &Case<'_>) -> Option<Finding> {
    let evidence = evidence(case)?;
    let mut replays = replays(case);
    let replayed = replays.next();
    let counted = |ending: &Ending| {
        ending.rule.as_ref().is_some_and(|rule| rule.counter_delta.is_some_and(|delta| delta > 0))
    };
    if evidence == Evidence::Inferred && !replayed.as_ref()?.blame.candidates.iter().any(counted) {
        return None;
    }
    let place =
        dropping_hook(case).map_or_else(|| "netfilter".to_owned(), |hook| format!("netfilter's {hook} hook"));
    let evidence = if evidence == Evidence::Inferred { evidence } else { Evidence::Observed };
    let unnamed = Finding::by(Cause::Firewall, evidence, format!("{place}; the rule is not known"));
    let Some(replayed) = replayed else {
        return Some(unnamed.because(
            "The recording has no rules for that namespace: it was gone before they could be read.",
        ));
    };
    let by_others = || replays.find_map(|other| by_exact_count(case, other));
    if let Some(finding) = by_exact_count(case, replayed).or_else(by_others) {
        return Some(finding);
    }
    let Blame { candidates, moved, notes, .. } = &replayed.blame;
    let mut meanings: Vec<Finding> =
        candidates.iter().filter_map(|ending| rule_finding(case, replayed, ending)).collect();
    let agree = meanings
        .windows(2)
        .all(|pair| (pair[0].cause, &pair[0].rules.policies) == (pair[1].cause, &pair[1].rules.policies));

    let unread = replayed.state.firewall.as_ref().filter(|firewall| !firewall.unread.is_empty());
    let risen: Vec<String> =
        moved.iter().map(|rule| format!("{rule} (by {})", rule.counter_delta.unwrap_or(0))).collect();
    let mut finding = match meanings.pop() {
        Some(meaning)
            if agree
                && meaning.cause != Cause::Firewall
                && candidates.len() > 1
                && candidates.iter().any(counted) =>
        {
            Finding { evidence: Evidence::Inferred, ..meaning }
        }
        _ => unnamed.fix(match (unread, candidates.len()) {
            (Some(rules), _) if rules.is_unread_because(Firewall::NO_MEMORY) => Fix::next_step(
                "Record the trace with -w, and run `podpath report` on that file on a machine with more memory.",
            ),
            (Some(rules), _) if rules.lacked_time() => {
                Fix::next_step("Trace for longer, so that podpath can read this node's rules.")
            }
            (Some(_), _) => {
                Fix::next_step("Find out why podpath can't read all rules, fix that, and trace again.")
                    .with_node_command(&case.node.name, ["podpath", "doctor"])
            }
            (None, 2..) => Fix::next_step(
                "Trace again with little other traffic, so that the counters identify one rule.",
            ),
            (None, _) => Fix::next_step(
                "Trace again. If the rule is still unknown, look for a drop rule whose counter increases.",
            ),
        }),
    }
    .noting(notes.iter().cloned())
    .noting(
        (!risen.is_empty()).then(|| format!("These rules dropped packets at that time: {}.", list(&risen))),
    );
    finding.rules.candidates = candidates.clone();
    Some(finding)
}

/// Some candidates have no counter, or were deleted. One that counted just this packet's drops is by far the most likely.
fn by_exact_count(case: &Case<'_>, replayed: &Replayed) -> Option<Finding> {
    let delta = |ending: &Ending| ending.rule.as_ref()?.counter_delta.filter(|&delta| delta > 0);
    let mut risen = replayed.blame.candidates.iter().filter(|ending| delta(ending).is_some());
    let (last, since, state) = (&case.last.event, case.trail.last_hop().since, &replayed.state);
    let dropped_after = |time: Time| {
        let alike = |event: &&Event| (event.kind, event.netns) == (last.kind, last.netns);
        let here = case.flow.sent(case.direction).filter(|step| step.node == case.last.node);
        here.map(|step| &step.event).filter(alike).filter(|event| event.time > time.max(since)).count()
    };
    // A snapshot from between the transmissions has counted those before it, and perhaps those while it was taken.
    let [least, most] = [state.time, state.finished]
        .map(|time| case.trail.attempts.len().saturating_sub(dropped_after(time)) as u64);
    let fits = |ending: &&Ending| delta(ending).is_some_and(|delta| (least..=most).contains(&delta));
    let ending = risen.next().filter(|ending| fits(ending) && risen.next().is_none())?;
    let mut finding = Finding { evidence: Evidence::Inferred, ..rule_finding(case, replayed, ending)? }
        .because(format!(
            "Replay found several possible rules, and this one counted exactly as many packets as were dropped{}.",
            if least < case.trail.attempts.len() as u64 { " until the rules were read" } else { "" }
        ))
        .noting(replayed.blame.notes.iter().cloned());
    finding.rules.culprit = Some(ending.clone());
    Some(finding)
}

fn list(rules: &[String]) -> String {
    let shown = rules.iter().take(MAX_NAMED).cloned().collect::<Vec<_>>().join("; ");
    match rules.len().saturating_sub(MAX_NAMED) {
        0 => shown,
        more => format!("{shown}; and {}", prose::counted(more as u64, "other")),
    }
}

/// What naming a rule would rest on. `Inferred` where the kernel does not say that it was netfilter.
fn evidence(case: &Case<'_>) -> Option<Evidence> {
    if dropping_hook(case).is_some() {
        return Some(Evidence::Replayed);
    }
    case.dropped_by_netfilter()?;
    Some(if case.site?.is_unnamed() { Evidence::Inferred } else { Evidence::Replayed })
}

/// Known only with `--hooks`.
fn dropping_hook(case: &Case<'_>) -> Option<Hook> {
    case.trail.steps().find_map(|step| match step.event.kind {
        EventKind::HookVerdict(hook, HookVerdict::Drop) => Some(hook),
        _ => None,
    })
}

/// First by the snapshots around all of the packet's transmissions. A rule that came and went may be only in one
/// that was taken between them.
fn replays<'a>(case: &'a Case<'a>) -> impl Iterator<Item = &'a Replayed> {
    let (before, after) = case.before_and_after();
    let prompt = case.node.full_after(case.last.event.netns, case.trail.last_hop().since);
    let other = prompt.filter(|prompt| after.is_some_and(|after| !Arc::ptr_eq(prompt, after)));
    let compared =
        |latest: &&Arc<Snapshot>| after.and(before).is_some_and(|before| Arc::ptr_eq(before, latest));
    let pairs = [
        after.map(|after| (before, after)),
        other.map(|prompt| (before, prompt)),
        case.latest().filter(|latest| !compared(latest)).map(|only| (None, only)),
    ];
    pairs.into_iter().zip(&case.replays.0).filter_map(move |(pair, cached)| {
        let (before, after) = pair?;
        cached.get_or_init(|| replay(case, before, after)).as_ref()
    })
}

fn replay(case: &Case<'_>, before: Option<&Arc<Snapshot>>, after: &Arc<Snapshot>) -> Option<Replayed> {
    let rules = case.context.rulesets.of(after)?;
    let earlier = before.filter(|it| !it.awaits_rules()).and_then(|before| case.context.rulesets.of(before));
    let last = case.last;
    let seen = ObservedDrop {
        tuple: last.is_drop().then(|| last.outermost()),
        mark: last.is_drop().then_some(last.event.mark),
        by_nf_tables: case.site.is_some_and(|site| site.function_in(&["nft_"])),
        answered: case.is_answered_here(),
    };
    let blame = podpath_netfilter::blame(earlier.as_deref(), &rules, &query(case), &seen);
    Some(Replayed { blame, state: after.clone(), rules, earlier })
}

/// The packet as it entered the rules of the namespace where it was dropped.
pub(super) fn query<'a>(case: &Case<'a>) -> Query<'a> {
    let (last, entered) = (case.last, case.entered());
    let (input, routed) = (case.input(), case.routed_to());
    let tuple = match (
        entered,
        last.event.conntrack.and_then(|entry| Some((entry, entry.direction_of(last.outermost())?))),
    ) {
        (Some(entered), _) => entered.outermost(),
        (None, Some((entry, true))) => entry.original,
        (None, Some((entry, false))) => entry.reply,
        (None, None) => last.outermost(),
    };
    // To answer a packet that has no route yet, a reject gives it the route back to its sender.
    let routed = routed
        .filter(|link| !(case.is_answered_here() && input.is_some_and(|input| input.index == link.index)));
    let (way, output) = match (entered, routed) {
        (None, routed) => (Way::FromNode, routed),
        (Some(_), Some(link)) if link.loopback => (Way::ToNode, None),
        (Some(_), Some(link)) => (Way::Forwarded, Some(link)),
        (Some(_), None) => (Way::Received, None),
    };
    // The packet's device becomes the route's only for POSTROUTING.
    let hook = match (way, output) {
        (Way::Forwarded, Some(link))
            if link.kind.as_deref() != Some("bridge")
                && input.is_some_and(|input| input.index != link.index) =>
        {
            Some(if last.event.device == Some(link.index) { Hook::Postrouting } else { Hook::Forward })
        }
        _ => None,
    };
    // A tunnel packet starts with the mark of the packet inside it.
    let before = case.trail.steps().rfind(|step| !step.is_drop() && !step.is_hook());
    let marked = before.filter(|step| (step.node, step.event.netns) == (last.node, last.event.netns));
    let tracked = case.node.header.features.conntrack && last.is_drop();
    let start = entered.unwrap_or(last);
    Query {
        tcp_flags: own_header(start)
            .and_then(|body| if let Body::Tcp { flags, .. } = body { Some(flags.0) } else { None }),
        icmp: own_header(start).and_then(|body| icmp(body, tuple.dst.is_ipv6())),
        length: Some(start.packet.length + start.packet.tunnel.map_or(0, |tunnel| tunnel.overhead.into()))
            .filter(|_| start.event.gso_size == 0),
        ttl: Some(start.packet.tunnel.map_or(start.packet.ttl, |tunnel| tunnel.ttl)),
        mark: Some(marked.map_or(Mark(0), |step| step.event.mark)),
        input: input.map(|link| link.name.as_str()),
        output: output.map(|link| link.name.as_str()),
        tracking: if tracked { Tracking::of(&last.event) } else { Tracking::Unknown },
        host: case
            .states()
            .find(|state| [input, output].into_iter().flatten().all(|link| state.link(link.index).is_some())),
        hook: dropping_hook(case).or(hook),
        ..Query::new(tuple, way)
    }
}

/// The packet's own transport header, unless the rules see a tunnel's instead.
fn own_header(step: &Step) -> Option<Body> {
    step.packet.tunnel.is_none().then_some(step.packet.body)
}

fn icmp(body: Body, ipv6: bool) -> Option<(u8, u8)> {
    match body {
        Body::Echo { reply, .. } if ipv6 => Some((128 + u8::from(reply), 0)),
        Body::Echo { reply, .. } => Some((if reply { 0 } else { 8 }, 0)),
        Body::Error(error) => Some((error.icmp_type, error.code)),
        _ => None,
    }
}

impl Replayed {
    fn culprit(&self) -> Option<&RuleRef> {
        self.blame.culprit.as_ref()?.0.rule.as_ref()
    }

    fn has_counted(&self) -> bool {
        self.culprit().is_some_and(|rule| rule.counter_delta.is_some_and(|delta| delta > 0))
    }

    fn rules_with(&self, ending: &Ending) -> &Ruleset {
        let has_rule = |rules: &&Ruleset| ending.rule.as_ref().is_some_and(|rule| rules.has_rule(rule));
        [Some(&*self.rules), self.earlier.as_deref()]
            .into_iter()
            .flatten()
            .find(has_rule)
            .unwrap_or(&self.rules)
    }
}

/// Whether the last rules that were read, after the drop, would have accepted the packet.
fn is_accepted_later(case: &Case<'_>) -> bool {
    let event = &case.last.event;
    let last = case.node.full_before(event.netns, Time(u64::MAX)).filter(|last| last.time > event.time);
    let rules = last.and_then(|last| case.context.rulesets.of(last));
    rules.is_some_and(|rules| rules.replay(&query(case)).result == Decision::Accept)
}

/// The recorded node that has the address on one of its own devices.
pub fn owner(case: &Case<'_>, address: IpAddr) -> Option<NodeAddress> {
    let (at, _) = case.owner(address).filter(|(_, place)| *place == Place::Host)?;
    Some(NodeAddress { node: at.name().to_owned(), tunnel: at.state()?.device_of(address)?.tunnel.is_some() })
}

/// What the rule at this ending stands for.
fn rule_finding(case: &Case<'_>, replayed: &Replayed, ending: &Ending) -> Option<Finding> {
    let owner = |address| owner(case, address);
    let tuple = case.last.packet.tuple;
    let finding = policy::explain_drop(&policy::DropContext {
        node: Some(&case.node.name),
        host: Some(&replayed.state),
        in_pod: case.in_pod().then(|| if case.entered().is_some() { tuple.dst } else { tuple.src }),
        client: Some(case.flow.tuple()),
        is_tunnel: case.last.packet.tunnel.is_some(),
        is_reply: case.direction == Direction::Reply,
        tracking: query(case).tracking,
        owner: &owner,
        is_accepted_later: &|| is_accepted_later(case),
        ..policy::DropContext::new(replayed.rules_with(ending), ending, case.context.objects)
    })?;
    Some(match finding.cause {
        Cause::ConntrackInvalid if finding.rules.decided_by.is_none() => {
            conntrack_invalid::fix_for_drop(case, finding)
        }
        _ => finding,
    })
}
