//! From a target to the connections that test it and the nodes that must be recorded. Nothing here does I/O: a plan
//! that needs a client's resolver lists that among its `lookups`, and is made again once the view has the answer.

mod clients;
mod destinations;
mod extensions;
mod filter;
mod gate;
mod ingress;
mod names;
mod outside;
mod pod_paths;
mod policy;
mod ports;
mod targets;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::connect::CLUSTER_BUNDLE;
use super::protocol::Lookup;
use super::view::ClusterView;
use super::{Request, proxy};
use podpath_analysis::diagnose::check::{
    Attempt, Client, ClientResult, ConnectOutcome, Destination, Log, Trust,
};
use podpath_analysis::kubernetes::{Name, Node, Objects, Pod, Reference, Workload, WorkloadKind, suggestion};
use podpath_analysis::policy::reach::{Evaluator, Reach};
use podpath_analysis::prose::number;

use self::clients::Clients;

const ATTEMPTS_PER_NODE: usize = 1024;
/// With `--count`, over all nodes.
const MAX_CONNECTIONS: usize = 20_000;

pub struct CheckPlan {
    /// With every attempt not yet tried.
    pub log: Log,
    pub nodes: BTreeSet<String>,
    /// The values of `trace --to`.
    pub selectors: Vec<String>,
    pub lookups: BTreeSet<Lookup>,
    /// The authorities that the attempts name, in PEM.
    pub bundles: BTreeMap<String, String>,
    /// The places of the attempts that a policy denies, according to the objects.
    pub denied: BTreeSet<usize>,
    /// The first web request of each pod that the user named.
    pub web_requests: BTreeMap<String, proxy::Request>,
    pub runs_doctor: bool,
}

/// `reachable` holds the only nodes that podpath can run on, where it can't run on all.
pub fn plan(
    request: &Request,
    view: &ClusterView,
    reachable: Option<&BTreeSet<String>>,
) -> Result<CheckPlan> {
    let log = Log {
        target: request.target.as_ref().map(ToString::to_string).unwrap_or_default(),
        expect: request.expect,
        passive: request.watch().is_some(),
        repeated: request.count > 1,
        ..Log::default()
    };
    let bundles = view.authorities.iter().map(|pem| (CLUSTER_BUNDLE.to_owned(), pem.clone())).collect();
    let (nodes, selectors, lookups, denied, web_requests, runs_doctor) = Default::default();
    let mut planner = Planner {
        request,
        view,
        objects: &view.objects,
        evaluator: Evaluator::new(&view.objects),
        reachable,
        plan: CheckPlan { log, nodes, selectors, lookups, bundles, denied, web_requests, runs_doctor },
        endpoint_pods: BTreeMap::new(),
        watched: BTreeSet::new(),
        planned: BTreeSet::new(),
        load: BTreeMap::new(),
        sampled: false,
    };
    planner.target()?;
    planner.finish()
}

struct Planner<'a> {
    request: &'a Request,
    view: &'a ClusterView,
    objects: &'a Objects,
    evaluator: Evaluator<'a>,
    reachable: Option<&'a BTreeSet<String>>,
    plan: CheckPlan,
    /// The pod behind each endpoint that is in the plan.
    endpoint_pods: BTreeMap<SocketAddr, &'a Name>,
    watched: BTreeSet<SocketAddr>,
    /// Webhooks often share a Service.
    planned: BTreeSet<(Client, Destination)>,
    load: BTreeMap<String, usize>,
    sampled: bool,
}

impl<'a> Planner<'a> {
    /// Plans a connection from each client to each destination.
    fn connect(&mut self, group: &str, clients: Clients, destinations: &[Destination]) -> Result<()> {
        destinations.iter().for_each(|destination| self.watch(destination));
        for client in self.clients(clients, destinations)? {
            self.plan.nodes.extend((!client.is_outside).then(|| client.node.clone()));
            for destination in destinations {
                self.attempt(group, &client, destination);
            }
        }
        Ok(())
    }

    fn connect_from(&mut self, group: &str, client: &Client, destinations: &[Destination]) -> Result<()> {
        self.connect(group, Clients::Exactly(vec![client.clone()]), destinations)
    }

    fn watch(&mut self, destination: &Destination) {
        self.watched.insert(destination.address);
        let listed = &mut self.plan.log.watched_destinations;
        if self.request.passive && !listed.contains(destination) {
            listed.push(destination.clone());
        }
        self.plan.nodes.extend(destination.node.clone());
    }

    fn attempt(&mut self, group: &str, client: &Client, destination: &Destination) {
        let own = &client.addresses;
        if !own.is_empty() && !own.iter().any(|address| address.is_ipv4() == destination.address.is_ipv4()) {
            return self
                .skip(format!("{destination} from {}, which has no address of that family", client.name()));
        }
        let mut destination = destination.clone();
        if self.request.insecure {
            destination.tls.trust = Trust::Anything("--insecure".to_owned());
        }
        if self.request.passive || !self.planned.insert((client.clone(), destination.clone())) {
            return;
        }
        let load = self.load.entry(client.node.clone()).or_default();
        *load += 1;
        if *load > ATTEMPTS_PER_NODE {
            return self.skip(format!("more than {ATTEMPTS_PER_NODE} connections from {}", client.node));
        }
        if self.reach(client, &destination) == Reach::Denied {
            self.plan.denied.insert(self.plan.log.attempts.len());
        }
        self.note_web_request(client, &destination);
        self.add_untried(group, client, destination, format!("podpath did not run on {}", client.node));
    }

    fn add_untried(&mut self, group: &str, client: &Client, destination: Destination, why: String) {
        let seen = ClientResult::only(ConnectOutcome::NotTried(why));
        self.plan.log.attempts.push(Attempt {
            group: group.into(),
            client: client.clone(),
            destination,
            seen,
        });
    }

    /// A pod that has an address.
    fn pod(&self, name: &Name) -> Result<&'a Pod> {
        let reference = Reference::Workload(Workload { kind: WorkloadKind::Pod, name: name.clone() });
        let pod = self.objects.pod(name).with_context(|| self.not_found(&reference))?;
        ensure!(
            !pod.is_finished(),
            "the pod {name} has finished, and has no address any more; name a running pod"
        );
        let why = pod
            .not_ready
            .as_ref()
            .map_or("; `kubectl describe` shows why".to_owned(), |why| format!(": it {why}"));
        ensure!(!pod.addresses.is_empty(), "the pod {name} has no address yet{why}");
        Ok(pod)
    }

    fn node_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.objects.nodes().map(|node| node.name.as_str())
    }

    fn node(&self, name: &str) -> Result<&'a Node> {
        self.objects.node(name).with_context(|| {
            let known: Vec<_> = self.node_names().take(8).collect();
            let near = suggestion(name, self.node_names().map(str::to_owned));
            format!("there is no node named {name}; the known ones include {}{near}", known.join(", "))
        })
    }

    fn not_found(&self, reference: &Reference) -> String {
        if self.view.from_api {
            reference.not_found(self.objects)
        } else {
            self.no_such(&reference.to_string(), [])
        }
    }

    /// `asked` and the `others` are as in `webhook/NAME`.
    fn no_such(&self, asked: &str, others: impl IntoIterator<Item = String>) -> String {
        match self.view.from_api {
            true => format!("there is no {asked}{}", suggestion(asked, others)),
            false => {
                format!("cannot look up {asked} without the API server; name an ADDR:PORT or node/NAME:PORT")
            }
        }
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

    /// The same, and says what was left out. `what` is as in `endpoints of svc/shop/web`.
    fn told_sample_of<T>(&mut self, all: Vec<T>, at_most: usize, what: &str) -> Vec<T> {
        let (total, sample) = (all.len(), self.sample_of(all, at_most));
        if sample.len() < total {
            self.skip(format!("{} of the {total} {what} (--all-nodes uses all)", total - sample.len()));
        }
        sample
    }

    fn skip(&mut self, what: impl Into<String>) {
        add_once(&mut self.plan.log.not_tested, what.into());
    }

    fn note(&mut self, sentence: impl Into<String>) {
        add_once(&mut self.plan.log.notes, sentence.into());
    }

    fn finish(mut self) -> Result<CheckPlan> {
        let attempts = &self.plan.log.attempts;
        let total = attempts.len() * self.request.count as usize;
        ensure!(
            self.request.count == 1 || total <= MAX_CONNECTIONS,
            "that would be {} connections, and podpath makes at most {}; lower --count, or name a client with --from",
            number(total as u64),
            number(MAX_CONNECTIONS as u64)
        );
        if self.plan.log.passive {
            self.plan.log.watched_clients = self.named_clients()?.into_iter().collect();
            let everywhere = self.calling_nodes();
            self.plan.nodes.extend(everywhere.into_iter().map(str::to_owned));
            self.skip(match self.request.target {
                Some(_) => "the clients that sent nothing while podpath watched",
                None => "what it did not call while podpath watched",
            });
        } else if !attempts.is_empty() {
            if attempts.iter().all(|attempt| attempt.client.addresses.is_empty()) {
                self.skip("clients in pods, to which other policies apply (--from pod/NS/NAME)");
            }
            self.skip(match self.request.count {
                1 => "credentials, and intermittent faults (--count repeats, and --passive watches)",
                _ => "credentials",
            });
        }
        self.plan.nodes = self.plan.nodes.iter().filter(|name| self.can_run_on(name)).cloned().collect();
        self.note_nodes_left_out();
        Ok(CheckPlan { selectors: filter::selectors(&self.watched), ..self.plan })
    }

    fn note_nodes_left_out(&mut self) {
        let total = self.objects.nodes().len();
        let left_out: Vec<_> = self.node_names().filter(|name| !self.plan.nodes.contains(*name)).collect();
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
            self.plan.log.not_tested.insert(0, sentence);
        }
    }
}

fn add_once(list: &mut Vec<String>, entry: String) {
    if !list.contains(&entry) {
        list.push(entry);
    }
}
