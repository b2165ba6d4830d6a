//! What the two ends of a tunnel must agree on, and which of them is wrong where they do not.

use std::cmp::Ordering;
use std::net::IpAddr;

use super::{Cluster, Conflict, Kind, Member, inferred};
use crate::diagnose::Cause;
use crate::{Change, Command, Finding, Fix};
use podpath_recording::{FdbEntry, Link, Neighbour, Tunnel, Vni};

/// A tunnel's packet, as its sender makes it.
#[derive(Clone, Copy)]
pub struct Encapsulated<'a> {
    /// The kernel's kind of link.
    pub kind: &'a str,
    pub port: Option<u16>,
    pub vni: Option<Vni>,
    pub to: IpAddr,
}

/// Reads the VNI or the port.
type Setting = fn(&Tunnel) -> Option<u32>;

pub fn replace_fdb_entry(node: &str, mac: &str, device: &Link, remote: IpAddr) -> Fix {
    let entry = FdbEntry { device: device.index, mac: mac.into(), remote, port: None, vni: None };
    let remote = remote.to_string();
    Fix::on_node(
        node,
        ["bridge", "fdb", "replace", mac, "dev", &device.name, "dst", &remote, "self", "permanent"],
    )
    .making(Change::SetFdbEntry(entry))
}

/// Makes `node` send what is for `next_hop` to this MAC address, through the tunnel to `remote`.
fn replace_peer(node: &str, device: &Link, next_hop: IpAddr, mac: &str, remote: IpAddr) -> Fix {
    let command = Command::new(["ip", "neighbour", "replace", &next_hop.to_string(), "lladdr", mac]).args([
        "dev",
        &device.name,
        "nud",
        "permanent",
    ]);
    let neighbour = Neighbour {
        device: device.index,
        address: next_hop,
        mac: Some(mac.into()),
        state: "permanent".into(),
    };
    replace_fdb_entry(node, mac, device, remote).and(command).making(Change::SetNeighbour(neighbour))
}

impl<'a> Member<'a> {
    /// Its devices of that kind, for that IP version of the underlay.
    fn ends(&self, sent: Encapsulated<'_>) -> Vec<(&'a Link, &'a Tunnel)> {
        let of_kind = self.tunnels().filter(|(link, _)| link.kind.as_deref() == Some(sent.kind));
        of_kind.filter(|(_, it)| it.local.is_none_or(|local| local.is_ipv6() == sent.to.is_ipv6())).collect()
    }

    fn end_that_takes(&self, sent: Encapsulated<'_>) -> Option<&'a Link> {
        let takes = |tunnel: &Tunnel| {
            sent.port.is_none() || (may_equal(tunnel.port, sent.port) && may_equal(tunnel.vni, sent.vni))
        };
        self.ends(sent)
            .into_iter()
            .filter(|(_, tunnel)| takes(tunnel))
            .map(|(link, _)| link)
            .max_by_key(|it| it.up)
    }

    fn neighbour_mac(&self, address: IpAddr) -> Option<&'a str> {
        self.state.neighbours.iter().filter(|entry| entry.address == address).find_map(|it| it.mac.as_deref())
    }
}

impl Cluster<'_> {
    /// `to` has no device that takes what `sender` sends.
    pub fn unmatched_end(&self, sender: &str, sent: Encapsulated<'_>, to: &Member<'_>) -> Option<Conflict> {
        if !to.is_read() {
            return None;
        }
        let (name, ends, kind) = (to.name, to.ends(sent), kind_name(sent.kind));
        let on_port = ends.iter().find(|(_, tunnel)| tunnel.port == sent.port);
        let not_set_up = |what: String| {
            let fix = self
                .restart(self.plugin(), to)
                .with_note("Make sure that NetworkManager does not manage its devices.");
            Some(Conflict::new(Kind::TunnelSetting, to, inferred(Cause::Tunnel, what).fix(fix)))
        };
        let (what, far, setting): (String, &Tunnel, Setting) =
            match (to.end_that_takes(sent), on_port, ends.first()) {
                (Some(link), ..) if link.up => return None,
                (Some(link), ..) => {
                    return not_set_up(format!("{name}'s tunnel device {} is down", link.name));
                }
                (None, Some((link, far)), _) => (
                    format!(
                        "{sender} sends VNI {}, and {name}'s {} has VNI {}",
                        sent.vni?, link.name, far.vni?
                    ),
                    far,
                    |tunnel| tunnel.vni.map(|vni| vni.0),
                ),
                (None, None, Some((link, far))) => (
                    format!(
                        "{sender} sends {kind} to UDP port {}, and {name}'s {} listens on {}",
                        sent.port?, link.name, far.port?
                    ),
                    far,
                    |tunnel| tunnel.port.map(u32::from),
                ),
                (None, None, None) => {
                    return self
                        .missing_tunnel(to)
                        .or_else(|| not_set_up(format!("{name} has no {kind} device")));
                }
            };
        let others = self.others(to).filter(|other| other.name != sender);
        let values: Vec<_> = others.flat_map(|other| other.ends(sent)).map(|(_, it)| setting(it)).collect();
        let count = |tunnel: &Tunnel| values.iter().filter(|&&value| value == setting(tunnel)).count();
        let (odd, usual) = match count(&Tunnel { vni: sent.vni, port: sent.port, ..Tunnel::default() })
            .cmp(&count(far))
        {
            Ordering::Greater => (name, sender),
            Ordering::Less => (sender, name),
            Ordering::Equal => {
                let advice = "Give both nodes the same setting in the network plugin. A third node's recording would show which is wrong.";
                let finding = inferred(Cause::Tunnel, what).fix_advice(advice);
                return Some(Conflict {
                    kind: Kind::TunnelSetting,
                    node: name.max(sender).to_owned(),
                    finding,
                });
            }
        };
        let finding = inferred(Cause::Tunnel, what)
            .because(format!(
                "The other recorded nodes agree with {usual}, so {odd} is the one that is wrong."
            ))
            .fix_advice(format!(
                "Give {odd} the cluster's setting, delete its tunnel device, and {}.",
                self.restart_clause(self.plugin(), "that node")
            ));
        Some(Conflict { kind: Kind::TunnelSetting, node: odd.to_owned(), finding })
    }

    /// `from`'s neighbour entry for `next_hop` has a MAC address that `to`'s device does not.
    pub fn stale_mac(
        &self,
        from: &Member<'_>,
        to: &Member<'_>,
        device: &Link,
        next_hop: IpAddr,
        remote: IpAddr,
    ) -> Option<Conflict> {
        let tunnel = device.tunnel.as_ref().filter(|_| device.has_vni())?;
        let far =
            to.end_that_takes(Encapsulated { kind: "vxlan", port: tunnel.port, vni: tunnel.vni, to: remote });
        let published = to.object.map_or(&[][..], |node| &node.published.tunnel_macs);
        let stale = from.neighbour_mac(next_hop)?;
        let (actual, holder) = match (far, published) {
            (Some(far), _) => (far.mac.as_deref()?, far.name.as_str()),
            (None, [only]) if !to.is_read() && next_hop.is_ipv4() => (only.as_str(), "its Node object"),
            _ => return None,
        };
        if stale == actual {
            return None;
        }
        let (sender, name, plugin) = (from.name, to.name, self.plugin());
        let what =
            format!("{sender} uses the MAC address {stale} for {name}'s tunnel, but {holder} has {actual}");
        let finding = inferred(Cause::Tunnel, what)
            .because("A tunnel device gets a new MAC when it is recreated, or when systemd-udevd sets one.");

        let others = self.others(to).filter(|other| other.name != sender);
        let known: Vec<&str> = others.filter_map(|other| other.neighbour_mac(next_hop)).collect();
        let witness = |mac: &str| match published.iter().any(|it| it == mac) {
            true => Some(format!("{name}'s Node object has {mac}")),
            false => known.contains(&mac).then(|| format!("The other recorded nodes have {mac}")),
        };
        let announced = witness(actual);
        if let Some(witness) = witness(stale).filter(|_| announced.is_none()) {
            let finding = finding
                .because(format!("{witness} too, so {plugin} on {name} has not announced the new address."));
            return Some(Conflict::new(Kind::PeerEntry, to, finding.fix(self.restart(plugin, to))));
        }
        // Changing the far device's MAC instead would flush its own neighbours.
        let fix = replace_peer(sender, device, next_hop, actual, remote);
        let note = match announced {
            Some(_) => self.entry_note(from),
            None => format!(
                "Either {plugin} on {sender} is behind, or that on {name} has not announced the new address."
            ),
        };
        let behind = announced.map(|witness| format!("{witness}, so {plugin} on {sender} is behind."));
        Some(Conflict::new(Kind::PeerEntry, from, finding.noting(behind).fix(fix.with_note(note))))
    }

    pub(super) fn entry_note(&self, member: &Member<'_>) -> String {
        let restart = self.restart_clause(self.plugin(), member.name);
        format!("The network plugin owns these entries. So that they stay up to date, {restart}.")
    }

    pub(super) fn unequal_mtu(
        &self,
        from: &Member<'_>,
        to: &Member<'_>,
        device: &Link,
        sent: Encapsulated<'_>,
    ) -> Option<Conflict> {
        let far = to.end_that_takes(sent).filter(|far| far.mtu < device.mtu)?;
        let what = format!(
            "the MTU of {} is {} on {}, and {} on {}",
            device.name, device.mtu, from.name, far.mtu, to.name
        );
        let finding = inferred(Cause::Mtu, what)
            .because(format!("Handshakes succeed, but a full-size packet from {} may not fit on {}.", from.name, to.name))
            .fix_advice(format!(
                "Give {} one MTU on all nodes, no larger than the narrowest of them carries. Then recreate the pods.",
                self.plugin()
            ));
        let count = |mtu: u32| {
            self.members.iter().filter(|it| it.end_that_takes(sent).is_some_and(|end| end.mtu == mtu)).count()
        };
        let odd = if count(far.mtu) < count(device.mtu) { to } else { from };
        Some(Conflict::new(Kind::TunnelMtu, odd, Finding { mtu: Some(far.mtu), ..finding }))
    }
}

/// A support bundle may not show a setting.
fn may_equal<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_none_or(|(a, b)| a == b)
}

fn kind_name(kind: &str) -> String {
    if kind == "wireguard" { "WireGuard".to_owned() } else { kind.to_uppercase() }
}
