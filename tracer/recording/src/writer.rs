//! Writes a recording as the trace goes.

use std::io::{self, BufWriter, Write};

use serde_json::to_writer;

use crate::format::{MAGIC, MAX_FRAME, VERSION, tag};
use crate::v2::{self, LastDumps};
use crate::{Header, Record, v1};

/// Cheap enough for a busy node; events repeat so much that higher levels gain little.
const LEVEL: i32 = 1;

pub struct Writer<W: Write> {
    stream: BufWriter<zstd::Encoder<'static, W>>,
    frame: Vec<u8>,
    last_dumps: LastDumps,
}

impl<W: Write> Writer<W> {
    pub fn new(sink: W, header: &Header) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(sink, LEVEL)?;
        encoder.include_checksum(true)?;
        let mut writer = Self {
            stream: BufWriter::with_capacity(64 << 10, encoder),
            frame: Vec::new(),
            last_dumps: LastDumps::default(),
        };
        writer.stream.write_all(MAGIC)?;
        writer.stream.write_all(&VERSION.to_le_bytes())?;
        write_frame(&mut writer.stream, tag::HEADER, &v1::encode_header(header)?)?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let body = &mut self.frame;
        body.clear();
        let tag = match record {
            Record::Event(event) => {
                postcard::to_io(&v1::Event::from(event.clone()), body).map_err(io::Error::other)?;
                tag::EVENT
            }
            Record::DropSite(site) => to_writer(body, site).map(|()| tag::DROP_SITE)?,
            Record::Snapshot(snapshot) => {
                let (dumps, json) = v2::encode_snapshot(snapshot, &mut self.last_dumps)?;
                dumps.iter().try_for_each(|dump| write_frame(&mut self.stream, tag::DUMP, dump))?;
                return write_frame(&mut self.stream, tag::SNAPSHOT, &json);
            }
            Record::Loss(loss) => to_writer(body, loss).map(|()| tag::LOSS)?,
            Record::Tick { time } => to_writer(body, time).map(|()| tag::TICK)?,
            Record::End(end) => to_writer(body, end).map(|()| tag::END)?,
        };
        write_frame(&mut self.stream, tag, &self.frame)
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
