//! Where the conversations happen: two nodes, their faulty ports, and the wire between them.

use std::time::Duration;

use anyhow::Result;
use podpath_lab::wire::{Conditions, Middlebox, Toward, Wire};
use podpath_lab::{Cluster, Family, Lab, Pod, Protocol, Service, Wiring};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};

/// Each has the pods `client-NODE` and `web-NODE`.
pub const NODES: [&str; 2] = ["a", "b"];
pub const WIRINGS: [(&str, Wiring); 4] = [
    ("calico", Wiring::CALICO),
    ("direct", Wiring::DIRECT),
    ("canal", Wiring::CANAL),
    ("flannel", Wiring::FLANNEL),
];

pub const TCP_PORTS: [u16; 3] = [8080, 8443, 5432];
pub const UDP_PORTS: [u16; 2] = [8125, 4433];
pub const DNS_PORT: u16 = 53;
/// Nothing listens here.
pub const CLOSED_PORT: u16 = 7000;
/// A rule drops the large packets that come from this port.
pub const LARGE_REPLY_DROP_PORT: u16 = 7006;
/// A rule drops one in eight of the packets to this port.
pub const RANDOM_DROP_PORT: u16 = 7007;
/// See [`firewall`].
pub const FAULTY_PORTS: [u16; 8] =
    [CLOSED_PORT, 7001, 7002, 7003, 7004, 7005, LARGE_REPLY_DROP_PORT, RANDOM_DROP_PORT];

pub fn service_name(node: &str, port: u16) -> String {
    format!("web-{node}-{port}")
}

/// DNS keeps its port, and the others are translated.
pub fn service_port(port: u16) -> u16 {
    if port == DNS_PORT { port } else { port % 1000 }
}

pub fn build(wiring: Wiring) -> Result<Lab> {
    let mut cluster = Cluster { dual_stack: true, ..Cluster::new(wiring) };
    for node in NODES {
        let web = format!("web-{node}");
        cluster = cluster.node(node).pod(Pod::new(&format!("client-{node}"), node)).pod(Pod::new(&web, node));
        let udp = UDP_PORTS.into_iter().chain([DNS_PORT]).map(|port| (Protocol::Udp, port));
        for (protocol, port) in udp.chain(TCP_PORTS.map(|port| (Protocol::Tcp, port))) {
            let service = Service::new(&service_name(node, port), protocol, service_port(port), port);
            cluster = cluster.service(service.selecting("app", &web));
        }
    }
    let lab = Lab::up(cluster)?;
    NODES.into_iter().try_for_each(|node| firewall(&lab, node))?;
    Ok(lab)
}

fn firewall(lab: &Lab, node: &str) -> Result<()> {
    let mut rules = String::new();
    for family in [Family::V4, Family::V6] {
        let ip = family.pick("ip", "ip6");
        let web = lab.cluster.ip(&format!("web-{node}"), family)?;
        let client = lab.cluster.ip(&format!("client-{node}"), family)?;
        for protocol in ["tcp", "udp"] {
            let to_web = format!("{ip} daddr {web} {protocol} dport");
            let reset = if protocol == "tcp" { "with tcp reset" } else { "" };
            rules += &format!(
                "{to_web} 7001 counter drop
                 {to_web} 7002 counter reject
                 {to_web} 7003 counter reject {reset}
                 {ip} saddr {client} {protocol} dport 7004 counter drop
                 {ip} saddr {web} {protocol} sport 7005 counter drop
                 {ip} saddr {web} {protocol} sport {LARGE_REPLY_DROP_PORT} meta length > 1000 counter drop
                 {to_web} {RANDOM_DROP_PORT} numgen random mod 8 == 0 counter drop\n"
            );
        }
    }
    let table = format!(
        "table inet faults {{\nchain forward {{\ntype filter hook forward priority -5\n{rules}}}\n}}\n"
    );
    lab.at(node)?.feed("nft", &["-f", "-"], &table).map(drop)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WireKind {
    Clean,
    Delayed,
    Jittery,
    Lossy,
    Reordering,
    Duplicating,
    RateLimited,
    Cut,
    CutOneWay,
    LaterFragmentsLost,
    MiddleboxForgets,
    MiddleboxResets,
}

impl WireKind {
    pub const ALL: [Self; 12] = [
        Self::Clean,
        Self::Delayed,
        Self::Jittery,
        Self::Lossy,
        Self::Reordering,
        Self::Duplicating,
        Self::RateLimited,
        Self::Cut,
        Self::CutOneWay,
        Self::LaterFragmentsLost,
        Self::MiddleboxForgets,
        Self::MiddleboxResets,
    ];
}

pub struct WirePlan {
    pub description: String,
    conditions: Conditions,
    middlebox: Option<Middlebox>,
    /// From when on nothing passes, and from which nodes.
    pub cut: Option<(Duration, Vec<usize>)>,
}

impl WirePlan {
    pub fn draw(kind: WireKind, rng: &mut StdRng) -> Self {
        let ms = Duration::from_millis;
        let delay = ms(match kind {
            WireKind::Clean => 0,
            WireKind::Delayed => rng.random_range(15..60),
            _ => rng.random_range(1..15),
        });
        let base = Conditions::default().delay(delay);
        let share = *[0.01, 0.05, 0.1, 0.25].choose(rng).expect("some shares");
        let (extra, idle) = (ms(rng.random_range(2..40)), ms(rng.random_range(600..900)));
        let rate = rng.random_range(5..30) * 1_000_000;
        let (conditions, detail) = match kind {
            WireKind::Jittery => (base.jitter(extra), format!("{extra:?}")),
            WireKind::Lossy => (base.loss(share), share.to_string()),
            WireKind::Reordering => (base.reorder(share, extra), format!("{share} by {extra:?}")),
            WireKind::Duplicating => (base.duplicate(share), share.to_string()),
            WireKind::RateLimited => (base.rate(rate, 60_000), format!("{rate} bit/s")),
            WireKind::LaterFragmentsLost => {
                (base.drop_if(|packet| packet.inner.later_fragment), String::new())
            }
            _ => (base, String::new()),
        };
        let toward = *[Toward::Client, Toward::Server, Toward::Both].choose(rng).expect("some ends");
        let middlebox = match kind {
            WireKind::MiddleboxForgets => Some(Middlebox::ForgetsIdle(idle)),
            WireKind::MiddleboxResets if rng.random_bool(0.7) => Some(Middlebox::ResetsIdle(idle, toward)),
            WireKind::MiddleboxResets => Some(Middlebox::ResetsFirstData(toward)),
            _ => None,
        };
        let moment = ms(rng.random_range(800..2600));
        let cut = match kind {
            WireKind::Cut => Some((moment, vec![0, 1])),
            WireKind::CutOneWay => Some((moment, vec![rng.random_range(0..2)])),
            _ => None,
        };
        let mut description =
            format!("{kind:?} {detail}").trim().to_owned() + &format!(", {delay:?} each way");
        description.extend(middlebox.as_ref().map(|middlebox| format!(", {middlebox:?}")));
        description
            .extend(cut.iter().flat_map(|(_, from)| from).map(|&node| format!(", cut from {}", NODES[node])));
        Self { description, conditions, middlebox, cut }
    }

    pub fn apply(&self, wire: &Wire) {
        wire.set(self.conditions.clone());
        wire.set_middlebox(self.middlebox);
    }
}

pub fn cut(wire: &Wire, from: &[usize]) -> Result<()> {
    from.iter()
        .try_for_each(|&node| wire.set_from_to(NODES[node], NODES[1 - node], Conditions::default().loss(1.0)))
}
