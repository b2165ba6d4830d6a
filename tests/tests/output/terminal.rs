//! What a person reads, on a terminal and through a pipe.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::errno::Errno;
use podpath_tests::pair::plain;

use crate::has;
use crate::incident::{INCIDENTS, Incident};

const COMMANDS: [&str; 9] =
    ["check", "trace", "report", "inspect", "explain", "doctor", "verify", "completions", "man"];

/// A pseudo-terminal: the side that shows, and the side that a program writes to.
fn terminal(columns: u16) -> Result<(File, File)> {
    let screen = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let size = libc::winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, `size` outlives its call, and the peer's descriptor is new and checked.
    unsafe {
        Errno::result(libc::unlockpt(screen.as_raw_fd()))?;
        Errno::result(libc::ioctl(screen.as_raw_fd(), libc::TIOCSWINSZ, &size))?;
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        let peer = Errno::result(libc::ioctl(screen.as_raw_fd(), libc::TIOCGPTPEER, flags))?;
        Ok((screen, File::from_raw_fd(peer)))
    }
}

fn on_terminal(
    incident: &Incident,
    columns: u16,
    environment: &[(&str, &str)],
    args: &[&str],
) -> Result<String> {
    let (mut screen, terminal) = terminal(columns)?;
    let mut command = plain().command(None);
    command.args(["report", "."]).args(args).current_dir(&incident.0);
    command.env_clear().env("TERM", "xterm").envs(environment.iter().copied());
    let mut child = command.stderr(terminal.try_clone()?).stdout(terminal).spawn()?;
    drop(command);
    // A terminal has no end of file: reading fails once its other side has closed.
    let mut shown = Vec::new();
    screen.read_to_end(&mut shown).ok();
    child.wait()?;
    Ok(String::from_utf8(shown)?.replace("\r\n", "\n"))
}

fn widest(text: &str) -> usize {
    text.lines().map(|line| line.chars().count()).max().unwrap_or_default()
}

#[test]
fn the_verdict_comes_first_and_each_thing_once() -> Result<()> {
    let run = INCIDENTS.metrics.report(&[])?;
    let text = &run.stdout;
    assert_eq!((run.status.code(), &*run.stderr), (Some(1), ""));
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[0], "✗ Dropped on server-1 by NetworkPolicy (2 of 3 flows failed)");
    assert!(lines[2].starts_with("✗ server-2 → kube-system/rke2-metrics-server"), "{text}");
    assert!(lines[3].starts_with("  dropped on server-1 by the NetworkPolicy"), "{text}");
    for once in ["CIS", "kubectl apply", "server-2's tunnel address", "server-3's tunnel address", "✓"] {
        assert_eq!(text.matches(once).count(), 1, "{once} in\n{text}");
    }
    Ok(())
}

#[test]
fn it_fits_the_terminal_and_has_colour_only_there() -> Result<()> {
    let (metrics, no_colour) = (&INCIDENTS.metrics, [("NO_COLOR", "1")]);
    let piped = plain().command(None).args(["report", "."]).current_dir(&metrics.0).output()?;
    assert_eq!(on_terminal(metrics, 80, &no_colour, &[])?, String::from_utf8(piped.stdout)?);
    assert!(on_terminal(metrics, 80, &[], &[])?.contains("\x1b[31m"));
    assert!(!on_terminal(metrics, 80, &[("TERM", "dumb")], &[])?.contains('\x1b'));
    for (columns, args) in [(80, &[][..]), (80, &["--verbose"]), (64, &[]), (120, &[])] {
        let text = on_terminal(metrics, columns, &no_colour, args)?;
        assert!((columns - 10..=columns).contains(&widest(&text).try_into()?), "{columns} columns:\n{text}");
    }
    assert!(on_terminal(metrics, 80, &[], &["-o", "pcapng"])?.contains("redirect it"));
    Ok(())
}

#[test]
fn verbose_shows_every_hop_and_rule_step() -> Result<()> {
    let [brief, verbose] =
        [&[][..], &["--verbose"]].map(|args| INCIDENTS.metrics.report(args).unwrap().stdout);
    for words in ["reply:", "cali-FORWARD 1", "PREROUTING"] {
        assert!(verbose.contains(words) && !brief.contains(words), "{words} in\n{verbose}");
    }
    Ok(())
}

#[test]
fn control_characters_from_outside_reach_no_terminal() -> Result<()> {
    let is_harmless = |text: &str| !text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}');
    for format in ["text", "json", "html", "junit", "fix"] {
        let run = INCIDENTS.hostile.report(&["--verbose", "-o", format])?;
        assert!(run.stdout.contains("0;title"), "-o {format} has left the hostile text out");
        assert!(is_harmless(&run.stdout) && is_harmless(&run.stderr), "-o {format}: {run:?}");
    }
    for args in [["report", "no\x1b[2Jfile"], ["trace", "--to=\x1b]0;title\x07\u{9b}"]] {
        let run = plain().env("CLICOLOR_FORCE", "1").run(None, &args)?;
        assert_eq!(run.status.code(), Some(2));
        assert!(["\x1b[2J", "\x1b]", "\u{9b}"].iter().all(|it| !run.stderr.contains(it)), "{run:?}");
    }
    Ok(())
}

#[test]
fn where_only_some_fail_it_counts_them_and_draws_no_conclusion_from_two() -> Result<()> {
    let text = INCIDENTS.late.report(&[])?.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["reply dropped on server-2", "(1 of 2 connections)"] {
        assert!(text.contains(words), "{words} in\n{text}");
    }
    assert_eq!(INCIDENTS.late.report(&["-o", "json"])?.json()?.get("comparisons"), None);
    Ok(())
}

#[test]
fn a_scan_fills_no_screens() -> Result<()> {
    let text = INCIDENTS.scan.report(&[])?.stdout;
    assert!(text.lines().count() < 70 && text.contains("more flows with the same verdict"), "{text}");
    Ok(())
}

#[test]
fn a_trace_that_matched_nothing_says_what_it_watched_and_what_to_try() -> Result<()> {
    let run = INCIDENTS.quiet.report(&[])?;
    assert_eq!(run.status.code(), Some(3));
    assert!(["Watched on server-3", "port 9", "Try"].iter().all(|it| run.stdout.contains(it)), "{run:?}");
    Ok(())
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_disk_is() -> Result<()> {
    let run =
        |stdout: Stdio| plain().command(None).arg("report").arg(&INCIDENTS.metrics.0).stdout(stdout).output();
    let closed = run(std::io::pipe()?.1.into())?;
    assert_eq!((closed.status.code(), closed.stderr.len()), (Some(1), 0));
    assert_eq!(run(File::create("/dev/full")?.into())?.status.code(), Some(2));
    Ok(())
}

#[test]
fn each_help_has_examples_and_fits_80_columns() -> Result<()> {
    for command in COMMANDS {
        for flag in ["-h", "--help"] {
            let help = plain().run(None, &[command, flag])?.stdout;
            let usage = help.lines().filter(|line| !line.starts_with("Usage:"));
            assert!(usage.map(widest).all(|width| width <= 80) && help.contains("Examples:"), "{help}");
        }
    }
    Ok(())
}

#[test]
fn the_reference_has_every_option() -> Result<()> {
    let reference = include_str!("../../../docs/reference.md");
    for command in COMMANDS {
        let help = plain().run(None, &[command, "-h"])?.stdout;
        // An option's own line is indented less than what is said about it.
        let options = help.lines().filter_map(|line| line.get(6..)?.split(' ').next()?.strip_prefix("--"));
        for option in options {
            assert!(reference.contains(&format!("--{option}")), "{command} --{option}");
        }
    }
    Ok(())
}

fn piped_through(program: &str, args: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    let mut child =
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().unwrap().write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
fn bash_completes_an_option() -> Result<()> {
    let script = plain().run(None, &["completions", "bash"])?.stdout;
    let tab =
        "COMP_WORDS=(podpath report --fix); COMP_CWORD=2; _podpath podpath --fix report; echo $COMPREPLY";
    assert_eq!(piped_through("bash", &[], &format!("{script}\n{tab}"))?, "--fix-scope\n");
    Ok(())
}

#[test]
fn man_shows_every_command() -> Result<()> {
    if has("man") {
        let page = piped_through("man", &["-E", "ascii", "-l", "-"], &plain().run(None, &["man"])?.stdout)?;
        for words in
            COMMANDS.map(|it| format!("PODPATH {}", it.to_uppercase())).iter().chain([&"--fix-scope".into()])
        {
            assert!(page.contains(words), "{words} is not in\n{page}");
        }
    }
    Ok(())
}
