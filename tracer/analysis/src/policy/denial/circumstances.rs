//! What surprises people about a denial: the addresses and the port that policy really saw.

use super::{Denial, MAX_IN_SUMMARY};
use crate::policy::Side;
use crate::policy::addresses::AddressKind;
use crate::policy::context::destination_of;
use crate::policy::enforcer::{Enforcer, NodeEndpoint, NodePolicy};
use crate::policy::reach::{Endpoint, Stage, Subject};
use crate::prose::list;

/// What `profile: cis` writes, in kube-system, kube-public and default.
pub const CIS_POLICIES: [&str; 7] = [
    "default-network-policy",
    "default-network-dns-policy",
    "default-network-ingress-policy",
    "default-network-ingress-webhook-policy",
    "default-network-traefik-policy",
    "default-network-snapshot-validation-webhook-policy",
    "default-network-metrics-server-policy",
];
const CIS_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "default"];

impl Denial<'_, '_> {
    pub(super) fn circumstances(&self) -> impl Iterator<Item = String> {
        let of_the_flow = match self.packet.is_tunnel {
            true => [
                Some("Policy saw the tunnel's own packet, not the flow inside it.".to_owned()),
                None,
                None,
                None,
            ],
            false => [self.remote(), self.tunnel(), self.translation(), self.own_node()],
        };
        [self.about_stage()].into_iter().chain(of_the_flow).chain([self.network_sets(), self.cis()]).flatten()
    }

    fn is_at_pod(&self) -> bool {
        matches!(self.node.endpoint, NodeEndpoint::Pod(_))
    }

    fn about_stage(&self) -> Option<String> {
        let sentence = match self.stage() {
            Stage::Normal => return None,
            Stage::Forward => {
                "A policy with applyOnForward also governs what the node forwards, such as its pods' traffic."
            }
            Stage::PreDnat => {
                "A preDNAT policy sees the packet before a Service's translation, and before the pod's own policies."
            }
            Stage::Untracked => {
                "A doNotTrack policy sees every packet, also a reply, before all other policies."
            }
        };
        Some(sentence.to_owned())
    }

    /// Who the other end was to the policy.
    fn remote(&self) -> Option<String> {
        let (packet, side) = (self.packet, self.node.side);
        let address = side.remote_address(packet.seen);
        let kind = packet.addresses.kind(address);
        if side == Side::Egress {
            let (AddressKind::Node(node) | AddressKind::Tunnel(Some(node))) = kind else { return None };
            let only = if self.is_plain() { ", which only an ipBlock can match" } else { "" };
            return Some(format!("{address} is an address of the node {node}{only}."));
        }
        let original =
            packet.client.map(|client| client.src).filter(|&src| src != address && !packet.is_reply);
        let saw = match original {
            Some(original) => {
                format!("The client's {original} was masqueraded, so the policy saw the source {address}")
            }
            None => format!("The policy saw the source {address}"),
        };
        Some(match (packet.addresses.objects.pod_at(address), kind) {
            (_, AddressKind::Tunnel(node)) => {
                format!("{saw}, {}'s tunnel address.", node.as_deref().unwrap_or("another node"))
            }
            (_, AddressKind::Node(node)) => format!("{saw}, an address of the node {node}."),
            (Some(pod), _) => format!("{saw}, the pod {}.", pod.name),
            (None, _) => format!("{saw}."),
        })
    }

    fn tunnel(&self) -> Option<String> {
        let (packet, src) = (self.packet, self.packet.seen.src);
        let is_own = packet.client.is_none_or(|client| client.src == src);
        (self.node.side == Side::Ingress
            && is_own
            && matches!(packet.addresses.kind(src), AddressKind::Tunnel(_)))
        .then(|| "A node reaches other nodes' pods from its tunnel address, not its NIC's.".to_owned())
    }

    fn translation(&self) -> Option<String> {
        let seen = self.packet.seen;
        let client = self
            .packet
            .client
            .filter(|it| !self.packet.is_reply && it.destination() != seen.destination())?;
        let (after, before) = (destination_of(seen), destination_of(client));
        Some(format!("Policies apply after a Service's translation, so they saw {after} and not {before}."))
    }

    fn own_node(&self) -> Option<String> {
        let is_from_node =
            self.packet.addresses.is_node(self.packet.seen.src) && self.node.side == Side::Ingress;
        if !is_from_node
            || !self.is_at_pod()
            || self.packet.is_reply
            || matches!(self.node.enforcer, Enforcer::Program(_))
        {
            return None;
        }
        let listed = || match self.checkpoint?.subject {
            Subject::Pod(pod) => pod.node.as_deref(),
            Subject::Host(_) => None,
        };
        Some(format!(
            "From {} itself the connection succeeds, because {} never filters a node's traffic to its own pods.",
            self.packet.node.or_else(listed).unwrap_or("the pod's own node"),
            self.node.enforcer.name()
        ))
    }

    /// A selector also picks the network sets that hold an address.
    fn network_sets(&self) -> Option<String> {
        let address = self.node.side.remote_address(self.packet.seen);
        let sets = self.packet.addresses.objects.policy_objects().network_sets();
        let holding = sets.filter(|set| set.nets.iter().any(|net| net.contains(&address)));
        let names: Vec<_> =
            holding.map(|set| format!("the {} ({})", Endpoint::Set(set), set.labels)).collect();
        (!names.is_empty() && !self.is_plain())
            .then(|| format!("{address} is in {}.", list(&names, MAX_IN_SUMMARY)))
    }

    fn cis(&self) -> Option<String> {
        let is_cis = |policy: &&NodePolicy| {
            let id = policy.id.as_ref().filter(|_| policy.is_kubernetes());
            id.is_some_and(|id| {
                CIS_POLICIES.contains(&id.name.as_str())
                    && id.namespace.as_deref().is_some_and(|namespace| CIS_NAMESPACES.contains(&namespace))
            })
        };
        // k3s has no such profile. Its hardening guide has the user write policies.
        let policies = if self.node.enforcer == Enforcer::KubeRouter { Vec::new() } else { self.deciding() };
        let names: Vec<_> = policies.iter().filter(is_cis).filter_map(NodePolicy::path).collect();
        (!names.is_empty())
            .then(|| format!("RKE2's CIS profile (profile: cis) creates {}.", list(&names, MAX_IN_SUMMARY)))
    }
}
