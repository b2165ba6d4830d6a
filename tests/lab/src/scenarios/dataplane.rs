//! A tc program enforces policy, as under Cilium or Calico's eBPF mode. No rule names the policy, so the objects must.

use serde_json::{Value, json};

use crate::Wiring;
use crate::scenario::{A, B, CLIENT, Scenario, from};

/// The program does not read the objects, so the fix can't be tried on it.
fn enforced(name: &str, about: &str, spec: Value) -> Scenario {
    let probe = "tc qdisc add dev lo clsact && tc filter add dev lo ingress bpf da bytecode '1,6 0 0 0'";
    Scenario::new(name, about)
        .needs("tc's BPF classifier", probe)
        .wiring(Wiring::FLANNEL)
        .policy("shop/guard", spec)
        .needs_objects()
        .skip_fix()
}

/// Attaches a classic BPF program that returns TC_ACT_SHOT for TCP to this port, and TC_ACT_OK for all else.
fn attach(veth: &str, hook: &str, port: &str) -> String {
    let program = format!("6,48 0 0 23,21 0 3 6,40 0 0 36,21 0 1 {port},6 0 0 2,6 0 0 0");
    format!(
        "tc qdisc add dev {veth} clsact && tc filter add dev {veth} {hook} protocol ip bpf da bytecode '{program}'"
    )
}

pub(super) fn all() -> Vec<Scenario> {
    let closed = |app, side| json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": [side]});
    let denied = |node, side| {
        (from(CLIENT).dropped("network_policy", node).policies(&["shop/guard"]).summary_says(side))
            .has("/verdict/evidence", "inferred")
            .has("/verdict/decided_by/action", "default_deny")
            .lacks("/verdict/rule")
            .fix_says("-o fix")
    };
    vec![
        enforced(
            "tc-policy-ingress",
            "a program denies what the server's policy denies",
            closed("web", "Ingress"),
        )
        .run(B, attach("<web.veth>", "egress", "<port>"))
        .flow(denied(B, "ingress")),
        enforced(
            "tc-policy-egress",
            "the same for the client, before a Service's NAT",
            closed("client", "Egress"),
        )
        .behind_service()
        .run(A, attach("<client.veth>", "ingress", "80"))
        .flow(denied(A, "egress")),
        enforced(
            "tc-drop-before-policy",
            "a policy on the next node is not to blame",
            closed("web", "Ingress"),
        )
        .run(A, attach("<client.veth>", "ingress", "<port>"))
        .flow(from(CLIENT).dropped("other", A).lacks("/verdict/decided_by")),
    ]
}
