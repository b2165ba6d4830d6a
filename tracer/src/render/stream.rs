//! A report that is written while its flows still arrive. A whole report goes the same way, all at once.

use std::io::Write;

use anyhow::{Context, bail};

use super::digest::Digest;
use super::fix::Fixes;
use super::{Format, Options, Page, html, json, junit, pcapng, text};
use crate::diagnose::{FlowReport, Report};

/// Kinds of flow that a live trace tells apart. A port scan makes a kind of every port.
const LIVE_KINDS: usize = 500;
/// The same for a whole report, whose flows are in memory anyway.
const REPORT_KINDS: usize = 20_000;

const CANNOT_WRITE: &str = "cannot write the report to standard output";

pub struct Stream<W: Write> {
    out: W,
    options: Options,
    sink: Sink,
}

/// What each format keeps of the flows.
enum Sink {
    Text(Digest, text::Ticker),
    Json(json::Flows),
    Html(Digest, Fixes),
    Pcapng(pcapng::Verdicts),
    Junit(Digest),
    Fix(Fixes),
}

/// What the exit code depends on, besides the verdicts.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    /// `-o fix` had a NetworkPolicy to write.
    pub fix: bool,
}

impl<W: Write> Stream<W> {
    pub fn new(format: Format, options: Options, out: W) -> anyhow::Result<Self> {
        Self::with_room(format, options, out, LIVE_KINDS)
    }

    pub(super) fn for_whole_report(format: Format, options: Options, out: W) -> anyhow::Result<Self> {
        Self::with_room(format, options, out, REPORT_KINDS)
    }

    fn with_room(format: Format, options: Options, out: W, kinds: usize) -> anyhow::Result<Self> {
        let sink = match format {
            Format::Text => Sink::Text(Digest::new(kinds), text::Ticker::default()),
            Format::Json => Sink::Json(json::Flows::default()),
            Format::Html => Sink::Html(Digest::new(kinds), Fixes::default()),
            Format::Junit => Sink::Junit(Digest::new(kinds)),
            Format::Fix => Sink::Fix(Fixes::default()),
            Format::Pcapng if options.recordings.is_empty() => {
                bail!("-o pcapng takes its packets from a recording; add `-w FILE`")
            }
            Format::Pcapng if options.terminal.is_attached => {
                bail!("-o pcapng is binary; redirect it, as in `> trace.pcapng`")
            }
            Format::Pcapng => Sink::Pcapng(pcapng::Verdicts::default()),
        };
        Ok(Self { out, options, sink })
    }

    /// Takes a flow that has its verdict. Unless that is final, the flow must come again, here or at the end.
    pub fn settled(&mut self, flow: &FlowReport) -> anyhow::Result<()> {
        if let Sink::Text(_, ticker) = &mut self.sink {
            ticker
                .announce(flow, &mut Page::new(&mut self.out, self.options.terminal))
                .context(CANNOT_WRITE)?;
        }
        if flow.is_final { self.add(flow) } else { Ok(()) }
    }

    /// Ends the output. `report` holds the flows that were not final before.
    pub fn finish(self, report: Report) -> anyhow::Result<Written> {
        self.end(&report)
    }

    pub(super) fn end(mut self, report: &Report) -> anyhow::Result<Written> {
        report.flows.iter().try_for_each(|flow| self.add(flow))?;
        let Self { mut out, options, sink } = self;
        let mut fix = false;
        let written = match sink {
            Sink::Text(digest, ticker) => {
                let mut page = Page::new(&mut out, options.terminal);
                ticker.end(&mut page).and_then(|()| text::write(&digest, report, &options, &mut page))
            }
            Sink::Json(flows) => flows.end(report, &mut out),
            Sink::Html(digest, fixes) => {
                html::write(&digest, report, &fixes.manifests(options.fix_scope)?, &options, &mut out)
            }
            Sink::Pcapng(verdicts) => Ok(pcapng::write(&verdicts, &options.recordings, &mut out)?),
            Sink::Junit(digest) => junit::write(&digest, report, &mut out),
            Sink::Fix(fixes) => {
                let manifests = fixes.conclude(options.fix_scope)?;
                fix = !manifests.is_empty();
                out.write_all(manifests.as_bytes())
            }
        };
        written.and_then(|()| out.flush()).context(CANNOT_WRITE)?;
        Ok(Written { fix })
    }

    fn add(&mut self, flow: &FlowReport) -> anyhow::Result<()> {
        match &mut self.sink {
            Sink::Text(digest, _) | Sink::Junit(digest) => digest.add(flow),
            Sink::Json(flows) => {
                flows.add(flow, self.options.verbose, &mut self.out).context(CANNOT_WRITE)?
            }
            Sink::Html(digest, fixes) => {
                digest.add(flow);
                fixes.add(flow);
            }
            Sink::Pcapng(verdicts) => verdicts.add(flow),
            Sink::Fix(fixes) => fixes.add(flow),
        }
        Ok(())
    }
}
