//! How a walker got where it is: the rules that it matched, and what it had to assume. Both are lists linked
//! backwards through an arena, so that a fork copies two numbers.

use std::borrow::Cow;

use crate::netfilter::identity::Place;
use crate::netfilter::{Action, HookPoint};

/// A clause that says why something is not known.
pub type Why<'r> = Cow<'r, str>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Trail {
    step: Option<usize>,
    doubt: Option<usize>,
}

#[derive(Debug)]
pub struct Taken<'r> {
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
struct Doubt<'r> {
    earlier: Option<usize>,
    length: usize,
    fork: Fork,
    /// How many of the fork's ways have merged into this one.
    merged: usize,
    assumption: Assumption<'r>,
}

#[derive(Debug, Default)]
pub struct Trails<'r> {
    steps: Vec<(Option<usize>, Taken<'r>)>,
    doubts: Vec<Doubt<'r>>,
    forks: usize,
}

impl<'r> Trails<'r> {
    pub fn size(&self) -> usize {
        self.steps.len() + self.doubts.len()
    }

    pub fn step(&mut self, trail: Trail, taken: Taken<'r>) -> Trail {
        self.steps.push((trail.step, taken));
        Trail { step: Some(self.steps.len() - 1), ..trail }
    }

    pub fn fork(&mut self, ways: usize) -> Fork {
        self.forks += 1;
        Fork { id: self.forks, ways }
    }

    /// Takes one of the fork's ways.
    pub fn assume(&mut self, trail: Trail, fork: Fork, assumption: Assumption<'r>) -> Trail {
        if fork.ways < 2 {
            return trail;
        }
        let length = self.doubt(trail).map_or(0, |doubt| doubt.length) + 1;
        self.doubts.push(Doubt { earlier: trail.doubt, length, fork, merged: 1, assumption });
        Trail { doubt: Some(self.doubts.len() - 1), ..trail }
    }

    /// One trail for two walkers that have become alike. Once all ways of a fork have met again, it never
    /// mattered, and is forgotten.
    pub fn merge(&mut self, first: Trail, second: Trail) -> Trail {
        match (self.doubt(first), self.doubt(second)) {
            (Some(a), Some(b)) if a.fork.id == b.fork.id && first.doubt != second.doubt => {
                let merged = a.merged + b.merged;
                if merged >= a.fork.ways {
                    return Trail { doubt: a.earlier, ..first };
                }
                self.doubts.push(Doubt { merged, assumption: a.assumption.clone(), ..*a });
                Trail { doubt: Some(self.doubts.len() - 1), ..first }
            }
            (Some(a), b) if b.is_none_or(|b| b.length < a.length) => second,
            _ => first,
        }
    }

    /// The last first.
    pub fn steps(&self, trail: Trail) -> impl Iterator<Item = &Taken<'r>> {
        let at = |index: Option<usize>| self.steps.get(index?);
        std::iter::successors(at(trail.step), move |(earlier, _)| at(*earlier)).map(|(_, taken)| taken)
    }

    /// The last first.
    pub fn assumptions(&self, trail: Trail) -> impl Iterator<Item = &Assumption<'r>> {
        std::iter::successors(self.doubt(trail), |doubt| self.doubts.get(doubt.earlier?))
            .map(|doubt| &doubt.assumption)
    }

    fn doubt(&self, trail: Trail) -> Option<&Doubt<'r>> {
        self.doubts.get(trail.doubt?)
    }
}
