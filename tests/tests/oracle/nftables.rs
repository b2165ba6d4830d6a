//! Random input for `nft -f`.

use std::fmt::Write;

use crate::generator::{DEVICES, Generator};

type Draw<'a> = &'a mut dyn FnMut(&mut Generator) -> String;

const HOOKS: [&str; 5] = ["prerouting", "input", "forward", "output", "postrouting"];
/// Among them those of iptables' tables, and some between.
const PRIORITIES: [i32; 10] = [-310, -300, -190, -150, -110, -10, 0, 10, 90, 110];

pub fn rules(generator: &mut Generator) -> String {
    let mut text = String::new();
    for number in 0..=generator.below(2) {
        let family = generator.pick(&["inet", generator.by_version("ip", "ip6")]);
        let mut table = Table { generator, family, text: String::new(), names: 0 };
        for hook in HOOKS {
            for _ in 0..table.generator.below(3) {
                let nat = hook != "forward" && table.generator.one_in(3);
                table.base_chain(hook, nat);
            }
        }
        let (body, flags) = (table.text, if generator.one_in(20) { "flags dormant\n" } else { "" });
        writeln!(text, "table {family} native{number} {{\n{flags}{body}}}").unwrap();
    }
    if generator.one_in(4) {
        let mut table = Table { generator, family: "netdev", text: String::new(), names: 0 };
        table.base_chain("ingress", false);
        writeln!(text, "table netdev early {{\n{}}}", table.text).unwrap();
    }
    text
}

struct Table<'a> {
    generator: &'a mut Generator,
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
type Key = (String, fn(&mut Generator) -> String);

impl Table<'_> {
    fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}-{}", self.names)
    }

    fn ip(&self) -> &'static str {
        self.generator.by_version("ip", "ip6")
    }

    fn base_chain(&mut self, hook: &str, nat: bool) {
        let mut chains = Vec::new();
        for _ in 0..self.generator.below(4) {
            let name = self.chain("", Site { hook, nat, chains: &chains });
            chains.push(name);
        }
        let priority = self.generator.pick(&PRIORITIES[if nat { 2 } else { 0 }..]);
        let policy =
            if !nat && self.generator.drops() && self.generator.one_in(12) { "drop" } else { "accept" };
        let device = if hook == "ingress" {
            format!(" device \"{}\"", self.generator.pick(&DEVICES))
        } else {
            String::new()
        };
        let kind = if nat { "nat" } else { "filter" };
        let head = format!("type {kind} hook {hook}{device} priority {priority}; policy {policy};\n");
        self.chain(&head, Site { hook, nat, chains: &chains });
    }

    fn chain(&mut self, head: &str, site: Site<'_>) -> String {
        let rules: String = (0..self.generator.below(6)).map(|_| self.rule(site) + "\n").collect();
        let name = self.name("chain");
        writeln!(self.text, "chain {name} {{\n{head}{rules}}}").unwrap();
        name
    }

    fn rule(&mut self, site: Site<'_>) -> String {
        // nft refuses a rule that names two protocols.
        let icmp = self.generator.by_version("icmp", "icmpv6");
        let proto = self.generator.pick(&["", "", "", "", "", "", "tcp", "tcp", "udp", "sctp", icmp]);
        let mut parts = Vec::from_iter((!proto.is_empty()).then(|| self.transport(proto)));
        let kinds = if self.generator.one_in(5) {
            Vec::new()
        } else {
            self.generator.several(2, |generator| generator.below(16))
        };
        parts.extend(kinds.into_iter().map(|kind| self.one_match(kind, site)));
        parts.push(self.generator.maybe("counter").into());
        parts.push(self.statement(site, proto));
        parts.push(self.generator.maybe("comment \"cali:x; accept # { drop\"").into());
        parts.join(" ")
    }

    fn transport(&mut self, proto: &str) -> String {
        let generator = &mut *self.generator;
        let not = generator.maybe("!= ");
        let port = generator.pick(&["dport", "dport", "sport"]);
        match (proto, generator.below(6)) {
            (_, 0) => format!("meta l4proto {}", proto.replace("icmpv6", "58")),
            ("icmp" | "icmpv6", 1) => format!("{proto} type echo-request {proto} code {not}0"),
            ("icmp" | "icmpv6", _) => {
                format!(
                    "{proto} type {not}{{ {} }}",
                    generator.words(", ", &["echo-request", "echo-reply", "time-exceeded"])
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
                format!("tcp flags {}", generator.pick(&tests))
            }
            (_, 2) => {
                format!("{proto} {port} {} {}", generator.pick(&["<", "<=", ">", ">="]), generator.port())
            }
            (_, 3) => {
                format!(
                    "{proto} {port} {not}{{ {} }}",
                    generator.joined(4, ", ", |generator| generator.port_range('-'))
                )
            }
            _ => format!("{proto} {port} {not}{}", generator.port_range('-')),
        }
    }

    fn one_match(&mut self, kind: usize, site: Site<'_>) -> String {
        let (ip, tracks) = (self.ip(), self.family != "netdev");
        let generator = &mut *self.generator;
        let (not, address) = (generator.maybe("!= "), generator.pick(&["saddr", "daddr"]));
        match kind {
            0 => format!("{ip} {address} {not}{}", generator.prefix()),
            1 => format!("{ip} {address} {not}{}", generator.address_range()),
            2 => format!("{ip} {address} {not}{{ {} }}", generator.joined(4, ", ", Generator::network)),
            3 => format!("{} {not}\"{}\"", generator.pick(&["iifname", "oifname"]), generator.device('*')),
            4 => format!("{} {not}\"{}\"", generator.pick(&["iif", "oif"]), generator.pick(&DEVICES)),
            5 | 6 => {
                let (mask, mark) =
                    (generator.mask(), if tracks { generator.pick(&["meta", "meta", "ct"]) } else { "meta" });
                format!(
                    "{mark} mark & {mask:#x} {} {:#x}",
                    generator.pick(&["==", "!="]),
                    generator.mark() & mask
                )
            }
            7 if tracks => {
                let states = generator.words(",", &["new", "established", "related", "invalid", "untracked"]);
                match generator.below(3) {
                    0 => format!("ct state {not}{{ {states} }}"),
                    1 => format!("ct state != {}", generator.pick(&["new", "invalid"])),
                    _ => format!("ct state {states}"),
                }
            }
            8 if tracks => match (generator.below(4), generator.pick(&["original", "reply"])) {
                (0, direction) => format!("ct {direction} {ip} {address} {not}{}", generator.prefix()),
                (1, direction) => format!("ct direction {direction}"),
                (2, _) => format!("ct status & dnat {} 0", generator.pick(&["==", "!="])),
                _ => format!(
                    "ct status {}",
                    generator.words(",", &["dnat", "snat", "confirmed", "seen-reply"])
                ),
            },
            9 if tracks => {
                let device = generator.maybe(if matches!(site.hook, "output" | "postrouting") {
                    " . oif"
                } else {
                    ""
                });
                format!(
                    "fib {address}{device} type {not}{}",
                    generator.pick(&["local", "local", "unicast", "multicast"])
                )
            }
            10 if site.hook == "prerouting" => {
                format!(
                    "fib saddr{}{} oif {}",
                    generator.maybe(" . mark"),
                    generator.maybe(" . iif"),
                    generator.pick(&["missing", "exists", "0", "!= 0"])
                )
            }
            11 => match generator.below(5) {
                0 => format!("meta length {} 60", generator.pick(&["<", ">=", "=="])),
                1 => format!("{} {not}{}", generator.by_version("ip ttl", "ip6 hoplimit"), generator.ttl()),
                2 => format!("{ip} dscp {not}{}", generator.dscp()),
                3 if self.family == "inet" => {
                    format!("meta nfproto {not}{}", generator.by_version("ipv4", "ipv6"))
                }
                _ => format!("meta pkttype {not}{}", generator.pick(&["host", "broadcast", "multicast"])),
            },
            12 if generator.fickle => generator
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
            (
                format!("{ip} {side}"),
                if wide { Generator::network } else { |generator| generator.address().to_string() },
            )
        };
        let proto: Key = ("meta l4proto".into(), |generator| generator.pick(&["tcp", "udp"]).into());
        let port: Key = ("th dport".into(), |generator| generator.port().to_string());
        let device: Key = ("iifname".into(), |generator| format!("\"{}\"", generator.pick(&DEVICES)));
        let mark: Key = ("meta mark".into(), |generator| generator.mark().to_string());
        let wide = self.generator.one_in(2);
        match self.generator.below(7) {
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
        let element = |generator: &mut Generator| {
            keys.iter().map(|(_, value)| value(generator)).collect::<Vec<_>>().join(" . ")
        };
        let mut elements = self.generator.several(3usize.pow(keys.len() as u32), element);
        let interval = if elements[0].contains('/') { "flags interval\n" } else { "" };
        let (kind, yields) =
            data.as_ref().map_or(("set", String::new()), |(kind, _)| ("map", format!(" : {kind}")));
        if let Some((_, value)) = data {
            elements.iter_mut().for_each(|element| write!(element, " : {}", value(self.generator)).unwrap());
        }
        let elements = format!("{{ {} }}", elements.join(", "));
        if self.generator.one_in(2) {
            return (selector, elements);
        }
        let type_of = |selector: &str| match selector {
            "meta l4proto" => "inet_proto",
            "th dport" => "inet_service",
            "iifname" => "ifname",
            "meta mark" => "mark",
            _ => self.generator.by_version("ipv4_addr", "ipv6_addr"),
        };
        let types = keys.iter().map(|(selector, _)| type_of(selector)).collect::<Vec<_>>().join(" . ");
        let name = self.name(kind);
        writeln!(self.text, "{kind} {name} {{\ntype {types}{yields}\n{interval}elements = {elements}\n}}")
            .unwrap();
        (selector, format!("@{name}"))
    }

    fn statement(&mut self, site: Site<'_>, proto: &str) -> String {
        let (ip, tracks) = (self.ip(), self.family != "netdev");
        let generator = &mut *self.generator;
        match generator.below(20) {
            0..=7 => verdict(generator, site),
            8 | 9 => {
                let (selector, map) = self.set(Some(("verdict", &mut |generator| verdict(generator, site))));
                format!("{selector} vmap {map}")
            }
            10 if generator.fickle => format!(
                "numgen random mod 2 vmap {{ 0 : {}, 1 : {} }}",
                verdict(generator, site),
                verdict(generator, site)
            ),
            10 => {
                let (selector, map) = self.set(Some(("mark", &mut |generator| generator.mark().to_string())));
                format!("meta mark set {selector} map {map}")
            }
            11 if tracks => generator
                .pick(&["ct mark set meta mark", "meta mark set ct mark & 3", "ct mark set ct mark | 2"])
                .into(),
            12..=16 if site.nat => self.translation(site.hook, matches!(proto, "tcp" | "udp" | "sctp")),
            12 if matches!(site.hook, "input" | "forward" | "output") => match proto {
                "tcp" => "reject with tcp reset".into(),
                _ => generator
                    .pick(&[
                        "reject",
                        if self.family == "inet" { "reject with icmpx admin-prohibited" } else { "drop" },
                    ])
                    .into(),
            },
            13 if tracks && generator.one_in(2) => "notrack".into(),
            14 => format!("{ip} dscp set {}", generator.dscp()),
            15 => "log prefix \"drop \" group 5".into(),
            16 => format!("meta mark set {:#x}", generator.mark()),
            _ => format!(
                "meta mark set meta mark & {:#x} {} {:#x}",
                !generator.mask(),
                generator.pick(&["|", "^"]),
                generator.mark()
            ),
        }
    }

    fn translation(&mut self, hook: &str, has_ports: bool) -> String {
        let ip = self.ip();
        let generator = &mut *self.generator;
        let port = if has_ports && generator.one_in(2) {
            format!(" to :{}", generator.port())
        } else {
            String::new()
        };
        let (anywhere, foreign) = (generator.address(), generator.foreign());
        match (hook, generator.below(5)) {
            ("prerouting" | "output", 0) => format!("redirect{port}"),
            ("prerouting" | "output", 1) if generator.fickle && has_ports => {
                let backends =
                    format!("0 : {anywhere} . {}, 1 : {foreign} . {}", generator.port(), generator.port());
                format!("dnat {ip} addr . port to numgen random mod 2 map {{ {backends} }}")
            }
            ("prerouting" | "output", 2) => {
                let kind = generator.by_version("ipv4_addr", "ipv6_addr");
                let (selector, map) =
                    self.set(Some((kind, &mut |generator| generator.address().to_string())));
                format!("dnat {ip} to {selector} map {map}")
            }
            ("prerouting" | "output", _) => {
                format!("dnat {ip} to {}", generator.translation(anywhere, has_ports))
            }
            ("postrouting", 0..=2) => {
                format!(
                    "masquerade{port}{}",
                    if generator.fickle { generator.maybe(" fully-random") } else { "" }
                )
            }
            _ => format!("snat {ip} to {}", generator.translation(foreign, has_ports)),
        }
    }
}

fn verdict(generator: &mut Generator, site: Site<'_>) -> String {
    match generator.below(9) {
        0..=4 if !site.chains.is_empty() => {
            format!("{} {}", generator.pick(&["jump", "jump", "goto"]), generator.pick(site.chains))
        }
        5 | 6 if generator.drops() && (!site.nat || generator.one_in(4)) => "drop".into(),
        _ => generator.pick(&["accept", "accept", "return", "continue"]).into(),
    }
}
