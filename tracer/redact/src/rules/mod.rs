//! Rewrites what the rule tools printed, line for line and word for word, so that each rule keeps its position.
//!
//! A word stays only if it is a number or one of the tools' own. So a word that this module does not know is replaced,
//! and the match that it belongs to becomes undecided.

mod chains;
mod comments;
mod ipset;
mod iptables;
mod nftables;
#[cfg(test)]
mod tests;
mod tokens;

pub use chains::HASH_START;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ipnet::IpNet;
use podpath_recording::{Dump, DumpSource, Firewall};
use regex::Regex;

use crate::Redactor;
use crate::addresses::parse_range;
use crate::vocabulary::RULE_WORDS;

/// Stands for a value that can't be replaced. No parser knows it.
const UNDECIDED: &str = "redacted";

/// The sets that stand for iptables' address ranges, by name.
type RangeSets = BTreeMap<String, Vec<IpNet>>;

fn is_number(word: &str) -> bool {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let (plain, duration) =
            (r"0x[0-9a-fA-F]+|[0-9]+(?:\.[0-9]+)?", r"(?:[0-9]+(?:ms|[dhms]))+|[0-9]+[kmg]?b");
        Regex::new(&format!("^[-+]?(?:{plain}|{duration})(?:-(?:{plain}))?$")).expect("a valid constant")
    });
    word.starts_with(|it: char| !it.is_ascii_alphabetic()) && NUMBER.is_match(word)
}

/// As in `tcp`, `0x1/0xff`, `hash:net`, `10/min`, `[3:180]` or `!=`.
fn is_standard(word: &str) -> bool {
    let is_known = |part: &str| {
        RULE_WORDS.contains(part)
            || part.bytes().all(|byte| byte.is_ascii_punctuation())
            || is_number(part)
            || RULE_WORDS.contains(part.to_ascii_lowercase().as_str())
    };
    RULE_WORDS.contains(word) || word.trim_matches(['[', ']']).splitn(3, ['/', ':']).all(is_known)
}

impl Redactor {
    pub(crate) fn firewall(&mut self, Firewall { dumps, unread }: Firewall) -> Firewall {
        let mut ranges = RangeSets::new();
        let mut texts: Vec<(DumpSource, String)> = Vec::new();
        for Dump { source, text } in dumps {
            let text = match source {
                DumpSource::IptablesLegacy
                | DumpSource::Ip6tablesLegacy
                | DumpSource::IptablesNft
                | DumpSource::Ip6tablesNft => self.iptables(&text.printed(), &mut ranges),
                DumpSource::Nftables => self.nftables(&text.printed()),
                DumpSource::Ipset => self.ipsets(&text.printed()),
            };
            texts.push((source, text));
        }
        if !ranges.is_empty() {
            match texts.iter_mut().find(|(source, _)| *source == DumpSource::Ipset) {
                Some((_, text)) => text.insert_str(0, &ipset::saved(&ranges)),
                None => texts.push((DumpSource::Ipset, ipset::saved(&ranges))),
            }
        }
        Firewall {
            dumps: texts.into_iter().map(|(source, text)| Dump { source, text: text.into() }).collect(),
            unread: self.each(unread, |this, (source, why)| (source, this.unread_reason(&why))),
        }
    }

    /// The analysis reads how a reason begins and ends.
    fn unread_reason(&mut self, why: &str) -> String {
        let rest = why.strip_prefix(&Firewall::of_table("nat", "")).unwrap_or(why);
        let endings = [Firewall::NOT_READ_YET, Firewall::CUT_OFF];
        let middle = endings.iter().find_map(|ending| rest.strip_suffix(ending)).unwrap_or(rest).trim_end();
        format!("{}{}{}", &why[..why.len() - rest.len()], self.sentence(middle), &rest[middle.len()..])
    }

    /// A word that is not known to be a name, a device or text.
    fn value(&mut self, word: &str) -> String {
        if word.contains(',') {
            return word.split(',').map(|part| self.value(part)).collect::<Vec<_>>().join(",");
        }
        match self.address_text(word) {
            Some(address) => address,
            None if is_standard(word) => word.to_owned(),
            // A range that is no longer one, or an address with a mask that is no prefix.
            None if word.split(['-', '/', '[', ']']).any(|part| part.parse::<std::net::IpAddr>().is_ok()) => {
                self.undecided(word)
            }
            None => self.opaque("", word),
        }
    }

    fn undecided(&mut self, word: &str) -> String {
        self.undecided.insert(word.to_owned());
        UNDECIDED.to_owned()
    }

    /// The prefixes for a range whose addresses are no longer next to each other.
    fn scattered_range(&mut self, word: &str) -> Option<Vec<IpNet>> {
        let range = parse_range(word).filter(|&range| !self.stays_a_range(range))?;
        Some(self.range(range)).filter(|prefixes| !prefixes.is_empty())
    }

    /// From its `#` to the end of the line. The parsers read the tools' own.
    fn remark(&mut self, remark: &str) -> String {
        static OWN: LazyLock<Regex> = LazyLock::new(|| {
            let (tool, date) = (r"ip6?tables(?:-nft|-legacy)?", "[A-Z][a-z]{2} [A-Z][a-z]{2} [0-9: ]+");
            let forms = [
                format!(r"Generated by {tool}-save v[0-9.]+(?: \((?:nf_tables|legacy)\))? on {date}"),
                format!("Completed on {date}"),
                format!("Warning: {tool} tables present, use {tool}-save to see them"),
                "Warning: table [a-z6]+ (?:filter|nat|mangle|raw|security) is managed by iptables-nft, do not touch!".into(),
                "Table `(?:filter|nat|mangle|raw|security)' (?:is incompatible|contains incompatible base-chains), use 'nft' tool(?: to list them)?\\.".into(),
                format!("{tool}|nftables|ipset|handle [0-9]+|progname firewalld"),
            ];
            Regex::new(&format!("^# (?:{})$", forms.join("|"))).expect("a valid constant")
        });
        if OWN.is_match(remark.trim_end()) {
            return remark.to_owned();
        }
        // An old nft shows the rest of an iptables rule as a remark, and is recognised by the counter there.
        let counter = if remark.contains("counter packets ") { " counter packets 0 bytes 0" } else { "" };
        format!("# {}{counter}", self.removed(remark[1..].trim()))
    }
}
