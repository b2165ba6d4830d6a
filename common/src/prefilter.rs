//! A coarse filter for IPv4, which rules out most unrelated packets with two to six loads, and never one that matches.
//!
//! One table is indexed by each 16-bit half of an address, and by a port, in the packet's byte order. Selectors
//! fall into two groups, those that name a port and those that don't, and each group has a bit for each role.

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Prefilter([u8; 1 << 16]);

/// What a 16-bit value is in a packet. It says where in the table's byte the groups' two bits are.
#[derive(Clone, Copy)]
pub enum Role {
    FirstHalf = 0,
    SecondHalf = 2,
    Port = 4,
}

const GROUPS: u64 = 0b11;
/// A port that `--port` allows, at whichever end.
const EITHER_PORT: u64 = 1 << 6;
const VXLAN_PORT: u64 = 1 << 7;

impl Prefilter {
    pub const EMPTY: Self = Self([0; 1 << 16]);

    /// `value` is in the machine's order here, and in the packet's everywhere else.
    pub fn allow(&mut self, role: Role, names_port: bool, value: u16) {
        self.set(value, 1 << (role as u8 + u8::from(names_port)));
    }

    pub fn allow_at_either_end(&mut self, port: u16) {
        self.set(port, EITHER_PORT);
    }

    pub fn add_vxlan(&mut self, port: u16) {
        self.set(port, VXLAN_PORT);
    }

    fn set(&mut self, value: u16, bit: u64) {
        self.0[usize::from(value.to_be())] |= bit as u8;
    }

    #[inline(always)]
    fn at(&self, value: u16) -> u64 {
        self.0[usize::from(value)].into()
    }

    /// The addresses are as a little-endian machine loads them.
    #[inline(always)]
    pub fn passes(&self, src: u32, dst: u32, sport: u16, dport: u16) -> bool {
        let end = |address: u32, port: u64| {
            self.at(address as u16)
                & self.at((address >> 16) as u16) >> Role::SecondHalf as u8
                & port >> Role::Port as u8
        };
        let (sport, dport) = (self.at(sport), self.at(dport));
        (end(src, sport) | end(dst, dport)) & GROUPS != 0 && (sport | dport) & EITHER_PORT != 0
    }

    /// Zero if the ports alone rule a packet out. It takes two of the loads of [`Self::passes`], and no branch.
    #[inline(always)]
    pub fn by_ports(&self, sport: u16, dport: u16) -> u64 {
        const EITHER_GROUP: u64 = GROUPS << Role::Port as u8;
        let ports = self.at(sport) | self.at(dport);
        // The sum carries into the next bit, which is `EITHER_PORT`, if a group's bit is set.
        ((ports & EITHER_GROUP) + EITHER_GROUP) & ports & EITHER_PORT
    }

    #[inline(always)]
    pub fn is_vxlan(&self, port: u16) -> bool {
        self.at(port) & VXLAN_PORT != 0
    }
}
