//! The folders of `check -w`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::search::Originals;
use crate::{Site, files_in, fixture, podpath};

fn restored(site: &Site, run: podpath_lab::Finished) -> Value {
    serde_json::from_str(&site.restore(&run.with_verdicts().unwrap().stdout)).unwrap()
}

#[test]
fn a_checks_answer_maps_back_and_a_later_run_is_its_baseline() {
    let (site, check) = (Site::new(), fixture("released/check"));
    let first = site.redact(&[&check], "first");
    assert_eq!(Originals::of(&check).found_in(&first), BTreeSet::new());
    let [report, checkup] =
        ["report", "doctor"].map(|command| podpath!(command, check, "-o", "json").json().unwrap());
    assert_eq!(restored(&site, podpath!("report", first, "-o", "json"))["check"], report["check"]);
    assert_eq!(restored(&site, podpath!("doctor", first, "-o", "json"))["findings"], checkup["findings"]);

    // The key learns other names in between.
    site.redact(&[fixture("golden/k3s-incident")], "other");
    let second = site.redact(&[&check], "second");
    let contents = |folder| files_in(folder).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    assert!(contents(&first) == contents(&second));
    let compared = podpath!("report", second, "--baseline", first, "-o", "json").json().unwrap();
    assert_eq!(compared["baseline"]["changes"], json!([]));
}

#[test]
fn urls_certificates_and_sentences_lose_their_names_and_keep_their_fault() {
    let site = Site::new();
    for file in files_in(&fixture("released/check")) {
        site.file(&format!("check/{}", file.file_name().unwrap().display()), fs::read(&file).unwrap());
    }
    let mut log: Value = serde_json::from_slice(&fs::read(site.path("check/check.json")).unwrap()).unwrap();
    let certificate = json!({
        "subject": "CN=*.Acme.com,O=Acme Bank", "issuer": "CN=Acme CA", "common_name": "*.Acme.com",
        "names": ["*.Acme.com"], "addresses": ["198.18.77.1"], "not_before": "2026-01-02T04:07:11Z",
        "not_after": "2036-01-02T04:07:11Z", "seen_at": "2026-12-25T15:25:58Z", "chain": "trusted",
    });
    for (attempt, host) in [(1, "pay.acme.com"), (2, "pay.eu.acme.com")] {
        let attempt = &mut log["attempts"][attempt];
        attempt["seen"]["certificate"] = certificate.clone();
        attempt["seen"]["remark"] = "answered acme".into();
        let more = json!({
            "host": host, "question": host, "search": [format!("{host}.acme.local")], "http": {"path": "/acme"},
            "tls": {"hosts": [host], "trust": {"bundle": "the caBundle of webhook/acme"}},
        });
        attempt["aim"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    log["target"] = "https://pay.acme.com/acme".into();
    log["notes"] = json!(["shop/web-1 has acme.com in its hosts file, as 198.18.77.1."]);
    log["absences"] =
        json!([{"node": "root@acme-7", "why": "ssh: connect to host acme-7 port 22: Connection refused"}]);
    log["defects"] = json!([{"target": "svc/acme/api", "why": "acme", "command": ["kubectl", "-n", "acme", "logs", "acme"]}]);
    log["examined"] = json!({"agent-1": {
        "hostname": "ACME", "node": {"name": "agent-1", "source": "/etc/acme/config.yaml"}, "node_addresses": ["198.18.77.1"],
        "certificates": [{"path": "/srv/acme/kubelet.crt", "certificate": certificate}], "read_at": "2026-12-25T15:25:58Z",
    }});
    log["later_field"] = "acme".into();
    site.file("check/check.json", log.to_string());

    let shared = site.redact(&[site.path("check")], "shared");
    let text = fs::read_to_string(shared.join("check.json")).unwrap().to_lowercase();
    assert!(["acme", "bank", "198.18", "04:07:11", "shop"].iter().all(|it| !text.contains(it)), "{text}");
    assert!(text.contains("port 22: connection refused"), "{text}");
    let faults = |folder| {
        let check = podpath!("report", folder, "-o", "json").json().unwrap()["check"].take();
        let causes = ["trials", "findings"]
            .map(|it| check[it].as_array().unwrap().iter().map(|it| it["cause"].clone()));
        causes.into_iter().flatten().collect::<Vec<_>>()
    };
    assert_eq!(faults(site.path("check"))[1..3], [Value::Null, "certificate".into()]);
    assert_eq!(faults(shared), faults(site.path("check")));
}
