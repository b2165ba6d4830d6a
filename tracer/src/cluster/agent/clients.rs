//! Acts as the node or as one of its pods: in its network namespace, and with its files.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::thread;
use std::time::Duration;

use super::node_info;
use crate::cluster::connect::resolver::Resolution;
use crate::cluster::connect::{self, Authorities, Surroundings};
use crate::cluster::protocol::{ConnectRequest, Lookup};
use podpath_analysis::diagnose::check::{Client, ClientResult, ConnectOutcome};
use podpath_capture::snapshot::{Container, Depth, Files, LocalNode, Pod};
use podpath_recording::Time;

struct Clients<'a> {
    node: &'a LocalNode,
    pods: Vec<(Pod, Vec<IpAddr>)>,
}

impl<'a> Clients<'a> {
    fn find<'c>(node: &'a LocalNode, mut clients: impl Iterator<Item = &'c Client>) -> Self {
        let has_pod = clients.any(|client| !client.addresses.is_empty());
        Self { node, pods: if has_pod { node_info::pods(node) } else { Vec::new() } }
    }

    fn pod(&self, client: &Client) -> Option<&Pod> {
        let mut pods = self.pods.iter();
        pods.find(|(_, own)| own.iter().any(|address| client.addresses.contains(address))).map(|(pod, _)| pod)
    }

    fn act<T: Send>(&self, client: &Client, work: impl FnOnce() -> T + Send) -> Result<T, String> {
        if client.addresses.is_empty() {
            return Ok(work());
        }
        let entered = self.pod(client).and_then(|pod| self.node.in_pod(pod, work));
        let entered =
            entered.ok_or("no network namespace behind a veth of its node has the pod's address")?;
        entered.map_err(|error| format!("cannot enter the pod's network namespace: {error}"))
    }

    fn files(&self, client: &Client) -> Option<Files> {
        let Some(name) = &client.pod else { return Some(Files::of_node()) };
        let by_name =
            || name.split_once('/').and_then(|(namespace, name)| Container::of_pod(namespace, name));
        Some(self.pod(client).and_then(|pod| Container::in_namespace(pod.netns)).or_else(by_name)?.files())
    }
}

/// A thread for each, and the results in order.
fn each<I: Send, T: Send>(items: impl Iterator<Item = I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

pub fn resolve(node: &LocalNode, lookups: &[Lookup], timeout: Duration) -> Vec<Result<Resolution, String>> {
    let clients = Clients::find(node, lookups.iter().map(|lookup| &lookup.client));
    each(lookups.iter(), |Lookup { client, name }| {
        let files =
            clients.files(client).ok_or("no container of the pod runs, so its resolv.conf can't be read")?;
        clients.act(client, || Resolution::new(|path| files.read(path), name.as_deref(), timeout))
    })
}

pub fn connect(
    node: &LocalNode,
    requests: &[ConnectRequest],
    bundles: &BTreeMap<String, String>,
) -> Vec<ClientResult> {
    let links = node.snapshot(Depth::Light, Time::default()).links;
    let tunnel_mtu = links.iter().filter(|it| it.up && it.tunnel.is_some()).map(|it| it.mtu as usize).min();
    let clients = Clients::find(node, requests.iter().map(|request| &request.client));

    let mut by_client: BTreeMap<&Client, Vec<(usize, &ConnectRequest)>> = BTreeMap::new();
    for (place, request) in requests.iter().enumerate() {
        by_client.entry(&request.client).or_default().push((place, request));
    }
    let seen = each(by_client.into_iter(), |(client, own)| {
        let (places, own): (Vec<_>, Vec<_>) = own.into_iter().unzip();
        let mut authorities = Authorities::new(bundles);
        if own.iter().any(|request| Authorities::needs_system(&request.destination.tls.trust)) {
            let files = clients.files(client);
            authorities.add_system_of(|path| files.as_ref()?.read(path));
        }
        let seen = clients.act(client, || connect::all(&own, &Surroundings { authorities, tunnel_mtu }));
        places.into_iter().zip(
            seen.unwrap_or_else(|why| vec![ClientResult::only(ConnectOutcome::NotTried(why)); own.len()]),
        )
    });
    seen.into_iter().flatten().collect::<BTreeMap<_, _>>().into_values().collect()
}
