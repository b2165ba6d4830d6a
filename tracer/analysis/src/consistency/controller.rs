//! The programs that keep a node's state up to date, and how to restart one that is behind.

use std::fmt;

use super::{Cluster, Member};
use crate::kubernetes::Pod;
use crate::{Command, Fix, Location};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    KubeProxy,
    Flannel,
    Calico,
    /// A network plugin that podpath does not recognise.
    OtherPlugin,
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KubeProxy => "kube-proxy",
            Self::Flannel => "flannel",
            Self::Calico => "calico-node",
            Self::OtherPlugin => "the network plugin",
        })
    }
}

impl Controller {
    /// How the names of its pods start.
    fn pod_names(self) -> &'static [&'static str] {
        match self {
            Self::KubeProxy => &["kube-proxy-"],
            Self::Flannel => &["kube-flannel-", "canal-", "rke2-canal-"],
            Self::Calico => &["calico-node-"],
            Self::OtherPlugin => &[],
        }
    }
}

impl Member<'_> {
    fn plugin(&self) -> Option<Controller> {
        let has_tunnel = |part: &str| self.tunnels().any(|(link, _)| link.name.contains(part));
        if self.flannel_backend().is_some() || has_tunnel("flannel") || self.has_flannel_rules() {
            return Some(Controller::Flannel);
        }
        let has_veth = self.state.links.iter().any(|link| link.to_pod && link.name.starts_with("cali"));
        (has_tunnel(".cali") || (has_veth && !self.profile.blocks.is_empty())).then_some(Controller::Calico)
    }

    pub(super) fn has_flannel_rules(&self) -> bool {
        let mut dumps = self.state.firewall.iter().flat_map(|firewall| &firewall.dumps);
        *self.profile.has_flannel_rules.get_or_init(|| {
            dumps.any(|dump| dump.text.contains(":FLANNEL-") || dump.text.contains("table ip flannel-"))
        })
    }
}

impl Cluster<'_> {
    /// The program that writes the routes between the nodes. With Canal, that is flannel.
    pub fn plugin(&self) -> Controller {
        let plugins: Vec<Controller> = self.members.iter().filter_map(Member::plugin).collect();
        let mut known = [Controller::Flannel, Controller::Calico].into_iter();
        known.find(|plugin| plugins.contains(plugin)).unwrap_or(Controller::OtherPlugin)
    }

    pub(super) fn is_k3s(&self) -> bool {
        self.objects.nodes().any(|node| node.is_k3s)
    }

    pub fn pod_of(&self, controller: Controller, member: &Member<'_>) -> Option<&Pod> {
        let node = &member.object?.name;
        let is_named = |pod: &Pod| controller.pod_names().iter().any(|it| pod.name.name.starts_with(it));
        self.objects.pods().find(|pod| pod.node.as_ref() == Some(node) && is_named(pod))
    }

    /// As in `restart flannel on node-a`.
    pub(super) fn restart_clause(&self, controller: Controller, place: &str) -> String {
        match controller {
            Controller::KubeProxy | Controller::Flannel if self.is_k3s() => {
                format!("restart k3s, which runs {controller}, on {place}")
            }
            _ => format!("restart {controller} on {place}"),
        }
    }

    /// For a controller that has stopped, or no longer hears from the API server.
    pub fn restart(&self, controller: Controller, member: &Member<'_>) -> Fix {
        let fix = Fix::advice(format!(
            "Check that {controller} runs on {} and can reach the API server. Read its log, and then {}.",
            member.name,
            self.restart_clause(controller, "that node")
        ));
        let Some(Pod { name, .. }) = self.pod_of(controller, member) else { return fix };
        let logs = Command::new(["kubectl", "-n", &name.namespace, "logs", "--all-containers", &name.name]);
        fix.with_command(Location::Anywhere, logs)
    }
}
