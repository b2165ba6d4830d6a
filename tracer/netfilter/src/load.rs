//! A snapshot's dumps as one ruleset. What could not be read or parsed becomes a gap, which makes replay unsure.

use std::sync::Arc;

use super::model::Gap;
use super::parse::{Dumps, Listing, NftTable, doubt_inexact};
use super::reuse::Earlier;
use super::{Backend, Chain, Family, Ruleset, Table};
use podpath_recording::{DumpSource, Firewall};

impl Ruleset {
    pub fn from_firewall(firewall: &Firewall) -> Self {
        Self::from_firewall_reusing(firewall, None)
    }

    /// Takes time and memory only for what differs from `earlier`. An iptables rule that neither drops nor rejects
    /// may keep the counter that it has there.
    pub fn from_firewall_reusing(firewall: &Firewall, earlier: Option<&Self>) -> Self {
        let mut ruleset = Self::default();
        let (mut native, mut written_sets) = (Vec::new(), Vec::new());
        for dump in &firewall.dumps {
            let mut dumps = Dumps::default();
            let (backend, family) = place_of(dump.source);
            let of_backend = earlier.map(|ruleset| Earlier { ruleset, backend, family });
            dumps.read_reusing(&dump.text.printed(), "the recorded rules", of_backend);
            for (name, set) in &mut dumps.ipsets {
                earlier
                    .and_then(|it| it.ipsets.get(name))
                    .inspect(|known| set.members.share_members(&known.members));
            }
            for mut listing in dumps.runs.into_iter().flat_map(|run| run.tables) {
                written_sets.append(&mut listing.written_sets);
                ruleset.add_listing(listing, backend, family == Family::Ip6);
            }
            native.extend(dumps.nft);
            Arc::make_mut(&mut ruleset.ipsets).extend(dumps.ipsets);
        }
        // The sets matter only to the rules that name one, which then say that it is missing.
        for (source, why) in firewall.unread.iter().filter(|(source, _)| *source != DumpSource::Ipset) {
            if why == Firewall::NOT_COLLECTED {
                let lacks = format!("The bundle lacks the output of `{}`", source.command());
                ruleset
                    .premises
                    .push(format!("{lacks}, so podpath assumes that it would show no further rules."));
                continue;
            }
            let (backend, family) = place_of(*source);
            let gap = Gap::new(family, format!("the {backend} rules could not be read: {why}"));
            ruleset
                .gaps
                .push(Gap { only_translates: why.starts_with(&Firewall::of_table("nat", "")), ..gap });
        }
        ruleset.add_native(native, firewall.is_unread_because(Firewall::NOT_COLLECTED));
        ruleset.note_written_sets(&written_sets);
        ruleset.tables.retain(|table| {
            table.check_nesting().map_err(|why| ruleset.gaps.push(Gap::new(table.family, why))).is_ok()
        });
        ruleset
    }

    pub(super) fn add_listing(&mut self, mut listing: Listing, backend: Backend, ipv6: bool) {
        self.gaps.extend(listing.defect.take().map(|defect| Gap::new(Family::of(ipv6), defect)));
        self.add_table(listing.into_table(backend, ipv6));
    }

    /// After the tables of iptables, for nft repeats those of iptables-nft. With `takes_views`, nft's
    /// view of such a table stands in for it, because no better dump can be expected.
    pub(super) fn add_native(&mut self, tables: Vec<NftTable>, takes_views: bool) {
        for NftTable { mut table, mut is_view, defect } in tables {
            match self.index_of((Backend::IptablesNft, table.family, &table.name)) {
                Some(_) if table.has_only_iptables_chains() => continue,
                // Native base chains in a table of iptables-nft: each tool shows its own part.
                Some(_) if is_view => {
                    table.chains_mut(Chain::is_built_in).for_each(|chain| chain.base = None);
                    is_view = false;
                }
                // iptables shows only a part of a native table that happens to have one of its names.
                Some(index) => drop(self.tables.remove(index)),
                None => {}
            }
            self.gaps.extend(defect.map(|defect| Gap::new(table.family, defect)));
            doubt_inexact(&mut table);
            if is_view && takes_views {
                let view = format!("The table {} {} is read as nft shows it", table.family, table.name);
                self.premises.push(format!("{view}. A match that nft hides can go either way."));
            } else if is_view {
                let tool = if table.family == Family::Ip6 { "ip6tables-save" } else { "iptables-save" };
                let why = format!(
                    "nft hides matches in the tables that iptables-nft manages: add the output of `{tool}`"
                );
                self.gaps.push(Gap::new(table.family, why));
            }
            self.add_table(table);
        }
    }

    fn index_of(&self, key: (Backend, Family, &str)) -> Option<usize> {
        self.tables.iter().position(|table| table.key() == key)
    }

    fn add_table(&mut self, table: Table) {
        match self.tables.iter().find(|known| known.key() == table.key()) {
            Some(known) if known.has_rules_of(&table) => {}
            Some(_) => {
                let why = format!(
                    "the {} table {} is there twice, with different rules: give one node's dumps, taken at the same time",
                    table.backend, table.name
                );
                self.gaps.push(Gap::new(table.family, why));
            }
            None => self.tables.push(table.into()),
        }
    }

    pub(super) fn note_written_sets(&mut self, names: &[String]) {
        for name in names {
            if let Some(set) = Arc::make_mut(&mut self.ipsets).get_mut(name) {
                set.members.unknown = Some(format!("rules change the set {name} as packets pass"));
            }
        }
    }
}

impl Table {
    /// Whether its base chains are all named as iptables names them.
    pub(super) fn has_only_iptables_chains(&self) -> bool {
        self.chains().all(|chain| chain.base.is_none() || chain.is_built_in())
    }
}

impl Chain {
    fn is_built_in(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.hook.to_string() == self.name)
    }
}

fn place_of(source: DumpSource) -> (Backend, Family) {
    match source {
        DumpSource::IptablesLegacy => (Backend::IptablesLegacy, Family::Ip),
        DumpSource::Ip6tablesLegacy => (Backend::IptablesLegacy, Family::Ip6),
        DumpSource::IptablesNft => (Backend::IptablesNft, Family::Ip),
        DumpSource::Ip6tablesNft => (Backend::IptablesNft, Family::Ip6),
        DumpSource::Nftables | DumpSource::Ipset => (Backend::Nftables, Family::Inet),
    }
}
