//! A network namespace held by its descriptor, and the ways to act inside it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::net::if_::InterfaceFlags;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::Signal;

use crate::scratch::path_of;
use crate::timeouts::wait_until;
use crate::tools::Tools;

/// The namespace lasts while a clone of this, a socket or a process is in it. It has no name in `/run/netns`.
#[derive(Clone)]
pub struct Netns {
    file: Arc<File>,
    tools: Tools,
}

impl Netns {
    /// A new namespace with nothing but `lo`, which is down.
    pub fn new(tools: &Tools) -> Result<Self> {
        let file = on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace; run as root, or in a privileged pod")?;
            File::open("/proc/thread-self/ns/net").context("cannot open a new namespace; is /proc mounted?")
        })?;
        Ok(Self { file: Arc::new(file), tools: tools.clone() })
    }

    /// Another new namespace, with the same tools.
    pub(crate) fn sibling(&self) -> Result<Self> {
        Self::new(&self.tools)
    }

    /// A namespace that somebody else made, such as a container's.
    pub fn open(path: impl AsRef<Path>, tools: &Tools) -> Result<Self> {
        let path = path.as_ref();
        let file =
            File::open(path).with_context(|| format!("cannot open the namespace {}", path.display()))?;
        Ok(Self { file: Arc::new(file), tools: tools.clone() })
    }

    /// What `ip link … netns` and `nsenter --net=` take.
    pub fn path(&self) -> PathBuf {
        path_of(&*self.file)
    }

    /// Runs a closure on a thread inside the namespace. The sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            setns(self, CloneFlags::CLONE_NEWNET).context("cannot enter a namespace of the lab")?;
            work()
        })
    }

    /// A command that runs inside the namespace, and is killed when the thread that spawns it ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let file = Arc::clone(&self.file);
        let parent = nix::unistd::getpid();
        let enter = move || {
            setns(&*file, CloneFlags::CLONE_NEWNET)?;
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            // The signal never comes if the parent died before it was asked for.
            if nix::unistd::getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
        };
        // SAFETY: between fork and exec the closure makes three system calls and allocates nothing.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Runs one of the lab's tools with this input, and returns what it printed.
    pub fn feed(&self, program: &str, args: &[impl AsRef<str>], input: &str) -> Result<String> {
        let args: Vec<&str> = args.iter().map(AsRef::as_ref).collect();
        let mut command = self.tools.command(program)?;
        command.args(&args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = self.enter(|| {
            let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
            let stdin = child.stdin.take();
            std::thread::scope(|scope| {
                // A tool that stops reading says why in its exit status.
                scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
                Ok(child.wait_with_output()?)
            })
        })?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let why = if said.trim().is_empty() { output.status.to_string() } else { said.trim().to_owned() };
            bail!("`{program} {}` failed: {why}{}", args.join(" "), blamed_line(&said, input));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Runs commands separated by newlines, `&&` or `;`, and returns what they printed.
    /// Words are quoted as in a shell, but there is none: each program comes from the lab's tools.
    pub fn run(&self, script: &str) -> Result<String> {
        let mut printed = String::new();
        for words in commands(script)? {
            match words.split_first() {
                Some((program, args)) if program == "sysctl" => {
                    let settings = args.iter().filter_map(|setting| setting.split_once('='));
                    self.sysctl(&settings.collect::<Vec<_>>())?;
                }
                Some((program, args)) => printed += &self.feed(program, args, "")?,
                None => {}
            }
        }
        Ok(printed)
    }

    /// Runs `ip` commands, one a line and without the `ip`, in one process.
    pub fn ip(&self, batch: &str) -> Result<()> {
        self.feed("ip", &["-batch", "-"], batch).map(drop)
    }

    /// Sets sysctls of this namespace, named as `sysctl` names them.
    pub fn sysctl(&self, settings: &[(impl AsRef<str> + Sync, &str)]) -> Result<()> {
        self.enter(|| {
            for (name, value) in settings {
                let name = name.as_ref();
                std::fs::write(sysctl_path(name)?, value)
                    .with_context(|| format!("cannot set {name}={value}"))?;
            }
            Ok(())
        })
    }

    /// Waits until the links can carry packets: the kernel starts their queues and IPv6 addresses in the background.
    pub fn settle(&self) -> Result<()> {
        const TENTATIVE: u8 = 0x40;
        let starting = |flags: InterfaceFlags| {
            flags.contains(InterfaceFlags::IFF_LOWER_UP) && !flags.contains(InterfaceFlags::IFF_RUNNING)
        };
        self.enter(|| {
            wait_until("the lab's links to come up", || {
                let links_ready = !nix::ifaddrs::getifaddrs()?.any(|link| starting(link.flags));
                let addresses = std::fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
                let mut flags = addresses.lines().filter_map(|line| line.split_whitespace().nth(4));
                let tentative =
                    flags.any(|flags| u8::from_str_radix(flags, 16).is_ok_and(|f| f & TENTATIVE != 0));
                Ok(links_ready && !tentative)
            })
        })
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A thread of its own changes namespace, so that the caller's never does.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The words of each command in a script.
pub(crate) fn commands(script: &str) -> Result<Vec<Vec<String>>> {
    let mut commands = Vec::new();
    for line in script.lines() {
        let words = shlex::split(line).with_context(|| format!("a quote is not closed in `{line}`"))?;
        let parts = words.split(|word| word == "&&" || word == ";");
        commands.extend(parts.filter(|words| !words.is_empty()).map(<[String]>::to_vec));
    }
    Ok(commands)
}

fn sysctl_path(name: &str) -> Result<PathBuf> {
    // In the dotted spelling, a dot in a device's name is written as a slash.
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        c => c,
    };
    let path: String = if name.starts_with("net/") { name.into() } else { name.chars().map(swap).collect() };
    // Before 5.13 a namespace could write these, although they apply to the whole machine.
    let shared = ["nf_conntrack_max", "nf_conntrack_expect_max", "nf_conntrack_buckets"];
    let ours =
        path.starts_with("net/") && !path.contains("..") && !shared.iter().any(|end| path.ends_with(end));
    ensure!(ours, "{name} applies to the whole machine, so the lab does not set it");
    Ok(Path::new("/proc/sys").join(path))
}

/// The input line that an error of `ip -batch` or `iptables-restore` points to.
fn blamed_line(error: &str, input: &str) -> String {
    let number = ["failed -:", "line: ", "line "].iter().find_map(|lead| {
        let digits = error.split_once(lead)?.1.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse::<usize>().ok()?.checked_sub(1)
    });
    number.and_then(|n| input.lines().nth(n)).map(|line| format!(" (`{}`)", line.trim())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sysctls_of_the_namespace_have_a_path() {
        let path = sysctl_path("net.ipv4.conf.vxlan/calico.rp_filter").unwrap();
        assert_eq!(path, Path::new("/proc/sys/net/ipv4/conf/vxlan.calico/rp_filter"));
        for name in ["kernel.panic", "net/../kernel/panic", "net.netfilter.nf_conntrack_max"] {
            assert!(sysctl_path(name).is_err(), "{name}");
        }
    }
}
