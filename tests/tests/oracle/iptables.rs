//! Random input for `iptables-restore` and `ipset restore`.

use std::fmt::Write;

use crate::dice::{DEVICES, Dice};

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

pub fn ipsets(dice: &mut Dice) -> String {
    let mut text = String::new();
    for kind in SETS {
        let (name, is_bitmap) = (set_name(kind), kind.starts_with("bitmap"));
        let options =
            if is_bitmap { "range 0-65535" } else { dice.by_version("family inet", "family inet6") };
        writeln!(text, "create {name} {kind} {options}{}", dice.maybe(" counters")).unwrap();
        for _ in 0..dice.below(4) * 3usize.pow(kind.matches(',').count() as u32) {
            let part = |part| match part {
                "ip" => dice.address().to_string(),
                "net" => dice.prefix(),
                "iface" => dice.pick(&DEVICES).into(),
                _ if is_bitmap => dice.port().to_string(),
                _ if dice.one_in(8) => dice.by_version("icmp:8/0", "icmpv6:128/0").into(),
                _ => format!("{}:{}", dice.pick(&["tcp", "udp", "sctp"]), dice.port()),
            };
            let member: Vec<String> = kind.split([':', ',']).skip(1).map(part).collect();
            let flag = if kind.contains("net") { dice.maybe(" nomatch") } else { "" };
            writeln!(text, "add {name} {}{flag}", member.join(",")).unwrap();
        }
    }
    text + "create list_set list:set\nadd list_set hash_ip\nadd list_set hash_net\n"
}

pub fn rules(dice: &mut Dice) -> String {
    let mut text = String::new();
    for (table, hooks) in TABLES {
        if table != "filter" && dice.one_in(3) {
            continue;
        }
        let (mut chains, mut rules) = (String::new(), String::new());
        for hook in hooks {
            let drops = table != "nat" && dice.drops() && dice.one_in(if table == "filter" { 6 } else { 40 });
            writeln!(chains, ":{hook} {} [0:0]", if drops { "DROP" } else { "ACCEPT" }).unwrap();
            // Each hook has chains of its own, for most extensions are valid only in some hooks.
            let own: Vec<String> = (0..dice.below(4)).map(|number| format!("{hook}-{number}")).collect();
            own.iter().for_each(|chain| writeln!(chains, ":{chain} - [0:0]").unwrap());
            for (position, chain) in std::iter::once(*hook).chain(own.iter().map(String::as_str)).enumerate()
            {
                for _ in 0..dice.below(6) {
                    let mut rule = Rule { dice, table, hook, proto: "" };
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
    dice: &'a mut Dice,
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
        let kinds =
            if self.dice.one_in(8) { Vec::new() } else { self.dice.several(2, |dice| dice.below(22)) };
        kinds.into_iter().map(|kind| self.one_match(kind)).collect::<Vec<_>>().join(" ")
    }

    fn one_match(&mut self, kind: usize) -> String {
        let not = self.dice.maybe("! ");
        let is_input = matches!(self.hook, "PREROUTING" | "INPUT" | "FORWARD");
        let is_output = matches!(self.hook, "FORWARD" | "OUTPUT" | "POSTROUTING");
        let dice = &mut *self.dice;
        let side = dice.pick(&["src", "dst"]);
        match kind {
            0 => format!("{not}-s {}", dice.prefix()),
            1 if dice.one_in(5) => {
                format!("{not}-d {}/{}", dice.at(0, 2), dice.by_version("255.0.0.255", "ffff::ff"))
            }
            1 => format!("{not}-d {}", dice.prefix()),
            2 if is_input => format!("{not}-i {}", dice.device('+')),
            3 if is_output => format!("{not}-o {}", dice.device('+')),
            4..=7 if self.proto.is_empty() => self.transport(not),
            8 | 9 => {
                let mask = dice.mask();
                format!(
                    "-m {} {not}--mark {:#x}/{mask:#x}",
                    dice.pick(&["mark", "mark", "connmark"]),
                    dice.mark() & mask
                )
            }
            10 => {
                let states = dice
                    .words(",", &["NEW", "ESTABLISHED", "RELATED", "INVALID", "UNTRACKED", "DNAT", "SNAT"]);
                format!("-m conntrack {not}--ctstate {states}")
            }
            11 => format!("-m conntrack {}{not}{}", dice.maybe("--ctstate NEW,INVALID "), entry_option(dice)),
            12 => format!(
                "-m state {not}--state {}",
                dice.words(",", &["NEW", "ESTABLISHED", "INVALID", "UNTRACKED"])
            ),
            13 | 14 => {
                let name = if dice.one_in(8) { "list_set".into() } else { set_name(dice.pick(&SETS)) };
                let sides: Vec<_> = name.matches('_').map(|_| dice.pick(&["src", "dst"])).collect();
                format!("-m set {not}--match-set {name} {}", sides.join(","))
            }
            15 => {
                let kinds = dice.words(
                    ",",
                    &["LOCAL", "LOCAL", "UNICAST", "MULTICAST", dice.by_version("BROADCAST", "ANYCAST")],
                );
                let limit = match (is_input, is_output) {
                    (true, _) => dice.maybe(" --limit-iface-in"),
                    _ => dice.maybe(" --limit-iface-out"),
                };
                format!("-m addrtype {not}--{side}-type {kinds}{limit}")
            }
            16 if self.hook == "PREROUTING" && self.table != "nat" => {
                format!(
                    "-m rpfilter{}{}{}",
                    dice.maybe(" --loose"),
                    dice.maybe(" --validmark"),
                    dice.maybe(" --invert")
                )
            }
            17 => format!("-m iprange {not}--{side}-range {}", dice.address_range()),
            18 => match dice.below(5) {
                0 => format!("-m length {not}--length {}", dice.pick(&["0:50", "60", "60:1500"])),
                1 => format!(
                    "-m {0} --{0}-{1} {2}",
                    dice.by_version("ttl", "hl"),
                    dice.pick(&["eq", "lt", "gt"]),
                    dice.ttl()
                ),
                2 => format!("-m dscp {not}--dscp {}", dice.dscp()),
                3 => format!("-m tos {not}--tos {:#x}/0xf0", dice.dscp() << 2 & 0xf0),
                _ => format!(
                    "-m pkttype {not}--pkt-type {}",
                    dice.pick(&["unicast", "broadcast", "multicast"])
                ),
            },
            19 | 20 if dice.fickle => {
                let fickle = [
                    "-m statistic --mode random --probability 0.5",
                    "-m statistic --mode nth --every 2 --packet 0",
                    "-m limit --limit 3/min --limit-burst 2",
                    "-m recent --set --name seen",
                    "-m recent --rcheck --seconds 100 --name seen",
                    "-m connlimit --connlimit-above 1",
                ];
                dice.pick(&fickle).into()
            }
            _ => format!(
                "-m comment --comment {}",
                dice.pick(&["cali:x", r#""-j DROP""#, r#""a \"b\" # ! c""#])
            ),
        }
    }

    fn transport(&mut self, not: &str) -> String {
        let dice = &mut *self.dice;
        let icmp = dice.by_version("icmp", "ipv6-icmp");
        let proto = dice.pick(&["tcp", "tcp", "tcp", "udp", "udp", "sctp", icmp, "4"]);
        if proto == "4" || dice.one_in(4) {
            self.proto = if not.is_empty() { proto } else { "other" };
            return format!("{not}-p {proto}");
        }
        self.proto = proto;
        let port = dice.pick(&["dport", "dport", "sport"]);
        let test = match dice.below(4) {
            _ if proto == icmp => {
                let kind = dice.pick(
                    &dice.by_version(["8", "0", "8/0", "8/1", "any"], ["128", "129", "128/0", "128/1", "1"]),
                );
                format!("{not}{} {kind}", dice.by_version("--icmp-type", "--icmpv6-type"))
            }
            0 if proto == "tcp" => {
                let flags =
                    ["--syn", "--tcp-flags ALL ACK", "--tcp-flags SYN,FIN SYN,FIN", "--tcp-flags ACK NONE"];
                format!("{not}{}", dice.pick(&flags))
            }
            1 => {
                let port = if dice.one_in(4) { "port" } else { port };
                format!("-m multiport {not}--{port}s {}", dice.joined(4, ",", |dice| dice.port_range(':')))
            }
            _ => format!("{not}--{port} {}", dice.port_range(':')),
        };
        format!("-p {proto} {test}")
    }

    fn target(&mut self, later_chains: &[String]) -> String {
        let has_ports = self.has_ports();
        let dice = &mut *self.dice;
        match (dice.below(20), self.table) {
            (0..=5, _) if !later_chains.is_empty() => {
                format!("{} {}", dice.pick(&["-j", "-j", "-g"]), dice.pick(later_chains))
            }
            (6 | 7, _) => "-j ACCEPT".into(),
            (8, _) => "-j RETURN".into(),
            (9, _) => dice.pick(&["", "-j NFLOG --nflog-group 5 --nflog-prefix \"DPI|default\""]).into(),
            (10, _) => {
                let mask = dice.mask();
                let set = format!("--set-xmark {:#x}/{mask:#x}", dice.mark());
                let copy = |verb| format!("--{verb}-mark --nfmask {mask:#x} --ctmask 0x4003");
                format!("-j CONNMARK {}", dice.pick(&[set, copy("save"), copy("restore")]))
            }
            (11..=15, "nat") => translation(dice, self.hook, has_ports),
            (11, _) if dice.drops() => "-j DROP".into(),
            (12, "raw") => dice.pick(&["-j NOTRACK", "-j CT --notrack"]).into(),
            (12, "mangle") => match dice.below(3) {
                0 => format!("-j {} {}", dice.by_version("TTL --ttl-set", "HL --hl-set"), dice.ttl()),
                1 => format!("-j DSCP --set-dscp {}", dice.dscp()),
                _ => format!("-j TOS --set-tos {:#x}/0xfc", dice.dscp() << 2),
            },
            (12, "filter") if self.proto == "tcp" => "-j REJECT --reject-with tcp-reset".into(),
            (12 | 13, "filter") if dice.drops() => dice.pick(&["-j DROP", "-j REJECT"]).into(),
            _ => format!(
                "-j MARK --{} {:#x}/{:#x}",
                dice.pick(&["set-mark", "set-xmark"]),
                dice.mark(),
                dice.mask()
            ),
        }
    }
}

fn entry_option(dice: &mut Dice) -> String {
    let end = dice.pick(&["origsrc", "origdst", "replsrc", "repldst"]);
    match dice.below(4) {
        0 => format!("--ct{end} {}", dice.prefix()),
        1 => format!("--ct{end}port {}", dice.port_range(':')),
        2 => format!("--ctproto {}", dice.pick(&["tcp", "udp"])),
        _ => format!("--ctstatus {}", dice.pick(&["CONFIRMED", "SEEN_REPLY", "EXPECTED"])),
    }
}

fn translation(dice: &mut Dice, hook: &str, has_ports: bool) -> String {
    let ports =
        if has_ports && dice.one_in(2) { format!(" --to-ports {}", dice.port()) } else { String::new() };
    let (anywhere, foreign) = (dice.address(), dice.foreign());
    match (hook, dice.below(4)) {
        ("PREROUTING" | "OUTPUT", 0) => format!("-j REDIRECT{ports}"),
        ("PREROUTING" | "OUTPUT", _) => {
            format!("-j DNAT --to-destination {}", dice.translation(anywhere, has_ports))
        }
        ("POSTROUTING", 0 | 1) => {
            format!("-j MASQUERADE{ports}{}", if dice.fickle { dice.maybe(" --random-fully") } else { "" })
        }
        ("POSTROUTING", 2) => format!("-j NETMAP --to {}", dice.network()),
        _ => format!("-j SNAT --to-source {}", dice.translation(foreign, has_ports)),
    }
}
