//! The recording as it is written, kept within `--max-size`. It is a series of segments, each a zstd frame
//! that opens as a recording does. Only `--ring` makes more than one.

mod destination;
mod ring;

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

pub use self::destination::Destination;
use self::ring::Ring;
use podpath_recording::{Header, Record, Writer};

/// The largest size of a record other than a snapshot, without an event's headers.
const RECORD_BYTES: u64 = 256;
/// How much may wait in memory for the next flush.
const BUFFER_BYTES: u64 = 2 << 20;

/// The file and its length.
struct CountedFile {
    file: File,
    length: u64,
}

impl CountedFile {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes)
    }
}

pub struct Output {
    destination: Destination,
    header: Header,
    out: CountedFile,
    writer: Writer<Vec<u8>>,
    /// At most this much is in the writer and not yet in the file.
    unflushed: u64,
    /// The most that one snapshot has taken, and so the room that the next may need.
    snapshot_bytes: u64,
    /// The node's rules are not in `snapshot_bytes` yet.
    awaits_rules: bool,
    ring: Option<Ring>,
}

impl Output {
    pub fn create(destination: Destination, header: &Header, opening: &[Record]) -> Result<Self> {
        let mut writer = open_segment(header, opening).context("cannot compress this node's snapshot")?;
        let snapshot_bytes = writer.sink_mut().len() as u64;
        check_room(&destination, snapshot_bytes)?;
        let awaits_rules = matches!(opening, [Record::Snapshot(own), ..] if own.awaits_rules());
        let out = CountedFile { file: destination.open()?, length: 0 };
        let ring = destination.ring.then(|| Ring::new(&destination, header, opening, snapshot_bytes));
        let header = header.clone();
        let mut output =
            Self { destination, header, out, writer, unflushed: 0, snapshot_bytes, awaits_rules, ring };
        output.flush().map(|()| output)
    }

    /// The length that leaves room for the trace's last snapshots and its end.
    fn limit(&self) -> u64 {
        self.destination.max_size.saturating_sub(self.snapshot_bytes * 2 + 4 * RECORD_BYTES)
    }

    /// Whether only the last snapshots and the end still fit.
    pub fn is_full(&self) -> bool {
        self.ring.is_none() && self.out.length >= self.limit()
    }

    pub fn write(&mut self, record: &Record) -> Result<()> {
        if matches!(record, Record::Snapshot(it) if it.is_full_of_node())
            && std::mem::take(&mut self.awaits_rules)
        {
            let alone = open_segment(&self.header, std::slice::from_ref(record));
            self.snapshot_bytes +=
                alone.context("cannot compress this node's snapshot")?.sink_mut().len() as u64;
            check_room(&self.destination, self.snapshot_bytes)?;
        }
        self.append(record).map_err(|error| cannot_write(&self.destination, &error))
    }

    /// After this, all that was written can be read even if the process is killed.
    pub fn flush(&mut self) -> Result<()> {
        self.flush_and_rotate().map_err(|error| cannot_write(&self.destination, &error))
    }

    /// Gives the recording's size.
    pub fn finish(self) -> Result<u64> {
        let Self { destination, mut out, writer, .. } = self;
        let rest = writer.finish().and_then(|rest| out.append(&rest));
        rest.map(|()| out.length).map_err(|error| cannot_write(&destination, &error))
    }

    fn append(&mut self, record: &Record) -> io::Result<()> {
        if let Record::Snapshot(_) = record {
            self.drain_writer()?;
            let before = self.out.length;
            if before + self.snapshot_bytes + 2 * RECORD_BYTES > self.destination.max_size {
                return Ok(());
            }
            self.writer.write(record)?;
            self.drain_writer()?;
            self.snapshot_bytes = self.snapshot_bytes.max(self.out.length - before);
        } else {
            self.writer.write(record)?;
            self.unflushed += RECORD_BYTES;
            if let Record::Event(event) = record {
                self.unflushed += event.headers.len() as u64;
            }
        }
        let mut mark = self.limit().min(self.out.length + BUFFER_BYTES);
        if let Some(ring) = &mut self.ring {
            ring.note(record);
            mark = mark.min(ring.segment_end());
        }
        // How well the records compress is known only once they are flushed.
        if self.out.length + self.unflushed >= mark { self.flush_and_rotate() } else { Ok(()) }
    }

    fn drain_writer(&mut self) -> io::Result<()> {
        self.unflushed = 0;
        self.writer.flush()?;
        self.out.append(&std::mem::take(self.writer.sink_mut()))
    }

    fn flush_and_rotate(&mut self) -> io::Result<()> {
        self.drain_writer()?;
        let limit = self.limit();
        let Some(ring) = &mut self.ring else { return Ok(()) };
        if self.out.length >= ring.segment_end() {
            let mut next = open_segment(&self.header, &ring.opening())?;
            let opening = std::mem::take(next.sink_mut());
            self.out.append(&std::mem::replace(&mut self.writer, next).finish()?)?;
            ring.begin_segment(self.out.length, opening.len() as u64);
            ring.make_room(&mut self.out, limit.saturating_sub(opening.len() as u64))?;
            self.out.append(&opening)?;
        }
        ring.make_room(&mut self.out, limit)
    }
}

fn check_room(destination: &Destination, snapshot_bytes: u64) -> Result<()> {
    let least = (snapshot_bytes * if destination.ring { 16 } else { 4 }).div_ceil(1000);
    ensure!(
        destination.max_size >= least * 1000,
        "--max-size is too small for this node, whose snapshot alone takes {}; give at least {least}K",
        ByteSize(snapshot_bytes).display().si(),
    );
    Ok(())
}

fn open_segment(header: &Header, opening: &[Record]) -> io::Result<Writer<Vec<u8>>> {
    let mut writer = Writer::new(Vec::new(), header)?;
    opening.iter().try_for_each(|record| writer.write(record))?;
    writer.flush().map(|()| writer)
}

fn cannot_write(destination: &Destination, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        io::ErrorKind::BrokenPipe => "Keep its reader running, or give -w a file",
        _ => "Free some disk space, write to another disk, or lower --max-size",
    };
    anyhow::anyhow!(
        "cannot write the recording to {}: {error}. What was written so far can still be read. {advice}",
        destination.name()
    )
}
