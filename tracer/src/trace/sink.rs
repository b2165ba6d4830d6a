//! Where a trace's records go: into the recording, and through the diagnosis to standard output.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bytesize::ByteSize;

use super::TraceOptions;
use super::memory::RuleBudget;
use super::output::{Destination, Output};
use super::verdicts::{OpenVerdicts, Verdicts};
use crate::render::{self, Format};
use podpath_analysis::diagnose::{Live, Outcome, Settled, WantedSnapshots};
use podpath_recording::{End, Event, Header, Record, Snapshot, Time};

/// What a trace's exit code depends on.
pub struct Conclusion {
    pub worst: Option<Outcome>,
    /// Absent if no verdicts were printed.
    pub written: Option<render::Written>,
}

pub struct Sink {
    /// It runs even where no verdict is printed, because it says when a snapshot is needed.
    live: Live,
    rule_budget: RuleBudget,
    verdicts: Option<Box<dyn Verdicts>>,
    output: Option<Output>,
    /// The file to name at the end.
    path: Option<PathBuf>,
    failures_only: bool,
    /// JSON lists each flow, where the other formats only count the delivered ones.
    prints_delivered: bool,
    stop_on_fault: bool,
    has_fault: bool,
    worst: Option<Outcome>,
    lost_events: u64,
    /// The time of the first record that did not fit.
    full_at: Option<Time>,
    failure: Option<anyhow::Error>,
}

impl Sink {
    pub fn open(
        trace_options: &TraceOptions,
        open_verdicts: OpenVerdicts,
        header: &Header,
        snapshots: Vec<Snapshot>,
    ) -> Result<Self> {
        let opening: Vec<Record> = snapshots.into_iter().map(Arc::new).map(Record::Snapshot).collect();
        let output =
            trace_options.destination.clone().map(|to| Output::create(to, header, &opening)).transpose()?;
        let mut live = Live::new(
            header,
            trace_options.render.objects.clone(),
            trace_options.failures_only && output.is_some(),
        );
        let mut rule_budget = RuleBudget::default();
        opening
            .iter()
            .for_each(|record| live.push(rule_budget.without_rules(record).as_ref().unwrap_or(record)));

        let path =
            trace_options.destination.as_ref().and_then(Destination::permanent_path).map(PathBuf::from);
        Ok(Self {
            live,
            rule_budget,
            verdicts: open_verdicts(trace_options)?,
            output,
            path,
            failures_only: trace_options.failures_only,
            prints_delivered: !(trace_options.failures_only && trace_options.format == Some(Format::Json)),
            stop_on_fault: trace_options.stop_on_fault,
            has_fault: false,
            worst: None,
            lost_events: 0,
            full_at: None,
            failure: None,
        })
    }

    pub fn push(&mut self, record: Record) {
        self.live.push(self.rule_budget.without_rules(&record).as_ref().unwrap_or(&record));
        // A flow that `End` settles must be written before it.
        self.print_settled();
        match record {
            Record::Event(_) if self.failures_only => return,
            Record::Loss(loss) => self.lost_events += loss.events,
            _ => {}
        }
        self.record(record);
    }

    /// Gives the namespaces that need a snapshot because of a new fault.
    pub fn flush(&mut self) -> WantedSnapshots {
        self.with_output(Output::flush);
        self.live.take_wanted_snapshots()
    }

    pub fn why_to_stop(&self) -> Option<&'static str> {
        let reasons = [
            (self.failure.is_some(), "an error"),
            (self.full_at.is_some(), "--max-size"),
            (self.stop_on_fault && self.has_fault, "--stop-on-fault"),
        ];
        reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }

    /// The verdicts are printed even where the recording could not be written.
    pub fn finish(mut self, end: End) -> Result<Conclusion> {
        self.push(Record::End(end));
        match self.output.take().map(Output::finish).transpose() {
            Ok(size) => self.announce(size),
            Err(error) => self.failure = Some(error),
        }
        let report = self.live.finish();
        let written = self.verdicts.map(|verdicts| verdicts.finish(report)).transpose();
        self.failure.map_or(Ok(()), Err)?;
        Ok(Conclusion { worst: self.worst, written: written? })
    }

    fn announce(&self, size: Option<u64>) {
        if self.full_at.is_some() {
            render::warn("The trace ended at --max-size. Raise that, or add --ring or --failures-only.");
        }
        if self.lost_events != 0 {
            render::warn(format_args!(
                "{} lost, and the recording says when. Use narrower selectors to record fewer events.",
                if self.lost_events == 1 {
                    "1 event was".into()
                } else {
                    format!("{} events were", self.lost_events)
                }
            ));
        }
        if let (Some(path), Some(size)) = (&self.path, size) {
            render::error(format_args!("wrote {} ({})", path.display(), ByteSize(size).display().si()));
        }
    }

    fn print_settled(&mut self) {
        while let Some(Settled { report, events, is_routine }) = self.live.next_settled() {
            events.into_iter().for_each(|event| self.record(Record::Event(event)));
            if self.failures_only && is_routine {
                continue;
            }
            let outcome = report.verdict.outcome;
            self.has_fault |= outcome.is_failure();
            if report.is_final {
                self.worst = Some(self.worst.map_or(outcome, |worst| worst.min(outcome)));
            }
            if let Some(verdicts) = &mut self.verdicts
                && (self.prints_delivered || outcome != Outcome::Delivered)
                && let Err(error) = verdicts.settled(&report)
            {
                (self.verdicts, self.failure) = (None, Some(error));
            }
        }
    }

    fn record(&mut self, mut record: Record) {
        match &mut record {
            Record::Event(Event { time, .. }) | Record::Tick { time }
                if self.output.as_ref().is_some_and(Output::is_full) =>
            {
                self.full_at.get_or_insert(*time);
                return;
            }
            // A packet's absence says nothing from where the recording was full.
            Record::End(end) => end.time = self.full_at.unwrap_or(end.time),
            _ => {}
        }
        self.with_output(|output| output.write(&record));
    }

    fn with_output(&mut self, write: impl FnOnce(&mut Output) -> Result<()>) {
        if let Some(Err(error)) = self.output.as_mut().map(write) {
            (self.output, self.failure) = (None, Some(error));
        }
    }
}
