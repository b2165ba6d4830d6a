//! Who reached what: a row for each target, a column for each client.

use foldhash::HashMap;
use maud::{Markup, html};

use super::{Entry, Group, mark, tone};
use crate::prose::{counted, number};
use crate::render::words;

/// Past these, a table says less than the list of flows. The failures get their places first.
const MOST_CLIENTS: usize = 16;
const MOST_TARGETS: usize = 40;

struct Cell<'a> {
    /// The first entry, which is the worst.
    worst: &'a Entry<'a>,
    /// The flows with that one's outcome, and all of them.
    alike: u64,
    all: u64,
}

pub fn matrix(groups: &[Group<'_>]) -> Markup {
    let (mut clients, mut targets, mut left_out) = (Vec::new(), Vec::new(), 0);
    let mut cells: HashMap<(String, String), Cell<'_>> = HashMap::default();
    for entry in groups.iter().flat_map(|group| &group.entries) {
        let (client, target) = (words::client(&entry.kind.flow), words::target(&entry.kind.flow));
        let fits = |names: &[String], name, most| names.len() < most || names.contains(name);
        if !fits(&clients, &client, MOST_CLIENTS) || !fits(&targets, &target, MOST_TARGETS) {
            left_out += entry.kind.count;
            continue;
        }
        for (names, name) in [(&mut clients, &client), (&mut targets, &target)] {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        let cell = cells.entry((client, target)).or_insert(Cell { worst: entry, alike: 0, all: 0 });
        cell.all += entry.kind.count;
        cell.alike += if entry.outcome() == cell.worst.outcome() { entry.kind.count } else { 0 };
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
        td class=(tone(worst.outcome())) {
            a href={ "#" (worst.anchor()) } title=(words::fate(&worst.kind.flow.verdict)) {
                (mark(worst.outcome())) " " (words::outcome(worst.outcome()))
            }
            @if all > 1 {
                " " span.faint { @if alike < all { (number(alike)) " of " } @else { "all " } (number(all)) }
            }
        }
    }
}
