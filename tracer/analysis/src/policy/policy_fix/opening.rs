//! One rule of a new policy, and the denial that it is for.

use std::net::IpAddr;

use podpath_recording::Proto;

use crate::kubernetes::policy::{DEFAULT_TIER, Kind};
use crate::kubernetes::{NAMESPACE_NAME, Name, Objects, Protocol, Selector};
use crate::policy::addresses::AddressKind;
use crate::policy::enforcer::{Dataplane, Enforcer};
use crate::policy::reach::{Check, Checkpoint, DecidedBy, Evaluator, Leg, Packet, Stage, Subject};
use crate::policy::{Addresses, Side, workload};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    pub place: Place,
    pub traffic: Traffic,
    pub remote: Remote,
    /// A host endpoint also sees packets that are not its node's own. Then this is their end on its side.
    pub local: Option<Remote>,
    pub purpose: Purpose,
    pub denied_by: DecidedBy,
    /// The explicit Deny rules that no longer see the flow.
    pub overrides: Vec<DecidedBy>,
    /// A Kubernetes NetworkPolicy would allow the flow too, but would isolate a pod and so deny other flows.
    pub avoids_isolation: bool,
    /// Known only where a node was seen to deny the flow.
    pub(in crate::policy) enforcer: Option<Enforcer>,
    pub(in crate::policy) probe: Probe,
}

impl Opening {
    /// Where the enforcer is known to read the policy differently from the evaluator.
    pub(in crate::policy) fn caveat(&self) -> Option<&'static str> {
        (matches!(self.remote, Remote::Node(..)) && self.enforcer == Some(Enforcer::Program(Dataplane::Cilium))).then_some(
            "By default Cilium matches no node by an ipBlock. Use --fix-scope port, or allow the entity remote-node in \
             a CiliumNetworkPolicy.",
        )
    }
}

/// Openings of one place share a policy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// None where it selects host endpoints.
    pub namespace: Option<String>,
    pub selector: Selector,
    pub side: Side,
    pub form: Form,
    /// It leaves the flow to the next tier, where otherwise it allows it.
    pub passes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Kubernetes,
    /// A Calico NetworkPolicy for pods, and a GlobalNetworkPolicy for host endpoints.
    Calico {
        tier: String,
        order: Option<Order>,
        stage: Stage,
        is_crd: bool,
    },
    Admin {
        priority: u16,
    },
    Cluster {
        is_baseline: bool,
        priority: u16,
    },
}

/// A Calico policy's order, in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order(pub i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    pub proto: Proto,
    /// The server's. None for a protocol without ports.
    pub port: Option<u16>,
    /// An untracked reply, which comes from that port.
    pub is_reply: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remote {
    Pods {
        namespace: String,
        pods: Selector,
    },
    /// No selector can match a node. The text says whose address it is.
    Node(IpAddr, String),
    Outside(IpAddr),
    /// A pod that the objects lack. Its address would not outlive it.
    MissingPod(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Flow,
    /// The tunnel packets that carry the flow.
    Tunnel,
    /// The client's look-ups in the cluster's DNS.
    Dns,
}

/// A check that can be repeated on other objects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::policy) struct Probe {
    subject: SubjectName,
    side: Side,
    stage: Stage,
    packet: Packet,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SubjectName {
    Pod(Name),
    Host(String),
}

impl Place {
    pub fn kind(&self) -> Kind {
        match self.form {
            Form::Kubernetes => Kind::Kubernetes,
            Form::Calico { .. } if self.namespace.is_some() => Kind::Calico,
            Form::Calico { .. } => Kind::Global,
            Form::Admin { .. } => Kind::Admin,
            Form::Cluster { .. } => Kind::Cluster,
        }
    }

    /// As in `Calico NetworkPolicy in the tier security`.
    pub fn describe(&self) -> String {
        let kind = self.kind();
        let vendor = if kind == Kind::Calico { "Calico " } else { "" };
        let details = match &self.form {
            Form::Kubernetes => String::new(),
            Form::Calico { tier, order, stage, .. } => {
                let tier = (tier != DEFAULT_TIER).then(|| format!(" in the tier {tier}"));
                let order = order.map(|order| format!("order {}", order.value()));
                let fields: Vec<_> = order.into_iter().chain(stage.field().map(str::to_owned)).collect();
                let with = if fields.is_empty() { "" } else { " with " };
                format!("{}{with}{}", tier.unwrap_or_default(), fields.join(" and "))
            }
            Form::Admin { priority } => format!(" with priority {priority}"),
            Form::Cluster { is_baseline, priority } => {
                format!(" in the tier {} with priority {priority}", cluster_tier(*is_baseline))
            }
        };
        format!("{vendor}{}{details}", kind.name())
    }
}

pub(super) fn cluster_tier(is_baseline: bool) -> &'static str {
    if is_baseline { "Baseline" } else { "Admin" }
}

impl Order {
    pub(super) fn of(value: f64) -> Self {
        Self((value * 1000.0).floor() as i64)
    }

    pub(super) fn value(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl Traffic {
    pub(super) fn of(check: &Check<'_>) -> Self {
        let (packet, is_reply) = (check.packet, check.leg == Leg::Reply);
        let port = if is_reply { packet.source_port } else { Some(packet.port) };
        Self { proto: packet.proto, port: port.filter(|_| packet.proto.has_ports()), is_reply }
    }

    /// Kubernetes' own kinds know three protocols, and no source port.
    pub(super) fn suits_kubernetes(self) -> bool {
        !self.is_reply && [Proto::TCP, Proto::UDP, Proto::SCTP].contains(&self.proto)
    }
}

impl std::fmt::Display for Traffic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.is_reply { "the replies of " } else { "" }, Protocol(self.proto))?;
        self.port.iter().try_for_each(|port| write!(f, " {port}"))
    }
}

impl Remote {
    pub(super) fn at(addresses: &Addresses<'_>, address: IpAddr) -> Self {
        match (addresses.kind(address), addresses.objects.pod_at(address)) {
            (AddressKind::Tunnel(node), _) => {
                Self::Node(address, format!("{}'s tunnel address", node.as_deref().unwrap_or("a node")))
            }
            (AddressKind::Node(node), _) => Self::Node(address, node),
            (_, Some(pod)) => Self::Pods {
                namespace: pod.name.namespace.clone(),
                pods: workload::selector(pod, addresses.objects),
            },
            (AddressKind::SomePod, None) => Self::MissingPod(address),
            (AddressKind::Unknown, None) => Self::Outside(address),
        }
    }
}

pub(super) fn namespace_selector(namespace: &str) -> Selector {
    Selector::of_label(NAMESPACE_NAME, namespace)
}

impl Probe {
    pub(super) fn of(check: &Check<'_>) -> Self {
        let subject = match check.at.subject {
            Subject::Pod(pod) => SubjectName::Pod(pod.name.clone()),
            Subject::Host(host) => SubjectName::Host(host.name.clone()),
        };
        // The client's own port differs with each connection.
        let packet = match check.leg {
            Leg::Reply => Packet { port: 0, ..check.packet },
            _ => Packet { source_port: None, ..check.packet },
        };
        Self { subject, side: check.at.side, stage: check.at.stage, packet }
    }

    pub(in crate::policy) fn checkpoint<'a>(&self, objects: &'a Objects) -> Option<Checkpoint<'a>> {
        let subject = match &self.subject {
            SubjectName::Pod(name) => Subject::Pod(objects.pod(name)?),
            SubjectName::Host(name) => {
                Subject::Host(objects.policy_objects().host_endpoints().find(|host| host.name == *name)?)
            }
        };
        Some(Checkpoint { subject, side: self.side, stage: self.stage })
    }

    pub(super) fn run<'a>(&self, evaluator: &Evaluator<'a>) -> Option<Check<'a>> {
        Some(evaluator.check(self.checkpoint(evaluator.objects())?, self.packet))
    }

    /// Whether it asks the same side of the same endpoint.
    pub(in crate::policy) fn is_at(&self, check: &Check<'_>) -> bool {
        let other = Self::of(check);
        (&self.subject, self.side, self.stage) == (&other.subject, other.side, other.stage)
    }
}
