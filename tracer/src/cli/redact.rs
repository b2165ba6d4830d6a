//! `podpath redact`.

mod key_file;
mod output;
mod sources;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::key_file::KeyFile;
use self::output::Output;
use self::sources::Run;
use super::Exit;
use crate::inputs::Inputs;
use crate::render;
use podpath_analysis::prose::counted;
use podpath_netfilter::read_saved;
use podpath_redact::Survey;

/// Replace the names and addresses in recordings and objects
#[derive(clap::Args)]
pub struct Args {
    /// Recordings, saved Kubernetes objects, or a folder of them, as `check -w` writes it
    #[arg(value_name = "FILE", required_unless_present = "restore")]
    files: Vec<PathBuf>,

    /// A new or empty folder for the result
    #[arg(short, long, value_name = "FOLDER", required_unless_present = "restore")]
    write: Option<PathBuf>,

    /// The key, which is created on first use and stays with you [default: FOLDER.key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,

    /// Print this text with the original names and addresses; - is standard input
    #[arg(long, value_name = "ANSWER", requires = "key", conflicts_with_all = ["files", "write"])]
    restore: Option<PathBuf>,
}

pub fn run(Args { files, write, key, restore: answer }: Args) -> Result<Exit> {
    match answer {
        Some(answer) => restore(&answer, &key.context("--restore needs --key")?)?,
        None => redact(&files, &write.context("give a folder with -w")?, key.as_deref())?,
    }
    Ok(Exit::NoFault)
}

fn redact(files: &[PathBuf], folder: &Path, key: Option<&Path>) -> Result<()> {
    let key_file = KeyFile::for_output(key, folder)?;
    let mut survey = Survey::new(key_file.key()?);
    let mut warnings = Vec::new();
    let found = sources::find(files, &key_file.path, &mut warnings);
    warnings.drain(..).for_each(render::warn);
    let runs = found?;
    let output = Output::stage(folder)?;

    runs.iter().try_for_each(|run| run.survey(&mut survey))?;
    let mut redactor = survey.finish()?;
    let mut written = Vec::new();
    for (number, run) in (1..).zip(&runs) {
        let subfolder = if runs.len() > 1 { number.to_string() } else { String::new() };
        let files = output.write(run, &subfolder, &mut redactor, &mut warnings)?;
        written.extend(files.into_iter().map(|(source, name)| (source, folder.join(&subfolder).join(name))));
        warnings.extend(changed_verdicts(run, &output.staged().join(subfolder)));
    }

    // A result without its key could not be mapped back.
    let (key, lacks) = redactor.finish();
    key_file.save(&key)?;
    output.publish()?;

    warnings.iter().chain(&lacks).for_each(render::warn);
    let mut out = render::stdout();
    for (source, file) in written {
        writeln!(out, "{}", render::clean(&format!("{} → {}", source.display(), file.display())))?;
    }
    let key = key_file.shown.display();
    writeln!(
        out,
        "\n{}",
        render::clean(&format!("The key is {key}. It has the original names, so do not send it."))
    )?;
    Ok(out.flush()?)
}

/// A warning if the result does not give the verdicts that the originals give.
fn changed_verdicts(run: &Run, result: &Path) -> Option<String> {
    let verdicts = |inputs: Inputs| {
        let flows = inputs.analyse()?.report.flows.into_iter();
        let facts = flows.map(|flow| {
            let position = flow.verdict.rule.as_ref().map(|rule| rule.index);
            format!(
                "{:?}",
                (flow.proto, flow.sport, flow.dport, flow.verdict.outcome, flow.verdict.cause, position)
            )
        });
        anyhow::Ok(facts.collect::<BTreeSet<_>>())
    };
    let originals = Some(run.inputs()).filter(|inputs| !inputs.recordings.is_empty())?;
    let compared = verdicts(originals).and_then(|before| {
        Ok(before.difference(&verdicts(Inputs::find(&[result.to_owned()], &[])?)?).count())
    });
    match compared {
        Ok(0) => None,
        Ok(changed) => Some(format!(
            "the result gives another verdict than the originals for {}; compare `podpath report` on both before you send it",
            counted(changed as u64, "flow")
        )),
        Err(error) => Some(format!("the result's verdicts were not compared with the originals': {error:#}")),
    }
}

fn restore(answer: &Path, key: &Path) -> Result<()> {
    let restored = podpath_redact::restore(&key_file::read(key)?, &read_saved(answer)?);
    let mut out = render::stdout();
    for line in restored.lines() {
        writeln!(out, "{}", line.split('\t').map(render::clean).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(out.flush()?)
}
