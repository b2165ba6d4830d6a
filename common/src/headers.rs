//! Walks a packet's headers, one IP layer a step: through tunnels and into an ICMP error's quote. It finds
//! each layer's tuple, and where the headers end, because nothing after that may leave the kernel.

use core::hint::black_box;

use crate::{MAX_HEADERS, Tables, Tuple, mix, proto};

const IPV4: usize = 20;
const IPV6: usize = 40;
const TCP: usize = 20;
const SCTP: usize = 12;
/// UDP's header, ICMP's, and what is kept of any quoted one.
const SHORT: usize = 8;
const VXLAN_AND_ETHERNET: usize = 8 + 14;
const MAX_EXTENSIONS: usize = 6;

/// The first bytes of a packet. The slack lets a header be read at any masked offset without a check.
#[repr(C, align(8))]
pub struct Window(pub [u8; MAX_HEADERS + IPV6]);

impl Window {
    #[inline(always)]
    fn at(&self, offset: usize) -> Bytes<'_> {
        // The compiler would drop a mask that it can prove unnecessary, but the verifier can't follow the proof.
        let offset = black_box(offset) % MAX_HEADERS;
        Bytes(self.0[offset..].first_chunk().unwrap_or(&[0; IPV6]))
    }
}

#[derive(Clone, Copy)]
struct Bytes<'a>(&'a [u8; IPV6]);

impl Bytes<'_> {
    #[inline(always)]
    fn byte(self, at: usize) -> usize {
        usize::from(self.0[at])
    }

    #[inline(always)]
    fn half(self, at: usize) -> u16 {
        u16::from_ne_bytes([self.0[at], self.0[at + 1]])
    }

    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        u32::from_ne_bytes([self.0[at], self.0[at + 1], self.0[at + 2], self.0[at + 3]])
    }

    #[inline(always)]
    fn address(self, at: usize) -> [u32; 4] {
        [self.word(at), self.word(at + 4), self.word(at + 8), self.word(at + 12)]
    }
}

/// Packets of one class share a budget, so that data never uses up a handshake's or an error's.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    #[default]
    Ordinary,
    Syn,
    Fin,
    Reset,
    IcmpError,
}

#[repr(C)]
#[derive(Default)]
pub struct Walk {
    /// How much of the window holds the packet.
    available: usize,
    /// Where the next IP header starts.
    next: usize,
    /// Where the headers found so far end.
    pub end: usize,
    /// A hash of the tuples of all layers so far.
    pub key: u64,
    /// The latest layer's.
    pub tuple: Tuple,
    /// The next IP header's version, or 0 if there is none.
    version: u8,
    pub class: Class,
    /// The latest layer's ports were there to be read, if its protocol has any.
    pub has_ports: bool,
    quoted: bool,
    /// This is an ICMP error about a tunnel's packet that does not show what the packet carried.
    pub blind: bool,
    /// A header reached beyond the bytes that were available.
    pub cut_short: bool,
}

impl Walk {
    /// A tunnel in a tunnel, an ICMP error in that, and a quoted tunnel packet.
    pub const MAX_LAYERS: usize = 5;

    #[inline(always)]
    pub fn start(&mut self, version: u8, available: usize) {
        self.available = available;
        self.next = 0;
        self.end = 0;
        self.key = 0;
        self.version = version;
        self.class = Class::Ordinary;
        self.quoted = false;
        self.blind = false;
        self.cut_short = false;
    }

    #[inline(always)]
    pub fn has_more(&self) -> bool {
        self.version != 0
    }

    /// Reads the next layer into `tuple`, and says whether there was one.
    #[inline(always)]
    pub fn step(&mut self, window: &Window, tables: &Tables) -> bool {
        let version = core::mem::take(&mut self.version);
        let ip = window.at(self.next);
        if !self.check_available(self.next + if version == 4 { IPV4 } else { IPV6 })
            || ip.0[0] >> 4 != version
        {
            return false;
        }
        self.blind = false;
        self.has_ports = false;
        (self.tuple.sport, self.tuple.dport) = (0, 0);
        let has_transport = if version == 4 { self.ipv4(ip) } else { self.ipv6(ip, window) };
        if has_transport {
            self.transport(window, tables);
        }
        self.end = self.end.min(self.available);
        self.key = mix(self.key, self.tuple.directed_key());
        true
    }

    /// Whether the packet's bytes up to `end` are in the window. If not, it sets `cut_short`.
    #[inline(always)]
    fn check_available(&mut self, end: usize) -> bool {
        if end > self.available {
            self.cut_short = true;
        }
        end <= self.available
    }

    /// Says whether a transport header follows.
    #[inline(always)]
    fn ipv4(&mut self, ip: Bytes<'_>) -> bool {
        self.tuple.family = Tuple::IPV4;
        self.tuple.proto = ip.0[9];
        self.tuple.src = [ip.word(12), 0, 0, 0];
        self.tuple.dst = [ip.word(16), 0, 0, 0];
        let length = (ip.byte(0) & 0xf) * 4;
        self.end = self.next + length.max(IPV4);
        length >= IPV4 && u16::from_be(ip.half(6)) & 0x1fff == 0
    }

    #[inline(always)]
    fn ipv6(&mut self, ip: Bytes<'_>, window: &Window) -> bool {
        self.tuple.family = Tuple::IPV6;
        self.tuple.proto = ip.0[6];
        self.tuple.src = ip.address(8);
        self.tuple.dst = ip.address(24);
        self.end = self.next + IPV6;
        for _ in 0..MAX_EXTENSIONS {
            let kind = self.tuple.proto;
            if !proto::is_extension(kind) {
                return true;
            }
            if !self.check_available(self.end + SHORT) {
                return false;
            }
            let extension = window.at(self.end);
            self.tuple.proto = extension.0[0];
            self.end += match kind {
                proto::FRAGMENT => SHORT,
                proto::AUTHENTICATION => (extension.byte(1) + 2) * 4,
                _ => (extension.byte(1) + 1) * 8,
            };
            if kind == proto::FRAGMENT && u16::from_be(extension.half(2)) & !7 != 0 {
                return false;
            }
        }
        !proto::is_extension(self.tuple.proto)
    }

    #[inline(always)]
    fn transport(&mut self, window: &Window, tables: &Tables) {
        let start = self.end;
        let header = window.at(start);
        match self.tuple.proto {
            proto::IPIP => self.tunnel(start, 4),
            proto::IPV6 => self.tunnel(start, 6),
            proto::ICMP | proto::ICMPV6 => self.icmp(start, header),
            proto::TCP | proto::UDP | proto::SCTP => {
                self.end = start + SHORT;
                if !self.check_available(start + 4) {
                    return;
                }
                self.has_ports = true;
                (self.tuple.sport, self.tuple.dport) = (header.half(0), header.half(2));
                match self.tuple.proto {
                    proto::UDP if tables.is_vxlan(self.tuple.dport) => self.vxlan(start + SHORT, header),
                    proto::TCP if !self.quoted => self.tcp(start, header),
                    proto::SCTP if !self.quoted => self.end = start + SCTP,
                    _ => {}
                }
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn tcp(&mut self, start: usize, header: Bytes<'_>) {
        self.end = start + TCP;
        if !self.check_available(start + TCP) {
            return;
        }
        self.end = start + TCP.max((header.byte(12) >> 4) * 4);
        self.class = match header.0[13] {
            flags if flags & 0x04 != 0 => Class::Reset,
            flags if flags & 0x02 != 0 => Class::Syn,
            flags if flags & 0x01 != 0 => Class::Fin,
            _ => Class::Ordinary,
        };
    }

    #[inline(always)]
    fn icmp(&mut self, start: usize, header: Bytes<'_>) {
        self.end = start + SHORT;
        if !self.check_available(start + SHORT) {
            return;
        }
        self.has_ports = true;
        let quotes = match (self.tuple.proto, header.0[0]) {
            (proto::ICMP, 3 | 4 | 5 | 11 | 12) => 4,
            (proto::ICMPV6, 1..=4) => 6,
            (proto::ICMP, 0 | 8) | (proto::ICMPV6, 128 | 129) => {
                (self.tuple.sport, self.tuple.dport) = (header.half(4), header.half(4));
                return;
            }
            _ => return,
        };
        if !self.quoted {
            self.class = Class::IcmpError;
            self.quoted = true;
            (self.next, self.version) = (start + SHORT, quotes);
        }
    }

    /// Anybody may send anything to a tunnel's port. So what follows UDP counts as header only once the
    /// next step has found the expected IP header.
    #[inline(always)]
    fn vxlan(&mut self, start: usize, udp: Bytes<'_>) {
        const HAS_VNI: u8 = 0x08;
        self.blind = self.quoted;
        if !self.check_available(start + VXLAN_AND_ETHERNET) || udp.0[SHORT] & HAS_VNI == 0 {
            return;
        }
        match u16::from_be(udp.half(SHORT + VXLAN_AND_ETHERNET - 2)) {
            0x0800 => self.tunnel(start + VXLAN_AND_ETHERNET, 4),
            0x86dd => self.tunnel(start + VXLAN_AND_ETHERNET, 6),
            _ => {}
        }
    }

    #[inline(always)]
    fn tunnel(&mut self, inner: usize, version: u8) {
        self.blind = self.quoted;
        (self.next, self.version) = (inner, version);
    }
}
