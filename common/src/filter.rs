//! The filter as look-up tables, so that a packet costs the same however many selectors there are.
//!
//! Each selector owns a bit. For every byte of an address, a port and the protocol, a column says which
//! selectors allow that byte's value; a selector matches if its bit is set in the AND of all its columns.

use crate::Tuple;

/// For each value of one byte, the selectors that allow it.
pub type Column = [u64; 256];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tables {
    /// The bits of `--to`, of `--from` and of `--port`. A flag that was not given has one that allows all.
    pub to: u64,
    pub from: u64,
    pub ports: u64,
    /// The bits of the VXLAN ports.
    pub vxlan: u64,
    /// A protocol without ports allows no selector that names one.
    pub proto: Column,
    pub port: [Column; 2],
    pub v4: [Column; 4],
    pub v6: [Column; 16],
}

impl Tables {
    pub const EMPTY: Self = Self {
        to: 0,
        from: 0,
        ports: 0,
        vxlan: 0,
        proto: [0; 256],
        port: [[0; 256]; 2],
        v4: [[0; 256]; 4],
        v6: [[0; 256]; 16],
    };

    #[inline(always)]
    pub fn by_v4(&self, address: u32) -> u64 {
        by_word(&self.v4, 0, address)
    }

    #[inline(always)]
    pub fn by_v6(&self, address: [u32; 4]) -> u64 {
        let word = |index: usize| by_word(&self.v6, index * 4, address[index]);
        word(0) & word(1) & word(2) & word(3)
    }

    #[inline(always)]
    fn by_port(&self, port: u16) -> u64 {
        let [high, low] = port.to_ne_bytes();
        self.port[0][usize::from(high)] & self.port[1][usize::from(low)]
    }

    #[inline(always)]
    pub fn is_vxlan(&self, port: u16) -> bool {
        self.by_port(port) & self.vxlan != 0
    }

    /// Whether a packet or its reverse matches, given what its addresses allow. Without `ports`, as in a
    /// later fragment, any port may be meant.
    #[inline(always)]
    pub fn allows(&self, src: u64, dst: u64, proto: u8, ports: Option<(u16, u16)>) -> bool {
        if (src | dst) & self.to == 0 {
            return false;
        }
        let (sport, dport) =
            ports.map_or((!0, !0), |(sport, dport)| (self.by_port(sport), self.by_port(dport)));
        let proto = self.proto[usize::from(proto)];
        let to = self.to & proto;
        let forward = dst & dport & to != 0 && src & self.from != 0;
        let reverse = src & sport & to != 0 && dst & self.from != 0;
        (forward || reverse) && (sport | dport) & proto & self.ports != 0
    }

    #[inline(always)]
    pub fn matches(&self, tuple: &Tuple, has_ports: bool) -> bool {
        let (src, dst) = if tuple.family == Tuple::IPV4 {
            (self.by_v4(tuple.src[0]), self.by_v4(tuple.dst[0]))
        } else {
            (self.by_v6(tuple.src), self.by_v6(tuple.dst))
        };
        self.allows(src, dst, tuple.proto, has_ports.then_some((tuple.sport, tuple.dport)))
    }
}

#[inline(always)]
fn by_word<const N: usize>(columns: &[Column; N], first: usize, word: u32) -> u64 {
    let bytes = word.to_ne_bytes();
    let byte = |index: usize| columns[first + index][usize::from(bytes[index])];
    byte(0) & byte(1) & byte(2) & byte(3)
}
