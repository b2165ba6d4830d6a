//! The order in which a flow's packets pass its captures and traces. The clocks are the last resort, because two
//! hosts' clocks differ by more than a packet takes between them.

use std::cmp::Ordering;
use std::net::IpAddr;

use foldhash::HashMap;
use podpath_recording::{EventKind, Time};

use crate::kubernetes::Objects;
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fingerprint, Flow, NodeId, Step};

/// How many packets that both legs have are timed.
const SAMPLES: usize = 16;

type Leg<'a> = &'a [Step];

/// Throughout, `Less` means that the first of two legs is nearer to the client.
pub struct Orders<'a> {
    objects: &'a Objects,
    /// For a source and a destination on the wire: two places, in the order in which such packets passed them.
    known: foldhash::HashSet<(IpAddr, IpAddr, NodeId, NodeId)>,
}

impl<'a> Orders<'a> {
    pub fn new(objects: &'a Objects) -> Self {
        Self { objects, known: Default::default() }
    }

    /// A flow that is answered shows the order for those between the same hosts that are not.
    pub fn learn(&mut self, flow: &Flow<'_>) {
        for (index, a) in flow.legs().enumerate() {
            for b in flow.legs().skip(index + 1) {
                let (near, far) = match by_packets(flow, a, b) {
                    Ordering::Less => (a[0].node, b[0].node),
                    Ordering::Greater => (b[0].node, a[0].node),
                    Ordering::Equal => continue,
                };
                for (client, server) in [a, b].map(hosts) {
                    self.known.extend([(client, server, near, far), (server, client, far, near)]);
                }
            }
        }
    }

    /// Returns whether the order rests on the clocks.
    pub fn arrange(&self, flow: &mut Flow<'_>) -> bool {
        let legs: Vec<Leg<'_>> = flow.legs().collect();
        // For each leg, how many are nearer to the client. The signs may contradict each other, so this is no sort.
        let mut places: Vec<_> = legs.iter().map(|leg| (0, leg[0].node, leg[0].leg)).collect();
        let mut is_by_clocks = false;
        for (first, &a) in legs.iter().enumerate() {
            for (second, &b) in legs.iter().enumerate().skip(first + 1) {
                let order = by_packets(flow, a, b)
                    .then_with(|| self.by_other_flows(a, b))
                    .then_with(|| self.by_names(flow, a, b))
                    .then_with(|| by_direction(a, b));
                is_by_clocks |= order.is_eq();
                let began = |leg: Leg<'_>| flow.node(leg[0].node).wall(leg[0].event.time);
                let order = order.then_with(|| toward_server(a[0].direction, began(a).cmp(&began(b))));
                places[if order.is_gt() { first } else { second }].0 += 1;
            }
        }
        places.sort_unstable();
        flow.arrange(&Vec::from_iter(places.into_iter().map(|(.., leg)| leg)));
        is_by_clocks
    }

    fn by_other_flows(&self, a: Leg<'_>, b: Leg<'_>) -> Ordering {
        let precedes = |near: Leg<'_>, far: Leg<'_>| {
            let ends = [near, far].map(hosts);
            ends.iter()
                .any(|&(client, server)| self.known.contains(&(client, server, near[0].node, far[0].node)))
        };
        precedes(b, a).cmp(&precedes(a, b))
    }

    /// A capture is named after its node, and the objects say which node has an address.
    fn by_names(&self, flow: &Flow<'_>, a: Leg<'_>, b: Leg<'_>) -> Ordering {
        let side = |leg: Leg<'_>| {
            let has = |address: IpAddr| {
                let node =
                    self.objects.node_at(address).or_else(|| self.objects.node_of_pod_address(address));
                i8::from(node == Some(&flow.node(leg[0].node).name))
            };
            let (client, server) = hosts(leg);
            has(server) - has(client)
        };
        side(a).cmp(&side(b))
    }
}

/// The client's side and the server's, by the outermost addresses on this leg.
fn hosts(leg: Leg<'_>) -> (IpAddr, IpAddr) {
    let step = leg.iter().find(|step| step.packet.tunnel.is_some()).unwrap_or(&leg[0]);
    let tuple = step.outermost();
    if step.direction == Request { (tuple.src, tuple.dst) } else { (tuple.dst, tuple.src) }
}

/// Takes an order in which this direction's packets pass two legs.
fn toward_server(direction: Direction, order: Ordering) -> Ordering {
    if direction == Request { order } else { order.reverse() }
}

/// Anyone on the way can send a reset or an error.
fn own(leg: Leg<'_>, direction: Direction) -> impl Iterator<Item = &Step> + Clone {
    leg.iter().filter(move |step| {
        step.direction == direction && step.packet.error().is_none() && !step.packet.is_reset()
    })
}

fn in_either_direction(compare: impl Fn(Direction) -> Option<Ordering>) -> Ordering {
    let order = |direction| compare(direction).map_or(Ordering::Equal, |it| toward_server(direction, it));
    order(Request).then_with(|| order(Reply))
}

fn by_packets(flow: &Flow<'_>, a: Leg<'_>, b: Leg<'_>) -> Ordering {
    let by_ttl = |ttl: fn(&Step) -> Option<u8>| {
        in_either_direction(|direction| {
            let range = |leg| {
                own(leg, direction).filter_map(ttl).max().zip(own(leg, direction).filter_map(ttl).min())
            };
            Some(range(b)?.cmp(&range(a)?))
        })
    };
    let by_traces = || {
        in_either_direction(|direction| {
            // A trace knows whether an end is on its node.
            let side = |leg: Leg<'_>| {
                let (node, step) = (flow.node(leg[0].node), own(leg, direction).last());
                let has =
                    |address| i8::from(step.is_some_and(|it| node.place(address, it.event.time).is_some()));
                step.map_or(0, |step| has(step.packet.tuple.dst) - has(step.packet.tuple.src))
            };
            Some(side(a).cmp(&side(b)))
        })
    };
    by_ttl(|step| Some(step.packet.ttl))
        .then_with(|| by_ttl(|step| step.packet.ttls().1))
        .then_with(by_traces)
        .then_with(|| by_round_trip(a, b).unwrap_or(Ordering::Equal))
}

/// The place nearer to the client waits longer for an answer, whatever the clocks' offset.
fn by_round_trip(a: Leg<'_>, b: Leg<'_>) -> Option<Ordering> {
    let lag = |direction: Direction| {
        let mut first_seen: HashMap<_, Time> = HashMap::default();
        let key = |step: &Step| (Fingerprint::of(&step.packet), step.packet.ack());
        for step in a.iter().filter(|step| step.direction == direction) {
            first_seen.entry(key(step)).or_insert(step.event.time);
        }
        let lags = b.iter().filter(|step| step.direction == direction).filter_map(|step| {
            Some(i128::from(step.event.time.0) - i128::from(first_seen.remove(&key(step))?.0))
        });
        crate::diagnose::timing::median(lags.take(SAMPLES))
    };
    Some(lag(Reply)?.cmp(&lag(Request)?))
}

/// A packet goes out of one host before it comes into the next.
fn by_direction(a: Leg<'_>, b: Leg<'_>) -> Ordering {
    in_either_direction(|direction| {
        let side = |leg| {
            let step = own(leg, direction).next()?;
            Some(if step.event.lacks_direction() {
                0
            } else {
                2 * i8::from(step.event.kind == EventKind::Receive) - 1
            })
        };
        Some(side(a)?.cmp(&side(b)?))
    })
}
