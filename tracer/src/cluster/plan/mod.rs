//! From a target to the connections that test it and the nodes that must be recorded. Nothing here does I/O.

mod destinations;
mod filter;
mod ports;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::Request;
use super::target::Source;
use super::view::ClusterView;
use podpath_analysis::diagnose::check::{Attempt, Client, ClientResult, ConnectOutcome, Destination, Log};
use podpath_analysis::kubernetes::{Name, Node, Objects, Pod};

/// How many nodes besides the API servers and the target's own are used without `--all-nodes`.
const SAMPLED_NODES: usize = 10;
const ATTEMPTS_PER_NODE: usize = 1024;

pub struct CheckPlan {
    /// With every attempt not yet tried.
    pub log: Log,
    pub nodes: BTreeSet<String>,
    /// The values of `trace --to`.
    pub selectors: Vec<String>,
}

/// `reachable` holds the only nodes that podpath can run on, where it can't run on all.
pub fn plan(
    request: &Request,
    view: &ClusterView,
    reachable: Option<&BTreeSet<String>>,
) -> Result<CheckPlan> {
    let log = Log {
        target: request.target.to_string(),
        expect: request.expect,
        passive: request.passive,
        ..Log::default()
    };
    let mut planner = Planner {
        request,
        objects: &view.objects,
        from_api: view.from_api,
        endpoint_pods: BTreeMap::new(),
        reachable,
        log,
        nodes: BTreeSet::new(),
        watched: BTreeSet::new(),
        planned: BTreeSet::new(),
        load: BTreeMap::new(),
        sampled: false,
    };
    planner.target()?;
    planner.finish()
}

/// Who makes a group's connections.
enum Clients {
    /// Every node, unless the user named the clients.
    Nodes,
    /// The API servers' nodes, unless the user named the clients.
    ApiServers,
    Exactly(Vec<Client>),
}

struct Planner<'a> {
    request: &'a Request,
    objects: &'a Objects,
    from_api: bool,
    /// The pod behind each endpoint that is in the plan.
    endpoint_pods: BTreeMap<SocketAddr, &'a Name>,
    reachable: Option<&'a BTreeSet<String>>,
    log: Log,
    nodes: BTreeSet<String>,
    watched: BTreeSet<SocketAddr>,
    /// Webhooks often share a Service.
    planned: BTreeSet<(Client, SocketAddr, u8)>,
    load: BTreeMap<String, usize>,
    sampled: bool,
}

impl<'a> Planner<'a> {
    /// Plans a connection from each client to each destination.
    fn connect(&mut self, group: &str, clients: Clients, destinations: &[Destination]) -> Result<()> {
        destinations.iter().for_each(|destination| self.watch(destination));
        for client in self.clients(clients, destinations)? {
            self.nodes.insert(client.node.clone());
            for destination in destinations {
                self.attempt(group, &client, destination);
            }
        }
        Ok(())
    }

    fn watch(&mut self, destination: &Destination) {
        self.watched.insert(destination.address);
        if self.request.passive && !self.log.watched_destinations.contains(destination) {
            self.log.watched_destinations.push(destination.clone());
        }
        self.nodes.extend(destination.node.clone());
    }

    fn attempt(&mut self, group: &str, client: &Client, destination: &Destination) {
        let own = &client.addresses;
        if !own.is_empty() && !own.iter().any(|address| address.is_ipv4() == destination.address.is_ipv4()) {
            return self
                .skip(format!("{destination} from {}, which has no address of that family", client.name()));
        }
        if self.request.passive
            || !self.planned.insert((client.clone(), destination.address, destination.app_protocol.proto().0))
        {
            return;
        }
        let load = self.load.entry(client.node.clone()).or_default();
        *load += 1;
        if *load > ATTEMPTS_PER_NODE {
            return self.skip(format!("more than {ATTEMPTS_PER_NODE} connections from {}", client.node));
        }
        let seen =
            ClientResult::only(ConnectOutcome::NotTried(format!("podpath did not run on {}", client.node)));
        self.log.attempts.push(Attempt {
            group: group.into(),
            client: client.clone(),
            destination: destination.clone(),
            seen,
        });
    }

    fn clients(&mut self, clients: Clients, destinations: &[Destination]) -> Result<BTreeSet<Client>> {
        let nodes = match clients {
            Clients::Exactly(clients) => return Ok(clients.into_iter().collect()),
            _ if !self.request.from.is_empty() => return self.named_clients(),
            Clients::ApiServers => self.calling_api_servers(),
            Clients::Nodes => {
                let mut nodes = self.calling_nodes();
                nodes.extend(
                    destinations
                        .iter()
                        .filter_map(|destination| destination.node.as_deref())
                        .filter(|it| self.can_run_on(it)),
                );
                return Ok(nodes.into_iter().map(Client::host).collect());
            }
        };
        Ok(nodes.into_iter().map(Client::host).collect())
    }

    fn named_clients(&mut self) -> Result<BTreeSet<Client>> {
        let mut clients = BTreeSet::new();
        for source in &self.request.from {
            match source {
                Source::ApiServer => clients.extend(self.calling_api_servers().into_iter().map(Client::host)),
                Source::Node(name) => clients.extend(self.node(name).map(|_| Some(Client::host(name)))?),
                Source::Pod(name) => clients.extend([self.pod_client(name)?]),
            }
        }
        Ok(clients)
    }

    fn pod_client(&self, name: &Name) -> Result<Client> {
        let pod = self.pod(name)?;
        let addresses = if pod.host_network { Vec::new() } else { pod.addresses.clone() };
        Ok(Client { node: pod.node.clone().unwrap_or_default(), pod: Some(name.to_string()), addresses })
    }

    /// A pod that has an address.
    fn pod(&self, name: &Name) -> Result<&'a Pod> {
        let pod = self.objects.pod(name).with_context(|| self.no_such("pod", name))?;
        ensure!(
            !pod.is_finished(),
            "the pod {name} has finished, and has no address any more; name a running pod"
        );
        ensure!(!pod.addresses.is_empty(), "the pod {name} has no address yet; `kubectl describe` shows why");
        Ok(pod)
    }

    fn node_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.objects.nodes().map(|node| node.name.as_str())
    }

    fn node(&self, name: &str) -> Result<&'a Node> {
        self.objects.node(name).with_context(|| {
            let known: Vec<_> = self.node_names().take(8).collect();
            format!("there is no node named {name}; the known ones include {}", known.join(", "))
        })
    }

    fn no_such(&self, kind: &str, name: impl Display) -> String {
        if self.from_api {
            format!("the cluster has no {kind} {name}; `kubectl get` lists what it has")
        } else {
            format!(
                "cannot look up the {kind} {name} without the API server; name an ADDR:PORT or node/NAME:PORT"
            )
        }
    }

    fn can_run_on(&self, name: &str) -> bool {
        let linux = self.objects.node(name).is_some_and(|node| !node.windows);
        linux && self.reachable.is_none_or(|reachable| reachable.contains(name))
    }

    /// The nodes that run an API server, or should: one that is down is no endpoint any more.
    fn api_servers(&self) -> BTreeSet<&'a str> {
        let objects = self.objects;
        let serving = objects.api_server_endpoints().filter_map(|endpoint| objects.node_at(endpoint.address));
        let labelled = objects.nodes().filter(|node| node.control_plane).map(|node| node.name.as_str());
        serving.chain(labelled).collect()
    }

    fn calling_api_servers(&mut self) -> BTreeSet<&'a str> {
        let (usable, others): (BTreeSet<_>, _) =
            self.api_servers().iter().partition(|it| self.can_run_on(it));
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

    fn calling_nodes(&mut self) -> BTreeSet<&'a str> {
        let nodes = match self.reachable {
            Some(reachable) => reachable.iter().map(String::as_str).collect(),
            None => self.sample_nodes(),
        };
        self.sampled = true;
        nodes.into_iter().filter(|name| self.can_run_on(name)).collect()
    }

    /// The API servers, and a few of the other nodes.
    fn sample_nodes(&mut self) -> BTreeSet<&'a str> {
        self.sampled = true;
        let mut chosen = self.api_servers();
        let rest = self.node_names().filter(|name| !chosen.contains(name));
        let rest = self.sample_of(rest.collect(), SAMPLED_NODES);
        chosen.extend(rest);
        chosen.extend(self.reachable.into_iter().flatten().map(String::as_str));
        chosen
    }

    /// Evenly spread, because names in order tend to share a pool or a zone; and the same in every run.
    fn sample_of<T>(&self, all: Vec<T>, at_most: usize) -> Vec<T> {
        let count = all.len();
        if self.request.all_nodes || count <= at_most {
            return all;
        }
        let picked = |place: &usize| place * at_most % count < at_most;
        all.into_iter().enumerate().filter(|(place, _)| picked(place)).map(|(_, item)| item).collect()
    }

    fn skip(&mut self, what: impl Into<String>) {
        add_once(&mut self.log.not_tested, what.into());
    }

    fn note(&mut self, sentence: impl Into<String>) {
        add_once(&mut self.log.notes, sentence.into());
    }

    fn finish(mut self) -> Result<CheckPlan> {
        if self.request.passive {
            self.log.watched_clients = self.named_clients()?.into_iter().collect();
            let everywhere = self.calling_nodes();
            self.nodes.extend(everywhere.into_iter().map(str::to_owned));
            self.skip("the clients that sent nothing while podpath watched");
        } else if !self.log.attempts.is_empty() {
            if self.log.attempts.iter().all(|attempt| attempt.client.addresses.is_empty()) {
                self.skip("clients in pods, to which other policies apply (--from pod/NS/NAME)");
            }
            self.skip("certificates, credentials, and intermittent faults (--passive watches for those)");
        }
        let nodes: BTreeSet<_> = self.nodes.iter().filter(|name| self.can_run_on(name)).cloned().collect();
        let total = self.objects.nodes().len();
        let left_out: Vec<_> = self.node_names().filter(|name| !nodes.contains(*name)).collect();
        if self.sampled && !left_out.is_empty() {
            let why = match self.reachable {
                Some(_) => "only the --ssh hosts are used",
                None if left_out.iter().all(|name| !self.can_run_on(name)) => "podpath runs only on Linux",
                None => {
                    "the API servers, the target's nodes and a sample of the rest were used; --all-nodes uses all"
                }
            };
            let named = left_out.iter().take(3).copied().collect::<Vec<_>>().join(", ");
            let more = if left_out.len() > 3 { ", …" } else { "" };
            let sentence = format!("{} of the {total} nodes ({named}{more}): {why}", left_out.len());
            self.log.not_tested.insert(0, sentence);
        }
        Ok(CheckPlan { log: self.log, nodes, selectors: filter::selectors(&self.watched) })
    }
}

fn add_once(list: &mut Vec<String>, entry: String) {
    if !list.contains(&entry) {
        list.push(entry);
    }
}
