//! `socket_buffer`: the packet reached its socket, which had no room or no memory for it.

use std::net::SocketAddr;

use crate::diagnose::Cause;
use crate::diagnose::case::Case;
use crate::path::Direction;
use crate::{Command, Finding, Fix, prose};
use podpath_recording::{Proto, Snapshot, Time, UdpSocket};

/// Where a datagram is put into its socket.
pub const UDP_ENQUEUE: &[&str] =
    &["udp_queue_rcv", "__udp_queue_rcv", "udpv6_queue_rcv", "__udpv6_queue_rcv"];
const BUFFER_ERRORS: [&str; 2] = ["UdpRcvbufErrors", "Udp6RcvbufErrors"];
const MEMORY_ERRORS: [&str; 4] = ["UdpMemErrors", "Udp6MemErrors", "TcpExtTCPRcvQDrop", "TcpExtTCPOFODrop"];
const BACKLOG_DROPS: [&str; 1] = ["TcpExtTCPBacklogDrop"];
const NOT_THE_NETWORK: &str = "The packet arrived, so the network is not at fault.";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    case.site.filter(|_| case.is_at_socket())?;
    full_buffer(case).or_else(|| no_memory(case)).or_else(|| full_backlog(case))
}

fn full_buffer(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_and_counted(&["SOCKET_RCVBUFF"], UDP_ENQUEUE, &BUFFER_ERRORS)?;
    let socket = udp_socket(case);
    let is_named = case.site?.reason().is_some();
    if !is_named && (case.last.packet.tuple.proto != Proto::UDP || is_spared(case)) {
        return None;
    }
    let reader = reader(case);
    let what = format!("the {reader} reads too slowly, and its socket's receive buffer is full");
    let size = socket.and_then(|socket| socket.receive_buffer);
    let advice = format!(
        "Find out why the {reader} is slow, such as a CPU limit, or send less. {}",
        larger_buffer(case, size)
    );
    Some(
        Finding::new(Cause::SocketBuffer, evidence, what)
            .noting(drop_count(case, socket))
            .noting(
                size.map(|size| format!("Its receive buffer holds {} bytes.", prose::number(size.into()))),
            )
            .because(NOT_THE_NETWORK)
            .fix(Fix::advice(advice).with_command(case.location(), show_socket(case))),
    )
}

fn drop_count(case: &Case<'_>, socket: Option<&UdpSocket>) -> Option<String> {
    if let Some(socket) = socket {
        let drops = prose::counted(socket.drops.into(), "datagram");
        return Some(format!(
            "The socket on port {} has dropped {drops} since it was opened.",
            socket.address.port()
        ));
    }
    let last = case.node.full_before(case.last.event.netns, Time(u64::MAX))?;
    let counted = BUFFER_ERRORS.iter().filter_map(|&name| Some((name, *last.counters.get(name)?)));
    let (name, count) = counted.max_by_key(|&(_, count)| count)?;
    let owner = if case.in_pod() { "pod" } else { "node" };
    Some(format!(
        "The {owner}'s sockets have dropped {} for that reason in all ({name}).",
        prose::counted(count, "datagram")
    ))
}

/// The kernel doubles what a program asks for, after capping it at `rmem_max`.
fn larger_buffer(case: &Case<'_>, size: Option<u32>) -> String {
    let setting = |name| node_state(case)?.sysctl(name).or_else(|| case.full_states().next()?.sysctl(name));
    let (size, max) = (size.map(i64::from), setting("net.core.rmem_max"));
    let raise = match (size, max) {
        (Some(size), Some(max)) if size == 2 * max => {
            format!(
                "net.core.rmem_max caps it, so raise that above {max} on {}, and restart the program",
                case.node.name
            )
        }
        (Some(_), _) if size == setting("net.core.rmem_default") => {
            format!(
                "set SO_RCVBUF in the program, or raise net.core.rmem_default on {} and restart it",
                case.node.name
            )
        }
        (_, Some(max)) => {
            format!("raise SO_RCVBUF in the program, which net.core.rmem_max allows up to {max}")
        }
        (_, None) => {
            "raise SO_RCVBUF in the program, and net.core.rmem_max on the node if that caps it".to_owned()
        }
    };
    format!("A larger buffer helps with bursts: {raise}.")
}

fn no_memory(case: &Case<'_>) -> Option<Finding> {
    let proto = case.last.packet.tuple.proto;
    let exhausted = exhausted_limit(case, proto);
    // Before Linux 5.11 no counter tells it.
    let evidence =
        (case.dropped_and_counted(&["PROTO_MEM"], UDP_ENQUEUE, &MEMORY_ERRORS[..2])).or_else(|| {
            case.dropped_by(&[], UDP_ENQUEUE).filter(|_| exhausted.is_some() && proto == Proto::UDP)
        })?;
    let name = proto.to_string().to_uppercase();
    let finding = |what: String| {
        Finding::new(Cause::SocketBuffer, evidence, what)
            .noting(case.risen_counters(&MEMORY_ERRORS))
            .because(NOT_THE_NETWORK)
    };
    let Some((used, limit)) = exhausted else {
        let own_buffer = if proto == Proto::TCP {
            ", and that the program does not shrink its receive buffer"
        } else {
            ""
        };
        return Some(finding(format!("the {name} socket was allowed no more memory")).fix(
            Fix::advice(format!(
                "Check the memory limit of the {}'s pod, to which its sockets are charged{own_buffer}. net.ipv4.{proto}_mem limits all of the node's {name} sockets together.",
                reader(case)
            ))
            .with_command(case.location(), show_socket(case)),
        ));
    };
    Some(
        finding(format!("the node's {name} sockets have used up their memory"))
            .because(format!("They hold {used} pages, and net.ipv4.{proto}_mem allows {limit}."))
            .fix_advice(format!(
                "Find the pod whose sockets hold that memory because it does not read them, or raise net.ipv4.{proto}_mem on {}.",
                case.node.name
            )),
    )
}

/// The pages in use and their limit, if that is as good as reached. The count moves, and is read a little later.
fn exhausted_limit(case: &Case<'_>, proto: Proto) -> Option<(u64, u64)> {
    let state = node_state(case)?;
    let used = *state.counters.get(&format!("sockstat.{}.mem", proto.to_string().to_uppercase()))?;
    let limit: u64 =
        state.sysctls.get(&format!("net.ipv4.{proto}_mem"))?.split_whitespace().nth(2)?.parse().ok()?;
    (used >= limit - limit / 10).then_some((used, limit))
}

fn full_backlog(case: &Case<'_>) -> Option<Finding> {
    let evidence =
        case.dropped_and_counted(&["SOCKET_BACKLOG"], &["tcp_v4_rcv", "tcp_v6_rcv"], &BACKLOG_DROPS)?;
    // Only an open connection has a backlog.
    case.last.packet.ack()?;
    let reader = reader(case);
    let what = format!("the {reader} held its socket's lock for so long that the socket's backlog was full");
    Some(
        Finding::new(Cause::SocketBuffer, evidence, what)
            .noting(case.risen_counters(&BACKLOG_DROPS))
            .because(NOT_THE_NETWORK)
            .fix_advice(format!(
                "Find out what stalls the {reader} in the middle of a call, such as a CPU limit or a page fault. The backlog grows with the socket's buffers."
            )),
    )
}

fn reader(case: &Case<'_>) -> &'static str {
    if case.direction == Direction::Request { "server" } else { "client" }
}

/// The limits on memory are the machine's, and a pod's namespace may not show them.
fn node_state<'a>(case: &Case<'a>) -> Option<&'a Snapshot> {
    case.node.full_near(case.node.netns, case.last.event.time).map(AsRef::as_ref)
}

/// The datagram's socket, as it was last seen to have drops. Of several that share the port, the one with the most.
pub fn udp_socket<'a>(case: &Case<'a>) -> Option<&'a UdpSocket> {
    let tuple = Some(case.last.packet.tuple).filter(|tuple| tuple.proto == Proto::UDP)?;
    let takes =
        |own: SocketAddr| own.port() == tuple.dport && (own.ip().is_unspecified() || own.ip() == tuple.dst);
    let last = case.node.full_before(case.last.event.netns, Time(u64::MAX)).map(AsRef::as_ref);
    let sockets = case.full_states().chain(last).flat_map(|state| &state.udp_sockets);
    sockets.filter(|socket| takes(socket.address)).max_by_key(|socket| socket.drops)
}

/// Whether the sockets were read afterwards, and only others than this one had drops.
fn is_spared(case: &Case<'_>) -> bool {
    let others_drop = case.before_and_after().1.is_some_and(|state| !state.udp_sockets.is_empty());
    others_drop && udp_socket(case).is_none()
}

/// Shows the socket's buffers, drops and process.
pub fn show_socket(case: &Case<'_>) -> Command {
    let tuple = case.last.packet.tuple;
    let options = match tuple.proto {
        Proto::TCP => "-tanpm",
        Proto::UDP => "-uanpm",
        _ => return Command::new(["ss", "-anpm"]),
    };
    Command::new(["ss", options, "sport", "=", &format!(":{}", tuple.dport)])
}
