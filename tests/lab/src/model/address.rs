//! Addresses in both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Index;

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The one of two values that is for this family.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }
}

/// One value for each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dual<T> {
    pub v4: T,
    pub v6: T,
}

impl<T> Dual<T> {
    pub fn map<U>(self, f: impl Fn(T) -> U) -> Dual<U> {
        Dual { v4: f(self.v4), v6: f(self.v6) }
    }
}

impl<T> Index<Family> for Dual<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        family.pick(&self.v4, &self.v6)
    }
}

impl Dual<IpNet> {
    /// `a.b.0.0/16` and `fd00:group::/48`.
    pub fn ranges([a, b]: [u8; 2], group: u16) -> Self {
        Self {
            v4: IpNet::new_assert(Ipv4Addr::new(a, b, 0, 0).into(), 16),
            v6: IpNet::new_assert(Ipv6Addr::new(0xfd00, group, 0, 0, 0, 0, 0, 0).into(), 48),
        }
    }
}

impl Dual<IpAddr> {
    pub(super) const UNSPECIFIED: Self =
        Self { v4: IpAddr::V4(Ipv4Addr::UNSPECIFIED), v6: IpAddr::V6(Ipv6Addr::UNSPECIFIED) };
}

/// The address that lies `n` after a network's own.
pub(crate) fn nth(network: IpNet, n: u32) -> IpAddr {
    match network.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() + n).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() + u128::from(n)).into(),
    }
}

/// An address in one of a range's /24s or /64s, with a prefix that leaves `host_bits`.
pub(super) fn subnet(range: IpNet, subnet: u32, host: u32, host_bits: u8) -> IpNet {
    let address = match range.network() {
        IpAddr::V4(_) => nth(range, (subnet << 8) + host),
        IpAddr::V6(base) => {
            Ipv6Addr::from_bits(base.to_bits() + (u128::from(subnet) << 64) + u128::from(host)).into()
        }
    };
    IpNet::new_assert(address, range.max_prefix_len() - host_bits)
}
