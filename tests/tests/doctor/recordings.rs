//! `podpath doctor` on recordings of real flannel, Felix and kube-proxy. Needs no root.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use podpath_recording::{Reader, Record, Section, Writer};
use podpath_tests::pair::{list, plain};

use crate::{Checkup, text};

fn golden(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/golden").join(case)
}

fn checkup(path: &Path) -> Result<Checkup> {
    let run = plain().run(None, &["doctor".as_ref(), path.as_os_str(), "-ojson".as_ref()])?;
    Ok(Checkup { json: run.json()?, exit: run.status.code() })
}

#[test]
fn healthy_clusters_pass_every_comparison() -> Result<()> {
    for case in [
        "felix-3.32-nftables-healthy-service",
        "canal-nftflannel-healthy-pod",
        "k3s-nftproxy-healthy-nodeport",
    ] {
        let checkup = checkup(&golden(case))?;
        for check in ["firewall", "unique", "overlap", "pod_routes", "services", "backends"] {
            checkup.assert_passed(check);
        }
    }
    Ok(())
}

#[test]
fn the_node_to_fix_is_named_once() -> Result<()> {
    let mut outputs = Vec::new();
    for (case, check, word) in [
        ("k3s-vtep-mac-reply", "pod_routes", "MAC address"),
        ("canal-flannel-device-gone", "pod_routes", "no tunnel device"),
        ("k3s-proxy-stopped-backend-replaced", "services", "10.42.0.6:5432"),
    ] {
        let checkup = checkup(&golden(case))?;
        assert_eq!(checkup.finding(check, &[word])["node"], "server-2");
        assert_eq!(list(&checkup.json["findings"]).len(), 1, "{:#}", checkup.json);
        outputs.push(checkup.json);
    }
    podpath_tests::hold_to_schema("doctor_nodes", &outputs)
}

#[test]
fn a_check_that_lacks_a_section_says_so() -> Result<()> {
    let mut reader = Reader::open(&golden("canal-nftflannel-healthy-pod").join("server-1.podpath"))?;
    let file = tempfile::NamedTempFile::new()?;
    let mut writer = Writer::new(file.as_file(), reader.header())?;
    for record in &mut reader {
        let Record::Snapshot(mut snapshot) = record? else { continue };
        let without_routes = Arc::make_mut(&mut snapshot);
        without_routes.routes.clear();
        without_routes.sections.remove(&Section::Routes);
        writer.write(&Record::Snapshot(snapshot))?;
    }
    writer.finish()?;

    let checkup = checkup(file.path())?;
    assert_eq!(checkup.exit, Some(3), "{:#}", checkup.json);
    for name in ["reverse_path", "firewall", "overlap"] {
        let check = list(&checkup.json["checks"]).iter().find(|it| it["name"] == name).expect("such a check");
        assert!(check["status"] == "unknown" && text(&check["summary"]).contains("routes"), "{check}");
    }
    Ok(())
}
