//! Random input for `iptables-restore` and `ipset restore`.

use std::fmt::Write;

use crate::generator::{DEVICES, Generator};

const TABLES: [(&str, &[&str]); 5] = [
    ("raw", &["PREROUTING", "OUTPUT"]),
    ("mangle", &["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"]),
    ("nat", &["PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"]),
    ("filter", &["INPUT", "FORWARD", "OUTPUT"]),
    ("security", &["INPUT", "FORWARD", "OUTPUT"]),
];

/// Each set is named after its type, with `_` for the punctuation.
const SETS: [&str; 8] = [
    "hash:ip",
    "hash:net",
    "hash:ip,port",
    "hash:ip,port,ip",
    "hash:ip,port,net",
    "hash:net,port",
    "hash:net,iface",
    "bitmap:port",
];

fn set_name(kind: &str) -> String {
    kind.replace([':', ','], "_")
}

pub fn ipsets(generator: &mut Generator) -> String {
    let mut text = String::new();
    for kind in SETS {
        let (name, is_bitmap) = (set_name(kind), kind.starts_with("bitmap"));
        let options =
            if is_bitmap { "range 0-65535" } else { generator.by_version("family inet", "family inet6") };
        writeln!(text, "create {name} {kind} {options}{}", generator.maybe(" counters")).unwrap();
        for _ in 0..generator.below(4) * 3usize.pow(kind.matches(',').count() as u32) {
            let part = |part| match part {
                "ip" => generator.address().to_string(),
                "net" => generator.prefix(),
                "iface" => generator.pick(&DEVICES).into(),
                _ if is_bitmap => generator.port().to_string(),
                _ if generator.one_in(8) => generator.by_version("icmp:8/0", "icmpv6:128/0").into(),
                _ => format!("{}:{}", generator.pick(&["tcp", "udp", "sctp"]), generator.port()),
            };
            let member: Vec<String> = kind.split([':', ',']).skip(1).map(part).collect();
            let flag = if kind.contains("net") { generator.maybe(" nomatch") } else { "" };
            writeln!(text, "add {name} {}{flag}", member.join(",")).unwrap();
        }
    }
    text + "create list_set list:set\nadd list_set hash_ip\nadd list_set hash_net\n"
}

pub fn rules(generator: &mut Generator) -> String {
    let mut text = String::new();
    for (table, hooks) in TABLES {
        if table != "filter" && generator.one_in(3) {
            continue;
        }
        let (mut chains, mut rules) = (String::new(), String::new());
        for hook in hooks {
            let drops = table != "nat"
                && generator.drops()
                && generator.one_in(if table == "filter" { 6 } else { 40 });
            writeln!(chains, ":{hook} {} [0:0]", if drops { "DROP" } else { "ACCEPT" }).unwrap();
            // Each hook has chains of its own, for most extensions are valid only in some hooks.
            let own: Vec<String> = (0..generator.below(4)).map(|number| format!("{hook}-{number}")).collect();
            own.iter().for_each(|chain| writeln!(chains, ":{chain} - [0:0]").unwrap());
            for (position, chain) in std::iter::once(*hook).chain(own.iter().map(String::as_str)).enumerate()
            {
                for _ in 0..generator.below(6) {
                    let mut rule = Rule { generator, table, hook, proto: "" };
                    let (matches, target) = (rule.matches(), rule.target(&own[position..]));
                    writeln!(rules, "-A {chain} {matches} {target}").unwrap();
                }
            }
        }
        writeln!(text, "*{table}\n{chains}{rules}COMMIT").unwrap();
    }
    text
}

struct Rule<'a> {
    generator: &'a mut Generator,
    table: &'a str,
    hook: &'a str,
    /// The protocol that the rule demands, if any.
    proto: &'a str,
}

impl Rule<'_> {
    fn has_ports(&self) -> bool {
        matches!(self.proto, "tcp" | "udp" | "sctp")
    }

    fn matches(&mut self) -> String {
        // Each kind at most once: iptables refuses a second `-s`.
        let kinds = if self.generator.one_in(8) {
            Vec::new()
        } else {
            self.generator.several(2, |generator| generator.below(22))
        };
        kinds.into_iter().map(|kind| self.one_match(kind)).collect::<Vec<_>>().join(" ")
    }

    fn one_match(&mut self, kind: usize) -> String {
        let not = self.generator.maybe("! ");
        let is_input = matches!(self.hook, "PREROUTING" | "INPUT" | "FORWARD");
        let is_output = matches!(self.hook, "FORWARD" | "OUTPUT" | "POSTROUTING");
        let generator = &mut *self.generator;
        let side = generator.pick(&["src", "dst"]);
        match kind {
            0 => format!("{not}-s {}", generator.prefix()),
            1 if generator.one_in(5) => {
                format!("{not}-d {}/{}", generator.at(0, 2), generator.by_version("255.0.0.255", "ffff::ff"))
            }
            1 => format!("{not}-d {}", generator.prefix()),
            2 if is_input => format!("{not}-i {}", generator.device('+')),
            3 if is_output => format!("{not}-o {}", generator.device('+')),
            4..=7 if self.proto.is_empty() => self.transport(not),
            8 | 9 => {
                let mask = generator.mask();
                format!(
                    "-m {} {not}--mark {:#x}/{mask:#x}",
                    generator.pick(&["mark", "mark", "connmark"]),
                    generator.mark() & mask
                )
            }
            10 => {
                let states = generator
                    .words(",", &["NEW", "ESTABLISHED", "RELATED", "INVALID", "UNTRACKED", "DNAT", "SNAT"]);
                format!("-m conntrack {not}--ctstate {states}")
            }
            11 => format!(
                "-m conntrack {}{not}{}",
                generator.maybe("--ctstate NEW,INVALID "),
                entry_option(generator)
            ),
            12 => format!(
                "-m state {not}--state {}",
                generator.words(",", &["NEW", "ESTABLISHED", "INVALID", "UNTRACKED"])
            ),
            13 | 14 => {
                let name =
                    if generator.one_in(8) { "list_set".into() } else { set_name(generator.pick(&SETS)) };
                let sides: Vec<_> = name.matches('_').map(|_| generator.pick(&["src", "dst"])).collect();
                format!("-m set {not}--match-set {name} {}", sides.join(","))
            }
            15 => {
                let kinds = generator.words(
                    ",",
                    &["LOCAL", "LOCAL", "UNICAST", "MULTICAST", generator.by_version("BROADCAST", "ANYCAST")],
                );
                let limit = match (is_input, is_output) {
                    (true, _) => generator.maybe(" --limit-iface-in"),
                    _ => generator.maybe(" --limit-iface-out"),
                };
                format!("-m addrtype {not}--{side}-type {kinds}{limit}")
            }
            16 if self.hook == "PREROUTING" && self.table != "nat" => {
                format!(
                    "-m rpfilter{}{}{}",
                    generator.maybe(" --loose"),
                    generator.maybe(" --validmark"),
                    generator.maybe(" --invert")
                )
            }
            17 => format!("-m iprange {not}--{side}-range {}", generator.address_range()),
            18 => match generator.below(5) {
                0 => format!("-m length {not}--length {}", generator.pick(&["0:50", "60", "60:1500"])),
                1 => format!(
                    "-m {0} --{0}-{1} {2}",
                    generator.by_version("ttl", "hl"),
                    generator.pick(&["eq", "lt", "gt"]),
                    generator.ttl()
                ),
                2 => format!("-m dscp {not}--dscp {}", generator.dscp()),
                3 => format!("-m tos {not}--tos {:#x}/0xf0", generator.dscp() << 2 & 0xf0),
                _ => format!(
                    "-m pkttype {not}--pkt-type {}",
                    generator.pick(&["unicast", "broadcast", "multicast"])
                ),
            },
            19 | 20 if generator.fickle => {
                let fickle = [
                    "-m statistic --mode random --probability 0.5",
                    "-m statistic --mode nth --every 2 --packet 0",
                    "-m limit --limit 3/min --limit-burst 2",
                    "-m recent --set --name seen",
                    "-m recent --rcheck --seconds 100 --name seen",
                    "-m connlimit --connlimit-above 1",
                ];
                generator.pick(&fickle).into()
            }
            _ => format!(
                "-m comment --comment {}",
                generator.pick(&["cali:x", r#""-j DROP""#, r#""a \"b\" # ! c""#])
            ),
        }
    }

    fn transport(&mut self, not: &str) -> String {
        let generator = &mut *self.generator;
        let icmp = generator.by_version("icmp", "ipv6-icmp");
        let proto = generator.pick(&["tcp", "tcp", "tcp", "udp", "udp", "sctp", icmp, "4"]);
        if proto == "4" || generator.one_in(4) {
            self.proto = if not.is_empty() { proto } else { "other" };
            return format!("{not}-p {proto}");
        }
        self.proto = proto;
        let port = generator.pick(&["dport", "dport", "sport"]);
        let test = match generator.below(4) {
            _ if proto == icmp => {
                let kind = generator.pick(
                    &generator
                        .by_version(["8", "0", "8/0", "8/1", "any"], ["128", "129", "128/0", "128/1", "1"]),
                );
                format!("{not}{} {kind}", generator.by_version("--icmp-type", "--icmpv6-type"))
            }
            0 if proto == "tcp" => {
                let flags =
                    ["--syn", "--tcp-flags ALL ACK", "--tcp-flags SYN,FIN SYN,FIN", "--tcp-flags ACK NONE"];
                format!("{not}{}", generator.pick(&flags))
            }
            1 => {
                let port = if generator.one_in(4) { "port" } else { port };
                format!(
                    "-m multiport {not}--{port}s {}",
                    generator.joined(4, ",", |generator| generator.port_range(':'))
                )
            }
            _ => format!("{not}--{port} {}", generator.port_range(':')),
        };
        format!("-p {proto} {test}")
    }

    fn target(&mut self, later_chains: &[String]) -> String {
        let has_ports = self.has_ports();
        let generator = &mut *self.generator;
        match (generator.below(20), self.table) {
            (0..=5, _) if !later_chains.is_empty() => {
                format!("{} {}", generator.pick(&["-j", "-j", "-g"]), generator.pick(later_chains))
            }
            (6 | 7, _) => "-j ACCEPT".into(),
            (8, _) => "-j RETURN".into(),
            (9, _) => generator.pick(&["", "-j NFLOG --nflog-group 5 --nflog-prefix \"DPI|default\""]).into(),
            (10, _) => {
                let mask = generator.mask();
                let set = format!("--set-xmark {:#x}/{mask:#x}", generator.mark());
                let copy = |verb| format!("--{verb}-mark --nfmask {mask:#x} --ctmask 0x4003");
                format!("-j CONNMARK {}", generator.pick(&[set, copy("save"), copy("restore")]))
            }
            (11..=15, "nat") => translation(generator, self.hook, has_ports),
            (11, _) if generator.drops() => "-j DROP".into(),
            (12, "raw") => generator.pick(&["-j NOTRACK", "-j CT --notrack"]).into(),
            (12, "mangle") => match generator.below(3) {
                0 => {
                    format!("-j {} {}", generator.by_version("TTL --ttl-set", "HL --hl-set"), generator.ttl())
                }
                1 => format!("-j DSCP --set-dscp {}", generator.dscp()),
                _ => format!("-j TOS --set-tos {:#x}/0xfc", generator.dscp() << 2),
            },
            (12, "filter") if self.proto == "tcp" => "-j REJECT --reject-with tcp-reset".into(),
            (12 | 13, "filter") if generator.drops() => generator.pick(&["-j DROP", "-j REJECT"]).into(),
            _ => format!(
                "-j MARK --{} {:#x}/{:#x}",
                generator.pick(&["set-mark", "set-xmark"]),
                generator.mark(),
                generator.mask()
            ),
        }
    }
}

fn entry_option(generator: &mut Generator) -> String {
    let end = generator.pick(&["origsrc", "origdst", "replsrc", "repldst"]);
    match generator.below(4) {
        0 => format!("--ct{end} {}", generator.prefix()),
        1 => format!("--ct{end}port {}", generator.port_range(':')),
        2 => format!("--ctproto {}", generator.pick(&["tcp", "udp"])),
        _ => format!("--ctstatus {}", generator.pick(&["CONFIRMED", "SEEN_REPLY", "EXPECTED"])),
    }
}

fn translation(generator: &mut Generator, hook: &str, has_ports: bool) -> String {
    let ports = if has_ports && generator.one_in(2) {
        format!(" --to-ports {}", generator.port())
    } else {
        String::new()
    };
    let (anywhere, foreign) = (generator.address(), generator.foreign());
    match (hook, generator.below(4)) {
        ("PREROUTING" | "OUTPUT", 0) => format!("-j REDIRECT{ports}"),
        ("PREROUTING" | "OUTPUT", _) => {
            format!("-j DNAT --to-destination {}", generator.translation(anywhere, has_ports))
        }
        ("POSTROUTING", 0 | 1) => {
            format!(
                "-j MASQUERADE{ports}{}",
                if generator.fickle { generator.maybe(" --random-fully") } else { "" }
            )
        }
        ("POSTROUTING", 2) => format!("-j NETMAP --to {}", generator.network()),
        _ => format!("-j SNAT --to-source {}", generator.translation(foreign, has_ports)),
    }
}
