//! Each form in which people save objects gives what the clean file gives, or a message.

use crate::kubernetes::Objects;
use podpath_netfilter::decode;

const POD: &str = "apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: shop
  labels: {app: web, version: 2, canary: true}
spec:
  nodeName: b
  containers:
  - ports: [{name: https, containerPort: 8443}]
status:
  podIP: 10.42.0.7
";
const POLICY: &str = "apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: own, namespace: shop}
spec:
  podSelector: {}
  ingress:
  - from:
    - podSelector: {}
";

fn read(text: &str) -> String {
    let objects =
        Objects::from_text(&decode(text.as_bytes())).unwrap_or_else(|error| panic!("{error:#}\n{text}"));
    format!("{:?} {:?}", objects.pods().collect::<Vec<_>>(), objects.policies().collect::<Vec<_>>())
}

fn refusal(text: &str) -> String {
    format!("{:#}", Objects::from_text(text).unwrap_err())
}

fn as_list() -> String {
    let item = |text: &str| format!("- {}\n", text.trim_end().replace('\n', "\n  "));
    format!(
        "apiVersion: v1\nitems:\n{}{}kind: List\nmetadata:\n  resourceVersion: \"\"\n",
        item(POD),
        item(POLICY)
    )
}

fn as_json(yaml: &str) -> String {
    format!("{:#}\n", serde_saphyr::from_str::<serde_json::Value>(yaml).unwrap())
}

#[test]
fn every_saved_form_gives_the_same_objects() {
    let (documents, list) = (format!("{POD}---\n{POLICY}"), as_list());
    let clean = read(&documents);
    assert!(clean.contains("10.42.0.7") && clean.contains("\"own\"") && clean.contains("\"version\": \"2\""));
    let foreign =
        "apiVersion: projectcalico.org/v3\nkind: NetworkPolicy\nmetadata: {name: x}\nspec: {ingress: 1}\n";
    for form in [
        list.clone(),
        as_json(&list),
        as_json(POD) + &as_json(POLICY),
        format!("[{},{}]", as_json(POD), as_json(POLICY)),
        format!("{POD}{POLICY}"),
        format!("{}{POLICY}", as_json(POD)),
        format!("{list}{list}"),
        format!("\u{feff}{}", list.replace('\n', "\r\n")),
        format!("[root@b ~]# kubectl get pods,netpol -A -o yaml\n{list}[root@b ~]# "),
        format!("E0223 18:12:08.01 memcache.go:287] couldn't get resource list\nWarning: v1 is old\n{list}"),
        format!("Here they are:\n\n```yaml\n{POD}```\nand\n```json\n{}```\nThanks\n", as_json(POLICY)),
        textwrap::indent(&list, "    "),
        format!("---\n# saved\n{documents}---\n{foreign}...\n"),
        documents.replacen("spec:\n", "spec:\n  fieldOfTomorrow: [1, {a: null}]\n", 1),
    ] {
        assert_eq!(read(&form), clean, "{form}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let (list, json) = (as_list(), as_json(&as_list()));
    assert!(refusal(&list[..list.find("  ingress").unwrap()]).contains("cut short"));
    assert!(refusal(&json[..json.len() / 2]).contains("cut short"));
    assert!(refusal(&POLICY.replace("  ingress", "wrapped by a terminal\n  ingress")).contains("line 6"));
}

#[test]
fn what_is_no_manifest_is_refused() {
    assert!(refusal(&format!("{POLICY}    ports: [{{port: '443'}}]\n")).contains("without quotes"));
    assert!(refusal("NAME   READY   STATUS\nweb    1/1     Running\n").contains("no Kubernetes object"));
    assert!(
        refusal(&POLICY.replace("podSelector: {}\n  ingress", "policyTypes: [Inbound]\n  ingress"))
            .contains("own")
    );
}

#[test]
fn alias_bombs_and_deep_nesting_are_refused() {
    let level = |n: usize| format!("  a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","));
    let bomb = format!("kind: Pod\nspec:\n  a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    assert!(refusal(&bomb).contains("not usable"));
    let deep = "[".repeat(50_000) + &"]".repeat(50_000);
    assert!(refusal(&format!("kind: Pod\nspec: {deep}\n")).contains("not usable"));
    assert!(refusal(&format!("{{\"kind\": \"Pod\", \"spec\": {deep}}}")).contains("not valid JSON"));
}

#[test]
fn an_address_belongs_to_the_pod_that_still_runs() {
    let finished = POD.replace("name: web", "name: zombie").replace("status:", "status:\n  phase: Succeeded");
    let objects = Objects::from_text(&format!("{POD}---\n{finished}")).unwrap();
    assert_eq!(objects.describe([10, 42, 0, 7].into()).as_deref(), Some("pod shop/web"));
}
