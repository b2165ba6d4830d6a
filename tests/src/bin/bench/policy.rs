//! `podpath can-reach` on a large cluster, from objects as `kubectl get -o json` prints them.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use podpath_lab::Scratch;
use podpath_tests::usage::MIB;
use serde_json::{Value, json};

use crate::printed_pod;
use crate::report::run;
use crate::table::{Sample, Table};

const NODES: u32 = 300;
const WORKLOADS: u32 = 3000;
const REPLICAS: u32 = 10;
const PER_NAMESPACE: u32 = 30;
const RUNS: usize = 3;
const CALICO: &str = "crd.projectcalico.org/v1";

pub fn measure(keep: Option<&Path>, table: &mut Table) -> Result<()> {
    let scratch = Scratch::new()?;
    let folder = keep.unwrap_or(scratch.path());
    fs::create_dir_all(folder)?;
    let save = |name: &str, objects: &mut dyn Iterator<Item = Value>| {
        write_list(&folder.join(name), objects).map(|()| folder.join(name).display().to_string())
    };
    let cluster = save("cluster.json", &mut cluster())?;
    let local = save("one-namespace.json", &mut [default_deny()].into_iter())?;
    let global = save("all-namespaces.json", &mut [global_deny()].into_iter())?;

    let cases: [(&str, &[&str], f64); 3] = [
        (
            "`can-reach`, one question: 30,000 pods, 3,000 workloads, 5,000 policies",
            &["--from", "deploy/ns-3/app-95", "--to", "svc/ns-7/app-212:80"],
            3.0,
        ),
        ("… `--apply` for the whole cluster, of a policy for one namespace", &["--apply", &local], 10.0),
        ("… of a policy that selects every pod", &["--apply", &global], 10.0),
    ];
    for (what, question, goal) in cases {
        let (mut seconds, mut peak) = (Sample::default(), 0.0_f64);
        for _ in 0..RUNS {
            let (took, mib) = run("can-reach", &[&["--objects", &cluster, "-o", "json"], question].concat())?;
            seconds.0.push(took);
            peak = peak.max(mib);
        }
        let figure = format!("{}, {peak:.0} MiB", seconds.show(2, " s"));
        table.goal(
            what,
            figure,
            &format!("under {goal} s and 500 MiB"),
            seconds.median() < goal && peak < 500.0,
        );
    }
    read_whole_pods(&save("whole-pods.json", &mut with_whole_pods())?, cases[0].1, table)?;
    let yaml = folder.join("cluster.yaml");
    write_yaml_list(&yaml, self::cluster())?;
    let (took, mib) = run("can-reach", &[&["--objects", &yaml.display().to_string()], cases[0].1].concat())?;
    table.note("… one question, with the objects in YAML", format_args!("{took:.2} s, {mib:.0} MiB"));
    Ok(())
}

fn read_whole_pods(file: &str, question: &[&str], table: &mut Table) -> Result<()> {
    let ask = |_| run("can-reach", &[&["--objects", file], question].concat());
    let (seconds, peaks): (Vec<_>, Vec<_>) = (0..RUNS).map(ask).collect::<Result<_>>()?;
    let (seconds, peak) = (Sample(seconds), peaks.into_iter().fold(0.0, f64::max));
    let size = fs::metadata(file)?.len() as f64 / MIB;
    table.goal(
        &format!("… one question, with every field that a running pod has: {size:.0} MiB of JSON"),
        format_args!("{}, {peak:.0} MiB", seconds.show(2, " s")),
        "under 4 s",
        seconds.median() < 4.0,
    );
    Ok(())
}

fn with_whole_pods() -> impl Iterator<Item = Value> {
    cluster().enumerate().map(|(number, mut object)| {
        if object["kind"] == "Pod" {
            printed_pod::fill_in(&mut object, number);
        }
        object
    })
}

fn write_yaml_list(path: &Path, objects: impl Iterator<Item = Value>) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    writeln!(out, "apiVersion: v1\nkind: List\nitems:")?;
    for object in objects {
        write!(out, "{}", serde_saphyr::to_string(&[object])?)?;
    }
    Ok(out.flush()?)
}

/// Item by item, because a child's peak memory includes its parent's.
fn write_list(path: &Path, objects: &mut dyn Iterator<Item = Value>) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    write!(out, r#"{{"apiVersion": "v1", "kind": "List", "items": ["#)?;
    for (place, object) in objects.enumerate() {
        writeln!(out, "{}", if place == 0 { "" } else { "," })?;
        serde_json::to_writer_pretty(&mut out, &object)?;
    }
    writeln!(out, "]}}")?;
    Ok(out.flush()?)
}

fn object(version: &str, kind: &str, metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn namespace(workload: u32) -> String {
    format!("ns-{}", workload / PER_NAMESPACE)
}

fn app(workload: u32) -> String {
    format!("app-{}", workload % WORKLOADS)
}

fn address(base: [u8; 4], number: u32) -> Ipv4Addr {
    (u32::from_be_bytes(base) + number).into()
}

fn pod_address(pod: u32) -> Ipv4Addr {
    address([10, 64, 0, 1], pod % NODES * 256 + pod / NODES)
}

fn cluster() -> impl Iterator<Item = Value> {
    let namespaces = (0..WORKLOADS / PER_NAMESPACE).map(|number| {
        let labels = json!({"team": format!("team-{}", number % 10)});
        object("v1", "Namespace", json!({"name": format!("ns-{number}"), "labels": labels}), json!({}))
    });
    let settings = [
        object(CALICO, "ClusterInformation", json!({"name": "default"}), json!({"calicoVersion": "v3.32.1"})),
        object(CALICO, "Tier", json!({"name": "default"}), json!({"order": 1e6})),
        object(CALICO, "Tier", json!({"name": "security"}), json!({"order": 100, "defaultAction": "Pass"})),
    ];
    (namespaces.chain(settings))
        .chain((0..NODES).map(node))
        .chain((0..WORKLOADS * REPLICAS).map(pod))
        .chain((0..WORKLOADS).flat_map(service))
        .chain((0..WORKLOADS).map(ingress_policy))
        .chain((0..WORKLOADS).step_by(2).map(egress_policy))
        .chain((0..500).map(global_policy))
}

fn node(number: u32) -> Value {
    let own = address([172, 31, 0, 10], number);
    let annotations = json!({
        "projectcalico.org/IPv4Address": format!("{own}/16"),
        "projectcalico.org/IPv4VXLANTunnelAddr": address([10, 64, 0, 0], number * 256),
    });
    let labels =
        if number < 3 { json!({"node-role.kubernetes.io/control-plane": "true"}) } else { json!({}) };
    let metadata = json!({"name": format!("node-{number}"), "labels": labels, "annotations": annotations});
    let mut node = object("v1", "Node", metadata, json!({}));
    node["status"] = json!({"addresses": [{"type": "InternalIP", "address": own}]});
    node
}

fn pod(number: u32) -> Value {
    let (workload, ip) = (number / REPLICAS, pod_address(number));
    let replica_set = format!("{}-5d9f7c", app(workload));
    let metadata = json!({
        "name": format!("{replica_set}-{number}"),
        "namespace": namespace(workload),
        "labels": {"app": app(workload), "tier": format!("tier-{}", workload % 5), "pod-template-hash": "5d9f7c"},
        "annotations": {"cni.projectcalico.org/podIP": format!("{ip}/32")},
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "controller": true}],
    });
    let ports = json!([{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}]);
    let container = json!({
        "name": "main", "image": format!("example/{}:1", app(workload)), "ports": ports,
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    });
    let spec = json!({"nodeName": format!("node-{}", number % NODES), "serviceAccountName": "default", "containers": [container]});
    let mut pod = object("v1", "Pod", metadata, spec);
    pod["status"] = json!({
        "phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "hostIP": address([172, 31, 0, 10], number % NODES),
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    pod
}

fn service(workload: u32) -> [Value; 2] {
    let name = app(workload);
    let metadata = json!({"name": name, "namespace": namespace(workload), "labels": {"kubernetes.io/service-name": name}});
    let spec = json!({"clusterIP": address([10, 43, 0, 10], workload), "ports": [{"port": 80}], "selector": {"app": name}});
    let pods =
        (0..REPLICAS).map(|replica| json!({"addresses": [pod_address(workload * REPLICAS + replica)]}));
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
        "ports": [{"port": 8080}], "endpoints": pods.collect::<Value>(),
    });
    [object("v1", "Service", metadata, spec), slice]
}

/// Each workload takes calls from its neighbour and from one team, and lets one tier scrape it.
fn ingress_policy(workload: u32) -> Value {
    let team = json!({"matchLabels": {"team": format!("team-{}", workload % 10)}});
    let callers =
        json!([{"podSelector": {"matchLabels": {"app": app(workload + 1)}}}, {"namespaceSelector": team}]);
    let scrapers = json!([{"namespaceSelector": {}, "podSelector": {"matchLabels": {"tier": "tier-0"}}}]);
    let rules = json!([{"from": callers, "ports": [{"port": "http"}]}, {"from": scrapers, "ports": [{"port": 9090}]}]);
    let spec = json!({"podSelector": {"matchLabels": {"app": app(workload)}}, "ingress": rules});
    object(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        json!({"name": app(workload), "namespace": namespace(workload)}),
        spec,
    )
}

fn egress_policy(workload: u32) -> Value {
    let callees =
        format!("app in {{'{}', '{}'}} || tier == 'tier-1'", app(workload + 7), app(workload + 100));
    let outside = format!("{}/32", address([198, 18, 0, 0], workload));
    let rules = json!([
        {"action": "Allow", "destination": {"namespaceSelector": "all()", "selector": callees}},
        {"action": "Allow", "protocol": "TCP", "destination": {"nets": [outside], "ports": [443]}},
    ]);
    let spec =
        json!({"selector": format!("app == '{}'", app(workload)), "types": ["Egress"], "egress": rules});
    object(CALICO, "NetworkPolicy", json!({"name": app(workload), "namespace": namespace(workload)}), spec)
}

/// One in ten selects every pod.
fn global_policy(number: u32) -> Value {
    let selector =
        if number.is_multiple_of(10) { "all()".to_owned() } else { format!("app == '{}'", app(number * 5)) };
    let source = json!({"selector": format!("app == '{}' && has(tier)", app(number * 3 + 1))});
    let rule =
        json!({"action": "Deny", "protocol": "TCP", "source": source, "destination": {"ports": [9090]}});
    let spec = json!({"tier": "security", "order": number, "selector": selector, "types": ["Ingress"], "ingress": [rule]});
    object(CALICO, "GlobalNetworkPolicy", json!({"name": format!("guard-{number}")}), spec)
}

fn default_deny() -> Value {
    let spec = json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]});
    object(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        json!({"name": "default-deny", "namespace": "ns-7"}),
        spec,
    )
}

fn global_deny() -> Value {
    let spec = json!({"selector": "all()", "types": ["Ingress", "Egress"]});
    object(CALICO, "GlobalNetworkPolicy", json!({"name": "default-deny"}), spec)
}
