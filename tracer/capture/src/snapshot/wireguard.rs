//! A WireGuard device's port and peers. The kernel's answer also holds the keys, which are not kept.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_GENERIC;

use super::netlink::{self, Netlink, attribute, attributes, bytes_at};
use podpath_recording::{IfIndex, Tunnel, TunnelPeer};

/// `genlmsghdr`: a command, a version and padding.
const HEADER: usize = 4;
const GET_FAMILY: [u8; HEADER] = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
const GET_DEVICE: [u8; HEADER] = [0, 1, 0, 0];

const DEVICE_INDEX: u16 = 1;
const DEVICE_PORT: u16 = 6;
const DEVICE_PEERS: u16 = 8;
const PEER_PUBLIC_KEY: u16 = 1;
const PEER_ENDPOINT: u16 = 4;
const PEER_ALLOWED: u16 = 9;
const ALLOWED_ADDRESS: u16 = 2;
const ALLOWED_PREFIX: u16 = 3;

/// Asking for the family would load its module, but the device shows that it is loaded.
pub fn read(device: IfIndex) -> io::Result<Tunnel> {
    let mut netlink = Netlink::open(NETLINK_GENERIC)?;
    let by_name = netlink::request(&GET_FAMILY, &[(libc::CTRL_ATTR_FAMILY_NAME as u16, b"wireguard\0")]);
    let family = netlink.get(libc::GENL_ID_CTRL as u16, &by_name)?;
    let family = attribute(&family, HEADER, libc::CTRL_ATTR_FAMILY_ID as u16)
        .and_then(|id| bytes_at(id, 0))
        .ok_or_else(|| io::Error::other("the kernel has no WireGuard netlink family"))?;
    let request = netlink::request(&GET_DEVICE, &[(DEVICE_INDEX, &device.0.to_ne_bytes())]);
    Ok(decode(&netlink.dump(u16::from_ne_bytes(family), &request)?))
}

fn decode(bodies: &[Vec<u8>]) -> Tunnel {
    let mut tunnel = Tunnel::default();
    let mut last_key = None;
    for body in bodies {
        let port = attribute(body, HEADER, DEVICE_PORT).and_then(|port| bytes_at(port, 0));
        tunnel.port = tunnel.port.or(port.map(u16::from_ne_bytes));
        for (_, peer) in attributes(attribute(body, HEADER, DEVICE_PEERS).unwrap_or_default(), 0) {
            let allowed = attributes(attribute(peer, 0, PEER_ALLOWED).unwrap_or_default(), 0);
            let allowed = allowed.filter_map(|(_, range)| allowed_range(range));
            let key = attribute(peer, 0, PEER_PUBLIC_KEY);
            match tunnel.peers.last_mut() {
                // A peer with many ranges goes on in the next message.
                Some(last) if key == last_key => last.allowed.extend(allowed),
                _ => tunnel.peers.push(TunnelPeer {
                    endpoint: attribute(peer, 0, PEER_ENDPOINT).and_then(endpoint),
                    allowed: allowed.collect(),
                }),
            }
            last_key = key;
        }
    }
    tunnel
}

fn allowed_range(range: &[u8]) -> Option<IpNet> {
    let address = netlink::address(attribute(range, 0, ALLOWED_ADDRESS)?)?;
    IpNet::new(address, *attribute(range, 0, ALLOWED_PREFIX)?.first()?).ok()
}

/// From a `sockaddr_in` or `sockaddr_in6`.
fn endpoint(socket: &[u8]) -> Option<SocketAddr> {
    let address = match i32::from(u16::from_ne_bytes(bytes_at(socket, 0)?)) {
        libc::AF_INET => IpAddr::from(bytes_at::<4>(socket, 4)?),
        _ => IpAddr::from(bytes_at::<16>(socket, 8)?),
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(bytes_at(socket, 2)?)))
}
