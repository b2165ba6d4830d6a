//! The kinds that podpath knows, and the API group of each.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::calico::CalicoObject;
use super::manifest::Manifest;
use super::network_policy::NetworkPolicy;
use super::policy::{CALICO_CRD_GROUP, CALICO_GROUP, Policy};
use super::{
    ApiService, EndpointSlice, Ingress, IngressClass, Namespace, Node, Pod, Service, ServiceAccount,
    WebhookConfiguration, fields,
};

#[derive(Clone, Debug)]
pub enum Object {
    Node(Node),
    Namespace(Namespace),
    Pod(Pod),
    Service(Service),
    EndpointSlice(EndpointSlice),
    ServiceAccount(ServiceAccount),
    NetworkPolicy(NetworkPolicy),
    /// A policy of any other kind.
    Policy(Policy),
    Calico(CalicoObject),
    Ingress(Ingress),
    IngressClass(IngressClass),
    ApiService(ApiService),
    WebhookConfiguration(WebhookConfiguration),
}

impl Object {
    /// From one object as the API server gives it, with its `kind`.
    pub fn from_api(manifest: &Value) -> anyhow::Result<Option<Self>> {
        Ok(Manifest::<Self>::deserialize(manifest)?.into_objects()?.pop())
    }

    /// None for a kind that podpath has no use for. Other API groups have kinds of the same names:
    /// Knative's Service, Longhorn's Node.
    pub(super) fn read(group: Option<&str>, kind: &str, manifest: &Value) -> Result<Option<Self>, String> {
        let object = match (group, kind) {
            (None | Some(""), "Node") => Ok(Self::Node(Node::read(manifest))),
            (None | Some(""), "Namespace") => Namespace::read(manifest).map(Self::Namespace),
            (None | Some(""), "Pod") => Pod::read(manifest).map(Self::Pod),
            (None | Some(""), "Service") => Service::read(manifest).map(Self::Service),
            (None | Some(""), "ServiceAccount") => ServiceAccount::read(manifest).map(Self::ServiceAccount),
            (None | Some("discovery.k8s.io"), "EndpointSlice") => {
                EndpointSlice::read(manifest).map(Self::EndpointSlice)
            }
            (None | Some("networking.k8s.io" | "extensions"), "NetworkPolicy") => {
                NetworkPolicy::read(manifest).map(Self::NetworkPolicy)
            }
            (None | Some("networking.k8s.io"), "Ingress") => Ok(Self::Ingress(Ingress::read(manifest))),
            (None | Some("networking.k8s.io"), "IngressClass") => {
                Ok(Self::IngressClass(IngressClass::read(manifest)))
            }
            (None | Some("apiregistration.k8s.io"), "APIService") => {
                Ok(Self::ApiService(ApiService::read(manifest)))
            }
            (None | Some("admissionregistration.k8s.io"), "ValidatingWebhookConfiguration") => {
                Ok(Self::WebhookConfiguration(WebhookConfiguration::read(manifest, false)))
            }
            (None | Some("admissionregistration.k8s.io"), "MutatingWebhookConfiguration") => {
                Ok(Self::WebhookConfiguration(WebhookConfiguration::read(manifest, true)))
            }
            _ => {
                let group = group.unwrap_or_default();
                let of_calico = matches!(group, CALICO_GROUP | CALICO_CRD_GROUP);
                match of_calico.then(|| CalicoObject::read(kind, manifest).transpose()).flatten() {
                    Some(object) => object.map(Self::Calico),
                    None => return Ok(Policy::read(group, kind, manifest).map(Self::Policy)),
                }
            }
        };
        object.map(Some).map_err(|error| {
            let name = fields::text(&manifest["metadata"]["name"]);
            let reason = error.to_string().replace("expected u16", "expected a port number");
            format!("the {kind} {name} is not valid: {reason}")
        })
    }

    /// With the images and flags too. They are long and many, and only a live check needs them.
    pub fn for_check(manifest: &Value) -> anyhow::Result<Option<Self>> {
        let mut object = Self::from_api(manifest)?;
        match &mut object {
            Some(Self::Node(node)) => node.read_images(manifest),
            Some(Self::Pod(pod)) => pod.read_containers(manifest),
            _ => {}
        }
        Ok(object)
    }
}

/// Its kind and name.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => write!(f, "Node {}", node.name),
            Self::Namespace(namespace) => write!(f, "Namespace {}", namespace.name),
            Self::Pod(pod) => write!(f, "Pod {}", pod.name),
            Self::Service(service) => write!(f, "Service {}", service.name),
            Self::EndpointSlice(slice) => write!(f, "EndpointSlice {}", slice.name),
            Self::ServiceAccount(account) => write!(f, "ServiceAccount {}", account.name),
            Self::NetworkPolicy(policy) => write!(f, "NetworkPolicy {}", policy.name),
            Self::Policy(policy) => policy.id.fmt(f),
            Self::Calico(object) => object.fmt(f),
            Self::Ingress(ingress) => write!(f, "Ingress {}", ingress.name),
            Self::IngressClass(class) => write!(f, "IngressClass {}", class.name),
            Self::ApiService(service) => write!(f, "APIService {}", service.name),
            Self::WebhookConfiguration(configuration) => {
                write!(f, "webhook configuration {}", configuration.name)
            }
        }
    }
}
