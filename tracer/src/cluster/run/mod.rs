//! A check from start to end: reach the nodes, record while they connect, gather, and clean up whatever happens.

mod crew;
mod interrupt;
mod reach;

use std::time::Duration;

use anyhow::{Result, anyhow};

use self::crew::Crew;
use self::interrupt::Interrupt;
use self::reach::Cluster;
use super::folder::Folder;
use super::plan::{Plan, plan};
use super::progress::Progress;
use super::way::{Ledger, Payloads, ssh};
use super::{Access, Request, block_on};
use crate::diagnose::check::Log;
use crate::prose::counted;
use crate::render;

/// Fills `folder`, and returns the log that it put there.
pub fn check(request: &Request, access: &Access, folder: &Folder) -> Result<Log> {
    let payloads = Payloads::read(&access.agent_binary)?;
    block_on(async {
        let (mut interrupt, ledger, progress) =
            (Interrupt::listen()?, Ledger::default(), Progress::default());
        let mut crew = Crew::new(&progress);
        let checked = async {
            let ready = async {
                let plan = match access.ssh.is_empty() {
                    true => reach::by_pods(request, access, &payloads, &ledger, folder, &mut crew).await?,
                    false => reach::by_ssh(request, access, &payloads, folder, &mut crew).await?,
                };
                crew.trace(&plan.selectors).await.map(|()| plan)
            };
            let Plan { mut log, .. } = interrupt.unless(ready).await??;
            log.started = jiff::Timestamp::now();
            let nodes = counted(crew.tracing() as u64, "node");
            if request.passive {
                let period = humantime::format_duration(request.duration);
                progress.say(&format!("tracing on {nodes} for {period}, or until Ctrl-C"));
                let _ = interrupt.unless(tokio::time::sleep(request.duration)).await;
                let watched = jiff::Timestamp::now().duration_since(log.started).as_secs().unsigned_abs();
                let watched = humantime::format_duration(Duration::from_secs(watched));
                log.notes.insert(0, format!("podpath watched {nodes} for {watched}."));
            } else {
                progress.say(&format!(
                    "tracing on {nodes}, and making {}",
                    counted(log.attempts.len() as u64, "connection")
                ));
                interrupt.unless(crew.connect(&mut log.attempts)).await?;
            }
            interrupt.unless(crew.gather(folder)).await??;
            crew.account(&mut log);
            folder.keep_log(&log).map(|()| log)
        };
        let checked = checked.await;

        // A pod takes its agent along, and over ssh there is no pod.
        let settled = async {
            if !access.ssh.is_empty() {
                crew.close().await;
            }
            Ok(ledger.settle().await?)
        };
        if let Err(error) = interrupt.unless(settled).await.flatten() {
            let remedy = ledger.remedy().await;
            if !remedy.is_empty() {
                progress.say(&format!(
                    "warning: could not remove podpath's pods: {error}\nThey end by themselves. The next check \
                     removes them, as does: {remedy}"
                ));
            }
        }
        checked
    })
}

/// What a check would make or run to reach the nodes.
pub fn dry_run(request: &Request, access: &Access) -> Result<String> {
    if !access.ssh.is_empty() {
        return Ok(access.ssh.iter().map(|host| ssh::line(host) + "\n").collect());
    }
    block_on(async {
        let cluster = Cluster::read(request, access).await?;
        let plan = plan(request, &cluster.inventory, None)?;
        let pods = cluster.pods(request, access, &plan);
        let mut text = String::new();
        for node in &plan.nodes {
            let manifests =
                pods.manifests(node).inspect_err(|why| render::warn(format_args!("{node}: {why}")));
            for manifest in manifests.unwrap_or_default() {
                text += "---\n";
                text += &serde_saphyr::to_string(&manifest)
                    .map_err(|error| anyhow!("cannot write YAML: {error}"))?;
            }
        }
        let (nodes, attempts) = (plan.nodes.len() as u64, plan.log.attempts.len() as u64);
        render::error(format_args!(
            "would trace on {}, and make {}",
            counted(nodes, "node"),
            counted(attempts, "connection")
        ));
        Ok(text)
    })
}
