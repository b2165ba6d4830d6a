//! Asks the kernel which nftables tables there are, and which of them iptables-nft wrote. Each kind has its own
//! tool, and neither tool shows the other's rules in full.

use std::io;

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::modules::Module;
use super::netlink::{self, Netlink, attribute, attributes};

/// The size of `nfgenmsg`, whose first byte is the family.
pub const HEADER: usize = 4;
/// In the message of a table, chain, rule or set alike.
const TABLE_NAME: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const SET_NAME: u16 = 2;
const GENERATION: u16 = 1;

const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];
const IPTABLES_CHAINS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// The kernel's `NFPROTO_*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family(u8);

impl Family {
    pub const IP: Self = Self(libc::NFPROTO_IPV4 as u8);
    pub const IP6: Self = Self(libc::NFPROTO_IPV6 as u8);

    pub fn name(self) -> &'static str {
        match i32::from(self.0) {
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_ARP => "arp",
            libc::NFPROTO_BRIDGE => "bridge",
            libc::NFPROTO_NETDEV => "netdev",
            _ => "inet",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub family: Family,
    pub name: String,
}

impl Table {
    fn of(body: &[u8]) -> Option<Self> {
        Some(Self {
            family: Family(*body.first()?),
            name: netlink::text(attribute(body, HEADER, TABLE_NAME)?),
        })
    }

    /// nft parses its arguments as commands, and the kernel lets a table be called anything.
    pub fn has_plain_name(&self) -> bool {
        self.name.starts_with(|c: char| c.is_ascii_alphabetic())
            && self.name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
    }

    pub fn has_iptables_name(&self) -> bool {
        [Family::IP, Family::IP6].contains(&self.family) && IPTABLES_TABLES.contains(&self.name.as_str())
    }
}

#[derive(Default)]
pub struct Tables {
    pub of_iptables: Vec<Table>,
    pub native: Vec<Table>,
}

pub fn tables() -> io::Result<Tables> {
    let all: Vec<Table> = dump(libc::NFT_MSG_GETTABLE)?.iter().filter_map(|body| Table::of(body)).collect();
    // iptables-nft-save would load nft_compat, which is there already if iptables-nft wrote anything.
    if !all.iter().any(Table::has_iptables_name) || !Module::NftCompat.is_present() {
        return Ok(Tables { of_iptables: Vec::new(), native: all });
    }
    // A native table may have one of iptables' names. It is recognised by content that iptables never writes.
    let mut foreign: Vec<Table> = sets()?.into_iter().map(|(table, _)| table).collect();
    for chain in dump(libc::NFT_MSG_GETCHAIN)? {
        let name = attribute(&chain, HEADER, CHAIN_NAME).map(netlink::text).unwrap_or_default();
        if attribute(&chain, HEADER, CHAIN_HOOK).is_some() && !IPTABLES_CHAINS.contains(&name.as_str()) {
            foreign.extend(Table::of(&chain));
        }
    }
    let (of_iptables, native) = all
        .into_iter()
        .partition(|table| table.has_iptables_name() && !foreign.contains(table) && counts_packets(table));
    Ok(Tables { of_iptables, native })
}

/// iptables gives every rule a counter, so the first few tell.
fn counts_packets(table: &Table) -> bool {
    let name = format!("{}\0", table.name);
    let request = netlink::request(&[table.family.0, 0, 0, 0], &[(TABLE_NAME, name.as_bytes())]);
    let rules = Netlink::open(NETLINK_NETFILTER)
        .and_then(|netlink| netlink.sample(message(libc::NFT_MSG_GETRULE), &request));
    let rules = rules.unwrap_or_default();
    let mut expressions = rules
        .iter()
        .filter_map(|rule| attribute(rule, HEADER, RULE_EXPRESSIONS))
        .flat_map(|list| attributes(list, 0));
    rules.is_empty()
        || expressions.any(|(_, expression)| attribute(expression, 0, EXPRESSION_NAME) == Some(b"counter\0"))
}

/// Each set's table and name.
pub fn sets() -> io::Result<Vec<(Table, String)>> {
    let set = |body: &Vec<u8>| Some((Table::of(body)?, netlink::text(attribute(body, HEADER, SET_NAME)?)));
    Ok(dump(libc::NFT_MSG_GETSET)?.iter().filter_map(set).collect())
}

/// Counts the commits in this namespace.
pub fn generation() -> Option<u32> {
    let mut netlink = Module::NfTables.is_present().then(|| Netlink::open(NETLINK_NETFILTER))?.ok()?;
    let body = netlink.get(message(libc::NFT_MSG_GETGEN), &[0; HEADER]).ok()?;
    Some(u32::from_be_bytes(attribute(&body, HEADER, GENERATION)?.try_into().ok()?))
}

fn message(command: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16
}

fn dump(command: i32) -> io::Result<Vec<Vec<u8>>> {
    if !Module::NfTables.is_present() {
        return Ok(Vec::new());
    }
    unless_absent(
        Netlink::open(NETLINK_NETFILTER).and_then(|mut netlink| netlink.dump(message(command), &[0; HEADER])),
    )
}

/// A kernel that was built without a netfilter subsystem has nothing in it.
pub fn unless_absent<T: Default>(answer: io::Result<T>) -> io::Result<T> {
    match answer {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => {
            Ok(T::default())
        }
        answer => answer,
    }
}
