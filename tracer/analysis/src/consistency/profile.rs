//! What a comparison derives from one snapshot alone. It is kept, because every failed flow asks again.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use ipnet::IpNet;

use super::service_rules::ServiceRules;
use podpath_recording::{
    Address, DumpSource, Link, Route, RouteKind, Snapshot, TABLE_MAIN, is_link_local, is_pool_set,
};

/// The bridges of flannel, kubenet and kube-router. Docker's or libvirt's looks the same, and has no pods.
pub const POD_BRIDGES: [&str; 3] = ["cni0", "cbr0", "kube-bridge"];
/// The protocol number that Felix gives its routes.
const RTPROT_FELIX: u8 = 80;

#[derive(Default)]
pub struct Profile {
    /// The addresses of the pods' bridge.
    pub bridge: Vec<Address>,
    /// The ranges that the node keeps for its pods with a blackhole route.
    pub blocks: Vec<IpNet>,
    /// The ranges that start with the address of its tunnel, as flannel's do.
    pub tunnel_ranges: Vec<IpNet>,
    pub(super) service_rules: OnceCell<ServiceRules>,
    pub(super) has_flannel_rules: OnceCell<bool>,
}

#[derive(Default)]
pub struct Profiles(RefCell<Vec<(Weak<Snapshot>, Rc<Profile>)>>);

impl Profiles {
    pub(super) fn of(&self, state: &Arc<Snapshot>) -> Rc<Profile> {
        let mut kept = self.0.borrow_mut();
        if let Some((_, profile)) = kept.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(state)) {
            return profile.clone();
        }
        let profile = Rc::new(Profile::of(state));
        kept.push((Arc::downgrade(state), profile.clone()));
        profile
    }

    /// Gives up those of snapshots that are gone.
    pub fn forget(&mut self) {
        self.0.get_mut().retain(|(known, _)| known.strong_count() > 0);
    }
}

impl Profile {
    fn of(state: &Snapshot) -> Self {
        let blocks = state.routes.iter().filter(|route| is_own_block(state, route));
        let blocks: Vec<IpNet> = blocks.map(|route| route.destination).collect();
        // Where pods have routes of their own, such a bridge is a second network, or left from another plugin.
        let on_bridge =
            addresses_on(state, |link| blocks.is_empty() && POD_BRIDGES.contains(&link.name.as_str()));
        Self {
            bridge: on_bridge.cloned().collect(),
            blocks,
            tunnel_ranges: addresses_on(state, |link| link.tunnel.is_some())
                .filter_map(|own| tunnel_range(state, own))
                .collect(),
            ..Self::default()
        }
    }
}

/// Without the link-local ones.
pub(super) fn addresses_on(state: &Snapshot, on: impl Fn(&Link) -> bool) -> impl Iterator<Item = &Address> {
    let global = state.addresses.iter().filter(|own| !is_link_local(own.net.addr()));
    global.filter(move |own| state.link(own.device).is_some_and(&on))
}

pub(super) fn is_single(net: IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

pub(super) fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b.network()) || b.contains(&a.network())
}

/// An administrator's blackhole for a whole private network also contains the pods, and other nodes' ranges too.
fn is_own_block(state: &Snapshot, block: &Route) -> bool {
    if block.kind != RouteKind::Blackhole || block.table != TABLE_MAIN || is_single(block.destination) {
        return false;
    }
    let inner = || {
        let unicast = state.routes.iter().filter(|route| route.kind == RouteKind::Unicast);
        unicast.filter(|route| block.destination.contains(&route.destination))
    };
    let is_to_pod =
        |route: &Route| route.next_hops.iter().any(|hop| state.link(hop.device).is_some_and(|it| it.to_pod));
    block.protocol == RTPROT_FELIX
        || (inner().any(is_to_pod) && inner().all(|route| is_single(route.destination)))
}

/// The node's range is as wide as those that it routes by the other nodes' tunnel addresses.
fn tunnel_range(state: &Snapshot, own: &Address) -> Option<IpNet> {
    let is_to_peer = |route: &&Route| {
        let start = route.destination.network();
        start.is_ipv6() == own.net.addr().is_ipv6()
            && route.next_hops.iter().any(|hop| hop.device == own.device && hop.gateway == Some(start))
    };
    let length = state.routes.iter().find(is_to_peer)?.destination.prefix_len();
    IpNet::new(own.net.addr(), length).ok().filter(|range| range.addr() == range.network())
}

/// Calico's address pools, from its ipset or its nftables set.
pub fn calico_pools(state: &Snapshot) -> Vec<IpNet> {
    let mut pools = Vec::new();
    for dump in state.firewall.iter().flat_map(|firewall| &firewall.dumps) {
        if !matches!(dump.source, DumpSource::Ipset | DumpSource::Nftables) {
            continue;
        }
        for mut lines in dump.text.lines_from("-pools ") {
            let members: Vec<&str> =
                match lines.next().unwrap_or_default().trim().splitn(3, ' ').collect::<Vec<_>>()[..] {
                    ["add", name, member] if is_pool_set(name) => vec![member],
                    ["set", name, _] if is_pool_set(name) => {
                        lines.take_while(|line| line.trim() != "}").collect()
                    }
                    _ => continue,
                };
            let words = members.iter().flat_map(|line| line.split([' ', '\t', ',']));
            pools.extend(words.filter_map(|word| word.parse::<IpNet>().ok()));
        }
    }
    pools
}
