//! A flow's hops as a table. Each row says only what changed since the row above.

use std::io::{self, Write};

use textwrap::core::display_width;

use crate::render::{Printer, Tone, clean, phrases, times};
use podpath_analysis::diagnose::{FlowReport, HopEvent, HopReport, Outcome};
use podpath_analysis::path::Direction;
use podpath_analysis::prose::{counted, number};

/// The width that the last column needs. A node's name that would leave it less gets a line of its own.
const DETAIL_WIDTH: usize = 44;

/// A node passes a packet on in microseconds, unless it waits in a queue.
const NOTABLE_HOP_MS: f64 = 10.0;

struct Row {
    /// Only where the packet has come to another node.
    node: Option<String>,
    place: String,
    event: (Tone, &'static str),
    details: Vec<Detail>,
}

/// Two parts, between which a line breaks if it must.
struct Detail(Tone, String, String);

impl Detail {
    fn new(tone: Tone, text: impl Into<String>) -> Self {
        Self(tone, text.into(), String::new())
    }

    fn lines(&self, room: usize) -> Vec<(Tone, String)> {
        let Self(tone, first, second) = self;
        match format!("{first} {second}") {
            both if second.is_empty() || display_width(&both) <= room => vec![(*tone, both)],
            _ => vec![(*tone, first.clone()), (*tone, second.clone())],
        }
    }
}

impl Row {
    /// A row that is not a hop.
    fn remark(tone: Tone, symbol: &'static str, text: String) -> Self {
        Self {
            node: None,
            place: String::new(),
            event: (tone, symbol),
            details: vec![Detail::new(tone, text)],
        }
    }
}

/// Returns whether there was a hop to write.
pub fn write(flow: &FlowReport, verbose: bool, printer: &mut Printer<impl Write>) -> io::Result<bool> {
    let rows = rows(flow, verbose);
    let place_width = rows.iter().map(|row| display_width(&row.place)).max().unwrap_or_default() + 2;
    let node_width = rows.iter().flat_map(|row| &row.node).map(|node| display_width(node) + 2).max();
    let node_width = node_width.filter(|width| 2 + width + place_width + 5 + DETAIL_WIDTH <= printer.width());
    for row in &rows {
        if let (Some(node), None) = (&row.node, node_width) {
            printer.line(&[(Tone::Plain, "  "), (Tone::Strong, node)])?;
        }
        let node = row.node.as_deref().filter(|_| node_width.is_some()).unwrap_or_default();
        let (node, place) = (padded(node, node_width.unwrap_or(2)), padded(&row.place, place_width));
        let event = padded(row.event.1, if row.details.is_empty() { 0 } else { 5 });
        let lead =
            [(Tone::Plain, "  "), (Tone::Strong, &*node), (Tone::Plain, &*place), (row.event.0, &*event)];
        let indent = padded("", lead.iter().map(|(_, text)| display_width(text)).sum());
        let room = printer.width().saturating_sub(indent.len());
        let mut lines = row.details.iter().flat_map(|detail| detail.lines(room));
        match lines.next() {
            None => printer.line(&lead)?,
            Some((tone, first)) => printer.wrapped(&lead, &[(tone, &first)])?,
        }
        lines.try_for_each(|(tone, line)| printer.wrapped(&[(Tone::Plain, &indent)], &[(tone, &line)]))?;
    }
    Ok(!rows.is_empty())
}

pub fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(display_width(text))))
}

fn rows(flow: &FlowReport, verbose: bool) -> Vec<Row> {
    let passes = |hop: &HopReport| matches!(hop.event, HopEvent::Hook | HopEvent::HookAccept);
    let hops: Vec<_> = flow.hops.iter().filter(|hop| verbose || !passes(hop)).collect();
    let (mut rows, mut above, mut left_out) = (Vec::new(), None, 0);
    for (place, &hop) in hops.iter().enumerate() {
        if !verbose && adds_nothing(flow, &hops, place) {
            left_out += 1;
            continue;
        }
        if left_out > 0 {
            rows.push(Row::remark(Tone::Faint, "…", counted(std::mem::take(&mut left_out), "more hop")));
        }
        rows.push(row(flow, hop, above.replace(hop), verbose));
    }
    let ending = match flow.verdict.outcome {
        Outcome::Lost => Some((Tone::Bad, "✗", "never arrived")),
        Outcome::Unknown => Some((Tone::Unsure, "?", "not seen again")),
        _ => None,
    };
    // After a drop, nothing more is missing.
    if let Some(((tone, symbol, result), last)) = ending.zip(hops.last().filter(|hop| !phrases::is_drop(hop)))
    {
        let sent = if last.count > 1 { format!("sent{}, and ", repeats(last)) } else { String::new() };
        rows.push(Row::remark(tone, symbol, format!("{sent}{result}")));
    }
    rows
}

/// A loop's further rounds say nothing new, nor does the return path of an answer to the request that failed.
fn adds_nothing(flow: &FlowReport, hops: &[&HopReport], place: usize) -> bool {
    let (earlier, [hop, _, ..]) = hops.split_at(place) else { return false };
    let replies = || hops.iter().filter(|hop| hop.direction == Direction::Reply);
    let is_return_path = flow.verdict.direction != Some(Direction::Reply)
        && earlier.last().is_some_and(|above| above.direction == Direction::Reply)
        && replies().count() > 3
        && !replies().any(|hop| phrases::is_drop(hop));
    is_return_path || earlier.iter().any(|earlier| phrases::is_repeat(earlier, hop))
}

fn repeats(hop: &HopReport) -> String {
    match hop.count {
        ..=1 => String::new(),
        2 => " twice".to_owned(),
        count => format!(" {} times", number(count.into())),
    }
}

fn row(flow: &FlowReport, hop: &HopReport, above: Option<&HopReport>, verbose: bool) -> Row {
    let above = above.filter(|above| above.direction == hop.direction);
    let mut details = Vec::from_iter(packet(hop, above));
    if let Some(tunnel) = hop.tunnel.as_ref().filter(|_| above.is_none_or(|above| above.tunnel != hop.tunnel))
    {
        let (kind, ends) = phrases::tunnel_parts(tunnel);
        details.push(Detail(Tone::Plain, format!("in {kind},"), ends));
    }
    if let Some(pod) = hop.pod.as_ref().filter(|_| verbose && above.is_none_or(|above| above.pod != hop.pod))
    {
        details.push(Detail::new(Tone::Faint, format!("inside the pod {pod}")));
    }
    if let Some(after) = hop.after_ms.filter(|&after| after >= NOTABLE_HOP_MS) {
        details.push(Detail::new(Tone::Faint, format!("{} later", times::duration(after))));
    }
    let mut place = phrases::place(hop);
    let event = match hop.event {
        HopEvent::In | HopEvent::Out | HopEvent::Seen => {
            if hop.count > 1 && above.map_or(verbose, |above| above.count != hop.count) {
                details.push(Detail::new(Tone::Faint, format!("seen{}", repeats(hop))));
            }
            (Tone::Plain, phrases::event(hop.event))
        }
        HopEvent::Drop | HopEvent::HookDrop => {
            let decides = flow.verdict.direction == Some(hop.direction);
            let rule = flow.verdict.rule.as_ref().filter(|_| decides && hop.hook.is_none());
            place = rule.map_or(place, |_| "netfilter".to_owned());
            let hook = rule.and_then(|rule| rule.hook).map(|hook| format!(" in {hook}")).unwrap_or_default();
            let far = phrases::destination_node(flow).filter(|&node| decides && node != hop.node);
            let far = far.map(|node| format!(", on its way to {node}")).unwrap_or_default();
            details.push(Detail::new(Tone::Bad, format!("dropped{}{hook}{far}", repeats(hop))));
            (Tone::Bad, "✗")
        }
        HopEvent::Hook | HopEvent::HookAccept | HopEvent::HookStolen => {
            details.push(Detail::new(Tone::Faint, phrases::event(hop.event)));
            (Tone::Faint, "·")
        }
    };
    let inside = if hop.pod.is_some() { "pod " } else { "" };
    Row {
        node: above.is_none_or(|above| above.node != hop.node).then(|| clean(&hop.node).into_owned()),
        place: format!("{inside}{}", clean(&place)),
        event,
        details,
    }
}

/// The packet if it is a new one, and otherwise what NAT has changed.
fn packet(hop: &HopReport, above: Option<&HopReport>) -> Option<Detail> {
    let Some(above) = above.filter(|above| above.packet == hop.packet) else {
        let turn = if above.is_none() && hop.direction == Direction::Reply { "reply: " } else { "" };
        return Some(Detail(
            Tone::Plain,
            format!("{turn}{}", hop.packet),
            format!("{} → {}", hop.src, hop.dst),
        ));
    };
    let from = (above.src != hop.src).then(|| format!("from {}", hop.src));
    let to = (above.dst != hop.dst).then(|| format!("to {}", hop.dst));
    let changes: Vec<_> = from.into_iter().chain(to).collect();
    (!changes.is_empty()).then(|| Detail(Tone::Plain, "after NAT:".to_owned(), changes.join(" ")))
}
