//! A failed packet with its surroundings, as each cause examines it.

use std::iter;
use std::net::IpAddr;
use std::sync::Arc;

use super::Evidence;
use super::causes::ReplayCache;
use super::context::{Context, Moment, NodeAt};
use super::crossing::Crossing;
use super::paths::LossRun;
use super::progress::Failure;
use super::transit::UnknownReason;
use crate::path::{Direction, Fate, Flow, IcmpError, Place, RecordedNode, Step, Trail};
use crate::{Change, Command, Fix, Location, prose};
use podpath_recording::{DropSite, EventKind, Link, Route, RouteQuery, Snapshot, Time};

pub struct Case<'a> {
    pub context: Context<'a>,
    pub flow: &'a Flow<'a>,
    pub direction: Direction,
    pub trail: &'a Trail<'a>,
    pub refusal: Option<&'a Trail<'a>>,
    /// The trail's last step, and its node.
    pub last: &'a Step,
    pub node: &'a RecordedNode,
    /// Where the last step is a drop.
    pub site: Option<&'a DropSite>,
    /// The last time that the packet left a node, if it ever did.
    pub crossing: Option<Crossing<'a>>,
    pub replays: ReplayCache,
    pub run: LossRun,
    /// The loss is known by count, and the trail is only an example.
    is_by_count: bool,
}

impl<'a> Case<'a> {
    pub fn new(context: Context<'a>, flow: &'a Flow<'a>, failure: &'a Failure<'a>) -> Self {
        let (trail, last) = (&failure.trail, failure.trail.last());
        let node = flow.node(last.node);
        let left = trail.steps().rfind(|step| {
            step.event.kind == EventKind::Transmit && (trail.fate == Fate::Left || step.node != last.node)
        });
        Self {
            context,
            flow,
            direction: failure.direction,
            trail,
            refusal: failure.refusal.as_ref(),
            last,
            node,
            site: node.site(&last.event),
            crossing: left.map(|step| Crossing::of(&context, flow, step)),
            replays: ReplayCache::default(),
            run: failure.run,
            is_by_count: failure.is_by_count,
        }
    }

    pub fn moment(&self) -> Moment {
        Moment(self.last.node, self.last.event.time)
    }

    /// The crossing, if the trail ends with it.
    pub fn departure(&self) -> Option<&Crossing<'a>> {
        self.crossing.as_ref().filter(|_| self.trail.fate == Fate::Left)
    }

    /// For a trail that ends by leaving a node: how sure it is that the packet never arrived.
    pub fn never_arrived(&self) -> Option<Result<Evidence, UnknownReason>> {
        let crossing = self.departure()?;
        Some(match crossing.is_sent_away(self.flow, self.trail) {
            true => Ok(Evidence::Observed),
            false if self.is_by_count => Ok(Evidence::Inferred),
            false => crossing.never_arrived(&self.context, self.flow, self.trail),
        })
    }

    /// The node that sent the packet over the last crossing.
    pub fn sender(&self) -> Option<NodeAt<'a>> {
        let step = self.crossing.as_ref()?.step;
        Some(NodeAt { id: step.node, node: self.flow.node(step.node), time: step.event.time })
    }

    pub fn owner(&self, address: IpAddr) -> Option<(NodeAt<'a>, Place)> {
        self.context.owner(address, self.moment())
    }

    pub fn label(&self, address: IpAddr) -> String {
        self.context.label(address, self.moment())
    }

    pub fn in_pod(&self) -> bool {
        self.last.event.netns != self.node.netns
    }

    /// How sure it is that the packet was dropped in one of these ways: the kernel gave one of the reasons, or no
    /// reason and one of the functions. Where it gave neither, any way is possible, and the cause must find its
    /// proof in the node's state.
    pub fn dropped_by(&self, reasons: &[&str], functions: &[&str]) -> Option<Evidence> {
        let site = self.site?;
        match site.reason() {
            Some(reason) => reasons.contains(&reason).then_some(Evidence::Observed),
            None if site.function_in(functions) && self.node.header.features.drop_reasons => {
                Some(Evidence::Observed)
            }
            None => (site.function.is_none() || site.function_in(functions)).then_some(Evidence::Inferred),
        }
    }

    /// As [`Self::dropped_by`], but where the kernel gave no reason, one of these counters must have risen.
    pub fn dropped_and_counted(
        &self,
        reasons: &[&str],
        functions: &[&str],
        counters: &[&str],
    ) -> Option<Evidence> {
        let evidence = self.dropped_by(reasons, functions)?;
        match self.site?.reason() {
            Some(_) => Some(evidence),
            None => (self.rise(counters) > 0).then_some(Evidence::Inferred),
        }
    }

    pub fn dropped_by_netfilter(&self) -> Option<Evidence> {
        // Newer kernels inline `nf_reinject` into `nfqnl_reinject`.
        self.dropped_by(&["NETFILTER_DROP"], &["nf_hook", "nft_do_chain", "nf_reinject", "nfqnl_reinject"])
    }

    /// The packet reached TCP or UDP, and no socket took it.
    pub fn dropped_for_no_socket(&self) -> Option<Evidence> {
        let functions =
            ["tcp_v4_rcv", "tcp_v6_rcv", "__udp4_lib_rcv", "__udp6_lib_rcv", "udp_rcv", "udpv6_rcv"];
        self.dropped_by(&["NO_SOCKET"], &functions)
    }

    /// The frame was addressed to another MAC address than the device's.
    pub fn dropped_for_wrong_mac(&self) -> Option<Evidence> {
        self.dropped_by(&["OTHERHOST"], &["ip_rcv", "ip6_rcv", "ipv6_rcv"])
    }

    /// The network namespace where the trail ends.
    pub fn location(&self) -> Location {
        let (tuple, event) = (self.last.packet.tuple, &self.last.event);
        let is_its = |address: IpAddr| self.node.netns_of(address) == Some(event.netns);
        let is_inbound = is_its(tuple.dst) || (self.entered().is_some() && !is_its(tuple.src));
        let (node, address) = (Some(self.node.name.clone()), if is_inbound { tuple.dst } else { tuple.src });
        if self.in_pod() { Location::Pod { node, address } } else { Location::Node { node } }
    }

    /// A command that fixes the fault in the namespace where the trail ends.
    pub fn fix_here(&self, words: impl IntoIterator<Item: AsRef<str>>) -> Fix {
        Fix::command(self.location(), Command::new(words))
    }

    /// Deletes a route of the namespace where the trail ends.
    pub fn fix_by_deleting(&self, state: &Snapshot, route: &Route) -> Fix {
        self.fix_here(super::words::route_deletion(state, route)).making(Change::DeleteRoute(route.clone()))
    }

    /// The receive that brought the packet into the namespace where its trail ends. None for a packet made there,
    /// and for one that had already been handed to a device.
    pub fn entered(&self) -> Option<&'a Step> {
        let moved = self.trail.steps().rfind(|step| !step.is_drop() && !step.is_hook())?;
        let here = moved.node == self.last.node && moved.event.netns == self.last.event.netns;
        (here && moved.event.kind == EventKind::Receive).then_some(moved)
    }

    /// The device that it came in by, as routing and rules see it: the bond, VLAN or bridge, not its port.
    pub fn input(&self) -> Option<&'a Link> {
        let (entered, event) = (self.entered()?, &self.last.event);
        let index = event.input_device.filter(|_| self.last.is_drop()).or(entered.event.device)?;
        let link = self.node.link(event.netns, index, event.time)?;
        link.master.and_then(|master| self.node.link(event.netns, master, event.time)).or(Some(link))
    }

    /// The device that routing had chosen when the packet was dropped.
    pub fn routed_to(&self) -> Option<&'a Link> {
        let event = &self.last.event;
        self.node.link(event.netns, event.route_device?, event.time)
    }

    /// The route look-up that the packet got where its trail ends.
    pub fn route_query(&self) -> RouteQuery<'a> {
        let tuple = self.last.outermost();
        let input = self.input().map(|link| link.name.as_str());
        RouteQuery { dst: tuple.dst, src: Some(tuple.src), input, mark: self.last.event.mark }
    }

    /// Whether the packet was to be forwarded where its trail ends.
    pub fn is_in_transit(&self) -> bool {
        self.entered().is_some() && self.states().all(|state| !state.is_local(self.last.outermost().dst))
    }

    /// Whether the trail ends in the namespace that has the packet's address, and outside any tunnel.
    pub fn is_at_socket(&self) -> bool {
        self.last.packet.tunnel.is_none()
            && self.states().any(|state| state.is_local(self.last.outermost().dst))
    }

    /// That namespace's links and routes before and after. What held at the time is in one of them.
    pub fn states(&self) -> impl Iterator<Item = &'a Snapshot> + Clone + use<'a> {
        self.node.around(self.last.event.netns, self.last.event.time)
    }

    /// Its last full snapshot that was finished before the packet first got there, and the first that began after it
    /// last did. Failing that, one from between its transmissions.
    pub fn before_and_after(&self) -> (Option<&'a Arc<Snapshot>>, Option<&'a Arc<Snapshot>>) {
        let (netns, first, last) = (self.last.event.netns, self.trail.last_hop().since, self.last.event.time);
        let between = || self.node.full_before(netns, last).filter(|snapshot| snapshot.time > first);
        let earlier =
            |snapshot: &&Arc<Snapshot>| self.node.full_before(netns, Time(snapshot.time.0.checked_sub(1)?));
        let before = iter::successors(self.latest(), earlier).find(|snapshot| snapshot.finished <= first);
        (before, self.node.full_after(netns, last).or_else(between))
    }

    /// The last full snapshot that began before the packet first got there. Its counters may or may not include it.
    pub fn latest(&self) -> Option<&'a Arc<Snapshot>> {
        self.node.full_before(self.last.event.netns, self.trail.last_hop().since)
    }

    /// The full snapshots that may show the fault, the most likely first.
    pub fn full_states(&self) -> impl Iterator<Item = &'a Snapshot> + Clone + use<'a> {
        let prompt = self.node.full_after(self.last.event.netns, self.trail.last_hop().since);
        [prompt, self.before_and_after().1, self.latest()].into_iter().flatten().map(Arc::as_ref)
    }

    /// By how much these counters rose meanwhile. A pod's may have been read only once, and then count from 0.
    pub fn rise(&self, counters: &[&str]) -> u64 {
        let sum = |snapshot: &Arc<Snapshot>| {
            counters
                .iter()
                .filter_map(|&name| snapshot.counters.get(name))
                .fold(0, |sum: u64, count| sum.saturating_add(*count))
        };
        let (before, after) = self.before_and_after();
        after.map_or(0, sum).saturating_sub(before.map_or(0, sum))
    }

    /// A sentence that names those of these counters that rose meanwhile.
    pub fn risen_counters(&self, counters: &[&str]) -> Option<String> {
        let risen: Vec<_> = counters.iter().filter(|&&name| self.rise(&[name]) > 0).collect();
        (!risen.is_empty()).then(|| format!("{} increased there.", prose::list(&risen, 3)))
    }

    /// Whether a reset or an ICMP error set out from the namespace where the trail ends.
    pub fn is_answered_here(&self) -> bool {
        self.refusal.map(Trail::first).is_some_and(|answer| {
            (answer.node, answer.event.netns) == (self.last.node, self.last.event.netns)
                && !self.flow.enters(answer)
        })
    }

    /// The ICMP error that answered the packet.
    pub fn icmp_error(&self) -> Option<&'a IcmpError> {
        self.refusal?.first().packet.error()
    }
}
