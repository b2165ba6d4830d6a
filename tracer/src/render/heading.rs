//! The first line of a report: the main cause, and then how many flows it is about.

use super::groups::FlowGroups;
use super::overview::Overview;
use super::phrases;
use super::status::Status;
use podpath_analysis::prose::{counted, number};

#[derive(Clone, Debug)]
pub struct Heading {
    pub status: Status,
    pub text: String,
}

impl Heading {
    pub fn of(groups: &FlowGroups, overview: &Overview) -> Self {
        let Some((&worst, &count)) = groups.statuses.first_key_value() else {
            return Self::new(Status::Unknown, None, phrases::NOTHING_MATCHED.to_owned());
        };
        let all = counted(groups.total(), "flow");
        let count = format!("{} of {all} {}", number(count), worst.name());
        match (worst, exceeded_limit(overview)) {
            (Status::Failed, _) => Self::new(worst, main_cause(groups), count),
            (_, Some(limit)) => Self { status: Status::Failed, text: limit },
            (Status::Healthy, None) => Self::new(worst, None, format!("No fault found: {all} delivered")),
            (_, None) => Self::new(worst, main_cause(groups), count),
        }
    }

    /// The cause comes first, so that a narrow terminal or a browser's tab does not cut it off.
    pub fn new(status: Status, cause: Option<String>, count: String) -> Self {
        Self { status, text: cause.map_or(count.clone(), |cause| format!("{cause} ({count})")) }
    }
}

pub fn exceeded_limit(overview: &Overview) -> Option<String> {
    overview.exceeded().next().map(|result| result.summary.clone())
}

/// The most frequent of the worst verdicts.
pub fn main_cause(groups: &FlowGroups) -> Option<String> {
    let by_verdict = groups.by_verdict();
    let mut verdicts = by_verdict.iter().filter_map(|(_, members)| Some(&members.first()?.flow.verdict));
    let first = verdicts.next().filter(|verdict| Status::of(verdict) != Status::Healthy)?;
    let cause = phrases::capitalised(&phrases::verdict(first));
    Some(match verdicts.filter(|verdict| verdict.outcome.is_failure()).count() {
        0 => cause,
        others => format!("{cause}, and {}", counted(others as u64, "other fault")),
    })
}
