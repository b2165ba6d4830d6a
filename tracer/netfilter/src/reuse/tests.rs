use podpath_recording::{Dump, DumpSource, Firewall, Proto, Tuple};

use crate::{ObservedDrop, Query, Ruleset, Way, blame};

const SERVICES: u32 = 40;

/// At each step some Services go, come back, or are rejected instead, and some counters move.
fn services(step: u32) -> impl Iterator<Item = (u32, bool, u32)> + Clone {
    let present = (0..SERVICES).filter(move |service| !(service + step).is_multiple_of(13));
    present.map(move |service| {
        (service, (service * 3 + step / 2).is_multiple_of(17), step * u32::from(service % 9 == 0))
    })
}

fn iptables(step: u32) -> Firewall {
    let mut lines = vec!["*filter".to_owned(), format!(":INPUT ACCEPT [{step}:0]")];
    lines.extend(services(step).map(|(service, ..)| format!(":S{service} - [0:0]")));
    lines.extend(
        services(step / 2 * 2).map(|(it, ..)| format!("[{step}:0] -A INPUT -p tcp --dport {it} -j S{it}")),
    );
    for (service, rejects, count) in services(step) {
        lines.push(format!("[{step}:0] -A S{service} -m set --match-set friends src -j ACCEPT"));
        lines.push(format!("[{count}:0] -A S{service} -j {}", if rejects { "REJECT" } else { "DROP" }));
        lines.extend((service == step).then(|| format!("[0:0] -A S{service} -j SET --add-set friends src")));
    }
    let sets = format!("create friends hash:ip\nadd friends 10.0.0.{}\n", step / 3 % 2);
    let dumps = [(DumpSource::IptablesNft, lines.join("\n") + "\nCOMMIT\n"), (DumpSource::Ipset, sets)];
    Firewall {
        dumps: dumps.map(|(source, text)| Dump { source, text: text.into() }).into(),
        unread: Vec::new(),
    }
}

fn nftables(step: u32) -> Firewall {
    let mut text = "table ip t {\n".to_owned();
    if step % 5 != 4 {
        text += &format!("set friends {{\ntype ipv4_addr\nelements = {{ 10.0.0.{} }}\n}}\n", step / 3 % 2);
    }
    for (service, rejects, count) in services(step) {
        let verdict = if rejects { "reject" } else { "drop" };
        text += &format!(
            "chain S{service} {{\nip saddr @friends accept\ntcp dport {{ {service}, 999 }} counter packets {count} bytes 0 {verdict}\n}}\n"
        );
    }
    let jumps: Vec<String> = services(step).map(|(it, ..)| format!("{it} : jump S{it}")).collect();
    text += &format!(
        "chain input {{\ntype filter hook input priority 0;\ntcp dport vmap {{ {} }}\n}}\n}}\n",
        jumps.join(", ")
    );
    Firewall { dumps: vec![Dump { source: DumpSource::Nftables, text: text.into() }], unread: Vec::new() }
}

#[test]
fn rules_that_are_taken_over_give_the_answers_of_rules_that_are_parsed_anew() {
    for firewall in [iptables, nftables] {
        let (mut fresh, mut reused) =
            (Ruleset::from_firewall(&firewall(0)), Ruleset::from_firewall(&firewall(0)));
        let mut named = 0;
        for step in 1..30 {
            let next_fresh = Ruleset::from_firewall(&firewall(step));
            let next = Ruleset::from_firewall_reusing(&firewall(step), Some(&reused));
            assert!(next.size_beside(Some(&reused)) < next.size_beside(None) * 3 / 4, "step {step}");
            assert!(!next.differs_from(&next_fresh), "step {step}");
            for dport in 0..SERVICES as u16 {
                let (src, dst) = ([10, 0, 0, 1].into(), [10, 0, 0, 2].into());
                let query =
                    Query::new(Tuple { proto: Proto::TCP, src, sport: 4000, dst, dport }, Way::ToNode);
                let found = blame(Some(&reused), &next, &query, &ObservedDrop::default());
                assert_eq!(found, blame(Some(&fresh), &next_fresh, &query, &ObservedDrop::default()));
                assert_eq!(next.replay(&query), next_fresh.replay(&query));
                named += usize::from(found.culprit.is_some());
            }
            (fresh, reused) = (next_fresh, next);
        }
        assert!(named > 20, "{named}");
    }
}
