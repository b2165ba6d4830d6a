//! What replay is asked: one packet, as it entered one namespace. Whatever is `None` is not known, and a rule
//! that depends on it can go either way.

use std::net::SocketAddr;

use super::op::ct_status;
use podpath_recording::{Conntrack, CtState, Event, Hook, Mark, Snapshot, Tuple};

use crate::RuleRef;

#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// Before this namespace's NAT.
    pub tuple: Tuple,
    /// False where the tuple's source port is only a placeholder.
    pub sport_known: bool,
    pub dport_known: bool,
    /// The header's flag byte: FIN 1, SYN 2, RST 4, PSH 8, ACK 16.
    pub tcp_flags: Option<u8>,
    /// The type and the code.
    pub icmp: Option<(u8, u8)>,
    /// From the IP header on.
    pub length: Option<u32>,
    /// On entry: replay itself takes one off a forwarded packet.
    pub ttl: Option<u8>,
    pub tos: Option<u8>,
    /// It is no fragment, and has no IPv6 extension header.
    pub ordinary: bool,
    pub mark: Option<Mark>,
    pub way: Way,
    /// The device on which it arrived.
    pub input: Option<&'a str>,
    /// The device that it leaves by, after NAT. Where absent, the routes of `host` decide.
    pub output: Option<&'a str>,
    pub tracking: Tracking,
    /// The namespace's links, addresses and routes, for `addrtype`, `fib`, `rpfilter`, `physdev` and routing.
    pub host: Option<&'a Snapshot>,
    /// Where `host` has no routes, assume that the return route uses `input`.
    pub symmetric: bool,
    /// The packet is known to have passed every hook before this one, and replay ends with it.
    pub hook: Option<Hook>,
    /// Rules that are passed over, to learn what they change.
    pub without: &'a [RuleRef],
}

impl Query<'_> {
    /// An ordinary, unmarked packet that opens a connection, of which nothing else is known.
    pub fn new(tuple: Tuple, way: Way) -> Self {
        Self {
            tuple,
            sport_known: true,
            dport_known: true,
            tcp_flags: None,
            icmp: None,
            length: None,
            ttl: None,
            tos: None,
            ordinary: true,
            mark: Some(Mark(0)),
            way,
            input: None,
            output: None,
            tracking: Tracking::State(CtState::New),
            host: None,
            symmetric: false,
            hook: None,
            without: &[],
        }
    }
}

/// Which hooks the packet passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// PREROUTING and INPUT, unless DNAT gives it an address that is not the node's.
    ToNode,
    /// PREROUTING, FORWARD and POSTROUTING, unless it is redirected to the node.
    Forwarded,
    /// PREROUTING, and then the routes decide.
    Received,
    /// OUTPUT and POSTROUTING; where its device is `lo`, also PREROUTING and INPUT.
    FromNode,
    /// From the node to itself: `FromNode` by `lo`.
    Loopback,
}

/// What connection tracking makes of the packet, unless a rule exempts it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// The recorded entry. Its tuples decide NAT, and so settle a Service's choice of backend.
    Entry(Conntrack),
    /// Only the state is known, and NAT is what the rules do to a first packet.
    State(CtState),
    Invalid,
    Untracked,
    Unknown,
}

impl Tracking {
    /// A connection's first packet, for which destination NAT chooses this backend.
    pub fn to_backend(original: Tuple, backend: SocketAddr) -> Self {
        let reply = Tuple { dst: backend.ip(), dport: backend.port(), ..original }.reversed();
        let status = ct_status::DNAT_DONE;
        Self::Entry(Conntrack { state: CtState::New, is_reply: false, status, original, reply })
    }

    /// A later packet of the connection whose first one came as `original` and went on as `translated`.
    pub fn established(original: Tuple, translated: Tuple, is_reply: bool) -> Self {
        let mut status =
            ct_status::SEEN_REPLY | ct_status::CONFIRMED | ct_status::SNAT_DONE | ct_status::DNAT_DONE;
        if original.source() != translated.source() {
            status |= ct_status::SNAT;
        }
        if original.destination() != translated.destination() {
            status |= ct_status::DNAT;
        }
        Self::Entry(Conntrack {
            state: CtState::Established,
            is_reply,
            status,
            original,
            reply: translated.reversed(),
        })
    }

    /// From a drop or transmit event. No entry reads as `Invalid`, which is also what a rule sees before
    /// connection tracking has run.
    pub fn of(event: &Event) -> Self {
        match event.conntrack {
            Some(entry) => Self::Entry(entry),
            None if event.untracked => Self::Untracked,
            None => Self::Invalid,
        }
    }
}
