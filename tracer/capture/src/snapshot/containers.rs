//! Finds a pod's containers among the node's processes, without asking the kubelet or the runtime.

use super::files::Files;
use super::process::{self, Process};
use podpath_recording::NetnsId;

/// The kubelet keeps a folder `NAMESPACE_NAME_UID` there for each pod.
const POD_LOGS: &str = "/var/log/pods";

pub struct Container(Process);

impl Container {
    /// The kubelet mounts a file from the pod's own folder as each container's `/etc/hosts`.
    pub fn of_pod(namespace: &str, name: &str) -> Option<Self> {
        let folders = Files::of_node().list(POD_LOGS);
        let prefix = format!("{namespace}_{name}_");
        let uids: Vec<&str> = folders.iter().filter_map(|folder| folder.strip_prefix(&prefix)).collect();
        let is_its =
            |process: &Process| hosts_file(process).is_some_and(|it| uids.iter().any(|uid| it.contains(uid)));
        process::all().take_while(|_| !uids.is_empty()).find(is_its).map(Self)
    }

    /// The sandbox comes last, because it has no hosts file.
    pub fn in_namespace(netns: NetnsId) -> Option<Self> {
        let (own, others): (Vec<_>, Vec<_>) = process::all()
            .filter(|process| process.netns() == Some(netns))
            .filter(|process| mounted_at(process, "/etc/resolv.conf").is_some())
            .partition(|process| hosts_file(process).is_some());
        own.into_iter().chain(others).next().map(Self)
    }

    pub fn netns(&self) -> Option<NetnsId> {
        self.0.netns()
    }

    pub fn files(&self) -> Files {
        Files::new([self.0.root()])
    }
}

fn hosts_file(process: &Process) -> Option<String> {
    mounted_at(process, "/etc/hosts")
}

/// The path of what is mounted there, within its own file system.
fn mounted_at(process: &Process, place: &str) -> Option<String> {
    let source = |line: &str| {
        let mut fields = line.split(' ').skip(3);
        fields.next().filter(|_| fields.next() == Some(place)).map(str::to_owned)
    };
    process.read("mountinfo")?.lines().find_map(source)
}
