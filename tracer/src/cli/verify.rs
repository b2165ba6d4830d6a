//! `podpath verify`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::Exit;

/// Check this kernel and podpath against known faults, in private network namespaces
#[derive(clap::Args)]
pub struct Args {
    /// Names or groups from --list; `core` is a short set, and `NAME*` all that start so. Default: all
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<String>,

    /// Name the scenarios, and run none
    #[arg(long)]
    list: bool,

    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Keep every scenario's recordings in this folder. Otherwise only failures' are kept, in a temporary one
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,

    /// How many scenarios run at once
    #[arg(short, long, value_name = "N", default_value = "3")]
    jobs: NonZeroUsize,
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!(
        "verify needs Linux, because it tests the kernel of the machine that it runs on\n\
         Run it on a node, as root. From here, `podpath doctor --cluster` says what a trace can see on each node."
    )
}

#[cfg(target_os = "linux")]
pub fn run(args: Args) -> anyhow::Result<Exit> {
    use std::fs::File;

    use anyhow::Context;
    use podpath_lab::scenario::{Suite, Trial};
    use podpath_lab::{Podpath, scenarios};

    use crate::lab_tools::lab_tools;
    use crate::render::verify::Table;
    use crate::render::{self, Terminal};

    let scenarios = scenarios::select(&args.scenarios)?;
    let mut table = Table::new(render::stdout(), Terminal::detect(), &scenarios);
    if args.list {
        table.list(&scenarios)?;
        return Ok(Exit::NoFault);
    }
    // By this path it is found even where its file was deleted, or never had a name.
    let suite = Suite::new(Podpath::new("/proc/self/exe"), lab_tools()?, args.keep)?;
    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let junit = args.junit.as_ref().map(create).transpose()?;

    let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let mut written = table.begin(&kernel);
    let trials = suite.run_all(&scenarios, args.jobs, |trial| {
        if written.is_ok() {
            written = table.row(trial);
        }
    });
    if let Some(file) = junit {
        render::verify::junit(&trials, &kernel, file).context("cannot write the JUnit file")?;
    }
    written.and_then(|()| table.end(&trials))?;
    Ok(match (trials.iter().any(Trial::failed), trials.iter().any(Trial::passed)) {
        (true, _) => Exit::Fault,
        (false, true) => Exit::NoFault,
        (false, false) => Exit::Inconclusive,
    })
}
