//! All that one recording says besides its events: what was watched, when, and the node's state over time.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};

use super::BlindSpans;
use super::trail::Hop;
use super::{DropClass, LeftOut, Packet};
use podpath_recording::{
    Address, DropSite, Event, EventKind, Header, IfIndex, Link, Loss, NetnsId, Record, RouteKind, Section,
    SiteId, Snapshot, TABLE_MAIN, Time,
};

/// Loss records beyond this many are merged, which only widens what is in doubt.
const MAX_LOSSES: usize = 4096;
/// How long after its last hop a packet may still be dropped there.
const LONGEST_QUEUEING: Duration = Duration::from_millis(50);
const MAX_PEERS: usize = 16_384;

/// A recording's position among those that are read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// Where on a node an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host,
    Pod,
    /// In the node's pod range, but no pod has it.
    Vacant,
}

pub struct RecordedNode {
    pub header: Header,
    pub name: String,
    /// The node's own namespace.
    pub netns: NetnsId,
    /// How far the recording reaches.
    pub until: Time,
    /// It has its last record.
    pub whole: bool,
    pub losses: Vec<Loss>,
    /// Of a capture: the flows that did not fit into memory.
    pub left_out: LeftOut,
    sites: HashMap<SiteId, DropSite>,
    /// Each namespace's, oldest first.
    snapshots: HashMap<NetnsId, Vec<Arc<Snapshot>>>,
    /// The namespace that last had each address.
    addresses: HashMap<IpAddr, NetnsId>,
    /// By [`Packet::origin`]: the largest packet that came in, and when one last came.
    heard: HashMap<(IpAddr, bool), (u32, Time)>,
    /// Later fragments have no ports, so all flows between two addresses share one budget for them at each point.
    fragment_budgets: HashMap<FragmentPoint, BlindSpans>,
}

/// The namespace and the device that received a fragment, and its source and destination.
type FragmentPoint = (NetnsId, Option<IfIndex>, IpAddr, IpAddr);

impl RecordedNode {
    pub fn new(header: Header) -> Self {
        Self {
            name: header.node.clone(),
            netns: NetnsId::default(),
            until: header.ready,
            whole: false,
            losses: Vec::new(),
            left_out: LeftOut::default(),
            sites: HashMap::default(),
            snapshots: HashMap::default(),
            addresses: HashMap::default(),
            heard: HashMap::default(),
            fragment_budgets: HashMap::default(),
            header,
        }
    }

    pub fn is_capture(&self) -> bool {
        self.header.is_capture()
    }

    /// Takes in any record. For an event, returns its packet and whether the kernel may have discarded it.
    pub fn push(&mut self, record: &Record) -> Option<(Packet, bool)> {
        match record {
            Record::Event(event) => {
                self.until = self.until.max(event.time);
                let packet = Packet::parse(event)?;
                if self.is_capture() {
                    // Its packets need not be in order, and it has no budget.
                    self.header.ready = self.header.ready.min(event.time);
                    return Some((packet, false));
                }
                self.hear(event, &packet);
                if packet.is_later_fragment()
                    && event.kind == EventKind::Receive
                    && self.fragment_budgets.len() < MAX_PEERS
                {
                    let point = (event.netns, event.device, packet.tuple.src, packet.tuple.dst);
                    self.fragment_budgets.entry(point).or_default().add(
                        self.header.budget,
                        event.time,
                        event.skipped > 0,
                    );
                }
                return Some((packet, self.drop_class(event) != DropClass::Harmless));
            }
            Record::DropSite(site) => {
                self.sites.insert(site.id, site.clone());
            }
            Record::Snapshot(snapshot) => self.add_snapshot(snapshot),
            Record::Loss(loss) => {
                let full = self.losses.len() >= MAX_LOSSES;
                match self.losses.last_mut() {
                    Some(last) if full => {
                        (last.from, last.to) = (last.from.min(loss.from), last.to.max(loss.to));
                        last.events = last.events.saturating_add(loss.events);
                        last.only_drops &= loss.only_drops;
                    }
                    _ => self.losses.push(*loss),
                }
            }
            Record::Tick { time } => self.until = self.until.max(*time),
            Record::End(end) => (self.until, self.whole) = (end.time, true),
        }
        None
    }

    fn hear(&mut self, event: &Event, packet: &Packet) {
        let whole = packet.tunnel.is_none_or(|tunnel| !tunnel.fragmented);
        if event.kind == EventKind::Receive
            && event.netns == self.netns
            && whole
            && self.heard.len() < MAX_PEERS
        {
            let (largest, last) = self.heard.entry(packet.origin()).or_default();
            (*largest, *last) = ((*largest).max(packet.wire_size(event.gso_size)), event.time);
        }
    }

    fn add_snapshot(&mut self, snapshot: &Arc<Snapshot>) {
        if snapshot.host_device.is_none() {
            self.netns = snapshot.netns;
        }
        self.addresses.extend(snapshot.addresses.iter().map(|address| (address.net.addr(), snapshot.netns)));
        let all = self.snapshots.entry(snapshot.netns).or_default();
        let position = all.partition_point(|known| known.time <= snapshot.time);
        // A ring's segments repeat the latest snapshots.
        if all[..position].last().is_none_or(|known| known != snapshot) {
            all.insert(position, snapshot.clone());
        }
    }

    /// Keeps a live trace's memory flat: gives up what no flow younger than `horizon` needs.
    pub fn forget(&mut self, horizon: Time) {
        for all in self.snapshots.values_mut() {
            for full in [true, false] {
                let of_kind = |snapshot: &Arc<Snapshot>| snapshot.has(Section::Firewall) == full;
                let old = all.iter().filter(|snapshot| of_kind(snapshot) && snapshot.time < horizon).count();
                let mut spare = old.saturating_sub(1);
                all.retain(|snapshot| {
                    let goes = spare > 0 && of_kind(snapshot);
                    spare -= usize::from(goes);
                    !goes
                });
            }
        }
        // The last full snapshot may be much older, and list pods that are long gone.
        let (before, after) = self.split(self.netns, horizon);
        let own: Vec<_> = before.last().into_iter().chain(after).cloned().collect();
        self.snapshots.retain(|_, all| {
            let veth = all.last().and_then(|snapshot| snapshot.host_device);
            veth.is_none_or(|veth| own.iter().any(|node| node.link(veth).is_some()))
                || all.last().is_some_and(|snapshot| snapshot.time >= horizon)
        });
        self.addresses.retain(|_, netns| self.snapshots.contains_key(netns));
        self.heard.retain(|_, &mut (_, last)| last >= horizon);
        self.fragment_budgets.values_mut().for_each(|spans| spans.forget(horizon));
    }

    /// Whether the budget may have left out later fragments like this first one, where it was received.
    pub fn may_skip_fragments(&self, event: &Event, first: &Packet, margin: Duration) -> bool {
        let spans = self.fragment_budgets.get(&(event.netns, event.device, first.tuple.src, first.tuple.dst));
        let from = Time(event.time.0.saturating_sub(Time(0).plus(margin).0));
        spans.map_or(self.fragment_budgets.len() >= MAX_PEERS, |spans| {
            spans.touch(from, event.time.plus(margin))
        })
    }

    pub fn wall(&self, time: Time) -> Timestamp {
        let since = SignedDuration::from_nanos(i64::try_from(time.0).unwrap_or(i64::MAX));
        self.header.started.checked_add(since).unwrap_or(Timestamp::MAX)
    }

    /// The time between two recordings, if their clocks agree. Zero where they overlap.
    pub fn apart_from(&self, other: &Self) -> Duration {
        let gap = |a: &Self, b: &Self| b.wall(b.header.ready).duration_since(a.wall(a.until));
        gap(self, other).max(gap(other, self)).try_into().unwrap_or_default()
    }

    /// The address that tells this node from another of the same name: the first on a NIC.
    pub fn main_address(&self) -> Option<IpAddr> {
        let state = self.at(self.netns, self.header.ready)?;
        let on_nic = |own: &&Address| {
            let virtual_device = |link: &Link| link.loopback || link.to_pod || link.tunnel.is_some();
            state.link(own.device).is_some_and(|link| !virtual_device(link))
        };
        state
            .addresses
            .iter()
            .filter(on_nic)
            .map(|own| (own.net.addr().is_ipv6(), own.device, own.net.addr()))
            .min()
            .map(|own| own.2)
    }

    pub fn site(&self, event: &Event) -> Option<&DropSite> {
        static UNNAMED: DropSite = DropSite { id: SiteId(0), function: None, reason: None };
        match event.kind {
            EventKind::Drop(id) => Some(self.sites.get(&id).unwrap_or(&UNNAMED)),
            _ => None,
        }
    }

    pub fn drop_class(&self, event: &Event) -> DropClass {
        self.site(event).map_or(DropClass::Harmless, DropSite::drop_class)
    }

    pub fn lost_events(&self) -> u64 {
        self.losses.iter().fold(0, |sum, loss| sum.saturating_add(loss.events))
    }

    /// Whether a packet's way may have holes at any time in this span, give or take `margin`.
    pub fn lost_during(&self, from: Time, to: Time, margin: Duration) -> bool {
        self.losses_during(from, to, margin).any(|loss| !loss.only_drops)
    }

    /// Whether the drop probe was skipped so often that each transmission that passed here may have been dropped unseen.
    pub fn may_hide_drops(&self, hop: Hop<'_>) -> bool {
        let losses = self.losses_during(hop.since, hop.step.event.time, LONGEST_QUEUEING);
        let missed =
            losses.filter(|loss| loss.only_drops).fold(0, |sum: u64, loss| sum.saturating_add(loss.events));
        let was_skipped_at =
            |time| self.losses_during(time, time, LONGEST_QUEUEING).any(|loss| loss.only_drops);
        missed >= u64::from(hop.count.max(1))
            && was_skipped_at(hop.since)
            && was_skipped_at(hop.step.event.time)
    }

    fn losses_during(&self, from: Time, to: Time, margin: Duration) -> impl Iterator<Item = &Loss> {
        self.losses.iter().filter(move |loss| loss.from <= to.plus(margin) && from <= loss.to.plus(margin))
    }

    /// The largest packet that came in from this address, and when the last one of any size came. A network may
    /// treat a tunnel's packets otherwise than the rest, so they are counted apart.
    pub fn heard_from(&self, source: IpAddr, tunnelled: bool) -> Option<(u32, Time)> {
        self.heard.get(&(source, tunnelled)).copied()
    }

    /// A namespace's snapshots up to this time, and after it.
    fn split(&self, netns: NetnsId, time: Time) -> (&[Arc<Snapshot>], &[Arc<Snapshot>]) {
        let all = self.snapshots.get(&netns).map_or(&[][..], Vec::as_slice);
        all.split_at(all.partition_point(|snapshot| snapshot.time <= time))
    }

    /// The last snapshot up to this time, and then the first after it. What held at the time is in one of them.
    pub fn around(&self, netns: NetnsId, time: Time) -> impl Iterator<Item = &Snapshot> + Clone {
        let (before, after) = self.split(netns, time);
        before.last().into_iter().chain(after.first()).map(Arc::as_ref)
    }

    pub fn at(&self, netns: NetnsId, time: Time) -> Option<&Snapshot> {
        self.around(netns, time).next()
    }

    /// The last snapshot with rules, sysctls and counters up to this time.
    pub fn full_before(&self, netns: NetnsId, time: Time) -> Option<&Arc<Snapshot>> {
        self.split(netns, time).0.iter().rfind(|snapshot| snapshot.has(Section::Firewall))
    }

    pub fn full_after(&self, netns: NetnsId, time: Time) -> Option<&Arc<Snapshot>> {
        self.split(netns, time).1.iter().find(|snapshot| snapshot.has(Section::Firewall))
    }

    /// The full snapshot that a fault at this time asked for, or else the last one before it.
    pub fn full_near(&self, netns: NetnsId, time: Time) -> Option<&Arc<Snapshot>> {
        self.full_after(netns, time).or(self.full_before(netns, time))
    }

    /// Each namespace's last full snapshot, or else its last one.
    pub fn last_states(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.snapshots
            .values()
            .filter_map(|all| all.iter().rfind(|it| it.has(Section::Firewall)).or(all.last()))
    }

    pub fn link(&self, netns: NetnsId, index: IfIndex, time: Time) -> Option<&Link> {
        self.around(netns, time).find_map(|snapshot| snapshot.link(index))
    }

    /// The device of a receive, a transmit or a drop.
    pub fn device(&self, event: &Event) -> Option<&Link> {
        self.link(event.netns, event.device?, event.time)
    }

    /// Whether the packet comes into the node from outside here. A capture never shows that one was made there.
    pub fn is_entry(&self, event: &Event) -> bool {
        if self.is_capture() {
            return true;
        }
        event.kind == EventKind::Receive
            && event.netns == self.netns
            && self.device(event).is_none_or(|link| !link.to_pod && !link.loopback)
    }

    /// The namespace that has this address on a device.
    pub fn netns_of(&self, address: IpAddr) -> Option<NetnsId> {
        self.addresses.get(&address).copied()
    }

    pub fn place(&self, address: IpAddr, time: Time) -> Option<Place> {
        let has = |snapshot: &Snapshot| snapshot.device_of(address).is_some();
        if self.around(self.netns, time).any(has) {
            return Some(Place::Host);
        }
        let own = self.at(self.netns, time)?;
        let in_pod = self
            .netns_of(address)
            .filter(|&netns| netns != self.netns)
            .and_then(|netns| self.at(netns, time));
        if in_pod.is_some_and(|pod| has(pod) && pod.host_device.is_some_and(|veth| own.link(veth).is_some()))
        {
            return Some(Place::Pod);
        }
        let routes = || own.routes.iter().filter(|route| route.table == TABLE_MAIN);
        let to_pods = |device: IfIndex| {
            own.links.iter().any(|link| link.to_pod && (link.index == device || link.master == Some(device)))
        };
        routes().filter(|route| route.covers(address)).find_map(|route| {
            let direct = route.next_hops.iter().any(|hop| hop.gateway.is_none() && to_pods(hop.device));
            // Calico gives a node's own block a blackhole route, from which its pods' routes are exceptions.
            let own_block = route.kind == RouteKind::Blackhole
                && route.destination.prefix_len() > 8
                && self.addresses.keys().any(|own| route.destination.contains(own));
            let single = route.destination.prefix_len() == route.destination.max_prefix_len();
            (direct || own_block).then_some(if direct && single { Place::Pod } else { Place::Vacant })
        })
    }
}
