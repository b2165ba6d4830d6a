//! Does Felix's job with the lab's rules: watches pods, namespaces and NetworkPolicies, and keeps each node's
//! chains and sets up to date.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::process::Stdio;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use podpath_lab::rules::Dataplane;
use podpath_lab::{Cluster, Lab, Netns, Pod, Protocol};
use serde_json::Value;

use crate::up::kubectl;

const WATCHED: [&str; 3] =
    ["/api/v1/pods", "/api/v1/namespaces", "/apis/networking.k8s.io/v1/networkpolicies"];
/// The benchmark's pods run nowhere.
const WATCH: &str = "watch=1&labelSelector=!lab.test/unreal";

/// All the objects of one kind, by their uids.
type Objects = BTreeMap<String, Value>;

/// Removes the rules that the lab starts with, which kube-proxy's would get ahead of.
pub fn forget(lab: &Lab) -> Result<()> {
    for node in &lab.cluster.nodes {
        let netns = lab.at(&node.name)?;
        let rules = netns.run("iptables-nft-save")?;
        let tables =
            rules.lines().filter(|line| line.starts_with('*')).map(|table| format!("{table}\nCOMMIT\n"));
        netns.feed("iptables-nft-restore", &["--wait"], &tables.collect::<String>())?;
    }
    Ok(())
}

/// `nodes` are in the model's order. The threads end with the process.
pub fn start(fabric: &Netns, nodes: Vec<Netns>) {
    let (sender, changes) = mpsc::channel();
    for path in WATCHED {
        let (fabric, sender) = (fabric.clone(), sender.clone());
        thread::spawn(move || {
            loop {
                // The rules stay as they are while the API server is down.
                watch(&fabric, path, &sender).ok();
                thread::sleep(Duration::from_secs(1));
            }
        });
    }
    thread::spawn(move || {
        let mut dataplanes: Vec<_> = nodes.iter().map(|_| Dataplane::default()).collect();
        let mut known = BTreeMap::new();
        while let Ok(change) = changes.recv() {
            known.extend([change]);
            known.extend(std::iter::from_fn(|| changes.recv_timeout(Duration::from_millis(50)).ok()));
            let cluster = model(known.values().flat_map(Objects::values));
            for ((node, netns), dataplane) in cluster.nodes.iter().zip(&nodes).zip(&mut dataplanes) {
                if let Err(error) = dataplane.sync(&cluster, node, netns) {
                    eprintln!("podpath-cluster: cannot write {}'s rules: {error:#}", node.name);
                }
            }
        }
    });
}

fn watch(fabric: &Netns, path: &'static str, changes: &Sender<(&'static str, Objects)>) -> Result<()> {
    let mut kubectl = kubectl(fabric);
    kubectl.args(["get", "--raw", &format!("{path}?{WATCH}")]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = kubectl.spawn()?;
    let events =
        serde_json::Deserializer::from_reader(BufReader::new(child.stdout.take().context("no pipe")?));
    let mut objects = Objects::new();
    for event in events.into_iter::<Value>().map_while(Result::ok) {
        let uid = event["object"]["metadata"]["uid"].to_string();
        match event["type"].as_str() {
            Some("ADDED" | "MODIFIED") => objects.insert(uid, event["object"].clone()),
            _ => objects.remove(&uid),
        };
        changes.send((path, objects.clone())).ok();
    }
    child.wait()?;
    Ok(())
}

fn model<'a>(objects: impl Iterator<Item = &'a Value>) -> Cluster {
    let mut cluster = crate::model();
    for object in objects {
        match object["kind"].as_str() {
            Some("Pod") => cluster.pods.extend(pod(object)),
            Some("NetworkPolicy") => cluster.policies.push(object.clone()),
            _ => {
                let name = object["metadata"]["name"].as_str().unwrap_or_default();
                cluster.namespace_labels.insert(name.to_owned(), labels(object));
            }
        }
    }
    cluster
}

fn labels(object: &Value) -> BTreeMap<String, String> {
    serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default()
}

fn pod(object: &Value) -> Option<Pod> {
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    if spec["hostNetwork"] == true {
        return None;
    }
    let name = format!("{}/{}", metadata["namespace"].as_str()?, metadata["name"].as_str()?);
    let mut pod = Pod::new(&name, spec["nodeName"].as_str()?);
    pod.labels = labels(object);
    pod.address.v4 = object["status"]["podIP"].as_str()?.parse().ok()?;
    for port in spec["containers"].as_array()?.iter().filter_map(|it| it["ports"].as_array()).flatten() {
        let (protocol, number) =
            (Protocol::from_field(port["protocol"].as_str()), port["containerPort"].as_u64()?);
        pod = pod.port(port["name"].as_str().unwrap_or_default(), protocol, number.try_into().ok()?);
    }
    Some(pod)
}
