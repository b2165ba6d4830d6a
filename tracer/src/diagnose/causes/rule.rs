//! A netfilter rule dropped the packet. Replay says which, and `policy` what it stands for: `network_policy`,
//! `no_endpoints`, `conntrack_invalid` or `firewall`.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::conntrack_invalid;
use crate::diagnose::case::Case;
use crate::diagnose::finding::{Finding, Fix, Rules};
use crate::diagnose::{Cause, Evidence};
use crate::netfilter::{self, Basis, Blame, Ending, HookPoint, ObservedDrop, Query, Ruleset, Tracking, Way};
use crate::path::{Body, Direction, Place, Step};
use crate::policy::{self, Account, Owner};
use crate::prose;
use crate::recording::{Event, EventKind, Hook, HookVerdict, Mark, Snapshot, Time};

const MOST_NAMED: usize = 4;

/// One replay, with what it was made from.
struct Replayed<'a> {
    blame: Blame,
    state: &'a Snapshot,
    rules: Rc<Ruleset>,
}

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let evidence = evidence(case)?;
    let mut replayed = replays(case).find(|replayed| replayed.blame.culprit.is_some())?;
    let (ending, basis) = replayed.blame.culprit.take()?;
    // Where the kernel does not say that netfilter did it, the rule must lie on the part of the way that is left.
    let hook = ending.rule.as_ref()?.hook;
    let after_routing = matches!(hook, Some(HookPoint::Input | HookPoint::Forward | HookPoint::Postrouting));
    if evidence == Evidence::Inferred && after_routing && case.last.event.route_device.is_none() {
        return None;
    }
    let account = account(case, &replayed, &ending)?;
    let chosen = match basis {
        Basis::Counters => Some(
            "Replay alone could not settle it: this rule's counter rose, and no other candidate's."
                .to_owned(),
        ),
        Basis::Replay | Basis::EndState => None,
    };
    let mut finding = finding(case, account, evidence).noting(chosen).noting(replayed.blame.notes);
    finding.rules.culprit = Some(ending);
    Some(finding)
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
    let unnamed = Finding::new(Cause::Firewall, evidence, format!("by {place}; the rule is not known"));
    let Some(replayed) = replayed else {
        return Some(unnamed.because(
            "The recording has no rules for that namespace: it was gone before they could be read.",
        ));
    };
    let by_others = || replays.find_map(|other| by_exact_count(case, &other));
    if let Some(finding) = by_exact_count(case, &replayed).or_else(by_others) {
        return Some(finding);
    }
    let Blame { candidates, moved, notes, .. } = &replayed.blame;
    let mut accounts: Vec<Account> =
        candidates.iter().filter_map(|ending| account(case, &replayed, ending)).collect();
    let agree = accounts
        .windows(2)
        .all(|pair| (pair[0].cause, &pair[0].policies) == (pair[1].cause, &pair[1].policies));

    let is_unread = replayed.state.firewall.as_ref().is_some_and(|firewall| !firewall.unread.is_empty());
    let risen: Vec<String> =
        moved.iter().map(|rule| format!("{rule} (by {})", rule.counter_delta.unwrap_or(0))).collect();
    let mut finding = match accounts.pop() {
        Some(account)
            if agree
                && account.cause != Cause::Firewall
                && candidates.len() > 1
                && candidates.iter().any(counted) =>
        {
            finding(case, account, Evidence::Inferred)
        }
        _ => unnamed.advising(match (is_unread, candidates.len()) {
            (true, _) => format!(
                "Let podpath read all rules, and trace again: `podpath doctor` on {} says what it lacks.",
                case.node.name
            ),
            (false, 2..) => {
                "Trace again with little other traffic, so that the counters single one rule out.".into()
            }
            (false, _) => {
                "Trace again. If the rule stays unknown, look for a drop rule whose counter rises meanwhile."
                    .into()
            }
        }),
    }
    .noting(notes.iter().cloned())
    .noting((!risen.is_empty()).then(|| format!("These rules dropped packets meanwhile: {}.", list(&risen))));
    finding.rules.candidates = replayed.blame.candidates;
    Some(finding)
}

/// Some candidates have no counter, or were deleted. One that counted just this packet's drops is likelier by far.
fn by_exact_count(case: &Case<'_>, replayed: &Replayed<'_>) -> Option<Finding> {
    let delta = |ending: &Ending| ending.rule.as_ref()?.counter_delta.filter(|&delta| delta > 0);
    let mut risen = replayed.blame.candidates.iter().filter(|ending| delta(ending).is_some());
    let (last, since, state) = (&case.last.event, case.trail.last_hop().since, replayed.state);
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
    let mut finding = finding(case, account(case, replayed, ending)?, Evidence::Inferred)
        .because(format!(
            "Replay alone could not settle it: this rule counted just as many packets as were dropped{}.",
            if least < case.trail.attempts.len() as u64 { " until the rules were read" } else { "" }
        ))
        .noting(replayed.blame.notes.iter().cloned());
    finding.rules.culprit = Some(ending.clone());
    Some(finding)
}

fn list(rules: &[String]) -> String {
    let shown = rules.iter().take(MOST_NAMED).cloned().collect::<Vec<_>>().join("; ");
    match rules.len().saturating_sub(MOST_NAMED) {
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
fn replays<'a>(case: &'a Case<'a>) -> impl Iterator<Item = Replayed<'a>> {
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
    pairs.into_iter().flatten().filter_map(move |(before, after)| {
        let rules = case.scene.rulesets.of(after)?;
        let earlier = before.and_then(|before| case.scene.rulesets.of(before));
        let last = case.last;
        let seen = ObservedDrop {
            tuple: last.is_drop().then(|| last.outermost()),
            mark: last.is_drop().then_some(last.event.mark),
            by_nf_tables: case.site.is_some_and(|site| site.function_in(&["nft_"])),
            answered: case.is_answered_here(),
        };
        let blame = netfilter::blame(earlier.as_deref(), &rules, &query(case), &seen);
        Some(Replayed { blame, state: after, rules })
    })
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
        tcp_flags: bare(start)
            .and_then(|body| if let Body::Tcp { flags, .. } = body { Some(flags.0) } else { None }),
        icmp: bare(start).and_then(|body| icmp(body, tuple.dst.is_ipv6())),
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
fn bare(step: &Step) -> Option<Body> {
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

fn account(case: &Case<'_>, replayed: &Replayed<'_>, ending: &Ending) -> Option<Account> {
    let owner = |address: IpAddr| {
        let (at, _) = case.owner(address).filter(|(_, place)| *place == Place::Host)?;
        Some(Owner { node: at.name().to_owned(), tunnel: at.state()?.device_of(address)?.tunnel.is_some() })
    };
    let tuple = case.last.packet.tuple;
    policy::account(&policy::Scene {
        node: Some(&case.node.name),
        host: Some(replayed.state),
        in_pod: case.in_pod().then(|| if case.entered().is_some() { tuple.dst } else { tuple.src }),
        client: Some(case.flow.tuple()),
        is_tunnel: case.last.packet.tunnel.is_some(),
        is_reply: case.direction == Direction::Reply,
        tracking: query(case).tracking,
        owner: &owner,
        ..policy::Scene::new(&replayed.rules, ending, case.scene.objects)
    })
}

fn finding(case: &Case<'_>, account: Account, evidence: Evidence) -> Finding {
    let fix = account.fix.map(|fix| match fix {
        policy::Fix::Command(line) => Fix::Command { node: case.node.name.clone(), line },
        policy::Fix::Advice(advice) => Fix::Advice(advice),
    });
    let finding = Finding {
        why: account.why,
        fix,
        fix_note: account.fix_note,
        rules: Rules { policies: account.policies, admit: account.admit, ..Rules::default() },
        ..Finding::new(account.cause, evidence, account.summary)
    };
    if account.cause == Cause::ConntrackInvalid {
        conntrack_invalid::mend_drop(case, finding)
    } else {
        finding
    }
}
