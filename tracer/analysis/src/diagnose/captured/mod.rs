//! What captures add to a report. A capture shows that a packet passed one place, and no more: `order` finds out where
//! on the way each capture is, `absence` when one proves that a packet never got there, and `judge::captured` gives the
//! verdict. What a trace has found stands.

pub mod absence;
mod merge;
mod order;

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use self::absence::Witnesses;
use self::order::Orders;
use super::analysis::{Draft, Legs, one_view_each};
use super::context::Context;
use super::judge::captured::Captured;
use super::paths::PathTable;
use super::timing::Timing;
use super::transit::Transits;
use super::{FlowReport, Outcome, describe};
use crate::kubernetes::Objects;
use crate::path::{Clocks, Flow, Recorded, RecordedNode};
use crate::prose::{counted, number};

/// A flow that begins this soon before a capture's last packet may have been cut off by the capture's end.
const LAST_MOMENT: Duration = Duration::from_millis(100);

/// `draft` has what the traces alone show.
pub fn add(draft: &mut Draft, nodes: &[RecordedNode], connections: &[Legs<'_>], objects: &Objects) {
    let with_capture =
        || connections.iter().enumerate().filter_map(|(index, legs)| Some((index, views(nodes, legs)?)));
    let shared = || with_capture().filter(|(_, legs)| legs.len() > 1).map(|(_, legs)| legs);

    let mut orders = Orders::new(objects);
    shared().filter_map(|legs| Flow::new(nodes, &legs)).for_each(|flow| orders.learn(&flow));
    let arranged = |legs: &Legs<'_>| {
        let mut flow = Flow::new(nodes, legs)?;
        let is_by_clocks = orders.arrange(&mut flow);
        Some((flow, is_by_clocks))
    };
    let (mut clocks, mut witnesses) = (Clocks::default(), Witnesses::default());
    for legs in shared() {
        let Some((flow, is_by_clocks)) = arranged(&legs) else { continue };
        if clocks.wants(&legs) {
            clocks.learn(&flow);
        }
        if !is_by_clocks {
            witnesses.learn(&flow);
        }
    }
    clocks.settle(nodes);

    let context = Context {
        nodes,
        clocks: &clocks,
        objects,
        rulesets: &Default::default(),
        trials: &Default::default(),
        paths: &Default::default(),
        needs_paths: &Default::default(),
    };
    let traced: HashMap<usize, usize> =
        draft.flows.iter().enumerate().map(|(at, &(index, _))| (index, at)).collect();
    let (mut paths, mut cut_off) = (PathTable::default(), Vec::new());
    let judge = |legs: &Legs<'_>, paths: &mut PathTable| {
        let (flow, is_by_clocks) = arranged(legs)?;
        let transits = &Transits::with_captures(&flow);
        paths.add(&flow, transits);
        let timing = &Timing::of(&flow, transits);
        let captured =
            Captured { context, flow: &flow, transits, timing, witnesses: &witnesses, is_by_clocks };
        let report = describe::judged(context, &flow, captured.judge()?, timing.clone())?;
        Some((is_cut_off(&flow, &report), report))
    };
    // A packet that left a traced node is also missed where no capture has anything of its flow.
    for (index, traced) in draft.flows.iter_mut().filter(|(_, flow)| merge::is_open(flow)) {
        let legs = &connections[*index];
        if legs.iter().all(|(id, _)| !nodes[id.0].is_capture()) {
            let joint = judge(&one_view_each(nodes, legs.clone()), &mut paths);
            merge::absence(traced, joint.map(|(_, report)| report));
        }
    }
    for (index, legs) in with_capture() {
        match (judge(&legs, &mut paths), traced.get(&index)) {
            (Some((_, report)), Some(&at)) => merge::into(&mut draft.flows[at].1, report, nodes),
            (Some((true, report)), None) => cut_off.push((index, report)),
            (Some((false, report)), None) => draft.flows.push((index, report)),
            (None, _) => {}
        }
    }
    add_unless_usual(draft, cut_off);
    paths.settle();
    draft.paths.extend(paths.reports(nodes));
}

/// One leg for each node, where a trace goes before a capture of the same name. None if no capture is left.
fn views<'a>(nodes: &[RecordedNode], legs: &Legs<'a>) -> Option<Legs<'a>> {
    let of_legs = || legs.iter().map(|(id, _)| &nodes[id.0]);
    let is_outdone = |node: &RecordedNode| {
        node.is_capture() && of_legs().any(|other| !other.is_capture() && other.name == node.name)
    };
    let views =
        one_view_each(nodes, legs.iter().filter(|(id, _)| !is_outdone(&nodes[id.0])).copied().collect());
    views.iter().any(|(id, _)| nodes[id.0].is_capture()).then_some(views)
}

fn is_cut_off(flow: &Flow<'_>, report: &FlowReport) -> bool {
    report.verdict.outcome == Outcome::Unknown
        && flow.legs().all(|leg| flow.node(leg[0].node).until.since(leg[0].event.time) < LAST_MOMENT)
}

/// A busy capture always ends in the middle of something. But a capture ends with its last packet, so a flow there may
/// also have waited for long. It is left out only if its target has answered other flows.
fn add_unless_usual(draft: &mut Draft, mut cut_off: Vec<(usize, FlowReport)>) {
    let delivered = draft.flows.iter().filter(|(_, flow)| flow.verdict.outcome == Outcome::Delivered);
    let target = |flow: &FlowReport| (flow.tuples[0].proto, flow.dst, flow.dport);
    let answering: HashSet<_> = delivered.map(|(_, flow)| target(flow)).collect();
    cut_off.retain(|(_, flow)| !answering.contains(&target(flow)));
    draft.flows.append(&mut cut_off);
}

/// A warning if a capture has more flows than were kept.
pub fn left_out(Recorded { label, node, legs }: &Recorded) -> Option<String> {
    (node.left_out.flows > 0).then(|| {
        format!(
            "{label} has more flows than fit in memory. podpath kept {}, and left out {} that are like those. {} of \
             the latter had a reset, an ICMP error or a retransmission. The report counts only the flows that were kept; \
             to see all of one host or port, filter the file with `tcpdump -r FILE -w NEW.pcap FILTER`",
            counted(legs.len() as u64, "flow"),
            number(node.left_out.flows),
            number(node.left_out.suffered),
        )
    })
}
