use clap::Parser;
use serde_json::{Value, json};

use super::*;
use podpath_analysis::kubernetes::{Object, ServiceFaultKind};

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    request: Request,
}

/// `count` nodes, of which `n000` is the server; metrics-server runs on the last.
fn cluster(count: u8, arguments: Option<&str>) -> Vec<Value> {
    let node = |index: u8| {
        let labels =
            if index == 0 { json!({"node-role.kubernetes.io/control-plane": "true"}) } else { json!({}) };
        let annotations = json!({
            "rke2.io/node-args": arguments,
            "projectcalico.org/IPv4VXLANTunnelAddr": format!("10.42.{index}.1"),
        });
        json!({
            "kind": "Node",
            "metadata": {"name": format!("n{index:03}"), "labels": labels, "annotations": annotations},
            "status": {"addresses": [{"type": "InternalIP", "address": format!("172.16.0.{index}")}]},
        })
    };
    let last = format!("n{:03}", count - 1);
    let name = json!({"namespace": "kube-system", "name": "ms"});
    let labels = json!({"kubernetes.io/service-name": "ms"});
    let target = json!({"kind": "Pod", "namespace": "kube-system", "name": "ms"});
    let mut objects: Vec<_> = (0..count).map(node).collect();
    objects.extend([
        json!({"kind": "Pod", "metadata": name, "spec": {"nodeName": last},
               "status": {"phase": "Running", "podIPs": [{"ip": "10.42.255.9"}]}}),
        json!({"kind": "Service", "metadata": name,
               "spec": {"clusterIPs": ["10.43.0.5"], "ports": [{"port": 443, "nodePort": 30443}]}}),
        json!({"kind": "EndpointSlice", "metadata": {"namespace": "kube-system", "labels": labels},
               "ports": [{"port": 10250}],
               "endpoints": [{"addresses": ["10.42.255.9"], "nodeName": last, "targetRef": target}]}),
        json!({"kind": "APIService", "metadata": {"name": "v1beta1.metrics.k8s.io"}, "spec": {"service": name}}),
    ]);
    objects
}

fn planned(line: &str, objects: &[Value]) -> Result<CheckPlan> {
    let request = Line::parse_from(["check"].into_iter().chain(line.split(' '))).request;
    let objects = objects.iter().map(|it| Object::for_check(it).unwrap().unwrap());
    plan(&request, &ClusterView::from_api(objects), None)
}

fn connections(line: &str, objects: &[Value]) -> Vec<String> {
    let attempts = planned(line, objects).unwrap().log.attempts;
    attempts.iter().map(|attempt| format!("{} {}", attempt.client.name(), attempt.destination)).collect()
}

#[test]
fn metrics_has_both_legs_and_tries_the_endpoint_beside_the_service() {
    let expected = [
        "n000 10.43.0.5:443",
        "n000 10.42.255.9:10250",
        "kube-system/ms 172.16.0.0:10250",
        "kube-system/ms 172.16.0.1:10250",
    ];
    assert_eq!(connections("metrics", &cluster(2, None)), expected);
}

#[test]
fn the_egress_mode_chooses_the_client() {
    let target = "apiservice/v1beta1.metrics.k8s.io";
    let tunnelled = cluster(2, Some(r#"["--egress-selector-mode","cluster"]"#));
    assert_eq!(connections(target, &tunnelled), ["n001 10.42.255.9:10250", "n001 172.16.0.0:9345"]);

    let by_default = cluster(2, Some("[]"));
    // RKE2 sets enable-aggregator-routing, so the Service's address is not on the API server's path.
    assert_eq!(connections(target, &by_default), ["n000 10.42.255.9:10250"]);
    assert!(planned(target, &by_default).unwrap().log.notes[0].contains("agent, was assumed"));
    let gate = connections("cluster", &by_default);
    for connection in ["n001 172.16.0.0:9345", "n001 127.0.0.1:10250", "n001 10.42.0.1/icmp"] {
        assert!(gate.iter().any(|it| it == connection), "{connection} is not in {gate:?}");
    }
}

#[test]
fn a_big_cluster_is_sampled_and_says_so() {
    let objects = cluster(200, None);
    let sampled = planned("svc/kube-system/ms", &objects).unwrap();
    assert_eq!(sampled.nodes.len(), 12);
    assert!(sampled.nodes.contains("n000") && sampled.nodes.contains("n199"));
    assert!(sampled.log.not_tested[0].starts_with("188 of the 200 nodes"), "{:?}", sampled.log.not_tested);

    let all = planned("metrics --all-nodes", &objects).unwrap();
    assert_eq!((all.nodes.len(), all.log.attempts.len()), (200, 202));
    assert!(all.selectors.len() <= 48 && all.selectors.contains(&"172.16.0.192/29:10250".to_owned()));
}

#[test]
fn an_address_is_known_for_the_service_behind_it() {
    let expected = ["n000 172.16.0.1:30443", "n000 10.42.255.9:10250"];
    assert_eq!(connections("172.16.0.1:30443 --from node/n000", &cluster(2, None)), expected);
}

#[test]
fn a_passive_check_sends_nothing_and_watches_every_node() {
    let plan = planned("apiservice/v1beta1.metrics.k8s.io --passive", &cluster(4, None)).unwrap();
    assert_eq!((plan.log.attempts.len(), plan.nodes.len()), (0, 4));
    assert_eq!(plan.selectors, ["10.42.255.9:10250", "10.43.0.5:443"]);
}

#[test]
fn an_api_service_without_its_service_is_a_fault_and_a_typo_is_an_error() {
    let mut objects = cluster(2, None);
    let error = planned("svc/kube-system/ms:80", &objects).err().unwrap();
    assert!(error.to_string().contains("it has 443/tcp"), "{error}");
    objects.retain(|object| object["kind"] != "Service");
    let defects = planned("metrics", &objects).unwrap().log.defects;
    assert!(defects[0].why.contains("no svc/kube-system/ms"), "{defects:?}");
}

#[test]
fn a_finished_pod_is_no_client_because_its_address_may_be_anothers() {
    let mut objects = cluster(2, None);
    objects.push(
        json!({"kind": "Pod", "metadata": {"namespace": "shop", "name": "job"}, "spec": {"nodeName": "n001"},
                        "status": {"phase": "Succeeded", "podIP": "10.42.255.9"}}),
    );
    let error = planned("svc/kube-system/ms --from pod/shop/job", &objects).err().unwrap();
    assert!(error.to_string().contains("shop/job has finished"), "{error}");
}

#[test]
fn without_the_api_server_a_dual_stack_service_keeps_both_families() {
    use crate::cluster::protocol::{Hello, ProxiedPort, Workloads};

    let port = |address: &str, backend: &str| ProxiedPort {
        namespace: "kube-system".into(),
        service: "kube-dns".into(),
        port_name: "dns".into(),
        address: address.parse().unwrap(),
        proto: podpath_recording::Proto::UDP,
        backends: vec![backend.parse().unwrap()],
    };
    let service_ports = vec![port("10.43.0.10:53", "10.42.0.5:5353"), port("[fd43::a]:53", "[fd42::5]:5353")];
    let mut view = ClusterView::default();
    view.add_nodes([("n", &Hello::default())]);
    view.add_workloads("n", Workloads { pods: vec![vec![[10, 42, 0, 5].into()]], service_ports });

    let request = Line::parse_from(["check", "dns"]).request;
    let attempts = plan(&request, &view, Some(&["n".to_owned()].into())).unwrap().log.attempts;
    let addresses: Vec<_> = attempts.iter().map(|attempt| attempt.destination.address.to_string()).collect();
    assert_eq!(addresses, ["10.43.0.10:53", "[fd43::a]:53", "10.42.0.5:5353", "[fd42::5]:5353"]);
    assert_eq!(attempts[2].destination.node.as_deref(), Some("n"));
}

fn pod(name: &str, address: &str, spec: Value, labels: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let mut pod = json!({"kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": labels}, "spec": spec,
                         "status": {"phase": "Running", "podIP": address}});
    pod["spec"]["nodeName"] = pod["spec"].get("nodeName").cloned().unwrap_or("n000".into());
    pod
}

#[test]
fn rke2s_agent_uses_its_bind_address_and_the_servers_published_one() {
    let mut objects = cluster(2, Some(r#"["--bind-address=172.16.0.1"]"#));
    let (name, labels) = (json!({"name": "kubernetes"}), json!({"kubernetes.io/service-name": "kubernetes"}));
    objects.extend([
        json!({"kind": "Service", "metadata": name, "spec": {"clusterIP": "10.43.0.1", "ports": [{"port": 443}]}}),
        json!({"kind": "EndpointSlice", "metadata": {"name": "k", "labels": labels}, "ports": [{"port": 6443}],
               "endpoints": [{"addresses": ["192.168.9.1"]}]}),
    ]);
    let gate = connections("cluster", &objects).join(", ");
    assert!(gate.contains("n001 192.168.9.1:9345") && !gate.contains("172.16.0.0:9345"), "{gate}");
    assert!(gate.contains("n001 172.16.0.1:10250") && !gate.contains("127.0.0.1"), "{gate}");
}

#[test]
fn node_local_dnss_upstream_is_not_the_clusters_dns() {
    let mut objects = cluster(1, None);
    for (name, address) in [("kube-dns-upstream", "10.43.0.99"), ("rke2-coredns-rke2-coredns", "10.43.0.10")]
    {
        let metadata = json!({"namespace": "kube-system", "name": name, "labels": {"k8s-app": "kube-dns"}});
        objects.push(json!({"kind": "Service", "metadata": metadata, "spec": {"clusterIP": address, "ports": [{"port": 53}]}}));
    }
    assert_eq!(connections("dns", &objects), ["n000 10.43.0.10:53"]);
}

#[test]
fn a_caller_that_skips_verification_is_respected() {
    let trust = |line: &str, pods: Vec<Value>| {
        let objects = [cluster(2, None), pods].concat();
        format!("{:?}", planned(line, &objects).unwrap().log.attempts.pop().unwrap().destination.tls)
    };
    let with_args = |name, args: &[&str]| {
        let component = if name == "kube-system/api" { "kube-apiserver" } else { "" };
        pod(name, "10.42.255.9", json!({"containers": [{"args": args}]}), json!({"component": component}))
    };
    assert!(
        trust("metrics", vec![with_args("kube-system/ms", &["--kubelet-insecure-tls"])]).contains("Anything")
    );
    let by_address =
        with_args("kube-system/ms", &["--kubelet-preferred-address-types", "InternalIP,Hostname"]);
    assert!(trust("metrics", vec![by_address]).contains(r#"hosts: ["172.16.0.1"]"#));
    let kubelet = "node/n001:10250 --from apiserver";
    assert!(trust(kubelet, vec![with_args("kube-system/api", &[])]).contains("Anything"));
    assert!(
        !trust(kubelet, vec![with_args("kube-system/api", &["--kubelet-certificate-authority=/ca.crt"])])
            .contains("Anything")
    );
}

#[test]
fn a_services_own_faults_are_named() {
    let fault = |selector: Value, target_port: Value, status: Value| {
        let container = json!({"name": "main", "ports": [{"name": "web", "containerPort": 8080}], "readinessProbe": {"httpGet": {"port": 81}}});
        let mut web = pod(
            "shop/web-1",
            "10.42.0.9",
            json!({"containers": [container]}),
            json!({"app.kubernetes.io/name": "web"}),
        );
        web["status"]["conditions"] =
            json!([{"type": "Ready", "status": if status.is_null() { "True" } else { "False" }}]);
        web["status"]["containerStatuses"] = json!([status]);
        let spec = json!({"clusterIP": "10.43.0.9", "selector": selector, "ports": [{"port": 80, "targetPort": target_port}]});
        let service =
            json!({"kind": "Service", "metadata": {"namespace": "shop", "name": "web"}, "spec": spec});
        let defect = planned("svc/shop/web", &[cluster(2, None), vec![web, service]].concat())
            .unwrap()
            .log
            .defects
            .remove(0);
        (defect.kind.unwrap(), [vec![defect.why], defect.details, defect.command].concat().join(" "))
    };
    let right = || json!({"app.kubernetes.io/name": "web"});
    let crash = json!({"name": "main", "restartCount": 7, "state": {"waiting": {"reason": "CrashLoopBackOff"}},
                       "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}});
    let nearest = "nearest labels are app.kubernetes.io/name=web, on the pod shop/web-1";
    for ((kind, text), expected_kind, expected) in [
        (fault(json!({"app": "web"}), json!(8080), Value::Null), ServiceFaultKind::Selector, nearest),
        (
            fault(json!({"app.kubernetes.io/name": "wbe"}), json!(8080), Value::Null),
            ServiceFaultKind::Selector,
            nearest,
        ),
        (fault(right(), json!("http"), Value::Null), ServiceFaultKind::TargetPort, "declare 8080/tcp (web)"),
        (fault(right(), json!("web"), crash), ServiceFaultKind::PodsNotReady, "OOMKilled, after 7 restarts"),
        (
            fault(right(), json!(8080), json!({"name": "main", "state": {"running": {}}})),
            ServiceFaultKind::PodsNotReady,
            "readiness probe (HTTP, port 81)",
        ),
    ] {
        assert!(kind == expected_kind && text.contains(expected), "{kind:?}: {text}");
    }
}

#[test]
fn a_workload_stands_for_its_pods_and_a_typo_gets_the_nearest_name() {
    let mut objects = cluster(2, None);
    for index in [1, 2] {
        let spec = json!({"containers": [{"ports": [{"containerPort": 8080}]}]});
        let mut web =
            pod(&format!("shop/web-7d9f-{index}"), &format!("10.42.0.{}", 10 + index), spec, json!({}));
        web["metadata"]["ownerReferences"] = json!([{"kind": "ReplicaSet", "name": "web-7d9f"}]);
        objects.push(web);
    }
    let expected = ["n001 10.42.0.11:8080", "n001 10.42.0.12:8080"];
    assert_eq!(connections("deployment/shop/web --from node/n001", &objects), expected);
    assert_eq!(connections("ns/shop --from node/n001", &objects), expected);
    assert_eq!(connections("node/n001:22 --from deploy/shop/web", &objects).len(), 2);
    let error = planned("deploy/shop/wbe", &objects).err().unwrap().to_string();
    assert!(error.contains("did you mean deploy/shop/web?"), "{error}");
}
