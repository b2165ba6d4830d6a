//! One narrow accept rule in the words of each tool. The caller quotes them for the shell.

use std::net::IpAddr;

use crate::netfilter::{Backend, HookPoint, RuleRef};
use crate::recording::Proto;

/// What the new rule accepts.
pub struct Hole {
    pub proto: Proto,
    pub src: IpAddr,
    pub dst: Option<IpAddr>,
    pub port: Option<u16>,
    pub port_is_source: bool,
}

impl Hole {
    /// As /etc/protocols has it, or the number, for that file differs between distributions.
    fn protocol(&self) -> String {
        match self.proto {
            Proto::TCP | Proto::UDP | Proto::SCTP | Proto::ICMP => self.proto.to_string(),
            Proto(number) => number.to_string(),
        }
    }

    fn port_name(&self) -> &'static str {
        if self.port_is_source { "sport" } else { "dport" }
    }
}

#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// Without a name, the default zone.
    Zone(Option<&'a str>),
    Policy(&'a str),
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn optional<T>(value: Option<T>, text: impl FnOnce(T) -> String) -> String {
    value.map(text).unwrap_or_default()
}

/// Right before the rule, or at the end for a policy, so that all that came earlier still applies.
pub fn iptables(hole: &Hole, rule: &RuleRef) -> Vec<String> {
    let version = if hole.src.is_ipv6() { "6" } else { "" };
    let variant = if rule.backend == Backend::IptablesLegacy { "legacy" } else { "nft" };
    let mut command = words(&format!("ip{version}tables-{variant} -w"));
    if rule.table != "filter" {
        command.extend(["-t".to_owned(), rule.table.clone()]);
    }
    command.extend([if rule.index.is_some() { "-I" } else { "-A" }.to_owned(), rule.chain.clone()]);
    command.extend(rule.index.map(|index| index.to_string()));
    let dst = optional(hole.dst, |dst| format!("-d {dst}"));
    let port = optional(hole.port, |port| format!("--{} {port}", hole.port_name()));
    command.extend(words(&format!("-s {} {dst} -p {} {port} -j ACCEPT", hole.src, hole.protocol())));
    command
}

/// nft joins its arguments and parses them again, so the shell's quotes would not keep a name from being code.
pub fn nft(hole: &Hole, rule: &RuleRef) -> Option<Vec<String>> {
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
    let ip = if hole.src.is_ipv6() { "ip6" } else { "ip" };
    let dst = optional(hole.dst, |dst| format!("{ip} daddr {dst}"));
    let service = match hole.port {
        Some(port) => format!("{} {} {port}", hole.proto, hole.port_name()),
        None => format!("meta l4proto {}", hole.proto.0),
    };
    (is_name(table) && is_name(chain))
        .then(|| words(&format!("nft {place} {ip} saddr {} {dst} {service} accept", hole.src)))
}

pub fn firewalld(hole: &Hole, target: Target<'_>, ahead: bool) -> Vec<String> {
    let mut command = words("firewall-cmd");
    match target {
        Target::Zone(zone) => {
            command.extend(zone.into_iter().flat_map(|zone| ["--zone", zone]).map(str::to_owned))
        }
        Target::Policy(policy) => command.extend(["--policy", policy].map(str::to_owned)),
    }
    let priority = if ahead { " priority=-32768" } else { "" };
    let family = if hole.src.is_ipv6() { "ipv6" } else { "ipv4" };
    let service = match (hole.port, hole.port_is_source) {
        (Some(port), false) => format!("port port={port} protocol={}", hole.proto),
        (Some(port), true) => format!("source-port port={port} protocol={}", hole.proto),
        (None, _) => format!("protocol value={}", hole.protocol()),
    };
    let rule = format!("rule{priority} family={family} source address={} {service} accept", hole.src);
    command.extend(["--add-rich-rule".to_owned(), rule]);
    command
}

/// A policy object could be narrower, but only a reload creates one, and that flushes other tools' rules.
pub fn firewalld_trust(hole: &Hole) -> Vec<String> {
    words(&format!("firewall-cmd --zone trusted --add-source {}", hole.src))
}

pub fn ufw(hole: &Hole, hook: HookPoint, ahead: bool) -> Vec<String> {
    let route = if hook == HookPoint::Forward { "route" } else { "" };
    let out = if hook == HookPoint::Output { "out" } else { "" };
    let prepend = if ahead { "prepend" } else { "" };
    let port = |is_source| {
        optional(hole.port.filter(|_| hole.port_is_source == is_source), |it| format!("port {it}"))
    };
    let dst = hole.dst.map_or_else(|| "any".to_owned(), |dst| dst.to_string());
    let ends = format!("from {} {} to {dst} {}", hole.src, port(true), port(false));
    words(&format!("ufw {route} {prepend} allow {out} proto {} {ends}", hole.proto))
}
