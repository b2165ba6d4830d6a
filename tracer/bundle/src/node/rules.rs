//! A host's rules, by backend. A collector runs whichever `iptables` the host has, and the cluster's programs bring
//! their own. So this settles which backend each output is of, and which backends no output covers.

use std::collections::{BTreeMap, BTreeSet};

use podpath_netfilter::Backend::{self, IptablesLegacy, IptablesNft};
use podpath_netfilter::{IptablesOutput, nft_json_as_text};
use podpath_recording::{Dump, DumpSource, Firewall, Snapshot};

use crate::output::{IptablesCall, Output, Outputs};

/// Hardly any node has the fifth, `security`, and no collector lists it by name.
const TABLES: [&str; 4] = ["filter", "nat", "mangle", "raw"];
const CUT_SHORT: &str = "its output in the bundle is not whole";

/// For a text that is not empty.
pub fn can_use(output: &Output, text: &str) -> bool {
    let has_line = |start: &str| text.lines().any(|line| line.starts_with(start));
    match output {
        Output::Iptables(_) => {
            let IptablesOutput { tables, lacks_table, has_message, .. } = IptablesOutput::read(text, None);
            !tables.is_empty() || lacks_table || !has_message
        }
        Output::Ipsets => has_line("Name: ") || has_line("create "),
        _ => has_line("table ") || text.contains("\"nftables\""),
    }
}

/// `None` if no output has rules, or shows that there are none.
pub fn firewall(outputs: &Outputs, host: &Snapshot, premises: &mut Vec<String>) -> Option<Firewall> {
    let is_of_rules =
        |it: &Output| matches!(it, Output::Iptables(_) | Output::Nftables { .. } | Output::NftTableNames);
    outputs.keys().any(is_of_rules).then_some(())?;
    let mut firewall = Firewall::default();
    let nft = nftables(outputs, &mut firewall);
    let has_ipv6 = host.addresses_on(|_| true).iter().any(|address| address.is_ipv6());
    for ipv6 in [false, true] {
        let backends = Backends::read(outputs, ipv6, nft.as_deref(), premises);
        backends.add_to(&mut firewall, !ipv6 || has_ipv6);
    }
    let sets = outputs.get(&Output::Ipsets).map(|text| (DumpSource::Ipset, saved_sets(text)));
    let texts = nft.map(|text| (DumpSource::Nftables, text)).into_iter().chain(sets);
    firewall.dumps.extend(texts.map(|(source, text)| Dump { source, text: text.into() }));
    Some(firewall)
}

/// All tables, if that is known. A kernel that has ip_tables as a module and has not loaded nf_tables has none.
fn nftables(outputs: &Outputs, firewall: &mut Firewall) -> Option<String> {
    let has_module = |name: &str| {
        outputs
            .get(&Output::Modules)
            .is_some_and(|list| list.lines().any(|line| line.split(' ').next() == Some(name)))
    };
    let mut is_whole = true;
    let mut table = |name: Option<&str>| {
        let text = outputs.get(&Output::Nftables { table: name.map(str::to_owned) });
        is_whole &=
            text.map_or(name.is_none(), |text| text.trim().is_empty() || text.trim_end().ends_with('}'));
        text.map(|text| nft_json_as_text(text).unwrap_or_else(|| format!("{text}\n")))
    };
    let text = table(None).or_else(|| {
        let names =
            outputs.get(&Output::NftTableNames)?.lines().filter_map(|line| line.strip_prefix("table "));
        Some(names.filter_map(|name| table(Some(name.trim()))).collect())
    });
    let text = text.or_else(|| (has_module("ip_tables") && !has_module("nf_tables")).then(String::new));
    let why = if text.is_none() { Some(Firewall::NOT_COLLECTED) } else { (!is_whole).then_some(CUT_SHORT) };
    firewall.unread.extend(why.map(|why| (DumpSource::Nftables, why.to_owned())));
    text
}

/// What the outputs show of one backend, for one IP version.
#[derive(Default)]
struct Shown {
    tables: BTreeMap<String, String>,
    /// The tables that a command asked for, or that are known not to exist.
    covered: BTreeSet<String>,
    is_all: bool,
    /// Why it has rules that the bundle lacks.
    lacks: Option<&'static str>,
}

struct Backends {
    ipv6: bool,
    legacy: Shown,
    nft: Shown,
}

impl Backends {
    fn read(outputs: &Outputs, ipv6: bool, nft: Option<&str>, premises: &mut Vec<String>) -> Self {
        let mut all = Self { ipv6, legacy: Shown::default(), nft: Shown::default() };
        let mut calls: Vec<(&IptablesCall, IptablesOutput)> = Vec::new();
        for (output, text) in outputs {
            match output {
                Output::Iptables(call) if call.ipv6 == ipv6 => {
                    calls.push((call, IptablesOutput::read(text, call.table.as_deref())))
                }
                Output::NoLegacyTable { ipv6: own, table } if *own == ipv6 => {
                    all.legacy.covered.insert(table.clone());
                }
                _ => {}
            }
        }
        let of_host =
            Vec::from_iter(calls.iter().filter(|(call, _)| call.backend.is_none()).map(|(_, it)| it));
        let host = host_backend(&of_host, nft, ipv6).unwrap_or_else(|| {
            let tool = if ipv6 { "ip6tables" } else { "iptables" };
            premises.extend(of_host.iter().any(|it| !it.tables.is_empty()).then(|| {
                format!("The bundle does not show which backend the host's {tool} uses. podpath assumes {tool}-nft.")
            }));
            IptablesNft
        });
        let is_warned = calls.iter().any(|(_, output)| output.warns_of_legacy);
        let has_legacy_output = calls.iter().any(|(call, _)| call.backend.unwrap_or(host) == IptablesLegacy);
        // iptables-nft warns if there is a legacy table.
        all.legacy.is_all = !calls.is_empty() && !has_legacy_output && !is_warned;
        if is_warned && !has_legacy_output {
            all.legacy.lacks =
                Some("iptables warns that legacy tables exist too, and the bundle does not have them");
        }
        for (call, output) in calls {
            let shown =
                if call.backend.unwrap_or(host) == IptablesLegacy { &mut all.legacy } else { &mut all.nft };
            shown.add(call, output);
        }
        if let Some(nft) = nft {
            all.nft.covered.extend(
                TABLES.into_iter().filter(|table| view(nft, ipv6, table).is_none()).map(str::to_owned),
            );
        }
        all
    }

    fn add_to(self, firewall: &mut Firewall, is_in_use: bool) {
        let sources = match self.ipv6 {
            false => [DumpSource::IptablesLegacy, DumpSource::IptablesNft],
            true => [DumpSource::Ip6tablesLegacy, DumpSource::Ip6tablesNft],
        };
        for (source, shown) in sources.into_iter().zip([self.legacy, self.nft]) {
            let is_all = shown.is_all || TABLES.iter().all(|&table| shown.covered.contains(table));
            let why = shown.lacks.or((!is_all).then_some(Firewall::NOT_COLLECTED)).filter(|_| is_in_use);
            firewall.unread.extend(why.map(|why| (source, why.to_owned())));
            if !shown.tables.is_empty() {
                firewall
                    .dumps
                    .push(Dump { source, text: shown.tables.into_values().collect::<String>().into() });
            }
        }
    }
}

impl Shown {
    /// Of two outputs with one table, the first counts.
    fn add(&mut self, call: &IptablesCall, output: IptablesOutput) {
        // A listing adds nothing to a whole `iptables-save`, not even a table that it has just made the kernel load.
        if self.is_all {
            return;
        }
        match &call.table {
            _ if output.lacks_table => self.lacks = Some(CUT_SHORT),
            Some(table) => drop(self.covered.insert(table.clone())),
            None => (self.is_all, self.lacks) = (true, None),
        }
        for (name, text) in output.tables {
            self.tables.entry(name).or_insert(text);
        }
    }
}

/// nft's listing of a table that may be one of iptables-nft.
fn view<'a>(nft: &'a str, ipv6: bool, table: &str) -> Option<&'a str> {
    let (_, body) = nft.split_once(&format!("table {} {table} {{", if ipv6 { "ip6" } else { "ip" }))?;
    body.split("\n}").next()
}

/// From 1.8.3 to 1.8.7 no output names its backend. But nft shows the tables of iptables-nft.
fn host_backend(outputs: &[&IptablesOutput], nft: Option<&str>, ipv6: bool) -> Option<Backend> {
    outputs.iter().find_map(|output| output.backend).or_else(|| {
        let (nft, tables) = (nft?, outputs.iter().flat_map(|output| &output.tables));
        let Some((name, text)) = tables.max_by_key(|(_, text)| text.len()) else {
            return TABLES.iter().any(|table| view(nft, ipv6, table).is_some()).then_some(IptablesLegacy);
        };
        let Some(view) = view(nft, ipv6, name) else { return Some(IptablesLegacy) };
        // Rules may come and go between two commands.
        let (saved, listed) = (text.matches("-A ").count(), view.matches("counter packets ").count());
        Some(if saved.abs_diff(listed) * 10 <= saved { IptablesNft } else { IptablesLegacy })
    })
}

/// `ipset list` as `ipset save` prints it. A set that is not listed whole stays as it is, for the parser to refuse.
fn saved_sets(text: &str) -> String {
    let saved = |set: &str| {
        let field = |name: &str| set.lines().find_map(|line| line.strip_prefix(name));
        let (name, (_, members)) = (set.lines().next()?.trim(), set.split_once("\nMembers:")?);
        let members: Vec<&str> = members.lines().filter(|line| !line.trim().is_empty()).collect();
        (field("Number of entries: ")?.parse() == Ok(members.len())).then_some(())?;
        let create = format!("create {name} {} {}\n", field("Type: ")?, field("Header: ")?);
        Some(members.iter().fold(create, |all, member| all + "add " + name + " " + member + "\n"))
    };
    let text = format!("\n{text}");
    let mut parts = text.split("\nName: ");
    let before = parts.next().unwrap_or_default().to_owned() + "\n";
    parts.fold(before, |all, set| all + &saved(set).unwrap_or_else(|| format!("Name: {set}\n")))
}
