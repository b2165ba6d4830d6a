//! What has an address, and the labels that selectors see on it.

use std::fmt;
use std::net::IpAddr;
use std::rc::Rc;

use podpath_recording::Proto;

use super::{Dialect, Evaluator, Unknown, cached};
use crate::kubernetes::calico::{CalicoVersion, HostEndpoint, NetworkSet};
use crate::kubernetes::policy::{
    ACCOUNT_LABEL, ACCOUNT_PREFIX, EndpointSelector, Label, NAME_LABEL, NAMESPACE_LABEL, NAMESPACE_PREFIX,
    ORCHESTRATOR_LABEL, Term, all,
};
use crate::kubernetes::{Labels, NAMESPACE_NAME, Name, Objects, Pod};

/// What a rule's selector can pick. One address may belong to several.
#[derive(Clone, Copy, Debug)]
pub enum Endpoint<'a> {
    Pod(&'a Pod),
    Host(&'a HostEndpoint),
    Set(&'a NetworkSet),
}

impl<'a> Endpoint<'a> {
    /// Those in its own manifest.
    pub fn labels(self) -> &'a Labels {
        match self {
            Self::Pod(pod) => &pod.labels,
            Self::Host(host) => &host.labels,
            Self::Set(set) => &set.labels,
        }
    }

    pub fn namespace(self) -> Option<&'a str> {
        match self {
            Self::Pod(pod) => Some(&pod.name.namespace),
            Self::Host(_) => None,
            Self::Set(set) => set.namespace.as_deref(),
        }
    }

    /// The numbers of its ports with that name and protocol. Calico reads init containers from 3.30 on.
    pub(super) fn named_ports(self, name: &str, proto: Proto, dialect: Dialect) -> Vec<u16> {
        let reads_init_containers = dialect.is_none_or(|version| version >= CalicoVersion::v3(30));
        match self {
            Self::Pod(pod) => (pod.ports.iter())
                .filter(|port| port.name == name && port.protocol.0 == proto)
                .filter(|port| reads_init_containers || !port.of_init_container)
                .map(|port| port.container_port)
                .collect(),
            Self::Host(host) => {
                let named = host.ports.iter().filter(|port| port.name == name && port.protocol.0 == proto);
                named.map(|port| port.port).collect()
            }
            Self::Set(_) => Vec::new(),
        }
    }
}

impl fmt::Display for Endpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(pod) => write!(f, "pod {}", pod.name),
            Self::Host(host) => write!(f, "HostEndpoint {}", host.name),
            Self::Set(set) => set.fmt(f),
        }
    }
}

/// An endpoint, with the labels that it inherits.
#[derive(Clone, Debug)]
pub(super) struct Labelled<'a> {
    pub endpoint: Endpoint<'a>,
    of_namespace: Option<&'a Labels>,
    of_account: Option<&'a Labels>,
    of_profiles: Vec<&'a Labels>,
}

impl<'a> Labelled<'a> {
    pub fn new(endpoint: Endpoint<'a>, objects: &'a Objects) -> Self {
        let of_namespace = endpoint.namespace().and_then(|namespace| objects.namespace_labels(namespace));
        let (mut of_account, mut of_profiles) = (None, Vec::new());
        match endpoint {
            Endpoint::Pod(pod) => {
                of_account = objects.account_labels(&Name::new(&pod.name.namespace, pod.service_account()));
            }
            Endpoint::Host(host) => {
                let profiles = host.profiles.iter().filter_map(|name| objects.policy_objects().profile(name));
                of_profiles.extend(profiles.map(|profile| &profile.inherited_labels));
            }
            Endpoint::Set(_) => {}
        }
        Self { endpoint, of_namespace, of_account, of_profiles }
    }

    /// The values of all labels for which [`is_own_label`](crate::kubernetes::policy::is_own_label) holds.
    pub fn own_values(&self) -> impl Iterator<Item = &'a str> {
        let labels = self.of_profiles.iter().copied().chain([self.endpoint.labels()]);
        labels.flat_map(|labels| labels.0.values().map(String::as_str))
    }

    pub fn label(&self, key: &str) -> Label<'a, Unknown<'a>> {
        match (self.endpoint, self.endpoint.namespace()) {
            (_, Some(namespace)) if key == NAMESPACE_LABEL => Ok(Some(namespace)),
            (_, Some(namespace)) if let Some(key) = key.strip_prefix(NAMESPACE_PREFIX) => match key {
                NAME_LABEL | NAMESPACE_NAME => Ok(Some(namespace)),
                _ => self.of_namespace.map(|labels| labels.get(key)).ok_or(Unknown::Namespace(namespace)),
            },
            (Endpoint::Pod(_), _) if key == ORCHESTRATOR_LABEL => Ok(Some("k8s")),
            (Endpoint::Pod(pod), _) if key == ACCOUNT_LABEL => Ok(Some(pod.service_account())),
            (Endpoint::Pod(pod), _) if let Some(key) = key.strip_prefix(ACCOUNT_PREFIX) => match key {
                NAME_LABEL => Ok(Some(pod.service_account())),
                _ => self.of_account.map(|labels| labels.get(key)).ok_or(Unknown::ServiceAccount(pod)),
            },
            _ => Ok((self.endpoint.labels().get(key))
                .or_else(|| self.of_profiles.iter().find_map(|labels| labels.get(key)))),
        }
    }

    pub fn meets(&self, term: &Term) -> Result<bool, Unknown<'a>> {
        term.expression.matches(&|key| self.label(key))
    }

    pub fn matches(&self, selector: &EndpointSelector) -> Result<bool, Unknown<'a>> {
        all(selector.terms.iter().map(|term| self.meets(term)))
    }
}

impl<'a> Evaluator<'a> {
    /// A pod comes first.
    pub(super) fn endpoints_at(&self, address: IpAddr) -> Rc<[Labelled<'a>]> {
        cached(&self.at_address, address, || {
            let policies = self.objects.policy_objects();
            let pod = self.objects.pod_at(address).map(Endpoint::Pod);
            let hosts = policies.host_endpoints().filter(|host| host.addresses.contains(&address));
            let sets =
                policies.network_sets().filter(|set| set.nets.iter().any(|net| net.contains(&address)));
            let endpoints = pod.into_iter().chain(hosts.map(Endpoint::Host)).chain(sets.map(Endpoint::Set));
            endpoints.map(|endpoint| Labelled::new(endpoint, self.objects)).collect()
        })
    }
}
