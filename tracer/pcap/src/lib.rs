//! Reads pcap and pcapng files as podpath's records. `docs/captures.md` says what is read, and what is kept.
//!
//! [`Capture::among`] sorts files into captures, and a [`Reader`] gives one capture's header and records. Its events hold
//! headers and no payload, as a trace's do.

mod events;
mod files;
mod frames;
mod gzip;
mod headers;
mod link;
mod reader;

use std::io;

pub use files::{Capture, has_capture_name, is_podpaths};
pub use frames::starts_like_capture;
pub use reader::Reader;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(io::Error),
    #[error(
        "this is not a podpath recording, a pcap file or a pcapng file; `podpath trace -w FILE` and \
         `tcpdump -w FILE` write those"
    )]
    NotACapture,
    #[error("the capture ends before its header does, so it holds nothing; capture again")]
    Empty,
    #[error(
        "the capture is damaged ({0}); copy it again, or save its readable part with `editcap -F pcap FILE NEW.pcap`"
    )]
    Damaged(String),
    #[error(
        "the file decompresses to more than {} MiB plus {} times its size; if it is a real capture, unpack it with gunzip",
        gzip::ALLOWANCE >> 20,
        gzip::MAX_RATIO
    )]
    TooLarge,
    #[error(
        "the capture has the link type {0}, and podpath reads Ethernet, Linux cooked, BSD loopback and raw IP; \
         capture on a network device, or with `-i any`"
    )]
    LinkType(u32),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::FileTooLarge => Self::TooLarge,
            _ if error.raw_os_error().is_some() => Self::Io(error),
            _ => Self::Damaged(error.to_string()),
        }
    }
}
