//! One table as `nft list ruleset` prints it, with or without handles, counters and names for numbers.

mod elements;
pub(super) mod json;
mod kind;
mod matches;
mod rule;
mod scan;
mod selector;

use self::elements::Shape;
use self::rule::TableFacts;
use self::scan::{Item, Tokens, next_item, one_line, unquoted};
use super::lines::{Lines, excerpt, is_noise};
use crate::model::{Base, ChainId};
use crate::reuse::Earlier;
use crate::set::Set;
use crate::{Backend, Family, HookPoint, Rule, Table};

pub struct NftTable {
    pub table: Table,
    /// It is iptables-nft's, and nft shows it only in part.
    pub is_view: bool,
    /// Why it may be incomplete, as a clause.
    pub defect: Option<String>,
}

/// The family and the name in nft's warning about a table of iptables-nft.
pub fn managed_table(line: &str) -> Option<&str> {
    Some(line.strip_prefix("# Warning: table ")?.split_once(" is managed by iptables-nft")?.0)
}

/// The family and the name, if the line is one of `nft list tables`.
pub fn listed_table(line: &str) -> Option<(Family, &str)> {
    let (family, name) = line.strip_prefix("table ")?.split_once(' ')?;
    Some((family_named(family)?, unquoted(name))).filter(|_| !name.contains([' ', '{']))
}

fn family_named(name: &str) -> Option<Family> {
    let families = [Family::Ip, Family::Ip6, Family::Inet, Family::Bridge, Family::Netdev, Family::Arp];
    families.into_iter().find(|known| known.to_string() == name)
}

/// Whether a line outside any table belongs in one, or brings in rules from elsewhere.
pub fn is_outside_table(line: &str) -> bool {
    let opens = line.contains('{') && ["chain ", "set ", "map "].iter().any(|start| line.starts_with(start));
    // A table's opening line that was cut short.
    let mut words = line.split(' ');
    let is_stump = words.next() == Some("table")
        && words
            .next()
            .is_none_or(|start| ["ip6", "inet", "netdev"].iter().any(|family| family.starts_with(start)));
    opens
        || is_stump
        || ["add rule ", "insert rule ", "add element ", "include \"", "type filter hook "]
            .iter()
            .any(|start| line.starts_with(start))
}

/// The family and the name, if the line opens a table.
fn opening(line: &str) -> Option<(Family, &str)> {
    const MAX_HEAD: usize = 300;
    let rest = line.strip_prefix("table ")?;
    let head = rest.get(..rest.bytes().take(MAX_HEAD).position(|byte| byte == b'{')?)?;
    let (family, name) = head.trim().split_once(' ').unwrap_or(("ip", head));
    Some((family_named(family)?, unquoted(name.trim())))
}

/// `None`, with nothing read, where no table starts at the next line.
pub(super) fn read_table(
    lines: &mut Lines<'_>,
    managed: &[&str],
    earlier: Option<Earlier<'_>>,
) -> Option<NftTable> {
    let (family, name) = opening(lines.peek()?)?;
    next_item(lines, true);
    // Only its rules tell whether a table hides iptables' matches.
    let earlier = earlier.filter(|it| it.backend == Backend::Nftables && !may_be_of_iptables(family, name));
    let earlier = earlier.and_then(|it| it.table(Some(family), name));
    let mut reader = TableReader {
        table: earlier.map_or_else(|| Table::new(Backend::Nftables, family, name), Table::numbered_as),
        earlier,
        facts: TableFacts::default(),
        defect: None,
    };
    if reader.body(lines).is_none() {
        reader.defect = Some(format!("the table {family} {name} in {} is cut short", lines.origin));
    }
    let TableReader { mut table, facts, defect, .. } = reader;
    table.settle(earlier);
    for name in &facts.written_sets {
        let id = table.set_id(name);
        table[id].unknown = Some(format!("rules change the set {name} as packets pass"));
    }
    let is_view = facts.hides_matches || managed.contains(&format!("{family} {name}").as_str());
    Some(NftTable {
        table,
        is_view,
        defect: defect.map(|defect| format!("{defect}: save the whole output of `nft list ruleset`")),
    })
}

pub(super) fn lone_rule(table: &mut Table, text: &str) -> Rule {
    rule::rule(text, table, &mut TableFacts::default())
}

/// nft's words for some matches of iptables are not exact. These are the signs of one, each with the selectors that
/// then can't be trusted.
const INEXACT: [(&[&str], &[&str]); 5] = [
    (&["ct status", "ct original", "ct reply"], &["ct state", "ct status", "ct original", "ct reply"]),
    (&["unicast", "multicast", "anycast"], &["fib "]),
    (&["ip protocol icmp"], &["ip protocol"]),
    (&[" sport . "], &["tcp sport .", "udp sport .", "sctp sport ."]),
    (&["set ct mark xor"], &["ct mark"]),
];

/// Makes those matches go either way, if the table looks like one of iptables-nft. nft does not always say so.
pub fn doubt_inexact(view: &mut Table) {
    if !may_be_of_iptables(view.family, &view.name) || !view.has_only_iptables_chains() {
        return;
    }
    for id in (0..view.chains.len()).map(ChainId) {
        for place in 0..view[id].rules.len() {
            let text = view[id].rules[place].text.clone();
            let shown = INEXACT.iter().filter(|(signs, _)| signs.iter().any(|sign| text.contains(sign)));
            let inexact: Vec<&str> = shown.flat_map(|(_, selectors)| *selectors).copied().collect();
            if !inexact.is_empty() {
                view[id].rules[place] =
                    rule::rule(&text, view, &mut TableFacts { inexact, ..TableFacts::default() });
            }
        }
    }
}

fn may_be_of_iptables(family: Family, name: &str) -> bool {
    matches!(name, "filter" | "nat" | "mangle" | "raw" | "security") && family != Family::Inet
}

/// Older versions of nft show a match or target of iptables that they can't translate, and all that follows it, as a
/// comment. This is such a rule as newer versions print it.
fn with_hidden_parts(text: &str, remark: &str) -> Option<String> {
    const COUNTER: &str = "counter packets ";
    if remark.starts_with("handle ") {
        return None;
    }
    let Some(at) = remark.rfind(COUNTER) else {
        return text.contains(COUNTER).then(|| format!("{text} xt target unnamed"));
    };
    let (matches, ending) = remark.split_at(at);
    let only_comments = matches.split_whitespace().all(|word| matches!(word, "#" | "xt_comment"));
    let ending = match ending.split_once('#') {
        Some((ending, target)) if !target.starts_with(" handle ") => format!("{ending}xt target unnamed"),
        Some((ending, _)) => ending.to_owned(),
        None => ending.to_owned(),
    };
    Some(
        format!("{text} xt match {} {ending}", if only_comments { "comment" } else { "unnamed" })
            .trim()
            .to_owned(),
    )
}

struct TableReader<'e> {
    table: Table,
    earlier: Option<&'e Table>,
    facts: TableFacts,
    defect: Option<String>,
}

/// The next item of a block. `None` where the dump ends within it, or another begins.
fn within<'a>(lines: &mut Lines<'a>, blocks: bool) -> Option<Item<'a>> {
    while lines.peek().is_some_and(is_noise) {
        lines.skip();
    }
    if lines.peek().is_some_and(|line| opening(line).is_some() || line.starts_with('*')) {
        return None;
    }
    Some(next_item(lines, blocks)).filter(|item| *item != Item::End)
}

impl TableReader<'_> {
    fn body(&mut self, lines: &mut Lines<'_>) -> Option<()> {
        loop {
            match within(lines, true)? {
                Item::Open(head) => {
                    match head.split_once(' ').map(|(kind, name)| (kind, unquoted(name.trim()))) {
                        Some(("chain", name)) => self.chain(lines, name)?,
                        Some(("set" | "map", name)) => self.set(lines, name)?,
                        // A named counter, limit, helper or flowtable.
                        _ => while within(lines, false)? != Item::Close {},
                    }
                }
                Item::Statement(text, _) => match text.split_whitespace().next() {
                    Some("flags") => {
                        (self.table.dormant, self.table.owned) =
                            (text.contains("dormant"), text.contains("owner"))
                    }
                    None | Some("comment" | "define") => {}
                    Some(_) => self.note_defect(lines, text),
                },
                Item::Close | Item::End => return Some(()),
            }
        }
    }

    fn note_defect(&mut self, lines: &Lines<'_>, text: &str) {
        self.defect.get_or_insert_with(|| {
            format!("podpath does not understand {} before {}", excerpt(text), lines.here())
        });
    }

    fn chain(&mut self, lines: &mut Lines<'_>, name: &str) -> Option<()> {
        let id = self.table.chain_id(name);
        self.table[id].declared = true;
        self.facts.chains = vec![id];
        while let Item::Statement(text, remark) = within(lines, false)? {
            if may_be_of_iptables(self.table.family, &self.table.name)
                && let Some(whole) = remark.and_then(|remark| with_hidden_parts(text, remark))
            {
                let rule = rule::rule(&whole, &mut self.table, &mut self.facts);
                self.table[id].rules.push(rule);
                continue;
            }
            let mut tokens = Tokens::new(text);
            let line = lines.number;
            match (tokens.take(), &mut self.table[id]) {
                (None, _) => {}
                (Some("type"), chain) => match base(tokens) {
                    Some(base) => {
                        chain.base =
                            Some(Box::new(Base { text: format!("{};", one_line(text)), line, ..base }))
                    }
                    None => self.note_defect(lines, text),
                },
                (Some("policy"), chain) => match (&mut chain.base, tokens.rest) {
                    (Some(base), policy @ ("accept" | "drop")) => {
                        base.drops = policy == "drop";
                        base.text = format!("{} {text};", base.text);
                    }
                    _ => self.note_defect(lines, text),
                },
                (Some(json::NO_DEVICES), _) => {
                    self.defect = Some(format!("nft's JSON does not name the devices of the chain {name}"));
                }
                (Some("flags"), _) => {}
                (Some("comment"), chain) if chain.rules.is_empty() => {}
                (Some("..." | "…" | "chain" | "include"), _) => self.note_defect(lines, text),
                _ => self.add_rule(id, text, lines),
            }
        }
        Some(())
    }

    /// At a chain's first rule, goes past the others too if all are as they were.
    fn add_rule<'a>(&mut self, id: ChainId, text: &'a str, lines: &mut Lines<'a>) {
        let (mut first, mut ahead) = (Some(text), *lines);
        let comes_next = |rule: &Rule| {
            let next = first.take().or_else(|| match within(&mut ahead, false)? {
                Item::Statement(text, _) => Some(text),
                _ => None,
            });
            next.is_some_and(|text| text == rule.text || one_line(text) == rule.text)
        };
        if self.earlier.is_some_and(|earlier| self.table.reuse_rules(id, earlier, comes_next)) {
            *lines = ahead;
            return;
        }
        let written_before = self.facts.written_sets.len();
        let rule = rule::rule(text, &mut self.table, &mut self.facts);
        self.table[id].rules.push(rule);
        self.table[id].reaches_outside |= self.facts.written_sets.len() > written_before;
    }

    fn set(&mut self, lines: &mut Lines<'_>, name: &str) -> Option<()> {
        let (mut shape, mut elements) = (None, "");
        while let Item::Statement(text, _) = within(lines, false)? {
            let mut tokens = Tokens::new(text);
            match tokens.peek() {
                "type" | "typeof" => shape = Shape::parse(tokens),
                "elements" => {
                    tokens.take();
                    tokens.eat("=");
                    elements =
                        tokens.rest.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
                }
                "..." | "…" => self.note_defect(lines, text),
                _ => {}
            }
        }
        let id = self.table.set_id(name);
        self.table[id] = match shape {
            Some(shape) => shape.set(elements, &mut self.table),
            None if elements.is_empty() => Set::default(),
            None => {
                Set::new(Vec::new(), Some(format!("podpath does not understand the type of the set {name}")))
            }
        };
        Some(())
    }
}

/// What follows `type`.
fn base(mut tokens: Tokens<'_>) -> Option<Base> {
    let nat = tokens.take()? == "nat";
    tokens.expect("hook")?;
    let hook = HookPoint::named(tokens.take()?)?;
    let mut devices = Vec::new();
    while !tokens.eat("priority") {
        let token = tokens.take()?;
        if !matches!(token, "device" | "devices" | "=" | "{" | "," | "}") {
            devices.push(unquoted(token).to_owned());
        }
    }
    let start: i32 = match tokens.take()? {
        "raw" => -300,
        "mangle" => -150,
        "dstnat" => -100,
        "filter" => 0,
        "security" => 50,
        "srcnat" | "out" => 100,
        number => number.parse().ok()?,
    };
    let offset = tokens.rest.replace(' ', "");
    let priority = start.checked_add(if offset.is_empty() { 0 } else { offset.parse().ok()? })?;
    Some(Base { hook, priority, nat, devices, drops: false, text: String::new(), counter: None, line: 0 })
}
