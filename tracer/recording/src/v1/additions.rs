//! The fields that a snapshot's JSON has gained since release 0.1.0, which ignores them, and what stands in for them
//! in that release's files.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{BridgePort, IpsecAssociation, IpsecPolicy, Queue, Record, Snapshot, UdpSocket};
use crate::memory_bound::MemoryBound;
use crate::reader::damaged;
use crate::v2::LastDumps;
use crate::{Dump, DumpText, ReadError, Section, json};

#[derive(Serialize, Deserialize)]
struct Additions {
    /// Names from [`SECTION_NAMES`]. A later release may write others.
    #[serde(skip_serializing_if = "Option::is_none")]
    sections: Option<BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    programs: BTreeMap<String, Option<Program>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    bridge_ports: Vec<BridgePort>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    queues: Vec<Queue>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    udp_sockets: Vec<UdpSocket>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ipsec_policies: Vec<IpsecPolicy>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ipsec_associations: Vec<IpsecAssociation>,
}

impl Additions {
    fn of(snapshot: &crate::Snapshot) -> Self {
        let names = SECTION_NAMES.iter().filter(|(section, _)| snapshot.has(*section));
        Self {
            sections: Some(names.map(|&(_, name)| name.to_owned()).collect()),
            programs: snapshot.programs.clone(),
            bridge_ports: snapshot.bridge_ports.clone(),
            queues: snapshot.queues.clone(),
            udp_sockets: snapshot.udp_sockets.clone(),
            ipsec_policies: snapshot.ipsec_policies.clone(),
            ipsec_associations: snapshot.ipsec_associations.clone(),
        }
    }
}

#[derive(Serialize)]
struct WithAdditions<T> {
    #[serde(flatten)]
    frozen: T,
    #[serde(flatten)]
    additions: Additions,
}

/// A program that is installed on the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    /// Its full path, if it is in a folder that a shell does not search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// If it is a link, the name of the file that it leads to, such as `xtables-nft-multi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

const SECTION_NAMES: &[(Section, &str)] = &[
    (Section::Links, "links"),
    (Section::LinkDetails, "link_details"),
    (Section::WireguardPeers, "wireguard_peers"),
    (Section::Offloads, "offloads"),
    (Section::TcFilters, "tc_filters"),
    (Section::Addresses, "addresses"),
    (Section::Routes, "routes"),
    (Section::RoutingRules, "routing_rules"),
    (Section::Sysctls, "sysctls"),
    (Section::Neighbours, "neighbours"),
    (Section::Fdb, "fdb"),
    (Section::Counters, "counters"),
    (Section::Listeners, "listeners"),
    (Section::VirtualServers, "virtual_servers"),
    (Section::Firewall, "firewall"),
    (Section::Programs, "programs"),
    (Section::BridgePorts, "bridge_ports"),
    (Section::Queues, "queues"),
    (Section::UdpSockets, "udp_sockets"),
    (Section::Ipsec, "ipsec"),
];

pub(crate) fn encode_snapshot(snapshot: crate::Snapshot) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&WithAdditions {
        additions: Additions::of(&snapshot),
        frozen: Snapshot::from(snapshot),
    })
}

/// The record in the shape of version 1, with all else that it says about the node.
pub fn printable_snapshot(snapshot: &crate::Snapshot) -> impl Serialize + use<> {
    let frozen = Record::Snapshot(Snapshot::from(snapshot.clone()).into());
    WithAdditions { frozen, additions: Additions { sections: None, ..Additions::of(snapshot) } }
}

/// Parses the text twice, because `#[serde(flatten)]` would hold all of it in memory at many times its size.
pub(crate) fn decode_snapshot(
    body: &[u8],
    last: &mut LastDumps,
    bound: &mut MemoryBound,
) -> Result<crate::Snapshot, ReadError> {
    let mut stored: Snapshot = json::parse(body, bound)?;
    let texts = stored.firewall.as_mut().map(|it| std::mem::take(&mut it.dumps)).unwrap_or_default();
    let mut snapshot = crate::Snapshot::from(stored);
    for super::Dump { source, text } in texts {
        let dump = Dump { source, text: DumpText::sharing(&text, last.get(snapshot.netns, source)) };
        bound.add_rules(&dump.text, last.set(snapshot.netns, &dump).as_ref())?;
        snapshot.firewall.get_or_insert_default().dumps.push(dump);
    }
    let additions: Additions = serde_json::from_slice(body).map_err(damaged)?;
    snapshot.programs = additions.programs;
    snapshot.bridge_ports = additions.bridge_ports;
    snapshot.queues = additions.queues;
    snapshot.udp_sockets = additions.udp_sockets;
    snapshot.ipsec_policies = additions.ipsec_policies;
    snapshot.ipsec_associations = additions.ipsec_associations;
    if let Some(names) = additions.sections {
        let stated = SECTION_NAMES.iter().filter(|(_, name)| names.contains(*name));
        snapshot.sections = stated.map(|&(section, _)| section).collect();
        if snapshot.has(Section::Firewall) != snapshot.firewall.is_some() {
            return Err(damaged("a snapshot's firewall does not agree with its list of sections"));
        }
    }
    Ok(snapshot)
}

/// The sections of a snapshot that lists none.
///
/// Release 0.1.0 took light snapshots, and full ones, which have a firewall. Its only trace of a section that failed
/// is a gap with a fixed beginning. Those words are part of its files, so they can never change.
pub fn derive_sections(snapshot: &Snapshot) -> BTreeSet<Section> {
    // Links that come from the text of `ip route` have only a name.
    let is_from_kernel = snapshot.links.iter().any(|link| link.mtu > 0);
    let is_full = is_from_kernel && snapshot.firewall.is_some();
    let was_read = |what: &str| {
        let gap_start = format!("Could not read {what}:");
        !snapshot.gaps.iter().any(|gap| gap.starts_with(&gap_start))
    };
    let in_light = |what| is_from_kernel && was_read(what);
    let in_full = |what| is_full && was_read(what);
    let has = |section: &Section| match section {
        Section::Links => !snapshot.links.is_empty(),
        Section::LinkDetails => is_from_kernel,
        Section::WireguardPeers => in_light("WireGuard's peers"),
        Section::Offloads => in_full("the devices' offloads"),
        Section::TcFilters => in_full("the devices' tc filters"),
        Section::Addresses => in_light("the addresses"),
        Section::Routes => !snapshot.routes.is_empty() || in_light("the routes"),
        Section::RoutingRules => in_light("the routing rules"),
        Section::Sysctls => !snapshot.sysctls.is_empty(),
        Section::Neighbours => !snapshot.neighbours.is_empty() || in_full("the neighbours"),
        Section::Fdb => !snapshot.fdb.is_empty() || in_full("the tunnels' forwarding entries"),
        Section::Counters => !snapshot.counters.is_empty() || is_full,
        Section::Listeners => !snapshot.listeners.is_empty() || in_full("the listening sockets"),
        Section::VirtualServers => !snapshot.virtual_servers.is_empty() || in_full("IPVS's virtual servers"),
        Section::Firewall => snapshot.firewall.is_some(),
        // That release had no others.
        _ => false,
    };
    SECTION_NAMES.iter().map(|&(section, _)| section).filter(has).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_snapshot(body: &[u8]) -> Result<crate::Snapshot, ReadError> {
        super::decode_snapshot(body, &mut LastDumps::default(), &mut MemoryBound::default())
    }

    fn sections(json: &str) -> BTreeSet<Section> {
        decode_snapshot(json.as_bytes()).unwrap().sections
    }

    fn all() -> BTreeSet<Section> {
        SECTION_NAMES.iter().map(|&(section, _)| section).collect()
    }

    #[test]
    fn stated_sections_are_kept_and_unknown_ones_ignored() {
        for section in all() {
            let firewall = (section == Section::Firewall).then(Default::default);
            let snapshot = crate::Snapshot { sections: [section].into(), firewall, ..Default::default() };
            let body = encode_snapshot(snapshot.clone()).unwrap();
            assert_eq!(decode_snapshot(&body).unwrap(), snapshot);
        }
        assert_eq!(sections(r#"{"sections": ["fdb", "qdiscs"], "qdiscs": [1]}"#), [Section::Fdb].into());
        assert!(decode_snapshot(br#"{"sections": ["firewall"]}"#).is_err());
    }

    #[test]
    fn the_sections_of_an_older_snapshot_are_derived() {
        use Section::*;
        let links = r#""links": [{"name": "lo", "mtu": 65536}]"#;
        let light = [Links, LinkDetails, WireguardPeers, Addresses, Routes, RoutingRules];
        assert_eq!(sections(&format!("{{{links}}}")), light.into());

        let full = format!(r#"{links}, "firewall": {{}}, "sysctls": {{"net.ipv4.ip_forward": "1"}}"#);
        let released = BTreeSet::from_iter(all().into_iter().filter(|&section| section <= Firewall));
        assert_eq!(sections(&format!("{{{full}}}")), released);
        let gap = r#""gaps": ["Could not read the listening sockets: Permission denied."]"#;
        assert_eq!(sections(&format!("{{{full}, {gap}}}")), &released - &[Listeners].into());

        let pod_not_entered = r#"{"firewall": {"unread": [["nftables", "no permission"]]}}"#;
        assert_eq!(sections(pod_not_entered), [Firewall].into());
    }
}
