//! The openings of one place, as a policy of its kind.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use podpath_recording::Proto;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::opening::{Form, Opening, Order, Place, Remote, Traffic, cluster_tier, namespace_selector};
use crate::kubernetes::policy::{
    ADMIN_GROUP, CALICO_CRD_GROUP, CALICO_GROUP, DEFAULT_TIER, NAME_LABEL, NAMESPACE_LABEL,
};
use crate::kubernetes::{Change, Objects, Protocol, Selector};
use crate::policy::Side;
use crate::policy::reach::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only the peers of the denied flows.
    Source,
    /// Any peer.
    Port,
}

pub struct Manifest<'a> {
    pub(super) place: &'a Place,
    pub(super) openings: Vec<&'a Opening>,
    /// The peers for each kind of traffic. None at all means everybody, as in a manifest.
    pub(super) rules: BTreeMap<(Traffic, Option<&'a Remote>), BTreeSet<&'a Remote>>,
}

impl<'a> Manifest<'a> {
    pub(super) fn new(place: &'a Place, openings: Vec<&'a Opening>, scope: Scope) -> Self {
        let mut rules = BTreeMap::<_, BTreeSet<_>>::new();
        for &opening in &openings {
            let peers = rules.entry((opening.traffic, opening.local.as_ref())).or_default();
            peers.extend((scope == Scope::Source).then_some(&opening.remote));
        }
        Self { place, openings, rules }
    }

    /// The objects as they would be afterwards. They are read from the manifests' text, like a user's file.
    pub(super) fn applied(manifests: &[Self], objects: &Objects) -> Option<Objects> {
        let items: Vec<_> = manifests.iter().map(Self::object).collect();
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        Some(objects.changed(&Change::applying(&list.to_string()).ok()?))
    }

    pub fn object(&self) -> Value {
        let (api_version, spec) = match &self.place.form {
            Form::Kubernetes => ("networking.k8s.io/v1".to_owned(), self.kubernetes_spec()),
            Form::Calico { tier, order, stage, is_crd } => {
                let version =
                    if *is_crd { format!("{CALICO_CRD_GROUP}/v1") } else { format!("{CALICO_GROUP}/v3") };
                (version, self.calico_spec(tier, *order, *stage))
            }
            Form::Admin { priority } => (format!("{ADMIN_GROUP}/v1alpha1"), self.admin_spec(None, *priority)),
            Form::Cluster { is_baseline, priority } => (
                format!("{ADMIN_GROUP}/v1alpha2"),
                self.admin_spec(Some(cluster_tier(*is_baseline)), *priority),
            ),
        };
        let mut metadata = json!({ "name": self.name(&spec) });
        if let (Form::Kubernetes | Form::Calico { .. }, Some(namespace)) =
            (&self.place.form, &self.place.namespace)
        {
            metadata["namespace"] = json!(namespace);
        }
        metadata["labels"] = json!({ "app.kubernetes.io/managed-by": "podpath" });
        json!({ "apiVersion": api_version, "kind": self.place.kind().name(), "metadata": metadata, "spec": spec })
    }

    /// It ends in a hash of the rules, because `kubectl apply` would replace an earlier fix of the same name. Before
    /// 3.32, a Calico policy's name must start with its tier.
    fn name(&self, spec: &Value) -> String {
        let keys = ["app.kubernetes.io/name", "app", "k8s-app", "name", "kubernetes.io/hostname"];
        let app = keys
            .iter()
            .find_map(|key| self.place.selector.label(key))
            .unwrap_or_default()
            .to_ascii_lowercase();
        let words = app.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let app: String = words.flat_map(|word| word.chars().chain(['-'])).take(36).collect();
        let hash: String =
            Sha256::digest(spec.to_string()).iter().take(4).map(|byte| format!("{byte:02x}")).collect();
        let name = format!("podpath-{app}-{}-{hash}", self.place.side).replace("--", "-").replace("--", "-");
        match &self.place.form {
            Form::Calico { tier, .. } => format!("{tier}.{name}"),
            _ => name,
        }
    }

    fn side_type(&self) -> &'static str {
        if self.place.side == Side::Ingress { "Ingress" } else { "Egress" }
    }

    fn kubernetes_spec(&self) -> Value {
        let side = self.place.side;
        let rules = self.rules.iter().map(|((traffic, _), peers)| {
            let mut rule = json!({ "ports": [{ "protocol": Protocol(traffic.proto).to_string(), "port": traffic.port }] });
            if !peers.is_empty() {
                rule[side.preposition()] = peers.iter().map(|peer| self.kubernetes_peer(peer)).collect();
            }
            rule
        });
        json!({
            "podSelector": self.place.selector,
            "policyTypes": [self.side_type()],
            side.to_string(): rules.collect::<Value>(),
        })
    }

    fn kubernetes_peer(&self, peer: &Remote) -> Value {
        match peer {
            Remote::Pods { namespace, pods } if self.is_own(namespace) => json!({ "podSelector": pods }),
            Remote::Pods { namespace, pods } => pods_in(namespace, pods),
            Remote::Node(address, _) | Remote::Outside(address) | Remote::MissingPod(address) => {
                json!({ "ipBlock": { "cidr": IpNet::from(*address) } })
            }
        }
    }

    pub(super) fn is_own(&self, namespace: &str) -> bool {
        self.place.namespace.as_deref() == Some(namespace)
    }

    /// Releases without tiers refuse the field `tier`, so the default tier is not named.
    fn calico_spec(&self, tier: &str, order: Option<Order>, stage: Stage) -> Value {
        let mut spec = json!({});
        if tier != DEFAULT_TIER {
            spec["tier"] = json!(tier);
        }
        if let Some(order) = order {
            spec["order"] = if order.0 % 1000 == 0 { json!(order.0 / 1000) } else { json!(order.value()) };
        }
        // A global policy also selects pods that have the host endpoint's labels.
        let mut selector = self.place.selector.clone();
        if self.place.namespace.is_none() {
            selector.without(NAMESPACE_LABEL);
        }
        spec["selector"] = json!(selector.in_calico_syntax());
        if let Some(field) = stage.field() {
            spec[field] = json!(true);
            spec["applyOnForward"] = json!(true);
        }
        spec["types"] = json!([self.side_type()]);
        // The parts of one rule must all match, so each peer gets its own.
        let rules = self.rules.iter().flat_map(|(&(traffic, local), peers)| {
            let peers = peers.iter().copied().map(Some).chain(peers.is_empty().then_some(None));
            peers.map(move |peer| self.calico_rule(traffic, local, peer))
        });
        spec[self.place.side.to_string()] = rules.collect();
        spec
    }

    fn calico_rule(&self, traffic: Traffic, local: Option<&Remote>, remote: Option<&Remote>) -> Value {
        let (source, destination) =
            if self.place.side == Side::Ingress { (remote, local) } else { (local, remote) };
        let (mut source, mut destination) = (self.calico_entity(source), self.calico_entity(destination));
        if let Some(port) = traffic.port {
            let server = if traffic.is_reply { &mut source } else { &mut destination };
            server["ports"] = json!([port]);
        }
        let protocol = match traffic.proto {
            Proto::ICMPV6 => json!("ICMPv6"),
            Proto::TCP | Proto::UDP | Proto::SCTP | Proto::ICMP => json!(Protocol(traffic.proto).to_string()),
            other => json!(other.0),
        };
        let mut rule =
            json!({ "action": if self.place.passes { "Pass" } else { "Allow" }, "protocol": protocol });
        for (end, entity) in [("source", source), ("destination", destination)] {
            if entity != json!({}) {
                rule[end] = entity;
            }
        }
        rule
    }

    fn calico_entity(&self, peer: Option<&Remote>) -> Value {
        match peer {
            None => json!({}),
            Some(Remote::Pods { namespace, pods }) if self.is_own(namespace) => {
                json!({ "selector": pods.in_calico_syntax() })
            }
            Some(Remote::Pods { namespace, pods }) => json!({
                "namespaceSelector": Selector::of_label(NAME_LABEL, namespace).in_calico_syntax(),
                "selector": pods.in_calico_syntax(),
            }),
            Some(Remote::Node(address, _) | Remote::Outside(address) | Remote::MissingPod(address)) => {
                json!({ "nets": [IpNet::from(*address)] })
            }
        }
    }

    /// With a tier it is a ClusterNetworkPolicy, and without one an AdminNetworkPolicy.
    fn admin_spec(&self, tier: Option<&str>, priority: u16) -> Value {
        let side = self.place.side;
        let action = match (self.place.passes, tier) {
            (true, _) => "Pass",
            (false, Some(_)) => "Accept",
            (false, None) => "Allow",
        };
        let rules = self.rules.iter().map(|((Traffic { proto, port, .. }, _), peers)| {
            let (field, ports) = match tier {
                Some(_) => {
                    ("protocols", json!({ proto.to_string(): { "destinationPort": { "number": port } } }))
                }
                None => (
                    "ports",
                    json!({ "portNumber": { "protocol": Protocol(*proto).to_string(), "port": port } }),
                ),
            };
            json!({ "action": action, side.preposition(): admin_peers(peers, side), field: [ports] })
        });
        let mut spec = tier.map_or_else(|| json!({}), |tier| json!({ "tier": tier }));
        spec["priority"] = json!(priority);
        spec["subject"] = json!({ "pods": pods_in(self.place.namespace.as_deref().unwrap_or_default(), &self.place.selector) });
        spec[side.to_string()] = rules.collect();
        spec
    }
}

/// An admin policy's rule must have a peer, and only one for egress can name addresses.
fn admin_peers(peers: &BTreeSet<&Remote>, side: Side) -> Value {
    let each = peers.iter().map(|peer| match peer {
        Remote::Pods { namespace, pods } => json!({ "pods": pods_in(namespace, pods) }),
        Remote::Node(address, _) | Remote::Outside(address) | Remote::MissingPod(address) => {
            json!({ "networks": [IpNet::from(*address)] })
        }
    });
    match (peers.is_empty(), side) {
        (false, _) => each.collect(),
        (true, Side::Ingress) => json!([{ "namespaces": {} }]),
        (true, Side::Egress) => json!([{ "namespaces": {} }, { "networks": ["0.0.0.0/0", "::/0"] }]),
    }
}

fn pods_in(namespace: &str, pods: &Selector) -> Value {
    json!({ "namespaceSelector": namespace_selector(namespace), "podSelector": pods })
}
