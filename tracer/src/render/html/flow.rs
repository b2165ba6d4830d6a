//! One kind of flow on the page: its picture, its reasons, its way through the chains, and its hops.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::{Entry, mark, picture, prose, tone};
use crate::diagnose::{FlowReport, Verdict};
use crate::netfilter::Step;
use crate::path::Direction;
use crate::render::digest::{Digest, Kind};
use crate::render::words;

/// The style sheet indents steps this far.
const DEEPEST: usize = 6;

/// The nodes that the flow has to do with.
pub fn nodes(flow: &FlowReport) -> BTreeSet<&str> {
    let ends = [&flow.client.node, &flow.server.node, &flow.verdict.node].into_iter().flatten();
    ends.chain(flow.hops.iter().map(|hop| &hop.node)).map(String::as_str).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    Open,
    Folded,
    /// Its headline, and no more.
    Line,
}

/// The filter knows a node by its place in `all_nodes`, which is sorted. `said` are the reasons that its fault
/// has at the top of the page.
pub fn entry(
    digest: &Digest,
    entry: &Entry<'_>,
    all_nodes: &[&str],
    shown: Shown,
    said: Option<&[String]>,
) -> Markup {
    let (kind, flow, outcome) = (entry.kind, &entry.kind.flow, entry.outcome());
    let places = nodes(flow).into_iter().filter_map(|node| all_nodes.binary_search(&node).ok());
    let places = places.map(|place| place.to_string()).collect::<Vec<_>>().join(" ");
    let is_told = said.is_some() && shown == Shown::Open;
    let fate = if said.is_some() && entry.is_typical {
        words::fate(&flow.verdict)
    } else {
        words::fate_in_full(flow)
    };
    let headline = html! {
        (mark(outcome)) " " b { (words::way(flow)) } " " span.fate { (prose(&fate)) } " "
        span.faint.share { (words::share(flow, kind.count, digest.count_of_pair(kind))) }
    };
    let (id, tone, outcome) = (entry.anchor(), tone(outcome), words::outcome(outcome));
    html! {
        @if shown != Shown::Line {
            details.flow.box.(tone) id=(id) data-outcome=(outcome) data-nodes=(places) open[shown == Shown::Open] {
                summary { (headline) }
                (picture::figure(flow))
                (reasons(digest, kind, said.unwrap_or_default(), is_told))
                (chains(&flow.verdict))
                (hops(flow))
            }
        } @else {
            p.flow.line.(tone) id=(id) data-outcome=(outcome) data-nodes=(places) { (headline) }
        }
    }
}

/// A term and its definition, for a `dl`.
pub fn fix(verdict: &Verdict) -> Markup {
    html! {
        @if let Some(fix) = &verdict.fix {
            dt { "Fix" }
            dd {
                @match &verdict.fix_node {
                    Some(node) => { "On " (node) ", as root:" pre.copy { (fix) } }
                    None => (prose(fix))
                }
                @if let Some(note) = &verdict.fix_note { p { (prose(note)) } }
            }
        }
    }
}

/// A term and its definition, for a `dl`.
pub fn why(reasons: Vec<String>) -> Markup {
    html! { @if !reasons.is_empty() { dt { "Why" } dd { @for reason in reasons { p { (prose(&reason)) } } } } }
}

/// `is_told` where the top of the page has its fix.
fn reasons(digest: &Digest, kind: &Kind, said: &[String], is_told: bool) -> Markup {
    let verdict = &kind.flow.verdict;
    let own = words::reasons(verdict).filter(|reason| !said.contains(reason));
    html! {
        dl {
            (why(own.chain(digest.common_ground(kind)).collect()))
            @if !is_told { (fix(verdict)) }
            @if let Some(rule) = &verdict.rule { dt { "Rule" } dd { (words::rule(rule)) pre { (rule.text) } } }
            @for candidate in &verdict.candidates {
                @if let Some(rule) = &candidate.rule {
                    dt { "Maybe" }
                    dd { (words::candidate(rule, &candidate.reasons)) pre { (rule.text) } }
                }
            }
            dt { "Basis" }
            dd.faint { (words::basis(verdict, kind.first_seen, kind.last_seen, true)) }
        }
    }
}

/// The table that decided is shown, and those before it are folded away.
fn chains(verdict: &Verdict) -> Markup {
    let passages: Vec<_> = words::passages(&verdict.steps).collect();
    let Some(((title, deciding), earlier)) = passages.split_last() else { return html! {} };
    html! {
        h3 { "The way through the chains" }
        @if !earlier.is_empty() {
            details {
                summary.faint { "The tables that it had passed" }
                @for (title, steps) in earlier { (passage(title, steps, false)) }
            }
        }
        (passage(title, deciding, verdict.rule.is_some()))
    }
}

fn passage(title: &str, steps: &[Step], decides: bool) -> Markup {
    html! {
        h4 { (title) }
        ol.steps {
            @for (step, number) in steps.iter().zip(1..) {
                @let lit = decides && number == steps.len();
                li.lit[lit] data-depth=(step.depth.min(DEEPEST)) {
                    b { @if lit { "✗ " } (words::step_place(step)) } " " span { (words::step_text(step)) }
                }
            }
        }
    }
}

fn hops(flow: &FlowReport) -> Markup {
    html! {
        @if !flow.hops.is_empty() {
            details {
                summary.faint { "Every hop" }
                div.scroll {
                    table.hops {
                        thead { tr { @for title in ["", "Node", "Place", "Event", "Packet", "Times"] { th { (title) } } } }
                        @for hop in &flow.hops {
                            tr.lit[words::is_drop(hop)] {
                                td { @if hop.direction == Direction::Reply { "reply" } @else { "request" } }
                                td { (hop.node) }
                                td { @if let Some(pod) = &hop.pod { (pod) " " } (words::place(hop)) }
                                td { (words::event(hop.event)) }
                                td {
                                    (words::packet(hop))
                                    @if let Some(tunnel) = &hop.tunnel { br; "in " (words::tunnel(tunnel)) }
                                }
                                td { (hop.count) }
                            }
                        }
                    }
                }
            }
        }
    }
}
