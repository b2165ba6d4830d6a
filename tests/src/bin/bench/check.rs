//! `podpath check` on the test cluster, and its plan for a big one in the same, real API server.

use std::fmt::Write as _;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use podpath_lab::Scratch;
use podpath_tests::objects::{object, pod};
use serde_json::{Value, json};

use crate::report::run_to_exit;
use crate::table::{Sample, Table};

const RUNS: usize = 5;
const NODES: u32 = 1000;
const PODS: u32 = 30_000;

pub fn measure(table: &mut Table) -> Result<()> {
    let is_beside = env::var("KUBECONFIG").is_ok_and(|path| path == "/run/cluster/admin.yaml");
    ensure!(is_beside, "run this part by itself, as `cargo xtask bench check`");
    let mut times = Sample::default();
    for _ in 0..RUNS {
        let began = Instant::now();
        let status =
            Command::new("podpath").args(["check", "metrics", "--quiet"]).stdout(Stdio::null()).status()?;
        ensure!(
            status.code() == Some(1),
            "`check metrics` should find the incident, and ended with {status}"
        );
        times.0.push(began.elapsed().as_secs_f64());
    }
    table.goal("`check metrics` on three nodes", times.show(1, " s"), "under 6 s", times.median() < 6.0);

    fill_api_server()?;
    let (mut times, mut peak) = (Sample::default(), 0.0_f64);
    for _ in 0..3 {
        let (seconds, mib) = run_to_exit(0, "check", &["cluster".to_owned(), "--dry-run".to_owned()])?;
        times.0.push(seconds);
        peak = peak.max(mib);
    }
    table.goal(
        "`check cluster --dry-run` with 1,000 Nodes and 30,000 Pods",
        format_args!("{}, {peak:.0} MiB", times.show(1, " s")),
        "under 15 s and 300 MiB",
        times.median() < 15.0 && peak < 300.0,
    );
    Ok(())
}

fn sh(line: &str) -> Result<String> {
    let output = Command::new("sh").args(["-ec", line]).output()?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The controllers are stopped, because they would evict the pods of nodes that don't exist.
fn fill_api_server() -> Result<()> {
    sh("for name in kube-controller-manager kube-scheduler; do on server-1 service stop $name; done
        for node in server-1 agent-1 agent-2; do on $node service stop kubelet; on $node service stop kube-proxy; done")?;
    let pods = "/api/v1/namespaces/shop/pods";
    send((0..NODES).map(|index| ("POST", "/api/v1/nodes".to_owned(), node(index))))?;
    for first in (0..PODS).step_by(1000) {
        send((first..first + 1000).map(|index| ("POST", pods.to_owned(), workload_pod(index))))?;
        send(
            (first..first + 1000).map(|index| ("PATCH", format!("{pods}/app-{index}/status"), status(index))),
        )?;
    }
    Ok(())
}

/// Each request is its method, its path and its body.
fn send(requests: impl Iterator<Item = (&'static str, String, Value)>) -> Result<()> {
    let kubeconfig: Value = serde_json::from_str(&fs::read_to_string(env::var("KUBECONFIG")?)?)?;
    let server = kubeconfig["clusters"][0]["cluster"]["server"].as_str().context("no server")?;
    let token = kubeconfig["users"][0]["user"]["token"].as_str().context("no token")?;
    let mut config = String::new();
    for (method, path, body) in requests {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        write!(config, "{}", if config.is_empty() { "" } else { "next\n" })?;
        writeln!(config, "url {server}{path}\nrequest {method}\ndata {}", json!(body.to_string()))?;
        writeln!(config, "header \"Content-Type: application/{kind}\"\noauth2-bearer {token}")?;
        writeln!(config, "cacert /run/cluster/ca.crt\nfail\noutput /dev/null")?;
    }
    let scratch = Scratch::new()?;
    let file = scratch.path().join("requests");
    fs::write(&file, config)?;
    sh(&format!("curl -sS --fail-early --parallel --parallel-max 16 -K {}", file.display())).map(drop)
}

fn node(index: u32) -> Value {
    let image = |image: u32| json!({"names": [format!("lab.test/image-{image}@sha256:{image:064}"), format!("lab.test/image-{image}:1")]});
    let images: Vec<_> = (0..30).map(image).chain([json!({"names": ["lab.test/busybox:1"]})]).collect();
    let mut node = object("v1", "Node", &format!("node-{index}"), json!({}));
    node["metadata"]["annotations"] = json!({"projectcalico.org/IPv4VXLANTunnelAddr": pod_address(index, 1)});
    node["status"] = json!({
        "addresses": [{"type": "InternalIP", "address": format!("172.20.{}.{}", index / 250, 1 + index % 250)}],
        "conditions": [{"type": "Ready", "status": "True"}],
        "nodeInfo": {"architecture": "amd64", "operatingSystem": "linux"},
        "images": images,
    });
    node
}

fn pod_address(node: u32, place: u32) -> String {
    std::net::Ipv4Addr::from_bits(u32::from_be_bytes([10, 48, 0, 0]) + 64 * node + place).to_string()
}

fn workload_pod(index: u32) -> Value {
    let app = format!("app-{}", index / 10);
    let labels = json!({"app": app, "pod-template-hash": "7d9f", "lab.test/unreal": ""});
    let mut pod = pod(
        &format!("shop/app-{index}"),
        "",
        &labels,
        "server http 8080 200",
        json!([{"containerPort": 8080}]),
    );
    pod["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-7d9f"), "uid": app}]);
    pod["spec"]["nodeName"] = format!("node-{}", index % NODES).into();
    pod["spec"]["containers"][0]["env"] =
        (0..8).map(|it| json!({"name": format!("SETTING_{it}"), "value": app})).collect();
    pod
}

fn status(index: u32) -> Value {
    let kinds = ["PodScheduled", "Initialized", "ContainersReady", "Ready"];
    let container = json!({"name": "main", "ready": true, "restartCount": 0, "image": "lab.test/server:1", "imageID": "", "state": {"running": {}}});
    json!({"status": {
        "phase": "Running",
        "podIP": pod_address(index % NODES, 2 + index / NODES),
        "conditions": kinds.map(|kind| json!({"type": kind, "status": "True"})),
        "containerStatuses": [container],
    }})
}
