//! Calico's own kinds of policy, the admin kinds, and kube-router. After `-o fix` each failed flow must get through.

use serde_json::{Value, json};

use crate::policy::calico;
use crate::scenario::{A, B, C, CLIENT, Flow, STRANGER, Scenario, from};
use crate::{Backend, Calico, Cluster, Pod, Proxy, Seen, Serve, Wiring};

const GLOBAL: &str = "GlobalNetworkPolicy";
const THE_SERVER: &str = "app == 'web'";
const NODE_PORT: u16 = 30080;

fn with_stranger(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).calico(Calico::V3_32).edit(|it| it.pod(Pod::new("other/stranger", A)))
}

fn stranger() -> Flow {
    from(STRANGER).seeing(Seen::Timeout)
}

fn denied_by(flow: Flow, kind: &str, name: &str) -> Flow {
    flow.dropped("network_policy", B)
        .has("/verdict/decided_by/kind", kind)
        .has("/verdict/decided_by/name", name)
        .has("/verdict/decided_by/action", "deny")
}

fn denied_at_end_of(flow: Flow, tier: &str) -> Flow {
    flow.dropped("network_policy", B)
        .has("/verdict/decided_by/tier", tier)
        .has("/verdict/decided_by/action", "default_deny")
}

/// Its second rule denies the scenario's port.
fn denying(more: Value) -> Value {
    let mut spec = json!({"selector": THE_SERVER, "ingress": [
        {"action": "Allow", "source": {"selector": "app == 'frontend'"}},
        {"action": "Deny", "protocol": "<PROTO>", "destination": {"ports": ["<port>"]}},
    ]});
    more.as_object().into_iter().flatten().for_each(|(key, value)| spec[key] = value.clone());
    spec
}

fn global_denies(name: &str, about: &str, order: u32) -> Scenario {
    with_stranger(name, about)
        .object(calico(GLOBAL, "guard", denying(json!({"order": order}))))
        .flow(
            denied_by(from(CLIENT), GLOBAL, "guard")
                .at_least("/verdict/decided_by/rule", 2.0)
                .policy_fix_tested(),
        )
        .still_drops(stranger())
}

pub(super) fn early_global_denies() -> Scenario {
    global_denies("global-policy-denies", "a Deny comes before every NetworkPolicy", 10)
}

fn in_tier(name: &str, about: &str, default_action: &str) -> Scenario {
    let only_frontends = json!([{"action": "Allow", "source": {"selector": "app == 'frontend'"}}]);
    let spec = json!({"tier": "security", "selector": THE_SERVER, "ingress": only_frontends});
    with_stranger(name, about)
        .object(calico("Tier", "security", json!({"order": 100, "defaultAction": default_action})))
        .object(calico(GLOBAL, "security.guard", spec))
}

fn calico_kinds() -> Vec<Scenario> {
    let listed = json!({"order": 10, "selector": THE_SERVER, "ingress": [
        {"action": "Deny", "source": {"selector": "list == 'blocked'"}},
        {"action": "Allow"},
    ]});
    let mut list = calico("GlobalNetworkSet", "blocked", json!({"nets": ["<node-a.block>"]}));
    list["metadata"]["labels"] = json!({"list": "blocked"});
    vec![
        early_global_denies().core(),
        early_global_denies().also("3.27").calico(Calico::V3_27),
        early_global_denies().also("nftables").backend(Backend::Nftables).proxy(Proxy::Nftables),
        global_denies("late-global-policy-denies", "a Deny that a NetworkPolicy can overrule", 2000),
        in_tier("tier-ends-in-deny", "no policy of an early tier allows the client", "Deny")
            .flow(denied_at_end_of(from(CLIENT), "security").policy_fix_tested())
            .still_drops(stranger()),
        in_tier("tier-passes", "the same tier passes what it does not allow", "Pass")
            .flow(from(CLIENT).delivered(B)),
        with_stranger("network-set-denied", "a list of addresses has the client's")
            .object(list)
            .object(calico(GLOBAL, "guard", listed))
            .flow(denied_by(from(CLIENT), GLOBAL, "guard"))
            .still_drops(stranger()),
        with_stranger("staged-policy", "a Deny is only staged")
            .object(calico("StagedGlobalNetworkPolicy", "guard", denying(json!({"order": 10}))))
            .flow(from(CLIENT).delivered(B)),
    ]
}

fn admin_kinds() -> Vec<Scenario> {
    let guarded = |name: &str, about: &str, kind: &str, policy: &str, tier: Option<&str>| {
        let version = if tier.is_some() { "v1alpha2" } else { "v1alpha1" };
        let mut spec = json!({
            "subject": {"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "web"}}}},
            "ingress": [{"name": "no-pods", "action": "Deny", "from": [{"namespaces": {}}]}],
        });
        if kind != "BaselineAdminNetworkPolicy" {
            spec["priority"] = 10.into();
        }
        if let Some(tier) = tier {
            spec["tier"] = tier.into();
        }
        let api_version = format!("policy.networking.k8s.io/{version}");
        with_stranger(name, about)
            .calico(if tier.is_some() { Calico::V3_32 } else { Calico::V3_30 })
            .object(
                json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": policy}, "spec": spec}),
            )
            .flow(denied_by(from(CLIENT), kind, policy).policy_fix_tested())
            .still_drops(stranger())
    };
    vec![
        guarded("admin-policy-denies", "an admin's Deny", "AdminNetworkPolicy", "guard", None),
        guarded("baseline-denies", "a Deny after all others", "BaselineAdminNetworkPolicy", "default", None),
        guarded(
            "cluster-policy-denies",
            "the newer admin kind",
            "ClusterNetworkPolicy",
            "guard",
            Some("Admin"),
        ),
    ]
}

/// A policy with these fields selects the HostEndpoint of [`B`]'s NIC. It denies one port, and allows the rest.
fn on_host(name: &str, about: &str, port: u16, fields: &[&str]) -> Scenario {
    let endpoint = json!({"node": B, "interfaceName": "<node-b.nic>", "expectedIPs": ["<node-b>"]});
    let mut endpoint = calico("HostEndpoint", "node-b-nic", endpoint);
    endpoint["metadata"]["labels"] = json!({"role": "worker"});
    let open = json!({"order": 100, "selector": "has(role)", "applyOnForward": true,
        "ingress": [{"action": "Allow"}], "egress": [{"action": "Allow"}]});
    let mut guard = json!({"order": 10, "selector": "has(role)",
        "ingress": [{"action": "Deny", "protocol": "TCP", "destination": {"ports": [port]}}]});
    fields.iter().for_each(|field| guard[field] = true.into());
    with_stranger(name, about)
        .third_node()
        .object(endpoint)
        .object(calico(GLOBAL, "open", open))
        .object(calico(GLOBAL, "guard", guard))
}

fn host_endpoints() -> Vec<Scenario> {
    let third_node = |port| from(C).to(B, port).seeing(Seen::Timeout);
    let to_host = |name, about, fields: &[&str]| {
        on_host(name, about, 10250, fields)
            .serve(B, Serve::Tcp, 10250)
            .flow(denied_by(from(A).to(B, 10250), GLOBAL, "guard").says("node-b-nic"))
            .still_drops(third_node(10250))
    };
    vec![
        to_host("host-endpoint-denies", "a node's policy closes the kubelet's port", &[]),
        to_host("untracked-policy-denies", "the same, before conntrack", &["doNotTrack", "applyOnForward"]),
        on_host("host-endpoint-denies-forwarding", "it also applies to pods", 8080, &["applyOnForward"])
            .wiring(Wiring::DIRECT)
            .flow(denied_by(from(CLIENT), GLOBAL, "guard").says("node-b-nic"))
            .still_drops(stranger()),
        on_host("pre-dnat-policy-denies", "it closes a node port", NODE_PORT, &["preDNAT", "applyOnForward"])
            .node_port(NODE_PORT)
            .flow(denied_by(from(A).to(B, NODE_PORT), GLOBAL, "guard").says("preDNAT"))
            .still_drops(third_node(NODE_PORT)),
    ]
}

fn under_kube_router(name: &str, about: &str, app: &str) -> Scenario {
    let allowed = json!([{"from": [{"podSelector": {"matchLabels": {"app": app}}}]}]);
    with_stranger(name, about)
        .wiring(Wiring::FLANNEL)
        .edit(Cluster::kube_router)
        .policy("shop/guard", json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": allowed}))
}

fn rejected(flow: Flow) -> Flow {
    flow.refused("network_policy", B).policies(&["shop/guard"]).fix_never_says("calico*")
}

pub(super) fn kube_router_is_behind() -> Scenario {
    under_kube_router(
        "kube-router-has-not-learnt-the-new-pod",
        "the policy's set lacks a new client",
        "client",
    )
    .step(|stage| stage.lab.add_pod(Pod::new("shop/new", A).label("app", "client")))
    .flow(rejected(from("new")).says("kube-router"))
    .remedy(|stage| stage.lab.sync())
}

fn kube_router() -> Vec<Scenario> {
    vec![
        under_kube_router("kube-router-denies", "as on k3s, the policy allows other pods", "frontend")
            .flow(rejected(from(CLIENT)).policy_fix_tested())
            .still_drops(from(STRANGER).seeing(Seen::Refused)),
        under_kube_router("kube-router-allows", "the policy allows the client", "client")
            .flow(from(CLIENT).delivered(B)),
        kube_router_is_behind(),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [calico_kinds(), admin_kinds(), host_endpoints(), kube_router()].concat()
}
