//! Each of Calico's drops, in the shapes that its releases give them.

use super::*;
use crate::cause::Cause;
use crate::policy::PolicyFix;

fn comment(text: &str) -> String {
    format!(r#"-m comment --comment "cali:0123456789abcdef" -m comment --comment "{text}""#)
}

fn dropped_by(rules: &[&str]) -> Finding {
    let rules = [&["FORWARD -j cali-tw-cali2"], rules].concat();
    explain(&filter(&rules), &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)))
}

#[test]
fn the_tier_that_dropped_is_listed_with_its_groups_and_no_other() {
    let finding = dropped_by(&[
        &format!("cali-tw-cali2 {} -j MARK --set-xmark 0x0/0x20000", comment("Start of tier audit")),
        "cali-tw-cali2 -m mark --mark 0x0/0x20000 -j cali-pi-gnp/audit.log",
        &format!("cali-tw-cali2 {} -j MARK --set-xmark 0x0/0x20000", comment("Start of tier default")),
        "cali-tw-cali2 -m mark --mark 0x0/0x20000 -j cali-gi-AAAAAAAAAAAAAAAAAAAA",
        "cali-tw-cali2 -m mark --mark 0x0/0x20000 -j cali-pi-_ccccccccccccccccccc",
        &format!(
            "cali-tw-cali2 {} -m mark --mark 0x0/0x20000 -j REJECT",
            comment("End of tier default. Reject if no policies passed packet")
        ),
        "cali-gi-AAAAAAAAAAAAAAAAAAAA -j cali-pi-knp/shop/a",
        "cali-gi-AAAAAAAAAAAAAAAAAAAA -m mark --mark 0x0/0x30000 -j cali-pi-_bbbbbbbbbbbbbbbbbbb",
        &format!("cali-pi-gnp/audit.log {}", comment("GlobalNetworkPolicy audit.log ingress")),
        &format!("cali-pi-knp/shop/a {}", comment("KubernetesNetworkPolicy shop/a ingress")),
        &format!("cali-pi-_bbbbbbbbbbbbbbbbbbb {}", comment("KubernetesNetworkPolicy shop/b ingress")),
        &format!("cali-pi-_ccccccccccccccccccc {}", comment("Policy shop/knp.default.c ingress")),
    ]);
    assert_eq!(finding.cause, Cause::NetworkPolicy);
    assert_eq!(finding.rules.policies, ["shop/a", "shop/b", "shop/c"]);
    assert!(matches!(finding.rules.policy_fix, Some(PolicyFix::NeedsObjects(_))));
}

#[test]
fn nftables_mode_has_its_own_names() {
    let rules = r#"table ip calico {
        chain filter-FORWARD {
            type filter hook forward priority filter; policy accept;
            counter packets 0 bytes 0 jump filter-cali-tw-cali2 comment "cali:a;"
        }
        chain filter-cali-tw-cali2 {
            meta mark & 0x00020000 == 0x00000000 counter packets 0 bytes 0 jump filter-cali-pi-default/shop/knp.default.long comment "cali:b;"
            meta mark & 0x00020000 == 0x00000000 counter packets 0 bytes 0 drop comment "cali:c; End of tier default. Drop if no policies passed packet"
        }
        chain filter-cali-pi-default/shop/knp.default.long {
            continue comment "cali:d; Policy shop/knp.default.lo"
        }
    }
    "#;
    assert_eq!(
        explain(rules, &Objects::default(), forwarded(tcp(CLIENT, WEB, 80))).rules.policies,
        ["shop/long"]
    );
}

/// As in `rule 2 of GlobalNetworkPolicy lock in tier default`.
fn decided_by(finding: &Finding) -> String {
    finding.rules.decided_by.as_ref().unwrap().to_string()
}

/// A pod's chain with one tier, whose first policy has these rules.
fn tier_with(start: &str, policy: &[String]) -> Finding {
    let endpoint = [
        format!("cali-tw-cali2 {} -j MARK --set-xmark 0x0/0x20000", comment(start)),
        "cali-tw-cali2 -j cali-pi-_x".to_owned(),
    ];
    let rules: Vec<_> =
        endpoint.into_iter().chain(policy.iter().map(|rule| format!("cali-pi-_x {rule}"))).collect();
    dropped_by(&rules.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn a_deny_is_numbered_by_the_users_rules_and_not_by_netfilters() {
    let finding = tier_with(
        "Start of policies",
        &[
            format!("-p tcp {} -j LOG", comment("Policy default.lock ingress")),
            "-j MARK --set-xmark 0x0/0x180000".to_owned(),
            "-s 192.0.2.0/24 -j MARK --set-xmark 0x80000/0x80000".to_owned(),
            "-m mark --mark 0x80000/0x80000 -j MARK --set-xmark 0x10000/0x10000".to_owned(),
            "-m mark --mark 0x10000/0x10000 -j RETURN".to_owned(),
            "-j DROP".to_owned(),
        ],
    );
    assert_eq!(decided_by(&finding), "rule 3 of GlobalNetworkPolicy lock in tier default");
    assert_eq!(finding.rules.policies, ["default.lock"]);
    assert!(matches!(finding.rules.policy_fix, Some(PolicyFix::NeedsObjects(_))));
}

#[test]
fn a_flow_log_numbers_a_rule_that_follows_one_for_the_other_ip_version() {
    let logged =
        format!(r#"{} -j NFLOG --nflog-prefix "DPI4|gnp/lock""#, comment("GlobalNetworkPolicy lock ingress"));
    let finding = tier_with("Start of tier edge", &[logged, "-j DROP".to_owned()]);
    assert_eq!(decided_by(&finding), "rule 5 of GlobalNetworkPolicy lock in tier edge");
}

#[test]
fn an_admin_policys_rules_are_grouped_by_their_names_or_not_numbered() {
    let number = |names: [&str; 3]| {
        let [first, second, third] = names.map(comment);
        let owner = comment("KubernetesClusterNetworkPolicy lock ingress");
        let rules = [
            format!("-p udp {first} {owner} -j DROP"),
            format!("-p sctp {second} -j DROP"),
            format!("{third} -j DROP"),
        ];
        tier_with("Start of tier kube-admin", &rules).rules.decided_by.unwrap().rule
    };
    assert_eq!(number(["name=a", "name=a", "name=b"]), Some(2));
    assert_eq!(number(["", "", ""]), None);
}

#[test]
fn a_start_comment_that_a_later_tier_has_too_names_no_tier() {
    let start = format!("cali-tw-cali2 {} -j MARK --set-xmark 0x0/0x20000", comment("Start of tier default"));
    let deny = format!("cali-pi-gnp/lock {} -j DROP", comment("GlobalNetworkPolicy lock ingress"));
    let finding = dropped_by(&[&start, "cali-tw-cali2 -j cali-pi-gnp/lock", &start, &deny]);
    assert_eq!(decided_by(&finding), "rule 1 of GlobalNetworkPolicy lock");
}

#[test]
fn a_policy_of_a_kind_that_was_not_saved_is_not_called_stale() {
    let deny = format!("cali-pi-_x {} -j DROP", comment("GlobalNetworkPolicy lock ingress"));
    let rules = filter(&["FORWARD -j cali-tw-cali2", "cali-tw-cali2 -j cali-pi-_x", &deny]);
    let finding = explain(&rules, &cluster(""), forwarded(tcp(CLIENT, WEB, 80)));
    assert!(!finding.why.concat().contains("stale"));
    assert!(matches!(finding.rules.policy_fix, Some(PolicyFix::NeedsObjects(_))));
}

#[test]
fn its_other_drops_are_not_blamed_on_policy() {
    for (chain, text, words) in [
        ("cali-to-wl-dispatch", "Unknown interface", "does not know the interface cali2"),
        ("cali-from-wl-dispatch-1", "Unknown interface", "does not know the interface cali1"),
        ("cali-INPUT", "Drop IPv4 VXLAN packets from non-allowed hosts", "IP_AUTODETECTION_METHOD"),
        (
            "cali-fw-cali1",
            "Drop VXLAN encapped packets originating in workloads",
            "no pod send tunnel packets",
        ),
        ("cali-wl-to-host", "Configured DefaultEndpointToHostAction", "defaultEndpointToHostAction"),
        ("cali-tw-cali2", "Drop packets over ingress packet rate limit", "qos.projectcalico.org"),
        ("cali-cidr-block", "", "loop prevention"),
    ] {
        let rules = filter(&[&format!("FORWARD -j {chain}"), &format!("{chain} {} -j DROP", comment(text))]);
        let finding = explain(&rules, &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)));
        assert_eq!(finding.cause, Cause::Firewall, "{text}");
        assert_says(&finding, words);
    }
}

#[test]
fn a_foreign_rule_in_a_pods_chain_is_a_firewall_rule() {
    let finding = dropped_by(&["cali-tw-cali2 -p tcp -j DROP"]);
    assert_eq!((finding.cause, finding.rules.policies.len()), (Cause::Firewall, 0));
}

#[test]
fn only_the_profiles_own_policies_are_credited_to_cis() {
    let says_cis = |name| {
        let finding =
            explain(&isolated("ingress", name), &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)));
        finding.why.concat().contains("CIS")
    };
    assert!(says_cis("kube-system/default-network-policy"));
    assert!(!says_cis("shop/default-network-policy"));
}
