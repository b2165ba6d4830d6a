//! Frames that no stack would send, written byte by byte onto a node's link.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::socket::{MsgFlags, sendto};
use podpath_lab::{Netns, Podpath, Scratch, Tools};
use podpath_tests::pair::records;
use socket2::{Domain, Socket, Type};

use crate::*;

const TRACED: u16 = 7777;
const PAYLOAD: &[u8] = b"a secret that is nobody's business";
const ETH_IPV4: [u8; 2] = [0x08, 0x00];
const ETH_IPV6: [u8; 2] = [0x86, 0xdd];
const TCP: u8 = 6;
const UDP: u8 = 17;

/// A frame, and the part of it that podpath should record.
#[derive(Clone)]
struct Frame {
    /// The EtherType, after any VLAN tags.
    link: Vec<u8>,
    headers: Vec<u8>,
    payload: &'static [u8],
}

impl Frame {
    fn inside(self, outer: &[&[u8]]) -> Self {
        Self { headers: [outer.concat(), self.headers].concat(), ..self }
    }

    fn length(&self, more: usize) -> [u8; 2] {
        ((self.headers.len() + self.payload.len() + more) as u16).to_be_bytes()
    }

    fn data() -> Self {
        Self { link: Vec::new(), headers: Vec::new(), payload: PAYLOAD }
    }

    fn udp(self, port: u16) -> Self {
        let length = self.length(8);
        self.inside(&[&[0x9c, 0x40], &port.to_be_bytes(), &length, &[0, 0]])
    }

    fn tcp(self, port: u16) -> Self {
        self.inside(&[&[0x9c, 0x40], &port.to_be_bytes(), &[0; 8], &[0x60, 0x18, 1, 0, 0, 0, 0, 0], &[1; 4]])
    }

    fn ipv4_with(self, proto: u8, fragment: u16, options: &[u8]) -> Self {
        let (first, length) = ([0x45 + options.len() as u8 / 4, 0], self.length(20 + options.len()));
        let rest = [64, proto, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
        Self {
            link: ETH_IPV4.into(),
            ..self.inside(&[&first, &length, &[0, 1], &fragment.to_be_bytes(), &rest, options])
        }
    }

    fn ipv4(self, proto: u8) -> Self {
        self.ipv4_with(proto, 0, &[])
    }

    fn ipv6(self, next: u8) -> Self {
        let (address, length) = (|last| [&[0xfd], &[0; 14][..], &[last]].concat(), self.length(0));
        Self {
            link: ETH_IPV6.into(),
            ..self.inside(&[&[0x60, 0, 0, 0], &length, &[next, 64], &address(1), &address(2)])
        }
    }

    /// An IPv6 extension header of 8 bytes. As a fragment header, it is the first fragment's.
    fn extension(self, next: u8) -> Self {
        self.inside(&[&[next, 0, 0, 1, 0, 0, 0, 0]])
    }

    fn vxlan(self, port: u16) -> Self {
        let link = self.link.clone();
        self.inside(&[&[8, 0, 0, 0, 0, 0, 42, 0], &[2; 12], &link]).udp(port)
    }

    fn tagged(self, ether_type: u16) -> Self {
        Self { link: [&ether_type.to_be_bytes()[..], &[0, 5], &self.link].concat(), ..self }
    }

    fn cut(mut self, length: usize) -> Self {
        self.headers.truncate(length);
        Self { payload: &[], ..self }
    }

    fn bytes(&self) -> Vec<u8> {
        [&[2; 12], &self.link[..], &self.headers, self.payload].concat()
    }
}

/// Sends the frames from one end of a veth to the other, and gives the events of their arrival.
fn arrivals(frames: &[Frame]) -> Result<Vec<Value>> {
    arrivals_by(&plain(), frames)
}

fn arrivals_by(podpath: &Podpath, frames: &[Frame]) -> Result<Vec<Value>> {
    let (node, scratch) = (Netns::new(&Tools::default())?, Scratch::new()?);
    node.ip("link add near up type veth peer name far\nlink set far up\n")?;
    node.settle()?;
    let file = scratch.path().join("odd.podpath");
    let trace = podpath.trace(&node, &["--port", &TRACED.to_string(), "-w", &file.to_string_lossy()])?;
    node.enter(|| {
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        let mut links = nix::ifaddrs::getifaddrs()?.filter(|link| link.interface_name == "near");
        let near =
            links.find_map(|link| link.address?.as_link_addr().copied()).context("the veth is gone")?;
        for frame in frames {
            sendto(socket.as_raw_fd(), &frame.bytes(), &near, MsgFlags::empty())?;
            // Like packets at one point share a budget.
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })?;
    trace.stop()?.with_verdicts()?;
    report(std::slice::from_ref(&file))?;
    let stream = zstd::decode_all(std::fs::File::open(&file)?)?;
    assert!(!stream.windows(6).any(|bytes| bytes == &PAYLOAD[..6]), "the recording holds payload");
    Ok(records(file)?.into_iter().filter(|record| record["kind"] == "receive").collect())
}

/// Odd but whole packets to this port.
fn odd(port: u16) -> Vec<(&'static str, Frame)> {
    const MORE_FRAGMENTS: u16 = 0x2000;
    let (udp, tcp) = (|| Frame::data().udp(port), || Frame::data().tcp(port));
    vec![
        ("IP options", tcp().ipv4_with(TCP, 0, &[1; 40])),
        ("a first fragment", udp().ipv4_with(UDP, MORE_FRAGMENTS, &[])),
        ("extension headers", tcp().extension(TCP).extension(60).extension(43).ipv6(0)),
        ("a first IPv6 fragment", udp().extension(UDP).ipv6(44)),
        ("a VLAN tag", udp().ipv4(UDP).tagged(0x8100)),
        ("two VLAN tags", tcp().ipv6(TCP).tagged(0x8100).tagged(0x88a8)),
        ("VXLAN in VXLAN", tcp().ipv4(TCP).vxlan(8472).ipv4(UDP).vxlan(4789).ipv4(UDP)),
        ("IPIP in VXLAN over IPv6", udp().ipv4(UDP).ipv4(4).vxlan(4789).ipv6(UDP)),
        ("IPv6 in IPv4 with options", udp().ipv6(UDP).ipv4_with(41, 0, &[1; 4])),
    ]
}

#[test]
fn odd_packets_are_matched_by_their_innermost_port_and_recorded_to_the_end_of_their_headers() -> Result<()> {
    let frames: Vec<Frame> =
        [odd(TRACED + 1), odd(TRACED)].concat().into_iter().map(|(_, frame)| frame).collect();
    let events = arrivals(&frames)?;
    for (what, frame) in odd(TRACED) {
        let event = events.iter().find(|event| event["headers"] == hex::encode(&frame.headers));
        let packet = &event.with_context(|| format!("{what} is not among {events:#?}"))?["packet"];
        assert_eq!(packet["tuple"]["dport"], TRACED, "{what}");
        assert_eq!(packet["payload"], PAYLOAD.len(), "{what}");
    }
    assert_eq!(events.len(), odd(TRACED).len(), "{events:#?}");
    Ok(())
}

#[test]
fn helper_reads_record_the_same_of_odd_packets() -> Result<()> {
    let frames: Vec<Frame> =
        [odd(TRACED + 1), odd(TRACED)].concat().into_iter().map(|(_, frame)| frame).collect();
    let events = arrivals_by(&helper_reads::by_helper_reads(), &frames)?;
    let recorded: Vec<_> = events.iter().map(|event| event["headers"].clone()).collect();
    let sent: Vec<_> = odd(TRACED).into_iter().map(|(_, frame)| hex::encode(frame.headers)).collect();
    assert_eq!(recorded, sent);
    Ok(())
}

#[test]
fn a_later_fragment_is_recorded_to_the_end_of_its_ip_header() -> Result<()> {
    let frames = [
        Frame::data().ipv4_with(UDP, 185, &[]),
        Frame::data().inside(&[&[UDP, 0, 5, 200, 0, 0, 0, 1]]).ipv6(44),
    ];
    let headers: Vec<Value> = arrivals(&frames)?.iter().map(|event| event["headers"].clone()).collect();
    assert_eq!(headers, frames.map(|frame| hex::encode(frame.headers)));
    Ok(())
}

#[test]
fn a_packet_cut_at_any_length_gives_no_more_than_it_has() -> Result<()> {
    let wholes: Vec<Frame> = odd(TRACED).into_iter().map(|(_, frame)| frame).collect();
    let cuts =
        |whole: &Frame| (0..=whole.headers.len()).map(|length| whole.clone().cut(length)).collect::<Vec<_>>();
    let events = arrivals(&wholes.iter().flat_map(cuts).collect::<Vec<_>>())?;
    assert!(events.len() > wholes.len());
    for event in events {
        let headers = hex::decode(event["headers"].as_str().context("no headers")?)?;
        assert!(wholes.iter().any(|whole| whole.headers.starts_with(&headers)), "{event}");
    }
    Ok(())
}

#[test]
fn what_is_sent_to_a_tunnels_port_is_payload_unless_it_is_a_tunnel() -> Result<()> {
    let from_traced = |payload| {
        let mut frame = Frame { payload, ..Frame::data() }.udp(4789);
        frame.headers[..2].copy_from_slice(&TRACED.to_be_bytes());
        frame.ipv4(UDP)
    };
    let frames = [PAYLOAD, b"\x08a secret, and then..\x08\x00a secret that is no IP header"].map(from_traced);
    let headers: Vec<Value> = arrivals(&frames)?.iter().map(|event| event["headers"].clone()).collect();
    assert_eq!(headers, frames.map(|frame| hex::encode(frame.headers)));
    Ok(())
}
