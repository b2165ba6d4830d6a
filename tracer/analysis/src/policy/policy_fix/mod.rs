//! The new policies that let a denied flow through, and nothing else. Each is of the kind that works at its place,
//! and is evaluated before it is offered.

mod forms;
mod manifest;
mod opening;
mod planner;
mod remarks;
mod trial;

pub use manifest::{Manifest, Scope};
pub use opening::{Form, Opening, Purpose, Remote};
pub(super) use planner::{Planner, questions_to};
pub use trial::{Trial, manifests};

use super::Addresses;
use super::reach::{Evaluator, Question, Reach};
use crate::kubernetes::Objects;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PolicyFix {
    /// Never empty.
    Openings(Vec<Opening>),
    /// What the objects lack, as in `the pod at 10.42.0.7`.
    NeedsObjects(String),
    /// No new policy would help. What to do instead.
    Impossible(String),
}

/// One fix for each question that policy denies.
pub fn fix_for(objects: &Objects, questions: &[Question]) -> Vec<PolicyFix> {
    let evaluator = Evaluator::new(objects);
    let answers = questions.iter().map(|question| evaluator.answer(question));
    let fixes = answers.filter(|answer| answer.result == Reach::Denied).map(|answer| {
        let mut planner = Planner::new(&evaluator, Addresses::of(objects));
        answer.checks.iter().for_each(|check| planner.pass(check));
        planner.finish().0
    });
    fixes.collect()
}
