//! A comparison in words.

use super::{Comparison, Condition, Difference, Field, Scope};
use crate::prose::{counted, list, number};

/// How many further fields are named after the first.
const MAX_OTHER_FIELDS: usize = 4;

pub(super) fn of(comparison: &Comparison) -> String {
    let sampled = if comparison.sampled { "sampled " } else { "" };
    let failed = format!("{} {sampled}flows that failed this way", number(comparison.failed as u64));
    let delivered = counted(comparison.delivered as u64, &format!("{sampled}delivered flow"));
    let delivered = format!("{delivered}{}", scope(comparison.scope));
    let Some((best, others)) = comparison.differences.split_first() else {
        return format!(
            "No single header field, device or period sets the {failed} apart from the {delivered}."
        );
    };
    let overlap = match best.delivered {
        0 => "None".to_owned(),
        count => format!("Only {}", number(count as u64)),
    };
    let mut text = format!("The {failed} all {}. {overlap} of the {delivered} did.", predicate(best));
    let as_good = others.iter().filter(|other| other.delivered == best.delivered);
    let as_good: Vec<_> = as_good.map(|other| other.field.name()).collect();
    if !as_good.is_empty() {
        text += &format!(" They also differ in {}.", list(&as_good, MAX_OTHER_FIELDS));
    }
    text
}

fn scope(scope: Scope) -> &'static str {
    match scope {
        Scope::ClientAndTarget => " from the same client to the same target",
        Scope::Target => " to the same target",
        Scope::Nodes => " between the same nodes",
        Scope::All => "",
    }
}

/// What the failed flows did, as in `had an odd source port`.
fn predicate(Difference { field, condition, .. }: &Difference) -> String {
    let name = field.name();
    match condition {
        Condition::OneOf { values } => {
            let values = values.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ");
            match field {
                Field::Backend => format!("went to the backend {values}"),
                Field::Device => format!("passed {values}"),
                _ => format!("had the {name} {values}"),
            }
        }
        Condition::Remainder { modulus: 2, remainder: 0 } => format!("had an even {name}"),
        Condition::Remainder { modulus: 2, .. } => format!("had an odd {name}"),
        Condition::Remainder { modulus, remainder } => {
            format!("had a {name} of {remainder} modulo {modulus}")
        }
        Condition::AtLeast { min } => {
            let packet = if *field == Field::LargestReply { "reply" } else { "request" };
            format!("had a {packet} packet of {min} bytes or more")
        }
        Condition::Range { min, max } if *field == Field::StartTime => {
            format!("began between {min} and {max} UTC")
        }
        Condition::Range { min, max } => format!("had a {name} from {min} to {max}"),
    }
}
