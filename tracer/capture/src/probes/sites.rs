//! Gives each place where the kernel drops packets a number and a name, so that no address is recorded.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};

use aya::maps::MapData;
use podpath_common::SiteName;

use podpath_recording::{DropSite, SiteId};

pub struct Sites {
    known: HashMap<(u64, u32), SiteId>,
    reasons: BTreeMap<u32, String>,
    /// What the probes had the kernel name, where it has `bpf_snprintf`.
    named: aya::maps::HashMap<MapData, u64, SiteName>,
    symbols: Option<Symbols>,
}

impl Sites {
    pub fn new(reasons: BTreeMap<u32, String>, named: aya::maps::HashMap<MapData, u64, SiteName>) -> Self {
        Self { known: HashMap::new(), reasons, named, symbols: None }
    }

    /// A site's number, with its record the first time.
    pub fn find(&mut self, location: u64, reason: u32) -> (SiteId, Option<DropSite>) {
        if let Some(&id) = self.known.get(&(location, reason)) {
            return (id, None);
        }
        let id = SiteId(self.known.len() as u32);
        self.known.insert((location, reason), id);
        let function = self.symbol(location).and_then(|symbol| function_name(&symbol));
        (id, Some(DropSite { id, function, reason: self.reasons.get(&reason).cloned() }))
    }

    fn symbol(&mut self, location: u64) -> Option<String> {
        if let Ok(name) = self.named.get(&location, 0) {
            return Some(name.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect());
        }
        // A module that was loaded since has brought new symbols.
        let modules = loaded_modules();
        if self.symbols.as_ref().is_none_or(|symbols| symbols.modules != modules) {
            let kallsyms = BufReader::new(File::open("/proc/kallsyms").ok()?);
            self.symbols = Some(Symbols::read(kallsyms, modules));
        }
        self.symbols.as_ref()?.containing(location).map(str::to_owned)
    }
}

fn loaded_modules() -> Vec<String> {
    let modules = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    modules.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

/// Where the kernel has no name for an address, it prints the address.
fn function_name(symbol: &str) -> Option<String> {
    let name = symbol.split([' ', '.', '+']).next()?;
    name.starts_with(|first: char| first == '_' || first.is_ascii_alphabetic()).then(|| name.to_owned())
}

/// The functions in kallsyms, packed: there are over 100,000.
struct Symbols {
    /// Each address, and where its name starts in `names`.
    starts: Vec<(u64, usize)>,
    names: String,
    modules: Vec<String>,
}

impl Symbols {
    fn read(kallsyms: impl BufRead, modules: Vec<String>) -> Self {
        let mut symbols = Self { starts: Vec::new(), names: String::new(), modules };
        for line in kallsyms.lines().map_while(Result::ok) {
            let mut words = line.split_ascii_whitespace();
            let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
                (words.next(), words.next(), words.next())
            else {
                continue;
            };
            match u64::from_str_radix(address, 16) {
                // `kptr_restrict` blanks them all.
                Ok(0) | Err(_) => break,
                Ok(address) => symbols.starts.push((address, symbols.names.len())),
            }
            symbols.names.extend([name, " "]);
        }
        symbols.starts.sort_unstable();
        symbols
    }

    fn containing(&self, address: u64) -> Option<&str> {
        let after = self.starts.partition_point(|&(start, _)| start <= address);
        let &(_, name) = self.starts.get(after.checked_sub(1)?)?;
        self.names.get(name..)?.split(' ').next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_its_suffixes_and_an_address_is_no_name() {
        assert_eq!(function_name("ip_rcv_finish_core.constprop.0").as_deref(), Some("ip_rcv_finish_core"));
        assert_eq!(function_name("vxlan_xmit [vxlan]").as_deref(), Some("vxlan_xmit"));
        assert_eq!(function_name("0xffffffffc0a01234"), None);
    }

    #[test]
    fn an_address_belongs_to_the_function_before_it_unless_addresses_are_hidden() {
        let listed =
            "0 A percpu\nff30 t vxlan_rcv\t[vxlan]\nff10 T ip_error\nff18 d data\nff20 T ip_forward\n";
        let symbols = Symbols::read(listed.as_bytes(), Vec::new());
        let found = [0xff0f, 0xff19, 0xff20, 0xff31].map(|address| symbols.containing(address));
        assert_eq!(found, [None, Some("ip_error"), Some("ip_forward"), Some("vxlan_rcv")]);
        assert_eq!(Symbols::read("0 T ip_error\n".as_bytes(), Vec::new()).containing(0xff19), None);
    }
}
