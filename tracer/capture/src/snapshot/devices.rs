//! What a device does to packets besides carrying them: its offloads, and the programs attached to it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use netlink_packet_route::tc::{TcHandle, TcMessage};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::netlink::{self, Netlink, attribute, bytes_at};
use super::queues::TC_HEADER;
use podpath_recording::{Link, Queue};

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETH_SS_FEATURES: u32 = 4;
const ETH_GSTRING_LEN: usize = 32;
const DRVINFO_SIZE: usize = 196;
/// A block of 32 features is four words: available, requested, active and fixed.
const FEATURE_BLOCK: usize = 16;

/// Uses ethtool's ioctl, which every kernel has built in. The node's ends of the pods' veths are left out: they are
/// many, and all alike.
pub fn add_offloads(links: &mut [Link]) -> io::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut names = Vec::new();
    for link in links.iter_mut().filter(|link| !link.loopback && !link.to_pod) {
        let device = Ethtool { socket: &socket, device: &link.name };
        if names.is_empty() {
            names = device.feature_names().unwrap_or_default();
        }
        link.driver = device.driver();
        link.offloads = device.offloads(&names).unwrap_or_default();
    }
    Ok(())
}

struct Ethtool<'a> {
    socket: &'a OwnedFd,
    device: &'a str,
}

impl Ethtool<'_> {
    fn driver(&self) -> Option<String> {
        let info = self.ask(&[ETHTOOL_GDRVINFO], DRVINFO_SIZE)?;
        Some(netlink::text(info.get(..ETH_GSTRING_LEN)?)).filter(|name| !name.is_empty())
    }

    /// The same for all devices of one kernel.
    fn feature_names(&self) -> Option<Vec<String>> {
        let [low, high] = bytes_to_words((1u64 << ETH_SS_FEATURES).to_ne_bytes());
        let count = netlink::number(&self.ask(&[ETHTOOL_GSSET_INFO, 0, low, high], 4)?)?;
        let names =
            self.ask(&[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count], count as usize * ETH_GSTRING_LEN)?;
        Some(names.chunks(ETH_GSTRING_LEN).map(netlink::text).collect())
    }

    fn offloads(&self, names: &[String]) -> Option<Vec<String>> {
        let blocks = names.len().div_ceil(32);
        let state = self.ask(&[ETHTOOL_GFEATURES, u32::try_from(blocks).ok()?], blocks * FEATURE_BLOCK)?;
        let active = |bit: usize| {
            let word = bytes_at(&state, bit / 32 * FEATURE_BLOCK + 8).map(u32::from_ne_bytes);
            word.is_some_and(|word| word >> (bit % 32) & 1 == 1)
        };
        let matters =
            |name: &str| ["checksum", "segmentation", "-gro", "-lro"].iter().any(|part| name.contains(part));
        let on = names.iter().enumerate().filter(|&(bit, name)| active(bit) && matters(name));
        Some(on.map(|(_, name)| name.clone()).collect())
    }

    /// Sends a command that starts with `words`, and returns the `room` bytes after them.
    fn ask(&self, words: &[u32], room: usize) -> Option<Vec<u8>> {
        let mut command: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let start = command.len();
        command.resize(start + room, 0);
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() },
        };
        for (to, from) in request.ifr_name.iter_mut().zip(self.device.bytes().take(libc::IFNAMSIZ - 1)) {
            *to = from as libc::c_char;
        }
        // SAFETY: `request` points to `command`, which outlives the call, and each caller leaves as much room as
        // the kernel writes for its command.
        let result =
            unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
        (result >= 0).then(|| command.split_off(start))
    }
}

fn bytes_to_words([a, b, c, d, e, f, g, h]: [u8; 8]) -> [u32; 2] {
    [u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h])]
}

const TCA_BPF_NAME: u16 = 7;

/// Adds tc's filters, and the programs that newer kernels attach there without a qdisc.
pub fn add_programs(netlink: &mut Netlink, links: &mut [Link], qdiscs: &[Queue]) -> io::Result<()> {
    let with_qdisc =
        |kind: &str, link: &Link| qdiscs.iter().any(|qdisc| qdisc.device == link.index && qdisc.kind == kind);
    for link in links {
        let clsact = with_qdisc("clsact", link);
        for (place, has_qdisc, minor, attachment) in [
            (
                "tc-ingress",
                clsact || with_qdisc("ingress", link),
                TcHandle::MIN_INGRESS,
                TcAttachType::Ingress,
            ),
            ("tc-egress", clsact, TcHandle::MIN_EGRESS, TcAttachType::Egress),
        ] {
            let mut names = if has_qdisc { filters(netlink, link, minor)? } else { Vec::new() };
            // This fails on kernels before 6.6, which have no such programs.
            if let Ok((_, programs)) = SchedClassifier::query_tcx(&link.name, attachment) {
                names.extend(programs.iter().map(name_of));
            }
            names.dedup();
            link.programs.extend(names.iter().map(|name| format!("{place} {name}")));
        }
    }
    Ok(())
}

fn filters(netlink: &mut Netlink, link: &Link, minor: u16) -> io::Result<Vec<String>> {
    let mut request = TcMessage::with_index(link.index.0.cast_signed());
    request.header.parent = TcHandle { major: u16::MAX, minor };
    let name = |body: &Vec<u8>| {
        // A message without options only heads the filters of one priority.
        let options = attribute(body, TC_HEADER, libc::TCA_OPTIONS)?;
        let kind = netlink::text(attribute(body, TC_HEADER, libc::TCA_KIND)?);
        let program = attribute(options, 0, TCA_BPF_NAME).filter(|_| kind == "bpf");
        Some(program.map_or(kind, netlink::text))
    };
    Ok(netlink.dump(libc::RTM_GETTFILTER, &netlink::encode(&request))?.iter().filter_map(name).collect())
}

pub fn program_name(id: u32) -> String {
    let program = loaded_programs().map_while(Result::ok).find(|program| program.id() == id);
    program.map_or_else(|| format!("program {id}"), |program| name_of(&program))
}

fn name_of(program: &ProgramInfo) -> String {
    let name = program.name_as_str().filter(|name| !name.is_empty());
    name.map_or_else(|| format!("program {}", program.id()), str::to_owned)
}
