//! A tc or XDP program, as under Cilium or Calico's eBPF mode. Its rules can't be read, so the objects stand in for
//! them, and the finding is inferred.

use std::net::IpAddr;

use podpath_recording::Tuple;

use super::{Dataplane, Enforcer, NodeDenial};
use crate::Finding;
use crate::diagnose::Evidence;
use crate::policy::denial::{self, DeniedPacket};
use crate::policy::policy_fix::questions_to;
use crate::policy::reach::{Check, Evaluator, Leg, Reach, Subject};

/// What the objects say about a packet.
pub enum Prediction {
    Denied(Box<Finding>),
    /// Why they don't settle it, as a clause.
    Unknown(String),
    NotDenied,
}

/// `is_here` says whether the pod or node with this node name and these addresses is the one in question.
pub fn predict(
    packet: &DeniedPacket<'_>,
    enforcer: Enforcer,
    is_here: impl Fn(Option<&str>, &[IpAddr]) -> bool,
) -> Prediction {
    let evaluator = Evaluator::new(packet.addresses.objects);
    let counts = |check: &&Check<'_>| {
        check.leg == Leg::Request
            && match check.at.subject {
                Subject::Pod(pod) => is_here(pod.node.as_deref(), &pod.addresses),
                Subject::Host(host) => is_here(Some(&host.node), &host.addresses),
            }
    };
    // Such a program also translates a Service's address, so the packet may still have that. Any backend may be meant.
    let questions = questions_to(packet.addresses.objects, packet.seen.into());
    let worst = questions.iter().map(|question| {
        evaluator.answer(question).checks.iter().filter(counts).min_by_key(|check| check.result).copied()
    });
    let best = worst.max_by_key(|check| check.map_or(Reach::Allowed, |check| check.result)).flatten();
    match best {
        Some(Check { result: Reach::Unknown, unknown: Some(unknown), .. }) => {
            Prediction::Unknown(unknown.to_string())
        }
        Some(check) if let Some(node) = NodeDenial::predicted(enforcer, &evaluator, &check) => {
            let seen = Tuple {
                src: check.packet.source,
                dst: check.packet.destination,
                dport: check.packet.port,
                ..packet.seen
            };
            let finding = denial::explain(&DeniedPacket { seen, ..*packet }, &node);
            Prediction::Denied(Box::new(Finding { evidence: Evidence::Inferred, ..finding }))
        }
        _ => Prediction::NotDenied,
    }
}

impl Dataplane {
    /// Why a finding for this dataplane is only inferred.
    pub fn limit(self) -> String {
        let (whose, tool) = match self {
            Self::Cilium => ("Cilium's", " `cilium-dbg monitor --type drop` shows its own reason."),
            Self::Calico => ("Calico's", " `calico-node -bpf policy dump` shows its own rules."),
            Self::Unknown => ("such", ""),
        };
        format!(
            "podpath can't read what {whose} programs decide, so the policy is inferred from the saved objects.{tool}"
        )
    }
}
