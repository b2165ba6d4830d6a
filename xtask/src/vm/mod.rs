//! Runs a command on another kernel, under QEMU's emulation and with no network. The guest sees this
//! machine's files, and its changes to them end with it.

mod kernel;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io, iter, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

pub use self::kernel::Kernel;
use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::debian::Release;
use crate::install;
use crate::process::{Run, search_path, shell_line};

/// Where the guest keeps podpath: in memory, because it starts many times. Not under /run, which some tests replace.
pub const PROGRAMS: &str = "/podpath-bin";
const DEFAULT_LIMIT: u32 = 7200;
const DEFAULT_CPUS: u8 = 2;
/// How timeout(1) says that the limit was reached.
const TIMED_OUT: i32 = 124;

/// Without `norandmaps`, QEMU translates each program again every time that it starts.
const KERNEL_LINE: &str = "quiet panic=-1 oops=panic norandmaps \
    mitigations=off init_on_alloc=0 rcupdate.rcu_expedited=1 cryptomgr.notests tsc=reliable \
    no_timer_check nowatchdog audit=0 apparmor=0 random.trust_cpu=on";

#[derive(clap::Args)]
pub struct Args {
    pub kernel: Kernel,
    /// The guest's processor. With another than this machine's, it sees only podpath and the lab's programs
    #[arg(long, value_enum, default_value_t = Architecture::HOST)]
    pub arch: Architecture,
    /// Set kernel.kptr_restrict=2, so that no kernel address has a name
    #[arg(long)]
    pub kptr_restrict: bool,
    /// Boot under lockdown; Secure Boot means integrity
    #[arg(long, value_name = "MODE", value_parser = ["integrity", "confidentiality"])]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "integrity")]
    pub lockdown: Option<String>,
    /// A folder that the guest can write to, at the same path; the command starts in it
    #[arg(long, value_name = "FOLDER")]
    pub share: Option<PathBuf>,
    /// Stop the guest after this long
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_LIMIT)]
    pub limit: u32,
    /// The guest's processors. On a busy machine one is faster, because two wait for each other
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CPUS)]
    pub cpus: u8,
    /// What to run as root, with podpath on PATH
    #[arg(last = true, default_values = ["podpath", "verify"])]
    pub command: Vec<String>,
}

impl Args {
    pub fn new(kernel: Kernel, command: &[&str]) -> Self {
        let command = command.iter().map(|&word| word.to_owned()).collect();
        Self {
            kernel,
            arch: Architecture::HOST,
            kptr_restrict: false,
            lockdown: None,
            share: None,
            limit: DEFAULT_LIMIT,
            cpus: DEFAULT_CPUS,
            command,
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    boot(&args, &build::podpath_for(args.arch, Profile::Dev)?).map(ExitCode::from)
}

/// Runs the command with its output passed through, and returns its exit code.
pub fn boot(args: &Args, podpath: &Path) -> Result<u8> {
    let image = args.kernel.install(args.arch)?;
    let share = args.share.as_deref().map(make_folder).transpose()?;
    let job = TempDir::with_prefix("podpath-vm-")?;
    let job = job.path();
    write_job(job, args, podpath, &image.modules, share.as_deref())?;

    let mut qemu = qemu(args.arch, args.limit)?;
    let lockdown = args.lockdown.as_ref().map(|mode| format!(" lockdown={mode}")).unwrap_or_default();
    qemu.args(["-smp", &args.cpus.to_string()]);
    qemu.arg("-kernel").arg(&image.vmlinuz).arg("-initrd").arg(&image.initrd);
    let console = if args.arch == Architecture::Arm64 { "ttyAMA0" } else { "ttyS0" };
    qemu.args(["-append", &format!("console={console} {KERNEL_LINE}{lockdown}")]);
    qemu.arg("-serial").arg(format!("file:{}", job.join("console").display()));
    qemu.args(["-device", "virtio-serial-pci"]);
    for stream in ["stdout", "stderr"] {
        qemu.args(["-chardev", &format!("file,id={stream},path=/dev/{stream},append=on")]);
        qemu.args(["-device", &format!("virtserialport,chardev={stream},name={stream}")]);
    }
    export(&mut qemu, "host,readonly=on", &image.root);
    export(&mut qemu, "job", job);
    if let Some(share) = &share {
        export(&mut qemu, "share", share);
    }

    // QEMU opens its streams by name, which fails for a socket and always works for a pipe.
    qemu.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut guest = qemu.spawn().with_context(|| format!("cannot start `{}`", qemu.line()))?;
    thread::scope(|scope| {
        scope.spawn(|| guest.stdout.take().map(|mut pipe| io::copy(&mut pipe, &mut io::stdout())));
        guest.stderr.take().map(|mut pipe| io::copy(&mut pipe, &mut io::stderr()));
    });
    let ended = guest.wait()?;

    if let Some(code) = fs::read_to_string(job.join("status")).ok().and_then(|code| code.trim().parse().ok())
    {
        return Ok(code);
    }
    eprint!("{}", String::from_utf8_lossy(&fs::read(job.join("console")).unwrap_or_default()));
    if ended.code() == Some(TIMED_OUT) {
        bail!("the guest was stopped after {} s; --limit allows more", args.limit);
    }
    bail!("the guest ended before the command did; its console is above")
}

fn make_folder(folder: &Path) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder.canonicalize()?)
}

/// Writes the two scripts that init.sh runs.
fn write_job(job: &Path, args: &Args, podpath: &Path, modules: &Path, share: Option<&Path>) -> Result<()> {
    // A copy, so that a build meanwhile does not change the program under the guest.
    fs::copy(podpath, job.join("podpath"))?;
    let programs = PathBuf::from(PROGRAMS);

    let word = |word: &OsStr| shell_line([word]);
    let setup = format!(
        "modules={}\nshare={}\necho {} >/proc/sys/kernel/kptr_restrict\n\
         mkdir -p {PROGRAMS} \"${{share:-/}}\"\ncp /run/job/podpath {PROGRAMS}\n",
        word(modules.as_os_str()),
        word(share.map_or(OsStr::new(""), Path::as_os_str)),
        if args.kptr_restrict { 2 } else { 0 },
    );
    fs::write(job.join("setup"), setup)?;

    let mut variables = vec![
        ("PATH", env::join_paths(iter::once(programs.clone()).chain(search_path()))?),
        ("PODPATH_BIN", programs.join("podpath").into()),
        ("HOME", "/root".into()),
        // The guest is thrown away, so the lab may load modules and change machine-wide settings.
        ("PODPATH_LAB_DISPOSABLE", "1".into()),
        ("PODPATH_LAB_SLOWDOWN", "4".into()),
    ];
    let inherited = ["CI", "NO_COLOR", "RUST_BACKTRACE", "RUST_LOG"];
    variables.extend(inherited.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    let mut command: String =
        variables.iter().map(|(name, value)| format!("export {name}={}\n", word(value))).collect();
    let start = match share {
        Some(share) => share.to_owned(),
        None if args.arch == Architecture::HOST => env::current_dir()?,
        None => "/".into(),
    };
    // Nothing that the lab does would load these. A Kubernetes node has br_netfilter, and the lab's wire needs
    // /dev/net/tun, which appears with its module.
    command += "modprobe --all br_netfilter tun\n";
    command += &format!("cd {} && exec {}\n", word(start.as_os_str()), shell_line(&args.command));
    Ok(fs::write(job.join("command"), command)?)
}

/// QEMU from the cache, with its own libraries. A system-wide install would make apt remove any of
/// QEMU's tools that came from another release.
fn qemu(guest: Architecture, limit: u32) -> Result<Command> {
    ensure!(Architecture::HOST == Architecture::Amd64, "`cargo xtask vm` runs only on an amd64 machine");
    let (package, machine, cpu) = match guest {
        Architecture::Amd64 => ("qemu-system-x86", "pc", "qemu64,+rdrand"),
        Architecture::Arm64 => ("qemu-system-arm", "virt", "cortex-a72"),
    };
    let root = install::cached(package, "trixie", |folder| {
        Release::open("trixie", Architecture::HOST)?.unpack_with_dependencies(&[package], folder)
    })?;
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", "--kill-after=5", &limit.to_string()]);
    qemu.arg(libraries.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(&libraries);
    qemu.arg(root.join(format!("usr/bin/qemu-system-{}", guest.machine())));
    qemu.arg("-L").arg(root.join("usr/share/qemu")).arg("-L").arg(root.join("usr/share/seabios"));
    // Never KVM: many build machines are guests themselves, and there it can hang.
    qemu.args(["-accel", "tcg", "-machine", machine, "-cpu", cpu, "-m", "3G"]);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
    Ok(qemu)
}

fn export(qemu: &mut Command, tag: &str, folder: &Path) {
    let path = folder.to_string_lossy().replace(',', ",,");
    qemu.args(["-virtfs", &format!("local,security_model=none,multidevs=remap,path={path},mount_tag={tag}")]);
}
