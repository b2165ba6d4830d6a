//! Metrics in Prometheus' text format, for a textfile collector or a Pushgateway. All are gauges of one run.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::clean;
use podpath_analysis::diagnose::check::{Check, Grade, Trial};
use podpath_analysis::diagnose::{FlowReport, Report};

type Labels = Vec<(&'static str, String)>;

/// A name with its help, and each of its series once.
#[derive(Default)]
pub struct Metrics(BTreeMap<(&'static str, &'static str), BTreeMap<Labels, f64>>);

impl Metrics {
    pub fn new(has_run: bool) -> Self {
        let mut metrics = Self::default();
        metrics.set("up", "1 if podpath could run, and 0 if not.", Vec::new(), f64::from(has_run));
        metrics
    }

    /// Of two values of one series, the first stays.
    fn set(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) -> &mut f64 {
        self.0.entry((name, help)).or_default().entry(labels).or_insert(value)
    }

    pub(super) fn add_flow(&mut self, FlowReport { verdict, .. }: &FlowReport) {
        let labels = vec![
            ("outcome", word(verdict.outcome)),
            ("cause", word(verdict.cause)),
            ("fault_node", verdict.node.clone().filter(|_| verdict.outcome.is_failure()).unwrap_or_default()),
            ("degraded", word(verdict.degraded.as_ref().map(|degraded| degraded.cause))),
        ];
        *self.set("flows", "Flows, by their verdict.", labels, 0.0) += 1.0;
    }

    /// All of the report but its flows.
    pub(super) fn add_report(&mut self, report: &Report) {
        for path in &report.paths {
            let labels = || vec![("from", path.from.clone()), ("to", path.to.clone())];
            self.set(
                "path_sent_packets",
                "Packets that one node sent to another.",
                labels(),
                path.sent as f64,
            );
            self.set("path_arrived_packets", "Those of them that arrived.", labels(), path.arrived as f64);
            if let Some(time) = path.round_trip_ms {
                self.set(
                    "path_round_trip_seconds",
                    "The round trip between two nodes.",
                    labels(),
                    seconds(time),
                );
            }
        }
        for node in report.nodes.iter().filter(|node| node.known_lost_events().is_some()) {
            let labels = vec![("node", node.name.clone())];
            self.set("lost_events", "Events that a node's recording lacks.", labels, node.lost_events as f64);
        }
        for change in report.baseline.iter().flat_map(|baseline| &baseline.changes) {
            *self.set(
                "baseline_changes",
                "Changes since the baseline.",
                vec![("kind", word(change.kind))],
                0.0,
            ) += 1.0;
        }
    }

    pub(super) fn add_check(&mut self, check: &Check) {
        let labels = || vec![("check", check.target.clone())];
        self.set(
            "check_success",
            "1 if the check passed.",
            labels(),
            f64::from(check.result == Grade::Passed),
        );
        for grade in [Grade::Failed, Grade::Inconclusive, Grade::Passed] {
            let labels = [labels(), vec![("result", grade.name().to_owned())]].concat();
            self.set("check_result", "1 for the check's result.", labels, f64::from(check.result == grade));
        }
        let faults = check.defects.len() + check.findings.len();
        self.set(
            "check_setup_faults",
            "Faults in the cluster's objects and the nodes' settings.",
            labels(),
            faults as f64,
        );
        self.set(
            "check_unrecorded_nodes",
            "Nodes that could not be recorded.",
            labels(),
            check.not_recorded.len() as f64,
        );
        let mut trials = Vec::from_iter(&check.trials);
        trials.sort_by_key(|trial| trial.result);
        trials.into_iter().for_each(|trial| self.add_trial(labels(), trial));
    }

    fn add_trial(&mut self, mut labels: Labels, trial: &Trial) {
        let target = trial.target.split(' ').next().unwrap_or_default();
        let own = [
            ("group", trial.group.as_str()),
            ("client", &trial.client),
            ("target", target),
            ("address", &trial.address),
        ];
        labels.extend(own.map(|(name, value)| (name, value.to_owned())));
        let with = |name, value: &str| [labels.clone(), vec![(name, value.to_owned())]].concat();
        self.set(
            "connection_success",
            "1 if the connection passed.",
            labels.clone(),
            f64::from(trial.result == Grade::Passed),
        );
        if let Some(time) = trial.ms {
            self.set(
                "connection_duration_seconds",
                "How long the client waited; of several, the median.",
                labels.clone(),
                seconds(time),
            );
        }
        for (step, time) in trial.steps.completed() {
            self.set(
                "connection_step_duration_seconds",
                "How long one step took.",
                with("step", &word(step)),
                seconds(time),
            );
        }
        if let Some(status) = trial.status {
            self.set(
                "connection_http_status_code",
                "The answer's HTTP status.",
                labels.clone(),
                status.into(),
            );
        }
        if let Some(seen) = &trial.certificate {
            let expiry = seen.leaf.not_after.as_second() as f64;
            self.set(
                "certificate_expiry_timestamp_seconds",
                "When the server's certificate expires.",
                labels.clone(),
                expiry,
            );
        }
        let Some(repeats) = &trial.repeats else { return };
        self.set(
            "connection_loss_ratio",
            "The share of the repeats that failed.",
            labels.clone(),
            repeats.loss_percent / 100.0,
        );
        let ranks = repeats
            .times
            .iter()
            .flat_map(|it| [("50", it.p50_ms), ("90", it.p90_ms), ("99", it.p99_ms), ("100", it.max_ms)]);
        for (rank, time) in ranks {
            self.set(
                "connection_percentile_seconds",
                "The repeats' times.",
                with("percentile", rank),
                seconds(time),
            );
        }
    }

    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        for ((name, help), series) in &self.0 {
            writeln!(out, "# HELP podpath_{name} {help}\n# TYPE podpath_{name} gauge")?;
            for (labels, value) in series {
                let labels: Vec<_> =
                    labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
                let labels =
                    if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
                writeln!(out, "podpath_{name}{labels} {value}")?;
            }
        }
        out.flush()
    }
}

/// As the JSON has it.
fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

fn seconds(milliseconds: f64) -> f64 {
    (milliseconds * 1e3).round() / 1e6
}

fn escape(value: &str) -> String {
    clean(value).replace('\\', r"\\").replace('"', "\\\"")
}
