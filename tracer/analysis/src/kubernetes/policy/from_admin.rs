//! Converts an AdminNetworkPolicy, a BaselineAdminNetworkPolicy or a ClusterNetworkPolicy, into the tiers that
//! Calico gives them.

use ipnet::IpNet;
use podpath_recording::Proto;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Action, Condition, End, EndpointSelector, Kind, OtherFields, Policy, Port, PortMatch, Rule, Term,
    invalid, refuse_other_fields, unevaluated,
};
use crate::kubernetes::calico::{ADMIN_TIER, BASELINE_ADMIN_TIER, KUBE_ADMIN_TIER, KUBE_BASELINE_TIER};
use crate::kubernetes::{Protocol, Selector};

#[derive(Deserialize)]
struct Spec {
    tier: Option<ClusterTier>,
    priority: Option<f64>,
    subject: Peer,
    #[serde(default)]
    ingress: Vec<WrittenRule>,
    #[serde(default)]
    egress: Vec<WrittenRule>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
enum ClusterTier {
    Admin,
    Baseline,
}

#[derive(Deserialize)]
struct WrittenRule {
    #[serde(default, rename = "name")]
    _name: String,
    action: Action,
    #[serde(alias = "from", alias = "to")]
    peers: Vec<Peer>,
    #[serde(default, alias = "protocols")]
    ports: Vec<WrittenPort>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
struct Peer {
    namespaces: Option<Selector>,
    pods: Option<Pods>,
    #[serde(default)]
    networks: Vec<IpNet>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Pods {
    namespace_selector: Selector,
    pod_selector: Selector,
}

/// The first three are the admin kinds' forms, and the rest are ClusterNetworkPolicy's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WrittenPort {
    PortNumber {
        #[serde(default)]
        protocol: Protocol,
        port: u16,
    },
    PortRange {
        #[serde(default)]
        protocol: Protocol,
        start: u16,
        end: u16,
    },
    NamedPort(String),
    Tcp(Transport),
    Udp(Transport),
    Sctp(Transport),
    DestinationNamedPort(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Transport {
    destination_port: Option<DestinationPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum DestinationPort {
    Number(u16),
    Range { start: u16, end: u16 },
}

pub fn read(policy: &mut Policy, spec: &Value) -> Result<(), String> {
    // Should the spec not be valid, it may still come before everything else.
    policy.tier = KUBE_ADMIN_TIER.to_owned();
    let spec = Spec::deserialize(spec).map_err(invalid)?;
    let tier = match (&policy.id.kind, spec.tier) {
        (Kind::Admin, _) => ADMIN_TIER,
        (Kind::BaselineAdmin, _) => BASELINE_ADMIN_TIER,
        (_, Some(ClusterTier::Admin)) => KUBE_ADMIN_TIER,
        (_, Some(ClusterTier::Baseline)) => KUBE_BASELINE_TIER,
        (_, None) => return Err("has no tier".to_owned()),
    };
    (policy.tier, policy.order) = (tier.to_owned(), spec.priority);
    policy.subject = match (&spec.subject.namespaces, &spec.subject.pods) {
        (Some(namespaces), _) => EndpointSelector::of_pods(Term::namespaces(namespaces), None),
        (None, Some(pods)) => pods.selector(),
        (None, None) => return Err("has no subject".to_owned()),
    };
    let rules = |written: &[WrittenRule], end| {
        (!written.is_empty()).then(|| written.iter().map(|rule| rule.convert(end)).collect())
    };
    (policy.ingress, policy.egress) =
        (rules(&spec.ingress, End::Source), rules(&spec.egress, End::Destination));
    refuse_other_fields(&spec.other, &[])
}

impl WrittenRule {
    fn convert(&self, end: End) -> Rule {
        // Calico drops a rule with a peer that it does not implement, such as `nodes`, or makes it deny everything.
        // So such a rule is in doubt as a whole.
        let fields = self.peers.iter().map(|peer| &peer.other).chain([&self.other]);
        let mut conditions: Vec<_> = fields.flat_map(unevaluated).collect();
        if conditions.is_empty() {
            conditions
                .push(Condition::AnyOf(self.peers.iter().map(|peer| vec![peer.convert(end)]).collect()));
            conditions.extend(Condition::destination_ports(self.ports.iter().map(PortMatch::from).collect()));
        }
        Rule { action: self.action, conditions }
    }
}

impl Peer {
    fn convert(&self, end: End) -> Condition {
        let selector = match (&self.pods, &self.namespaces) {
            (Some(pods), _) => pods.selector(),
            // Calico does not confine this one to pods: it also picks network sets and host endpoints.
            (None, Some(namespaces)) => EndpointSelector { terms: vec![Term::namespaces(namespaces)] },
            (None, None) => return Condition::Nets { end, negated: false, nets: self.networks.clone() },
        };
        Condition::Selector { end, negated: false, selector }
    }
}

impl Pods {
    fn selector(&self) -> EndpointSelector {
        EndpointSelector::of_pods(Term::namespaces(&self.namespace_selector), Some(&self.pod_selector))
    }
}

impl From<&WrittenPort> for PortMatch {
    fn from(written: &WrittenPort) -> Self {
        let (proto, port) = match written {
            WrittenPort::PortNumber { protocol, port } => (Some(protocol.0), Port::Range(*port..=*port)),
            WrittenPort::PortRange { protocol, start, end } => (Some(protocol.0), Port::Range(*start..=*end)),
            WrittenPort::NamedPort(name) => (None, Port::AdminName(name.clone())),
            WrittenPort::Tcp(transport) => (Some(Proto::TCP), transport.port()),
            WrittenPort::Udp(transport) => (Some(Proto::UDP), transport.port()),
            WrittenPort::Sctp(transport) => (Some(Proto::SCTP), transport.port()),
            WrittenPort::DestinationNamedPort(name) => (None, Port::Name(name.clone())),
        };
        Self { proto, port }
    }
}

impl Transport {
    fn port(&self) -> Port {
        match self.destination_port {
            None => Port::Any,
            Some(DestinationPort::Number(port)) => Port::Range(port..=port),
            Some(DestinationPort::Range { start, end }) => Port::Range(start..=end),
        }
    }
}
