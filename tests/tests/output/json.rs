//! What scripts read.

use anyhow::Result;
use podpath_lab::Seen;
use podpath_tests::hold_to_schema;
use podpath_tests::pair::{Pair, list, plain};
use serde_json::json;

use crate::incident::{INCIDENTS, MARKUP};

#[test]
fn reports_hold_to_the_schema() -> Result<()> {
    let mut reports = Vec::new();
    for incident in [&INCIDENTS.metrics, &INCIDENTS.hostile, &INCIDENTS.quiet] {
        reports.push(incident.report(&["-o", "json"])?.json()?);
        reports.push(incident.report(&["-o", "json", "--verbose"])?.json()?);
    }
    assert!(list(&reports[1]["flows"]).iter().any(|flow| flow["steps"].is_array()));
    assert!(reports[2].to_string().contains(MARKUP));
    hold_to_schema("report", &reports)
}

#[test]
fn the_references_example_holds_to_the_schema() -> Result<()> {
    let (_, example) = include_str!("../../../docs/reference.md").split_once("```json").unwrap();
    hold_to_schema("report", &[serde_json::from_str(example.split("```").next().unwrap())?])
}

#[test]
fn the_schema_refuses_what_it_does_not_describe() -> Result<()> {
    let mut report = INCIDENTS.metrics.report(&["-o", "json"])?.json()?;
    report["flows"][0]["hops"][0]["colour"] = json!("red");
    report["flows"][0]["verdict"]["outcome"] = json!("fine");
    if crate::has("/usr/bin/jsonschema") {
        let error = hold_to_schema("report", &[report]).unwrap_err().to_string();
        assert!(error.contains("colour") && error.contains("fine"), "{error}");
    }
    Ok(())
}

#[test]
fn trace_doctor_and_explain_hold_to_the_schema() -> Result<()> {
    let pair = Pair::up()?;
    let (lab, podpath) = (&pair.lab, plain());
    let node = lab.at(&lab.cluster.nodes[0].name)?;
    let trace = podpath.trace(node, &["--hooks", "-o", "json"])?;
    pair.call(9, Seen::Refused)?;
    let traced = trace.stop()?.json()?;
    assert_eq!(list(&traced["flows"]).len(), 1);
    hold_to_schema("report", &[traced])?;

    node.run("sysctl net.ipv4.ip_forward=0")?;
    let checkup = podpath.run(Some(node), &["doctor", "-o", "json"])?.json()?;
    assert!(!list(&checkup["findings"]).is_empty());
    hold_to_schema("doctor", &[checkup])?;

    let mut explanations = Vec::new();
    for rule in ["-j ACCEPT", "-j REJECT", "-m statistic --mode random --probability 0.5 -j DROP"] {
        node.run(&format!("iptables-nft -I INPUT {rule}"))?;
        let rules = pair.file("rules");
        std::fs::write(&rules, node.run("iptables-nft-save")?)?;
        let question = ["--from", "192.0.2.1", "--to", "192.0.2.2:80", "--in", "eth0", "-o", "json"];
        explanations
            .push(podpath.run(None, &[&["explain", "--ruleset", &rules], &question[..]].concat())?.json()?);
    }
    assert_eq!(
        explanations.iter().map(|it| &it["result"]).collect::<Vec<_>>(),
        ["accept", "reject", "unknown"]
    );
    hold_to_schema("explain", &explanations)
}

#[test]
fn junit_has_a_case_for_each_client_and_target() -> Result<()> {
    if !crate::has("python3") {
        return Ok(());
    }
    let count = "import sys, xml.etree.ElementTree as xml\n\
                 cases = xml.parse(sys.argv[1]).findall('.//testcase')\n\
                 print(*sorted(''.join(part.tag for part in case) or 'passed' for case in cases))";
    for (incident, expected) in [
        (&INCIDENTS.metrics, "failure failure passed\n"),
        (&INCIDENTS.hostile, "failure failure\n"),
        (&INCIDENTS.quiet, "error\n"),
    ] {
        let file = incident.save("junit", "report.xml")?;
        let read = std::process::Command::new("python3").args(["-c", count]).arg(file).output()?;
        assert_eq!(String::from_utf8_lossy(&read.stdout), expected, "{read:?}");
    }
    Ok(())
}
