//! What `ip link` and `ip address` print, with or without `-d` and `-s`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use podpath_recording::{Address, IfIndex, Link, Section, Snapshot, Tunnel, Vni};

use super::tables::after;
use crate::output::{Family, Output, Outputs};

/// With `-d`, one of a link's lines starts with its kind.
const KINDS: [&str; 15] = [
    "veth",
    "vxlan",
    "geneve",
    "ipip",
    "ip6tnl",
    "wireguard",
    "bridge",
    "bond",
    "team",
    "vlan",
    "dummy",
    "macvlan",
    "ipvlan",
    "tun",
    "openvswitch",
];

/// `2: eth0@if5: <BROADCAST,UP> mtu 1500 …`
pub fn starts_link(line: &str) -> bool {
    heading(&line.split_whitespace().collect::<Vec<_>>()).is_some()
}

fn heading<'a>(words: &[&'a str]) -> Option<(IfIndex, &'a str, &'a str)> {
    let [index, name, flags, ..] = *words else { return None };
    let flags = flags.strip_prefix('<')?.strip_suffix('>')?;
    Some((IfIndex(index.strip_suffix(':')?.parse().ok()?), name.strip_suffix(':')?, flags))
}

/// A link, and the names of those that it refers to.
#[derive(Default)]
struct Listed<'a> {
    link: Link,
    master: Option<&'a str>,
    lower: Option<&'a str>,
    underlay: Option<&'a str>,
}

/// Each output adds what it shows of a link.
pub fn read(outputs: &Outputs) -> Snapshot {
    let (mut all, mut snapshot) = (BTreeMap::<IfIndex, Listed<'_>>::new(), Snapshot::default());
    let mut addresses = Vec::new();
    for (output, text) in outputs {
        let Output::Links { addresses: family, .. } = output else { continue };
        let mut current = None;
        for line in text.lines() {
            let words: Vec<&str> = line.split_whitespace().collect();
            if let Some((index, name, flags)) = heading(&words) {
                all.entry(index).or_default().read_heading(index, name, flags, &words);
                current = Some(index);
            } else if let Some(listed) = current.and_then(|index| all.get_mut(&index)) {
                addresses.extend(address(&words).map(|net| (listed.link.index, net)));
                listed.read_detail(&words);
            }
        }
        if current.is_some() && *family != Some(Family::V6) {
            snapshot.sections.extend([Section::Links, Section::LinkDetails]);
            snapshot.sections.extend(family.map(|_| Section::Addresses));
        }
    }
    let mut seen = HashSet::new();
    let distinct = addresses.into_iter().filter(|&it| seen.insert(it));
    snapshot.addresses = distinct.map(|(device, net)| Address { device, net }).collect();
    let indexes: HashMap<String, IfIndex> =
        all.values().map(|it| (it.link.name.clone(), it.link.index)).collect();
    let index = |name: Option<&str>| indexes.get(name?).copied();
    let link = |Listed { mut link, master, lower, underlay }| {
        link.master = index(master);
        // It may be in another namespace, or not listed.
        link.lower = lower.filter(|&name| name != "NONE").map(|_| index(lower).unwrap_or_default());
        link.tunnel.iter_mut().for_each(|tunnel| tunnel.underlay = index(underlay));
        link
    };
    snapshot.links = all.into_values().map(link).collect();
    snapshot
}

/// On a point-to-point link, the length stands after the peer's address.
fn address(words: &[&str]) -> Option<IpNet> {
    match *words {
        ["inet" | "inet6", own, "peer", peer, ..] => {
            IpNet::new(own.parse().ok()?, peer.parse::<IpNet>().ok()?.prefix_len()).ok()
        }
        ["inet" | "inet6", net, ..] => net.parse().ok(),
        _ => None,
    }
}

impl<'a> Listed<'a> {
    fn read_heading(&mut self, index: IfIndex, name: &'a str, flags: &str, words: &[&'a str]) {
        let has = |wanted: &str| flags.split(',').any(|flag| flag == wanted);
        let (name, lower) = name.split_once('@').map_or((name, None), |(name, lower)| (name, Some(lower)));
        (self.master, self.lower) = (after(words, "master"), lower);
        let link = &mut self.link;
        (link.index, link.name) = (index, name.to_owned());
        (link.loopback, link.up, link.carrier) = (has("LOOPBACK"), has("UP"), has("LOWER_UP"));
        link.mtu = after(words, "mtu").and_then(|mtu| mtu.parse().ok()).unwrap_or(0);
        if has("MASTER") {
            link.kind.get_or_insert_with(|| "bond".into());
        }
    }

    fn read_detail(&mut self, words: &[&'a str]) {
        let link = &mut self.link;
        // Until the routes are known, this only says that its peer is in another namespace.
        link.to_pod |= words.iter().any(|word| word.starts_with("link-netns"));
        let (kind, is_listed) = match *words {
            ["link/ether", mac, ..] => return link.mac = Some(mac.to_lowercase()),
            ["link/ipip", ..] if link.kind.is_none() => ("ipip", false),
            [kind, ..] if KINDS.contains(&kind) => (kind, true),
            _ => return,
        };
        link.kind = Some(kind.to_owned());
        let end = |word: Option<&str>| word?.parse::<IpAddr>().ok().filter(|it| !it.is_unspecified());
        link.tunnel = match kind {
            "ipip" if !is_listed => Some(Tunnel {
                local: end(words.get(1).copied()),
                remote: end(after(words, "peer")),
                ..Tunnel::default()
            }),
            "vxlan" | "geneve" | "ipip" | "ip6tnl" | "wireguard" => Some(Tunnel {
                vni: after(words, "id").and_then(|id| id.parse().ok()).map(Vni),
                port: after(words, "dstport").and_then(|port| port.parse().ok()),
                local: end(after(words, "local")),
                remote: end(after(words, "remote").or(after(words, "group"))),
                ..Tunnel::default()
            }),
            _ => None,
        };
        self.underlay = after(words, "dev");
    }
}
