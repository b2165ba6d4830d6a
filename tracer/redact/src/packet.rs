//! Rewrites an event's header bytes. It starts from zeros, and copies only the fields that it knows.
//!
//! A transport's checksum is a sum of the original addresses, and on an offloaded packet of little else. So it is
//! never copied or adjusted.

use std::net::IpAddr;

use pnet::util::checksum;
use podpath_recording::Proto;

use crate::Redactor;

const IPV4: usize = 20;
const IPV6: usize = 40;
const TCP: usize = 20;
/// The header of UDP, ICMP or VXLAN.
const SHORT: usize = 8;
const ETHERNET: usize = 14;
const TCP_NOP: u8 = 1;
/// MSS, window scale, SACK permitted, SACK and timestamps. Others, such as MPTCP's, may hold addresses.
const TCP_OPTIONS: [u8; 5] = [2, 3, 4, 5, 8];

/// The original and the copy, from the same offset on.
struct Layer<'a> {
    from: &'a [u8],
    to: &'a mut [u8],
}

impl Layer<'_> {
    /// As much of it as the packet has.
    fn copy(&mut self, start: usize, end: usize) {
        let range = start.min(self.from.len())..end.min(self.from.len());
        self.to[range.clone()].copy_from_slice(&self.from[range]);
    }

    fn after(&mut self, length: usize) -> Option<Layer<'_>> {
        Some(Layer { from: self.from.get(length..)?, to: self.to.get_mut(length..)? })
    }

    fn half(&self, at: usize) -> Option<u16> {
        Some(u16::from_be_bytes(*self.from.get(at..)?.first_chunk()?))
    }
}

impl Redactor {
    pub(crate) fn headers(&mut self, headers: &[u8]) -> Vec<u8> {
        let mut copy = vec![0; headers.len()];
        self.ip(Layer { from: headers, to: &mut copy });
        copy
    }

    /// These all return None where the bytes end or are not understood.
    fn ip(&mut self, layer: Layer<'_>) -> Option<()> {
        match layer.from.first()? >> 4 {
            4 if layer.from.len() >= IPV4 => self.ipv4(layer),
            6 if layer.from.len() >= IPV6 => self.ipv6(layer),
            _ => None,
        }
    }

    fn address_at<const N: usize>(&mut self, layer: &mut Layer<'_>, at: usize) -> Option<()>
    where
        IpAddr: From<[u8; N]>,
    {
        let to = layer.to.get_mut(at..at + N)?;
        match self.address(IpAddr::from(*layer.from.get(at..)?.first_chunk::<N>()?)) {
            IpAddr::V4(address) => to.copy_from_slice(&address.octets()),
            IpAddr::V6(address) => to.copy_from_slice(&address.octets()),
        }
        Some(())
    }

    fn ipv4(&mut self, mut layer: Layer<'_>) -> Option<()> {
        const CHECKSUM_WORD: usize = 5;
        let length = usize::from(layer.from[0] & 0xf) * 4;
        layer.copy(0, 10);
        self.address_at::<4>(&mut layer, 12)?;
        self.address_at::<4>(&mut layer, 16)?;
        let header = ..length.clamp(IPV4, layer.from.len());
        let was_right = layer.half(10)? == checksum(&layer.from[header], CHECKSUM_WORD);
        let sum = checksum(&layer.to[header], CHECKSUM_WORD) ^ u16::from(!was_right);
        layer.to[10..12].copy_from_slice(&sum.to_be_bytes());
        let (proto, is_first_fragment) = (Proto(layer.from[9]), layer.half(6)? & 0x1fff == 0);
        self.transport(proto, layer.after(length).filter(|_| length >= IPV4 && is_first_fragment)?)
    }

    fn ipv6(&mut self, mut layer: Layer<'_>) -> Option<()> {
        layer.copy(0, 8);
        self.address_at::<16>(&mut layer, 8)?;
        self.address_at::<16>(&mut layer, 24)?;
        let (mut next, mut offset) = (layer.from[6], IPV6);
        loop {
            let words = || layer.from.get(offset + 1).map(|&words| usize::from(words));
            let (length, copied) = match next {
                0 | 43 | 60 => ((words()? + 1) * 8, 2),
                51 => ((words()? + 2) * 4, 2),
                44 => (8, 8),
                _ => return self.transport(Proto(next), layer.after(offset)?),
            };
            layer.copy(offset, offset + copied);
            if next == 44 && layer.half(offset + 2)? & !7 != 0 {
                return None;
            }
            (next, offset) = (*layer.from.get(offset)?, offset + length);
        }
    }

    fn transport(&mut self, proto: Proto, mut layer: Layer<'_>) -> Option<()> {
        match proto {
            Proto::IPIP | Proto::IPV6 => self.ip(layer),
            Proto::TCP => tcp(layer),
            Proto::UDP => self.udp(layer),
            Proto::ICMP | Proto::ICMPV6 => self.icmp(proto, layer),
            Proto::SCTP => {
                layer.copy(0, 8);
                Some(())
            }
            _ => None,
        }
    }

    /// The probes keep bytes past a UDP header only where they are VXLAN's.
    fn udp(&mut self, mut layer: Layer<'_>) -> Option<()> {
        layer.copy(0, 6);
        // Whether a tunnel has checksums matters.
        if layer.half(6)? != 0 {
            layer.to[6..SHORT].fill(0xff);
        }
        let mut vxlan = layer.after(SHORT).filter(|rest| rest.from.len() >= SHORT + ETHERNET)?;
        matches!(vxlan.half(SHORT + 12)?, 0x0800 | 0x86dd).then_some(())?;
        vxlan.copy(0, 1);
        vxlan.copy(4, 7);
        for mac in [SHORT..SHORT + 6, SHORT + 6..SHORT + 12] {
            vxlan.to[mac.clone()].copy_from_slice(&self.mac_bytes(&vxlan.from[mac]));
        }
        vxlan.copy(SHORT + 12, SHORT + ETHERNET);
        self.ip(vxlan.after(SHORT + ETHERNET)?)
    }

    fn icmp(&mut self, proto: Proto, mut layer: Layer<'_>) -> Option<()> {
        layer.copy(0, 2);
        match (proto, *layer.from.first()?) {
            // A redirect names the better gateway.
            (Proto::ICMP, 5) => self.address_at::<4>(&mut layer, 4)?,
            (Proto::ICMP, 0 | 3 | 4 | 8 | 11 | 12) | (Proto::ICMPV6, 1..=4 | 128 | 129) => {
                layer.copy(4, SHORT)
            }
            _ => return None,
        }
        self.ip(layer.after(SHORT)?)
    }
}

fn tcp(mut layer: Layer<'_>) -> Option<()> {
    layer.copy(0, 16);
    layer.copy(18, TCP);
    let end = (usize::from(layer.from.get(12)? >> 4) * 4).min(layer.from.len());
    let mut at = TCP;
    while at < end && layer.from[at] != 0 {
        let kind = layer.from[at];
        let length = if kind == TCP_NOP { 1 } else { usize::from(*layer.from.get(at + 1)?).max(2) };
        let option_end = (at + length).min(end);
        match TCP_OPTIONS.contains(&kind) {
            true => layer.copy(at, option_end),
            false => layer.to[at..option_end].fill(TCP_NOP),
        }
        at = option_end;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use crate::after_survey;

    /// VXLAN around an ICMP redirect, which quotes a packet with a record-route option.
    const REDIRECT: &str = "4500007000010000401100 00ac1f020bac1f010a c00012b5005cabcd 0800000000100000 \
        66aabbccdd0166aabbccdd020800 4500003c000100004001 00000a2a51c80a2a8ac8 0501abcd0a2a5101 \
        47000030000100004006 abcd0a2a8ac80a2a5109 0707080a2a8a0100 9c40005000000001";
    /// IPv6 with a routing header, around a SYN with MPTCP's ADD_ADDR.
    const SYN: &str = "6000000000382b40 fd00002a000000000000000000000101 fd00002a000000000000000000000202 \
        0602040000000000fd00002a000000000000000000000303 9c40005000000001000000008002ffffabcd0000 \
        020405b4 1e0834010a2a5101";

    fn bytes(text: &str) -> Vec<u8> {
        hex::decode(text.replace(' ', "")).unwrap()
    }

    #[test]
    fn no_address_or_checksum_is_left_at_any_length() {
        let mut redactor = after_survey(|_| {});
        for packet in [REDIRECT, SYN].map(bytes) {
            for length in 0..=packet.len() {
                let copy = redactor.headers(&packet[..length]);
                assert_eq!(copy.len(), length);
                for original in ["0a2a", "ac1f", "fd00002a", "aabbcc", "abcd"].map(bytes) {
                    assert!(!copy.windows(original.len()).any(|it| it == original), "{}", hex::encode(&copy));
                }
            }
        }
        let [redirect, syn] = [REDIRECT, SYN].map(|packet| hex::encode(redactor.headers(&bytes(packet))));
        assert!(redirect.ends_with("00000000000000009c40005000000001"), "{redirect}");
        assert!(syn.ends_with("9c40005000000001000000008002ffff00000000020405b40101010101010101"), "{syn}");
    }

    #[test]
    fn any_byte_may_be_wrong() {
        let mut redactor = after_survey(|_| {});
        for packet in [REDIRECT, SYN].map(bytes) {
            for (at, value) in
                (0..packet.len()).flat_map(|at| [0, 1, 0x2c, 0x41, 0x4f, 0xff].map(|it| (at, it)))
            {
                let mut damaged = packet.clone();
                damaged[at] = value;
                assert_eq!(redactor.headers(&damaged).len(), packet.len());
            }
        }
    }
}
