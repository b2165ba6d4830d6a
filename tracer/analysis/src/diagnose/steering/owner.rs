//! The program that wrote a steering rule, by the names and comments that it gives its chains and rules.

use std::fmt;

use serde::Serialize;

use podpath_netfilter::{RuleRef, SteeringRule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RuleOwner {
    AwsVpcCni,
    Calico,
    Cilium,
    Consul,
    Docker,
    Flannel,
    IpMasqAgent,
    Istio,
    KubeProxy,
    KubeRouter,
    Kuma,
    Linkerd,
    NodeLocalDns,
    Portmap,
    Tailscale,
    WgQuick,
}

/// How its chains', nftables tables' or comments' names begin. The first that fits counts.
const PREFIXES: [(RuleOwner, &[&str]); 16] = [
    (RuleOwner::AwsVpcCni, &["AWS-", "AWS,"]),
    (RuleOwner::Calico, &["cali-", "cali:", "calico"]),
    (RuleOwner::Cilium, &["CILIUM_", "cilium:"]),
    (RuleOwner::Consul, &["CONSUL_"]),
    (RuleOwner::Docker, &["DOCKER", "docker-bridges"]),
    (RuleOwner::Flannel, &["FLANNEL-", "flannel"]),
    (RuleOwner::IpMasqAgent, &["IP-MASQ", "ip-masq"]),
    (RuleOwner::Istio, &["ISTIO_", "istio-"]),
    (RuleOwner::KubeRouter, &["KUBE-ROUTER-", "KUBE-NWPLCY-", "KUBE-POD-FW-"]),
    (RuleOwner::KubeProxy, &["KUBE-", "kube-proxy"]),
    (RuleOwner::Kuma, &["KUMA_"]),
    (RuleOwner::Linkerd, &["PROXY_INIT_", "proxy-init/"]),
    (RuleOwner::NodeLocalDns, &["NodeLocal DNS"]),
    (RuleOwner::Portmap, &["CNI-DN-", "CNI-HOSTPORT-", "cni_hostport"]),
    (RuleOwner::Tailscale, &["ts-"]),
    (RuleOwner::WgQuick, &["wg-quick"]),
];

impl RuleOwner {
    pub(super) fn of(rule: &RuleRef) -> Option<Self> {
        [&rule.chain, &rule.table].into_iter().chain(&rule.comments).find_map(|name| Self::by_name(name))
    }

    pub(super) fn by_name(name: &str) -> Option<Self> {
        let fits = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        PREFIXES.iter().find(|(_, prefixes)| fits(prefixes)).map(|&(owner, _)| owner)
    }

    /// It passes its policies' verdicts from chain to chain in marks, on every packet.
    pub(super) fn keeps_state_in_marks(self) -> bool {
        matches!(self, Self::Calico | Self::KubeRouter)
    }
}

impl fmt::Display for RuleOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AwsVpcCni => "the AWS VPC CNI",
            Self::Calico => "Calico",
            Self::Cilium => "Cilium",
            Self::Consul => "Consul",
            Self::Docker => "Docker",
            Self::Flannel => "flannel",
            Self::IpMasqAgent => "ip-masq-agent",
            Self::Istio => "Istio",
            Self::KubeProxy => "kube-proxy",
            Self::KubeRouter => "kube-router",
            Self::Kuma => "Kuma",
            Self::Linkerd => "Linkerd",
            Self::NodeLocalDns => "NodeLocal DNSCache",
            Self::Portmap => "the portmap plugin",
            Self::Tailscale => "Tailscale",
            Self::WgQuick => "wg-quick",
        })
    }
}

/// As in `Istio's rule 1 in iptables-nft nat ISTIO_REDIRECT`.
pub(super) fn name(rule: &RuleRef) -> String {
    let place = RuleRef { index: None, ..rule.clone() }.to_string();
    let chain = place.rsplit_once(", ").map_or(place.as_str(), |(chain, _)| chain);
    let owner = RuleOwner::of(rule).map(|owner| format!("{owner}'s ")).unwrap_or_default();
    format!("{owner}rule {} in {chain}", rule.index.unwrap_or_default())
}

/// The rule that chose the packet. kube-proxy and portmap set their marks in chains of one rule without a match.
pub(super) fn deciding(found: &SteeringRule) -> &RuleRef {
    let is_subroutine = ["KUBE-MARK-", "CNI-HOSTPORT-SETMARK", "mark-for-masquerade"]
        .iter()
        .any(|prefix| found.rule.chain.starts_with(prefix));
    found.callers.first().filter(|_| is_subroutine).unwrap_or(&found.rule)
}
