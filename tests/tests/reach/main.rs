//! `podpath can-reach` and `report --apply`, from saved objects and from a stand-in for the API server.

mod api;
mod bad_input;
mod changes;
mod felix;
mod hosts;
mod names;

use std::process::Command;

use serde_json::Value;

/// Three nodes with Calico's VXLAN, and some workloads. It has no policy.
const CLUSTER: &str = include_str!("cluster.yaml");

/// What RKE2's CIS profile writes in kube-system, before the policy for metrics-server was added.
const CIS: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: default-network-policy, namespace: kube-system}
spec: {podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: default-network-dns-policy, namespace: kube-system}
spec:
  podSelector: {matchLabels: {k8s-app: kube-dns}}
  ingress: [{ports: [{port: 53}, {port: 53, protocol: UDP}]}]
";

fn calico(kind: &str, metadata: &str, spec: &str) -> String {
    format!(
        "apiVersion: projectcalico.org/v3\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n---\n"
    )
}

fn network_policy(namespace: &str, spec: &str) -> String {
    let head = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy";
    format!("{head}\nmetadata: {{name: own, namespace: {namespace}}}\nspec: {{{spec}}}\n---\n")
}

/// The files of one question, each after its flag.
#[derive(Clone, Default)]
struct Files(Vec<(&'static str, String)>);

#[derive(Debug)]
struct Output {
    exit: i32,
    out: String,
    err: String,
}

fn objects(text: impl Into<String>) -> Files {
    Files::default().and("--objects", text)
}

fn cluster_with(policies: impl Into<String>) -> Files {
    objects(CLUSTER).and("--objects", policies)
}

impl Files {
    fn and(mut self, flag: &'static str, text: impl Into<String>) -> Self {
        self.0.push((flag, text.into()));
        self
    }

    fn run(&self, arguments: &str) -> Output {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(podpath_tests::podpath());
        command.current_dir(&folder).args(arguments.split_whitespace());
        for (number, (flag, text)) in self.0.iter().enumerate() {
            let name = format!("file-{number}");
            std::fs::write(folder.path().join(&name), text).unwrap();
            command.args([*flag, &name]);
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output { exit: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
    }

    fn json(&self, question: &str) -> (i32, Value) {
        let output = self.run(&format!("can-reach {question} -o json"));
        (output.exit, serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{output:?}")))
    }

    /// The exit code must be the worst result's.
    #[track_caller]
    fn answers(&self, question: &str) -> Vec<Value> {
        let (exit, json) = self.json(question);
        let answers = json["answers"].as_array().unwrap_or_else(|| panic!("{json}")).clone();
        let has = |result: &str| answers.iter().any(|answer| answer["result"] == result);
        assert_eq!(exit, if has("denied") { 1 } else { 3 * i32::from(has("unknown")) }, "{json}");
        answers
    }

    #[track_caller]
    fn answer(&self, from: &str, to: &str) -> Value {
        let mut answers = self.answers(&format!("--from {from} --to {to}"));
        assert_eq!(answers.len(), 1, "{answers:?}");
        answers.remove(0)
    }

    #[track_caller]
    fn result(&self, from: &str, to: &str) -> String {
        text(&self.answer(from, to)["result"]).to_owned()
    }

    /// On one line.
    fn text(&self, question: &str) -> String {
        self.run(&format!("can-reach {question}")).out.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
