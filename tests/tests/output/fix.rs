//! `-o fix` against the kernel: random NetworkPolicies, real connections, and the manifests applied.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use podpath_lab::{Client, Cluster, Lab, Pod, Protocol, Seen, Serve, Wiring, policy};
use podpath_tests::pair::{assert_refused, list, plain};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::incident::INCIDENTS;

const PODS: [(&str, &str, &str); 4] = [
    ("shop/web", "a", "front"),
    ("shop/db", "b", "back"),
    ("lab/cache", "b", "back"),
    ("lab/shell", "a", "on"),
];
const PORTS: [u16; 2] = [80, 81];

/// The client, the server and its port.
type Call = (&'static str, &'static str, u16);

fn calls() -> Vec<Call> {
    let pods = PODS.map(|(name, ..)| name);
    let pairs = pods.into_iter().chain(["a", "b"]).flat_map(|from| pods.map(|to| (from, to)));
    pairs.filter(|(from, to)| from != to).flat_map(|(from, to)| PORTS.map(|port| (from, to, port))).collect()
}

/// A connection that a policy allows is answered at once, so a short wait tells the two apart.
fn answered(lab: &Lab, calls: &[Call]) -> Result<BTreeSet<Call>> {
    let call = |&(from, to, port): &Call| {
        let seen = Client::tcp((lab.ip(to)?, port)).awaiting(Seen::Timeout).run(lab.at(from)?)?.seen;
        Ok((seen == Seen::Answered).then_some((from, to, port)))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = calls.iter().map(|one| scope.spawn(move || call(one))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap().transpose()).collect()
    })
}

fn random_policy(name: &str, lab: &Lab, random: &mut StdRng) -> Result<Value> {
    let expression = |operator, values: &[&str]| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]});
    let selectors = [
        json!({}),
        json!({"matchLabels": {"tier": "back"}}),
        expression("In", &["front", "on"]),
        expression("NotIn", &["front"]),
    ];
    let in_lab = json!({"matchLabels": {"kubernetes.io/metadata.name": "lab"}});
    let peers = [
        json!({"podSelector": selectors.choose(random)}),
        json!({"namespaceSelector": in_lab}),
        json!({"namespaceSelector": {}, "podSelector": selectors.choose(random)}),
        json!({"ipBlock": {"cidr": "10.42.0.0/16", "except": [format!("{}/32", lab.ip("web")?)]}}),
        json!({"ipBlock": {"cidr": format!("{}/32", lab.ip("a")?)}}),
    ];
    let ports = [
        json!({"port": 80}),
        json!({"port": "admin"}),
        json!({"port": 81, "endPort": 90}),
        json!({"protocol": "UDP"}),
    ];
    let some = |all: &[Value], random: &mut StdRng| {
        let count = random.random_range(0..=2);
        all.sample(random, count).cloned().collect::<Vec<_>>()
    };
    let mut spec = json!({
        "podSelector": selectors.choose(random),
        "policyTypes": *[&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]].choose(random).unwrap(),
    });
    for (side, preposition) in [("ingress", "from"), ("egress", "to")] {
        let rules = (0..random.random_range(0..=2))
            .map(|_| json!({preposition: some(&peers, random), "ports": some(&ports, random)}));
        spec[side] = rules.collect();
    }
    Ok(policy::new(name, spec))
}

/// Some of the denied calls are recorded and fixed. The fix must allow those, and change no other call.
fn fixes_exactly(lab: &mut Lab, seed: u64) -> Result<usize> {
    let random = &mut StdRng::seed_from_u64(seed);
    let names = ["shop/one", "shop/two", "lab/three"];
    lab.cluster.policies =
        names.iter().map(|name| random_policy(name, lab, random)).collect::<Result<_>>()?;
    lab.sync()?;
    let mut expected = answered(lab, &calls())?;
    let chosen: Vec<_> =
        calls().into_iter().filter(|call| !expected.contains(call) && random.random()).collect();
    if chosen.is_empty() {
        return Ok(0);
    }

    let recording = lab.record(&plain(), &["a", "b"], &["--proto", "tcp"])?;
    answered(lab, &chosen)?;
    let (files, objects) = (recording.stop()?, lab.write_objects()?);
    let report = plain().report(&files, Some(&objects), &["-o", "json"])?.json()?;
    for flow in list(&report["flows"]) {
        let verdict = &flow["verdict"];
        ensure!(
            verdict["cause"] == "network_policy" && !verdict.to_string().contains("stale"),
            "{verdict:#}"
        );
    }
    let fix = plain().fix(&files, &objects)?;
    lab.apply(&fix)?;
    expected.extend(&chosen);
    let wrong: Vec<_> = answered(lab, &calls())?.symmetric_difference(&expected).copied().collect();
    ensure!(wrong.is_empty(), "seed {seed}: {wrong:?} are not as they should be after\n{fix}");
    Ok(chosen.len())
}

/// `PODPATH_POLICY_ROUNDS` makes it longer.
#[test]
fn the_fix_allows_the_recorded_flows_and_changes_no_other() -> Result<()> {
    let mut cluster = Cluster::new(Wiring::CALICO).node("a").node("b");
    for (name, node, tier) in PODS {
        cluster = cluster.pod(Pod::new(name, node).label("tier", tier).port("admin", Protocol::Tcp, 81));
    }
    let mut lab = Lab::up(cluster)?;
    let servers = PODS.iter().flat_map(|(name, ..)| PORTS.map(|port| lab.serve(name, Serve::Tcp, port)));
    let _servers = servers.collect::<Result<Vec<_>>>()?;
    let rounds = std::env::var("PODPATH_POLICY_ROUNDS").map_or(Ok(3), |rounds| rounds.parse())?;
    let fixed = (0..rounds).map(|seed| fixes_exactly(&mut lab, seed)).sum::<Result<usize>>()?;
    println!("{fixed} flows fixed in {rounds} rounds");
    assert!(fixed > 0);
    Ok(())
}

fn manifest(args: &[&str]) -> Result<Value> {
    let run = INCIDENTS.metrics.report(&[&["-o", "fix"], args].concat())?;
    assert_eq!((run.status.code(), &*run.stderr), (Some(0), ""));
    assert_eq!(run.stdout.contains("stale"), args.is_empty(), "{}", run.stdout);
    Ok(serde_saphyr::from_str(&run.stdout)?)
}

#[test]
fn the_scope_is_the_tunnel_addresses_or_else_the_port() -> Result<()> {
    let report = INCIDENTS.metrics.report(&["-o", "json"])?.json()?;
    let denied = list(&report["flows"]).iter().filter(|flow| flow["verdict"]["outcome"] == "dropped");
    let blocks: Vec<_> = denied
        .map(|flow| json!({"ipBlock": {"cidr": format!("{}/32", flow["src"].as_str().unwrap())}}))
        .collect();
    let ports = json!([{"protocol": "TCP", "port": 10250}]);
    let spec = |rule| json!({"podSelector": {"matchLabels": {"app": "rke2-metrics-server"}}, "policyTypes": ["Ingress"], "ingress": [rule]});
    assert_eq!(manifest(&[])?["spec"], spec(json!({"from": blocks, "ports": ports})));
    assert_eq!(manifest(&["--fix-scope", "port"])?["spec"], spec(json!({"ports": ports})));
    Ok(())
}

#[test]
fn without_objects_it_says_how_to_save_them() -> Result<()> {
    let run = plain().report(&[INCIDENTS.metrics.0.join("server-1.podpath")], None, &["-o", "fix"])?;
    assert_refused(&run, &["--objects", "kubectl get"]);
    Ok(())
}
