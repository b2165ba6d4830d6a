//! The output of `ipset save`.

use std::collections::HashMap;

use super::tokens::{Syntax, Token, lines};
use super::{RangeSets, UNDECIDED};
use crate::Redactor;

impl Redactor {
    pub(super) fn ipsets(&mut self, dump: &str) -> String {
        let (mut out, mut types) = (String::with_capacity(dump.len()), HashMap::new());
        for line in lines(dump, Syntax::Options) {
            let is_member = line.word(0) == "add";
            if line.word(0) == "create" {
                types.insert(line.word(1), line.word(2));
            }
            line.rewrite(&mut out, |place, token| match token {
                Token::Remark(remark) => self.remark(remark),
                Token::Unclosed => format!("\"{UNDECIDED}"),
                Token::Text(text) => format!("\"{}\"", self.comment(text)),
                Token::Word(name) if place == 1 => self.chain(name),
                Token::Word(member) if place == 2 && is_member => {
                    self.member(member, types.get(line.word(1)).copied().unwrap_or_default())
                }
                // With the seed of a set's hash, the order of its members would confirm a guess of their addresses.
                Token::Word(word)
                    if [word, line.before(place, 1)].iter().any(|it| matches!(*it, "initval" | "range")) =>
                {
                    String::new()
                }
                Token::Word(word) => self.value(word),
            });
        }
        out
    }

    fn member(&mut self, member: &str, set_type: &str) -> String {
        match member.split_once(',') {
            _ if set_type == "list:set" => self.chain(member),
            Some((net, device)) if set_type.ends_with(",iface") => {
                let name = device.strip_prefix("physdev:").unwrap_or(device);
                format!("{},{}{}", self.value(net), &device[..device.len() - name.len()], self.device(name))
            }
            _ => self.value(member),
        }
    }
}

/// As `ipset save` would print them.
pub fn saved(sets: &RangeSets) -> String {
    let mut text = String::new();
    for (name, prefixes) in sets {
        let family = if prefixes.iter().any(|it| it.addr().is_ipv6()) { "inet6" } else { "inet" };
        text += &format!("create {name} hash:net family {family}\n");
        text.extend(prefixes.iter().map(|prefix| format!("add {name} {prefix}\n")));
    }
    text
}
