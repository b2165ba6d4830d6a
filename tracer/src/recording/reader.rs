//! Reads a recording record by record. A file that was cut short gives its whole part; a damaged one is an error.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::format::{MAGIC, MAX_EVENT, MAX_FRAME, VERSION, tag};
use super::{Header, Record};

/// A recording may decompress to this much, plus `MAX_RATIO` times its size. Real ones stay under a tenth of that.
const ALLOWANCE: u64 = 64 << 20;
const MAX_RATIO: u64 = 256;
const MAX_WINDOW_LOG: u32 = 24;
/// No object that podpath writes is this short, and an empty one takes a hundred times its length once parsed.
const MIN_OBJECT: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(io::Error),
    #[error("this is not a podpath recording; `podpath trace -w FILE` writes one")]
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

/// Why the next record can't be had.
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
    header: Header,
    done: bool,
}

impl Reader<File> {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::new(File::open(path).map_err(ReadError::Io)?)
    }
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        let mut decoder = zstd::Decoder::new(Counted { source, bytes: 0 }).map_err(ReadError::Io)?;
        decoder.window_log_max(MAX_WINDOW_LOG).map_err(ReadError::Io)?;
        let stream = BufReader::with_capacity(64 << 10, Bounded { decoder, bytes: 0 });
        let mut frames = Frames { stream, body: Vec::new() };
        match frames.header() {
            Ok(header) => Ok(Self { frames, header, done: false }),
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

    fn record(&mut self) -> Result<Record, Stop> {
        // Each segment of a ring opens as a file does.
        while self.frames.stream.fill_buf()?.first() == MAGIC.first() {
            if self.frames.header()?.id != self.header.id {
                return Err(ReadError::Mixed.into());
            }
        }
        let (tag, body) = self.frames.next()?;
        Ok(match tag {
            tag::EVENT => Record::Event(postcard::from_bytes(body).map_err(damaged)?),
            tag::DROP_SITE => Record::DropSite(json(body)?),
            tag::SNAPSHOT => Record::Snapshot(Arc::new(json(body)?)),
            tag::LOSS => Record::Loss(json(body)?),
            tag::TICK => Record::Tick { time: json(body)? },
            tag::END => Record::End(json(body)?),
            _ => return Err(damaged("a record is out of place").into()),
        })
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
}

impl<R: Read> Frames<R> {
    fn header(&mut self) -> Result<Header, Stop> {
        if self.bytes()? != *MAGIC {
            return Err(ReadError::NotARecording.into());
        }
        match u32::from_le_bytes(self.bytes()?) {
            VERSION => {}
            0 => return Err(ReadError::NotARecording.into()),
            newer => return Err(ReadError::Newer(newer).into()),
        }
        match self.next()? {
            (tag::HEADER, body) => Ok(json(body)?),
            _ => Err(damaged("it has no header").into()),
        }
    }

    fn next(&mut self) -> Result<(u8, &[u8]), Stop> {
        let [tag, length @ ..] = self.bytes::<5>()?;
        let length = u32::from_le_bytes(length);
        if !(tag::HEADER..=tag::END).contains(&tag) {
            return Err(damaged(format_args!("a record is of no known kind: {tag}")).into());
        }
        if length > if tag == tag::EVENT { MAX_EVENT } else { MAX_FRAME } {
            return Err(damaged(format_args!("a record claims {length} bytes")).into());
        }
        self.body.clear();
        // The buffer grows with what is really there, not with what the length claims.
        if (&mut self.stream).take(length.into()).read_to_end(&mut self.body)? < length as usize {
            return Err(Stop::EndOfFile);
        }
        Ok((tag, &self.body))
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ReadError> {
    if objects_in(body) > body.len() / MIN_OBJECT + 16 {
        return Err(damaged("a record is full of empty parts"));
    }
    serde_json::from_slice(body).map_err(damaged)
}

fn objects_in(json: &[u8]) -> usize {
    let (mut objects, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'{' if !in_string => objects += 1,
            _ => {}
        }
    }
    objects
}

fn damaged(what: impl std::fmt::Display) -> ReadError {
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

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.bytes += count as u64;
        let input = self.decoder.get_ref();
        let consumed = input.get_ref().bytes - input.buffer().len() as u64;
        if self.bytes > ALLOWANCE + consumed * MAX_RATIO {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::{Budget, End, Features, Filter, Snapshot, Time, Writer};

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
        records.extend((1..20).map(|time| Record::Tick { time: Time(time) }));
        records.push(Record::End(End { time: Time(20), why: "a test".into() }));
        let mut writer = Writer::new(Vec::new(), &header).unwrap();
        for record in &records {
            writer.write(record).unwrap();
            writer.flush().unwrap();
        }
        (writer.finish().unwrap(), records)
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
