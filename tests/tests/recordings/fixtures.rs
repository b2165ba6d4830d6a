//! A recording opens in every later release. `tests/fixtures/vN/` has real ones of each format version, which are
//! never made anew: `podpath verify --keep DIR metrics-server` wrote them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use podpath_tests::pair::{list, plain, records};

use crate::{PREAMBLE, Parts};

const VERSIONS: [u32; 2] = [1, 2];
/// Such a record is a part of the snapshot after it.
const DUMP: u8 = 8;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn servers(version: u32) -> [PathBuf; 3] {
    ["server-1", "server-2", "server-3"].map(|node| fixture(&format!("v{version}/{node}.podpath")))
}

#[test]
fn each_version_opens_whole() -> Result<()> {
    for (version, file) in
        VERSIONS.into_iter().flat_map(|version| servers(version).map(|file| (version, file)))
    {
        let (parts, records) = (Parts::of(&file)?, records(&file)?);
        assert_eq!(parts.preamble[PREAMBLE - 4..], version.to_le_bytes());
        assert_eq!(records.len(), parts.frames.iter().filter(|(tag, _)| *tag != DUMP).count());
        assert!(records.last().is_some_and(|last| last["record"] == "end"));
        let events: Vec<_> = records.iter().filter(|record| record["record"] == "event").collect();
        assert!(!events.is_empty() && events.iter().all(|event| event["packet"].is_object()), "{events:#?}");
    }
    Ok(())
}

#[test]
fn each_version_gives_the_verdicts_on_the_metrics_server() -> Result<()> {
    for (version, has_objects) in VERSIONS.into_iter().flat_map(|version| [(version, false), (version, true)])
    {
        let objects = has_objects.then(|| fixture(&format!("v{version}/objects.json")));
        let run = plain().report(&servers(version), objects.as_deref(), &["-o", "json"])?;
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
    let files = ["a", "b"].map(|node| fixture(&format!("short-lived-pod/node-{node}.podpath")));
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
        plain().report(&[fixture("refused-at-once/node-a.podpath")], None, &["-o", "json"])?.json()?;
    let mut verdicts = list(&report["flows"]).iter().map(|flow| &flow["verdict"]);
    let verdict = verdicts.find(|verdict| verdict["cause"] == "no_endpoints");
    assert!(verdict.is_some_and(|verdict| verdict["outcome"] == "refused"), "{report:#}");
    Ok(())
}

/// `verify mixed-traffic` wrote these on 5.10. Two replies missed reverse NAT and drew resets, which Calico dropped as
/// invalid. The client got all of its 8 MiB.
#[test]
fn a_reset_that_the_server_outlived_did_not_end_the_connection() -> Result<()> {
    let files = ["a", "b"].map(|node| fixture(&format!("stray-reset/node-{node}.podpath")));
    let report = plain().report(&files, None, &["-o", "json"])?.json()?;
    assert_eq!(podpath_tests::pair::verdict(&report, 47449)?["outcome"], "delivered", "{report:#}");
    Ok(())
}

/// `verify tunnel-down` wrote these on 6.1. The kernel skipped the drop probe only at the second of the two SYNs.
#[test]
fn a_packet_is_lost_if_one_of_its_copies_cannot_have_been_dropped_unseen() -> Result<()> {
    let files = ["a", "b"].map(|node| fixture(&format!("drop-probe-skipped/node-{node}.podpath")));
    assert!(records(&files[0])?.iter().any(|record| record["only_drops"] == true));
    let report = plain().report(&files, None, &["-o", "json"])?.json()?;
    assert_eq!(report["flows"][0]["verdict"]["outcome"], "lost", "{report:#}");
    Ok(())
}
