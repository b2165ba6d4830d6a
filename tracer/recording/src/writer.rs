//! Writes a recording as the trace goes.

use std::io::{self, BufWriter, Write};

use crate::format::{MAGIC, MAX_EVENT, MAX_FRAME, VERSION, tag};
use crate::{Header, Record, v1};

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
        write_frame(&mut writer.stream, tag::HEADER, &v1::encode_header(header)?)?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let written = v1::encode(record, &mut self.frame)
            .and_then(|tag| write_frame(&mut self.stream, tag, &self.frame));
        // A snapshot's megabytes are not kept for the rest of the trace.
        self.frame.clear();
        self.frame.shrink_to(MAX_EVENT as usize);
        written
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
}

fn write_frame(stream: &mut impl Write, tag: u8, body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(body.len()).ok().filter(|&length| length <= MAX_FRAME);
    let length = length.ok_or_else(|| io::Error::other("a record is larger than the format allows"))?;
    stream.write_all(&[tag])?;
    stream.write_all(&length.to_le_bytes())?;
    stream.write_all(body)
}
