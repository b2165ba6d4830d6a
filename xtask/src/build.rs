//! Building podpath and its agent, and where the checkout and its build folder are.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::architecture::Architecture;
use crate::install::{self, Package};
use crate::probes;
use crate::process::Run;

#[derive(clap::Args)]
pub struct Args {
    /// Optimise, as for a release
    #[arg(long)]
    release: bool,
    /// The processor to build for
    #[arg(long, value_enum, default_value_t = Architecture::HOST)]
    arch: Architecture,
    /// Build only the agent that `podpath check` sends to the nodes
    #[arg(long)]
    agent: bool,
}

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dev => "dev",
            Self::Release => "release",
        }
    }

    fn folder(self) -> &'static str {
        match self {
            Self::Dev => "debug",
            Self::Release => "release",
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let profile = if args.release { Profile::Release } else { Profile::Dev };
    let built = if args.agent { agent(args.arch, profile) } else { podpath_for(args.arch, profile) };
    println!("{}", built?.display());
    Ok(ExitCode::SUCCESS)
}

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// Cargo's build folder.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Cargo, at the top of the checkout. Select with `--bin` or `--test`: `--package` changes the
/// dependencies' features, and so builds them all again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(root());
    cargo
}

/// A static podpath with its agent beside it, or the one that `PODPATH_BIN` names.
pub fn podpath(profile: Profile) -> Result<PathBuf> {
    podpath_for(Architecture::HOST, profile)
}

pub fn podpath_for(architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    if let Some(given) = given()? {
        return Ok(given);
    }
    let podpath = static_program("podpath", "podpath", architecture, profile)?;
    // Always both, or `check` would send an agent of older sources.
    agent(architecture, profile).map(|_| podpath)
}

/// The podpath that `PODPATH_BIN` names.
pub fn given() -> Result<Option<PathBuf>> {
    let find =
        |given| fs::canonicalize(&given).with_context(|| format!("cannot find PODPATH_BIN, {given:?}"));
    env::var_os("PODPATH_BIN").map(find).transpose()
}

pub fn agent_beside(podpath: &Path, architecture: Architecture) -> Option<PathBuf> {
    Some(podpath.with_file_name(architecture.agent())).filter(|agent| agent.exists())
}

/// The agent for this machine's processor, which only the podpath of `PODPATH_BIN` can lack.
pub fn host_agent(podpath: &Path) -> Result<PathBuf> {
    agent_beside(podpath, Architecture::HOST).with_context(|| {
        format!(
            "there is no {} beside {}; `cargo xtask build` makes both",
            Architecture::HOST.agent(),
            podpath.display()
        )
    })
}

fn agent(architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    static_program("podpath-agent", &architecture.agent(), architecture, profile)
}

/// Builds the package's program, and keeps it as `name`.
fn static_program(
    package: &str,
    name: &str,
    architecture: Architecture,
    profile: Profile,
) -> Result<PathBuf> {
    let (mut cargo, mut built, folder) = (cargo(), target(), profile.folder());
    // `cargo rustc` requires a package.
    cargo.args(["rustc", "--locked", "--package", package, "--bin", package, "--profile", profile.name()]);
    if architecture != Architecture::HOST {
        ensure!(architecture == Architecture::Arm64, "build for amd64 on an amd64 machine");
        cross_compile(&mut cargo)?;
        // proc-macro2 watches RUSTC_BOOTSTRAP. In one folder, this build and the native one would each redo the other.
        built.push("cross");
        cargo.arg("--target-dir").arg(&built);
        built.push(architecture.target());
    }
    // Only the last link needs the flag. In RUSTFLAGS it would build every dependency again.
    cargo.args(["--", "-C", "target-feature=+crt-static"]);
    // On arm64 a static binary has a fixed address, and so no relocations to pack.
    if architecture == Architecture::Amd64 && glibc_reads_packed_relocations() {
        cargo.args(["-C", "link-arg=-Wl,-z,pack-relative-relocs"]);
    }
    cargo.run()?;

    // The next plain build puts its own binary in this one's place, so keep it elsewhere.
    let kept = built.join("static").join(folder);
    fs::create_dir_all(&kept)?;
    let kept = kept.join(name);
    let fresh = kept.with_extension("new");
    fs::copy(built.join(folder).join(package), &fresh)
        .with_context(|| format!("cannot copy the built {package}"))?;
    // Renaming works while the old one runs; writing over it does not.
    fs::rename(fresh, &kept)?;
    Ok(kept)
}

/// A static binary relocates itself, with the code of this machine's glibc. Before 2.36 that code ignores packed
/// relocations, and the binary crashes at its start.
fn glibc_reads_packed_relocations() -> bool {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").read().unwrap_or_default();
    let minor = answer.strip_prefix("glibc 2.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    minor.is_some_and(|minor| minor >= 36)
}

/// One of the test programs in tests/tests.
pub fn test(name: &str) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["test", "--workspace", "--no-run", "--test", name]);
    executable(cargo, name, &[])
}

/// Runs cargo, with `last` at the end of its arguments, and returns the path of the executable `target`.
pub fn executable(mut cargo: Command, target: &str, last: &[&str]) -> Result<PathBuf> {
    let messages = cargo.args(["--locked", "--message-format=json-render-diagnostics"]).args(last).read()?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut own = messages.filter(|message| message["target"]["name"] == target);
    let path = own.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.with_context(|| format!("cargo built no {target}"))
}

fn cross_compile(cargo: &mut Command) -> Result<()> {
    const COMPILER: &str = "aarch64-linux-gnu-gcc";
    install::system(&[
        Package::debian(COMPILER, "gcc-aarch64-linux-gnu"),
        Package::debian("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
    ])?;
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER);
    for_targets(cargo, &[&Architecture::Arm64.target()])
}

/// Has cargo compile for other targets than this machine's.
pub fn for_targets(cargo: &mut Command, targets: &[&str]) -> Result<()> {
    let mut lacks_library = false;
    for target in targets {
        cargo.args(["--target", target]);
        let library = Command::new("rustc").args(["--print", "target-libdir", "--target", target]).read()?;
        lacks_library |= !Path::new(&library).exists();
    }
    if lacks_library {
        // Without `rustup target add`, the standard library is built too, as it is for the probes.
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", probes::rust_src()?);
    }
    Ok(())
}
