//! The programs that can be sent to a node. The first for its architecture is taken: one of `--agent-binary`, an agent
//! that was installed with podpath, or on Linux podpath itself.

mod installed;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

use self::installed::Installation;
use crate::cluster::Access;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Machine {
    elf: u16,
    kubernetes: &'static str,
    uname: &'static str,
}

const AMD64: Machine = Machine { elf: 62, kubernetes: "amd64", uname: "x86_64" };
const MACHINES: [Machine; 4] = [
    AMD64,
    Machine { elf: 183, kubernetes: "arm64", uname: "aarch64" },
    Machine { elf: 22, kubernetes: "s390x", uname: "s390x" },
    Machine { elf: 21, kubernetes: "ppc64le", uname: "ppc64le" },
];

/// Rust's names are `uname -m`'s, but for this one.
const OWN_MACHINE: &str = if cfg!(target_arch = "powerpc64") { "ppc64le" } else { env::consts::ARCH };

pub struct AgentBinaries {
    binaries: Vec<AgentBinary>,
    installation: Installation,
    /// What the nodes most likely are.
    usual: Machine,
}

pub struct AgentBinary {
    pub path: PathBuf,
    machine: Machine,
    pub program: File,
    /// What a dynamically linked podpath needs, and a node's image may lack.
    pub libraries: Vec<File>,
}

pub struct File {
    pub name: String,
    pub bytes: Vec<u8>,
    pub digest: String,
    compressed: OnceLock<Vec<u8>>,
}

impl File {
    fn read(path: &Path, name: &str) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let digest = hex::encode(Sha256::digest(&bytes));
        Ok(Self { name: name.to_owned(), digest, bytes, compressed: OnceLock::new() })
    }

    /// In gzip, which more than halves what goes to each node.
    pub fn compressed(&self) -> &[u8] {
        self.compressed.get_or_init(|| {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::new(2));
            // Writing to memory cannot fail.
            gzip.write_all(&self.bytes).and_then(|()| gzip.finish()).unwrap_or_default()
        })
    }
}

impl AgentBinary {
    fn read(path: &Path, libraries: Vec<File>) -> Result<Self> {
        let program = File::read(path, "podpath")?;
        let machine = machine(&program.bytes).with_context(|| {
            format!("{} is not a Linux program; take podpath-agent-linux-ARCH from a release", path.display())
        })?;
        Ok(Self { path: path.to_owned(), machine, program, libraries })
    }

    /// The words that start it, in the folder that it was sent to.
    pub fn command(&self) -> String {
        match self.libraries.iter().find(|library| library.name.starts_with("ld-")) {
            Some(loader) => format!("./{} --library-path . ./podpath", loader.name),
            None => "./podpath".to_owned(),
        }
    }
}

impl AgentBinaries {
    /// Compresses the likeliest while the nodes' pods start, and not when the first of them waits for it.
    pub fn find(access: &Access) -> Result<Arc<Self>> {
        let installation = Installation::of_this_process()?;
        if access.image.is_some() {
            return Ok(Arc::new(Self { binaries: Vec::new(), installation, usual: AMD64 }));
        }
        let own = cfg!(target_os = "linux").then_some(Path::new("/proc/self/exe"));
        let binaries = Arc::new(Self::read(&access.agent_binary, installation, own)?);
        let shared = binaries.clone();
        std::thread::spawn(move || shared.choose("").map(|usual| usual.program.compressed().len()));
        Ok(binaries)
    }

    /// `own` is this program, if a node could run it.
    fn read(given: &[PathBuf], installation: Installation, own: Option<&Path>) -> Result<Self> {
        let given = given.iter().map(|path| AgentBinary::read(path, Vec::new()));
        let binaries = given.collect::<Result<_>>()?;
        let usual = own.and_then(|_| Machine::named(OWN_MACHINE)).unwrap_or(AMD64);
        let mut found = Self { binaries, installation, usual };
        MACHINES.into_iter().try_for_each(|machine| found.add_installed(machine))?;
        if let Some(own) = own.filter(|_| found.of(usual).is_none()) {
            found.binaries.push(AgentBinary::read(own, libraries()?)?);
        }
        ensure!(
            !found.binaries.is_empty(),
            "there is no Linux agent to send to the nodes\n{}.\nNodes with arm64 need the one that ends in \
             -arm64. --image needs no agent.",
            found.advice(usual)
        );
        Ok(found)
    }

    fn add_installed(&mut self, machine: Machine) -> Result<()> {
        if self.of(machine).is_none()
            && let Some(path) = self.installation.agent(machine.kubernetes)?
        {
            let agent = AgentBinary::read(&path, Vec::new())?;
            let (name, real) = (path.display(), agent.machine.kubernetes);
            ensure!(agent.machine == machine, "{name} is a program for {real}; rename it, or replace it");
            self.binaries.push(agent);
        }
        Ok(())
    }

    /// `architecture` is as Kubernetes or as `uname -m` names it. Where it is not known, the likeliest is tried.
    pub fn choose(&self, architecture: &str) -> Result<&AgentBinary> {
        let machine = if architecture.is_empty() { Some(self.usual) } else { Machine::named(architecture) };
        let machine =
            machine.with_context(|| format!("it is {architecture}, on which podpath does not run"))?;
        self.of(machine).with_context(|| {
            format!(
                "it is {}, and podpath has no agent for that. {}",
                machine.kubernetes,
                self.advice(machine)
            )
        })
    }

    fn of(&self, machine: Machine) -> Option<&AgentBinary> {
        self.binaries.iter().find(|binary| binary.machine == machine)
    }

    fn advice(&self, machine: Machine) -> String {
        format!(
            "Put the agent of podpath {} at {}, or name it with --agent-binary",
            env!("CARGO_PKG_VERSION"),
            self.installation.place_for(machine.kubernetes).display()
        )
    }
}

impl Machine {
    fn named(name: &str) -> Option<Self> {
        MACHINES.into_iter().find(|machine| [machine.kubernetes, machine.uname].contains(&name))
    }
}

fn machine(program: &[u8]) -> Option<Machine> {
    let header = program.strip_prefix(b"\x7fELF")?;
    let number = *header.get(14..)?.first_chunk()?;
    let number =
        if header.get(1) == Some(&2) { u16::from_be_bytes(number) } else { u16::from_le_bytes(number) };
    MACHINES.into_iter().find(|machine| machine.elf == number)
}

/// The shared libraries of this process, each under the name that the loader asks for.
fn libraries() -> Result<Vec<File>> {
    let maps = fs::read_to_string("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let paths: BTreeSet<_> = maps.lines().filter_map(|line| line.split_whitespace().nth(5)).collect();
    let library = |path: &str| {
        let (stem, version) = path.rsplit('/').next()?.split_once(".so.")?;
        let major = version.split('.').next()?;
        Some(File::read(Path::new(path), &format!("{stem}.so.{major}")))
    };
    paths.into_iter().filter_map(library).collect()
}
