//! One self-contained page, for the colleague who was not there: the verdicts and their fixes, the matrix of
//! clients and targets, and a picture of each kind of flow. Only the filter needs a script.

mod flow;
mod matrix;
mod picture;
mod route;

use std::collections::BTreeSet;
use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest as _, Sha256};

use self::flow::Shown;
use super::digest::{Digest, Kind};
use super::{Options, clean, words};
use crate::diagnose::{Outcome, Report};
use crate::prose::{counted, number};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// Kinds of flow with a picture. Further ones get a line each, so that a port scan stays quick to open.
const PICTURES: usize = 300;
/// How many faults lead the page, and how many clients, targets and fixes each names.
const FAULTS: usize = 12;
const NAMED: usize = 4;

/// A kind of flow, as the page lists it.
struct Entry<'a> {
    id: usize,
    kind: &'a Kind,
    /// All the entries of its group have its clause, so that the group's title can have it.
    is_typical: bool,
}

impl Entry<'_> {
    fn outcome(&self) -> Outcome {
        self.kind.flow.verdict.outcome
    }

    fn anchor(&self) -> String {
        format!("flow-{}", self.id)
    }
}

/// The entries that met one fate, and the flows for which the digest had no room.
struct Group<'a> {
    entries: Vec<Entry<'a>>,
    unlisted: u64,
}

impl Group<'_> {
    /// What holds for all of its entries.
    fn shared_reasons(&self) -> Vec<String> {
        let mut each =
            self.entries.iter().map(|entry| words::reasons(&entry.kind.flow.verdict).collect::<Vec<_>>());
        let first = each.next().unwrap_or_default();
        each.fold(first, |shared, own| shared.into_iter().filter(|reason| own.contains(reason)).collect())
    }
}

/// `manifests` are what `-o fix` prints.
pub fn write(
    digest: &Digest,
    report: &Report,
    manifests: &str,
    options: &Options,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut ids = 1..;
    let groups: Vec<_> = (digest.fates().into_iter())
        .map(|(fate, kinds)| {
            let is_typical =
                kinds.array_windows().all(|[a, b]| a.flow.verdict.clause == b.flow.verdict.clause);
            let entries = kinds.into_iter().zip(&mut ids).map(|(kind, id)| Entry { id, kind, is_typical });
            Group { entries: entries.collect(), unlisted: fate.unlisted }
        })
        .collect();
    let hash = |text| STANDARD.encode(Sha256::digest(text));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'",
        hash(STYLE),
        hash(SCRIPT)
    );
    let (outcome, title) = options.title.clone().unwrap_or_else(|| title(digest));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "podpath: " (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 class=(tone(outcome)) { (mark(outcome)) " " (title) }
                    p.faint { (words::recorded(&report.nodes)) " " (period(&groups).unwrap_or_default()) }
                }
                main {
                    (verdicts(&groups, manifests))
                    @for warning in &report.warnings { p.box.unsure { strong { "Warning: " } (warning) } }
                    @if groups.is_empty() {
                        @for tip in words::IF_NOTHING_MATCHED { p { (prose(tip)) } }
                    } @else {
                        (matrix::matrix(&groups))
                        (flows(digest, &groups))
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

fn title(digest: &Digest) -> (Outcome, String) {
    let count = |wanted: fn(Outcome) -> bool| -> u64 {
        digest.outcomes.iter().filter(|&(&outcome, _)| wanted(outcome)).map(|(_, count)| count).sum()
    };
    let all = counted(digest.total(), "flow");
    match (count(Outcome::is_failure), count(|outcome| outcome == Outcome::Unknown)) {
        _ if digest.total() == 0 => (Outcome::Unknown, "No flow matched, so there is no verdict".to_owned()),
        (0, 0) => (Outcome::Delivered, format!("No fault found: {all} delivered")),
        (0, unknown) => (Outcome::Unknown, format!("Inconclusive: {} of {all} unknown", number(unknown))),
        (failed, _) => (Outcome::Dropped, format!("{} of {all} failed", number(failed))),
    }
}

fn period(groups: &[Group<'_>]) -> Option<String> {
    let kinds = || groups.iter().flat_map(|group| &group.entries).map(|entry| entry.kind);
    Some(words::period(kinds().map(|kind| kind.first_seen).min()?, kinds().map(|kind| kind.last_seen).max()?))
}

fn tone(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Delivered => "good",
        Outcome::Unknown => "unsure",
        _ => "bad",
    }
}

fn mark(outcome: Outcome) -> Markup {
    html! { span.mark aria-hidden="true" { (words::mark(outcome)) } }
}

/// A sentence, with what stands in backticks as code.
fn prose(text: &str) -> Markup {
    let paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @for (place, part) in text.split(|c| c == '`' && paired).enumerate() {
            @if place % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn verdicts(groups: &[Group<'_>], manifests: &str) -> Markup {
    let led = groups.iter().filter_map(|group| Some((group, group.entries.first()?)));
    let faults: Vec<_> = led.filter(|(_, first)| first.outcome() != Outcome::Delivered).collect();
    html! {
        section #verdicts aria-label="Verdicts" {
            @for (group, first) in faults.iter().take(FAULTS) { (fault(group, first)) }
            @if faults.len() > FAULTS {
                p { "… and " (counted((faults.len() - FAULTS) as u64, "further fault")) ", among the flows below." }
            }
            @if !manifests.is_empty() {
                details.box #manifests {
                    summary { "The NetworkPolicy that admits the denied flows, for " code { "kubectl apply -f -" } }
                    pre.copy { (manifests) }
                }
            }
        }
    }
}

fn fault(group: &Group<'_>, first: &Entry<'_>) -> Markup {
    let (flow, verdict) = (&first.kind.flow, &first.kind.flow.verdict);
    let more = group.entries.iter().skip(NAMED).map(|entry| entry.kind.count).sum::<u64>() + group.unlisted;
    let verdicts = || group.entries.iter().map(|entry| &entry.kind.flow.verdict);
    let mut fate = if first.is_typical { words::fate_in_full(flow) } else { words::fate(verdict) };
    fate.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    let mut said = BTreeSet::new();
    let fixes = verdicts().filter(|it| it.fix.is_some() && said.insert((&it.fix, &it.fix_node))).take(NAMED);
    html! {
        article.box.fault.(tone(verdict.outcome)) {
            h2 { (prose(&fate)) }
            ul {
                @for entry in group.entries.iter().take(NAMED) {
                    li { a href={ "#" (entry.anchor()) } { (words::way(&entry.kind.flow)) } }
                }
                @if more > 0 { li.faint { "… and " (counted(more, "more flow")) } }
            }
            dl {
                (flow::why(group.shared_reasons()))
                @for verdict in fixes { (flow::fix(verdict)) }
                @if let Some(weakest) = verdicts().map(|verdict| verdict.evidence).max() {
                    dt { "Basis" } dd.faint { (words::evidence(weakest)) }
                }
            }
        }
    }
}

fn flows(digest: &Digest, groups: &[Group<'_>]) -> Markup {
    let entries = || groups.iter().flat_map(|group| &group.entries);
    let nodes: BTreeSet<&str> = entries().flat_map(|entry| flow::nodes(&entry.kind.flow)).collect();
    let nodes: Vec<&str> = nodes.into_iter().collect();
    let pictures = (PICTURES / groups.len().max(1)).max(1);
    html! {
        section #flows {
            h2 { "Flows" }
            form #filter hidden {
                fieldset {
                    legend { "Outcome" }
                    @for (&outcome, &count) in &digest.outcomes {
                        label {
                            input type="checkbox" name="outcome" value=(words::outcome(outcome)) checked;
                            " " (words::outcome(outcome)) " " span.faint { (number(count)) }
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
            @for (rank, group) in groups.iter().enumerate() {
                @let has_card = rank < FAULTS && group.entries.iter().any(|it| it.outcome() != Outcome::Delivered);
                @let said = if has_card { group.shared_reasons() } else { Vec::new() };
                @for (place, entry) in group.entries.iter().enumerate() {
                    @let shown = match place {
                        _ if place >= pictures || rank >= PICTURES => Shown::Line,
                        0 if has_card || rank == 0 || (rank < FAULTS && !entry.kind.flow.verdict.why.is_empty()) => Shown::Open,
                        _ => Shown::Folded,
                    };
                    (flow::entry(digest, entry, &nodes, shown, has_card.then_some(&said)))
                }
                @if group.unlisted > 0 {
                    p.faint { "… and " (counted(group.unlisted, "more flow")) " with that verdict; -o json lists them." }
                }
            }
        }
    }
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
                        td { (number(node.lost_events)) }
                        td { (node.watched) }
                    }
                }
            }
        }
    }
}
