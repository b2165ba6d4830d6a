//! Reads a recording record by record. A file that was cut short gives its complete records; a damaged one is an error.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use crate::format::{MAGIC, MAX_EVENT, MAX_FRAME, VERSION, tag};
use crate::memory_bound::MemoryBound;
use crate::v2::{self, LastDumps};
use crate::{Header, Record, v1};

/// A recording may decompress to this much, plus `MAX_RATIO` times its size. Real ones stay under a tenth of that.
const ALLOWANCE: u64 = 64 << 20;
const MAX_RATIO: u64 = 256;
const MAX_WINDOW_LOG: u32 = 24;
const GROWTH_STEP: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(io::Error),
    #[error(
        "this is not a podpath recording; `podpath trace -w FILE` writes one, and `report` also takes pcap and pcapng files"
    )]
    NotARecording,
    #[error("the recording ends before its header does, so it holds nothing; trace again")]
    Empty,
    #[error(
        "the recording has format version {0} and this podpath reads up to {VERSION}; use a newer podpath"
    )]
    Newer(u32),
    #[error("the recording is damaged ({0}); copy it again from the node")]
    Damaged(String),
    #[error("the file holds more than one recording; give each as a file of its own")]
    Mixed,
    #[error(
        "the file decompresses to more than {} MiB plus {MAX_RATIO} times its size, which no recording does; \
         copy it again from the node",
        ALLOWANCE >> 20
    )]
    TooLarge,
}

/// How many records were of kinds that this release does not know. Displays as a warning that follows the file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SkippedRecords(pub u64);

impl fmt::Display for SkippedRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let records = if self.0 == 1 { "record" } else { "records" };
        write!(
            f,
            "has {} {records} of an unknown kind, which this podpath skipped; use a newer podpath to read all of it",
            self.0
        )
    }
}

/// The format versions that can be read.
#[derive(Clone, Copy)]
enum Version {
    V1,
    V2,
}

impl Version {
    fn from_number(number: u32) -> Result<Self, ReadError> {
        match number {
            0 => Err(ReadError::NotARecording),
            1 => Ok(Self::V1),
            2 => Ok(Self::V2),
            newer => Err(ReadError::Newer(newer)),
        }
    }

    fn knows(self, tag: u8) -> bool {
        v1::knows(tag) || (matches!(self, Self::V2) && tag == tag::DUMP)
    }
}

/// Why there is no next record.
enum Stop {
    EndOfFile,
    Failed(ReadError),
}

impl From<ReadError> for Stop {
    fn from(error: ReadError) -> Self {
        Self::Failed(error)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::EndOfFile,
            io::ErrorKind::FileTooLarge => Self::Failed(ReadError::TooLarge),
            _ if error.raw_os_error().is_some() => Self::Failed(ReadError::Io(error)),
            _ => Self::Failed(ReadError::Damaged(error.to_string())),
        }
    }
}

pub struct Reader<R: Read> {
    frames: Frames<R>,
    version: Version,
    header: Header,
    last_dumps: LastDumps,
    skipped: u64,
    done: bool,
}

impl Reader<File> {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::new(File::open(path).map_err(ReadError::Io)?)
    }
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        Self::start(source, MemoryBound::default())
    }

    /// For a caller that keeps the records and parses their rules. A file whose records would take memory out of all
    /// proportion to its size gives an error of the kind [`io::ErrorKind::OutOfMemory`].
    pub fn bounded(source: R) -> Result<Self, ReadError> {
        Self::start(source, MemoryBound::on())
    }

    fn start(source: R, bound: MemoryBound) -> Result<Self, ReadError> {
        let mut decoder = zstd::Decoder::new(Counted { source, bytes: 0 }).map_err(ReadError::Io)?;
        decoder.window_log_max(MAX_WINDOW_LOG).map_err(ReadError::Io)?;
        let stream = BufReader::with_capacity(64 << 10, Bounded { decoder, bytes: 0 });
        let mut frames = Frames { stream, body: Vec::new(), bound };
        match frames.header() {
            Ok((version, header)) => Ok(Self {
                frames,
                version,
                header,
                last_dumps: LastDumps::default(),
                skipped: 0,
                done: false,
            }),
            Err(Stop::EndOfFile) => Err(ReadError::Empty),
            Err(Stop::Failed(ReadError::Damaged(_))) if frames.stream.get_ref().bytes == 0 => {
                Err(ReadError::NotARecording)
            }
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// What was skipped so far, if anything. Ask after the last record, and tell the user.
    pub fn skipped(&self) -> Option<SkippedRecords> {
        (self.skipped > 0).then_some(SkippedRecords(self.skipped))
    }

    fn record(&mut self) -> Result<Record, Stop> {
        let mut dumps = Vec::new();
        loop {
            // Each segment of a ring starts as a file does.
            while self.frames.stream.fill_buf()?.first() == MAGIC.first() {
                let (version, header) = self.frames.header()?;
                if header.id != self.header.id {
                    return Err(ReadError::Mixed.into());
                }
                self.version = version;
            }
            let (tag, length) = self.frames.tag_and_length()?;
            if !self.version.knows(tag) {
                self.frames.skip(length)?;
                self.skipped += 1;
                continue;
            }
            self.frames.read_body(length)?;
            let (Frames { body, bound, .. }, last) = (&mut self.frames, &mut self.last_dumps);
            let snapshot = match (tag, self.version) {
                (tag::DUMP, _) => {
                    dumps.push(v2::decode_dump(body, last, bound)?);
                    continue;
                }
                (tag::SNAPSHOT, Version::V1) => v1::decode_snapshot(body, last, bound)?,
                (tag::SNAPSHOT, Version::V2) => v2::decode_snapshot(body, dumps, bound)?,
                _ => return Ok(v1::decode(tag, body, bound)?),
            };
            return Ok(Record::Snapshot(Arc::new(snapshot)));
        }
    }
}

/// A file that was cut short simply has no [`Record::End`].
impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Record, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.done {
            return None;
        }
        let record = self.record();
        self.done = record.is_err();
        match record {
            Ok(record) => Some(Ok(record)),
            Err(Stop::EndOfFile) => None,
            Err(Stop::Failed(error)) => Some(Err(error)),
        }
    }
}

struct Frames<R: Read> {
    stream: BufReader<Bounded<R>>,
    body: Vec<u8>,
    bound: MemoryBound,
}

impl<R: Read> Frames<R> {
    fn header(&mut self) -> Result<(Version, Header), Stop> {
        if self.bytes()? != *MAGIC {
            return Err(ReadError::NotARecording.into());
        }
        let version = Version::from_number(u32::from_le_bytes(self.bytes()?))?;
        match self.tag_and_length()? {
            (tag::HEADER, length) => {
                self.read_body(length)?;
                Ok((version, v1::decode_header(&self.body, &mut self.bound)?))
            }
            _ => Err(damaged("it has no header").into()),
        }
    }

    fn tag_and_length(&mut self) -> Result<(u8, u64), Stop> {
        let [tag, length @ ..] = self.bytes::<5>()?;
        let length = u32::from_le_bytes(length);
        if tag == tag::INVALID {
            return Err(damaged("a record has the tag 0").into());
        }
        if length > if tag == tag::EVENT { MAX_EVENT } else { MAX_FRAME } {
            return Err(damaged(format_args!("a record claims {length} bytes")).into());
        }
        Ok((tag, length.into()))
    }

    fn read_body(&mut self, length: u64) -> Result<(), Stop> {
        self.body.clear();
        self.body.shrink_to(GROWTH_STEP as usize);
        // The buffer grows with what is really there: not with what the length claims, and not by doubling.
        while let step @ 1.. = (length - self.body.len() as u64).min(GROWTH_STEP) {
            self.body.reserve_exact(step as usize);
            if ((&mut self.stream).take(step).read_to_end(&mut self.body)? as u64) < step {
                return Err(Stop::EndOfFile);
            }
            self.bound.file_bytes = self.stream.get_ref().consumed();
            self.bound.has_room(2 * self.body.len() as u64)?;
        }
        Ok(())
    }

    /// In a file that was cut short, zstd reports the end. If the stream ends properly, the length was wrong.
    fn skip(&mut self, length: u64) -> Result<(), Stop> {
        if io::copy(&mut (&mut self.stream).take(length), &mut io::sink())? < length {
            return Err(damaged("a record of an unknown kind runs past the end of the file").into());
        }
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

pub(crate) fn damaged(what: impl fmt::Display) -> ReadError {
    ReadError::Damaged(what.to_string())
}

struct Counted<R> {
    source: R,
    bytes: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        Ok(count)
    }
}

/// Decompresses, and fails once the output is out of all proportion to the input.
struct Bounded<R: Read> {
    decoder: zstd::Decoder<'static, BufReader<Counted<R>>>,
    bytes: u64,
}

impl<R: Read> Bounded<R> {
    fn consumed(&self) -> u64 {
        let input = self.decoder.get_ref();
        input.get_ref().bytes - input.buffer().len() as u64
    }
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.bytes += count as u64;
        if self.bytes > ALLOWANCE + self.consumed() * MAX_RATIO {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Budget, Dump, DumpSource, End, Features, Filter, Firewall, Snapshot, Time, Writer};

    /// A file with a flush after each record, as a trace writes it.
    fn recording() -> (Vec<u8>, Vec<Record>) {
        let header = Header {
            id: "one".into(),
            podpath: "0".into(),
            node: "a".into(),
            kernel: "6.1".into(),
            started: jiff::Timestamp::UNIX_EPOCH,
            ready: Time(0),
            filter: Filter::default(),
            budget: Budget { burst: 1, refill_ms: 1 },
            features: Features::default(),
            failures_only: false,
            limits: Vec::new(),
        };
        let braces = Snapshot { gaps: vec![r#"\"{}"#.repeat(300)], ..Snapshot::default() };
        let mut records = vec![Record::Snapshot(Arc::new(braces))];
        records.extend([with_rules(0, 40), with_rules(7, 41)]);
        records.extend((1..20).map(|time| Record::Tick { time: Time(time) }));
        records.push(Record::End(End { time: Time(20), why: "a test".into() }));
        let mut writer = Writer::new(Vec::new(), &header).unwrap();
        for record in &records {
            writer.write(record).unwrap();
            writer.flush().unwrap();
        }
        (writer.finish().unwrap(), records)
    }

    /// A snapshot in which every hundredth rule has counted packets.
    fn with_rules(packets: usize, rules: usize) -> Record {
        let rule = |number| {
            let packets = if number % 100 == 0 { packets } else { 1 };
            format!("[{packets}:{}] -A INPUT -m mark --mark {:x} -j DROP\n", packets * 60, number * 7919)
        };
        let text = (0..rules).rev().map(rule).collect::<String>().into();
        let mut snapshot = Snapshot::default();
        snapshot.set_firewall(Firewall {
            dumps: vec![Dump { source: DumpSource::IptablesNft, text }],
            unread: Vec::new(),
        });
        Record::Snapshot(Arc::new(snapshot))
    }

    #[test]
    fn later_snapshots_take_room_only_for_what_changed() {
        let header = Reader::new(recording().0.as_slice()).unwrap().header;
        let records = [(5, 50_000), (900, 50_001), (0, 49_000), (0, 49_000)].map(|(a, b)| with_rules(a, b));
        let mut writer = Writer::new(Vec::new(), &header).unwrap();
        let sizes = records.each_ref().map(|record| {
            writer.write(record).and_then(|()| writer.flush()).unwrap();
            writer.sink_mut().len()
        });
        assert!(sizes[3] - sizes[0] < sizes[0] / 10, "{sizes:?}");
        assert_eq!(read(&writer.finish().unwrap()).unwrap(), records);
    }

    fn read(file: &[u8]) -> Result<Vec<Record>, ReadError> {
        Reader::new(file)?.collect()
    }

    #[test]
    fn a_file_cut_at_any_length_gives_its_whole_records() {
        let (file, records) = recording();
        let mut counts = Vec::new();
        for length in 0..=file.len() {
            match read(&file[..length]) {
                Ok(part) => {
                    assert!(records.starts_with(&part), "cut at {length}");
                    counts.push(part.len());
                }
                Err(ReadError::Empty) => assert!(counts.is_empty(), "cut at {length}"),
                Err(error) => panic!("cut at {length}: {error}"),
            }
        }
        counts.dedup();
        assert_eq!(counts, Vec::from_iter(0..=records.len()));
    }

    /// The recording with these bytes before its last record.
    fn with_inserted(bytes: &[u8]) -> Vec<u8> {
        let mut plain = zstd::decode_all(recording().0.as_slice()).unwrap();
        let last_frame = plain.iter().rposition(|&byte| byte == b'{').unwrap() - 5;
        plain.splice(last_frame..last_frame, bytes.iter().copied());
        zstd::encode_all(plain.as_slice(), 1).unwrap()
    }

    #[test]
    fn records_of_unknown_kinds_are_skipped_and_counted() {
        let file = with_inserted(&[99, 2, 0, 0, 0, b'{', b'}', 255, 0, 0, 0, 0]);
        let mut reader = Reader::new(file.as_slice()).unwrap();
        assert_eq!(reader.by_ref().collect::<Result<Vec<_>, _>>().unwrap(), recording().1);
        assert_eq!(reader.skipped(), Some(SkippedRecords(2)));
    }

    #[test]
    fn damage_does_not_pass_for_a_record_of_an_unknown_kind() {
        for bytes in [[0, 0, 0, 0, 0], [99, 0, 1, 0, 0], [99, 255, 255, 255, 255], [1, 0, 0, 0, 0]] {
            assert!(matches!(read(&with_inserted(&bytes)), Err(ReadError::Damaged(_))), "{bytes:?}");
        }
    }

    #[test]
    fn no_flipped_bit_passes_for_a_whole_recording_that_says_something_else() {
        let (file, records) = recording();
        for bit in 0..file.len() * 8 {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            if let Ok(read) = read(&flipped) {
                assert!(read == records || !matches!(read.last(), Some(Record::End(_))), "bit {bit}");
            }
        }
    }
}
