//! One table as `iptables-save`, `iptables -S` or `iptables -nvL` prints it. Rules are read without knowing the IP
//! version or the backend, which the whole run settles later.

mod conntrack;
mod matches;
mod options;
mod output;
mod rule;
mod run;
mod targets;
pub(super) mod verbose;

pub use self::output::IptablesOutput;
pub use self::run::Run;
use super::lines::{Lines, excerpt, is_noise};
use super::prompt::Prompt;
use crate::model::Base;
use crate::reuse::Earlier;
use crate::{Backend, Family, HookPoint, Rule, Table};

const TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

pub struct Listing {
    pub table: Table,
    /// What its addresses and ICMP words say.
    pub ipv6: Option<bool>,
    /// Why it may be incomplete, as a clause.
    pub defect: Option<String>,
    /// It is from `iptables -S` or `-L`, which show one table and mark no end.
    pub alone: bool,
    /// The ipsets that its rules add to or delete from.
    pub written_sets: Vec<String>,
}

pub fn starts_table(line: &str) -> bool {
    let rule = without_counters(line).1;
    saved_table(line).is_some() || ["-P ", "-N ", "-A "].iter().any(|start| rule.starts_with(start))
}

fn saved_table(line: &str) -> Option<&str> {
    line.strip_prefix('*').filter(|name| TABLES.contains(name))
}

/// `lines` is at a line that starts a table.
pub(super) fn read_table(lines: &mut Lines<'_>, run: &Run, earlier: Option<Earlier<'_>>) -> Listing {
    let table = Table::new(Backend::IptablesNft, Family::Ip, "");
    let mut listing = Listing { table, ipv6: None, defect: None, alone: false, written_sets: Vec::new() };
    match lines.peek().and_then(saved_table) {
        Some(name) => {
            let earlier = earlier.filter(|it| it.backend != Backend::Nftables);
            listing.read_saved(lines, name, earlier.and_then(|it| it.table(None, name)));
        }
        None => listing.read_listed(lines, run.prompted_table.as_deref()),
    }
    listing
}

/// `lines` is where the output of `iptables -nvL` starts.
pub(super) fn read_verbose(lines: &mut Lines<'_>, run: &Run) -> Listing {
    let list = verbose::read(lines, run.prompted_table.as_deref());
    let listing = read_table(&mut Lines::new(&list.saved, lines.origin), run, None);
    Listing { ipv6: list.ipv6, alone: true, ..listing }
}

pub(super) fn lone_rule(table: &mut Table, chain: &str, text: &str) -> Option<Rule> {
    let taken = std::mem::replace(table, Table::new(table.backend, table.family, ""));
    let mut listing =
        Listing { table: taken, ipv6: None, defect: None, alone: false, written_sets: Vec::new() };
    let is_added = rule::add(&mut listing, &format!("-A {chain} {text}"), None);
    *table = listing.table;
    let id = table.chain_id(chain);
    is_added.then(|| table[id].rules.pop())?
}

impl Listing {
    fn read_saved(&mut self, lines: &mut Lines<'_>, name: &str, earlier: Option<&Table>) {
        const ADVICE: &str = "save the whole output of `iptables-save`";
        if let Some(earlier) = earlier {
            self.table = Table::numbered_as(earlier);
        }
        self.table.name = name.to_owned();
        lines.skip();
        loop {
            let Some(line) = lines.peek().filter(|line| saved_table(line).is_none()) else {
                self.defect = Some(format!(
                    "the table {name} in {} is cut short, with no COMMIT: {ADVICE}",
                    lines.origin
                ));
                break;
            };
            if line == "COMMIT" {
                lines.skip();
                break;
            }
            if earlier.is_some_and(|earlier| self.reuse_chain(line, lines, earlier)) {
                continue;
            }
            if !(self.entry(line) || line.starts_with('#') || is_noise(line)) && self.defect.is_none() {
                self.defect =
                    Some(format!("{} is no whole rule ({}): {ADVICE}", lines.here(), excerpt(line)));
            }
            lines.skip();
        }
        // A file for iptables-restore may leave a built-in chain's line out, and its policy at the default.
        for chain in
            self.table.chains_mut(|it| it.declared && it.base.is_none() && built_in(&it.name).is_some())
        {
            chain.base = built_in(&chain.name).map(|hook| base(hook, "ACCEPT", None));
        }
        self.table.settle(earlier);
    }

    /// Goes past a chain's rules if they start at this line and are as they were.
    fn reuse_chain(&mut self, line: &str, lines: &mut Lines<'_>, earlier: &Table) -> bool {
        let name = without_counters(line).1.strip_prefix("-A ").and_then(|rule| rule.split(' ').next());
        let Some(&id) = name.and_then(|name| earlier.chain_ids.get(name)) else { return false };
        let mut ahead = *lines;
        let is_reused = self.table.reuse_rules(id, earlier, |rule| {
            let (counter, text) = without_counters(ahead.peek().unwrap_or_default());
            ahead.skip();
            text == rule.text && (counter == rule.counter || !rule.discards())
        });
        if is_reused {
            *lines = ahead;
        }
        is_reused
    }

    fn read_listed(&mut self, lines: &mut Lines<'_>, prompted: Option<&str>) {
        let start = lines.here();
        let mut hooks: Vec<HookPoint> = Vec::new();
        let mut past_policies = false;
        self.alone = true;
        while let Some(line) = lines.peek() {
            if let Some(hook) =
                line.strip_prefix("-P ").and_then(|rest| built_in(rest.split_whitespace().next()?))
            {
                let restarts = hook == HookPoint::Prerouting
                    || (hook == HookPoint::Input && hooks.contains(&HookPoint::Output));
                if past_policies || hooks.contains(&hook) || (restarts && !hooks.is_empty()) {
                    break;
                }
                hooks.push(hook);
            } else if starts_table(line) && saved_table(line).is_none() {
                past_policies = true;
            } else if is_noise(line) || is_note(line) {
                lines.skip();
                continue;
            } else {
                if matches!(line, "..." | "…" | "[...]") {
                    self.defect = Some(format!(
                        "{} leaves rules out: save the whole output of `iptables-save`",
                        lines.here()
                    ));
                }
                break;
            }
            if !self.entry(line) && self.defect.is_none() {
                self.defect = Some(format!(
                    "{} is no whole rule ({}): save the whole output of `iptables-save`",
                    lines.here(),
                    excerpt(line)
                ));
            }
            lines.skip();
        }
        self.table.name = table_with(&hooks, prompted).to_owned();
        if hooks.is_empty() {
            self.defect = Some(format!(
                "the rules from {start} on have no table or policies above them: save the whole output of `iptables-save`"
            ));
        }
        // Their writers never leave these empty, and the list itself has no mark at its end.
        let is_never_empty = |name: &str| {
            ["cali-tw-", "cali-fw-", "KUBE-SVC-", "KUBE-SEP-"].iter().any(|start| name.starts_with(start))
        };
        if let Some(chain) =
            self.table.chains().find(|chain| chain.rules.is_empty() && is_never_empty(&chain.name))
        {
            self.defect = Some(format!(
                "the list from {start} on is cut short, because {} has no rules: run `iptables-save`",
                chain.name
            ));
        }
    }

    /// Takes a chain's or a rule's line. False if it is neither.
    fn entry(&mut self, line: &str) -> bool {
        let (counter, line) = without_counters(line);
        if line.starts_with("-A ") {
            return rule::add(self, line, counter);
        }
        let declaration = [":", "-P ", "-N "].iter().find_map(|start| line.strip_prefix(start));
        let mut words = declaration.unwrap_or_default().split_whitespace();
        let Some(name) = words.next() else { return false };
        let (policy, hook) = (words.next().unwrap_or("-"), built_in(name));
        let counter = match words.next() {
            Some("-c") => words.next().and_then(|packets| packets.parse().ok()),
            counters => counters.and_then(|counters| without_counters(counters).0),
        };
        let base = match (policy, hook) {
            ("ACCEPT" | "DROP", Some(hook)) => Some(base(hook, policy, counter)),
            ("-", _) => None,
            _ => return false,
        };
        let id = self.table.chain_id(name);
        let chain = &mut self.table[id];
        (chain.declared, chain.base) = (true, base);
        true
    }

    /// Gives the table its place among the others.
    pub fn into_table(mut self, backend: Backend, ipv6: bool) -> Table {
        (self.table.backend, self.table.family) = (backend, Family::of(ipv6));
        let name = self.table.name.clone();
        for base in self.table.chains_mut(|it| it.base.is_some()).filter_map(|it| it.base.as_mut()) {
            base.nat = name == "nat";
            base.priority = match (name.as_str(), base.hook) {
                ("raw", _) => -300,
                ("mangle", _) => -150,
                ("nat", HookPoint::Prerouting | HookPoint::Output) => -100,
                ("nat", _) => 100,
                ("security", _) if backend == Backend::IptablesLegacy => 50,
                ("security", _) => 150,
                _ => 0,
            };
        }
        self.table
    }
}

/// A person's comment, as opposed to a tool's or a root shell's prompt.
fn is_note(line: &str) -> bool {
    line.starts_with('#') && !line.contains("tables") && Prompt::parse(line).is_none()
}

fn built_in(name: &str) -> Option<HookPoint> {
    let is_upper = name.bytes().all(|byte| byte.is_ascii_uppercase());
    HookPoint::named(name).filter(|hook| is_upper && !matches!(hook, HookPoint::Ingress | HookPoint::Egress))
}

fn base(hook: HookPoint, policy: &str, counter: Option<u64>) -> Box<Base> {
    let text = format!("-P {hook} {policy}");
    Box::new(Base {
        hook,
        priority: 0,
        nat: false,
        devices: Vec::new(),
        drops: policy == "DROP",
        text,
        counter,
        line: 0,
    })
}

/// `iptables -S` doesn't name its table, but each has its own built-in chains.
fn table_with<'a>(hooks: &[HookPoint], prompted: Option<&'a str>) -> &'a str {
    let has = |hook| hooks.contains(&hook);
    let at_the_edge = has(HookPoint::Prerouting) || has(HookPoint::Postrouting);
    match prompted.filter(|name| TABLES.contains(name)) {
        _ if hooks.len() == 5 => "mangle",
        Some(name) if hooks.len() < 2 || name == "security" && !at_the_edge => name,
        _ if has(HookPoint::Postrouting) => "nat",
        _ if has(HookPoint::Prerouting) => "raw",
        _ => "filter",
    }
}

/// Splits `[packets:bytes]` off the front.
fn without_counters(line: &str) -> (Option<u64>, &str) {
    let split = || {
        let (counters, rest) = line.strip_prefix('[')?.split_once(']')?;
        Some((Some(counters.split_once(':')?.0.parse().ok()?), rest.trim_start()))
    };
    split().unwrap_or((None, line))
}
