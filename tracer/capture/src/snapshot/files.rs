//! Small configuration files, as the node or one of its containers sees them.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::stat::fstat;

use super::roots;

const MAX_FILE: u64 = 1 << 20;

/// The roots to look in. The first that has a path counts.
pub struct Files(Vec<OwnedFd>);

impl Files {
    pub(super) fn new(roots: impl IntoIterator<Item = Option<OwnedFd>>) -> Self {
        Self(roots.into_iter().flatten().collect())
    }

    /// The host's own, also from inside a pod.
    pub fn of_node() -> Self {
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let host = [roots::HOST, "/proc/1/root"].into_iter().filter(|_| is_in_pod).find_map(roots::folder);
        Self::new([host.or_else(|| roots::folder("/"))])
    }

    /// Only a regular file is opened, because a container may have put a device in its place.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let found = self.find(path.as_ref())?;
        (fstat(&found).ok()?.st_mode & libc::S_IFMT == libc::S_IFREG).then_some(())?;
        let mut bytes = Vec::new();
        File::open(reopenable(&found)).ok()?.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The names in a folder, in order.
    pub(super) fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = self.find(path.as_ref()).and_then(|folder| fs::read_dir(reopenable(&folder)).ok());
        let mut names: Vec<String> = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| it.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    fn find(&self, path: &Path) -> Option<OwnedFd> {
        self.0.iter().find_map(|root| roots::open_in(root, path, OFlag::O_PATH).ok())
    }
}

fn reopenable(found: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", found.as_raw_fd()).into()
}
