//! Finds and enters other network namespaces. A veth names its far side only by a number, so every namespace that
//! can be opened is asked for its number in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{io, thread};

use netlink_packet_core::Parseable;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::sched::{CloneFlags, setns};

use super::netlink::{self, Netlink};
use super::process;
use podpath_recording::NetnsId;

const OWN: &str = "/proc/thread-self/ns/net";

/// The number by which this namespace knows another. The kernel reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nsid(pub u32);

pub fn current() -> io::Result<NetnsId> {
    Ok(NetnsId(fs::metadata(OWN)?.ino() as u32))
}

/// From the kernel's `net:[4026531840]`.
pub fn parse_id(name: &str) -> Option<NetnsId> {
    name.strip_prefix("net:[")?.strip_suffix(']')?.parse().ok().map(NetnsId)
}

/// Where a namespace was last seen. Unlike a descriptor, this doesn't keep a deleted pod's namespace alive.
#[derive(Clone, Debug)]
pub struct Location {
    pub id: NetnsId,
    path: PathBuf,
}

impl Location {
    /// `None` unless the path still leads to the same namespace.
    pub fn open(&self) -> Option<Namespace> {
        let nsfs = fs::metadata(OWN).ok()?.dev();
        let same = |found: fs::Metadata| found.dev() == nsfs && found.ino() == u64::from(self.id.0);
        // Check first: another process's descriptor may by now be a device, and opening that could have side effects.
        fs::metadata(&self.path).is_ok_and(same).then_some(())?;
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(&self.path)
            .ok()?;
        file.metadata().is_ok_and(same).then_some(Namespace(file))
    }
}

pub struct Namespace(File);

impl Namespace {
    /// Runs `work` on a thread of its own inside the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        thread::scope(|scope| {
            let inside = thread::Builder::new().spawn_scoped(scope, || {
                setns(&self.0, CloneFlags::CLONE_NEWNET)?;
                Ok(work())
            })?;
            inside.join().map_err(|_| io::Error::other("the reading thread failed"))?
        })
    }

    pub fn nsid(&self, netlink: &mut Netlink) -> Option<Nsid> {
        let mut request = NsidMessage::default();
        request.attributes.push(NsidAttribute::Fd(self.0.as_raw_fd().cast_unsigned()));
        let answer = netlink.get(libc::RTM_GETNSID, &netlink::encode(&request)).ok()?;
        NsidMessage::parse(&answer).ok()?.attributes.iter().find_map(|attribute| match *attribute {
            NsidAttribute::Id(id) => id.try_into().ok().map(Nsid),
            _ => None,
        })
    }
}

/// Looks in the cheap places first, and stops once all that is `wanted` is found. Reading every process's
/// descriptors and threads takes long on a busy node, so that is left to a `thorough` search.
pub fn search(netlink: &mut Netlink, mut wanted: BTreeSet<Nsid>, thorough: bool) -> BTreeMap<Nsid, Location> {
    let folders = || process::ids().map(|pid| PathBuf::from(format!("/proc/{pid}")));
    let deep = || folders().take_while(|_| thorough);
    let mut places = [("/proc/thread-self", ""), ("/proc/1", "/proc/1/root")]
        .into_iter()
        .flat_map(|(process, root)| mounted(process, root))
        .chain(folders().filter_map(|process| linked(process.join("ns/net"))))
        .chain(deep().flat_map(|process| entries(&process.join("fd"))).filter_map(linked))
        .chain(
            deep()
                .flat_map(|process| entries(&process.join("task")))
                .filter_map(|task| linked(task.join("ns/net"))),
        );
    let mut asked = BTreeSet::new();
    let mut found = BTreeMap::new();
    while !wanted.is_empty()
        && let Some(place) = places.next()
    {
        if !asked.contains(&place.id)
            && let Some(namespace) = place.open()
        {
            asked.insert(place.id);
            if let Some(nsid) = namespace.nsid(netlink).filter(|nsid| wanted.remove(nsid)) {
                found.insert(nsid, place);
            }
        }
    }
    found
}

/// The namespaces that are mounted where `process` sees them: under /run/netns, /host/run/netns or anywhere else.
fn mounted(process: &str, root: &str) -> Vec<Location> {
    let mounts = fs::read(format!("{process}/mountinfo")).unwrap_or_default();
    let location = |line: &str| {
        let mut fields = line.split(' ').skip(3);
        let id = parse_id(fields.next()?)?;
        Some(Location { id, path: format!("{root}{}", fields.next()?.replace("\\040", " ")).into() })
    };
    String::from_utf8_lossy(&mounts).lines().filter_map(location).collect()
}

fn linked(path: PathBuf) -> Option<Location> {
    Some(Location { id: parse_id(fs::read_link(&path).ok()?.to_str()?)?, path })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
