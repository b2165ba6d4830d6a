//! Goes through the files of a folder or an archive. An archive is read once, as a stream, and its paths are only
//! names: nothing is opened or written by them.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

/// An archive may unpack to this much whatever its own size,
const ALWAYS_UNPACKED: u64 = 1 << 30;
/// or else to so many times its size,
const MAX_RATIO: u64 = 200;
/// and never to more than this.
const MAX_UNPACKED: u64 = 64 << 30;
const MAX_FILES: u64 = 500_000;
/// The tar reader holds a member's long name and attributes in memory.
const MAX_HEADER: u64 = 1 << 20;
/// `xz -9` takes 65 MiB.
const MAX_XZ_KIB: u32 = 130 << 10;
const MAX_FOLDER_DEPTH: usize = 10;
/// Several nodes' archives may be in one. Those that lie deeper are a bundle's own logs.
const MAX_INNER_DEPTH: usize = 3;
const ARCHIVE_ENDINGS: [&str; 9] =
    [".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz", ".tar.zst", ".zip"];
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";

/// Paths have `/` between their parts, and start with the folder or archive that was given.
pub trait Visitor {
    fn wants(&self, path: &str) -> bool;

    /// The content is shorter than `size` if the archive is cut short within it. `stored` is the size of the file on
    /// disk that it is in.
    fn visit(&mut self, path: &str, size: u64, stored: u64, content: &mut dyn Read) -> Result<()>;
}

/// By its content. A pipe is none, because it could not be read again.
pub fn is_archive(path: &Path) -> bool {
    let has_magic = || -> io::Result<bool> {
        let mut start = Vec::new();
        decompressed(BufReader::new(File::open(path)?))?.take(262).read_to_end(&mut start)?;
        Ok(start.starts_with(ZIP_MAGIC) || start.get(257..) == Some(b"ustar"))
    };
    path.is_file() && has_magic().unwrap_or_else(|_| is_named_archive(&path.to_string_lossy()))
}

/// What a [`Visitor`] calls a file on disk. The name of its folder tells what a file is, also where that was given as `.`.
pub fn visited_path(path: &Path) -> io::Result<String> {
    Ok(with_slashes(&std::path::absolute(path)?))
}

fn with_slashes(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "/")
}

fn is_named_archive(path: &str) -> bool {
    ARCHIVE_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// Returns a warning for each part that could not be read.
pub fn walk(path: &Path, visitor: &mut dyn Visitor) -> Result<Vec<String>> {
    let mut walk = Walk { visitor, warnings: Vec::new(), files: 0, unpacked: 0, stored: 0 };
    let result = match path.is_dir() {
        true => walk.folder(path),
        false => walk.file(path, is_archive(path)),
    };
    result.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(walk.warnings)
}

/// The same for a tar archive in memory.
pub fn walk_stream(name: &str, bytes: &[u8], visitor: &mut dyn Visitor) -> Result<Vec<String>> {
    let mut walk = Walk { visitor, warnings: Vec::new(), files: 0, unpacked: 0, stored: bytes.len() as u64 };
    walk.tar(name, &mut { bytes }, true)?;
    Ok(walk.warnings)
}

struct Walk<'a> {
    visitor: &'a mut dyn Visitor,
    warnings: Vec<String>,
    /// These three are of the current file on disk.
    files: u64,
    unpacked: u64,
    stored: u64,
}

impl Walk<'_> {
    fn folder(&mut self, folder: &Path) -> Result<()> {
        folder.read_dir()?;
        let entries = walkdir::WalkDir::new(folder).max_depth(MAX_FOLDER_DEPTH).sort_by_file_name();
        for (count, entry) in (0..).zip(entries) {
            ensure!(count < MAX_FILES, "it has more than {MAX_FILES} files; name the bundle's own folder");
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    let name = entry.file_name().to_string_lossy();
                    let is_archive = entry.depth() <= MAX_INNER_DEPTH && is_inner_archive(&name);
                    self.file(entry.path(), is_archive).with_context(|| name.into_owned())?;
                }
                Ok(_) => {}
                Err(error) => self.warnings.push(format!("{error}; it is left out")),
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, is_archive: bool) -> Result<()> {
        let name = if is_archive { with_slashes(path) } else { visited_path(path)? };
        if !is_archive && !self.visitor.wants(&name) {
            return Ok(());
        }
        let mut file = BufReader::new(File::open(path)?);
        (self.files, self.unpacked, self.stored) = (0, 0, file.get_ref().metadata()?.len());
        match is_archive {
            false => self.visitor.visit(&name, self.stored, self.stored, &mut file),
            true if file.fill_buf()?.starts_with(ZIP_MAGIC) => self.zip(&name, file),
            true => self.tar(&name, &mut file, true),
        }
    }

    fn zip(&mut self, name: &str, file: BufReader<File>) -> Result<()> {
        let mut archive = zip::ZipArchive::new(file)
            .context("the zip archive is cut short or damaged; give the files that are in it")?;
        for index in 0..archive.len() {
            let mut member = archive.by_index(index)?;
            let (path, size) = (member.name()?.into_owned(), member.size());
            self.count(size)?;
            if member.is_file() {
                let state = StreamState::allowing(size);
                self.member(name, &path, size, &mut Guarded { inner: &mut member, state: &state }, true)?;
                self.warnings
                    .extend(state.damage.take().map(|why| format!("{name}/{path} is damaged: {why}")));
            }
        }
        Ok(())
    }

    fn tar(&mut self, name: &str, stream: &mut dyn Read, is_outer: bool) -> Result<()> {
        let state = StreamState::allowing(MAX_HEADER);
        let inner = decompressed(BufReader::with_capacity(1 << 16, stream))?;
        let mut archive = tar::Archive::new(Guarded { inner, state: &state });
        let (mut last, mut broken) = (None, None);
        for entry in archive.entries()? {
            let mut entry = match entry {
                Ok(entry) => entry,
                Err(_) if state.allowed.get() == 0 => {
                    bail!("a file's name and attributes take more than 1 MiB")
                }
                Err(error) => {
                    broken = Some(error.to_string());
                    break;
                }
            };
            let (path, size) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
            self.count(size.saturating_add(path.len() as u64))?;
            state.allowed.set(size + MAX_HEADER);
            if entry.header().entry_type().is_file() {
                self.member(name, &path, size, &mut entry, is_outer)?;
            }
            last = Some(path);
        }
        let is_cut = state.has_ended.get();
        // The checksum of the compressed stream comes after the archive's end.
        let _ = io::copy(&mut archive.into_inner(), &mut io::sink());
        match (last, state.damage.take().or(broken)) {
            (Some(last), _) if is_cut => self.warnings.push(format!(
                "{name} is cut short or damaged at {last}. The files before that one are used."
            )),
            (Some(_), Some(why)) => {
                self.warnings.push(format!("{name} is damaged ({why}). What could be read is used."))
            }
            (None, Some(_)) => {
                self.warnings.push(format!("{name} is no tar archive, or is cut short at its start."))
            }
            (_, None) => {}
        }
        Ok(())
    }

    fn member(
        &mut self,
        archive: &str,
        path: &str,
        size: u64,
        content: &mut dyn Read,
        is_outer: bool,
    ) -> Result<()> {
        let parts: Vec<&str> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
        let (name, path) =
            (parts.last().copied().unwrap_or_default(), format!("{archive}/{}", parts.join("/")));
        if is_outer && parts.len() <= MAX_INNER_DEPTH && is_inner_archive(name) {
            if name.ends_with(".zip") {
                self.warnings.push(format!(
                    "{path} is a zip archive inside another, and is left out. Unpack the outer one."
                ));
                return Ok(());
            }
            return self.tar(&path, content, false).with_context(|| name.to_owned());
        }
        match self.visitor.wants(&path) {
            true => self.visitor.visit(&path, size, self.stored, content),
            false => Ok(()),
        }
    }

    /// Before a member is read, so that a bomb is refused by what it declares.
    fn count(&mut self, size: u64) -> Result<()> {
        let limit = self.stored.saturating_mul(MAX_RATIO).clamp(ALWAYS_UNPACKED, MAX_UNPACKED);
        (self.files, self.unpacked) = (self.files + 1, self.unpacked.saturating_add(size));
        ensure!(self.files <= MAX_FILES, "it has more than {MAX_FILES} files, the most that podpath reads");
        ensure!(
            self.unpacked <= limit,
            "it unpacks to more than {}, the most that podpath reads from an archive of {}. If you trust it, unpack it \
             and give the folder",
            ByteSize(limit),
            ByteSize(self.stored)
        );
        Ok(())
    }
}

/// macOS adds a file `._NAME` beside each that it packs.
fn is_inner_archive(name: &str) -> bool {
    is_named_archive(name) && !name.starts_with("._")
}

fn decompressed<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(stream, true, MAX_XZ_KIB))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(stream)?),
        _ => Box::new(stream),
    })
}

#[derive(Default)]
struct StreamState {
    /// How many more bytes may be read.
    allowed: Cell<u64>,
    has_ended: Cell<bool>,
    damage: Cell<Option<String>>,
}

impl StreamState {
    fn allowing(bytes: u64) -> Self {
        Self { allowed: bytes.into(), ..Self::default() }
    }
}

/// Ends where the stream is damaged or its allowance is used, so that all before that point can be used.
struct Guarded<'a, R> {
    inner: R,
    state: &'a StreamState,
}

impl<R: Read> Read for Guarded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let StreamState { allowed, has_ended, damage } = self.state;
        if has_ended.get() || buffer.is_empty() {
            return Ok(0);
        }
        let count = self.inner.by_ref().take(allowed.get()).read(buffer).unwrap_or_else(|error| {
            damage.set(Some(error.to_string()));
            0
        });
        allowed.set(allowed.get() - count as u64);
        has_ended.set(count == 0);
        Ok(count)
    }
}
