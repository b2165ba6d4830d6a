//! Every drop reason from Linux 5.17, which began to give them, to 7.3, with the names that were since replaced.

use super::{DropReason, Severity};

const fn fault(name: &'static str, meaning: &'static str, advice: &'static str) -> DropReason {
    DropReason { name, meaning, severity: Severity::Fault, advice: Some(advice) }
}

const fn ignored(name: &'static str, meaning: &'static str) -> DropReason {
    DropReason { name, meaning, severity: Severity::Ignored, advice: Some(TCP_REWRITTEN) }
}

const fn harmless(name: &'static str, meaning: &'static str) -> DropReason {
    DropReason { name, meaning, severity: Severity::Harmless, advice: None }
}

const SENDER: &str =
    "Find out what builds or rewrites the packet: the sender, a tc or XDP program, or a device on the way.";
const OFFLOAD: &str =
    "Turn off the sender's checksum and segmentation offloads to rule them out, or update its NIC's driver.";
const READER: &str = "Find out why the program reads slowly, or give its socket a larger receive buffer.";
const MEMORY: &str = "Check the node's free memory, and the memory limit of the pod.";
const TCP_KEY: &str =
    "Give both ends the same key for each other's address, or none. NAT between them breaks the signature.";
const TCP_REWRITTEN: &str = "Look for a firewall, load balancer or NAT that rewrites the connection, or that gives two connections one port.";
const ROUTES: &str = "Check the routes and routing rules for that address.";
const NEIGHBOUR: &str = "Check that the next hop is up and answers ARP or neighbour solicitations.";
const QUEUE: &str = "Look at the device's queue and its limits, or send more slowly.";
const PROGRAM: &str = "Find out who owns the program or filter, and use that owner's tools to see why.";
const TC_FILTERS: &str = "Check the tc filters of the device.";
const DRIVER: &str = "Read the kernel's log for errors of that device, and update its driver.";
const TUNNEL: &str = "Compare the tunnel's settings on both nodes.";
const FRAGMENTS: &str = "Find where fragments are lost or delayed, or send packets that fit the path's MTU.";
const SAME_MAC: &str =
    "Look for two devices with one MAC address, as on cloned machines, or for a loop in the network.";
const PSP: &str = "Check that both ends of the connection have the same PSP settings.";

#[rustfmt::skip]
pub const REASONS: &[DropReason] = &[
    // Sockets.
    fault("NO_SOCKET", "no socket has its address and port",
        "Start the server, or send to the port that it listens on."),
    harmless("SOCKET_CLOSE", "its socket was closed before it was read"),
    fault("SOCKET_FILTER", "a BPF filter on the receiving socket or on its cgroup, or a security module, rejected it",
        PROGRAM),
    fault("TCP_FILTER", "a BPF filter on the receiving TCP socket or on its cgroup rejected it", PROGRAM),
    fault("SOCKET_RCVBUFF", "the receiving socket's buffer was full", READER),
    fault("SOCKET_BACKLOG", "too many packets waited while the program held the socket's lock", READER),
    fault("PROTO_MEM", "the socket was allowed no more memory for it", MEMORY),
    fault("PFMEMALLOC", "the node was so short of memory that the packet came from the emergency reserve, which is not for this socket",
        MEMORY),
    fault("NOMEM", "the kernel could not allocate memory for it", MEMORY),
    fault("SECURITY_HOOK", "a security module, such as SELinux, denied it", "Look for a denial in the audit log."),
    fault("BPF_CGROUP_EGRESS", "a BPF program on the sender's cgroup rejected it",
        "Check the cgroup's programs. systemd attaches one for IPAddressDeny=."),
    harmless("QUEUE_PURGE", "it was still in a queue when that was emptied"),
    harmless("PACKET_SOCK_ERROR", "a packet socket, such as a sniffer's, could not take its copy"),
    fault("SKB_UCOPY_FAULT", "its data could not be copied from the sending program's memory",
        "Check that the program keeps a zero-copy buffer until it is sent."),

    // TCP.
    fault("TCP_CSUM", "its TCP checksum is wrong", OFFLOAD),
    fault("TCP_LISTEN_OVERFLOW", "the server's accept queue was full",
        "Find out why the server does not accept connections."),
    fault("TCP_MINTTL", "its TTL is below the minimum that the socket accepts",
        "Raise the sender's TTL, or lower the socket's minimum. In BGP this is TTL security (GTSM), and both peers need it."),
    fault("TCP_AUTH_HDR", "its TCP signature option is malformed, or it has two", SENDER),
    fault("TCP_MD5NOTFOUND", "it has no TCP MD5 signature, and the socket requires one from this address", TCP_KEY),
    fault("TCP_MD5UNEXPECTED", "it has a TCP MD5 signature, and the socket has no key for this address", TCP_KEY),
    fault("TCP_MD5FAILURE", "its TCP MD5 signature does not match the socket's key", TCP_KEY),
    fault("TCP_AONOTFOUND", "it has no TCP-AO signature, and the socket requires one", TCP_KEY),
    fault("TCP_AOUNEXPECTED", "it has a TCP-AO signature, and the socket does not use TCP-AO", TCP_KEY),
    fault("TCP_AOKEYNOTFOUND", "its TCP-AO signature names a key that the socket does not have", TCP_KEY),
    fault("TCP_AOFAILURE", "its TCP-AO signature does not match the socket's key", TCP_KEY),
    ignored("TCP_RFC7323_PAWS", "its TCP timestamps do not fit those that the connection has seen (PAWS)"),
    ignored("TCP_RFC7323_TW_PAWS", "its TCP timestamp is older than that of an earlier connection on the same ports, now in TIME_WAIT (PAWS)"),
    ignored("TCP_RFC7323_TSECR", "it echoes a TCP timestamp that the server never sent"),
    harmless("TCP_RFC7323_PAWS_ACK", "it is an acknowledgement that a newer one overtook"),
    ignored("TCP_FLAGS", "its TCP flags make no sense in the connection's state"),
    ignored("TCP_INVALID_SYN", "it is a SYN for a connection that is already open"),
    ignored("TCP_INVALID_SEQUENCE", "its sequence number is outside the receive window"),
    ignored("TCP_INVALID_ACK_SEQUENCE", "it acknowledges something other than the handshake that the socket sent"),
    ignored("TCP_ACK_UNSENT_DATA", "it acknowledges data that was never sent"),
    ignored("TCP_TOO_OLD_ACK", "its acknowledgement number is far too old"),
    harmless("TCP_INVALID_END_SEQUENCE", "its data ends beyond the receive window"),
    harmless("TCP_OVERWINDOW", "its data begins beyond the receive window"),
    harmless("TCP_ZEROWINDOW", "the receive window was closed"),
    harmless("TCP_OLD_DATA", "its data had arrived before"),
    harmless("TCP_OLD_SEQUENCE", "it repeats an earlier segment, as a keep-alive does"),
    harmless("TCP_OLD_ACK", "a newer acknowledgement had arrived before it"),
    harmless("TCP_OFOMERGE", "its data already waited among the segments that came out of order"),
    harmless("TCP_OFO_DROP", "it came out of order, and its data has since arrived again"),
    harmless("TCP_OFO_QUEUE_PRUNE", "it came out of order, and gave way to earlier data, so the sender repeats it"),
    harmless("TCP_ABORT_ON_DATA", "the program had closed the connection, and wanted no more data"),
    harmless("TCP_RESET", "it is a reset that the socket did not act on"),
    harmless("TCP_CLOSE", "the connection was already closed"),
    harmless("TCP_FASTOPEN", "it does not complete the TCP Fast Open handshake that was under way"),

    // UDP and ICMP.
    fault("UDP_CSUM", "its UDP checksum is wrong", OFFLOAD),
    fault("ICMP_CSUM", "its ICMP checksum is wrong", OFFLOAD),
    fault("INVALID_PROTO", "the protocol does not allow such a message, as with a ping to a broadcast address", SENDER),
    fault("PKT_TOO_SMALL", "it is shorter than its headers say", SENDER),

    // IP and routing.
    fault("NETFILTER_DROP", "a netfilter rule, or connection tracking, dropped it",
        "Read the rules that saw it, with their counters."),
    fault("OTHERHOST", "its frame is addressed to another MAC address than the device's",
        "Check the sender's neighbour entry for this host."),
    fault("IP_CSUM", "its IP header's checksum is wrong", SENDER),
    fault("IP_INHDR", "its IP header is malformed, or its TTL ran out", SENDER),
    fault("IP_RPFILTER", "the return route to its source does not use the device that it arrived on", ROUTES),
    fault("IP_LOCAL_SOURCE", "it came from outside with one of the host's own addresses as its source",
        "Find out what else uses that address, or sends the host's packets back to it."),
    fault("IP_INVALID_SOURCE", "its source is a broadcast, multicast or zero address", SENDER),
    fault("IP_INVALID_DEST", "its destination is not an address that a host can have", SENDER),
    fault("IP_LOCALNET", "it has a loopback address, and did not arrive on the loopback device",
        "Find the NAT rule or the sender that uses that address."),
    fault("UNICAST_IN_L2_MULTICAST", "it is for one host, but came in a broadcast or multicast frame",
        "Correct the sender's neighbour entry, or turn off drop_unicast_in_l2_multicast on the device."),
    fault("IP_INADDRERRORS", "it is not for this host, which does not forward it",
        "Turn on forwarding, or correct the route that sent it here."),
    fault("IP_INNOROUTES", "there is no route to forward it by", ROUTES),
    fault("IP_OUTNOROUTES", "there is no route to send it by", ROUTES),
    fault("IP_NOPROTO", "nothing here handles its IP protocol",
        "Load that protocol's module, such as sctp, ipip or esp4, or use another protocol."),
    fault("UNHANDLED_PROTO", "nothing here handles its protocol, its VLAN or one of its options",
        "Check that the host has a device for the frame's VLAN, and that the protocol is enabled."),
    fault("PTYPE_ABSENT", "nothing here handles its frame's protocol",
        "Check that the host has a device for the frame's VLAN, and that the protocol is enabled."),
    fault("PKT_TOO_BIG", "it is larger than the next link's MTU, and may not be fragmented",
        "Lower the sender's MTU, or raise the link's."),
    fault("XFRM_POLICY", "an IPsec policy blocks it, or requires protection that it does not have",
        "Compare the IPsec policies and associations of both hosts."),
    fault("PSP_INPUT", "its PSP encryption is not what the socket requires", PSP),
    fault("PSP_OUTPUT", "it needs PSP encryption, and the device that it was routed to cannot provide that", PSP),
    fault("RECURSION_LIMIT", "it passed through too many nested devices, as when a tunnel is routed into itself",
        "Check that the route to the tunnel's far end does not use the tunnel."),
    harmless("DUP_FRAG", "this fragment had arrived before"),
    fault("FRAG_REASM_TIMEOUT", "the rest of its fragments did not arrive in time", FRAGMENTS),
    fault("FRAG_TOO_FAR", "too many other fragments from its sender arrived between its own (net.ipv4.ipfrag_max_dist)",
        FRAGMENTS),

    // IPv6.
    fault("IPV6DISABLED", "IPv6 is turned off on the device", "Set disable_ipv6 to 0 for the device, or use IPv4."),
    fault("IPV6_BAD_EXTHDR", "one of its IPv6 extension headers is malformed", SENDER),
    fault("IPV6_TOO_MANY_EXTHDRS", "it has more IPv6 extension headers than the kernel accepts", SENDER),
    fault("IPV6_NDISC_FRAG", "it is a neighbour discovery message in fragments", SENDER),
    fault("IPV6_NDISC_HOP_LIMIT", "it is a neighbour discovery message that has passed a router", SENDER),
    fault("IPV6_NDISC_BAD_CODE", "it is a neighbour discovery message with an unknown code", SENDER),
    fault("IPV6_NDISC_BAD_OPTIONS", "it is a neighbour discovery message with malformed options", SENDER),
    harmless("IPV6_NDISC_NS_OTHERHOST", "it is a neighbour solicitation for another host"),

    // Neighbours.
    fault("NEIGH_CREATEFAIL", "there was no room for the next hop in the neighbour table",
        "Raise the neighbour table's gc_thresh3."),
    fault("NEIGH_FAILED", "the next hop did not answer when asked for its MAC address", NEIGHBOUR),
    fault("NEIGH_QUEUEFULL", "too many packets waited for the next hop's MAC address", NEIGHBOUR),
    fault("NEIGH_DEAD", "the next hop's neighbour entry was being deleted", NEIGHBOUR),
    fault("NEIGH_HH_FILLFAIL", "the device could not build a link-layer header for the next hop", DRIVER),

    // tc and XDP.
    fault("XDP", "an XDP program dropped it", PROGRAM),
    fault("TC_INGRESS", "a tc filter or program dropped it on its way in", PROGRAM),
    fault("TC_EGRESS", "a tc filter or program dropped it on its way out", PROGRAM),
    fault("TC_ERROR", "a tc filter failed on it", TC_FILTERS),
    fault("TC_COOKIE_ERROR", "tc could not go on from the action where the NIC's offload left off", TC_FILTERS),
    fault("TC_CHAIN_NOTFOUND", "a tc action sent it to a chain that does not exist", TC_FILTERS),
    fault("TC_RECLASSIFY_LOOP", "tc's filters classify it again and again, in a loop", TC_FILTERS),

    // Queues. Newer kernels number the qdiscs' reasons apart, under the names that begin with QDISC_DROP_.
    fault("QDISC_DROP", "the device's queue did not take it", QUEUE),
    fault("QDISC_DROP_GENERIC", "the device's queue did not take it", QUEUE),
    fault("QDISC_BURST_DROP", "too many packets waited at once to enter the device's queue", QUEUE),
    fault("QDISC_OVERLIMIT", "the device's queue was full", QUEUE),
    fault("QDISC_DROP_OVERLIMIT", "the device's queue was full", QUEUE),
    fault("QDISC_CONGESTED", "packets waited too long in the device's queue, which drops some to slow the senders",
        QUEUE),
    fault("QDISC_DROP_CONGESTED", "packets waited too long in the device's queue, which drops some to slow the senders",
        QUEUE),
    fault("QDISC_DROP_MAXFLOWS", "the device's queue had no room for another flow", QUEUE),
    fault("CAKE_FLOOD", "its flow kept the device's queue full, and did not slow down", QUEUE),
    fault("QDISC_DROP_FLOOD_PROTECTION", "its flow kept the device's queue full, and did not slow down", QUEUE),
    fault("FQ_BAND_LIMIT", "the device's queue was full for packets of its priority", QUEUE),
    fault("QDISC_DROP_BAND_LIMIT", "the device's queue was full for packets of its priority", QUEUE),
    fault("FQ_FLOW_LIMIT", "its flow had used up its share of the device's queue", QUEUE),
    fault("QDISC_DROP_FLOW_LIMIT", "its flow had used up its share of the device's queue", QUEUE),
    fault("FQ_HORIZON_LIMIT", "its time to be sent lay too far ahead, as under a low rate limit", QUEUE),
    fault("QDISC_DROP_HORIZON_LIMIT", "its time to be sent lay too far ahead, as under a low rate limit", QUEUE),
    fault("DUALPI2_STEP_DROP", "it waited too long in the device's low-latency queue, and cannot be marked with ECN",
        QUEUE),
    fault("QDISC_DROP_L4S_STEP_NON_ECN", "it waited too long in the device's low-latency queue, and cannot be marked with ECN",
        QUEUE),
    fault("CPU_BACKLOG", "the CPU's queue of received packets was full",
        "Raise net.core.netdev_max_backlog, or spread the traffic over more CPUs."),
    fault("MACVLAN_BROADCAST_BACKLOG", "the macvlan device's queue of broadcasts was full",
        "Raise the device's bcqueuelen."),
    fault("IPVLAN_MULTICAST_BACKLOG", "the ipvlan device's queue of multicasts was full",
        "Find out what sends so many multicasts."),
    fault("FULL_RING", "the device's ring was full, as when the program behind a TUN or TAP device reads too slowly",
        "Find out why that program is slow, or raise the device's txqueuelen."),

    // Devices.
    fault("DEV_READY", "the device was down, or had no program or peer attached",
        "Bring the device up, and check what should be attached to it."),
    fault("DEV_HDR", "the header that its driver expects, such as virtio's, is invalid", DRIVER),
    fault("HDR_TRUNC", "it ends in the middle of a header", SENDER),
    fault("SKB_CSUM", "the kernel could not fill in its checksum", OFFLOAD),
    fault("SKB_GSO_SEG", "the kernel could not split the offloaded packet into segments", OFFLOAD),
    fault("SKB_BAD_GSO", "its segmentation offload settings do not fit its headers", OFFLOAD),
    fault("SKB_RX_HEADROOM", "so many headers had been stripped from it that the kernel cannot address the rest",
        "Look for tunnels that are nested in a loop."),
    fault("TAP_FILTER", "a BPF filter on the TUN or TAP device rejected it", PROGRAM),
    fault("TAP_TXFILTER", "the TAP device does not accept its destination MAC address",
        "Check the MAC address of the guest or program behind the device."),

    // Tunnels and bridges.
    fault("VXLAN_INVALID_HDR", "its VXLAN header has flags that the device does not accept",
        "Use the same VXLAN extensions, such as GBP, on both nodes."),
    fault("VXLAN_VNI_NOT_FOUND", "no VXLAN device here has its VNI", TUNNEL),
    fault("VXLAN_ENTRY_EXISTS", "a static FDB entry has its source MAC address behind another node", SAME_MAC),
    fault("VXLAN_NO_REMOTE", "the tunnel has no FDB entry for its destination MAC address", TUNNEL),
    fault("NO_TX_TARGET", "the tunnel or bridge had nowhere to send its frame",
        "Check the device's FDB, and the state of a bridge's ports."),
    fault("TUNNEL_TXINFO", "the tunnel is in external mode, and no route or program gave it a destination",
        "Check the route or the BPF program that sends packets to this device."),
    fault("IP_TUNNEL_ECN", "its tunnel header is marked as congested, and the packet inside does not use ECN",
        "Look for a device between the nodes that rewrites the TOS byte."),
    fault("LOCAL_MAC", "its source MAC address is the receiving device's own", SAME_MAC),
    fault("MAC_INVALID_SOURCE", "its source MAC address is zero or multicast", SENDER),
    fault("MAC_IEEE_MAC_CONTROL", "its frame is addressed to the MAC address of pause frames, which no bridge forwards",
        SENDER),
    fault("BRIDGE_INGRESS_STP_STATE", "the bridge port that it arrived on is not forwarding",
        "Check the port's spanning tree state."),

    // No IP packet gets these.
    harmless("ARP_PVLAN_DISABLE", "it is an ARP request that the host does not answer for others"),
    harmless("UNIX_DISCONNECT", "the peer of its Unix socket was gone"),
    harmless("UNIX_SKIP_OOB", "it is out-of-band data on a Unix socket that nobody asked for"),
    harmless("CAN_RX_INVALID_FRAME", "it is a malformed CAN frame"),
    harmless("CANFD_RX_INVALID_FRAME", "it is a malformed CAN FD frame"),
    harmless("CANXL_RX_INVALID_FRAME", "it is a malformed CAN XL frame"),
];
