//! The state of one network namespace at one time: all that a diagnosis needs besides the events.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::routing::RoutingTables;
use crate::{
    Address, FdbEntry, Firewall, IfIndex, Listener, Neighbour, NetnsId, Program, Route, RoutingRule, Time,
    Tunnel, Tuple, VirtualServer,
};
use crate::{BridgePort, IpsecAssociation, IpsecPolicy, Queue, UdpSocket};

/// A part of a snapshot that its source reads, or fails to read, as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Section {
    /// The links' names and indexes.
    Links,
    /// Each link's kind, flags, MTU, MAC, master, lower device, XDP program and tunnel settings.
    LinkDetails,
    /// The peers of every WireGuard link.
    WireguardPeers,
    /// The links' drivers and offloads.
    Offloads,
    /// The tc entries of [`Link::programs`].
    TcFilters,
    Addresses,
    Routes,
    RoutingRules,
    Sysctls,
    Neighbours,
    Fdb,
    Counters,
    Listeners,
    VirtualServers,
    /// Goes with [`Snapshot::firewall`], which itself lists the backends that could not be read.
    Firewall,
    /// Only in the node's own snapshots.
    Programs,
    BridgePorts,
    Queues,
    UdpSockets,
    /// Both the policies and the security associations.
    Ipsec,
}

/// An empty list means "there are none" only if the snapshot [has](Self::has) that section. Without the section,
/// the list may hold some entries, but a missing entry proves nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// When the reading began.
    pub time: Time,
    /// When the reading of a full snapshot ended. Its counters may include any packet up to then.
    pub finished: Time,
    pub netns: NetnsId,
    /// For a pod, the node's end of its veth. Absent for the node itself.
    pub host_device: Option<IfIndex>,
    /// What was read.
    pub sections: BTreeSet<Section>,
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    /// Of every table, `local` included.
    pub routes: Vec<Route>,
    pub routing_rules: Vec<RoutingRule>,
    /// By dotted name, as in `net.ipv4.conf.vxlan/calico.rp_filter`: a dot in a device's name is a slash.
    pub sysctls: BTreeMap<String, String>,
    pub neighbours: Vec<Neighbour>,
    pub fdb: Vec<FdbEntry>,
    /// By nstat's names (`TcpExtListenOverflows`, `UdpInCsumErrors`, `Ip6InNoRoutes`), and summed over the CPUs
    /// as `conntrack.drop`, `softnet.dropped` or `arp_cache.table_fulls`. `sockstat.TCP.mem` and `sockstat.UDP.mem` are
    /// the pages in use. Zeros are left out.
    pub counters: BTreeMap<String, u64>,
    pub listeners: Vec<Listener>,
    pub virtual_servers: Vec<VirtualServer>,
    pub bridge_ports: Vec<BridgePort>,
    /// Only those that limit a rate or have dropped a packet.
    pub queues: Vec<Queue>,
    /// Only those that have dropped a datagram.
    pub udp_sockets: Vec<UdpSocket>,
    pub ipsec_policies: Vec<IpsecPolicy>,
    pub ipsec_associations: Vec<IpsecAssociation>,
    /// Present together with [`Section::Firewall`].
    pub firewall: Option<Firewall>,
    /// The programs that advice may name. `None` for one that was looked for on the node, and is not there.
    pub programs: BTreeMap<String, Option<Program>>,
    /// What could not be read, each as a sentence for the user.
    pub gaps: Vec<String>,
}

impl Snapshot {
    pub fn has(&self, section: Section) -> bool {
        self.sections.contains(&section)
    }

    pub fn set_firewall(&mut self, firewall: Firewall) {
        self.firewall = Some(firewall);
        self.sections.insert(Section::Firewall);
    }

    /// Whether it is a full snapshot of the node itself.
    pub fn is_full_of_node(&self) -> bool {
        self.host_device.is_none() && self.has(Section::Firewall)
    }

    /// Whether it stands in for a snapshot whose rules were still being read.
    pub fn awaits_rules(&self) -> bool {
        self.firewall.as_ref().is_some_and(|firewall| firewall.is_unread_because(Firewall::NOT_READ_YET))
    }

    /// Whether a routing rule tests the packet's mark.
    pub fn routes_by_mark(&self) -> bool {
        self.routing_rules.iter().any(|rule| rule.mark.is_some())
    }

    pub fn link(&self, index: IfIndex) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    /// The device that has this address.
    pub fn device_of(&self, address: IpAddr) -> Option<&Link> {
        self.link(self.addresses.iter().find(|own| own.net.addr() == address)?.device)
    }

    /// Those that another host could use, IPv4 first.
    pub fn addresses_on(&self, is_wanted: impl Fn(&Link) -> bool) -> Vec<IpAddr> {
        let devices: Vec<_> =
            self.links.iter().filter(|it| !it.loopback && is_wanted(it)).map(|it| it.index).collect();
        let held = self.addresses.iter().filter(|address| devices.contains(&address.device));
        let mut addresses: Vec<_> =
            held.map(|it| it.net.addr()).filter(|&it| !crate::is_link_local(it)).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses
    }

    /// Whether a packet to this address is for the namespace itself.
    pub fn is_local(&self, address: IpAddr) -> bool {
        self.routing_tables().is_local(&self.addresses, address)
    }

    pub fn sysctl(&self, name: &str) -> Option<i64> {
        self.sysctls.get(name)?.trim().parse().ok()
    }

    /// Whether the node has this program. `None` if it was not looked for.
    pub fn has_program(&self, name: &str) -> Option<bool> {
        self.programs.get(name).map(Option::is_some)
    }

    /// The virtual server that such a packet is for.
    pub fn virtual_server(&self, tuple: Tuple) -> Option<&VirtualServer> {
        self.virtual_servers
            .iter()
            .find(|server| (server.proto, server.address) == (tuple.proto, tuple.destination()))
    }

    pub(crate) fn routing_tables(&self) -> RoutingTables<'_> {
        RoutingTables { routes: &self.routes, rules: &self.routing_rules }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    /// The kernel's link kind, such as `veth`, `vxlan`, `bridge`, `ipip` or `wireguard`. A NIC has none.
    pub kind: Option<String>,
    pub loopback: bool,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub mac: Option<String>,
    /// The bridge or bond that it belongs to.
    pub master: Option<IfIndex>,
    /// A VLAN's lower device, or a veth's peer in the peer's own namespace.
    pub lower: Option<IfIndex>,
    /// In the node's snapshot: this is a veth with a pod behind it, and not an uplink.
    pub to_pod: bool,
    pub tunnel: Option<Tunnel>,
    pub driver: Option<String>,
    /// The checksum and segmentation offloads that are on, by ethtool's names.
    pub offloads: Vec<String>,
    /// What may take packets where the probes can't see: `xdp`, `tc-ingress` or `tc-egress`, each followed by
    /// the program's name or the filter's kind.
    pub programs: Vec<String>,
}

impl Link {
    /// Whether its kind of tunnel has a VNI. A support bundle may not show the number.
    pub fn has_vni(&self) -> bool {
        matches!(self.kind.as_deref(), Some("vxlan" | "geneve"))
    }

    /// Whether it is a pod's veth, or a bridge with one.
    pub fn leads_to_pods(&self, node: &Snapshot) -> bool {
        self.to_pod || node.links.iter().any(|port| port.to_pod && port.master == Some(self.index))
    }
}
