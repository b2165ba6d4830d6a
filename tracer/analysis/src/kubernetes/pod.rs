//! A Pod: where it runs, and its addresses, labels and ports.

use std::fmt;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::fields::{self, compact, list, typed};
use super::{Flags, Labels, Name, NotReady, Protocol};

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub name: Name,
    pub node: Option<String>,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    pub host_addresses: Vec<IpAddr>,
    pub host_network: bool,
    pub phase: Phase,
    pub ready: bool,
    pub not_ready: Option<Box<NotReady>>,
    pub terminating: bool,
    /// Its `dnsPolicy` gives it the cluster's DNS.
    pub uses_cluster_dns: bool,
    pub ports: Vec<ContainerPort>,
    /// None for `default`.
    pub account: Option<String>,
    /// The kind and name of its controller. Pods of one controller are replicas of each other.
    pub controller: Option<String>,
    /// This and the next are read only by [`Object::for_check`](super::Object::for_check).
    pub images: Vec<ContainerImage>,
    pub flags: Flags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Also where the phase is not known. Its init containers may have an address and use it.
    #[default]
    Pending,
    Running,
    /// Succeeded or failed. Its status keeps an address that another pod may have by now.
    Finished,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub protocol: Protocol,
    pub container_port: u16,
    /// 0 for none.
    pub host_port: u16,
    #[serde(skip)]
    pub of_init_container: bool,
}

#[derive(Clone, Debug)]
pub struct ContainerImage {
    pub name: String,
    pub privileged: bool,
}

impl Pod {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let (metadata, spec, status) = (&manifest["metadata"], &manifest["spec"], &manifest["status"]);
        let addresses = |several: &str, one: &str| {
            fields::addresses(list(&status[several]).map(|entry| &entry["ip"]).chain([&status[one]]))
        };
        let ports =
            [("containers", false), ("initContainers", true)].into_iter().flat_map(|(field, is_init)| {
                let ports = list(&spec[field]).flat_map(|container| list(&container["ports"]));
                ports.map(move |port| Ok(ContainerPort { of_init_container: is_init, ..typed(port)? }))
            });
        let host_network: bool = typed(&spec["hostNetwork"])?;
        let ready = fields::condition(manifest, "Ready")
            .map_or(status["phase"] != "Pending", |it| it["status"] == "True");
        Ok(Self {
            name: fields::name(metadata),
            node: spec["nodeName"].as_str().map(str::to_owned),
            labels: typed(&metadata["labels"])?,
            addresses: addresses("podIPs", "podIP"),
            host_addresses: addresses("hostIPs", "hostIP"),
            host_network,
            phase: match fields::text(&status["phase"]) {
                "Running" => Phase::Running,
                "Succeeded" | "Failed" => Phase::Finished,
                _ => Phase::Pending,
            },
            ready,
            not_ready: if ready { None } else { NotReady::read(manifest).map(Box::new) },
            uses_cluster_dns: match fields::text(&spec["dnsPolicy"]) {
                "" | "ClusterFirst" => !host_network,
                policy => policy == "ClusterFirstWithHostNet",
            },
            terminating: metadata.get("deletionTimestamp").is_some(),
            ports: compact(ports.collect::<serde_json::Result<_>>()?),
            account: spec["serviceAccountName"].as_str().filter(|name| !name.is_empty()).map(str::to_owned),
            controller: list(&metadata["ownerReferences"]).find_map(controller),
            images: Vec::new(),
            flags: Flags::default(),
        })
    }

    pub(super) fn read_containers(&mut self, manifest: &Value) {
        let image = |container: &Value| ContainerImage {
            name: fields::text(&container["image"]).to_owned(),
            privileged: container["securityContext"]["privileged"] == true,
        };
        let containers = || list(&manifest["spec"]["containers"]);
        self.images = compact(containers().map(image).collect());
        self.flags = Flags(containers().flat_map(|container| Flags::of_container(container).0).collect());
    }

    pub fn service_account(&self) -> &str {
        self.account.as_deref().unwrap_or("default")
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Finished
    }
}

/// As in `8080/tcp (http)`.
impl fmt::Display for ContainerPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.container_port, self.protocol.0)?;
        if self.name.is_empty() { Ok(()) } else { write!(f, " ({})", self.name) }
    }
}

fn controller(owner: &Value) -> Option<String> {
    // The kubelet's static pods all belong to their node.
    let kind = owner["kind"].as_str().filter(|&kind| kind != "Node")?;
    Some(format!("{kind}/{}", owner["name"].as_str()?))
}
