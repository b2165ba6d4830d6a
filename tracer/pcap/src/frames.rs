//! The frames of one pcap or pcapng file. `pcap_file` parses them; this bounds their sizes, and tells a file that was
//! cut short from a damaged one.

use std::borrow::Cow;
use std::error::Error;
use std::io::{self, Read};
use std::time::Duration;

use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption;
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::section_header::SectionHeaderOption;
use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, INTERFACE_DESCRIPTION_BLOCK, INTERFACE_STATISTIC_BLOCK, PACKET_BLOCK,
    SECTION_HEADER_BLOCK, SIMPLE_PACKET_BLOCK,
};
use pcap_file::pcapng::{Block, PcapNgParseError, PcapNgParser};
use podpath_recording::{EventKind, Time};

use crate::{ReadError, gzip};

/// With microseconds and with nanoseconds. Either may be in either byte order.
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];
const PCAP_HEADER: usize = 24;
const PCAP_RECORD_HEADER: usize = 16;
const SMALLEST_BLOCK: usize = 12;
/// Twice the largest packet of BIG TCP.
const MAX_PACKET: usize = 1 << 20;
/// Wireshark's own limit. Blocks of TLS keys can be large.
const MAX_BLOCK: usize = 16 << 20;
/// The parser keeps a section's descriptions of interfaces.
const MAX_DESCRIPTION_BYTES: usize = 1 << 20;

/// Whether a file that starts with these bytes is for this crate to read.
pub fn starts_like_capture(start: &[u8]) -> bool {
    start.starts_with(&gzip::MAGIC) || is_pcap(start) || is_pcapng(start)
}

fn is_pcap(start: &[u8]) -> bool {
    PCAP_MAGICS.iter().any(|it| start.starts_with(&it.to_be_bytes()) || start.starts_with(&it.to_le_bytes()))
}

fn is_pcapng(start: &[u8]) -> bool {
    start.starts_with(&SECTION_HEADER_BLOCK.to_be_bytes())
}

pub enum Item<'a> {
    Frame(Frame<'a>),
    /// A packet in one of pcapng's simple or obsolete blocks.
    Unread,
    /// Another capture begins, with interfaces of its own.
    Section,
    /// How many packets the capturing program had missed on an interface by this time.
    Statistics {
        interface: u32,
        time: Time,
        missed: u64,
    },
    Other,
}

pub struct Frame<'a> {
    pub time: Time,
    pub interface: u32,
    pub interface_name: Option<&'a str>,
    pub link_type: u32,
    /// From pcapng's flags.
    pub direction: Option<EventKind>,
    /// Its first comment. Only podpath's own are looked at.
    pub comment: Option<Cow<'a, str>>,
    /// Before the snap length cut it.
    pub length: u32,
    pub bytes: Cow<'a, [u8]>,
}

/// Why there is no next item.
pub enum Stop {
    End,
    CutShort,
    Failed(ReadError),
}

impl From<ReadError> for Stop {
    fn from(error: ReadError) -> Self {
        Self::Failed(error)
    }
}

pub struct Frames {
    input: Input,
    format: Format,
}

enum Format {
    Pcap(PcapParser),
    /// With the size of the section's descriptions of interfaces.
    PcapNg(PcapNgParser, usize),
}

impl Frames {
    pub fn new(source: impl Read + 'static) -> Result<Self, ReadError> {
        let mut input = Input { source: gzip::decompressed(source)?, unit: Vec::new(), offset: 0 };
        match Self::format(&mut input) {
            Ok(format) => Ok(Self { input, format }),
            Err(Stop::End | Stop::CutShort) => Err(ReadError::Empty),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    fn format(input: &mut Input) -> Result<Format, Stop> {
        input.begin_unit(4)?;
        if is_pcap(&input.unit) {
            input.extend_unit(PCAP_HEADER)?;
            return Ok(Format::Pcap(PcapParser::new(&input.unit).map_err(|it| input.invalid(&it))?.1));
        }
        if !is_pcapng(&input.unit) {
            return Err(ReadError::NotACapture.into());
        }
        input.extend_unit(SMALLEST_BLOCK)?;
        input.complete_block(PcapNgParser::new(&input.unit).err())?;
        Ok(Format::PcapNg(PcapNgParser::new(&input.unit).map_err(|it| input.invalid(&it))?.1, 0))
    }

    /// Whether `podpath report -o pcapng` wrote it.
    pub fn is_podpaths(&self) -> bool {
        let Format::PcapNg(parser, _) = &self.format else { return false };
        parser.section().options.iter().any(
            |option| matches!(option, SectionHeaderOption::UserApplication(name) if name.starts_with("podpath ")),
        )
    }

    pub fn next(&mut self) -> Result<Item<'_>, Stop> {
        match &mut self.format {
            Format::Pcap(parser) => next_record(&mut self.input, parser),
            Format::PcapNg(parser, described) => next_block(&mut self.input, parser, described),
        }
    }
}

fn next_record<'a>(input: &'a mut Input, parser: &PcapParser) -> Result<Item<'a>, Stop> {
    input.begin_unit(PCAP_RECORD_HEADER)?;
    match parser.next_raw_packet(&input.unit) {
        Err(PcapParseError::IncompleteBuffer(length @ ..=MAX_PACKET, _)) => {
            input.extend_unit(PCAP_RECORD_HEADER + length)?;
        }
        Err(PcapParseError::IncompleteBuffer(length, _)) => return Err(input.too_long(length, MAX_PACKET)),
        // A run of zeros is no run of empty packets.
        _ => return Err(input.damaged("a packet has no bytes")),
    }
    let (_, packet) = parser.next_raw_packet(&input.unit).map_err(|it| input.invalid(&it))?;
    let header = parser.header();
    let unit = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    Ok(Item::Frame(Frame {
        time: Time(u64::from(packet.ts_sec) * 1_000_000_000 + u64::from(packet.ts_frac) * unit),
        interface: 0,
        interface_name: None,
        // The upper bits describe the frame check sequence.
        link_type: u32::from(header.datalink) & 0xffff,
        direction: None,
        comment: None,
        length: packet.orig_len,
        bytes: packet.data,
    }))
}

fn next_block<'a>(
    input: &'a mut Input,
    parser: &'a mut PcapNgParser,
    described: &mut usize,
) -> Result<Item<'a>, Stop> {
    input.begin_unit(SMALLEST_BLOCK)?;
    input.complete_block(parser.next_raw_block(&input.unit).err())?;
    let (_, block) = parser.next_raw_block(&input.unit).map_err(|it| input.invalid(&it))?;
    Ok(match block.type_ {
        SECTION_HEADER_BLOCK => {
            *described = 0;
            Item::Section
        }
        INTERFACE_DESCRIPTION_BLOCK => {
            *described += input.unit.len();
            if *described > MAX_DESCRIPTION_BYTES {
                return Err(input.damaged("the descriptions of its interfaces take more than 1 MiB"));
            }
            Item::Other
        }
        PACKET_BLOCK | SIMPLE_PACKET_BLOCK => Item::Unread,
        ENHANCED_PACKET_BLOCK | INTERFACE_STATISTIC_BLOCK => {
            match block.try_into_block(parser.state()).map_err(|it| input.invalid(&it))? {
                Block::EnhancedPacket(packet) => frame(parser, packet).map_or(Item::Unread, Item::Frame),
                Block::InterfaceStatistics(block) => statistics(&block),
                _ => Item::Other,
            }
        }
        _ => Item::Other,
    })
}

fn frame<'a>(parser: &'a PcapNgParser, packet: EnhancedPacketBlock<'a>) -> Option<Frame<'a>> {
    let interface = parser.packet_interface(&packet)?;
    let interface_name = interface.options.iter().find_map(|option| match option {
        InterfaceDescriptionOption::IfName(name) => Some(&**name),
        _ => None,
    });
    let direction = packet.options.iter().find_map(|option| match option {
        EnhancedPacketOption::Flags(flags) if flags & 3 == 1 => Some(EventKind::Receive),
        EnhancedPacketOption::Flags(flags) if flags & 3 == 2 => Some(EventKind::Transmit),
        _ => None,
    });
    let comment = packet.options.into_iter().find_map(|option| match option {
        EnhancedPacketOption::Common(CommonOption::Comment(text)) => Some(text),
        _ => None,
    });
    Some(Frame {
        comment,
        time: since_epoch(packet.timestamp),
        interface: packet.interface_id,
        interface_name,
        link_type: interface.linktype.into(),
        direction,
        length: packet.original_len,
        bytes: packet.data,
    })
}

fn statistics(block: &InterfaceStatisticsBlock<'_>) -> Item<'static> {
    let drops = block.options.iter().filter_map(|option| match option {
        InterfaceStatisticsOption::IsbIfDrop(count) | InterfaceStatisticsOption::IsbOsDrop(count) => {
            Some(*count)
        }
        _ => None,
    });
    let missed = drops.fold(0, u64::saturating_add);
    Item::Statistics { interface: block.interface_id, time: since_epoch(block.timestamp), missed }
}

/// No later than pcap's last second, in 2106, so that the difference of any two times fits an `i64`.
fn since_epoch(time: Duration) -> Time {
    Time(0).plus(time.min(Duration::from_secs(u32::MAX.into())))
}

/// The file, one unit at a time: its header, a pcap record or a pcapng block.
struct Input {
    source: Box<dyn Read>,
    unit: Vec<u8>,
    /// Where the unit starts in the decompressed file.
    offset: u64,
}

impl Input {
    fn begin_unit(&mut self, length: usize) -> Result<(), Stop> {
        self.offset += self.unit.len() as u64;
        self.unit.resize(length, 0);
        match self.source.read(&mut self.unit).map_err(stop)? {
            0 => Err(Stop::End),
            count => self.source.read_exact(&mut self.unit[count..]).map_err(stop),
        }
    }

    fn extend_unit(&mut self, length: usize) -> Result<(), Stop> {
        let start = self.unit.len();
        self.unit.resize(length.max(start), 0);
        self.source.read_exact(&mut self.unit[start..]).map_err(stop)
    }

    /// Takes what the parser made of a block's first bytes: the block's length, without 8 bytes of its header.
    fn complete_block(&mut self, error: Option<PcapNgParseError>) -> Result<(), Stop> {
        match error {
            Some(PcapNgParseError::IncompleteBuffer(rest @ ..=MAX_BLOCK, _)) => self.extend_unit(rest + 8),
            Some(PcapNgParseError::IncompleteBuffer(rest, _)) => Err(self.too_long(rest + 8, MAX_BLOCK)),
            _ => Ok(()),
        }
    }

    fn too_long(&self, length: usize, limit: usize) -> Stop {
        self.damaged(&format!("a record claims {length} bytes, and the limit is {} MiB", limit >> 20))
    }

    fn invalid(&self, error: &(dyn Error + 'static)) -> Stop {
        let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        self.damaged(&root.to_string())
    }

    fn damaged(&self, what: &str) -> Stop {
        ReadError::Damaged(format!("at byte {}: {what}", self.offset)).into()
    }
}

fn stop(error: io::Error) -> Stop {
    if error.kind() == io::ErrorKind::UnexpectedEof { Stop::CutShort } else { Stop::Failed(error.into()) }
}
