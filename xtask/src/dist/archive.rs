//! A release's files in memory, and archives of them that are the same whoever makes them.

use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// Any fixed time will do, except 0, which GNU tar warns about.
const MODIFIED: u64 = 1_700_000_000;

#[derive(Clone)]
pub struct Entry {
    /// A folder's path ends in a slash.
    pub path: String,
    pub mode: u32,
    pub bytes: Vec<u8>,
}

impl Entry {
    pub fn file(path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), mode: 0o644, bytes: bytes.into() }
    }

    pub fn program(path: &str, bytes: Vec<u8>) -> Self {
        Self { mode: 0o755, ..Self::file(path, bytes) }
    }

    pub fn folder(path: &str, mode: u32) -> Self {
        Self { mode, ..Self::file(format!("{path}/"), []) }
    }

    pub fn is_agent(&self) -> bool {
        self.path.starts_with("podpath-agent-")
    }

    /// The same file of the tarball, at its place in a system's tree.
    pub fn installed(&self) -> Self {
        let path = match self.path.as_str() {
            "podpath" => "usr/bin/podpath".to_owned(),
            path if self.is_agent() => format!("usr/lib/podpath/{path}"),
            path if path.starts_with("share/") => format!("usr/{path}"),
            path if path.contains("LICENSE") => format!("usr/share/licenses/podpath/{path}"),
            path => format!("usr/share/doc/packages/podpath/{path}"),
        };
        Self { path, ..self.clone() }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(&self.path);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(&path, &self.bytes).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(self.mode))?)
    }
}

/// A tar of `entries` inside `folder`, which may be empty.
pub fn tar(folder: &str, entries: &[Entry]) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries {
        let mut header = tar::Header::new_ustar();
        let is_folder = entry.path.ends_with('/');
        header.set_entry_type(if is_folder { tar::EntryType::Directory } else { tar::EntryType::Regular });
        header.set_size(entry.bytes.len() as u64);
        header.set_mode(entry.mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(MODIFIED);
        tar.append_data(&mut header, Path::new(folder).join(&entry.path), entry.bytes.as_slice())?;
    }
    Ok(tar.into_inner()?)
}

/// The same as a zip file, which Windows opens by itself.
pub fn zip(folder: &str, entries: &[Entry]) -> Result<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for entry in entries {
        zip.start_file(
            format!("{folder}/{}", entry.path),
            SimpleFileOptions::default().unix_permissions(entry.mode),
        )?;
        zip.write_all(&entry.bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(bytes)?;
    Ok(gzip.finish()?)
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
