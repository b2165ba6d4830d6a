//! An answer as `can-reach` gives it: by name, and for all the pods that the names stand for.

use std::collections::BTreeSet;
use std::net::IpAddr;

use podpath_recording::Proto;
use serde::{Serialize, Serializer};

use super::{Answer, DecidedBy, Evaluator, Leg, Question, Reach, Stage};
use crate::kubernetes::{Objects, Workload};
use crate::policy::Side;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reply {
    pub from: String,
    pub to: String,
    #[serde(serialize_with = "as_text")]
    pub proto: Proto,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub result: Reach,
    /// The result without the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Reach>,
    #[serde(flatten)]
    pub basis: Option<Basis>,
    /// Why the result is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Some of the pairs of a client and a server are allowed, and others are not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partly_allowed: bool,
    /// What the cluster needs the target for, as in `DNS`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// How many recorded flows it stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flows: Option<usize>,
    /// The pairs that have this result. The rest of the reply is about the first.
    #[serde(skip)]
    pub questions: Vec<Question>,
}

/// Where it was decided, and by what.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Basis {
    pub side: Side,
    pub decided_by: DecidedBy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    /// Absent for the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packet: Option<Leg>,
    /// The addresses that the packet has there.
    pub source: IpAddr,
    pub destination: IpAddr,
}

fn as_text<S: Serializer>(proto: &Proto, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(proto)
}

/// The connections that are denied, without those that differ from another only by which replica is at an end.
pub fn denied_questions(replies: &[Reply], objects: &Objects) -> Vec<Question> {
    let end = |address| {
        objects.pod_at(address).map(|pod| (Workload::of(pod), &pod.labels, &pod.node)).ok_or(address)
    };
    let has_hosts = objects.policy_objects().host_endpoints().next().is_some();
    let end =
        |address| end(address).map(|(workload, labels, node)| (workload, labels, has_hosts.then_some(node)));
    let mut seen = BTreeSet::new();
    let denied =
        replies.iter().filter(|reply| reply.result == Reach::Denied).flat_map(|reply| &reply.questions);
    let is_new = |it: &&Question| {
        seen.insert((
            end(it.packet.source),
            end(it.packet.destination),
            it.packet.proto,
            it.packet.port,
            it.service,
        ))
    };
    denied.filter(is_new).copied().collect()
}

impl Reply {
    /// Unknown, until it is given a reason or an answer.
    pub(super) fn new(from: &str, to: &str, proto: Proto, port: Option<u16>) -> Self {
        let (before, basis, reason, partly_allowed, role, flows, questions) = Default::default();
        let (from, to, result) = (from.to_owned(), to.to_owned(), Reach::Unknown);
        Self { from, to, proto, port, result, before, basis, reason, partly_allowed, role, flows, questions }
    }

    /// The worst of the questions' results counts.
    pub(super) fn answered(
        mut self,
        questions: &[Question],
        now: &Evaluator,
        before: Option<&Evaluator>,
    ) -> Self {
        let mut worst: Option<Answer> = None;
        for question in questions {
            let answer = now.answer(question);
            self.partly_allowed |= answer.result == Reach::Allowed;
            if worst.as_ref().is_none_or(|worst| answer.result < worst.result) {
                self.questions = vec![*question];
                worst = Some(answer);
            } else if worst.as_ref().is_some_and(|worst| worst.result == answer.result) {
                self.questions.push(*question);
            }
        }
        let Some(worst) = worst else { return self };
        self.result = worst.result;
        self.partly_allowed &= worst.result != Reach::Allowed;
        self.before = before.and_then(|before| questions.iter().map(|it| before.answer(it).result).min());
        self.reason = worst.unknown.map(|unknown| unknown.to_string());
        self.basis = worst.deciding().filter(|_| worst.result != Reach::Unknown).map(|check| Basis {
            side: check.at.side,
            decided_by: check.decided_by(),
            host_endpoint: check.at.host_endpoint().map(|host| host.name.clone()),
            stage: check.at.host_endpoint().map(|_| check.at.stage),
            packet: Some(check.leg).filter(|&leg| leg != Leg::Request),
            source: check.packet.source,
            destination: check.packet.destination,
        });
        self
    }
}
