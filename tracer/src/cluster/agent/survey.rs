//! What a node can tell of itself, for where the API server does not.

use std::net::IpAddr;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::services;
use crate::capture::snapshot::{Depth, Node, Pod};
use crate::cluster::protocol::{Hello, Survey};
use crate::recording::{Link, Snapshot, TABLE_MAIN, Time};

/// kube-proxy in IPVS mode puts every Service's address on this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

pub fn hello(node: &Node) -> Result<Hello> {
    // Behind a loader, /proc/self/exe is the loader.
    let program = std::env::args_os().next().and_then(|path| std::fs::read(path).ok());
    let program =
        program.map_or_else(|| std::fs::read("/proc/self/exe"), Ok).context("cannot read itself")?;
    let state = node.snapshot(Depth::Light, Time::default());
    let defaults =
        state.routes.iter().filter(|it| it.table == TABLE_MAIN && it.destination.prefix_len() == 0);
    let outward: Vec<_> = defaults.flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
    let is_own =
        |link: &Link| link.tunnel.is_none() && link.name != IPVS_DEVICE && !link.leads_to_pods(&state);
    let mut own = addresses(&state, |link| is_own(link) && outward.contains(&link.index));
    own.extend(addresses(&state, |link| is_own(link) && !outward.contains(&link.index)));
    Ok(Hello {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        digest: hex::encode(Sha256::digest(program)),
        name: node.name(),
        addresses: own,
        tunnel_addresses: addresses(&state, |link| link.tunnel.is_some() && !outward.contains(&link.index)),
    })
}

pub fn workloads(node: &Node) -> Survey {
    let dumps = node.snapshot(Depth::Full, Time::default()).firewall.unwrap_or_default().dumps;
    Survey {
        pods: pods(node).into_iter().map(|(_, addresses)| addresses).collect(),
        services: dumps.iter().flat_map(|dump| services::read(&dump.text)).collect(),
    }
}

/// Each with its addresses.
pub fn pods(node: &Node) -> Vec<(Pod, Vec<IpAddr>)> {
    let with_addresses = |pod| {
        let state = node.pod_snapshot(&pod, Depth::Light, Time::default())?;
        Some((pod, addresses(&state, |_| true)))
    };
    node.pods().into_iter().filter_map(with_addresses).collect()
}

/// Those that another node could use, IPv4 first.
fn addresses(state: &Snapshot, on: impl Fn(&Link) -> bool) -> Vec<IpAddr> {
    let is_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let devices: Vec<_> = state.links.iter().filter(|it| !it.loopback && on(it)).map(|it| it.index).collect();
    let held = state.addresses.iter().filter(|address| devices.contains(&address.device));
    let mut addresses: Vec<_> = held.map(|address| address.net.addr()).filter(|it| !is_local(it)).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}
