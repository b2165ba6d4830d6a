//! Reads the cluster's objects, plans the check, and starts an agent on each node of the plan.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use podpath_analysis::Command;
use podpath_analysis::kubernetes::{Object, Objects};

use super::agents::{Agents, each};
use crate::cluster::api::{Api, ApiError, RBAC_ADVICE, RefusedBy, Resource};
use crate::cluster::error::NoObjects;
use crate::cluster::folder::Folder;
use crate::cluster::plan::{CheckPlan, plan};
use crate::cluster::protocol::Hello;
use crate::cluster::target::Target;
use crate::cluster::transport::{AgentBinaries, AgentClient, Cleanup, PodTransport, ssh};
use crate::cluster::view::ClusterView;
use crate::cluster::{Access, Request, kubeconfig, objects, proxy};

/// Besides `--duration`, a run gets this long, and a little more for each node.
const LIFETIME: Duration = Duration::from_secs(600);
const LIFETIME_PER_NODE: Duration = Duration::from_secs(10);
/// With `--ssh`, an API server that accepts the connection and then hangs must not delay the check.
const OPTIONAL_API_TIMEOUT: Duration = Duration::from_secs(6);

pub struct Cluster {
    pub api: Api,
    /// Trimmed for saving, and kept as text, which takes a tenth of the memory.
    manifests: Vec<String>,
    /// On the policy kinds that could not be listed.
    notes: Vec<String>,
    pub view: ClusterView,
}

impl Cluster {
    pub async fn read(target: Option<&Target>, access: &Access) -> Result<Self, NoObjects> {
        let config = kubeconfig::find(access.kubeconfig.as_ref(), access.context.as_deref())?;
        let api = Api::new(config).map_err(NoObjects::new)?;
        if !access.ssh.is_empty() {
            let one_node = format!("{}?limit=1", Resource::NODES.path(None));
            if tokio::time::timeout(OPTIONAL_API_TIMEOUT, api.get(&one_node)).await.is_err() {
                let seconds = OPTIONAL_API_TIMEOUT.as_secs();
                return Err(NoObjects::new(format!("the API server did not answer within {seconds} s")));
            }
        }
        let keep = |manifest: serde_json::Value| (manifest.to_string(), Object::for_check(&manifest));
        let resources = objects::resources(target);
        let (fetched, authorities) = tokio::join!(
            objects::fetch(&api, &resources, keep),
            objects::cluster_authorities(&api, &access.namespace)
        );
        let (listed, notes) = fetched.map_err(|(resource, error)| list_failure(&api, resource, &error))?;
        let (manifests, read): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
        let mut failure = None;
        let read =
            read.into_iter().filter_map(|object| object.map_err(|error| failure = Some(error)).ok()?);
        let view = ClusterView { authorities, ..ClusterView::from_api(read) };
        failure.map_or(Ok(Self { api, view, manifests, notes }), |error| Err(NoObjects::new(error)))
    }
}

/// For a run on so many nodes, which `extra_time` makes longer than most.
pub fn pod_transport<'a>(
    api: &'a Api,
    objects: &'a Objects,
    access: &'a Access,
    nodes: usize,
    extra_time: Duration,
) -> PodTransport<'a> {
    let margin = LIFETIME.max(4 * access.node_timeout) + LIFETIME_PER_NODE * nodes as u32;
    PodTransport::new(api, access, objects, extra_time + margin)
}

fn list_failure(api: &Api, resource: Resource, error: &ApiError) -> NoObjects {
    let mut failure = NoObjects::new(format!("cannot list {} at {}: {error}", resource.plural, api.url));
    if error.refused_by() == Some(RefusedBy::Rbac) {
        failure.advise(RBAC_ADVICE)
    } else if error.is_outage() {
        failure.advice.extend(api.rancher_advice.clone());
        failure.advise("Without the API server, name the nodes: --ssh HOST --ssh HOST …")
    } else {
        failure
    }
}

pub async fn with_pods(
    request: &Request,
    access: &Access,
    binaries: &AgentBinaries,
    cleanup: &Cleanup,
    folder: &Folder,
    agents: &mut Agents<'_>,
) -> Result<CheckPlan> {
    let Cluster { api, manifests, notes, mut view } = Cluster::read(request.target.as_ref(), access).await?;
    let (mut draft, objects) = (plan(request, &view, None)?, view.objects.clone());
    let pods = pod_transport(&api, &objects, access, draft.nodes.len(), request.extra_time());
    folder.save_objects(&manifests)?;
    drop(manifests);
    // What a name resolves to may lead to further nodes, and not every plugin publishes a node's tunnel address.
    loop {
        let new: Vec<String> = draft.nodes.iter().filter(|node| !agents.has_tried(node)).cloned().collect();
        if new.is_empty() && draft.lookups.is_empty() {
            break;
        }
        start_pods(&pods, &new, binaries, cleanup, agents).await?;
        agents.ensure_any()?;
        view.add_nodes(agents.running().map(|(node, agent)| (node, &agent.hello)));
        view.resolutions.extend(agents.resolve(draft.lookups, request.timeout).await);
        draft = plan(request, &view, None)?;
    }
    note_proxies(&api, &mut draft).await;
    draft.log.notes.extend(notes);
    Ok(draft)
}

/// The pod's environment is read here, and not kept.
async fn note_proxies(api: &Api, plan: &mut CheckPlan) {
    let note = async |(pod, request): (&String, &proxy::Request)| {
        request.note_for(pod, &objects::whole_pod(api, pod).await?)
    };
    let mut notes: Vec<String> = each(&plan.web_requests, note).await.into_iter().flatten().collect();
    notes.sort();
    plan.log.notes.splice(..0, notes);
}

pub async fn start_pods(
    pods: &PodTransport<'_>,
    nodes: &[String],
    binaries: &AgentBinaries,
    cleanup: &Cleanup,
    agents: &mut Agents<'_>,
) -> Result<()> {
    let progress = agents.progress;
    if !nodes.is_empty() && agents.running().next().is_none() {
        pods.prepare(nodes).await?;
    }
    let open =
        async |node| (node, pods.open(node, cleanup, binaries, |step| progress.node(node, step)).await);
    for (node, opened) in each(nodes.iter().map(String::as_str), open).await {
        agents.add(node, opened);
    }
    Ok(())
}

/// Returns what is known of the cluster, notes on what is not, and the API server if it answers.
pub async fn start_over_ssh(
    target: Option<&Target>,
    access: &Access,
    binaries: &AgentBinaries,
    folder: Option<&Folder>,
    agents: &mut Agents<'_>,
) -> Result<(ClusterView, Vec<String>, Option<Api>)> {
    let progress = agents.progress;
    let open = async |host| {
        progress.node(host, "sending podpath over ssh");
        let opened = ssh::open(host, binaries, access.node_timeout).await;
        progress.done(host);
        (host, opened)
    };
    let hosts: BTreeSet<&str> = access.ssh.iter().map(String::as_str).collect();
    let (cluster, opened) = tokio::join!(Cluster::read(target, access), each(hosts, open));

    let (mut notes, mut api) = (Vec::new(), None);
    let mut view = match cluster {
        Ok(cluster) => {
            (notes, api) = (cluster.notes, Some(cluster.api));
            folder.map_or(Ok(()), |it| it.save_objects(&cluster.manifests)).map(|()| cluster.view)?
        }
        Err(NoObjects { cause, .. }) => {
            notes.push(format!(
                "Without the cluster's objects, pods and policies have no names here: {cause}."
            ));
            ClusterView::default()
        }
    };
    for (host, opened) in opened {
        let Ok(hello) = opened.as_ref().map(|agent| &agent.hello) else {
            agents.add(host, opened);
            continue;
        };
        let registered = view.registered_name(hello);
        if view.from_api && registered.is_none() {
            notes.push(format!("{host} is not registered as a node of this cluster."));
        }
        let name = registered.unwrap_or_else(|| unregistered_name(host, hello, &view, agents));
        view.add_nodes([(name.as_str(), hello)]);
        agents.add(&name, opened);
    }
    agents.ensure_any()?;
    Ok((view, notes, api))
}

pub async fn with_ssh(
    request: &Request,
    access: &Access,
    binaries: &AgentBinaries,
    folder: &Folder,
    agents: &mut Agents<'_>,
) -> Result<CheckPlan> {
    let (mut view, notes, api) =
        start_over_ssh(request.target.as_ref(), access, binaries, Some(folder), agents).await?;
    if !view.from_api {
        let ask = async |(node, agent): (&str, &AgentClient)| (node.to_owned(), agent.workloads().await);
        for (node, workloads) in each(agents.running(), ask).await {
            view.add_workloads(&node, workloads.unwrap_or_default());
        }
    }
    let reached: BTreeSet<_> = agents.running().map(|(node, _)| node.to_owned()).collect();
    let mut draft = plan(request, &view, Some(&reached))?;
    while !draft.lookups.is_empty() {
        view.resolutions.extend(agents.resolve(draft.lookups, request.timeout).await);
        draft = plan(request, &view, Some(&reached))?;
    }
    ensure_a_client(&draft, &reached)?;
    if let Some(api) = api {
        note_proxies(&api, &mut draft).await;
    }
    draft.log.notes.extend(notes);
    Ok(draft)
}

/// Its hostname, unless that is another machine's too.
fn unregistered_name(host: &str, hello: &Hello, view: &ClusterView, agents: &Agents<'_>) -> String {
    let is_same_machine =
        agents.running().any(|(name, agent)| name == hello.name && agent.hello.addresses == hello.addresses);
    let is_taken = view.objects.node(&hello.name).is_some() && !is_same_machine;
    if is_taken { format!("{}@{host}", hello.name) } else { hello.name.clone() }
}

fn ensure_a_client(plan: &CheckPlan, reached: &BTreeSet<String>) -> Result<()> {
    let nodes: BTreeSet<_> = plan.log.attempts.iter().map(|attempt| attempt.client.node.as_str()).collect();
    let Some(&first) = nodes.first() else { return Ok(()) };
    ensure!(
        plan.log.attempts.iter().any(|attempt| attempt.client.is_outside)
            || nodes.iter().any(|node| reached.contains(*node)),
        "no client is on one of the --ssh hosts; add {}",
        Command::new(["--ssh", first])
    );
    Ok(())
}
