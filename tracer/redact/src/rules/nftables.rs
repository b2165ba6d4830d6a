//! The output of `nft list ruleset`. What a word is follows from the words around it.

use std::net::IpAddr;

use super::tokens::{Line, Syntax, Token, lines};
use super::{UNDECIDED, is_standard};
use crate::Redactor;

/// The blocks that have a name. A table's comes after its family.
const BLOCKS: [&str; 4] = ["table", "chain", "set", "map"];
const RAW_PAYLOAD: [&str; 4] = ["@ll", "@nh", "@th", "@ih"];
const MAX_DEVICE_NAME: usize = 15;

impl Redactor {
    pub(super) fn nftables(&mut self, dump: &str) -> String {
        let mut out = String::with_capacity(dump.len());
        // Numbers that are compared with a packet's raw bytes may be addresses or text.
        let (mut is_raw, mut is_raw_set) = (false, false);
        for line in lines(dump, Syntax::Nftables) {
            let mut depth = 0_i32;
            line.rewrite(&mut out, |place, token| {
                let word = token.word();
                is_raw |= RAW_PAYLOAD.contains(&word);
                depth += i32::from(word == "{") - i32::from(word == "}");
                match token {
                    Token::Remark(remark) => self.remark(remark),
                    Token::Unclosed => format!("\"{UNDECIDED}"),
                    Token::Text(text) => format!("\"{}\"", self.nftables_text(&line, place, text)),
                    Token::Word(_) if is_raw && is_wide_number(&line, place) => UNDECIDED.to_owned(),
                    Token::Word(_) => self.nftables_word(&line, place),
                }
            });
            is_raw_set =
                line.word(0) != "}" && (is_raw_set || is_raw && (line.word(0) == "typeof" || depth > 0));
            is_raw = is_raw_set;
        }
        out
    }

    fn nftables_text(&mut self, line: &Line<'_>, place: usize, text: &str) -> String {
        match (line.before(place, 2), line.before(place, 1)) {
            (_, "comment") => self.comment(text),
            (_, "prefix") => self.log_prefix(text),
            ("xt", "match") if is_standard(text) => text.to_owned(),
            ("xt", "target") => self.chain(text),
            _ if is_name(line, place) => self.chain(text),
            _ if text.len() <= MAX_DEVICE_NAME && !text.contains(' ') => self.device(text),
            _ => self.removed(text),
        }
    }

    fn nftables_word(&mut self, line: &Line<'_>, place: usize) -> String {
        let (before, word, after) = (line.before(place, 1), line.word(place), line.word(place + 1));
        if is_name(line, place) || (line.before(place, 2), before) == ("xt", "target") {
            return self.chain(word);
        }
        if let Some(set) = word.strip_prefix('@') {
            return if RAW_PAYLOAD.contains(&word) {
                word.to_owned()
            } else {
                format!("@{}", self.chain(set))
            };
        }
        if is_unquoted_device(line, place) {
            return self.device(word);
        }
        if matches!(before, "&" | "|" | "^") && word.parse::<IpAddr>().is_ok() {
            return self.undecided(&format!("{before} {word}"));
        }
        let Some(prefixes) = self.scattered_range(word) else { return self.value(word) };
        let list = prefixes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        match (before, after) {
            ("" | "{" | ",", "" | "," | "}") => list,
            ("saddr" | "daddr" | "!=" | "==", _) if after != "." => format!("{{ {list} }}"),
            _ => self.undecided(word),
        }
    }
}

fn is_name(line: &Line<'_>, place: usize) -> bool {
    let is_declared =
        BLOCKS.contains(&line.word(0)) && (1..=2).contains(&place) && line.word(place + 1) == "{";
    is_declared || (matches!(line.before(place, 1), "jump" | "goto") && line.word(place) != "{")
}

/// Some versions print those of a hook without quotes.
fn is_unquoted_device(line: &Line<'_>, place: usize) -> bool {
    let mut earlier = (0..place).rev().take(64).map(|place| line.word(place));
    match line.before(place, 1) {
        "device" => true,
        "{" | "," => earlier.find(|word| matches!(*word, "devices" | "}")) == Some("devices"),
        _ => false,
    }
}

fn is_wide_number(line: &Line<'_>, place: usize) -> bool {
    let word = line.word(place);
    let is_small =
        |number: &str| number.parse::<u16>().is_ok() || (number.starts_with("0x") && number.len() <= 6);
    word.starts_with(|it: char| it.is_ascii_digit())
        && !word.contains(['.', ':', '/'])
        && !word.split('-').all(is_small)
        && !matches!(line.before(place, 1), "packets" | "bytes" | "mark" | "set")
}
