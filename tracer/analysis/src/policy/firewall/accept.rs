//! One narrow accept rule, in the words of iptables and of nft.

use std::fmt;

use ipnet::IpNet;

use crate::policy::DropContext;
use podpath_netfilter::{Backend, RuleRef};
use podpath_recording::Proto;

/// More than the dropped packet's own flow, for a fix to accept.
#[derive(Clone, Copy)]
pub enum Allowance {
    From(IpNet),
    To(IpNet),
    /// Every protocol and port, between any two hosts of the range.
    Within(IpNet),
}

/// Prints as a bare address where it is one host.
#[derive(Clone, Copy)]
pub struct Hosts(pub IpNet);

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() { self.0.addr().fmt(f) } else { self.0.fmt(f) }
    }
}

/// What the new rule accepts.
#[derive(Clone, Copy)]
pub struct AcceptRule {
    pub proto: Option<Proto>,
    pub src: Hosts,
    pub dst: Option<Hosts>,
    pub port: Option<u16>,
    pub port_is_source: bool,
}

impl AcceptRule {
    pub fn new(context: &DropContext<'_>) -> Self {
        let seen = context.seen();
        // The server's port is the one that stays the same from one connection to the next.
        let from_server = context.is_reply && !context.is_tunnel;
        let port = if from_server { seen.sport } else { seen.dport };
        let flow = Self {
            proto: Some(seen.proto),
            src: Hosts(seen.src.into()),
            dst: context.ending.packet.addresses_known.then(|| Hosts(seen.dst.into())),
            port: (seen.proto.has_ports() && port != 0).then_some(port),
            port_is_source: from_server,
        };
        match context.allowance {
            None => flow,
            Some(Allowance::From(range)) => Self { src: Hosts(range), ..flow },
            Some(Allowance::To(range)) => Self { dst: Some(Hosts(range)), ..flow },
            Some(Allowance::Within(range)) => Self { dst: Some(Hosts(range)), ..Self::all_from(range) },
        }
    }

    pub fn all_from(range: IpNet) -> Self {
        Self { proto: None, src: Hosts(range), dst: None, port: None, port_is_source: false }
    }

    pub fn is_ipv6(&self) -> bool {
        self.src.0.addr().is_ipv6()
    }

    /// As /etc/protocols has it, or the number, because that file differs between distributions.
    pub fn protocol(&self) -> Option<String> {
        self.proto.map(|proto| match proto {
            Proto::TCP | Proto::UDP | Proto::SCTP | Proto::ICMP => proto.to_string(),
            Proto(number) => number.to_string(),
        })
    }

    pub fn port_name(&self) -> &'static str {
        if self.port_is_source { "sport" } else { "dport" }
    }

    /// Its matches and its verdict.
    pub fn text(&self, backend: Backend) -> String {
        let (src, port_name) = (self.src, self.port_name());
        if backend != Backend::Nftables {
            let dst = optional(self.dst, |dst| format!(" -d {dst}"));
            let proto = optional(self.protocol(), |proto| format!(" -p {proto}"));
            let port = optional(self.port, |port| format!(" --{port_name} {port}"));
            return format!("-s {src}{dst}{proto}{port} -j ACCEPT");
        }
        let ip = if self.is_ipv6() { "ip6" } else { "ip" };
        let dst = optional(self.dst, |dst| format!(" {ip} daddr {dst}"));
        let service = optional(self.proto, |proto| match self.port {
            Some(port) => format!(" {proto} {port_name} {port}"),
            None => format!(" meta l4proto {}", proto.0),
        });
        format!("{ip} saddr {src}{dst}{service} accept")
    }

    /// Puts it right before the rule, or at the end for a policy, so that all that came earlier still applies.
    pub fn insertion(&self, rule: &RuleRef) -> Option<Vec<String>> {
        let mut command = match rule.backend {
            Backend::Nftables => nft_insertion(rule)?,
            _ => iptables_insertion(rule, self.is_ipv6()),
        };
        command.extend(words(&self.text(rule.backend)));
        Some(command)
    }
}

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

pub fn optional<T>(value: Option<T>, text: impl FnOnce(T) -> String) -> String {
    value.map(text).unwrap_or_default()
}

fn iptables_insertion(rule: &RuleRef, ipv6: bool) -> Vec<String> {
    let version = if ipv6 { "6" } else { "" };
    let variant = if rule.backend == Backend::IptablesLegacy { "legacy" } else { "nft" };
    let mut command = words(&format!("ip{version}tables-{variant} -w"));
    if rule.table != "filter" {
        command.extend(["-t".to_owned(), rule.table.clone()]);
    }
    command.extend([if rule.index.is_some() { "-I" } else { "-A" }.to_owned(), rule.chain.clone()]);
    command.extend(rule.index.map(|index| index.to_string()));
    command
}

/// nft joins its arguments and parses them again, so the shell's quotes would not keep a name from being code.
fn nft_insertion(rule: &RuleRef) -> Option<Vec<String>> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || "_.".contains(c))
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
    };
    let (family, table, chain) = (rule.family, &rule.table, &rule.chain);
    let place = match rule.index {
        None => format!("add rule {family} {table} {chain}"),
        Some(..=1) => format!("insert rule {family} {table} {chain}"),
        Some(index) => format!("insert rule {family} {table} {chain} index {}", index - 1),
    };
    (is_name(table) && is_name(chain)).then(|| words(&format!("nft {place}")))
}
