//! A namespace whose only links are taps, into which the test writes frames.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use podpath_lab::{Netns, Tools, patience};
use podpath_netfilter::parse_routes;
use podpath_recording::{IfIndex, Snapshot};
use socket2::{Domain, Protocol, Socket, Type};

use crate::generator::{DEVICES, Generator};
use crate::packet::Packet;
use crate::trace::PRIORITY;

const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

pub struct TestNode {
    pub netns: Netns,
    /// Its routes, as `explain --routes` would read them.
    pub host: Snapshot,
    taps: Vec<(File, IfIndex)>,
    raw: Socket,
}

impl TestNode {
    pub fn new(generator: &Generator) -> Result<Self> {
        let netns = Netns::new(&Tools::default())?;
        netns.sysctl(&[
            ("net.ipv4.ip_forward", "1"),
            ("net.ipv6.conf.all.forwarding", "1"),
            ("net.ipv4.conf.all.rp_filter", "0"),
            ("net.ipv4.conf.default.rp_filter", "0"),
            // A redirect shares the packet's conntrack entry, whose mark the rules could then change.
            ("net.ipv4.conf.all.send_redirects", "0"),
            ("net.ipv4.conf.default.send_redirects", "0"),
            // An answer may come from an address that NAT made up, which may be one of the node's.
            ("net.ipv4.conf.all.accept_local", "1"),
            ("net.netfilter.nf_conntrack_checksum", "0"),
            ("net/netfilter/nf_log/2", "nfnetlink_log"),
            ("net/netfilter/nf_log/10", "nfnetlink_log"),
        ])?;
        let (taps, raw) = netns.enter(|| {
            let raw = Socket::new(
                generator.by_version(Domain::IPV4, Domain::IPV6),
                Type::RAW,
                Some(Protocol::from(libc::IPPROTO_RAW)),
            )?;
            setsockopt(&raw, sockopt::Priority, &(PRIORITY as i32))?;
            Ok((DEVICES.into_iter().map(tap).collect::<Result<Vec<_>>>()?, raw))
        })?;
        let mut batch = String::from("link set lo up\n");
        for (network, device) in (0..).zip(DEVICES) {
            batch += &format!(
                "link set {device} address 02:00:00:00:00:01 arp off addrgenmode none\nlink set {device} up\n"
            );
            batch += &format!(
                "address add {}/{} dev {device}\n",
                generator.at(network, 1),
                generator.by_version("24", "64 nodad")
            );
        }
        netns.ip(&format!("{batch}route add default via {} dev eth0\n", generator.at(0, 9)))?;
        let host = settled_routes(&netns, generator)?;
        Ok(Self { netns, host, taps, raw })
    }

    pub fn device_with(&self, index: IfIndex) -> Option<usize> {
        self.taps.iter().position(|(_, own)| *own == index)
    }

    pub fn send(&self, packet: &Packet) -> Result<()> {
        let dst = packet.tuple.dst;
        let Some(device) = packet.input else {
            self.raw.set_mark(packet.mark)?;
            return match self.raw.send_to(&packet.bytes(), &SocketAddr::new(dst, 0).into()) {
                Err(error) if error.kind() != ErrorKind::PermissionDenied => {
                    Err(error).context("cannot send")
                }
                _ => Ok(()),
            };
        };
        let to = match packet.is_for_many() {
            true if dst.is_multicast() => [1, 0, 0x5e, 0, 0, 1],
            true => [0xff; 6],
            false => OWN_MAC,
        };
        let kind = if dst.is_ipv6() { [0x86, 0xdd] } else { [8, 0] };
        Ok((&self.taps[device].0)
            .write_all(&[&to[..], &[2, 0, 0, 0, 0, 2], &kind, &packet.bytes()].concat())?)
    }
}

/// IPv6 adds the routes to its own addresses in the background.
fn settled_routes(netns: &Netns, generator: &Generator) -> Result<Snapshot> {
    let started = Instant::now();
    loop {
        let routes = netns.run("ip route show table all")?;
        if (0..DEVICES.len() as u8)
            .all(|network| routes.contains(&format!("local {} ", generator.at(network, 1))))
        {
            return parse_routes(&routes);
        }
        ensure!(started.elapsed() < patience(), "the node's addresses never came up:\n{routes}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn tap(name: &str) -> Result<(File, IfIndex)> {
    let file =
        File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    // SAFETY: an `ifreq` of zeroes is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF takes a pointer to an `ifreq`, which outlives the call.
    nix::Error::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok((file, IfIndex(nix::net::if_::if_nametoindex(name)?)))
}
