//! `checksum`: the packet arrived damaged, most often from a NIC that miscomputes a tunnel's checksum.

use super::underlay::{OffloadSuspects, RULE_OUT_OFFLOAD, offload_suspects};
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::Fate;
use crate::{Command, Finding, Fix, Location};
use podpath_recording::Proto;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let entered = case.entered()?;
    let proto = case.last.outermost().proto;
    let counters: &[&str] = match proto {
        Proto::TCP => &["TcpInCsumErrors"],
        Proto::UDP => &["UdpInCsumErrors", "Udp6InCsumErrors"],
        _ => &["IcmpInCsumErrors", "Icmp6InCsumErrors"],
    };
    let rise = case.rise(counters);
    let receivers = [
        "udp",
        "__udp",
        "tcp_v",
        "icmp",
        "first_packet_length",
        "__first_packet_length",
        "__sk_queue_drop_skb",
    ];
    let named = case.site.and_then(|site| site.reason()).is_some_and(|reason| reason.ends_with("_CSUM"));
    let at_socket = case.dropped_by(&[], &receivers).is_some()
        || (case.site.is_none() && case.trail.fate == Fate::Arrived);
    // A packet that is answered with a reset or an ICMP error had a good checksum.
    let counted = at_socket && rise > 0 && case.refusal.is_none() && !case.is_in_transit();
    if !named && !counted {
        return None;
    }
    let what = match entered.packet.tunnel {
        _ if case.site.is_some_and(|site| site.reason() == Some("IP_CSUM")) => {
            "its IP header's checksum is wrong".to_owned()
        }
        Some(_) => "the tunnel packet's UDP checksum is wrong".to_owned(),
        None => format!("its {} checksum is wrong", proto.to_string().to_uppercase()),
    };
    let evidence = if named { Evidence::Observed } else { Evidence::Inferred };
    let risen: Vec<&str> = counters.iter().copied().filter(|name| case.rise(&[name]) > 0).collect();
    let finding = Finding::new(Cause::Checksum, evidence, what).dropped().noting((rise > 0).then(|| {
        format!("On {}, the checksum error counter {} increased.", case.node.name, risen.join(" and "))
    }));
    let Some(sender) = case.sender() else {
        return Some(
            finding.fix(
                Fix::advice(
                    "Trace the sending node too, and check the checksum offloads of that node's devices.",
                )
                .with_command(Location::Node { node: None }, Command::new(["ethtool", "-k", "DEVICE"])),
            ),
        );
    };
    let finding = finding.because(format!(
        "It was damaged on {} or between the nodes, not on {}.",
        sender.name(),
        case.node.name
    ));
    Some(match offload_suspects(case) {
        Some(OffloadSuspects { reason, commands }) => {
            finding.because(reason).fix(Fix { commands, ..Fix::advice(RULE_OUT_OFFLOAD) })
        }
        None => finding
            .fix_advice(format!("Check what rewrites packets on {} and between the nodes.", sender.name())),
    })
}
