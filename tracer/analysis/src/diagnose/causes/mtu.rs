//! `mtu`: small packets pass and large ones don't.

use super::mtu_advice;
use crate::diagnose::case::Case;
use crate::diagnose::transit::FRAGMENT_SPREAD;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Fate, IcmpErrorKind, Step};
use crate::{Finding, Fix};
use podpath_recording::{EventKind, Link};

/// Every IPv4 path must carry this much, so a smaller packet was not lost for its size.
const ALWAYS_FITS: u32 = 576;
/// What arrives this long after a packet was lost was not sent before it.
const SETTLED_NANOS: i128 = 100_000_000;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let finding =
        if case.site.is_some() { too_big_here(case).or_else(|| fragments_lost(case)) } else { None };
    let finding = finding.or_else(|| black_hole(case)).or_else(|| fragments_lost(case))?;
    let told =
        case.refusal.filter(|_| case.icmp_error().is_some_and(|error| error.kind() == IcmpErrorKind::TooBig));
    Some(finding.noting(told.filter(|error| error.fate == Fate::Dropped && !case.is_answered_here()).map(
        |error| {
            let node = &case.flow.node(error.last().node).name;
            format!("The ICMP error that would make the sender use smaller packets is dropped on {node}.")
        },
    )))
}

fn too_big_here(case: &Case<'_>) -> Option<Finding> {
    let functions = [
        "ip_forward",
        "ip6_forward",
        "ip_fragment",
        "ip_do_fragment",
        "__ip_finish_output",
        "ip6_fragment",
        "ip6_finish_output",
        "__dev_forward_skb",
        "dev_forward_skb",
        "veth_",
        "br_dev_queue_push_xmit",
        "vxlan_",
        "ip_tunnel_xmit",
    ];
    let evidence = case.dropped_by(&["PKT_TOO_BIG"], &functions)?;
    let (size, event) = (case.last.wire_size(), &case.last.event);
    let sent_on = case.entered().is_none().then(|| case.node.device(event)).flatten();
    // A veth drops what is too large for its other end.
    let pod = case.node.netns_of(case.last.outermost().dst).and_then(|netns| case.node.at(netns, event.time));
    let peer =
        sent_on.filter(|link| link.kind.as_deref() == Some("veth")).and_then(|link| match case.in_pod() {
            true => case.node.link(case.node.netns, link.lower?, event.time),
            false => pod?.link(link.lower?),
        });
    let narrow = [sent_on, case.routed_to(), peer]
        .into_iter()
        .flatten()
        .find(|link| link.mtu < size && !link.loopback);
    let reported = case
        .icmp_error()
        .filter(|error| error.kind() == IcmpErrorKind::TooBig)
        .map(|error| u32::from(error.mtu));
    let (what, mtu) = match (narrow.filter(|_| case.last.packet.dont_fragment || peer.is_some()), reported) {
        (Some(link), _) => (format!("{}'s MTU of {}", link.name, link.mtu), Some(link.mtu)),
        (None, Some(mtu))
            if case.site?.reason().is_some() || case.refusal?.first().node == case.last.node =>
        {
            (format!("the path's MTU of {mtu}"), Some(mtu))
        }
        _ => (case.site?.reason().map(|_| "the next link".to_owned())?, None),
    };
    let what = format!("a packet of {size} bytes does not fit {what}");
    let finding = Finding { mtu, ..Finding::new(Cause::Mtu, evidence, what) };
    let overhead = case.last.packet.tunnel.map_or(0, |tunnel| u32::from(tunnel.overhead));
    Some(match mtu {
        Some(mtu) => mtu_advice::advise(case, finding, mtu.saturating_sub(overhead)),
        None => finding.fix_advice(
            "Lower the sender's MTU to the smallest on the path, and allow ICMP \"too big\" errors to reach it.",
        ),
    })
}

fn black_hole(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure()?;
    let (far, step) = (crossing.far()?, crossing.step);
    case.never_arrived()?.ok()?;
    let size = step.wire_size();
    let (source, tunnelled) = step.packet.origin();
    let arrivals =
        case.flow.sent(case.direction).filter(|other| other.node == far.id && case.flow.enters(other));
    let of_flow = arrivals.map(|other| (other.wire_size(), other.event.time)).max();
    // Other flows from that address may take another path, and then say nothing about this one's.
    let of_all = far.node.heard_from(source, tunnelled);
    let (passed, heard) = of_all.filter(|&(largest, _)| largest < size).or(of_flow).or(of_all)?;
    let larger_passed = of_all.is_some_and(|(largest, _)| largest >= size);
    let receiving =
        far.state().and_then(|state| state.device_of(crossing.next_address())).filter(|link| link.mtu < size);
    let reported = case.icmp_error().filter(|error| error.kind() == IcmpErrorKind::TooBig);
    if size <= ALWAYS_FITS || (passed >= size && receiving.is_none() && reported.is_none()) {
        return None;
    }
    let is_told = receiving.is_some() || reported.is_some();
    let times = case.trail.last_hop().count.into();
    let is_part = step.packet.is_later_fragment();
    if !is_told && (is_part || case.context.paths().loses_by_chance(case.flow, step, far.id, times)) {
        return None;
    }
    // An outage that began after the handshake loses large packets too. It also loses the small ones sent later.
    let since = case.trail.last_hop().since;
    let small = |other: &&Step| {
        let same_way = (other.leg, other.event.kind, other.event.device)
            == (step.leg, step.event.kind, step.event.device);
        same_way && other.event.time > since && other.wire_size() <= passed.min(size - 1)
    };
    let came = |sent: &Step| {
        let same =
            |other: &Step| other.packet.body == sent.packet.body && other.packet.ip_id == sent.packet.ip_id;
        case.flow.sent(case.direction).any(|other| other.node == far.id && same(other))
    };
    // One that was still on its way when the far recording ended says nothing.
    let had_time = |sent: &Step| {
        let there = case.context.clocks.translate(sent.event.time, step.node, far.id);
        there.is_none_or(|time| time + SETTLED_NANOS < i128::from(far.node.until.0))
    };
    let later = case.flow.sent(case.direction).filter(small);
    let later: Vec<&Step> = later.filter(|sent| came(sent) || had_time(sent)).collect();
    if !later.is_empty() && !later.iter().any(|sent| came(sent)) {
        return None;
    }
    if later.is_empty()
        && !is_told
        && (larger_passed
            || case.run.idle.is_some() && !case.context.paths().passes_after(case.flow, step, far.id, since))
    {
        return None;
    }
    let since_there = case.context.clocks.translate(since, step.node, far.id);
    let still_heard = since_there.is_some_and(|since| i128::from(heard.0) > since + SETTLED_NANOS);
    let proven = !later.is_empty() || still_heard || is_told;
    let evidence = if proven { Evidence::Observed } else { Evidence::Inferred };
    let what = match passed < size {
        true => format!("packets of {size} bytes are lost, and the largest that arrived had {passed} bytes"),
        false => format!("packets of {size} bytes are lost, and smaller ones arrive"),
    };
    let mut finding = Finding::new(Cause::Mtu, evidence, what);
    let tunnel = tunnel_device(case);
    let overhead = step.packet.tunnel.map_or(0, |tunnel| u32::from(tunnel.overhead));
    if let (Some(tunnel), Some(nic)) = (tunnel, crossing.device) {
        finding = finding.because(format!(
            "The sizes include {overhead} bytes of tunnel headers. On {}, {} has an MTU of {}, and {} has {}.",
            case.node.name, tunnel.name, tunnel.mtu, nic.name, nic.mtu
        ));
    }
    let known = receiving.map(|link| link.mtu).or(reported.map(|error| error.mtu.into()));
    finding = match (receiving, reported) {
        (Some(link), _) => {
            finding.because(format!("{}'s {} accepts only {} bytes.", far.name(), link.name, link.mtu))
        }
        (None, Some(error)) => finding.because(format!("{} reports an MTU of {}.", error.from, error.mtu)),
        (None, None) if proven => {
            finding.because("Something between the nodes has a smaller MTU, and no ICMP error says so.")
        }
        (None, None) => finding.because(
            "No small packet was sent on that path afterwards, so an outage that began at that moment would look the same.",
        ),
    };
    let lower =
        if tunnel.is_some() { "the tunnel's and the pods' MTU" } else { "the nodes' and the pods' MTU" };
    Some(Finding { mtu: known, ..finding }.fix(match known {
        Some(mtu) => Fix::advice(format!(
            "Raise that MTU to {size}, or lower {lower} to {}.",
            mtu.saturating_sub(overhead)
        )),
        None => {
            let minus = if overhead > 0 { format!(", minus {overhead} bytes") } else { String::new() };
            Fix::advice(format!(
                "Find the path's MTU. Raise it to {size}, or lower {lower} to the path's{minus}."
            ))
            .with_node_command(&case.node.name, ["tracepath", &crossing.next_address().to_string()])
        }
    }))
}

fn tunnel_device<'a>(case: &Case<'a>) -> Option<&'a Link> {
    let sent = case
        .trail
        .steps()
        .filter(|step| step.node == case.last.node && step.event.kind == EventKind::Transmit);
    sent.filter_map(|step| case.node.device(&step.event)).find(|link| link.tunnel.is_some())
}

/// A router split the packet, and only its first fragment arrived.
fn fragments_lost(case: &Case<'_>) -> Option<Finding> {
    let entered = case.entered()?;
    let packet = &entered.packet;
    let split = packet.tunnel.map_or(packet.payload > packet.length, |tunnel| tunnel.fragmented);
    let timed_out =
        case.dropped_by(&["FRAG_REASM_TIMEOUT"], &["ip_expire", "inet_frag", "ip6frag_expire"]).is_some();
    let had_time = case.node.until.since(entered.event.time) >= FRAGMENT_SPREAD;
    let stuck = case.site.is_none() && case.trail.fate == Fate::Vanished && had_time;
    (split && (timed_out || stuck)).then(|| {
        Finding::new(
            Cause::Mtu,
            Evidence::Inferred,
            "it was too large for the path and was fragmented, and only its first fragment arrived",
        )
        .dropped()
        .fix_advice(
            "Lower the tunnel's and the pods' MTU to fit the path, or allow IP fragments between the nodes.",
        )
    })
}
