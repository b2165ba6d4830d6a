//! What a `kfree_skb` means, going by the kernel's function and reason. A freed skb is not yet a fault.

use crate::recording::DropSite;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// Healthy traffic causes it: a socket is done with the packet, or it was a sniffer's copy.
    None,
    /// The packet was discarded.
    Discarded,
    /// The kernel does not say enough to tell.
    Unsure,
}

const HARMLESS_REASONS: &[&str] = &["QUEUE_PURGE", "SOCKET_CLOSE", "CONSUMED", "DUP_FRAG"];
const HARMFUL_TCP_REASONS: &[&str] = &[
    "TCP_CSUM",
    "TCP_LISTEN_OVERFLOW",
    "TCP_MINTTL",
    "TCP_MD5NOTFOUND",
    "TCP_MD5UNEXPECTED",
    "TCP_MD5FAILURE",
];
const HARMLESS_FUNCTIONS: &[&str] = &[
    "packet_",
    "tpacket_",
    "raw_",
    "rawv6_",
    "ping_rcv",
    "skb_queue_purge",
    "__skb_queue_purge",
    "sk_stream_kill_queues",
    "inet_sock_destruct",
    "udp_destruct",
    "skb_release_data",
    "kfree_skb_list",
];
/// These free packets for harmless reasons and for harmful ones, from one place.
const AMBIGUOUS_FUNCTIONS: &[&str] = &["tcp_v4_", "tcp_v6_", "icmp_rcv", "icmpv6_rcv"];

impl DropSite {
    pub fn harm(&self) -> Harm {
        let sniffed = self.function_in(&["packet_", "tpacket_", "raw_", "rawv6_"]);
        match self.reason() {
            _ if sniffed => Harm::None,
            Some(reason) if HARMLESS_REASONS.contains(&reason) => Harm::None,
            Some(reason) if reason.starts_with("TCP_") && !HARMFUL_TCP_REASONS.contains(&reason) => {
                Harm::None
            }
            // A raw socket's ping is answered by its reader, and ICMP itself finds no socket for the reply.
            Some(_) if self.function_in(&["ping_rcv", "icmp_rcv", "icmpv6_rcv"]) => Harm::Unsure,
            Some(_) => Harm::Discarded,
            None if self.function.is_none() || self.function_in(AMBIGUOUS_FUNCTIONS) => Harm::Unsure,
            None if self.function_in(HARMLESS_FUNCTIONS) || self.function_in(&["tcp_"]) => Harm::None,
            None => Harm::Discarded,
        }
    }

    /// The reason, unless it says nothing.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref().filter(|&reason| reason != "NOT_SPECIFIED")
    }

    /// Whether the function's name starts with one of these.
    pub fn function_in(&self, prefixes: &[&str]) -> bool {
        self.function
            .as_deref()
            .is_some_and(|function| prefixes.iter().any(|prefix| function.starts_with(prefix)))
    }

    /// The kernel gave neither a function nor a reason.
    pub fn is_unnamed(&self) -> bool {
        self.function.is_none() && self.reason().is_none()
    }
}
