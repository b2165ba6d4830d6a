//! Installs what a task lacks, and says so first: system packages through apt or zypper, and
//! conda-forge's through micromamba into a cache that outlives `target/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};

use crate::architecture::Architecture;
use crate::debian::Release;
use crate::process::{Run, as_root, which};

/// A system package, known by a program or an absolute path that it provides.
#[derive(Clone, Copy)]
pub struct Package {
    provides: &'static str,
    debian: &'static str,
    suse: Option<&'static str>,
}

impl Package {
    pub const fn new(provides: &'static str, debian: &'static str, suse: &'static str) -> Self {
        Self { provides, debian, suse: Some(suse) }
    }

    /// A package that SUSE does not have.
    pub const fn debian(provides: &'static str, debian: &'static str) -> Self {
        Self { provides, debian, suse: None }
    }

    /// A package that has its program's name everywhere.
    pub const fn named(name: &'static str) -> Self {
        Self::new(name, name, name)
    }

    pub fn debian_name(&self) -> &'static str {
        self.debian
    }
}

/// What the lab runs to connect its nodes and write their rules.
pub const LAB: &[Package] = &[
    Package::new("ip", "iproute2", "iproute2"),
    Package::new("iptables-legacy-save", "iptables", "iptables"),
    Package::new("nft", "nftables", "nftables"),
    Package::new("conntrack", "conntrack", "conntrack-tools"),
    Package::named("ipset"),
    Package::named("ethtool"),
];

/// What a guest also needs, for the networks that are tested only there.
pub const GUEST: &[Package] = &[
    Package::new("depmod", "kmod", "kmod"),
    Package::new("wg", "wireguard-tools", "wireguard-tools"),
    Package::named("ipvsadm"),
];

/// Installs those of `packages` that are missing.
pub fn system(packages: &[Package]) -> Result<()> {
    let missing: Vec<_> = packages.iter().filter(|package| which(package.provides).is_none()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let provided = missing.iter().map(|package| package.provides).collect::<Vec<_>>().join(", ");
    if which("apt-get").is_some() {
        let names: Vec<_> = missing.iter().map(|package| package.debian).collect();
        eprintln!("xtask: installing with apt: {}", names.join(" "));
        // One broken third-party source fails the update, and need not stop the install.
        apt_get()?.arg("update").finish()?;
        apt_get()?.args(["install", "--no-install-recommends"]).args(names).run()?;
    } else if which("zypper").is_some() {
        let names: Option<Vec<_>> = missing.iter().map(|package| package.suse).collect();
        let names = names.with_context(|| format!("this needs Debian, for {provided}"))?;
        eprintln!("xtask: installing with zypper: {}", names.join(" "));
        let install = ["--non-interactive", "install", "--no-recommends"];
        as_root("zypper")?.args(install).args(names).stdout(io::stderr()).run()?;
    } else {
        bail!("this machine has neither apt nor zypper; install these yourself: {provided}");
    }
    for Package { provides, .. } in missing {
        ensure!(which(provides).is_some(), "{provides} is still missing; install it yourself");
    }
    Ok(())
}

fn apt_get() -> Result<Command> {
    let mut apt = as_root("env")?;
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]);
    apt.stdout(io::stderr());
    Ok(apt)
}

/// The prefix of a conda-forge environment made from `arguments`: packages such as `etcd=3.5`, and
/// perhaps `--no-deps`. Its programs are in `bin/`.
pub fn conda(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let recipe = arguments.join(" ");
    cached(name, &recipe, |prefix| {
        let micromamba = which("micromamba")
            .with_context(|| format!("{recipe} comes from conda-forge; install micromamba to fetch it"))?;
        eprintln!("xtask: installing from conda-forge into {}: {recipe}", prefix.display());
        // micromamba refuses a folder that it did not make.
        fs::remove_dir(prefix)?;
        Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
            .arg("--prefix")
            .arg(prefix)
            .args(arguments)
            .stdout(io::stderr())
            .run()
    })
}

/// The folder that has it. Installed, Debian's package would start a server on the machine.
pub fn promtool() -> Result<PathBuf> {
    if let Some(folder) = which("promtool").as_deref().and_then(Path::parent) {
        return Ok(folder.to_owned());
    }
    let unpack =
        |folder: &Path| Release::open("bookworm", Architecture::HOST)?.unpack(&["prometheus"], folder);
    Ok(cached("promtool", "prometheus", unpack)?.join("usr/bin"))
}

/// The cache's folder `name`. `fill` gets it empty, unless it has succeeded with this `recipe` before.
pub fn cached(name: &str, recipe: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let folder = cache.join(name);
    let stamp = cache.join(format!("{name}.recipe"));
    // Held to the end, so that two tasks never fill one folder.
    let lock = fs::File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if folder.exists() {
        if fs::read_to_string(&stamp).is_ok_and(|made_with| made_with == recipe) {
            return Ok(folder);
        }
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    fs::write(&stamp, "unfinished")?;
    fs::create_dir(&folder)?;
    fill(&folder)?;
    fs::write(stamp, recipe)?;
    Ok(folder)
}

fn cache() -> Result<PathBuf> {
    let home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = home.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = home.context("there is no home for a cache; set XDG_CACHE_HOME")?.join("podpath");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    Ok(cache)
}
