//! Makes an event of each frame that holds an IP packet, and counts the frames that it cannot read.

use std::hash::BuildHasher;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use podpath_recording::{Event, EventKind, IfIndex, Link, Mark, Time};

use crate::frames::Frame;
use crate::headers::{self, Found, HeaderWalker};
use crate::link;

/// Further devices count as the last of these.
const MAX_DEVICES: usize = 4096;
const MAX_NAME: usize = 128;
/// A mirror port, or `-i any` on a bridge or a bond, gives a packet twice within this time and this many packets.
const COPY_TIME: Duration = Duration::from_millis(1);
const COPY_DISTANCE: usize = 4;
/// How many bytes of two packets are compared.
const COPY_BYTES: usize = 192;

#[derive(Default)]
pub struct Events {
    /// In podpath's own pcapng: the node whose packets to take.
    node: Option<String>,
    walker: HeaderWalker,
    by_name: HashMap<String, IfIndex>,
    /// By the section's number of the interface, and the kernel's index of the device.
    by_number: HashMap<(u32, Option<u32>), IfIndex>,
    /// The last packets' hashes, the oldest first.
    recent: [(u64, Time); COPY_DISTANCE],
    /// Frames of a link type that is read.
    pub supported: u64,
    /// The last link type that is not read, and how many frames had such a type.
    pub unsupported: Option<(u32, u64)>,
    /// Frames that the snap length cut off inside their headers.
    pub cut: u64,
}

/// In podpath's own pcapng, an interface's name is the node's and then the device's.
pub fn node_and_device<'a>(frame: &Frame<'a>) -> Option<(&'a str, &'a str)> {
    frame.interface_name?.split_once('/')
}

impl Events {
    pub fn of_node(node: Option<String>) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn begin_section(&mut self) {
        self.by_number.clear();
    }

    /// podpath's own pcapng also has other nodes' packets, and drops and hooks. Those have no direction, and
    /// their comments tell them from a capture's packets that had none.
    pub fn wants(&self, frame: &Frame<'_>) -> bool {
        self.node.as_deref().is_none_or(|own| {
            let was_seen = frame.comment.as_ref().is_some_and(|comment| comment.ends_with(": seen"));
            (frame.direction.is_some() || was_seen)
                && node_and_device(frame).is_some_and(|(node, _)| node == own)
        })
    }

    pub fn event(&mut self, frame: &Frame<'_>) -> Option<Event> {
        if !link::is_supported(frame.link_type) {
            self.unsupported = Some((frame.link_type, self.unsupported.map_or(1, |(_, count)| count + 1)));
            return None;
        }
        self.supported += 1;
        let link = link::parse(frame.link_type, &frame.bytes)?;
        let packet = frame.bytes.get(link.length..)?;
        // What follows the IP packet is the frame's padding or its check sequence.
        let in_frame = frame.length.saturating_sub(link.length as u32).max(packet.len() as u32);
        let length = headers::ip_length(packet).unwrap_or(in_frame);
        let packet = &packet[..packet.len().min(length as usize)];
        let headers = match self.walker.find(packet, length) {
            Found::Headers(headers) => headers,
            Found::NotIp => return None,
            Found::Cut => {
                self.cut += 1;
                return None;
            }
        };
        let device = self.device(frame, link.ifindex);
        let direction = link.direction.filter(|_| self.node.is_none()).or(frame.direction);
        if self.is_copy((device, direction, &packet[..packet.len().min(COPY_BYTES)]), frame.time) {
            return None;
        }
        Some(Event {
            time: frame.time,
            kind: direction.unwrap_or(EventKind::Receive),
            netns: Event::CAPTURE_NETNS,
            device: Some(device),
            input_device: (direction == Some(EventKind::Receive)).then_some(device),
            route_device: None,
            mark: Mark(0),
            length,
            gso_size: 0,
            conntrack: None,
            untracked: false,
            skipped: 0,
            headers: Bytes::copy_from_slice(headers),
        })
    }

    fn is_copy(&mut self, sighting: (IfIndex, Option<EventKind>, &[u8]), time: Time) -> bool {
        let hash = FixedState::default().hash_one(sighting);
        let is_copy = self.recent.iter().any(|&(known, then)| known == hash && time.since(then) < COPY_TIME);
        if !is_copy {
            self.recent.rotate_left(1);
            self.recent[COPY_DISTANCE - 1] = (hash, time);
        }
        is_copy
    }

    fn device(&mut self, frame: &Frame<'_>, ifindex: Option<u32>) -> IfIndex {
        if let Some(&known) = self.by_number.get(&(frame.interface, ifindex)) {
            return known;
        }
        if self.by_name.len().max(self.by_number.len()) >= MAX_DEVICES {
            return IfIndex(self.by_name.len() as u32);
        }
        let next = IfIndex(self.by_name.len() as u32 + 1);
        let device = *self.by_name.entry(self.device_name(frame, ifindex)).or_insert(next);
        self.by_number.insert((frame.interface, ifindex), device);
        device
    }

    fn device_name(&self, frame: &Frame<'_>, ifindex: Option<u32>) -> String {
        let own = node_and_device(frame).filter(|_| self.node.is_some()).map(|(_, device)| device);
        match (ifindex, own.or(frame.interface_name)) {
            (Some(ifindex), None | Some("any")) => format!("ifindex {ifindex}"),
            (_, Some(name)) => name.chars().take(MAX_NAME).collect(),
            _ if frame.interface > 0 => format!("interface {}", frame.interface),
            _ if link::is_cooked(frame.link_type) => "any".to_owned(),
            _ => "capture".to_owned(),
        }
    }

    pub fn links(&self) -> Vec<Link> {
        let link = |(name, &index): (&String, _)| Link { index, name: name.clone(), ..Link::default() };
        let mut links: Vec<Link> = self.by_name.iter().map(link).collect();
        links.sort_by_key(|link| link.index);
        links
    }
}
