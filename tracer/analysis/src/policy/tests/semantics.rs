//! What each part of a NetworkPolicy allows, and how a mismatch is explained.

use super::*;
use crate::policy::Side;
use crate::policy::reach::{Checkpoint, Evaluator};

fn is_denied(objects: &Objects, side: Side, tuple: Tuple) -> bool {
    let at = Checkpoint::pod(objects.pod_at(side.own_address(tuple)).unwrap(), side);
    !Evaluator::new(objects).check(at, tuple.into()).decision.allows()
}

/// Which of the client, the stranger and the node the rules allow to the server's port 8443.
fn allowed(rules: &str) -> Vec<&'static str> {
    let objects = cluster(&policy("shop/p", &format!("podSelector: {{}}, ingress: {rules}")));
    let allows = |src: &&str| !is_denied(&objects, Side::Ingress, tcp(src, WEB, 8443));
    [CLIENT, STRANGER, TUNNEL].into_iter().filter(allows).collect()
}

#[test]
fn peers() {
    let expression =
        |text| format!("{{namespaceSelector: {{}}, podSelector: {{matchExpressions: [{text}]}}}}");
    for (peers, expected) in [
        ("", &[CLIENT, STRANGER, TUNNEL][..]),
        ("{podSelector: {}}", &[CLIENT]),
        ("{podSelector: {matchLabels: {app: client}}}", &[CLIENT]),
        ("{podSelector: {matchLabels: {app: client, team: red}}}", &[]),
        ("{namespaceSelector: {}}", &[CLIENT, STRANGER]),
        ("{namespaceSelector: {matchLabels: {env: dev}}}", &[STRANGER]),
        ("{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}}", &[CLIENT]),
        ("{namespaceSelector: {matchLabels: {env: dev}}, podSelector: {matchLabels: {app: web}}}", &[]),
        (
            "{namespaceSelector: {matchLabels: {env: dev}}}, {podSelector: {matchLabels: {app: client}}}",
            &[CLIENT, STRANGER],
        ),
        (&expression("{key: team, operator: In, values: [red, blue]}"), &[STRANGER]),
        (&expression("{key: team, operator: NotIn, values: [red]}"), &[CLIENT]),
        (&expression("{key: team, operator: Exists}"), &[STRANGER]),
        (&expression("{key: team, operator: DoesNotExist}"), &[CLIENT]),
        (&expression("{key: team, operator: Exists}, {key: app, operator: DoesNotExist}"), &[]),
        ("{ipBlock: {cidr: 10.42.2.0/24}}", &[CLIENT, STRANGER, TUNNEL]),
        ("{ipBlock: {cidr: 10.42.2.9/24, except: [10.42.2.0/31]}}", &[STRANGER]),
        ("{ipBlock: {cidr: '::/0'}}", &[]),
    ] {
        assert_eq!(allowed(&format!("[{{from: [{peers}]}}]")), expected, "{peers}");
    }
}

#[test]
fn a_rule_needs_a_peer_and_a_port_and_any_rule_will_do() {
    assert_eq!(allowed("[]"), [""; 0]);
    assert_eq!(allowed("null"), [""; 0]);
    assert_eq!(allowed("[{}]").len(), 3);
    assert_eq!(allowed("[{from: [{podSelector: {}}], ports: [{port: 80}]}]"), [""; 0]);
    assert_eq!(allowed("[{from: [{podSelector: {}}]}, {ports: [{port: 80}]}]"), [CLIENT]);
}

#[test]
fn ports() {
    let (tcp, udp) = (Proto::TCP, Proto::UDP);
    for (port, proto, number, allows) in [
        ("port: 80", tcp, 80, true),
        ("port: 80", udp, 80, false),
        ("port: 80", Proto::ICMP, 0, false),
        ("protocol: UDP", udp, 9, true),
        ("protocol: SCTP, port: 9", Proto::SCTP, 9, true),
        ("", tcp, 9, true),
        ("", udp, 9, false),
        ("port: 80, endPort: 90", tcp, 79, false),
        ("port: 80, endPort: 90", tcp, 90, true),
        ("port: 80, endPort: 90", tcp, 91, false),
        ("port: https", tcp, 8443, true),
        ("port: https", tcp, 443, false),
        ("port: dns", tcp, 53, false),
        ("port: dns, protocol: UDP", udp, 53, true),
    ] {
        // A name is the destination's on both sides.
        let rules = format!("[{{ports: [{{{port}}}]}}]");
        let objects =
            cluster(&policy("shop/p", &format!("podSelector: {{}}, ingress: {rules}, egress: {rules}")));
        for side in [Side::Ingress, Side::Egress] {
            assert_eq!(
                !is_denied(&objects, side, tuple(proto, CLIENT, WEB, number)),
                allows,
                "{side} {port} {proto} {number}"
            );
        }
    }
}

#[test]
fn policy_types_and_their_defaults() {
    let closed = "[{ports: [{port: 1}]}]";
    for (spec, ingress, egress) in [
        (String::new(), true, false),
        ("egress: []".to_owned(), true, false),
        (format!("egress: {closed}"), true, true),
        ("policyTypes: [Egress]".to_owned(), false, true),
        (format!("policyTypes: [Ingress], egress: {closed}"), true, false),
        ("policyTypes: [Ingress, Egress]".to_owned(), true, true),
    ] {
        let objects = cluster(&policy("shop/p", &spec));
        let denied =
            [Side::Ingress, Side::Egress].map(|side| is_denied(&objects, side, tcp(CLIENT, WEB, 80)));
        assert_eq!(denied, [ingress, egress], "{spec}");
    }
}

#[test]
fn policies_add_up_and_keep_to_their_namespace_and_selector() {
    let denied =
        |policies: &[String]| is_denied(&cluster(&policies.concat()), Side::Ingress, tcp(CLIENT, WEB, 80));
    assert!(!denied(&[policy("other/p", "")]));
    assert!(!denied(&[policy("shop/p", "podSelector: {matchLabels: {app: db}}")]));
    assert!(!denied(&[policy("shop/closed", ""), policy("shop/open", "ingress: [{}]")]));
}

#[test]
fn a_pod_on_the_host_network_matches_no_selector() {
    let agent = pod("shop/agent", "172.31.0.9", "app: agent", "hostNetwork: true");
    let objects = cluster(&(agent + &policy("shop/p", "ingress: [{from: [{podSelector: {}}]}]")));
    assert!(is_denied(&objects, Side::Ingress, tcp("172.31.0.9", WEB, 80)));
}

#[test]
fn each_mismatch_is_explained() {
    for (src, rule, words) in [
        (CLIENT, "ports: [{port: 80}]", "allows only TCP 80; this is TCP 443"),
        (CLIENT, "ports: [{port: https}]", "https is port 8443 and this is TCP 443"),
        (CLIENT, "ports: [{port: admin}]", "no TCP port named admin"),
        (
            CLIENT,
            "from: [{podSelector: {matchLabels: {app: db, role: x}}}]",
            "has app=client and no label role",
        ),
        (STRANGER, "from: [{podSelector: {}}]", "is in the namespace other"),
        (
            CLIENT,
            "from: [{namespaceSelector: {matchLabels: {env: dev}}}]",
            "the Namespace shop, which the objects lack",
        ),
        (
            CLIENT,
            "from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.42.0.0/16]}}]",
            "in the exception 10.42.0.0/16",
        ),
        (TUNNEL, "from: [{ipBlock: {cidr: 172.31.0.0/16}}]", "a's tunnel address"),
        (TUNNEL, "from: [{namespaceSelector: {}}]", "a node, not a pod"),
    ] {
        let objects = cluster(&policy("shop/p", &format!("ingress: [{{{rule}}}]")));
        assert_says(&explain(&isolated("ingress", "shop/p"), &objects, forwarded(tcp(src, WEB, 443))), words);
    }
}

#[test]
fn rules_that_disagree_with_the_objects_are_called_stale_and_get_no_policy() {
    for policies in [policy("shop/p", "ingress: [{}]"), policy("other/p", ""), String::new()] {
        let finding =
            explain(&isolated("ingress", "shop/p"), &cluster(&policies), forwarded(tcp(CLIENT, WEB, 80)));
        assert_says(&finding, "stale");
        assert_eq!(finding.rules.policies, ["shop/p"]);
        assert!(!matches!(finding.rules.policy_fix, Some(crate::policy::PolicyFix::Openings(_))));
    }
}
