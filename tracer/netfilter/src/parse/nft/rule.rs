//! One nft rule, statement by statement. From a statement that is not understood on, the rule may do anything.

use super::elements::{Yields, verdict};
use super::kind::Kind;
use super::scan::{Item, Tokens, next_item, one_line, unquoted};
use crate::bits::Span;
use crate::model::ChainId;
use crate::op::{Field, Match, NatTo, Op, Side, Verdict};
use crate::parse::lines::{Lines, excerpt};
use crate::parse::values;
use crate::{RejectWith, Rule, Table};

/// The kernel allows no deeper jumps.
const MAX_BLOCK_DEPTH: usize = 16;

/// What a rule tells about its table.
#[derive(Default)]
pub struct TableFacts {
    /// The sets that rules add to or delete from.
    pub written_sets: Vec<String>,
    /// A rule has a part that only iptables can show.
    pub hides_matches: bool,
    /// The selectors whose match may not be what its words say.
    pub inexact: Vec<&'static str>,
    /// The chain that is being read, and then each `jump { }` that the rule is in.
    pub chains: Vec<ChainId>,
}

pub(super) struct Reader<'a, 't> {
    pub tokens: Tokens<'a>,
    pub table: &'t mut Table,
    pub ops: Vec<Op>,
    pub operators: usize,
    pub facts: &'t mut TableFacts,
    /// The count, and how many operations stand before it.
    counter: Option<(u64, usize)>,
}

pub fn rule(text: &str, table: &mut Table, facts: &mut TableFacts) -> Rule {
    // The comment comes last, and is of use also where a statement before it is not understood.
    let (statements, comment) = match text.strip_suffix('"').and_then(|text| text.rsplit_once("comment \"")) {
        Some((statements, comment)) if !comment.contains('"') => (statements, Some(comment)),
        _ => (text, None),
    };
    let mut reader = Reader {
        tokens: Tokens::new(statements),
        table,
        ops: Vec::new(),
        operators: 0,
        facts,
        counter: None,
    };
    while !reader.tokens.rest.is_empty() {
        let (start, before) = (reader.tokens, reader.ops.len());
        if reader.statement().is_none() {
            reader.ops.truncate(before);
            reader.ops.push(Op::Opaque(
                format!("podpath does not understand {}", excerpt(start.rest.trim_end())).into(),
            ));
            break;
        }
    }
    // A counter with a match after it counts more than the rule acts on.
    let counts_all =
        |&(_, before): &(u64, usize)| !reader.ops.iter().skip(before).any(|op| matches!(op, Op::Match(_)));
    let counter = reader.counter.filter(counts_all).map(|(packets, _)| packets);
    Rule {
        text: one_line(text),
        comments: comment.map(str::to_owned).into_iter().collect(),
        counter,
        ops: reader.ops.into(),
    }
}

impl Reader<'_, '_> {
    /// The rules in braces after `jump` or `goto`, as a chain of their own.
    fn block(&mut self) -> Option<ChainId> {
        let &outer = self.facts.chains.last().filter(|_| self.facts.chains.len() <= MAX_BLOCK_DEPTH)?;
        let (mut lines, index) = (Lines::new(self.tokens.braces()?, ""), self.table[outer].rules.len());
        let name = format!("{} {{{}}}", self.table[outer].name, index + 1);
        let id = self.table.chain_id(&name);
        self.table[outer].reaches_outside = true;
        (self.table[id].declared, self.table[id].within) = (true, Some((outer, index)));
        self.facts.chains.push(id);
        while let Item::Statement(text, _) = next_item(&mut lines, false) {
            if !text.is_empty() {
                let inner = rule(text, self.table, self.facts);
                self.table[id].rules.push(inner);
            }
        }
        self.facts.chains.pop()
    }

    fn statement(&mut self) -> Option<()> {
        let start = self.tokens;
        let unknown = |why: &'static str| Op::Match(Match::Unknown(why.into()));
        let op = match self.tokens.take()? {
            "jump" if self.tokens.peek() == "{" => Op::Verdict(Verdict::Jump(self.block()?)),
            "goto" if self.tokens.peek() == "{" => Op::Verdict(Verdict::Goto(self.block()?)),
            "accept" | "drop" | "continue" | "return" | "jump" | "goto" => {
                self.tokens = start;
                Op::Verdict(verdict(&mut self.tokens, self.table)?)
            }
            "counter" => return self.counter(),
            "log" => return self.log(),
            "comment" => return self.tokens.take().map(drop),
            "last" => return self.options(&["used"]),
            "flow" => return (0..2).try_for_each(|_| self.tokens.take().map(drop)),
            "notrack" => Op::Notrack,
            "reject" => self.reject()?,
            "limit" => self.amount().map(|()| unknown("it depends on the rate of packets"))?,
            "quota" => self.amount().map(|()| unknown("it depends on how much has been sent"))?,
            "meter" => {
                while self.tokens.braces().is_none() {
                    self.tokens.take()?;
                }
                unknown("it depends on the packets seen before")
            }
            "add" | "update" | "delete" => {
                self.facts.written_sets.push(self.tokens.take()?.strip_prefix('@')?.to_owned());
                let inner = self.tokens.braces()?;
                if !["limit", "count", "quota"]
                    .iter()
                    .any(|word| inner.split_whitespace().any(|each| each == *word))
                {
                    return Some(());
                }
                unknown("it depends on the packets seen before")
            }
            "dnat" => self.nat(Side::Destination)?,
            "snat" => self.nat(Side::Source)?,
            "masquerade" => self.own_address(Side::Source)?,
            "redirect" => self.own_address(Side::Destination)?,
            "queue" => self.ending_rule(Op::Queue),
            "tproxy" | "synproxy" => self.ending_rule(Op::Opaque("a proxy takes the packet".into())),
            "xt" => {
                self.facts.hides_matches = true;
                let (kind, name) = (self.tokens.take()?, unquoted(self.tokens.take()?));
                let what = if name == "unnamed" {
                    format!("a {kind}")
                } else {
                    format!("the {kind} {}", excerpt(name))
                };
                let why = format!("nft hides {what}: run `iptables-save`");
                match (kind, name) {
                    ("match", "comment") => return Some(()),
                    ("match", _) => Op::Match(Match::Unknown(why.into())),
                    _ => Op::Opaque(why.into()),
                }
            }
            _ => {
                self.tokens = start;
                return self.selector_statement();
            }
        };
        self.ops.push(op);
        Some(())
    }

    /// Skips the rest of the rule, which holds only this statement's options.
    fn ending_rule(&mut self, op: Op) -> Op {
        self.tokens = Tokens::new("");
        op
    }

    /// Skips any of these words, each with its argument.
    fn options(&mut self, names: &[&str]) -> Option<()> {
        while self.tokens.eat_any(names).is_some() {
            self.tokens.take()?;
        }
        Some(())
    }

    fn counter(&mut self) -> Option<()> {
        if self.tokens.eat("packets") {
            self.counter = Some((self.tokens.take()?.parse().ok()?, self.ops.len()));
        }
        self.options(&["bytes", "name"])
    }

    fn log(&mut self) -> Option<()> {
        loop {
            self.options(&["prefix", "level", "group", "snaplen", "queue-threshold"])?;
            if !self.tokens.eat("flags") {
                return Some(());
            }
            self.tokens.eat_any(&["tcp", "ip"]);
            self.tokens.take()?;
            while self.tokens.eat(",") {
                self.tokens.take()?;
            }
        }
    }

    /// The rest of a limit or a quota.
    fn amount(&mut self) -> Option<()> {
        self.options(&["name"])?;
        let is_part = |word: &str| {
            matches!(word, "rate" | "over" | "until" | "burst" | "used" | "packets")
                || word.starts_with(|c: char| c.is_ascii_digit())
                || word.split('/').next().is_some_and(|unit| unit.ends_with("bytes"))
        };
        while is_part(self.tokens.peek()) {
            self.tokens.take();
        }
        Some(())
    }

    fn reject(&mut self) -> Option<Op> {
        if !self.tokens.eat("with") {
            return Some(Op::Verdict(Verdict::Reject(RejectWith::PortUnreachable)));
        }
        let protocol = self.tokens.take()?;
        self.tokens.eat("type");
        // nft leaves out the matches that the kind of answer implies.
        let implied = match protocol {
            "tcp" => Some(Match::equals(Field::Proto, 6u8)),
            "icmp" => Some(Match::equals(Field::IpVersion, 4u8)),
            "icmpv6" => Some(Match::equals(Field::IpVersion, 6u8)),
            _ => None,
        };
        self.ops.extend(implied.map(Op::Match));
        Some(Op::Verdict(Verdict::Reject(match self.tokens.take()? {
            "reset" => RejectWith::TcpReset,
            "port-unreachable" => RejectWith::PortUnreachable,
            "host-unreachable" | "addr-unreachable" => RejectWith::HostUnreachable,
            "net-unreachable" | "no-route" => RejectWith::NetUnreachable,
            word if word.ends_with("-prohibited") => RejectWith::Prohibited,
            _ => RejectWith::OtherIcmp,
        })))
    }

    fn nat(&mut self, side: Side) -> Option<Op> {
        if let Some(version) = self.tokens.eat_any(&["ip", "ip6"]) {
            self.ops.push(Op::Match(Match::equals(Field::IpVersion, if version == "ip" { 4u8 } else { 6 })));
        }
        let keeps_host_part = self.tokens.eat("prefix");
        while self.tokens.eat_any(&["addr", ".", "port", "interval"]).is_some() {}
        self.tokens.expect("to")?;
        let to = if let Some((address, port)) = values::translation(self.tokens.peek()) {
            self.tokens.take();
            let port = port.or(self.random_port().filter(|_| side == Side::Source));
            if keeps_host_part { NatTo::Prefix(address?) } else { NatTo::Fixed { address, port } }
        } else {
            let key = self.key().filter(|_| !keeps_host_part)?;
            self.tokens.expect("map")?;
            let first_data = self.tokens.rest.split_once(" : ").map(|(_, data)| Tokens::new(data));
            let has_port = first_data.is_some_and(|mut data| data.take().is_some() && data.eat("."));
            let kinds = if has_port { vec![Kind::Address, Kind::Port] } else { vec![Kind::Address] };
            let map = self.lookup(&key, Yields::Values(kinds))?;
            let port = self.ports()?.or(self.random_port().filter(|_| side == Side::Source));
            NatTo::Mapped { key: key.parts.into(), map, port }
        };
        self.tokens.rest.is_empty().then(|| Op::Nat(to.into()))
    }

    fn own_address(&mut self, side: Side) -> Option<Op> {
        self.tokens.eat("to");
        let port = self.ports()?.or(self.random_port().filter(|_| side == Side::Source));
        self.tokens.rest.is_empty().then(|| Op::Nat(NatTo::Own { port }.into()))
    }

    /// `:PORTS`, if that comes next.
    fn ports(&mut self) -> Option<Option<Span>> {
        let Some(ports) = self.tokens.peek().strip_prefix(':') else { return Some(None) };
        self.tokens.take();
        values::range(ports, '-', values::port).map(Some)
    }

    /// Skips the flags of a NAT statement.
    fn random_port(&mut self) -> Option<Span> {
        let mut random = false;
        while let Some(flag) = self.tokens.eat_any(&["random", "fully-random", "persistent", ","]) {
            random |= flag.ends_with("random");
        }
        random.then_some(Span::PORTS)
    }
}
