//! The causes that a verdict can name. `policy` tells which of them a rule stands for, and `diagnose` finds the rest.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NetworkPolicy,
    Firewall,
    NoEndpoints,
    NoRoute,
    ForwardingDisabled,
    RpFilter,
    Ttl,
    Neighbour,
    Checksum,
    Tunnel,
    Underlay,
    Mtu,
    ConntrackInvalid,
    ConntrackFull,
    ConntrackStale,
    ConntrackClash,
    NoListener,
    ListenOverflow,
    Application,
    Other,
    /// Something between the nodes reset a connection, or forgot it.
    Middlebox,
    /// Some packets on a path are lost, and others like them arrive.
    PacketLoss,
    DuplicateAddress,
    /// A node's route covers addresses that belong to other nodes or their pods.
    Overlap,
    /// kube-proxy's rules on a node are missing or out of date.
    ServiceRules,
    /// Rules that their program left behind when it changed its backend.
    LeftoverRules,
    /// A device's queue was full, or held packets for long.
    Queue,
    /// The receiving socket had no room or no memory for the packet.
    SocketBuffer,
    /// The receiving socket takes only certain packets: by a BPF filter, a minimum TTL or a TCP signature.
    SocketFilter,
    /// TCP rejected a segment for its timestamps (PAWS).
    TcpTimestamp,
    /// The packet has an address that none from outside may have, such as the host's own as its source.
    Martian,
    Ipsec,
    Bridge,
    /// A request left the cluster with a pod's address.
    NotMasqueraded,
    /// A rule exempted the packet from connection tracking, so NAT skipped it.
    Untracked,
    /// This and the next three come only from a check's own client, and from `doctor`.
    Certificate,
    /// The server answered with a 5xx, or with another status than the expected one.
    HttpStatus,
    /// The client's resolver does not answer, or does not know the name.
    Dns,
    /// A connection to a load balancer reached no node.
    LoadBalancer,
    /// Only for a degraded flow: the round trip is long.
    Latency,
    /// Only for a degraded flow: the receiver had no room for more data.
    ReceiveWindow,
}
