//! The command line: one file a subcommand, and no logic.

#[cfg(target_os = "linux")]
mod agent;
mod arguments;
mod can_reach;
mod check;
mod doctor;
mod explain;
mod help;
mod inspect;
mod redact;
mod report;
mod trace;
mod verify;

use std::process::ExitCode;

use clap::{FromArgMatches, Parser, Subcommand};

#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use self::agent::main as agent_main;
use crate::{os, render};
use podpath_analysis::diagnose::Outcome;

/// How a command that could run ended. An error is exit code 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    NoFault = 0,
    Fault = 1,
    Inconclusive = 3,
}

impl Exit {
    fn of(outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        match outcomes.into_iter().min() {
            Some(Outcome::Delivered) => Self::NoFault,
            Some(Outcome::Unknown) | None => Self::Inconclusive,
            Some(_) => Self::Fault,
        }
    }
}

/// Finds where a packet between Kubernetes nodes died, why, and what to change
#[derive(Parser)]
#[command(name = "podpath", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Check(Box<check::Args>),
    CanReach(can_reach::Args),
    Trace(trace::Args),
    Report(report::Args),
    Inspect(inspect::Args),
    Explain(explain::Args),
    Doctor(doctor::Args),
    Redact(redact::Args),
    Verify(verify::Args),
    Completions(help::CompletionsArgs),
    Man(help::ManArgs),
    #[cfg(target_os = "linux")]
    #[command(hide = true, name = crate::cluster::AGENT_COMMAND)]
    Agent(agent::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    os::with_large_stack(run)
}

fn run() -> ExitCode {
    let matches = help::command().try_get_matches_from(os::arguments());
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        // The message quotes the argument, which may be an untrusted file name.
        Err(error) if error.use_stderr() => {
            error.to_string().lines().for_each(|line| eprintln!("{}", render::clean(line)));
            let message = error.to_string();
            let first = message.split("\n\n").next().unwrap_or_default();
            return could_not_run(first.trim_start_matches("error: ").trim_end());
        }
        Err(help) => help.exit(),
    };
    crate::logger::install();
    let result = match cli.command {
        Command::Check(args) => check::run(*args),
        Command::CanReach(args) => can_reach::run(args),
        Command::Trace(args) => trace::run(args),
        Command::Report(args) => report::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Redact(args) => redact::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Completions(args) => help::completions(args),
        Command::Man(args) => help::man(args),
        #[cfg(target_os = "linux")]
        Command::Agent(args) => agent::run(args),
    };
    match result {
        Ok(exit) => ExitCode::from(exit as u8),
        Err(error) => {
            render::error(format_args!("{error:#}"));
            could_not_run(&format!("{error:#}"))
        }
    }
}

/// A script that asked for JSON or metrics gets the error in that form too, unless it got a report already.
fn could_not_run(message: &str) -> ExitCode {
    // The message is on standard error already.
    let _ = match arguments::format().as_deref().filter(|_| !render::has_printed()) {
        Some("json") => render::json(&serde_json::json!({"schema": 1, "error": message}), render::stdout()),
        Some("prometheus") => render::prometheus::Metrics::new(false).write(render::stdout()),
        _ => Ok(()),
    };
    ExitCode::from(crate::EXIT_ERROR)
}
