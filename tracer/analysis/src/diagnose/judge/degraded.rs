//! A flow that got through may still have suffered. This says where most of its time went.

use crate::diagnose::case::Case;
use crate::diagnose::causes::{self, device_queue, path_loss, underlay};
use crate::diagnose::context::Context;
use crate::diagnose::progress::Failure;
use crate::diagnose::timing::{Timing, milliseconds};
use crate::diagnose::transit::{FlowPath, Transit, TransitFate, Transits};
use crate::diagnose::words::duration_ms;
use crate::diagnose::{Cause, Degraded};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Flow, Packet, Trail};
use crate::{Fix, prose};

/// A server or a receiver that takes less than this is at work, and not slow.
const SLOW_END_MS: f64 = 1000.0;
/// As long as TCP's shortest retransmission timeout. No cluster's network or node should take that.
const SLOW_NETWORK_MS: f64 = 200.0;
/// Fewer lost offloaded packets than this may be chance.
const MIN_OFFLOADED_LOSSES: usize = 4;

/// A reason, and the milliseconds that it cost.
type Cost = (f64, Degraded);

pub fn find(
    context: Context<'_>,
    flow: &Flow<'_>,
    transits: &Transits<'_>,
    timing: &Timing,
    setback: Option<&Failure<'_>>,
) -> Option<Degraded> {
    let loss = (setback.map(|failure| recovered(context, flow, failure, timing)))
        .or_else(|| lost_between_nodes(context, flow, transits, timing))
        .or_else(|| retransmitted(flow, transits, timing));
    let costs = [
        loss.map(|degraded| (timing.retransmission_ms, degraded)),
        full_window(flow, timing),
        slow_server(flow, timing),
        queue_on_node(timing),
        slow_network(flow, transits, timing),
    ];
    costs.into_iter().flatten().reduce(|a, b| if b.0 > a.0 { b } else { a }).map(|(_, degraded)| degraded)
}

fn degraded(
    cause: Cause,
    node: Option<&str>,
    direction: Option<Direction>,
    summary: String,
    fix: Fix,
) -> Degraded {
    Degraded { cause, node: node.map(str::to_owned), direction, summary, decided_by: None, fix: Some(fix) }
}

fn side(direction: Direction) -> &'static str {
    if direction == Request { "request" } else { "reply" }
}

/// As in ` That took 95 retransmissions and cost 19 s.`
fn price(timing: &Timing) -> String {
    let count = prose::counted(timing.retransmissions, "retransmission");
    match (timing.retransmissions, timing.retransmission_ms) {
        (0, _) => String::new(),
        (_, 0.0) => format!(" That took {count}."),
        (_, lost) => format!(" That took {count} and cost {}.", duration_ms(lost)),
    }
}

fn home<'a>(flow: &Flow<'a>, direction: Direction) -> Option<&'a str> {
    let step = flow.on_leg(direction, flow.home_leg(direction)?).next()?;
    Some(&flow.node(step.node).name)
}

fn recovered(context: Context<'_>, flow: &Flow<'_>, failure: &Failure<'_>, timing: &Timing) -> Degraded {
    let case = Case::new(context, flow, failure);
    let finding = causes::find(&case).unwrap_or_else(|| causes::other::explain(&case));
    let fate = if case.departure().is_some() { "lost after" } else { "dropped on" };
    let (side, node, why) = (side(failure.direction), &case.node.name, finding.what.suffix());
    Degraded {
        cause: finding.cause,
        node: Some(node.clone()),
        direction: Some(failure.direction),
        summary: format!("A {side} packet was {fate} {node}{why}.{}", price(timing)),
        decided_by: finding.rules.decided_by,
        fix: finding.fix,
    }
}

fn lost_between_nodes(
    context: Context<'_>,
    flow: &Flow<'_>,
    transits: &Transits<'_>,
    timing: &Timing,
) -> Option<Degraded> {
    // Where traces show that a datagram was lost, the flow is not delivered. Captures only suggest it.
    let is_data =
        |packet: &Packet| packet.content().is_some() || (flow.has_capture() && packet.seq().is_none());
    let lost = |path: &FlowPath<'_>| {
        let with_data = path.packets.iter().filter(|it| it.is_lost() && is_data(&it.sent.packet));
        let by_count =
            path.by_ip_ids.filter(|_| flow.counters(path.direction).retransmissions > 0 || has_data(path));
        by_count.map_or(0, |count| count.lost()).max(with_data.count() as u64)
    };
    let path = transits.0.iter().filter(|path| lost(path) > 0).max_by_key(|path| lost(path))?;
    let (near, far) = (&flow.node(path.from).name, &flow.node(path.to).name);
    let summary = format!(
        "{} from {near} to {far} did not arrive.{}",
        prose::counted(lost(path), &format!("{} packet", side(path.direction))),
        price(timing)
    );
    let (summary, fix) = match (!flow.has_capture()).then(|| offload_fix(context, flow, path)).flatten() {
        Some(fix) => {
            let suspect = format!(
                "Only packets that {near} left to its NIC to segment were lost, so its offload is the suspect."
            );
            (format!("{summary} {suspect}"), fix)
        }
        None => (summary, Fix::advice(path_loss::FIND_THE_LOSS)),
    };
    Some(degraded(Cause::PacketLoss, Some(near), Some(path.direction), summary, fix))
}

fn has_data(path: &FlowPath<'_>) -> bool {
    path.packets.iter().any(|packet| packet.sent.packet.payload > 0)
}

/// Every offloaded packet is lost, and packets of the same size that were sent one by one arrive.
fn offload_fix(context: Context<'_>, flow: &Flow<'_>, path: &FlowPath<'_>) -> Option<Fix> {
    let is_offloaded = |packet: &&Transit<'_>| {
        packet.sent.packet.payload > packet.sent.event.gso_size.into() && packet.sent.event.gso_size > 0
    };
    let (offloaded, single): (Vec<&Transit<'_>>, Vec<_>) = path.packets.iter().partition(is_offloaded);
    let lost: Vec<_> = offloaded.iter().filter(|packet| packet.is_lost()).collect();
    if lost.len() < MIN_OFFLOADED_LOSSES
        || offloaded.iter().filter(|packet| packet.has_arrived()).count() * 10 > lost.len()
        || single.iter().filter(|packet| packet.is_lost()).count() * 10 > single.len()
    {
        return None;
    }
    let failure = Failure::of_trail(path.direction, Trail::up_to(flow, lost.last()?.sent)?);
    let commands = underlay::offload_suspects(&Case::new(context, flow, &failure)).map(|it| it.commands);
    let advice =
        "Turn off segmentation offload on the sender's NIC and tunnel device, or update the NIC's driver.";
    Some(Fix { commands: commands.unwrap_or_default(), ..Fix::advice(advice) })
}

/// A timer sent data again, and the recordings do not show all that became of the flow's packets.
fn retransmitted(flow: &Flow<'_>, transits: &Transits<'_>, timing: &Timing) -> Option<Degraded> {
    let direction =
        [Request, Reply].into_iter().max_by_key(|&direction| flow.counters(direction).timer_wait())?;
    let packets = || transits.0.iter().flat_map(|path| &path.packets);
    let all_arrived =
        !transits.0.is_empty() && packets().all(|it| matches!(it.fate, TransitFate::Arrived(_)));
    if timing.retransmission_ms == 0.0 || all_arrived {
        return None;
    }
    let summary = match transits.lost(direction.opposite()).next() {
        Some(_) => format!("Acknowledgements were lost between the nodes.{}", price(timing)),
        None => format!(
            "A {} packet was sent again. The recordings do not show where it was lost.{}",
            side(direction),
            price(timing)
        ),
    };
    Some(degraded(
        Cause::PacketLoss,
        home(flow, direction),
        Some(direction),
        summary,
        Fix::advice(path_loss::FIND_THE_LOSS),
    ))
}

fn full_window(flow: &Flow<'_>, timing: &Timing) -> Option<Cost> {
    let cost = Some(timing.window_full_ms).filter(|&cost| cost >= SLOW_END_MS)?;
    let receiver = [Request, Reply].into_iter().max_by_key(|&end| flow.counters(end).window_closed())?;
    let end = if receiver == Request { "client" } else { "server" };
    let summary = format!(
        "The {end}'s receive window was full for {}: it reads more slowly than the data comes.",
        duration_ms(cost)
    );
    let fix =
        Fix::advice(format!("Find out what keeps the {end} from reading. The network is not at fault."));
    Some((
        cost,
        degraded(Cause::ReceiveWindow, home(flow, receiver), Some(receiver.opposite()), summary, fix),
    ))
}

fn slow_server(flow: &Flow<'_>, timing: &Timing) -> Option<Cost> {
    let cost = timing.server_ms.filter(|&cost| cost >= SLOW_END_MS)?;
    if flow.has_capture() && flow.is_dns() && flow.home_leg(Reply).is_none() {
        let summary = format!("The answer passed the capture {} after the query.", duration_ms(cost));
        let fix =
            Fix::advice("Check the DNS server's load and its upstream servers, and the round trip to it.");
        return Some((cost, degraded(Cause::Application, None, Some(Reply), summary, fix)));
    }
    let summary =
        format!("The server took {} to answer. That is normal only for a long poll.", duration_ms(cost));
    let fix = Fix::advice("Find out what the server waits for. The network is not at fault.");
    Some((cost, degraded(Cause::Application, home(flow, Reply), Some(Reply), summary, fix)))
}

fn queue_on_node(timing: &Timing) -> Option<Cost> {
    let slowest = timing.nodes.iter().max_by(|a, b| a.longest_ms.total_cmp(&b.longest_ms))?;
    let (cost, node) =
        (Some(slowest.longest_ms).filter(|&cost| cost >= SLOW_NETWORK_MS)?, slowest.node.as_str());
    let summary = format!("Packets waited up to {} inside {node}.", duration_ms(cost));
    Some((
        cost,
        degraded(
            Cause::Queue,
            Some(node),
            Some(slowest.direction),
            summary,
            device_queue::look_at_queues(node),
        ),
    ))
}

/// The probe sees a packet before its NIC's queue, so that queue can't be told from one in the network.
fn slow_network(flow: &Flow<'_>, transits: &Transits<'_>, timing: &Timing) -> Option<Cost> {
    let queued = transits
        .0
        .iter()
        .max_by_key(|path| path.queueing())
        .map(|path| (milliseconds(path.queueing()), path));
    if let Some((cost, path)) = queued.filter(|&(cost, _)| cost >= SLOW_NETWORK_MS) {
        let (near, far) = (&flow.node(path.from).name, &flow.node(path.to).name);
        let summary = format!(
            "Packets waited up to {} in a queue on {near}'s NIC or on the way to {far}.",
            duration_ms(cost)
        );
        return Some((
            cost,
            degraded(
                Cause::Queue,
                Some(near),
                Some(path.direction),
                summary,
                device_queue::look_at_queues(near),
            ),
        ));
    }
    let cost = timing.round_trip_ms.filter(|&cost| cost >= SLOW_NETWORK_MS)?;
    let summary = format!("A round trip through the network takes {}.", duration_ms(cost));
    let fix =
        Fix::advice("Check which way the network routes this traffic, and whether a link on it is full.");
    Some((cost, degraded(Cause::Latency, None, None, summary, fix)))
}
