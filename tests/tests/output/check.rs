//! The output of `check`, from a folder as `check -w` writes it. No root is needed.

use std::fs;

use anyhow::{Context, Result};
use podpath_tests::pair::list;
use serde_json::{Value, json};

use crate::incident::Incident;
use crate::{golden, html};

/// Recordings as a check that made each of its connections, with a note and two things not tested.
pub fn as_check(incident: &Incident, expect: &str) -> Result<Incident> {
    let case = incident.0.file_name().context("no name")?;
    let name = std::thread::current().name().unwrap_or_default().replace(':', "-");
    let folder =
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("output").join(name).join(case).join(expect);
    fs::create_dir_all(&folder)?;
    for entry in incident.0.read_dir()? {
        let entry = entry?;
        // Other tests save their reports there meanwhile.
        if !entry.file_name().to_string_lossy().starts_with("report") {
            fs::copy(entry.path(), folder.join(entry.file_name()))?;
        }
    }
    let report = incident.report(&["-o", "json"])?.json()?;
    let attempts = list(&report["flows"]).iter().map(attempt).collect::<Result<Vec<_>>>()?;
    let log = json!({
        "target": "metrics", "started": "2026-01-02T03:04:05Z", "expect": expect, "attempts": attempts,
        "notes": ["A sample of the nodes was tested."], "not_tested": ["certificates", "other clients"],
    });
    fs::write(folder.join("check.json"), log.to_string())?;
    Ok(Incident(folder))
}

fn attempt(flow: &Value) -> Result<Value> {
    let end = |address: &str, port: &str| {
        flow[address].as_str().map(|address| format!("{address}:{}", flow[port])).context("no address")
    };
    let ending = if flow["verdict"]["outcome"] == "delivered" { "answered" } else { "timed_out" };
    Ok(json!({
        "group": "metrics",
        "client": {"node": flow["client"]["node"], "pod": null, "addresses": []},
        "aim": {"name": "", "address": end("dst", "dport")?, "speech": "tcp", "node": null, "question": null},
        "seen": {
            "source": end("src", "sport")?, "ending": ending,
            "full_request": true, "full_reply": true, "remark": null,
        },
    }))
}

#[test]
fn the_first_line_gives_the_cause_in_each_format() -> Result<()> {
    let cause = "Dropped on server-1 by NetworkPolicy (";
    for incident in
        [as_check(&Incident(golden("canal-incident")), "allowed")?, Incident(golden("canal-incident"))]
    {
        let text = incident.report(&[])?.stdout;
        assert!(text.starts_with(&format!("✗ {cause}")), "{text}");
        let page = incident.report(&["-o", "html"])?.stdout;
        assert!(page.contains(&format!("<title>{cause}")), "{page}");
        let junit = incident.report(&["-o", "junit"])?.stdout;
        let mut failures = junit.lines().filter(|line| line.contains("<failure")).peekable();
        assert!(failures.peek().is_some() && failures.all(|line| line.contains("NetworkPolicy")), "{junit}");
    }
    Ok(())
}

#[test]
fn a_wanted_denial_gets_no_fix_in_any_format() -> Result<()> {
    for (expect, has_fix) in [("allowed", true), ("denied", false)] {
        let check = as_check(&Incident(golden("canal-incident")), expect)?;
        for (format, fix) in [
            ("text", "  Fix "),
            ("text", "kubectl apply"),
            ("json", "\"fix\""),
            ("html", "<dt>Fix"),
            ("html", "kind: NetworkPolicy"),
        ] {
            let output = check.report(&["-o", format])?.stdout;
            assert_eq!(output.contains(fix), has_fix, "{fix} with --expect {expect}:\n{output}");
        }
    }
    Ok(())
}

#[test]
fn notes_are_no_warnings_and_follow_the_flows() -> Result<()> {
    let Some(mut page) =
        html::open(&as_check(&Incident(golden("canal-incident")), "allowed")?, "report.html")?
    else {
        return Ok(());
    };
    assert_eq!(page.shown("#warnings")?, [""; 0]);
    let notes = page.shown("#flows ~ #notes li")?;
    assert_eq!(
        notes,
        ["A sample of the nodes was tested.", "Not tested: certificates", "Not tested: other clients"]
    );
    Ok(())
}
