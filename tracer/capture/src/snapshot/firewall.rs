//! The namespace's rules, each backend's as its own tool prints them. The kernel is asked first what is in use: a
//! tool that asks for an absent legacy table creates it, and a pod without rules should cost no process at all.

use std::sync::LazyLock;
use std::{fs, io, thread};

use super::capabilities::{self, NET_RAW, SYS_CHROOT, SYS_PTRACE};
use super::deadline::KEPT_CHANGING;
use super::ipset;
use super::listing;
use super::nftables::{self, Family, Table};
use super::tools::{Search, Tool, Toolbox};
use podpath_recording::{Dump, DumpSource, DumpText, Firewall};

/// Text, or why there is none.
type DumpResult = Result<String, String>;

/// The tools are searched for only if one is needed.
type Tools<'a> = &'a (dyn Fn(&str) -> Vec<Tool> + Sync);

/// Shares the memory of what is as in `earlier`.
pub fn read(toolbox: &Toolbox, earlier: &Firewall) -> Firewall {
    let search: LazyLock<Search, _> = LazyLock::new(|| toolbox.search());
    let tools: Tools = &|name| search.find(name);
    let readings = in_parallel(&[
        &|| legacy(tools, DumpSource::IptablesLegacy, "ip_tables_names", "iptables-legacy-save"),
        &|| legacy(tools, DumpSource::Ip6tablesLegacy, "ip6_tables_names", "ip6tables-legacy-save"),
        &|| nf_tables(tools),
        &|| sets(tools),
    ]);
    let mut firewall = Firewall::default();
    for (source, reading) in readings {
        match reading {
            Ok(text) if text.is_empty() => {}
            Ok(text) => {
                firewall.dumps.push(Dump { source, text: DumpText::sharing(&text, earlier.text_of(source)) })
            }
            Err(why) => firewall.unread.push((source, why)),
        }
    }
    firewall.unread.dedup();
    firewall
}

fn in_parallel<T: Send>(jobs: &[&(dyn Fn() -> Vec<T> + Sync)]) -> Vec<T> {
    thread::scope(|scope| {
        let running: Vec<_> = jobs.iter().map(|job| scope.spawn(job)).collect();
        running
            .into_iter()
            .flat_map(|job| job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn cannot_ask(error: &io::Error) -> String {
    format!("cannot ask the kernel which firewall backends are in use ({error}); run podpath as root")
}

/// The first tool's reading that succeeds, or else the first tool's failure.
fn first_success(tools: Tools, name: &str, read: impl Fn(&Tool) -> DumpResult) -> DumpResult {
    let mut failure = None;
    for tool in tools(name) {
        match read(&tool) {
            Ok(text) => return Ok(text),
            // Another copy would fare no better.
            Err(why) if why.ends_with(KEPT_CHANGING) => return Err(why),
            Err(why) => failure.get_or_insert(why),
        };
    }
    Err(match failure {
        Some(why) => why + &capabilities::missing_note(&[NET_RAW, SYS_CHROOT]),
        None => format!(
            "{name} is not on this host, under /host, or in the container of kube-proxy or calico-node{}; install it",
            capabilities::missing_note(&[SYS_PTRACE])
        ),
    })
}

/// Runs an `iptables-save`, and makes sure that all `tables` are in what it printed.
fn save(tool: &Tool, selection: &[&str], tables: &[&str]) -> DumpResult {
    let text = tool.read(&[&["-c"], selection].concat())?;
    match tables.iter().find(|&&table| !text.lines().any(|line| line.strip_prefix('*') == Some(table))) {
        Some(table) => Err(format!("{tool} cannot show the table {table}, which another version wrote")),
        None => Ok(text),
    }
}

fn save_one(tool: &Tool, table: &str) -> DumpResult {
    save(tool, &["-t", table], &[table])
}

fn legacy(tools: Tools, source: DumpSource, list: &str, name: &str) -> Vec<(DumpSource, DumpResult)> {
    let list = match fs::read_to_string(format!("/proc/thread-self/net/{list}")) {
        Ok(list) if !list.is_empty() => list,
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return vec![(source, Err(cannot_ask(&error)))];
        }
        _ => return Vec::new(),
    };
    let tables: Vec<&str> = list.lines().collect();
    // Left to itself the tool reads the same list, but another root's /proc may not show it.
    let read = |tool: &Tool| {
        save(tool, &[], &tables).or_else(|_| tables.iter().map(|table| save_one(tool, table)).collect())
    };
    vec![(source, first_success(tools, name, read))]
}

fn nf_tables(tools: Tools) -> Vec<(DumpSource, DumpResult)> {
    let tables = match nftables::tables() {
        Ok(tables) if tables.native.is_empty() && tables.of_iptables.is_empty() => return Vec::new(),
        Ok(tables) => tables,
        Err(error) => return vec![(DumpSource::Nftables, Err(cannot_ask(&error)))],
    };
    let mut readings = in_parallel(&[
        &|| iptables_nft(tools, &tables, Family::IP, DumpSource::IptablesNft, "iptables-nft-save"),
        &|| iptables_nft(tools, &tables, Family::IP6, DumpSource::Ip6tablesNft, "ip6tables-nft-save"),
        &|| match native(tools, &tables.native, tables.of_iptables.is_empty()) {
            Err(why) if why.ends_with(KEPT_CHANGING) && tables.native.len() > 1 => {
                let plain = tables.native.iter().map(|table| match table.has_plain_name() {
                    true => native(tools, std::slice::from_ref(table), false),
                    false => Err(why.clone()),
                });
                plain.map(|reading| (DumpSource::Nftables, reading)).collect()
            }
            reading => vec![(DumpSource::Nftables, reading)],
        },
    ]);
    // One dump a source, however many runs it took.
    readings.sort_by_key(|(source, reading)| (*source, reading.is_err()));
    readings.dedup_by(|next, kept| match (next, kept) {
        ((source, Ok(more)), (same, Ok(text))) if source == same => {
            text.push_str(more);
            true
        }
        _ => false,
    });
    readings
}

fn iptables_nft(
    tools: Tools,
    all: &nftables::Tables,
    family: Family,
    source: DumpSource,
    name: &str,
) -> Vec<(DumpSource, DumpResult)> {
    let tables: Vec<&Table> = all.of_iptables.iter().filter(|table| table.family == family).collect();
    let names: Vec<&str> = tables.iter().map(|table| table.name.as_str()).collect();
    // One run would also take in a native table that has one of iptables' names.
    let mixed = all.native.iter().any(|table| table.family == family && table.has_iptables_name());
    if !tables.is_empty() && !mixed {
        match first_success(tools, name, |tool| save(tool, &[], &names)) {
            Ok(text) => return vec![(source, Ok(text))],
            Err(why) if why.ends_with(KEPT_CHANGING) => {
                let lister = name.trim_end_matches("-save");
                return names.iter().map(|table| (source, list_table(tools, lister, table))).collect();
            }
            Err(_) => {}
        }
    }
    let read = |table: &Table| match first_success(tools, name, |tool| save_one(tool, &table.name)) {
        Ok(text) => (source, Ok(text)),
        // Someone may have added native rules to it. nft's view is whole as long as it has no part of iptables'.
        Err(why) => match native(tools, std::slice::from_ref(table), false) {
            Ok(text) if !written_by_iptables(&text) => (DumpSource::Nftables, Ok(text)),
            _ => (source, Err(why)),
        },
    };
    tables.into_iter().map(read).collect()
}

fn list_table(tools: Tools, name: &str, table: &str) -> DumpResult {
    let list = |tool: &Tool| {
        let listed = tool.read(&["-t", table, "-S", "-v"])?;
        listing::as_saved(table, &listed).ok_or_else(|| format!("{tool} printed a line that is no rule"))
    };
    first_success(tools, name, list).map_err(|why| Firewall::of_table(table, &why))
}

/// nft hides iptables' matches behind `xt` or a comment sign, or warns that it translated them.
fn written_by_iptables(listing: &str) -> bool {
    listing.lines().any(|line| line.split_whitespace().any(|word| word == "xt" || word == "#"))
}

/// `alone` says that there are no other tables. Some versions of nft list only the last of several tables that one
/// command names, so each gets its own run.
fn native(tools: Tools, tables: &[Table], alone: bool) -> DumpResult {
    if tables.is_empty() {
        return Ok(String::new());
    }
    let everything = |nft: &Tool| nft.read(&["list", "ruleset"]);
    first_success(tools, "nft", |nft| {
        if alone || !tables.iter().all(Table::has_plain_name) {
            return everything(nft);
        }
        let list = |table: &Table| nft.read(&["list", "table", table.family.name(), &table.name]);
        tables
            .iter()
            .map(list)
            .collect::<DumpResult>()
            .or_else(|why| if why.ends_with(KEPT_CHANGING) { Err(why) } else { everything(nft) })
    })
}

fn sets(tools: Tools) -> Vec<(DumpSource, DumpResult)> {
    let reading = match ipset::names() {
        Ok(names) if names.is_empty() => return Vec::new(),
        Ok(_) => first_success(tools, "ipset", |ipset| ipset.read(&["save"])),
        Err(error) => Err(cannot_ask(&error)),
    };
    vec![(DumpSource::Ipset, reading)]
}
