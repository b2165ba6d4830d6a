//! Why the objects don't settle a question.

use std::fmt;
use std::net::IpAddr;

use crate::kubernetes::policy::Policy;
use crate::kubernetes::{Name, Pod};

#[derive(Clone, Copy, Debug)]
pub enum Unknown<'a> {
    /// It is not valid, or of a kind that is not evaluated.
    Policy(&'a Policy),
    Field(&'a Policy, &'a str),
    /// The tiers were not saved, and this policy is in one that is not built in.
    Tier(&'a Policy),
    Namespace(&'a str),
    ServiceAccount(&'a Pod),
    Backends(&'a Name),
    Version,
    SourcePort(&'a Policy),
    IcmpType(&'a Policy),
    /// The policy untracks the reply to a request that was tracked.
    UntrackedReply(&'a Policy),
    NoPods,
    /// It is in the pod network, and none of the objects has it.
    Address(IpAddr),
    OutsideCluster,
}

impl fmt::Display for Unknown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Policy(policy) => {
                write!(f, "{} {}", policy.id, policy.problem.as_deref().unwrap_or_default())
            }
            Self::Field(policy, field) => {
                write!(f, "{} has a rule with the field {field}, which podpath does not evaluate", policy.id)
            }
            Self::Tier(policy) => write!(f, "the objects lack the Tier {} of {}", policy.tier, policy.id),
            Self::Namespace(name) => {
                write!(f, "a selector needs the Namespace {name}, which the objects lack")
            }
            Self::ServiceAccount(pod) => write!(
                f,
                "a selector needs the ServiceAccount {}/{}, which the objects lack",
                pod.name.namespace,
                pod.service_account()
            ),
            Self::Backends(service) => {
                write!(f, "a rule needs the EndpointSlices of the Service {service}, which the objects lack")
            }
            Self::Version => {
                f.write_str("it depends on Calico's version, and the objects lack its ClusterInformation")
            }
            Self::SourcePort(policy) => write!(f, "a rule of {} depends on the client's own port", policy.id),
            Self::IcmpType(policy) => write!(f, "a rule of {} depends on the ICMP type", policy.id),
            Self::UntrackedReply(policy) => {
                write!(f, "{} has doNotTrack and allows the reply, but not the request", policy.id)
            }
            Self::NoPods => f.write_str("the objects hold no pods"),
            Self::Address(address) => {
                write!(f, "{address} is in the pod network, and no pod in the objects has it")
            }
            Self::OutsideCluster => f.write_str("neither address belongs to a pod or a node in the objects"),
        }
    }
}
