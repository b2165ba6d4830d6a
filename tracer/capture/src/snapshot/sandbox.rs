//! Runs a rule tool with no more privileges, time or memory than reading needs.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Gid, Pid, Uid, chroot, fchdir, geteuid, setgroups, setresgid, setresuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::roots::Root;

/// The kernel shows rules only to CAP_NET_ADMIN, and iptables asks through a raw socket.
const KEPT_CAPABILITIES: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW);

/// How often a silent tool's time is checked.
const POLL_MS: u8 = 50;
/// As much as the parsers take.
const MAX_OUTPUT: usize = 256 << 20;
const MAX_ERROR_CHARS: usize = 200;

/// Has the command start inside `root` as its owner, if there is one, and with only the capabilities in [`KEPT_CAPABILITIES`].
pub fn confine(command: &mut Command, root: Option<Arc<Root>>) {
    let enter = move || {
        if let Some(root) = &root {
            fchdir(&root.folder)?;
            chroot(".")?;
        }
        // These two only tighten what the rest already ensures, and need CAP_SETPCAP and Linux 5.11.
        let all = (0..64).map(|number| CapabilitySet::from_bits_retain(1 << number));
        for capability in all.filter(|&capability| !KEPT_CAPABILITIES.contains(capability)) {
            let _ = thread::remove_capability_from_bounding_set(capability);
        }
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        if let Some(root) = root.as_ref().filter(|root| ![0, geteuid().as_raw()].contains(&root.owner.user)) {
            let (user, group) = (Uid::from_raw(root.owner.user), Gid::from_raw(root.owner.group));
            prctl::set_keepcaps(true)?;
            setgroups(&[])?;
            setresgid(group, group, group)?;
            setresuid(user, user, user)?;
        }
        drop_capabilities()?;
        // Without this, root would get all capabilities back from exec.
        prctl::set_no_new_privs()?;
        Ok(())
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
}

fn drop_capabilities() -> io::Result<()> {
    let kept = KEPT_CAPABILITIES & thread::capabilities(None)?.permitted;
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    for capability in kept {
        // For a user other than root, only ambient capabilities survive exec.
        let _ = thread::configure_capability_in_ambient_set(capability, true);
    }
    Ok(())
}

/// What a command prints, if it succeeds before `keep_waiting` fails. That is told whether it has begun to print.
pub fn output(command: &mut Command, keep_waiting: impl Fn(bool) -> io::Result<()>) -> io::Result<String> {
    keep_waiting(false)?;
    // In a group of its own, the Ctrl-C that ends a trace doesn't cut the last snapshot short.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = command.spawn()?;
    let finished = collect(&mut child, &keep_waiting).and_then(|printed| {
        // A tool's pipes close before its netlink socket does, which can take the kernel a while.
        let closed = Instant::now();
        let pause =
            || (Duration::from_micros(200) + closed.elapsed() / 2).min(Duration::from_millis(POLL_MS.into()));
        loop {
            match child.try_wait()? {
                Some(status) => break Ok((status, printed)),
                None => keep_waiting(true).map(|()| std::thread::sleep(pause()))?,
            }
        }
    });
    let (status, [text, errors]) = finished.inspect_err(|_| {
        let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
        let _ = child.wait();
    })?;
    let errors = String::from_utf8_lossy(&errors);
    let mut errors = errors.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    // iptables-nft reports a rule that it can't decode, prints it wrong, and still exits with 0.
    let error = errors.find(|line| !status.success() || line.starts_with("Error") || line.contains("failed"));
    match error {
        Some(line) => Err(io::Error::other(
            line.trim_end_matches('.').chars().take(MAX_ERROR_CHARS).collect::<String>(),
        )),
        None if !status.success() => Err(io::Error::other(status.to_string())),
        None => Ok(String::from_utf8(text)
            .unwrap_or_else(|text| String::from_utf8_lossy(text.as_bytes()).into_owned())),
    }
}

/// Standard output and standard error, up to their ends.
fn collect(child: &mut Child, keep_waiting: impl Fn(bool) -> io::Result<()>) -> io::Result<[Vec<u8>; 2]> {
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut printed = [Vec::new(), Vec::new()];
    let mut open: Vec<_> = pipes.into_iter().flatten().map(File::from).zip(&mut printed).collect();
    let (mut chunk, mut has_printed) = (vec![0; 64 << 10], false);
    while !open.is_empty() {
        let mut waits: Vec<_> =
            open.iter().map(|(pipe, _)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        keep_waiting(has_printed)?;
        match poll(&mut waits, POLL_MS) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let Some(ready) = waits.iter().position(|wait| wait.any() == Some(true)) else { continue };
        let (mut pipe, bytes) = open.remove(ready);
        let length = pipe.read(&mut chunk)?;
        bytes.extend(chunk.iter().take(length));
        // More than a warning.
        has_printed |= bytes.len() >= 4096;
        if bytes.len() > MAX_OUTPUT {
            return Err(io::Error::other(format!("it printed more than {} MiB", MAX_OUTPUT >> 20)));
        }
        if length > 0 {
            // nft writes a few words at a time, and waking for each would take as long as it does.
            if has_printed && length < chunk.len() / 32 {
                std::thread::sleep(Duration::from_micros(500));
            }
            open.push((pipe, bytes));
        }
    }
    Ok(printed)
}
