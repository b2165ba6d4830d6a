//! Ends a trace at a signal or `--duration`. It has a thread of its own, because the main one may be stuck: in a
//! write that nobody reads, or behind a rule tool that hangs.

use std::future::pending;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use futures::future::select_all;
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::oneshot;

use super::own_status;
use crate::render;
use podpath_capture::Clock;
use podpath_capture::probes::Links;
use podpath_capture::snapshot::Cutoff;

/// How long the last snapshots may wait for the rule tools.
const TIME_FOR_RULES: Duration = Duration::from_secs(3);
/// After this the process ends as soon as its main thread has not run for [`TIME_STUCK`].
const TIME_TO_FINISH: Duration = Duration::from_millis(3800);
const TIME_STUCK: Duration = Duration::from_millis(700);
const TIME_FOR_MESSAGE: Duration = Duration::from_millis(100);

pub struct Watchdog {
    pub links: Links,
    pub cutoff: Cutoff,
    start_duration: Option<oneshot::Sender<()>>,
    why: oneshot::Receiver<&'static str>,
}

impl Watchdog {
    /// From here on a signal ends the trace, and not the process.
    pub fn start(duration: Option<Duration>, clock: Clock) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.context("cannot set up timers and signals")?;
        let mut signals = {
            let _entered = runtime.enter();
            listen().context("cannot handle signals")?
        };
        let ((start_duration, started), (tell, why)) = (oneshot::channel(), oneshot::channel());
        let (links, cutoff) = (Links::default(), Cutoff::default());
        let watchdog =
            Self { links: links.clone(), cutoff: cutoff.clone(), start_duration: Some(start_duration), why };
        let wait = async move {
            let signals =
                signals.iter_mut().map(|(name, signal)| Box::pin(async { (signal.recv().await, *name).1 }));
            let elapsed = async {
                match (started.await, duration) {
                    (Ok(()), Some(duration)) => tokio::time::sleep(duration).await,
                    _ => pending().await,
                }
            };
            tokio::select! {
                (name, ..) = select_all(signals) => name,
                () = elapsed => "--duration",
            }
        };
        let watch = move || {
            let why = runtime.block_on(wait);
            cutoff.set_after(TIME_FOR_RULES);
            let _ = tell.send(why);
            links.detach(clock);
            exit_if_stuck(why);
        };
        let thread = thread::Builder::new().name("watchdog".into()).spawn(watch);
        thread.context("cannot start a thread; check `ulimit -u`").map(|_| watchdog)
    }

    pub fn start_duration(&mut self) {
        self.start_duration.take().map(|start| start.send(()));
    }

    /// Says what ended the trace.
    pub async fn wait(&mut self) -> &'static str {
        (&mut self.why).await.unwrap_or("an error")
    }
}

fn listen() -> io::Result<Vec<(&'static str, unix::Signal)>> {
    // Passing `ulimit -f` is then an error of the write, like a full disk.
    drop(unix::signal(SignalKind::from_raw(libc::SIGXFSZ)));
    let mut wanted = vec![Signal::SIGINT, Signal::SIGTERM];
    // `nohup` asks for the trace to outlive its terminal.
    wanted.extend(Some(Signal::SIGHUP).filter(|&signal| !is_ignored(signal)));
    let listen = |signal: Signal| Ok((signal.as_str(), unix::signal(SignalKind::from_raw(signal as i32))?));
    wanted.into_iter().map(listen).collect()
}

fn is_ignored(signal: Signal) -> bool {
    let mask = own_status("SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}

/// A main thread that still works, or whose reader is only slow, is left to finish.
fn exit_if_stuck(why: &'static str) {
    let sleeps_so_far = || {
        let is_asleep = own_status("State:")?.starts_with(['S', 'D']);
        own_status("voluntary_ctxt_switches:").filter(|_| is_asleep)
    };
    thread::sleep(TIME_TO_FINISH);
    loop {
        let before = sleeps_so_far();
        thread::sleep(TIME_STUCK);
        if before.is_some() && sleeps_so_far() == before {
            break;
        }
    }
    // Standard error may be stalled too.
    let _ = thread::Builder::new().spawn(move || {
        render::error(format_args!(
            "ended by {why} while its output was not being read, so the verdicts and the recording may be cut \
             short. To page the verdicts, write a recording with -w and run `podpath report` on it"
        ));
    });
    thread::sleep(TIME_FOR_MESSAGE);
    // SAFETY: it ends the process at once. `exit` would flush standard output, and wait for the same reader.
    unsafe { libc::_exit(crate::EXIT_ERROR.into()) }
}
