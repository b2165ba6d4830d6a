//! Writes a recording as the trace goes.

use std::io::{self, BufWriter, Write};

use serde::Serialize;

use super::format::{MAGIC, MAX_FRAME, VERSION, tag};
use super::{Header, Record};

/// Cheap enough for a busy node; events repeat so much that higher levels gain little.
const LEVEL: i32 = 1;

pub struct Writer<W: Write> {
    stream: BufWriter<zstd::Encoder<'static, W>>,
    frame: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(sink: W, header: &Header) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(sink, LEVEL)?;
        encoder.include_checksum(true)?;
        let mut writer = Self { stream: BufWriter::with_capacity(64 << 10, encoder), frame: Vec::new() };
        writer.stream.write_all(MAGIC)?;
        writer.stream.write_all(&VERSION.to_le_bytes())?;
        writer.json(tag::HEADER, header)?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        match record {
            Record::Event(event) => {
                self.frame.clear();
                postcard::to_io(event, &mut self.frame).map_err(io::Error::other)?;
                write_frame(&mut self.stream, tag::EVENT, &self.frame)
            }
            Record::DropSite(site) => self.json(tag::DROP_SITE, site),
            Record::Snapshot(snapshot) => self.json(tag::SNAPSHOT, snapshot),
            Record::Loss(loss) => self.json(tag::LOSS, loss),
            Record::Tick { time } => self.json(tag::TICK, time),
            Record::End(end) => self.json(tag::END, end),
        }
    }

    /// After this, all that was written can be read even if the process is killed.
    pub fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }

    pub fn sink_mut(&mut self) -> &mut W {
        self.stream.get_mut().get_mut()
    }

    pub fn finish(self) -> io::Result<W> {
        self.stream.into_inner().map_err(io::IntoInnerError::into_error)?.finish()
    }

    fn json(&mut self, tag: u8, value: &impl Serialize) -> io::Result<()> {
        write_frame(&mut self.stream, tag, &serde_json::to_vec(value)?)
    }
}

fn write_frame(stream: &mut impl Write, tag: u8, body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(body.len()).ok().filter(|&length| length <= MAX_FRAME);
    let length = length.ok_or_else(|| io::Error::other("a record is larger than the format allows"))?;
    stream.write_all(&[tag])?;
    stream.write_all(&length.to_le_bytes())?;
    stream.write_all(body)
}
