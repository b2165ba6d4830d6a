//! From one modelled namespace to the next: over a veth or a bridge, into and out of a tunnel, or between nodes.

use std::net::IpAddr;

use super::End;
use super::walk::{Packet, Site, Tunnelled, Walk, unsure};
use crate::Finding;
use crate::diagnose::context::NodeAt;
use crate::diagnose::{Cause, Evidence};
use crate::path::Place;
use podpath_netfilter::SeenPacket;
use podpath_recording::{Link, Mark, Proto, RouteQuery, Section, Snapshot, Tunnel, Tuple, is_link_local};

const IPIP: Proto = Proto(4);
/// The MAC address of a VXLAN device's default forwarding entry.
const ANY_MAC: &str = "00:00:00:00:00:00";

pub enum Next {
    Delivered(Tuple),
    At(Site, Packet),
}

impl Walk<'_> {
    /// Between two ports of a bridge, a packet passes the node's rules only if br_netfilter hands it to them.
    pub fn bridged_past_rules(
        &self,
        site: Site,
        state: &Snapshot,
        packet: &Packet,
    ) -> Option<Result<Next, End>> {
        let (tuple, bridge) = (packet.tuple, state.link_named(packet.input.as_deref()?)?);
        let sysctl =
            format!("net.bridge.bridge-nf-call-ip{}tables", if tuple.dst.is_ipv6() { "6" } else { "" });
        let is_on_link =
            |own: &podpath_recording::Address| own.device == bridge.index && own.net.contains(&tuple.dst);
        let is_bridged = bridge.kind.as_deref() == Some("bridge")
            && bridge.leads_to_pods(state)
            && state.addresses.iter().any(is_on_link)
            && !state.is_local(tuple.dst);
        let skips_rules = state.has(Section::Sysctls) && state.sysctl(&sysctl) != Some(1);
        (is_bridged && skips_rules).then(|| self.enter_pod(site, packet.clone()))
    }

    pub fn transmit(
        &self,
        site: Site,
        state: &Snapshot,
        packet: &Packet,
        seen: &SeenPacket,
    ) -> Result<Next, End> {
        let dst = seen.tuple.dst;
        let query = RouteQuery {
            dst,
            src: Some(packet.tuple.src),
            input: packet.input.as_deref(),
            mark: seen.mark.unwrap_or_default(),
        };
        let hops = state
            .route(&query)
            .next_hops()
            .iter()
            .filter_map(|hop| Some((state.link(hop.device)?, hop.gateway)));
        let mut hops = hops.filter(|(link, _)| seen.output.as_ref().is_none_or(|name| *name == link.name));
        let (device, gateway) = hops.next().ok_or_else(unsure)?;
        // The sender learns of a smaller MTU on a node from an ICMP error, but not of one below a tunnel.
        let length = if packet.tunnelled.is_some() { packet.length } else { packet.length.min(device.mtu) };
        let sent = Packet { tuple: seen.tuple, input: None, mark: query.mark, length, ..packet.clone() };
        let node = self.model.case.flow.node(site.node);
        match (state.host_device, &device.tunnel) {
            (Some(veth), _) if device.kind.as_deref() == Some("veth") => {
                let host = Site { netns: node.netns, ..site };
                let own = self.at(site).state().ok_or_else(unsure)?;
                Ok(arrive(host, own, own.link(veth).ok_or_else(unsure)?, sent))
            }
            (Some(_), _) => Err(End::Left),
            (None, _) if device.leads_to_pods(state) => self.enter_pod(site, sent),
            (None, Some(tunnel)) => {
                self.encapsulate(site, state, (device, tunnel), gateway.unwrap_or(dst), sent)
            }
            (None, None) => self.cross(site, device, gateway, sent),
        }
    }

    pub fn decapsulate(
        &self,
        site: Site,
        state: &Snapshot,
        outer: &SeenPacket,
        inside: &Tunnelled,
    ) -> Result<Next, End> {
        let (outer, inner) = (outer.tuple, &inside.packet);
        let takes = |link: &&Link| {
            link.tunnel.as_ref().is_some_and(|tunnel| {
                let family_fits = tunnel.local.is_none_or(|local| local.is_ipv6() == outer.dst.is_ipv6());
                let port = outer.proto.has_ports().then_some(outer.dport);
                link.up && family_fits && (tunnel.vni, tunnel.port) == (inside.vni, port)
            })
        };
        let stop =
            |what: String| self.blocked(site, inner, Finding::new(Cause::Tunnel, Evidence::Replayed, what));
        let device =
            state.links.iter().find(takes).ok_or_else(|| stop("no tunnel device takes it".into()))?;
        if inside.mac.is_some() && inside.mac != device.mac {
            return Err(stop(format!(
                "the frame in the tunnel is not addressed to {}'s MAC address",
                device.name
            )));
        }
        Ok(arrive(site, state, device, inner.clone()))
    }

    fn at(&self, site: Site) -> NodeAt<'_> {
        self.model.case.context.at(site.node, self.model.case.moment())
    }

    fn enter_pod(&self, site: Site, packet: Packet) -> Result<Next, End> {
        let at = self.at(site);
        let netns =
            at.node.netns_of(packet.tuple.dst).filter(|&netns| netns != site.netns).ok_or(End::Left)?;
        let pod = at.node.at(netns, at.time).ok_or(End::Left)?;
        Ok(arrive(Site { netns, ..site }, pod, pod.device_of(packet.tuple.dst).ok_or(End::Left)?, packet))
    }

    fn encapsulate(
        &self,
        site: Site,
        state: &Snapshot,
        (device, tunnel): (&Link, &Tunnel),
        next_hop: IpAddr,
        inner: Packet,
    ) -> Result<Next, End> {
        let allowed = |peer: &&podpath_recording::TunnelPeer| {
            peer.allowed.iter().any(|net| net.contains(&inner.tuple.dst))
        };
        let (mut mac, mut port) = (None, tunnel.port);
        let (peer, proto, header) = match device.kind.as_deref() {
            Some("vxlan") if state.has(Section::Fdb) => {
                let neighbour =
                    state.neighbours.iter().find(|it| (it.device, it.address) == (device.index, next_hop));
                mac = Some(neighbour.and_then(|it| it.mac.clone()).ok_or_else(unsure)?);
                let entry = |mac: Option<&str>| {
                    state.fdb.iter().find(|it| it.device == device.index && Some(it.mac.as_str()) == mac)
                };
                (
                    entry(mac.as_deref()).or(entry(Some(ANY_MAC))).map(|it| it.remote).or(tunnel.remote),
                    Proto::UDP,
                    30,
                )
            }
            Some("ipip") => (tunnel.remote.or(Some(next_hop)), IPIP, 0),
            Some("wireguard") => {
                let endpoint = tunnel.peers.iter().find(allowed).and_then(|peer| peer.endpoint);
                port = endpoint.map(|endpoint| endpoint.port());
                (endpoint.map(|endpoint| endpoint.ip()), Proto::UDP, 40)
            }
            _ => return Err(unsure()),
        };
        let no_peer =
            || Finding::new(Cause::Tunnel, Evidence::Replayed, format!("{} has no peer for it", device.name));
        let peer = peer.ok_or_else(|| self.blocked(site, &inner, no_peer()))?;
        let underlay =
            state.route(&RouteQuery::to(peer)).next_hops().first().and_then(|hop| state.link(hop.device));
        let src = tunnel.local.or_else(|| address_on(state, underlay?, peer)).ok_or_else(unsure)?;
        let outer =
            Tuple { proto, src, sport: 0, dst: peer, dport: port.filter(|_| proto.has_ports()).unwrap_or(0) };
        let mut packet = inner.inside(outer, tunnel.vni);
        packet.length += header + if peer.is_ipv6() { 40 } else { 20 };
        packet.tunnelled.iter_mut().for_each(|tunnelled| tunnelled.mac = mac.clone());
        Ok(Next::At(site, packet))
    }

    /// The network between the nodes is taken to carry their own addresses, except where the trace shows otherwise.
    fn cross(&self, site: Site, device: &Link, gateway: Option<IpAddr>, packet: Packet) -> Result<Next, End> {
        let (case, dst) = (self.model.case, packet.tuple.dst);
        if self.is_lost(site, device, gateway, &packet) {
            let finding = Finding::new(
                Cause::Underlay,
                Evidence::Observed,
                format!("it is lost beyond {}", device.name),
            );
            return Err(self.blocked(site, &packet, finding));
        }
        let on_nic = |address: IpAddr| {
            let (at, _) =
                case.owner(address).filter(|(at, place)| *place == Place::Host && at.id != site.node)?;
            let state = at.state()?;
            Some((
                at,
                state,
                state
                    .device_of(address)
                    .filter(|link| link.tunnel.is_none() && !link.leads_to_pods(state))?,
            ))
        };
        // A cloud's routers may know the pods' ranges. The trace shows it if this flow got to that node bare.
        let by_routers = |at: NodeAt<'_>| {
            let bare = |step: &&crate::path::Step| {
                step.node == at.id && step.packet.tunnel.is_none() && case.flow.enters(step)
            };
            let arrival = case
                .flow
                .steps
                .iter()
                .filter(bare)
                .find(|step| at.node.device(&step.event).is_some_and(|link| link.tunnel.is_none()))?;
            let at = case.context.at(at.id, case.moment());
            Some((at, at.state()?, at.node.device(&arrival.event)?))
        };
        let Some((at, state, input)) =
            gateway.and_then(on_nic).or_else(|| on_nic(dst)).or_else(|| by_routers(case.owner(dst)?.0))
        else {
            return Err(if case.owner(dst).is_some() { End::Astray } else { End::Left });
        };
        Ok(arrive(Site { node: at.id, netns: at.node.netns }, state, input, packet))
    }

    /// Whether it leaves just as the packet did that never arrived.
    fn is_lost(&self, site: Site, device: &Link, gateway: Option<IpAddr>, packet: &Packet) -> bool {
        let (Some(lost), Some(crossing)) = (self.model.loss(), self.model.case.departure()) else {
            return false;
        };
        let ends = |tuple: Tuple| (tuple.proto, tuple.src, tuple.dst);
        let hop = crossing.route.and_then(|route| route.next_hops.first());
        Site::of(lost) == site
            && hop.is_some_and(|hop| (hop.device, hop.gateway) == (device.index, gateway))
            && ends(lost.outermost()) == ends(packet.tuple)
            && self.model.path_mtu.is_none_or(|mtu| packet.length > mtu)
    }
}

/// Rules and routes see a bond or a bridge, and not its port. No mark survives the way.
fn arrive(site: Site, state: &Snapshot, device: &Link, packet: Packet) -> Next {
    let device = device.master.and_then(|master| state.link(master)).unwrap_or(device);
    Next::At(site, Packet { input: Some(device.name.clone()), mark: Mark(0), ..packet })
}

/// The device's first address that can reach this one.
pub fn address_on(state: &Snapshot, device: &Link, to: IpAddr) -> Option<IpAddr> {
    let own = state.addresses.iter().filter(|own| own.device == device.index).map(|own| own.net.addr());
    own.into_iter().find(|&own| own.is_ipv6() == to.is_ipv6() && !is_link_local(own))
}
