//! What Linux and macOS do alike.

use std::ffi::{OsString, c_int};
use std::fs::{self, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::time::Duration;

use futures::stream::{self, LocalBoxStream, StreamExt};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::geteuid;
use socket2::Socket;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use super::Readiness;

pub const CONNECT_IN_PROGRESS: c_int = libc::EINPROGRESS;
pub const MESSAGE_TOO_BIG: c_int = libc::EMSGSIZE;

/// The shell has expanded their wildcards.
pub fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os()
}

/// The main thread has 8 MiB already.
pub fn with_large_stack(main: fn() -> ExitCode) -> ExitCode {
    main()
}

/// SIGINT, SIGTERM and SIGHUP, which then no longer end the process.
pub fn interrupts() -> io::Result<Vec<LocalBoxStream<'static, ()>>> {
    let listen = |kind| {
        let mut signal = signal(kind)?;
        Ok(stream::poll_fn(move |context| signal.poll_recv(context)).boxed_local())
    };
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].into_iter().map(listen).collect()
}

/// The program keeps the terminal, and Ctrl-C does not end it.
pub fn command_that_ignores_ctrl_c(program: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap '' INT; exec "$@""#, "sh", program]);
    shell
}

/// Names this boot, PID namespace and user: where it is the same, `/proc` tells whether a process still runs.
pub fn process_scope() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let processes = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{boot}{}{}", processes.display(), geteuid()))
}

/// Whether the file belongs to none of root, this user and the owner of `program`.
pub fn is_strangers(file: &Metadata, program: Option<&Metadata>) -> bool {
    ![0, geteuid().as_raw()].contains(&file.uid())
        && program.is_none_or(|program| program.uid() != file.uid())
}

/// False if the time ran out first.
pub fn wait(socket: &Socket, readiness: Readiness, limit: Duration) -> io::Result<bool> {
    let events = match readiness {
        Readiness::Readable => PollFlags::POLLIN,
        Readiness::Writable => PollFlags::POLLOUT,
    };
    let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
    Ok(poll(&mut [PollFd::new(socket.as_fd(), events)], limit)? > 0)
}

/// The socket's own address, also while it is still connecting.
pub fn source(socket: &Socket, _to: SocketAddr) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

/// In lower case, and without its number.
pub fn describe(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |code| Errno::from_raw(code).desc().to_lowercase())
}

/// For the options that neither rustix nor nix wraps. An older kernel fills only the start of the structure.
///
/// # Safety
///
/// `T` must be all integers.
pub(super) unsafe fn tcp_option<T>(socket: &Socket, option: c_int) -> io::Result<T> {
    let (mut value, mut size) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes, over zeros, and any bytes are a `T`.
    unsafe {
        let place = value.as_mut_ptr().cast();
        Errno::result(libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, place, &mut size))?;
        Ok(value.assume_init())
    }
}
