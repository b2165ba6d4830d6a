//! What the objects add where the rules lack their sets, or enforce no policy.

use super::*;

const ACCEPTING: &str = "*filter\n:INPUT ACCEPT [0:0]\n:FORWARD ACCEPT [0:0]\n:OUTPUT ACCEPT [0:0]\n";
const TO_SERVER: &str = "--to 10.42.0.7:80 --in vxlan.calico --out cali1a";

/// A second pod of the server's namespace, which its policy allows.
fn objects() -> String {
    let neighbour = "kind: Pod\nmetadata: {name: cart, namespace: shop}\nstatus: {podIP: 10.42.81.200}\n";
    format!("{OBJECTS}\n---\n{neighbour}")
}

fn accepting(chains: &str) -> Files {
    rules(format!("{ACCEPTING}{chains}COMMIT\n")).and("--objects", objects())
}

#[test]
fn the_objects_give_the_answer_that_the_missing_sets_would() {
    let (with_sets, with_objects) =
        (rules(CALICO).and("--ipsets", SETS), rules(CALICO).and("--objects", objects()));
    for question in [DENIED, ADMITTED] {
        assert_eq!(with_objects.json(question)["result"], with_sets.json(question)["result"]);
        assert_eq!(with_objects.json(question)["evidence"], "inferred");
    }
    assert_eq!(with_objects.verdict(DENIED), with_sets.verdict(DENIED));
}

#[test]
fn objects_with_other_policies_than_the_chain_settle_nothing() {
    let renamed = objects().replace("name: own", "name: other");
    assert_eq!(rules(CALICO).and("--objects", renamed).verdict(DENIED), "unknown");
}

#[test]
fn under_cilium_the_objects_decide() {
    let cilium = accepting(":CILIUM_FORWARD - [0:0]\n");
    let denied = cilium.json(DENIED);
    assert_eq!(
        [&denied["result"], &denied["evidence"], &denied["policies"][0]],
        ["drop", "inferred", "shop/own"]
    );
    assert_eq!(cilium.json(ADMITTED)["result"], "accept");
    let fix = cilium.ask(&format!("{DENIED} -o fix")).out;
    assert!(fix.contains("kind: NetworkPolicy") && fix.contains("Cilium"), "{fix}");
}

#[test]
fn rules_that_accept_what_the_objects_deny_never_get_a_bare_accept() {
    accepting("").declines(DENIED, 3, "shop/own");
    let elsewhere = accepting(":KUBE-NWPLCY-DEFAULT - [0:0]\n").json(DENIED);
    assert_eq!(elsewhere["result"], "accept");
    assert!(elsewhere["summary"].to_string().contains("shop/own"), "{elsewhere}");
    assert_eq!(
        accepting("").json(&format!("--from 10.42.81.192 {TO_SERVER} --state established"))["result"],
        "accept"
    );
}
