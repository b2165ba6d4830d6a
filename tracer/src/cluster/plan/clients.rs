//! Who makes a check's connections: the clients that the user named, or a sample of the real ones.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Planner;
use crate::cluster::target::Source;
use podpath_analysis::diagnose::check::{Client, Destination};
use podpath_analysis::kubernetes::{Pod, Reference, Workload, WorkloadKind};

/// How many nodes besides the API servers and the target's own are used without `--all-nodes`.
const SAMPLED_NODES: usize = 10;
const SAMPLED_PODS: usize = 10;

pub enum Clients {
    /// Every node, unless the user named the clients.
    Nodes,
    /// The API servers' nodes, unless the user named the clients.
    ApiServers,
    Exactly(Vec<Client>),
}

pub fn pod_client(pod: &Pod) -> Client {
    let addresses = if pod.host_network { Vec::new() } else { pod.addresses.clone() };
    Client {
        pod: Some(pod.name.to_string()),
        addresses,
        ..Client::host(pod.node.as_deref().unwrap_or_default())
    }
}

impl<'a> Planner<'a> {
    /// Of the named clients, only those inside the cluster.
    pub(super) fn clients(
        &mut self,
        clients: Clients,
        destinations: &[Destination],
    ) -> Result<BTreeSet<Client>> {
        let nodes = match clients {
            Clients::Exactly(clients) => return Ok(clients.into_iter().collect()),
            _ if !self.request.from.is_empty() => return self.named_clients(),
            Clients::ApiServers => self.calling_api_servers(),
            Clients::Nodes => {
                let mut nodes = self.calling_nodes();
                let own = destinations.iter().filter_map(|destination| destination.node.as_deref());
                nodes.extend(own.filter(|it| self.can_run_on(it)));
                return Ok(nodes.into_iter().map(Client::host).collect());
            }
        };
        Ok(nodes.into_iter().map(Client::host).collect())
    }

    /// Without `here`.
    pub(super) fn named_clients(&mut self) -> Result<BTreeSet<Client>> {
        let mut clients = BTreeSet::new();
        for source in &self.request.from {
            match source {
                Source::Here => {}
                Source::ApiServer => clients.extend(self.calling_api_servers().into_iter().map(Client::host)),
                Source::Node(name) => clients.extend(self.node(name).map(|_| Some(Client::host(name)))?),
                Source::Pods(Reference::Address(address))
                    if let Some(node) = self.objects.node_at(*address) =>
                {
                    clients.insert(Client::host(node));
                }
                Source::Pods(reference) => clients.extend(self.pods(reference)?.into_iter().map(pod_client)),
            }
        }
        Ok(clients)
    }

    pub(super) fn is_from_here(&self) -> bool {
        self.request.from.contains(&Source::Here)
    }

    pub(super) fn is_from_inside(&self) -> bool {
        self.request.from.is_empty() || self.request.from.iter().any(|source| *source != Source::Here)
    }

    /// A sample of those that have an address. Never empty.
    pub(super) fn pods(&mut self, reference: &Reference) -> Result<Vec<&'a Pod>> {
        if let Reference::Workload(Workload { kind: WorkloadKind::Pod, name }) = reference {
            return Ok(vec![self.pod(name)?]);
        }
        let all = reference.pods(self.objects);
        ensure!(!all.is_empty(), self.not_found(reference));
        let (mut usable, waiting): (Vec<&Pod>, Vec<&Pod>) =
            all.into_iter().filter(|pod| !pod.terminating).partition(|pod| !pod.addresses.is_empty());
        ensure!(!usable.is_empty() || !waiting.is_empty(), "all pods of {reference} are being deleted");
        for pod in waiting.iter().take(3) {
            let why = self.pod(&pod.name).err().map(|error| error.to_string()).unwrap_or_default();
            ensure!(!usable.is_empty(), "no pod of {reference} has an address; {why}");
            self.note(podpath_analysis::prose::sentence(&why));
        }
        // In this order, an even sample covers the workloads of a namespace, and the nodes of a workload.
        usable.sort_by_cached_key(|pod| (Workload::of(pod), &pod.node));
        Ok(self.told_sample_of(usable, SAMPLED_PODS, &format!("pods of {reference}")))
    }

    /// The running pods that have a network of their own, on the nodes that podpath can use.
    pub(super) fn usable_pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.objects.pods().filter(|pod| {
            let is_running = pod.phase == podpath_analysis::kubernetes::Phase::Running && !pod.terminating;
            let is_reachable = pod.node.as_deref().is_some_and(|node| self.can_run_on(node));
            self.view.from_api && is_running && !pod.host_network && !pod.addresses.is_empty() && is_reachable
        })
    }

    pub(super) fn can_run_on(&self, name: &str) -> bool {
        let linux = self.objects.node(name).is_some_and(|node| !node.windows);
        linux && self.reachable.is_none_or(|reachable| reachable.contains(name))
    }

    fn calling_api_servers(&mut self) -> BTreeSet<&'a str> {
        let (usable, others): (BTreeSet<_>, _) =
            self.objects.api_server_nodes().iter().partition(|it| self.can_run_on(it));
        for name in others {
            self.skip(format!(
                "connections from the API server on {name}, which is not among the --ssh hosts"
            ));
        }
        if !usable.is_empty() {
            return usable;
        }
        self.skip(
            "the API servers' own path: none runs on a node that podpath can use, so other nodes connected instead",
        );
        self.calling_nodes()
    }

    pub(super) fn calling_nodes(&mut self) -> BTreeSet<&'a str> {
        let nodes = match self.reachable {
            Some(reachable) => reachable.iter().map(String::as_str).collect(),
            None => self.sample_nodes(),
        };
        self.sampled = true;
        nodes.into_iter().filter(|name| self.can_run_on(name)).collect()
    }

    /// The API servers, and a few of the other nodes.
    pub(super) fn sample_nodes(&mut self) -> BTreeSet<&'a str> {
        self.sampled = true;
        let mut chosen = self.objects.api_server_nodes();
        let rest = self.node_names().filter(|name| !chosen.contains(name));
        let rest = self.sample_of(rest.collect(), SAMPLED_NODES);
        chosen.extend(rest);
        chosen.extend(self.reachable.into_iter().flatten().map(String::as_str));
        chosen
    }
}
