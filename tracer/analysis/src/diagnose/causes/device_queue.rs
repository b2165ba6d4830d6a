//! `queue`: a device's or a CPU's queue did not take the packet. That is how a rate limit works, and TCP slows down
//! for it.

use super::other;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, words};
use crate::{Command, Finding, Fix, prose};
use podpath_recording::{DropReason, DropSite, Link, Queue};

const QDISC_REASONS: [&str; 4] = ["QDISC_", "FQ_", "CAKE_", "DUALPI2_"];
/// Where a kernel without reasons frees what a qdisc dropped.
const QDISC_FUNCTIONS: &[&str] = &["kfree_skb_list", "__dev_queue_xmit", "__dev_xmit_skb"];
const MAX_BACKLOG: &str = "net.core.netdev_max_backlog";
/// A qdisc counts the Ethernet header too.
const ETHERNET_HEADER: u64 = 14;
/// A bucket and a queue of this size take the largest offloaded packet.
const ROOMY: u64 = 128 << 10;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    by_qdisc(case).or_else(|| cpu_backlog(case)).or_else(|| full_ring(case))
}

fn by_qdisc(case: &Case<'_>) -> Option<Finding> {
    let device = case.node.device(&case.last.event);
    // A device without a carrier has a qdisc that drops everything.
    if device.is_some_and(|link| !link.carrier) {
        return None;
    }
    let queue = device.and_then(|link| dropping_queue(case, link));
    let evidence = match case.site?.reason() {
        Some(reason) => {
            QDISC_REASONS.iter().any(|start| reason.starts_with(start)).then_some(Evidence::Observed)?
        }
        None => queue.and(case.dropped_by(&[], QDISC_FUNCTIONS)).map(|_| Evidence::Inferred)?,
    };
    let Some((link, queue)) = device.zip(queue) else {
        let name = device.map_or("a device", |link| &link.name);
        return Some(
            Finding::new(Cause::Queue, evidence, format!("the queue of {name} was full"))
                .because("Packets came faster than the device, or a rate limit on it, lets them go.")
                .fix(look_at_queues(&case.node.name)),
        );
    };
    let drops = prose::counted(queue.drops.into(), "packet");
    let finding =
        never_fits(case, link, queue, evidence).unwrap_or_else(|| overflow(case, link, queue, evidence));
    Some(finding.because(format!("The {} qdisc of {} has dropped {drops} in all.", queue.kind, link.name)))
}

/// The device's queue whose count of drops rose. A qdisc counts its children's drops too, so one with a rate wins.
fn dropping_queue<'a>(case: &Case<'a>, link: &Link) -> Option<&'a Queue> {
    let (before, after) = case.before_and_after();
    let rise = |queue: &Queue| {
        let mut earlier = before.into_iter().flat_map(|state| &state.queues);
        let same = earlier
            .find(|it| (it.device, it.handle, it.parent) == (queue.device, queue.handle, queue.parent));
        queue.drops.wrapping_sub(same.map_or(0, |it| it.drops))
    };
    let risen = after?.queues.iter().filter(|queue| queue.device == link.index && rise(queue) > 0);
    risen.max_by_key(|queue| (queue.rate.is_some(), rise(queue)))
}

/// TBF drops a packet that is larger than its bucket or its queue, however idle the link is.
fn never_fits(case: &Case<'_>, link: &Link, queue: &Queue, evidence: Evidence) -> Option<Finding> {
    let size = u64::from(case.last.wire_size()) + if link.mac.is_some() { ETHERNET_HEADER } else { 0 };
    let (rate, burst, limit) = (queue.rate?, queue.burst?, u64::from(queue.limit?));
    let (setting, bytes) =
        [("burst", burst), ("limit", limit)].into_iter().find(|&(_, bytes)| (1..size).contains(&bytes))?;
    let what = format!(
        "the rate limit on {} has a {setting} of {bytes} bytes, so it never passes a frame of {size}",
        link.name
    );
    let place = queue
        .parent
        .map_or_else(|| vec!["root".to_owned()], |parent| vec!["parent".to_owned(), handle(parent)]);
    let [burst, limit] = [burst, limit].map(|bytes| bytes.max(ROOMY).to_string());
    let change = Command::new(["tc", "qdisc", "change", "dev", &link.name]).args(place).args([
        "tbf",
        "rate",
        &format!("{}bit", rate.saturating_mul(8)),
        "burst",
        &burst,
        "limit",
        &limit,
    ]);
    let note = format!(
        "The rate stays {}. Correct the setting in whatever installs the qdisc, too.",
        words::rate(rate)
    );
    Some(
        Finding::new(Cause::Queue, evidence, what).fix(Fix::command(case.location(), change).with_note(note)),
    )
}

fn overflow(case: &Case<'_>, link: &Link, queue: &Queue, evidence: Evidence) -> Finding {
    let show = Command::new(["tc", "-s", "qdisc", "show", "dev", &link.name]);
    let Some(rate) = queue.rate.map(words::rate) else {
        let detail = case.site.and_then(DropSite::explained).map(|reason| prose::sentence(reason.meaning));
        return Finding::new(Cause::Queue, evidence, format!("the queue of {} dropped it", link.name))
            .noting(detail)
            .fix(
                Fix::advice("Send more slowly, or raise the queue's limit if the traffic comes in bursts.")
                    .with_command(case.location(), show),
            );
    };
    // The bandwidth plugin limits what a pod receives on its veth, and what it sends on an ifb device.
    let origin = match link.kind.as_deref() {
        _ if link.to_pod => " The pod's kubernetes.io/ingress-bandwidth annotation sets such a limit.",
        Some("ifb") => " The pod's kubernetes.io/egress-bandwidth annotation sets such a limit.",
        _ => "",
    };
    Finding::new(
        Cause::Queue,
        evidence,
        format!("the traffic exceeds the rate limit of {rate} on {}", link.name),
    )
    .fix(
        Fix::advice(format!("Send more slowly, or raise that limit.{origin}"))
            .with_command(case.location(), show),
    )
}

fn cpu_backlog(case: &Case<'_>) -> Option<Finding> {
    let mut evidence = case.dropped_by(&["CPU_BACKLOG"], &["enqueue_to_backlog"])?;
    let (node, time) = (case.node, case.trail.last_hop().since);
    let states = [node.full_before(node.netns, time), node.full_after(node.netns, case.last.event.time)];
    let [before, after] =
        states.map(|state| state.and_then(|it| it.counters.get("softnet.dropped").copied()));
    let rise = after.unwrap_or(0).saturating_sub(before.unwrap_or(0));
    if case.site?.reason().is_none() {
        evidence =
            Some(Evidence::Inferred).filter(|_| rise > 0 && case.site.is_some_and(|it| !it.is_unnamed()))?;
    }
    let count = (rise > 0).then(|| {
        format!("{}'s CPUs dropped {} that way meanwhile.", node.name, prose::counted(rise, "packet"))
    });
    let finding = other::by_reason(Cause::Queue, evidence, DropReason::named("CPU_BACKLOG")?).noting(count);
    let Some(length) = states.into_iter().flatten().rev().find_map(|state| state.sysctl(MAX_BACKLOG)) else {
        return Some(finding);
    };
    let raise = Fix::on_node(
        &node.name,
        ["sysctl", "-w", &format!("{MAX_BACKLOG}={}", length.max(250).saturating_mul(4))],
    );
    let note = "That helps with bursts. If one CPU is always busy with packets, spread them with more NIC queues or RPS.";
    Some(
        finding
            .because(format!("The queue holds {length} packets ({MAX_BACKLOG})."))
            .fix(raise.with_note(note)),
    )
}

fn full_ring(case: &Case<'_>) -> Option<Finding> {
    let reason = case.site?.explained().filter(|reason| reason.name == "FULL_RING")?;
    let device = case.node.device(&case.last.event).map(|link| format!("The device is {}.", link.name));
    Some(other::by_reason(Cause::Queue, Evidence::Observed, reason).noting(device))
}

/// As tc writes it.
fn handle(handle: u32) -> String {
    format!("{:x}:{:x}", handle >> 16, handle & 0xffff)
}

pub fn look_at_queues(node: &str) -> Fix {
    Fix::next_step("Look at the queues and their limits. A pod's bandwidth annotations set such a limit too.")
        .with_node_command(node, ["tc", "-s", "qdisc"])
}
