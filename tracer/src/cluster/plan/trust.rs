//! What each real caller demands of a server's certificate.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::Planner;
use crate::cluster::connect::CLUSTER_BUNDLE;
use podpath_analysis::diagnose::check::{TlsCheck, Trust};
use podpath_analysis::kubernetes::{Flags, Node, Pod};

const GIVEN_BUNDLE: &str = "the file of --cacert";
/// What kubeadm and RKE2 call the file of the authority that the cluster publishes.
const CLUSTER_CA_FILES: [&str; 2] = ["/ca.crt", "/server-ca.crt"];

impl<'a> Planner<'a> {
    /// The API server's, for a webhook or an APIService.
    pub(super) fn extension_trust(&mut self, owner: &str, ca_bundle: Option<&str>) -> Trust {
        let Some(encoded) = ca_bundle else { return Trust::System(owner.to_owned()) };
        let pem = String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap_or_default()).into_owned();
        let is_same = |(source, known): &(&String, &String)| **known == pem && *source != CLUSTER_BUNDLE;
        let source = self.plan.bundles.iter().find(is_same).map(|(source, _)| source.clone());
        // A mutating and a validating webhook may share a name.
        let is_taken = |source: &String| self.plan.bundles.contains_key(source);
        let names = ["the caBundle of", "the other caBundle of"].map(|lead| format!("{lead} {owner}"));
        let source = source.or_else(|| names.into_iter().find(|it| !is_taken(it)));
        let Some(source) = source else { return Trust::Unknown };
        self.plan.bundles.insert(source.clone(), pem);
        Trust::Bundle(source)
    }

    pub(super) fn cluster_trust(&self) -> Trust {
        self.view.authorities.as_ref().map_or(Trust::Unknown, |_| Trust::Bundle(CLUSTER_BUNDLE.to_owned()))
    }

    /// That of `--cacert`, if it is given.
    pub(super) fn given_trust(&mut self) -> Option<Trust> {
        self.plan.bundles.insert(GIVEN_BUNDLE.to_owned(), self.request.cacert.clone()?);
        Some(Trust::Bundle(GIVEN_BUNDLE.to_owned()))
    }

    /// Where the API server is a static pod.
    pub(super) fn api_server_flags(&self) -> Option<&'a Flags> {
        let mut system = self.objects.pods_in("kube-system");
        Some(&system.find(|pod| pod.labels.get("component") == Some("kube-apiserver"))?.flags)
    }

    /// The API server verifies a kubelet only if it is given an authority, as RKE2 and k3s do.
    pub(super) fn api_server_to_kubelet(&self, node: &Node) -> TlsCheck {
        match self.api_server_flags() {
            Some(flags) if flags.value(Flags::KUBELET_CA).is_some() => self.verified_kubelet(node, flags),
            Some(_) => unverified(format!("the API server has no {}", Flags::KUBELET_CA)),
            None if node.is_rancher() => self.verified_kubelet(node, &Flags::default()),
            None => TlsCheck::default(),
        }
    }

    pub(super) fn scraper_to_kubelet(&self, scraper: &Pod, node: &Node) -> TlsCheck {
        match scraper.flags.is_on(Flags::KUBELET_INSECURE) {
            true => unverified(format!("{} has {}", scraper.name, Flags::KUBELET_INSECURE)),
            false if self.view.from_api => self.verified_kubelet(node, &scraper.flags),
            false => TlsCheck::default(),
        }
    }

    /// Where the flags don't say by what the caller names the node, any of its names and addresses will do.
    fn verified_kubelet(&self, node: &Node, flags: &Flags) -> TlsCheck {
        let addresses = node.addresses.iter().map(ToString::to_string);
        let hosts = match flags.value(Flags::KUBELET_ADDRESS_TYPES).and_then(|types| types.split(',').next())
        {
            Some("InternalIP") => addresses.take(1).collect(),
            Some("Hostname") if !node.hostnames.is_empty() => node.hostnames.clone(),
            _ => addresses.chain(node.hostnames.iter().cloned()).collect(),
        };
        let is_clusters = |path: &str| CLUSTER_CA_FILES.iter().any(|name| path.ends_with(name));
        let trust = if flags.value(Flags::KUBELET_CA).is_none_or(is_clusters) {
            self.cluster_trust()
        } else {
            Trust::Unknown
        };
        TlsCheck { hosts, trust }
    }
}

pub fn unverified(setting: String) -> TlsCheck {
    TlsCheck { hosts: Vec::new(), trust: Trust::Anything(setting) }
}
