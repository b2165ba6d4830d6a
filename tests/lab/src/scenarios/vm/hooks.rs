//! `--hooks`, where the kernel can be probed inside netfilter: each hook and its verdict is a hop.

use crate::scenario::{A, B, CLIENT, Scenario, from};

fn hooked(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about)
        .needs("kprobes in the kernel", "test -d /sys/bus/event_source/devices/kprobe")
        .trace("--port <port> --port 80 --hooks")
}

pub fn all() -> Vec<Scenario> {
    let dropped_in = |name, table: &str, chain: &str| {
        let flow = from(CLIENT).dropped("firewall", B).rule("<backend>", table, chain).index(1);
        hooked(name, "the hook that drops is observed, and the rule in it replayed")
            .run(B, format!("<iptables> -t {table} -I {chain} -p tcp --dport <port> -j DROP"))
            .flow(flow.hook(B, &chain.to_lowercase(), "hook_drop").has("/verdict/evidence", "replayed"))
    };
    let passes = from(CLIENT).delivered(B).via(&[A, B]);
    vec![
        hooked("hooks-accept", "every hook on the way accepts")
            .behind_service()
            .flow(passes.hook(A, "prerouting", "hook_accept").hook(B, "forward", "hook_accept")),
        dropped_in("hooks-drop-in-forward", "filter", "FORWARD").core(),
        dropped_in("hooks-drop-in-prerouting", "raw", "PREROUTING"),
    ]
}
