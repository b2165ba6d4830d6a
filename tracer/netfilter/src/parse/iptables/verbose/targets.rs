//! The words that each target prints at the end of a listing's row, as its options.

use super::{UNREAD, quoted};
use crate::parse::values::number;

const WORD: u128 = u32::MAX as u128;

/// The matches' words, and `-j` with the target's options.
pub fn split<'a>(target: &str, details: &'a str) -> (&'a str, String) {
    // How the target's words may begin. Most begin with its name.
    let starts: &[&str] = match target {
        "ACCEPT" | "DROP" | "RETURN" => &[],
        "REJECT" => &["reject-with "],
        "DNAT" | "SNAT" | "NETMAP" => &["to:"],
        "MASQUERADE" => &["masq ports: ", "random"],
        "REDIRECT" => &["redir ports ", "random"],
        "NFLOG" => &["nflog-"],
        "SET" => &["add-set ", "del-set ", "map-set "],
        "CT" => &["CT", "NOTRACK"],
        _ => &[target],
    };
    let after_comments = details.rfind(" */").map_or(0, |end| end + " */".len());
    let is_start = |&at: &usize| {
        let (before, words) = details.split_at(at);
        let is_of_match = before.ends_with("mode ") || before.ends_with(" match ");
        (before.is_empty() || before.ends_with(' '))
            && starts.iter().any(|start| words.starts_with(start))
            && !is_of_match
            && words.split(' ').nth(1) != Some("match")
    };
    let mut places = details.char_indices().map(|(at, _)| at).skip_while(|&at| at < after_comments);
    let (tests, own) = details.split_at(places.find(is_start).unwrap_or(details.len()));
    let words: Vec<&str> = own.split_whitespace().collect();
    let options = options(target, &words).unwrap_or_else(|| format!(" --{UNREAD} {}", quoted(own)));
    (tests, format!(" -j {target}{options}"))
}

fn options(target: &str, words: &[&str]) -> Option<String> {
    let flags = |flags: &[&str]| -> Option<String> {
        let known = |flag: &&str| matches!(*flag, "random" | "random-fully" | "persistent");
        flags.iter().all(known).then(|| flags.iter().map(|flag| format!(" --{flag}")).collect())
    };
    Some(match (target, words) {
        ("DNAT" | "SNAT" | "NETMAP", [to, rest @ ..]) => {
            let name = match target {
                "DNAT" => "to-destination",
                "SNAT" => "to-source",
                _ => "to",
            };
            format!(" --{name} {}{}", to.strip_prefix("to:")?, flags(rest)?)
        }
        ("MASQUERADE" | "REDIRECT", [_, "ports:" | "ports", ports, rest @ ..]) => {
            format!(" --to-ports {ports}{}", flags(rest)?)
        }
        ("MASQUERADE" | "REDIRECT", _) => flags(words)?,
        ("REJECT", [_, answer]) => format!(" --reject-with {answer}"),
        ("CT", _) if words.iter().any(|word| word.eq_ignore_ascii_case("notrack")) => " --notrack".into(),
        ("CONNMARK", [_, verb @ ("save" | "restore"), masks @ ..]) => {
            let (packet, connection) = match *masks {
                [] => ("0xffffffff", "0xffffffff"),
                ["mask", both] => (both, both),
                ["nfmask", packet, "ctmask", connection] | ["ctmask", connection, "nfmask", packet] => {
                    (packet.trim_start_matches('~'), connection.trim_start_matches('~'))
                }
                _ => return None,
            };
            format!(" --{verb}-mark --nfmask {packet} --ctmask {connection}")
        }
        ("MARK" | "CONNMARK", [_, verb, value]) => format!(" --set-xmark {}", change(verb, value, WORD)?),
        ("TOS", [_, verb, value]) => format!(" --set-tos {}", change(verb, value, 0xff)?),
        ("DSCP", [_, "set", value]) => format!(" --set-dscp {value}"),
        ("TTL" | "HL", [_, "set", "to", value]) => format!(" --{}-set {value}", target.to_lowercase()),
        ("SET", [verb @ ("add-set" | "del-set"), name, sides, ..]) => format!(" --{verb} {name} {sides}"),
        ("SET", _) => " --map-set".into(),
        (_, []) => String::new(),
        _ => return None,
    })
}

/// As `VALUE/MASK`: the mask's bits are cleared, and then the value's flipped.
fn change(verb: &str, operand: &str, all: u128) -> Option<String> {
    if operand.contains('/') {
        return Some(operand.to_owned());
    }
    let bits = number(operand)?;
    let (value, mask) = match verb {
        "set" => (bits, all),
        "and" => (0, !bits & all),
        "or" => (bits, bits),
        "xor" => (bits, 0),
        _ => return None,
    };
    Some(format!("{value:#x}/{mask:#x}"))
}
