//! One run of one scenario. The kernel's behaviour and podpath's account of it are judged apart.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::judge::{self, Depth, Sent};
use super::mend::{Evidence, mend};
use super::{Flow, Scenario, Stage, Step, WEB};
use crate::lab::in_parallel;
use crate::{Missing, Podpath, Seen};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Finding {
    #[default]
    NotReached,
    Right,
    Wrong(Vec<String>),
}

impl Finding {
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
    pub kernel: Finding,
    /// Whether podpath explained that rightly, and its fix worked.
    pub podpath: Finding,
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
        self.kernel == Finding::Right && self.podpath == Finding::Right
    }

    /// An error is a failure, unless it is of something that the machine lacks.
    pub(super) fn finding(&mut self, result: Result<Vec<String>>) -> Finding {
        match result {
            Ok(problems) => Finding::of(problems),
            Err(error) => match error.downcast_ref::<Missing>() {
                Some(missing) => {
                    self.skipped = Some(missing.to_string());
                    Finding::NotReached
                }
                None => Finding::Wrong(vec![format!("{error:#}")]),
            },
        }
    }

    pub(super) fn play(&mut self, scenario: &Scenario, stage: &mut Stage, podpath: &Podpath) {
        let mut play = Play { scenario, stage, podpath, sent: Vec::new(), untraced: None };
        let traffic = play.steps();
        self.kernel = self.finding(traffic);
        if self.kernel == Finding::Right {
            let account = play.account();
            self.podpath = self.finding(account);
        } else if let Some(recording) = play.stage.recording.take() {
            // They show what the kernel did instead.
            recording.stop().ok();
        }
    }
}

struct Play<'a, 'b> {
    scenario: &'a Scenario,
    stage: &'b mut Stage,
    podpath: &'a Podpath,
    sent: Vec<Sent<'a>>,
    /// Why there are no traces. The kernel can be judged without them.
    untraced: Option<anyhow::Error>,
}

impl<'a> Play<'a, '_> {
    fn steps(&mut self) -> Result<Vec<String>> {
        if let Some(serve) = self.stage.plan.web {
            self.stage.serve(WEB, serve, self.stage.plan.port)?;
        }
        let mut problems = Vec::new();
        for step in &self.scenario.steps {
            match step {
                Step::Act(act) => act(self.stage)?,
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
        for (flow, attempts) in flows.iter().zip(attempts) {
            let any = |seen| attempts.iter().any(|attempt| attempt.seen == seen);
            if flow.sometimes && !(any(Seen::Answered) && any(flow.seen)) {
                problems.push(format!("the clients on {} all fared alike", flow.from));
            }
            for attempt in attempts {
                if attempt.seen != flow.seen && !(flow.sometimes && attempt.seen == Seen::Answered) {
                    problems.push(flow.surprise(&attempt, flow.seen));
                }
                self.sent.push(Sent::new(flow, attempt, stage)?);
            }
        }
        Ok(problems)
    }

    fn account(&mut self) -> Result<Vec<String>> {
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
            let bare = podpath.report(&reversed, None, &["-o", "json"])?.with_verdicts()?;
            let wrong = judge::report(&bare, sent, Depth::Gist, stage)?;
            problems.extend(wrong.iter().map(|it| format!("without objects, and the files reversed: {it}")));
        }
        if problems.is_empty() && self.scenario.mendable {
            let evidence = Evidence { podpath, files: &files, objects: &objects, report: &json.json()? };
            mend(self.scenario, stage, sent, &evidence)?;
        }
        Ok(problems)
    }
}
