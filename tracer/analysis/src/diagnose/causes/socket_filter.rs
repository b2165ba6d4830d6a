//! `socket_filter`: the socket takes only certain packets, by a BPF filter, a minimum TTL or a TCP signature.

use super::other;
use super::socket_buffer::{UDP_ENQUEUE, show_socket, udp_socket};
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::{Finding, Fix};
use podpath_recording::{DropReason, Proto};

const TCP_RECEIVE: &[&str] = &["tcp_v4_rcv", "tcp_v6_rcv"];
/// Each of TCP's checks, and its counter.
const TCP_CHECKS: [(&str, &[&str]); 9] = [
    ("TCP_MINTTL", &["TcpExtTCPMinTTLDrop"]),
    ("TCP_MD5NOTFOUND", &["TcpExtTCPMD5NotFound"]),
    ("TCP_MD5UNEXPECTED", &["TcpExtTCPMD5Unexpected"]),
    ("TCP_MD5FAILURE", &["TcpExtTCPMD5Failure"]),
    // Every kernel that has these gives reasons.
    ("TCP_AONOTFOUND", &[]),
    ("TCP_AOUNEXPECTED", &[]),
    ("TCP_AOKEYNOTFOUND", &[]),
    ("TCP_AOFAILURE", &[]),
    ("TCP_AUTH_HDR", &[]),
];

pub fn find(case: &Case<'_>) -> Option<Finding> {
    case.site.filter(|_| case.is_at_socket())?;
    let finding = failed_tcp_check(case).or_else(|| bpf_filter(case))?;
    Some(finding.because("The packet reached its socket, so no route or firewall rule stopped it."))
}

fn failed_tcp_check(case: &Case<'_>) -> Option<Finding> {
    let (packet, first) = (&case.last.packet, &case.trail.first().packet);
    let (name, counters, evidence) =
        TCP_CHECKS.iter().filter(|_| packet.tuple.proto == Proto::TCP).find_map(|&(name, counters)| {
            Some((name, counters, case.dropped_and_counted(&[name], TCP_RECEIVE, counters)?))
        })?;
    let fact = match name {
        "TCP_MINTTL" => {
            format!("It was first seen with a TTL of {}, and arrived with {}.", first.ttl, packet.ttl)
        }
        _ if (first.tuple.src, first.tuple.dst) != (packet.tuple.src, packet.tuple.dst) => format!(
            "NAT changed its addresses from {} → {} to {} → {}, and a signature covers them.",
            first.tuple.src, first.tuple.dst, packet.tuple.src, packet.tuple.dst
        ),
        _ => format!(
            "The socket looks its key up by the peer's address, {}. In BGP, the key is the session's password.",
            packet.tuple.src
        ),
    };
    let finding = other::by_reason(Cause::SocketFilter, evidence, DropReason::named(name)?);
    Some(finding.because(fact).noting(case.risen_counters(counters)))
}

fn bpf_filter(case: &Case<'_>) -> Option<Finding> {
    let mut evidence = case.dropped_by(&["SOCKET_FILTER", "TCP_FILTER"], UDP_ENQUEUE)?;
    // The other causes of a drop at a UDP socket have counters of their own, and were ruled out before.
    if case.site?.reason().is_none() {
        udp_socket(case).filter(|_| case.site.is_some_and(|site| site.function.is_some()))?;
        evidence = Evidence::Inferred;
    }
    let finding = other::by_reason(Cause::SocketFilter, evidence, DropReason::named("SOCKET_FILTER")?);
    let advice = "Check whether the program attaches a filter to its socket, and which programs its cgroup has. systemd attaches one for IPAddressDeny=. SELinux logs its denials in the audit log.";
    Some(finding.fix(Fix::next_step(advice).with_command(case.location(), show_socket(case))))
}
