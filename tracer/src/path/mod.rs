//! From events to packets to flows, joined across NAT, tunnels and nodes.

mod icmp;
mod packet;

use serde::Serialize;

pub use icmp::{Complaint, IcmpError};
pub use packet::{Body, Encapsulation, Packet, TcpFlags};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Request,
    Reply,
}
