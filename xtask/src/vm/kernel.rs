//! The kernels that podpath is tested on: Debian's signed images, each with an initrd that mounts
//! this machine's files as its root.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::debian::Release;
use crate::install::{self, Package};
use crate::process::{Run, which};

const INIT: &str = include_str!("init.sh");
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
    /// What the guest sees as /lib/modules.
    pub modules: PathBuf,
}

impl Kernel {
    /// The series, and Debian's release and meta-package for it.
    fn origin(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::V5_10 => ("5.10", "bullseye", "linux-image-amd64"),
            Self::V6_1 => ("6.1", "bookworm", "linux-image-amd64"),
            Self::V6_12 => ("6.12", "bookworm", "linux-image-6.12-amd64"),
        }
    }

    pub fn series(self) -> &'static str {
        self.origin().0
    }

    pub fn install(self) -> Result<Image> {
        // The guest runs this machine's modprobe too.
        install::system(&[Package::new("depmod", "kmod", "kmod")])?;
        let (series, release, meta) = self.origin();
        let recipe = format!("{release} {meta} {BOOT_MODULES:?}\n{INIT}");
        let folder = install::cached(&format!("linux-{series}"), &recipe, |folder| {
            let release = Release::open(release)?;
            // The signed image, for lockdown refuses the modules of the unsigned one.
            let package = release.behind(meta)?;
            release.unpack(&[&package, "busybox-static"], folder)?;
            let version = package.trim_start_matches("linux-image-");
            fs::rename(folder.join(format!("boot/vmlinuz-{version}")), folder.join("vmlinuz"))?;
            kmod("depmod")?.arg("--basedir").arg(folder).arg(version).run()?;
            write_initrd(folder, version)
        })?;
        Ok(Image {
            vmlinuz: folder.join("vmlinuz"),
            initrd: folder.join("initrd"),
            modules: folder.join("lib/modules"),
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
        .args(["-c", "ls | ./busybox cpio -o -H newc"])
        .current_dir(stage)
        .stdout(fs::File::create(folder.join("initrd"))?)
        .stderr(Stdio::null())
        .run()
}
