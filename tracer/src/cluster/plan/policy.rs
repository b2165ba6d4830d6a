//! What the policies say about a planned connection, and which clients a server is open to by design.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;

use super::Planner;
use super::clients::{Clients, pod_client};
use podpath_analysis::diagnose::check::{Client, Destination, Expect};
use podpath_analysis::kubernetes::{ExtensionServer, Pod, Service, Workload};
use podpath_analysis::policy::reach::{Packet, Question, Reach};
use podpath_analysis::prose::list;

/// Of a Service's backends, and of the workloads that may be its clients.
const MAX_BACKENDS: usize = 10;
const MAX_WORKLOADS: usize = 5000;
const MAX_CLIENTS: usize = 5;

impl<'a> Planner<'a> {
    /// Unknown where a Service's backends differ.
    pub(super) fn reach(&self, client: &Client, destination: &Destination) -> Reach {
        let (called, proto) = (destination.address, destination.app_protocol.proto());
        let of_node =
            self.objects.node(&client.node).filter(|_| client.addresses.is_empty() && !client.is_outside);
        let mut sources = client.addresses.iter().chain(of_node.into_iter().flat_map(|node| &node.addresses));
        let Some(&source) =
            sources.find(|it| it.is_ipv4() == called.is_ipv4()).filter(|_| self.view.from_api)
        else {
            return Reach::Unknown;
        };
        let ask = |server: SocketAddr, service| {
            let packet =
                Packet { proto, source, source_port: None, destination: server.ip(), port: server.port() };
            self.evaluator.answer(&Question { packet, service }).result
        };
        let Some(service) = self.objects.service_at(called.ip(), called.port(), proto) else {
            return ask(called, None);
        };
        let ports = service.ports.iter().filter(|it| {
            it.protocol.0 == proto && [Some(it.port), it.node_port].contains(&Some(called.port()))
        });
        let backends = ports.flat_map(|port| self.objects.endpoints(&service.name, port));
        let backends =
            backends.filter(|it| it.ready && it.address.is_ipv4() == called.is_ipv4()).take(MAX_BACKENDS);
        let results = backends.map(|backend| ask(backend.socket_address(), Some(called)));
        results.reduce(|all, next| if all == next { all } else { Reach::Unknown }).unwrap_or(Reach::Unknown)
    }

    /// Connects to one port of a Service or a workload from the nodes, unless the policies keep those out and let
    /// certain pods in.
    pub(super) fn connect_as_allowed(&mut self, group: &str, destinations: &[Destination]) -> Result<()> {
        let request = self.request;
        let may_choose = request.from.is_empty() && !request.passive && request.expect == Expect::Allowed;
        if !may_choose || !self.is_closed_to_nodes(destinations) {
            return self.connect(group, Clients::Nodes, destinations);
        }
        let (allowed, target) = (self.allowed_pods(destinations), destinations[0].name_or_address());
        if allowed.is_empty() {
            self.note(format!("According to the policies, no other running pod may reach {target} either."));
            return self.connect(group, Clients::Nodes, destinations);
        }
        let workloads: Vec<String> = allowed.iter().map(|pod| Workload::of(pod).to_string()).collect();
        self.note(format!(
            "Policies close port {} of {target} to the nodes, and open it to {}. So it was tested from there; that it \
             is closed to the rest is by design (--from node/NAME --expect denied proves it).",
            destinations[0].address.port(),
            list(&workloads, MAX_CLIENTS)
        ));
        let clients = allowed.into_iter().take(MAX_CLIENTS).map(pod_client).collect();
        self.connect(
            &format!("{group}, from the clients that its policies allow"),
            Clients::Exactly(clients),
            destinations,
        )
    }

    fn backends<'d>(
        &self,
        destinations: &'d [Destination],
    ) -> impl Iterator<Item = (&'d Destination, &'a Pod)> {
        destinations
            .iter()
            .filter_map(|destination| Some((destination, self.objects.pod_at(destination.address.ip())?)))
    }

    /// A pod's own node always gets through. Where nodes are among a pod's real clients, no denial is by design.
    fn is_closed_to_nodes(&mut self, destinations: &[Destination]) -> bool {
        let nodes = self.calling_nodes();
        let backends = || self.backends(destinations);
        let pairs = backends().flat_map(|(destination, pod)| {
            nodes
                .iter()
                .filter(|&&node| pod.node.as_deref() != Some(node))
                .map(move |node| (Client::host(node), destination))
        });
        let mut pairs = pairs.peekable();
        pairs.peek().is_some()
            && pairs.all(|(client, destination)| self.reach(&client, destination) == Reach::Denied)
            && !backends().any(|(destination, pod)| self.is_called_by_nodes(pod, destination.address))
    }

    /// The API server calls from its node, and kube-proxy gives a client from outside the node's address.
    fn is_called_by_nodes(&self, pod: &Pod, address: SocketAddr) -> bool {
        let objects = self.objects;
        let webhooks =
            objects.webhook_configurations().flat_map(|it| &it.webhooks).map(|webhook| &webhook.server);
        let extensions: Vec<_> =
            objects.api_services().filter_map(|it| it.server.as_ref()).chain(webhooks).collect();
        let calls = |service: &Service| {
            service.ports.iter().any(|port| {
                let is_masqueraded = port.node_port.is_some() && !service.external_local;
                (is_masqueraded
                    || extensions.contains(&&ExtensionServer::Service(service.name.clone(), port.port)))
                    && objects.endpoints(&service.name, port).any(|it| it.socket_address() == address)
            })
        };
        objects.services_in(&pod.name.namespace).any(calls)
    }

    /// One pod of each workload that may reach a backend: those of the server's namespace first, and each on another
    /// node than the first backend where it has one there.
    pub(super) fn allowed_pods(&self, destinations: &[Destination]) -> Vec<&'a Pod> {
        let Some((destination, server)) = self.backends(destinations).next() else { return Vec::new() };
        let servers: BTreeSet<IpAddr> = destinations.iter().map(|it| it.address.ip()).collect();
        let own: BTreeSet<Workload> =
            servers.iter().filter_map(|&it| self.objects.pod_at(it)).map(Workload::of).collect();
        let mut by_workload: BTreeMap<(bool, Workload), &Pod> = BTreeMap::new();
        for pod in self.usable_pods().filter(|pod| pod.ready) {
            let chosen = by_workload
                .entry((pod.name.namespace != server.name.namespace, Workload::of(pod)))
                .or_insert(pod);
            if chosen.node == server.node {
                *chosen = pod;
            }
        }
        let others =
            by_workload.into_iter().filter(|((_, workload), _)| !own.contains(workload)).take(MAX_WORKLOADS);
        others
            .map(|(_, pod)| pod)
            .filter(|pod| self.reach(&pod_client(pod), destination) == Reach::Allowed)
            .collect()
    }
}
