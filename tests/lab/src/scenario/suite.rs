//! Runs scenarios side by side, and keeps the files of those that fail.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};

use super::needs::Machine;
use super::{Scenario, Stage, Trial, network};
use crate::{Lab, Netns, Podpath, Tools};

pub struct Suite {
    podpath: Podpath,
    tools: Tools,
    machine: Machine,
    keep_all: bool,
    /// Where files are kept. Unless it is given, the first failure makes it.
    folder: Mutex<Option<PathBuf>>,
}

impl Suite {
    /// With a folder to `keep` them in, the files of every scenario are kept.
    pub fn new(podpath: Podpath, tools: Tools, keep: Option<PathBuf>) -> Result<Self> {
        Netns::new(&tools)?;
        if let Some(folder) = &keep {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(Self {
            podpath,
            tools,
            machine: Machine::default(),
            keep_all: keep.is_some(),
            folder: keep.into(),
        })
    }

    /// Calls `done` as each ends, and returns the trials in the order of the scenarios.
    pub fn run_all(
        &self,
        scenarios: &[Scenario],
        jobs: NonZeroUsize,
        mut done: impl FnMut(&Trial),
    ) -> Vec<Trial> {
        let mut trials = Vec::new();
        for (alone, jobs) in [(false, jobs.get().min(scenarios.len())), (true, 1)] {
            let queue = Mutex::new(scenarios.iter().enumerate().filter(|(_, it)| it.machine_wide == alone));
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
            let (sender, ended) = mpsc::channel();
            std::thread::scope(|scope| {
                for sender in std::iter::repeat_n(sender, jobs) {
                    scope.spawn(move || {
                        while let Some((index, scenario)) = next() {
                            sender.send((index, self.run(scenario))).ok();
                        }
                    });
                }
                trials.extend(ended.iter().inspect(|(_, trial)| done(trial)));
            });
        }
        trials.sort_by_key(|(index, _)| *index);
        trials.into_iter().map(|(_, trial)| trial).collect()
    }

    pub fn run(&self, scenario: &Scenario) -> Trial {
        let started = Instant::now();
        let mut trial = Trial { name: scenario.name.clone(), group: scenario.group, ..Trial::default() };
        match self.build(scenario) {
            Ok(mut stage) => {
                trial.play(scenario, &mut stage, &self.podpath);
                if self.keep_all || trial.failed() {
                    match self.keep(scenario, &stage) {
                        Ok(folder) => trial.kept = Some(folder),
                        Err(error) => eprintln!("podpath: warning: {error:#}"),
                    }
                }
            }
            Err(error) => trial.kernel = trial.result_of(Err(error.context("cannot build the lab"))),
        }
        trial.took = started.elapsed();
        trial
    }

    fn build(&self, scenario: &Scenario) -> Result<Stage> {
        let plan = &scenario.plan;
        let cluster = plan.cluster(plan.backend.unwrap_or_else(|| self.machine.backend(&self.tools)))?;
        self.machine.can_run(scenario, &cluster, &self.tools)?;
        let stage = Stage::new(Lab::with_tools(cluster, &self.tools)?, plan.clone());
        if scenario.has_wire {
            network::add_usual_wire(scenario, &stage)?;
        }
        Ok(stage)
    }

    fn keep(&self, scenario: &Scenario, stage: &Stage) -> Result<PathBuf> {
        let mut parent = self.folder.lock().unwrap_or_else(PoisonError::into_inner);
        let parent = match &mut *parent {
            Some(parent) => parent,
            unset => {
                let made = tempfile::TempDir::with_prefix("podpath-verify-");
                unset.insert(
                    made.context("cannot make a folder for the recordings; give one with --keep")?.keep(),
                )
            }
        };
        let folder = parent.join(&scenario.name);
        stage.lab.scratch().keep(&folder)?;
        Ok(folder)
    }
}
