//! One group of flows on the page: its diagram, its reasons, its path through the chains, and its hops.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::{Entry, svg, symbol, tone};
use crate::render::groups::{FlowGroup, FlowGroups};
use crate::render::overview::Overview;
use crate::render::{phrases, times};
use podpath_analysis::diagnose::{FlowReport, Verdict};
use podpath_analysis::path::Direction;
use podpath_netfilter::RuleStep;

/// The style sheet indents steps this far.
const MAX_INDENT_DEPTH: usize = 6;

/// The nodes that the flow involves.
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

/// The filter knows a node by its index in `all_nodes`, which is sorted. `printed` are the reasons that its fault
/// has at the top of the page.
pub fn entry(
    groups: &FlowGroups,
    overview: &Overview,
    entry: &Entry<'_>,
    all_nodes: &[&str],
    shown: Shown,
    printed: Option<&[String]>,
) -> Markup {
    let (group, flow, status) = (entry.group, &entry.group.flow, entry.status());
    let places = nodes(flow).into_iter().filter_map(|node| all_nodes.binary_search(&node).ok());
    let places = places.map(|place| place.to_string()).collect::<Vec<_>>().join(" ");
    let fix_is_above = printed.is_some() && shown == Shown::Open;
    let result = if printed.is_some() && entry.has_shared_clause {
        phrases::verdict(&flow.verdict)
    } else {
        phrases::verdict_in_full(flow)
    };
    let headline = html! {
        (symbol(status)) " " b { (phrases::client_to_server(flow)) } " " span.result { (result) } " "
        span.faint.share { (phrases::in_parentheses(phrases::share(flow, group.count, groups.count_of_pair(group)))) }
    };
    let (id, tone, outcome) = (entry.anchor(), tone(status), entry.outcome());
    html! {
        @if shown != Shown::Line {
            details.flow.box.(tone) id=(id) data-outcome=(outcome) data-nodes=(places) open[shown == Shown::Open] {
                summary { (headline) }
                (svg::figure(flow))
                (reasons(overview, group, printed.unwrap_or_default(), fix_is_above))
                (chains(&flow.verdict))
                (hops(flow))
            }
        } @else {
            p.flow.line.(tone) id=(id) data-outcome=(outcome) data-nodes=(places) { (headline) }
        }
    }
}

/// Terms and their definitions, for a `dl`.
pub fn fix(verdict: &Verdict) -> Markup {
    let in_turn = |fix| {
        [("Fix", fix)].into_iter().chain(podpath_analysis::Fix::following(fix).map(|next| ("Then", next)))
    };
    html! {
        @for (term, fix) in phrases::fix(verdict).into_iter().flat_map(in_turn) {
            dt { (term) }
            dd {
                @if let Some(advice) = &fix.advice { p { (advice) } }
                @for (location, commands) in fix.by_location() {
                    @if let Some(heading) = location.heading() { (heading) }
                    @for command in commands { pre.copy { (command) } }
                }
                @for remark in fix.remarks() { p { (remark) } }
            }
        }
    }
}

/// A term and its definition, for a `dl`.
pub fn why(reasons: Vec<String>) -> Markup {
    html! { @if !reasons.is_empty() { dt { "Why" } dd { @for reason in reasons { p { (reason) } } } } }
}

fn reasons(overview: &Overview, group: &FlowGroup, printed: &[String], fix_is_above: bool) -> Markup {
    let verdict = &group.flow.verdict;
    let reasons = phrases::reasons(verdict).chain(overview.difference(verdict));
    html! {
        dl {
            (why(reasons.filter(|reason| !printed.contains(reason)).collect()))
            @if let Some(times) = group.times.in_words() { dt { "Time" } dd { (times) } }
            @if !fix_is_above { (fix(verdict)) }
            @if let Some(rule) = &verdict.rule { dt { "Rule" } dd { (phrases::rule(rule)) pre { (rule.text) } } }
            @for candidate in &verdict.candidates {
                @if let Some(rule) = &candidate.rule {
                    dt { "Maybe" }
                    dd { (phrases::candidate(rule, &candidate.reasons)) pre { (rule.text) } }
                }
            }
            @if !verdict.steering.is_empty() {
                dt { "Steering" }
                dd {
                    @for one in verdict.steering.iter() {
                        p { (one.summary) }
                        @if let Some(rule) = &one.rule { pre { (rule.text) } }
                    }
                }
            }
            dt { "Basis" }
            dd.faint { (phrases::basis(verdict, group.first_seen, group.last_seen, true)) }
        }
    }
}

/// The table that decided is shown, and those before it are folded away.
fn chains(verdict: &Verdict) -> Markup {
    let tables: Vec<_> = phrases::steps_by_table(&verdict.steps).collect();
    let Some(((title, deciding), earlier)) = tables.split_last() else { return html! {} };
    html! {
        h3 { "The path through the chains" }
        @if !earlier.is_empty() {
            details {
                summary.faint { "Earlier tables" }
                @for (title, steps) in earlier { (table_steps(title, steps, false)) }
            }
        }
        (table_steps(title, deciding, verdict.rule.is_some()))
    }
}

fn table_steps(title: &str, steps: &[RuleStep], decides: bool) -> Markup {
    html! {
        h4 { (title) }
        ol.steps {
            @for (step, number) in steps.iter().zip(1..) {
                @let highlighted = decides && number == steps.len();
                li.highlighted[highlighted] data-depth=(step.depth.min(MAX_INDENT_DEPTH)) {
                    b { @if highlighted { "✗ " } (phrases::step_place(step)) } " " span { (phrases::step_text(step)) }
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
                        thead { tr { @for title in ["", "Node", "Place", "Event", "Packet", "Count", "Delay"] { th { (title) } } } }
                        @for hop in &flow.hops {
                            tr.highlighted[phrases::is_drop(hop)] {
                                td { @if hop.direction == Direction::Reply { "reply" } @else { "request" } }
                                td { (hop.node) }
                                td { @if let Some(pod) = &hop.pod { (pod) " " } (phrases::place(hop)) }
                                td { (phrases::event(hop.event)) }
                                td {
                                    (phrases::packet(hop))
                                    @if let Some(tunnel) = &hop.tunnel { br; "in " (phrases::tunnel(tunnel)) }
                                }
                                td { (hop.count) }
                                td { (hop.after_ms.map(times::duration).unwrap_or_default()) }
                            }
                        }
                    }
                }
            }
        }
    }
}
