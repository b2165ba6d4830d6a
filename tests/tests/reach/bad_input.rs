//! What the objects don't settle is `unknown`, with the object named.

use serde_json::Value;

use crate::{CIS, Files, calico, cluster_with, network_policy, objects, text};

#[track_caller]
fn assert_unknown(files: &Files, words: &[&str]) {
    let answer = files.answer("deploy/shop/web", "pod/shop/db-0:5432");
    assert!(
        answer["result"] == "unknown" && words.iter().all(|it| text(&answer["reason"]).contains(it)),
        "{answer}"
    );
    let shown = files.text("--from deploy/shop/web --to pod/shop/db-0:5432");
    assert!(shown.starts_with('?') && words.iter().all(|it| shown.contains(it)), "{shown}");
}

fn global(spec: &str) -> Files {
    cluster_with(calico("GlobalNetworkPolicy", "name: guard", spec))
}

#[test]
fn a_selector_that_does_not_parse_is_named() {
    assert_unknown(&global(r#"selector: "app = 'db'""#), &["GlobalNetworkPolicy guard", "does not parse"]);
    let in_a_rule =
        global(r#"selector: "app == 'db'", ingress: [{action: Allow, source: {notSelector: "has("}}]"#);
    assert_unknown(&in_a_rule, &["guard has a notSelector"]);
    assert_eq!(in_a_rule.result("pod/shop/db-0", "deploy/shop/web"), "allowed");
    assert_unknown(&global(&format!("selector: '{}'", "(".repeat(200_000))), &["deeper than 64"]);
}

#[test]
fn a_kind_or_a_field_that_is_not_evaluated_is_named() {
    let cilium = |namespace| {
        format!(
            "apiVersion: cilium.io/v2\nkind: CiliumNetworkPolicy\nmetadata: {{name: l7, namespace: {namespace}}}\n"
        )
    };
    assert_unknown(&cluster_with(cilium("shop")), &["CiliumNetworkPolicy shop/l7"]);
    assert_eq!(cluster_with(cilium("dev")).result("deploy/shop/web", "svc/shop/db"), "allowed");
    assert_unknown(
        &global("egress: [{action: Allow, destination: {domains: [example.com]}}]"),
        &["guard", "domains"],
    );
    assert_unknown(
        &cluster_with(network_policy("shop", "podSelector: {}, ingress: [{form: []}]")),
        &["shop/own", "form"],
    );
}

#[test]
fn an_object_that_a_policy_needs_is_named() {
    assert_unknown(&objects(CIS), &["no pods", "pod/shop/db-0"]);
    assert_unknown(&global("serviceAccountSelector: has(vault)"), &["ServiceAccount shop/store"]);
    assert_unknown(&global("tier: security, ingress: [{action: Allow}]"), &["Tier security"]);
    assert_eq!(objects(CIS).result("10.42.1.10", "10.42.0.20:80"), "unknown");
    assert_eq!(objects(CIS).and("--apply", CIS).json("").0, 3);
}

#[test]
fn a_doubt_that_cannot_change_the_result_is_none() {
    let doubtful = "{action: Allow, source: {serviceAccounts: {selector: has(vault)}}}";
    assert_eq!(
        global(&format!("ingress: [{doubtful}, {{action: Allow}}]")).result("deploy/shop/web", "svc/shop/db"),
        "allowed"
    );
    assert_unknown(&global(&format!("ingress: [{doubtful}]")), &["ServiceAccount shop/default"]);
}

#[test]
fn every_command_gives_its_error_as_json_too() {
    for arguments in [
        "can-reach -o json",
        "can-reach --objects absent --apply absent -ojson",
        "check nonsense --output=json",
        "report absent.podpath --output json",
        "explain --ruleset absent --from 10.0.0.1 --to 10.0.0.2:80 -o json",
        "doctor --nonsense -o json",
        "trace --port nonsense -vo json",
    ] {
        let output = Files::default().run(arguments);
        let json: Value = serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{output:?}"));
        let first_line = text(&json["error"]).lines().next().unwrap();
        assert!(output.exit == 2 && json["schema"] == 1 && output.err.contains(first_line), "{output:?}");
    }
    assert_eq!(Files::default().run("trace --port nonsense -- curl -o json").out, "");
}
