//! Tests a release as its users get it: from the tarball, the RPM and `cargo install`, each in a folder
//! outside the checkout, podpath has to pass the metrics-server scenario. Another processor's podpath
//! runs it in a guest. The tarball's and the RPM's podpath must also find an agent that runs.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::platform::Platform;
use super::{Packages, sbom};
use crate::architecture::Architecture;
use crate::build;
use crate::install::{self, Package};
use crate::process::{Run, as_root};
use crate::vm::{self, Kernel};

const SCENARIO: &str = "metrics-server";

pub fn run(dist: &Path, release: &[Packages]) -> Result<()> {
    install::system(&[install::LAB, &[Package::named("git")]].concat())?;
    Command::new("sha256sum").args(["--check", "--quiet", "SHA256SUMS"]).current_dir(dist).run()?;
    for packages in release {
        from_tarball(&dist.join(&packages.tarball.path), packages.architecture)?;
        from_rpm(&dist.join(&packages.rpm.path), packages.architecture)?;
    }
    from_git()
}

fn from_tarball(tarball: &Path, architecture: Architecture) -> Result<()> {
    verify("the tarball", architecture, "podpath", |root| {
        Command::new("tar")
            .args(["-xz", "--strip-components=1", "-f"])
            .arg(tarball)
            .current_dir(root)
            .run()?;
        // A root with no C library in it shows that the binary is static.
        if architecture == Architecture::HOST {
            as_root("chroot")?.arg(root).args(["/podpath", "--version"]).run()?;
            as_root("chroot")?.arg(root).arg(format!("/{}", architecture.agent())).arg("--version").run()?;
            finds_its_agent(&root.join("podpath"), &root.join(architecture.agent()))
        } else {
            in_guest(architecture, &root.join("podpath"), &["chroot", vm::PROGRAMS, "/podpath", "--version"])
        }
    })
}

fn from_rpm(rpm: &Path, architecture: Architecture) -> Result<()> {
    verify("the RPM", architecture, "usr/bin/kubectl-podpath", |root| {
        // An empty root has no package that could meet a requirement.
        let mut install = as_root("rpm")?;
        install.arg("--root").arg(root).args(["--install", "--dbpath=/database"]);
        install.args((architecture != Architecture::HOST).then_some("--ignorearch")).arg(rpm).run()?;
        ensure!(root.join("usr/share/man/man1/podpath.1.gz").exists(), "the RPM has no man page");
        let agent = root.join("usr/lib/podpath").join(architecture.agent());
        ensure!(agent.exists(), "the RPM has no agent");
        if architecture == Architecture::HOST {
            finds_its_agent(&root.join("usr/bin/kubectl-podpath"), &agent)?;
        }
        Ok(())
    })
}

/// Empties the agent. `check` then refuses that file by its name, before it reads a kubeconfig.
fn finds_its_agent(podpath: &Path, agent: &Path) -> Result<()> {
    as_root("truncate")?.arg("--size=0").arg(agent).run()?;
    let output = Command::new(podpath).args(["check", "dns", "--kubeconfig=/dev/null"]).output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    let expected = format!("{} is not a Linux program", agent.canonicalize()?.display());
    ensure!(message.contains(&expected), "{} does not use {}: {message}", podpath.display(), agent.display());
    Ok(())
}

fn from_git() -> Result<()> {
    verify("cargo install --git", Architecture::HOST, "bin/podpath", |root| {
        let repository = root.join("podpath.git");
        commit_checkout(&repository)?;
        // The build folder is shared, to reuse the dependencies. Cargo would reuse our own crates from it too.
        let own = sbom::Crates::of_podpath(Platform::Linux(Architecture::HOST))?;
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

fn verify(
    source: &str,
    architecture: Architecture,
    podpath: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    eprintln!("xtask: testing podpath from {source}, on {}", architecture.name());
    let root = TempDir::with_prefix("podpath-install-")?;
    let root = root.path();
    let result = install(root).and_then(|()| {
        if architecture == Architecture::HOST {
            as_root(root.join(podpath))?.args(["verify", SCENARIO]).current_dir(root).run()
        } else {
            in_guest(architecture, &root.join(podpath), &["podpath", "verify", SCENARIO])
        }
    });
    // Some of it belongs to root.
    as_root("rm")?.arg("-rf").arg(root).run()?;
    result
}

fn in_guest(architecture: Architecture, podpath: &Path, command: &[&str]) -> Result<()> {
    let guest = vm::Args { arch: architecture, ..vm::Args::new(Kernel::V6_1, command) };
    let code = vm::boot(&guest, podpath)?;
    ensure!(code == 0, "`{}` ended with {code} on {}", command.join(" "), architecture.name());
    Ok(())
}
