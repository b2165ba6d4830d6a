//! The statements that start with a selector: comparisons, set lookups, verdict maps and assignments.

use super::elements::{Shape, Yields, constants};
use super::kind::Kind;
use super::rule::Reader;
use super::selector::{Selector, selector};
use crate::bits::Span;
use crate::model::SetId;
use crate::op::{Expr, Field, Match, Op, Operator, Register};
use crate::parse::lines::excerpt;
use crate::parse::values::number;

/// Of operators and brackets in one rule: evaluation recurses into them.
const MAX_OPERATORS: usize = 64;

const INEXACT: &str = "nft shows this part of an iptables rule only roughly";

/// Setting these changes nothing that a match can see, or only what is unknown anyway.
const NO_EFFECT: [&str; 12] = [
    "priority",
    "nftrace",
    "secmark",
    "helper",
    "zone",
    "label",
    "event",
    "timeout",
    "expectation",
    "size",
    "checksum",
    "ecn",
];

/// Selectors joined by dots.
pub struct Key {
    pub parts: Vec<Expr>,
    pub kinds: Vec<Kind>,
}

impl Reader<'_, '_> {
    pub(super) fn selector_statement(&mut self) -> Option<()> {
        let (start, before) = (self.tokens, self.ops.len());
        let key = self.key()?;
        let subject = self.tokens.since(start);
        if self.tokens.eat("set") {
            // Without an entry, setting something of conntrack's does nothing, and the rule goes on.
            if subject.starts_with("ct ") {
                self.ops.truncate(before);
            }
            return self.assignment(subject, key);
        }
        if self.tokens.eat("vmap") {
            let map = self.lookup(&key, Yields::Verdict)?;
            self.ops.push(Op::VerdictMap(key.parts.into(), map));
            return Some(());
        }
        let unread = |reader: &Self| {
            Match::Unknown(
                format!("podpath does not understand {}", excerpt(reader.tokens.since(start))).into(),
            )
        };
        let test = self.comparison(key)?.unwrap_or_else(|| unread(self));
        if self.is_inexact(subject) {
            self.ops.truncate(before);
            self.ops.push(Op::Match(Match::Unknown(INEXACT.into())));
        } else {
            self.ops.push(Op::Match(test));
        }
        Some(())
    }

    fn is_inexact(&self, subject: &str) -> bool {
        self.facts.inexact.iter().any(|selector| subject.starts_with(selector))
    }

    pub(super) fn key(&mut self) -> Option<Key> {
        let mut key = Key { parts: Vec::new(), kinds: Vec::new() };
        while key.parts.is_empty() || self.tokens.eat(".") {
            let (value, kind) = self.expression(None, 0)?;
            key.parts.push(value);
            key.kinds.push(kind);
        }
        Some(key)
    }

    /// Operators bind as in C: `level` 0 is `|`, 1 `^`, 2 `&` and 3 a shift. With `kind`, it may be a constant.
    fn expression(&mut self, kind: Option<Kind>, level: usize) -> Option<(Expr, Kind)> {
        const LEVELS: [(Operator, [&str; 2]); 3] =
            [(Operator::Or, ["|", "or"]), (Operator::Xor, ["^", "xor"]), (Operator::And, ["&", "and"])];
        let Some((operator, words)) = LEVELS.get(level) else {
            let (mut value, kind) = self.operand(kind)?;
            while let Some(shift) = self.tokens.eat_any(&["<<", ">>", "lshift", "rshift"]) {
                self.count_operator()?;
                let count = i8::try_from(number(self.tokens.take()?)?).ok()?;
                value = Expr::Shift(
                    Box::new(value),
                    if matches!(shift, "<<" | "lshift") { count } else { -count },
                );
            }
            return Some((value, kind));
        };
        let (mut value, kind) = self.expression(kind, level + 1)?;
        while self.tokens.eat_any(words).is_some() {
            self.count_operator()?;
            let (other, _) = self.expression(Some(kind), level + 1)?;
            // A constant that is not modelled must not mask a value that isn't either.
            value = if kind == Kind::Opaque { value } else { value.combine(*operator, other) };
        }
        Some((value, kind))
    }

    fn operand(&mut self, kind: Option<Kind>) -> Option<(Expr, Kind)> {
        if self.tokens.eat("(") {
            self.count_operator()?;
            let inner = self.expression(kind, 0)?;
            return self.tokens.expect(")").map(|()| inner);
        }
        let start = self.tokens;
        if let Some(Selector { value, kind, needs }) = selector(&mut self.tokens) {
            self.ops.extend(needs.into_iter().map(Op::Match));
            return Some((value, kind));
        }
        self.tokens = start;
        let kind = kind?;
        let one = kind.constant(&mut super::scan::Tokens::new(self.tokens.take()?))??;
        (one.width() == 0).then_some((Expr::Const(one.low), kind))
    }

    fn count_operator(&mut self) -> Option<()> {
        self.operators += 1;
        (self.operators <= MAX_OPERATORS).then_some(())
    }

    /// The outer `None`: no comparison follows. The inner: its constant is not understood.
    fn comparison(&mut self, key: Key) -> Option<Option<Match>> {
        let operator =
            self.tokens.eat_any(&["==", "!=", "<", ">", "<=", ">=", "!", "eq", "ne", "lt", "gt", "le", "ge"]);
        let negated = matches!(operator, Some("!=" | "ne"));
        if let Some(test) = self.short_list(&key) {
            return Some(Some(test.negated_if(negated)));
        }
        if self.tokens.peek().starts_with(['{', '@']) {
            let set = self.set(&key, Yields::Nothing)?;
            return Some(Some(Match::Member(key.parts.into(), set).negated_if(negated)));
        }
        let (&[kind], Some(value)) = (key.kinds.as_slice(), key.parts.last().cloned()) else {
            let spans = constants(&key.kinds, &mut self.tokens)?;
            let each = |spans: smallvec::SmallVec<_>| {
                key.parts.into_iter().zip(spans).map(|(part, span)| Match::within(part, span)).collect()
            };
            return Some(spans.map(|spans| Match::All(each(spans)).negated_if(negated)));
        };
        let start = self.tokens;
        let constant = kind.list(&mut self.tokens)?;
        let is_list = self.tokens.since(start).contains(',');
        let mask = if self.tokens.eat("/") { Some(kind.list(&mut self.tokens)?) } else { None };
        let (Some(span), None | Some(Some(_))) = (constant, mask) else { return Some(None) };
        let from = |low: u128| Match::within(value.clone(), Span::new(low, u128::MAX));
        let up_to = |high: u128| Match::within(value.clone(), Span::new(0u8, high));
        Some(Some(match (operator, mask.flatten()) {
            _ if kind == Kind::Opaque => Match::within(value, Span::one(0u8)),
            (_, Some(mask)) => Match::masked(value, mask.low, span.low).negated_if(negated),
            (Some("!"), _) => Match::masked(value, span.low, 0u8),
            (None, _) if matches!(kind, Kind::Flags(_)) => Match::any_bit(value, span.low),
            // What nft loads for this has differed between its versions.
            (Some(_), _) if is_list => return Some(None),
            (Some(">=" | "ge"), _) => from(span.low),
            (Some("<" | "lt"), _) => from(span.low).negated_if(true),
            (Some("<=" | "le"), _) => up_to(span.low),
            (Some(">" | "gt"), _) => up_to(span.low).negated_if(true),
            _ => Match::within(value, span).negated_if(negated),
        }))
    }

    /// A few constants in braces, as most rules have them. They take a fifth of a set's memory.
    fn short_list(&mut self, key: &Key) -> Option<Match> {
        const MAX_CONSTANTS: usize = 16;
        let (&[kind], [value]) = (key.kinds.as_slice(), key.parts.as_slice()) else { return None };
        let (mut tokens, mut spans) = (self.tokens, Vec::new());
        tokens.expect("{")?;
        while spans.is_empty() || (spans.len() < MAX_CONSTANTS && tokens.eat(",")) {
            spans.push(kind.constant(&mut tokens)??);
        }
        tokens.expect("}")?;
        self.tokens = tokens;
        Some(Match::Within(value.clone(), spans.into()))
    }

    /// A named or an anonymous set.
    fn set(&mut self, key: &Key, yields: Yields) -> Option<SetId> {
        if let Some(name) = self.tokens.peek().strip_prefix('@') {
            self.tokens.take();
            return Some(self.table.set_id(name));
        }
        let set = Shape { key: key.kinds.clone(), yields }.set(self.tokens.braces()?, self.table);
        Some(self.table.add_set(set))
    }

    /// A map, after the match that ends the rule where the key is not in it.
    pub(super) fn lookup(&mut self, key: &Key, yields: Yields) -> Option<SetId> {
        let map = self.set(key, yields)?;
        self.ops.push(Op::Match(Match::Member(key.parts.clone().into(), map)));
        Some(map)
    }

    fn assignment(&mut self, subject: &str, target: Key) -> Option<()> {
        let (&[kind], [place]) = (target.kinds.as_slice(), target.parts.as_slice()) else { return None };
        let value = self.assigned(kind)?;
        let value = if self.is_inexact(subject) { Expr::Unknown(INEXACT.into()) } else { value };
        let (register, value) = match place {
            Expr::Field(Field::Mark) => (Register::Mark, value),
            Expr::Field(Field::CtMark) => (Register::CtMark, value),
            Expr::Field(Field::Ttl) => (Register::Ttl, value),
            Expr::Field(Field::Address(side)) => (Register::Address(*side), value),
            Expr::Field(Field::Port(side)) => (Register::Port(*side), value),
            _ if subject.ends_with(" dscp") => {
                let ecn = Expr::from(Field::Tos).with(Operator::And, 3u8);
                (Register::Tos, ecn.combine(Operator::Or, Expr::Shift(Box::new(value), 2)))
            }
            _ => {
                return subject
                    .rsplit(' ')
                    .next()
                    .is_some_and(|last| NO_EFFECT.contains(&last))
                    .then_some(());
            }
        };
        self.ops.push(Op::Set(register, value));
        Some(())
    }

    fn assigned(&mut self, kind: Kind) -> Option<Expr> {
        let (start, before) = (self.tokens, self.ops.len());
        if let Some(key) = self.key()
            && self.tokens.eat("map")
        {
            let map = self.lookup(&key, Yields::Values(vec![kind]))?;
            return Some(Expr::Mapped(key.parts.into(), map));
        }
        self.tokens = start;
        self.ops.truncate(before);
        self.expression(Some(kind), 0).map(|(value, _)| value)
    }
}
