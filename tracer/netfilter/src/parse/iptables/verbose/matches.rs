//! The words that each match prints in a listing, as its options. Nothing marks where one match's words end. So from
//! the first that is not known on, the rest is one match that can go either way.

use super::{UNREAD, option, quoted, word};

const TCP_FLAGS: [&str; 6] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"];
const CONNTRACK: [&str; 12] = [
    "ctstate",
    "ctproto",
    "ctorigsrc",
    "ctorigdst",
    "ctreplsrc",
    "ctrepldst",
    "ctorigsrcport",
    "ctorigdstport",
    "ctreplsrcport",
    "ctrepldstport",
    "ctstatus",
    "ctdir",
];

#[derive(Clone, Copy)]
struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    fn peek(self) -> &'a str {
        word(self.0).0
    }

    fn take(&mut self) -> Option<&'a str> {
        let (first, rest) = word(self.0);
        self.0 = rest;
        (!first.is_empty()).then_some(first)
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.peek() == wanted && self.take().is_some()
    }

    fn expect(&mut self, wanted: &[&str]) -> Option<()> {
        wanted.iter().all(|it| self.eat(it)).then_some(())
    }

    /// With the `!` that may stand apart before it.
    fn value(&mut self) -> Option<String> {
        let sign = if self.eat("!") { "!" } else { "" };
        Some(format!("{sign}{}", self.take()?))
    }

    /// The next word, if `is_wanted` holds for it, and the `!` before it.
    fn signed(&mut self, is_wanted: impl Fn(&str) -> bool) -> Option<(&'static str, &'a str)> {
        let mut ahead = *self;
        let sign = if ahead.eat("!") { "!" } else { "" };
        let name = ahead.take().filter(|name| is_wanted(name))?;
        *self = ahead;
        Some((sign, name))
    }

    /// Those of the names that come next, as options without a value.
    fn flags(&mut self, names: &[&str]) -> String {
        let flags = std::iter::from_fn(|| self.signed(|word| names.contains(&word.trim_start_matches('-'))));
        flags.map(|(sign, name)| flag(sign, name)).collect()
    }
}

fn flag(sign: &str, name: &str) -> String {
    format!(" {}--{}", if sign.is_empty() { "" } else { "! " }, name.trim_start_matches('-'))
}

/// Each after a space.
pub fn options(text: &str) -> String {
    let (mut words, mut options) = (Words(text.trim()), String::new());
    let mut is_lost = false;
    while !words.0.is_empty() {
        let start = words;
        if let Some((comment, rest)) = words.0.strip_prefix("/* ").and_then(|it| it.split_once(" */")) {
            options += &format!(" -m comment --comment {}", quoted(comment));
            words = Words(rest.trim_start());
        } else if let Some(known) = (!is_lost).then(|| one(&mut words)).flatten() {
            options += &known;
        } else {
            let (unread, rest) = start.0.split_at(start.0.find(" /* ").unwrap_or(start.0.len()));
            options += &unread_match(unread);
            (words, is_lost) = (Words(rest.trim_start()), true);
        }
    }
    options
}

fn unread_match(words: &str) -> String {
    format!(" -m {UNREAD} --{UNREAD} {}", quoted(words.trim()))
}

fn one(words: &mut Words<'_>) -> Option<String> {
    let start = *words;
    let (sign, first) = words.signed(|_| true)?;
    let (extension, options) = match first {
        "state" => ("state", option("--state", &format!("{sign}{}", words.take()?))),
        "match-set" => ("set", set(sign, words)?),
        _ if CONNTRACK.contains(&first) => {
            *words = start;
            return conntrack(words);
        }
        "recent:" => ("recent", recent(sign, words)?),
        _ if !sign.is_empty() => return None,
        "tcp" | "udp" | "sctp" | "udplite" | "dccp" => (first, transport(words)?),
        "multiport" => (first, option(&format!("--{}", words.take()?), &words.value()?)),
        "icmp" | "icmptype" => ("icmp", icmp("--icmp-type", first, words)?),
        "ipv6-icmp" | "ipv6-icmptype" => ("icmp6", icmp("--icmpv6-type", first, words)?),
        "mark" | "connmark" => {
            (first, words.expect(&["match"]).and(words.value()).map(|it| option("--mark", &it))?)
        }
        "ADDRTYPE" => ("addrtype", address_types(words)?),
        "rpfilter" => (first, words.flags(&["loose", "validmark", "accept-local", "invert"])),
        "source" | "destination" => {
            words.expect(&["IP", "range"])?;
            (
                "iprange",
                option(if first == "source" { "--src-range" } else { "--dst-range" }, &words.value()?),
            )
        }
        "length" => (first, option("--length", words.take()?)),
        "TTL" => ("ttl", hop_limit("ttl", first, words)?),
        "HL" => ("hl", hop_limit("hl", first, words)?),
        "DSCP" => ("dscp", words.expect(&["match"]).and(words.value()).map(|it| option("--dscp", &it))?),
        "tos" => (first, option("--tos", words.take()?.strip_prefix("match").filter(|it| it.contains('/'))?)),
        "PKTTYPE" => {
            let sign = words.take()?.strip_suffix('=')?;
            ("pkttype", option("--pkt-type", &format!("{sign}{}", words.take()?)))
        }
        "statistic" => (first, statistic(words)?),
        "limit:" => {
            let rate = words.expect(&["avg"]).and(words.take())?;
            let burst = words.expect(&["burst"]).and(words.take())?;
            ("limit", format!(" --limit {rate} --limit-burst {burst}"))
        }
        "#conn" => {
            let (_, relation, limit) = (words.take()?, words.take()?, words.take()?);
            (
                "connlimit",
                option(if relation == ">" { "--connlimit-above" } else { "--connlimit-upto" }, limit),
            )
        }
        "PHYSDEV" => ("physdev", bridge_ports(words)?),
        "nfacct-name" => ("nfacct", option("--nfacct-name", words.take()?)),
        _ => return None,
    };
    Some(format!(" -m {extension}{options}"))
}

fn transport(words: &mut Words<'_>) -> Option<String> {
    let mut options = String::new();
    loop {
        options += &match words.peek().split_once(':') {
            Some(("spt" | "spts", ports)) => option("--sport", ports),
            Some(("dpt" | "dpts", ports)) => option("--dport", ports),
            Some(("flags", value)) => {
                let (sign, value) = value.strip_prefix('!').map_or(("", value), |value| ("!", value));
                let (mask, set) = value.split_once('/')?;
                option("--tcp-flags", &format!("{sign}{} {}", tcp_flags(mask)?, tcp_flags(set)?))
            }
            _ => return Some(options),
        };
        words.take();
    }
}

fn tcp_flags(word: &str) -> Option<String> {
    let Some(digits) = word.strip_prefix("0x") else { return Some(word.to_owned()) };
    let bits = u8::from_str_radix(digits, 16).ok().filter(|&bits| bits < 1 << TCP_FLAGS.len())?;
    let names = TCP_FLAGS.iter().enumerate().filter(|(place, _)| bits & (1 << place) != 0);
    let names: Vec<&str> = names.map(|(_, &name)| name).collect();
    Some(if names.is_empty() { "NONE".to_owned() } else { names.join(",") })
}

/// `icmptype 8 code 0`, `icmp !type 8`, or without `-n`, `icmp echo-request`.
fn icmp(name: &str, first: &str, words: &mut Words<'_>) -> Option<String> {
    let sign = if words.eat("!type") { "!" } else { "" };
    let is_numeric = first.ends_with("type") || !sign.is_empty();
    let kind = words.take()?;
    let code = if is_numeric && words.eat("code") { format!("/{}", words.take()?) } else { String::new() };
    (words.peek() != "codes").then(|| option(name, &format!("{sign}{kind}{code}")))
}

fn set(sign: &str, words: &mut Words<'_>) -> Option<String> {
    let name_and_sides = format!("{sign}{} {}", words.take()?, words.take()?);
    let flags = words.flags(&["return-nomatch", "update-counters", "update-subcounters"]);
    // A test of the member's counters changes what the match itself answers.
    let tests_counters = words.signed(|it| it.starts_with("packets-") || it.starts_with("bytes-")).is_some();
    (!tests_counters).then(|| option("--match-set", &name_and_sides) + &flags)
}

/// Two matches in a row print as one with all their options. They differ only for a packet without an entry.
fn conntrack(words: &mut Words<'_>) -> Option<String> {
    let start = *words;
    let (mut options, mut last, mut admits_untracked) = (String::new(), None, false);
    let mut is_ambiguous = false;
    loop {
        let place = |name: &str| CONNTRACK.iter().position(|known| *known == name);
        let Some((sign, name)) = words.signed(|name| place(name) > last) else { break };
        let value = words.take()?;
        is_ambiguous |= admits_untracked;
        let lists = |state: &&str| value.contains(state) == sign.is_empty();
        admits_untracked = name == "ctstate" && ["INVALID", "UNTRACKED"].iter().any(lists);
        options += &option(&format!("--{name}"), &format!("{sign}{value}"));
        last = place(name);
    }
    Some(match is_ambiguous {
        true => unread_match(start.0.strip_suffix(words.0)?),
        false => format!(" -m conntrack{options}"),
    })
}

fn address_types(words: &mut Words<'_>) -> Option<String> {
    words.expect(&["match"])?;
    let mut options = String::new();
    for side in ["src-type", "dst-type"] {
        if words.eat(side) {
            options += &option(&format!("--{side}"), words.take()?);
        }
    }
    for way in ["in", "out"] {
        if words.eat(&format!("limit-{way}")) {
            options += &format!(" --limit-iface-{way}");
        }
    }
    Some(options)
}

/// `TTL match TTL == 64`
fn hop_limit(extension: &str, first: &str, words: &mut Words<'_>) -> Option<String> {
    words.expect(&["match", first])?;
    let (sign, relation) = match words.take()? {
        "==" => ("", "eq"),
        "!=" => ("!", "eq"),
        "<" => ("", "lt"),
        ">" => ("", "gt"),
        _ => return None,
    };
    Some(option(&format!("--{extension}-{relation}"), &format!("{sign}{}", words.take()?)))
}

fn statistic(words: &mut Words<'_>) -> Option<String> {
    let mut options = option("--mode", words.expect(&["mode"]).and(words.take())?);
    while let Some((sign, name)) = words.signed(|name| matches!(name, "probability" | "every" | "packet")) {
        options += &option(&format!("--{name}"), &format!("{sign}{}", words.take()?));
    }
    Some(options)
}

/// `recent: UPDATE seconds: 30 hit_count: 6 name: DEFAULT side: source mask: 255.255.255.255`
fn recent(sign: &str, words: &mut Words<'_>) -> Option<String> {
    let mut options = match words.take()? {
        "CHECK" => flag(sign, "rcheck"),
        verb => flag(sign, &verb.to_lowercase()),
    };
    loop {
        let name = match words.peek() {
            "seconds:" => "--seconds",
            "hit_count:" => "--hitcount",
            "name:" => "--name",
            "mask:" => "--mask",
            "side:" => "--side",
            _ => return Some(options),
        };
        words.take();
        options += &match (name, words.take()?) {
            ("--side", side) => format!(" --r{side}"),
            (_, value) => option(name, value),
        };
    }
}

/// This one prints its options as they are.
fn bridge_ports(words: &mut Words<'_>) -> Option<String> {
    words.expect(&["match"])?;
    let mut options = String::new();
    while let Some((sign, name)) = words.signed(|name| name.starts_with("--physdev-")) {
        options += &match name.contains("-is-") {
            true => flag(sign, name),
            false => option(name, &format!("{sign}{}", words.take()?)),
        };
    }
    Some(options)
}
