//! A trace from start to end: it attaches the probes, reads their ring, and hands each record on.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{MissedTickBehavior, interval};

use super::ending::{Ending, Until};
use super::output::Destination;
use super::probes::{Kernel, Probes, kernel_release};
use super::selectors::{Selectors, in_words};
use super::sink::{Conclusion, Sink};
use super::snapshot::Node;
use super::survey::{Baseline, Survey};
use super::{Clock, heap, logger};
use crate::recording::{Budget, End, Header, Record, Snapshot, Time};
use crate::render::{self, Format};

/// How often the ring is read when little is in it, and the file flushed.
const TICK: Duration = Duration::from_millis(100);

pub struct Plan {
    pub selectors: Selectors,
    pub node_name: Option<String>,
    pub hooks: bool,
    pub until: Until,
    pub destination: Option<Destination>,
    pub failures_only: bool,
    pub stop_on_fault: bool,
    /// Absent where standard output takes the recording.
    pub format: Option<Format>,
    pub render: render::Options,
}

pub fn trace(plan: Plan) -> Result<Conclusion> {
    logger::install();
    plan.selectors.check()?;
    plan.until.check()?;
    plan.destination.iter().try_for_each(|to| to.check(plan.format == Some(Format::Pcapng)))?;
    Kernel::check_privileges()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot set up timers and signals")?.block_on(async {
        let mut ending = Ending::listen(plan.until.clone())?;
        let mut trace = Trace::start(&plan)?;
        let why = trace.run(&mut ending).await;
        let finished = trace.finish(why.as_deref().unwrap_or("an error"));
        ending.stop_command().await;
        why.and(finished)
    })
}

struct Trace {
    clock: Clock,
    probes: Probes,
    survey: Survey,
    sink: Sink,
    ended: Option<Time>,
}

impl Trace {
    fn start(plan: &Plan) -> Result<Self> {
        let clock = Clock::start();
        let node = Node::open()?;
        let netns = node.netns();
        let (filter, warning) = plan.selectors.filter(&node);
        let (attached, surveyed) = thread::scope(|scope| {
            let surveyed = scope.spawn(|| {
                let name = plan.node_name.clone().unwrap_or_else(|| node.name());
                Baseline::take(node, clock, &filter).map(|baseline| (name, baseline))
            });
            let attached =
                Kernel::examine().and_then(|kernel| Probes::attach(kernel, &filter, netns, plan.hooks));
            (attached, surveyed.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let ((probes, scope), (node, baseline)) = (attached?, surveyed?);
        let (survey, snapshots) = Survey::start(baseline, scope)?;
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
            failures_only: plan.failures_only,
            limits: probes.limits.clone(),
        };
        let gaps = snapshots.first().map(gaps).unwrap_or_default();
        let sink = Sink::open(plan, &header, snapshots)?;
        header.limits.iter().chain(&gaps).map(String::as_str).chain(warning).for_each(render::warn);
        let (what, until) = (in_words(&header.filter), plan.until.in_words());
        render::error(format_args!("tracing {what} on {}, {until}", header.node));
        heap::release_free_pages();
        Ok(Self { clock, probes, survey, sink, ended: None })
    }

    /// Says what ended the trace.
    async fn run(&mut self, ending: &mut Ending) -> Result<String> {
        let doorbell = self.probes.doorbell().context("cannot wait for the probes' ring")?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ending.start_command()?;
        let mut ended = std::pin::pin!(ending.wait());
        loop {
            tokio::select! {
                biased;
                why = &mut ended => return Ok(why),
                _ = ticks.tick() => self.tick(),
                Ok(mut rung) = doorbell.readable() => {
                    rung.clear_ready();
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
        self.sink.push(Record::Tick { time });
        self.sink.flush().into_iter().for_each(|netns| self.survey.want(netns));
    }

    fn read(&mut self, until: Time) {
        while let Some(snapshot) = self.survey.next_taken() {
            let is_large = snapshot.host_device.is_none() && snapshot.firewall.is_some();
            self.sink.push(Record::Snapshot(Arc::new(snapshot)));
            if is_large {
                heap::release_free_pages();
            }
        }
        self.probes.drain(self.clock, until, |record| {
            if let Record::Event(event) = &record {
                // The probes go one at a time, and what the last of them see would be a trail with holes.
                if self.ended.is_some_and(|end| event.time > end) {
                    return;
                }
                self.survey.notice(event.netns);
            }
            self.sink.push(record);
        });
    }

    fn finish(mut self, why: &str) -> Result<Conclusion> {
        let time = self.clock.now();
        self.ended = Some(time);
        self.probes.detach();
        self.read(Time(u64::MAX));
        let Self { survey, mut sink, probes, .. } = self;
        drop(probes);
        survey.finish().for_each(|snapshot| sink.push(Record::Snapshot(Arc::new(snapshot))));
        sink.finish(End { time, why: why.into() })
    }
}

fn gaps(snapshot: &Snapshot) -> Vec<String> {
    let unread = snapshot.firewall.iter().flat_map(|firewall| &firewall.unread);
    let unread = unread
        .map(|(_, why)| format!("Some rules can't be read, so a drop may not get its rule named: {why}."));
    snapshot.gaps.iter().cloned().chain(unread).collect()
}

fn random_id(clock: Clock) -> String {
    let uuid = std::fs::read_to_string("/proc/sys/kernel/random/uuid");
    uuid.map_or_else(|_| format!("{}-{}", clock.started, std::process::id()), |uuid| uuid.trim().to_owned())
}
