//! Which files make up which capture, and the node that each capture is named after.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use podpath_recording::Time;

use crate::ReadError;
use crate::events::node_and_device;
use crate::frames::{Frames, Item, Stop};

const EXTENSIONS: [&str; 3] = ["pcap", "pcapng", "cap"];
/// The file is read once for each of them.
const MAX_NODES_IN_FILE: usize = 256;

/// What one capturing program wrote, or one node's share of podpath's own pcapng.
#[derive(Clone, Debug)]
pub struct Capture {
    pub name: String,
    /// Its first file.
    pub path: PathBuf,
    pub(crate) later_parts: Vec<Part>,
    pub(crate) is_podpaths: bool,
}

/// A further file of a rotated capture.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub path: PathBuf,
    /// By their numbers, a file is missing before it.
    pub follows_gap: bool,
}

/// As in `node.pcap`, `node.pcapng.gz` or `node.pcap3`.
pub fn has_capture_name(path: &Path) -> bool {
    FileName::of(path).extension.is_some()
}

/// Whether `podpath report -o pcapng` wrote this file.
pub fn is_podpaths(path: &Path) -> bool {
    podpaths_frames(path).is_some()
}

fn podpaths_frames(path: &Path) -> Option<Frames> {
    Frames::new(File::open(path).ok()?).ok().filter(Frames::is_podpaths)
}

/// A file's name, taken apart.
struct FileName {
    node: String,
    extension: Option<String>,
    /// Its place in a rotation.
    number: u64,
}

impl FileName {
    fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        let (stem, last) = name.rsplit_once('.').unwrap_or((name, ""));
        // `tcpdump -C` appends a number to the name.
        let (extension, digits) = last.split_at(last.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let extension = extension.to_ascii_lowercase();
        if stem.is_empty() || !EXTENSIONS.contains(&extension.as_str()) {
            return Self { node: name.to_owned(), extension: None, number: 0 };
        }
        let (node, number) = ring_file(stem).unwrap_or((stem, digits.parse().unwrap_or(0)));
        Self { node: node.to_owned(), extension: Some(extension), number }
    }
}

/// dumpcap and editcap name their files as in `node_00002_20260223181208`.
fn ring_file(stem: &str) -> Option<(&str, u64)> {
    let (rest, time) = stem.rsplit_once('_')?;
    let (node, number) = rest.rsplit_once('_')?;
    let is_ring = !node.is_empty() && number.len() == 5 && time.len() == 14 && time.parse::<u64>().is_ok();
    Some((node, number.parse().ok().filter(|_| is_ring)?))
}

impl Capture {
    /// One file, or a pipe, as it is.
    pub fn of_file(path: &Path) -> Self {
        Self { name: FileName::of(path).node, path: path.into(), later_parts: Vec::new(), is_podpaths: false }
    }

    /// The captures in these regular files. A file that cannot be read is a capture of its own, and says why when it is read.
    pub fn among(paths: &[PathBuf]) -> Vec<Self> {
        let mut rotations: BTreeMap<_, Vec<(u64, &PathBuf)>> = BTreeMap::new();
        for path in paths {
            let FileName { node, extension, number } = FileName::of(path);
            rotations.entry((node, folder(path), extension)).or_default().push((number, path));
        }
        let mut captures: Vec<Self> = rotations.values().flat_map(|files| Self::of_rotation(files)).collect();
        name_by_folders(&mut captures);
        captures.into_iter().flat_map(Self::by_node).collect()
    }

    /// A ring reuses its numbers, so the files go in the order of their first packets.
    fn of_rotation(files: &[(u64, &PathBuf)]) -> Vec<Self> {
        let (mut timed, mut alone) = (Vec::new(), Vec::new());
        let mut numbers = BTreeSet::new();
        for &(number, path) in files {
            match first_time(path) {
                Ok(Some(time)) if numbers.insert(number) => timed.push((time, number, path)),
                // The last file of a rotation may have got nothing.
                Ok(None) | Err(ReadError::Empty) => {}
                Ok(Some(_)) | Err(_) => alone.push(Self::of_file(path)),
            }
        }
        timed.sort();
        let later_parts = timed.array_windows().map(|&[(_, before, _), (_, number, path)]| Part {
            path: path.clone(),
            follows_gap: number != 0 && before.checked_add(1) != Some(number),
        });
        let first = timed.first().map(|&(_, _, path)| path);
        let first = first.or(files.first().map(|&(_, path)| path).filter(|_| alone.is_empty()));
        alone.extend(first.map(|path| Self { later_parts: later_parts.collect(), ..Self::of_file(path) }));
        alone
    }

    fn by_node(self) -> Vec<Self> {
        let nodes = nodes_in(&self.path);
        if nodes.is_empty() {
            return vec![self];
        }
        nodes.into_iter().map(|name| Self { name, is_podpaths: true, ..self.clone() }).collect()
    }
}

fn folder(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    absolute.parent().map(Path::to_owned).unwrap_or_default()
}

/// Files of one name in several folders are of several nodes. As much of the folder as differs goes into the name.
fn name_by_folders(captures: &mut [Capture]) {
    for namesakes in captures.chunk_by_mut(|a, b| a.name == b.name) {
        let folders: Vec<PathBuf> = namesakes.iter().map(|capture| folder(&capture.path)).collect();
        let shared = folders[0].ancestors().find(|it| folders.iter().all(|folder| folder.starts_with(it)));
        for (capture, folder) in namesakes.iter_mut().zip(&folders) {
            let own = shared.and_then(|shared| folder.strip_prefix(shared).ok()).unwrap_or(folder);
            if !own.as_os_str().is_empty() {
                capture.name = format!("{}/{}", own.display(), capture.name);
            }
        }
    }
}

fn first_time(path: &Path) -> Result<Option<Time>, ReadError> {
    let mut frames = Frames::new(File::open(path)?)?;
    loop {
        match frames.next() {
            Ok(Item::Frame(frame)) => return Ok(Some(frame.time)),
            Ok(_) => {}
            Err(Stop::End | Stop::CutShort) => return Ok(None),
            Err(Stop::Failed(error)) => return Err(error),
        }
    }
}

/// The nodes in podpath's own pcapng, and none for any other file.
fn nodes_in(path: &Path) -> BTreeSet<String> {
    let Some(mut frames) = podpaths_frames(path) else { return BTreeSet::new() };
    let mut nodes = BTreeSet::new();
    while let Ok(item) = frames.next() {
        if let Item::Frame(frame) = item {
            nodes.extend(node_and_device(&frame).map(|(node, _)| node.to_owned()));
        }
        if nodes.len() > MAX_NODES_IN_FILE {
            return BTreeSet::new();
        }
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_named_after_its_node() {
        for (file, node, number, is_capture) in [
            ("dir/node-1.pcap", "node-1", 0, true),
            ("10.0.0.7.pcapng.gz", "10.0.0.7", 0, true),
            ("web.example.com.PCAP12", "web.example.com", 12, true),
            ("node_a_00002_20260223181208.pcapng", "node_a", 2, true),
            ("node_1_2.cap", "node_1_2", 0, true),
            ("web.example.com", "web.example.com", 0, false),
            ("logs.tar.gz", "logs.tar", 0, false),
            ("node.pcap.txt", "node.pcap.txt", 0, false),
        ] {
            let name = FileName::of(Path::new(file));
            assert_eq!(
                (&*name.node, name.number, name.extension.is_some()),
                (node, number, is_capture),
                "{file}"
            );
        }
    }
}
