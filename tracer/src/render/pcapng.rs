//! All nodes' headers in one pcapng file: an interface for each node and device, and as each packet's comments
//! its hop and its flow's verdict.

use std::collections::hash_map::Entry;
use std::fs::File;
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

use super::clean;
use crate::diagnose::FlowReport;
use crate::path::{Harm, Node, Packet};
use crate::prose::counted;
use crate::recording::{Event, EventKind, HookVerdict, Reader, Record, Tuple};

/// An option holds 64 KiB, and a character up to four bytes.
const LONGEST_TEXT: usize = 4096;

const ABOUT: &str = "Headers only. Each packet appears once for every device that it passed, so Wireshark takes \
                     the later sightings for retransmissions. Times are by each node's own clock.";

/// Each flow's verdict, by the tuples that its requests had.
#[derive(Default)]
pub struct Verdicts {
    /// A tuple may be used again, so each verdict comes with its flow's start.
    by_tuple: HashMap<Tuple, Vec<(Timestamp, Arc<str>)>>,
    sentences: HashSet<Arc<str>>,
}

impl Verdicts {
    pub fn add(&mut self, flow: &FlowReport) {
        let sentence: Arc<str> = bounded(&format!("Flow: {}", flow.verdict.summary)).into();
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
    node: Node,
    records: Reader<File>,
    next: Option<Event>,
}

impl<'a> Source<'a> {
    fn open(path: &'a Path) -> anyhow::Result<Self> {
        let names = Reader::open(path)?;
        let mut node = Node::new(names.header().clone());
        for record in names {
            node.push(&record?);
        }
        Ok(Self { path, node, records: Reader::open(path)?, next: None })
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
    let mut sources: Vec<Source<'_>> = Vec::new();
    for path in recordings {
        let mut source = Source::open(path).with_context(|| unreadable(path))?;
        if sources.iter().all(|known| known.node.header.id != source.node.header.id) {
            source.advance()?;
            sources.push(source);
        }
    }
    let options = vec![
        SectionHeaderOption::UserApplication(concat!("podpath ", env!("CARGO_PKG_VERSION")).into()),
        SectionHeaderOption::Common(CommonOption::Comment(ABOUT.into())),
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
        let direction = match event.kind {
            EventKind::Receive => Some(EnhancedPacketOption::Flags(1)),
            EventKind::Transmit => Some(EnhancedPacketOption::Flags(2)),
            _ => None,
        };
        file.write_pcapng_block(EnhancedPacketBlock {
            interface_id,
            timestamp: Duration::try_from(time.as_duration()).unwrap_or_default(),
            original_len: event.length.max(u32::try_from(event.headers.len())?),
            data: (&*event.headers).into(),
            options: comments.chain(direction).collect(),
        })?;
    }
    Ok(())
}

fn bounded(text: &str) -> String {
    clean(text).chars().take(LONGEST_TEXT).collect()
}

/// As in `server-1/eth0`, or `server-1/pod 10.42.0.7/eth0`. A packet dropped on its way out may have no device.
fn interface_name(node: &Node, event: &Event) -> String {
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

fn interface<'a>(name: &'a str, node: &Node) -> InterfaceDescriptionBlock<'a> {
    let options = vec![
        InterfaceDescriptionOption::IfName(name.into()),
        InterfaceDescriptionOption::IfOs(bounded(&format!("Linux {}", node.header.kernel)).into()),
        InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
    ];
    InterfaceDescriptionBlock { linktype: DataLink::RAW, snaplen: 0, options }
}

fn hop(node: &Node, event: &Event) -> String {
    let what = match event.kind {
        EventKind::Receive => "in".to_owned(),
        EventKind::Transmit => "out".to_owned(),
        EventKind::Drop(_) => {
            let verb = if node.harm(event) == Harm::Discarded { "dropped" } else { "freed" };
            let said =
                node.site(event).into_iter().flat_map(|site| [site.reason(), site.function.as_deref()]);
            match said.flatten().collect::<Vec<_>>().join(" in ") {
                said if said.is_empty() => verb.to_owned(),
                said => format!("{verb} ({said})"),
            }
        }
        EventKind::HookEntry(hook) => format!("enters {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Accept) => format!("accepted by {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Drop) => format!("dropped by {hook}"),
        EventKind::HookVerdict(hook, HookVerdict::Stolen) => format!("kept by {hook}"),
    };
    match event.skipped {
        0 => what,
        skipped => format!("{what}, after {} not recorded", counted(skipped.into(), "like packet")),
    }
}
