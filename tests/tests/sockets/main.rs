//! The sockets are the oracle for a flow's outcome, and the wire's own counts for loss and delay.
//! Nothing here takes the truth from podpath, or from what the traffic was meant to do.

mod files;
mod generated;
mod live;
mod paths;
mod programs;

use std::path::PathBuf;

use anyhow::Result;
use nix::errno::Errno;
use podpath_lab::wire::Wire;
use podpath_lab::{FABRIC, Lab};
use podpath_tests::pair::plain;
use serde_json::Value;

/// The outcomes that call a flow failed.
const FAILURES: [&str; 4] = ["dropped", "refused", "lost", "unanswered"];

fn outcome(flow: &Value) -> &str {
    flow["verdict"]["outcome"].as_str().unwrap_or_default()
}

fn is_called_failed(flow: &Value) -> bool {
    FAILURES.contains(&outcome(flow))
}

/// A flow's verdict, on one line.
fn describe(flow: &Value) -> String {
    let text = |field: &str| flow["verdict"][field].as_str().unwrap_or("-");
    format!("{}, {}, on {}: {}", outcome(flow), text("cause"), text("node"), text("summary"))
}

fn report(files: &[PathBuf]) -> Result<Value> {
    plain().report(files, None, &["-o", "json"])?.with_verdicts()?.json()
}

/// Copies recordings to a folder of this name in `PODPATH_SOCKETS_KEEP`, if that is set.
fn keep(name: &str, files: &[PathBuf]) -> Result<Option<PathBuf>> {
    let Some(root) = std::env::var_os("PODPATH_SOCKETS_KEEP") else { return Ok(None) };
    let folder = PathBuf::from(root).join(name);
    std::fs::create_dir_all(&folder)?;
    for file in files {
        std::fs::copy(file, folder.join(file.file_name().unwrap_or_default()))?;
    }
    Ok(Some(folder))
}

/// Puts the wire into the lab. Its thread inherits a high priority, because among hundreds of busy threads it
/// would hold packets for up to a second.
fn add_wire(lab: &Lab) -> Result<&Wire> {
    lab.at(FABRIC)?.enter(|| {
        // SAFETY: the call takes no pointer. On Linux it changes only the calling thread, which ends here.
        Errno::result(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) })?;
        lab.wire()
    })
}

/// Says so if the test cannot run here.
fn has_wire() -> bool {
    let usable = nix::unistd::geteuid().is_root() && std::path::Path::new("/dev/net/tun").exists();
    if !usable {
        podpath_tests::skip("root and /dev/net/tun");
    }
    usable
}
