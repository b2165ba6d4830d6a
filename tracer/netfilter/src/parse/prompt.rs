//! What the command above a dump says about it. A dump's own header and rules outrank this.

use crate::Backend;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prompt<'a> {
    pub backend: Option<Backend>,
    pub ipv6: Option<bool>,
    pub table: Option<&'a str>,
    /// The command leaves lines or set elements out.
    pub lossy: bool,
}

impl<'a> Prompt<'a> {
    /// `None` where the line runs none of the tools.
    pub fn parse(line: &'a str) -> Option<Self> {
        let words: Vec<&str> = line
            .split([' ', '\t', ';', '$', '#', '`', '\'', '"'])
            .filter(|word| !word.is_empty())
            .take(64)
            .collect();
        let program = |word: &&'a str| word.rsplit('/').next().unwrap_or(word);
        let is_run = |index: usize, name: &str| {
            let next = words.get(index + 1).copied().unwrap_or_default();
            match name {
                "nft" | "ipset" => next.starts_with('-') || matches!(next, "list" | "save"),
                _ if name.starts_with("iptables") || name.starts_with("ip6tables") => {
                    name.ends_with("-save") || next.starts_with('-')
                }
                _ => false,
            }
        };
        let mut tools = words.iter().map(program).enumerate().filter(|&(index, name)| is_run(index, name));
        let (start, tool) = tools.next()?;
        if tools.next().is_some() {
            return Some(Self::default());
        }
        let arguments = words.get(start + 1..)?;
        let after =
            |flags: &[&str]| arguments.iter().skip_while(|word| !flags.contains(word)).nth(1).copied();
        let is_iptables = !matches!(tool, "nft" | "ipset");
        let filter = after(&["|"])
            .is_some_and(|next| matches!(next, "grep" | "egrep" | "head" | "tail" | "sort" | "uniq"));
        let terse = tool == "nft" && arguments.iter().any(|word| matches!(*word, "-t" | "--terse" | "chain"));
        Some(Self {
            backend: backend_of(tool).filter(|_| is_iptables),
            ipv6: is_iptables.then(|| tool.starts_with("ip6")),
            table: after(&["-t", "--table"]).filter(|_| is_iptables),
            lossy: filter || terse,
        })
    }
}

pub fn backend_of(program: &str) -> Option<Backend> {
    match program {
        _ if program.contains("legacy") => Some(Backend::IptablesLegacy),
        _ if program.contains("-nft") || program.starts_with("xtables") => Some(Backend::IptablesNft),
        _ => None,
    }
}
