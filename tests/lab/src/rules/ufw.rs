//! ufw's iptables chains as it sets them up for IPv4, and its `allow` command.

use anyhow::{Context, Result, bail};

use crate::{Backend, Family, Netns};

const LOG: &str = "-m limit --limit 3/min --limit-burst 10 -j LOG --log-prefix \"[UFW BLOCK] \"";

/// `ufw enable` with the default policies, after `ufw allow` for `ports` such as `8472/udp`.
pub fn enable(netns: &Netns, backend: Backend, ports: &[&str]) -> Result<()> {
    let mut chains = String::from("*filter\n:INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n");
    let mut rules = String::new();
    for hook in ["input", "forward"] {
        chains += &format!(":ufw-user-{hook} - [0:0]\n");
        for stage in ["before-logging", "before", "after", "after-logging", "reject", "track"] {
            chains += &format!(":ufw-{stage}-{hook} - [0:0]\n");
            rules += &format!("-A {} -j ufw-{stage}-{hook}\n", hook.to_uppercase());
        }
        let own = ["-i lo -j ACCEPT", "-m conntrack --ctstate INVALID -j DROP"];
        let shared =
            ["-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", "-p icmp --icmp-type 8 -j ACCEPT"];
        let before = own.iter().filter(|_| hook == "input").chain(&shared);
        rules.extend(before.map(|rule| format!("-A ufw-before-{hook} {rule}\n")));
        rules += &format!("-A ufw-before-{hook} -j ufw-user-{hook}\n-A ufw-after-logging-{hook} {LOG}\n");
    }
    for (port, protocol) in ports.iter().filter_map(|port| port.split_once('/')) {
        rules += &format!("-A ufw-user-input -p {protocol} --dport {port} -j ACCEPT\n");
    }
    let restore = format!("{}-restore", backend.iptables(Family::V4));
    netns.feed(&restore, &["--noflush", "--wait"], &(chains + &rules + "COMMIT\n")).map(drop)
}

/// Writes the rule for `ufw [route] [prepend] allow proto P from ADDRESS [port N] to ADDRESS [port N]`.
pub(crate) fn command(netns: &Netns, backend: Backend, arguments: &[String]) -> Result<()> {
    let (mut place, mut chain, mut port) = ("-A", "ufw-user-input", "--dport");
    let (mut matches, mut words) = (Vec::new(), arguments.iter().map(String::as_str));
    while let Some(word) = words.next() {
        let mut value = || words.next().with_context(|| format!("ufw's {word} needs a value"));
        match word {
            "allow" | "in" => {}
            "route" => chain = "ufw-user-forward",
            "prepend" => place = "-I",
            "proto" => matches.extend(["-p", value()?]),
            "port" => matches.extend([port, value()?]),
            "from" | "to" => {
                let address = Some(value()?).filter(|&address| address != "any").unwrap_or("0.0.0.0/0");
                matches.extend([if word == "from" { "-s" } else { "-d" }, address]);
                port = if word == "from" { "--sport" } else { "--dport" };
            }
            _ => bail!("the lab's ufw does not know `{word}`"),
        }
    }
    let rule = [&["-w", place, chain], &matches[..], &["-j", "ACCEPT"]].concat();
    netns.feed(&backend.iptables(Family::V4), &rule, "").map(drop)
}
