//! The agents of one check. Each step goes to all of them; one that fails is left out, and the rest continue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::cluster::folder::Folder;
use crate::cluster::progress::Progress;
use crate::cluster::protocol::ConnectRequest;
use crate::cluster::transport::AgentClient;
use podpath_analysis::diagnose::check::{Attempt, ClientResult, ConnectOutcome, Log, MissingRecording};
use podpath_analysis::prose::list;
use podpath_recording::Reader;

/// How many nodes are worked on at once.
const MAX_PARALLEL: usize = 16;
/// The last packets are still in flight when the clients are done.
const DRAIN_TIME: Duration = Duration::from_millis(300);

/// The results are in no order.
pub async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> T) -> Vec<T> {
    stream::iter(items).map(|item| work(item)).buffer_unordered(MAX_PARALLEL).collect().await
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

    pub async fn connect(&self, attempts: &mut [Attempt]) {
        let mut by_node: BTreeMap<String, Vec<&mut Attempt>> = BTreeMap::new();
        for attempt in attempts {
            by_node.entry(attempt.client.node.clone()).or_default().push(attempt);
        }
        let connect = async |(node, attempts): (String, Vec<&mut Attempt>)| {
            let Some(agent) = self.running.get(&node) else { return };
            let requests = attempts.iter().map(|it| ConnectRequest {
                from: it.client.addresses.clone(),
                destination: it.destination.clone(),
            });
            let seen = agent.connect(requests.collect()).await.unwrap_or_else(|error| {
                vec![
                    ClientResult::only(ConnectOutcome::NotTried(format!(
                        "podpath lost its connection to {node}: {error:#}"
                    )));
                    attempts.len()
                ]
            });
            attempts.into_iter().zip(seen).for_each(|(attempt, seen)| attempt.seen = seen);
        };
        each(by_node, connect).await;
        tokio::time::sleep(DRAIN_TIME).await;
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
