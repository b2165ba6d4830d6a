//! What a new NetworkPolicy must admit so that a denied flow gets through, and nothing else does.

use std::net::IpAddr;

use super::admission::Admission;
use super::calico::Policy;
use super::objects::{NAMESPACE_NAME, Pod, Protocol};
use super::scene::{Holder, service_of};
use super::selector::{Labels, Selector};
use super::{Scene, Side, workload};
use crate::recording::Tuple;

/// Further backends of a Service that are looked at. They are replicas, so more would add nothing.
const MOST_BACKENDS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Admit {
    /// Never empty.
    Openings(Vec<Opening>),
    /// What the objects lack, as in `the pod at 10.42.0.7`.
    NeedsObjects(String),
    /// No NetworkPolicy would help. What to do instead.
    Impossible(String),
}

/// One port and one peer, on one side of some pods that are isolated already.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    pub namespace: String,
    pub pods: Selector,
    pub side: Side,
    pub protocol: Protocol,
    pub port: u16,
    pub remote: Remote,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remote {
    /// Without a namespace selector, the policy's own namespace.
    Pods {
        namespace: Option<Selector>,
        pods: Selector,
    },
    /// No selector can match a node. The text says whose address it is.
    Node(IpAddr, String),
    Outside(IpAddr),
    /// A pod that the objects lack. Its address would not outlive it.
    MissingPod(IpAddr),
}

impl Admit {
    /// `denied` is absent where the objects lack the pod whose policies dropped the packet.
    pub(super) fn new(scene: &Scene<'_>, denied: Option<Admission<'_>>, programmed: &[Policy]) -> Self {
        let seen = scene.seen();
        let Ok(protocol) = Protocol::try_from(seen.proto.to_string()) else {
            return Self::Impossible(format!(
                "A NetworkPolicy can't name {}: only a rule without `ports` admits it, along with all else.",
                service_of(seen)
            ));
        };
        if !programmed.is_empty() && programmed.iter().all(|policy| matches!(policy, Policy::Other(_))) {
            return Self::Impossible(format!("Allow {} in one of those Calico policies.", service_of(seen)));
        }
        let Some(denied) = denied else {
            return Self::NeedsObjects("the cluster's pods and policies".to_owned());
        };
        if scene.objects.policies().next().is_none() {
            return Self::NeedsObjects("the cluster's policies".to_owned());
        }
        if !denied.is_denied() {
            return Self::Impossible(format!(
                "Save the objects again. If they still admit the flow, read the log of calico-node on {} and \
                 restart it.",
                scene.node_name()
            ));
        }
        let denials = std::iter::once(denied).chain(denials_ahead(scene, denied));
        let mut openings: Vec<_> = denials.map(|denial| Opening::new(scene, denial, protocol)).collect();
        openings.sort();
        openings.dedup();
        Self::Openings(openings)
    }
}

/// Where the flow would be denied next: at the server after the client's egress, and at the Service's other
/// backends, since the client can't choose among them.
fn denials_ahead<'a>(scene: &Scene<'a>, denied: Admission<'a>) -> Vec<Admission<'a>> {
    let (objects, seen) = (scene.objects, denied.tuple);
    let client = scene.client.unwrap_or(seen);
    let service = objects.service_at(client.dst, client.dport, client.proto);
    let backends = service.into_iter().flat_map(|service| {
        let is_used = move |port: &&super::objects::ServicePort| {
            port.protocol.0 == client.proto
                && (port.port == client.dport || port.node_port == Some(client.dport))
        };
        service.ports.iter().filter(is_used).flat_map(|port| objects.endpoints(&service.name, port))
    });
    let others = backends
        .filter(|backend| {
            backend.ready && backend.address != seen.dst && backend.address.is_ipv6() == seen.dst.is_ipv6()
        })
        .map(|backend| Tuple { dst: backend.address, dport: backend.port, ..seen })
        .take(MOST_BACKENDS);

    let at = |side: Side, tuple| {
        Some(Admission { objects, pod: objects.pod_at(side.own_address(tuple))?, side, tuple })
    };
    let next = at(Side::Ingress, seen).filter(|_| denied.side == Side::Egress);
    let elsewhere = others
        .flat_map(|tuple| [at(Side::Egress, Tuple { src: client.src, ..tuple }), at(Side::Ingress, tuple)]);
    next.into_iter().chain(elsewhere.flatten()).filter(Admission::is_denied).collect()
}

impl Opening {
    fn new(scene: &Scene<'_>, denial: Admission<'_>, protocol: Protocol) -> Self {
        // A policy isolates every pod that it selects. Within another policy's selector, it can isolate no pod
        // that was open, now or later.
        let own = workload::selector(denial.pod, scene.objects);
        let within = denial.isolating().map(|policy| own.and(policy.selector()));
        Self {
            namespace: denial.pod.name.namespace.clone(),
            pods: within.min_by_key(|selector| selector.keys().count()).unwrap_or(own),
            side: denial.side,
            protocol,
            port: denial.tuple.dport,
            remote: Remote::new(scene, denial.pod, denial.remote()),
        }
    }
}

impl Remote {
    fn new(scene: &Scene<'_>, beside: &Pod, address: IpAddr) -> Self {
        match (scene.holder(address), scene.objects.pod_at(address)) {
            (Holder::Tunnel(node), _) => {
                Self::Node(address, format!("{}'s tunnel address", node.as_deref().unwrap_or("a node")))
            }
            (Holder::Node(node), _) => Self::Node(address, node),
            (_, Some(pod)) => {
                let named = Labels([(NAMESPACE_NAME.to_owned(), pod.name.namespace.clone())].into());
                let namespace = (pod.name.namespace != beside.name.namespace).then(|| Selector::of(named));
                Self::Pods { namespace, pods: workload::selector(pod, scene.objects) }
            }
            (Holder::SomePod, None) => Self::MissingPod(address),
            (Holder::Unknown, None) => Self::Outside(address),
        }
    }
}
