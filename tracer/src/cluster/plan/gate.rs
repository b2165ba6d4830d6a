//! `check cluster`: all that a cluster needs of its network.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, ensure};

use super::Planner;
use super::clients::Clients;
use super::extensions::Egress;
use super::pod_paths::MAX_PEERS;
use super::targets::NO_DNS;
use podpath_analysis::diagnose::check::{AppProtocol, Client, Defect, Destination, TlsCheck};
use podpath_analysis::kubernetes::Node;

const ETCD_CLIENT_PORT: u16 = 2379;
const ETCD_PEER_PORT: u16 = 2380;

impl Planner<'_> {
    pub(super) fn cluster(&mut self) -> Result<()> {
        let objects = self.objects;
        ensure!(self.request.proto.is_none(), "`cluster` uses each port's own protocol; leave --proto out");
        self.tunnels()?;
        self.api_server_to_kubelets()?;
        self.nodes_to_api_server()?;
        match objects.dns_service() {
            Some(service) => self.dns(service)?,
            None if self.view.from_api => self.plan.log.add_defect(Defect::new("dns", NO_DNS)),
            None => self.skip("DNS: no node's rules name its Service"),
        }
        for service in objects.api_services() {
            let destinations = self.api_service(service)?;
            if service.name == super::targets::METRICS_API {
                self.scrapes(&destinations)?;
            }
        }
        for webhook in self.webhooks(None) {
            self.webhook(webhook)?;
        }
        if self.request.from.is_empty() {
            self.etcd()?;
            self.pod_paths()?;
        }
        self.plan.runs_doctor = true;
        if !self.view.from_api {
            self.skip("APIServices and webhooks, which only the API server can list");
        }
        self.skip("conversion webhooks, and the cluster's other Services");
        Ok(())
    }

    /// A full-size ping to a node's tunnel address crosses the tunnel both ways, and needs no server.
    fn tunnels(&mut self) -> Result<()> {
        let nodes: Vec<_> = self.sample_nodes().into_iter().collect();
        let ends = |name: &&str| {
            let addresses = self.objects.node(name).into_iter().flat_map(|node| &node.tunnel_addresses);
            addresses
                .map(|&it| {
                    Destination::new(format!("node/{name}"), (it, 0).into(), AppProtocol::Echo, Some(name))
                })
                .collect()
        };
        let ends: Vec<Vec<Destination>> = nodes.iter().map(ends).collect();
        if nodes.len() > MAX_PEERS + 1 {
            self.skip(format!("the paths from each node to more than {MAX_PEERS} others"));
        }
        if ends.iter().all(Vec::is_empty) {
            self.skip("the tunnel between nodes: no node has an address on a tunnel device");
            return Ok(());
        }
        for (name, _) in nodes.iter().zip(&ends).filter(|(_, ends)| ends.is_empty()) {
            self.skip(format!("the tunnel to {name}, which has no known tunnel address"));
        }
        for client in self.clients(Clients::Nodes, &[])? {
            let own = nodes.iter().position(|name| *name == client.node).unwrap_or_default();
            let following = ends.iter().cycle().skip(own).take(nodes.len().min(MAX_PEERS + 1)).flatten();
            let peers: Vec<_> =
                following.filter(|it| it.node.as_ref() != Some(&client.node)).cloned().collect();
            self.connect_from("Tunnel between nodes", &client, &peers)?;
        }
        Ok(())
    }

    fn api_server_to_kubelets(&mut self) -> Result<()> {
        let nodes = self.kubelet_nodes();
        let kubelet = |node: &Node| self.kubelet_destination(node, self.api_server_to_kubelet(node));
        let kubelets: Vec<_> = nodes.iter().filter_map(|node| Some((*node, kubelet(node)?))).collect();
        let all: Vec<_> = kubelets.iter().map(|(_, kubelet)| kubelet.clone()).collect();
        let (Egress::Agent(port) | Egress::Tunnelled(port)) = self.egress() else {
            return self.connect("API server → kubelets", Clients::ApiServers, &all);
        };
        self.supervisors(port, Clients::Nodes)?;
        for (node, kubelet) in kubelets {
            let bound =
                node.args.as_ref().and_then(|args| args.bind_address.as_ref()?.parse::<IpAddr>().ok());
            let address = bound.filter(|it| !it.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into());
            let own = Destination {
                name: "its own kubelet".to_owned(),
                address: (address, node.kubelet_port()).into(),
                ..kubelet
            };
            if self.can_run_on(&node.name) {
                self.connect_from("Agents → kubelets", &Client::host(&node.name), &[own])?;
            }
        }
        // Exec and logs do without this, but metrics-server does not.
        self.connect("Servers → kubelets", Clients::ApiServers, &all)
    }

    /// Pods call the Service's address, and expect it in the certificate of whichever server answers.
    fn nodes_to_api_server(&mut self) -> Result<()> {
        let Some(service) = self.objects.kubernetes_service() else { return Ok(()) };
        let hosts = service.cluster_addresses.iter().take(1).map(IpAddr::to_string).collect();
        let tls = TlsCheck { hosts, trust: self.cluster_trust() };
        let mut destinations = self.service_destinations(&service.name, None)?;
        for destination in &mut destinations {
            (destination.app_protocol, destination.host, destination.tls) =
                (AppProtocol::Tls, None, tls.clone());
        }
        self.connect("Nodes → API server", Clients::Nodes, &destinations)
    }

    /// Each member calls the others on both ports. A server without etcd calls the members as a client.
    fn etcd(&mut self) -> Result<()> {
        let objects = self.objects;
        let pods = objects
            .pods_in("kube-system")
            .filter(|pod| pod.host_network && pod.labels.get("component") == Some("etcd"));
        let mut members: BTreeSet<&str> = pods.filter_map(|pod| pod.node.as_deref()).collect();
        members.extend(objects.nodes().filter(|node| node.has_etcd_role).map(|node| node.name.as_str()));
        if members.is_empty() && objects.api_server_nodes().len() > 1 {
            self.skip("etcd: no node is known to run it");
        }
        let servers: BTreeSet<&str> = objects.api_server_nodes().union(&members).copied().collect();
        for server in servers {
            let ports = if members.contains(server) {
                &[ETCD_CLIENT_PORT, ETCD_PEER_PORT][..]
            } else {
                &[ETCD_CLIENT_PORT]
            };
            let mut destinations = Vec::new();
            for &member in members.iter().filter(|&&member| member != server) {
                let address = objects.node(member).and_then(|node| node.addresses.first());
                let at = |&port: &u16| {
                    Some(Destination::new(
                        format!("node/{member}"),
                        (*address?, port).into(),
                        AppProtocol::Tls,
                        Some(member),
                    ))
                };
                destinations.extend(ports.iter().filter_map(at));
            }
            if self.can_run_on(server) {
                self.connect_from("Servers → etcd", &Client::host(server), &destinations)?;
            }
        }
        Ok(())
    }
}
