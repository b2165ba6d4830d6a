//! The model of a cluster's Kubernetes objects, from saved files or from the API server: reduced to what podpath
//! needs, and indexed by address. Each kind has a file, and `object` lists the kinds.

pub mod calico;
mod change;
mod documents;
mod endpoint_slice;
mod extension;
mod fields;
mod flags;
mod index;
mod ingress;
mod manifest;
mod name;
mod namespace;
pub mod network_policy;
mod node;
mod node_args;
mod object;
mod objects;
mod plugin;
mod pod;
pub mod policy;
mod port_ref;
mod protocol;
mod readiness;
mod reference;
mod saved_object;
mod selector;
mod service;
mod service_fault;
#[cfg(test)]
mod tests;
mod workload;

pub use change::Change;
pub use endpoint_slice::{Backend, Endpoint, EndpointSlice};
pub use extension::{ApiService, ExtensionServer, Webhook, WebhookConfiguration, url_without_path};
pub use flags::Flags;
pub use ingress::{Ingress, IngressClass, IngressRoute};
pub use name::Name;
pub use namespace::{NAMESPACE_NAME, Namespace, ServiceAccount};
pub use node::{Node, Tunnel};
pub use node_args::NodeArgs;
pub use object::Object;
pub use objects::Objects;
pub use plugin::Published;
pub use pod::{ContainerImage, ContainerPort, Phase, Pod};
pub use port_ref::PortRef;
pub use protocol::Protocol;
pub use readiness::NotReady;
pub use reference::{Reference, suggestion};
pub use saved_object::SavedObject;
pub use selector::{Labels, Selector};
pub use service::{Service, ServicePort};
pub use service_fault::{ServiceFault, ServiceFaultKind};
pub use workload::{Workload, WorkloadKind};

/// The command that saves the objects that every cluster has.
pub const SAVE_COMMAND: &str =
    "kubectl get nodes,ns,pods,svc,endpointslices,netpol -A -o yaml > cluster.yaml";
