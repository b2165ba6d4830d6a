//! A judged flow as the report shows it, with nodes, pods and devices by name.

use std::net::{IpAddr, SocketAddr};

use super::context::{Context, Moment};
use super::judge::{Judgement, judge};
use super::timing::{Timing, milliseconds};
use super::transit::Transits;
use super::{FlowReport, HopEvent, HopReport, HopTunnel, NodeReport, Party, steering, words};
use crate::path::{Fate, Flow, Hop, Place, RecordedNode, Step, Trail};
use podpath_recording::{EventKind, HookVerdict, Tuple};

pub fn node(node: &RecordedNode) -> NodeReport {
    NodeReport {
        name: node.name.clone(),
        kernel: node.header.kernel.clone(),
        lost_events: node.lost_events(),
        watched: match node.is_capture() {
            true => "what the capture's filter let in, which is not known".to_owned(),
            false => words::filter(&node.header.filter),
        },
        capture: node.is_capture(),
    }
}

/// None where the flow has no verdict.
pub fn flow<'a>(context: Context<'a>, flow: &'a Flow<'a>, transits: &'a Transits<'a>) -> Option<FlowReport> {
    let timing = Timing::of(flow, transits);
    let mut judgement = judge(context, flow, transits, &timing)?;
    steering::annotate(context, flow, judgement.trails.each_ref(), &mut judgement.verdict);
    judged(context, flow, judgement, timing)
}

pub fn judged(
    context: Context<'_>,
    flow: &Flow<'_>,
    judgement: Judgement<'_>,
    timing: Timing,
) -> Option<FlowReport> {
    let Judgement { verdict, trails: [request, reply] } = judgement;
    let tuple = flow.tuple();
    let first = request.as_ref().map(Trail::first).or(reply.as_ref().map(Trail::last))?;
    let times = || flow.steps.iter().filter(|step| step.node == first.node).map(|step| step.event.time);
    let clock = flow.node(first.node);
    // Each transmission of a dropped first packet may be given another backend, so the trail says which.
    let translated =
        request.as_ref().map(|trail| trail.last().packet.tuple).or(flow.tuples.last().copied())?;
    let party = |tuple: Tuple, sent: &Option<Trail<'_>>, received: &Option<Trail<'_>>| {
        let origin = sent.as_ref().map(Trail::first).filter(|step| {
            flow.originates(step)
                && step.packet.tuple.src == tuple.src
                && step.packet.error().is_none()
                && !step.packet.is_reset()
        });
        let arrival = received.as_ref().filter(|trail| trail.fate == Fate::Arrived).map(Trail::last);
        party(context, flow, tuple, origin.or(arrival), Moment(first.node, first.event.time))
    };
    let port = |port: u16| tuple.proto.has_ports().then_some(port);
    Some(FlowReport {
        proto: tuple.proto.to_string(),
        src: tuple.src,
        sport: port(tuple.sport),
        dst: tuple.dst,
        dport: port(tuple.dport),
        first_seen: clock.wall(times().min()?),
        last_seen: clock.wall(times().max()?),
        client: party(tuple, &request, &reply),
        server: party(translated.reversed(), &reply, &request),
        service: context
            .objects
            .service_at(tuple.dst, tuple.dport, tuple.proto)
            .map(|service| service.name.to_string()),
        verdict,
        timing,
        hops: [&request, &reply].into_iter().flatten().flat_map(|trail| hops(context, flow, trail)).collect(),
        tuples: flow.tuples.clone(),
        headers: super::HeaderFields::of(flow),
        is_final: true,
    })
}

/// The source of `tuple`. `at_home` is a step on its own node, if there is one.
fn party(
    context: Context<'_>,
    flow: &Flow<'_>,
    tuple: Tuple,
    at_home: Option<&Step>,
    moment: Moment,
) -> Party {
    let address = tuple.src;
    let (node, host_network) = match at_home {
        Some(step) => {
            let node = flow.node(step.node);
            let is_pods = || {
                node.device(&step.event).is_some_and(|link| link.to_pod)
                    || node.netns_of(address).is_some_and(|netns| netns != node.netns)
            };
            let is_nodes =
                || node.at(node.netns, step.event.time).is_some_and(|state| state.is_local(address));
            (Some(node.name.clone()), step.event.netns == node.netns && (!is_pods() || is_nodes()))
        }
        None => match context.owner(address, moment) {
            Some((at, place)) => (Some(at.name().to_owned()), place == Place::Host),
            None => (context.node_name(address, moment), context.objects.node_at(address).is_some()),
        },
    };
    let pod = context.objects.pod_at(address).filter(|_| !host_network).map(|pod| pod.name.to_string());
    Party { address, port: tuple.proto.has_ports().then_some(tuple.sport), node, pod, host_network }
}

fn hops(context: Context<'_>, flow: &Flow<'_>, trail: &Trail<'_>) -> Vec<HopReport> {
    let previous = std::iter::once(None).chain(trail.steps().map(Some));
    let timed = trail.hops.iter().zip(previous).map(|(one, previous)| {
        let previous = previous.filter(|previous| previous.leg == one.step.leg);
        let after_ms = previous.map(|previous| milliseconds(one.step.event.time.since(previous.event.time)));
        HopReport { after_ms, ..hop(context, flow, one) }
    });
    timed.collect()
}

fn hop(context: Context<'_>, flow: &Flow<'_>, hop: &Hop<'_>) -> HopReport {
    let (step, node) = (hop.step, flow.node(hop.step.node));
    let (event, hook) = match step.event.kind {
        EventKind::Receive if node.is_capture() && step.event.lacks_direction() => (HopEvent::Seen, None),
        EventKind::Receive => (HopEvent::In, None),
        EventKind::Transmit => (HopEvent::Out, None),
        EventKind::Drop(_) => (HopEvent::Drop, None),
        EventKind::HookEntry(hook) => (HopEvent::Hook, Some(hook)),
        EventKind::HookVerdict(hook, HookVerdict::Accept) => (HopEvent::HookAccept, Some(hook)),
        EventKind::HookVerdict(hook, HookVerdict::Drop) => (HopEvent::HookDrop, Some(hook)),
        EventKind::HookVerdict(hook, HookVerdict::Stolen) => (HopEvent::HookStolen, Some(hook)),
    };
    let own = step.packet.own_tuple();
    let end = |end: SocketAddr| if own.proto.has_ports() { end.to_string() } else { end.ip().to_string() };
    let device = node.device(&step.event).map(|link| link.name.clone());
    HopReport {
        node: node.name.clone(),
        pod: (step.event.netns != node.netns).then(|| {
            let address = pod_address(node, step);
            context.objects.pod_at(address).map_or_else(|| address.to_string(), |pod| pod.name.to_string())
        }),
        device: device.or_else(|| step.event.device.map(|index| format!("ifindex {index}"))),
        event,
        direction: step.direction,
        hook,
        packet: step.packet.to_string(),
        src: end(own.source()),
        dst: end(own.destination()),
        tunnel: step.packet.tunnel.map(|tunnel| HopTunnel {
            kind: if tunnel.vni.is_some() { "vxlan" } else { "ipip" },
            src: tunnel.outer.src,
            dst: tunnel.outer.dst,
            port: tunnel.vni.map(|_| tunnel.outer.dport),
            vni: tunnel.vni,
        }),
        count: hop.count,
        after_ms: None,
    }
}

/// The address of the pod that a step is in.
fn pod_address(node: &RecordedNode, step: &Step) -> IpAddr {
    let (own, event) = (step.packet.own_tuple(), &step.event);
    if own.dst.is_loopback() {
        let addresses = node.at(event.netns, event.time).into_iter().flat_map(|pod| &pod.addresses);
        return addresses.map(|own| own.net.addr()).find(|address| !address.is_loopback()).unwrap_or(own.dst);
    }
    let is_its = |address: IpAddr| node.netns_of(address) == Some(event.netns);
    let came_in = event.kind == EventKind::Receive || (step.is_drop() && event.input_device.is_some());
    if is_its(own.dst) || (came_in && !is_its(own.src)) { own.dst } else { own.src }
}
