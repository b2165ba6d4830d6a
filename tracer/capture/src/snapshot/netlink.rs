//! One blocking netlink conversation. `netlink-packet-route` decodes the routing family; the few attributes that
//! are needed from the other families are picked out with [`attributes`].

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkHeader, NlasIterator,
};
use netlink_sys::{Socket, protocols};

const HEADER: usize = 16;
/// The kernel fills at most 32 KiB a datagram, unless one message is larger.
const DATAGRAM: usize = 64 << 10;
/// How often a dump is repeated because its table changed meanwhile. After that, the last one has to do.
const RETRIES: usize = 3;

/// Belongs to the network namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    datagram: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        Ok(Self { socket: Socket::new(protocol)?, datagram: Vec::with_capacity(DATAGRAM) })
    }

    pub fn route() -> io::Result<Self> {
        Self::open(protocols::NETLINK_ROUTE)
    }

    /// The bodies of all messages of a dump.
    pub fn dump(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut retries = 0;
        loop {
            self.send(kind, NLM_F_DUMP, body)?;
            let mut answer = Answer::default();
            while !answer.done {
                self.receive(&mut answer)?;
            }
            if !answer.interrupted || retries == RETRIES {
                return Ok(answer.bodies);
            }
            retries += 1;
        }
    }

    /// The start of a dump that may be huge. Closing the socket spares the kernel the rest.
    pub fn sample(mut self, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.send(kind, NLM_F_DUMP, body)?;
        let mut answer = Answer::default();
        self.receive(&mut answer)?;
        Ok(answer.bodies)
    }

    /// The body of the one answer to a request.
    pub fn get(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        self.send(kind, 0, body)?;
        let mut answer = Answer::default();
        self.receive(&mut answer)?;
        answer.bodies.pop().ok_or_else(|| io::Error::other("the kernel gave an empty answer"))
    }

    fn send(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.length = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?;
        header.message_type = kind;
        header.flags = NLM_F_REQUEST | flags;
        self.socket.send(&[&encode(&header), body].concat(), 0).map(drop)
    }

    fn receive(&mut self, answer: &mut Answer) -> io::Result<()> {
        self.datagram.clear();
        let length = loop {
            match self.socket.recv(&mut self.datagram, libc::MSG_TRUNC) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        if length > self.datagram.len() {
            return Err(io::Error::other("a netlink message is too large"));
        }
        for message in messages(&self.datagram) {
            answer.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                answer.done = true;
                if let Some(code @ ..0) = bytes_at(message.payload(), 0).map(i32::from_ne_bytes) {
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
            } else {
                answer.bodies.push(message.payload().to_vec());
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Answer {
    bodies: Vec<Vec<u8>>,
    interrupted: bool,
    done: bool,
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

/// A request's body: the family's own header, then attributes.
pub fn request(header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let encoded = attributes.iter().flat_map(|&(kind, value)| encode(&DefaultNla::new(kind, value.to_vec())));
    header.iter().copied().chain(encoded).collect()
}

/// The kind and value of each attribute that follows `header` bytes.
pub fn attributes(body: &[u8], header: usize) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(body.get(header..).unwrap_or_default()).map_while(|attribute| {
        let attribute = attribute.ok()?;
        let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
        Some((kind, attribute.into_inner().get(4..length)?))
    })
}

pub fn attribute(body: &[u8], header: usize, kind: u16) -> Option<&[u8]> {
    attributes(body, header).find(|&(found, _)| found == kind).map(|(_, value)| value)
}

pub fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn number(value: &[u8]) -> Option<u32> {
    bytes_at(value, 0).map(u32::from_ne_bytes)
}

/// A C string, which need not be UTF-8.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn address(value: &[u8]) -> Option<IpAddr> {
    netlink_packet_core::parse_ip(value).ok()
}

pub fn mac(value: &[u8]) -> Option<String> {
    let [a, b, c, d, e, f] = <[u8; 6]>::try_from(value).ok()?;
    Some(format!("{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}"))
}

/// Whether a routing message is about IPv4 or IPv6. A dump of all families also brings multicast and MPLS.
pub fn is_ip(body: &[u8]) -> bool {
    body.first().is_some_and(|&family| matches!(i32::from(family), libc::AF_INET | libc::AF_INET6))
}
