//! Each of Calico's drops, in the shapes that its releases give them.

use super::*;
use crate::cause::Cause;
use crate::policy::Admit;

fn comment(text: &str) -> String {
    format!(r#"-m comment --comment "cali:0123456789abcdef" -m comment --comment "{text}""#)
}

fn dropped_by(rules: &[&str]) -> Account {
    let rules = [&["FORWARD -j cali-tw-cali2"], rules].concat();
    account(&filter(&rules), &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)))
}

#[test]
fn the_tier_that_dropped_is_listed_with_its_groups_and_no_other() {
    let account = dropped_by(&[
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
    assert_eq!(account.cause, Cause::NetworkPolicy);
    assert_eq!(account.policies, ["shop/a", "shop/b", "shop/c"]);
    assert!(matches!(account.admit, Some(Admit::NeedsObjects(_))));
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
    assert_eq!(account(rules, &Objects::default(), forwarded(tcp(CLIENT, WEB, 80))).policies, ["shop/long"]);
}

/// A NetworkPolicy would isolate the pod, and could not overrule these.
#[test]
fn calicos_own_policies_get_advice_and_no_network_policy() {
    let end = format!("cali-tw-cali2 {} -j DROP", comment("Drop if no policies passed packet"));
    let named = comment("Policy default.lockdown ingress");
    for last in ["", "-j DROP"] {
        let account =
            dropped_by(&["cali-tw-cali2 -j cali-pi-_x", &end, &format!("cali-pi-_x {named} {last}")]);
        assert_eq!(
            (account.cause, &account.policies[..]),
            (Cause::NetworkPolicy, &["default.lockdown".to_owned()][..])
        );
        assert!(matches!(account.admit, None | Some(Admit::Impossible(_))));
        assert_says(&account, "Calico");
    }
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
        let account = account(&rules, &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)));
        assert_eq!(account.cause, Cause::Firewall, "{text}");
        assert_says(&account, words);
    }
}

#[test]
fn a_foreign_rule_in_a_pods_chain_is_a_firewall_rule() {
    let account = dropped_by(&["cali-tw-cali2 -p tcp -j DROP"]);
    assert_eq!((account.cause, account.policies.len()), (Cause::Firewall, 0));
}

#[test]
fn only_the_profiles_own_policies_are_credited_to_cis() {
    let says_cis = |name| {
        let account =
            account(&isolated("ingress", name), &Objects::default(), forwarded(tcp(CLIENT, WEB, 80)));
        account.why.concat().contains("CIS")
    };
    assert!(says_cis("kube-system/default-network-policy"));
    assert!(!says_cis("shop/default-network-policy"));
}
