//! One capture as a header and records: its events, the times that it does not cover, its devices' names, and its end.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use podpath_recording::{End, Event, Header, Loss, LossKind, Record, Section, Snapshot, Time};

use crate::ReadError;
use crate::events::Events;
use crate::files::{Capture, Part};
use crate::frames::{Frames, Item, Stop};

/// Some programs write their statistics' times in another unit than their packets'.
const MAX_QUIET_END: Duration = Duration::from_secs(24 * 3600);

/// A capture that was cut short has no [`Record::End`].
pub struct Reader {
    header: Header,
    frames: Option<Frames>,
    later_parts: VecDeque<Part>,
    events: Events,
    queue: VecDeque<Record>,
    /// The first and the last time at which the capture is known to have run.
    span: Option<(Time, Time)>,
    /// It may not have run between the last frame and the next.
    is_interrupted: bool,
    /// Where the current section began, and what the capturing program missed on each of its interfaces.
    section_start: Option<Time>,
    missed: BTreeMap<u32, u64>,
    unread: u64,
    cut_parts: u64,
}

impl Reader {
    /// `source` is the capture's first file.
    pub fn new(capture: &Capture, source: impl Read + 'static) -> Result<Self, ReadError> {
        let mut reader = Self {
            header: Header::of_capture(&capture.name, Time(0)),
            frames: Some(Frames::new(source)?),
            later_parts: capture.later_parts.iter().cloned().collect(),
            events: Events::of_node(capture.is_podpaths.then(|| capture.name.clone())),
            queue: VecDeque::new(),
            span: None,
            is_interrupted: false,
            section_start: None,
            missed: BTreeMap::new(),
            unread: 0,
            cut_parts: 0,
        };
        while reader.span.is_none() && reader.frames.is_some() {
            reader.advance()?;
        }
        reader.header = Header::of_capture(&capture.name, reader.span.unwrap_or_default().0);
        reader.header.failures_only = capture.is_podpaths;
        Ok(reader)
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// What was left out so far, each as a clause that follows the file's name. Ask after the last record.
    pub fn warnings(&self) -> Vec<String> {
        let packets = |count: u64| format!("{count} {}", if count == 1 { "packet" } else { "packets" });
        let cut = (self.events.cut > 0).then(|| {
            format!(
                "has {} whose headers the snap length cut off, which podpath left out; capture with -s 256 or more",
                packets(self.events.cut)
            )
        });
        let unsupported = self.events.unsupported.map(|(link_type, count)| {
            format!("has {} of link types that podpath does not read, such as {link_type}", packets(count))
        });
        let unread = (self.unread > 0).then(|| {
            format!("has {} in simple or obsolete blocks, which podpath left out", packets(self.unread))
        });
        let cut_parts =
            (self.cut_parts > 0).then(|| "is rotated, and a file before its last was cut short".to_owned());
        let empty =
            self.span.is_none().then(|| "has no packets; check the capture's device and filter".to_owned());
        [cut, unsupported, unread, cut_parts, empty].into_iter().flatten().collect()
    }

    /// Reads one item, and queues the records that come of it.
    fn advance(&mut self) -> Result<(), ReadError> {
        let Some(frames) = &mut self.frames else { return Ok(()) };
        match frames.next() {
            Ok(Item::Frame(frame)) if self.events.wants(&frame) => {
                let (time, event) = (frame.time, self.events.event(&frame));
                self.ran_at(time);
                self.queue.extend(event.map(Record::Event));
            }
            Ok(Item::Frame(_) | Item::Other) => {}
            Ok(Item::Unread) => self.unread += 1,
            Ok(Item::Section) => self.end_section(true),
            Ok(Item::Statistics { interface, time, missed }) => {
                self.missed.insert(interface, missed);
                if self.span.is_some_and(|(_, last)| last < time && time.since(last) < MAX_QUIET_END) {
                    self.ran_at(time);
                }
            }
            Err(Stop::End) => self.end_file(true)?,
            Err(Stop::CutShort) => self.end_file(false)?,
            Err(Stop::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    fn ran_at(&mut self, time: Time) {
        self.section_start.get_or_insert(time);
        let (first, last) = *self.span.get_or_insert((time, time));
        if std::mem::take(&mut self.is_interrupted) {
            // Sections may be joined in any order.
            let (from, to) = if time < last { (time, last) } else { (last, time) };
            self.queue.push_back(loss(from, to, 0, LossKind::Overwritten));
        }
        self.span = Some((first.min(time), last.max(time)));
    }

    fn end_section(&mut self, is_interrupted: bool) {
        let missed = std::mem::take(&mut self.missed).into_values().fold(0, u64::saturating_add);
        if let Some((from, (_, to))) = self.section_start.take().zip(self.span).filter(|_| missed > 0) {
            self.queue.push_back(loss(from, to, missed, LossKind::RingFull));
        }
        self.is_interrupted |= is_interrupted && self.span.is_some();
        self.events.begin_section();
    }

    fn end_file(&mut self, is_whole: bool) -> Result<(), ReadError> {
        self.frames = None;
        if let Some(next) = self.later_parts.pop_front() {
            self.cut_parts += u64::from(!is_whole);
            self.end_section(!is_whole || next.follows_gap);
            self.frames = Some(Frames::new(File::open(next.path)?)?);
            return Ok(());
        }
        if let Some((link_type, _)) = self.events.unsupported.filter(|_| self.events.supported == 0) {
            return Err(ReadError::LinkType(link_type));
        }
        self.end_section(false);
        let (links, sections) = (self.events.links(), [Section::Links].into());
        let names = Snapshot { netns: Event::CAPTURE_NETNS, links, sections, ..Snapshot::default() };
        self.queue.push_back(Record::Snapshot(Arc::new(names)));
        let (_, time) = self.span.unwrap_or_default();
        self.queue.push_back(match is_whole {
            true => Record::End(End { time, why: "the end of the capture".to_owned() }),
            false => Record::Tick { time },
        });
        Ok(())
    }
}

fn loss(from: Time, to: Time, events: u64, why: LossKind) -> Record {
    Record::Loss(Loss { from, to, events, why, only_drops: false })
}

impl Iterator for Reader {
    type Item = Result<Record, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.queue.is_empty() && self.frames.is_some() {
            if let Err(error) = self.advance() {
                self.frames = None;
                return Some(Err(error));
            }
        }
        self.queue.pop_front().map(Ok)
    }
}
