//! Asks the kernel which ipsets there are, so that their tool is run only where it has something to show.

use std::io;

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::modules::Module;
use super::netlink::{self, Netlink, attribute, attributes};
use super::nftables::{HEADER, unless_absent};

const LIST: u16 = (libc::NFNL_SUBSYS_IPSET as u16) << 8 | 7;
/// The oldest protocol, which every kernel still speaks.
const PROTOCOL: (u16, &[u8]) = (1, &[6]);
const NAMES_ONLY: (u16, &[u8]) = (6 | netlink_packet_core::NLA_F_NET_BYTEORDER, &2u32.to_be_bytes());
const SET_NAME: u16 = 2;
const MEMBERS: u16 = 8;
const MEMBER_ADDRESS: u16 = 1;
const MEMBER_PREFIX: u16 = 3;

fn list(selector: (u16, &[u8])) -> io::Result<Vec<Vec<u8>>> {
    if !Module::IpSet.is_present() {
        return Ok(Vec::new());
    }
    let request = netlink::request(&[0; HEADER], &[PROTOCOL, selector]);
    unless_absent(Netlink::open(NETLINK_NETFILTER).and_then(|mut netlink| netlink.dump(LIST, &request)))
}

pub fn names() -> io::Result<Vec<String>> {
    Ok(list(NAMES_ONLY)?
        .iter()
        .filter_map(|body| attribute(body, HEADER, SET_NAME))
        .map(netlink::text)
        .collect())
}

/// The members of a `hash:net` set.
pub fn networks(set: &str) -> io::Result<Vec<IpNet>> {
    let network = |(_, member): (u16, &[u8])| {
        let (_, address) = attributes(attribute(member, 0, MEMBER_ADDRESS)?, 0).next()?;
        IpNet::new(netlink::address(address)?, *attribute(member, 0, MEMBER_PREFIX)?.first()?).ok()
    };
    let bodies = list((SET_NAME, format!("{set}\0").as_bytes()))?;
    let members = bodies.iter().filter_map(|body| attribute(body, HEADER, MEMBERS));
    Ok(members.flat_map(|members| attributes(members, 0)).filter_map(network).collect())
}
