//! The agents of one check. Each step goes to all of them; one that fails is left out, and the rest continue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::cluster::connect::resolver::{self, Resolution};
use crate::cluster::folder::Folder;
use crate::cluster::progress::Progress;
use crate::cluster::protocol::Lookup;
use crate::cluster::transport::AgentClient;
use podpath_analysis::diagnose::check::{Log, MissingRecording};
use podpath_analysis::prose::list;
use podpath_recording::{Names, Reader};

/// How many nodes are worked on at once.
const MAX_PARALLEL: usize = 16;

/// The results are in no order.
pub async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> T) -> Vec<T> {
    stream::iter(items).map(|item| work(item)).buffer_unordered(MAX_PARALLEL).collect().await
}

async fn resolve_here(lookups: Vec<Lookup>, timeout: Duration) -> Result<Vec<Result<Resolution, String>>> {
    let resolve = |lookup: Lookup| Ok(Resolution::of_this_machine(&lookup.name.unwrap_or_default()));
    let resolved = tokio::task::spawn_blocking(move || lookups.into_iter().map(resolve).collect());
    Ok(tokio::time::timeout(resolver::max_duration(timeout), resolved)
        .await
        .context("this machine's resolver hangs")??)
}

pub struct Agents<'a> {
    pub progress: &'a Progress,
    running: BTreeMap<String, AgentClient>,
    tracing: BTreeSet<String>,
    /// Why a node was not recorded, or not to the end.
    failures: BTreeMap<String, String>,
}

impl<'a> Agents<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        Self { progress, running: BTreeMap::new(), tracing: BTreeSet::new(), failures: BTreeMap::new() }
    }

    pub fn add(&mut self, node: &str, opened: Result<AgentClient>) {
        match opened {
            Ok(agent) => drop(self.running.insert(node.to_owned(), agent)),
            Err(error) => self.record_failure(node.to_owned(), &error),
        }
    }

    pub fn running(&self) -> impl Iterator<Item = (&str, &AgentClient)> {
        self.running.iter().map(|(node, agent)| (node.as_str(), agent))
    }

    pub fn tracing(&self) -> usize {
        self.tracing.len()
    }

    /// Fails if podpath runs on no node, and it was tried on some.
    pub fn ensure_any(&self) -> Result<()> {
        if !self.running.is_empty() || self.failures.is_empty() {
            return Ok(());
        }
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        self.failures.iter().for_each(|(node, why)| by_reason.entry(why).or_default().push(node));
        let lines: String =
            by_reason.iter().take(8).map(|(why, nodes)| format!("\n{}: {why}", list(nodes, 3))).collect();
        bail!("could not run on any node{lines}")
    }

    /// A node that cannot trace still makes its connections.
    pub async fn trace(&mut self, selectors: &[String]) -> Result<()> {
        self.ensure_any()?;
        // No selector would mean the default ones.
        let running = self.running().filter(|_| !selectors.is_empty());
        let trace = async |(node, agent): (&str, &AgentClient)| {
            let traced = agent.trace(node, selectors).await;
            (node.to_owned(), traced.inspect(|()| self.progress.node(node, "tracing")))
        };
        for (node, traced) in each(running, trace).await {
            match traced {
                Ok(()) => drop(self.tracing.insert(node)),
                Err(error) => self.record_failure(node, &error),
            }
        }
        Ok(())
    }

    pub fn agent(&self, node: &str) -> Option<&AgentClient> {
        self.running.get(node)
    }

    pub fn has_tried(&self, node: &str) -> bool {
        self.running.contains_key(node) || self.failures.contains_key(node)
    }

    /// Has an entry for every lookup.
    pub async fn resolve(
        &self,
        lookups: BTreeSet<Lookup>,
        timeout: Duration,
    ) -> Vec<(Lookup, Result<Resolution, String>)> {
        let mut by_machine: BTreeMap<(bool, String), Vec<Lookup>> = BTreeMap::new();
        for lookup in lookups {
            by_machine
                .entry((lookup.client.is_outside, lookup.client.node.clone()))
                .or_default()
                .push(lookup);
        }
        let resolve = async |((is_outside, node), lookups): ((bool, String), Vec<Lookup>)| {
            let resolved = match self.agent(&node) {
                _ if is_outside => resolve_here(lookups.clone(), timeout).await,
                Some(agent) => agent.resolve(lookups.clone(), timeout).await,
                None => Err(anyhow!("podpath did not run on {node}")),
            };
            let resolved = resolved.unwrap_or_else(|error| vec![Err(format!("{error:#}")); lookups.len()]);
            lookups.into_iter().zip(resolved).collect::<Vec<_>>()
        };
        each(by_machine, resolve).await.into_iter().flatten().collect()
    }

    /// Of the nodes that trace.
    pub async fn names(&self) -> BTreeMap<String, Names> {
        let tracing = self.running().filter(|(node, _)| self.tracing.contains(*node));
        let ask =
            async |(node, agent): (&str, &AgentClient)| Some((node.to_owned(), agent.names().await.ok()?));
        each(tracing, ask).await.into_iter().flatten().collect()
    }

    /// Stops all the traces at once, so that none sees packets which the others were too early for.
    pub async fn collect_recordings(&mut self, folder: &Folder) -> Result<()> {
        let tracing = self.running().filter(|(node, _)| self.tracing.contains(*node));
        let stopped = join_all(tracing.map(async |(node, agent)| (node, agent, agent.stop().await))).await;
        let fetch = async |(node, agent, stopped): (&str, &AgentClient, Result<(usize, Option<String>)>)| {
            let fetched = async {
                let (size, early) = stopped?;
                let recording = agent.fetch(size).await?;
                Reader::new(recording.as_slice())?.try_for_each(|record| record.map(drop))?;
                anyhow::Ok((recording, early))
            };
            let failure = match fetched.await {
                Ok((recording, early)) => {
                    folder.save_recording(node, &recording)?;
                    early.map(|why| format!("its recording ended early: {why}"))
                }
                Err(error) => Some(format!("its recording was lost: {error:#}")),
            };
            self.progress.done(node);
            anyhow::Ok(failure.map(|why| (node.to_owned(), why)))
        };
        let failures = each(stopped, fetch).await.into_iter().collect::<Result<Vec<_>>>()?;
        self.failures.extend(failures.into_iter().flatten());
        Ok(())
    }

    pub fn failures(&self) -> impl Iterator<Item = (String, String)> {
        self.failures.clone().into_iter()
    }

    pub fn log_failures(&self, log: &mut Log) {
        let failures =
            self.failures.iter().map(|(node, why)| MissingRecording { node: node.clone(), why: why.clone() });
        log.absences.extend(failures);
    }

    pub async fn close(&self) {
        join_all(self.running.values().map(AgentClient::close)).await;
    }

    fn record_failure(&mut self, node: String, error: &anyhow::Error) {
        self.progress.node(&node, "not recorded");
        self.failures.insert(node, format!("{error:#}"));
    }
}
