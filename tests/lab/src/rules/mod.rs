//! The rules that Felix, flannel, kube-router and kube-proxy would write for a cluster, and how they are loaded into a namespace.

mod calico;
pub mod firewalld;
mod flannel;
mod kube_proxy;
mod kube_proxy_ipvs;
mod kube_proxy_nft;
mod kube_router;
mod policy;
mod ruleset;
pub mod ufw;

use anyhow::Result;

use self::ruleset::Ruleset;
use crate::wiring::Cni;
use crate::{Cluster, Dual, Family, Netns, Node, Proxy, Role};

/// One node's rules. Like the real programs it rewrites only what changed, and leaves other rules alone.
pub struct Dataplane {
    loaded: Dual<Ruleset>,
}

impl Default for Dataplane {
    fn default() -> Self {
        Self { loaded: Dual { v4: Ruleset::default(), v6: Ruleset::default() } }
    }
}

impl Dataplane {
    /// Brings the rules in `netns` up to date with the cluster.
    pub fn sync(&mut self, cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
        for &family in cluster.families().iter().filter(|_| node.role == Role::Member) {
            let wanted = render(cluster, node, family)?;
            let loaded = family.pick(&mut self.loaded.v4, &mut self.loaded.v6);
            wanted.load(loaded, &cluster.backend.iptables(family), netns)?;
            *loaded = wanted;
        }
        if cluster.proxy == Proxy::Ipvs {
            kube_proxy_ipvs::load(cluster, netns)?;
        }
        Ok(())
    }
}

fn render(cluster: &Cluster, node: &Node, family: Family) -> Result<Ruleset> {
    let mut ruleset = Ruleset::default();
    // The enforcer keeps its jumps first in the built-in chains, so it writes first.
    if cluster.wiring.cni != Cni::Flannel {
        calico::render(cluster, node, family, &mut ruleset)?;
    } else if cluster.has_kube_router() {
        kube_router::render(cluster, node, family, &mut ruleset)?;
    }
    match cluster.proxy {
        Proxy::Iptables => kube_proxy::render(cluster, family, &mut ruleset),
        Proxy::Nftables => kube_proxy_nft::render(cluster, node, family, &mut ruleset),
        Proxy::Ipvs => kube_proxy_ipvs::render(cluster, family, &mut ruleset),
        Proxy::None => {}
    }
    if cluster.wiring.cni != Cni::Calico {
        flannel::render(cluster, node, family, &mut ruleset);
    }
    Ok(ruleset)
}
