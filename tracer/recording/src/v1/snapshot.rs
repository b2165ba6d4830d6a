//! Snapshots.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Proto;
use crate::{IfIndex, Mark, NetnsId, Time, Vni};

/// The stored form of [`crate::Snapshot`], without the [additions](super::additions).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub time: Time,
    pub finished: Time,
    pub netns: NetnsId,
    pub host_device: Option<IfIndex>,
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub routing_rules: Vec<RoutingRule>,
    pub sysctls: BTreeMap<String, String>,
    pub neighbours: Vec<Neighbour>,
    pub fdb: Vec<FdbEntry>,
    pub counters: BTreeMap<String, u64>,
    pub listeners: Vec<Listener>,
    pub virtual_servers: Vec<VirtualServer>,
    pub firewall: Option<Firewall>,
    pub gaps: Vec<String>,
}

/// The stored form of [`crate::Link`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    pub kind: Option<String>,
    pub loopback: bool,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub mac: Option<String>,
    pub master: Option<IfIndex>,
    pub lower: Option<IfIndex>,
    pub to_pod: bool,
    pub tunnel: Option<Tunnel>,
    pub driver: Option<String>,
    pub offloads: Vec<String>,
    pub programs: Vec<String>,
}

/// The settings of a VXLAN, Geneve, IPIP or WireGuard device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tunnel {
    pub vni: Option<Vni>,
    pub port: Option<u16>,
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    pub underlay: Option<IfIndex>,
    /// WireGuard only. No key is kept.
    pub peers: Vec<TunnelPeer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TunnelPeer {
    pub endpoint: Option<SocketAddr>,
    pub allowed: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub device: IfIndex,
    /// The address with its prefix length, host bits kept.
    pub net: IpNet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub kind: RouteKind,
    /// Several for a multipath route; none for a blackhole.
    pub next_hops: Vec<NextHop>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// Who installed it, as the kernel's `RTPROT_*` number.
    pub protocol: u8,
    pub mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteKind {
    #[default]
    Unicast,
    Local,
    Broadcast,
    Anycast,
    Multicast,
    Blackhole,
    Unreachable,
    Prohibit,
    Throw,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NextHop {
    pub device: IfIndex,
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoutingRule {
    pub ipv6: bool,
    pub priority: u32,
    pub invert: bool,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub input: Option<String>,
    pub output: Option<String>,
    /// The value and its mask.
    pub mark: Option<(Mark, Mark)>,
    pub suppress_prefix_length: Option<u8>,
    /// It has a selector that is not kept here, such as a port or a user.
    pub partial: bool,
    pub action: RoutingAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoutingAction {
    Table(u32),
    Goto(u32),
    Blackhole,
    Unreachable,
    Prohibit,
    #[default]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbour {
    pub device: IfIndex,
    pub address: IpAddr,
    pub mac: Option<String>,
    /// In lower case, as in `reachable`, `permanent`, `incomplete` or `failed`.
    pub state: String,
}

/// A tunnel's forwarding entry. The all-zero MAC is the default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FdbEntry {
    pub device: IfIndex,
    pub mac: String,
    pub remote: IpAddr,
    #[serde(default)]
    pub port: Option<u16>,
    #[serde(default)]
    pub vni: Option<Vni>,
}

/// A listening TCP socket, or an unconnected UDP one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub proto: Proto,
    pub address: IpAddr,
    pub port: u16,
    /// TCP: connections that wait to be accepted.
    #[serde(default)]
    pub queued: u32,
    /// TCP: the accept queue's limit, where the kernel tells it.
    #[serde(default)]
    pub backlog: Option<u32>,
    /// It is known not to take IPv4, as a socket on `::` otherwise does.
    #[serde(default)]
    pub ipv6_only: bool,
}

/// An address and port that IPVS balances over backends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualServer {
    pub proto: Proto,
    pub address: SocketAddr,
    /// Those that take new connections.
    pub backends: Vec<SocketAddr>,
}

/// The namespace's rules, each backend's as its own tool prints them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Firewall {
    pub dumps: Vec<Dump>,
    /// Sources that are in use, or may be, and could not be read; each with the reason.
    pub unread: Vec<(DumpSource, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dump {
    pub source: DumpSource,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DumpSource {
    /// `iptables-legacy-save -c`
    IptablesLegacy,
    /// `ip6tables-legacy-save -c`
    Ip6tablesLegacy,
    /// `iptables-nft-save -c`
    IptablesNft,
    /// `ip6tables-nft-save -c`
    Ip6tablesNft,
    /// `nft list ruleset`, or its tables one by one. It may repeat the tables of iptables-nft.
    Nftables,
    /// `ipset save`
    Ipset,
}
