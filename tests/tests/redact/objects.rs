//! Saved objects: policies must decide as before, and nothing else may be left.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use podpath_tests::pair::list;
use serde_json::{Value, json};

use crate::{Site, files_in, fixture, podpath, run};

/// The redacted objects, and what each of these clients or targets is called in them. They ride along as the host
/// names of an Ingress, which bears on no policy.
fn redact_with(
    site: &Site,
    saved: &str,
    references: &BTreeSet<&str>,
    folder: &str,
) -> BTreeMap<String, String> {
    let parts: Vec<_> =
        references.iter().map(|it| it.split_at(it.find('/').map_or(0, |slash| slash + 1))).collect();
    let hosts: Vec<_> = parts.iter().map(|(_, name)| json!({ "hostname": name })).collect();
    let ingress =
        json!({"kind": "Ingress", "metadata": {"name": "x"}, "status": {"loadBalancer": {"ingress": hosts}}});
    let inputs = [site.file("saved.yaml", saved), site.file("ingress.json", ingress.to_string())];
    let objects: Value =
        serde_json::from_slice(&fs::read(site.redact(&inputs, folder).join("objects.json")).unwrap())
            .unwrap();
    let hosts = list(&list(&objects["items"]).last().unwrap()["status"]["loadBalancer"]["ingress"]);
    let names = parts.iter().zip(hosts).map(|((kind, old), new)| {
        (format!("{kind}{old}"), format!("{kind}{}", new["hostname"].as_str().unwrap()))
    });
    names.collect()
}

fn answers(objects: &Path, flags: impl IntoIterator<Item = String>) -> Vec<Value> {
    let fixed = ["can-reach", "-o", "json", "--objects"].map(str::to_owned);
    let words: Vec<String> = fixed.into_iter().chain([objects.display().to_string()]).chain(flags).collect();
    let run = run(&words.iter().map(AsRef::as_ref).collect::<Vec<_>>());
    list(&run.with_verdicts().unwrap().json().unwrap()["answers"]).to_vec()
}

/// Among them are policies and tiers of equal order, which Felix tries by name.
#[test]
fn the_answers_that_were_measured_with_felix_still_hold() {
    let site = Site::new();
    let archive = zstd::Decoder::new(fs::File::open(fixture("policy.tar.zst")).unwrap()).unwrap();
    tar::Archive::new(archive).unpack(site.path("sets")).unwrap();
    for (number, set) in files_in(&site.path("sets")).iter().enumerate() {
        let measured = fs::read_to_string(set.join("answers.tsv")).unwrap();
        let rows = measured.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>());
        let rows: Vec<_> = rows.filter(|row| row[2].eq_ignore_ascii_case("tcp")).collect();
        let (saved, folder) = (fs::read_to_string(set.join("objects.json")).unwrap(), number.to_string());
        let names =
            redact_with(&site, &saved, &rows.iter().flat_map(|row| [row[0], row[1]]).collect(), &folder);
        let flags = rows.iter().flat_map(|row| {
            [format!("--from={}", names[row[0]]), format!("--to={}:{}", names[row[1]], row[3])]
        });
        let answers = answers(&site.path(&folder).join("objects.json"), flags.collect::<BTreeSet<_>>());
        let probe =
            |answer: &Value| json!([answer["from"], answer["to"], answer["port"].to_string()]).to_string();
        let results: BTreeMap<_, _> =
            answers.iter().map(|answer| (probe(answer), &answer["result"])).collect();
        for row in rows {
            let result = results[&json!([names[row[0]], names[row[1]], row[3]]).to_string()];
            assert_eq!(result, row[4], "{}: {row:?}", set.display());
        }
    }
}

const SAVED: &str = r#"root@acme-jump:~# kubectl get all -A -o yaml
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Secret, metadata: {name: acme}, data: {password: acme}}
- apiVersion: v1
  kind: Node
  metadata:
    name: ip-10-77-0-1.acme.internal
    labels: {node-role.kubernetes.io/acme: ""}
    annotations:
      projectcalico.org/IPv4Address: 10.77.0.1/24
      projectcalico.org/labels: '{"acme":"acme"}'
      rke2.io/node-args: '["server","--token","acme","--cluster-domain","acme.local"]'
  spec: {providerID: "aws:///acme"}
  status:
    images: [{names: [registry.acme/acme]}]
    nodeInfo: {machineID: acme, bootID: acme, kubeletVersion: v1.34.1+acme}
- apiVersion: v1
  kind: Pod
  metadata: {name: acme-db, namespace: acme, labels: {acme.com/tier: acmedb, version: 2}, annotations: {note: acme}}
  spec:
    containers:
    - {name: acme, image: acme, args: [--acme], env: [{name: ACME, value: acme}], ports: [{name: acme, containerPort: 1}]}
  status: {phase: Running, podIP: 10.77.1.1, message: acme}
- {apiVersion: v1, kind: Pod, metadata: {name: acme-eu, namespace: acme, labels: {site: acmeparis}}, status: {podIP: 10.77.1.2}}
- {apiVersion: v1, kind: Pod, metadata: {name: acme-us, namespace: acme, labels: {site: acmeohio}}, status: {podIP: 10.77.2.3}}
- apiVersion: admissionregistration.k8s.io/v1
  kind: MutatingWebhookConfiguration
  metadata: {name: acme}
  webhooks: [{name: acme, clientConfig: {url: "https://hook.acme.com:8443/acme", caBundle: acme}}]
- {apiVersion: acme.com/v1, kind: AcmeNetworkPolicy, metadata: {name: acme, namespace: acme2}, spec: {acme: acme}}
- apiVersion: projectcalico.org/v3
  kind: NetworkPolicy
  metadata: {name: acme, namespace: acme}
  spec:
    selector: acme.com/tier ends with 'edb' && version == "2"
    ingress:
    - {action: Allow, protocol: TCP, destination: {ports: [acme]}, source: {selector: "site starts with 'acmep'"}}
    - {action: Allow, protocol: TCP, destination: {ports: [2]}, source: {selector: "!(site contains 'par' || has(acme))"}}
    - {action: Allow, protocol: TCP, destination: {ports: [3]}, source: {nets: [10.77.0.0/23]}, metadata: {annotations: {acme: acme}}}
    - {action: Allow, protocol: TCP, destination: {ports: [4]}, http: {paths: [{exact: /acme}]}}
    - {action: Allow, protocol: TCP, destination: {ports: [5]}, acme: acme}
"#;

#[test]
fn parts_of_values_match_as_before_and_what_is_not_evaluated_stays_unknown() {
    let site = Site::new();
    let pods = ["pod/acme/acme-eu", "pod/acme/acme-us", "pod/acme/acme-db"];
    let names = redact_with(&site, &SAVED.replace('\n', "\r\n"), &pods.into(), "shared");
    let objects = site.path("shared/objects.json");
    let text = fs::read_to_string(&objects).unwrap().to_lowercase();
    assert!(["acme", "10.77", "10-77", "edb", "paris"].iter().all(|it| !text.contains(it)), "{text}");
    let results = |client: &str| {
        let targets = (1..=5).map(|port| format!("--to={}:{port}", names[pods[2]]));
        let answers = answers(&objects, targets.chain([format!("--from={}", names[client])]));
        answers.iter().map(|answer| answer["result"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(results(pods[0]), ["allowed", "denied", "allowed", "unknown", "unknown"]);
    assert_eq!(results(pods[1]), ["denied", "allowed", "denied", "unknown", "unknown"]);
}

#[test]
fn a_fix_for_the_result_works_on_the_originals_once_it_is_mapped_back() {
    let (site, case) = (Site::new(), fixture("golden/felix-3.30-nft-egress-and-ingress"));
    let fix = podpath!("report", site.redact(&[&case], "shared"), "-o", "fix").stdout;
    let results = |manifests: &str| {
        let run = podpath!("report", case, "-o", "json", "--apply", site.file("fix.yaml", manifests));
        list(&run.json().unwrap()["answers"])
            .iter()
            .map(|it| it["result"].to_string())
            .collect::<BTreeSet<_>>()
    };
    assert!(results(&fix).contains("\"denied\""));
    assert_eq!(results(&site.restore(&fix)), ["\"allowed\"".to_owned()].into());
}
