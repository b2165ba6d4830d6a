//! A flow's hops as a table. Each row says only what changed since the row above.

use std::io::{self, Write};

use textwrap::core::display_width;

use crate::diagnose::{FlowReport, HopEvent, HopReport, Outcome};
use crate::path::Direction;
use crate::prose;
use crate::render::{Page, Tone, clean, words};

/// Room that the last column needs. A node's name that would leave it less gets a line of its own.
const DETAIL_WIDTH: usize = 44;

struct Row {
    /// Only where the packet has come to another node.
    node: Option<String>,
    place: String,
    event: (Tone, &'static str),
    details: Vec<(Tone, String)>,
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
        match row.details.split_first() {
            None => page.line(&lead)?,
            Some(((tone, first), rest)) => {
                page.wrapped(&lead, &[(*tone, first)])?;
                for (tone, detail) in rest {
                    page.wrapped(&[(Tone::Plain, &indent)], &[(*tone, detail)])?;
                }
            }
        }
    }
    Ok(!rows.is_empty())
}

fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(display_width(text))))
}

fn rows(flow: &FlowReport, verbose: bool) -> Vec<Row> {
    let passes = |hop: &HopReport| matches!(hop.event, HopEvent::Hook | HopEvent::HookAccept);
    let hops: Vec<_> = flow.hops.iter().filter(|hop| verbose || !passes(hop)).collect();
    let mut above = None;
    let mut rows: Vec<_> = hops.iter().map(|&hop| row(hop, above.replace(hop), verbose)).collect();
    let ending = match flow.verdict.outcome {
        Outcome::Lost => Some((Tone::Bad, "✗", "never arrived")),
        Outcome::Unknown => Some((Tone::Unsure, "?", "not seen again")),
        _ => None,
    };
    // After a drop, nothing more is missing.
    if let Some((tone, mark, words)) = ending.filter(|_| hops.last().is_some_and(|hop| !words::is_drop(hop)))
    {
        let details = vec![(tone, words.to_owned())];
        rows.push(Row { node: None, place: String::new(), event: (tone, mark), details });
    }
    rows
}

fn row(hop: &HopReport, above: Option<&HopReport>, verbose: bool) -> Row {
    let turned = above.map_or(Direction::Request, |above| above.direction) != hop.direction;
    let above = above.filter(|_| !turned);
    let mut details = Vec::new();
    if above.is_none_or(|above| (&above.packet, &above.src, &above.dst) != (&hop.packet, &hop.src, &hop.dst))
    {
        let turn = if turned && hop.direction == Direction::Reply { "reply: " } else { "" };
        details.push((Tone::Plain, format!("{turn}{}", words::packet(hop))));
    }
    if let Some(tunnel) = hop.tunnel.as_ref().filter(|_| above.is_none_or(|above| above.tunnel != hop.tunnel))
    {
        details.push((Tone::Plain, format!("in {}", words::tunnel(tunnel))));
    }
    if let Some(pod) = hop.pod.as_ref().filter(|_| verbose && above.is_none_or(|above| above.pod != hop.pod))
    {
        details.push((Tone::Faint, format!("inside the pod {pod}")));
    }
    let times =
        if hop.count > 1 { format!(" {} times", prose::number(hop.count.into())) } else { String::new() };
    let event = match hop.event {
        HopEvent::In | HopEvent::Out => {
            if hop.count > 1 && above.is_none_or(|above| above.count != hop.count) {
                details.push((Tone::Faint, format!("seen{times}")));
            }
            (Tone::Plain, words::event(hop.event))
        }
        HopEvent::Drop | HopEvent::HookDrop => {
            details.push((Tone::Bad, format!("dropped{times}")));
            (Tone::Bad, "✗")
        }
        HopEvent::Hook | HopEvent::HookAccept | HopEvent::HookStolen => {
            details.push((Tone::Faint, words::event(hop.event).to_owned()));
            (Tone::Faint, "·")
        }
    };
    let inside = if hop.pod.is_some() { "pod " } else { "" };
    Row {
        node: above.is_none_or(|above| above.node != hop.node).then(|| clean(&hop.node).into_owned()),
        place: format!("{inside}{}", clean(&words::place(hop))),
        event,
        details,
    }
}
