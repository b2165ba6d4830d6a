//! Tests a release as its users get it: from the tarball, the RPM and `cargo install`, each in a folder
//! outside the checkout, podpath has to pass the metrics-server scenario.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::sbom;
use crate::build;
use crate::install::{self, Package};
use crate::process::{Run, as_root};

const SCENARIO: &str = "metrics-server";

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
        as_root("rpm")?.arg("--root").arg(root).args(["--install", "--dbpath=/database"]).arg(rpm).run()?;
        ensure!(root.join("usr/share/man/man1/podpath.1.gz").exists(), "the RPM has no man page");
        Ok(())
    })?;

    verify("cargo install --git", "bin/podpath", |root| {
        let repository = root.join("podpath.git");
        commit_checkout(&repository)?;
        // The build folder is shared, to reuse the dependencies. Cargo would reuse our own crates from it too.
        let own = sbom::Crates::of_podpath()?;
        let own = own.workspace_members().map(|name| format!("--package={name}"));
        build::cargo().args(["clean", "--quiet", "--profile=dev"]).args(own).run()?;
        build::cargo()
            .args(["install", "--locked", "--git", &format!("file://{}", repository.display()), "podpath"])
            .arg("--root")
            .arg(root)
            .args(["--debug", "--target-dir"])
            .arg(build::target())
            .current_dir(root)
            .run()
    })
}

/// A new repository of the files as they are now, which is what the rest of the release was made from.
fn commit_checkout(repository: &Path) -> Result<()> {
    Command::new("git").args(["init", "--quiet", "--bare"]).arg(repository).run()?;
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost", "-c", "commit.gpgsign=false"]);
        git.env("GIT_DIR", repository).env("GIT_WORK_TREE", build::root()).args(arguments).run()
    };
    git(&["add", "--all", ":/"])?;
    git(&["commit", "--quiet", "--message=Test the install"])
}

fn verify(source: &str, podpath: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    eprintln!("xtask: testing podpath from {source}");
    let root = TempDir::with_prefix("podpath-install-")?;
    let root = root.path();
    let result = install(root)
        .and_then(|()| as_root(root.join(podpath))?.args(["verify", SCENARIO]).current_dir(root).run());
    // Some of it belongs to root.
    as_root("rm")?.arg("-rf").arg(root).run()?;
    result
}
