//! The answers of `can-reach` and of `report --apply`.

mod changes;
mod pairs;

use std::collections::BTreeSet;
use std::io::{self, Write};

use podpath_analysis::kubernetes::{Objects, Protocol};
use podpath_analysis::policy::fix_for;
use podpath_analysis::policy::reach::{
    DecidedAction, DecidedBy, Leg, Reach, Reply, Summary, denied_questions,
};

use super::fix::Fixes;
use super::json::{field, unless_empty, write_escaped};
use super::{FixScope, Printer, Terminal, Tone, warn};

pub struct Answers<'a> {
    pub replies: &'a [Reply],
    /// Where they are the changes in a whole cluster.
    pub summary: Option<Summary>,
    pub notes: &'a [String],
    /// Those that the results are about.
    pub objects: &'a Objects,
    pub verbose: bool,
}

impl Answers<'_> {
    pub fn text(&self, out: impl Write) -> io::Result<()> {
        let mut printer = Printer::new(out, Terminal::detect());
        match self.summary {
            Some(summary) => changes::in_cluster(self, summary, &mut printer),
            None => pairs::write(self, &mut printer),
        }?;
        self.end(printer)
    }

    /// What follows a report's own text.
    pub fn text_for_flows(&self, out: impl Write) -> io::Result<()> {
        let mut printer = Printer::new(out, Terminal::detect());
        printer.blank()?;
        changes::in_flows(self, &mut printer)?;
        self.end(printer)
    }

    fn end(&self, mut printer: Printer<impl Write>) -> io::Result<()> {
        if !self.notes.is_empty() {
            printer.blank()?;
        }
        self.notes
            .iter()
            .try_for_each(|note| printer.wrapped(&[(Tone::Unsure, "! ")], &[(Tone::Plain, note)]))?;
        printer.flush()
    }

    /// The policies that allow what is denied. What they leave goes to standard error.
    pub fn fix(&self, scope: FixScope) -> anyhow::Result<String> {
        self.notes.iter().for_each(warn);
        let reasons: BTreeSet<_> = self.replies.iter().filter_map(|reply| reply.reason.as_ref()).collect();
        reasons
            .iter()
            .for_each(|reason| warn(format_args!("an answer is unknown and gets no fix, because {reason}")));
        let questions = denied_questions(self.replies, self.objects);
        if questions.is_empty() {
            warn("nothing is denied, so there is nothing to fix");
            return Ok(String::new());
        }
        let mut fixes = Fixes::default();
        fix_for(self.objects, &questions).iter().for_each(|fix| fixes.add_policy_fix(fix));
        fixes.conclude(self.objects, scope)
    }

    /// One answer a line.
    pub fn json(&self, mut out: impl Write) -> io::Result<()> {
        write!(out, "{{\"schema\":1,\"answers\":[")?;
        for (place, reply) in self.replies.iter().enumerate() {
            writeln!(out, "{}", if place == 0 { "" } else { "," })?;
            write_escaped(&serde_json::to_string(reply)?, &mut out)?;
        }
        write!(out, "\n]")?;
        self.summary.iter().try_for_each(|summary| field("summary", summary, &mut out))?;
        unless_empty("notes", self.notes, &mut out)?;
        writeln!(out, "}}")?;
        out.flush()
    }
}

fn mark(result: Reach) -> (Tone, &'static str) {
    match result {
        Reach::Allowed => (Tone::Good, "✓ "),
        Reach::Denied => (Tone::Bad, "✗ "),
        Reach::Unknown => (Tone::Unsure, "? "),
    }
}

/// As in `TCP 80`.
fn port(reply: &Reply) -> String {
    let proto = Protocol(reply.proto);
    reply.port.map_or_else(|| proto.to_string(), |port| format!("{proto} {port}"))
}

/// The result and what it rests on, as in `denied on ingress by rule 2 of GlobalNetworkPolicy block-db in tier default`.
fn outcome(reply: &Reply) -> String {
    let result = reply.result.name();
    let Some(basis) = &reply.basis else {
        return reply
            .reason
            .as_ref()
            .map_or_else(|| result.to_owned(), |reason| format!("{result}, because {reason}"));
    };
    if basis.decided_by.action == DecidedAction::DefaultAllow {
        return format!("{result}, because no policy denies it");
    }
    let host =
        basis.host_endpoint.as_ref().map(|name| format!(" of HostEndpoint {name}")).unwrap_or_default();
    let stage =
        basis.stage.and_then(|stage| stage.field()).map(|field| format!(" ({field})")).unwrap_or_default();
    let packet = match basis.packet {
        Some(Leg::Reply) => Some("the reply"),
        Some(Leg::Tunnel) => Some("the tunnel's own packets"),
        _ => None,
    };
    let place = format!("{result} on {}{host}{stage}", basis.side);
    match (&basis.decided_by, packet) {
        (DecidedBy { kind: None, tier: Some(tier), .. }, _) => {
            format!("{place}, because no policy in the {tier} tier allows {}", packet.unwrap_or("it"))
        }
        (decided_by, Some(packet)) => format!("{place} by {decided_by}, which drops {packet}"),
        (decided_by, None) => format!("{place} by {decided_by}"),
    }
}
