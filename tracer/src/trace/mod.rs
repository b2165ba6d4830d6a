//! A trace from start to end: it attaches the probes, reads their ring, and hands each record on.

mod filter;
mod memory;
mod output;
mod sink;
mod stop;
mod verdicts;
mod watchdog;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::{MissedTickBehavior, interval};

pub use self::output::Destination;
use self::sink::{Conclusion, Sink};
use self::stop::StopConditions;
pub use self::stop::Until;
use self::verdicts::OpenVerdicts;
use self::watchdog::Watchdog;
use crate::render::{self, Format};
use crate::selectors::Selectors;
use podpath_analysis::diagnose::WantedSnapshots;
use podpath_capture::probes::{Kernel, Links, Probes, kernel_release};
use podpath_capture::scheduler::{Baseline, SnapshotScheduler, Urgency};
use podpath_capture::snapshot::LocalNode;
use podpath_capture::{Clock, heap};
use podpath_recording::{Budget, End, Firewall, Header, Record, Section, Snapshot, Time};

/// How often the ring is read when little is in it, and the file flushed.
const TICK: Duration = Duration::from_millis(100);
const RULES_NOT_READ: &str = "The trace ended before this node's rules were read, so a verdict may not name its rule. Trace for longer.";

#[derive(Default)]
pub struct TraceOptions {
    pub selectors: Selectors,
    /// Where `render.objects` are from.
    pub object_files: Vec<PathBuf>,
    pub node_name: Option<String>,
    pub hooks: bool,
    /// How long after the start the probes wait for the rules, so that counters have a value from before any packet.
    pub wait_for_rules: Duration,
    pub until: Until,
    pub destination: Option<Destination>,
    pub failures_only: bool,
    pub stop_on_fault: bool,
    /// Absent where standard output takes the recording.
    pub format: Option<Format>,
    pub render: render::Options,
}

pub fn run(trace_options: TraceOptions) -> Result<Conclusion> {
    run_with(trace_options, verdicts::on_stdout)
}

/// Writes the recording, and prints no verdicts.
pub fn record(trace_options: TraceOptions) -> Result<()> {
    run_with(trace_options, |_| Ok(None)).map(drop)
}

fn run_with(trace_options: TraceOptions, open_verdicts: OpenVerdicts) -> Result<Conclusion> {
    trace_options.selectors.check()?;
    trace_options.until.check()?;
    trace_options
        .destination
        .iter()
        .try_for_each(|to| to.check(trace_options.format == Some(Format::Pcapng)))?;
    Kernel::check_privileges()?;
    heap::keep_compact();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot set up timers and signals")?.block_on(async {
        let clock = Clock::start();
        let mut watchdog = Watchdog::start(trace_options.until.duration, clock)?;
        let mut stop = StopConditions::new(trace_options.until.clone());
        let mut trace = Trace::start(&trace_options, open_verdicts, clock, &mut watchdog)?;
        let why = trace.run(&mut stop, &mut watchdog).await;
        let finished = trace.finish(why.as_deref().unwrap_or("an error"));
        stop.stop_command().await;
        why.and(finished)
    })
}

struct Trace {
    clock: Clock,
    probes: Probes,
    scheduler: SnapshotScheduler,
    sink: Sink,
    links: Links,
    ready: Time,
    /// The node's first snapshot with rules is still to come.
    awaits_rules: bool,
}

impl Trace {
    fn start(
        trace_options: &TraceOptions,
        open_verdicts: OpenVerdicts,
        clock: Clock,
        watchdog: &mut Watchdog,
    ) -> Result<Self> {
        let began = Instant::now();
        let node = LocalNode::open()?.with_cutoff(watchdog.cutoff.clone());
        let links = watchdog.links.clone();
        let netns = node.netns();
        let (filter, warning) =
            filter::on_node(&trace_options.selectors, &node, &trace_options.render.objects)?;
        let (attached, baseline_result) = thread::scope(|scope| {
            let baseline_result = scope.spawn(|| {
                let name = trace_options.node_name.clone().unwrap_or_else(|| node.name());
                Baseline::begin(node, clock, &filter).map(|baseline| (name, baseline))
            });
            let attached = Kernel::examine()
                .and_then(|kernel| Probes::attach(kernel, &filter, netns, trace_options.hooks, &links));
            (attached, baseline_result.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let ((probes, scope), (node, baseline)) = (attached?, baseline_result?);
        let (scheduler, snapshots) =
            SnapshotScheduler::start(baseline, scope, began + trace_options.wait_for_rules)?;
        let header = Header {
            id: random_id(clock),
            podpath: env!("CARGO_PKG_VERSION").into(),
            node,
            kernel: kernel_release(),
            started: clock.started,
            ready: clock.now(),
            filter,
            budget: Budget { burst: podpath_common::BURST, refill_ms: podpath_common::REFILL_MS },
            features: probes.features,
            failures_only: trace_options.failures_only,
            limits: probes.limits.clone(),
        };
        watchdog.start_duration();
        let awaits_rules = snapshots.first().is_some_and(Snapshot::awaits_rules);
        let mut gaps: Vec<String> = snapshots.iter().take(1).flat_map(|own| own.gaps.clone()).collect();
        gaps.extend(snapshots.first().filter(|_| !awaits_rules).into_iter().flat_map(unread_rules));
        let sink = Sink::open(trace_options, open_verdicts, &header, snapshots)?;
        header.limits.iter().chain(&gaps).map(String::as_str).chain(warning).for_each(render::warn);
        let (what, until) = (filter::describe(&header.filter), trace_options.until.describe());
        render::error(format_args!("tracing {what} on {}, {until}", header.node));
        heap::release_free_pages();
        Ok(Self { clock, probes, scheduler, sink, links, ready: header.ready, awaits_rules })
    }

    /// Says what ended the trace.
    async fn run(&mut self, stop: &mut StopConditions, watchdog: &mut Watchdog) -> Result<String> {
        let wakeup = self.probes.wakeup().context("cannot wait for the probes' ring")?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        stop.start_command()?;
        let mut ended = std::pin::pin!(stop.wait());
        loop {
            tokio::select! {
                biased;
                why = watchdog.wait() => return Ok(why.into()),
                why = &mut ended => return Ok(why),
                _ = ticks.tick() => self.tick(),
                Ok(mut ready) = wakeup.readable() => {
                    ready.clear_ready();
                    self.read(self.clock.now());
                }
            }
            if let Some(why) = self.sink.why_to_stop() {
                return Ok(why.into());
            }
        }
    }

    fn tick(&mut self) {
        let time = self.clock.now();
        self.read(time);
        // A packet's absence says nothing once the probes are gone.
        if self.links.detached_at().is_none_or(|end| time <= end) {
            self.sink.push(Record::Tick { time });
        }
        let WantedSnapshots { routine, urgent } = self.sink.flush();
        urgent.into_iter().for_each(|netns| self.scheduler.request(netns, Urgency::Urgent));
        routine.into_iter().for_each(|netns| self.scheduler.request(netns, Urgency::Routine));
    }

    fn read(&mut self, until: Time) {
        while let Some(snapshot) = self.scheduler.next_snapshot() {
            let is_large = snapshot.is_full_of_node();
            if is_large && std::mem::take(&mut self.awaits_rules) {
                unread_rules(&snapshot).for_each(render::warn);
            }
            self.sink.push(Record::Snapshot(Arc::new(snapshot)));
            if is_large {
                heap::release_free_pages();
            }
        }
        self.probes.drain(self.clock, until, |record| {
            if let Record::Event(event) = &record {
                // The probes go one at a time, and what the last of them see would be a trail with holes.
                if self.links.detached_at().is_some_and(|end| event.time > end) {
                    return;
                }
                self.scheduler.saw_packet(event.netns);
            }
            self.sink.push(record);
        });
    }

    fn finish(mut self, why: &str) -> Result<Conclusion> {
        let time = self.links.detach(self.clock).max(self.ready);
        self.read(Time(u64::MAX));
        let Self { scheduler, mut sink, probes, mut awaits_rules, .. } = self;
        drop(probes);
        let (mut lacks_rules, had_rules) = (false, !awaits_rules);
        for snapshot in scheduler.finish() {
            lacks_rules |= snapshot.has(Section::Counters) && !snapshot.has(Section::Firewall);
            if snapshot.is_full_of_node() && std::mem::take(&mut awaits_rules) {
                unread_rules(&snapshot).for_each(render::warn);
            }
            sink.push(Record::Snapshot(Arc::new(snapshot)));
        }
        if awaits_rules {
            render::warn(RULES_NOT_READ);
        } else if lacks_rules && had_rules {
            render::warn(
                "The rule tools were too slow for a last snapshot, so a verdict may not name its rule.",
            );
        }
        sink.finish(End { time, why: why.into() })
    }
}

/// A sentence for each backend that the node's first reading of rules lacks.
fn unread_rules(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    snapshot.firewall.iter().flat_map(|firewall| &firewall.unread).map(|(_, why)| {
        match why.ends_with(Firewall::CUT_OFF) {
            true => RULES_NOT_READ.to_owned(),
            false => format!(
                "Some rules can't be read, so podpath may not be able to name the rule behind a drop: {why}."
            ),
        }
    })
}

/// A field of the process's status, which for a thread's fields is the main thread's.
fn own_status(field: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

fn random_id(clock: Clock) -> String {
    let uuid = std::fs::read_to_string("/proc/sys/kernel/random/uuid");
    uuid.map_or_else(|_| format!("{}-{}", clock.started, std::process::id()), |uuid| uuid.trim().to_owned())
}
