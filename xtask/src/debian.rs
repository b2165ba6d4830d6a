//! Unpacks packages of any Debian release into a folder, with an apt state of its own. It needs no
//! root, and the machine's packages and sources stay as they are.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::architecture::Architecture;
use crate::install::{self, Package};
use crate::process::{Run, which};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// One release's packages for one processor, with its security updates.
pub struct Release {
    name: &'static str,
    architecture: Architecture,
    state: TempDir,
}

impl Release {
    pub fn open(name: &'static str, architecture: Architecture) -> Result<Self> {
        ensure!(which("apt-get").is_some(), "fetching from Debian {name} needs apt; run this on Debian");
        install::system(&[Package::debian(KEYRING, "debian-archive-keyring")])?;
        let known = Command::new("apt-get")
            .args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
            .read()?;
        let mirror = |archive| {
            let found = known.lines().find(|uri| uri.trim_end_matches('/').ends_with(archive));
            found.with_context(|| format!("none of apt's sources ends in {archive}; add a Debian mirror"))
        };
        let options = format!("[arch={} signed-by={KEYRING}]", architecture.name());
        let sources = format!(
            "deb {options} {} {name} main\ndeb {options} {} {name}-security main\n",
            mirror("/debian")?,
            mirror("/debian-security")?,
        );

        let state = TempDir::new()?;
        fs::write(state.path().join("sources.list"), sources)?;
        for folder in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(state.path().join(folder))?;
        }
        let release = Self { name, architecture, state };
        release.apt("apt-get").args(["-qq", "update"]).stdout(io::stderr()).run()?;
        Ok(release)
    }

    /// The package that a meta-package currently depends on.
    pub fn resolve_meta_package(&self, meta: &str) -> Result<String> {
        let relations = self.apt("apt-cache").args(["depends", meta]).read()?;
        let name = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(name.with_context(|| format!("Debian {} has no {meta}", self.name))?.to_owned())
    }

    /// Unpacks just these packages.
    pub fn unpack(&self, packages: &[&str], into: &Path) -> Result<()> {
        self.fetch(&["download"], packages, into)
    }

    /// Unpacks these packages and all that they need, down to the C library.
    pub fn unpack_with_dependencies(&self, packages: &[&str], into: &Path) -> Result<()> {
        self.fetch(&["install", "--download-only", "--no-install-recommends"], packages, into)
    }

    fn fetch(&self, how: &[&str], packages: &[&str], into: &Path) -> Result<()> {
        eprintln!(
            "xtask: unpacking from Debian {} into {}: {}",
            self.name,
            into.display(),
            packages.join(" ")
        );
        let archives = self.state.path().join("archives");
        let mut apt = self.apt("apt-get");
        apt.arg("-qq").args(how).args(packages).current_dir(&archives).stdout(io::stderr()).run()?;
        for entry in fs::read_dir(archives)? {
            let deb = entry?.path();
            if deb.extension().is_some_and(|extension| extension == "deb") {
                Command::new("dpkg-deb").arg("--extract").arg(&deb).arg(into).run()?;
                fs::remove_file(deb)?;
            }
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let state = self.state.path().display();
        let mut apt = Command::new(program);
        for option in [
            format!("Dir::State={state}"),
            format!("Dir::Cache={state}"),
            format!("Dir::Etc::SourceList={state}/sources.list"),
            format!("Dir::Etc::SourceParts={state}/empty"),
            "Dir::State::status=/dev/null".to_owned(),
            format!("APT::Architecture={}", self.architecture.name()),
            // apt's own download user cannot enter a private folder.
            "APT::Sandbox::User=root".to_owned(),
        ] {
            apt.args(["-o", &option]);
        }
        apt
    }
}
