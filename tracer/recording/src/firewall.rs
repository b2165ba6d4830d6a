//! A namespace's rules, each backend's as its own tool prints them.

use crate::{DumpSource, DumpText};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Firewall {
    pub dumps: Vec<Dump>,
    /// Sources that are in use, or may be, and could not be read; each with the reason.
    pub unread: Vec<(DumpSource, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dump {
    pub source: DumpSource,
    pub text: DumpText,
}

impl DumpSource {
    /// The command that prints it.
    pub fn command(self) -> &'static str {
        match self {
            Self::IptablesLegacy => "iptables-legacy-save",
            Self::Ip6tablesLegacy => "ip6tables-legacy-save",
            Self::IptablesNft => "iptables-nft-save",
            Self::Ip6tablesNft => "ip6tables-nft-save",
            Self::Nftables => "nft list ruleset",
            Self::Ipset => "ipset save",
        }
    }
}

impl Firewall {
    /// The reason in a trace's first snapshot, where the probes did not wait for the rule tools.
    pub const NOT_READ_YET: &str = "the rule tools had not printed them yet";
    /// How the reason ends for a tool that was stopped with the trace.
    pub const CUT_OFF: &str = "the trace ended first";
    /// The reason in what a trace keeps from its live verdicts. No recording has it.
    pub const NO_MEMORY: &str = "podpath was near its memory limit";
    /// The reason where a support bundle lacks a tool's output, or a part of it, and nothing shows that it has more rules.
    pub const NOT_COLLECTED: &str = "the bundle does not have them";

    /// No rules at all. nftables stands for every backend, because it sees every packet.
    pub fn unread(why: impl Into<String>) -> Self {
        Self { dumps: Vec::new(), unread: vec![(DumpSource::Nftables, why.into())] }
    }

    /// The reason why only this table of iptables is unread.
    pub fn of_table(table: &str, why: &str) -> String {
        format!("table {table}: {why}")
    }

    pub fn is_unread_because(&self, why: &str) -> bool {
        self.unread.iter().any(|(_, reason)| reason.ends_with(why))
    }

    /// Whether a longer trace would have read more of them.
    pub fn lacked_time(&self) -> bool {
        self.is_unread_because(Self::NOT_READ_YET) || self.is_unread_because(Self::CUT_OFF)
    }

    pub fn text_of(&self, source: DumpSource) -> Option<&DumpText> {
        self.dumps.iter().find(|dump| dump.source == source).map(|dump| &dump.text)
    }

    /// The length of all dumps.
    pub fn bytes(&self) -> usize {
        self.dumps.iter().map(|dump| dump.text.bytes()).sum()
    }
}
