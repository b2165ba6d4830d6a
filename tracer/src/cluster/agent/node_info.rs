//! A node's own addresses, pods and Services, for when the API server does not give them.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::cluster::protocol::{Examined, Hello, ProxiedPort, Workloads};
use podpath_analysis::consistency::service_rules::ServiceRules;
use podpath_capture::probes;
use podpath_capture::snapshot::{Depth, LocalNode, Pod};
use podpath_recording::{Budget, Header, Link, Record, TABLE_MAIN, Time, Writer};

/// kube-proxy in IPVS mode puts every Service's address on this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

pub fn hello(node: &LocalNode) -> Result<Hello> {
    // Behind a loader, /proc/self/exe is the loader.
    let program = std::env::args_os().next().and_then(|path| std::fs::read(path).ok());
    let program =
        program.map_or_else(|| std::fs::read("/proc/self/exe"), Ok).context("cannot read its own program")?;
    let state = node.snapshot(Depth::Light, Time::default());
    let defaults =
        state.routes.iter().filter(|it| it.table == TABLE_MAIN && it.destination.prefix_len() == 0);
    let outward: Vec<_> = defaults.flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
    let is_own =
        |link: &Link| link.tunnel.is_none() && link.name != IPVS_DEVICE && !link.leads_to_pods(&state);
    let mut own = state.addresses_on(|link| is_own(link) && outward.contains(&link.index));
    own.extend(state.addresses_on(|link| is_own(link) && !outward.contains(&link.index)));
    Ok(Hello {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        digest: hex::encode(Sha256::digest(program)),
        name: node.name(),
        addresses: own,
        tunnel_addresses: state.addresses_on(|link| link.tunnel.is_some() && is_pod_networks(&link.name)),
    })
}

/// A node may have other tunnels too, such as a VPN's.
fn is_pod_networks(device: &str) -> bool {
    device == "tunl0"
        || device.starts_with("flannel")
        || [".calico", ".cali"].iter().any(|end| device.ends_with(end))
}

pub fn workloads(node: &LocalNode) -> Workloads {
    let rules = ServiceRules::read(&node.snapshot(Depth::Full, Time::default()));
    let service_ports = rules.ports().filter(|(_, port)| port.is_internal).filter_map(|(frontend, port)| {
        let label = port.label.as_deref()?;
        let (service, port_name) = label.split_once(':').unwrap_or((label, ""));
        let (namespace, service) = service.split_once('/')?;
        Some(ProxiedPort {
            namespace: namespace.to_owned(),
            service: service.to_owned(),
            port_name: port_name.to_owned(),
            address: frontend.address,
            proto: frontend.proto,
            backends: port.backends.iter().copied().collect(),
        })
    });
    Workloads {
        pods: pods(node).into_iter().map(|(_, addresses)| addresses).collect(),
        service_ports: service_ports.collect(),
    }
}

/// The snapshots travel as a recording, which is compressed and can be fetched in pieces.
pub fn examine(node: &LocalNode) -> Result<(Vec<u8>, Examined)> {
    let header = Header {
        id: String::new(),
        podpath: env!("CARGO_PKG_VERSION").into(),
        node: node.name(),
        kernel: probes::kernel_release(),
        started: jiff::Timestamp::now(),
        ready: Time::default(),
        filter: Default::default(),
        budget: Budget { burst: podpath_common::BURST, refill_ms: podpath_common::REFILL_MS },
        features: Default::default(),
        failures_only: false,
        limits: Vec::new(),
    };
    let mut writer = Writer::new(Vec::new(), &header)?;
    for snapshot in [node.snapshot(Depth::Full, Time::default())].into_iter().chain(node.pod_outlines()) {
        writer.write(&Record::Snapshot(Arc::new(snapshot)))?;
    }
    let recording = writer.finish()?;
    let probes = probes::what_is_visible().map_err(|error| format!("{error:#}"));
    let examined = Examined { size: recording.len(), names: node.names(), probes };
    Ok((recording, examined))
}

/// Each with its addresses.
pub fn pods(node: &LocalNode) -> Vec<(Pod, Vec<IpAddr>)> {
    node.pods()
        .into_iter()
        .map(|pod| (node.pod_addresses(&pod), pod))
        .map(|(addresses, pod)| (pod, addresses))
        .collect()
}
