//! The output of `iptables-save`. What a word is follows from the option before it.

use super::tokens::{Line, Syntax, Token, lines};
use super::{RangeSets, UNDECIDED};
use crate::Redactor;

const CHAINS_AND_SETS: [&str; 7] = ["-A", "-j", "-g", "--match-set", "--add-set", "--del-set", "--map-set"];
const DEVICES: [&str; 4] = ["-i", "-o", "--physdev-in", "--physdev-out"];
/// Their values have quotes only where they need them.
const TEXTS: [&str; 14] = [
    "--string",
    "--hex-string",
    "--u32",
    "--bytecode",
    "--object-pinned",
    "--name",
    "--hashlimit-name",
    "--nfacct-name",
    "--rateest-name",
    "--path",
    "--label",
    "--selctx",
    "--led-trigger-id",
    "--genre",
];
const LOG_PREFIXES: [&str; 3] = ["--log-prefix", "--nflog-prefix", "--ulog-prefix"];

/// iptables prints only the options and the matches that its extensions define.
fn is_option_name(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte))
}

impl Redactor {
    pub(super) fn iptables(&mut self, dump: &str, ranges: &mut RangeSets) -> String {
        let mut out = String::with_capacity(dump.len());
        for line in lines(dump, Syntax::Options) {
            let as_sets = self.ranges_as_sets(&line, ranges);
            line.rewrite(&mut out, |place, token| match as_sets.iter().find(|(own, _)| *own == place) {
                Some((_, replacement)) => replacement.clone(),
                None => self.iptables_token(line.before(place, 1), place, token),
            });
        }
        out
    }

    fn iptables_token(&mut self, option: &str, place: usize, token: Token<'_>) -> String {
        let word = match token {
            Token::Remark(remark) => return self.remark(remark),
            Token::Unclosed => return format!("\"{UNDECIDED}"),
            Token::Word(text) | Token::Text(text) => text,
        };
        match word.split_at_checked(1) {
            _ if option == "--comment" => format!("\"{}\"", self.comment(word)),
            _ if LOG_PREFIXES.contains(&option) => format!("\"{}\"", self.log_prefix(word)),
            _ if CHAINS_AND_SETS.contains(&option) => self.chain(word),
            _ if DEVICES.contains(&option) => self.device(word),
            _ if TEXTS.contains(&option) || matches!(token, Token::Text(_)) => {
                format!("\"{}\"", self.removed(word))
            }
            Some((sign @ (":" | "*"), name)) if place == 0 => format!("{sign}{}", self.chain(name)),
            _ if (option == "-m" || word.starts_with("--") || word.len() == 2 && word.starts_with('-'))
                && (is_option_name(word) || word == "-A") =>
            {
                word.to_owned()
            }
            _ => self.value(word),
        }
    }

    /// One rule has no room for the prefixes that a wide range becomes, so it gets a set of them. Returns the places of
    /// the words to change, each with its new text.
    fn ranges_as_sets(&mut self, line: &Line<'_>, ranges: &mut RangeSets) -> Vec<(usize, String)> {
        let mut changes = Vec::new();
        let mut follows_a_set = false;
        for place in 0..line.tokens.len() {
            let (option, is_negated) = (line.word(place), line.before(place, 1) == "!");
            let side = match option {
                "--src-range" => "src",
                "--dst-range" => "dst",
                _ => continue,
            };
            let (start, not) = (place - usize::from(is_negated), if is_negated { "! " } else { "" });
            let Some(prefixes) = self.scattered_range(line.word(place + 1)) else {
                changes.extend(follows_a_set.then(|| (start, format!("-m iprange {}", line.word(start)))));
                continue;
            };
            let name = format!("range-{}", self.key.tag(line.word(place + 1), 11));
            let start = if line.before(start, 1) == "iprange" { start.saturating_sub(2) } else { start };
            changes.extend((start..=place).map(|place| (place, String::new())));
            changes.push((place + 1, format!("-m set {not}--match-set {name} {side}")));
            ranges.insert(name, prefixes);
            follows_a_set = true;
        }
        changes
    }
}
