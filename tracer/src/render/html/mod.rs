//! One self-contained page, for the colleague who was not there: the verdicts and their fixes, the matrix of
//! clients and targets, and a diagram of each group of flows. Only the filter needs a script.

mod charts;
mod diagram;
mod flow;
mod matrix;
mod paths;
mod svg;

use std::collections::BTreeSet;
use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest as _, Sha256};

use self::flow::Shown;
use super::groups::{FlowGroup, FlowGroups};
use super::heading::Heading;
use super::overview::Overview;
use super::status::Status;
use super::{Options, clean, phrases};
use podpath_analysis::diagnose::{Outcome, Report};
use podpath_analysis::prose::{counted, number};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// Groups of flows with a diagram. Further ones get a line each, so that a port scan stays quick to open.
const MAX_DIAGRAMS: usize = 300;
/// How many faults lead the page, and how many clients, targets and fixes each names.
const MAX_FAULTS: usize = 12;
const MAX_NAMED: usize = 4;

/// A group of flows, as the page lists it.
struct Entry<'a> {
    id: usize,
    group: &'a FlowGroup,
    /// All the entries of its section have the same clause, so the section's title can show it.
    has_shared_clause: bool,
}

impl Entry<'_> {
    fn status(&self) -> Status {
        self.group.status()
    }

    /// As the filter and the matrix name it.
    fn outcome(&self) -> &'static str {
        phrases::outcome_of(&self.group.flow.verdict)
    }

    fn anchor(&self) -> String {
        format!("flow-{}", self.id)
    }
}

/// The entries that share a verdict, and the number of further flows that are not listed.
struct Section<'a> {
    entries: Vec<Entry<'a>>,
    unlisted: u64,
}

impl Section<'_> {
    /// What holds for all of its entries.
    fn shared_reasons(&self, overview: &Overview) -> Vec<String> {
        let mut each =
            self.entries.iter().map(|entry| phrases::reasons(&entry.group.flow.verdict).collect::<Vec<_>>());
        let first = each.next().unwrap_or_default();
        let mut shared =
            each.fold(first, |shared, own| shared.into_iter().filter(|it| own.contains(it)).collect());
        shared.extend(self.entries.first().and_then(|entry| overview.difference(&entry.group.flow.verdict)));
        shared
    }
}

/// `manifests` are what `-o fix` prints.
pub fn write(
    groups: &FlowGroups,
    overview: &Overview,
    report: &Report,
    manifests: &str,
    options: &Options,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut ids = 1..;
    let sections: Vec<_> = (groups.by_verdict().into_iter())
        .map(|(same_verdict, members)| {
            let has_shared_clause =
                members.array_windows().all(|[a, b]| a.flow.verdict.clause == b.flow.verdict.clause);
            let entries =
                members.into_iter().zip(&mut ids).map(|(group, id)| Entry { id, group, has_shared_clause });
            Section { entries: entries.collect(), unlisted: same_verdict.unlisted }
        })
        .collect();
    let hash = |text| STANDARD.encode(Sha256::digest(text));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'",
        hash(STYLE),
        hash(SCRIPT)
    );
    let Heading { status, text: title } =
        options.heading.clone().unwrap_or_else(|| Heading::of(groups, overview));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · podpath" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 class=(tone(status)) { (symbol(status)) " " (title) }
                    p.faint { (phrases::recorded(&report.nodes)) " " (period(&sections).unwrap_or_default()) }
                }
                main {
                    (verdicts(&sections, overview, manifests))
                    @if !report.warnings.is_empty() {
                        aside.box.unsure #warnings {
                            strong { (counted(report.warnings.len() as u64, "warning")) }
                            ul { @for warning in &report.warnings { li { (warning) } } }
                        }
                    }
                    @if sections.is_empty() {
                        @for tip in phrases::if_nothing_matched(&report.nodes) { p { (tip) } }
                    } @else {
                        (matrix::matrix(&sections))
                        (charts::section(&overview.timeline))
                        (flows(groups, overview, &sections))
                        (paths::section(&report.paths))
                    }
                    @let notes: Vec<_> = super::baseline::notes(report.baseline.as_ref()).chain(report.notes.iter().cloned()).collect();
                    @if !notes.is_empty() {
                        section #notes { h2 { "Notes" } ul { @for note in &notes { li { (note) } } } }
                    }
                    (nodes(report))
                }
                footer.faint { "Written by podpath " (env!("CARGO_PKG_VERSION")) " from packet headers alone." }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    // The templates escape markup, but leave alone what reorders text or acts on the terminal of `cat`.
    page.0.split('\n').try_for_each(|line| writeln!(out, "{}", clean(line)))
}

fn period(sections: &[Section<'_>]) -> Option<String> {
    let members = || sections.iter().flat_map(|section| &section.entries).map(|entry| entry.group);
    Some(phrases::period(
        members().map(|group| group.first_seen).min()?,
        members().map(|group| group.last_seen).max()?,
    ))
}

fn tone(status: Status) -> &'static str {
    match status {
        Status::Healthy => "good",
        Status::Unknown | Status::Degraded => "unsure",
        Status::Failed => "bad",
    }
}

fn symbol(status: Status) -> Markup {
    html! { span.symbol aria-hidden="true" { (status.symbol()) } }
}

fn verdicts(sections: &[Section<'_>], overview: &Overview, manifests: &str) -> Markup {
    let with_first = sections.iter().filter_map(|section| Some((section, section.entries.first()?)));
    let faults: Vec<_> = with_first.filter(|(_, first)| first.status() != Status::Healthy).collect();
    html! {
        section #verdicts aria-label="Verdicts" {
            @for (section, first) in faults.iter().take(MAX_FAULTS) { (fault(section, first, overview)) }
            @if faults.len() > MAX_FAULTS {
                p { "… and " (counted((faults.len() - MAX_FAULTS) as u64, "other fault")) ", among the flows below." }
            }
            @for result in &overview.limits {
                p.limit.box[result.exceeded].bad[result.exceeded].faint[!result.exceeded] { (phrases::sentence(&result.summary)) }
            }
            @if !manifests.is_empty() {
                details.box #manifests {
                    summary { "The NetworkPolicy that allows the denied flows, for " code { "kubectl apply -f -" } }
                    pre.copy { (manifests) }
                }
            }
        }
    }
}

fn fault(section: &Section<'_>, first: &Entry<'_>, overview: &Overview) -> Markup {
    let (flow, verdict) = (&first.group.flow, &first.group.flow.verdict);
    let more =
        section.entries.iter().skip(MAX_NAMED).map(|entry| entry.group.count).sum::<u64>() + section.unlisted;
    let verdicts = || section.entries.iter().map(|entry| &entry.group.flow.verdict);
    let result =
        if first.has_shared_clause { phrases::verdict_in_full(flow) } else { phrases::verdict(verdict) };
    // The summary of a degraded flow has its own numbers, so no other flow shares it.
    let own = verdict.degraded.iter().map(|degraded| phrases::sentence(&degraded.summary));
    let mut reasons: Vec<_> = own.chain(section.shared_reasons(overview)).collect();
    reasons.dedup();
    let mut printed = BTreeSet::new();
    let fixes = verdicts()
        .filter(|it| phrases::fix(it).is_some_and(|fix| printed.insert((&fix.advice, &fix.commands))))
        .take(MAX_NAMED);
    html! {
        article.box.fault.(tone(first.status())) {
            h2 { (phrases::capitalised(&result)) }
            ul {
                @for entry in section.entries.iter().take(MAX_NAMED) {
                    li { a href={ "#" (entry.anchor()) } { (phrases::client_to_server(&entry.group.flow)) } }
                }
                @if more > 0 { li.faint { "… and " (counted(more, "more flow")) } }
            }
            dl {
                (flow::why(reasons))
                @for verdict in fixes { (flow::fix(verdict)) }
                @if let Some(weakest) = verdicts().max_by_key(|verdict| verdict.evidence) {
                    dt { "Basis" } dd.faint { (phrases::evidence(weakest)) }
                }
            }
        }
    }
}

fn flows(groups: &FlowGroups, overview: &Overview, sections: &[Section<'_>]) -> Markup {
    let entries = || sections.iter().flat_map(|section| &section.entries);
    let nodes: BTreeSet<&str> = entries().flat_map(|entry| flow::nodes(&entry.group.flow)).collect();
    let nodes: Vec<&str> = nodes.into_iter().collect();
    let diagrams = (MAX_DIAGRAMS / sections.len().max(1)).max(1);
    html! {
        section #flows {
            h2 { "Flows" }
            form #filter hidden {
                fieldset {
                    legend { "Outcome" }
                    @for (outcome, count) in filter_choices(groups) {
                        label {
                            input type="checkbox" name="outcome" value=(outcome) checked;
                            " " (outcome) " " span.faint { (number(count)) }
                        }
                    }
                }
                label {
                    "Node "
                    select name="node" {
                        option value="" { "all" }
                        @for (place, node) in nodes.iter().enumerate() { option value=(place) { (node) } }
                    }
                }
                output.faint aria-live="polite" {}
            }
            @for (rank, section) in sections.iter().enumerate() {
                @let has_card = rank < MAX_FAULTS && section.entries.iter().any(|it| it.status() != Status::Healthy);
                @let printed = if has_card { section.shared_reasons(overview) } else { Vec::new() };
                @for (place, entry) in section.entries.iter().enumerate() {
                    @let shown = match place {
                        _ if place >= diagrams || rank >= MAX_DIAGRAMS => Shown::Line,
                        0 if has_card || rank == 0 || (rank < MAX_FAULTS && !entry.group.flow.verdict.remarks.is_empty()) => Shown::Open,
                        _ => Shown::Folded,
                    };
                    (flow::entry(groups, overview, entry, &nodes, shown, has_card.then_some(&printed)))
                }
                @if section.unlisted > 0 {
                    p.faint { "… and " (counted(section.unlisted, "more flow")) " with that verdict; -o json lists them." }
                }
            }
        }
    }
}

/// Each outcome with its number of flows. Degraded flows are a choice of their own.
fn filter_choices(groups: &FlowGroups) -> impl Iterator<Item = (&'static str, u64)> {
    let not_delivered = groups.outcomes.iter().filter(|&(&outcome, _)| outcome != Outcome::Delivered);
    let delivered = groups.statuses.range(Status::Degraded..).map(|(status, &count)| (status.name(), count));
    not_delivered.map(|(&outcome, &count)| (phrases::outcome(outcome), count)).chain(delivered)
}

fn nodes(report: &Report) -> Markup {
    html! {
        section #nodes {
            h2 { "Recordings" }
            table {
                thead { tr { th { "Node" } th { "Kernel" } th { "Lost events" } th { "Watched" } } }
                @for node in &report.nodes {
                    tr {
                        th scope="row" { (node.name) }
                        td { (node.kernel) }
                        td { (node.known_lost_events().map_or_else(|| "unknown".to_owned(), number)) }
                        td { (node.watched) }
                    }
                }
            }
        }
    }
}
