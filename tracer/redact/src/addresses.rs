//! Replaces IP addresses so that any two share as many leading bits as before, and MACs.
//!
//! Each bit is flipped or not by a keyed hash of the bits before it, as in Crypto-PAn. No bit on the way into a
//! special range is flipped, so an address stays inside or outside each of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::{Key, Redactor};

/// Their addresses mean the same everywhere, and stay. The link-local ones are Calico's gateways, NodeLocal DNS and
/// the clouds' metadata services. 255/8 has the masks.
const KEPT: &str = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/23 169.254.20.0/24 169.254.169.0/24 224.0.0.0/24 255.0.0.0/8 \
                    ::/127 ff02::/112 fe80::ecee:eeff:feee:eeee/128";
/// Their addresses are replaced by others of the same range.
const CLOSED: &str = "10.0.0.0/8 100.64.0.0/10 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16 2000::/3 fc00::/8 fd00::/8 \
                      fe80::/64 ff02::1:ff00:0/104";
/// The last 32 bits of theirs are an IPv4 address.
const EMBEDDING: &str = "::ffff:0:0/96 64:ff9b::/96";

const IPV6_HOST_BITS: u32 = 8;
/// From this bit on, the leading zeros of each group of 16 stay. So a subnet's first address stays its first.
const IPV6_SUBNET_START: u32 = 48;

fn nets(list: &str) -> Vec<IpNet> {
    list.split_whitespace().map(|net| net.parse().expect("a valid constant")).collect()
}

static KEPT_NETS: LazyLock<Vec<IpNet>> = LazyLock::new(|| nets(KEPT));
static EMBEDDING_NETS: LazyLock<Vec<IpNet>> = LazyLock::new(|| nets(EMBEDDING));
static SPECIAL_NETS: LazyLock<Vec<IpNet>> = LazyLock::new(|| [KEPT, CLOSED, EMBEDDING].map(nets).concat());

/// An IPv4 address takes the highest 32.
fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn from_bits(bits: u128, like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
    }
}

fn leading(bits: u128, count: u32) -> u128 {
    bits & !u128::MAX.checked_shr(count).unwrap_or(0)
}

/// Whether the bit after these `length` bits must stay.
fn is_fixed(prefix: u128, length: u32, ipv6: bool) -> bool {
    let shares = |net: &IpNet, count: u32| {
        net.addr().is_ipv6() == ipv6 && leading(bits(net.addr()), count) == leading(prefix, count)
    };
    let starts_group_with_zeros =
        ipv6 && length >= IPV6_SUBNET_START && leading(prefix, length & !15) == prefix;
    starts_group_with_zeros
        || SPECIAL_NETS.iter().any(|net| u32::from(net.prefix_len()) > length && shares(net, length))
        || KEPT_NETS
            .iter()
            .any(|net| u32::from(net.prefix_len()) <= length && shares(net, net.prefix_len().into()))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Given {
    Original,
    Replacement,
}

impl Key {
    /// How many leading bits may change.
    fn network_bits(&self, address: IpAddr) -> u32 {
        if address.is_ipv6() { 128 - IPV6_HOST_BITS } else { 32 - u32::from(self.host_bits()) }
    }

    /// The bits in which an address and its replacement differ.
    fn flips(&self, address: IpAddr, given: Given) -> u128 {
        if EMBEDDING_NETS.iter().any(|net| net.contains(&address)) {
            return self.flips(Ipv4Addr::from_bits(bits(address) as u32).into(), given) >> 96;
        }
        let (mut flips, mut hash) = (0, [0; 64]);
        for length in 0..self.network_bits(address) {
            let prefix =
                leading(if given == Given::Original { bits(address) } else { bits(address) ^ flips }, length);
            // One hash decides for the 255 prefixes that end within the next byte.
            if length % 8 == 0 {
                let input = [&prefix.to_be_bytes()[..], &[length as u8, address.is_ipv6().into()]].concat();
                hash = self.hash("address", &input);
            }
            let byte = usize::from(prefix.to_be_bytes()[length as usize / 8]);
            let place = (0x100 | byte) >> (8 - length % 8);
            // The first bit that may change always does, so that no network is replaced by itself.
            let is_flipped = flips == 0 || hash[place / 8] >> (place % 8) & 1 == 1;
            if is_flipped && !is_fixed(prefix, length, address.is_ipv6()) {
                flips |= 1 << (127 - length);
            }
        }
        flips
    }

    /// None for one that can't have come from the inputs.
    pub(crate) fn original_net(&self, net: IpNet) -> Option<IpNet> {
        let address = from_bits(bits(net.addr()) ^ self.flips(net.addr(), Given::Replacement), net.addr());
        let original = in_place_of(net, address);
        let overlaps = |known: &IpNet| known.contains(&original) || original.contains(known);
        self.networks.iter().any(overlaps).then_some(original)
    }
}

/// A prefix without host bits gets none.
fn in_place_of(net: IpNet, address: IpAddr) -> IpNet {
    let moved = IpNet::new(address, net.prefix_len()).unwrap_or_else(|_| address.into());
    if net.addr() == net.network() { moved.trunc() } else { moved }
}

pub fn parse_range(text: &str) -> Option<(IpAddr, IpAddr)> {
    let (first, last) = text.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}

impl Redactor {
    pub(crate) fn address(&mut self, address: IpAddr) -> IpAddr {
        let length = self.key.network_bits(address);
        let network = from_bits(leading(bits(address), length), address);
        let flips = *self.cache.networks.entry(network).or_insert_with(|| {
            let flips = self.key.flips(address, Given::Original);
            self.key.networks.extend(IpNet::new(network, length as u8).ok().filter(|_| flips != 0));
            flips
        });
        from_bits(bits(address) ^ flips, address)
    }

    pub(crate) fn addresses(&mut self, addresses: &[IpAddr]) -> Vec<IpAddr> {
        addresses.iter().map(|&address| self.address(address)).collect()
    }

    pub(crate) fn socket(&mut self, socket: std::net::SocketAddr) -> std::net::SocketAddr {
        (self.address(socket.ip()), socket.port()).into()
    }

    pub(crate) fn net(&mut self, net: IpNet) -> IpNet {
        let replacement = in_place_of(net, self.address(net.addr()));
        if replacement.trunc() != net.trunc() {
            self.key.networks.insert(net.trunc());
        }
        replacement
    }

    /// Whether the addresses between these two are still next to each other once they are replaced.
    pub(crate) fn stays_a_range(&self, (first, last): (IpAddr, IpAddr)) -> bool {
        let length = self.key.network_bits(first);
        leading(bits(first), length) == leading(bits(last), length)
    }

    /// The prefixes that a range becomes.
    pub(crate) fn range(&mut self, range: (IpAddr, IpAddr)) -> Vec<IpNet> {
        let parts: IpSubnets = match range {
            (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).into(),
            _ => return Vec::new(),
        };
        IpNet::aggregate(&parts.map(|net| self.net(net)).collect())
    }

    /// For a MAC, an address, a prefix, or a range that stays one. Ports may follow an address or a range.
    pub(crate) fn address_text(&mut self, text: &str) -> Option<String> {
        if !text.contains(['.', ':']) {
            return None;
        }
        if is_mac(text) {
            return Some(self.mac(text));
        }
        if let Ok(net) = text.parse() {
            return Some(self.net(net).to_string());
        }
        self.hosts(text).or_else(|| {
            let (hosts, ports) = text.rsplit_once(':')?;
            ports.splitn(2, '-').all(|port| port.parse::<u16>().is_ok()).then_some(())?;
            Some(format!("{}:{ports}", self.hosts(hosts)?))
        })
    }

    /// One address or a range, with any brackets where they were.
    fn hosts(&mut self, text: &str) -> Option<String> {
        let bare = text.replace(['[', ']'], "");
        let is_valid =
            bare.parse::<IpAddr>().is_ok() || parse_range(&bare).is_some_and(|it| self.stays_a_range(it));
        let pieces = is_valid.then(|| text.split_inclusive(['[', ']', '-']))?.map(|piece| {
            let address = piece.trim_end_matches(['[', ']', '-']);
            let replacement = if address.is_empty() {
                String::new()
            } else {
                self.address(address.parse().ok()?).to_string()
            };
            Some(replacement + &piece[address.len()..])
        });
        pieces.collect()
    }

    /// The group bit stays, and the rest says nothing of the vendor. Calico gives every veth `ee:ee:ee:ee:ee:ee`.
    pub(crate) fn mac_bytes(&self, mac: &[u8]) -> Vec<u8> {
        if [0, 0xee, 0xff].iter().any(|fill| mac.iter().all(|byte| byte == fill)) {
            return mac.to_vec();
        }
        let mut replacement: Vec<u8> = self.key.hash("mac", mac).into_iter().take(mac.len()).collect();
        replacement[0] = replacement[0] & !3 | 2 | mac[0] & 1;
        replacement
    }

    /// Some kinds of link have longer or shorter ones.
    pub(crate) fn mac(&mut self, text: &str) -> String {
        let Ok(bytes) = hex::decode(text.replace(':', "")) else { return self.opaque("", text) };
        let octets: Vec<String> = self.mac_bytes(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        self.key.remember(octets.join(":"), &text.to_ascii_lowercase())
    }
}

fn is_mac(text: &str) -> bool {
    let is_octet = |octet: &str| octet.len() == 2 && octet.bytes().all(|digit| digit.is_ascii_hexdigit());
    text.len() == 17 && text.split(':').all(is_octet)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Surveyed;

    const SAMPLES: &str = "10.42.0.0 10.42.1.255 10.43.0.10 11.0.0.1 8.8.8.8 100.64.3.4 100.128.0.1 172.16.0.1 \
        172.31.2.11 172.32.0.1 192.168.1.1 192.169.0.1 169.254.53.7 203.0.113.9 239.1.1.1 240.0.0.1 fd00:42:0:1:: fd00:42::c8 \
        2a01:4f8:c17:1::1 fe80::64bb:adff:fe93:eba2 ff02::1:ff93:eba2 ::ffff:10.42.0.7";

    fn samples() -> impl Iterator<Item = IpAddr> {
        SAMPLES.split_whitespace().map(|address| address.parse().unwrap())
    }

    fn redactors() -> impl Iterator<Item = Redactor> {
        (0..20).map(|seed| Redactor::new(Key::for_tests(seed), Surveyed::default()))
    }

    fn meaning(address: IpAddr) -> [bool; 4] {
        match address.to_canonical() {
            IpAddr::V4(it) => [it.is_private(), it.is_link_local(), it.is_multicast(), it.is_loopback()],
            IpAddr::V6(it) => {
                [it.is_unique_local(), it.is_unicast_link_local(), it.is_multicast(), it.is_loopback()]
            }
        }
    }

    #[test]
    fn addresses_change_keep_their_prefixes_and_meaning_and_map_back() {
        for mut redactor in redactors() {
            for one in samples() {
                let new = redactor.address(one);
                assert_ne!(new, one);
                assert_eq!(meaning(new), meaning(one), "{one} became {new}");
                assert_eq!(redactor.key.original_net(new.into()), Some(one.into()));
                for other in samples().filter(|other| other.is_ipv6() == one.is_ipv6()) {
                    let shared = |a, b| (bits(a) ^ bits(b)).leading_zeros();
                    assert_eq!(shared(new, redactor.address(other)), shared(one, other));
                }
            }
        }
    }

    #[test]
    fn what_means_the_same_everywhere_stays() {
        let kept = "0.0.0.0 0.0.0.0/0 128.0.0.0/1 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 127.0.0.53:53 \
                    169.254.1.1 224.0.0.0/4 224.0.0.18 255.255.255.255 :: ::/0 [::1]:80 fe80::/10 fe80::/64 ff00::/8 \
                    fc00::/7 fe80::ecee:eeff:feee:eeee ee:ee:ee:ee:ee:ee 00:00:00:00:00:00";
        for mut redactor in redactors() {
            kept.split_whitespace()
                .for_each(|text| assert_eq!(redactor.address_text(text).as_deref(), Some(text)));
        }
    }

    #[test]
    fn a_subnet_keeps_its_first_and_last_address() {
        for mut redactor in redactors() {
            for net in ["10.42.7.0/24", "10.42.7.192/26", "fd00:42:0:7::/64", "fd00:42::7:0:0:0/80"] {
                let net: IpNet = net.parse().unwrap();
                let new = redactor.net(net);
                assert_eq!(redactor.address(net.network()), new.network());
                assert!(net.addr().is_ipv6() || redactor.address(net.broadcast()) == new.broadcast());
            }
        }
    }
}
