//! The kind, tier and order of the policy that a denial gets.

use super::*;
use crate::policy::reach::{Packet, Question};
use crate::policy::{PolicyFix, Scope, Trial, fix_for, manifests};

fn object(api_version: &str, kind: &str, name: &str, spec: &str) -> String {
    format!("---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n")
}

fn global(name: &str, spec: &str) -> String {
    object("crd.projectcalico.org/v1", "GlobalNetworkPolicy", name, &format!("types: [Ingress], {spec}"))
}

fn tier(name: &str, order: u32) -> String {
    object("crd.projectcalico.org/v1", "Tier", name, &format!("order: {order}"))
}

fn admin(kind: &str, spec: &str) -> String {
    let rules = "subject: {namespaces: {}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]";
    object("policy.networking.k8s.io/v1alpha1", kind, "default", &format!("{spec} {rules}"))
}

/// Each new policy for the client's call to the server, with what it overrides. Empty where there is only advice.
fn fix_of(proto: Proto, further: &[&str]) -> Vec<String> {
    let objects = cluster(&further.concat());
    let question = Question::from(Packet::from(tuple(proto, CLIENT, WEB, 80)));
    let [fix] = <[_; 1]>::try_from(fix_for(&objects, &[question])).unwrap();
    let PolicyFix::Openings(openings) = fix else { return Vec::new() };
    let remarks = Trial::of(&manifests(&openings, Scope::Source), &objects).remarks();
    assert!(!remarks.concat().contains("WARNING"), "{remarks:?}");
    let lines = openings.iter().map(|opening| {
        let overridden =
            opening.overrides.iter().flat_map(|it| &it.name).map(|name| format!(", over {name}"));
        let verb = if opening.place.passes { "pass" } else { "allow" };
        format!(
            "{verb} {} in {}{}",
            opening.traffic,
            opening.place.describe(),
            overridden.collect::<String>()
        )
    });
    lines.collect()
}

fn fix(further: &[&str]) -> Vec<String> {
    fix_of(Proto::TCP, further)
}

const DENY: &str = "ingress: [{action: Deny}]";

#[test]
fn a_network_policy_is_enough_only_if_it_comes_before_the_deny() {
    let with_order = |order| fix(&[&global("lock", &format!("order: {order}, {DENY}"))]);
    assert_eq!(with_order(2000), ["allow TCP 80 in NetworkPolicy, over lock"]);
    assert_eq!(with_order(10), ["allow TCP 80 in Calico NetworkPolicy with order 9, over lock"]);
}

#[test]
fn the_order_lies_between_the_deny_and_the_policy_before_it() {
    assert_eq!(
        fix(&[&global("audit", "order: 9.5"), &global("lock", &format!("order: 10, {DENY}"))]),
        ["allow TCP 80 in Calico NetworkPolicy with order 9.75, over lock"]
    );
}

#[test]
fn a_tier_passes_the_flow_on_unless_a_later_one_denies_it() {
    let edge = tier("edge", 100) + &global("edge.base", "tier: edge");
    assert_eq!(fix(&[&edge]), ["pass TCP 80 in Calico NetworkPolicy in the tier edge"]);
    assert_eq!(
        fix(&[&edge, &global("lock", DENY)]),
        ["allow TCP 80 in Calico NetworkPolicy in the tier edge, over lock"]
    );
}

#[test]
fn a_baseline_gets_no_network_policy_that_would_isolate_the_pod() {
    assert_eq!(
        fix(&[&admin("BaselineAdminNetworkPolicy", "")]),
        ["allow TCP 80 in AdminNetworkPolicy with priority 1000, over default"]
    );
}

#[test]
fn no_policy_comes_before_priority_zero() {
    assert_eq!(fix(&[&admin("ClusterNetworkPolicy", "tier: Admin, priority: 0,")]), [""; 0]);
    assert_eq!(
        fix(&[&admin("ClusterNetworkPolicy", "tier: Admin, priority: 1,")]),
        ["allow TCP 80 in ClusterNetworkPolicy in the tier Admin with priority 0, over default"]
    );
}

#[test]
fn a_ping_gets_a_calico_policy_where_the_cluster_has_that_kind() {
    assert_eq!(fix_of(Proto::ICMP, &[&global("closed", "")]), ["allow ICMP in Calico NetworkPolicy"]);
}

#[test]
fn dns_is_included_only_if_the_clients_egress_denies_it() {
    let dns = pod("kube-system/dns", "10.42.1.53", "k8s-app: kube-dns", "nodeName: b")
        + "---\nkind: Service\nmetadata: {namespace: kube-system, name: dns, labels: {k8s-app: kube-dns}}\n"
        + "spec: {clusterIP: 10.43.0.10, ports: [{name: dns, port: 53, protocol: UDP}]}\n"
        + "---\nkind: EndpointSlice\nmetadata: {namespace: kube-system, name: s, labels: {kubernetes.io/service-name: dns}}\n"
        + "ports: [{name: dns, port: 53, protocol: UDP}]\nendpoints: [{addresses: [10.42.1.53]}]\n";
    let with_egress =
        |rules| fix(&[&dns, &policy("shop/p", &format!("policyTypes: [Egress], egress: {rules}"))]);
    assert_eq!(with_egress("[]"), ["allow TCP 80 in NetworkPolicy", "allow UDP 53 in NetworkPolicy"]);
    assert_eq!(with_egress("[{ports: [{protocol: UDP, port: 53}]}]"), ["allow TCP 80 in NetworkPolicy"]);
}
