//! The walk through one base chain and the chains that it jumps to. All walkers take each rule together, so a
//! chain costs its length times the few that there are.

use super::Walk;
use super::history::{Assumption, TakenRule, Why};
use super::matching::Truth;
use super::packet::{Acceptor, PORT, Pool, WORD, Walker};
use crate::bits::Bits;
use crate::identity::Place;
use crate::model::{Base, ChainId, SetId};
use crate::op::{Expr, Op, Register, Verdict, ct_state};
use crate::set::Mapping;
use crate::{Action, HookPoint, Table};

/// The walkers that got through a base chain.
#[derive(Default)]
pub struct Passed {
    pub accepted: Pool,
    /// By a NAT statement, after which no other nat chain of the hook runs.
    pub translated: Pool,
}

/// The rule that a walker is at.
#[derive(Clone, Copy)]
pub struct At<'r> {
    pub table: &'r Table,
    pub place: Place,
    base: &'r Base,
    depth: usize,
    element: Option<&'r str>,
    assumed: bool,
}

/// Where one rule sends its walkers.
struct Onward<'a> {
    next: &'a mut Pool,
    returned: &'a mut Pool,
    passed: &'a mut Passed,
    /// The chain, whether by goto, and the walker.
    calls: Vec<(ChainId, bool, Walker)>,
}

impl<'r> Walk<'r> {
    pub(super) fn base_chain(&mut self, place: Place, walkers: Pool) -> Passed {
        let table = self.ruleset.table_at(place);
        let mut passed = Passed::default();
        let Some(base) = &table[place.chain].base else {
            return Passed { accepted: walkers, ..passed };
        };
        let at = At { table, base, place, depth: 0, element: None, assumed: false };
        for mut walker in self.chain(at, walkers, &mut passed).0 {
            if base.drops {
                self.step(&mut walker, at, Action::Drop);
                self.end_discarded(walker, place, None);
            } else {
                self.step(&mut walker, at, Action::Accept);
                self.accept(at, walker, &mut passed);
            }
        }
        passed
    }

    /// An accept ends this base chain only: the hook's other chains still run.
    fn accept(&mut self, at: At<'r>, mut walker: Walker, passed: &mut Passed) {
        if !at.base.nat {
            let (by_rule, priority) = (at.place.rule.is_some(), i64::from(at.base.priority));
            let filters = priority > -100
                && matches!(self.hook, HookPoint::Input | HookPoint::Forward | HookPoint::Output);
            // Report the last rule that accepted; among policies, report that of the usual filter chain.
            let order = if by_rule { priority } else { -priority.abs() };
            walker.packet.accept_by(Acceptor { filters, by_rule, hook: self.hook, order, place: at.place });
        }
        passed.accepted.add(walker, &mut self.histories);
    }

    /// Returns the walkers that return, or run off the chain's end.
    fn chain(&mut self, at: At<'r>, mut live: Pool, passed: &mut Passed) -> Pool {
        let mut returned = Pool::default();
        let mut matched = Vec::new();
        self.spend(1);
        let mut next = 0;
        while let Some((index, rule)) = at.table[at.place.chain].next_rule(next, &live) {
            next = index + 1;
            self.spend(live.0.len() as u64);
            if self.is_over_budget() {
                return returned;
            }
            let at = At { place: Place { rule: Some(index), ..at.place }, ..at };
            if self.skipped.contains(&at.place) {
                continue;
            }
            live.0.retain(|walker| {
                let rest = self.leading_matches(at.table, &rule.ops, walker);
                rest.map(|(ops, doubt)| matched.push((*walker, ops, doubt))).is_none()
            });
            if matched.is_empty() {
                continue;
            }
            let mut onward = Onward { next: &mut live, returned: &mut returned, passed, calls: Vec::new() };
            for (walker, ops, doubt) in matched.drain(..) {
                self.rule(at, ops, walker, doubt, &mut onward);
            }
            let mut calls = onward.calls;
            calls.sort_by_key(|&(chain, goto, _)| (chain, goto));
            for together in calls.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
                let &[(chain, goto, _), ..] = together else { continue };
                let mut entering = Pool::default();
                together.iter().for_each(|&(_, _, walker)| entering.add(walker, &mut self.histories));
                let inner = At { place: Place { chain, ..at.place }, depth: at.depth + 1, ..at };
                let back = self.chain(inner, entering, passed);
                if goto { &mut returned } else { &mut live }.absorb(back, &mut self.histories);
            }
        }
        returned.absorb(live, &mut self.histories);
        returned
    }

    /// Most rules fail at their first matches, which needs no copy of the packet. Gives the operations after
    /// those, and any doubt about them.
    fn leading_matches(
        &self,
        table: &'r Table,
        ops: &'r [Op],
        walker: &Walker,
    ) -> Option<(&'r [Op], Option<Why<'r>>)> {
        let (mut rest, mut doubt) = (ops, None);
        while let [Op::Match(test), after @ ..] = rest {
            match self.test(table, test, &walker.packet) {
                Truth::No => return None,
                Truth::Maybe(why) => doubt = doubt.or(Some(why)),
                Truth::Yes => {}
            }
            rest = after;
        }
        // A rule that may match and only logs changes nothing either way.
        (doubt.is_none() || !rest.is_empty()).then_some((rest, doubt))
    }

    fn rule(
        &mut self,
        mut at: At<'r>,
        ops: &'r [Op],
        mut walker: Walker,
        mut doubt: Option<Why<'r>>,
        onward: &mut Onward<'_>,
    ) {
        let mut action = Action::Continue;
        for op in ops {
            if let Op::Match(test) = op {
                match self.test(at.table, test, &walker.packet) {
                    Truth::No => break,
                    Truth::Maybe(why) => doubt = doubt.or(Some(why)),
                    Truth::Yes => {}
                }
                continue;
            }
            if let Some(why) = doubt.take() {
                let (fork, place) = (self.histories.fork(2), at.place);
                let missed = Assumption::Rule { place, matches: false, why: why.clone() };
                let history = self.histories.assume(walker.history, fork, missed);
                onward.next.add(Walker { history, ..walker }, &mut self.histories);
                walker.history = self.histories.assume(
                    walker.history,
                    fork,
                    Assumption::Rule { place, matches: true, why },
                );
                at.assumed = true;
            }
            match op {
                Op::Match(_) => {}
                Op::Set(register, value) => {
                    self.write(at.table, *register, value, &mut walker);
                    if *register == Register::Mark {
                        action = Action::Mark(walker.packet.known_mark());
                    }
                }
                Op::Notrack if walker.packet.is_tracked() => {}
                Op::Notrack => {
                    walker.packet.ct_state = Some(ct_state::UNTRACKED);
                    action = Action::Notrack;
                }
                Op::Queue => {
                    self.end_undecided(at, walker, "a program outside the kernel gives the verdict".into())
                }
                Op::Opaque(what) => self.end_undecided(at, walker, what.as_ref().into()),
                Op::Verdict(verdict) => return self.verdict(at, *verdict, walker, onward),
                Op::VerdictMap(key, map) => {
                    for (at, walker, mapping) in self.choices(at, key, *map, walker) {
                        self.verdict(at, mapping.verdict.unwrap_or(Verdict::Continue), walker, onward);
                    }
                    return;
                }
                Op::Nat(to) => return self.translate(at, to, walker, onward.passed),
            }
        }
        self.step(&mut walker, at, action);
        onward.next.add(walker, &mut self.histories);
    }

    fn verdict(&mut self, at: At<'r>, verdict: Verdict, mut walker: Walker, onward: &mut Onward<'_>) {
        if let Some(chain) = verdict.target().map(|id| &at.table[id]).filter(|chain| !chain.declared) {
            let why = format!("{} is no chain in the dump, and no target that podpath knows", chain.name);
            self.end_undecided(at, walker, why.into());
            return onward.next.add(walker, &mut self.histories);
        }
        let action = match verdict {
            Verdict::Accept => Action::Accept,
            Verdict::Drop => Action::Drop,
            Verdict::Reject(_) => Action::Reject,
            Verdict::Continue => Action::Continue,
            Verdict::Return => Action::Return,
            Verdict::Jump(chain) => Action::Jump(at.table[chain].name.clone()),
            Verdict::Goto(chain) => Action::Goto(at.table[chain].name.clone()),
        };
        // The rules in a `jump { }` go by this rule's name, so they are its steps.
        if verdict.target().is_none_or(|chain| at.table[chain].within.is_none()) {
            self.step(&mut walker, at, action);
        }
        match verdict {
            Verdict::Accept => self.accept(at, walker, onward.passed),
            Verdict::Drop => self.end_discarded(walker, at.place, None),
            Verdict::Reject(with) => self.end_discarded(walker, at.place, Some(with)),
            Verdict::Continue => onward.next.add(walker, &mut self.histories),
            Verdict::Return => onward.returned.add(walker, &mut self.histories),
            Verdict::Jump(chain) => onward.calls.push((chain, false, walker)),
            Verdict::Goto(chain) => onward.calls.push((chain, true, walker)),
        }
    }

    /// A walker for each element of the map that the key may be.
    pub(super) fn choices(
        &mut self,
        at: At<'r>,
        key: &'r [Expr],
        map: SetId,
        walker: Walker,
    ) -> Vec<(At<'r>, Walker, &'r Mapping)> {
        if let Some(why) = &at.table[map].unknown {
            self.end_undecided(at, walker, why.into());
        }
        let mappings = self.mappings(at.table, key, map, &walker.packet);
        let fork = self.histories.fork(mappings.len());
        let why = self.why_unknown(at.table, key, &walker.packet);
        let assumed = at.assumed || mappings.len() > 1;
        let choice = |mapping: &'r Mapping| {
            let picks = Assumption::Element { place: at.place, text: &mapping.text, why: why.clone() };
            let history = self.histories.assume(walker.history, fork, picks);
            (At { element: Some(&mapping.text), assumed, ..at }, Walker { history, ..walker }, mapping)
        };
        mappings.into_iter().map(choice).collect()
    }

    fn write(&self, table: &'r Table, register: Register, value: &'r Expr, walker: &mut Walker) {
        let value = self.value(table, value, &walker.packet);
        let packet = &mut walker.packet;
        let (slot, mask) = match register {
            Register::CtMark if !packet.is_tracked() => return,
            Register::Mark => (&mut packet.mark, WORD),
            Register::CtMark => (&mut packet.ct_mark, WORD),
            Register::Ttl => (&mut packet.ttl, 0xff),
            Register::Tos => (&mut packet.tos, 0xff),
            Register::Address(side) => (&mut packet.end_mut(side).address, self.address_mask()),
            Register::Port(side) => (&mut packet.end_mut(side).port, PORT),
        };
        *slot = value.and(Bits::known(mask));
    }

    fn end_undecided(&mut self, at: At<'r>, mut walker: Walker, why: Why<'r>) {
        self.step(&mut walker, at, Action::Unknown);
        self.end_unknown(walker, Some(at.place), why);
    }

    pub(super) fn step(&mut self, walker: &mut Walker, at: At<'r>, action: Action) {
        let At { place, depth, element, assumed, .. } = at;
        walker.history = self
            .histories
            .step(walker.history, TakenRule { place, hook: self.hook, depth, action, element, assumed });
    }
}
