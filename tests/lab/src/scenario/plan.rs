//! The cluster that a scenario builds, and the traffic that its flows mean unless they say otherwise.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use super::placeholder::Placeholders;
use crate::{Backend, Cluster, Family, Pod, Protocol, Serve, Service, Wiring};

/// The client's node.
pub const A: &str = "node-a";
/// The server's node.
pub const B: &str = "node-b";
pub const C: &str = "node-c";
/// The pod `shop/client`, on A.
pub const CLIENT: &str = "client";
/// The pod `shop/web`, on B, behind the Service of that name.
pub const WEB: &str = "web";
/// The pod `other/stranger`, on A, in the scenarios that add it.
pub const STRANGER: &str = "stranger";

/// By default [`CLIENT`] on [`A`] talks TCP over IPv4 to [`WEB`] on [`B`], which Calico joins with VXLAN.
#[derive(Clone)]
pub struct Plan {
    /// The wiring, the versions and the ranges, with no nodes yet.
    pub empty: Cluster,
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
    pub service_port: u16,
    pub through_service: bool,
    pub(super) backend: Option<Backend>,
    pub(super) web: Option<Serve>,
    pub(super) populate: fn(Cluster, &Self) -> Cluster,
    pub(super) edits: Vec<Arc<dyn Fn(Cluster) -> Cluster + Send + Sync>>,
    pub(super) policies: Vec<Value>,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            empty: Cluster::new(Wiring::CALICO),
            family: Family::V4,
            protocol: Protocol::Tcp,
            port: 8080,
            service_port: 80,
            through_service: false,
            backend: None,
            web: Some(Serve::Tcp),
            populate: usual,
            edits: Vec::new(),
            policies: Vec::new(),
        }
    }
}

fn usual(cluster: Cluster, plan: &Plan) -> Cluster {
    let web = Pod::new("shop/web", B).port("main", plan.protocol, plan.port);
    let service = Service::new("shop/web", plan.protocol, plan.service_port, plan.port);
    cluster.node(A).node(B).pod(Pod::new("shop/client", A)).pod(web).service(service)
}

impl Plan {
    pub fn cluster(&self, backend: Backend) -> Result<Cluster> {
        let populated = (self.populate)(Cluster { backend, ..self.empty.clone() }, self);
        let cluster = self.edits.iter().fold(populated, |cluster, edit| edit(cluster));
        let placeholders = Placeholders { cluster: &cluster, plan: self };
        let policies: Vec<_> =
            self.policies.iter().map(|policy| placeholders.fill_json(policy)).collect::<Result<_>>()?;
        Ok(cluster.policies(policies))
    }
}
