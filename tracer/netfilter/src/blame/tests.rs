//! How the end state and the counters choose among candidates, and when they must not.

use super::*;
use crate::{Tracking, Way};
use podpath_recording::{Conntrack, CtState, Dump, DumpSource, Firewall, Hook, Proto};

const RANDOM_HALF: &str = "-m statistic --mode random --probability 0.5";

fn rules(dumps: &[(DumpSource, String)]) -> Ruleset {
    let dumps = dumps.iter().map(|(source, text)| Dump { source: *source, text: text.into() }).collect();
    Ruleset::from_firewall(&Firewall { dumps, unread: Vec::new() })
}

/// A filter table with these counts and rules in FORWARD.
fn forward(lines: &[(u64, &str)]) -> String {
    let lines: String =
        lines.iter().map(|(count, rule)| format!("[{count}:0] -A FORWARD {rule}\n")).collect();
    format!("*filter\n:FORWARD ACCEPT [0:0]\n{lines}COMMIT\n")
}

fn iptables(lines: &[(u64, &str)]) -> Ruleset {
    rules(&[(DumpSource::IptablesNft, forward(lines))])
}

fn native(hook: &str, body: &str) -> (DumpSource, String) {
    (
        DumpSource::Nftables,
        format!("table inet t {{\nchain c {{\ntype filter hook {hook} priority 0;\n{body}\n}}\n}}\n"),
    )
}

fn query() -> Query<'static> {
    let (src, dst) = ([10, 0, 0, 1].into(), [10, 0, 1, 2].into());
    let tuple = Tuple { proto: Proto::TCP, src, sport: 40112, dst, dport: 80 };
    Query { input: Some("eth0"), output: Some("eth1"), ..Query::new(tuple, Way::Forwarded) }
}

fn between(before: &Ruleset, after: &Ruleset) -> Blame {
    blame(Some(before), after, &query(), &ObservedDrop::default())
}

/// The rule's index, what its counter did, and what identified it.
fn culprit(blame: &Blame) -> Option<(usize, Option<u64>, Basis)> {
    let (ending, basis) = blame.culprit.as_ref()?;
    let rule = ending.rule.as_ref()?;
    Some((rule.index?, rule.counter_delta, *basis))
}

#[test]
fn counters_choose_only_where_one_candidate_counted() {
    let (first, second) = (format!("{RANDOM_HALF} -j DROP"), "-m limit --limit 1/sec -j DROP");
    let counted = |a, b| iptables(&[(a, &first), (b, second)]);
    let chosen = between(&counted(5, 7), &counted(5, 10));
    assert_eq!(culprit(&chosen), Some((2, Some(3), Basis::Counters)));
    assert!(!chosen.changed);

    let open = between(&counted(5, 7), &counted(6, 10));
    assert_eq!((open.culprit, open.candidates.len(), open.moved.len()), (None, 2, 2));
}

#[test]
fn a_counter_that_rose_does_not_clear_a_rule_without_one() {
    let counted = |count| {
        rules(&[native(
            "forward",
            &format!("limit rate 1/second counter packets {count} bytes 0 drop\ndrop"),
        )])
    };
    let open = between(&counted(1), &counted(4));
    assert_eq!((open.culprit, open.candidates.len(), open.changed), (None, 2, false));
    assert_eq!(culprit(&between(&counted(1), &counted(1))), Some((2, None, Basis::Counters)));
}

#[test]
fn the_recorded_mark_chooses() {
    let marks = format!("{RANDOM_HALF} -j MARK --set-xmark 0x8/0x8");
    let ruleset = iptables(&[(0, &marks), (0, "-m mark --mark 0x8/0x8 -j DROP"), (0, "-j DROP")]);
    for (mark, index) in [(8, 2), (0, 3)] {
        let seen = ObservedDrop { mark: Some(Mark(mark)), ..ObservedDrop::default() };
        assert_eq!(culprit(&blame(None, &ruleset, &query(), &seen)), Some((index, None, Basis::EndState)));
    }
}

#[test]
fn the_drop_site_chooses_between_backends_of_one_priority() {
    let both = rules(&[(DumpSource::IptablesLegacy, forward(&[(0, "-j DROP")])), native("forward", "drop")]);
    assert_eq!(blame(None, &both, &query(), &ObservedDrop::default()).candidates.len(), 2);
    let seen = ObservedDrop { by_nf_tables: true, ..ObservedDrop::default() };
    let (ending, _) = blame(None, &both, &query(), &seen).culprit.unwrap();
    assert_eq!(ending.rule.unwrap().backend, Backend::Nftables);
}

#[test]
fn the_conntrack_entry_settles_a_services_backend() {
    let nat = format!(
        "*nat\n-A PREROUTING {RANDOM_HALF} -j DNAT --to-destination 10.0.2.1\n\
         -A PREROUTING -j DNAT --to-destination 10.0.2.2\nCOMMIT\n"
    );
    let filter = forward(&[(0, "-d 10.0.2.1/32 -j DROP"), (0, "-d 10.0.2.2/32 -j DROP")]);
    let ruleset = rules(&[(DumpSource::IptablesNft, nat + &filter)]);
    let original = query().tuple;
    let reply = Tuple { dst: [10, 0, 2, 2].into(), ..original }.reversed();
    let entry = Conntrack { state: CtState::New, is_reply: false, status: 0x120, original, reply };
    let query = Query { tracking: Tracking::Entry(entry), ..query() };
    assert_eq!(
        culprit(&blame(None, &ruleset, &query, &ObservedDrop::default())),
        Some((2, None, Basis::Replay))
    );
}

#[test]
fn a_rule_that_came_or_went_is_named_with_a_note() {
    let (with, without) = (iptables(&[(3, "-j DROP")]), iptables(&[]));
    for (blame, delta) in [(between(&without, &with), Some(3)), (between(&with, &without), None)] {
        assert_eq!(culprit(&blame), Some((1, delta, Basis::Replay)));
        assert!(blame.changed && blame.notes[0].contains("changed during the trace"));
    }
}

#[test]
fn a_rule_keeps_its_counter_when_it_moves() {
    let (before, after) = (iptables(&[(5, "-j DROP")]), iptables(&[(0, "-p udp -j DROP"), (8, "-j DROP")]));
    assert_eq!(culprit(&between(&before, &after)), Some((2, Some(3), Basis::Replay)));
}

#[test]
fn a_set_member_or_a_verdict_is_a_change() {
    let with = |member| {
        let set = format!("create s hash:ip family inet\nadd s {member}\n");
        rules(&[(DumpSource::IptablesNft, forward(&[(1, "-j DROP")])), (DumpSource::Ipset, set)])
    };
    assert!(between(&with("10.0.0.1"), &with("10.0.0.2")).changed);
    let limited =
        |verdict| rules(&[native("forward", &format!("limit rate 1/second burst 5 packets {verdict}"))]);
    assert!(between(&limited("accept"), &limited("drop")).changed);
}

#[test]
fn where_replay_and_the_kernel_disagree_no_rule_is_named() {
    let counted = |other| iptables(&[(other, "-p udp -j DROP"), (4, "-j DROP")]);
    let idle = between(&counted(0), &counted(2));
    assert!(idle.culprit.is_none() && idle.notes[0].contains("counted no packet"));
    assert_eq!(idle.moved[0].index, Some(1));

    let passes = between(&iptables(&[]), &iptables(&[]));
    assert!(passes.candidates.is_empty() && passes.notes[0].contains("it passes"));
}

#[test]
fn a_counter_that_kube_proxy_zeroed_proves_nothing() {
    let text = "*filter\n:FORWARD ACCEPT [0:0]\n:KUBE-SERVICES - [0:0]\n[9:0] -A FORWARD -j KUBE-SERVICES\n\
                [0:0] -A KUBE-SERVICES -j REJECT\nCOMMIT\n";
    let ruleset = rules(&[(DumpSource::IptablesNft, text.into())]);
    assert_eq!(culprit(&between(&ruleset, &ruleset)), Some((1, None, Basis::Replay)));
}

#[test]
fn an_unread_backend_leaves_it_to_the_counters() {
    let partly = |count| {
        let dumps =
            vec![Dump { source: DumpSource::IptablesNft, text: forward(&[(count, "-j DROP")]).into() }];
        Ruleset::from_firewall(&Firewall { dumps, unread: vec![(DumpSource::Nftables, "no nft".into())] })
    };
    let unsure = blame(None, &partly(3), &query(), &ObservedDrop::default());
    assert!(unsure.culprit.is_none() && unsure.notes[0].contains("could not be read: no nft"));
    assert_eq!(culprit(&between(&partly(0), &partly(3))), Some((1, Some(3), Basis::Counters)));
}

#[test]
fn a_drop_after_routing_may_be_an_egress_chains() {
    let text = "table netdev t { chain c { type filter hook egress device \"eth1\" priority 0; drop; }; }";
    let ruleset = rules(&[(DumpSource::Nftables, text.into())]);
    let query = Query { hook: Some(Hook::Postrouting), ..query() };
    assert_eq!(
        culprit(&blame(None, &ruleset, &query, &ObservedDrop::default())),
        Some((1, None, Basis::Replay))
    );
}

#[test]
fn native_chains_in_a_table_of_iptables_are_replayed_too() {
    let view = "table ip filter {\nchain FORWARD {\ntype filter hook forward priority 0;\nxt match \"set\" drop\n}\n\
                chain own {\ntype filter hook forward priority 5;\ntcp dport 80 drop\n}\n}\n";
    let ruleset = rules(&[
        (DumpSource::IptablesNft, forward(&[(0, "-p udp -j DROP")])),
        (DumpSource::Nftables, view.into()),
    ]);
    let (ending, _) = blame(None, &ruleset, &query(), &ObservedDrop::default()).culprit.unwrap();
    assert_eq!(ending.path, ["own"]);
}

#[test]
fn a_queue_is_known_by_its_rule_and_not_by_a_comment() {
    let is_queued = |ruleset: Ruleset| {
        ruleset.replay(&query()).endings.iter().any(|ending| ruleset.ends_in_queue(ending))
    };
    assert!(is_queued(iptables(&[(0, "-p udp -j DROP"), (0, "-j NFQUEUE --queue-num 3")])));
    assert!(is_queued(rules(&[native("forward", "tcp dport 80 queue flags bypass to 3")])));
    assert!(!is_queued(iptables(&[(0, "-p udp -j NFQUEUE --queue-num 3")])));
    assert!(!is_queued(iptables(&[(0, "-m comment --comment NFQUEUE -j TPROXY --on-port 1")])));
}
