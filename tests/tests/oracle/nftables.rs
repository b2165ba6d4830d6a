//! Random input for `nft -f`.

use std::fmt::Write;

use crate::dice::{DEVICES, Dice};

type Draw<'a> = &'a mut dyn FnMut(&mut Dice) -> String;

const HOOKS: [&str; 5] = ["prerouting", "input", "forward", "output", "postrouting"];
/// Among them those of iptables' tables, and some between.
const PRIORITIES: [i32; 10] = [-310, -300, -190, -150, -110, -10, 0, 10, 90, 110];

pub fn rules(dice: &mut Dice) -> String {
    let mut text = String::new();
    for number in 0..=dice.below(2) {
        let family = dice.pick(&["inet", dice.by_version("ip", "ip6")]);
        let mut table = Table { dice, family, text: String::new(), names: 0 };
        for hook in HOOKS {
            for _ in 0..table.dice.below(3) {
                let nat = hook != "forward" && table.dice.one_in(3);
                table.base_chain(hook, nat);
            }
        }
        let (body, flags) = (table.text, if dice.one_in(20) { "flags dormant\n" } else { "" });
        writeln!(text, "table {family} native{number} {{\n{flags}{body}}}").unwrap();
    }
    if dice.one_in(4) {
        let mut table = Table { dice, family: "netdev", text: String::new(), names: 0 };
        table.base_chain("ingress", false);
        writeln!(text, "table netdev early {{\n{}}}", table.text).unwrap();
    }
    text
}

struct Table<'a> {
    dice: &'a mut Dice,
    family: &'a str,
    text: String,
    names: usize,
}

/// Where a rule stands.
#[derive(Clone, Copy)]
struct Site<'a> {
    hook: &'a str,
    nat: bool,
    /// The chains that it may jump to.
    chains: &'a [String],
}

/// A selector, and a random value for it.
type Key = (String, fn(&mut Dice) -> String);

impl Table<'_> {
    fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}-{}", self.names)
    }

    fn ip(&self) -> &'static str {
        self.dice.by_version("ip", "ip6")
    }

    fn base_chain(&mut self, hook: &str, nat: bool) {
        let mut chains = Vec::new();
        for _ in 0..self.dice.below(4) {
            let name = self.chain("", Site { hook, nat, chains: &chains });
            chains.push(name);
        }
        let priority = self.dice.pick(&PRIORITIES[if nat { 2 } else { 0 }..]);
        let policy = if !nat && self.dice.drops() && self.dice.one_in(12) { "drop" } else { "accept" };
        let device = if hook == "ingress" {
            format!(" device \"{}\"", self.dice.pick(&DEVICES))
        } else {
            String::new()
        };
        let kind = if nat { "nat" } else { "filter" };
        let head = format!("type {kind} hook {hook}{device} priority {priority}; policy {policy};\n");
        self.chain(&head, Site { hook, nat, chains: &chains });
    }

    fn chain(&mut self, head: &str, site: Site<'_>) -> String {
        let rules: String = (0..self.dice.below(6)).map(|_| self.rule(site) + "\n").collect();
        let name = self.name("chain");
        writeln!(self.text, "chain {name} {{\n{head}{rules}}}").unwrap();
        name
    }

    fn rule(&mut self, site: Site<'_>) -> String {
        // nft refuses a rule that names two protocols.
        let icmp = self.dice.by_version("icmp", "icmpv6");
        let proto = self.dice.pick(&["", "", "", "", "", "", "tcp", "tcp", "udp", "sctp", icmp]);
        let mut parts = Vec::from_iter((!proto.is_empty()).then(|| self.transport(proto)));
        let kinds =
            if self.dice.one_in(5) { Vec::new() } else { self.dice.several(2, |dice| dice.below(16)) };
        parts.extend(kinds.into_iter().map(|kind| self.one_match(kind, site)));
        parts.push(self.dice.maybe("counter").into());
        parts.push(self.statement(site, proto));
        parts.push(self.dice.maybe("comment \"cali:x; accept # { drop\"").into());
        parts.join(" ")
    }

    fn transport(&mut self, proto: &str) -> String {
        let dice = &mut *self.dice;
        let not = dice.maybe("!= ");
        let port = dice.pick(&["dport", "dport", "sport"]);
        match (proto, dice.below(6)) {
            (_, 0) => format!("meta l4proto {}", proto.replace("icmpv6", "58")),
            ("icmp" | "icmpv6", 1) => format!("{proto} type echo-request {proto} code {not}0"),
            ("icmp" | "icmpv6", _) => {
                format!(
                    "{proto} type {not}{{ {} }}",
                    dice.words(", ", &["echo-request", "echo-reply", "time-exceeded"])
                )
            }
            ("tcp", 1) => {
                let tests = [
                    "syn",
                    "syn,ack",
                    "!= syn",
                    "== ack",
                    "& (syn|ack) == syn",
                    "& (fin|syn) != 0",
                    "{ syn, syn|ack }",
                ];
                format!("tcp flags {}", dice.pick(&tests))
            }
            (_, 2) => format!("{proto} {port} {} {}", dice.pick(&["<", "<=", ">", ">="]), dice.port()),
            (_, 3) => {
                format!("{proto} {port} {not}{{ {} }}", dice.joined(4, ", ", |dice| dice.port_range('-')))
            }
            _ => format!("{proto} {port} {not}{}", dice.port_range('-')),
        }
    }

    fn one_match(&mut self, kind: usize, site: Site<'_>) -> String {
        let (ip, tracks) = (self.ip(), self.family != "netdev");
        let dice = &mut *self.dice;
        let (not, address) = (dice.maybe("!= "), dice.pick(&["saddr", "daddr"]));
        match kind {
            0 => format!("{ip} {address} {not}{}", dice.prefix()),
            1 => format!("{ip} {address} {not}{}", dice.address_range()),
            2 => format!("{ip} {address} {not}{{ {} }}", dice.joined(4, ", ", Dice::network)),
            3 => format!("{} {not}\"{}\"", dice.pick(&["iifname", "oifname"]), dice.device('*')),
            4 => format!("{} {not}\"{}\"", dice.pick(&["iif", "oif"]), dice.pick(&DEVICES)),
            5 | 6 => {
                let (mask, mark) =
                    (dice.mask(), if tracks { dice.pick(&["meta", "meta", "ct"]) } else { "meta" });
                format!("{mark} mark & {mask:#x} {} {:#x}", dice.pick(&["==", "!="]), dice.mark() & mask)
            }
            7 if tracks => {
                let states = dice.words(",", &["new", "established", "related", "invalid", "untracked"]);
                match dice.below(3) {
                    0 => format!("ct state {not}{{ {states} }}"),
                    1 => format!("ct state != {}", dice.pick(&["new", "invalid"])),
                    _ => format!("ct state {states}"),
                }
            }
            8 if tracks => match (dice.below(4), dice.pick(&["original", "reply"])) {
                (0, direction) => format!("ct {direction} {ip} {address} {not}{}", dice.prefix()),
                (1, direction) => format!("ct direction {direction}"),
                (2, _) => format!("ct status & dnat {} 0", dice.pick(&["==", "!="])),
                _ => format!("ct status {}", dice.words(",", &["dnat", "snat", "confirmed", "seen-reply"])),
            },
            9 if tracks => {
                let device =
                    dice.maybe(if matches!(site.hook, "output" | "postrouting") { " . oif" } else { "" });
                format!(
                    "fib {address}{device} type {not}{}",
                    dice.pick(&["local", "local", "unicast", "multicast"])
                )
            }
            10 if site.hook == "prerouting" => {
                format!(
                    "fib saddr{}{} oif {}",
                    dice.maybe(" . mark"),
                    dice.maybe(" . iif"),
                    dice.pick(&["missing", "exists", "0", "!= 0"])
                )
            }
            11 => match dice.below(5) {
                0 => format!("meta length {} 60", dice.pick(&["<", ">=", "=="])),
                1 => format!("{} {not}{}", dice.by_version("ip ttl", "ip6 hoplimit"), dice.ttl()),
                2 => format!("{ip} dscp {not}{}", dice.dscp()),
                3 if self.family == "inet" => {
                    format!("meta nfproto {not}{}", dice.by_version("ipv4", "ipv6"))
                }
                _ => format!("meta pkttype {not}{}", dice.pick(&["host", "broadcast", "multicast"])),
            },
            12 if dice.fickle => dice
                .pick(&[
                    "limit rate 3/minute burst 2 packets",
                    "numgen random mod 2 0",
                    "numgen inc mod 3 < 2",
                ])
                .into(),
            _ => {
                let (selector, set) = self.set(None);
                format!("{selector} {not}{set}")
            }
        }
    }

    /// One selector or several. Their values never overlap, which nft would refuse.
    fn keys(&mut self) -> Vec<Key> {
        let ip = self.ip();
        let address = |side: &str, wide| -> Key {
            (format!("{ip} {side}"), if wide { Dice::network } else { |dice| dice.address().to_string() })
        };
        let proto: Key = ("meta l4proto".into(), |dice| dice.pick(&["tcp", "udp"]).into());
        let port: Key = ("th dport".into(), |dice| dice.port().to_string());
        let device: Key = ("iifname".into(), |dice| format!("\"{}\"", dice.pick(&DEVICES)));
        let mark: Key = ("meta mark".into(), |dice| dice.mark().to_string());
        let wide = self.dice.one_in(2);
        match self.dice.below(7) {
            0 => vec![address("saddr", wide)],
            // With a protocol in a key of ranges, nft 1.0.6 writes code that newer kernels refuse.
            1 if wide => vec![address("daddr", wide), port],
            1 => vec![address("daddr", wide), proto, port],
            2 => vec![address("saddr", wide), address("daddr", wide)],
            3 => vec![proto, port],
            4 => vec![device],
            5 => vec![mark],
            _ => vec![address("daddr", wide)],
        }
    }

    /// A key, and a named or an anonymous set for it. With a type and values for the data, it is a map.
    fn set(&mut self, data: Option<(&str, Draw<'_>)>) -> (String, String) {
        let keys = self.keys();
        let selector = keys.iter().map(|(selector, _)| selector.as_str()).collect::<Vec<_>>().join(" . ");
        let element =
            |dice: &mut Dice| keys.iter().map(|(_, value)| value(dice)).collect::<Vec<_>>().join(" . ");
        let mut elements = self.dice.several(3usize.pow(keys.len() as u32), element);
        let interval = if elements[0].contains('/') { "flags interval\n" } else { "" };
        let (kind, yields) =
            data.as_ref().map_or(("set", String::new()), |(kind, _)| ("map", format!(" : {kind}")));
        if let Some((_, value)) = data {
            elements.iter_mut().for_each(|element| write!(element, " : {}", value(self.dice)).unwrap());
        }
        let elements = format!("{{ {} }}", elements.join(", "));
        if self.dice.one_in(2) {
            return (selector, elements);
        }
        let type_of = |selector: &str| match selector {
            "meta l4proto" => "inet_proto",
            "th dport" => "inet_service",
            "iifname" => "ifname",
            "meta mark" => "mark",
            _ => self.dice.by_version("ipv4_addr", "ipv6_addr"),
        };
        let types = keys.iter().map(|(selector, _)| type_of(selector)).collect::<Vec<_>>().join(" . ");
        let name = self.name(kind);
        writeln!(self.text, "{kind} {name} {{\ntype {types}{yields}\n{interval}elements = {elements}\n}}")
            .unwrap();
        (selector, format!("@{name}"))
    }

    fn statement(&mut self, site: Site<'_>, proto: &str) -> String {
        let (ip, tracks) = (self.ip(), self.family != "netdev");
        let dice = &mut *self.dice;
        match dice.below(20) {
            0..=7 => verdict(dice, site),
            8 | 9 => {
                let (selector, map) = self.set(Some(("verdict", &mut |dice| verdict(dice, site))));
                format!("{selector} vmap {map}")
            }
            10 if dice.fickle => format!(
                "numgen random mod 2 vmap {{ 0 : {}, 1 : {} }}",
                verdict(dice, site),
                verdict(dice, site)
            ),
            10 => {
                let (selector, map) = self.set(Some(("mark", &mut |dice| dice.mark().to_string())));
                format!("meta mark set {selector} map {map}")
            }
            11 if tracks => dice
                .pick(&["ct mark set meta mark", "meta mark set ct mark & 3", "ct mark set ct mark | 2"])
                .into(),
            12..=16 if site.nat => self.translation(site.hook, matches!(proto, "tcp" | "udp" | "sctp")),
            12 if matches!(site.hook, "input" | "forward" | "output") => match proto {
                "tcp" => "reject with tcp reset".into(),
                _ => dice
                    .pick(&[
                        "reject",
                        if self.family == "inet" { "reject with icmpx admin-prohibited" } else { "drop" },
                    ])
                    .into(),
            },
            13 if tracks && dice.one_in(2) => "notrack".into(),
            14 => format!("{ip} dscp set {}", dice.dscp()),
            15 => "log prefix \"drop \" group 5".into(),
            16 => format!("meta mark set {:#x}", dice.mark()),
            _ => format!(
                "meta mark set meta mark & {:#x} {} {:#x}",
                !dice.mask(),
                dice.pick(&["|", "^"]),
                dice.mark()
            ),
        }
    }

    fn translation(&mut self, hook: &str, has_ports: bool) -> String {
        let ip = self.ip();
        let dice = &mut *self.dice;
        let port = if has_ports && dice.one_in(2) { format!(" to :{}", dice.port()) } else { String::new() };
        let (anywhere, foreign) = (dice.address(), dice.foreign());
        match (hook, dice.below(5)) {
            ("prerouting" | "output", 0) => format!("redirect{port}"),
            ("prerouting" | "output", 1) if dice.fickle && has_ports => {
                let backends = format!("0 : {anywhere} . {}, 1 : {foreign} . {}", dice.port(), dice.port());
                format!("dnat {ip} addr . port to numgen random mod 2 map {{ {backends} }}")
            }
            ("prerouting" | "output", 2) => {
                let kind = dice.by_version("ipv4_addr", "ipv6_addr");
                let (selector, map) = self.set(Some((kind, &mut |dice| dice.address().to_string())));
                format!("dnat {ip} to {selector} map {map}")
            }
            ("prerouting" | "output", _) => format!("dnat {ip} to {}", dice.translation(anywhere, has_ports)),
            ("postrouting", 0..=2) => {
                format!("masquerade{port}{}", if dice.fickle { dice.maybe(" fully-random") } else { "" })
            }
            _ => format!("snat {ip} to {}", dice.translation(foreign, has_ports)),
        }
    }
}

fn verdict(dice: &mut Dice, site: Site<'_>) -> String {
    match dice.below(9) {
        0..=4 if !site.chains.is_empty() => {
            format!("{} {}", dice.pick(&["jump", "jump", "goto"]), dice.pick(site.chains))
        }
        5 | 6 if dice.drops() && (!site.nat || dice.one_in(4)) => "drop".into(),
        _ => dice.pick(&["accept", "accept", "return", "continue"]).into(),
    }
}
