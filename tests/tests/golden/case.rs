//! One folder of `fixtures/golden`: recordings, objects and `expected.json`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use podpath_tests::pair::{list, plain};
use serde_json::Value;

use crate::expected::{self, Expected};

pub struct Case {
    name: String,
    recordings: Vec<PathBuf>,
    objects: Option<PathBuf>,
    pub expected: Expected,
}

impl Case {
    pub fn all() -> Result<Vec<Self>> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/golden");
        let mut cases = Vec::new();
        for folder in entries(&root)?.iter().filter(|entry| entry.is_dir()) {
            cases.push(Self::read(folder).with_context(|| format!("in {}", folder.display()))?);
        }
        ensure!(!cases.is_empty(), "{} has no case", root.display());
        Ok(cases)
    }

    fn read(folder: &Path) -> Result<Self> {
        let mut recordings = entries(folder)?;
        recordings.retain(|file| file.extension().is_some_and(|extension| extension == "podpath"));
        let objects = ["objects.json", "objects.yaml"].map(|name| folder.join(name));
        let expected = fs::read(folder.join("expected.json")).context("cannot read expected.json")?;
        Ok(Self {
            name: folder.file_name().unwrap_or_default().display().to_string(),
            recordings,
            objects: objects.into_iter().find(|file| file.exists()),
            expected: serde_json::from_slice(&expected)?,
        })
    }

    /// All that podpath gets wrong here, one line each.
    pub fn mismatches(&self) -> Vec<String> {
        let found = self.compare().unwrap_or_else(|error| vec![format!("{error:#}")]);
        found.iter().map(|mismatch| format!("{}: {mismatch}", self.name)).collect()
    }

    fn compare(&self) -> Result<Vec<String>> {
        let flows = self.report(&self.recordings)?;
        let mut mismatches = self.expected.mismatches(&flows);
        let reversed: Vec<_> = self.recordings.iter().rev().cloned().collect();
        let (first, second) = (expected::facts(&flows), expected::facts(&self.report(&reversed)?));
        let differing = first.symmetric_difference(&second);
        mismatches.extend(differing.map(|fact| format!("in only one order of the files: {fact}")));
        if self.expected.flows.iter().any(expected::Flow::names_a_policy) {
            mismatches.extend(self.without_objects(&first)?);
        }
        mismatches.extend(self.wrong_manifests()?);
        mismatches.extend(self.traces_beyond_nodes(&flows)?);
        Ok(mismatches)
    }

    /// The node's rules alone must name the same tier, policy and rule.
    fn without_objects(&self, with_objects: &BTreeSet<String>) -> Result<Vec<String>> {
        let run = plain().report(&self.recordings, None, &["-o", "json"])?.with_verdicts()?;
        let facts = expected::facts(list(&run.json()?["flows"]));
        let differing = facts.difference(with_objects).filter(|fact| fact.contains(": decided_by is "));
        Ok(differing.map(|fact| format!("without objects: {fact}")).collect())
    }

    fn wrong_manifests(&self) -> Result<Option<String>> {
        let Some(wanted) = &self.expected.manifests else { return Ok(None) };
        let run = plain().report(&self.recordings, self.objects.as_deref(), &["-o", "fix"])?;
        let manifests: Vec<Value> = serde_saphyr::from_multiple(&run.stdout)?;
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let mut found: Vec<_> =
            manifests.iter().map(|it| text(&it["apiVersion"]) + " " + &text(&it["kind"])).collect();
        found.sort();
        Ok((found != *wanted).then(|| format!("-o fix prints {found:?}, not {wanted:?}")))
    }

    /// A trace may be advised only on a named node. Without the objects, a node may have no name: then the advice must
    /// be for a flow that has it with them too.
    fn traces_beyond_nodes(&self, flows: &[Value]) -> Result<Vec<String>> {
        let is_on_node = |flow: &Value| traces(flow).any(|trace| trace["node"].is_string());
        let mut wrong: Vec<Value> =
            flows.iter().filter(|it| traces(it).any(|_| !is_on_node(it))).cloned().collect();
        let ends_unseen =
            |flow: &Value| ["unknown", "refused"].iter().any(|it| flow["verdict"]["outcome"] == *it);
        if self.objects.is_some() && flows.iter().any(ends_unseen) {
            let bare = plain().report(&self.recordings, None, &["-o", "json"])?.with_verdicts()?.json()?;
            let is_right = |flow: &Value| {
                flows.iter().any(|it| expected::name(it) == expected::name(flow) && is_on_node(it))
            };
            wrong.extend(list(&bare["flows"]).iter().filter(|it| traces(it).any(|_| !is_right(it))).cloned());
        }
        Ok(wrong.iter().map(|flow| format!("a trace beyond the nodes: {}", flow["verdict"]["fix"])).collect())
    }

    fn report(&self, recordings: &[PathBuf]) -> Result<Vec<Value>> {
        let run = plain().report(recordings, self.objects.as_deref(), &["-o", "json"])?.with_verdicts()?;
        Ok(list(&run.json()?["flows"]).to_vec())
    }
}

/// The `podpath trace` commands of a flow's fix.
fn traces(flow: &Value) -> impl Iterator<Item = &Value> {
    let is_trace =
        |it: &&Value| it["command"].as_str().is_some_and(|command| command.starts_with("podpath trace"));
    list(&flow["verdict"]["fix_commands"]).iter().filter(is_trace)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
