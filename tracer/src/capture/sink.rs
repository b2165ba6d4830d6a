//! Where a trace's records go.

use std::sync::Arc;

use anyhow::Result;
use bytesize::ByteSize;

use super::Plan;
use super::output::Output;
use crate::recording::{End, Header, NetnsId, Record, Snapshot};
use crate::render;

pub struct Sink {
    output: Option<Output>,
    /// The time of the first event that did not fit.
    full_at: Option<crate::recording::Time>,
    failure: Option<anyhow::Error>,
}

impl Sink {
    pub fn open(plan: &Plan, header: &Header, snapshots: Vec<Snapshot>) -> Result<Self> {
        let opening: Vec<Record> = snapshots.into_iter().map(Arc::new).map(Record::Snapshot).collect();
        let output = plan.destination.clone().map(|to| Output::create(to, header, &opening)).transpose()?;
        Ok(Self { output, full_at: None, failure: None })
    }

    pub fn push(&mut self, record: Record) {
        match &record {
            Record::Event(crate::recording::Event { time, .. }) | Record::Tick { time }
                if self.output.as_ref().is_some_and(Output::is_full) =>
            {
                self.full_at.get_or_insert(*time);
            }
            _ => self.with_output(|output| output.write(&record)),
        }
    }

    /// Gives the namespaces whose state a new fault calls for.
    pub fn flush(&mut self) -> Vec<NetnsId> {
        self.with_output(Output::flush);
        Vec::new()
    }

    fn with_output(&mut self, write: impl FnOnce(&mut Output) -> Result<()>) {
        if let Some(Err(error)) = self.output.as_mut().map(write) {
            (self.output, self.failure) = (None, Some(error));
        }
    }

    pub fn why_to_stop(&self) -> Option<&'static str> {
        self.failure.as_ref().map(|_| "an error").or(self.full_at.map(|_| "--max-size"))
    }

    pub fn finish(mut self, end: End) -> Result<()> {
        self.push(Record::End(End { time: self.full_at.unwrap_or(end.time), ..end }));
        if let Some(output) = self.output {
            render::error(format_args!("recorded {}", ByteSize(output.finish()?).display().si()));
        }
        self.failure.map_or(Ok(()), Err)
    }
}
