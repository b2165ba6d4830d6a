//! Reads recordings.

use std::fs::File;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Context;
use podpath_analysis::path::Recorded;
use podpath_recording::{ReadError, Reader};

const READER_THREADS: usize = 4;

/// Whether a file of this name, in a folder, is read as a recording.
pub fn is_recording(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "podpath")
}

/// Reads the files in parallel, and returns them in order.
pub fn read_recordings(paths: &[PathBuf]) -> anyhow::Result<Vec<(Recorded, Option<String>)>> {
    let read =
        |path: &PathBuf| read_recording(path).with_context(|| format!("cannot read {}", path.display()));
    thread::scope(|scope| {
        let batches = paths.chunks(paths.len().div_ceil(READER_THREADS).max(1));
        let readers: Vec<_> =
            batches.map(|batch| scope.spawn(move || batch.iter().map(read).collect::<Vec<_>>())).collect();
        readers
            .into_iter()
            .flat_map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

/// Lifts the bound on the memory that a recording may take for its size.
const UNBOUNDED: &str = "PODPATH_UNBOUNDED";

/// With a warning if records were skipped.
fn read_recording(path: &Path) -> Result<(Recorded, Option<String>), ReadError> {
    let file = File::open(path).map_err(ReadError::Io)?;
    let mut reader =
        if std::env::var_os(UNBOUNDED).is_some() { Reader::new(file) } else { Reader::bounded(file) }?;
    let recorded = Recorded::from_records(path.display().to_string(), reader.header().clone(), &mut reader)?;
    Ok((recorded, reader.skipped().map(|skipped| format!("{} {skipped}", path.display()))))
}
