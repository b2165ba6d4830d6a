//! kube-router's chain for a pod, which serves both sides.

use super::*;

/// `jump` is how the rule that enters the pod's chain words the direction.
fn rejected(jump: &str, policies: &[(&str, &str)], objects: &Objects) -> Finding {
    let pod = if jump == "from" { "name:client namespace: shop" } else { "name:web namespace: shop" };
    let enter = format!(
        r#"FORWARD -m comment --comment "rule to jump traffic {jump} POD {pod} to chain KUBE-POD-FW-A" -j KUBE-POD-FW-A"#
    );
    let through = policies.iter().map(|(address, name)| {
        format!(
            r#"KUBE-POD-FW-A {address} -m comment --comment "run through nw policy {name}" -j KUBE-NWPLCY-A"#
        )
    });
    let reject = format!(
        r#"KUBE-POD-FW-A -m comment --comment "rule to REJECT traffic destined for POD {pod}" -j REJECT"#
    );
    let rules: Vec<_> =
        [enter].into_iter().chain(through).chain([reject, "KUBE-NWPLCY-A -j RETURN".to_owned()]).collect();
    explain(
        &filter(&rules.iter().map(String::as_str).collect::<Vec<_>>()),
        objects,
        forwarded(tcp(CLIENT, WEB, 80)),
    )
}

#[test]
fn the_comments_name_the_policies_of_the_side_that_rejected() {
    let policies = [("-d 10.42.1.1/32", "in"), ("-s 10.42.2.1/32", "out"), ("", "both")];
    let named = |jump| rejected(jump, &policies, &Objects::default()).rules.policies;
    assert_eq!(named("destined to"), ["shop/both", "shop/in"]);
    assert_eq!(named("from"), ["shop/both", "shop/out"]);
}

#[test]
fn without_such_comments_the_objects_name_them() {
    let objects = cluster(&(policy("shop/in", "") + &policy("shop/out", "policyTypes: [Egress]")));
    assert_eq!(rejected("destined to", &[], &objects).rules.policies, ["shop/in"]);
    assert_eq!(rejected("from", &[], &objects).rules.policies, ["shop/out"]);
}

#[test]
fn a_set_that_lacks_the_client_is_blamed_on_kube_router() {
    let objects = cluster(&policy("shop/in", "ingress: [{from: [{podSelector: {}}]}]"));
    let finding = rejected("destined to", &[("", "in")], &objects);
    assert_says(&finding, "kube-router on b is behind");
    assert!(!format!("{finding:?}").to_lowercase().contains("calico"));
}
