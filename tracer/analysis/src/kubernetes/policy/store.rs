//! A cluster's policies of all kinds and Calico's other objects, with the policies indexed by whom they select.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::{CALICO_GROUP, DEFAULT_TIER, Kind, NAMESPACE_LABEL, Policy, PolicyId};
use crate::kubernetes::calico::{
    CalicoObject, CalicoVersion, FelixConfiguration, HostEndpoint, IpPool, NetworkSet, Tier,
};

#[derive(Clone, Debug, Default)]
pub struct PolicyObjects {
    policies: BTreeMap<PolicyId, Arc<Policy>>,
    tiers: BTreeMap<String, Tier>,
    host_endpoints: BTreeMap<String, Arc<HostEndpoint>>,
    sets: BTreeMap<(Option<String>, String), Arc<NetworkSet>>,
    pools: BTreeMap<String, IpPool>,
    configurations: BTreeMap<String, FelixConfiguration>,
    version: Option<CalicoVersion>,
    index: OnceLock<Arc<Index>>,
}

#[derive(Debug, Default)]
struct Index {
    /// By the namespace and by one label that the subject requires. Each is empty where it requires none.
    policies: HashMap<String, HashMap<String, Vec<Arc<Policy>>>>,
    hosts_by_node: HashMap<String, Vec<Arc<HostEndpoint>>>,
    has_calico_policies: bool,
}

impl PolicyObjects {
    pub(in crate::kubernetes) fn add_policy(&mut self, policy: Policy) {
        self.remove_policy(&policy);
        self.policies.insert(policy.id.clone(), Arc::new(policy));
    }

    /// Says whether there was one. Before 3.32, Calico stores the policy `web` as the CRD `default.web`.
    pub(in crate::kubernetes) fn remove_policy(&mut self, policy: &Policy) -> bool {
        self.index.take();
        let prefix = format!("{}.", policy.tier);
        let name = &policy.id.name;
        let name = name.strip_prefix(&prefix).map_or_else(|| format!("{prefix}{name}"), str::to_owned);
        let alias = PolicyId { name, ..policy.id.clone() };
        let is_same = |other: &Arc<Policy>| other.is_crd != policy.is_crd && other.tier == policy.tier;
        self.policies.remove(&policy.id).is_some()
            || (self.policies.get(&alias).is_some_and(is_same) && self.policies.remove(&alias).is_some())
    }

    pub(in crate::kubernetes) fn remove_namespace(&mut self, namespace: &str) {
        self.index.take();
        self.policies.retain(|id, _| id.namespace.as_deref() != Some(namespace));
        self.sets.retain(|(own, _), _| own.as_deref() != Some(namespace));
    }

    pub(in crate::kubernetes) fn add(&mut self, object: CalicoObject) {
        self.index.take();
        match object {
            CalicoObject::Tier(tier) => drop(self.tiers.insert(tier.name.clone(), tier)),
            CalicoObject::HostEndpoint(host) => {
                drop(self.host_endpoints.insert(host.name.clone(), host.into()))
            }
            CalicoObject::NetworkSet(set) => {
                self.sets.insert((set.namespace.clone(), set.name.clone()), set.into());
            }
            CalicoObject::IpPool(pool) => drop(self.pools.insert(pool.name.clone(), pool)),
            CalicoObject::FelixConfiguration(it) => drop(self.configurations.insert(it.name.clone(), it)),
            CalicoObject::Version(version) => self.version = version,
        }
    }

    /// Says whether there was one.
    pub(in crate::kubernetes) fn remove(&mut self, object: &CalicoObject) -> bool {
        self.index.take();
        match object {
            CalicoObject::Tier(tier) => self.tiers.remove(&tier.name).is_some(),
            CalicoObject::HostEndpoint(host) => self.host_endpoints.remove(&host.name).is_some(),
            CalicoObject::NetworkSet(set) => {
                self.sets.remove(&(set.namespace.clone(), set.name.clone())).is_some()
            }
            CalicoObject::IpPool(pool) => self.pools.remove(&pool.name).is_some(),
            CalicoObject::FelixConfiguration(it) => self.configurations.remove(&it.name).is_some(),
            CalicoObject::Version(_) => self.version.take().is_some(),
        }
    }

    /// Also staged ones, and those that this version of Calico ignores.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values().map(Arc::as_ref).filter(|policy| policy.id.kind != Kind::Profile)
    }

    pub fn policy(&self, id: &PolicyId) -> Option<&Policy> {
        self.policies.get(id).map(Arc::as_ref)
    }

    pub fn profile(&self, name: &str) -> Option<&Policy> {
        self.policy(&PolicyId { kind: Kind::Profile, namespace: None, name: name.to_owned() })
    }

    /// The policies that may select an endpoint of this namespace that has labels with these values.
    pub fn candidates<'v>(
        &self,
        namespace: Option<&str>,
        values: impl Iterator<Item = &'v str>,
    ) -> Vec<&Policy> {
        let mut values: Vec<_> = values.chain([""]).collect();
        values.sort_unstable();
        values.dedup();
        let scopes = namespace.into_iter().chain([""]).filter_map(|scope| self.index().policies.get(scope));
        let lists = scopes.flat_map(|by_value| values.iter().filter_map(|&value| by_value.get(value)));
        lists.flatten().map(Arc::as_ref).collect()
    }

    /// Also a built-in tier that the objects lack.
    pub fn tier(&self, name: &str) -> Option<Tier> {
        self.tiers.get(name).cloned().or_else(|| Tier::built_in(name))
    }

    pub fn tiers(&self) -> impl Iterator<Item = &Tier> {
        self.tiers.values()
    }

    /// Calico always has the default tier, so without it the tiers were not saved.
    pub fn has_all_tiers(&self) -> bool {
        self.tiers.contains_key(DEFAULT_TIER)
    }

    pub fn host_endpoints(&self) -> impl Iterator<Item = &HostEndpoint> {
        self.host_endpoints.values().map(Arc::as_ref)
    }

    pub fn host_endpoints_on(&self, node: &str) -> impl Iterator<Item = &HostEndpoint> + use<'_> {
        self.index().hosts_by_node.get(node).into_iter().flatten().map(Arc::as_ref)
    }

    pub fn network_sets(&self) -> impl Iterator<Item = &NetworkSet> {
        self.sets.values().map(Arc::as_ref)
    }

    pub fn pools(&self) -> impl Iterator<Item = &IpPool> {
        self.pools.values()
    }

    /// One of Felix's settings on that node, with the name of the FelixConfiguration that sets it.
    pub fn felix_setting<'a, T>(
        &'a self,
        node: &str,
        setting: impl Fn(&'a FelixConfiguration) -> Option<T>,
    ) -> Option<(T, &'a str)> {
        let own = (self.configurations.len() > usize::from(self.configurations.contains_key("default")))
            .then(|| self.configurations.get(&format!("node.{node}")));
        let mut in_order = own.flatten().into_iter().chain(self.configurations.get("default"));
        in_order.find_map(|configuration| Some((setting(configuration)?, configuration.name.as_str())))
    }

    pub fn version(&self) -> Option<CalicoVersion> {
        self.version
    }

    /// Whether any object is of one of Calico's own kinds.
    pub fn has_calico_kinds(&self) -> bool {
        self.version.is_some()
            || self.index().has_calico_policies
            || self.tiers.len() + self.host_endpoints.len() + self.sets.len() > 0
            || self.pools.len() + self.configurations.len() > 0
    }

    /// False for a kind that the cluster's version of Calico does not implement.
    pub fn is_implemented(&self, kind: &Kind) -> bool {
        let Some(version) = self.version else { return true };
        let since = |minor| version >= CalicoVersion::v3(minor);
        match kind {
            Kind::Admin => since(29) && !since(32),
            Kind::BaselineAdmin => since(30) && !since(32),
            Kind::Cluster => since(32),
            _ => true,
        }
    }

    /// Whether the two differ in nothing but their policies.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        let profiles = |of: &'_ Self| {
            of.policies.values().filter(|it| it.id.kind == Kind::Profile).cloned().collect::<Vec<_>>()
        };
        (&self.tiers, &self.host_endpoints, &self.sets) == (&other.tiers, &other.host_endpoints, &other.sets)
            && (&self.pools, &self.configurations) == (&other.pools, &other.configurations)
            && self.version == other.version
            && profiles(self) == profiles(other)
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            for policy in self.policies.values().filter(|policy| policy.id.kind != Kind::Profile) {
                index.has_calico_policies |= policy.id.kind.api_group() == CALICO_GROUP;
                if self.is_implemented(&policy.id.kind) {
                    index.add(policy);
                }
            }
            for host in self.host_endpoints.values() {
                index.hosts_by_node.entry(host.node.clone()).or_default().push(host.clone());
            }
            Arc::new(index)
        })
    }
}

impl Index {
    fn add(&mut self, policy: &Arc<Policy>) {
        let required = || policy.subject.required();
        let namespace = required().find(|(key, _)| *key == NAMESPACE_LABEL).unwrap_or_default().1;
        let value = required().find(|(key, _)| super::is_own_label(key)).unwrap_or_default().1;
        let in_scope = self.policies.entry(namespace.to_owned()).or_default();
        in_scope.entry(value.to_owned()).or_default().push(policy.clone());
    }
}
