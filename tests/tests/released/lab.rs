//! The released items of `podpath_lab`.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::fmt::{Debug, Display};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::ops::Index;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use ipnet::IpNet;
use nix::sys::signal::Signal;
use podpath_lab::wiring::{Cni, Encapsulation, Underlay};
use podpath_lab::{
    Attempt, Backend, Calico, Client, Cluster, Connection, Dual, FABRIC, Family, Finished, Lab, Missing,
    Netns, Node, Pod, Podpath, Port, Protocol, Proxy, Recording, Role, Scratch, Seen, Serve, Server, Service,
    Tools, Trace, Wiring, in_parallel, patience,
};
use serde_json::{Map, Value};
use socket2::Socket;

constants! {
    FABRIC: &str = "fabric";
    Wiring::IPIP: Wiring;
    Wiring::WIREGUARD: Wiring;
    Wiring::CALICO: Wiring;
    Wiring::CANAL: Wiring;
    Wiring::FLANNEL: Wiring;
    Wiring::DIRECT: Wiring;
}

structs! {
    Attempt { seen: Seen, from: SocketAddr, to: SocketAddr }
    Cluster {
        wiring: Wiring, calico: Calico, backend: Backend, proxy: Proxy, dual_stack: bool,
        node_range: Dual<IpNet>, pod_range: Dual<IpNet>, service_range: Dual<IpNet>, nodes: Vec<Node>,
        pods: Vec<Pod>, services: Vec<Service>, policies: Vec<Value>,
        namespace_labels: BTreeMap<String, BTreeMap<String, String>>,
    }
    Dual { v4: u8, v6: u8 }
    Finished { status: ExitStatus, stdout: String, stderr: String }
    Missing { 0: String }
    Node { name: String, role: Role, nic: String, address: Dual<IpNet>, block: Dual<IpNet> }
    Pod {
        namespace: String, name: String, node: String, labels: BTreeMap<String, String>, ports: Vec<Port>,
        address: Dual<IpAddr>,
    }
    Port { name: String, protocol: Protocol, number: u16 }
    Service {
        namespace: String, name: String, selector: BTreeMap<String, String>, port: Port, target_port: u16,
        node_port: Option<u16>, address: Dual<IpAddr>,
    }
    Wiring {
        cni: Cni, encapsulation: Encapsulation, underlay: Underlay, tunnel: Dual<&'static str>, mtu: u32,
        links: &'static [&'static str], uplink: fn(&Cluster, &Node, &Netns, &Netns) -> anyhow::Result<()>,
        overlay: fn(&Cluster, &Node, &Netns) -> anyhow::Result<()>,
    }
}

fields! {
    Connection { socket: Socket }
    Lab { cluster: Cluster }
    Recording { traces: Vec<Trace>, files: Vec<PathBuf> }
}

enums! {
    Backend { Legacy, Nft, Nftables }
    Calico { V3_27, V3_28, V3_29, V3_30, V3_32 }
    Family { V4, V6 }
    Protocol { Sctp, Tcp, Udp }
    Proxy { Iptables, Nftables, Ipvs, None }
    Role { Member, NotSetUp, Outsider }
    Seen { Answered, Sent, Timeout, Silence, Refused, Unreachable, Reset, Denied }
    Serve { Tcp, Slow, Mute, MuteAfterGreeting, Overflowing, Udp, Dns, Sink }
}

traits! {
    Attempt: Copy, Debug, Send, Sync;
    Backend: Copy, Debug, Eq, Send, Sync;
    Calico: Copy, Debug, Ord, Send, Sync;
    Client: Clone, Debug, Send, Sync;
    Cluster: Clone, Send, Sync;
    Connection: Send, Sync;
    Dual<u8>: Copy, Debug, Eq, Send, Sync, Index<Family, Output = u8>;
    Family: Copy, Debug, Ord, Send, Sync;
    Finished: Clone, Debug, Send, Sync;
    Lab: Send, Sync;
    Missing: Debug, Send, Sync, Display, Error;
    Netns: Clone, Send, Sync, AsFd;
    Node: Clone, Debug, Send, Sync;
    Pod: Clone, Debug, Send, Sync;
    Podpath: Clone, Debug, Send, Sync;
    Port: Clone, Debug, Send, Sync;
    Protocol: Copy, Debug, Ord, Send, Sync;
    Proxy: Copy, Debug, Eq, Send, Sync;
    Recording: Send, Sync;
    Role: Copy, Debug, Eq, Send, Sync;
    Scratch: Send, Sync;
    Seen: Copy, Debug, Eq, Send, Sync;
    Serve: Copy, Debug, Eq, Send, Sync;
    Server: Send, Sync;
    Service: Clone, Debug, Send, Sync;
    Tools: Clone, Default, Send, Sync;
    Trace: Send, Sync;
    Wiring: Copy, Send, Sync;
}

functions! {
    const fn Missing(value: String) -> Missing;
    fn in_parallel[T: Send, R: Send, All: FromIterator<R>](items: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> anyhow::Result<R> + Sync) -> anyhow::Result<All>;
    fn patience() -> Duration;
}

methods! {
    Backend { fn iptables(this: Backend, family: Family) -> String; }
    Client {
        fn tcp(to: impl Into<SocketAddr>) -> Client;
        fn udp(to: impl Into<SocketAddr>) -> Client;
        fn dns(to: impl Into<SocketAddr>) -> Client;
        fn one_way(to: impl Into<SocketAddr>) -> Client;
        fn ping(to: IpAddr) -> Client;
        fn payload(this: Client, payload: impl Into<Vec<u8>>) -> Client;
        fn source(this: Client, source: IpAddr) -> Client;
        fn source_port(this: Client, source_port: u16) -> Client;
        fn ttl(this: Client, ttl: u32) -> Client;
        fn awaiting(this: Client, awaited: Seen) -> Client;
        fn run(this: &Client, netns: &Netns) -> anyhow::Result<Attempt>;
        fn connect(this: &Client, netns: &Netns) -> anyhow::Result<TcpStream>;
        fn talk(this: &Client, netns: &Netns, talk: impl FnOnce(&Connection) -> anyhow::Result<()>)
            -> anyhow::Result<Attempt>;
    }
    Cluster {
        fn objects(this: &Cluster) -> Value;
        fn annotations(this: &Cluster, node: &Node) -> Map<String, Value>;
        fn new(wiring: Wiring) -> Cluster;
        fn node(this: Cluster, name: &str) -> Cluster;
        fn machine(this: Cluster, name: &str, role: Role) -> Cluster;
        fn pod(this: Cluster, pod: Pod) -> Cluster;
        fn service(this: Cluster, service: Service) -> Cluster;
        fn policies(this: Cluster, policies: impl IntoIterator<Item = Value>) -> Cluster;
        fn families(this: &Cluster) -> &'static [Family];
        fn find_node['s](this: &'s Cluster, name: &str) -> anyhow::Result<&'s Node>;
        fn find_pod['s](this: &'s Cluster, name: &str) -> anyhow::Result<&'s Pod>;
        fn ip(this: &Cluster, name: &str, family: Family) -> anyhow::Result<IpAddr>;
        fn peers['a](this: &'a Cluster, node: &'a Node) -> impl Iterator<Item = &'a Node>;
        fn pods_on['a](this: &'a Cluster, node: &'a Node) -> impl Iterator<Item = &'a Pod>;
        fn endpoints['a](this: &'a Cluster, service: &'a Service) -> impl Iterator<Item = (&'a Pod, u16)>;
        fn pod_mtu(this: &Cluster) -> u32;
    }
    Connection {
        fn new(stream: TcpStream, wait: Duration) -> anyhow::Result<Connection>;
        fn answered(this: &Connection) -> Attempt;
        fn echo(this: &Connection, length: usize) -> io::Result<()>;
        fn talk(this: &Connection, talk: impl FnOnce(&Connection) -> anyhow::Result<()>)
            -> anyhow::Result<Attempt>;
    }
    Dual {
        fn map[T, U](this: Dual<T>, f: impl Fn(T) -> U) -> Dual<U>;
        fn ranges(octets: [u8; 2], group: u16) -> Dual<IpNet>;
    }
    Family {
        fn of(address: IpAddr) -> Family;
        fn pick[T](this: Family, v4: T, v6: T) -> T;
        fn unspecified(this: Family) -> IpAddr;
    }
    Finished {
        fn with_verdicts(this: Finished) -> anyhow::Result<Finished>;
        fn json(this: &Finished) -> anyhow::Result<Value>;
    }
    Lab {
        fn up(cluster: Cluster) -> anyhow::Result<Lab>;
        fn with_tools(cluster: Cluster, tools: &Tools) -> anyhow::Result<Lab>;
        fn sync(this: &mut Lab) -> anyhow::Result<()>;
        fn apply(this: &mut Lab, yaml: &str) -> anyhow::Result<()>;
        fn add_pod(this: &mut Lab, pod: Pod) -> anyhow::Result<()>;
        fn remove_pod(this: &mut Lab, name: &str) -> anyhow::Result<()>;
        fn at['s](this: &'s Lab, name: &str) -> anyhow::Result<&'s Netns>;
        fn ip(this: &Lab, name: &str) -> anyhow::Result<IpAddr>;
        fn serve(this: &Lab, place: &str, serve: Serve, port: u16) -> anyhow::Result<Server>;
        fn scratch(this: &Lab) -> &Scratch;
        fn write_objects(this: &Lab) -> anyhow::Result<PathBuf>;
        fn record(this: &Lab, podpath: &Podpath, nodes: &[impl AsRef<str>], args: &[impl AsRef<str>])
            -> anyhow::Result<Recording>;
    }
    Netns {
        fn new(tools: &Tools) -> anyhow::Result<Netns>;
        fn open(path: impl AsRef<Path>, tools: &Tools) -> anyhow::Result<Netns>;
        fn path(this: &Netns) -> PathBuf;
        fn enter[T: Send](this: &Netns, work: impl FnOnce() -> anyhow::Result<T> + Send)
            -> anyhow::Result<T>;
        fn command(this: &Netns, program: impl AsRef<OsStr>) -> Command;
        fn feed(this: &Netns, program: &str, args: &[impl AsRef<str>], input: &str)
            -> anyhow::Result<String>;
        fn run(this: &Netns, script: &str) -> anyhow::Result<String>;
        fn ip(this: &Netns, batch: &str) -> anyhow::Result<()>;
        fn sysctl(this: &Netns, settings: &[(impl AsRef<str> + Sync, &str)]) -> anyhow::Result<()>;
        fn settle(this: &Netns) -> anyhow::Result<()>;
    }
    Node {
        fn ip(this: &Node, family: Family) -> IpAddr;
        fn gateway(this: &Node, family: Family) -> IpAddr;
        fn tunnel_ip(this: &Node, family: Family) -> IpAddr;
    }
    Pod {
        fn new(name: &str, node: &str) -> Pod;
        fn label(this: Pod, key: &str, value: &str) -> Pod;
        fn port(this: Pod, name: &str, protocol: Protocol, number: u16) -> Pod;
        fn full_name(this: &Pod) -> String;
    }
    Podpath {
        fn new(program: impl Into<PathBuf>) -> Podpath;
        fn through(this: Podpath, launcher: impl Into<PathBuf>, args: &[impl AsRef<OsStr>]) -> Podpath;
        fn command(this: &Podpath, netns: Option<&Netns>) -> Command;
        fn run(this: &Podpath, netns: Option<&Netns>, args: &[impl AsRef<OsStr>])
            -> anyhow::Result<Finished>;
        fn env(this: Podpath, name: impl Into<OsString>, value: impl Into<OsString>) -> Podpath;
        fn start_trace(this: &Podpath, netns: &Netns, args: &[impl AsRef<OsStr>]) -> anyhow::Result<Trace>;
        fn trace(this: &Podpath, netns: &Netns, args: &[impl AsRef<OsStr>]) -> anyhow::Result<Trace>;
        fn report(this: &Podpath, files: &[PathBuf], objects: Option<&Path>, args: &[&str])
            -> anyhow::Result<Finished>;
        fn fix(this: &Podpath, files: &[PathBuf], objects: &Path) -> anyhow::Result<String>;
    }
    Protocol {
        fn from_field(field: Option<&str>) -> Protocol;
        fn name(this: Protocol) -> &'static str;
    }
    Recording {
        fn so_far(this: &Recording) -> anyhow::Result<String>;
        fn stop(this: Recording) -> anyhow::Result<Vec<PathBuf>>;
        fn finish(this: Recording) -> anyhow::Result<(Vec<PathBuf>, Vec<Finished>)>;
    }
    Scratch {
        fn new() -> anyhow::Result<Scratch>;
        fn path(this: &Scratch) -> &Path;
        fn keep(this: &Scratch, folder: &Path) -> anyhow::Result<()>;
    }
    Server {
        fn start(netns: &Netns, serve: Serve, address: SocketAddr) -> anyhow::Result<Server>;
        fn received(this: &Server) -> usize;
    }
    Service {
        fn new(name: &str, protocol: Protocol, port: u16, target_port: u16) -> Service;
        fn selecting(this: Service, key: &str, value: &str) -> Service;
        fn node_port(this: Service, port: u16) -> Service;
    }
    Tools {
        fn new(find: impl Fn(&str) -> Option<Command> + Send + Sync + 'static) -> Tools;
        fn command(this: &Tools, program: &str) -> Result<Command, Missing>;
    }
    Trace {
        fn id(this: &Trace) -> u32;
        fn ready(this: &mut Trace) -> anyhow::Result<()>;
        fn stdout(this: &Trace) -> anyhow::Result<String>;
        fn signal(this: &mut Trace, signal: Signal) -> anyhow::Result<()>;
        fn stop(this: Trace) -> anyhow::Result<Finished>;
        fn wait(this: Trace) -> anyhow::Result<Finished>;
    }
}

mod rules {
    use podpath_lab::rules::Dataplane;
    use podpath_lab::{Cluster, Netns, Node};

    traits! {
        Dataplane: Default, Send, Sync;
    }

    methods! {
        Dataplane {
            fn sync(this: &mut Dataplane, cluster: &Cluster, node: &Node, netns: &Netns) -> anyhow::Result<()>;
        }
    }
}

mod rules_firewalld {
    use podpath_lab::Netns;
    use podpath_lab::rules::firewalld::start;

    functions! {
        fn start(netns: &Netns, ports: &[&str]) -> anyhow::Result<()>;
    }
}

mod rules_ufw {
    use podpath_lab::rules::ufw::enable;
    use podpath_lab::{Backend, Netns};

    functions! {
        fn enable(netns: &Netns, backend: Backend, ports: &[&str]) -> anyhow::Result<()>;
    }
}

mod scenario {
    use std::any::Any;
    use std::fmt::Debug;
    use std::net::SocketAddr;
    use std::num::NonZeroUsize;
    use std::path::PathBuf;
    use std::time::Duration;

    use podpath_lab::scenario::{
        A, B, C, CLIENT, Finding, Flow, Plan, STRANGER, Scenario, Stage, Suite, Trial, Variant, WEB, from,
    };
    use podpath_lab::{
        Attempt, Backend, Calico, Client, Cluster, Family, Lab, Netns, Podpath, Protocol, Proxy, Seen, Serve,
        Tools, Wiring,
    };
    use serde_json::Value;

    constants! {
        A: &str = "node-a";
        B: &str = "node-b";
        C: &str = "node-c";
        CLIENT: &str = "client";
        STRANGER: &str = "stranger";
        WEB: &str = "web";
    }

    structs! {
        Trial {
            name: String, group: &'static str, kernel: Finding, podpath: Finding, skipped: Option<String>,
            took: Duration, kept: Option<PathBuf>,
        }
    }

    fields! {
        Plan {
            empty: Cluster, family: Family, protocol: Protocol, port: u16, service_port: u16,
            through_service: bool,
        }
        Scenario { name: String, about: String, group: &'static str, core: bool, plan: Plan }
        Stage { lab: Lab, plan: Plan }
    }

    enums! {
        Finding { NotReached, Right, Wrong(Vec<String>) }
        Variant { Udp, Ipv6, Service }
    }

    traits! {
        Finding: Clone, Debug, Default, Eq, Send, Sync;
        Flow: Clone, Send, Sync;
        Plan: Clone, Default, Send, Sync;
        Scenario: Clone, Send, Sync;
        Stage: Send, Sync;
        Suite: Send, Sync;
        Trial: Clone, Debug, Default, Send, Sync;
        Variant: Copy, Debug, Eq, Send, Sync;
    }

    functions! {
        fn from(place: &'static str) -> Flow;
    }

    methods! {
        Finding { fn problems(this: &Finding) -> &[String]; }
        Flow {
            fn to(this: Flow, place: &'static str, port: u16) -> Flow;
            fn over(this: Flow, family: Family) -> Flow;
            fn client(this: Flow, kind: fn(SocketAddr) -> Client) -> Flow;
            fn source_port(this: Flow, source_port: u16) -> Flow;
            fn talk(this: Flow, talk: impl Fn(&Stage, &Client, &Netns) -> anyhow::Result<Attempt> + Send + Sync
                + 'static) -> Flow;
            fn times(this: Flow, times: usize) -> Flow;
            fn sometimes(this: Flow) -> Flow;
            fn delivered(this: Flow, node: &str) -> Flow;
            fn dropped(this: Flow, cause: &'static str, node: &str) -> Flow;
            fn refused(this: Flow, cause: &'static str, node: &str) -> Flow;
            fn lost(this: Flow, cause: &'static str, node: &str) -> Flow;
            fn unanswered(this: Flow, node: &str) -> Flow;
            fn unknown(this: Flow, node: &str) -> Flow;
            fn failed(this: Flow, cause: &'static str) -> Flow;
            fn seeing(this: Flow, seen: Seen) -> Flow;
            fn on(this: Flow, node: &str) -> Flow;
            fn on_reply(this: Flow) -> Flow;
            fn has(this: Flow, pointer: &'static str, value: &str) -> Flow;
            fn lacks(this: Flow, pointer: &'static str) -> Flow;
            fn says(this: Flow, phrase: &str) -> Flow;
            fn summary_says(this: Flow, phrase: &str) -> Flow;
            fn fix_says(this: Flow, phrase: &str) -> Flow;
            fn mended_on(this: Flow, node: &str) -> Flow;
            fn rule(this: Flow, backend: &str, table: &str, chain: &str) -> Flow;
            fn index(this: Flow, index: u32) -> Flow;
            fn rule_says(this: Flow, phrase: &str) -> Flow;
            fn rule_in_place(this: Flow) -> Flow;
            fn policies(this: Flow, names: &[&str]) -> Flow;
            fn via(this: Flow, nodes: &'static [&'static str]) -> Flow;
            fn hook(this: Flow, node: &str, hook: &str, event: &str) -> Flow;
        }
        Plan { fn cluster(this: &Plan, backend: Backend) -> anyhow::Result<Cluster>; }
        Scenario {
            fn is_optional(this: &Scenario) -> bool;
            fn new(name: &str, about: &str) -> Scenario;
            fn core(this: Scenario) -> Scenario;
            fn also(this: &Scenario, suffix: &str) -> Scenario;
            fn and(this: Scenario, variants: &[Variant]) -> Vec<Scenario>;
            fn over_udp(this: Scenario) -> Scenario;
            fn over_ipv6(this: Scenario) -> Scenario;
            fn dual_stack(this: Scenario) -> Scenario;
            fn behind_service(this: Scenario) -> Scenario;
            fn ports(this: Scenario, service_port: u16, port: u16) -> Scenario;
            fn web(this: Scenario, serve: Option<Serve>) -> Scenario;
            fn wiring(this: Scenario, wiring: Wiring) -> Scenario;
            fn calico(this: Scenario, release: Calico) -> Scenario;
            fn backend(this: Scenario, backend: Backend) -> Scenario;
            fn proxy(this: Scenario, proxy: Proxy) -> Scenario;
            fn cluster(this: Scenario, populate: fn(Cluster, &Plan) -> Cluster) -> Scenario;
            fn edit(this: Scenario, edit: impl Fn(Cluster) -> Cluster + Send + Sync + 'static) -> Scenario;
            fn node_port(this: Scenario, port: u16) -> Scenario;
            fn third_node(this: Scenario) -> Scenario;
            fn policy(this: Scenario, name: &str, spec: Value) -> Scenario;
            fn needs(this: Scenario, what: &str, probe: &str) -> Scenario;
            fn machine_wide(this: Scenario) -> Scenario;
            fn step(this: Scenario, act: impl Fn(&mut Stage) -> anyhow::Result<()> + Send + Sync + 'static)
                -> Scenario;
            fn run(this: Scenario, place: &'static str, script: impl Into<String>) -> Scenario;
            fn serve(this: Scenario, place: &'static str, serve: Serve, port: u16) -> Scenario;
            fn warm_up(this: Scenario, flow: Flow) -> Scenario;
            fn start_traces(this: Scenario) -> Scenario;
            fn flow(this: Scenario, flow: Flow) -> Scenario;
            fn trace(this: Scenario, arguments: &str) -> Scenario;
            fn unrecorded(this: Scenario, node: &'static str) -> Scenario;
            fn prints(this: Scenario, phrase: &str) -> Scenario;
            fn needs_objects(this: Scenario) -> Scenario;
            fn unmendable(this: Scenario) -> Scenario;
            fn still_drops(this: Scenario, flow: Flow) -> Scenario;
        }
        Stage {
            fn fill(this: &Stage, text: &str) -> anyhow::Result<String>;
            fn run(this: &Stage, place: &str, script: &str) -> anyhow::Result<String>;
            fn serve(this: &Stage, place: &str, serve: Serve, port: u16) -> anyhow::Result<()>;
            fn hold(this: &Stage, thing: impl Any + Send);
            fn take[T: Any](this: &Stage) -> Option<T>;
            fn wait_for_live_verdict(this: &Stage, text: &str) -> anyhow::Result<()>;
            fn wait_until_recorded(this: &Stage, text: &str) -> anyhow::Result<()>;
            fn machine_sysctl(this: &Stage, name: &str, value: &str) -> anyhow::Result<()>;
        }
        Suite {
            fn new(podpath: Podpath, tools: Tools, keep: Option<PathBuf>) -> anyhow::Result<Suite>;
            fn run_all(this: &Suite, scenarios: &[Scenario], jobs: NonZeroUsize, done: impl FnMut(&Trial))
                -> Vec<Trial>;
            fn run(this: &Suite, scenario: &Scenario) -> Trial;
        }
        Trial {
            fn failed(this: &Trial) -> bool;
            fn passed(this: &Trial) -> bool;
        }
    }
}

mod scenarios {
    use podpath_lab::scenario::Scenario;
    use podpath_lab::scenarios::{CORE, all, select};

    constants! {
        CORE: &str = "core";
    }

    functions! {
        fn all() -> Vec<Scenario>;
        fn select(names: &[impl AsRef<str>]) -> anyhow::Result<Vec<Scenario>>;
    }
}

mod scenarios_founding {
    use podpath_lab::Cluster;
    use podpath_lab::scenarios::founding::{METRICS, PORT, SERVERS, rke2};

    constants! {
        METRICS: &str = "rke2-metrics-server";
        PORT: u16 = 10_250;
        SERVERS: [&str; 3];
    }

    functions! {
        fn rke2(cluster: Cluster) -> Cluster;
    }
}

mod scenarios_healthy {
    use podpath_lab::scenario::Scenario;
    use podpath_lab::scenarios::healthy::mixed;

    functions! {
        fn mixed(rounds: usize) -> Scenario;
    }
}

mod wiring {
    use std::fmt::Debug;

    use podpath_lab::wiring::{
        Cni, Encapsulation, Underlay, address_uplink, attach, fabric, fabric_port, prepare, tunnel_mac,
        uplink, veth_name, vxlan, vxlan_tunnel,
    };
    use podpath_lab::{Cluster, Family, Netns, Node, Pod};

    const _: fn(podpath_lab::wiring::Wiring) -> podpath_lab::Wiring = |wiring| wiring;

    enums! {
        Cni { Calico, Canal, Flannel }
        Encapsulation { Vxlan { port: u16, vni: u32 }, Ipip, WireGuard, None }
        Underlay { Routed, Switched }
    }

    traits! {
        Cni: Copy, Debug, Eq, Send, Sync;
        Encapsulation: Copy, Debug, Eq, Send, Sync;
        Underlay: Copy, Debug, Eq, Send, Sync;
    }

    functions! {
        fn address_uplink(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns)
            -> anyhow::Result<()>;
        fn attach(cluster: &Cluster, pod: &Pod, netns: &Netns, node: &Netns) -> anyhow::Result<()>;
        fn fabric(cluster: &Cluster, netns: &Netns) -> anyhow::Result<()>;
        fn fabric_port(cluster: &Cluster, node: &Node) -> String;
        fn prepare(cluster: &Cluster, netns: &Netns, forwards: bool) -> anyhow::Result<()>;
        fn tunnel_mac(node: &Node, family: Family) -> String;
        fn uplink(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> anyhow::Result<()>;
        fn veth_name(cluster: &Cluster, pod: &Pod) -> String;
        fn vxlan(cluster: &Cluster, node: &Node, netns: &Netns) -> anyhow::Result<()>;
        fn vxlan_tunnel(cluster: &Cluster, node: &Node, netns: &Netns) -> anyhow::Result<()>;
    }
}

mod policy {
    use podpath_lab::policy::{cis, cis_metrics_server, new};
    use serde_json::Value;

    functions! {
        fn cis() -> Vec<Value>;
        fn cis_metrics_server() -> Value;
        fn new(name: &str, spec: Value) -> Value;
    }
}
