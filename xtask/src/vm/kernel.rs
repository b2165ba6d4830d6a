//! The kernels that podpath is tested on: Debian's signed images, each with an initrd that mounts
//! this machine's files as its root.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::architecture::Architecture;
use crate::debian::Release;
use crate::install::{self, Package};
use crate::process::{Run, which};

const INIT: &str = include_str!("init.sh");
/// What a node has besides the lab's programs. podpath looks for `sysctl`, from procps, before it offers a fix with it.
const BASE_SYSTEM: [&str; 6] = ["base-files", "coreutils", "dash", "netbase", "procps", "util-linux"];
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kernel {
    /// No drop reasons and no module BTF, like SLES 15 SP4
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

/// A kernel's files in the cache.
pub struct Image {
    pub vmlinuz: PathBuf,
    pub initrd: PathBuf,
    /// What the guest sees as its root.
    pub root: PathBuf,
    /// Where the kernel's modules are, inside that root.
    pub modules: PathBuf,
}

impl Kernel {
    /// The series, and Debian's release and meta-package for it.
    fn origin(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::V5_10 => ("5.10", "bullseye", "linux-image"),
            Self::V6_1 => ("6.1", "bookworm", "linux-image"),
            Self::V6_12 => ("6.12", "bookworm", "linux-image-6.12"),
        }
    }

    pub fn series(self) -> &'static str {
        self.origin().0
    }

    pub fn install(self, architecture: Architecture) -> Result<Image> {
        let programs = [install::LAB, install::GUEST].concat();
        install::system(&[&programs[..], &[Package::named("cpio")]].concat())?;
        let (series, release, meta) = self.origin();
        let (name, foreign) = (architecture.name(), architecture != Architecture::HOST);
        let meta = format!("{meta}-{name}");
        // Another processor cannot run this machine's programs, so that guest gets a root of its own.
        let own_root = programs.iter().map(Package::debian_name).chain(BASE_SYSTEM);
        let own_root: Vec<_> = own_root.filter(|_| foreign).collect();
        let recipe = format!("{release} {meta} {own_root:?} {BOOT_MODULES:?}\n{INIT}");
        let folder = install::cached(&format!("linux-{series}-{name}"), &recipe, |folder| {
            let release = Release::open(release, architecture)?;
            if foreign {
                release.unpack_with_dependencies(&own_root, folder)?;
            }
            // The signed image, because lockdown refuses the modules of the unsigned one.
            let package = release.resolve_meta_package(&meta)?;
            release.unpack(&[&package, "busybox-static"], folder)?;
            let version = package.trim_start_matches("linux-image-");
            fs::rename(folder.join(format!("boot/vmlinuz-{version}")), folder.join("vmlinuz"))?;
            kmod("depmod")?.arg("--basedir").arg(folder).arg(version).run()?;
            write_initrd(folder, version)
        })?;
        let top = Path::new("/");
        let (root, unpacked) = if foreign { (&*folder, top) } else { (top, &*folder) };
        Ok(Image {
            vmlinuz: folder.join("vmlinuz"),
            initrd: folder.join("initrd"),
            root: root.to_owned(),
            modules: unpacked.join("lib/modules"),
        })
    }
}

fn kmod(program: &str) -> Result<Command> {
    Ok(Command::new(which(program).with_context(|| format!("{program} is missing; install kmod"))?))
}

fn write_initrd(folder: &Path, version: &str) -> Result<()> {
    let stage = TempDir::new()?;
    let stage = stage.path();
    fs::copy(folder.join("bin/busybox"), stage.join("busybox"))?;
    fs::write(stage.join("init"), INIT)?;
    fs::set_permissions(stage.join("init"), fs::Permissions::from_mode(0o755))?;

    let steps = kmod("modprobe")?
        .args(["--show-depends", "--config", "/dev/null", "--set-version", version, "--dirname"])
        .arg(folder)
        .arg("--all")
        .args(BOOT_MODULES)
        .read()?;
    let mut seen = HashSet::new();
    let modules = steps.lines().filter_map(|step| step.trim().strip_prefix("insmod "));
    for (order, module) in modules.filter(|module| seen.insert(*module)).enumerate() {
        let name = module.rsplit('/').next().unwrap_or(module);
        fs::copy(module, stage.join(format!("module-{order:02}-{name}")))?;
    }

    Command::new("sh")
        .args(["-c", "ls | cpio --quiet -o -H newc"])
        .current_dir(stage)
        .stdout(fs::File::create(folder.join("initrd"))?)
        .run()
}
