//! From a target to the connections that test it and the nodes that must be recorded. Nothing here does I/O.

mod aims;
mod filter;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::Request;
use super::inventory::{API_SERVICE, Inventory, Node};
use super::target::Source;
use crate::diagnose::check::{Aim, Attempt, Client, Ending, Log, Seen};

/// How many nodes besides the API servers and the target's own are taken without `--all-nodes`.
const SAMPLED_NODES: usize = 10;
const ATTEMPTS_PER_NODE: usize = 1024;

pub struct Plan {
    /// With every attempt not yet tried.
    pub log: Log,
    pub nodes: BTreeSet<String>,
    /// The values of `trace --to`.
    pub selectors: Vec<String>,
}

/// `reachable` holds the only nodes that podpath can run on, where it can't run on all.
pub fn plan(request: &Request, inventory: &Inventory, reachable: Option<&BTreeSet<String>>) -> Result<Plan> {
    let log = Log {
        target: request.target.to_string(),
        expect: request.expect,
        passive: request.passive,
        ..Log::default()
    };
    let mut planner = Planner {
        request,
        inventory,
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
enum Callers {
    /// Every node, unless the user named the clients.
    Nodes,
    /// The API servers' nodes, unless the user named the clients.
    ApiServers,
    Exactly(Vec<Client>),
}

struct Planner<'a> {
    request: &'a Request,
    inventory: &'a Inventory,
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
    /// Plans a connection from each caller to each aim.
    fn connect(&mut self, group: &str, callers: Callers, aims: &[Aim]) -> Result<()> {
        aims.iter().for_each(|aim| self.watch(aim));
        for client in self.clients(callers, aims)? {
            self.nodes.insert(client.node.clone());
            for aim in aims {
                self.attempt(group, &client, aim);
            }
        }
        Ok(())
    }

    fn watch(&mut self, aim: &Aim) {
        self.watched.insert(aim.address);
        if self.request.passive && !self.log.watched_aims.contains(aim) {
            self.log.watched_aims.push(aim.clone());
        }
        self.nodes.extend(aim.node.clone());
    }

    fn attempt(&mut self, group: &str, client: &Client, aim: &Aim) {
        let own = &client.addresses;
        if !own.is_empty() && !own.iter().any(|address| address.is_ipv4() == aim.address.is_ipv4()) {
            return self.skip(format!("{aim} from {}, which has no address of that family", client.name()));
        }
        if self.request.passive || !self.planned.insert((client.clone(), aim.address, aim.speech.proto().0)) {
            return;
        }
        let load = self.load.entry(client.node.clone()).or_default();
        *load += 1;
        if *load > ATTEMPTS_PER_NODE {
            return self.skip(format!("more than {ATTEMPTS_PER_NODE} connections from {}", client.node));
        }
        let seen = Seen::only(Ending::NotTried(format!("podpath did not run on {}", client.node)));
        self.log.attempts.push(Attempt {
            group: group.into(),
            client: client.clone(),
            aim: aim.clone(),
            seen,
        });
    }

    fn clients(&mut self, callers: Callers, aims: &[Aim]) -> Result<BTreeSet<Client>> {
        let nodes = match callers {
            Callers::Exactly(clients) => return Ok(clients.into_iter().collect()),
            _ if !self.request.from.is_empty() => return self.named_clients(),
            Callers::ApiServers => self.calling_api_servers(),
            Callers::Nodes => {
                let mut nodes = self.calling_nodes();
                nodes.extend(
                    aims.iter().filter_map(|aim| aim.node.as_deref()).filter(|it| self.can_run_on(it)),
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

    fn pod_client(&self, name: &str) -> Result<Client> {
        let pod = self.inventory.pods.get(name).with_context(|| self.no_such("pod", name))?;
        ensure!(!pod.addresses.is_empty(), "the pod {name} has no address yet; `kubectl describe` it");
        let addresses = if pod.host_network { Vec::new() } else { pod.addresses.clone() };
        Ok(Client { node: pod.node.clone(), pod: Some(name.to_owned()), addresses })
    }

    fn node(&self, name: &str) -> Result<&'a Node> {
        self.inventory.nodes.get(name).with_context(|| {
            let known: Vec<_> = self.inventory.nodes.keys().take(8).map(String::as_str).collect();
            format!("no node is called {name}; the known ones include {}", known.join(", "))
        })
    }

    fn no_such(&self, kind: &str, name: &str) -> String {
        if self.inventory.from_api {
            format!("the cluster has no {kind} {name}; `kubectl get` lists what it has")
        } else {
            format!(
                "cannot look up the {kind} {name} without the API server; name an ADDR:PORT or node/NAME:PORT"
            )
        }
    }

    fn can_run_on(&self, name: &str) -> bool {
        let linux = self.inventory.nodes.get(name).is_some_and(|node| !node.windows);
        linux && self.reachable.is_none_or(|reachable| reachable.contains(name))
    }

    /// The nodes that run an API server, or should: one that is down is no endpoint any more.
    fn api_servers(&self) -> BTreeSet<&'a str> {
        let inventory = self.inventory;
        let ports = inventory.services.get(API_SERVICE).into_iter().flat_map(|service| &service.ports);
        let serving =
            ports.flat_map(|port| &port.endpoints).filter_map(|it| inventory.node_at(it.address.ip()));
        let labelled = inventory.nodes.iter().filter(|(_, node)| node.control_plane);
        serving.chain(labelled.map(|(name, _)| name.as_str())).collect()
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
            "the API servers' own path: none runs on a node that podpath can use, so those nodes stood in",
        );
        self.calling_nodes()
    }

    fn calling_nodes(&mut self) -> BTreeSet<&'a str> {
        let nodes = match self.reachable {
            Some(reachable) => reachable.iter().map(String::as_str).collect(),
            None => self.sample(),
        };
        self.sampled = true;
        nodes.into_iter().filter(|name| self.can_run_on(name)).collect()
    }

    /// The API servers, and a few of the other nodes.
    fn sample(&mut self) -> BTreeSet<&'a str> {
        self.sampled = true;
        let mut chosen = self.api_servers();
        let rest = self.inventory.nodes.keys().map(String::as_str).filter(|name| !chosen.contains(name));
        let rest = self.some_of(rest.collect(), SAMPLED_NODES);
        chosen.extend(rest);
        chosen.extend(self.reachable.into_iter().flatten().map(String::as_str));
        chosen
    }

    /// Evenly spread, for names in order tend to share a pool or a zone; and the same in every run.
    fn some_of<T>(&self, all: Vec<T>, at_most: usize) -> Vec<T> {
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

    fn finish(mut self) -> Result<Plan> {
        if self.request.passive {
            self.log.watched_clients = self.named_clients()?.into_iter().collect();
            let everywhere = self.calling_nodes();
            self.nodes.extend(everywhere.into_iter().map(str::to_owned));
            self.skip("the clients that sent nothing while podpath watched");
        } else if !self.log.attempts.is_empty() {
            if self.log.attempts.iter().all(|attempt| attempt.client.addresses.is_empty()) {
                self.skip("clients in pods, to which other policies apply (--from pod/NS/NAME)");
            }
            self.skip("certificates, credentials, and faults that come and go (--passive watches for those)");
        }
        let nodes: BTreeSet<_> = self.nodes.iter().filter(|name| self.can_run_on(name)).cloned().collect();
        let all = &self.inventory.nodes;
        let left_out: Vec<_> = all.keys().filter(|name| !nodes.contains(*name)).map(String::as_str).collect();
        if self.sampled && !left_out.is_empty() {
            let why = match self.reachable {
                Some(_) => "only the --ssh hosts are used",
                None if left_out.iter().all(|name| !self.can_run_on(name)) => "podpath runs only on Linux",
                None => {
                    "the API servers, the target's nodes and a sample of the rest were taken; --all-nodes takes all"
                }
            };
            let named = left_out.iter().take(3).copied().collect::<Vec<_>>().join(", ");
            let more = if left_out.len() > 3 { ", …" } else { "" };
            let sentence = format!("{} of the {} nodes ({named}{more}): {why}", left_out.len(), all.len());
            self.log.not_tested.insert(0, sentence);
        }
        Ok(Plan { log: self.log, nodes, selectors: filter::selectors(&self.watched) })
    }
}

fn add_once(list: &mut Vec<String>, entry: String) {
    if !list.contains(&entry) {
        list.push(entry);
    }
}
