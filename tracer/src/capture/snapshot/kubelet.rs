//! What the kubelet calls this node.

use super::process;
use crate::recording::NetnsId;

pub fn node_name(netns: NetnsId) -> String {
    let kubelet = process::administrators(netns).find(|(process, _)| process.is("kubelet"));
    kubelet
        .and_then(|(process, _)| flag(&process.arguments(), "--hostname-override"))
        .unwrap_or_else(hostname)
}

fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The last value of `--name=value` or `--name value`.
fn flag(arguments: &[String], name: &str) -> Option<String> {
    let value = |(at, argument): (usize, &String)| match argument.strip_prefix(name)? {
        "" => arguments.get(at + 1).cloned(),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    arguments.iter().enumerate().rev().find_map(value).filter(|value| !value.is_empty())
}
