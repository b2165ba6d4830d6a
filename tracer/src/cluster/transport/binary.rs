//! The programs that can be sent to a node: this podpath, and those of `--agent-binary`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

/// ELF's number for a machine, Kubernetes' name for it, and `uname -m`'s.
const MACHINES: [(u16, &str, &str); 4] =
    [(62, "amd64", "x86_64"), (183, "arm64", "aarch64"), (22, "s390x", "s390x"), (21, "ppc64le", "ppc64le")];

pub struct AgentBinaries(Vec<AgentBinary>);

pub struct AgentBinary {
    machine: (u16, &'static str, &'static str),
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
            format!(
                "{} is not a Linux program; give --agent-binary the podpath from a release",
                path.display()
            )
        })?;
        Ok(Self { machine, program, libraries })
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
    pub fn read(given: &[PathBuf]) -> Result<Self> {
        let given = given.iter().map(|path| AgentBinary::read(path, Vec::new()));
        let own = AgentBinary::read(Path::new("/proc/self/exe"), libraries()?);
        given.chain([own]).collect::<Result<_>>().map(Self)
    }

    /// Does the work while the nodes' pods start, and not when the first of them waits for it.
    pub fn compress_own(self: &Arc<Self>) {
        let binaries = self.clone();
        std::thread::spawn(move || binaries.0.last().map(|own| own.program.compressed().len()));
    }

    /// `architecture` is as Kubernetes or as `uname -m` names it. Where it is not known, ours is tried.
    pub fn choose(&self, architecture: &str) -> Result<&AgentBinary> {
        let fits = |it: &&AgentBinary| [it.machine.1, it.machine.2].contains(&architecture);
        let fitting = self.0.iter().find(fits).or(self.0.last().filter(|_| architecture.is_empty()));
        fitting.with_context(|| {
            format!("it is {architecture}, and this podpath is not; name a podpath for {architecture} with --agent-binary")
        })
    }
}

fn machine(program: &[u8]) -> Option<(u16, &'static str, &'static str)> {
    let header = program.strip_prefix(b"\x7fELF")?;
    let number = *header.get(14..)?.first_chunk()?;
    let number =
        if header.get(1) == Some(&2) { u16::from_be_bytes(number) } else { u16::from_le_bytes(number) };
    MACHINES.into_iter().find(|machine| machine.0 == number)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_architecture_needs_its_own_binary() {
        let error = AgentBinaries::read(&[]).unwrap().choose("s390x").err().unwrap().to_string();
        assert!(error.contains("a podpath for s390x with --agent-binary"), "{error}");

        let file = tempfile::NamedTempFile::new().unwrap();
        let given = [file.path().to_owned()];
        assert!(AgentBinaries::read(&given).err().unwrap().to_string().contains("not a Linux program"));
        fs::write(&file, [&b"\x7fELF\x02\x02"[..], &[0; 12], &[0, 22]].concat()).unwrap();
        assert_eq!(AgentBinaries::read(&given).unwrap().choose("s390x").unwrap().program.bytes.len(), 20);
    }
}
