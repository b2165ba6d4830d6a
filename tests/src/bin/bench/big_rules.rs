//! The rules of a large cluster's node: kube-proxy's for many Services, and a set with many members.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use podpath_lab::{Backend, Netns};

pub const SERVICE_PORT: u16 = 443;
/// The Services' backends are in here, and do not exist.
pub const BACKENDS: &str = "10.64.0.0/12";
const RULES_FOR_EACH: u32 = 10;

pub fn address(range: [u8; 4], number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(u32::from_be_bytes(range) + number)
}

pub fn service_address(service: u32) -> Ipv4Addr {
    address([10, 43, 0, 0], service + 1)
}

/// As kube-proxy's are, a chain's name is a hash, which neither sorts nor compresses well.
fn hashed(number: u32) -> String {
    let mixed = (u64::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!("{:016X}", (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9))
}

fn backends(service: u32) -> impl Iterator<Item = (String, Ipv4Addr, Option<&'static str>)> {
    let chances = [Some("0.33333333349"), Some("0.50000000000"), None];
    (service * 3..)
        .zip(chances)
        .map(|(number, chance)| (hashed(number), address([10, 64, 0, 0], number), chance))
}

/// The chains' lines and the rules' lines of these Services, for the nat table.
pub fn iptables_services(services: impl Iterator<Item = u32>) -> Result<String> {
    let (mut chains, mut rules) = (String::new(), String::new());
    for service in services {
        let (chain, name) =
            (format!("KUBE-SVC-{}", hashed(service)), format!("namespace-{service}/service:https"));
        let to = service_address(service);
        writeln!(chains, ":{chain} - [0:0]")?;
        writeln!(
            rules,
            "[0:0] -A KUBE-SERVICES -d {to}/32 -p tcp -m comment --comment \"{name} cluster IP\" -m tcp --dport {SERVICE_PORT} -j {chain}"
        )?;
        for (hash, pod, chance) in backends(service) {
            let backend = format!("KUBE-SEP-{hash}");
            let chance = chance
                .map(|it| format!(" -m statistic --mode random --probability {it}"))
                .unwrap_or_default();
            writeln!(chains, ":{backend} - [0:0]")?;
            writeln!(
                rules,
                "[0:0] -A {chain} -m comment --comment \"{name} -> {pod}:8443\"{chance} -j {backend}\n\
                 [0:0] -A {backend} -s {pod}/32 -m comment --comment \"{name}\" -j KUBE-MARK-MASQ\n\
                 [0:0] -A {backend} -p tcp -m comment --comment \"{name}\" -m tcp -j DNAT --to-destination {pod}:8443"
            )?;
        }
    }
    Ok(chains + &rules)
}

fn nft_services(services: impl Iterator<Item = u32>) -> Result<String> {
    let (mut text, mut elements) = ("table ip kube-proxy {\n".to_owned(), Vec::new());
    for service in services {
        let (name, to) = (format!("namespace-{service}/service/tcp/https"), service_address(service));
        let chain = format!("service-{:.8}-{name}", hashed(service));
        let mut choices = String::new();
        for (left, (hash, pod, _)) in (1..=3).rev().zip(backends(service)) {
            let backend = format!("endpoint-{hash:.8}-{name}__{pod}/8443");
            writeln!(
                text,
                "chain {backend} {{\nip saddr {pod} jump mark-for-masquerade\nmeta l4proto tcp dnat to {pod}:8443\n}}"
            )?;
            writeln!(choices, "numgen random mod {left} 0 goto {backend}")?;
        }
        writeln!(
            text,
            "chain {chain} {{\nip daddr {to} tcp dport {SERVICE_PORT} ip saddr != 10.42.0.0/16 jump mark-for-masquerade\n{choices}}}"
        )?;
        elements.push(format!("{to} . tcp . {SERVICE_PORT} : goto {chain}"));
    }
    Ok(format!("{text}}}\nadd element ip kube-proxy service-ips {{ {} }}\n", elements.join(", ")))
}

pub struct BigRules<'a> {
    node: &'a Netns,
    backend: Backend,
    pub services: u32,
}

impl<'a> BigRules<'a> {
    /// Beside the Services and the set, there is a rule that drops TCP to each of these ports.
    pub fn load(node: &'a Netns, backend: Backend, rules: u32, closed: &[u16]) -> Result<Self> {
        let mut loaded = Self { node, backend, services: 0 };
        let members = (0..rules).map(|number| address([100, 64, 0, 0], number * 7).to_string());
        if backend == Backend::Nftables {
            let drops: String =
                closed.iter().map(|port| format!("tcp dport {port} counter drop\n")).collect();
            loaded.commit(&format!(
                "table ip kube-proxy {{\nchain mark-for-masquerade {{\nmeta mark set meta mark | 0x4000\n}}\n\
                 map service-ips {{\ntype ipv4_addr . inet_proto . inet_service : verdict\n}}\n\
                 chain nat-output {{\ntype nat hook output priority -100\nip daddr . meta l4proto . th dport vmap @service-ips\n}}\n\
                 chain nat-prerouting {{\ntype nat hook prerouting priority dstnat\n\
                 ip daddr . meta l4proto . th dport vmap @service-ips\n}}\n}}\n\
                 table ip wall {{\nset banned {{\ntype ipv4_addr\nelements = {{ {} }}\n}}\n\
                 chain forward {{\ntype filter hook forward priority -1\nip saddr @banned counter drop\n{drops}}}\n}}\n",
                members.collect::<Vec<_>>().join(", ")
            ))?;
        } else {
            let members: String = members.map(|member| format!("add banned {member}\n")).collect();
            node.feed("ipset", &["restore"], &format!("create banned hash:ip maxelem 1048576\n{members}"))?;
            let drops: String =
                closed.iter().map(|port| format!("-I FORWARD -p tcp --dport {port} -j DROP\n")).collect();
            loaded.commit(&format!(
                "*filter\n{drops}-I FORWARD -m set --match-set banned src -j DROP\nCOMMIT\n\
                 *nat\n:KUBE-SERVICES -\n:KUBE-MARK-MASQ -\n-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000\n\
                 -I PREROUTING -j KUBE-SERVICES\n-I OUTPUT -j KUBE-SERVICES\nCOMMIT\n"
            ))?;
        }
        loaded.add_many_services(rules / RULES_FOR_EACH).map(|()| loaded)
    }

    /// With `--noflush`, iptables-nft takes minutes for what it loads in seconds as a whole table.
    fn add_many_services(&mut self, count: u32) -> Result<()> {
        if self.backend != Backend::Nft {
            return self.add_services(count);
        }
        let table = self.node.run("iptables-nft-save -t nat")?;
        let table = table.replace("COMMIT\n", &(iptables_services(0..count)? + "COMMIT\n"));
        self.services = count;
        self.node.feed("iptables-nft-restore", &[""; 0], &table).map(drop)
    }

    /// In one commit.
    pub fn add_services(&mut self, count: u32) -> Result<()> {
        let services = self.services..self.services + count;
        self.services = services.end;
        match self.backend {
            Backend::Nftables => self.commit(&nft_services(services)?),
            _ => self.commit(&format!("*nat\n{}COMMIT\n", iptables_services(services)?)),
        }
    }

    fn commit(&self, text: &str) -> Result<()> {
        match self.backend {
            Backend::Legacy => self.node.feed("iptables-legacy-restore", &["--noflush", "--wait"], text),
            Backend::Nft => self.node.feed("iptables-nft-restore", &["--noflush"], text),
            Backend::Nftables => self.node.feed("nft", &["-f", "-"], text),
        }
        .map(drop)
    }

    /// A commit that costs next to nothing. Legacy iptables has none.
    pub fn touch(&self) -> Result<()> {
        self.node.feed("nft", &["-f", "-"], "add table ip scratch\ndelete table ip scratch\n").map(drop)
    }
}
