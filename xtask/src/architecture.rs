//! The processors that podpath is built for, and what each tool calls them.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// In Debian, Kubernetes and OCI.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// In compilers, QEMU and RPM.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The file that `podpath check` looks for beside itself.
    pub fn agent(self) -> String {
        format!("podpath-agent-linux-{}", self.name())
    }

    /// In rustc and cargo.
    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }
}
