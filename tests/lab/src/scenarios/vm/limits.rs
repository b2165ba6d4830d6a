//! Tables that are full, and two flows that race for one entry.

use std::net::Ipv4Addr;

use super::queue::Queue;
use crate::scenario::{A, B, CLIENT, Scenario, from};
use crate::{Client, Serve};

const ENTRIES: u32 = 12;

/// B has open connections, whose entries the kernel does not give up for new ones.
fn conntrack_table(name: &str, about: &str, max: u32) -> Scenario {
    Scenario::new(name, about).machine_wide().serve(B, Serve::Tcp, 7).step(move |stage| {
        for _ in 0..ENTRIES {
            stage.hold(Client::tcp((Ipv4Addr::LOCALHOST, 7)).connect(stage.lab.at(B)?)?);
        }
        stage.machine_sysctl("net.netfilter.nf_conntrack_max", &max.to_string())
    })
}

/// B has neighbours that stay reachable, which the kernel does not give up either. The limit is for all namespaces.
fn neighbour_table(name: &str, about: &str, max: u32) -> Scenario {
    let neighbour = |n| {
        format!("neighbour add 192.0.2.{n} lladdr 02:00:00:00:01:{n:02x} dev <node-b.nic> nud reachable\n")
    };
    Scenario::new(name, about)
        .machine_wide()
        .run(B, "sysctl net.ipv4.neigh.<node-b.nic>.base_reachable_time_ms=3600000")
        .step(move |stage| {
            stage.lab.at(B)?.ip(&stage.fill(&(1..=ENTRIES).map(neighbour).collect::<String>())?)?;
            stage.machine_sysctl("net.ipv4.neigh.default.gc_thresh3", &max.to_string())
        })
}

/// Two queries are masqueraded, and both wait in a queue before either's entry is in the table.
fn race(name: &str, about: &str, ports: &str) -> Scenario {
    let queue =
        "nft 'add table inet race; add chain inet race late { type filter hook postrouting priority 200; }'
        nft add rule inet race late udp dport 53 queue num 0 bypass";
    Scenario::new(name, about)
        .needs("NFQUEUE in the kernel", queue)
        .serve(B, Serve::Dns, 53)
        .run(A, format!("<iptables> -t nat -I POSTROUTING -p udp --dport 53 -j MASQUERADE {ports}"))
        .run(A, queue)
        .start_traces()
        .step(|stage| {
            let queue = Queue::open(stage.lab.at(A)?)?;
            // If that fails, the clients see what they did not expect.
            std::thread::spawn(move || queue.release_together(2));
            Ok(())
        })
}

pub fn all() -> Vec<Scenario> {
    let queries = || from(CLIENT).to(B, 53).client(Client::dns).times(2);
    let no_room =
        |place, node| from(place).dropped("neighbour", node).summary_says("full").says("gc_thresh3");
    vec![
        conntrack_table("conntrack-full", "there is no room for a new connection's entry", ENTRIES)
            .flow(
                from(CLIENT)
                    .dropped("conntrack_full", B)
                    .summary_says(&ENTRIES.to_string())
                    .lacks("/verdict/rule")
                    .fix_on(B),
            )
            .core(),
        conntrack_table("conntrack-nearly-full", "there is just room", ENTRIES + 4)
            .flow(from(CLIENT).delivered(B)),
        neighbour_table(
            "neighbour-table-full",
            "there is no room for the next hop, in a pod or on a node",
            ENTRIES,
        )
        .flow(no_room(CLIENT, A).fix_on(A))
        .flow(no_room(B, B).fix_on(B)),
        neighbour_table("neighbour-table-roomy", "there is room for every hop", ENTRIES * 4)
            .flow(from(CLIENT).delivered(B)),
        race("conntrack-clash", "two DNS queries at once are given one NAT port", "--to-ports 40000")
            .flow(queries().sometimes().dropped("conntrack_clash", A).lacks("/verdict/rule")),
        race("conntrack-no-clash", "each gets a port of its own", "").flow(queries().delivered(B)),
    ]
}
