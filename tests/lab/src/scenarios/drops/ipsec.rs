//! IPsec policies that are left behind with no association, or that block.

use super::commands_cure;
use crate::scenario::{A, B, CLIENT, Scenario, from};

fn with_policy(name: &str, about: &str, node: &'static str, policy: &str) -> Scenario {
    Scenario::new(name, about)
        .needs("IPsec policies in the kernel", "ip xfrm policy list")
        .run(node, format!("ip xfrm policy add {policy}"))
}

const REPLIES_NEED_ESP: &str = "src <node-b.block> dst <node-a.block> dir fwd priority 100 \
    tmpl src <node-b> dst <node-a> proto esp reqid 11 mode tunnel";

pub(in crate::scenarios) fn reply_refused() -> Scenario {
    with_policy(
        "ipsec-refuses-reply",
        "one node still wants the other's pods to use IPsec",
        A,
        REPLIES_NEED_ESP,
    )
    .flow(from(CLIENT).dropped("ipsec", A).on_reply().says("<node-b.block>").says("reqid 11"))
    .reports(commands_cure)
    .skip_fix()
}

pub(super) fn all() -> Vec<Scenario> {
    vec![
        reply_refused(),
        with_policy(
            "ipsec-policy-drop",
            "a policy blocks one port",
            B,
            "dst <web> proto tcp dport <port> dir fwd action block",
        )
        .flow(from(CLIENT).dropped("ipsec", B).summary_says("blocks").lacks("/verdict/rule"))
        .reports(commands_cure)
        .skip_fix(),
        with_policy("ipsec-bypassed", "a policy of higher priority exempts the server", A, REPLIES_NEED_ESP)
            .run(A, "ip xfrm policy add src <web> dir fwd priority 10")
            .flow(from(CLIENT).delivered(B)),
    ]
}
