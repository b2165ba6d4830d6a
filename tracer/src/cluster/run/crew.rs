//! The agents of one check. Each step goes to all of them; one that fails drops out, and the rest go on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::cluster::folder::Folder;
use crate::cluster::progress::Progress;
use crate::cluster::protocol::Errand;
use crate::cluster::way::Remote;
use crate::diagnose::check::{Absence, Attempt, Ending, Log, Seen};
use crate::prose::list;
use crate::recording::Reader;

/// How many nodes are worked on at once.
const AT_ONCE: usize = 16;
/// The last packets are still on their way when the clients are done.
const LINGER: Duration = Duration::from_millis(300);

/// The results are in no order.
pub async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> T) -> Vec<T> {
    stream::iter(items).map(|item| work(item)).buffer_unordered(AT_ONCE).collect().await
}

pub struct Crew<'a> {
    pub progress: &'a Progress,
    members: BTreeMap<String, Remote>,
    tracing: BTreeSet<String>,
    /// Why a node was not recorded, or not to the end.
    absences: BTreeMap<String, String>,
}

impl<'a> Crew<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        Self { progress, members: BTreeMap::new(), tracing: BTreeSet::new(), absences: BTreeMap::new() }
    }

    pub fn enlist(&mut self, node: &str, opened: Result<Remote>) {
        match opened {
            Ok(remote) => drop(self.members.insert(node.to_owned(), remote)),
            Err(error) => self.excuse(node.to_owned(), &error),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &Remote)> {
        self.members.iter().map(|(node, remote)| (node.as_str(), remote))
    }

    pub fn tracing(&self) -> usize {
        self.tracing.len()
    }

    /// Fails if podpath runs on no node, and it was tried on some.
    pub fn ensure_any(&self) -> Result<()> {
        if !self.members.is_empty() || self.absences.is_empty() {
            return Ok(());
        }
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        self.absences.iter().for_each(|(node, why)| by_reason.entry(why).or_default().push(node));
        let lines: String =
            by_reason.iter().take(8).map(|(why, nodes)| format!("\n{}: {why}", list(nodes, 3))).collect();
        bail!("could not run on any node{lines}")
    }

    /// A node that cannot trace still makes its connections.
    pub async fn trace(&mut self, selectors: &[String]) -> Result<()> {
        self.ensure_any()?;
        // No selector would mean the default ones.
        let members = self.members().filter(|_| !selectors.is_empty());
        let trace = async |(node, remote): (&str, &Remote)| {
            let traced = remote.trace(node, selectors).await;
            (node.to_owned(), traced.inspect(|()| self.progress.node(node, "tracing")))
        };
        for (node, traced) in each(members, trace).await {
            match traced {
                Ok(()) => drop(self.tracing.insert(node)),
                Err(error) => self.excuse(node, &error),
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
            let Some(remote) = self.members.get(&node) else { return };
            let errands =
                attempts.iter().map(|it| Errand { from: it.client.addresses.clone(), aim: it.aim.clone() });
            let seen = remote.connect(errands.collect()).await.unwrap_or_else(|error| {
                vec![Seen::only(Ending::NotTried(format!("podpath lost {node}: {error:#}"))); attempts.len()]
            });
            attempts.into_iter().zip(seen).for_each(|(attempt, seen)| attempt.seen = seen);
        };
        each(by_node, connect).await;
        tokio::time::sleep(LINGER).await;
    }

    /// Stops all the traces at once, so that none sees packets which the others were too early for.
    pub async fn gather(&mut self, folder: &Folder) -> Result<()> {
        let tracing = self.members().filter(|(node, _)| self.tracing.contains(*node));
        let stopped = join_all(tracing.map(async |(node, remote)| (node, remote, remote.stop().await))).await;
        let fetch = async |(node, remote, stopped): (&str, &Remote, Result<(usize, Option<String>)>)| {
            let fetched = async {
                let (size, early) = stopped?;
                let recording = remote.fetch(size).await?;
                Reader::new(recording.as_slice())?.try_for_each(|record| record.map(drop))?;
                anyhow::Ok((recording, early))
            };
            let trouble = match fetched.await {
                Ok((recording, early)) => {
                    folder.keep_recording(node, &recording)?;
                    early.map(|why| format!("its recording ended early: {why}"))
                }
                Err(error) => Some(format!("its recording was lost: {error:#}")),
            };
            self.progress.done(node);
            anyhow::Ok(trouble.map(|why| (node.to_owned(), why)))
        };
        let troubles = each(stopped, fetch).await.into_iter().collect::<Result<Vec<_>>>()?;
        self.absences.extend(troubles.into_iter().flatten());
        Ok(())
    }

    pub fn account(&self, log: &mut Log) {
        let absences =
            self.absences.iter().map(|(node, why)| Absence { node: node.clone(), why: why.clone() });
        log.absences.extend(absences);
    }

    pub async fn close(&self) {
        join_all(self.members.values().map(Remote::close)).await;
    }

    fn excuse(&mut self, node: String, error: &anyhow::Error) {
        self.progress.node(&node, "not recorded");
        self.absences.insert(node, format!("{error:#}"));
    }
}
