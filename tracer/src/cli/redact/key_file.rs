//! Where the key is kept: outside the result, readable only by its owner, and never half written.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use podpath_redact::Key;

pub struct KeyFile {
    /// Without links.
    pub path: PathBuf,
    /// As the user knows it.
    pub shown: PathBuf,
    /// Empty for a new key.
    content: Vec<u8>,
}

impl KeyFile {
    /// Without a path, it is beside the result.
    pub fn for_output(path: Option<&Path>, folder: &Path) -> Result<Self> {
        let real_folder =
            resolved(folder).with_context(|| format!("cannot use the folder {}", folder.display()))?;
        let beside = || {
            let named = if folder.file_name().is_some() { folder } else { &real_folder };
            named.components().collect::<PathBuf>().with_added_extension("key")
        };
        let shown = path.map_or_else(beside, Path::to_owned);
        let path = resolved(&shown).with_context(|| cannot_read(&shown))?;
        ensure!(
            !path.starts_with(&real_folder),
            "the key {} would be sent with {}; give --key a file outside that folder",
            shown.display(),
            folder.display()
        );
        Ok(Self { content: content(&path).with_context(|| cannot_read(&shown))?, path, shown })
    }

    pub fn key(&self) -> Result<Key> {
        match self.content.as_slice() {
            [] => Key::generate(),
            content => {
                Key::parse(&String::from_utf8_lossy(content)).with_context(|| cannot_read(&self.shown))
            }
        }
    }

    pub fn save(&self, key: &Key) -> Result<()> {
        let save = || {
            let json = key.to_json()?;
            if json.as_bytes() == self.content {
                return Ok(());
            }
            // A temporary file has mode 0600.
            let mut file = NamedTempFile::new_in(self.path.parent().context("it is no file")?)?;
            file.write_all(json.as_bytes())?;
            file.as_file().sync_all()?;
            ensure!(
                content(&self.path)? == self.content,
                "another run has changed it meanwhile; run this one again"
            );
            Ok(file.persist(&self.path).map(drop)?)
        };
        save().with_context(|| format!("cannot write the key {}", self.shown.display()))
    }
}

pub fn read(path: &Path) -> Result<Key> {
    let read = || Key::parse(&String::from_utf8_lossy(&fs::read(path)?));
    read().with_context(|| cannot_read(path))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read the key {}", path.display())
}

fn content(path: &Path) -> io::Result<Vec<u8>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => fs::read(path),
    }
}

/// As `canonicalize`, also for a path whose end does not exist yet.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        if let (Component::Normal(_), Ok(real)) = (component, resolved.canonicalize()) {
            resolved = real;
        }
    }
    Ok(resolved)
}
