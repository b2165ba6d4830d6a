//! The command that opens a host's firewall, in the words of the tool that owns the rule.

use super::*;
use crate::cause::Cause;

fn to_node(rules: &str) -> Finding {
    let query =
        Query { input: Some("eth0"), ..Query::new(tcp("172.31.0.1", "172.31.0.2", 10250), Way::ToNode) };
    explain(rules, &Objects::default(), query)
}

fn command(rules: &str) -> String {
    let fix = to_node(rules).fix.unwrap();
    fix.node_command().unwrap_or_else(|| panic!("{fix:?}")).0.to_string()
}

fn nft(table: &str, chains: &str) -> String {
    format!(
        "table inet {table} {{\nchain filter_INPUT {{\ntype filter hook input priority 10; policy accept;\n{chains}\n}}\n}}\n"
    )
}

#[test]
fn iptables_accepts_just_the_flow_just_before_the_rule() {
    let accept = "-s 172.31.0.1 -d 172.31.0.2 -p tcp --dport 10250 -j ACCEPT";
    let rules = filter(&["INPUT -p udp -j DROP", "INPUT -j DROP"]);
    assert_eq!(command(&rules), format!("iptables-nft -w -I INPUT 2 {accept}"));
    let legacy = filter(&[]).replace("INPUT ACCEPT", "INPUT DROP").replace(" (nf_tables)", "");
    assert_eq!(command(&legacy), format!("iptables-legacy -w -A INPUT {accept}"));
}

#[test]
fn nft_counts_its_rules_from_zero() {
    assert_eq!(
        command(&nft("guard", "udp dport 53 accept\ndrop")),
        "nft insert rule inet guard filter_INPUT index 1 ip saddr 172.31.0.1 ip daddr 172.31.0.2 tcp dport 10250 accept"
    );
}

#[test]
fn firewalld_gets_a_rich_rule_in_the_zone() {
    assert_eq!(
        command(&nft("firewalld", "goto filter_IN_work\n}\nchain filter_IN_work {\nreject")),
        "firewall-cmd --zone work --add-rich-rule \
         'rule family=ipv4 source address=172.31.0.1 port port=10250 protocol=tcp accept'"
    );
}

#[test]
fn ufw_allows_ahead_of_its_own_denial() {
    assert_eq!(
        command(&filter(&["INPUT -j ufw-user-input", "ufw-user-input -j DROP"])),
        "ufw prepend allow proto tcp from 172.31.0.1 to 172.31.0.2 port 10250"
    );
}

#[test]
fn a_chains_name_stays_one_word() {
    let words = shlex::split(&command(&filter(&["INPUT -j $(id);x", "$(id);x -j DROP"])));
    assert_eq!(words.unwrap()[3], "$(id);x");
    assert!(command(&filter(&["INPUT -j $(id);x", "$(id);x -j DROP"])).contains("'$(id);x'"));
}

#[test]
fn kube_proxys_reject_names_the_service_and_why_it_has_no_endpoints() {
    let rules = filter(&[r#"FORWARD -m comment --comment "shop/db:sql has no endpoints" -j REJECT"#]);
    let service = "---\nkind: Service\nmetadata: {namespace: shop, name: db}\nspec: {selector: {app: db}}\n";
    let finding = explain(&rules, &cluster(service), forwarded(tcp(CLIENT, "10.43.0.9", 5432)));
    assert_eq!(finding.cause, Cause::NoEndpoints);
    assert_says(&finding, "shop/db has no endpoints");
    assert_says(&finding, "The selector app=db of svc/");
}
