//! One of Felix's rules, and its spelling for iptables and for nftables.

use crate::{Family, Protocol};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Source,
    Destination,
}

#[derive(Clone)]
pub(super) enum Match {
    /// A device's name, or with a final `+` the start of one.
    In(String),
    Out(String),
    Proto(Protocol),
    Ipip,
    Net(End, String),
    NotNet(End, String),
    InSet(End, String),
    NotInSet(End, String),
    /// The destination's address, protocol and port are in this set.
    NamedPort(String),
    /// Ranges of ports. It follows `Proto`.
    Ports(End, Protocol, Vec<(u16, u16)>),
    UdpPort(u16),
    MarkSet(u32),
    MarkClear(u32),
    MarkAny(u32),
    State(&'static str),
    Dnat(bool),
    Local(End),
    SourceNotOnOutDevice,
    ReversePathFails,
    Icmpv6(u8),
}

#[derive(Clone)]
pub(super) enum Action {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// A value and a mask.
    Mark(u32, u32),
    Masquerade,
    NoTrack,
    Log,
    /// Looks `iifname` or `oifname` up in a verdict map. Only nftables has it.
    Dispatch(&'static str, String),
    /// The rule only carries a comment.
    Nothing,
}

impl Action {
    pub fn jump(chain: &str) -> Self {
        Self::Jump(chain.into())
    }

    pub fn set(bits: u32) -> Self {
        Self::Mark(bits, bits)
    }

    pub fn clear(bits: u32) -> Self {
        Self::Mark(0, bits)
    }

    pub fn when(self, matches: impl IntoIterator<Item = Match>) -> Rule {
        Rule { matches: matches.into_iter().collect(), action: self, comments: Vec::new() }
    }

    pub fn always(self) -> Rule {
        self.when([])
    }
}

#[derive(Clone)]
pub(super) struct Rule {
    pub matches: Vec<Match>,
    pub action: Action,
    pub comments: Vec<String>,
}

impl Rule {
    pub fn note(mut self, comment: &str) -> Self {
        self.comments.push(comment.into());
        self
    }

    /// Without the comments.
    pub fn iptables(&self) -> String {
        let action = match &self.action {
            Action::Accept => "--jump ACCEPT".into(),
            Action::Drop => "--jump DROP".into(),
            Action::Return => "--jump RETURN".into(),
            Action::Jump(chain) => format!("--jump {chain}"),
            Action::Goto(chain) => format!("--goto {chain}"),
            Action::Mark(0, mask) => format!("--jump MARK --set-mark 0/{mask:#x}"),
            Action::Mark(value, mask) => format!("--jump MARK --set-mark {value:#x}/{mask:#x}"),
            Action::Masquerade => "--jump MASQUERADE --random-fully".into(),
            Action::NoTrack => "--jump NOTRACK".into(),
            Action::Log => r#"--jump LOG --log-prefix "calico-packet: " --log-level 5"#.into(),
            Action::Dispatch(..) | Action::Nothing => String::new(),
        };
        self.matches.iter().map(Match::iptables).chain([action]).collect::<Vec<_>>().join(" ")
    }

    /// Without the comment. All chains share one table, so each bears the name of its iptables table.
    pub fn nftables(&self, table: &str, family: Family) -> String {
        let action = match &self.action {
            Action::Accept => "counter accept".into(),
            Action::Drop => "counter drop".into(),
            Action::Return => "counter return".into(),
            Action::Jump(chain) => format!("counter jump {table}-{chain}"),
            Action::Goto(chain) => format!("counter goto {table}-{chain}"),
            Action::Mark(0, mask) => format!("counter meta mark set mark & {:#x}", !mask),
            Action::Mark(value, mask) if value == mask => format!("counter meta mark set mark or {value:#x}"),
            Action::Mark(value, mask) => format!("counter meta mark set mark & {:#x} ^ {value:#x}", !mask),
            Action::Masquerade => "counter masquerade fully-random".into(),
            Action::NoTrack => "counter notrack".into(),
            Action::Log => r#"counter log prefix "calico-packet" level info"#.into(),
            Action::Dispatch(key, map) => format!("{key} vmap @{table}-{map}"),
            Action::Nothing => "continue".into(),
        };
        self.matches.iter().map(|m| m.nftables(family)).chain([action]).collect::<Vec<_>>().join(" ")
    }
}

impl End {
    fn pick(self, source: &'static str, destination: &'static str) -> &'static str {
        if self == Self::Source { source } else { destination }
    }
}

impl Match {
    fn iptables(&self) -> String {
        match self {
            Self::In(device) => format!("--in-interface {device}"),
            Self::Out(device) => format!("--out-interface {device}"),
            Self::Proto(protocol) => format!("-p {}", protocol.name()),
            Self::Ipip => "-p 4".into(),
            Self::Net(end, net) => format!("{} {net}", end.pick("--source", "--destination")),
            Self::NotNet(end, net) => format!("! {} {net}", end.pick("--source", "--destination")),
            Self::InSet(end, set) => format!("-m set --match-set {set} {}", end.pick("src", "dst")),
            Self::NotInSet(end, set) => format!("-m set ! --match-set {set} {}", end.pick("src", "dst")),
            Self::NamedPort(set) => format!("-m set --match-set {set} dst,dst"),
            Self::Ports(end, _, ranges) => format!(
                "-m multiport --{}-ports {}",
                end.pick("source", "destination"),
                port_list(ranges, ":")
            ),
            Self::UdpPort(port) => format!("-p udp --dport {port}"),
            Self::MarkSet(bits) => format!("-m mark --mark {bits:#x}/{bits:#x}"),
            Self::MarkClear(bits) => format!("-m mark --mark 0/{bits:#x}"),
            Self::MarkAny(bits) => format!("-m mark ! --mark 0/{bits:#x}"),
            Self::State(states) => format!("-m conntrack --ctstate {states}"),
            Self::Dnat(true) => "-m conntrack --ctstate DNAT".into(),
            Self::Dnat(false) => "-m conntrack ! --ctstate DNAT".into(),
            Self::Local(end) => format!("-m addrtype --{}-type LOCAL", end.pick("src", "dst")),
            Self::SourceNotOnOutDevice => "-m addrtype ! --src-type LOCAL --limit-iface-out".into(),
            Self::ReversePathFails => "-m rpfilter --invert --validmark".into(),
            Self::Icmpv6(kind) => format!("-p 58 -m icmp6 --icmpv6-type {kind}"),
        }
    }

    fn nftables(&self, family: Family) -> String {
        let ip = family.pick("ip", "ip6");
        let address = |end: &End| format!("{ip} {}", end.pick("saddr", "daddr"));
        match self {
            Self::In(device) => format!("iifname \"{}\"", device.replace('+', "*")),
            Self::Out(device) => format!("oifname \"{}\"", device.replace('+', "*")),
            Self::Proto(protocol) => format!("meta l4proto {}", protocol.name()),
            Self::Ipip => "meta l4proto 4".into(),
            Self::Net(end, net) => format!("{} {net}", address(end)),
            Self::NotNet(end, net) => format!("{} != {net}", address(end)),
            Self::InSet(end, set) => format!("{} @{}", address(end), nft_set_name(set)),
            Self::NotInSet(end, set) => format!("{} != @{}", address(end), nft_set_name(set)),
            Self::NamedPort(set) => format!("{ip} daddr . meta l4proto . th dport @{}", nft_set_name(set)),
            Self::Ports(end, protocol, ranges) => {
                format!("{} {} {{ {} }}", protocol.name(), end.pick("sport", "dport"), port_list(ranges, "-"))
            }
            Self::UdpPort(port) => format!("udp dport {port}"),
            Self::MarkSet(bits) => format!("meta mark & {bits:#x} == {bits:#x}"),
            Self::MarkClear(bits) => format!("meta mark & {bits:#x} == 0"),
            Self::MarkAny(bits) => format!("meta mark & {bits:#x} != 0"),
            Self::State(states) => format!("ct state {}", states.to_lowercase()),
            Self::Dnat(true) => "ct status dnat".into(),
            Self::Dnat(false) => "ct status != dnat".into(),
            Self::Local(end) => format!("fib {} type local", end.pick("saddr", "daddr")),
            Self::SourceNotOnOutDevice => "fib saddr . oif type != local".into(),
            Self::ReversePathFails => "fib saddr . mark . iif oif 0".into(),
            Self::Icmpv6(kind) => format!("icmpv6 type {kind}"),
        }
    }
}

pub(super) fn nft_set_name(set: &str) -> String {
    set.replace(':', "-")
}

fn port_list(ranges: &[(u16, u16)], to: &str) -> String {
    let range =
        |&(first, last)| if first == last { format!("{first}") } else { format!("{first}{to}{last}") };
    ranges.iter().map(range).collect::<Vec<_>>().join(",")
}
