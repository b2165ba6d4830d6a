//! The text for what a change does, with similar answers shown once.

use std::collections::BTreeSet;
use std::io::{self, Write};

use foldhash::HashMap;
use podpath_analysis::policy::Side;
use podpath_analysis::policy::reach::{Reach, Reply, Summary};
use podpath_analysis::prose::{counted, list, number, sentence};

use super::{Answers, mark, outcome, port};
use crate::render::{Printer, Tone};

const MAX_GROUPS: usize = 20;
const MAX_NAMED: usize = 6;

pub fn in_cluster(
    answers: &Answers<'_>,
    summary: Summary,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let among = format!(
        "{} among {}, the nodes and the API server",
        counted(summary.compared as u64, "connection"),
        counted(summary.workloads as u64, "workload")
    );
    heading(&among, [summary.newly_denied, summary.newly_allowed, summary.unknown], printer)?;
    groups(answers.replies.iter(), answers.verbose, printer)?;
    if summary.not_listed > 0 {
        let more = number(summary.not_listed as u64);
        printer.paragraph(
            0,
            Tone::Plain,
            &format!("{more} more are only counted. Ask about them with --from and --to."),
        )?;
    }
    Ok(())
}

pub fn in_flows(answers: &Answers<'_>, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let is_changed = |reply: &&Reply| reply.before != Some(reply.result) || reply.result == Reach::Unknown;
    let changed = || answers.replies.iter().filter(is_changed);
    let count = |result| changed().filter(|it| it.result == result).filter_map(|it| it.flows).sum();
    let all = answers.replies.iter().filter_map(|reply| reply.flows).sum::<usize>();
    let counts = [Reach::Denied, Reach::Allowed, Reach::Unknown].map(count);
    heading(&counted(all as u64, "recorded flow"), counts, printer)?;
    groups(changed(), answers.verbose, printer)
}

fn heading(
    all: &str,
    [denied, allowed, unknown]: [usize; 3],
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let [denies, allows, doubts] = [denied, allowed, unknown].map(|count| number(count as u64));
    let effect = match (denied, allowed) {
        (0, 0) if unknown > 0 => format!("has an unknown effect on {doubts}"),
        (0, 0) => "affects none".to_owned(),
        (_, 0) => format!("denies {denies}"),
        (0, _) => format!("allows {allows}, and denies none"),
        _ => format!("denies {denies} and allows {allows}"),
    };
    let rest = if unknown > 0 && denied + allowed > 0 {
        format!(" Its effect on {doubts} is unknown.")
    } else {
        String::new()
    };
    printer.paragraph(0, Tone::Strong, &format!("Of {all}, the change {effect}.{rest}"))
}

/// Answers with one outcome, from each of some clients to each of some targets.
struct Group<'a> {
    first: &'a Reply,
    clients: BTreeSet<&'a str>,
    targets: BTreeSet<(&'a str, String)>,
}

/// First one group for each target, or for each client where its egress decides. Then equal lists are joined.
fn grouped<'a>(replies: impl Iterator<Item = &'a Reply>) -> Vec<Group<'a>> {
    let is_by_client = |reply: &Reply| {
        reply.role.is_none() && reply.basis.as_ref().is_some_and(|it| it.side == Side::Egress)
    };
    let singles = replies.map(|reply| Group {
        first: reply,
        clients: [reply.from.as_str()].into(),
        targets: [(reply.to.as_str(), port(reply))].into(),
    });
    let by_end = joined(singles, is_by_client);
    joined(by_end.into_iter(), |reply| !is_by_client(reply))
}

/// Joins the groups that have the same outcome, and the same clients or else the same targets.
fn joined<'a>(
    groups: impl Iterator<Item = Group<'a>>,
    by_clients: impl Fn(&Reply) -> bool,
) -> Vec<Group<'a>> {
    let (mut joined, mut places) = (Vec::<Group>::new(), HashMap::default());
    for group in groups {
        let first = group.first;
        let shared = if by_clients(first) { Ok(group.clients.clone()) } else { Err(group.targets.clone()) };
        let place =
            *places.entry((outcome(first), first.before, &first.role, shared)).or_insert(joined.len());
        match joined.get_mut(place) {
            Some(known) => {
                known.clients.extend(group.clients);
                known.targets.extend(group.targets);
            }
            None => joined.push(group),
        }
    }
    joined
}

fn groups<'a>(
    replies: impl Iterator<Item = &'a Reply>,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let groups = grouped(replies);
    let (max_groups, max_named) = if verbose { (usize::MAX, usize::MAX) } else { (MAX_GROUPS, MAX_NAMED) };
    for Group { first, clients, targets } in groups.iter().take(max_groups) {
        let role = first.role.as_ref().map(|role| format!("Calls to {role}: ")).unwrap_or_default();
        let was =
            first.before.filter(|&before| before != first.result).map(|it| format!(" It was {}.", it.name()));
        let text = format!("{}{}", sentence(&format!("{role}{}", outcome(first))), was.unwrap_or_default());
        printer.blank()?;
        printer.wrapped(&[mark(first.result)], &[(Tone::Strong, &text)])?;
        printer.field("From", Tone::Plain, &list(&Vec::from_iter(clients), max_named))?;
        let targets = Vec::from_iter(targets);
        let by_name = targets.chunk_by(|one, next| one.0 == next.0).map(|ports| {
            format!(
                "{} ({})",
                ports[0].0,
                ports.iter().map(|it| it.1.as_str()).collect::<Vec<_>>().join(", ")
            )
        });
        printer.field("To", Tone::Plain, &list(&by_name.collect::<Vec<_>>(), max_named))?;
    }
    if groups.len() > max_groups {
        let more = counted((groups.len() - max_groups) as u64, "more group");
        printer.blank()?;
        printer.paragraph(0, Tone::Plain, &format!("-v or -o json shows {more}."))?;
    }
    Ok(())
}
