//! What saved rules do with one packet: replay's answer, and what the deciding rule stands for.

mod by_objects;
mod coverage;
mod traversal;

use std::net::IpAddr;

use serde::Serialize;

use self::traversal::Traversal;
use super::{Cause, Evidence, OneNode};
use crate::kubernetes::Objects;
use crate::policy::enforcer::{Dataplane, Enforcer};
use crate::policy::reach::DecidedBy;
use crate::policy::{self, DropContext, PolicyFix};
use crate::{Finding, Fix};
use podpath_netfilter::{
    Decision, Ending, NatKind, Query, RejectWith, Replay, RuleRef, RuleStep, Ruleset, Tracking, Translation,
};
use podpath_recording::{CtState, Mark, Proto, Snapshot, Tuple};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// How many reasons for doubt the summary names.
const MAX_DOUBTS: usize = 3;

const IPVS: &str = "IPVS serves this address, and no dump shows which backend it chooses. The answer covers only \
                    the rules before IPVS. Run the command again with a backend's address in --to.";

const SAME_DEVICE: &str = "The packet leaves by the device that it came in by. If that is a bridge, podpath assumes that \
                           br_netfilter hands its packets to the rules, as Kubernetes requires.";

/// The packet, as far as the user described it.
#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    pub proto: Proto,
    pub from: (IpAddr, Option<u16>),
    pub to: (IpAddr, Option<u16>),
    pub input: Option<&'a str>,
    pub output: Option<&'a str>,
    pub tracking: Tracking,
    pub mark: Mark,
    pub routes: Option<&'a Snapshot>,
}

/// Serialises as the JSON that scripts read.
#[derive(Debug, Serialize)]
pub struct Explanation {
    schema: u32,
    pub result: Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reject_with: Option<RejectWith>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// `inferred` where the result rests on the saved objects, and otherwise absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
    /// One sentence that stands alone.
    pub summary: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub why: Vec<String>,
    #[serde(flatten)]
    pub fix: Option<Fix>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<DecidedBy>,
    /// Every possible ending, where there is no one sure ending.
    pub candidates: Vec<Ending>,
    /// Further candidates, left out of a very long list.
    #[serde(skip_serializing_if = "is_zero")]
    pub omitted: usize,
    /// With candidates: the steps that they all start with.
    pub steps: Vec<RuleStep>,
    /// All that NAT may do. A kind that has several entries does only one of them, and the files don't say which.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nat: Vec<Translation>,
    /// What was assumed, each as a sentence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub premises: Vec<String>,
    /// The paths through the node that were replayed, each as a phrase.
    pub ways: Vec<String>,
    /// The two ends, by name where the objects have one.
    #[serde(skip)]
    pub ends: [String; 2],
    #[serde(skip)]
    pub policy_fix: Option<PolicyFix>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

pub fn explain(ruleset: &Ruleset, question: &Question<'_>, objects: &Objects) -> Explanation {
    let (traversals, premise) = traversal::possible(question, objects);
    let open = replay(ruleset, question, &traversals);
    let settled = policy::settled(&open, |ending| question.context(ruleset, ending, objects));
    let (is_settled, replay) = (settled.is_some(), settled.unwrap_or(open));
    let certain = replay.certain();
    let mut finding = shared_finding(ruleset, question, objects, &replay);
    if let Some(finding) = &mut finding {
        let packets: Vec<_> = traversals.iter().map(|traversal| question.query(traversal)).collect();
        OneNode { node: None, ruleset, objects, packets: &packets, is_tunnel: false }.try_fix(finding);
    }
    let summary = summary(&replay, finding.as_ref());
    let turns_back = traversals.iter().any(|traversal| traversal.turns_back(question));
    let premises = premise
        .into_iter()
        .chain(is_for_ipvs(&replay).then_some(IPVS))
        .chain(turns_back.then_some(SAME_DEVICE));
    let mut explanation = Explanation {
        schema: 1,
        result: replay.result,
        reject_with: certain.and_then(|ending| ending.reject_with),
        cause: None,
        evidence: is_settled.then_some(Evidence::Inferred),
        summary,
        why: Vec::new(),
        fix: None,

        rule: certain.and_then(|ending| ending.rule.clone()),
        policies: Vec::new(),
        decided_by: None,
        candidates: if certain.is_some() { Vec::new() } else { replay.endings.clone() },
        omitted: replay.omitted,
        steps: shared_steps(&replay.endings).to_vec(),
        nat: translations(ruleset, question, &traversals),
        premises: premises.map(str::to_owned).chain(replay.premises.iter().cloned()).collect(),
        ways: traversals.iter().map(Traversal::to_string).collect(),
        ends: [question.from, question.to].map(|end| name(end, objects)),
        policy_fix: None,
    };
    if let Some(finding) = finding {
        explanation.cause = Some(finding.cause);
        explanation.adopt(finding);
    } else if certain.is_some_and(|ending| ending.result.discards()) {
        explanation.cause = Some(Cause::NoRoute);
    }
    by_objects::add_denial(&mut explanation, ruleset, question, objects);
    if !is_for_ipvs(&replay) {
        coverage::qualify(&mut explanation, ruleset, question, &traversals, objects);
    }
    explanation
}

impl Explanation {
    fn adopt(&mut self, Finding { why, fix, rules, .. }: Finding) {
        (self.why, self.fix) = (why, fix);
        (self.policies, self.decided_by, self.policy_fix) =
            (rules.policies, rules.decided_by, rules.policy_fix);
    }

    /// Whether this candidate is only a gap in the rules, and the one that the summary describes.
    pub fn is_in_summary(&self, candidate: &Ending) -> bool {
        let is_gap = candidate.rule.is_none() && !candidate.reasons.is_empty();
        is_gap && self.result == Decision::Unknown && first_unknown(&self.candidates) == Some(candidate)
    }
}

fn first_unknown(endings: &[Ending]) -> Option<&Ending> {
    endings.iter().find(|ending| ending.result == Decision::Unknown)
}

impl<'a> Question<'a> {
    /// A port that was not given is 0.
    fn tuple(&self) -> Tuple {
        let ((src, sport), (dst, dport)) = (self.from, self.to);
        Tuple { proto: self.proto, src, sport: sport.unwrap_or(0), dst, dport: dport.unwrap_or(0) }
    }

    fn enforcer(&self, ruleset: &Ruleset) -> Option<Enforcer> {
        let by_devices = Dataplane::named_by(self.input.into_iter().chain(self.output));
        Enforcer::on_node(ruleset, self.routes)
            .or((by_devices != Dataplane::Unknown).then_some(Enforcer::Program(by_devices)))
    }

    fn context(&self, ruleset: &'a Ruleset, ending: &'a Ending, objects: &'a Objects) -> DropContext<'a> {
        let context = DropContext::new(ruleset, ending, objects);
        DropContext { host: self.routes, client: Some(self.tuple()), tracking: self.tracking, ..context }
    }

    fn query(&self, traversal: &Traversal<'a>) -> Query<'a> {
        let tcp_flags = match self.tracking {
            Tracking::State(CtState::New) => Some(SYN),
            Tracking::State(CtState::Established) => Some(ACK),
            _ => None,
        };
        let echo_request = if self.to.0.is_ipv6() { 128 } else { 8 };
        Query {
            sport_known: self.from.1.is_some(),
            dport_known: self.to.1.is_some(),
            tcp_flags,
            icmp: (self.tracking == Tracking::State(CtState::New)).then_some((echo_request, 0)),
            mark: Some(self.mark),
            input: traversal.input,
            output: traversal.output,
            tracking: self.tracking,
            host: self.routes,
            symmetric: true,
            ..Query::new(self.tuple(), traversal.way)
        }
    }
}

/// The endings of all the traversals, each with its own as a further condition.
fn replay<'a>(ruleset: &Ruleset, question: &Question<'a>, traversals: &[Traversal<'a>]) -> Replay {
    if let [only] = traversals {
        return ruleset.replay(&question.query(only));
    }
    let mut all = Replay {
        result: Decision::Unknown,
        endings: Vec::new(),
        omitted: 0,
        premises: Vec::new(),
        doubts: Vec::new(),
    };
    all.doubts.push("the packet's path through the node is not known".into());
    for traversal in traversals {
        let replay = ruleset.replay(&question.query(traversal));
        all.omitted += replay.omitted;
        for (known, found) in [(&mut all.premises, replay.premises), (&mut all.doubts, replay.doubts)] {
            let new: Vec<String> = found.into_iter().filter(|text| !known.contains(text)).collect();
            known.extend(new);
        }
        for mut ending in replay.endings {
            let note = ending.note_and_conditions().0;
            let is_same = |known: &Ending| {
                (known.result, &known.rule, known.note_and_conditions().0)
                    == (ending.result, &ending.rule, note)
            };
            if all.endings.iter().any(is_same) {
                continue;
            }
            // Rules that could not be read are missing on every path.
            if ending.result != Decision::Unknown || ending.rule.is_some() {
                ending.reasons.insert(note.is_some().into(), format!("it goes {traversal}"));
            }
            all.endings.push(ending);
        }
    }
    all.endings.sort_by_key(|ending| ending.result);
    if let (Some(first), Some(last)) = (all.endings.first(), all.endings.last())
        && first.result == last.result
    {
        all.result = first.result;
    }
    all
}

/// Of all the traversals, without a kind that no rule applies.
fn translations<'a>(
    ruleset: &Ruleset,
    question: &Question<'a>,
    traversals: &[Traversal<'a>],
) -> Vec<Translation> {
    let mut all: Vec<Translation> = Vec::new();
    for translation in
        traversals.iter().flat_map(|traversal| ruleset.translations(&question.query(traversal)))
    {
        if !all.contains(&translation) {
            all.push(translation);
        }
    }
    let applied: Vec<NatKind> = all.iter().filter(|it| it.rule.is_some()).map(|it| it.what).collect();
    all.retain(|it| applied.contains(&it.what));
    all.sort_by_key(|it| (it.what, it.rule.is_none()));
    all
}

/// What the rules stand for, if the packet is surely discarded and all candidates come to the same.
fn shared_finding(
    ruleset: &Ruleset,
    question: &Question<'_>,
    objects: &Objects,
    replay: &Replay,
) -> Option<Finding> {
    if !replay.result.discards() {
        return None;
    }
    let mut findings =
        replay.endings.iter().map(|ending| policy::explain_drop(&question.context(ruleset, ending, objects)));
    let first = findings.next()??;
    let agrees = |other: Finding| {
        first.cause != Cause::Firewall
            && (other.cause, &other.rules.policies) == (first.cause, &first.rules.policies)
    };
    findings.all(|other| other.is_some_and(agrees)).then_some(first)
}

fn summary(replay: &Replay, finding: Option<&Finding>) -> String {
    let verb = match replay.result {
        Decision::Accept => "accepted",
        Decision::Drop => "dropped",
        Decision::Reject => "rejected",
        Decision::Unknown => {
            let blind = first_unknown(&replay.endings);
            let why = match (blind.and_then(|ending| ending.reasons.first()), replay.doubts.as_slice()) {
                (Some(why), _) => why.clone(),
                (None, []) => return "There is no sure answer: each candidate says what must hold.".into(),
                (None, doubts) => doubts.iter().take(MAX_DOUBTS).cloned().collect::<Vec<_>>().join("; "),
            };
            return format!("There is no sure answer: {why}.");
        }
    };
    let how = match (finding, replay.certain()) {
        (Some(finding), _) => finding.what.suffix(),
        (None, Some(Ending { rule: Some(rule), .. })) if rule.index.is_none() => {
            format!(" by the policy of chain {}: no rule decides", rule.chain)
        }
        (None, Some(Ending { rule: Some(rule), .. })) => format!(" by {rule}"),
        (None, Some(ending)) => {
            format!(": {}", ending.note_and_conditions().0.unwrap_or("no rule drops it"))
        }
        (None, None) => ", whichever path it takes through the rules".into(),
    };
    format!("The packet is {verb}{how}.")
}

/// In IPVS mode, kube-proxy's nat rules only mark a Service's packets, which they find in its sets.
fn is_for_ipvs(replay: &Replay) -> bool {
    let accepted = replay.endings.iter().filter(|ending| ending.result == Decision::Accept);
    accepted.flat_map(|ending| &ending.steps).any(|step| {
        !step.assumed && step.rule.table == "nat" && step.rule.text.contains("-m set --match-set KUBE-")
    })
}

fn shared_steps(endings: &[Ending]) -> &[RuleStep] {
    // An ending for rules that were not read has no steps at all.
    let mut walks = endings.iter().map(|ending| ending.steps.as_slice()).filter(|steps| !steps.is_empty());
    let first = walks.next().unwrap_or_default();
    walks.fold(first, |shared, steps| {
        shared.split_at(shared.iter().zip(steps).take_while(|(a, b)| a == b).count()).0
    })
}

fn name((address, port): (IpAddr, Option<u16>), objects: &Objects) -> String {
    let plain =
        port.map_or_else(|| address.to_string(), |port| std::net::SocketAddr::new(address, port).to_string());
    objects.describe(address).map_or_else(|| plain.clone(), |name| format!("{name} ({plain})"))
}
