//! A flow's hops as a table. Each row says only what changed since the row above.

use std::io::{self, Write};

use textwrap::core::display_width;

use crate::diagnose::{FlowReport, HopEvent, HopReport, Outcome};
use crate::path::Direction;
use crate::prose::{counted, number};
use crate::render::{Page, Tone, clean, words};

/// Room that the last column needs. A node's name that would leave it less gets a line of its own.
const DETAIL_WIDTH: usize = 44;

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
    /// A row that is no hop.
    fn remark(tone: Tone, mark: &'static str, text: String) -> Self {
        Self { node: None, place: String::new(), event: (tone, mark), details: vec![Detail::new(tone, text)] }
    }
}

/// Returns whether there was a hop to write.
pub fn write(flow: &FlowReport, verbose: bool, page: &mut Page<impl Write>) -> io::Result<bool> {
    let rows = rows(flow, verbose);
    let place_width = rows.iter().map(|row| display_width(&row.place)).max().unwrap_or_default() + 2;
    let node_width = rows.iter().flat_map(|row| &row.node).map(|node| display_width(node) + 2).max();
    let node_width = node_width.filter(|width| 2 + width + place_width + 5 + DETAIL_WIDTH <= page.width());
    for row in &rows {
        if let (Some(node), None) = (&row.node, node_width) {
            page.line(&[(Tone::Plain, "  "), (Tone::Strong, node)])?;
        }
        let node = row.node.as_deref().filter(|_| node_width.is_some()).unwrap_or_default();
        let (node, place) = (padded(node, node_width.unwrap_or(2)), padded(&row.place, place_width));
        let event = padded(row.event.1, if row.details.is_empty() { 0 } else { 5 });
        let lead =
            [(Tone::Plain, "  "), (Tone::Strong, &*node), (Tone::Plain, &*place), (row.event.0, &*event)];
        let indent = padded("", lead.iter().map(|(_, text)| display_width(text)).sum());
        let room = page.width().saturating_sub(indent.len());
        let mut lines = row.details.iter().flat_map(|detail| detail.lines(room));
        match lines.next() {
            None => page.line(&lead)?,
            Some((tone, first)) => page.wrapped(&lead, &[(tone, &first)])?,
        }
        lines.try_for_each(|(tone, line)| page.wrapped(&[(Tone::Plain, &indent)], &[(tone, &line)]))?;
    }
    Ok(!rows.is_empty())
}

fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(display_width(text))))
}

fn rows(flow: &FlowReport, verbose: bool) -> Vec<Row> {
    let passes = |hop: &HopReport| matches!(hop.event, HopEvent::Hook | HopEvent::HookAccept);
    let hops: Vec<_> = flow.hops.iter().filter(|hop| verbose || !passes(hop)).collect();
    let (mut rows, mut above, mut left_out) = (Vec::new(), None, 0);
    for (place, &hop) in hops.iter().enumerate() {
        if !verbose && is_dull(flow, &hops, place) {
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
    if let Some(((tone, mark, fate), last)) = ending.zip(hops.last().filter(|hop| !words::is_drop(hop))) {
        let sent = if last.count > 1 { format!("sent{}, and ", times(last)) } else { String::new() };
        rows.push(Row::remark(tone, mark, format!("{sent}{fate}")));
    }
    rows
}

/// A loop's further rounds say nothing new, nor does the way back of an answer to the request that failed.
fn is_dull(flow: &FlowReport, hops: &[&HopReport], place: usize) -> bool {
    let (earlier, [hop, _, ..]) = hops.split_at(place) else { return false };
    let replies = || hops.iter().filter(|hop| hop.direction == Direction::Reply);
    let is_way_back = flow.verdict.direction != Some(Direction::Reply)
        && earlier.last().is_some_and(|above| above.direction == Direction::Reply)
        && replies().count() > 3
        && !replies().any(|hop| words::is_drop(hop));
    is_way_back || earlier.contains(hop)
}

fn times(hop: &HopReport) -> String {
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
        let (kind, ends) = words::tunnel_parts(tunnel);
        details.push(Detail(Tone::Plain, format!("in {kind},"), ends));
    }
    if let Some(pod) = hop.pod.as_ref().filter(|_| verbose && above.is_none_or(|above| above.pod != hop.pod))
    {
        details.push(Detail::new(Tone::Faint, format!("inside the pod {pod}")));
    }
    let mut place = words::place(hop);
    let event = match hop.event {
        HopEvent::In | HopEvent::Out => {
            if hop.count > 1 && above.map_or(verbose, |above| above.count != hop.count) {
                details.push(Detail::new(Tone::Faint, format!("seen{}", times(hop))));
            }
            (Tone::Plain, words::event(hop.event))
        }
        HopEvent::Drop | HopEvent::HookDrop => {
            let decides = flow.verdict.direction == Some(hop.direction);
            let rule = flow.verdict.rule.as_ref().filter(|_| decides && hop.hook.is_none());
            place = rule.map_or(place, |_| "netfilter".to_owned());
            let hook = rule.and_then(|rule| rule.hook).map(|hook| format!(" in {hook}")).unwrap_or_default();
            let far = words::meant_for(flow).filter(|&node| decides && node != hop.node);
            let far = far.map(|node| format!(", on its way to {node}")).unwrap_or_default();
            details.push(Detail::new(Tone::Bad, format!("dropped{}{hook}{far}", times(hop))));
            (Tone::Bad, "✗")
        }
        HopEvent::Hook | HopEvent::HookAccept | HopEvent::HookStolen => {
            details.push(Detail::new(Tone::Faint, words::event(hop.event)));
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

/// The packet where it is a new one, and else what NAT has made of it.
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
