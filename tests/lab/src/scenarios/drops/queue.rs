//! A rate limit on a pod's veth, as the bandwidth plugin sets it.

use super::{in_a_burst, run_commands};
use crate::Serve;
use crate::scenario::{B, CLIENT, Flow, Scenario, from};

fn limited(name: &str, about: &str, settings: &str) -> Scenario {
    Scenario::new(name, about)
        .needs("the TBF qdisc", "tc qdisc add dev lo root tbf rate 1mbit burst 2000 limit 2000")
        .run(B, format!("tc qdisc add dev <web.veth> root tbf {settings}"))
}

/// After the outcome: the request takes one packet of about 1 kB.
fn large(flow: Flow) -> Flow {
    flow.talk(|_, client, netns| client.clone().payload([7; 1000]).run(netns))
}

pub(in crate::scenarios) fn burst_too_small() -> Scenario {
    limited(
        "rate-limit-burst-too-small",
        "the bucket is smaller than one packet",
        "rate 10mbit burst 600 limit 50000",
    )
    .over_udp()
    .flow(large(from(CLIENT).dropped("queue", B)).says("<web.veth>").says("10 Mbit/s").fix_on(B))
    .flow(from(CLIENT).delivered(B))
}

pub(super) fn all() -> Vec<Scenario> {
    let exceeded = from(CLIENT).dropped("queue", B).summary_says("8 kbit/s").says("ingress-bandwidth");
    vec![
        burst_too_small(),
        limited(
            "rate-limit-exceeded",
            "a burst is more than the limit's queue holds",
            "rate 8kbit burst 2000 limit 2000",
        )
        .over_udp()
        .web(Some(Serve::Sink))
        .flow(in_a_burst(exceeded))
        .reports(run_commands)
        .skip_fix(),
    ]
}
