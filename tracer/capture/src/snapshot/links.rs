//! The namespace's devices and their addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NlasIterator, Parseable, ParseableParametrized};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoGeneve, InfoIpTunnel, InfoVxlan, LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader,
    LinkInfo, LinkMessage, LinkXdp,
};

use super::devices;
use super::namespaces::Nsid;
use super::netlink::{self, Netlink};
use podpath_recording::{Address, BridgePort, IfIndex, Link, PortState, Tunnel, Vni};

/// For each device whose peer or lower device is in another namespace, that namespace.
pub type Peers = BTreeMap<IfIndex, Nsid>;

const IFLA_BRPORT_STATE: u16 = 1;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_ISOLATED: u16 = 33;

#[derive(Default)]
pub struct Devices {
    pub links: Vec<Link>,
    pub peers: Peers,
    pub bridge_ports: Vec<BridgePort>,
}

pub fn read(netlink: &mut Netlink) -> io::Result<Devices> {
    let mut request = LinkMessage::default();
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    let (mut peers, mut bridge_ports) = (Peers::new(), Vec::new());
    let bodies = netlink.dump(libc::RTM_GETLINK, &netlink::encode(&request))?;
    let links =
        bodies.iter().map(|body| link(body, &mut peers, &mut bridge_ports)).collect::<io::Result<_>>()?;
    Ok(Devices { links, peers, bridge_ports })
}

/// Decodes only the attributes that are needed: the rest is most of the work, and differs between kernels.
fn link(body: &[u8], peers: &mut Peers, bridge_ports: &mut Vec<BridgePort>) -> io::Result<Link> {
    let header = LinkHeader::parse(body).map_err(io::Error::other)?;
    let mut link = Link {
        index: IfIndex(header.index),
        loopback: header.flags.contains(LinkFlags::Loopback),
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    for attribute in NlasIterator::new(body.get(header.buffer_len()..).unwrap_or_default()).flatten() {
        let value = attribute.value();
        let decoded = || LinkAttribute::parse_with_param(&attribute, AddressFamily::Unspec).ok();
        match attribute.kind() {
            libc::IFLA_IFNAME => link.name = netlink::text(value),
            libc::IFLA_ADDRESS => link.mac = netlink::mac(value),
            libc::IFLA_MTU => link.mtu = netlink::number(value).unwrap_or_default(),
            libc::IFLA_MASTER => link.master = netlink::number(value).and_then(device),
            libc::IFLA_LINK => link.lower = netlink::number(value).and_then(device),
            libc::IFLA_LINK_NETNSID => peers.extend(netlink::number(value).map(|id| (link.index, Nsid(id)))),
            libc::IFLA_LINKINFO => {
                link.kind = netlink::attribute(value, 0, libc::IFLA_INFO_KIND).map(netlink::text);
                bridge_ports.extend(bridge_port(link.index, value));
                if matches!(link.kind.as_deref(), Some("vxlan" | "geneve" | "ipip" | "ip6tnl")) {
                    link.tunnel = Some(decoded().map(tunnel).unwrap_or_default());
                }
            }
            libc::IFLA_XDP => link.programs.extend(decoded().and_then(xdp_program)),
            _ => {}
        }
    }
    // Older kernels leave out a peer's index where it equals the device's own.
    if peers.contains_key(&link.index) && link.kind.as_deref() == Some("veth") {
        link.lower.get_or_insert(link.index);
    }
    Ok(link)
}

fn device(index: u32) -> Option<IfIndex> {
    (index != 0).then_some(IfIndex(index))
}

fn bridge_port(device: IfIndex, link_info: &[u8]) -> Option<BridgePort> {
    use PortState::{Blocking, Disabled, Forwarding, Learning, Listening};
    netlink::attribute(link_info, 0, libc::IFLA_INFO_SLAVE_KIND).filter(|kind| *kind == b"bridge\0")?;
    let settings = netlink::attribute(link_info, 0, libc::IFLA_INFO_SLAVE_DATA)?;
    let byte = |kind| netlink::attribute(settings, 0, kind)?.first().copied();
    Some(BridgePort {
        device,
        state: *[Disabled, Listening, Learning, Forwarding, Blocking]
            .get(usize::from(byte(IFLA_BRPORT_STATE)?))?,
        hairpin: byte(IFLA_BRPORT_MODE) == Some(1),
        isolated: byte(IFLA_BRPORT_ISOLATED) == Some(1),
    })
}

fn xdp_program(attribute: LinkAttribute) -> Option<String> {
    let LinkAttribute::Xdp(settings) = attribute else { return None };
    settings.into_iter().find_map(|setting| match setting {
        LinkXdp::ProgId(id) | LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) | LinkXdp::HwProgId(id) => {
            Some(format!("xdp {}", devices::program_name(id)))
        }
        _ => None,
    })
}

fn tunnel(attribute: LinkAttribute) -> Tunnel {
    let mut tunnel = Tunnel::default();
    let LinkAttribute::LinkInfo(parts) = attribute else { return tunnel };
    for part in parts {
        match part {
            LinkInfo::Data(InfoData::Vxlan(settings)) => settings.iter().for_each(|setting| match *setting {
                InfoVxlan::Id(vni) => tunnel.vni = Some(Vni(vni)),
                InfoVxlan::Port(port) => tunnel.port = Some(port),
                InfoVxlan::Link(index) => tunnel.underlay = device(index),
                InfoVxlan::Local(address) => tunnel.local = specified(address),
                InfoVxlan::Local6(address) => tunnel.local = specified(address),
                InfoVxlan::Group(address) => tunnel.remote = specified(address),
                InfoVxlan::Group6(address) => tunnel.remote = specified(address),
                _ => {}
            }),
            LinkInfo::Data(InfoData::Geneve(settings)) => {
                settings.iter().for_each(|setting| match *setting {
                    InfoGeneve::Id(vni) => tunnel.vni = Some(Vni(vni)),
                    InfoGeneve::Port(port) => tunnel.port = Some(port),
                    InfoGeneve::Remote(address) => tunnel.remote = specified(address),
                    InfoGeneve::Remote6(address) => tunnel.remote = specified(address),
                    _ => {}
                })
            }
            LinkInfo::Data(InfoData::IpTunnel(settings)) => {
                settings.iter().for_each(|setting| match *setting {
                    InfoIpTunnel::Link(index) => tunnel.underlay = device(index),
                    InfoIpTunnel::Local(address) => tunnel.local = specified(address),
                    InfoIpTunnel::Remote(address) => tunnel.remote = specified(address),
                    _ => {}
                })
            }
            _ => {}
        }
    }
    tunnel
}

fn specified(address: impl Into<IpAddr>) -> Option<IpAddr> {
    Some(address.into()).filter(|address| !address.is_unspecified())
}

pub fn addresses(netlink: &mut Netlink) -> io::Result<Vec<Address>> {
    let mut addresses = Vec::new();
    for body in netlink.dump(libc::RTM_GETADDR, &netlink::encode(&AddressMessage::default()))? {
        if !netlink::is_ip(&body) {
            continue;
        }
        let message = AddressMessage::parse(&body).map_err(io::Error::other)?;
        // On a point-to-point link `Address` is the peer's, and `Local` ours.
        let own = message.attributes.iter().fold(None, |own, attribute| match *attribute {
            AddressAttribute::Local(address) => Some(address),
            AddressAttribute::Address(address) => own.or(Some(address)),
            _ => own,
        });
        let net = own.and_then(|address| IpNet::new(address, message.header.prefix_len).ok());
        addresses.extend(net.map(|net| Address { device: IfIndex(message.header.index), net }));
    }
    Ok(addresses)
}
