//! One run of one scenario. The kernel's behaviour and podpath's explanation of it are judged apart.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::fix::{self, Inputs};
use super::judge::{self, Depth, Sent};
use super::stage::TraceFailed;
use super::{Flow, Scenario, Stage, Step, WEB, remedy};
use crate::lab::in_parallel;
use crate::{Missing, Podpath, Seen};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TrialResult {
    #[default]
    NotReached,
    Right,
    Wrong(Vec<String>),
}

impl TrialResult {
    fn of(problems: Vec<String>) -> Self {
        if problems.is_empty() { Self::Right } else { Self::Wrong(problems) }
    }

    pub fn problems(&self) -> &[String] {
        if let Self::Wrong(problems) = self { problems } else { &[] }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub name: String,
    pub group: &'static str,
    /// Whether the lab could be built, and its clients saw what they should.
    pub kernel: TrialResult,
    /// Whether podpath explained that correctly, and its fix worked.
    pub podpath: TrialResult,
    /// What the machine lacks.
    pub skipped: Option<String>,
    pub took: Duration,
    /// The folder with its recordings, objects and reports.
    pub kept: Option<PathBuf>,
}

impl Trial {
    pub fn failed(&self) -> bool {
        !self.kernel.problems().is_empty() || !self.podpath.problems().is_empty()
    }

    pub fn passed(&self) -> bool {
        self.kernel == TrialResult::Right && self.podpath == TrialResult::Right
    }

    /// An error is a failure, unless it is of something that the machine lacks.
    pub(super) fn result_of(&mut self, result: Result<Vec<String>>) -> TrialResult {
        match result {
            Ok(problems) => TrialResult::of(problems),
            Err(error) => match error.downcast_ref::<Missing>() {
                Some(missing) => {
                    self.skipped = Some(missing.to_string());
                    TrialResult::NotReached
                }
                None => TrialResult::Wrong(vec![format!("{error:#}")]),
            },
        }
    }

    pub(super) fn play(&mut self, scenario: &Scenario, stage: &mut Stage, podpath: &Podpath) {
        let mut play = Run { scenario, stage, podpath, sent: Vec::new(), untraced: None };
        let traffic = play.steps();
        if traffic.as_ref().is_err_and(|error| error.is::<TraceFailed>()) {
            self.podpath = self.result_of(traffic);
        } else {
            self.kernel = self.result_of(traffic);
        }
        if self.kernel == TrialResult::Right {
            let explanation = play.check_podpath();
            self.podpath = self.result_of(explanation);
        } else if let Some(recording) = play.stage.recording.take() {
            // They show what the kernel did instead.
            recording.stop().ok();
        }
    }
}

struct Run<'a, 'b> {
    scenario: &'a Scenario,
    stage: &'b mut Stage,
    podpath: &'a Podpath,
    sent: Vec<Sent<'a>>,
    /// Why there are no traces. The kernel can be judged without them.
    untraced: Option<anyhow::Error>,
}

impl<'a> Run<'a, '_> {
    fn steps(&mut self) -> Result<Vec<String>> {
        if let Some(serve) = self.stage.plan.web {
            self.stage.serve(WEB, serve, self.stage.plan.port)?;
        }
        let mut problems = Vec::new();
        for step in &self.scenario.steps {
            match step {
                Step::Act(act) => match act(self.stage) {
                    // podpath cannot report a fault that did not happen.
                    Err(error) if error.is::<TraceFailed>() && !problems.is_empty() => break,
                    result => result?,
                },
                Step::StartTraces => self.untraced = self.start_traces().err(),
                Step::Flows(flows) => problems.extend(self.send(flows)?),
            }
        }
        problems.dedup();
        Ok(problems)
    }

    fn start_traces(&mut self) -> Result<()> {
        let (scenario, stage) = (self.scenario, &mut *self.stage);
        let arguments: Vec<String> = match &scenario.selectors {
            Some(given) => given.iter().map(|word| stage.fill(word)).collect::<Result<_>>()?,
            None => {
                let own = scenario.flows().filter_map(|flow| Some(flow.to?.1));
                let ports: BTreeSet<_> = own.chain([stage.plan.port, stage.plan.service_port]).collect();
                ports.iter().flat_map(|port| ["--port".into(), port.to_string()]).collect()
            }
        };
        let nodes = stage.lab.cluster.nodes.iter().map(|node| node.name.as_str());
        let nodes: Vec<_> = nodes.filter(|node| !scenario.unrecorded.contains(node)).collect();
        stage.recording = Some(stage.lab.record(self.podpath, &nodes, &arguments)?);
        Ok(())
    }

    fn send(&mut self, flows: &'a [Flow]) -> Result<Vec<String>> {
        let (stage, mut problems) = (&*self.stage, Vec::new());
        let attempts: Vec<_> = in_parallel(flows, |flow| flow.attempts(stage, flow.seen))?;
        if flows.iter().any(|flow| flow.seen == Seen::Sent) {
            // These clients did not wait for their packets to arrive.
            stage.lab.drain_wire()?;
        }
        for (flow, attempts) in flows.iter().zip(attempts) {
            let any = |seen| attempts.iter().any(|attempt| attempt.seen == seen);
            if flow.sometimes && !(any(Seen::Answered) && any(flow.seen)) {
                problems.push(format!("the clients on {} all saw the same result", flow.from));
            }
            for attempt in attempts {
                if attempt.seen != flow.seen && !(flow.sometimes && attempt.seen == Seen::Answered) {
                    problems.push(flow.unexpected(&attempt, flow.seen));
                }
                self.sent.push(Sent::new(flow, attempt, stage)?);
            }
        }
        Ok(problems)
    }

    fn check_podpath(&mut self) -> Result<Vec<String>> {
        let Some(recording) = self.stage.recording.take() else {
            return Err(self.untraced.take().unwrap_or_else(|| anyhow::anyhow!("the scenario has no flow")));
        };
        let (files, traces) = recording.finish()?;
        let (podpath, stage, sent) = (self.podpath, &mut *self.stage, &self.sent[..]);
        let (objects, folder) = (stage.lab.write_objects()?, stage.lab.scratch().path().to_owned());
        for (file, trace) in files.iter().zip(&traces) {
            std::fs::write(file.with_extension("txt"), format!("{}{}", trace.stderr, trace.stdout))?;
        }

        let json = podpath.report(&files, Some(&objects), &["-o", "json"])?.with_verdicts()?;
        let text = podpath.report(&files, Some(&objects), &[])?.with_verdicts()?;
        std::fs::write(folder.join("report.json"), &json.stdout)?;
        std::fs::write(folder.join("report.txt"), &text.stdout)?;
        let mut problems = judge::report(&json, sent, Depth::Whole, stage)?;
        let report = json.json()?;
        let failed_checks =
            self.scenario.report_checks.iter().filter_map(|check| check(&report, stage).err());
        problems.extend(failed_checks.map(|error| format!("{error:#}")));
        for phrase in &self.scenario.printed {
            let phrase = stage.fill(phrase)?;
            if !judge::mentions(&text.stdout, &phrase) {
                problems.push(format!("the text report lacks `{phrase}`"));
            }
        }
        if sent.iter().all(|one| one.expects("delivered")) {
            let alarmed = files.iter().zip(&traces).filter(|(_, trace)| trace.status.code() == Some(1));
            let nodes = alarmed.filter_map(|(file, _)| file.file_stem());
            problems.extend(nodes.map(|node| format!("the trace on {} reported a fault", node.display())));
        }

        if problems.is_empty() && !self.scenario.needs_objects {
            let reversed: Vec<_> = files.iter().rev().cloned().collect();
            let without_objects = podpath.report(&reversed, None, &["-o", "json"])?.with_verdicts()?;
            let wrong = judge::report(&without_objects, sent, Depth::Essentials, stage)?;
            problems.extend(wrong.iter().map(|it| format!("without objects, and the files reversed: {it}")));
        }
        let inputs = Inputs { podpath, files: &files, objects: &objects, report: &report };
        if let Some(checks) = self.scenario.failing_checks {
            problems.extend(remedy::ask_doctor(checks, &inputs)?);
        }
        if let Some(act) = self.scenario.remedy.as_ref().filter(|_| problems.is_empty()) {
            remedy::follow(act, stage, sent, &report)?;
        }
        if problems.is_empty() && self.scenario.tries_fix {
            fix::apply_and_retry(self.scenario, stage, sent, &inputs)?;
        }
        Ok(problems)
    }
}
