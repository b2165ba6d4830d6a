//! Names and URLs, resolved as the pod resolves them. busybox's wget is the real client.

use podpath_tests::objects::pod;
use serde_json::{Value, json};

use crate::shell::{NODES, change, policy, quick_check, running, sh, start, until, wget};

fn caller(name: &str, more: Value) -> Value {
    let mut pod =
        pod(&format!("shop/{name}"), NODES[0], &json!({"app": "caller"}), "busybox sleep 3600", json!([]));
    pod["spec"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    pod
}

#[test]
fn a_url_has_steps_and_the_pods_hosts_file_and_proxy_are_told() {
    let mut pinned =
        caller("pinned", json!({"hostAliases": [{"ip": "10.43.0.1", "hostnames": ["old.test"]}]}));
    pinned["spec"]["containers"][0]["env"] = json!([{"name": "HTTPS_PROXY", "value": "http://me:not-for-a-ticket@proxy:3128"}, {"name": "NO_PROXY", "value": ".svc,"}]);
    let _pod = running([pinned]);
    sh(&wget("pinned", "http://web/")).exits(0);
    let report = quick_check("http://web/ --from pod/shop/pinned -o json").exits(0);
    assert_eq!(report.faults(), [""; 0]);
    let through_service = report.json()["check"]["trials"][1].take();
    assert_eq!(
        (&through_service["target"], &through_service["status"]),
        (&"svc/shop/web".into(), &200.into())
    );
    assert!(
        ["dns_ms", "connect_ms", "http_ms"].iter().all(|step| through_service["steps"][step].is_number())
    );

    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    quick_check(&format!("'https://old.test/?not-for-a-ticket' --from pod/shop/pinned -w {folder}"))
        .exits(1)
        .says(&[
            "certificate is not for old.test",
            "has old.test in its hosts file, as 10.43.0.1",
            "sets HTTPS_PROXY, and its NO_PROXY does not cover old.test",
        ]);
    sh(&format!("grep -r not-for-a-ticket {folder}")).exits(1);
    let unknown = quick_check("wbe.shop:80 --from pod/shop/pinned -o json").exits(1);
    assert_eq!(unknown.faults()[0], "shop/pinned svc/kube-system/kube-dns refused dns agent-2");
    unknown.says(&["wbe.shop does not exist", "its name is web.shop"]);
}

#[test]
fn a_pod_whose_dns_is_denied_fails_any_check_until_the_fix_is_applied() {
    let _pod = running([caller("caller", json!({}))]);
    let _policy = policy("caller", "egress: [{to: [{podSelector: {}}]}]");
    until(&format!("! {}", wget("caller", "http://web/")));
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    let target = "pod/shop/web-1 --from pod/shop/caller";
    let faults = quick_check(&format!("{target} -w {folder} -o json")).exits(1).faults();
    assert_eq!(faults, ["shop/caller svc/kube-system/kube-dns dropped network_policy server-1"]);

    let fix = |verb| format!("podpath report {folder} -o fix | kubectl {verb} -f -");
    let _fix = change(&fix("apply"), &fix("delete"));
    until(&wget("caller", "http://web/"));
    quick_check(&format!("{target} --baseline {folder}"))
        .exits(0)
        .says(&["fixed pod/shop/caller → svc/kube-system/kube-dns", "setting NetworkPolicy shop/podpath-"]);
}

#[test]
fn a_resolver_that_points_nowhere_is_named() {
    let config = |server| json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": [server], "searches": ["svc.cluster.local"]}});
    let _pods = running([caller("lost", config("10.43.0.99")), caller("found", config("10.43.0.10"))]);
    assert_ne!(sh(&wget("lost", "http://web.shop/")).code, Some(0));
    quick_check("pod/shop/web-1 --from pod/shop/lost --timeout 1s")
        .exits(1)
        .says(&["uses the name server 10.43.0.99, which does not answer", "DNS is at 10.43.0.10"]);
    quick_check("pod/shop/web-1 --from pod/shop/found").exits(0);
}

#[test]
fn a_pod_is_watched_by_its_name() {
    let _pod = running([caller("busy", json!({}))]);
    let _policy = policy("gate", "ingress: []");
    let calls = "timeout 40 sh -c 'while :; do timeout 1 wget -qO /dev/null http://gate:443/; wget -qO /dev/null http://web/; done'";
    let mut traffic = start(&format!("exec kubectl -n shop exec busy -- {calls} 2> /dev/null"));
    let faults = quick_check("--from pod/shop/busy --duration 3s -o json").exits(1).faults();
    assert!(
        faults.contains(&"shop/busy svc/shop/gate dropped network_policy agent-2".to_owned()),
        "{faults:?}"
    );
    assert!(!faults.iter().any(|fault| fault.contains("web")), "{faults:?}");

    let _saved = change(
        "kubectl get nodes,ns,pods,svc,endpointslices,netpol -A -o json > /run/cluster/objects.json",
        "rm /run/cluster/objects.json",
    );
    let trace = |node: &str, more: &str| {
        sh(&format!("on {node} /run/cluster/bin/podpath trace --pod shop/busy --duration 2s {more}"))
    };
    trace("server-1", "").says(&["tracing traffic from 10.42."]);
    trace("agent-2", "").exits(2).says(&["does not run on this node"]);
    trace("agent-2", "--objects /run/cluster/objects.json -o fix")
        .exits(0)
        .says(&["kind: NetworkPolicy", "app: caller"]);
    traffic.kill().unwrap();
    traffic.wait().unwrap();
}

#[test]
fn the_api_server_is_found_whatever_nsswitch_and_the_proxy_variables_say() {
    let folder = tempfile::tempdir().unwrap();
    let prepare = format!(
        "cd {}; server=$(kubectl config view -o jsonpath={{..server}}); address=${{server#*//}}
         echo \"${{address%:*}} kubernetes.default.svc\" > hosts; echo 'hosts: absent [UNAVAIL=return] files' > nsswitch.conf
         sed \"s|$server|https://kubernetes.default.svc:6443|\" $KUBECONFIG > named; export KUBECONFIG=$PWD/named
         unshare -m sh -ec 'mount --bind hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf; eval \"$0\"'",
        folder.path().display()
    );
    let run = |line: &str| sh(&format!("{prepare} '{line}'"));
    run("getent hosts kubernetes.default.svc").exits(2);
    let through_proxy = "HTTPS_PROXY=me:secret@127.0.0.1:1 podpath check dns --dry-run";
    run(&format!("NO_PROXY=other.test,default.svc, {through_proxy}")).exits(0);
    let refused = run(&format!("NO_PROXY= no_proxy= {through_proxy}"))
        .exits(2)
        .says(&["through the proxy in HTTPS_PROXY"]);
    assert!(!refused.err.contains("secret"), "{}", refused.err);
}
