//! Building podpath, and where the checkout and its build folder are.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::Run;

#[derive(clap::Args)]
pub struct Args {
    /// Optimise, as for a release
    #[arg(long)]
    release: bool,
}

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let profile = if args.release { Profile::Release } else { Profile::Dev };
    println!("{}", podpath(profile)?.display());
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

/// A static podpath, or the one that `PODPATH_BIN` names.
pub fn podpath(profile: Profile) -> Result<PathBuf> {
    if let Some(given) = env::var_os("PODPATH_BIN") {
        return fs::canonicalize(&given).with_context(|| format!("cannot find PODPATH_BIN, {given:?}"));
    }
    let (name, folder) = match profile {
        Profile::Dev => ("dev", "debug"),
        Profile::Release => ("release", "release"),
    };
    // Only the last link needs the flag. In RUSTFLAGS it would build every dependency again.
    // `cargo rustc` insists on a package; podpath's features are those of the whole workspace.
    cargo()
        .args(["rustc", "--locked", "--package", "podpath", "--bin", "podpath", "--profile", name])
        .args(["--", "-C", "target-feature=+crt-static"])
        .run()?;

    // The next plain build puts its own binary in this one's place, so keep it elsewhere.
    let kept = target().join("static").join(folder);
    fs::create_dir_all(&kept)?;
    let kept = kept.join("podpath");
    let fresh = kept.with_extension("new");
    fs::copy(target().join(folder).join("podpath"), &fresh).context("cannot copy the built podpath")?;
    // Renaming works while the old one runs; writing over it does not.
    fs::rename(fresh, &kept)?;
    Ok(kept)
}
