//! `iptables -nvL` and `nft -j`. The test `oracle` holds both to the kernel's trace.

use crate::{ADMITTED, DENIED, SETS, TO_NODE, rules};

const LISTED: &str = include_str!("../../fixtures/bundles/nft/rancher/networking/iptables");
const SAVED: &str = include_str!("../../fixtures/bundles/nft/rancher/networking/iptablessave");

fn input(rows: &str) -> String {
    format!(
        "Chain INPUT (policy ACCEPT 0 packets, 0 bytes)\n pkts bytes target prot opt in out source destination\n{rows}\n"
    )
}

#[test]
fn a_listing_names_the_rule_that_the_saved_rules_name() {
    for question in [DENIED, ADMITTED] {
        let saved = rules(SAVED).and("--ipsets", SETS).json(question);
        let listed = rules(LISTED).and("--ipsets", SETS).json(question);
        assert_eq!((&listed["rule"], &listed["policies"]), (&saved["rule"], &saved["policies"]));
        assert!(listed["premises"].to_string().contains("shows one table"), "{listed:#}");
        assert_eq!(rules(LISTED).and("--ruleset", SAVED).and("--ipsets", SETS).json(question), saved);
    }
}

#[test]
fn what_a_listing_does_not_show_is_undecided() {
    let question = format!("{TO_NODE}:80");
    let row = |details: &str| rules(input(&format!("0 0 DROP 6 -- * * 0.0.0.0/0 0.0.0.0/0 {details}")));
    assert_eq!(row("tcp dpt:80").verdict(&question), "drop INPUT 1");
    for details in
        ["tcp dpt:80 UNKNOWN match `x'", "tcp dpt:80 u32 \"0x0=0x1\"", "STRING match \"tcp dpt:81\""]
    {
        row(details).declines(&question, 3, "the listing does not show");
    }
    rules(input("0 0 DROP 6 -- * *")).declines(&question, 3, "UNREAD");
    rules(input("0 0 lost 6 -- * * 0.0.0.0/0 0.0.0.0/0")).declines(&question, 3, "lost");
}

#[test]
fn json_is_read_however_it_is_laid_out_and_what_is_not_known_decides_nothing() {
    let document = |statement: serde_json::Value| {
        let place = serde_json::json!({"family": "inet", "table": "host"});
        let with = |mut fields: serde_json::Value| {
            fields.as_object_mut().unwrap().extend(place.as_object().unwrap().clone());
            fields
        };
        let port = serde_json::json!({"payload": {"protocol": "tcp", "field": "dport"}});
        serde_json::json!({"nftables": [
            {"table": {"family": "inet", "name": "host"}},
            {"chain": with(serde_json::json!({"name": "in", "type": "filter", "hook": "input", "prio": 0, "policy": "accept"}))},
            {"rule": with(serde_json::json!({"chain": "in", "comment": "a \" accept\n}",
                "expr": [{"match": {"op": "==", "left": port, "right": 80}}, statement, {"drop": null}]}))},
        ]})
    };
    let counted = document(serde_json::json!({"counter": null}));
    for text in [format!("{counted}"), format!("$ nft -j list ruleset | jq .\n{counted:#}\n$ ")] {
        assert_eq!(rules(&text).verdict(&format!("{TO_NODE}:80")), "drop in 1");
        assert_eq!(rules(&text).verdict(&format!("{TO_NODE}:81")), "accept in policy");
    }
    let novel = document(serde_json::json!({"novel": {}}));
    rules(novel.to_string()).declines(&format!("{TO_NODE}:80"), 3, "json:novel");
}
