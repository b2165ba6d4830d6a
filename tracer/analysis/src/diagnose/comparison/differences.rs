//! Finds the conditions that all failed flows meet and few delivered flows do, and rules out coincidence.
//!
//! Suppose that `f` of `n` flows failed at random. They all fall among `k` given flows with the probability
//! C(k, f) / C(n, f). A condition is chosen after looking at the flows, so that is multiplied by the number of
//! conditions of its form that could have been chosen.

use std::collections::BTreeSet;

use serde::Serialize;

use super::attributes::{Attributes, Field, Value};

/// The largest probability of coincidence for a condition that no delivered flow meets.
const MAX_CHANCE: f64 = 0.005;
/// The same where some do. Any sample has such conditions, so the bar is higher.
const MAX_CHANCE_WITH_OVERLAP: f64 = 0.0001;
/// A longer list of values is no explanation.
const MAX_VALUES: usize = 4;
/// Hashes and port allocators often use the low bits.
const MODULI: [u32; 3] = [2, 4, 8];

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Condition {
    OneOf { values: Vec<Value> },
    Remainder { modulus: u32, remainder: u32 },
    AtLeast { min: Value },
    Range { min: Value, max: Value },
}

impl Condition {
    fn holds_for(&self, value: &Value) -> bool {
        match self {
            Self::OneOf { values } => values.contains(value),
            Self::Remainder { modulus, remainder } => remainder_of(value, *modulus) == Some(*remainder),
            Self::AtLeast { min } => value >= min,
            Self::Range { min, max } => (min..=max).contains(&value),
        }
    }
}

fn remainder_of(value: &Value, modulus: u32) -> Option<u32> {
    if let Value::Number(number) = value { Some(number % modulus) } else { None }
}

/// A condition on one field that all the failed flows meet.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub field: Field,
    #[serde(flatten)]
    pub condition: Condition,
    /// How many delivered flows meet it too.
    pub delivered: usize,
}

impl Difference {
    /// The lowest is the best explanation.
    pub(super) fn rank(&self) -> (usize, usize, Field) {
        let values =
            if let Condition::OneOf { values } = &self.condition { values.len() } else { MAX_VALUES };
        (self.delivered, values, self.field)
    }
}

pub(super) struct Samples<'a> {
    pub failed: Vec<&'a Attributes>,
    pub delivered: Vec<&'a Attributes>,
}

impl Samples<'_> {
    /// The best difference of each field that has one, the best first.
    pub fn differences(&self) -> Vec<Difference> {
        let fields: BTreeSet<Field> = self.failed.iter().take(1).flat_map(|flow| flow.fields()).collect();
        let mut found: Vec<_> = fields.into_iter().filter_map(|field| self.best_difference(field)).collect();
        found.sort_by_key(Difference::rank);
        found
    }

    /// Whether a condition that split the flows exactly would have been reported.
    pub fn has_enough_flows(&self) -> bool {
        let flows = self.failed.len() + self.delivered.len();
        self.failed.len() > 1 && self.chance(0, (flows as f64).ln()) <= MAX_CHANCE
    }

    fn best_difference(&self, field: Field) -> Option<Difference> {
        // One flow is like nothing but itself.
        if self.failed.len() < 2 {
            return None;
        }
        let nth_values =
            |n| self.failed.iter().map(|flow| flow.values(field).nth(n)).collect::<Option<BTreeSet<_>>>();
        let conditions = (0..).map_while(nth_values).flat_map(|values| self.conditions(field, &values));
        let significant =
            conditions.filter_map(|(condition, ln_choices)| self.test(field, condition, ln_choices));
        significant.min_by_key(Difference::rank)
    }

    /// The conditions that all of `values` meet, each with the logarithm of how many of its form there are.
    fn conditions(&self, field: Field, values: &BTreeSet<&Value>) -> Vec<(Condition, f64)> {
        let flows = self.failed.iter().chain(&self.delivered);
        let all: BTreeSet<&Value> = flows.flat_map(|flow| flow.values(field)).collect();
        let (Some(&min), Some(&max)) = (values.first(), values.last()) else { return Vec::new() };
        if field.is_size() {
            // Small packets are no cause: a flow that fails early never sends a large one.
            return vec![(Condition::AtLeast { min: min.clone() }, 0.0)];
        }
        let mut conditions = Vec::new();
        if values.len() <= MAX_VALUES && values.len() < self.failed.len() && field != Field::StartTime {
            let listed = Condition::OneOf { values: values.iter().copied().cloned().collect() };
            conditions.push((listed, ln_binomial(all.len(), values.len())));
        }
        if field.is_source_port() {
            conditions.extend(MODULI.into_iter().filter_map(|modulus| {
                let condition = Condition::Remainder { modulus, remainder: remainder_of(min, modulus)? };
                let is_shared = values.iter().all(|value| condition.holds_for(value));
                is_shared.then(|| (condition, f64::from(modulus).ln()))
            }));
        }
        if !matches!(min, Value::Name(_)) && min != max {
            let is_at_an_end = all.first() == Some(&min) || all.last() == Some(&max);
            let positions = if is_at_an_end { 2 } else { all.len() };
            conditions
                .push((Condition::Range { min: min.clone(), max: max.clone() }, (positions as f64).ln()));
        }
        conditions
    }

    fn test(&self, field: Field, condition: Condition, ln_choices: f64) -> Option<Difference> {
        let meets = |flow: &&&Attributes| flow.values(field).any(|value| condition.holds_for(value));
        let delivered = self.delivered.iter().filter(meets).count();
        let limit = if delivered == 0 { MAX_CHANCE } else { MAX_CHANCE_WITH_OVERLAP };
        let is_rare = 2 * delivered <= self.delivered.len();
        // A range says nothing about flows that lack the field, such as those that took no tunnel.
        let has_field = |flow: &&Attributes| flow.values(field).next().is_some();
        let is_comparable = matches!(condition, Condition::OneOf { .. })
            || 2 * self.delivered.iter().copied().filter(has_field).count() > self.delivered.len();
        (is_rare && is_comparable && self.chance(delivered, ln_choices) <= limit).then_some(Difference {
            field,
            condition,
            delivered,
        })
    }

    fn chance(&self, overlap: usize, ln_choices: f64) -> f64 {
        let (failed, flows) = (self.failed.len(), self.failed.len() + self.delivered.len());
        (ln_choices + ln_binomial(failed + overlap, failed) - ln_binomial(flows, failed)).exp()
    }
}

fn ln_binomial(n: usize, k: usize) -> f64 {
    (0..k).map(|i| ((n - i) as f64 / (k - i) as f64).ln()).sum()
}
