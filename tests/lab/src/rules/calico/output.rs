//! Felix's chains and sets as input for iptables-restore and ipset, or for nft.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha224};

use super::rule::{Rule, nft_set_name};
use super::{Felix, Set};
use crate::rules::kube_proxy_nft::collection;
use crate::rules::ruleset::{IpSet, Ruleset, comment};
use crate::wiring::veth_name;

/// The native table's base chains: the iptables table and chain that each stands for, its type and its priority.
const BASE_CHAINS: [(&str, &str, &str, i32); 14] = [
    ("raw", "PREROUTING", "filter", -300),
    ("raw", "OUTPUT", "filter", -300),
    ("mangle", "PREROUTING", "filter", -150),
    ("mangle", "INPUT", "filter", -150),
    ("mangle", "FORWARD", "filter", -150),
    ("mangle", "OUTPUT", "route", -150),
    ("mangle", "POSTROUTING", "filter", -150),
    ("nat", "PREROUTING", "nat", -100),
    ("nat", "INPUT", "nat", -100),
    ("nat", "OUTPUT", "nat", 110),
    ("nat", "POSTROUTING", "nat", 110),
    ("filter", "INPUT", "filter", 0),
    ("filter", "FORWARD", "filter", 0),
    ("filter", "OUTPUT", "filter", 0),
];

/// Makes the `cali:` tags of one chain. Each depends on all the rules before it.
struct Tags<'a> {
    chain: &'a str,
    state: Vec<u8>,
}

impl<'a> Tags<'a> {
    fn new(chain: &'a str) -> Self {
        Self { chain, state: Sha224::digest(chain).to_vec() }
    }

    fn next(&mut self, rule: &str) -> String {
        let text = format!("-A {} HASH {rule}", self.chain);
        self.state = Sha224::new().chain_update(&self.state).chain_update(text).finalize().to_vec();
        format!("cali:{:.16}", URL_SAFE_NO_PAD.encode(&self.state))
    }

    fn iptables(&mut self, rule: &Rule) -> String {
        let note: String = rule.comments.iter().map(|text| comment(&format!("{text:.255}")) + " ").collect();
        let text = note + &rule.iptables();
        format!("{} {text}", comment(&self.next(&text)))
    }

    fn nftables(&mut self, text: &str, comments: &[String]) -> String {
        let note = format!("{}; {}", self.next(text), comments.join(" "));
        format!("{text} comment \"{:.128}\"\n", note.trim_end())
    }
}

impl Felix<'_> {
    pub(super) fn write_iptables(&self, ruleset: &mut Ruleset) {
        for ((table, chain), rules) in &self.chains {
            let mut tags = Tags::new(chain);
            *ruleset.table(table).chain(chain) = rules.iter().map(|rule| tags.iptables(rule)).collect();
        }
        for (table, chain, rule) in &self.first {
            ruleset.table(table).first.push((chain, Tags::new(chain).iptables(rule)));
        }
        for (table, chain, rule) in &self.last {
            ruleset.table(table).last.push((chain, Tags::new(&format!("{chain}*appends*")).iptables(rule)));
        }
        for (name, set) in &self.sets {
            let (kind, members) = match set {
                Set::Addresses(addresses) => ("hash:ip", addresses.iter().map(ToString::to_string).collect()),
                Set::Networks(networks) => ("hash:net", networks.clone()),
                Set::Ports(ports) => {
                    let members =
                        ports.iter().map(|(ip, protocol, port)| format!("{ip},{}:{port}", protocol.name()));
                    ("hash:ip,port", members.collect())
                }
            };
            let kind = format!("{kind} family {} maxelem 1048576", self.family.pick("inet", "inet6"));
            ruleset.ipsets.insert(name.clone(), IpSet { kind, members });
        }
    }

    pub(super) fn write_nftables(&self, ruleset: &mut Ruleset) {
        let (mut body, address) = (String::new(), self.family.pick("ipv4_addr", "ipv6_addr"));
        for (name, set) in &self.sets {
            let (kind, members): (_, Vec<_>) = match set {
                Set::Addresses(addresses) => {
                    (address.into(), addresses.iter().map(ToString::to_string).collect())
                }
                Set::Networks(networks) => {
                    (format!("{address}\nflags interval"), networks.iter().cloned().collect())
                }
                Set::Ports(ports) => {
                    let members = ports
                        .iter()
                        .map(|(ip, protocol, port)| format!("{ip} . {} . {port}", protocol.name()));
                    (format!("{address} . inet_proto . inet_service"), members.collect())
                }
            };
            body += &collection(&format!("set {}", nft_set_name(name)), &kind, &members);
        }
        for (name, devices) in &self.maps {
            let elements: Vec<_> =
                devices.iter().map(|(device, chain)| format!("\"{device}\" : goto filter-{chain}")).collect();
            body += &collection(&format!("map filter-{name}"), "ifname : verdict", &elements);
        }
        for (table, chain, kind, priority) in BASE_CHAINS {
            let head = format!("type {kind} hook {} priority {priority};\n", chain.to_lowercase());
            let rules = self.first.iter().chain(&self.last).filter(|rule| (rule.0, rule.1) == (table, chain));
            body += &self.nft_chain(table, chain, &head, rules.map(|rule| &rule.2));
        }
        for ((table, chain), rules) in &self.chains {
            body += &self.nft_chain(table, chain, "", rules.iter());
        }
        ruleset.nftables.insert(format!("{} calico", self.family.pick("ip", "ip6")), body);
    }

    /// Drops an ARP reply that would tell a pod that its own address is taken. It is native in each backend.
    pub(super) fn write_arp_table(&self, ruleset: &mut Ruleset) {
        let chain = |name: &str, head: &str, rule: &str| {
            format!("chain filter-{name} {{\n{head}{}}}\n", Tags::new(name).nftables(rule, &[]))
        };
        let (mut body, mut elements) = (String::new(), Vec::new());
        for pod in self.cluster.pods_on(self.node) {
            let (device, ip) = (veth_name(self.cluster, pod), pod.address.v4);
            let rule = format!("oifname \"{device}\" arp operation reply arp saddr ip {ip} counter drop");
            body += &chain(&format!("cali-arp-{device}"), "", &rule);
            elements.push(format!("\"{device}\" : goto filter-cali-arp-{device}"));
        }
        body += &collection("map filter-cali-arp-dispatch", "ifname : verdict", &elements);
        body += &chain("cali-arp-dispatch", "", "oifname vmap @filter-cali-arp-dispatch");
        body += &chain(
            "OUTPUT",
            "type filter hook output priority 0;\n",
            "counter jump filter-cali-arp-dispatch",
        );
        ruleset.nftables.insert("arp calico-arp".into(), body);
    }

    fn nft_chain<'r>(
        &self,
        table: &str,
        chain: &str,
        head: &str,
        rules: impl Iterator<Item = &'r Rule>,
    ) -> String {
        let name = format!("{table}-{chain}");
        let mut tags = Tags::new(&name);
        let rules = rules.map(|rule| tags.nftables(&rule.nftables(table, self.family), &rule.comments));
        format!("chain {name} {{\n{head}{}}}\n", rules.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::Tags;
    use crate::rules::calico::rule::Action;

    #[test]
    fn tags_are_those_of_a_real_node() {
        let rule = Tags::new("cali-FORWARD").iptables(&Action::clear(0xe0000).always());
        assert!(rule.contains("cali:vjrMJCRpqwy5oRoX"), "{rule}");
    }
}
