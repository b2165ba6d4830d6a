//! The TUN and TAP devices in the fabric, and what leads each node's traffic into them.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use nix::errno::Errno;

use crate::wiring::{SWITCH, Underlay, fabric_port};
use crate::{Cluster, Missing, Netns};

/// A full device drops packets that the wire cannot count, so each has room for the largest TCP window.
const QUEUE_LENGTH: u32 = 16384;
const FIRST_TABLE: usize = 1000;

/// Where the wire takes one node's packets.
pub(super) enum Tap {
    /// A routing rule sends what comes from the node's port to this device, and the fabric routes what is written to it.
    Routed(File),
    /// The node's port is bridged to `near`, and `far` has its place on the switch.
    Switched { near: File, far: File },
}

impl Tap {
    pub fn input(&self) -> &File {
        let (Self::Routed(device) | Self::Switched { near: device, .. }) = self;
        device
    }

    pub fn output(&self) -> &File {
        let (Self::Routed(device) | Self::Switched { far: device, .. }) = self;
        device
    }
}

/// One for each node, in their order. The devices go when their files are closed.
pub(super) fn install(cluster: &Cluster, fabric: &Netns) -> Result<Vec<Tap>> {
    let ports: Vec<_> = cluster.nodes.iter().map(|node| fabric_port(cluster, node)).collect();
    let taps = match cluster.wiring.underlay {
        Underlay::Routed => routed(cluster, &ports, fabric)?,
        Underlay::Switched => switched(&ports, fabric)?,
    };
    fabric.settle()?;
    Ok(taps)
}

fn routed(cluster: &Cluster, ports: &[String], fabric: &Netns) -> Result<Vec<Tap>> {
    let open = |port| open(&format!("{port}-tun"), libc::IFF_TUN).map(Tap::Routed);
    let taps = fabric.enter(|| ports.iter().map(open).collect())?;
    // The port that a packet leaves by decides whether it is too large.
    let mut links: String = ports
        .iter()
        .map(|port| format!("link set {port}-tun mtu 65535 txqueuelen {QUEUE_LENGTH} up\n"))
        .collect();
    for family in cluster.families() {
        let mut batch = std::mem::take(&mut links);
        for (port, table) in ports.iter().zip(FIRST_TABLE..) {
            batch += &format!("route add default dev {port}-tun table {table}\n");
            batch += &format!("rule add iif {port} lookup {table}\n");
        }
        fabric.feed("ip", &[family.pick("-4", "-6"), "-batch", "-"], &batch)?;
    }
    Ok(taps)
}

fn switched(ports: &[String], fabric: &Netns) -> Result<Vec<Tap>> {
    // The new devices must send nothing of their own. A kernel without IPv6 has no such setting.
    fabric.sysctl(&[("net.ipv6.conf.default.disable_ipv6", "1")]).ok();
    let open = |port| {
        let (near, far) = (format!("{port}-near"), format!("{port}-far"));
        Ok(Tap::Switched { near: open(&near, libc::IFF_TAP)?, far: open(&far, libc::IFF_TAP)? })
    };
    let taps = fabric.enter(|| ports.iter().map(open).collect())?;
    let splice = |port| {
        format!(
            "link add {port}-cable arp off up type bridge mcast_snooping 0
            link set {port}-near txqueuelen {QUEUE_LENGTH} master {port}-cable up
            link set {port}-far txqueuelen {QUEUE_LENGTH} master {SWITCH} up
            link set {port} master {port}-cable\n"
        )
    };
    fabric.ip(&ports.iter().map(splice).collect::<String>())?;
    Ok(taps)
}

/// Makes a device in the calling thread's namespace.
fn open(name: &str, kind: libc::c_int) -> Result<File> {
    let file = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let file = file.map_err(|error| Missing(format!("TUN devices (/dev/net/tun: {error})")))?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: (kind | libc::IFF_NO_PI) as libc::c_short },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = byte as libc::c_char;
    }
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    Errno::result(result).with_context(|| format!("cannot make the device {name}"))?;
    Ok(file)
}
