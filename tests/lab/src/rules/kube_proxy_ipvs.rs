//! kube-proxy's IPVS mode, for cluster IPs. Each is an address of the node itself, and IPVS takes its packets
//! at the input and output hooks. iptables only masquerades, and rejects the ports that no Service has.

use std::net::SocketAddr;

use anyhow::Result;

use super::kube_proxy::{fixed_nat_rules, forward_rules, jump};
use super::ruleset::{IpSet, Ruleset, comment};
use crate::{Cluster, Family, Netns, Protocol};

const DEVICE: &str = "kube-ipvs0";

pub(super) fn render(cluster: &Cluster, family: Family, ruleset: &mut Ruleset) {
    let mut set = |name: &str, kind: &str, members| {
        let name = format!("KUBE-{}{name}", family.pick("", "6-"));
        let kind = format!("{kind} family {}", family.pick("inet", "inet6"));
        ruleset.ipsets.insert(name.clone(), IpSet { kind, members });
        format!("-m set --match-set {name}")
    };
    let services = || cluster.services.iter().map(|service| (service.address[family], &service.port));
    let addresses = set("IPVS-IPS", "hash:ip", services().map(|(address, _)| address.to_string()).collect());
    let ports =
        services().map(|(address, port)| format!("{address},{}:{}", port.protocol.name(), port.number));
    let ports = set("CLUSTER-IP", "hash:ip,port", ports.collect());

    let nat = ruleset.table("nat");
    fixed_nat_rules(nat);
    let note = comment("Kubernetes service cluster ip + port for masquerade purpose");
    *nat.chain("KUBE-SERVICES") = vec![
        format!("-s {} -j RETURN", family.pick("127.0.0.0/8", "::1/128")),
        format!("! -s {} {note} {ports} dst,dst -j KUBE-MARK-MASQ", cluster.pod_range[family]),
        format!("{ports} dst,dst -j ACCEPT"),
    ];

    let filter = ruleset.table("filter");
    filter.first.extend([
        ("INPUT", jump("kubernetes ipvs access filter", "KUBE-IPVS-FILTER")),
        ("FORWARD", jump("kubernetes forwarding rules", "KUBE-FORWARD")),
    ]);
    *filter.chain("KUBE-FORWARD") = forward_rules().into();
    *filter.chain("KUBE-IPVS-FILTER") = vec![
        format!("{ports} dst,dst -j RETURN"),
        format!("-m conntrack --ctstate NEW {addresses} dst -j REJECT"),
    ];
}

/// Replaces the node's virtual servers, and the addresses that draw their packets in.
pub(super) fn load(cluster: &Cluster, netns: &Netns) -> Result<()> {
    let mut batch = format!("address flush dev {DEVICE}\n");
    if netns.enter(|| Ok(nix::net::if_::if_nametoindex(DEVICE).is_err()))? {
        batch = format!("link add {DEVICE} type dummy\n");
    }
    let mut servers = String::from("-C\n");
    for &family in cluster.families() {
        for service in &cluster.services {
            batch += &format!("address add {} dev {DEVICE}\n", service.address[family]);
            let kind = match service.port.protocol {
                Protocol::Tcp => "-t",
                Protocol::Udp => "-u",
                Protocol::Sctp => "--sctp-service",
            };
            let server = SocketAddr::new(service.address[family], service.port.number);
            servers += &format!("-A {kind} {server} -s rr\n");
            for (pod, port) in cluster.endpoints(service) {
                servers +=
                    &format!("-a {kind} {server} -r {} -m\n", SocketAddr::new(pod.address[family], port));
            }
        }
    }
    netns.ip(&batch)?;
    netns.feed("ipvsadm", &["--restore"], &servers)?;
    // Without conntrack, iptables could not masquerade what IPVS forwards.
    netns.sysctl(&[("net.ipv4.vs.conntrack", "1"), ("net.ipv4.vs.expire_nodest_conn", "1")])
}
