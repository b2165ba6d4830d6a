//! `--ring`: discards the oldest segments. Few file systems can cut off a file's start, so the rest is copied
//! to a new file, a little at a time, which then takes the name. The name always leads to a readable recording.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{AT_FDCWD, AtFlags};

use super::{CountedFile, Destination, open_segment};
use podpath_recording::{DropSite, Header, Loss, LossKind, NetnsId, Record, Section, Snapshot, Time};

const SEGMENTS: u64 = 8;
/// Copied at each flush, so that the reader is not kept from the probes' ring.
const COPY_BYTES: u64 = 16 << 20;

pub struct Ring {
    path: PathBuf,
    max_size: u64,
    header: Header,
    /// The last is being written.
    segments: VecDeque<Segment>,
    next_file: Option<NextFile>,
    /// The events of all segments that were discarded.
    overwritten: u64,
    latest: Time,
    sites: Vec<DropSite>,
    /// Each namespace's last full snapshot, and the last light one after it.
    snapshots: BTreeMap<(NetnsId, IsLight), Arc<Snapshot>>,
}

type IsLight = bool;

#[derive(Clone, Copy, Default)]
struct Segment {
    start: u64,
    opening_bytes: u64,
    began: Time,
    events: u64,
}

/// The next file, while it is being filled.
struct NextFile {
    out: CountedFile,
    /// How many segments it leaves out, and how far into the old file it has got.
    discarded: usize,
    copied_to: u64,
}

impl Ring {
    pub fn new(destination: &Destination, header: &Header, opening: &[Record], opening_bytes: u64) -> Self {
        let mut ring = Self {
            path: destination.path.clone(),
            max_size: destination.max_size,
            header: header.clone(),
            segments: [Segment { opening_bytes, ..Segment::default() }].into(),
            next_file: None,
            overwritten: 0,
            latest: Time(0),
            sites: Vec::new(),
            snapshots: BTreeMap::new(),
        };
        opening.iter().for_each(|record| ring.note(record));
        ring
    }

    /// Keeps what a later segment must repeat in order to stand alone.
    pub fn note(&mut self, record: &Record) {
        match record {
            Record::Event(event) => {
                self.latest = self.latest.max(event.time);
                self.segments.back_mut().into_iter().for_each(|segment| segment.events += 1);
            }
            Record::Tick { time } => self.latest = self.latest.max(*time),
            Record::DropSite(site) => self.sites.push(site.clone()),
            Record::Snapshot(snapshot) => self.note_snapshot(snapshot),
            Record::Loss(_) | Record::End(_) => {}
        }
    }

    fn note_snapshot(&mut self, new: &Arc<Snapshot>) {
        self.snapshots.retain(|&(netns, is_light), old| match (old.host_device, new.host_device) {
            _ if netns == new.netns => !is_light && old.host_device == new.host_device,
            (Some(veth), None) => old.time > new.time || new.link(veth).is_some(),
            _ => true,
        });
        self.snapshots.insert((new.netns, !new.has(Section::Firewall)), Arc::clone(new));
    }

    pub fn opening(&self) -> Vec<Record> {
        let mut snapshots: Vec<_> = self.snapshots.values().cloned().collect();
        snapshots.sort_by_key(|snapshot| (snapshot.host_device.is_some(), snapshot.time));
        let sites = self.sites.iter().cloned().map(Record::DropSite);
        snapshots.into_iter().map(Record::Snapshot).chain(sites).collect()
    }

    /// The file's length at which the next segment is due.
    pub fn segment_end(&self) -> u64 {
        let last = self.segments.back().copied().unwrap_or_default();
        last.start + (self.max_size / SEGMENTS).max(last.opening_bytes + self.max_size / SEGMENTS / 2)
    }

    pub fn begin_segment(&mut self, start: u64, opening_bytes: u64) {
        self.segments.push_back(Segment { start, opening_bytes, began: self.latest, events: 0 });
    }

    /// Starts on the next file when this one nears `limit`, and changes over by the time that it is there.
    pub fn make_room(&mut self, out: &mut CountedFile, limit: u64) -> io::Result<()> {
        let mut next_file = match self.next_file.take() {
            Some(next_file) => next_file,
            None if out.length + self.max_size / 32 < limit || self.segments.len() < 2 => return Ok(()),
            None => self.begin_next_file(out.length.saturating_sub(limit - limit / SEGMENTS))?,
        };
        let left = out.length - next_file.copied_to;
        let step = if out.length < limit { left.min(COPY_BYTES) } else { left };
        out.file.seek(SeekFrom::Start(next_file.copied_to))?;
        io::copy(&mut (&out.file).take(step), &mut next_file.out.file)?;
        out.file.seek(SeekFrom::End(0))?;
        next_file.copied_to += step;
        next_file.out.length += step;
        if step < left {
            self.next_file = Some(next_file);
            return Ok(());
        }
        self.overwritten += self.segments.drain(..next_file.discarded).map(|gone| gone.events).sum::<u64>();
        for segment in &mut self.segments {
            segment.start = next_file.out.length - (out.length - segment.start);
        }
        *out = CountedFile { file: put_in_place(next_file.out.file, &self.path)?, ..next_file.out };
        Ok(())
    }

    /// It leaves out at least `excess` bytes, where there are as many before the last segment, and says so.
    fn begin_next_file(&self, excess: u64) -> io::Result<NextFile> {
        let before = self.segments.iter().take_while(|segment| segment.start < excess).count();
        let discarded = before.clamp(1, self.segments.len() - 1);
        let first = self.segments.get(discarded).copied().unwrap_or_default();
        let events = self.overwritten + self.segments.range(..discarded).map(|gone| gone.events).sum::<u64>();
        let loss =
            Loss { from: Time(0), to: first.began, events, why: LossKind::Overwritten, only_drops: false };
        // It has no name until it is whole, so that a kill leaves nothing behind.
        let mut out = CountedFile { file: tempfile::tempfile_in(folder_of(&self.path))?, length: 0 };
        out.append(&open_segment(&self.header, &[Record::Loss(loss)])?.finish()?)?;
        Ok(NextFile { out, discarded, copied_to: first.start })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn put_in_place(mut nameless: File, path: &Path) -> io::Result<File> {
    super::destination::restrict(&nameless);
    let mut names = tempfile::Builder::new();
    names.prefix(".podpath-");
    let source = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    let link = |name: &Path| {
        Ok(nix::unistd::linkat(AT_FDCWD, source.as_str(), AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?)
    };
    if let Ok(linked) = names.make_in(folder_of(path), link) {
        linked.persist(path)?;
        return Ok(nameless);
    }
    // Without O_TMPFILE, the file was made nameless by unlinking it, which can't be undone.
    let mut copy = names.tempfile_in(folder_of(path))?;
    nameless.rewind()?;
    io::copy(&mut nameless, copy.as_file_mut())?;
    Ok(copy.persist(path)?)
}
