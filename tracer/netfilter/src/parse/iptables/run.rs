//! One run of `iptables-save` or `iptables -S`: its tables, and what it shows about the backend and the IP
//! version, which no rule need show.

use super::Listing;
use crate::Backend;
use crate::parse::prompt::{Prompt, backend_of};

#[derive(Default)]
pub struct Run {
    pub tables: Vec<Listing>,
    /// Tables that the tool said it could not show.
    pub incompatible: Vec<String>,
    /// The tool warned that legacy tables exist beside its own, for IPv6 or IPv4.
    pub warns_of_legacy: Option<bool>,
    /// The last table is followed by the tool's closing line.
    pub completed: bool,
    /// The tool's opening line has come, and not yet its table.
    pub awaits_table: bool,
    /// A table is from `iptables -nvL`.
    pub is_verbose: bool,
    header: Option<Header>,
    prompted_backend: Option<Backend>,
    prompted_ipv6: Option<bool>,
    pub(super) prompted_table: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Header {
    backend: Option<Backend>,
    ipv6: Option<bool>,
}

impl Header {
    /// As in `iptables-save v1.8.9 (nf_tables) on …`.
    fn parse(text: &str) -> Self {
        let mut words = text.split_whitespace();
        let program = words.next().unwrap_or_default();
        let version = words.next().unwrap_or_default().trim_start_matches('v');
        let version: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        // From 1.8.3 to 1.8.7, both backends print the same header.
        let is_plain = !version.is_empty() && !(vec![1, 8, 3]..vec![1, 8, 8]).contains(&version);
        let backend = match words.next() {
            Some("(nf_tables)") => Some(Backend::IptablesNft),
            _ => backend_of(program).or(is_plain.then_some(Backend::IptablesLegacy)),
        };
        Self { backend, ipv6: program.starts_with("ip").then(|| program.starts_with("ip6")) }
    }
}

impl Run {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.incompatible.is_empty() && self.warns_of_legacy.is_none()
    }

    /// `None` where the text doesn't say.
    pub fn backend(&self) -> Option<Backend> {
        let warned = self.warns_of_legacy.map(|_| Backend::IptablesNft);
        self.header.and_then(|header| header.backend).or(self.prompted_backend).or(warned)
    }

    pub fn ipv6(&self) -> Option<bool> {
        let by_rules = self.tables.iter().find_map(|listing| listing.ipv6);
        by_rules
            .or(self.header.and_then(|header| header.ipv6))
            .or(self.prompted_ipv6)
            .or(self.warns_of_legacy)
    }

    /// It has a header, and lacks the line that closes its last table.
    pub fn is_unfinished(&self) -> bool {
        self.header.is_some() && !self.completed
    }

    pub(in crate::parse) fn is_followed_by_another(&self, header: &str) -> bool {
        !self.tables.is_empty() && self.header != Some(Header::parse(header))
    }

    pub(in crate::parse) fn note_header(&mut self, header: &str) {
        (self.header, self.completed) = (Some(Header::parse(header)), false);
        self.awaits_table = header.contains("tables") && header.contains("-save v");
    }

    pub(in crate::parse) fn note_prompt(&mut self, prompt: Prompt<'_>) {
        (self.prompted_backend, self.prompted_ipv6) = (prompt.backend, prompt.ipv6);
        self.prompted_table = prompt.table.map(str::to_owned);
    }

    /// Whether the line is one of the tool's remarks.
    pub(in crate::parse) fn note_remark(&mut self, line: &str) -> bool {
        if line.starts_with("# Completed on") {
            (self.completed, self.awaits_table) = (true, false);
        } else if line.contains("tables-legacy tables present") {
            self.warns_of_legacy = Some(line.contains("ip6tables-legacy"));
        } else if let Some((start, _)) =
            line.split_once("' is incompatible").or_else(|| line.split_once("' contains incompatible"))
        {
            self.incompatible.extend(start.rsplit(['`', '\'']).next().map(str::to_owned));
        } else {
            return false;
        }
        true
    }
}
