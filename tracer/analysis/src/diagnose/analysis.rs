//! The report on whole recordings. It does not depend on their order.

use std::cell::Cell;
use std::cmp::Reverse;

use podpath_recording::Time;
use smallvec::SmallVec;

use super::context::Context;
use super::paths::PathTable;
use super::rulesets::Rulesets;
use super::transit::Transits;
use super::{FlowReport, PathReport, Report, captured, describe, words};
use crate::doctor::Facts;
use crate::kubernetes::Objects;
use crate::path::{Clocks, Flow, Leg, NodeId, Recorded, RecordedNode, join};
use crate::prose;

const MAX_NAMED: usize = 5;

pub type Legs<'a> = SmallVec<[(NodeId, &'a Leg); 2]>;

/// With each node's last state.
pub fn analyse(mut recordings: Vec<Recorded>, objects: &Objects) -> (Report, Vec<Facts>) {
    // Of two copies of one recording, one may be cut short.
    recordings.sort_by_cached_key(|Recorded { node, .. }| {
        let (header, reach) = (&node.header, Reverse((node.whole, node.until)));
        (node.is_capture(), node.name.clone(), header.started, header.id.clone(), reach)
    });
    recordings.dedup_by(|copy, kept| copy.node.header.id == kept.node.header.id);
    let mut warnings: Vec<String> = recordings.iter().filter(|one| !one.node.whole).map(cut_short).collect();
    warnings.extend(recordings.iter().filter_map(captured::left_out));

    let (mut nodes, mut legs) = (Vec::new(), Vec::new());
    for (index, recording) in recordings.into_iter().enumerate() {
        nodes.push(recording.node);
        legs.extend(recording.legs.into_iter().map(|leg| (NodeId(index), leg)));
    }
    let traces = nodes.partition_point(|node| !node.is_capture());
    tell_namesakes_apart(&mut nodes[..traces]);
    let groups = join(&nodes, &legs);
    let views =
        |group: &SmallVec<[usize; 2]>| group.iter().map(|&index| (legs[index].0, &legs[index].1)).collect();
    let connections: Vec<Legs<'_>> = groups.iter().map(views).collect();

    // The traces are judged as if there were no captures, which then add what they show.
    let mut report = of_traces(&nodes[..traces], &connections, objects);
    warnings.append(&mut report.warnings);
    if traces < nodes.len() {
        captured::add(&mut report, &nodes, &connections, objects);
    }
    let mut flows: Vec<FlowReport> = report.flows.into_iter().map(|(_, flow)| flow).collect();
    flows.sort_by_cached_key(|flow| (flow.first_seen, flow.src, flow.sport));
    warnings.append(&mut report.warnings);
    let report = Report {
        nodes: nodes.iter().map(describe::node).collect(),
        flows,
        paths: report.paths,
        warnings,
        ..Report::default()
    };
    (report, Facts::of_named_nodes(&nodes[..traces]))
}

/// A report in the making.
pub struct Draft {
    /// Each with the index of its connection.
    pub flows: Vec<(usize, FlowReport)>,
    pub paths: Vec<PathReport>,
    pub warnings: Vec<String>,
}

/// Takes only the legs of these nodes, which come first.
fn of_traces(nodes: &[RecordedNode], connections: &[Legs<'_>], objects: &Objects) -> Draft {
    let connections = || {
        let traced = connections.iter().map(|legs| legs.iter().filter(|leg| leg.0.0 < nodes.len()).copied());
        traced.map(Legs::from_iter).enumerate().filter(|(_, legs)| !legs.is_empty())
    };
    let mut clocks = Clocks::default();
    for (_, legs) in connections() {
        if clocks.wants(&legs)
            && let Some(flow) = Flow::new(nodes, &legs)
        {
            clocks.learn(&flow);
        }
    }
    clocks.settle(nodes);
    let (mut paths, needs_paths, rulesets) = (PathTable::default(), Cell::new(false), Rulesets::default());
    let no_paths = PathTable::default();
    let context = Context {
        nodes,
        clocks: &clocks,
        objects,
        rulesets: &rulesets,
        trials: &Default::default(),
        paths: &no_paths,
        needs_paths: &needs_paths,
    };
    // Most verdicts do not depend on the other flows. Those that do are given once all are counted. So are those on
    // drops, node by node, so that each node's rules are parsed once.
    let (mut flows, mut again) = (Vec::new(), Vec::new());
    for (index, legs) in connections() {
        let legs = one_view_each(nodes, legs);
        let Some(flow) = Flow::new(nodes, &legs) else { continue };
        let transits = Transits::of(&context, &flow);
        paths.add(&flow, &transits);
        if let Some(&(node, _)) = legs.iter().find(|(_, leg)| leg.troubled) {
            again.push((Some(node), index, legs));
            continue;
        }
        let report = describe::flow(context, &flow, &transits).map(|report| (index, report));
        if needs_paths.take() { again.push((None, index, legs)) } else { flows.extend(report) }
    }
    again.sort_by_key(|&(node, ..)| node);
    paths.settle();
    let context = Context { paths: &paths, ..context };
    flows.extend(again.iter().filter_map(|(_, index, legs)| {
        let flow = Flow::new(nodes, legs)?;
        Some((*index, describe::flow(context, &flow, &Transits::of(&context, &flow))?))
    }));
    let warnings = limits(nodes).into_iter().chain(out_of_step(nodes, &clocks)).collect();
    Draft { flows, paths: paths.reports(nodes), warnings }
}

fn cut_short(recording: &Recorded) -> String {
    let Recorded { label, node, .. } = recording;
    if node.is_capture() && node.until == Time(0) {
        return format!("{label} was cut short inside its first packet, as by a kill or a full disk");
    }
    format!(
        "{label} was cut short, as by a kill or a full disk; it is read up to {}",
        words::time_of_day(node.wall(node.until))
    )
}

/// Afterwards, two recordings have the same name only if they are of the same node.
pub(crate) fn tell_namesakes_apart(nodes: &mut [RecordedNode]) {
    for namesakes in nodes.chunk_by_mut(|a, b| a.name == b.name) {
        if namesakes.windows(2).any(|pair| pair[0].main_address() != pair[1].main_address()) {
            for node in namesakes {
                node.name = node
                    .main_address()
                    .map_or_else(|| node.name.clone(), |address| format!("{}@{address}", node.name));
            }
        }
    }
}

/// Where two traces ran on one node at once, keeps the legs of the one that saw more.
pub fn one_view_each<'a>(nodes: &[RecordedNode], legs: Legs<'a>) -> Legs<'a> {
    let seen = |id: NodeId| {
        legs.iter().filter(|leg| leg.0 == id).map(|(_, leg)| leg.events().count()).sum::<usize>()
    };
    let outdone = |id: NodeId| {
        let mut rivals = legs
            .iter()
            .map(|leg| leg.0)
            .filter(|&other| other != id && nodes[other.0].name == nodes[id.0].name);
        rivals.any(|other| (seen(other), other) > (seen(id), id))
    };
    legs.iter().filter(|leg| !outdone(leg.0)).copied().collect()
}

/// What the traces could not see. A limit that several share is told once.
fn limits(nodes: &[RecordedNode]) -> Vec<String> {
    let mut limits: Vec<(&str, Vec<&str>)> = Vec::new();
    for (node, limit) in
        nodes.iter().flat_map(|node| node.header.limits.iter().map(move |limit| (node, limit)))
    {
        match limits.iter_mut().find(|(known, _)| known == limit) {
            Some((_, names)) => names.push(&node.name),
            None => limits.push((limit, vec![&node.name])),
        }
    }
    limits
        .into_iter()
        .map(|(limit, names)| format!("on {}: {limit}", prose::list(&names, MAX_NAMED)))
        .collect()
}

/// Recordings that by their clocks did not run with the others, and share no packet with them either.
fn out_of_step(nodes: &[RecordedNode], clocks: &Clocks) -> Option<String> {
    let meet = |a: usize, b: usize| {
        nodes[a].apart_from(&nodes[b]).is_zero() || clocks.are_linked(NodeId(a), NodeId(b))
    };
    let usual =
        (0..nodes.len()).max_by_key(|&a| ((0..nodes.len()).filter(|&b| meet(a, b)).count(), Reverse(a)))?;
    let strays: Vec<&RecordedNode> =
        (0..nodes.len()).filter(|&other| !meet(usual, other)).map(|other| &nodes[other]).collect();
    let gap = strays.iter().map(|node| node.apart_from(&nodes[usual])).min()?;
    let names: Vec<&str> = strays.iter().map(|node| node.name.as_str()).collect();
    Some(format!(
        "the times of {} do not overlap with {}'s ({} apart), and they have no packet in common: unless the clocks \
         differ that much, trace all nodes at the same time",
        prose::list(&names, MAX_NAMED),
        nodes[usual].name,
        words::seconds(gap)
    ))
}
