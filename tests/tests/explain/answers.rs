//! The answers for whole, clean dumps.

use serde_json::json;

use crate::*;

fn calico() -> Files {
    rules(CALICO).and("--ipsets", SETS)
}

#[test]
fn a_policy_drop_names_the_rule_and_the_policy() {
    let json = calico().json(DENIED);
    let rule = &json["rule"];
    assert_eq!(
        [&json["result"], &json["cause"], &rule["backend"], &rule["table"]],
        ["drop", "network_policy", "iptables-nft", "filter"]
    );
    assert_eq!((&rule["chain"], &rule["index"]), (&json!("cali-tw-cali1a"), &json!(7)));
    assert!(CALICO.contains(&format!("[3:180] {}\n", rule["text"].as_str().unwrap())));
    assert_eq!(json["policies"], json!(["shop/own"]));
    assert_eq!(json["steps"].as_array().unwrap().last().unwrap()["text"], rule["text"]);
    assert_eq!(calico().verdict(ADMITTED), "accept FORWARD 3");
    assert_eq!(calico().verdict(&format!("{DENIED} --state established")), "accept cali-tw-cali1a 1");
    assert_eq!(calico().verdict(&format!("{ADMITTED} --state invalid")), "drop cali-tw-cali1a 2");
}

#[test]
fn objects_give_names_and_the_fix() {
    let files = calico().and("--objects", OBJECTS);
    let text = files.ask(DENIED).out.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in [
        "server-2's tunnel address",
        "pod shop/web",
        "dropped by NetworkPolicy",
        "cali-to-wl-dispatch → cali-tw-cali1a",
        "-o fix",
    ] {
        assert!(text.contains(words), "{words} is not in: {text}");
    }
    let fix = files.ask(&format!("{DENIED} -o fix"));
    assert!(
        fix.exit == 0 && fix.out.contains("10.42.81.192/32") && fix.out.contains("namespace: shop"),
        "{fix:?}"
    );
    let nothing = files.ask(&format!("{ADMITTED} -o fix"));
    assert!(nothing.out.is_empty() && nothing.err.contains("no NetworkPolicy"), "{nothing:?}");
}

#[test]
fn routes_give_the_devices() {
    let files = calico().and("--routes", ROUTES);
    for (question, verdict) in [
        ("--from 10.42.81.192 --to 10.42.0.7:80", "drop cali-tw-cali1a 7"),
        ("--from 10.42.81.192 --to 10.42.0.7:80 --in vxlan.calico", "drop cali-tw-cali1a 7"),
        ("--from 10.42.81.192 --to 10.42.0.7:80 --out cali1a", "drop cali-tw-cali1a 7"),
        ("--from 10.42.81.192 --to 10.43.0.81:80", "drop cali-tw-cali1a 7"),
        ("--from 10.42.0.7 --to 10.42.0.8:80", "drop cali-to-wl-dispatch 2"),
        ("--from 172.31.1.58 --to 10.42.0.7:80", "accept OUTPUT policy"),
        ("--from 172.31.1.58 --to 10.43.0.99:80", "reject KUBE-SERVICES 1"),
        ("--from 172.31.4.46 --to 172.31.1.58:4789 --proto udp", "accept cali-INPUT 1"),
        ("--from 172.31.4.47 --to 172.31.1.58:4789 --proto udp", "drop cali-INPUT 2"),
        // A pod that sends from an address which is not its own.
        ("--from 10.42.0.8 --to 192.0.2.1:80 --in cali1a", "drop cali-PREROUTING 3"),
    ] {
        assert_eq!(files.verdict(question), verdict, "{question}");
    }
    // It may be the node's own tunnel address, which `ip route` doesn't show, or a pod that is gone.
    files.declines("--from 10.42.81.200 --to 10.42.0.1:80", 3, "ip route show table all");
}

#[test]
fn what_cannot_be_decided_gives_candidates() {
    let service = calico().and("--routes", ROUTES).json("--from 10.42.81.192 --to 10.43.0.80:80");
    let results: Vec<_> =
        service["candidates"].as_array().unwrap().iter().map(|each| &each["result"]).collect();
    assert_eq!((&service["result"], results), (&json!("unknown"), vec![&json!("drop"), &json!("accept")]));
    assert!(service["candidates"][0]["reasons"].to_string().contains("at random"));

    let by_source_port = format!("{TO_NODE}:68 --proto udp");
    rules(UFW).declines(&by_source_port, 3, "the source port is not known");
    assert_eq!(
        rules(UFW).verdict(&by_source_port.replace("192.0.2.9", "192.0.2.9:67")),
        "accept ufw-before-input 4"
    );
    calico().declines("--from 10.42.81.192 --to 10.42.0.7:80", 3, "--in, --out or --routes");
}

#[test]
fn firewalld_kube_proxy_and_ufw() {
    for (dump, question, verdict) in [
        (HOST, format!("{TO_NODE}:10250"), "reject filter_INPUT 8"),
        (HOST, format!("{TO_NODE}:22"), "accept filter_IN_public 2"),
        (HOST, format!("{TO_NODE}:6443"), "accept filter_IN_public 4"),
        (HOST, format!("{TO_NODE}:8080"), "unknown"),
        (HOST, format!("{TO_NODE} --proto icmp"), "accept filter_IN_public 7"),
        (HOST, "--from fd00::9 --to [fd00::1]:22 --in eth0".into(), "reject filter_INPUT 8"),
        (HOST, "--from 172.31.1.58 --to 10.43.0.99:80 --out eth0".into(), "reject reject-chain 1"),
        (HOST, "--from 172.31.1.58 --to 10.43.0.80:81 --out eth0".into(), "reject filter-output 2"),
        (HOST, "--from 172.31.1.58 --to 10.43.0.80:80 --out eth0".into(), "accept filter-output policy"),
        (UFW, format!("{TO_NODE}:10250"), "accept ufw-user-input 1"),
        (UFW, format!("{TO_NODE}:8472 --proto udp"), "drop INPUT policy"),
        (UFW, format!("{TO_NODE}:22"), "unknown"),
    ] {
        assert_eq!(rules(dump).verdict(&question), verdict, "{question}");
    }
    let empty = rules(HOST).json("--from 172.31.1.58 --to 10.43.0.99:80 --out eth0");
    assert!(
        empty["cause"] == "no_endpoints" && empty["summary"].to_string().contains("shop/empty"),
        "{empty}"
    );
}

#[test]
fn a_packet_must_pass_every_backend() {
    let both = rules(format!("# iptables-legacy -S\n{UFW}")).and("--ruleset", HOST);
    for (port, backend) in [(10250, "nftables"), (21, "iptables-legacy")] {
        assert_eq!(both.json(&format!("{TO_NODE}:{port}"))["rule"]["backend"], backend);
    }
}

#[test]
fn ipvs_is_said_to_be_beyond_the_dumps() {
    let nat = "*nat\n-A OUTPUT -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT\nCOMMIT\n";
    let set = "create KUBE-CLUSTER-IP hash:ip,port family inet\nadd KUBE-CLUSTER-IP 10.43.0.10,udp:53\n";
    let answer =
        rules(nat).and("--ipsets", set).ask("--from 172.31.1.58 --to 10.43.0.10:53 --proto udp --out lo");
    assert!(answer.exit == 0 && answer.out.contains("IPVS"), "{answer:?}");
}

#[test]
fn the_json_keeps_to_its_schema() {
    let routed = calico().and("--routes", ROUTES).and("--objects", OBJECTS);
    let answers = [
        routed.json(DENIED),
        routed.json("--from 10.42.81.192 --to 10.43.0.80:80"),
        routed.json("--from 10.42.81.200 --to 10.42.0.1:80"),
        rules(CALICO).json(DENIED),
        rules(HOST).json(&format!("{TO_NODE}:10250")),
        rules(HOST).json("--from 172.31.1.58 --to 10.43.0.80:80 --out eth0"),
    ];
    podpath_tests::hold_to_schema("explain", &answers).unwrap();
}

#[test]
fn a_question_that_no_packet_fits_is_refused() {
    for (question, words) in [
        ("--from fd00::1 --to 10.0.0.1:80", "one family"),
        ("--from 10.0.0.2 --to 10.0.0.1:80 --proto icmp", "no ports"),
        ("--from 10.0.0.0/24 --to 10.0.0.1", "one address"),
        ("--from 10.0.0.2 --to 10.0.0.1:65536", "one address"),
        ("--from 10.0.0.2 --to 10.0.0.1 --in cali+", "wildcard"),
        ("--from 10.0.0.2 --to 10.0.0.1 --routes absent", "cannot read absent"),
    ] {
        rules(UFW).declines(question, 2, words);
    }
    rules(UFW).and("--routes", UFW).declines(DENIED, 2, "ip route");
    rules(HOST).and("--routes", ROUTES).declines("--from fd00::1 --to fd00::2", 2, "IP version");
}

#[test]
fn text_from_a_dump_cannot_steer_the_terminal() {
    let dump = "*filter\n-A INPUT -m comment --comment \"\x1b]0;x\x07\u{202e}\" -j DROP\nCOMMIT\n";
    for format in ["text", "json"] {
        let answer = rules(dump).ask(&format!("{TO_NODE}:80 -v -o {format}"));
        assert!(answer.exit == 1 && !answer.out.contains(['\x1b', '\x07', '\u{202e}']), "{answer:?}");
    }
}
