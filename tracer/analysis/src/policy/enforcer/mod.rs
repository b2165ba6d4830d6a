//! The programs that enforce policy on a node. Each knows only how its drop maps to an endpoint, a side and a
//! policy, and what to advise when the node and the objects disagree. What the policies mean is the evaluator's job.

pub(super) mod kube_router;
mod node_denial;
pub mod program;

pub use node_denial::{NodeDecision, NodeDenial, NodeEndpoint, NodePolicy, NodeTier};

use podpath_netfilter::{Ruleset, Table};
use podpath_recording::Snapshot;

use super::calico::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enforcer {
    Calico,
    /// Calico's Felix, over flannel's network.
    Canal,
    KubeRouter,
    /// A tc or XDP program. podpath can't read its rules.
    Program(Dataplane),
}

/// Whose program it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dataplane {
    Cilium,
    Calico,
    Unknown,
}

impl Enforcer {
    /// The enforcer that has left its traces in these rules and devices.
    pub fn on_node(ruleset: &Ruleset, host: Option<&Snapshot>) -> Option<Self> {
        let chains = || ruleset.tables().flat_map(Table::chains).map(|chain| chain.name.as_str());
        let devices = host.iter().flat_map(|host| &host.links).map(|link| link.name.as_str());
        let is_dispatch = |chain: &str| Role::of(chain).is_some() && chain.contains("-wl-dispatch");
        if chains().any(kube_router::is_own_chain) {
            return Some(Self::KubeRouter);
        }
        match Dataplane::named_by(chains().chain(devices)) {
            Dataplane::Calico => Some(Self::Program(Dataplane::Calico)),
            _ if chains().any(is_dispatch) => Some(Self::felix(ruleset, host)),
            Dataplane::Cilium => Some(Self::Program(Dataplane::Cilium)),
            Dataplane::Unknown => None,
        }
    }

    /// Felix writes the same chains under Calico and Canal. Only Canal has flannel's rules or device beside them.
    pub(super) fn felix(ruleset: &Ruleset, host: Option<&Snapshot>) -> Self {
        let is_flannels = |table: &Table| {
            table.name.starts_with("flannel")
                || ["FLANNEL-FWD", "FLANNEL-POSTRTG"].iter().any(|name| table.chain(name).is_some())
        };
        let has_device =
            host.is_some_and(|host| host.links.iter().any(|link| link.name.starts_with("flannel")));
        if has_device || ruleset.tables().any(is_flannels) { Self::Canal } else { Self::Calico }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Calico | Self::Program(Dataplane::Calico) => "Calico",
            Self::Canal => "Canal",
            Self::KubeRouter => "kube-router",
            Self::Program(Dataplane::Cilium) => "Cilium",
            Self::Program(Dataplane::Unknown) => "the network plugin",
        }
    }

    /// What to do when its rules on a node are older than the cluster's objects.
    pub(crate) fn resync_advice(self, node: &str) -> String {
        match self {
            Self::Calico | Self::Program(Dataplane::Calico) => {
                format!("read the log of calico-node on {node}, and restart it if it has stopped syncing")
            }
            Self::Canal => format!(
                "read the log of the calico-node container in the Canal pod on {node}, and restart that pod if it has stopped syncing"
            ),
            Self::KubeRouter => format!(
                "give kube-router on {node} a few seconds to catch up. If it stays behind, read its log and restart it. \
                 On k3s, it is part of the k3s or k3s-agent service"
            ),
            Self::Program(Dataplane::Cilium) => {
                format!("read the log of cilium-agent on {node}, and restart it if it has stopped syncing")
            }
            Self::Program(Dataplane::Unknown) => format!("read the log of the network plugin on {node}"),
        }
    }
}

impl Dataplane {
    /// By the names of programs, devices and chains.
    pub fn named_by<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        const CILIUM: [&str; 3] = ["cil_", "cilium_", "CILIUM_"];
        const CALICO: [&str; 6] =
            ["calico_tc", "calico_xdp", "cali_tc", "cali_xdp", "bpfin.cali", "bpfout.cali"];
        let owner = |word: &str| {
            let is_of = |prefixes: &[&str]| prefixes.iter().any(|prefix| word.starts_with(prefix));
            is_of(&CILIUM).then_some(Self::Cilium).or(is_of(&CALICO).then_some(Self::Calico))
        };
        names.into_iter().flat_map(str::split_whitespace).find_map(owner).unwrap_or(Self::Unknown)
    }
}
