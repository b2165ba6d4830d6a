//! What a report says about its flows as a whole. It is collected as the flows arrive.

use super::timeline::Timeline;
use podpath_analysis::diagnose::{
    Comparison, FlowComparer, FlowReport, LimitMonitor, LimitResult, Limits, Report, Verdict, VerdictKey,
};

#[derive(Default)]
pub struct Overview {
    pub comparisons: Vec<Comparison>,
    pub limits: Vec<LimitResult>,
    pub timeline: Timeline,
}

impl Overview {
    /// For a report that has all its flows.
    pub fn of(report: &Report, limits: Limits) -> Self {
        let mut collector = Collector::new(limits, report.flows.len());
        report.flows.iter().for_each(|flow| collector.add(flow));
        collector.finish(report)
    }

    /// What sets the flows with this verdict apart from the delivered ones.
    pub fn difference(&self, verdict: &Verdict) -> Option<String> {
        let key = VerdictKey::of(verdict);
        self.comparisons.iter().find(|comparison| comparison.verdict == key).map(|it| it.summary.clone())
    }

    pub fn exceeded(&self) -> impl Iterator<Item = &LimitResult> {
        self.limits.iter().filter(|result| result.exceeded)
    }
}

pub struct Collector {
    comparer: FlowComparer,
    monitor: LimitMonitor,
    timeline: Timeline,
}

impl Collector {
    /// `max_compared` bounds the memory for delivered flows.
    pub fn new(limits: Limits, max_compared: usize) -> Self {
        let (comparer, monitor) = (FlowComparer::new(max_compared), LimitMonitor::new(limits));
        Self { comparer, monitor, timeline: Timeline::default() }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        self.comparer.add(flow);
        self.monitor.add(flow);
        self.timeline.add_flow(flow);
    }

    pub fn finish(self, report: &Report) -> Overview {
        let Self { comparer, monitor, mut timeline } = self;
        report.paths.iter().for_each(|path| timeline.add_path(path));
        Overview { comparisons: comparer.comparisons(), limits: monitor.results(&report.paths), timeline }
    }
}
