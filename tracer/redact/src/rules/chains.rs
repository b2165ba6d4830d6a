//! The names of tables, chains and sets. The part that a well-known program always writes stays, and a name inside
//! one gets the same replacement as in the objects. A hash of a name would confirm a guess, so none stays.

use std::sync::LazyLock;

use podpath_analysis::policy::{CalicoChain, chain_hash, interface_name};
use regex::Regex;

use crate::Redactor;
use crate::vocabulary::{CHAIN_NAMES, CHAIN_OWNERS, CHAIN_WORDS, ZONES};

/// Felix keeps at least this much of a hash.
pub const HASH_START: usize = 16;

impl Redactor {
    pub(super) fn chain(&mut self, name: &str) -> String {
        if CHAIN_NAMES.contains(name) {
            return name.to_owned();
        }
        if let Some(known) = self.cache.chains.get(name) {
            return known.clone();
        }
        let replacement = (self.calico_chain(name))
            .or_else(|| self.kube_proxy_chain(name))
            .or_else(|| self.firewalld_chain(name))
            .unwrap_or_else(|| self.other_chain(name));
        self.cache.chains.insert(name.to_owned(), replacement.clone());
        replacement
    }

    fn other_chain(&mut self, name: &str) -> String {
        if CHAIN_OWNERS.contains(name.split(is_separator).next().unwrap_or_default()) {
            return self.after_known_words(name, |word| {
                CHAIN_OWNERS.contains(word) || CHAIN_WORDS.contains(word.to_ascii_lowercase().as_str())
            });
        }
        // A fix that edits a table or a chain with this in its name is tried with NAT replayed.
        let stem = if name.contains("nat") { "nat-" } else { "" };
        let replacement = format!("{stem}{}", self.key.tag(name, 11));
        self.key.remember(replacement, name)
    }

    /// Keeps the words up to the first unknown one, and replaces all the rest as one.
    pub(crate) fn after_known_words(&mut self, name: &str, is_known: impl Fn(&str) -> bool) -> String {
        let known = name
            .split_inclusive(is_separator)
            .take_while(|word| is_known(word.trim_end_matches(is_separator)));
        match name.split_at(known.map(str::len).sum()) {
            (_, "") => name.to_owned(),
            (stem, rest) => self.opaque(stem, rest),
        }
    }

    fn calico_chain(&mut self, name: &str) -> Option<String> {
        let (own, replacement) = match CalicoChain::of(name)? {
            CalicoChain::Workload(_, veth) => (veth, self.device(veth)),
            CalicoChain::HostEndpoint { interface, .. } => match interface_name(interface).as_deref() {
                Some("*") => return Some(name.to_owned()),
                Some(device) => (interface, self.device(device)),
                None => (interface, self.calico_hash(interface)),
            },
            CalicoChain::Policy(_, id) | CalicoChain::Profile(_, id) => {
                (id, if id.starts_with('_') { self.calico_hash(id) } else { self.policy_id(id) })
            }
            CalicoChain::Group | CalicoChain::Other => return None,
        };
        Some(format!("{}{replacement}", name.strip_suffix(own)?))
    }

    /// From Calico 3.32 on, it begins with the kind.
    pub(super) fn policy_id(&mut self, id: &str) -> String {
        match id.split_once('/') {
            Some((kind @ ("np" | "gnp" | "kcnp"), path)) => format!("{kind}/{}", self.name(path)),
            _ => self.name(id),
        }
    }

    /// Where no comment names a policy, the analysis finds it by this hash. So it becomes that of the new name.
    fn calico_hash(&mut self, hashed: &str) -> String {
        let hash = hashed.strip_prefix('_').unwrap_or(hashed);
        let is_commented = |id: &&String| {
            let paths = [Some(id.as_str()), id.split_once('/').map(|(_, path)| path)];
            paths.into_iter().flatten().any(|path| self.surveyed.commented.contains(path))
        };
        let id = hash.get(..HASH_START).and_then(|start| self.surveyed.chain_ids.get(start));
        let new_hash = match id.filter(|id| !is_commented(id)).cloned() {
            Some(id) => chain_hash(&self.policy_id(&id)).chars().take(hash.len()).collect(),
            None => self.key.tag(hash, hash.len().max(HASH_START)),
        };
        self.key.remember(format!("_{new_hash}"), hashed)
    }

    /// In nftables mode: `KIND-HASH-NAMESPACE/NAME/PROTO/PORT`, and for an endpoint `__ADDRESS/PORT`.
    fn kube_proxy_chain(&mut self, name: &str) -> Option<String> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            let kinds = "service|external|firewall|endpoint|affinity";
            Regex::new(&format!("^((?:{kinds})-)([A-Z0-9]{{8}})-([^_]*)(?:__(.*))?$"))
                .expect("a valid constant")
        });
        let parts = FORM.captures(name)?;
        let mut replacement = format!("{}{}-", &parts[1], self.opaque("", &parts[2]));
        let path = parts[3].split('/').enumerate().map(|(place, part)| match (place, part) {
            (2, "tcp" | "udp" | "sctp") => part.to_owned(),
            _ => self.name(part),
        });
        replacement += &path.collect::<Vec<_>>().join("/");
        if let Some(backend) = parts.get(4) {
            replacement += &self.opaque("__", backend.as_str());
        }
        Some(replacement)
    }

    /// As in `filter_IN_public_allow`, or `FWD_policy_NAME`.
    fn firewalld_chain(&mut self, name: &str) -> Option<String> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            let start = "(?:(?:filter|nat|mangle|raw)_)?(?:IN|OUT|FWD[IO]?|PRE|POST)_(?:policy_)?";
            Regex::new(&format!("^({start})(.+?)(_(?:pre|log|deny|allow|post)|)$")).expect("a valid constant")
        });
        let (_, [start, zone, end]) = FORM.captures(name)?.extract();
        let is_fix = zone.strip_prefix("podpath").is_some_and(|number| number.parse::<u8>().is_ok());
        let zone = if is_fix || ZONES.contains(zone) { zone.to_owned() } else { self.opaque("", zone) };
        Some(format!("{start}{zone}{end}"))
    }
}

fn is_separator(character: char) -> bool {
    matches!(character, '-' | '_' | ':')
}
