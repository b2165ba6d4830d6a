//! `cargo xtask probes`: builds the BPF object. It is committed, with a digest of what it was built from, so
//! that podpath itself builds on stable Rust without LLVM. With the same rustc and bpf-linker, every checkout
//! builds the same bytes.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::build::{root, target};
use crate::install::{self, Package};
use crate::process::{Run, search_path, which};

const OBJECT: &str = "tracer/capture/src/probes/probes.bpf.o";
const DIGEST: &str = "tracer/capture/src/probes/probes.sha256";
const RUSTC_WRAPPER: &str = "tracer-ebpf/rustc-wrapper";
const SOURCES: [&str; 5] =
    ["common/src", "tracer-ebpf/src", "tracer-ebpf/Cargo.toml", "tracer-ebpf/Cargo.lock", RUSTC_WRAPPER];
const TARGET: &str = "bpfel-unknown-none";
const LINKER: &str = "bpf-linker@0.13.0";

/// bpf-linker reads rustc's bitcode, so it needs rustc's own version of LLVM.
const LLVM: &str = "22";
const LLVM_PACKAGES: &[Package] = &[
    Package::new("llvm-config-22", "llvm-22-dev", "llvm22-devel"),
    Package::new("/usr/lib/llvm-22/lib/libPolly.a", "libpolly-22-dev", "llvm22-polly-devel"),
];

const OBJCOPY: &str = "llvm-objcopy-22";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail unless the rebuilt object is the same as the committed one
    #[arg(long, conflicts_with = "lint")]
    check: bool,
    /// Check the probes' format and lints instead
    #[arg(long)]
    lint: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.lint {
        lint()?;
    } else if args.check {
        check(&build()?)?;
    } else {
        update(&build()?)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Builds the object under the build folder, installs what that takes, and returns its path.
fn build() -> Result<PathBuf> {
    let mut linker = std::ffi::OsString::from("-Clinker=");
    linker.push(bpf_linker()?);
    cargo("rustc")?.args(["--bin", "probes", "--"]).arg(linker).arg("-Clink-arg=--btf").run()?;
    let built = strip(&target().join("probes").join(TARGET).join("release/probes"))?;
    let object = fs::read(&built)?;
    for path in source_folders()?.into_iter().chain([cargo_home()?]) {
        let path = path.to_string_lossy();
        let is_named = object.windows(path.len()).any(|bytes| bytes == path.as_bytes());
        ensure!(!is_named, "the object names {path}, a folder of this machine");
    }
    Ok(built)
}

/// Users get the committed object, so it must be exactly what the sources build.
fn check(built: &Path) -> Result<()> {
    let committed = fs::read(root().join(OBJECT)).with_context(|| format!("cannot read {OBJECT}"))?;
    ensure!(
        fs::read(built)? == committed,
        "{OBJECT} differs from the rebuilt {}, because the sources, rustc or bpf-linker changed; \
         run `cargo xtask probes`, and commit the result",
        built.display()
    );
    eprintln!("xtask: the rebuilt object is the same as {OBJECT}");
    Ok(())
}

/// Replaces the committed object and its digest.
fn update(built: &Path) -> Result<()> {
    let object = fs::read(built)?;
    // An unchanged file keeps its time, so that podpath is not built again.
    if fs::read(root().join(OBJECT)).ok().as_ref() != Some(&object) {
        fs::write(root().join(OBJECT), &object)?;
    }
    fs::write(root().join(DIGEST), digest()?)?;
    eprintln!("xtask: built {OBJECT}");
    Ok(())
}

/// Writes a copy of the object without DWARF and BTF's line table, and returns its path. An empty `asm!` gives
/// one instruction two lines, and the kernel refuses a program for that.
fn strip(built: &Path) -> Result<PathBuf> {
    install::system(&[Package::new(OBJCOPY, "llvm-22", "llvm22")])?;
    let (tables, output) = (built.with_extension("tables"), built.with_extension("stripped"));
    let objcopy = |option: &str| {
        let mut command = Command::new(OBJCOPY);
        command.args(["--strip-debug", "--remove-section=.rel.BTF.ext", option]);
        command.arg(format!(".BTF.ext={}", tables.display())).arg(built).arg(&output).run()
    };
    objcopy("--dump-section")?;
    let mut bytes = fs::read(&tables)?;
    let header = bytes.as_chunks_mut().0.first_chunk_mut().context("the object's .BTF.ext has no header")?;
    let [_, header_length, _, _, lines_at, lines_length, relocations_at, _] = header;
    let end = u32::from_le_bytes(*header_length) + u32::from_le_bytes(*lines_at);
    (*lines_length, *relocations_at) = ([0; 4], *lines_at);
    fs::write(&tables, &bytes[..end as usize])?;
    objcopy("--update-section")?;
    Ok(output)
}

/// `cargo fmt --check` and clippy, for the workspace that the probes have to themselves.
fn lint() -> Result<()> {
    Command::new("cargo").current_dir(root().join("tracer-ebpf")).args(["fmt", "--check"]).run()?;
    cargo("clippy")?.args(["--", "-D", "warnings"]).run()
}

fn cargo(subcommand: &str) -> Result<Command> {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(root().join("tracer-ebpf")).arg(subcommand);
    cargo.args(["--release", "--locked", "--target", TARGET, "-Zbuild-std=core"]);
    cargo.arg("--target-dir").arg(target().join("probes"));
    cargo.env("RUSTC_WRAPPER", root().join(RUSTC_WRAPPER));
    // There is no prebuilt `core` for BPF, and building it is not stable.
    cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src()?);
    // aya-ebpf wants to know an architecture, for `pt_regs`. The probes get that layout from BTF instead.
    let mut flags = vec!["--cfg=bpf_target_arch=\"x86_64\"".to_owned(), "-Zlocation-detail=none".to_owned()];
    // BTF names the sources' files, and quotes their lines if the names lead to them.
    flags.extend(
        source_folders()?.iter().map(|folder| format!("--remap-path-prefix={}=src", folder.display())),
    );
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

/// Where this machine has the probes' sources, their dependencies' and the standard library's.
fn source_folders() -> Result<Vec<PathBuf>> {
    let registries = fs::read_dir(cargo_home()?.join("registry/src")).into_iter().flatten().flatten();
    Ok([root().to_owned(), rust_src()?].into_iter().chain(registries.map(|entry| entry.path())).collect())
}

/// The standard library's source: rustup's, or else conda-forge's, outside the toolchain.
pub fn rust_src() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(&Command::new("rustc").args(["--print", "sysroot"]).read()?).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    let version = Command::new("rustc").arg("--version").read()?;
    let version = version.split(' ').nth(1).context("rustc names no version")?;
    if which("micromamba").is_some() {
        return Ok(install::conda("rust-src", &["--no-deps", &format!("rust-src={version}")])?.join(LIBRARY));
    }
    eprintln!("xtask: installing with rustup: rust-src");
    Command::new("rustup").args(["component", "add", "rust-src"]).run()?;
    Ok(own)
}

fn bpf_linker() -> Result<PathBuf> {
    if let Some(installed) = which("bpf-linker") {
        return Ok(installed);
    }
    install::system(LLVM_PACKAGES)?;
    let prefix = install::cached("bpf-linker", &format!("{LINKER} llvm-{LLVM}"), |prefix| {
        eprintln!("xtask: installing with cargo into {}: {LINKER}", prefix.display());
        let llvm = Command::new(format!("llvm-config-{LLVM}")).arg("--bindir").read()?;
        Command::new("cargo")
            .args(["install", LINKER, "--no-default-features", "--features", &format!("llvm-{LLVM}")])
            .arg("--root")
            .arg(prefix)
            .env("PATH", env::join_paths([PathBuf::from(llvm)].into_iter().chain(search_path()))?)
            // LLVM does the work, so the linker's own code need not be fast.
            .envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")])
            .run()
    })?;
    Ok(prefix.join("bin/bpf-linker"))
}

fn cargo_home() -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    home.context("cargo has no home; set CARGO_HOME")
}

/// The SHA-256 of the object and of each source, as `sha256sum` prints them.
fn digest() -> Result<String> {
    let mut files = vec![PathBuf::from(OBJECT)];
    for source in SOURCES.map(Path::new) {
        match fs::read_dir(root().join(source)) {
            Ok(folder) => files.extend(folder.flatten().map(|entry| source.join(entry.file_name()))),
            Err(_) => files.push(source.to_owned()),
        }
    }
    files.sort();
    let line = |file: &PathBuf| {
        let bytes = fs::read(root().join(file)).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(format!("{}  {}\n", hex::encode(Sha256::digest(bytes)), file.display()))
    };
    files.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_object_was_built_from_these_sources() {
        let committed = fs::read_to_string(root().join(DIGEST)).unwrap();
        assert_eq!(committed, digest().unwrap(), "the BPF object is stale: run `cargo xtask probes`");
    }
}
