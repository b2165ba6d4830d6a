//! The replay, which the kernel's own trace checks, must decide alike before and after.

use podpath_netfilter::{Query, Ruleset, Way};
use podpath_recording::{Dump, DumpSource, Firewall, Proto, Tuple};

use crate::{Redactor, after_survey};

const IPTABLES: &str = r#"*filter
:INPUT ACCEPT [0:0]
:ACME-IN - [0:0]
:ip-10-9-0-1 - [0:0]
[3:180] -A INPUT -i acme+ -m comment --comment 4711 -j ACME-IN
-A ACME-IN -p tcp -m iprange --src-range 10.9.0.200-10.9.6.17 --dst-range 10.1.1.1-10.1.1.9 -m tcp --dport 1 -j DROP
-A ACME-IN -p tcp -m iprange ! --src-range 10.9.0.200-10.9.6.17 -m tcp --dport 2 -j ip-10-9-0-1
-A ACME-IN -p tcp -m set --match-set acme-nets src,src -m tcp --dport 3 -j REJECT --reject-with tcp-reset
-A ACME-IN -p tcp -m string --string "acme" --algo bm -m tcp --dport 4 -j DROP
-A ACME-IN -s 10.9.0.0/16 -p tcp -m tcp --dport 5 -m comment --comment "acme's \"vault\" 10.9.0.1" -j DROP
-A ACME-IN -m recent --set --name acme -m mac --mac-source AC:E0:00:00:47:11 -j LOG --log-prefix acme
-A ip-10-9-0-1 -j DROP
COMMIT
"#;
const IPSETS: &str = "create acme-nets hash:net,iface family inet hashsize 1024 comment initval 0xace04711
add acme-nets 10.9.4.0/22,acme0 comment \"acme\"
";
const NFTABLES: &str = r#"table inet acme { # progname acme
	set acme-hosts {
		type ipv4_addr
		flags interval
		elements = { 10.9.0.200-10.9.3.4, 10.9.6.17,
			     10.9.6.100-10.9.9.0 }
	}

	chain input {
		type filter hook input priority filter + 10; policy accept;
		iifname "acme*" tcp dport 6 ip saddr @acme-hosts drop comment "acme"
		tcp dport 7 ip saddr != 10.9.0.200-10.9.6.17 jump limit
		tcp dport 8 @nh,96,32 0xa090001 log prefix "acme " drop
	}

	chain limit {
		drop
	}
}
"#;

fn firewall(dumps: &[(DumpSource, &str)]) -> Firewall {
    Firewall {
        dumps: dumps.iter().map(|&(source, text)| Dump { source, text: text.into() }).collect(),
        unread: Vec::new(),
    }
}

fn redacted(firewall: &Firewall) -> (Firewall, Redactor) {
    let mut redactor = after_survey(|redactor| drop(redactor.firewall(firewall.clone())));
    (redactor.firewall(firewall.clone()), redactor)
}

/// Each way in which the packet may end, with the rule's position.
fn endings(firewall: &Firewall, device: &str, tuple: Tuple) -> Vec<String> {
    let query = Query { input: Some(device), ..Query::new(tuple, Way::ToNode) };
    let endings = Ruleset::from_firewall(firewall).replay(&query).endings;
    endings
        .iter()
        .map(|it| format!("{:?} {:?}", it.result, it.rule.as_ref().map(|rule| rule.index)))
        .collect()
}

#[test]
fn ranges_wildcards_and_sets_match_the_same_packets() {
    let dumps = [
        (DumpSource::IptablesLegacy, IPTABLES),
        (DumpSource::Ipset, IPSETS),
        (DumpSource::Nftables, NFTABLES),
    ];
    let before = firewall(&dumps);
    let (after, mut redactor) = redacted(&before);
    let text = format!("{after:?}");
    for secret in ["acme", "ACME", "4711", "vault", "10.9.", "10-9", "a090001", "AC:E0"] {
        assert!(!text.contains(secret), "{secret} is in {text}");
    }
    let sources =
        "10.9.0.199 10.9.0.200 10.9.3.4 10.9.3.5 10.9.4.9 10.9.6.17 10.9.6.18 10.9.9.0 10.9.9.1 10.8.1.1";
    for dport in 1..=8 {
        let mut seen = std::collections::BTreeSet::new();
        for src in sources.split(' ').map(|it| it.parse().unwrap()) {
            let old = Tuple { proto: Proto::TCP, src, sport: 40000, dst: "10.1.1.9".parse().unwrap(), dport };
            let new = Tuple { src: redactor.address(src), dst: redactor.address(old.dst), ..old };
            let expected = endings(&before, "acme0", old);
            assert_eq!(endings(&after, &redactor.device("acme0"), new), expected, "{old:?} in {text}");
            seen.extend(expected);
        }
        assert!(seen.len() > 1, "all packets to port {dport} end in {seen:?}");
    }
    assert_eq!(redactor.finish().1, [""; 0]);
}

#[test]
fn a_mask_that_is_no_prefix_becomes_undecided_with_a_warning() {
    let iptables = "*filter\n:INPUT ACCEPT [0:0]\n-A INPUT -s 10.0.7.0/255.0.255.0 -j DROP\nCOMMIT\n";
    let nftables = "table ip filter {\n\tchain input {\n\t\ttype filter hook input priority 0;\n\t\t\
                    ip saddr & 255.0.255.0 == 10.0.7.0 drop\n\t}\n}\n";
    for dump in [(DumpSource::IptablesLegacy, iptables), (DumpSource::Nftables, nftables)] {
        let (after, mut redactor) = redacted(&firewall(&[dump]));
        let src = redactor.address("10.1.7.1".parse().unwrap());
        assert_eq!(
            endings(&after, "eth0", Tuple { proto: Proto::TCP, src, sport: 1, dst: src, dport: 2 }).len(),
            2
        );
        assert!(redactor.finish().1[0].contains("255.0.255.0"));
    }
}

#[test]
fn a_comment_with_line_breaks_is_removed_whole() {
    let dump = "-A INPUT -m comment --comment \"one\nallow port 4711\n\" -j DROP\n-A INPUT -m comment --comment \"acme";
    let text = redacted(&firewall(&[(DumpSource::IptablesNft, dump)])).0.dumps[0].text.printed();
    assert!(text.lines().count() == 2 && !text.contains("4711") && !text.contains("acme"), "{text}");
}
