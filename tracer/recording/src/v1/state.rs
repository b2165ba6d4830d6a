//! The state that explains a drop at a socket, a queue, a bridge or an IPsec policy. Snapshots store these types as
//! [additions](super::additions), so a new field needs a default.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Proto;
use crate::{IfIndex, Mark};

/// A UDP socket that has dropped datagrams since it was opened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UdpSocket {
    pub address: SocketAddr,
    pub drops: u32,
    /// Bytes that wait to be read, with the kernel's overhead for each datagram.
    pub queued: u32,
    /// The limit of `queued`. Only sock_diag tells it.
    pub receive_buffer: Option<u32>,
}

/// A qdisc that can hold packets, or a class of an HTB qdisc.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub device: IfIndex,
    /// As in `tbf` or `fq_codel`.
    pub kind: String,
    pub handle: u32,
    /// Absent for a device's root.
    pub parent: Option<u32>,
    /// The most bytes a second that TBF or an HTB class sends.
    pub rate: Option<u64>,
    /// TBF: the bucket's size, and so the largest packet that it can send.
    pub burst: Option<u64>,
    /// TBF: how many bytes may wait.
    pub limit: Option<u32>,
    pub drops: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BridgePort {
    pub device: IfIndex,
    pub state: PortState,
    /// A frame may leave by this port after it came in by it.
    pub hairpin: bool,
    /// No frame passes between two isolated ports.
    pub isolated: bool,
}

/// The states of the spanning tree protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortState {
    Disabled,
    Listening,
    Learning,
    Forwarding,
    Blocking,
}

/// An xfrm policy: which packets it selects, and what protection they need.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpsecPolicy {
    pub index: u32,
    pub direction: IpsecDirection,
    /// The lowest number wins.
    pub priority: u32,
    pub from: IpNet,
    pub to: IpNet,
    pub proto: Option<Proto>,
    pub sport: Option<u16>,
    pub dport: Option<u16>,
    /// The value and its mask.
    pub mark: Option<(Mark, Mark)>,
    /// It has a selector that is not kept here, such as a device or a range of ports.
    pub partial: bool,
    pub blocks: bool,
    /// The templates that are not optional.
    pub requires: Vec<IpsecAssociation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IpsecDirection {
    In,
    Out,
    Fwd,
}

/// What identifies a security association, or what a policy's template asks of one. It has no key and no algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IpsecAssociation {
    /// The IP protocol's number: 50 for ESP.
    pub proto: u8,
    /// Unspecified in a template for transport mode.
    pub src: IpAddr,
    pub dst: IpAddr,
    /// In a template, 0 stands for any.
    pub reqid: u32,
    pub is_tunnel: bool,
}
