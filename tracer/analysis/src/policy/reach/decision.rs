//! Where a packet meets policy, and what decided there.

use std::fmt;

use serde::Serialize;

use super::{Endpoint, Packet, Reach, Unknown};
use crate::kubernetes::Pod;
use crate::kubernetes::calico::HostEndpoint;
use crate::kubernetes::policy::{Action, CALICO_GROUP, Kind, Policy};
use crate::policy::Side;

/// What a policy can select.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    Pod(&'a Pod),
    Host(&'a HostEndpoint),
}

impl<'a> From<Subject<'a>> for Endpoint<'a> {
    fn from(subject: Subject<'a>) -> Self {
        match subject {
            Subject::Pod(pod) => Self::Pod(pod),
            Subject::Host(host) => Self::Host(host),
        }
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Endpoint::from(*self).fmt(f)
    }
}

/// Which of a host endpoint's policies apply. A pod has only `Normal`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Untracked,
    PreDnat,
    Forward,
    Normal,
}

impl Stage {
    pub fn includes(self, policy: &Policy) -> bool {
        match self {
            Self::Untracked => policy.do_not_track,
            Self::PreDnat => policy.pre_dnat && !policy.do_not_track,
            Self::Forward => policy.apply_on_forward && Self::Normal.includes(policy),
            Self::Normal => !policy.do_not_track && !policy.pre_dnat,
        }
    }

    /// These two come before the others, and deny nothing at the end of a tier.
    pub fn is_early(self) -> bool {
        self < Self::Forward
    }

    /// The field that puts a policy in this stage.
    pub fn field(self) -> Option<&'static str> {
        match self {
            Self::Untracked => Some("doNotTrack"),
            Self::PreDnat => Some("preDNAT"),
            Self::Forward => Some("applyOnForward"),
            Self::Normal => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Checkpoint<'a> {
    pub subject: Subject<'a>,
    pub side: Side,
    pub stage: Stage,
}

impl<'a> Checkpoint<'a> {
    pub fn pod(pod: &'a Pod, side: Side) -> Self {
        Self { subject: Subject::Pod(pod), side, stage: Stage::Normal }
    }

    pub fn host_endpoint(&self) -> Option<&'a HostEndpoint> {
        match self.subject {
            Subject::Host(host) => Some(host),
            Subject::Pod(_) => None,
        }
    }
}

/// As in `ingress of HostEndpoint a-eth0 (preDNAT)`.
impl fmt::Display for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.side, self.subject)?;
        self.stage.field().iter().try_for_each(|field| write!(f, " ({field})"))
    }
}

/// Which of a connection's packets is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Leg {
    Request,
    /// Only untracked policy sees it.
    Reply,
    /// The tunnel's own packet, in either direction.
    Tunnel,
}

#[derive(Clone, Copy, Debug)]
pub enum Decision<'a> {
    /// It allows or denies. The number counts from 1.
    Rule {
        policy: &'a Policy,
        number: usize,
        action: Action,
    },
    EndOfTier(&'a str),
    /// No policy decided, and no profile of the host endpoint allows it.
    NoProfile,
    /// No policy decided, and nothing denies it here.
    Open,
    Failsafe,
    /// `defaultEndpointToHostAction` in the FelixConfiguration of this name.
    EndpointToHost(&'a str),
    /// The policy untracked the request and not the reply, which conntrack then finds invalid.
    UntrackedRequest {
        policy: &'a Policy,
    },
}

impl Decision<'_> {
    pub fn allows(&self) -> bool {
        matches!(self, Self::Rule { action: Action::Allow, .. } | Self::Open | Self::Failsafe)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Check<'a> {
    pub at: Checkpoint<'a>,
    /// With the addresses that it has there.
    pub packet: Packet,
    pub leg: Leg,
    pub result: Reach,
    /// For an unknown result, what decides if nothing that is in doubt matches.
    pub decision: Decision<'a>,
    pub unknown: Option<Unknown<'a>>,
}

impl Check<'_> {
    pub fn decided_by(&self) -> DecidedBy {
        let of_calico = |kind: &str, action| DecidedBy {
            kind: Some(kind.to_owned()),
            api_group: Some(CALICO_GROUP.to_owned()),
            ..DecidedBy::new(action)
        };
        let setting = |name: &str, action| DecidedBy {
            setting: Some(name.to_owned()),
            ..of_calico("FelixConfiguration", action)
        };
        match self.decision {
            Decision::Rule { policy, number, action } => {
                let action = if action == Action::Allow { DecidedAction::Allow } else { DecidedAction::Deny };
                DecidedBy { rule: Some(number), ..DecidedBy::policy(policy, action) }
            }
            Decision::EndOfTier(tier) => {
                DecidedBy { tier: Some(tier.to_owned()), ..DecidedBy::new(DecidedAction::DefaultDeny) }
            }
            Decision::NoProfile => of_calico("Profile", DecidedAction::DefaultDeny),
            Decision::Open => DecidedBy::new(DecidedAction::DefaultAllow),
            Decision::Failsafe => match self.at.side {
                Side::Ingress => setting("failsafeInboundHostPorts", DecidedAction::Allow),
                Side::Egress => setting("failsafeOutboundHostPorts", DecidedAction::Allow),
            },
            Decision::EndpointToHost(name) => DecidedBy {
                name: Some(name.to_owned()),
                ..setting("defaultEndpointToHostAction", DecidedAction::Deny)
            },
            Decision::UntrackedRequest { policy } => DecidedBy {
                setting: Some("doNotTrack".to_owned()),
                ..DecidedBy::policy(policy, DecidedAction::Deny)
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct DecidedBy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// Counts from 1 within that side's list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<usize>,
    pub action: DecidedAction,
    /// The field that decided, where no rule did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setting: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DecidedAction {
    Allow,
    Deny,
    DefaultDeny,
    DefaultAllow,
}

impl DecidedBy {
    pub fn new(action: DecidedAction) -> Self {
        let (kind, api_group, namespace, name, tier, rule, setting) = Default::default();
        Self { kind, api_group, namespace, name, tier, rule, action, setting }
    }

    pub fn policy(policy: &Policy, action: DecidedAction) -> Self {
        Self {
            kind: Some(policy.id.kind.name().to_owned()),
            api_group: Some(policy.id.kind.api_group().to_owned()),
            namespace: policy.id.namespace.clone(),
            name: Some(policy.id.name.clone()),
            tier: (policy.id.kind != Kind::Profile).then(|| policy.tier.clone()),
            ..Self::new(action)
        }
    }
}

/// What decided, as in `rule 2 of GlobalNetworkPolicy block-db in tier default` or `the end of tier security`.
impl fmt::Display for DecidedBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(kind) = &self.kind else {
            return match &self.tier {
                Some(tier) => write!(f, "the end of tier {tier}"),
                None => f.write_str("the default"),
            };
        };
        if self.action == DecidedAction::DefaultDeny {
            return f.write_str("the end of its profiles");
        }
        self.rule.iter().try_for_each(|rule| write!(f, "rule {rule} of "))?;
        self.setting.iter().try_for_each(|setting| write!(f, "{setting} of "))?;
        let is_calicos = self.api_group.as_deref() == Some(CALICO_GROUP);
        write!(f, "{}{kind}", if is_calicos && kind == "NetworkPolicy" { "Calico " } else { "" })?;
        match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) => write!(f, " {namespace}/{name}")?,
            (None, Some(name)) => write!(f, " {name}")?,
            _ => {}
        }
        self.tier.iter().filter(|_| is_calicos).try_for_each(|tier| write!(f, " in tier {tier}"))
    }
}
