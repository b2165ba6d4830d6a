//! A check from start to end: reach the nodes, record while they connect, collect the recordings, and clean up whatever happens.

mod agents;
mod interrupt;
mod setup;
mod survey;

use std::time::Duration;

use anyhow::{Result, anyhow};

use self::agents::Agents;
use self::interrupt::Interrupt;
use self::setup::Cluster;
pub use self::survey::survey;
use super::folder::Folder;
use super::plan::{CheckPlan, plan};
use super::progress::Progress;
use super::transport::{AgentBinaries, Cleanup, ssh};
use super::{Access, Request, block_on};
use crate::render;
use podpath_analysis::diagnose::check::Log;
use podpath_analysis::prose::counted;

/// Fills `folder`, and returns the log that it put there.
pub fn check(request: &Request, access: &Access, folder: &Folder) -> Result<Log> {
    let binaries = AgentBinaries::read(&access.agent_binary)?;
    block_on(async {
        let (mut interrupt, cleanup, progress) =
            (Interrupt::listen()?, Cleanup::default(), Progress::default());
        let mut agents = Agents::new(&progress);
        let checked = async {
            let ready = async {
                let plan = match access.ssh.is_empty() {
                    true => {
                        setup::with_pods(request, access, &binaries, &cleanup, folder, &mut agents).await?
                    }
                    false => setup::with_ssh(request, access, &binaries, folder, &mut agents).await?,
                };
                agents.trace(&plan.selectors).await.map(|()| plan)
            };
            let CheckPlan { mut log, .. } = interrupt.unless(ready).await??;
            log.started = jiff::Timestamp::now();
            let nodes = counted(agents.tracing() as u64, "node");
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
                interrupt.unless(agents.connect(&mut log.attempts)).await?;
            }
            interrupt.unless(agents.collect_recordings(folder)).await??;
            agents.log_failures(&mut log);
            folder.save_log(&log).map(|()| log)
        };
        let checked = checked.await;

        clean_up(access, &agents, &cleanup, &mut interrupt).await;
        checked
    })
}

async fn clean_up(access: &Access, agents: &Agents<'_>, cleanup: &Cleanup, interrupt: &mut Interrupt) {
    // Deleting a pod ends its agent. Over ssh there is no pod.
    let cleaned = async {
        if !access.ssh.is_empty() {
            agents.close().await;
        }
        Ok(cleanup.delete_all().await?)
    };
    if let Err(error) = interrupt.unless(cleaned).await.flatten()
        && let Some(manual_command) = cleanup.manual_command().await
    {
        agents.progress.say(&format!(
            "warning: could not delete podpath's pods: {error}\nThey exit by themselves. The next check \
                 deletes them, or run: {manual_command}"
        ));
    }
}

/// What a check would create or run to reach the nodes.
pub fn dry_run(request: &Request, access: &Access) -> Result<String> {
    if !access.ssh.is_empty() {
        return Ok(access.ssh.iter().map(|host| format!("{}\n", ssh::command_line(host))).collect());
    }
    block_on(async {
        let cluster = Cluster::read(&request.target, access).await?;
        let plan = plan(request, &cluster.view, None)?;
        let pods = cluster.pods(access, plan.nodes.len(), request.watch());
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
