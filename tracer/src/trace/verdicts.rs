//! Where a trace's verdicts go. The agent prints none, and this trait keeps the renderers out of its binary.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::{Destination, TraceOptions};
use crate::render::{self, Stream, Written};
use podpath_analysis::Command;
use podpath_analysis::diagnose::{FlowReport, Report};

pub trait Verdicts {
    fn settled(&mut self, flow: &FlowReport) -> Result<()>;
    fn finish(self: Box<Self>, report: Report) -> Result<Written>;
}

/// Called once the recording's file exists.
pub type OpenVerdicts = fn(&TraceOptions) -> Result<Option<Box<dyn Verdicts>>>;

impl<W: Write> Verdicts for Stream<W> {
    fn settled(&mut self, flow: &FlowReport) -> Result<()> {
        Stream::settled(self, flow)
    }

    fn finish(self: Box<Self>, report: Report) -> Result<Written> {
        Stream::finish(*self, report)
    }
}

pub fn on_stdout(trace_options: &TraceOptions) -> Result<Option<Box<dyn Verdicts>>> {
    let Some(format) = trace_options.format else { return Ok(None) };
    let recording = trace_options.destination.as_ref().and_then(Destination::permanent_path);
    let options = render::Options {
        recordings: trace_options.destination.iter().map(|to| to.path.clone()).collect(),
        fix_command: recording.map(|path| fix_command(path, trace_options)),
        ..trace_options.render.clone()
    };
    Ok(Some(Box::new(Stream::new(format, options, Box::new(render::stdout()) as Box<dyn Write>)?)))
}

fn fix_command(recording: &Path, trace_options: &TraceOptions) -> render::ApplyFix {
    let given = trace_options.object_files.iter().map(|file| file.display().to_string());
    let files: Vec<String> =
        given.chain(trace_options.object_files.is_empty().then(|| Command::OBJECTS_FILE.into())).collect();
    let objects = files.iter().flat_map(|file| ["--objects".to_owned(), file.clone()]);
    let report = ["report".to_owned(), recording.display().to_string()].into_iter().chain(objects);
    render::ApplyFix {
        command: Command::apply_fix(report, &[]),
        reads_saved_objects: files == [Command::OBJECTS_FILE],
    }
}
