//! The rules of kube-router's policy controller, which k3s embeds: a chain for each pod and for each policy.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::policy::{
    Direction, Endpoint, Port, Selector, governs, list, networks, peer_selector, port_of, text,
};
use super::ruleset::{IpSet, Ruleset, comment};
use crate::{Cluster, Family, Node, Pod};

const ALLOWED: &str = "0x10000/0x10000";
const COMPLIES: &str = "0x20000/0x20000";

struct KubeRouter<'a> {
    cluster: &'a Cluster,
    family: Family,
    ruleset: &'a mut Ruleset,
}

/// Where a policy's rule applies: a description for its comment, and the peers' set, unless it is for all peers.
type Peers = (&'static str, Option<String>);

pub(super) fn render(cluster: &Cluster, node: &Node, family: Family, ruleset: &mut Ruleset) -> Result<()> {
    let mut router = KubeRouter { cluster, family, ruleset };
    router.fixed_chains();
    for policy in cluster.objects_of("NetworkPolicy") {
        router.policy(policy)?;
    }
    for pod in cluster.pods_on(node) {
        router.pod(pod);
    }
    for hook in ["INPUT", "FORWARD", "OUTPUT"] {
        let note = "rule to explicitly ACCEPT traffic that comply to network policies";
        router.append(&format!("KUBE-ROUTER-{hook}"), note, &format!("-m mark --mark {COMPLIES} -j ACCEPT"));
    }
    Ok(())
}

/// The real names are opaque too: they change with each sync.
fn hashed(prefix: &str, id: &str) -> String {
    const BASE32: &[u8; 32] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let letters =
        Sha256::digest(id).into_iter().take(16).map(|byte| char::from(BASE32[usize::from(byte % 32)]));
    prefix.chars().chain(letters).collect()
}

fn names(policy: &Value) -> (&str, &str) {
    (text(&policy["metadata"]["namespace"]), text(&policy["metadata"]["name"]))
}

fn policy_chain(policy: &Value) -> String {
    hashed("KUBE-NWPLCY-", &format!("{:?}", names(policy)))
}

impl KubeRouter<'_> {
    fn append(&mut self, chain: &str, note: &str, rule: &str) {
        self.ruleset.table("filter").chain(chain).push(format!("{} {rule}", comment(note)));
    }

    fn fixed_chains(&mut self) {
        for hook in ["INPUT", "FORWARD", "OUTPUT"] {
            let note = comment(&hashed("kube-router netpol - ", hook));
            self.ruleset.table("filter").first.push((hook, format!("{note} -j KUBE-ROUTER-{hook}")));
        }
        let services = self.cluster.service_range[self.family];
        let note = hashed("allow traffic to primary/secondary cluster IP range - ", &services.to_string());
        self.append("KUBE-ROUTER-INPUT", &note, &format!("-d {services} -j RETURN"));
        for protocol in ["TCP", "UDP"] {
            let note = hashed(&format!("allow LOCAL {protocol} traffic to node ports - "), protocol);
            let rule =
                format!("-p {protocol} -m addrtype --dst-type LOCAL -m multiport --dports 30000:32767");
            self.append("KUBE-ROUTER-INPUT", &note, &format!("{rule} -j RETURN"));
        }
        let note = "rule to mark traffic matching a network policy";
        self.append("KUBE-NWPLCY-DEFAULT", note, &format!("-j MARK --set-xmark {ALLOWED}"));

        let common = "KUBE-NWPLCY-COMMON";
        self.append(common, "rule to drop invalid state for pod", "-m conntrack --ctstate INVALID -j DROP");
        let known = "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
        self.append(common, "rule for stateful firewall for pod", known);
        let (icmp, types) =
            self.family.pick(("icmp -m icmp --icmp", [8, 3, 11]), ("58 -m icmp6 --icmpv6", [128, 1, 3]));
        let messages = ["echo requests", "destination unreachable messages", "time exceeded messages"];
        for (kind, message) in types.into_iter().zip(messages) {
            self.append(
                common,
                &format!("allow icmp {message}"),
                &format!("-p {icmp}-type {kind} -j ACCEPT"),
            );
        }
    }

    fn pod(&mut self, pod: &Pod) {
        let (chain, ip) = (hashed("KUBE-POD-FW-", &pod.full_name()), pod.address[self.family]);
        let name = format!("POD name:{} namespace: {}", pod.name, pod.namespace);
        self.append(&chain, "common bi-directional traffic policy rules", "-j KUBE-NWPLCY-COMMON");
        let note = "rule to permit the traffic traffic to pods when source is the pod's local node";
        self.append(&chain, note, &format!("-d {ip} -m addrtype --src-type LOCAL -j ACCEPT"));
        self.jumps_to_policies(pod, &chain);
        let denied = format!("-m mark ! --mark {ALLOWED}");
        let log = format!("{denied} -m limit --limit 10/min --limit-burst 10 -j NFLOG --nflog-group 100");
        self.append(&chain, &format!("rule to log dropped traffic {name}"), &log);
        self.append(
            &chain,
            &format!("rule to REJECT traffic destined for {name}"),
            &format!("{denied} -j REJECT"),
        );
        self.ruleset.table("filter").chain(&chain).push("-j MARK --set-xmark 0x0/0x10000".into());
        let note = "set mark to ACCEPT traffic that comply to network policies";
        self.append(&chain, note, &format!("-j MARK --set-xmark {COMPLIES}"));

        for (way, flag, hooks) in [
            ("destined to", "-d", &["FORWARD", "OUTPUT"][..]),
            ("from", "-s", &["INPUT", "FORWARD", "OUTPUT"]),
        ] {
            let note = format!("rule to jump traffic {way} {name} to chain {chain}");
            for hook in hooks {
                self.append(&format!("KUBE-ROUTER-{hook}"), &note, &format!("{flag} {ip} -j {chain}"));
            }
            let bridged =
                format!("{flag} {ip} -m physdev --physdev-is-bridged {} -j {chain}", comment(&note));
            self.ruleset.table("filter").chain("KUBE-ROUTER-FORWARD").push(bridged);
        }
    }

    fn jumps_to_policies(&mut self, pod: &Pod, chain: &str) {
        let (labels, ip) = (Endpoint::of_pod(self.cluster, pod).labels, pod.address[self.family]);
        let selects = |policy: &&Value| peer_selector(&policy["spec"], names(policy).0).matches(&labels);
        let policies: Vec<_> = self.cluster.objects_of("NetworkPolicy").filter(selects).collect();
        let only = |direction: Direction| format!("{} {ip}", direction.pick("-d", "-s"));
        for direction in [Direction::Egress, Direction::Ingress] {
            if !policies.iter().any(|policy| governs(&policy["spec"], direction)) {
                let note = format!("run through default {} network policy chain", direction.name());
                self.append(chain, &note, &format!("{} -j KUBE-NWPLCY-DEFAULT", only(direction)));
            }
        }
        for policy in policies {
            let matches = match Direction::BOTH.map(|direction| governs(&policy["spec"], direction)) {
                [true, true] => String::new(),
                [true, false] => only(Direction::Ingress),
                _ => only(Direction::Egress),
            };
            let note = format!("run through nw policy {}", names(policy).1);
            self.append(chain, &note, &format!("{matches} -j {}", policy_chain(policy)));
        }
    }

    fn policy(&mut self, policy: &Value) -> Result<()> {
        let (chain, spec) = (policy_chain(policy), &policy["spec"]);
        self.ruleset.table("filter").chain(&chain);
        for direction in Direction::BOTH.into_iter().filter(|direction| governs(spec, *direction)) {
            let own =
                self.pod_set(direction.pick("DST", "SRC"), &chain, &peer_selector(spec, names(policy).0));
            for (index, rule) in list(&spec[direction.name()]).iter().enumerate() {
                for (what, set) in self.peers(policy, direction, rule, &format!("{chain}{index}"))? {
                    let mut sets = [set, Some(own.clone())];
                    sets.rotate_left(direction.pick(0, 1));
                    let sets = sets.iter().zip(["src", "dst"]);
                    let sets = sets
                        .filter_map(|(set, end)| Some(format!("-m set --match-set {} {end}", set.as_ref()?)));
                    self.allow(policy, what, &sets.collect::<Vec<_>>().join(" "), rule);
                }
            }
        }
        Ok(())
    }

    fn peers(&mut self, policy: &Value, direction: Direction, rule: &Value, id: &str) -> Result<Vec<Peers>> {
        let (peers, end) = (list(&rule[direction.pick("from", "to")]), direction.pick("SRC", "DST"));
        if peers.is_empty() {
            return Ok(vec![(
                direction.pick("all sources to dest pods", "source pods to all destinations"),
                None,
            )]);
        }
        let (of_pods, of_blocks): (Vec<_>, Vec<_>) = peers.iter().partition(|peer| peer["ipBlock"].is_null());
        let mut all = Vec::new();
        let selector = Selector::Or(of_pods.iter().map(|it| peer_selector(it, names(policy).0)).collect());
        if self.addresses(&selector).next().is_some() {
            all.push(("source pods to dest pods", Some(self.pod_set(end, id, &selector))));
        }
        let mut members = Vec::new();
        for block in of_blocks.iter().map(|peer| &peer["ipBlock"]) {
            members.extend(networks(&[block["cidr"].clone()])?.into_iter().map(|net| (net, "")));
            members.extend(networks(list(&block["except"]))?.into_iter().map(|net| (net, " nomatch")));
        }
        members.retain(|(net, _)| Family::of(net.addr()) == self.family);
        if !members.is_empty() {
            let members = members.iter().map(|(net, flag)| format!("{net}{flag}"));
            let what = direction.pick("specified ipBlocks to dest pods", "source pods to specified ipBlocks");
            all.push((what, Some(self.set(end, &format!("{id} blocks"), "hash:net", members))));
        }
        Ok(all)
    }

    /// Marks what matches `sets` on each of the rule's ports.
    fn allow(&mut self, policy: &Value, what: &str, sets: &str, rule: &Value) {
        let (namespace, name) = names(policy);
        let colon = if what == "source pods to dest pods" { "" } else { ":" };
        let note = format!(
            "rule to ACCEPT traffic from {what} selected by policy name{colon} {name} namespace {namespace}"
        );
        let mut ports: Vec<_> =
            list(&rule["ports"]).iter().flat_map(|entry| self.port_matches(entry)).collect();
        ports.extend(list(&rule["ports"]).is_empty().then(String::new));
        for port in ports {
            for action in
                [format!("-j MARK --set-xmark {ALLOWED}"), format!("-m mark --mark {ALLOWED} -j RETURN")]
            {
                self.append(&policy_chain(policy), &note, &format!("{sets} {port} {action}"));
            }
        }
    }

    fn port_matches(&self, entry: &Value) -> Vec<String> {
        let (protocol, port) = port_of(entry);
        let only = format!("-p {}", protocol.name());
        match port {
            None => vec![only],
            Some(Port::Range(first, last)) => vec![format!("{only} --dport {first}:{last}")],
            Some(Port::Named(name)) => {
                let ports = self.cluster.pods.iter().flat_map(|pod| &pod.ports);
                let named = ports.filter(|port| port.name == name && port.protocol == protocol);
                let numbers: BTreeSet<_> = named.map(|port| port.number).collect();
                numbers.iter().map(|number| format!("{only} --dport {number}")).collect()
            }
        }
    }

    fn addresses(&self, selector: &Selector) -> impl Iterator<Item = String> {
        let is_selected = |pod: &&Pod| selector.matches(&Endpoint::of_pod(self.cluster, pod).labels);
        self.cluster.pods.iter().filter(is_selected).map(|pod| pod.address[self.family].to_string())
    }

    fn pod_set(&mut self, end: &str, id: &str, selector: &Selector) -> String {
        let members: Vec<_> = self.addresses(selector).collect();
        self.set(end, id, "hash:ip", members.into_iter())
    }

    fn set(&mut self, end: &str, id: &str, kind: &str, members: impl Iterator<Item = String>) -> String {
        let name = hashed(&format!("{}KUBE-{end}-", self.family.pick("", "inet6:")), id);
        let kind = format!("{kind} family {} timeout 0", self.family.pick("inet", "inet6"));
        self.ruleset.ipsets.insert(name.clone(), IpSet { kind, members: members.collect() });
        name
    }
}
