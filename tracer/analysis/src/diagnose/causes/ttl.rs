//! `ttl`: the packet ran out of hops, most often in a routing loop.

use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{IcmpErrorKind, Step};
use podpath_recording::Routed;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let ttl = |step: &Step| step.packet.tunnel.map_or(step.packet.ttl, |tunnel| tunnel.ttl);
    let (evidence, what) = match case.icmp_error().filter(|error| error.kind() == IcmpErrorKind::TtlExceeded)
    {
        Some(error) if case.departure().is_some() => {
            (Evidence::Observed, format!("its TTL expired at {}", case.label(error.from)))
        }
        _ => {
            let evidence =
                case.dropped_by(&["IP_INHDR", "IPV6_BAD_EXTHDR"], &["ip_forward", "ip6_forward"])?;
            let routed = case.last.event.route_device.is_some();
            (routed && case.is_in_transit() && ttl(case.last) <= 1)
                .then(|| (evidence, "its TTL expired".to_owned()))?
        }
    };
    let finding = Finding::new(Cause::Ttl, evidence, what);
    let destination = case.last.outermost().dst;
    let mut entries: Vec<&str> = Vec::new();
    let mut looped = false;
    for step in case.trail.steps().filter(|step| case.flow.enters(step) && step.packet.tunnel.is_none()) {
        let name = case.flow.node(step.node).name.as_str();
        looped |=
            entries.contains(&name) && step.packet.ttl.saturating_add(2) < case.trail.first().packet.ttl;
        if !entries.contains(&name) {
            entries.push(name);
        }
    }
    if !looped {
        return Some(
            finding
                .because(format!("It was first seen with a TTL of {}, and each router subtracts one.", case.trail.first().packet.ttl))
                .fix_advice("Raise the sender's TTL (net.ipv4.ip_default_ttl, or the socket's own), or remove the rule that lowers it."),
        );
    }
    let routes = case.context.all(case.moment()).filter(|at| entries.contains(&at.name())).filter_map(|at| {
        let state = at.state()?;
        let Routed::By(route) = state.route(&case.route_query()) else { return None };
        Some(format!("{} uses the route {}.", at.name(), words::route(state, route)))
    });
    Some(
        finding
            .because(format!("The packet is in a routing loop through {}.", entries.join(" and ")))
            .noting(routes)
            .fix_advice(format!("Remove the route that sends {destination} back to the previous hop.")),
    )
}
