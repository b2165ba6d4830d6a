//! Learns the cluster, plans the check, and gets an agent running on each node of the plan.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::crew::{Crew, each};
use crate::cluster::api::{Api, ApiError, Resource};
use crate::cluster::folder::Folder;
use crate::cluster::inventory::Inventory;
use crate::cluster::plan::{Plan, plan};
use crate::cluster::way::{Ledger, Payloads, Pods, ssh};
use crate::cluster::{Access, Request, kubeconfig, objects};

/// Beyond the watching, a run gets this long, and a little more for each node.
const LIFETIME: Duration = Duration::from_secs(600);
const LIFETIME_PER_NODE: Duration = Duration::from_secs(10);
const GLANCE: Duration = Duration::from_secs(6);

pub struct Cluster {
    api: Api,
    objects: Vec<Value>,
    pub inventory: Inventory,
}

impl Cluster {
    pub async fn read(request: &Request, access: &Access) -> Result<Self> {
        let api = Api::new(kubeconfig::find(access.kubeconfig.as_ref(), access.context.as_deref()).await?)?;
        if !access.ssh.is_empty() {
            // A server that takes the connection and then hangs must not hold up a check that can do without it.
            let glance = format!("{}?limit=1", Resource::NODES.path(None));
            let answered = tokio::time::timeout(GLANCE, api.get(&glance)).await.is_ok();
            ensure!(answered, "the API server did not answer within {} s", GLANCE.as_secs());
        }
        let objects = objects::fetch(&api, &request.target).await.map_err(|error| {
            let is_down =
                matches!(error.downcast_ref(), Some(ApiError::Unreachable(_) | ApiError::Refused(500.., _)));
            let without = "Without the API server, name the nodes: --ssh HOST --ssh HOST …";
            let remedies = [api.detour.as_deref(), access.ssh.is_empty().then_some(without)];
            let remedies = remedies.into_iter().flatten().filter(|_| is_down);
            anyhow!("{error:#}{}", remedies.map(|remedy| format!("\n{remedy}")).collect::<String>())
        })?;
        Ok(Self { api, inventory: Inventory::new(&objects), objects })
    }

    pub fn pods<'a>(&'a self, request: &Request, access: &'a Access, plan: &Plan) -> Pods<'a> {
        let slack = LIFETIME.max(4 * access.node_timeout) + LIFETIME_PER_NODE * plan.nodes.len() as u32;
        Pods::new(&self.api, access, &self.inventory, request.watch() + slack)
    }
}

pub async fn by_pods(
    request: &Request,
    access: &Access,
    payloads: &Payloads,
    ledger: &Ledger,
    folder: &Folder,
    crew: &mut Crew<'_>,
) -> Result<Plan> {
    let mut cluster = Cluster::read(request, access).await?;
    let draft = plan(request, &cluster.inventory, None)?;
    let (pods, progress) = (cluster.pods(request, access, &draft), crew.progress);
    pods.prepare(&draft.nodes).await?;
    let open = async |node| (node, pods.open(node, ledger, payloads, |step| progress.node(node, step)).await);
    for (node, opened) in each(draft.nodes.iter().map(String::as_str), open).await {
        crew.enlist(node, opened);
    }
    // Only Calico publishes a node's tunnel address.
    crew.members().for_each(|(node, remote)| cluster.inventory.learn_node(node, &remote.hello));
    folder.keep_objects(&cluster.objects)?;
    plan(request, &cluster.inventory, None)
}

pub async fn by_ssh(
    request: &Request,
    access: &Access,
    payloads: &Payloads,
    folder: &Folder,
    crew: &mut Crew<'_>,
) -> Result<Plan> {
    let progress = crew.progress;
    let open = async |host| {
        progress.node(host, "sending podpath over ssh");
        let opened = ssh::open(host, payloads, access.node_timeout).await;
        progress.done(host);
        (host, opened)
    };
    let hosts: BTreeSet<&str> = access.ssh.iter().map(String::as_str).collect();
    let (cluster, opened) = tokio::join!(Cluster::read(request, access), each(hosts, open));

    let mut notes = Vec::new();
    let mut inventory = match cluster {
        Ok(cluster) => folder.keep_objects(&cluster.objects).map(|()| cluster.inventory)?,
        Err(error) => {
            let error = error.to_string();
            // The rest is advice that was taken already.
            let why = error.split(". Name one").next().and_then(|it| it.lines().next()).unwrap_or_default();
            notes
                .push(format!("Without the cluster's objects, pods and policies have no names here: {why}."));
            Inventory::default()
        }
    };
    for (host, opened) in opened {
        let Ok(hello) = opened.as_ref().map(|remote| &remote.hello) else {
            crew.enlist(host, opened);
            continue;
        };
        let registered = inventory.registered_name(hello);
        if inventory.from_api && registered.is_none() {
            notes.push(format!("{host} is not registered as a node of this cluster."));
        }
        let is_taken = |name: &str| inventory.nodes.contains_key(name);
        let is_same =
            |name: &str| crew.members().any(|(own, it)| own == name && it.hello.addresses == hello.addresses);
        let name = registered.unwrap_or_else(|| match is_taken(&hello.name) && !is_same(&hello.name) {
            true => format!("{}@{host}", hello.name),
            false => hello.name.clone(),
        });
        inventory.learn_node(&name, hello);
        crew.enlist(&name, opened);
    }
    crew.ensure_any()?;
    if !inventory.from_api {
        for (node, survey) in each(crew.members(), async |(node, remote)| (node, remote.survey().await)).await
        {
            inventory.learn_workloads(node, survey.unwrap_or_default());
        }
    }
    let reached: BTreeSet<_> = crew.members().map(|(node, _)| node.to_owned()).collect();
    let mut plan = plan(request, &inventory, Some(&reached))?;
    let clients: BTreeSet<_> = plan.log.attempts.iter().map(|attempt| attempt.client.node.as_str()).collect();
    ensure!(
        clients.is_empty() || clients.iter().any(|node| reached.contains(*node)),
        "no client is on one of the --ssh hosts; add --ssh {}",
        clients.first().unwrap_or(&"")
    );
    plan.log.notes.extend(notes);
    Ok(plan)
}
