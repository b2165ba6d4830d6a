//! A check from start to end: reach the nodes, record while they connect, collect the recordings, and clean up whatever happens.

mod agents;
mod connections;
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
use super::plan::plan;
use super::progress::Progress;
use super::transport::{AgentBinaries, Cleanup, ssh};
use super::{Access, Request, block_on};
use crate::render;
use podpath_analysis::diagnose::check::Log;
use podpath_analysis::prose::counted;

/// Fills `folder`, and returns the log that it put there.
pub fn check(request: &Request, access: &Access, folder: &Folder) -> Result<Log> {
    request.validate()?;
    let binaries = AgentBinaries::find(access)?;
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
            let mut plan = interrupt.unless(ready).await??;
            plan.log.started = jiff::Timestamp::now();
            let nodes = counted(agents.tracing() as u64, "node");
            progress.say(&match request.watch().map(humantime::format_duration) {
                Some(period) => format!("tracing on {nodes} for {period}, or until Ctrl-C"),
                None => {
                    let count = plan.log.attempts.len() as u64 * u64::from(request.count);
                    format!("tracing on {nodes}, and making {}", counted(count, "connection"))
                }
            });
            let end_of_watch = tokio::time::sleep(request.watch().unwrap_or_default());
            interrupt.unless(connections::make(&agents, &mut plan, request)).await?;
            let mut log = plan.log;
            if request.watch().is_some() {
                let _ = interrupt.unless(end_of_watch).await;
                let watched = jiff::Timestamp::now().duration_since(log.started).as_secs().unsigned_abs();
                let watched = humantime::format_duration(Duration::from_secs(watched));
                log.notes.insert(0, format!("podpath watched {nodes} for {watched}."));
            }
            if plan.runs_doctor {
                log.examined = interrupt.unless(agents.names()).await?;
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
        agents.progress.warn(&format!(
            "could not delete podpath's pods: {error}\nThey exit by themselves. The next check \
                 deletes them, or run: {manual_command}"
        ));
    }
}

/// What a check would create or run to reach the nodes.
pub fn dry_run(request: &Request, access: &Access) -> Result<String> {
    request.validate()?;
    if !access.ssh.is_empty() {
        return Ok(access.ssh.iter().map(|host| format!("{}\n", ssh::command_line(host))).collect());
    }
    block_on(async {
        let cluster = Cluster::read(request.target.as_ref(), access).await?;
        let plan = plan(request, &cluster.view, None)?;
        let pods = setup::pod_transport(
            &cluster.api,
            &cluster.view.objects,
            access,
            plan.nodes.len(),
            request.extra_time(),
        );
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
        let (nodes, attempts) =
            (plan.nodes.len() as u64, plan.log.attempts.len() as u64 * u64::from(request.count));
        let more = if plan.lookups.is_empty() {
            ""
        } else {
            ", and more once the clients' resolvers have been asked"
        };
        render::error(format_args!(
            "would trace on {}, and make {}{more}",
            counted(nodes, "node"),
            counted(attempts, "connection")
        ));
        Ok(text)
    })
}
