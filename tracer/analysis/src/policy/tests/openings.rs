//! What the fix opens, and what it leaves as it was.

use super::*;
use crate::policy::{PolicyFix, Remote};

fn described(finding: Finding) -> Vec<String> {
    let Some(PolicyFix::Openings(openings)) = finding.rules.policy_fix else { panic!("{finding:#?}") };
    let remote = |remote| match remote {
        Remote::Pods { namespace, pods } => format!("{pods} in [{namespace}]"),
        Remote::Node(address, _) | Remote::Outside(address) => address.to_string(),
        Remote::MissingPod(_) => "a missing pod".to_owned(),
    };
    let lines = openings.into_iter().map(|it| {
        format!("{} {} {} {}", it.place.selector, it.place.side, it.traffic.port.unwrap(), remote(it.remote))
    });
    lines.collect()
}

fn openings(side: &str, objects: &str, tuple: Tuple) -> Vec<String> {
    described(explain(&isolated(side, "shop/p"), &cluster(objects), forwarded(tuple)))
}

#[test]
fn a_pod_is_allowed_by_its_labels_and_a_node_by_its_address() {
    let closed = policy("shop/p", "");
    let from = |src| openings("ingress", &closed, tcp(src, WEB, 80));
    assert_eq!(from(CLIENT), ["app=web,tier=back ingress 80 app=client in [shop]"]);
    assert_eq!(from(STRANGER), ["app=web,tier=back ingress 80 app=client,team=red in [other]"]);
    assert_eq!(from(TUNNEL), ["app=web,tier=back ingress 80 10.42.2.0"]);
}

/// The replicas share only `app`, and the policy selects just one of them.
#[test]
fn an_open_replica_is_not_selected() {
    let replica = |name: &str, address, role| {
        pod(name, address, &format!("app: db, role: {role}"), "")
            .replace("labels:", "ownerReferences: [{kind: StatefulSet, name: db}], labels:")
    };
    let objects = replica("shop/db-0", "10.42.1.8", "leader")
        + &replica("shop/db-1", "10.42.1.9", "follower")
        + &policy("shop/p", "podSelector: {matchLabels: {role: leader}}");
    assert_eq!(
        openings("ingress", &objects, tcp(TUNNEL, "10.42.1.8", 5432)),
        ["app=db,role=leader ingress 5432 10.42.2.0"]
    );
}

#[test]
fn the_server_is_opened_with_the_client_only_if_it_would_deny_next() {
    let egress = "app=client egress 80 app=web,tier=back in [shop]";
    let flow = tcp(CLIENT, WEB, 80);
    assert_eq!(openings("egress", &policy("shop/p", "policyTypes: [Egress]"), flow), [egress]);
    assert_eq!(
        openings("egress", &policy("shop/p", "policyTypes: [Egress, Ingress]"), flow),
        [egress, "app=web,tier=back ingress 80 app=client in [shop]"]
    );
}

#[test]
fn all_of_a_services_backends_are_opened() {
    let objects = pod("shop/old", "10.42.1.2", "app: old", "")
        + &policy("shop/p", "")
        + "---\nkind: Service\nmetadata: {namespace: shop, name: web}\nspec: {clusterIP: 10.43.0.9, ports: [{port: 443}]}\n"
        + "---\nkind: EndpointSlice\nmetadata: {namespace: shop, name: s, labels: {kubernetes.io/service-name: web}}\n"
        + "ports: [{port: 8443}]\nendpoints: [{addresses: [10.42.1.1]}, {addresses: [10.42.1.2]}]\n";
    let (rules, query) = (isolated("ingress", "shop/p"), forwarded(tcp(TUNNEL, WEB, 8443)));
    let finding = explain_for(&rules, &cluster(&objects), query, "10.43.0.9:443".parse().ok());
    assert_says(&finding, "10.42.1.1:8443 and not 10.43.0.9:443");
    assert_eq!(
        described(finding),
        ["app=web,tier=back ingress 8443 10.42.2.0", "app=old ingress 8443 10.42.2.0"]
    );
}

#[test]
fn a_ping_gets_no_policy_since_that_would_open_everything() {
    let query = forwarded(tuple(Proto::ICMP, CLIENT, WEB, 0));
    let finding = explain(&isolated("ingress", "shop/p"), &cluster(&policy("shop/p", "")), query);
    assert!(matches!(finding.rules.policy_fix, Some(PolicyFix::Impossible(_))));
}
