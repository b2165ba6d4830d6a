//! Which rule set which bits of a packet's mark, or of its connection's.

use super::SteeringRule;
use crate::bits::Bits;
use crate::op::{Expr, Field, Match, Op, Operator, Register};
use crate::{HookPoint, Query, RuleStep, Ruleset, Tracking};
use podpath_recording::{CtState, Mark};

const WORD: u128 = u32::MAX as u128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MarkWrite {
    pub by: SteeringRule,
    /// The bits that it set. Where it took them from a value that is not known: those that it may have set.
    pub bits: Mark,
    pub is_exact: bool,
    /// It wrote the connection's mark, and not the packet's.
    pub on_connection: bool,
    /// It copied from one of the two marks to the other.
    pub is_copy: bool,
}

#[derive(Clone, Copy)]
struct Marks {
    packet: Bits,
    connection: Bits,
}

impl Marks {
    fn with(self, register: Register, value: Bits) -> Self {
        match register {
            Register::CtMark => Self { connection: value, ..self },
            _ => Self { packet: value, ..self },
        }
    }

    fn value(self, expr: &Expr) -> Bits {
        let value = match expr {
            Expr::Field(Field::Mark) => self.packet,
            Expr::Field(Field::CtMark) => self.connection,
            Expr::Const(value) => Bits::known(*value),
            Expr::Binary(Operator::And, both) => self.value(&both.0).and(self.value(&both.1)),
            Expr::Binary(Operator::Or, both) => self.value(&both.0).or(self.value(&both.1)),
            Expr::Binary(Operator::Xor, both) => self.value(&both.0).xor(self.value(&both.1)),
            Expr::Shift(value, count) => self.value(value).shift(*count),
            _ => Bits::ANY,
        };
        value.and(Bits::known(WORD))
    }
}

/// The writes along a walk that set a bit, and the mark that routing saw.
pub fn follow(ruleset: &Ruleset, query: &Query<'_>, steps: &[RuleStep]) -> (Vec<MarkWrite>, Option<Mark>) {
    let is_first = match query.tracking {
        Tracking::Entry(entry) => entry.state == CtState::New,
        tracking => tracking == Tracking::State(CtState::New),
    };
    let mut marks = Marks {
        packet: Bits::or_any(query.mark.map(|mark| mark.0), WORD),
        connection: if is_first { Bits::ZERO } else { Bits::any(WORD) },
    };
    let (mut writes, mut at_routing, mut is_routed) = (Vec::new(), marks.packet, false);
    for (index, step) in steps.iter().enumerate() {
        for op in ruleset.ops(&step.rule) {
            let Op::Set(register @ (Register::Mark | Register::CtMark), expr) = op else { continue };
            let (on_connection, after) = (*register == Register::CtMark, marks.value(expr));
            // The bits that it would set in an empty mark, and that are set now.
            let set = marks.with(*register, Bits::ZERO).value(expr).and(after);
            marks = marks.with(*register, after);
            let bits = Mark(set.span().high as u32);
            let by = (bits.0 != 0).then(|| ruleset.steering_rule(&steps[..=index])).flatten();
            let is_copy = reads(expr, if on_connection { Field::Mark } else { Field::CtMark });
            let is_exact = set.exact().is_some();
            writes.extend(by.map(|by| MarkWrite { by, bits, is_exact, on_connection, is_copy }));
        }
        is_routed |=
            !matches!(step.rule.hook, Some(HookPoint::Ingress | HookPoint::Prerouting | HookPoint::Output));
        if !is_routed {
            at_routing = marks.packet;
        }
    }
    (writes, at_routing.exact().map(|mark| Mark(mark as u32)))
}

/// The bits of the packet's mark that a rule's matches look at.
pub fn tested(ops: &[Op]) -> u32 {
    let matches = ops.iter().filter_map(|op| if let Op::Match(test) = op { Some(test) } else { None });
    matches.fold(0, |bits, test| bits | tested_by(test))
}

fn tested_by(test: &Match) -> u32 {
    match test {
        Match::Within(expr, _) => read_bits(expr),
        Match::Member(key, _) => key.iter().fold(0, |bits, expr| bits | read_bits(expr)),
        Match::Not(test) => tested_by(test),
        Match::Any(tests) | Match::All(tests) => tests.iter().fold(0, |bits, test| bits | tested_by(test)),
        Match::IpSet(..) | Match::Unknown(_) => 0,
    }
}

fn read_bits(expr: &Expr) -> u32 {
    if !reads(expr, Field::Mark) {
        return 0;
    }
    let value = Marks { packet: Bits::any(WORD), connection: Bits::ZERO }.value(expr).span();
    (value.high ^ value.low) as u32
}

fn reads(expr: &Expr, wanted: Field) -> bool {
    match expr {
        Expr::Field(field) => *field == wanted,
        Expr::Binary(_, both) => reads(&both.0, wanted) || reads(&both.1, wanted),
        Expr::Shift(value, _) => reads(value, wanted),
        _ => false,
    }
}
