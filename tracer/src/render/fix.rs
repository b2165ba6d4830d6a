//! `-o fix`: the policies that allow the failed flows. podpath prints them, and never applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::bail;

use super::{FixScope, clean, phrases, warn};
use podpath_analysis::Fix;
use podpath_analysis::diagnose::{FlowReport, Outcome};
use podpath_analysis::kubernetes::{Objects, SAVE_COMMAND};
use podpath_analysis::policy::{self, Manifest, Opening, PolicyFix, Remote, Scope, Trial};
use podpath_analysis::prose::list;

/// Flows that no policy fixes, and that are named on standard error.
const MAX_OTHER_FAULTS: usize = 10;

#[derive(Default)]
pub struct Fixes {
    openings: BTreeSet<Opening>,
    /// What the objects lack.
    missing: BTreeSet<String>,
    /// For each other fault, its first flow and what to do about it.
    other_faults: BTreeMap<String, String>,
    /// A flow that only a capture has was not delivered. A policy may or may not be the reason.
    has_captured_fault: bool,
}

impl Fixes {
    /// For a question that was asked without a trace.
    pub fn add_policy_fix(&mut self, policy_fix: &PolicyFix) {
        match policy_fix {
            PolicyFix::Openings(openings) => self.openings.extend(openings.iter().cloned()),
            PolicyFix::NeedsObjects(missing) => drop(self.missing.insert(missing.clone())),
            PolicyFix::Impossible(advice) if self.other_faults.len() < MAX_OTHER_FAULTS => {
                self.other_faults.insert(advice.clone(), format!("one of the flows.\n{}", clean(advice)));
            }
            PolicyFix::Impossible(_) => {}
        }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        let verdict = &flow.verdict;
        match &verdict.policy_fix {
            Some(fix @ (PolicyFix::Openings(_) | PolicyFix::NeedsObjects(_))) => self.add_policy_fix(fix),
            _ if verdict.capture.is_some() && verdict.cause.is_none() => {
                self.has_captured_fault |= verdict.outcome != Outcome::Delivered;
            }
            _ if verdict.outcome.is_failure() && self.other_faults.len() < MAX_OTHER_FAULTS => {
                self.other_faults.entry(phrases::verdict(verdict)).or_insert_with(|| {
                    let fix = verdict.fix.as_ref().map(lines).unwrap_or_default();
                    format!(
                        "{}, {}{fix}",
                        clean(&phrases::client_to_server(flow)),
                        clean(&phrases::verdict(verdict))
                    )
                });
            }
            _ => {}
        }
    }

    /// The manifests, or nothing where no policy would help. They are evaluated together, as they are printed.
    pub fn manifests(&self, objects: &Objects, scope: FixScope) -> io::Result<String> {
        let openings = self.openings.iter().filter(|opening| missing_pod(opening, scope).is_none());
        let manifests =
            policy::manifests(openings, if scope == FixScope::Port { Scope::Port } else { Scope::Source });
        if manifests.is_empty() {
            return Ok(String::new());
        }
        let mut caveats = Trial::of(&manifests, objects).remarks();
        manifests.iter().map(|manifest| text(manifest, &std::mem::take(&mut caveats))).collect()
    }

    /// The manifests, with a warning for each fault that they leave.
    pub fn conclude(mut self, objects: &Objects, scope: FixScope) -> anyhow::Result<String> {
        let manifests = self.manifests(objects, scope)?;
        self.missing.extend(self.openings.iter().filter_map(|opening| missing_pod(opening, scope)));
        self.other_faults.values().for_each(|flow| warn(format_args!("no NetworkPolicy can fix {flow}")));
        if self.has_captured_fault {
            warn(
                "a capture does not show whether a NetworkPolicy stopped a flow; `podpath can-reach` asks the policies",
            );
        }
        if !self.missing.is_empty() {
            let missing = list(&Vec::from_iter(&self.missing), 3);
            let advice =
                format!("Save the cluster's objects, and add `--objects cluster.yaml`:\n{SAVE_COMMAND}");
            if manifests.is_empty() {
                bail!("cannot write a NetworkPolicy without {missing}.\n{advice}");
            }
            warn(format_args!(
                "the fix leaves out some flows, because the objects lack {missing}.\n{advice}"
            ));
        } else if manifests.is_empty() && self.other_faults.is_empty() {
            warn("no flow failed, so there is nothing to fix");
        }
        Ok(manifests)
    }
}

/// A fix for standard error. Each part starts a new line.
pub fn lines(fix: &Fix) -> String {
    let mut lines = Vec::from_iter(fix.advice.clone());
    for (location, commands) in fix.by_location() {
        lines.extend(location.heading());
        lines.extend(commands.map(ToString::to_string));
    }
    lines.iter().flat_map(|line| ["\n".into(), clean(line)]).collect()
}

fn missing_pod(opening: &Opening, scope: FixScope) -> Option<String> {
    match (&opening.remote, scope) {
        (Remote::MissingPod(address), FixScope::Source) => Some(format!("the pod at {address}")),
        _ => None,
    }
}

/// A manifest under its comment. `caveats` hold for all manifests together.
fn text(manifest: &Manifest<'_>, caveats: &[String]) -> io::Result<String> {
    let mut text = "---\n".to_owned();
    for remark in manifest.remarks().iter().chain(caveats) {
        let options = textwrap::Options::new(80).initial_indent("# ").subsequent_indent("# ");
        let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
        text += &(textwrap::fill(&clean(remark), options) + "\n");
    }
    // No valid label has a character that needs cleaning.
    let yaml = serde_saphyr::to_string(&manifest.object()).map_err(io::Error::other)?;
    Ok(yaml.lines().fold(text, |text, line| text + &clean(line) + "\n"))
}
