//! "Accepted" is said only where the files cover the question. The answers to `measured/` are model-labelled.

use serde_json::Value;

use crate::{Files, rules};

fn measured(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/explain/measured/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn with_routes(ruleset: &str, routes: &str) -> Files {
    rules(measured(ruleset)).and("--routes", routes)
}

fn without(text: &str, part: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.contains(part)).collect()
}

fn assert_unsure(answer: &Value, words: &str) {
    assert!(answer["result"] == "unknown" && answer["summary"].to_string().contains(words), "{answer:#}");
}

#[test]
fn two_pods_on_one_bridge_go_through_forward() {
    let all = measured("bridge.routes");
    for routes in [&all, &without(&all, "table local")] {
        for device in ["--in", "--out"] {
            let answer = with_routes("bridge.rules", routes)
                .json(&format!("{device} cni0 --from 10.42.0.5 --to 10.42.0.11:6379"));
            assert_eq!(answer["result"], "reject", "{answer:#}");
            assert!(answer["premises"].to_string().contains("br_netfilter"), "{answer:#}");
        }
        assert_eq!(
            with_routes("bridge.rules", routes).json("--in cni0 --from 10.42.0.5 --to 10.42.0.1:53")["result"],
            "accept"
        );
    }
}

#[test]
fn a_neighbour_on_the_same_network_may_be_the_node_unless_its_addresses_are_listed() {
    let (all, question) = (measured("bridge.routes"), "--in eth0 --from 192.168.0.7 --to 192.168.0.9:80");
    let wall = || rules("*filter\n:INPUT ACCEPT [0:0]\n:FORWARD DROP [0:0]\nCOMMIT\n");
    assert_eq!(wall().and("--routes", &all).json(question)["result"], "drop");
    assert_eq!(wall().and("--routes", without(&all, "table local")).json(question)["result"], "unknown");
}

#[test]
fn calicos_devices_without_its_rules_are_no_answer() {
    let files =
        with_routes("host.nft", &measured("calico.routes")).and("--ruleset", measured("not-found.txt"));
    let answer = files.json("--from 10.42.81.192 --to 10.42.0.7:80");
    assert_unsure(&answer, "none of its rules");
    assert!(answer["premises"].to_string().contains("iptables-save: command not found"), "{answer:#}");
}

#[test]
fn ciliums_rules_without_the_objects_are_no_answer() {
    let (files, question) = (
        rules(measured("cilium.rules")),
        "--in eth0 --out cilium_host --from 10.42.81.192 --to 10.42.0.7:80",
    );
    assert_unsure(&files.json(question), "BPF");
    assert_eq!(files.and("--objects", measured("objects.yaml")).json(question)["result"], "drop");
}

#[test]
fn a_service_that_no_rule_translates_is_no_answer() {
    let service = "{apiVersion: v1, kind: Service, metadata: {name: web, namespace: shop}, spec: {clusterIP: 172.30.0.44, ports: [{port: 80}]}}";
    let question = "--in eth0 --out cni0 --from 192.168.0.9 --to 172.30.0.44:80";
    assert_unsure(&rules(measured("host.nft")).and("--objects", service).json(question), "Service shop/web");
    assert_eq!(
        rules(measured("two-backends.nft")).and("--objects", service).json(question)["result"],
        "accept"
    );
}

#[test]
fn a_list_of_tables_is_whole_if_each_one_follows() {
    let (text, question) = (measured("network.txt"), "--in eth0 --from 172.31.4.46 --to 172.31.1.58");
    assert_eq!(rules(&text).json(&format!("{question}:10250"))["result"], "drop");
    assert_eq!(rules(&text).json(&format!("{question}:22"))["result"], "accept");
    assert_unsure(
        &rules(format!("table ip other\n{text}")).json(&format!("{question}:22")),
        "table ip other",
    );
}

#[test]
fn nat_that_may_go_several_ways_is_listed_whole() {
    let question = "--in eth0 --out cni0 --from 192.168.0.9 --to 172.30.0.44:80";
    let targets = |files: &Files| {
        Vec::from_iter(files.json(question)["nat"].as_array().unwrap().iter().map(|it| it["to"].to_string()))
    };
    let two = rules(measured("two-backends.nft"));
    assert_eq!(targets(&two), ["\"10.180.0.4:80\"", "\"10.180.0.5:80\""]);
    assert!(two.ask(question).out.contains("or becomes 10.180.0.5:80"));

    let nat = |matches: &str| {
        rules(format!(
            "*nat\n:PREROUTING ACCEPT [0:0]\n-A PREROUTING -p tcp {matches} -j DNAT --to-destination 10.0.0.1:81\nCOMMIT\n"
        ))
    };
    let sometimes = nat("-m statistic --mode random --probability 0.5");
    assert_eq!(targets(&sometimes), ["\"10.0.0.1:81\"", "null"]);
    assert!(sometimes.ask(question).out.contains("or stays as it is"));
    assert!(nat("--dport 80").ask(question).out.contains("the destination becomes 10.0.0.1:81"));
}

#[test]
fn the_rules_in_a_jump_block_are_followed_and_named_by_the_rule_around_them() {
    let files = rules(measured("jump.nft"));
    assert_eq!(files.json("--in eth0 --from 10.0.0.1 --to 10.0.0.2:53")["result"], "accept");
    let answer = files.json("--in eth0 --from 198.51.100.1 --to 10.0.0.2:53");
    assert_eq!([&answer["result"], &answer["rule"]["chain"]], ["drop", "input"]);
    assert_eq!(answer["rule"]["index"], 1);
    assert_eq!(answer["steps"].as_array().map(Vec::len), Some(1), "{answer:#}");
    let deep = format!(
        "table ip t {{\nchain c {{\ntype filter hook input priority 0\n{}drop{}\n}}\n}}\n",
        "jump { ".repeat(5000),
        " }".repeat(5000)
    );
    assert_eq!(rules(deep).json("--in eth0 --from 10.0.0.1 --to 10.0.0.2:53")["result"], "unknown");
}

#[test]
fn routing_rules_choose_the_table() {
    let (routes, question) = (measured("iprule.routes"), "--from 10.42.0.5 --to 100.70.0.9:80");
    let result = |routes: &str| with_routes("iprule.rules", routes).json(question)["result"].clone();
    assert_eq!(result(&routes), "drop");
    assert_eq!(result(&routes.replace("table 52", "table vpn").replace("lookup 52", "lookup vpn")), "drop");
    assert_eq!(result(&routes.replace("5270:\tfrom all", "5270:\tfrom 10.42.0.0/24 iif cni0")), "drop");
    for other_packets in ["from 10.99.0.0/16", "from all fwmark 0x80000/0xff0000", "not from all iif cni0"] {
        assert_eq!(result(&routes.replace("5270:\tfrom all", &format!("5270:\t{other_packets}"))), "accept");
    }
    assert_eq!(result(&routes.replace("5270:\tfrom all", "5270:\tfrom all uidrange 0-0")), "unknown");
    assert_eq!(result(&without(&routes, " table ")), "unknown");
    let apart =
        with_routes("iprule.rules", &without(&routes, "lookup")).and("--routes", without(&routes, " dev "));
    assert_eq!(apart.json(question)["result"], "drop");
}
