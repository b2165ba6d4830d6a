//! A scenario's lab while it runs: what its steps act on.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use super::placeholder::Placeholders;
use super::{Plan, needs};
use crate::timeouts::wait_until;
use crate::{Lab, Protocol, Recording, Serve};

/// Marks the error of a step as podpath's, and not the lab's or the kernel's.
#[derive(Debug)]
pub(super) struct TraceFailed;

impl std::fmt::Display for TraceFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the running trace is wrong")
    }
}

type Program = Arc<dyn Fn(&[String]) -> Result<()> + Send + Sync>;

pub struct Stage {
    pub(super) recording: Option<Recording>,
    held: Mutex<Vec<Box<dyn Any + Send>>>,
    /// By node and name.
    programs: Vec<(String, String, Program)>,
    pub lab: Lab,
    pub plan: Plan,
}

impl Stage {
    pub(super) fn new(lab: Lab, plan: Plan) -> Self {
        Self { recording: None, held: Mutex::default(), programs: Vec::new(), lab, plan }
    }

    /// The text with its placeholders filled in.
    pub fn fill(&self, text: &str) -> Result<String> {
        Placeholders { cluster: &self.lab.cluster, plan: &self.plan }.fill(text)
    }

    pub fn run(&self, place: &str, script: &str) -> Result<String> {
        self.lab.at(place)?.run(&self.fill(script)?)
    }

    /// In a scenario over UDP, the TCP echo server is a UDP one.
    pub fn serve(&self, place: &str, serve: Serve, port: u16) -> Result<()> {
        let datagrams = serve == Serve::Tcp && self.plan.protocol == Protocol::Udp;
        self.hold(self.lab.serve(place, if datagrams { Serve::Udp } else { serve }, port)?);
        Ok(())
    }

    /// Keeps a server, a connection or anything else until the scenario ends.
    pub fn hold(&self, thing: impl Any + Send) {
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(thing));
    }

    /// A fix that names this program on this node calls `run` with its arguments, and not the lab's model of it.
    pub fn install(
        &mut self,
        node: &str,
        name: &str,
        run: impl Fn(&[String]) -> Result<()> + Send + Sync + 'static,
    ) {
        self.programs.push((node.into(), name.into(), Arc::new(run)));
    }

    pub(super) fn installed(&self, node: &str, name: &str) -> Option<&Program> {
        self.programs.iter().find(|(on, called, _)| on == node && called == name).map(|(.., program)| program)
    }

    /// Takes back the last thing of this type that is held.
    pub fn take<T: Any>(&self) -> Option<T> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let position = held.iter().rposition(|thing| thing.is::<T>())?;
        held.remove(position).downcast().ok().map(|thing| *thing)
    }

    /// Waits until one of the running traces has printed this text.
    pub fn wait_for_live_verdict(&self, text: &str) -> Result<()> {
        let (Some(recording), text) = (&self.recording, self.fill(text)?) else { return Ok(()) };
        wait_until(&format!("a running trace to print `{text}`"), || {
            let printed: Result<String> = recording.traces.iter().map(|trace| trace.stdout()).collect();
            Ok(printed?.contains(&text))
        })
        .context(TraceFailed)
    }

    /// Waits until a running trace has written this text to its recording, as part of a snapshot.
    pub fn wait_until_recorded(&self, text: &str) -> Result<()> {
        let (Some(recording), text) = (&self.recording, self.fill(text)?) else { return Ok(()) };
        wait_until(&format!("a running trace to record `{text}`"), || Ok(recording.so_far()?.contains(&text)))
            .context(TraceFailed)
    }

    /// Ends one node's trace before the others.
    pub fn end_trace(&mut self, node: &str) -> Result<()> {
        let Some(Recording { traces, files, .. }) = &mut self.recording else { return Ok(()) };
        let position = files.iter().position(|file| file.file_stem().is_some_and(|stem| stem == node));
        let trace = &mut traces[position.with_context(|| format!("no trace runs on {node}"))?];
        trace.close_stdin();
        trace.wait_for_exit().context(TraceFailed)
    }

    /// Sets a sysctl of the whole machine until the scenario ends. Only a disposable VM allows that.
    pub fn machine_sysctl(&self, name: &str, value: &str) -> Result<()> {
        ensure!(needs::disposable(), "{name} applies to the whole machine, so the lab does not set it");
        let path = Path::new("/proc/sys").join(name.replace('.', "/"));
        let before = std::fs::read_to_string(&path).with_context(|| format!("cannot read {name}"))?;
        std::fs::write(&path, value).with_context(|| format!("cannot set {name}={value}"))?;
        self.hold(Restore(path, before));
        Ok(())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // Last first, so that a sysctl that was set twice gets its first value back.
        let held = self.held.get_mut().unwrap_or_else(PoisonError::into_inner);
        held.drain(..).rev().for_each(drop);
    }
}

struct Restore(PathBuf, String);

impl Drop for Restore {
    fn drop(&mut self) {
        std::fs::write(&self.0, &self.1).ok();
    }
}
