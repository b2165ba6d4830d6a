//! Seeded choices from a small world, so that random rules and random packets often meet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Device `n` has network `n`, where the node is host 1. All other networks are behind the first device.
pub const DEVICES: [&str; 4] = ["eth0", "cali1a", "cali2b", "vxlan.calico"];
const NETWORKS: [u8; 5] = [0, 1, 2, 3, 9];
const PORTS: [u16; 6] = [22, 53, 80, 81, 443, 10250];

pub struct Generator {
    rng: StdRng,
    pub ipv6: bool,
    /// Rules may depend on chance, time and the packets before.
    pub fickle: bool,
    /// How many backends a packet has to get through. Each drops that much less often.
    backends: usize,
}

impl Generator {
    pub fn new(seed: u64, backends: usize) -> Self {
        let mut generator =
            Self { rng: StdRng::seed_from_u64(seed), ipv6: seed % 2 == 1, fickle: false, backends };
        generator.fickle = generator.one_in(3);
        generator
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.rng.random_range(0..end)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn drops(&mut self) -> bool {
        self.one_in(self.backends)
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// The word one time in three, and otherwise nothing.
    pub fn maybe(&mut self, word: &'static str) -> &'static str {
        if self.one_in(3) { word } else { "" }
    }

    pub fn by_version<T>(&self, ipv4: T, ipv6: T) -> T {
        if self.ipv6 { ipv6 } else { ipv4 }
    }

    /// From 1 to `most` different values.
    pub fn several<T: Ord>(&mut self, most: usize, mut one: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut values: Vec<T> = (0..=self.below(most)).map(|_| one(self)).collect();
        values.sort();
        values.dedup();
        values
    }

    pub fn joined(&mut self, most: usize, separator: &str, one: impl FnMut(&mut Self) -> String) -> String {
        self.several(most, one).join(separator)
    }

    pub fn words(&mut self, separator: &str, words: &[&str]) -> String {
        self.joined(3, separator, |generator| generator.pick(words).to_owned())
    }

    pub fn at(&self, network: u8, host: u8) -> IpAddr {
        let ipv6 = Ipv6Addr::new(0xfd00, network.into(), 0, 0, 0, 0, 0, host.into());
        self.by_version(Ipv4Addr::new(10, network, 0, host).into(), ipv6.into())
    }

    pub fn own(&mut self) -> IpAddr {
        let device = self.below(DEVICES.len());
        self.at(device as u8, 1)
    }

    pub fn foreign(&mut self) -> IpAddr {
        let (network, host) = (self.pick(&NETWORKS), self.pick(&[2, 3]));
        self.at(network, host)
    }

    pub fn address(&mut self) -> IpAddr {
        if self.one_in(4) { self.own() } else { self.foreign() }
    }

    pub fn network(&mut self) -> String {
        let network = self.pick(&NETWORKS);
        format!("{}/{}", self.at(network, 0), self.by_version(24, 64))
    }

    /// An address, a network, or several networks.
    pub fn prefix(&mut self) -> String {
        let (network, bits) = self.pick(&[(0, 1), (2, 1), (0, 2)]);
        match self.below(3) {
            0 => self.address().to_string(),
            1 => self.network(),
            _ => format!("{}/{}", self.at(network, 0), self.by_version(16, 32) - bits),
        }
    }

    pub fn address_range(&mut self) -> String {
        let (first, more) = (self.below(3) as u8, self.pick(&[1, 2]));
        format!("{}-{}", self.at(first, 3), self.at(first + more, 2))
    }

    pub fn port(&mut self) -> u16 {
        self.pick(&PORTS)
    }

    pub fn port_range(&mut self, separator: char) -> String {
        let (low, width) = (self.port(), self.pick(&[0, 0, 1, 27, 400]));
        if width == 0 { low.to_string() } else { format!("{low}{separator}{}", low + width) }
    }

    /// An address with perhaps a port, as NAT takes them.
    pub fn translation(&mut self, address: IpAddr, has_ports: bool) -> String {
        match has_ports && self.one_in(2) {
            true => std::net::SocketAddr::new(address, self.port()).to_string(),
            false => address.to_string(),
        }
    }

    /// A name, or the start of some and then the wildcard.
    pub fn device(&mut self, wildcard: char) -> String {
        match self.below(6) {
            0 => "lo".into(),
            1 | 2 => format!("{}{wildcard}", self.pick(&["cali", "cali1", "eth0", "v"])),
            _ => self.pick(&DEVICES).into(),
        }
    }

    pub fn mark(&mut self) -> u32 {
        self.pick(&[0, 1, 2, 3, 0x4000, 0x10001])
    }

    pub fn mask(&mut self) -> u32 {
        self.pick(&[1, 2, 3, 0x4000, 0x14000, u32::MAX])
    }

    pub fn ttl(&mut self) -> u8 {
        self.pick(&[9, 63, 64, 255])
    }

    pub fn dscp(&mut self) -> u8 {
        self.pick(&[0, 10, 46])
    }
}
