//! All nodes' headers in one pcapng file: an interface for each node and device, and as each packet's comments
//! its hop and its flow's verdict.

use std::collections::hash_map::Entry;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use pnet::ethernet::EtherTypes;

use super::{clean, phrases};
use crate::inputs::{self, Records};
use podpath_analysis::diagnose::FlowReport;
use podpath_analysis::path::{DropClass, Packet, RecordedNode};
use podpath_analysis::prose::counted;
use podpath_recording::{Event, EventKind, HookVerdict, Record, Tuple};

/// An option holds 64 KiB, and a character up to four bytes.
const MAX_TEXT_LENGTH: usize = 4096;

const FILE_COMMENT: &str = "Headers only. Each packet appears once for every device that it passed, so Wireshark marks \
                     the later copies as retransmissions. Times are from each node's own clock.";

/// Each flow's verdict, by the tuples that its requests had.
#[derive(Default)]
pub struct Verdicts {
    /// A tuple may be used again, so each verdict comes with its flow's start.
    by_tuple: HashMap<Tuple, Vec<(Timestamp, Arc<str>)>>,
    sentences: HashSet<Arc<str>>,
}

impl Verdicts {
    pub fn add(&mut self, flow: &FlowReport) {
        let degraded =
            flow.verdict.degraded.as_ref().map(|degraded| format!(" Degraded: {}", degraded.summary));
        let summary = phrases::sentence(&flow.verdict.summary);
        let sentence: Arc<str> = bounded(&format!("Flow: {summary}{}", degraded.unwrap_or_default())).into();
        let sentence = self.sentences.get(&sentence).cloned().unwrap_or(sentence);
        for &tuple in &flow.tuples {
            self.by_tuple.entry(tuple).or_default().push((flow.first_seen, sentence.clone()));
        }
        self.sentences.insert(sentence);
    }

    fn of(&self, event: &Event, time: Timestamp) -> Option<&str> {
        let tuple = Packet::parse(event)?.tuple;
        let flows = self.by_tuple.get(&tuple).or_else(|| self.by_tuple.get(&tuple.reversed()))?;
        let begun = flows.iter().filter(|(start, _)| *start <= time).max_by_key(|(start, _)| start);
        begun.or(flows.first()).map(|(_, sentence)| &**sentence)
    }
}

/// One recording, on its second reading. The first was for its names, which may come after the events.
struct Source<'a> {
    path: &'a Path,
    node: RecordedNode,
    records: Records,
    next: Option<Event>,
}

impl<'a> Source<'a> {
    fn open(input: &'a inputs::Source) -> anyhow::Result<Self> {
        let names = input.open()?;
        let mut node = RecordedNode::new(names.header().clone());
        for record in names {
            node.push(&record?);
        }
        Ok(Self { path: input.path(), node, records: input.open()?, next: None })
    }

    /// Reads on, and returns the event that was next.
    fn advance(&mut self) -> anyhow::Result<Option<Event>> {
        let event = self.records.find_map(|record| match record {
            Ok(Record::Event(event)) => Some(Ok(event)),
            other => other.err().map(Err),
        });
        let event = event.transpose().with_context(|| unreadable(self.path))?;
        Ok(std::mem::replace(&mut self.next, event))
    }

    fn next_time(&self) -> Option<Timestamp> {
        self.next.as_ref().map(|event| self.node.wall(event.time))
    }
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {} again for its packets; -o pcapng needs a file, not a pipe", path.display())
}

pub fn write(verdicts: &Verdicts, recordings: &[PathBuf], out: impl Write) -> anyhow::Result<()> {
    let inputs = inputs::Source::among(recordings);
    let mut sources: Vec<Source<'_>> = Vec::new();
    for input in &inputs {
        let mut source = Source::open(input).with_context(|| unreadable(input.path()))?;
        if sources.iter().all(|known| known.node.header.id != source.node.header.id) {
            source.advance()?;
            sources.push(source);
        }
    }
    let options = vec![
        SectionHeaderOption::UserApplication(concat!("podpath ", env!("CARGO_PKG_VERSION")).into()),
        SectionHeaderOption::Common(CommonOption::Comment(FILE_COMMENT.into())),
    ];
    let mut file =
        PcapNgWriter::with_section_header(out, SectionHeaderBlock { options, ..Default::default() })?;
    let mut interfaces = HashMap::default();
    while let Some((time, source)) = sources
        .iter_mut()
        .filter_map(|source| Some((source.next_time()?, source)))
        .min_by_key(|(time, _)| *time)
        && let Some(event) = source.advance()?
    {
        let (name, count) = (interface_name(&source.node, &event), u32::try_from(interfaces.len())?);
        let hop = bounded(&format!("{name}: {}", hop(&source.node, &event)));
        let interface_id = match interfaces.entry(name) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                file.write_pcapng_block(interface(new.key(), &source.node))?;
                *new.insert(count)
            }
        };
        let comments = [Some(hop.as_str()), verdicts.of(&event, time)].into_iter().flatten();
        let comments = comments.map(|text| EnhancedPacketOption::Common(CommonOption::Comment(text.into())));
        let link_header = link_header(&event);
        let length = event.length.max(u32::try_from(event.headers.len())?);
        let direction = match event.kind {
            _ if event.lacks_direction() => None,
            EventKind::Receive => Some(EnhancedPacketOption::Flags(1)),
            EventKind::Transmit => Some(EnhancedPacketOption::Flags(2)),
            _ => None,
        };
        file.write_pcapng_block(EnhancedPacketBlock {
            interface_id,
            timestamp: Duration::try_from(time.as_duration()).unwrap_or_default(),
            original_len: length.saturating_add(u32::try_from(link_header.len())?),
            data: [&link_header, &*event.headers].concat().into(),
            options: comments.chain(direction).collect(),
        })?;
    }
    Ok(())
}

/// A Linux cooked header, because a recording has no link-layer headers. The raw IP link type would need none,
/// but libpcap 1.10 refuses a file with two such interfaces: it compares the file's number for it with its own.
fn link_header(event: &Event) -> Vec<u8> {
    const PACKET_HOST: u16 = 0;
    const PACKET_OUTGOING: u16 = 4;
    const ARPHRD_NONE: u16 = 0xfffe;
    let packet_type = if event.kind == EventKind::Transmit { PACKET_OUTGOING } else { PACKET_HOST };
    let is_ipv6 = event.headers.first().is_some_and(|byte| byte >> 4 == 6);
    let protocol = if is_ipv6 { EtherTypes::Ipv6 } else { EtherTypes::Ipv4 };
    // The five zeros are the length and the bytes of a link-layer address.
    let fields = [packet_type, ARPHRD_NONE, 0, 0, 0, 0, 0, protocol.0];
    fields.into_iter().flat_map(u16::to_be_bytes).collect()
}

fn bounded(text: &str) -> String {
    clean(text).chars().take(MAX_TEXT_LENGTH).collect()
}

/// As in `server-1/eth0`, or `server-1/pod 10.42.0.7/eth0`. A packet dropped on its way out may have no device.
fn interface_name(node: &RecordedNode, event: &Event) -> String {
    let device = match (node.device(event), event.device) {
        (Some(link), _) => link.name.clone(),
        (None, Some(index)) => format!("device {index}"),
        (None, None) => "kernel".to_owned(),
    };
    if event.netns == node.netns {
        return bounded(&format!("{}/{device}", node.name));
    }
    let addresses = node.at(event.netns, event.time).into_iter().flat_map(|pod| &pod.addresses);
    let address = addresses.map(|address| address.net.addr()).filter(|address| !address.is_loopback()).min();
    let pod = address.map_or_else(|| format!("in namespace {}", event.netns), |address| address.to_string());
    bounded(&format!("{}/pod {pod}/{device}", node.name))
}

fn interface<'a>(name: &'a str, node: &RecordedNode) -> InterfaceDescriptionBlock<'a> {
    let system = (!node.is_capture()).then(|| bounded(&format!("Linux {}", node.header.kernel)));
    let options = [
        Some(InterfaceDescriptionOption::IfName(name.into())),
        system.map(|system| InterfaceDescriptionOption::IfOs(system.into())),
        Some(InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO)),
    ];
    let options = options.into_iter().flatten().collect();
    InterfaceDescriptionBlock { linktype: DataLink::LINUX_SLL, snaplen: 0, options }
}

fn hop(node: &RecordedNode, event: &Event) -> String {
    let what = match event.kind {
        _ if event.lacks_direction() => "seen".to_owned(),
        EventKind::Receive => "in".to_owned(),
        EventKind::Transmit => "out".to_owned(),
        EventKind::Drop(_) => {
            let verb = if node.drop_class(event) == DropClass::Discarded { "dropped" } else { "freed" };
            let kernel_words =
                node.site(event).into_iter().flat_map(|site| [site.reason(), site.function.as_deref()]);
            match kernel_words.flatten().collect::<Vec<_>>().join(" in ") {
                reason if reason.is_empty() => verb.to_owned(),
                reason => format!("{verb} ({reason})"),
            }
        }
        EventKind::HookEntry(hook) => format!("enters {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Accept) => format!("accepted by {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Drop) => format!("dropped by {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Stolen) => format!("stolen by {hook}"),
    };
    match event.skipped {
        0 => what,
        skipped => format!("{what}, after {} not recorded", counted(skipped.into(), "similar packet")),
    }
}
