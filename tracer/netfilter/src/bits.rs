//! Values of which only some bits are known. Everything that a rule can test fits in 128 bits, device names
//! too, as it does in the kernel's own registers; so a prefix, a port range and `cali+` are all one [`Span`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// Zero wherever `unknown` is set.
    value: u128,
    unknown: u128,
}

impl Bits {
    pub const ZERO: Self = Self::known(0);
    pub const ANY: Self = Self::any(u128::MAX);

    pub const fn known(value: u128) -> Self {
        Self { value, unknown: 0 }
    }

    /// Any value within `mask`.
    pub const fn any(mask: u128) -> Self {
        Self { value: 0, unknown: mask }
    }

    pub fn or_any(value: Option<impl Into<u128>>, mask: u128) -> Self {
        value.map_or(Self::any(mask), |value| Self::known(value.into()))
    }

    pub fn exact(self) -> Option<u128> {
        (self.unknown == 0).then_some(self.value)
    }

    pub fn span(self) -> Span {
        Span { low: self.value, high: self.value | self.unknown }
    }

    pub fn admits(self, value: u128) -> bool {
        value & !self.unknown == self.value
    }

    /// Stands for both.
    pub fn join(self, other: Self) -> Self {
        let unknown = self.unknown | other.unknown | (self.value ^ other.value);
        Self { value: self.value & !unknown, unknown }
    }

    pub fn and(self, other: Self) -> Self {
        let value = self.value & other.value;
        Self { value, unknown: self.span().high & other.span().high & !value }
    }

    pub fn or(self, other: Self) -> Self {
        let value = self.value | other.value;
        Self { value, unknown: (self.unknown | other.unknown) & !value }
    }

    pub fn xor(self, other: Self) -> Self {
        let unknown = self.unknown | other.unknown;
        Self { value: (self.value ^ other.value) & !unknown, unknown }
    }

    /// Left for a positive count. The kernel shifts 32-bit registers.
    pub fn shift(self, count: i8) -> Self {
        let by = u32::from(count.unsigned_abs());
        let shifted = |bits: u128| {
            let moved = if count < 0 { bits.checked_shr(by) } else { bits.checked_shl(by) };
            moved.unwrap_or(0) & u128::from(u32::MAX)
        };
        Self { value: shifted(self.value), unknown: shifted(self.unknown) }
    }
}

impl From<IpAddr> for Bits {
    fn from(address: IpAddr) -> Self {
        Self::known(address_value(address))
    }
}

/// From `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub low: u128,
    pub high: u128,
}

impl Span {
    pub const ALL: Self = Self { low: 0, high: u128::MAX };
    pub const PORTS: Self = Self { low: 1, high: 0xffff };

    pub fn one(value: impl Into<u128>) -> Self {
        let value = value.into();
        Self { low: value, high: value }
    }

    pub fn new(low: impl Into<u128>, high: impl Into<u128>) -> Self {
        Self { low: low.into(), high: high.into() }
    }

    /// The names that start with `prefix`.
    pub fn names_from(prefix: &str) -> Self {
        let low = name_value(prefix);
        let rest = u32::try_from(prefix.len() * 8).ok().and_then(|bits| u128::MAX.checked_shr(bits));
        Self { low, high: low | rest.unwrap_or(0) }
    }

    pub fn covers(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let shared = Self { low: self.low.max(other.low), high: self.high.min(other.high) };
        (shared.low <= shared.high).then_some(shared)
    }

    /// One less than the number of values, so that it can't overflow.
    pub fn width(self) -> u128 {
        self.high.saturating_sub(self.low)
    }

    /// Stands for any of its values.
    pub fn bits(self) -> Bits {
        let unknown = u128::MAX.checked_shr((self.low ^ self.high).leading_zeros()).unwrap_or(0);
        Bits { value: self.low & !unknown, unknown }
    }
}

/// A value to compare. Its range may be narrower than its bits can say, as for `numgen random mod 3`.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub bits: Bits,
    pub range: Span,
}

impl Key {
    /// `None` where it may or may not be.
    pub fn is_within(self, span: Span) -> Option<bool> {
        if span.covers(self.range) {
            return Some(true);
        }
        match span.overlap(self.range) {
            Some(shared) if shared.width() > 0 || self.bits.admits(shared.low) => None,
            _ => Some(false),
        }
    }
}

impl From<Bits> for Key {
    fn from(bits: Bits) -> Self {
        Self { bits, range: bits.span() }
    }
}

pub fn address_value(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn value_address(value: u128, ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::from_bits(value).into() } else { Ipv4Addr::from_bits(value as u32).into() }
}

/// No device is the empty name, which is zero.
pub fn name_value(name: &str) -> u128 {
    let mut bytes = [0; 16];
    bytes.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
    u128::from_be_bytes(bytes)
}

pub fn value_name(value: u128) -> Option<String> {
    let name: Vec<u8> = value.to_be_bytes().into_iter().take_while(|&byte| byte != 0).collect();
    (!name.is_empty()).then(|| String::from_utf8_lossy(&name).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pattern of three bits that are each 0, 1 or unknown.
    fn patterns() -> impl Iterator<Item = Bits> + Clone {
        (0..8).flat_map(|unknown| (0..8).map(move |value| Bits { value: value & !unknown, unknown }))
    }

    fn values(bits: Bits) -> impl Iterator<Item = u128> {
        (0..8).filter(move |&value| bits.admits(value))
    }

    #[test]
    fn no_operation_loses_a_possible_value() {
        for (left, right) in patterns().flat_map(|left| patterns().map(move |right| (left, right))) {
            for (a, b) in values(left).flat_map(|a| values(right).map(move |b| (a, b))) {
                assert!(left.and(right).admits(a & b));
                assert!(left.or(right).admits(a | b));
                assert!(left.xor(right).admits(a ^ b));
                assert!(left.join(right).admits(a) && left.join(right).admits(b));
            }
        }
    }

    #[test]
    fn a_decided_comparison_holds_for_every_possible_value() {
        for bits in patterns() {
            for span in (0..8u8).flat_map(|low| (low..8).map(move |high| Span::new(low, high))) {
                if let Some(answer) = Key::from(bits).is_within(span) {
                    assert!(values(bits).all(|value| span.covers(Span::one(value)) == answer));
                }
            }
        }
    }

    #[test]
    fn clearing_a_bit_makes_it_known() {
        let cleared = Bits::any(0xff).and(Bits::known(0xf0));
        assert_eq!(cleared.and(Bits::known(0x01)).exact(), Some(0));
        assert_eq!(cleared.or(Bits::known(0x10)).and(Bits::known(0x10)).exact(), Some(0x10));
    }
}
