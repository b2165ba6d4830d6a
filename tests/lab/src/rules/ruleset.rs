//! One family's rules as the text that the tools take, and the step from one such state to the next.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::Netns;

#[derive(Default, PartialEq)]
pub(super) struct Table {
    /// Each chain's rules, without the leading `-A CHAIN`.
    pub chains: BTreeMap<String, Vec<String>>,
    /// Rules for the top and for the end of built-in chains, which are written once.
    pub first: Vec<(&'static str, String)>,
    pub last: Vec<(&'static str, String)>,
}

#[derive(PartialEq)]
pub(super) struct IpSet {
    /// What follows the name in `ipset create`.
    pub kind: String,
    pub members: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Ruleset {
    tables: BTreeMap<&'static str, Table>,
    pub ipsets: BTreeMap<String, IpSet>,
    /// The body of each native table, by family and name.
    pub nftables: BTreeMap<String, String>,
}

impl Ruleset {
    pub fn table(&mut self, name: &'static str) -> &mut Table {
        self.tables.entry(name).or_default()
    }

    /// Changes a namespace that holds `old` to hold this.
    pub fn load(&self, old: &Self, iptables: &str, netns: &Netns) -> Result<()> {
        let feed = |program: &str, args: &[&str], input: String| {
            if input.is_empty() { Ok(()) } else { netns.feed(program, args, &input).map(drop) }
        };
        feed("ipset", &["restore"], self.ipset_changes(old))?;
        let empty = Table::default();
        let tables = self
            .tables
            .iter()
            .map(|(name, table)| table.changes(name, old.tables.get(name).unwrap_or(&empty)));
        feed(&format!("{iptables}-restore"), &["--noflush", "--wait"], tables.collect())?;
        let changed = self.nftables.iter().filter(|(name, body)| old.nftables.get(*name) != Some(body));
        let tables = changed
            .map(|(name, body)| format!("table {name}\ndelete table {name}\ntable {name} {{\n{body}}}\n"));
        feed("nft", &["-f", "-"], tables.collect())?;
        let unused = old.ipsets.keys().filter(|name| !self.ipsets.contains_key(*name));
        // iptables-nft lets go of a set a moment after its rule is gone. Felix too leaves such a set for later.
        feed("ipset", &["restore"], unused.map(|name| format!("destroy {name}\n")).collect()).ok();
        Ok(())
    }

    fn ipset_changes(&self, old: &Self) -> String {
        let (mut input, none) = (String::new(), BTreeSet::new());
        for (name, set) in &self.ipsets {
            let before = old.ipsets.get(name).map(|set| &set.members);
            if before.is_none() {
                input += &format!("create {name} {} -exist\nflush {name}\n", set.kind);
            }
            let before = before.unwrap_or(&none);
            input.extend(set.members.difference(before).map(|member| format!("add {name} {member}\n")));
            input.extend(before.difference(&set.members).map(|member| format!("del {name} {member}\n")));
        }
        input
    }
}

impl Table {
    pub fn chain(&mut self, name: &str) -> &mut Vec<String> {
        self.chains.entry(name.into()).or_default()
    }

    /// Input for `iptables-restore --noflush`, where naming a chain empties it.
    fn changes(&self, name: &str, old: &Self) -> String {
        if self == old {
            return String::new();
        }
        let changed = || self.chains.iter().filter(|(chain, rules)| old.chains.get(*chain) != Some(rules));
        let gone = || old.chains.keys().filter(|chain| !self.chains.contains_key(*chain));
        let mut input = format!("*{name}\n");
        input.extend(
            changed().map(|(chain, _)| chain).chain(gone()).map(|chain| format!(":{chain} - [0:0]\n")),
        );
        for (chain, rules) in changed() {
            input.extend(rules.iter().map(|rule| format!("-A {chain} {rule}\n")));
        }
        if old.chains.is_empty() {
            input.extend(self.first.iter().rev().map(|(chain, rule)| format!("-I {chain} {rule}\n")));
            input.extend(self.last.iter().map(|(chain, rule)| format!("-A {chain} {rule}\n")));
        }
        input.extend(gone().map(|chain| format!("-X {chain}\n")));
        input + "COMMIT\n"
    }
}

/// An iptables comment match.
pub(super) fn comment(text: &str) -> String {
    format!("-m comment --comment \"{text}\"")
}
