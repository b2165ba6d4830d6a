//! For `doctor --cluster`: reads every node's state, by the same ways in as a check. Nothing is traced or sent.

use std::time::Duration;

use anyhow::{Result, bail};

use super::agents::{Agents, each};
use super::interrupt::Interrupt;
use super::setup::{self, Cluster};
use crate::cluster::progress::Progress;
use crate::cluster::transport::{AgentBinaries, AgentClient, Cleanup};
use crate::cluster::{Access, block_on};
use crate::render;
use podpath_analysis::doctor::Facts;
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::path::Recorded;
use podpath_recording::Reader;

pub struct Survey {
    pub nodes: Vec<Facts>,
    pub objects: Objects,
    /// The nodes that could not be read, each with the reason.
    pub unreached: Vec<(String, String)>,
}

pub fn survey(access: &Access) -> Result<Survey> {
    let binaries = AgentBinaries::find(access)?;
    block_on(async {
        let (mut interrupt, cleanup, progress) =
            (Interrupt::listen()?, Cleanup::default(), Progress::default());
        let mut agents = Agents::new(&progress);
        let surveyed = async {
            let objects = start_agents(access, &binaries, &cleanup, &mut agents).await?;
            read_all(&agents, objects).await
        };
        let surveyed = interrupt.unless(surveyed).await.flatten();
        super::clean_up(access, &agents, &cleanup, &mut interrupt).await;
        surveyed
    })
}

async fn start_agents(
    access: &Access,
    binaries: &AgentBinaries,
    cleanup: &Cleanup,
    agents: &mut Agents<'_>,
) -> Result<Objects> {
    if !access.ssh.is_empty() {
        let (view, notes, _) = setup::start_over_ssh(None, access, binaries, None, agents).await?;
        notes.iter().for_each(render::warn);
        // Without the API server, the view has only what the nodes tell again in their snapshots.
        return Ok(if view.from_api { view.objects } else { Objects::default() });
    }
    let cluster = Cluster::read(None, access).await?;
    let linux = cluster.view.objects.nodes().filter(|node| !node.windows);
    let nodes: Vec<String> = linux.map(|node| node.name.clone()).collect();
    let pods = setup::pod_transport(&cluster.api, &cluster.view.objects, access, nodes.len(), Duration::ZERO);
    setup::start_pods(&pods, &nodes, binaries, cleanup, agents).await?;
    agents.ensure_any()?;
    Ok(cluster.view.objects)
}

async fn read_all(agents: &Agents<'_>, objects: Objects) -> Result<Survey> {
    let mut survey = Survey { nodes: Vec::new(), objects, unreached: agents.failures().collect() };
    let read = async |(node, agent): (&str, &AgentClient)| (node.to_owned(), read_node(node, agent).await);
    for (node, facts) in each(agents.running(), read).await {
        agents.progress.done(&node);
        match facts {
            Ok(facts) => survey.nodes.push(facts),
            Err(error) => survey.unreached.push((node, format!("{error:#}"))),
        }
    }
    survey.nodes.sort_by(|a, b| a.node.cmp(&b.node));
    survey.unreached.sort();
    match (survey.nodes.first(), survey.unreached.first()) {
        (None, Some((node, why))) => bail!("could not read any node\n{node}: {why}"),
        (None, None) => bail!("the cluster has no Linux node"),
        (Some(_), _) => Ok(survey),
    }
}

async fn read_node(node: &str, agent: &AgentClient) -> Result<Facts> {
    let examined = agent.examine().await?;
    let bytes = agent.fetch(examined.size).await?;
    let mut reader = Reader::new(bytes.as_slice())?;
    let recorded = Recorded::from_records(node.to_owned(), reader.header().clone(), &mut reader)?;
    Ok(Facts {
        node: node.to_owned(),
        names: Some(examined.names),
        probes: examined.probes,
        ..Facts::of_recording(&recorded.node)
    })
}
