//! Sets as `ipset save` and `ipset list` print them. A set with a member that is not understood, or with fewer
//! members than it says, is unknown as a whole.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::lines::{Lines, excerpt, is_noise};
use super::values::{self, ICMP_TYPES, ICMPV6_TYPES, PROTOCOLS, number, number_or};
use crate::bits::{Span, name_value};
use crate::set::{Data, Dimension, Element, IpSet, Set};

#[derive(Default)]
struct PartialSet {
    ipv6: Option<bool>,
    /// Empty for a `list:set`.
    dimensions: Vec<Dimension>,
    /// A `hash:ip` set with this option holds whole networks.
    netmask: Option<u32>,
    elements: Vec<Element>,
    union: Vec<String>,
    count: usize,
    /// Why its members are not known.
    defect: Option<String>,
}

pub fn starts_set(line: &str) -> bool {
    let mut words = line.split_whitespace();
    match (words.next(), words.next(), words.next()) {
        (Some("create"), Some(_), Some(kind)) => kind.contains(':'),
        (Some("Name:"), Some(_), None) => true,
        _ => false,
    }
}

/// `lines` is at a line that starts a set.
pub fn read_sets(lines: &mut Lines<'_>, sets: &mut HashMap<String, IpSet>) {
    let drafts = match lines.peek().and_then(|line| line.strip_prefix("Name:")) {
        Some(name) => listed(lines).map(|draft| (name.trim(), draft)).into_iter().collect(),
        None => saved(lines),
    };
    for (name, draft) in drafts {
        let mut set = draft.finish(name);
        if sets.get(name).is_some_and(|known| !known.has_members_of(&set)) {
            set.members.unknown =
                Some(format!("the set {name} is in the dumps twice, with different members"));
        }
        sets.insert(name.to_owned(), set);
    }
}

fn saved<'a>(lines: &mut Lines<'a>) -> HashMap<&'a str, PartialSet> {
    let mut drafts: HashMap<&str, PartialSet> = HashMap::default();
    let mut last = "";
    while let Some(line) = lines.peek() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next()) {
            (Some("create"), Some(name)) if starts_set(line) && !drafts.contains_key(name) => {
                let mut draft = PartialSet::of_type(words.next().unwrap_or_default());
                draft.header(words);
                drafts.insert(name, draft);
                last = name;
            }
            (Some("add"), Some(name)) if drafts.contains_key(name) => {
                drafts.entry(name).or_default().add(words);
                last = name;
            }
            _ if is_noise(line) => {}
            (Some("a" | "ad" | "add" | "..." | "…"), _) => {
                drafts.entry(last).or_default().defect = Some("is cut short".into());
            }
            _ => break,
        }
        lines.skip();
    }
    drafts
}

/// `None` where the name was something else's, as in `kubectl describe`.
fn listed(lines: &mut Lines<'_>) -> Option<PartialSet> {
    lines.skip();
    let mut draft = PartialSet::of_type(lines.peek()?.strip_prefix("Type:")?.trim());
    let mut stated: Option<usize> = None;
    loop {
        lines.skip();
        match lines.peek().and_then(|line| line.split_once(':')) {
            Some(("Header", options)) => draft.header(options.split_whitespace()),
            Some(("Number of entries", count)) => stated = count.trim().parse().ok(),
            Some(("Revision" | "Size in memory" | "References", _)) => {}
            Some(("Members", _)) => break,
            _ => return Some(PartialSet { defect: Some("is listed without its members".into()), ..draft }),
        }
    }
    lines.skip();
    while stated != Some(draft.count)
        && let Some(line) = lines.peek()
    {
        // Old versions state no count, and the list ends with the first line that is no member.
        let member = line.split_whitespace().next().unwrap_or_default();
        if starts_set(line) || (!draft.dimensions.is_empty() && draft.key(member, false).is_none()) {
            if line.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
                draft.defect =
                    Some(format!("has the member {}, which podpath does not understand", excerpt(line)));
            }
            break;
        }
        draft.add(line.split_whitespace());
        lines.skip();
    }
    // The count includes members that have expired, and is taken before they are listed.
    let has_more =
        |line: &str| line.split_whitespace().next().is_some_and(|member| draft.key(member, false).is_some());
    if stated.is_some_and(|stated| stated != draft.count) || lines.peek().is_some_and(has_more) {
        draft.defect.get_or_insert_with(|| "does not have as many members as it says".into());
    }
    Some(draft)
}

impl PartialSet {
    fn of_type(kind: &str) -> Self {
        let dimension = |word| match word {
            "ip" | "net" => Some(Dimension::Address),
            "port" if kind.starts_with("bitmap:") => Some(Dimension::Port),
            "port" => Some(Dimension::ProtoPort),
            "mark" => Some(Dimension::Mark),
            "iface" => Some(Dimension::Device),
            "mac" => Some(Dimension::Mac),
            _ => None,
        };
        match kind
            .split_once(':')
            .and_then(|(_, parts)| parts.split(',').map(dimension).collect::<Option<Vec<_>>>())
        {
            Some(dimensions) => Self {
                ipv6: dimensions.contains(&Dimension::Address).then_some(false),
                dimensions,
                ..Self::default()
            },
            None if kind == "list:set" => Self::default(),
            None => Self {
                defect: Some(format!("has the type {}, which podpath does not know", excerpt(kind))),
                ..Self::default()
            },
        }
    }

    fn header<'a>(&mut self, mut words: impl Iterator<Item = &'a str>) {
        while let Some(word) = words.next() {
            match word {
                "family" => self.ipv6 = words.next().map(|family| family == "inet6"),
                "netmask" => self.netmask = words.next().and_then(|length| length.parse().ok()),
                "markmask" if words.next() == Some("0xffffffff") => {}
                "markmask" | "bitmask" => {
                    self.defect = Some(format!("has a {word}, which podpath does not apply"))
                }
                _ => {}
            }
        }
    }

    fn add<'a>(&mut self, mut words: impl Iterator<Item = &'a str>) {
        let member = words.next().unwrap_or_default();
        let flags: SmallVec<[&str; 8]> = words.collect();
        // A comment is quoted, so that no word of it is the last.
        let has = |flag: &str| {
            flags.iter().take_while(|word| **word != "comment").chain(flags.last()).any(|word| *word == flag)
        };
        self.count += 1;
        if self.dimensions.is_empty() {
            return self.union.push(member.to_owned());
        }
        match self.key(member, has("wildcard")) {
            Some(key) => self
                .elements
                .push(Element { key, data: if has("nomatch") { Data::Exception } else { Data::Member } }),
            None => {
                self.defect =
                    Some(format!("has the member {}, which podpath does not understand", excerpt(member)))
            }
        }
    }

    fn key(&self, member: &str, wildcard: bool) -> Option<SmallVec<[Span; 1]>> {
        let mut parts = member.split(',');
        let part = |dimension: &Dimension| match (dimension, parts.next()) {
            (Dimension::Mac, None) => Some(Span::ALL),
            (_, None) => None,
            (Dimension::Address, Some(word)) => {
                let span = values::addresses(word)?;
                let bits = if self.ipv6 == Some(true) { 128 } else { 32 };
                self.netmask
                    .filter(|_| span.width() == 0)
                    .map_or(Some(span), |length| values::prefix(span.low, length, bits))
            }
            (Dimension::ProtoPort, Some(word)) => proto_port(word),
            (Dimension::Port, Some(word)) => values::range(word, '-', values::port),
            (Dimension::Mark, Some(word)) => number(word).map(Span::one),
            (Dimension::Device, Some(name)) if name.starts_with("physdev:") => None,
            (Dimension::Device, Some(name)) if wildcard => Some(Span::names_from(name)),
            (Dimension::Device, Some(name)) => Some(Span::one(name_value(name))),
            (Dimension::Mac, Some(word)) => {
                u64::from_str_radix(&word.replace(':', ""), 16).ok().map(Span::one)
            }
        };
        let key = self.dimensions.iter().map(part).collect::<Option<SmallVec<_>>>()?;
        (!key.is_empty() && parts.next().is_none()).then_some(key)
    }

    fn finish(self, name: &str) -> IpSet {
        let unknown = self
            .defect
            .map(|defect| format!("the set {name} {defect}: save the whole output of `ipset save`"));
        IpSet {
            ipv6: self.ipv6,
            dimensions: self.dimensions,
            members: Set::new(self.elements, unknown),
            union: self.union,
        }
    }
}

fn proto_port(word: &str) -> Option<Span> {
    let (proto, ports) = word.split_once(':').unwrap_or(("tcp", word));
    let proto = number_or(PROTOCOLS, proto)?;
    let icmp = |names| match ports.split_once('/') {
        Some((kind, code)) => Some(number(kind)? << 8 | number(code)?),
        None => values::named(names, ports).map(|kind| kind << 8),
    };
    let span = match proto {
        1 => Span::one(icmp(ICMP_TYPES)?),
        58 => Span::one(icmp(ICMPV6_TYPES)?),
        _ => values::range(ports, '-', values::port)?,
    };
    Some(Span::new(proto << 16 | span.low, proto << 16 | span.high))
}
