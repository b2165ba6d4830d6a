//! What only one node may have: its name, its addresses, its MAC addresses and its pod range.

use std::net::IpAddr;

use ipnet::IpNet;

use super::profile::{addresses_on, is_single};
use super::{Cluster, Conflict, Controller, Kind, MAX_NAMED, Member, inferred};
use crate::diagnose::Cause;
use crate::{Fix, prose};
use podpath_recording::Link;

fn names(members: &[&Member<'_>]) -> String {
    prose::list(&members.iter().map(|member| member.name).collect::<Vec<_>>(), MAX_NAMED)
}

impl<'a> Cluster<'a> {
    /// Each conflict once for every node that is part of it.
    pub fn shared_identities(&self, member: &Member<'_>) -> Vec<Conflict> {
        let uplinks = member.uplinks();
        let on_uplinks = addresses_on(member.state, |link| uplinks.contains(&link)).map(|own| own.net.addr());
        let addresses = member.declared_addresses().iter().copied().chain(on_uplinks);
        let mut conflicts = Vec::from_iter(self.shared_name(member));
        conflicts.extend(addresses.filter_map(|address| self.shared_address(address)));
        conflicts.extend(member.tunnel_macs().iter().filter_map(|mac| self.shared_tunnel_mac(mac)));
        conflicts.extend(self.shared_nic_mac(member));
        conflicts
    }

    /// The recordings of two machines with one name are named `NAME@ADDRESS`.
    fn shared_name(&self, member: &Member<'_>) -> Option<Conflict> {
        let (name, _) = member.name.split_once('@')?;
        let is_namesake = |it: &&Member<'_>| it.is_node() && it.name.split('@').next() == Some(name);
        let namesakes: Vec<_> = self.members.iter().filter(is_namesake).collect();
        let finding = inferred(Cause::Other, format!("{} have the same node name", names(&namesakes)))
            .because("They overwrite each other's Node object, with its addresses and its pod range.")
            .fix_advice("Give each machine its own hostname or node name, and join it to the cluster again.");
        namesakes.get(1).map(|second| Conflict::new(Kind::SharedName, second, finding))
    }

    /// An address that the cluster knows a node by, or one on the nodes' own subnet. An address that every machine
    /// has on a network of its own, as on `docker0`, is no conflict until it is used.
    pub fn shared_address(&self, address: IpAddr) -> Option<Conflict> {
        let is_on_nic = |member: &Member<'_>| {
            let device = member.state.device_of(address);
            device.is_some_and(|link| link.up && !link.loopback && link.kind.as_deref() != Some("dummy"))
        };
        let declares = |member: &Member<'_>| {
            member.declared_addresses().contains(&address) && member.has_address(address)
        };
        let holders: Vec<_> = self.members.iter().filter(|it| is_on_nic(it) || declares(it)).collect();
        let (first, second) = (*holders.first()?, *holders.get(1)?);
        let is_endpoint = holders.iter().any(|member| member.endpoints().contains(&address));
        let what = format!("{} have the same address, {address}", names(&holders));
        let finding = match holders.iter().filter(|member| declares(member)).count() {
            2.. => inferred(if is_endpoint { Cause::Tunnel } else { Cause::DuplicateAddress }, what)
                .because("The cluster knows each of them by that address, so what one sends to another never leaves it.")
                .noting(first.state.device_of(address).map(|link| format!("{} has it on {}.", first.name, link.name)))
                .fix_advice(self.use_own_address(first, address)),
            0 if !share_subnet(first, second, address) => return None,
            _ => inferred(Cause::DuplicateAddress, what)
                .because("Packets for that address go to whichever node is nearer, or answered ARP last.")
                .fix_advice(format!(
                    "Only one node may have {address}. If it is a virtual address, check the leader election of what \
                     assigns it. Otherwise give the other node an address of its own."
                )),
        };
        Some(Conflict::new(Kind::SharedAddress, second, finding))
    }

    /// Advice for nodes that all chose an address that is not theirs alone, such as that of a VM's NAT adapter.
    pub(super) fn use_own_address(&self, member: &Member<'_>, shared: IpAddr) -> String {
        let is_nic =
            |link: &Link| link.up && !link.loopback && link.tunnel.is_none() && !member.is_local_only(link);
        let own = addresses_on(member.state, is_nic).filter(|own| {
            let address = own.net.addr();
            address != shared
                && address.is_ipv6() == shared.is_ipv6()
                && !self.others(member).any(|other| other.has_address(address))
        });
        let internal = member.object.and_then(|node| node.addresses.first()).copied();
        let best = own.min_by_key(|own| Some(own.net.addr()) != internal);
        let Some((address, device)) =
            best.and_then(|own| Some((own.net.addr(), member.state.link(own.device)?)))
        else {
            return "Give each node an address of its own, and restart the kubelet and the network plugin there.".into();
        };
        let (plugin, device) = (self.plugin(), &device.name);
        let setting = match plugin {
            Controller::Flannel if self.is_k3s() => format!(" (--flannel-iface={device})"),
            Controller::Flannel => format!(" (--iface={device})"),
            Controller::Calico => format!(" (IP_AUTODETECTION_METHOD=interface={device})"),
            _ => String::new(),
        };
        let kubelet =
            if internal == Some(shared) { " Give each kubelet that address too (--node-ip)." } else { "" };
        format!(
            "Make {plugin} use the device on which each node has an address of its own{setting}: {} has {address} on \
             {device}. Then {}.{kubelet}",
            member.name,
            self.restart_clause(plugin, "every node")
        )
    }

    pub(super) fn shared_tunnel_mac(&self, mac: &str) -> Option<Conflict> {
        let holders: Vec<_> =
            self.members.iter().filter(|member| member.tunnel_macs().contains(&mac)).collect();
        let (first, second) = (*holders.first()?, *holders.get(1)?);
        let mut devices = holders.iter().flat_map(|member| member.tunnels());
        let device = devices
            .find(|(link, _)| link.mac.as_deref() == Some(mac))
            .map_or("the tunnel device", |it| &it.0.name);
        let machine_id = |member: &Member<'a>| {
            member.object.map(|node| node.machine_id.as_str()).filter(|id| !id.is_empty())
        };
        let origin = match machine_id(first).is_some() && machine_id(first) == machine_id(second) {
            true => {
                "Their Node objects also have the same machine ID, from which systemd derives a device's MAC address."
            }
            false => {
                "systemd derives a device's MAC address from /etc/machine-id, which cloned machines share."
            }
        };
        let what = format!("{} have the same MAC address on {device}, {mac}", names(&holders));
        let finding = inferred(Cause::Tunnel, what)
            .because("A tunnel finds a node by that address, and drops a frame that comes from its own.")
            .because(origin)
            .fix_advice(format!(
                "Give each node its own /etc/machine-id, or set MACAddressPolicy=none for {device} in a systemd .link \
                 file. Then delete {device} and {}.",
                self.restart_clause(self.plugin(), &names(&holders[1..]))
            ));
        Some(Conflict::new(Kind::SharedMac, second, finding))
    }

    /// MAC addresses need to differ only within one link.
    pub fn shared_nic_mac(&self, member: &Member<'_>) -> Option<Conflict> {
        let uplinks = member.uplinks();
        let mut own = addresses_on(member.state, |link| {
            uplinks.contains(&link) && link.kind.as_deref() != Some("ipvlan")
        });
        let (other, link, mac) = own.find_map(|own| {
            let link = member.state.link(own.device)?;
            let mac = link.mac.as_deref().filter(|_| !link.loopback)?;
            let has_it = |other: &&Member<'_>| {
                let mut same = addresses_on(other.state, |theirs| theirs.mac.as_deref() == Some(mac));
                same.any(|theirs| theirs.net != own.net && theirs.net.trunc() == own.net.trunc())
            };
            Some((self.others(member).find(has_it)?, link, mac))
        })?;
        let (first, second) = if member.name < other.name { (member, other) } else { (other, member) };
        let what =
            format!("{} and {} have the same MAC address on one subnet, {mac}", first.name, second.name);
        let finding = inferred(Cause::DuplicateAddress, what)
            .because("A switch sends frames for that address to whichever of them sent last.")
            .fix_advice(format!(
                "Give {} its own MAC address on {}. A cloned machine keeps that of its NIC, and systemd derives that of a \
                 bond or bridge from /etc/machine-id.",
                second.name, link.name
            ));
        Some(Conflict::new(Kind::SharedMac, second, finding))
    }

    /// Why it is not clear on which node a pod with this address is.
    pub fn contested_pod_address(&self, address: IpAddr) -> Option<Conflict> {
        let stale = self.members.iter().find_map(|member| self.stale_bridge(member, Some(address)));
        stale.or_else(|| self.shared_pod_range(address))
    }

    pub fn shared_pod_range(&self, address: IpAddr) -> Option<Conflict> {
        let claims = self.members.iter().filter_map(|member| Some((member, member.pod_range_of(address)?)));
        let (holders, ranges): (Vec<_>, Vec<IpNet>) = claims.unzip();
        let (first, second) = (*holders.first()?, *holders.get(1)?);
        let what = match ranges[0] == ranges[1] {
            true => format!("{} have the same pod range, {}", names(&holders), ranges[0]),
            false => format!(
                "the pod ranges of {} ({}) and {} ({}) overlap",
                first.name, ranges[0], second.name, ranges[1]
            ),
        };
        let has_pod_cidr =
            |member: &Member<'_>, range| member.object.map(|node| node.pod_ranges.contains(&range));
        let (moved, advice) = match (has_pod_cidr(first, ranges[0]), has_pod_cidr(second, ranges[1])) {
            (Some(false), Some(true)) => (first, self.take_pod_cidr(first)),
            (Some(true), Some(false)) => (second, self.take_pod_cidr(second)),
            _ => (
                second,
                format!(
                    "Give one of them another range. A podCIDR can't be changed, so drain {}, delete its Node object, and \
                 join it again after a reboot.",
                    second.name
                ),
            ),
        };
        let finding = inferred(Cause::DuplicateAddress, what)
            .because("Each of them keeps packets for that range to itself, and any other node can route it to only one.")
            .fix_advice(advice);
        Some(Conflict::new(Kind::SharedPodRange, moved, finding))
    }

    fn take_pod_cidr(&self, member: &Member<'_>) -> String {
        format!(
            "{0} does not use the podCIDR of its Node object. Drain {0} and reboot it, so that {1} sets it up again.",
            member.name,
            self.plugin()
        )
    }

    /// The bridge keeps its address when a node joins again and gets another range. With `address`, only a bridge
    /// that affects it.
    pub fn stale_bridge(&self, member: &Member<'_>, address: Option<IpAddr>) -> Option<Conflict> {
        let (stale, range) = member.profile.bridge.iter().find_map(|own| {
            let range =
                member.pod_ranges.iter().find(|it| it.addr().is_ipv6() == own.net.addr().is_ipv6())?;
            let affects = address
                .is_none_or(|it| own.net.contains(&it) || (range.contains(&it) && !member.is_on_link(it)));
            (member.overlaps_pod_range(own.net).is_none() && affects).then_some((own, range))
        })?;
        let (name, bridge) = (member.name, &member.state.link(stale.device)?.name);
        let owner = self.others(member).find(|other| other.overlaps_pod_range(stale.net).is_some());
        let what = format!("{name}'s {bridge} has the address {}, but its pod range is {range}", stale.net);
        let fix = Fix::advice(format!(
            "Delete {bridge}, and then recreate the pods on {name}. They have no network in between. The next pod gets a \
             new bridge with the right address."
        ));
        let finding = inferred(Cause::NoRoute, what)
            .because(format!(
                "The bridge is left from an earlier range. The other nodes send only {range} to {name}, and new pods can't start there."
            ))
            .noting(owner.map(|owner| format!("{} now belongs to {}.", stale.net.trunc(), owner.name)))
            .fix(fix.with_node_command(name, ["ip", "link", "delete", bridge]));
        Some(Conflict::new(Kind::StaleBridge, member, finding))
    }
}

/// Whether the devices that have `address` also have different addresses of one subnet, which contains it.
fn share_subnet(a: &Member<'_>, b: &Member<'_>, address: IpAddr) -> bool {
    let beside = |member: &Member<'_>| {
        let device = member.state.device_of(address)?;
        let mut own = addresses_on(member.state, |link| link.index == device.index).map(|own| own.net);
        own.find(|net| net.addr() != address && !is_single(*net) && net.contains(&address))
    };
    beside(a).zip(beside(b)).is_some_and(|(a, b)| a != b && a.trunc() == b.trunc())
}
