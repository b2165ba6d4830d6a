//! Who reached what: a row for each target, a column for each client.

use foldhash::HashMap;
use maud::{Markup, html};

use super::{Entry, Section, symbol, tone};
use crate::render::phrases;
use podpath_analysis::prose::{counted, number};

/// Past these, a table says less than the list of flows. The failures get their places first.
const MAX_CLIENTS: usize = 16;
const MAX_TARGETS: usize = 40;

struct Cell<'a> {
    /// The first entry, which is the worst.
    worst: &'a Entry<'a>,
    /// The flows with that one's outcome, and all of them.
    alike: u64,
    all: u64,
}

pub fn matrix(sections: &[Section<'_>]) -> Markup {
    let (mut clients, mut targets, mut left_out) = (Vec::new(), Vec::new(), 0);
    let mut cells: HashMap<(String, String), Cell<'_>> = HashMap::default();
    for entry in sections.iter().flat_map(|section| &section.entries) {
        let (client, target) = (phrases::client(&entry.group.flow), phrases::target(&entry.group.flow));
        let fits = |names: &[String], name, most| names.len() < most || names.contains(name);
        if !fits(&clients, &client, MAX_CLIENTS) || !fits(&targets, &target, MAX_TARGETS) {
            left_out += entry.group.count;
            continue;
        }
        for (names, name) in [(&mut clients, &client), (&mut targets, &target)] {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        let cell = cells.entry((client, target)).or_insert(Cell { worst: entry, alike: 0, all: 0 });
        cell.all += entry.group.count;
        cell.alike += if entry.outcome() == cell.worst.outcome() { entry.group.count } else { 0 };
    }
    clients.sort();
    html! {
        section #matrix {
            h2 { "Clients and targets" }
            div.scroll {
                table {
                    thead {
                        tr {
                            th.faint { "to ↓ from →" }
                            @for client in &clients { th scope="col" { (client) } }
                        }
                    }
                    @for target in &targets {
                        tr {
                            th scope="row" { (target) }
                            @for client in &clients { (cell(cells.get(&(client.clone(), target.clone())))) }
                        }
                    }
                }
            }
            @if left_out > 0 { p.faint { "The table has no room for " (counted(left_out, "more flow")) "." } }
        }
    }
}

fn cell(cell: Option<&Cell<'_>>) -> Markup {
    let Some(&Cell { worst, alike, all }) = cell else { return html! { td.faint title="no flow" { "·" } } };
    html! {
        td class=(tone(worst.status())) {
            a href={ "#" (worst.anchor()) } title=(phrases::verdict(&worst.group.flow.verdict)) {
                (symbol(worst.status())) " " (worst.outcome())
            }
            @if all > 1 {
                " " span.faint { @if alike < all { (number(alike)) " of " } @else { "all " } (number(all)) }
            }
        }
    }
}
