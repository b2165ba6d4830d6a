//! What `check` and the command line need of the operating system, under the same names on each.
//! The commands that work only on Linux call it themselves.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(windows)]
pub use self::windows::*;
#[cfg(target_os = "linux")]
pub use self::{linux::*, unix::*};
#[cfg(target_os = "macos")]
pub use self::{macos::*, unix::*};

/// What a socket is waited for. An error ends either wait.
#[derive(Clone, Copy)]
pub enum Readiness {
    Readable,
    Writable,
}

/// What the kernel knows of a TCP connection.
pub struct TcpState {
    /// The most data that it sends in one segment.
    pub segment: usize,
    /// The peer has acknowledged all that was sent. A reset empties the queue too, and does not count.
    pub is_acknowledged: bool,
    /// A full-size segment has arrived. Only Linux tells.
    pub got_full_segment: bool,
}
