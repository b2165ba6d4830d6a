//! The released items of `podpath::recording`.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::{Debug, Display};
use std::fs::File;
use std::hash::Hash;
use std::io;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ipnet::IpNet;
use jiff::Timestamp;
use podpath::recording::{
    Address, Budget, Conntrack, CtState, DropSite, Dump, DumpSource, End, Event, EventKind, FdbEntry,
    Features, Filter, Firewall, Header, Hook, HookVerdict, IfIndex, Link, Listener, Loss, LossKind, Mark,
    Neighbour, NetnsId, NextHop, Proto, ReadError, Reader, Record, Route, RouteKind, RouteQuery, Routed,
    RoutingAction, RoutingRule, SiteId, Snapshot, TABLE_LOCAL, TABLE_MAIN, Target, Time, Tunnel, TunnelPeer,
    Tuple, VirtualServer, Vni, Writer, device_sysctl, is_link_local,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

constants! {
    Proto::ICMP: Proto = Proto(1);
    Proto::IPIP: Proto = Proto(4);
    Proto::TCP: Proto = Proto(6);
    Proto::UDP: Proto = Proto(17);
    Proto::IPV6: Proto = Proto(41);
    Proto::ICMPV6: Proto = Proto(58);
    Proto::SCTP: Proto = Proto(132);
    TABLE_LOCAL: u32 = 255;
    TABLE_MAIN: u32 = 254;
}

structs! {
    Address { device: IfIndex, net: IpNet }
    Budget { burst: u32, refill_ms: u32 }
    Conntrack { state: CtState, is_reply: bool, status: u32, original: Tuple, reply: Tuple }
    DropSite { id: SiteId, function: Option<String>, reason: Option<String> }
    Dump { source: DumpSource, text: String }
    End { time: Time, why: String }
    Event {
        time: Time, kind: EventKind, netns: NetnsId, device: Option<IfIndex>,
        input_device: Option<IfIndex>, route_device: Option<IfIndex>, mark: Mark, length: u32,
        gso_size: u16, conntrack: Option<Conntrack>, untracked: bool, skipped: u32, headers: Bytes,
    }
    FdbEntry { device: IfIndex, mac: String, remote: IpAddr, port: Option<u16>, vni: Option<Vni> }
    Features {
        receives: bool, transmits: bool, drops: bool, drop_reasons: bool, conntrack: bool, hooks: bool,
    }
    Filter {
        to: Vec<Target>, from: Vec<IpNet>, ports: Vec<u16>, protos: Vec<Proto>, vxlan_ports: Vec<u16>,
    }
    Firewall { dumps: Vec<Dump>, unread: Vec<(DumpSource, String)> }
    Header {
        id: String, podpath: String, node: String, kernel: String, started: Timestamp, ready: Time,
        filter: Filter, budget: Budget, features: Features, failures_only: bool, limits: Vec<String>,
    }
    IfIndex { 0: u32 }
    Link {
        index: IfIndex, name: String, kind: Option<String>, loopback: bool, up: bool, carrier: bool,
        mtu: u32, mac: Option<String>, master: Option<IfIndex>, lower: Option<IfIndex>, to_pod: bool,
        tunnel: Option<Tunnel>, driver: Option<String>, offloads: Vec<String>, programs: Vec<String>,
    }
    Listener {
        proto: Proto, address: IpAddr, port: u16, queued: u32, backlog: Option<u32>, ipv6_only: bool,
    }
    Loss { from: Time, to: Time, events: u64, why: LossKind, only_drops: bool }
    Mark { 0: u32 }
    Neighbour { device: IfIndex, address: IpAddr, mac: Option<String>, state: String }
    NetnsId { 0: u32 }
    NextHop { device: IfIndex, gateway: Option<IpAddr> }
    Proto { 0: u8 }
    Route {
        table: u32, destination: IpNet, kind: RouteKind, next_hops: Vec<NextHop>, source: Option<IpAddr>,
        metric: u32, protocol: u8, mtu: Option<u32>,
    }
    RouteQuery { dst: IpAddr, src: Option<IpAddr>, input: Option<&'static str>, mark: Mark }
    RoutingRule {
        ipv6: bool, priority: u32, invert: bool, from: Option<IpNet>, to: Option<IpNet>,
        input: Option<String>, output: Option<String>, mark: Option<(Mark, Mark)>,
        suppress_prefix_length: Option<u8>, partial: bool, action: RoutingAction,
    }
    SiteId { 0: u32 }
    Snapshot {
        time: Time, finished: Time, netns: NetnsId, host_device: Option<IfIndex>, links: Vec<Link>,
        addresses: Vec<Address>, routes: Vec<Route>, routing_rules: Vec<RoutingRule>,
        sysctls: BTreeMap<String, String>, neighbours: Vec<Neighbour>, fdb: Vec<FdbEntry>,
        counters: BTreeMap<String, u64>, listeners: Vec<Listener>, virtual_servers: Vec<VirtualServer>,
        firewall: Option<Firewall>, gaps: Vec<String>,
    }
    Target { net: Option<IpNet>, port: Option<u16>, proto: Option<Proto> }
    Time { 0: u64 }
    Tunnel {
        vni: Option<Vni>, port: Option<u16>, local: Option<IpAddr>, remote: Option<IpAddr>,
        underlay: Option<IfIndex>, peers: Vec<TunnelPeer>,
    }
    TunnelPeer { endpoint: Option<SocketAddr>, allowed: Vec<IpNet> }
    Tuple { proto: Proto, src: IpAddr, sport: u16, dst: IpAddr, dport: u16 }
    VirtualServer { proto: Proto, address: SocketAddr, backends: Vec<SocketAddr> }
    Vni { 0: u32 }
}

enums! {
    CtState { New, Established, Related }
    DumpSource { IptablesLegacy, Ip6tablesLegacy, IptablesNft, Ip6tablesNft, Nftables, Ipset }
    EventKind { Receive, Transmit, Drop(SiteId), HookEntry(Hook), HookVerdict(Hook, HookVerdict) }
    Hook { Prerouting, Input, Forward, Output, Postrouting }
    HookVerdict { Accept, Drop, Stolen }
    LossKind { RingFull, Recursion, Unreadable, Flood, Overwritten }
    ReadError { Io(io::Error), NotARecording, Empty, Newer(u32), Damaged(String), Mixed, TooLarge }
    Record {
        Event(Event), DropSite(DropSite), Snapshot(Arc<Snapshot>), Loss(Loss), Tick { time: Time },
        End(End),
    }
    RouteKind {
        Unicast, Local, Broadcast, Anycast, Multicast, Blackhole, Unreachable, Prohibit, Throw, Other,
    }
    Routed { By(&'static Route), Denied(&'static RoutingRule), NoRoute, Unsure }
    RoutingAction { Table(u32), Goto(u32), Blackhole, Unreachable, Prohibit, Other }
}

traits! {
    Address: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Budget: Copy, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Conntrack: Copy, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    CtState: Copy, Debug, Eq, Hash, Send, Sync, Serialize, DeserializeOwned;
    DropSite: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Dump: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    DumpSource: Copy, Debug, Ord, Hash, Send, Sync, Serialize, DeserializeOwned;
    End: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Event: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    EventKind: Copy, Debug, Eq, Hash, Send, Sync, Serialize, DeserializeOwned;
    FdbEntry: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Features: Copy, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Filter: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Firewall: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Header: Clone, Debug, PartialEq, Send, Sync, Serialize, DeserializeOwned;
    Hook: Copy, Debug, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    HookVerdict: Copy, Debug, Eq, Hash, Send, Sync, Serialize, DeserializeOwned;
    IfIndex: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    Link: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Listener: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Loss: Copy, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    LossKind: Copy, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Mark: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    Neighbour: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    NetnsId: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    NextHop: Copy, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Proto: Copy, Debug, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    ReadError: Debug, Send, Sync, Error, Display;
    Reader<File>: Send, Sync, Iterator<Item = Result<Record, ReadError>>;
    Record: Clone, Debug, PartialEq, Send, Sync, Serialize;
    Route: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    RouteKind: Copy, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    RouteQuery<'static>: Copy, Debug, Send, Sync;
    Routed<'static>: Copy, Debug, Eq, Send, Sync;
    RoutingAction: Copy, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    RoutingRule: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    SiteId: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    Snapshot: Clone, Debug, Default, PartialEq, Send, Sync, Serialize, DeserializeOwned;
    Target: Copy, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Time: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    Tunnel: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    TunnelPeer: Clone, Debug, Default, Eq, Send, Sync, Serialize, DeserializeOwned;
    Tuple: Copy, Debug, Ord, Hash, Send, Sync, Serialize, DeserializeOwned;
    VirtualServer: Clone, Debug, Eq, Send, Sync, Serialize, DeserializeOwned;
    Vni: Copy, Debug, Default, Ord, Hash, Send, Sync, Serialize, DeserializeOwned, Display;
    Writer<File>: Send, Sync;
}

functions! {
    const fn IfIndex(value: u32) -> IfIndex;
    const fn Mark(value: u32) -> Mark;
    const fn NetnsId(value: u32) -> NetnsId;
    const fn Proto(value: u8) -> Proto;
    const fn SiteId(value: u32) -> SiteId;
    const fn Time(value: u64) -> Time;
    const fn Vni(value: u32) -> Vni;
    fn device_sysctl(ipv6: bool, device: &str, setting: &str) -> String;
    fn is_link_local(address: IpAddr) -> bool;
}

// The type of its result has no public path.
const _: fn(&DropSite) = |site| {
    fn comparable(_: impl Copy + Debug + Eq) {}
    comparable(site.harm());
};

methods! {
    Conntrack {
        fn translates(this: &Conntrack) -> bool;
        fn direction_of(this: &Conntrack, tuple: Tuple) -> Option<bool>;
    }
    DropSite {
        fn reason(this: &DropSite) -> Option<&str>;
        fn function_in(this: &DropSite, prefixes: &[&str]) -> bool;
        fn is_unnamed(this: &DropSite) -> bool;
    }
    Filter {
        fn matches(this: &Filter, tuple: Tuple) -> bool;
        fn matches_forward(this: &Filter, tuple: Tuple) -> bool;
    }
    Link { fn leads_to_pods(this: &Link, node: &Snapshot) -> bool; }
    Proto {
        fn has_ports(this: Proto) -> bool;
        fn is_icmp(this: Proto) -> bool;
    }
    Reader {
        fn open(path: &Path) -> Result<Reader<File>, ReadError>;
        fn new[R: Read](source: R) -> Result<Reader<R>, ReadError>;
        fn header[R: Read](this: &Reader<R>) -> &Header;
    }
    RouteQuery { fn to(dst: IpAddr) -> RouteQuery<'static>; }
    Routed { fn next_hops['a](this: Routed<'a>) -> &'a [NextHop]; }
    Snapshot {
        fn without_route(this: &Snapshot, route: &Route) -> Snapshot;
        fn link(this: &Snapshot, index: IfIndex) -> Option<&Link>;
        fn link_named['s](this: &'s Snapshot, name: &str) -> Option<&'s Link>;
        fn device_of(this: &Snapshot, address: IpAddr) -> Option<&Link>;
        fn is_local(this: &Snapshot, address: IpAddr) -> bool;
        fn sysctl(this: &Snapshot, name: &str) -> Option<i64>;
        fn best_route(this: &Snapshot, table: u32, dst: IpAddr) -> Option<&Route>;
        fn route['s](this: &'s Snapshot, query: &RouteQuery<'_>) -> Routed<'s>;
        fn virtual_server(this: &Snapshot, tuple: Tuple) -> Option<&VirtualServer>;
    }
    Time {
        fn since(this: Time, earlier: Time) -> Duration;
        fn plus(this: Time, span: Duration) -> Time;
    }
    Tuple {
        fn reversed(this: Tuple) -> Tuple;
        fn source(this: &Tuple) -> SocketAddr;
        fn destination(this: &Tuple) -> SocketAddr;
    }
    Writer {
        fn new[W: Write](sink: W, header: &Header) -> io::Result<Writer<W>>;
        fn write[W: Write](this: &mut Writer<W>, record: &Record) -> io::Result<()>;
        fn flush[W: Write](this: &mut Writer<W>) -> io::Result<()>;
        fn sink_mut[W: Write](this: &mut Writer<W>) -> &mut W;
        fn finish[W: Write](this: Writer<W>) -> io::Result<W>;
    }
}
