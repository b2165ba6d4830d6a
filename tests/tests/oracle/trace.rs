//! The kernel's own trace. nftables reports to a netlink group and legacy iptables to a log group; one socket
//! takes both, so that the rules of all backends arrive in the order that they ran in.

use std::collections::HashMap;
use std::io::ErrorKind;

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::{Socket, protocols};
use podpath_netfilter::{Backend, RuleRef};
use podpath_recording::{IfIndex, Mark, Tuple};

use crate::packet::tuple_of;

/// Asks for a trace of what comes in by a tap, and of what is sent with [`PRIORITY`]; and logs a packet that gets
/// past all other chains. These tables are taken out of the dumps.
pub const WITNESS: &str = r#"
table netdev witness {
    chain taps { type filter hook ingress devices = { eth0, cali1a, cali2b, vxlan.calico } priority -1000; meta nftrace set 1; }
}
table inet witness {
    chain sent { type filter hook output priority -1000; meta priority 7:7 meta nftrace set 1; }
    chain delivered { type filter hook input priority 1000; goto passed; }
    chain leaves { type filter hook postrouting priority 1000; ip6 daddr ff00::/8 accept; oifname != "lo" goto passed; }
    chain passed { ct state new log group 0 prefix "new" accept; log group 0 prefix "other"; }
}"#;
pub const PRIORITY: u32 = 0x7_0007;

const CONNTRACK_DELETE: u16 = 0x102;
const LOG_PACKET: u16 = 0x400;
const LOG_CONFIG: u16 = 0x401;
const RULE: u16 = 0xa06;
const GET_RULE: u16 = 0xa07;
const TRACE: u16 = 0xa11;
const TRACE_GROUP: u32 = 9;

/// A rule that matched, or without an index a chain's policy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    pub backend: Backend,
    pub table: String,
    pub chain: String,
    pub index: Option<usize>,
}

impl From<&RuleRef> for Hit {
    fn from(rule: &RuleRef) -> Self {
        Self {
            backend: rule.backend,
            table: rule.table.clone(),
            chain: rule.chain.clone(),
            index: rule.index,
        }
    }
}

#[derive(Debug, Default)]
pub struct Trace {
    pub hits: Vec<Hit>,
    /// Absent for a packet that was discarded, by the last of the hits.
    pub passed: Option<Passed>,
}

#[derive(Clone, Copy, Debug)]
pub struct Passed {
    pub tuple: Tuple,
    pub mark: Mark,
    pub output: Option<IfIndex>,
    pub opens_connection: bool,
}

pub struct Tracer {
    socket: Socket,
    /// The position of each nftables rule, by its table and handle.
    positions: HashMap<(String, u64), usize>,
    /// What `iptables-legacy-save` printed.
    legacy: String,
}

/// A message's type, and its body from the family's header on.
struct Message(u16, Vec<u8>);

impl Message {
    fn get(&self, kind: u16) -> Option<&[u8]> {
        let mut attributes = NlasIterator::new(&self.1[4..]).map(Result::unwrap);
        let found = attributes.find(|attribute| attribute.kind() == kind)?;
        let length = usize::from(found.length());
        Some(&found.into_inner()[4..length])
    }

    fn text(&self, kind: u16) -> String {
        String::from_utf8_lossy(self.get(kind).unwrap_or_default()).trim_end_matches(['\0', ' ']).to_owned()
    }

    fn number(&self, kind: u16) -> Option<u64> {
        Some(self.get(kind)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}

impl Tracer {
    /// Within the namespace, once its rules are loaded.
    pub fn open(legacy: &str) -> Result<Self> {
        let mut socket = Socket::new(protocols::NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.add_membership(TRACE_GROUP)?;
        socket.set_non_blocking(true)?;
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20))?;
        let mut tracer = Self { socket, positions: HashMap::new(), legacy: legacy.to_owned() };
        // Bind log group 0, copy the first 128 bytes, and send each packet at once.
        tracer.ask(LOG_CONFIG, NLM_F_ACK, &[(1, &[1]), (2, &[0, 0, 0, 128, 2, 0]), (5, &[0, 0, 0, 1])])?;
        let mut counts: HashMap<(String, String), usize> = HashMap::new();
        for rule in tracer.ask(GET_RULE, NLM_F_DUMP, &[])?.into_iter().filter(|message| message.0 == RULE) {
            let position =
                counts.entry((rule.text(1), rule.text(2))).and_modify(|count| *count += 1).or_insert(1);
            tracer
                .positions
                .insert((rule.text(1), rule.number(3).context("a rule has no handle")?), *position);
        }
        Ok(tracer)
    }

    pub fn forget_connections(&self) -> Result<()> {
        self.ask(CONNTRACK_DELETE, NLM_F_ACK, &[]).map(drop)
    }

    /// What happened since the last call. The kernel has walked a packet through all its hooks by the time that
    /// the call which sent it returns, so there is nothing to wait for.
    pub fn trace(&self) -> Result<Trace> {
        let mut trace = Trace::default();
        let mut traced_chain = String::new();
        for message in self.messages()? {
            let after_trace_of = std::mem::take(&mut traced_chain);
            match (message.0, message.text(10).as_str()) {
                (TRACE, _) => {
                    trace.hits.extend(self.nftables_hit(&message));
                    traced_chain = message.number(3).map(|_| message.text(2)).unwrap_or_default();
                }
                // The node's own packets, such as a reject's answer, are logged too, but not traced.
                (LOG_PACKET, "new" | "other")
                    if !matches!(after_trace_of.as_str(), "delivered" | "leaves") => {}
                (LOG_PACKET, state @ ("new" | "other")) => {
                    trace.passed = Some(Passed {
                        tuple: tuple_of(message.get(9).context("a log has no packet")?),
                        mark: Mark(message.number(2).unwrap_or(0) as u32),
                        output: message.number(5).map(|index| IfIndex(index as u32)),
                        opens_connection: state == "new",
                    });
                }
                (_, prefix) => trace.hits.extend(self.legacy_hit(prefix)),
            }
        }
        Ok(trace)
    }

    fn nftables_hit(&self, message: &Message) -> Option<Hit> {
        const POLICY: u64 = 1;
        let (table, chain) = (message.text(1), message.text(2));
        let index = match message.number(4) {
            Some(POLICY) => None,
            _ => Some(self.positions[&(table.clone(), message.number(3)?)]),
        };
        let backend = match table.as_str() {
            "witness" => return None,
            "raw" | "mangle" | "nat" | "filter" | "security" => Backend::IptablesNft,
            _ => Backend::Nftables,
        };
        Some(Hit { backend, table, chain, index })
    }

    /// From `TRACE: filter:INPUT:rule:3`. The kernel calls any rule without matches a policy or a return, so only
    /// the number tells: a chain's end comes after its last rule.
    fn legacy_hit(&self, prefix: &str) -> Option<Hit> {
        let [table, chain, _, number] = prefix.strip_prefix("TRACE: ")?.split(':').collect::<Vec<_>>()[..]
        else {
            panic!("the kernel logged `{prefix}`");
        };
        let (_, listed) = self.legacy.split_once(&format!("*{table}\n"))?;
        let rules = listed
            .split_once("COMMIT")?
            .0
            .lines()
            .filter(|line| line.split(' ').nth(2) == Some(chain))
            .count();
        let index = number.parse().ok().filter(|&number| number <= rules);
        let is_base = !chain.contains('-');
        (index.is_some() || is_base).then(|| Hit {
            backend: Backend::IptablesLegacy,
            table: table.into(),
            chain: chain.into(),
            index,
        })
    }

    fn ask(&self, kind: u16, flags: u16, attributes: &[(u16, &[u8])]) -> Result<Vec<Message>> {
        let attributes: Vec<_> =
            attributes.iter().map(|&(kind, value)| DefaultNla::new(kind, value.to_vec())).collect();
        let mut request = vec![0; 20 + attributes.as_slice().buffer_len()];
        attributes.as_slice().emit(&mut request[20..]);
        let length = request.len() as u32;
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        self.socket.send(&request, 0)?;
        self.messages()
    }

    fn messages(&self) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        loop {
            let mut datagram = Vec::with_capacity(64 << 10);
            match self.socket.recv(&mut datagram, 0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(messages),
                result => result.context("cannot read the trace")?,
            };
            let mut rest = datagram.as_slice();
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                match message.message_type() {
                    NLMSG_ERROR => ensure!(
                        message.payload().starts_with(&[0; 4]),
                        "netlink refused: {:?}",
                        message.payload()
                    ),
                    NLMSG_DONE => {}
                    kind => messages.push(Message(kind, message.payload().to_vec())),
                }
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
