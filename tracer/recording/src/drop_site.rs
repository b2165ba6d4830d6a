//! What a `kfree_skb` means, judging by the kernel's function and reason. Not every one is a fault.

use crate::{DropReason, DropSite, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropClass {
    /// Healthy traffic causes it: a socket is done with the packet, or it was a sniffer's copy.
    Harmless,
    /// The packet was discarded.
    Discarded,
    /// The kernel does not say enough to tell.
    Unsure,
}

const HARMLESS_FUNCTIONS: &[&str] = &[
    "packet_",
    "tpacket_",
    "raw_",
    "rawv6_",
    "ping_rcv",
    "skb_queue_purge",
    "__skb_queue_purge",
    "skb_rbtree_purge",
    "sk_stream_kill_queues",
    "inet_sock_destruct",
    "udp_destruct",
    "skb_release_data",
    "kfree_skb_list",
];
/// These free packets for harmless reasons and for harmful ones, from one place.
const AMBIGUOUS_FUNCTIONS: &[&str] = &["tcp_v4_", "tcp_v6_", "icmp_rcv", "icmpv6_rcv"];

/// Of the reasons that a later kernel adds, TCP's are likely to be as routine as most of its others.
fn is_fault(reason: &str) -> bool {
    match DropReason::named(reason) {
        Some(known) => known.severity == Severity::Fault,
        None => !reason.starts_with("TCP_") && !reason.ends_with("CONSUMED"),
    }
}

impl DropSite {
    pub fn drop_class(&self) -> DropClass {
        let sniffed = self.function_in(&["packet_", "tpacket_", "raw_", "rawv6_"]);
        match self.reason() {
            _ if sniffed => DropClass::Harmless,
            Some(reason) if !is_fault(reason) => DropClass::Harmless,
            // A raw socket's ping is answered by its reader, and ICMP itself finds no socket for the reply.
            Some(_) if self.function_in(&["ping_rcv", "icmp_rcv", "icmpv6_rcv"]) => DropClass::Unsure,
            Some(_) => DropClass::Discarded,
            None if self.function.is_none() || self.function_in(AMBIGUOUS_FUNCTIONS) => DropClass::Unsure,
            None if self.function_in(HARMLESS_FUNCTIONS) || self.function_in(&["tcp_"]) => {
                DropClass::Harmless
            }
            None => DropClass::Discarded,
        }
    }

    /// The reason, unless it says nothing.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref().filter(|&reason| reason != "NOT_SPECIFIED")
    }

    /// What the reason means, if podpath knows it.
    pub fn explained(&self) -> Option<&'static DropReason> {
        DropReason::named(self.reason()?)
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
