//! How a walker got where it is: the rules that it matched, and what it had to assume. Both are lists linked
//! backwards through an arena, so that a fork copies two numbers.

use std::borrow::Cow;

use crate::identity::Place;
use crate::{Action, HookPoint};

/// A clause that says why something is not known.
pub type Why<'r> = Cow<'r, str>;

#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    step: Option<usize>,
    doubt: Option<usize>,
}

#[derive(Debug)]
pub struct TakenRule<'r> {
    pub place: Place,
    pub hook: HookPoint,
    pub depth: usize,
    pub action: Action,
    pub element: Option<&'r str>,
    pub assumed: bool,
}

#[derive(Clone, Debug)]
pub enum Assumption<'r> {
    Rule { place: Place, matches: bool, why: Why<'r> },
    Element { place: Place, text: &'r str, why: Why<'r> },
    Other(Why<'r>),
}

/// A point where the walk splits.
#[derive(Clone, Copy, Debug)]
pub struct Fork {
    id: usize,
    ways: usize,
}

#[derive(Debug)]
struct AssumptionNode<'r> {
    earlier: Option<usize>,
    length: usize,
    fork: Fork,
    /// How many of the fork's ways have merged into this one.
    merged: usize,
    assumption: Assumption<'r>,
}

#[derive(Debug, Default)]
pub struct Histories<'r> {
    steps: Vec<(Option<usize>, TakenRule<'r>)>,
    doubts: Vec<AssumptionNode<'r>>,
    forks: usize,
}

impl<'r> Histories<'r> {
    pub fn size(&self) -> usize {
        self.steps.len() + self.doubts.len()
    }

    pub fn step(&mut self, history: History, taken: TakenRule<'r>) -> History {
        self.steps.push((history.step, taken));
        History { step: Some(self.steps.len() - 1), ..history }
    }

    pub fn fork(&mut self, ways: usize) -> Fork {
        self.forks += 1;
        Fork { id: self.forks, ways }
    }

    /// Takes one of the fork's ways.
    pub fn assume(&mut self, history: History, fork: Fork, assumption: Assumption<'r>) -> History {
        if fork.ways < 2 {
            return history;
        }
        let length = self.doubt(history).map_or(0, |doubt| doubt.length) + 1;
        self.doubts.push(AssumptionNode { earlier: history.doubt, length, fork, merged: 1, assumption });
        History { doubt: Some(self.doubts.len() - 1), ..history }
    }

    /// One trail for two walkers that have become alike. Once all ways of a fork have met again, it never
    /// mattered, and is forgotten.
    pub fn merge(&mut self, first: History, second: History) -> History {
        match (self.doubt(first), self.doubt(second)) {
            (Some(a), Some(b)) if a.fork.id == b.fork.id && first.doubt != second.doubt => {
                let merged = a.merged + b.merged;
                if merged >= a.fork.ways {
                    return History { doubt: a.earlier, ..first };
                }
                self.doubts.push(AssumptionNode { merged, assumption: a.assumption.clone(), ..*a });
                History { doubt: Some(self.doubts.len() - 1), ..first }
            }
            (Some(a), b) if b.is_none_or(|b| b.length < a.length) => second,
            _ => first,
        }
    }

    /// The last first.
    pub fn steps(&self, history: History) -> impl Iterator<Item = &TakenRule<'r>> {
        let at = |index: Option<usize>| self.steps.get(index?);
        std::iter::successors(at(history.step), move |(earlier, _)| at(*earlier)).map(|(_, taken)| taken)
    }

    /// The last first.
    pub fn assumptions(&self, history: History) -> impl Iterator<Item = &Assumption<'r>> {
        std::iter::successors(self.doubt(history), |doubt| self.doubts.get(doubt.earlier?))
            .map(|doubt| &doubt.assumption)
    }

    fn doubt(&self, history: History) -> Option<&AssumptionNode<'r>> {
        self.doubts.get(history.doubt?)
    }
}
