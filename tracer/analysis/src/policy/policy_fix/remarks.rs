//! What a manifest does, for the comment above it.

use std::collections::BTreeSet;

use super::manifest::Manifest;
use super::opening::{Form, Opening, Purpose, Remote};
use crate::kubernetes::Selector;
use crate::policy::Side;
use crate::prose::list;

impl Manifest<'_> {
    /// A sentence or two each. An overridden Deny comes first.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::from_iter(self.overrides());
        remarks.extend(self.rules.iter().map(|((traffic, local), peers)| {
            let named: Vec<_> = peers.iter().map(|peer| self.describe(peer)).collect();
            let peers = if named.is_empty() { "anywhere".to_owned() } else { list(&named, usize::MAX) };
            let own = local.map_or_else(
                || self.subject(),
                |local| format!("{}, at {}", self.describe(local), self.subject()),
            );
            let verb = if self.place.passes { "Passes" } else { "Allows" };
            match self.place.side {
                Side::Ingress => format!("{verb} {traffic} to {own}, from {peers}."),
                Side::Egress => format!("{verb} {traffic} from {own}, to {peers}."),
            }
        }));
        let has = |purpose| self.openings.iter().any(|opening| opening.purpose == purpose);
        remarks.extend(
            has(Purpose::Dns)
                .then(|| "Port 53 is included because policy also denies the client's DNS.".into()),
        );
        remarks.extend(
            has(Purpose::Tunnel)
                .then(|| "The tunnel's packets carry all pod traffic between these nodes.".into()),
        );
        remarks.push(self.why_this_kind());
        remarks.extend(self.about_addresses());
        let is_unlabelled = |peer: &Remote| matches!(peer, Remote::Pods { pods, .. } if pods.is_empty());
        if (self.place.selector.is_empty() && self.place.namespace.is_some())
            || self.peers().any(is_unlabelled)
        {
            remarks.push(
                "A pod here has no stable label, so its whole namespace is selected. Label it to narrow this.".into(),
            );
        }
        remarks
    }

    fn peers(&self) -> impl Iterator<Item = &Remote> {
        self.rules.values().flatten().copied()
    }

    fn overrides(&self) -> Option<String> {
        let rules: BTreeSet<_> = self.openings.iter().flat_map(|opening| &opening.overrides).collect();
        let rules: Vec<_> = rules.iter().map(ToString::to_string).collect();
        (!rules.is_empty()).then(|| {
            format!(
                "WARNING: This overrides an explicit Deny: {}. Ask its owner before you apply this.",
                list(&rules, usize::MAX)
            )
        })
    }

    fn why_this_kind(&self) -> String {
        let avoids_isolation = self.openings.iter().any(|opening: &&Opening| opening.avoids_isolation);
        let reason = match &self.place.form {
            Form::Kubernetes => {
                let side = self.place.side;
                return format!(
                    "Another policy isolates these pods for {side} already, so this one only allows more."
                );
            }
            _ if self.place.namespace.is_none() => "Only a GlobalNetworkPolicy applies to a host endpoint.",
            _ if avoids_isolation => {
                "A Kubernetes NetworkPolicy would isolate these pods, and so deny other flows."
            }
            _ if self.openings.iter().all(|opening| opening.traffic.suits_kubernetes()) => {
                "A Kubernetes NetworkPolicy would not be reached."
            }
            _ => "A Kubernetes NetworkPolicy can't name this protocol.",
        };
        let passes =
            if self.place.passes { " Pass leaves the decision to the later tiers and stages." } else { "" };
        format!("{reason}{passes}")
    }

    fn about_addresses(&self) -> Vec<String> {
        if !self.peers().any(|peer| matches!(peer, Remote::Node(..))) {
            return Vec::new();
        }
        let field = if self.place.form == Form::Kubernetes { "ipBlocks" } else { "addresses" };
        let stale = format!(
            "These {field} become stale when a server is replaced; `--fix-scope port` needs no address."
        );
        let masqueraded = match (self.place.side, &self.place.namespace) {
            (Side::Ingress, Some(_)) => Some(
                "They also allow what those nodes masquerade, such as NodePort traffic. If the pod moves, add the \
                 tunnel address of the node that it left.",
            ),
            (Side::Ingress, None) => {
                Some("They also allow what those nodes masquerade, such as their pods' traffic.")
            }
            (Side::Egress, _) => None,
        };
        let caveat = self.openings.iter().find_map(|opening| opening.caveat());
        [stale].into_iter().chain(masqueraded.into_iter().chain(caveat).map(str::to_owned)).collect()
    }

    fn subject(&self) -> String {
        match &self.place.namespace {
            Some(namespace) => format!("{} in {namespace}", selected("pods", &self.place.selector)),
            None => selected("host endpoints", &self.place.selector),
        }
    }

    fn describe(&self, peer: &Remote) -> String {
        match peer {
            Remote::Pods { namespace, pods } => {
                let namespace = if self.is_own(namespace) { "the same namespace" } else { namespace };
                format!("{} in {namespace}", selected("pods", pods))
            }
            Remote::Node(address, whose) => format!("{address} ({whose})"),
            Remote::Outside(address) | Remote::MissingPod(address) => address.to_string(),
        }
    }
}

fn selected(things: &str, selector: &Selector) -> String {
    if selector.is_empty() { format!("all {things}") } else { format!("the {things} with {selector}") }
}
