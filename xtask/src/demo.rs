//! The founding incident from start to end: three RKE2 servers as network namespaces, real probes and real packets.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use podpath_lab::scenarios::founding::{self, METRICS, PORT, SERVERS};
use podpath_lab::{Client, Cluster, Lab, Podpath, Seen, Serve, Wiring, in_parallel};

use crate::build::{self, Profile};
use crate::install;
use crate::process::{Run, as_root, exit_code, search_path};

pub fn run() -> Result<ExitCode> {
    install::system(install::LAB)?;
    let (podpath, folder) = (build::podpath(Profile::Dev)?, build::target().join("demo"));
    if !geteuid().is_root() {
        return through_sudo(&podpath);
    }
    if folder.exists() {
        fs::remove_dir_all(&folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    // The report quotes its own command line, which reads better with short paths.
    env::set_current_dir(build::root())?;
    let short = |path: &Path| path.strip_prefix(build::root()).unwrap_or(path).to_owned();
    let (podpath, folder) = (short(&podpath), short(&folder));
    play(&Podpath::new(&podpath), &folder)?;
    give_to_user(&folder)?;
    println!("\nThe recordings are in {}. Try:", folder.display());
    println!("  {} report {} -o html > report.html", podpath.display(), folder.join("before").display());
    Ok(ExitCode::SUCCESS)
}

fn play(podpath: &Podpath, folder: &Path) -> Result<()> {
    heading("Three RKE2 servers with Calico and the CIS profile, as network namespaces");
    let mut lab = Lab::up(founding::rke2(Cluster::new(Wiring::CALICO)))?;
    let _server = lab.serve(METRICS, Serve::Tcp, PORT)?;
    println!("metrics-server runs on {}, at {}:{PORT}.", SERVERS[0], lab.ip(METRICS)?);

    heading("Trace all three, while each calls metrics-server");
    let before = trace(&lab, podpath, [Seen::Answered, Seen::Timeout, Seen::Timeout], folder.join("before"))?;
    report(podpath, &before, 1)?;

    heading(&format!("podpath report {} -o fix", before.display()));
    let fix = podpath.command(None).arg("report").arg(&before).args(["-o", "fix"]).read()?;
    println!("{fix}");
    lab.apply(&fix)?;

    heading("Apply that policy, and trace again");
    let after = trace(&lab, podpath, [Seen::Answered; 3], folder.join("after"))?;
    report(podpath, &after, 0)
}

/// Records one call from each server, and returns the folder with the recordings and the cluster's objects.
fn trace(lab: &Lab, podpath: &Podpath, expected: [Seen; 3], folder: PathBuf) -> Result<PathBuf> {
    let target = (lab.ip(METRICS)?, PORT);
    let selector = format!("{}:{PORT}", target.0);
    println!("podpath trace --to {selector} -w NODE.podpath");
    let recording = lab.record(podpath, &SERVERS, &["--to", &selector])?;
    let calls: Vec<_> = in_parallel(SERVERS.into_iter().zip(expected), |(server, expected)| {
        Client::tcp(target).awaiting(expected).run(lab.at(server)?)
    })?;
    for ((server, call), expected) in SERVERS.into_iter().zip(calls).zip(expected) {
        match call.seen {
            seen if seen != expected => bail!("the client on {server} saw {seen:?}, not {expected:?}"),
            Seen::Answered => println!("  {server}: answered"),
            _ => println!("  {server}: timed out"),
        }
    }
    recording.stop()?;
    lab.write_objects()?;
    lab.scratch().keep(&folder)?;
    Ok(folder)
}

/// Prints the report, which must end with this exit code.
fn report(podpath: &Podpath, folder: &Path, code: i32) -> Result<()> {
    heading(&format!("podpath report {}", folder.display()));
    let status = podpath.command(None).arg("report").arg(folder).finish()?;
    ensure!(status.code() == Some(code), "the report ended with {status}, not {code}");
    Ok(())
}

fn heading(text: &str) {
    println!("\n== {text}\n");
}

/// Only the demo runs as root, so that the rest of target/ stays the user's own.
fn through_sudo(podpath: &Path) -> Result<ExitCode> {
    eprintln!("xtask: the demo loads probes and makes network namespaces, so it runs through sudo");
    let variables = [
        ("PATH=", env::join_paths(search_path())?),
        ("PODPATH_BIN=", podpath.into()),
        ("CARGO_TARGET_DIR=", build::target().into()),
    ];
    let variables = variables.map(|(name, value)| [name.into(), value].into_iter().collect::<OsString>());
    Ok(exit_code(as_root("env")?.args(variables).arg(env::current_exe()?).arg("demo").finish()?))
}

/// Recordings are for their owner's eyes only.
fn give_to_user(folder: &Path) -> Result<()> {
    let (Ok(user), Ok(group)) = (env::var("SUDO_UID"), env::var("SUDO_GID")) else { return Ok(()) };
    std::process::Command::new("chown").args(["-R", &format!("{user}:{group}")]).arg(folder).run()
}
