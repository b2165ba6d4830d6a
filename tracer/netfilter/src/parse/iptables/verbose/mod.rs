//! What `iptables -nvL` prints, rewritten as `iptables-save -c` would print it.

mod matches;
mod targets;

use std::fmt::Write;

use foldhash::HashSet;

use super::{built_in, table_with};
use crate::HookPoint;
use crate::parse::lines::{Lines, is_noise};
use crate::parse::values::{self, PROTOCOLS};

/// The match and the target option that stand for words which podpath can't read back.
pub const UNREAD: &str = "unread";

/// One table.
pub struct VerboseList {
    pub name: String,
    pub ipv6: Option<bool>,
    /// From `*TABLE` to `COMMIT`.
    pub saved: String,
}

/// Without `-v` the columns lack the devices, so no rule could be decided.
pub fn starts_list(mut lines: Lines<'_>) -> bool {
    if lines.peek().and_then(heading).is_none() {
        return false;
    }
    lines.skip();
    lines.peek().is_some_and(|line| is_columns(line) && line.contains(" out "))
}

/// A chain's name, and a built-in one's policy and count.
pub fn heading(line: &str) -> Option<(&str, Option<(&str, u64)>)> {
    let (name, about) = line.strip_prefix("Chain ")?.strip_suffix(')')?.split_once(" (")?;
    let mut words = about.split_whitespace();
    match (words.next()?, words.next()?) {
        ("policy", policy) => Some((name, Some((policy, words.next().and_then(count).unwrap_or(0))))),
        (_, "references") => Some((name, None)),
        _ => None,
    }
}

fn is_columns(line: &str) -> bool {
    line.contains("target ") && line.ends_with(" destination")
}

/// Without `-x`, large numbers are rounded.
fn count(word: &str) -> Option<u64> {
    let units = [('K', 1), ('M', 2), ('G', 3), ('T', 4)];
    let scaled = units.iter().find_map(|&(unit, power)| Some((word.strip_suffix(unit)?, power)));
    let (digits, power) = scaled.unwrap_or((word, 0));
    digits.parse::<u64>().ok()?.checked_mul(1000u64.pow(power))
}

/// `lines` is where a list [starts](starts_list). `prompted` is the table that the command named.
pub fn read(lines: &mut Lines<'_>, prompted: Option<&str>) -> VerboseList {
    let (mut chains, mut hooks, mut rows) = (HashSet::default(), Vec::<HookPoint>::new(), Vec::new());
    let (mut declarations, mut chain, mut is_numbered) = (String::new(), "", false);
    while let Some(line) = lines.peek() {
        if let Some((name, policy)) = heading(line) {
            let hook = built_in(name).filter(|_| policy.is_some());
            // A table lists its built-in chains first, and in the order of the hooks.
            if hook.is_some_and(|hook| chains.len() > hooks.len() || hooks.last() >= Some(&hook)) {
                break;
            }
            let (policy, packets) = policy.unwrap_or(("-", 0));
            let _ = writeln!(declarations, ":{name} {policy} [{packets}:0]");
            hooks.extend(hook);
            chains.insert(name);
            chain = name;
        } else if is_columns(line) {
            is_numbered = line.starts_with("num ");
        } else if line.starts_with(|c: char| c.is_ascii_digit()) || matches!(line, "..." | "…" | "[...]") {
            rows.push((chain, if is_numbered { word(line).1 } else { line }));
        } else if !is_noise(line) {
            break;
        }
        lines.skip();
    }
    let name = table_with(&hooks, prompted).to_owned();
    let (mut saved, mut ipv6) = (format!("*{name}\n{declarations}"), None);
    for (chain, text) in rows {
        let Some(row) = Row::parse(text) else {
            let _ = writeln!(saved, "-A {chain} -j UNREAD --{UNREAD} {}", quoted(text));
            continue;
        };
        ipv6 = ipv6.or(row.ipv6());
        let _ = writeln!(saved, "[{}:{}] -A {chain}{}", row.packets, row.bytes, row.options(&chains));
    }
    VerboseList { name, ipv6, saved: saved + "COMMIT\n" }
}

struct Row<'a> {
    packets: u64,
    bytes: u64,
    target: Option<&'a str>,
    proto: &'a str,
    fragment: Option<&'a str>,
    /// The devices, the source and the destination.
    ends: [&'a str; 4],
    /// What the matches and the target printed.
    details: &'a str,
}

impl<'a> Row<'a> {
    /// The target's column may be empty, and so is ip6tables' `opt` before 1.8.9.
    fn parse(line: &'a str) -> Option<Self> {
        let (packets, rest) = word(line);
        let (bytes, mut rest) = word(rest);
        let mut columns = Vec::new();
        let is_address = |word: &str| {
            let word = word.trim_start_matches('!');
            word == "anywhere" || word.split('/').next().and_then(values::address).is_some()
        };
        let has_all = |columns: &[&str]| match columns {
            [.., opt, _, _, _, _] if opt.ends_with("--") || matches!(*opt, "-f" | "!f") => true,
            [_, _, .., _, source, destination] => is_address(source) && is_address(destination),
            _ => false,
        };
        while !has_all(&columns) {
            let (column, after) = word(rest);
            if column.is_empty() || columns.len() == 7 {
                return None;
            }
            columns.push(column);
            rest = after;
        }
        let (mut first, &ends) = columns.split_last_chunk::<4>()?;
        let opt = first.last().copied().filter(|opt| matches!(*opt, "--" | "-f" | "!f"));
        if opt.is_some() {
            first.split_off_last();
        }
        let (target, proto) = match *first {
            [proto] => (None, proto),
            [target, proto] => (Some(target), proto),
            _ => return None,
        };
        Some(Self {
            packets: count(packets)?,
            bytes: count(bytes)?,
            target,
            // A long name runs into the next column.
            proto: proto.trim_end_matches("--"),
            fragment: opt.filter(|&opt| opt != "--"),
            ends,
            details: rest,
        })
    }

    fn ipv6(&self) -> Option<bool> {
        let [.., source, _] = self.ends;
        let address = source.trim_start_matches('!').split('/').next()?;
        values::address(address).map(|_| address.contains(':'))
    }

    /// In the order of `iptables-save`, each after a space.
    fn options(&self, chains: &HashSet<&str>) -> String {
        let [input, output, source, destination] = self.ends;
        let mut text = String::new();
        for (name, word) in [("-s", source), ("-d", destination)] {
            let is_single = values::address(word.trim_start_matches('!')).is_some();
            let length = if word.contains(':') { "/128" } else { "/32" };
            if !matches!(word, "0.0.0.0/0" | "::/0" | "anywhere") {
                text += &option(name, word);
                text += if is_single { length } else { "" };
            }
        }
        for (name, word) in [("-i", input), ("-o", output)] {
            if !matches!(word, "*" | "any") {
                text += &option(name, word);
            }
        }
        if !matches!(self.proto, "0" | "all") {
            text += &option("-p", &protocol(self.proto));
        }
        text += self.fragment.map_or("", |opt| if opt == "-f" { " -f" } else { " ! -f" });
        let goes = self.details.strip_prefix("[goto]");
        let details = goes.unwrap_or(self.details);
        let (tests, action) = match self.target {
            None => (details, String::new()),
            Some(chain) if goes.is_some() => (details, format!(" -g {chain}")),
            Some(chain) if chains.contains(chain) => (details, format!(" -j {chain}")),
            Some(target) => targets::split(target, details),
        };
        text + &matches::options(tests) + &action
    }
}

/// From 1.8.9 on, `-n` prints every protocol as a number.
fn protocol(word: &str) -> String {
    let bare = word.trim_start_matches('!');
    let is_it = |&&(_, number): &&(&str, u32)| bare.parse() == Ok(number);
    PROTOCOLS.iter().find(is_it).map_or_else(|| word.to_owned(), |(name, _)| word.replace(bare, name))
}

/// The first word, and what follows it.
fn word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// A listing puts `!` before the value, and `iptables-save` before the option.
fn option(name: &str, value: &str) -> String {
    match value.strip_prefix('!') {
        Some(value) => format!(" ! {name} {value}"),
        None => format!(" {name} {value}"),
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(row: &str) -> Option<String> {
        Some(Row::parse(row)?.options(&HashSet::from_iter(["KUBE-X"])))
    }

    #[test]
    fn the_columns_of_older_versions() {
        for (row, saved) in [
            ("12K 3M KUBE-X tcp -- !eth0 * 10.0.0.1 0.0.0.0/0", " -s 10.0.0.1/32 ! -i eth0 -p tcp -j KUBE-X"),
            ("0 0 all -- * * 0.0.0.0/0 !10.0.0.0/8", " ! -d 10.0.0.0/8"),
            ("0 0 DROP udplite-- * * 0.0.0.0/0 0.0.0.0/0", " -p udplite -j DROP"),
            ("0 0 DROP all lo * ::1 ::/0", " -s ::1/128 -i lo -j DROP"),
            ("0 0 !tcp * * ::/0 ::/0", " ! -p tcp"),
            ("0 0 DROP all -f any any gateway anywhere", " -s gateway -f -j DROP"),
        ] {
            assert_eq!(options(row).as_deref(), Some(saved), "{row}");
        }
        assert_eq!(options("0 0 DROP all -- * * 0.0.0.0/0"), None);
    }

    #[test]
    fn words_inside_a_match_that_is_not_read_are_no_matches() {
        assert_eq!(
            options(r#"0 0 DROP 6 -- * * 0.0.0.0/0 0.0.0.0/0 STRING match "a tcp dpt:1" /* why */"#).unwrap(),
            r#" -p tcp -m unread --unread "STRING match \"a tcp dpt:1\"" -m comment --comment "why" -j DROP"#
        );
    }
}
