//! Which rules are named, and that what was seen chooses among those that replay can't decide.

use super::*;
use crate::{Tracking, Way};
use podpath_recording::{CtState, Dump, DumpSource, Firewall, Proto};

fn rules(source: DumpSource, text: &str) -> Ruleset {
    Ruleset::from_firewall(&Firewall { dumps: vec![Dump { source, text: text.into() }], unread: Vec::new() })
}

fn iptables(table: &str, lines: &str) -> Ruleset {
    let chains = ":PREROUTING ACCEPT [0:0]\n:OUTPUT ACCEPT [0:0]\n:POSTROUTING ACCEPT [0:0]\n:OWN - [0:0]";
    rules(DumpSource::IptablesNft, &format!("*{table}\n{chains}\n{lines}\nCOMMIT\n"))
}

fn tuple() -> Tuple {
    Tuple { proto: Proto::TCP, src: [10, 0, 0, 1].into(), sport: 40000, dst: [10, 0, 1, 1].into(), dport: 80 }
}

fn forwarded() -> Query<'static> {
    Query { input: Some("veth1"), output: Some("eth0"), ..Query::new(tuple(), Way::Forwarded) }
}

fn marked(mark: u32) -> ObservedPass {
    ObservedPass { tuple: tuple(), mark: Some(Mark(mark)), is_dropped: false }
}

fn writes(found: &SteeringRules) -> Vec<(&str, usize, u32)> {
    found.marks.iter().map(|it| (it.by.rule.chain.as_str(), it.by.rule.index.unwrap(), it.bits.0)).collect()
}

#[test]
fn routing_sees_only_the_marks_that_were_set_before_it() {
    let found = iptables(
        "mangle",
        "-A PREROUTING -j MARK --set-xmark 0x10/0x10\n-A PREROUTING -j MARK --set-xmark 0x0/0x1\n\
         -A POSTROUTING -j MARK --set-xmark 0x10/0x0\n-A POSTROUTING -j MARK --set-xmark 0x4/0x4",
    )
    .steering(&forwarded(), &marked(4));
    assert_eq!(writes(&found), [("PREROUTING", 1, 0x10), ("POSTROUTING", 2, 4)]);
    assert_eq!(found.routing_mark, Some(Mark(0x10)));
}

#[test]
fn the_mark_that_was_seen_settles_a_match_that_replay_cannot() {
    let ruleset = iptables("mangle", "-A OUTPUT -m owner --uid-owner 7 -j MARK --set-xmark 0x1/0x1");
    let query = Query { output: Some("eth0"), ..Query::new(tuple(), Way::FromNode) };
    assert_eq!(writes(&ruleset.steering(&query, &marked(1))), [("OUTPUT", 1, 1)]);
    assert_eq!(writes(&ruleset.steering(&query, &marked(0))), []);
    assert_eq!(writes(&ruleset.steering(&query, &ObservedPass { mark: None, ..marked(0) })), []);
}

#[test]
fn a_restored_mark_is_known_only_in_a_first_packet() {
    let ruleset = iptables(
        "mangle",
        "-A PREROUTING -m conntrack --ctstate NEW -j CONNMARK --set-xmark 0x80/0x80\n\
         -A PREROUTING -j CONNMARK --restore-mark --nfmask 0xf0 --ctmask 0xf0",
    );
    let first = ruleset.steering(&forwarded(), &marked(0x80));
    assert_eq!(writes(&first), [("PREROUTING", 1, 0x80), ("PREROUTING", 2, 0x80)]);
    assert!(first.marks[0].on_connection && first.marks[1].is_copy && first.marks[1].is_exact);
    let later = Query { tracking: Tracking::State(CtState::Established), ..forwarded() };
    let later = ruleset.steering(&later, &marked(0x80));
    assert_eq!(writes(&later), [("PREROUTING", 2, 0xf0)]);
    assert!(!later.marks[0].is_exact && later.routing_mark.is_none());
}

#[test]
fn an_exemption_from_masquerade_is_named_with_the_jump_to_it() {
    let ruleset = iptables(
        "nat",
        "-A POSTROUTING -m mark ! --mark 0x8/0xc -j OWN\n-A OWN -d 10.0.0.0/8 -j RETURN\n-A OWN -j MASQUERADE",
    );
    let found = ruleset.steering(&forwarded(), &marked(0));
    let [exemption] = found.snat_exemptions.as_slice() else { panic!("{found:?}") };
    assert_eq!((exemption.callers[0].chain.as_str(), exemption.tested_mark), ("POSTROUTING", Mark(0xc)));
    let without = ruleset.replay(&Query { without: std::slice::from_ref(&exemption.rule), ..forwarded() });
    assert!(without.endings[0].steps.iter().any(|step| matches!(step.action, Action::Snat(_))));
}

#[test]
fn an_nftables_rule_may_steer_and_give_a_verdict_at_once() {
    let text = "table inet t {\nchain c {\ntype filter hook prerouting priority -300;\n\
                tcp dport 80 meta mark set meta mark | 0x2 notrack accept\n}\n}\n";
    let found = rules(DumpSource::Nftables, text).steering(&forwarded(), &marked(2));
    assert_eq!(writes(&found), [("c", 1, 2)]);
    assert!(found.notrack.is_some());
}
