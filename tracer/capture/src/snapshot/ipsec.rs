//! IPsec's policies, and which security associations exist. The kernel's answer also holds the keys, in attributes
//! that are never looked at.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;

use super::netlink::{self, Netlink, attribute, bytes_at};
use podpath_recording::{IpsecAssociation, IpsecDirection, IpsecPolicy, Mark, Proto};

const XFRM_MSG_GETSA: u16 = 18;
const XFRM_MSG_GETPOLICY: u16 = 21;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
/// The sizes of `xfrm_userpolicy_info` and `xfrm_user_tmpl`.
const POLICY: usize = 168;
const TEMPLATE: usize = 64;
const TEMPLATE_OPTIONAL: usize = 50;
const MODE_TRANSPORT: u8 = 0;

/// Where a structure has the fields that identify an association.
struct Offsets {
    /// Of the `xfrm_id`: the destination, the SPI and the protocol.
    id: usize,
    src: usize,
    family: usize,
    reqid: usize,
    mode: usize,
}

const IN_TEMPLATE: Offsets = Offsets { id: 0, src: 28, family: 24, reqid: 44, mode: 48 };
const IN_STATE: Offsets = Offsets { id: 56, src: 80, family: 212, reqid: 208, mode: 214 };

pub fn read() -> io::Result<(Vec<IpsecPolicy>, Vec<IpsecAssociation>)> {
    let mut netlink = Netlink::open(NETLINK_XFRM)?;
    let policies = netlink.dump(XFRM_MSG_GETPOLICY, &[])?.iter().filter_map(|body| policy(body)).collect();
    let mut states: Vec<_> =
        netlink.dump(XFRM_MSG_GETSA, &[])?.iter().filter_map(|body| state(body)).collect();
    // A new key has a new SPI and the same identity.
    states.sort_unstable();
    states.dedup();
    Ok((policies, states))
}

fn policy(body: &[u8]) -> Option<IpsecPolicy> {
    let number = |offset| bytes_at(body, offset).map(u32::from_ne_bytes);
    let short = |offset| bytes_at(body, offset).map(u16::from_be_bytes);
    let net = |offset, prefix| IpNet::new(address(body, offset, 40)?, *body.get(prefix)?).ok();
    let (dport_mask, sport_mask) = (short(34)?, short(38)?);
    let is_range = |mask| !matches!(mask, 0 | u16::MAX);
    let has_device = number(48)? != 0 || attribute(body, POLICY, XFRMA_IF_ID).is_some();
    let templates = attribute(body, POLICY, XFRMA_TMPL).unwrap_or_default().as_chunks::<TEMPLATE>().0;
    let required = templates.iter().filter(|template| template[TEMPLATE_OPTIONAL] == 0);
    Some(IpsecPolicy {
        index: number(156)?,
        // Higher numbers are the policies of single sockets.
        direction: *[IpsecDirection::In, IpsecDirection::Out, IpsecDirection::Fwd]
            .get(usize::from(*body.get(160)?))?,
        priority: number(152)?,
        from: net(16, 43)?,
        to: net(0, 42)?,
        proto: body.get(44).filter(|&&proto| proto != 0).map(|&proto| Proto(proto)),
        sport: short(36).filter(|_| sport_mask == u16::MAX),
        dport: short(32).filter(|_| dport_mask == u16::MAX),
        mark: attribute(body, POLICY, XFRMA_MARK)
            .and_then(|mark| Some((Mark(netlink::number(mark)?), Mark(netlink::number(mark.get(4..)?)?)))),
        partial: has_device || is_range(dport_mask) || is_range(sport_mask),
        blocks: *body.get(161)? != 0,
        requires: required.filter_map(|template| association(template, &IN_TEMPLATE)).collect(),
    })
}

/// A state without an SPI only stands in for one that the kernel has asked the IKE daemon for.
fn state(body: &[u8]) -> Option<IpsecAssociation> {
    association(body, &IN_STATE).filter(|_| bytes_at(body, IN_STATE.id + 16) != Some([0; 4]))
}

fn association(bytes: &[u8], at: &Offsets) -> Option<IpsecAssociation> {
    Some(IpsecAssociation {
        proto: *bytes.get(at.id + 20)?,
        src: address(bytes, at.src, at.family)?,
        dst: address(bytes, at.id, at.family)?,
        reqid: u32::from_ne_bytes(bytes_at(bytes, at.reqid)?),
        is_tunnel: *bytes.get(at.mode)? != MODE_TRANSPORT,
    })
}

fn address(bytes: &[u8], offset: usize, family_offset: usize) -> Option<IpAddr> {
    match i32::from(u16::from_ne_bytes(bytes_at(bytes, family_offset)?)) {
        libc::AF_INET => bytes_at::<4>(bytes, offset).map(IpAddr::from),
        libc::AF_INET6 => bytes_at::<16>(bytes, offset).map(IpAddr::from),
        _ => None,
    }
}
