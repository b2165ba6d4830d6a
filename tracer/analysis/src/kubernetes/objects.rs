//! All the objects of one cluster, and the questions that they answer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use podpath_recording::Proto;
use serde_json::Value;

use super::index::Index;
use super::network_policy::NetworkPolicy;
use super::policy::PolicyObjects;
use super::{
    ApiService, Change, Endpoint, EndpointSlice, Ingress, IngressClass, Labels, Name, Node, Object, Pod,
    SAVE_COMMAND, Service, ServicePort, WebhookConfiguration, documents,
};

/// A clone shares its large parts with the original, until they are changed.
#[derive(Clone, Debug, Default)]
pub struct Objects {
    nodes: Shared<String, Node>,
    namespaces: Shared<String, Labels>,
    accounts: Shared<Name, Labels>,
    pods: Shared<Name, Pod>,
    services: Shared<Name, Service>,
    slices: Shared<Name, EndpointSlice>,
    policies: BTreeMap<Name, Arc<NetworkPolicy>>,
    policy_objects: PolicyObjects,
    ingresses: BTreeMap<Name, Ingress>,
    ingress_classes: BTreeMap<String, IngressClass>,
    api_services: BTreeMap<String, ApiService>,
    /// By name, and by whether it is mutating.
    webhook_configurations: BTreeMap<(String, bool), WebhookConfiguration>,
    /// What has an address, where only its name is known.
    listed_names: Shared<IpAddr, String>,
    index: Arc<Index>,
}

type Shared<K, V> = Arc<BTreeMap<K, V>>;

fn insert<K: Ord + Clone, V: Clone>(map: &mut Shared<K, V>, key: K, value: V) {
    Arc::make_mut(map).insert(key, value);
}

fn remove<K: Ord + Clone, V: Clone>(map: &mut Shared<K, V>, key: &K) -> bool {
    Arc::make_mut(map).remove(key).is_some()
}

impl Objects {
    /// Takes what `kubectl get -o yaml` or `-o json` printed, each text with its file's name. Of two objects of one
    /// name, the later counts.
    pub fn parse(files: impl IntoIterator<Item = anyhow::Result<(String, String)>>) -> anyhow::Result<Self> {
        Self::default().and_parse(files)
    }

    pub fn and_parse(
        mut self,
        files: impl IntoIterator<Item = anyhow::Result<(String, String)>>,
    ) -> anyhow::Result<Self> {
        for file in files {
            let (name, text) = file?;
            self.add_text(&text).map_err(|error| {
                anyhow::anyhow!(
                    "cannot read the objects in {name}: {error:#}\nSave them with: {SAVE_COMMAND}"
                )
            })?;
        }
        Ok(self.indexed())
    }

    /// Those in one such text.
    pub fn read(text: &str) -> anyhow::Result<Vec<Object>> {
        documents::objects(text)
    }

    /// Each as [`Self::describe`] gives it. kubectl's tables have no more.
    pub fn set_listed_names(&mut self, names: BTreeMap<IpAddr, String>) {
        self.listed_names = names.into();
    }

    pub fn listed_name(&self, address: IpAddr) -> Option<&str> {
        self.listed_names.get(&address).map(String::as_str)
    }

    /// Takes single objects as the API server gives them, each with its `kind`.
    pub fn from_api(manifests: &[Value]) -> anyhow::Result<Self> {
        let mut objects = Self::default();
        for manifest in manifests {
            Object::for_check(manifest)?.into_iter().for_each(|object| objects.add(object));
        }
        Ok(objects.indexed())
    }

    #[cfg(test)]
    pub fn from_text(text: &str) -> anyhow::Result<Self> {
        let mut objects = Self::default();
        objects.add_text(text)?;
        Ok(objects.indexed())
    }

    fn add_text(&mut self, text: &str) -> anyhow::Result<()> {
        documents::objects(text)?.into_iter().for_each(|object| self.add(object));
        Ok(())
    }

    /// The objects as they would be after the change.
    pub fn changed(&self, change: &Change) -> Self {
        let mut after = self.clone();
        for object in &change.delete {
            after.remove(object);
        }
        for object in &change.apply {
            after.add(self.with_status(object));
        }
        if self.has_same_addresses(&after) { after } else { after.indexed() }
    }

    /// Those of the objects whose kind and name it does not have.
    pub fn lacking<'o>(&self, objects: &'o [Object]) -> impl Iterator<Item = &'o Object> + use<'o> {
        let mut rest = self.clone();
        objects.iter().filter(move |object| !rest.remove(object))
    }

    /// A manifest has no status, so applying it leaves what is running where it is.
    fn with_status(&self, object: &Object) -> Object {
        match object {
            Object::Pod(new) if new.addresses.is_empty() => Object::Pod(match self.pod(&new.name) {
                Some(running) => Pod { labels: new.labels.clone(), ..running.clone() },
                None => new.clone(),
            }),
            Object::Node(new) if new.addresses.is_empty() => {
                Object::Node(self.node(&new.name).unwrap_or(new).clone())
            }
            other => other.clone(),
        }
    }

    fn has_same_addresses(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.nodes, &other.nodes)
            && Arc::ptr_eq(&self.pods, &other.pods)
            && Arc::ptr_eq(&self.services, &other.services)
    }

    /// Whether these objects, which came of changing the others, differ from them only in policies.
    pub fn differs_only_in_policies(&self, other: &Self) -> bool {
        self.has_same_addresses(other)
            && Arc::ptr_eq(&self.slices, &other.slices)
            && (&self.namespaces, &self.accounts) == (&other.namespaces, &other.accounts)
            && self.policy_objects.has_same_settings(&other.policy_objects)
    }

    /// Says whether there was such an object.
    fn remove(&mut self, object: &Object) -> bool {
        match object {
            Object::Node(node) => remove(&mut self.nodes, &node.name),
            Object::Namespace(namespace) => {
                self.policies.retain(|name, _| name.namespace != namespace.name);
                self.policy_objects.remove_namespace(&namespace.name);
                Arc::make_mut(&mut self.pods).retain(|name, _| name.namespace != namespace.name);
                remove(&mut self.namespaces, &namespace.name)
            }
            Object::ServiceAccount(account) => remove(&mut self.accounts, &account.name),
            Object::Pod(pod) => remove(&mut self.pods, &pod.name),
            Object::Service(Service { name, .. }) => {
                let is_its = |slice: &EndpointSlice| {
                    slice.name.namespace == name.namespace && slice.service == name.name
                };
                Arc::make_mut(&mut self.slices).retain(|_, slice| !is_its(slice));
                remove(&mut self.services, name)
            }
            Object::EndpointSlice(slice) => remove(&mut self.slices, &slice.name),
            Object::NetworkPolicy(policy) => {
                self.policies.remove(&policy.name);
                self.policy_objects.remove_policy(&policy.into())
            }
            Object::Policy(policy) => self.policy_objects.remove_policy(policy),
            Object::Calico(object) => self.policy_objects.remove(object),
            Object::Ingress(ingress) => self.ingresses.remove(&ingress.name).is_some(),
            Object::IngressClass(class) => self.ingress_classes.remove(&class.name).is_some(),
            Object::ApiService(service) => self.api_services.remove(&service.name).is_some(),
            Object::WebhookConfiguration(it) => {
                self.webhook_configurations.remove(&(it.name.clone(), it.mutating)).is_some()
            }
        }
    }

    fn add(&mut self, object: Object) {
        match object {
            Object::Node(node) => insert(&mut self.nodes, node.name.clone(), node),
            Object::Namespace(namespace) => insert(&mut self.namespaces, namespace.name, namespace.labels),
            Object::ServiceAccount(account) => insert(&mut self.accounts, account.name, account.labels),
            Object::Pod(pod) => insert(&mut self.pods, pod.name.clone(), pod),
            Object::Service(service) => insert(&mut self.services, service.name.clone(), service),
            Object::EndpointSlice(slice) => insert(&mut self.slices, slice.name.clone(), slice),
            Object::NetworkPolicy(policy) => {
                self.policy_objects.add_policy((&policy).into());
                self.policies.insert(policy.name.clone(), policy.into());
            }
            Object::Policy(policy) => self.policy_objects.add_policy(policy),
            Object::Calico(object) => self.policy_objects.add(object),
            Object::Ingress(ingress) => drop(self.ingresses.insert(ingress.name.clone(), ingress)),
            Object::IngressClass(class) => drop(self.ingress_classes.insert(class.name.clone(), class)),
            Object::ApiService(service) => drop(self.api_services.insert(service.name.clone(), service)),
            Object::WebhookConfiguration(configuration) => {
                let key = (configuration.name.clone(), configuration.mutating);
                self.webhook_configurations.insert(key, configuration);
            }
        }
    }

    fn indexed(mut self) -> Self {
        self.index = Index::of(&self).into();
        self
    }

    /// The pod whose own address this is. A finished pod has none, nor has one on the host network.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.get(self.index.pods.get(&address)?)
    }

    /// The node that has this address, on a NIC or on a tunnel.
    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        self.index.nodes.get(&address).map(String::as_str).or_else(|| self.tunnel_owner(address))
    }

    /// The node whose own traffic to other nodes' pods comes from this address.
    pub fn tunnel_owner(&self, address: IpAddr) -> Option<&str> {
        self.index.tunnels.get(&address).map(String::as_str)
    }

    /// The node that an address of the pod network is on, even where no pod has it now.
    pub fn node_of_pod_address(&self, address: IpAddr) -> Option<&str> {
        let in_range = || self.index.pod_ranges.iter().find(|(range, _)| range.contains(&address));
        (self.pod_at(address).and_then(|pod| pod.node.as_deref()))
            .or_else(|| self.tunnel_owner(address))
            .or_else(|| in_range().map(|(_, node)| node.as_str()))
    }

    /// What has this address, as in `pod kube-system/coredns-x2x`.
    pub fn describe(&self, address: IpAddr) -> Option<String> {
        let service = || self.services.values().find(|service| service.addresses().any(|own| own == address));
        (self.pod_at(address).map(|pod| format!("pod {}", pod.name)))
            .or_else(|| self.tunnel_owner(address).map(|node| format!("{node}'s tunnel address")))
            .or_else(|| self.node_at(address).map(|node| format!("node {node}")))
            .or_else(|| service().map(|service| format!("Service {}", service.name)))
            .or_else(|| self.listed_name(address).map(str::to_owned))
    }

    /// The Service behind a cluster, external or load-balancer address, or behind a node's address and port.
    pub fn service_at(&self, address: IpAddr, port: u16, proto: Proto) -> Option<&Service> {
        let on_node = || self.node_at(address).and(self.index.services.get(&(None, proto, port)));
        self.services.get(self.index.services.get(&(Some(address), proto, port)).or_else(on_node)?)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// In the order of their names, as all lists here.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> {
        self.nodes.values()
    }

    /// Also one that has finished.
    pub fn pod(&self, name: &Name) -> Option<&Pod> {
        self.pods.get(name)
    }

    /// The pods that have not finished.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|pod| !pod.is_finished())
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    pub fn services_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Service> {
        in_namespace(&self.services, namespace)
    }

    pub fn ingresses(&self) -> impl Iterator<Item = &Ingress> {
        self.ingresses.values()
    }

    pub fn ingress_classes(&self) -> impl Iterator<Item = &IngressClass> {
        self.ingress_classes.values()
    }

    pub fn api_service(&self, name: &str) -> Option<&ApiService> {
        self.api_services.get(name)
    }

    pub fn api_services(&self) -> impl Iterator<Item = &ApiService> {
        self.api_services.values()
    }

    pub fn webhook_configurations(&self) -> impl Iterator<Item = &WebhookConfiguration> {
        self.webhook_configurations.values()
    }

    /// The Service whose endpoints are the API servers.
    pub fn kubernetes_service(&self) -> Option<&Service> {
        self.service(&Name::new("default", "kubernetes"))
    }

    /// The Service that the pods' resolvers use. NodeLocal DNS adds another with its label, for its own queries.
    pub fn dns_service(&self) -> Option<&Service> {
        let labelled = self.services().filter(|service| service.is_dns);
        labelled.min_by_key(|Service { name, cluster_addresses, .. }| {
            (name.namespace != "kube-system", cluster_addresses.is_empty(), name.name.ends_with("-upstream"))
        })
    }

    /// The API servers that are up.
    pub fn api_server_endpoints(&self) -> impl Iterator<Item = Endpoint<'_>> {
        let service = self.kubernetes_service().into_iter();
        service.flat_map(|service| service.ports.iter().flat_map(|port| self.endpoints(&service.name, port)))
    }

    /// The nodes that run an API server, or should: one that is down is no endpoint any more.
    pub fn api_server_nodes(&self) -> BTreeSet<&str> {
        let serving = self.api_server_endpoints().filter_map(|endpoint| self.node_at(endpoint.address));
        serving.chain(self.nodes().filter(|node| node.control_plane).map(|node| node.name.as_str())).collect()
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name)
    }

    /// A Service without backends has an empty one, so none means that they were not saved.
    pub fn has_endpoint_slices(&self, service: &Name) -> bool {
        in_namespace(&self.slices, &service.namespace).any(|slice| slice.service == service.name)
    }

    /// The backends of one of a Service's ports, ready or not.
    pub fn endpoints<'a>(
        &'a self,
        service: &'a Name,
        port: &'a ServicePort,
    ) -> impl Iterator<Item = Endpoint<'a>> {
        self.slices_of(service).flat_map(|slice| slice.endpoints(port))
    }

    /// The pods that have not finished.
    pub fn pods_in<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a Pod> {
        in_namespace(&self.pods, namespace).filter(|pod| !pod.is_finished())
    }

    pub fn policies_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a NetworkPolicy> {
        in_namespace(&self.policies, namespace).map(Arc::as_ref)
    }

    pub fn policies(&self) -> impl Iterator<Item = &NetworkPolicy> {
        self.policies.values().map(Arc::as_ref)
    }

    /// The policies of all kinds, and Calico's other objects.
    pub fn policy_objects(&self) -> &PolicyObjects {
        &self.policy_objects
    }

    pub fn account_labels(&self, account: &Name) -> Option<&Labels> {
        self.accounts.get(account)
    }

    pub fn slices(&self) -> impl Iterator<Item = &EndpointSlice> {
        self.slices.values()
    }

    pub fn slices_of<'a>(&'a self, service: &'a Name) -> impl Iterator<Item = &'a EndpointSlice> {
        in_namespace(&self.slices, &service.namespace).filter(|slice| slice.service == service.name)
    }

    pub fn namespace_labels(&self, namespace: &str) -> Option<&Labels> {
        self.namespaces.get(namespace)
    }
}

fn in_namespace<'a, T>(objects: &'a BTreeMap<Name, T>, namespace: &str) -> impl Iterator<Item = &'a T> {
    let from_there_on = objects.range(Name::new(namespace, "")..);
    from_there_on.take_while(move |(name, _)| name.namespace == namespace).map(|(_, object)| object)
}

/// Replaces the objects of the same names. Each call builds the index again, so add many at once.
impl Extend<Object> for Objects {
    fn extend<I: IntoIterator<Item = Object>>(&mut self, objects: I) {
        objects.into_iter().for_each(|object| self.add(object));
        self.index = Index::of(self).into();
    }
}
