//! The systems that a release has an archive for.

use anyhow::{Result, bail};

use super::VERSION;
use crate::architecture::Architecture;
use crate::cross;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    Linux(Architecture),
    Macos(Architecture),
    Windows,
}

impl Platform {
    /// From the header of a program that was built on a Mac.
    pub fn of_macos_program(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(b"\xcf\xfa\xed\xfe").and_then(<[u8]>::first_chunk) {
            Some([0x07, 0, 0, 1]) => Ok(Self::Macos(Architecture::Amd64)),
            Some([0x0c, 0, 0, 1]) => Ok(Self::Macos(Architecture::Arm64)),
            _ => bail!("it is not a macOS program for one processor"),
        }
    }

    /// In Kubernetes.
    pub fn os(self) -> &'static str {
        match self {
            Self::Linux(_) => "linux",
            Self::Macos(_) => "darwin",
            Self::Windows => "windows",
        }
    }

    pub fn architecture(self) -> Architecture {
        match self {
            Self::Linux(architecture) | Self::Macos(architecture) => architecture,
            Self::Windows => Architecture::Amd64,
        }
    }

    /// In rustc and cargo.
    pub fn target(self) -> String {
        match self {
            Self::Linux(architecture) => architecture.target(),
            Self::Macos(architecture) => format!("{}-apple-darwin", architecture.machine()),
            Self::Windows => cross::WINDOWS.to_owned(),
        }
    }

    pub fn program(self) -> &'static str {
        if self == Self::Windows { "podpath.exe" } else { "podpath" }
    }

    /// The name of the archive, of the folder in it, and of the image's file.
    pub fn stem(self) -> String {
        format!("podpath-{VERSION}-{}-{}", self.os(), self.architecture().name())
    }
}
