//! What a scenario needs of the machine, found out by trying it in an empty namespace.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::Scenario;
use crate::wiring::Cni;
use crate::{Backend, Cluster, Family, Missing, Netns, Proxy, Tools};

/// Loading the module of such a link adds a device, such as `tunl0`, to the host's namespace too.
const INTRUSIVE: [(&str, &str); 3] = [("ipip", "ipip"), ("bond", "bonding"), ("dummy", "dummy")];

/// The links that every kernel under Kubernetes has.
const COMMON: [&str; 3] = ["veth", "vxlan", "bridge"];

/// Whether this is a VM that is thrown away after the run.
pub(super) fn disposable() -> bool {
    std::env::var_os("PODPATH_LAB_DISPOSABLE").is_some_and(|value| value == "1")
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Need {
    what: String,
    probe: String,
}

impl Need {
    pub fn probe(what: &str, probe: &str) -> Self {
        Self { what: what.into(), probe: probe.into() }
    }

    fn link(kind: &str) -> Self {
        let probe = match kind {
            "vxlan" => "ip link add probe type vxlan id 1 dstport 4789 && bridge -V".into(),
            // With no addresses it would be a duplicate of `tunl0`.
            "ipip" => "ip link add probe type ipip remote 192.0.2.1".into(),
            "vlan" => {
                "ip link add p type veth peer name q && ip link add link p name probe type vlan id 1".into()
            }
            _ => format!("ip link add probe type {kind}"),
        };
        Self { what: format!("{kind} links in the kernel"), probe }
    }

    fn iptables(backend: Backend, family: Family) -> Self {
        let program = backend.iptables(family);
        let tables =
            ["raw", "mangle", "nat", "filter"].map(|table| format!("{program} -w -t {table} -N probe\n"));
        Self { what: format!("{program} in the kernel"), probe: tables.concat() }
    }

    fn of(cluster: &Cluster) -> Vec<Self> {
        let mut needs: Vec<_> = cluster.wiring.links.iter().map(|kind| Self::link(kind)).collect();
        if cluster.dual_stack {
            needs.push(Self::probe("IPv6", "sysctl net.ipv6.conf.all.disable_ipv6=0"));
        }
        needs.extend(cluster.families().iter().map(|&family| Self::iptables(cluster.backend, family)));
        if cluster.backend == Backend::Nftables || cluster.proxy == Proxy::Nftables {
            needs.push(Self::probe("nftables in the kernel", "nft add table inet probe"));
        }
        if cluster.has_kube_router()
            || (cluster.backend != Backend::Nftables && cluster.wiring.cni != Cni::Flannel)
        {
            needs.push(Self::probe("IP sets in the kernel", "ipset create probe hash:net"));
        }
        needs
    }
}

impl Scenario {
    /// Whether it needs more than any kernel under Kubernetes has, so that a healthy machine may skip it.
    pub fn is_optional(&self) -> bool {
        let rare_link = self.plan.empty.wiring.links.iter().any(|kind| !COMMON.contains(kind));
        self.machine_wide || rare_link || !self.needs.is_empty()
    }
}

/// Remembers what the machine was found to have.
#[derive(Default)]
pub(super) struct Machine(Mutex<HashMap<Need, Option<String>>>);

impl Machine {
    /// iptables-nft, unless the machine has only the legacy one, as SLES 15 does.
    pub fn backend(&self, tools: &Tools) -> Backend {
        let has = |backend| self.has(&Need::iptables(backend, Family::V4), tools).is_ok();
        if !has(Backend::Nft) && has(Backend::Legacy) { Backend::Legacy } else { Backend::Nft }
    }

    pub fn can_run(&self, scenario: &Scenario, cluster: &Cluster, tools: &Tools) -> Result<(), Missing> {
        if !disposable() {
            if scenario.machine_wide {
                return Err(Missing("a disposable VM, because it changes the whole machine".into()));
            }
            let loaded = |module| Path::new("/sys/module").join(module).exists();
            let mut wanted = INTRUSIVE.iter().filter(|(kind, _)| cluster.wiring.links.contains(kind));
            if let Some((_, module)) = wanted.find(|(_, module)| !loaded(module)) {
                return Err(Missing(format!(
                    "the module {module}, which adds a device to the host when it loads"
                )));
            }
        }
        Need::of(cluster).iter().chain(&scenario.needs).try_for_each(|need| self.has(need, tools))
    }

    fn has(&self, need: &Need, tools: &Tools) -> Result<(), Missing> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let lack = known.entry(need.clone()).or_insert_with(|| {
            let error = Netns::new(tools).and_then(|netns| netns.run(&need.probe)).err()?;
            Some(error.downcast().map_or_else(|error| format!("{} ({error:#})", need.what), |Missing(it)| it))
        });
        lack.clone().map_or(Ok(()), |lack| Err(Missing(lack)))
    }
}
