//! firewalld's nftables table with its stock zones, and the few `firewall-cmd` options that open it. It lets `verify`
//! run on a node that has no firewalld. The tests run the real one.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;

use crate::Netns;

const REJECT: &str = "reject with icmpx admin-prohibited";

/// Starts the firewall with every interface in the zone `public`, which allows SSH and `ports` such as `4789/udp`.
pub fn start(netns: &Netns, ports: &[&str]) -> Result<()> {
    let mut chains = String::new();
    for (hook, short) in [("input", "IN"), ("forward", "FWD")] {
        let base = format!("filter_{}", hook.to_uppercase());
        chains += &format!(
            "chain {base} {{
                type filter hook {hook} priority filter + 10; policy accept;
                ct state {{ established, related }} accept
                ct status dnat accept
                iifname \"lo\" accept
                ct state invalid drop
                jump {base}_ZONES
                {REJECT}
            }}
            chain {base}_ZONES {{\ngoto filter_{short}_public\n}}\n"
        );
        let icmp = if hook == "input" { "meta l4proto { icmp, ipv6-icmp } accept\n" } else { "" };
        for (zone, target) in [("public", format!("{icmp}{REJECT}")), ("trusted", "accept".into())] {
            let parts =
                ["pre", "log", "deny", "allow", "post"].map(|it| format!("filter_{short}_{zone}_{it}"));
            chains.extend(parts.iter().map(|part| format!("chain {part} {{\n}}\n")));
            let jumps = parts.map(|part| format!("jump {part}\n")).concat();
            chains += &format!("chain filter_{short}_{zone} {{\n{jumps}{target}\n}}\n");
        }
    }
    netns.feed("nft", &["-f", "-"], &format!("table inet firewalld {{\n{chains}}}\n"))?;
    command(
        netns,
        &["22/tcp"].iter().chain(ports).map(|port| format!("--add-port={port}")).collect::<Vec<_>>(),
    )
}

/// Writes the rules that `firewall-cmd` would for these arguments.
pub(crate) fn command(netns: &Netns, arguments: &[String]) -> Result<()> {
    let (mut zone, mut changes, mut words) = ("public", Vec::new(), arguments.iter());
    while let Some(word) = words.next() {
        let option = word.split_once('=').or_else(|| Some((word, words.next()?)));
        match option.with_context(|| format!("the lab's firewalld does not know {word}"))? {
            ("--zone", name) => zone = name,
            change => changes.push(change),
        }
    }
    let mut script = String::new();
    for (option, value) in changes {
        let allow = |rule| format!("add rule inet firewalld filter_IN_{zone}_allow {rule} accept\n");
        script += &match (option, value.split_once('/')) {
            ("--add-port", Some((port, protocol))) => allow(format!("{protocol} dport {port}")),
            ("--add-rich-rule", _) => allow(rich_rule(value)?),
            _ => bail!("the lab's firewalld does not know {option} {value}"),
        };
    }
    netns.feed("nft", &["-f", "-"], &script).map(drop)
}

fn source(text: &str) -> Result<String> {
    let network: IpNet = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from))?;
    Ok(format!("{} saddr {network}", if network.addr().is_ipv4() { "ip" } else { "ip6" }))
}

/// The matches of a rule such as `rule family=ipv4 source address=… port port=… protocol=tcp accept`.
fn rich_rule(rule: &str) -> Result<String> {
    let words = shlex::split(rule).unwrap_or_default();
    let value = |key: &str| words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    let is = |keyword: &str| words.iter().any(|word| word == keyword);
    match (value("address"), value("protocol"), value("port")) {
        (Some(address), Some(protocol), Some(port)) if is("source") && is("port") && is("accept") => {
            Ok(format!("{} {protocol} dport {port}", source(address)?))
        }
        _ => bail!("the lab's firewalld does not know the rich rule `{rule}`"),
    }
}
