//! What Felix writes on one node, for the Calico release and the backend of the cluster.

mod endpoint;
mod fixed;
mod host;
mod output;
mod policy;
mod rule;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha224, Sha256};

use self::rule::Rule;
use super::policy::{self as policies, Endpoint, Tier};
use super::ruleset::Ruleset;
use crate::{Backend, Calico, Cluster, Family, Node, Protocol};

const ACCEPT: u32 = 0x10000;
const PASS: u32 = 0x20000;
const DROP: u32 = 0x40000;

/// A table's name and a chain's.
type ChainKey = (&'static str, String);

enum Set {
    Addresses(BTreeSet<IpAddr>),
    Networks(BTreeSet<String>),
    Ports(BTreeSet<(IpAddr, Protocol, u16)>),
}

/// One family's rules, before they are rendered for a backend.
struct Felix<'a> {
    cluster: &'a Cluster,
    node: &'a Node,
    family: Family,
    tiers: &'a [Tier],
    endpoints: &'a [Endpoint<'a>],
    chains: BTreeMap<ChainKey, Vec<Rule>>,
    /// Rules for the top and for the end of built-in chains: table, chain and rule.
    first: Vec<(&'static str, &'static str, Rule)>,
    last: Vec<(&'static str, &'static str, Rule)>,
    sets: BTreeMap<String, Set>,
    /// For each dispatch chain that uses a verdict map, the devices and their chains.
    maps: BTreeMap<String, Vec<(String, String)>>,
}

pub(super) fn render(cluster: &Cluster, node: &Node, family: Family, ruleset: &mut Ruleset) -> Result<()> {
    let (tiers, endpoints) = (&policies::tiers(cluster)?, &Endpoint::all(cluster)?);
    let (chains, first, last, sets, maps) = Default::default();
    let mut felix = Felix { cluster, node, family, tiers, endpoints, chains, first, last, sets, maps };
    felix.fixed_chains();
    felix.pod_endpoints();
    felix.host_endpoints();
    match cluster.backend {
        Backend::Nftables => felix.write_nftables(ruleset),
        Backend::Legacy | Backend::Nft => felix.write_iptables(ruleset),
    }
    if felix.since(Calico::V3_32) && family == Family::V4 {
        felix.write_arp_table(ruleset);
    }
    Ok(())
}

impl Felix<'_> {
    fn since(&self, version: Calico) -> bool {
        self.cluster.calico >= version
    }

    /// 3.30 took a bit for "drop", which moved the scratch bits up.
    fn scratch(&self) -> [u32; 2] {
        if self.since(Calico::V3_30) { [0x80000, 0x100000] } else { [0x40000, 0x80000] }
    }

    fn all_marks(&self) -> u32 {
        ACCEPT | PASS | self.scratch()[0] | self.scratch()[1]
    }

    /// From 3.30, the nftables mode has verdict maps and long names.
    fn native_features(&self) -> bool {
        self.cluster.backend == Backend::Nftables && self.since(Calico::V3_30)
    }

    fn chain(&mut self, table: &'static str, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.chains.insert((table, name.into()), rules.into_iter().collect());
    }

    /// Adds a set, and returns its name.
    fn set(&mut self, id: &str, set: Set) -> String {
        let name = format!("{}{id:.25}", self.family.pick("cali40", "cali60"));
        self.sets.insert(name.clone(), set);
        name
    }

    fn chain_name(&self, prefix: &str, id: &str) -> String {
        limited_name(prefix, id, if self.native_features() { 240 } else { 28 })
    }
}

/// The prefix and the id, or the id's hash where that would be too long.
fn limited_name(prefix: &str, id: &str, limit: usize) -> String {
    let length = prefix.len() + id.len();
    if length < limit || (length == limit && !id.starts_with('_')) {
        return format!("{prefix}{id}");
    }
    format!("{:.limit$}", format!("{prefix}_{}", URL_SAFE_NO_PAD.encode(Sha256::digest(id))))
}

fn short_hash(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha224::digest(text))
}

#[cfg(test)]
mod tests {
    use super::limited_name;

    #[test]
    fn chain_names_are_those_of_real_nodes() {
        let name = |id| limited_name("cali-pi-", id, 28);
        assert_eq!(name("calico-apiserver/knp.default.allow-apiserver"), "cali-pi-_3CJ_GmvE9pcCktVJ2ep");
        assert_eq!(name("knp/fds-app/default-deny-all"), "cali-pi-_teObA_5G4HnncrxaM_l");
        assert_eq!(name("knp/prod/deny-all"), "cali-pi-knp/prod/deny-all");
    }
}
