//! The released subcommands, flags, values, defaults and exit codes.

use anyhow::{Context, Result};

use crate::run;

const FLAGS: &str = include_str!("../../fixtures/released/flags.txt");

/// One line of `flags.txt`.
struct Flag {
    command: &'static str,
    /// The long one is last. None for a positional argument.
    spellings: Vec<&'static str>,
    values: Vec<&'static str>,
    default: &'static str,
}

impl Flag {
    fn all() -> Result<Vec<Self>> {
        FLAGS.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(Self::parse).collect()
    }

    fn parse(line: &'static str) -> Result<Self> {
        let mut columns = line.split(';').map(str::trim);
        let mut words = columns.next().unwrap_or_default().split_whitespace();
        Ok(Self {
            command: words.next().with_context(|| format!("no subcommand in `{line}`"))?,
            spellings: words.collect(),
            values: columns.next().unwrap_or_default().split_whitespace().collect(),
            default: columns.next().unwrap_or_default(),
        })
    }

    /// Every spelling with every value.
    fn uses(&self) -> Vec<String> {
        let mut uses = Vec::new();
        for spelling in if self.spellings.is_empty() { &[""] } else { &self.spellings[..] } {
            for value in if self.values.is_empty() { &[""] } else { &self.values[..] } {
                uses.push(format!("{} {spelling} {value}", self.command));
            }
        }
        uses
    }
}

/// The parser checks all that comes before `--help`, and then nothing runs.
fn is_accepted(arguments: &str) -> Result<bool> {
    Ok(run(&format!("{arguments} --help"))?.status.success())
}

/// What the help says of one flag, on one line.
fn help_of(command: &str, flag: &str) -> Result<String> {
    let help = String::from_utf8(run(&format!("{command} --help"))?.stdout)?;
    let is_heading = |line: &str| line.trim_start().starts_with('-') && !line.starts_with("       ");
    let is_own = |line: &str| is_heading(line) && line.split_whitespace().any(|word| word == flag);
    let mut lines = help.lines().skip_while(|line| !is_own(line));
    let entry = lines.next().into_iter().chain(lines.take_while(|line| !is_heading(line)));
    let words: Vec<_> = entry.flat_map(str::split_whitespace).collect();
    Ok(words.join(" "))
}

#[test]
fn every_flag_and_value_is_accepted() -> Result<()> {
    for wrong in ["nothing", "report --nothing", "report -o nothing", "check nothing", "trace --port nothing"]
    {
        assert!(!is_accepted(wrong)?, "--help hides the error in `{wrong}`, so this test sees nothing");
    }
    let mut refused = Vec::new();
    for arguments in Flag::all()?.iter().flat_map(Flag::uses) {
        if !is_accepted(&arguments)? {
            refused.push(arguments);
        }
    }
    assert!(refused.is_empty(), "no longer accepted: {refused:#?}");
    Ok(())
}

#[test]
fn every_default_is_the_same() -> Result<()> {
    for flag in Flag::all()?.iter().filter(|flag| !flag.default.is_empty()) {
        let long = flag.spellings.last().context("a default without a flag")?;
        let help = help_of(flag.command, long)?;
        assert!(help.contains(&format!("[default: {}]", flag.default)), "{} {long}: {help}", flag.command);
    }
    Ok(())
}

#[test]
fn exit_codes_keep_their_meaning() -> Result<()> {
    let explain = "explain --ruleset node.rules --in eth0 --from 192.0.2.9 --to 192.0.2.1";
    for (code, arguments) in [
        (0, "--version"),
        (0, "-V"),
        (0, "-h"),
        (0, "help report"),
        (0, "man"),
        (0, "completions bash"),
        (0, "verify --list"),
        (0, "inspect ../v1/server-1.podpath"),
        (0, "report ../v1 -o fix"),
        (0, &format!("{explain}:22")),
        (1, "report ../v1"),
        (1, "report ../v1/server-1.podpath ../v1/server-2.podpath --objects ../v1/objects.json"),
        (1, &format!("{explain}:23")),
        (1, &format!("{explain}:24")),
        (2, "report"),
        (2, "report missing.podpath"),
        (2, "inspect node.rules"),
        (2, "verify no-such-scenario"),
        // The client's node alone does not show what became of the request.
        (3, "report ../v1/server-2.podpath"),
        (3, &format!("{explain}:25")),
    ] {
        let output = run(arguments)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "podpath {arguments}: {stderr}");
    }
    Ok(())
}
