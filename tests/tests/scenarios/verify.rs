//! `podpath verify`: that every scenario passes, and that one can fail.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use podpath_lab::scenario::{A, B, CLIENT, Scenario, Suite, Trial, TrialResult, from};
use podpath_lab::{Podpath, Tools, scenarios};
use serde_json::Value;

fn podpath() -> Podpath {
    Podpath::new(podpath_tests::podpath())
}

fn trial(scenario: &Scenario) -> Result<Trial> {
    let folder = tempfile::tempdir()?;
    Ok(Suite::new(podpath(), Tools::default(), Some(folder.path().into()))?.run(scenario))
}

/// The words of the table's row for a scenario.
fn row<'a>(table: &'a str, name: &str) -> Vec<&'a str> {
    let mut rows = table.lines().filter(|line| !line.starts_with(' ')).map(|line| line.split_whitespace());
    rows.find_map(|mut words| (words.next() == Some(name)).then(|| words.take(2).collect()))
        .unwrap_or_default()
}

#[test]
fn every_scenario_passes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let junit = folder.path().join("junit.xml");
    let (junit_path, kept) = (junit.to_str().unwrap(), folder.path().to_str().unwrap());
    let run = podpath().run(None, &["verify", "--jobs", "6", "--junit", junit_path, "--keep", kept])?;
    println!("{}", run.stdout);
    assert_eq!(run.status.code(), Some(0), "{}", run.stderr);

    let (all, junit) = (scenarios::all(), std::fs::read_to_string(junit)?);
    for scenario in &all {
        let row = row(&run.stdout, &scenario.name);
        assert!(
            row == ["ok", "ok"] || (scenario.is_optional() && row.contains(&"skipped")),
            "{}",
            scenario.name
        );
    }
    assert_eq!(junit.matches("<testcase ").count(), all.len());
    assert!(!junit.contains("<failure"));

    let reports =
        all.iter().filter_map(|it| std::fs::read(folder.path().join(&it.name).join("report.json")).ok());
    let reports: Vec<Value> = reports.map(|json| serde_json::from_slice(&json)).collect::<Result<_, _>>()?;
    let flows = reports.iter().flat_map(|report| report["flows"].as_array().unwrap());
    let causes: BTreeSet<_> = flows.filter_map(|flow| flow["verdict"]["cause"].as_str()).collect();
    // The other two need a machine of their own, and the VMs have them.
    assert!(causes.len() >= 18, "{causes:?}");
    let page = include_str!("../../../docs/causes.md");
    for cause in causes {
        assert!(page.contains(&format!("# {cause}\n")), "docs/causes.md lacks {cause}");
    }
    podpath_tests::hold_to_schema("report", &reports)
}

#[test]
fn a_firewall_that_lets_the_packet_through_fails_the_kernels_column() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let real = Tools::default().command("iptables-nft")?;
    let shim = folder.path().join("iptables-nft");
    let script =
        format!("#!/bin/sh\ncase \"$*\" in *DROP) exit 0;; esac\nexec {:?} \"$@\"\n", real.get_program());
    std::fs::write(&shim, script)?;
    std::fs::set_permissions(&shim, std::fs::Permissions::from_mode(0o755))?;

    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH")?);
    let junit = folder.path().join("junit.xml");
    let podpath = podpath().env("PATH", path).env("TMPDIR", folder.path());
    let run = podpath
        .run(None, &["verify", "forward-dropped", "pod-to-pod", "--junit", junit.to_str().unwrap()])?;

    assert_eq!(run.status.code(), Some(1), "{}{}", run.stdout, run.stderr);
    assert_eq!(row(&run.stdout, "forward-dropped"), ["FAILED", "-"]);
    assert_eq!(row(&run.stdout, "pod-to-pod"), ["ok", "ok"]);
    assert!(std::fs::read_to_string(junit)?.contains(r#"type="kernel""#));
    let kept = run.stdout.split_whitespace().skip_while(|&word| word != "Recordings:").nth(1).unwrap();
    let kept = std::path::Path::new(kept);
    assert!(kept.join("node-b.podpath").exists());
    assert!(!kept.with_file_name("pod-to-pod").exists());
    Ok(())
}

#[test]
fn a_wrong_expectation_fails_podpaths_column() -> Result<()> {
    let dropped = Scenario::new("wrong", "").run(B, "<iptables> -I FORWARD -j DROP");
    for (flow, mismatch) in [
        (from(CLIENT).dropped("firewall", A), "node is node-b, not node-a"),
        (from(CLIENT).dropped("network_policy", B), "cause is firewall, not network_policy"),
    ] {
        let trial = trial(&dropped.clone().flow(flow))?;
        assert_eq!(trial.kernel, TrialResult::Right);
        assert!(trial.failed() && trial.podpath.problems()[0].contains(mismatch), "{trial:?}");
    }
    Ok(())
}

#[test]
fn a_running_trace_that_lacks_a_verdict_fails_podpaths_column() -> Result<()> {
    let healthy = Scenario::new("wrong", "").flow(from(CLIENT).delivered(B));
    let trial = trial(&healthy.step(|stage| stage.wait_for_live_verdict("no such verdict")))?;
    assert_eq!(trial.kernel, TrialResult::NotReached);
    assert!(trial.podpath.problems()[0].contains("no such verdict"), "{trial:?}");
    Ok(())
}

#[test]
fn a_scenario_that_does_not_exist_is_an_error() -> Result<()> {
    let run = podpath().run(None, &["verify", "metrics-sever"])?;
    assert_eq!(run.status.code(), Some(2));
    assert!(run.stderr.contains("metrics-sever") && run.stderr.contains("--list"), "{}", run.stderr);
    Ok(())
}

/// `PODPATH_SOAK_ROUNDS=400` makes it last ten minutes.
#[test]
fn mixed_healthy_traffic_gives_no_fault() -> Result<()> {
    let rounds = std::env::var("PODPATH_SOAK_ROUNDS").map_or(Ok(3), |rounds| rounds.parse())?;
    let trial = trial(&scenarios::healthy::mixed(rounds))?;
    assert!(trial.passed(), "{trial:?}");
    Ok(())
}
