//! Tries a release as its users get it: from the tarball, the RPM and `cargo install`, each in a folder
//! outside the checkout, podpath has to run the founding incident.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::build;
use crate::install::{self, Package};
use crate::process::{Run, as_root};

const INCIDENT: &str = "incident";

pub fn run(dist: &Path, tarball: &Path, rpm: &Path) -> Result<()> {
    install::system(&[install::LAB, &[Package::named("git")]].concat())?;
    Command::new("sha256sum").args(["--check", "--quiet", "SHA256SUMS"]).current_dir(dist).run()?;

    verify("the tarball", "podpath", |root| {
        Command::new("tar")
            .args(["-xz", "--strip-components=1", "-f"])
            .arg(tarball)
            .current_dir(root)
            .run()?;
        // A root with no C library in it shows that the binary is static.
        as_root("chroot")?.arg(root).args(["/podpath", "--version"]).run()
    })?;

    verify("the RPM", "usr/bin/kubectl-podpath", |root| {
        // An empty root has no package that could meet a requirement.
        as_root("rpm")?.arg("--root").arg(root).args(RPM_OPTIONS).arg(rpm).run()?;
        ensure!(root.join("usr/share/man/man1/podpath.1.gz").exists(), "the RPM has no man page");
        Ok(())
    })?;

    verify("cargo install, of the last commit", "bin/podpath", |root| {
        build::cargo()
            .args(["install", "--locked", "--git", &format!("file://{}", build::root().display()), "podpath"])
            .arg("--root")
            .arg(root)
            // Only the registry's crates are taken from there: those from git are other packages to cargo.
            .arg("--target-dir")
            .arg(build::target())
            .current_dir(root)
            .run()
    })
}

/// Debian's rpm installs only when told that it is meant, and SUSE's does not know that flag.
const RPM_OPTIONS: [&str; 2] = ["--install", "--dbpath=/database"];

fn verify(source: &str, podpath: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    eprintln!("xtask: trying podpath from {source}");
    let root = TempDir::with_prefix("podpath-trial-")?;
    let root = root.path();
    let tried = install(root)
        .and_then(|()| as_root(root.join(podpath))?.args(["verify", INCIDENT]).current_dir(root).run());
    // Some of it belongs to root.
    as_root("rm")?.arg("-rf").arg(root).run()?;
    tried
}
