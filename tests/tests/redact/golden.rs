//! Every golden case, redacted. `redact` itself warns if an outcome, a cause or a rule's position has changed; and the
//! report, mapped back, must be all that `expected.json` asks for.

#[expect(dead_code, reason = "the golden tests use the rest")]
#[path = "../golden/expected.rs"]
mod expected;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use podpath_lab::in_parallel;
use podpath_tests::pair::list;
use serde_json::{Value, json};

use crate::search::Originals;
use crate::{Site, files_in, fixture, podpath};

/// What `expected.json` may name.
fn without_sentences(flow: &Value) -> Value {
    let mut flow = flow.clone();
    flow.as_object_mut()
        .unwrap()
        .retain(|key, value| key == "verdict" || !value.is_object() && !value.is_array());
    let is_long = |key: &str| matches!(key, "why" | "fix" | "fix_commands" | "summary" | "steps");
    flow["verdict"].as_object_mut().unwrap().retain(|key, _| !is_long(key));
    flow
}

/// All go through one run, which gives each a numbered folder.
fn faults(cases: &[PathBuf]) -> Result<Vec<String>> {
    let site = Site::new();
    let redacted = site.redact(cases, "shared");
    let (mut faults, mut reports) = (Vec::new(), String::new());
    for (number, case) in (1..).zip(cases) {
        let folder = redacted.join(number.to_string());
        faults.extend(
            Originals::of(case)
                .found_in(&folder)
                .iter()
                .map(|it| format!("{}: {it} is left", case.display())),
        );
        let report = podpath!("report", folder, "-o", "json").with_verdicts()?.json()?;
        reports +=
            &format!("{}\n", json!(list(&report["flows"]).iter().map(without_sentences).collect::<Vec<_>>()));
    }
    let restored = site.restore(&reports);
    assert_eq!(restored.lines().count(), cases.len());
    for (case, flows) in cases.iter().zip(restored.lines()) {
        let expected: expected::Expected = serde_json::from_slice(&fs::read(case.join("expected.json"))?)?;
        let mismatches = expected.mismatches(list(&serde_json::from_str(flows)?));
        faults.extend(mismatches.iter().map(|it| format!("{}: {it}", case.display())));
    }
    Ok(faults)
}

#[test]
fn every_case_keeps_its_verdicts_and_no_name_or_address() -> Result<()> {
    let mut cases = files_in(&fixture("golden"));
    cases.retain(|case| case.is_dir());
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(8);
    let faults: Vec<Vec<String>> = in_parallel(0..threads, |first| {
        faults(&cases.iter().skip(first).step_by(threads).cloned().collect::<Vec<_>>())
    })?;
    assert!(faults.iter().all(Vec::is_empty), "{}", faults.concat().join("\n"));
    Ok(())
}
