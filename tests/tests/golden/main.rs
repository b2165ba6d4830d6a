//! `podpath report` on recordings of known faults. Needs no root. `fixtures/golden/README.md` describes the cases.

mod case;
mod expected;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use anyhow::Result;
use podpath_lab::in_parallel;
use podpath_tests::pair::list;
use serde_json::Value;

use case::Case;

const SCHEMA: &str = include_str!("../../../docs/schema.json");

/// Only the scenarios in a disposable VM produce these.
const CAUSES_WITHOUT_A_CASE: [&str; 2] = ["conntrack_full", "conntrack_clash"];
/// No recording shows these. The cluster's tests have each.
const CAUSES_OF_A_CHECK: [&str; 4] = ["certificate", "http_status", "dns", "load_balancer"];

#[test]
fn every_case_gets_its_verdicts_in_any_file_order() -> Result<()> {
    let cases = Case::all()?;
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mismatches: Vec<Vec<String>> = in_parallel(0..threads, |first| {
        Ok(cases.iter().skip(first).step_by(threads).flat_map(Case::mismatches).collect())
    })?;
    let mut mismatches = mismatches.concat();
    mismatches.sort();
    assert!(mismatches.is_empty(), "{} mismatches:\n{}", mismatches.len(), mismatches.join("\n"));
    Ok(())
}

#[test]
fn every_cause_has_a_case() -> Result<()> {
    let cases = Case::all()?;
    let flows = cases.iter().flat_map(|case| &case.expected.flows);
    let covered: BTreeSet<&str> = flows.flat_map(expected::Flow::causes).collect();
    let schema: Value = serde_json::from_str(SCHEMA)?;
    let causes = list(&schema["$defs"]["cause"]["enum"]).iter().filter_map(Value::as_str);
    let uncovered: BTreeSet<&str> =
        causes.filter(|cause| !covered.contains(cause) && !CAUSES_OF_A_CHECK.contains(cause)).collect();
    assert_eq!(
        uncovered,
        CAUSES_WITHOUT_A_CASE.into(),
        "the causes without a case, and the stated exceptions"
    );
    Ok(())
}
