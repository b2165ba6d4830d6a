//! Fills a snapshot section by section, and notes which were read and why the others were not.

use std::collections::BTreeSet;
use std::io;

use podpath_recording::{Section, Snapshot};

use super::links::{self, Peers};
use super::modules::Module;
use super::netlink::Netlink;
use super::{devices, ipsec, ipvs, listeners, queues, routes, settings, wireguard};

/// What a light snapshot holds.
pub fn read_topology(snapshot: &mut Snapshot) -> Peers {
    let mut log = ReadLog::default();
    let devices = log.section(Section::Links, "the devices", query(links::read));
    (snapshot.links, snapshot.bridge_ports) = (devices.links, devices.bridge_ports);
    if log.sections.contains(&Section::Links) {
        log.sections.extend([Section::LinkDetails, Section::WireguardPeers, Section::BridgePorts]);
    }
    snapshot.addresses = log.section(Section::Addresses, "the addresses", query(links::addresses));
    snapshot.routes = log.section(Section::Routes, "the routes", query(routes::routes));
    snapshot.routing_rules = log.section(Section::RoutingRules, "the routing rules", query(routes::rules));
    for link in snapshot.links.iter_mut().filter(|link| link.kind.as_deref() == Some("wireguard")) {
        let tunnel = log.or_gap("WireGuard's peers", wireguard::read(link.index));
        if tunnel.is_none() {
            log.sections.remove(&Section::WireguardPeers);
        }
        link.tunnel = Some(tunnel.unwrap_or_default());
    }
    log.add_to(snapshot);
    devices.peers
}

/// What a full snapshot adds, except for the firewall.
pub fn read_details(snapshot: &mut Snapshot) {
    let mut log = ReadLog::default();
    snapshot.counters = log.section(Section::Counters, "the network counters", settings::counters());
    if snapshot.host_device.is_none() {
        snapshot.counters.extend(settings::machine_counters());
    }
    // Each drop at a UDP socket is counted as an error, so most namespaces need no search.
    let has_no_drops = log.sections.contains(&Section::Counters)
        && !["UdpInErrors", "Udp6InErrors"].iter().any(|&name| snapshot.counters.contains_key(name));
    let dropping = if has_no_drops { Ok(Vec::new()) } else { listeners::dropping_udp_sockets() };
    snapshot.udp_sockets = log.section(Section::UdpSockets, "the UDP sockets", dropping);
    if Module::XfrmUser.is_present() {
        read_ipsec(snapshot, &mut log);
    }
    snapshot.listeners = log.section(Section::Listeners, "the listening sockets", listeners::read());
    snapshot.virtual_servers = log.section(Section::VirtualServers, "IPVS's virtual servers", ipvs::read());
    snapshot.neighbours = log.section(Section::Neighbours, "the neighbours", query(routes::neighbours));
    snapshot.fdb = log.section(Section::Fdb, "the tunnels' forwarding entries", query(routes::fdb));
    snapshot.sysctls = settings::sysctls(&snapshot.links);
    if !snapshot.sysctls.is_empty() {
        log.sections.insert(Section::Sysctls);
    }
    if snapshot.has(Section::Links) {
        let links = &mut snapshot.links;
        log.section(Section::Offloads, "the devices' offloads", devices::add_offloads(links));
        let traffic_control = query(|netlink| {
            let qdiscs = queues::qdiscs(netlink)?;
            devices::add_programs(netlink, links, &qdiscs)?;
            queues::notable(netlink, &qdiscs)
        });
        log.sections.extend(traffic_control.is_ok().then_some(Section::Queues));
        snapshot.queues = log.section(Section::TcFilters, "the devices' tc filters", traffic_control);
    }
    log.or_gap("the neighbour tables", query(|netlink| settings::add_neighbour_tables(netlink, snapshot)));
    log.add_to(snapshot);
}

fn read_ipsec(snapshot: &mut Snapshot, log: &mut ReadLog) {
    match ipsec::read() {
        // A kernel without IPsec.
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {}
        result => {
            (snapshot.ipsec_policies, snapshot.ipsec_associations) =
                log.section(Section::Ipsec, "the IPsec policies", result);
        }
    }
}

/// Each query gets a socket of its own, so that a dump that failed halfway can't spill into the next.
fn query<T>(read: impl FnOnce(&mut Netlink) -> io::Result<T>) -> io::Result<T> {
    read(&mut Netlink::route()?)
}

#[derive(Default)]
struct ReadLog {
    sections: BTreeSet<Section>,
    gaps: Vec<String>,
}

impl ReadLog {
    /// The section's content, which is empty if reading it failed.
    fn section<T: Default>(&mut self, section: Section, what: &str, result: io::Result<T>) -> T {
        self.sections.extend(result.is_ok().then_some(section));
        self.or_gap(what, result).unwrap_or_default()
    }

    fn or_gap<T>(&mut self, what: &str, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.gaps.push(format!("Could not read {what}: {error}."))).ok()
    }

    fn add_to(self, snapshot: &mut Snapshot) {
        snapshot.sections.extend(self.sections);
        snapshot.gaps.extend(self.gaps);
    }
}
