//! Reads recordings and captures, each by its content.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Context;
use podpath_analysis::path::Recorded;
use podpath_pcap::{Capture, has_capture_name, is_podpaths, starts_like_capture};
use podpath_recording::{Header, ReadError, Reader, Record};

const READER_THREADS: usize = 4;
/// Lifts the bound on the memory that a recording may take for its size.
const UNBOUNDED: &str = "PODPATH_UNBOUNDED";

/// Whether a file of this name, in a folder, is read as a recording or a capture. The output of `-o pcapng` often goes
/// into the same folder, and is no input there. It is still empty while it is being made.
pub fn is_recording(path: &Path) -> bool {
    let is_output =
        || path.metadata().is_ok_and(|file| !file.is_file() || file.len() == 0 || is_podpaths(path));
    path.extension().is_some_and(|extension| extension == "podpath")
        || (has_capture_name(path) && !is_output())
}

/// Reads the files in parallel, each with a warning if something in it was skipped. Recordings come first, and in
/// order. The files of a rotated capture give one result.
pub fn read_recordings(paths: &[PathBuf]) -> anyhow::Result<Vec<(Recorded, Option<String>)>> {
    let sources = Source::among(paths);
    let read =
        |source: &Source| source.read().with_context(|| format!("cannot read {}", source.path().display()));
    thread::scope(|scope| {
        let batches = sources.chunks(sources.len().div_ceil(READER_THREADS).max(1));
        let readers: Vec<_> =
            batches.map(|batch| scope.spawn(move || batch.iter().map(read).collect::<Vec<_>>())).collect();
        readers
            .into_iter()
            .flat_map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

/// Where one node's records come from.
pub enum Source {
    /// A recording, or a pipe, whose content is not known before it is read.
    File(PathBuf),
    Capture(Capture),
}

impl Source {
    pub fn among(paths: &[PathBuf]) -> Vec<Self> {
        let (captures, others): (Vec<_>, Vec<_>) =
            paths.iter().cloned().partition(|path| is_capture_file(path));
        let captures = Capture::among(&captures).into_iter().map(Self::Capture);
        others.into_iter().map(Self::File).chain(captures).collect()
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::Capture(capture) => &capture.path,
        }
    }

    /// For a caller that does not keep the records.
    pub fn open(&self) -> anyhow::Result<Records> {
        self.open_with(Reader::new)
    }

    fn open_with(&self, read_recording: OpenRecording) -> anyhow::Result<Records> {
        let mut file = BufReader::new(File::open(self.path())?);
        let capture = match self {
            Self::Capture(capture) => capture,
            Self::File(path) if starts_like_capture(file.fill_buf()?) => &Capture::of_file(path),
            Self::File(_) => return Ok(Records::Recording(Box::new(read_recording(file)?))),
        };
        Ok(Records::Capture(Box::new(podpath_pcap::Reader::new(capture, file)?)))
    }

    fn read(&self) -> anyhow::Result<(Recorded, Option<String>)> {
        let is_unbounded = std::env::var_os(UNBOUNDED).is_some();
        let mut records = self.open_with(if is_unbounded { Reader::new } else { Reader::bounded })?;
        let label = self.path().display().to_string();
        let recorded = Recorded::from_records(label, records.header().clone(), &mut records)?;
        Ok((recorded, records.warning(self.path())))
    }
}

type OpenRecording = fn(BufReader<File>) -> Result<Reader<BufReader<File>>, ReadError>;

/// A file too short to tell is taken for what its name says.
fn is_capture_file(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file()
        && match File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
            Ok(()) => starts_like_capture(&start),
            Err(_) => has_capture_name(path),
        }
}

pub enum Records {
    Recording(Box<Reader<BufReader<File>>>),
    Capture(Box<podpath_pcap::Reader>),
}

impl Records {
    pub fn header(&self) -> &Header {
        match self {
            Self::Recording(reader) => reader.header(),
            Self::Capture(reader) => reader.header(),
        }
    }

    /// What was skipped, if anything. Ask after the last record.
    pub fn warning(&self, path: &Path) -> Option<String> {
        let clauses = match self {
            Self::Recording(reader) => reader.skipped().iter().map(ToString::to_string).collect(),
            Self::Capture(reader) => reader.warnings(),
        };
        (!clauses.is_empty()).then(|| format!("{} {}", path.display(), clauses.join(". It also ")))
    }
}

impl Iterator for Records {
    type Item = anyhow::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(match self {
            Self::Recording(reader) => reader.next()?.map_err(Into::into),
            Self::Capture(reader) => reader.next()?.map_err(Into::into),
        })
    }
}
