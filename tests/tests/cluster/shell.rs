//! Commands as a user beside the cluster types them.

use std::process::{Child, Command, Output, Stdio};
use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
pub const IMAGE: &str = concat!("localhost/podpath:", env!("CARGO_PKG_VERSION"));
pub const NODES: [&str; 3] = ["server-1", "agent-1", "agent-2"];
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.err, self.out);
        self
    }

    /// On either stream, however the lines were wrapped.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        let all = format!("{}{}", self.err, self.out);
        let flat = all.split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(flat.contains(phrase), "{phrase:?} is not in:\n{all}");
        }
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }

    /// Each trial that did not pass, as `client address outcome cause node`.
    pub fn faults(&self) -> Vec<String> {
        let report = self.json();
        podpath_tests::hold_to_schema("check", std::slice::from_ref(&report)).unwrap();
        let line = |trial: &Value| {
            let flow = trial["flow"].as_u64().map_or(&Value::Null, |place| &report["flows"][place as usize]);
            let verdict = &flow["verdict"];
            let words = [
                &trial["client"],
                &trial["target"],
                &verdict["outcome"],
                &verdict["cause"],
                &verdict["node"],
            ];
            words.map(|word| word.as_str().unwrap_or("-")).join(" ")
        };
        let trials = report["check"]["trials"].as_array().unwrap();
        trials.iter().filter(|trial| trial["result"] != "passed").map(line).collect()
    }
}

/// `exec` in front makes the child the program itself.
pub fn start(line: &str) -> Child {
    let beside = std::env::var("KUBECONFIG").is_ok_and(|path| path == "/run/cluster/admin.yaml");
    assert!(beside, "these tests break their cluster, so they run only under `cargo xtask cluster --test`");
    let mut shell = Command::new("sh");
    shell.args(["-ec", line]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    shell.spawn().unwrap()
}

pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

pub fn sh(line: &str) -> Ran {
    finish(start(line))
}

/// Runs a check, and holds it to leaving nothing behind.
#[track_caller]
pub fn check(arguments: &str) -> Ran {
    let ran = sh(&format!("podpath check {arguments}"));
    assert_eq!(leftovers(), "", "after check {arguments}:\n{}", ran.err);
    ran
}

/// The same with `--image`, which saves sending an unoptimised podpath to each node.
#[track_caller]
pub fn quick_check(arguments: &str) -> Ran {
    static IMPORTED: Once = Once::new();
    IMPORTED.call_once(|| import_image(&NODES));
    check(&format!("{arguments} --image {IMAGE}"))
}

/// A real client's request from the pod shop/web-1, or another with busybox.
pub fn wget(pod: &str, url: &str) -> String {
    format!("kubectl -n shop exec {pod} -- timeout 1 wget -qO /dev/null {url}")
}

pub fn leftovers() -> String {
    let kinds = "pods,configmaps,serviceaccounts,roles,rolebindings";
    sh(&format!("kubectl -n kube-system get {kinds} -l podpath/run -o name")).exits(0).out
}

/// Runs the line until it succeeds.
#[track_caller]
pub fn until(line: &str) -> Ran {
    let started = Instant::now();
    loop {
        let ran = sh(line);
        if ran.code == Some(0) {
            return ran;
        }
        assert!(started.elapsed() < WAIT_TIMEOUT, "timed out waiting for `{line}`: {}{}", ran.err, ran.out);
        thread::sleep(Duration::from_millis(300));
    }
}

pub fn import_image(nodes: &[&str]) {
    for node in nodes {
        let ctr = format!("on {node} ctr --namespace k8s.io images");
        sh(&format!("{ctr} list -q | grep -qx {IMAGE} || {ctr} import /run/cluster/podpath.oci.tar"))
            .exits(0);
    }
}

/// A change to the cluster, which is undone on drop.
pub struct Change(String);

#[track_caller]
pub fn change(make: &str, undo: &str) -> Change {
    let change = Change(undo.to_owned());
    sh(make).exits(0);
    change
}

/// An iptables rule at the top of its chain. `place` is `on NODE`, or empty for the network between the nodes.
pub fn rule(place: &str, rule: &str) -> Change {
    change(&format!("{place} iptables-nft -I {rule}"), &format!("{place} iptables-nft -D {rule}"))
}

pub fn applied(manifest: &str) -> Change {
    let kubectl = |verb| format!("kubectl {verb} -f - <<'END'\n{manifest}\nEND");
    change(&kubectl("create --validate=false"), &kubectl("delete --force --grace-period=0"))
}

/// Returns once the pods among the objects are ready.
pub fn running(objects: impl IntoIterator<Item = Value>) -> Change {
    let objects: Vec<_> = objects.into_iter().collect();
    let created = applied(&podpath_tests::objects::list(objects.clone()).to_string());
    for pod in objects.iter().filter(|object| object["kind"] == "Pod").map(|pod| &pod["metadata"]) {
        until(&format!(
            "kubectl -n {} wait --timeout=5s --for=condition=Ready pod/{}",
            pod["namespace"], pod["name"]
        ));
    }
    created
}

/// A policy for the pods in shop that have this `app`. `rules` is `ingress` or `egress` with its value, in YAML.
pub fn policy(app: &str, rules: &str) -> Change {
    let side = if rules.starts_with("egress") { "Egress" } else { "Ingress" };
    applied(&format!(
        "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {{namespace: shop, name: only-{app}}}\n\
         spec: {{podSelector: {{matchLabels: {{app: {app}}}}}, policyTypes: [{side}], {rules}}}"
    ))
}

impl Drop for Change {
    fn drop(&mut self) {
        let undone = sh(&self.0);
        assert!(thread::panicking() || undone.code == Some(0), "`{}`: {}", self.0, undone.err);
    }
}
