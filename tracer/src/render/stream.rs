//! A report that is written while its flows still arrive. A whole report uses the same code, with all flows at once.

use std::io::Write;

use anyhow::{Context, bail};

use super::fix::Fixes;
use super::groups::FlowGroups;
use super::overview::Collector;
use super::prometheus::Metrics;
use super::{Format, Options, Printer, html, json, junit, pcapng, text, warn};
use podpath_analysis::diagnose::{FlowReport, Report};

/// How many groups of flows a live trace keeps. A port scan makes a group of every port.
const MAX_LIVE_GROUPS: usize = 500;
/// The same for a whole report, whose flows are in memory anyway.
const MAX_REPORT_GROUPS: usize = 20_000;

/// How many delivered flows are kept for each of those groups, to compare the failed flows with.
const COMPARED_PER_GROUP: usize = 2;

const WRITE_ERROR: &str = "cannot write the report to standard output";

pub struct Stream<W: Write> {
    out: W,
    options: Options,
    state: FormatState,
    collector: Collector,
}

/// What each format keeps of the flows.
enum FormatState {
    Text(FlowGroups, text::LiveLines),
    Json(json::Flows),
    Html(FlowGroups, Fixes),
    Pcapng(pcapng::Verdicts),
    Junit(FlowGroups),
    Fix(Fixes),
    Prometheus(Metrics),
}

/// What the exit code depends on, besides the verdicts.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    /// `-o fix` had a NetworkPolicy to write.
    pub fix: bool,
    pub limit_exceeded: bool,
}

impl<W: Write> Stream<W> {
    pub fn new(format: Format, options: Options, out: W) -> anyhow::Result<Self> {
        Self::with_capacity(format, options, out, MAX_LIVE_GROUPS)
    }

    pub(super) fn for_whole_report(format: Format, options: Options, out: W) -> anyhow::Result<Self> {
        Self::with_capacity(format, options, out, MAX_REPORT_GROUPS)
    }

    fn with_capacity(format: Format, options: Options, out: W, max_groups: usize) -> anyhow::Result<Self> {
        let state = match format {
            Format::Text => FormatState::Text(FlowGroups::new(max_groups), text::LiveLines::default()),
            Format::Json => FormatState::Json(json::Flows::default()),
            Format::Html => FormatState::Html(FlowGroups::new(max_groups), Fixes::default()),
            Format::Junit => FormatState::Junit(FlowGroups::new(max_groups)),
            Format::Fix => FormatState::Fix(Fixes::default()),
            Format::Prometheus => FormatState::Prometheus(Metrics::new(true)),
            Format::Pcapng if options.recordings.is_empty() => {
                bail!("-o pcapng takes its packets from a recording; add `-w FILE`")
            }
            Format::Pcapng if options.terminal.is_attached => {
                bail!("-o pcapng is binary; redirect it, as in `> trace.pcapng`")
            }
            Format::Pcapng => FormatState::Pcapng(pcapng::Verdicts::default()),
        };
        let collector = Collector::new(options.limits.limits(), COMPARED_PER_GROUP * max_groups);
        Ok(Self { out, options, state, collector })
    }

    /// Takes a flow that has its verdict. Unless that is final, the flow must come again, here or at the end.
    pub fn settled(&mut self, flow: &FlowReport) -> anyhow::Result<()> {
        let flow = &*self.options.limits.limits().apply(flow);
        if let FormatState::Text(_, live_lines) = &mut self.state {
            live_lines
                .announce(flow, &mut Printer::new(&mut self.out, self.options.terminal))
                .context(WRITE_ERROR)?;
        }
        if flow.is_final { self.add(flow) } else { Ok(()) }
    }

    /// Ends the output. `report` holds the flows that were not final before.
    pub fn finish(self, report: Report) -> anyhow::Result<Written> {
        self.end(&report)
    }

    pub(super) fn end(mut self, report: &Report) -> anyhow::Result<Written> {
        let limits = self.options.limits.limits();
        report.flows.iter().try_for_each(|flow| self.add(&limits.apply(flow)))?;
        let Self { mut out, options, state, collector } = self;
        let overview = collector.finish(report);
        // These formats have no place for the limits.
        if matches!(state, FormatState::Pcapng(_) | FormatState::Fix(_) | FormatState::Prometheus(_)) {
            overview.exceeded().for_each(|result| warn(&result.summary));
        }
        let mut fix = false;
        let written = match state {
            FormatState::Text(groups, live_lines) => {
                let mut printer = Printer::new(&mut out, options.terminal);
                live_lines
                    .end(&mut printer)
                    .and_then(|()| text::write(&groups, &overview, report, &options, &mut printer))
            }
            FormatState::Json(flows) => flows.end(report, &overview, None, &mut out),
            FormatState::Html(groups, fixes) => html::write(
                &groups,
                &overview,
                report,
                &fixes.manifests(&options.objects, options.fix_scope)?,
                &options,
                &mut out,
            ),
            FormatState::Pcapng(verdicts) => Ok(pcapng::write(&verdicts, &options.recordings, &mut out)?),
            FormatState::Junit(groups) => junit::write(&groups, &overview, report, &mut out),
            FormatState::Prometheus(mut metrics) => {
                metrics.add_report(report);
                metrics.write(&mut out)
            }
            FormatState::Fix(fixes) => {
                let manifests = fixes.conclude(&options.objects, options.fix_scope)?;
                fix = !manifests.is_empty();
                out.write_all(manifests.as_bytes())
            }
        };
        written.and_then(|()| out.flush()).context(WRITE_ERROR)?;
        Ok(Written { fix, limit_exceeded: overview.exceeded().next().is_some() })
    }

    fn add(&mut self, flow: &FlowReport) -> anyhow::Result<()> {
        self.collector.add(flow);
        match &mut self.state {
            FormatState::Text(groups, _) | FormatState::Junit(groups) => groups.add(flow),
            FormatState::Json(flows) => {
                flows.add(flow, self.options.verbose, &mut self.out).context(WRITE_ERROR)?
            }
            FormatState::Html(groups, fixes) => {
                groups.add(flow);
                fixes.add(flow);
            }
            FormatState::Pcapng(verdicts) => verdicts.add(flow),
            FormatState::Fix(fixes) => fixes.add(flow),
            FormatState::Prometheus(metrics) => metrics.add_flow(flow),
        }
        Ok(())
    }
}
