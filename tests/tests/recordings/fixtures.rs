//! A recording opens in every later release. `tests/fixtures/vN/` has real ones of each format version, which are
//! never made anew: `podpath verify --keep DIR metrics-server` wrote them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use podpath_tests::pair::{list, plain, records};

use crate::{PREAMBLE, Parts};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1").join(name)
}

fn servers() -> [PathBuf; 3] {
    ["server-1", "server-2", "server-3"].map(|node| fixture(&format!("{node}.podpath")))
}

#[test]
fn version_1_opens_whole() -> Result<()> {
    for file in servers() {
        assert_eq!(Parts::of(&file)?.preamble[PREAMBLE - 4..], 1u32.to_le_bytes());
        let records = records(&file)?;
        assert_eq!(records.len(), Parts::of(&file)?.frames.len());
        assert!(records.last().is_some_and(|last| last["record"] == "end"));
        let events: Vec<_> = records.iter().filter(|record| record["record"] == "event").collect();
        assert!(!events.is_empty() && events.iter().all(|event| event["packet"].is_object()), "{events:#?}");
    }
    Ok(())
}

#[test]
fn version_1_gives_the_verdicts_on_the_metrics_server() -> Result<()> {
    let objects = fixture("objects.json");
    for objects in [None, Some(objects.as_path())] {
        let run = plain().report(&servers(), objects, &["-o", "json"])?;
        assert_eq!((run.status.code(), run.stderr.as_str()), (Some(1), ""));
        let report = run.json()?;
        let verdicts = list(&report["flows"]).iter().map(|flow| &flow["verdict"]);
        let (dropped, others): (Vec<_>, Vec<_>) = verdicts.partition(|it| it["outcome"] == "dropped");
        assert!(matches!(others[..], [own] if own["outcome"] == "delivered"), "{others:#?}");
        assert_eq!(dropped.len(), 2);
        for verdict in dropped {
            assert_eq!([&verdict["cause"], &verdict["node"]], ["network_policy", "server-1"]);
            assert_eq!(list(&verdict["policies"]), ["kube-system/default-network-policy"]);
            assert!(verdict["rule"]["counter_delta"].as_u64() > Some(0), "{verdict:#}");
        }
    }
    Ok(())
}

/// `verify short-lived-pod` wrote these on a slow machine. No snapshot lies between the last drop and the pod's end.
#[test]
fn a_rule_is_named_that_was_read_only_between_its_drops() -> Result<()> {
    let files = ["a", "b"].map(|node| fixture(&format!("../short-lived-pod/node-{node}.podpath")));
    let report = plain().report(&files, None, &["-o", "json"])?.json()?;
    let verdict = &report["flows"][0]["verdict"];
    assert_eq!([&verdict["cause"], &verdict["evidence"]], ["network_policy", "inferred"]);
    assert_eq!(list(&verdict["policies"]), ["shop/guard"]);
    Ok(())
}

/// From `verify no-endpoints-from-host`. A reject in OUTPUT has delivered its error by the time that the SYN is freed,
/// and here no event follows.
#[test]
fn an_error_that_is_recorded_before_its_syn_is_the_refusal() -> Result<()> {
    let report =
        plain().report(&[fixture("../refused-at-once/node-a.podpath")], None, &["-o", "json"])?.json()?;
    let mut verdicts = list(&report["flows"]).iter().map(|flow| &flow["verdict"]);
    let verdict = verdicts.find(|verdict| verdict["cause"] == "no_endpoints");
    assert!(verdict.is_some_and(|verdict| verdict["outcome"] == "refused"), "{report:#}");
    Ok(())
}
