//! A Pod: where it runs, and its addresses, labels and ports.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::fields::{self, compact, list, typed};
use super::{Labels, Name, Protocol};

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
    pub terminating: bool,
    pub ports: Vec<ContainerPort>,
    /// None for `default`.
    pub account: Option<String>,
    /// The kind and name of its controller. Pods of one controller are replicas of each other.
    pub controller: Option<String>,
    /// Read only by [`Objects::from_api`](super::Objects::from_api).
    pub images: Vec<ContainerImage>,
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
        Ok(Self {
            name: fields::name(metadata),
            node: spec["nodeName"].as_str().map(str::to_owned),
            labels: typed(&metadata["labels"])?,
            addresses: addresses("podIPs", "podIP"),
            host_addresses: addresses("hostIPs", "hostIP"),
            host_network: typed(&spec["hostNetwork"])?,
            phase: match fields::text(&status["phase"]) {
                "Running" => Phase::Running,
                "Succeeded" | "Failed" => Phase::Finished,
                _ => Phase::Pending,
            },
            ready: fields::condition(manifest, "Ready").is_none_or(|ready| ready["status"] == "True"),
            terminating: metadata.get("deletionTimestamp").is_some(),
            ports: compact(ports.collect::<serde_json::Result<_>>()?),
            account: spec["serviceAccountName"].as_str().filter(|name| !name.is_empty()).map(str::to_owned),
            controller: list(&metadata["ownerReferences"]).find_map(controller),
            images: Vec::new(),
        })
    }

    pub(super) fn read_images(&mut self, manifest: &Value) {
        let image = |container: &Value| ContainerImage {
            name: fields::text(&container["image"]).to_owned(),
            privileged: container["securityContext"]["privileged"] == true,
        };
        self.images = list(&manifest["spec"]["containers"]).map(image).collect();
    }

    pub fn service_account(&self) -> &str {
        self.account.as_deref().unwrap_or("default")
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Finished
    }
}

fn controller(owner: &Value) -> Option<String> {
    // The kubelet's static pods all belong to their node.
    let kind = owner["kind"].as_str().filter(|&kind| kind != "Node")?;
    Some(format!("{kind}/{}", owner["name"].as_str()?))
}
