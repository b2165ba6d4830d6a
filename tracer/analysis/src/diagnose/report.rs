//! The result of a diagnosis, with every name resolved: all that `render` needs.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use super::{PathReport, Timing, Verdict};
use crate::path::Direction;
use podpath_recording::{Hook, Tuple, Vni};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub nodes: Vec<NodeReport>,
    pub flows: Vec<FlowReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathReport>,
    /// What limits the report as a whole, such as a file cut short.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Context that does not put the verdicts in doubt, such as what a check did not test.
    #[serde(skip)]
    pub notes: Vec<String>,
    /// What a change to the policies would do to the flows, where one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<Vec<crate::policy::reach::Reply>>,
    /// What changed since the run of `--baseline`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<super::check::Baseline>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NodeReport {
    pub name: String,
    pub kernel: String,
    pub lost_events: u64,
    /// The trace's filter, in words.
    pub watched: String,
    /// It is a pcap or pcapng file, and no trace.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub capture: bool,
}

impl NodeReport {
    /// A capture need not say how many packets it missed.
    pub fn known_lost_events(&self) -> Option<u64> {
        Some(self.lost_events).filter(|&lost| lost > 0 || !self.capture)
    }
}

/// One connection, named by the addresses that its client used.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FlowReport {
    pub proto: String,
    pub src: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sport: Option<u16>,
    pub dst: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dport: Option<u16>,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    pub client: Party,
    /// Who got the request, or should have: for a Service, the backend.
    pub server: Party,
    /// `namespace/name`, where `dst` is known to be a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    pub verdict: Verdict,
    pub timing: Timing,
    /// The path of one request and then of one reply, in order of cause. Where a packet failed, it is that one.
    pub hops: Vec<HopReport>,
    /// Every tuple that the flow's requests had, the client's first.
    #[serde(skip)]
    pub tuples: Vec<Tuple>,
    #[serde(skip)]
    pub headers: super::HeaderFields,
    /// False while a live trace will judge the flow again at its end.
    #[serde(skip)]
    pub is_final: bool,
}

/// One end of a flow.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Party {
    pub address: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// `namespace/name`, from the Kubernetes objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// It is known to be in the node's own network namespace.
    pub host_network: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HopReport {
    pub node: String,
    /// Inside a pod's namespace: the pod's name, or else its address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    pub event: HopEvent,
    pub direction: Direction,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    /// What kind of packet, as in `SYN`, `1400 bytes` or `ICMP port unreachable`.
    pub packet: String,
    /// The packet's addresses at this hop, with the port where it has one.
    pub src: String,
    pub dst: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<HopTunnel>,
    /// How often this packet passed here, retransmissions included.
    pub count: u32,
    /// Since the hop before it, if that was on the same node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HopEvent {
    In,
    Out,
    /// A capture has it, and does not say whether it came in or went out.
    Seen,
    Drop,
    /// The packet entered a netfilter hook.
    Hook,
    HookAccept,
    HookDrop,
    HookStolen,
}

impl HopEvent {
    /// Whether the packet passed a device.
    pub fn is_move(self) -> bool {
        matches!(self, Self::In | Self::Out | Self::Seen)
    }
}

/// The outer headers of a packet that was inside a tunnel at this hop.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct HopTunnel {
    /// `vxlan` or `ipip`.
    pub kind: &'static str,
    pub src: IpAddr,
    pub dst: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vni: Option<Vni>,
}
