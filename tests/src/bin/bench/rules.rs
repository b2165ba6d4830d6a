//! `podpath explain` on 100,000 rules, in the shape that kube-proxy gives them and as one long nftables chain.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use podpath_lab::Scratch;

use crate::report::run;
use crate::table::{Sample, Table};

const RULES: u32 = 100_000;
const RUNS: usize = 9;
/// No rule before the last takes it, so it meets every rule of the long chain.
const PACKET: &str = "--from 192.0.2.1:40112 --to 10.43.255.254:443 --in eth0 --out eth1";

pub fn measure(table: &mut Table) -> Result<()> {
    compare("iptables rules of kube-proxy", services, table)?;
    compare("nftables rules in one chain", one_chain, table)
}

fn compare(what: &str, dump: fn(u32) -> Result<String>, table: &mut Table) -> Result<()> {
    let scratch = Scratch::new()?;
    let question = |rules: u32| -> Result<Vec<String>> {
        let file = scratch.path().join(rules.to_string());
        std::fs::write(&file, dump(rules)?)?;
        Ok(PACKET
            .split(' ')
            .map(String::from)
            .chain(["--ruleset".into(), file.display().to_string()])
            .collect())
    };
    let (tenth, whole) = (question(RULES / 10)?, question(RULES)?);
    let (mut small, mut large, mut peak) = (Sample::default(), Sample::default(), 0.0_f64);
    for _ in 0..RUNS {
        small.0.push(run("explain", &tenth)?.0);
        let (seconds, mib) = run("explain", &whole)?;
        large.0.push(seconds);
        peak = peak.max(mib);
    }
    table.goal(
        &format!("`explain` on 100,000 {what}"),
        format_args!("{}, {peak:.0} MiB", large.show(2, " s")),
        "under 1 s and 200 MiB",
        large.median() < 1.0 && peak < 200.0,
    );
    let ratio = large.against(&small, |large, small| large / small);
    table.goal(
        "… against a tenth of that",
        ratio.show(1, " times"),
        "at most 12 times",
        ratio.median() <= 12.0,
    );
    Ok(())
}

fn address(range: [u8; 4], number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(u32::from_be_bytes(range) + number)
}

/// Services of three backends, at ten rules each. The packet is for the last, and FORWARD's policy drops it.
fn services(rules: u32) -> Result<String> {
    let (mut chains, mut lines) = (String::new(), String::new());
    let count = rules / 10;
    for service in 1..=count {
        let (chain, name) = (format!("KUBE-SVC-{service:016}"), format!("namespace-{service}/service:https"));
        let to = address([10, 43, 0, 0], if service == count { 0xfffe } else { service });
        writeln!(chains, ":{chain} - [0:0]")?;
        writeln!(
            lines,
            "[0:0] -A KUBE-SERVICES -d {to}/32 -p tcp -m comment --comment \"{name} cluster IP\" -m tcp --dport 443 -j {chain}"
        )?;
        for (number, chance) in (service * 3..).zip([Some("0.33333333349"), Some("0.50000000000"), None]) {
            let (backend, pod) = (format!("KUBE-SEP-{number:016}"), address([10, 64, 0, 0], number));
            let chance = chance
                .map(|chance| format!(" -m statistic --mode random --probability {chance}"))
                .unwrap_or_default();
            writeln!(chains, ":{backend} - [0:0]")?;
            writeln!(
                lines,
                "[0:0] -A {chain} -m comment --comment \"{name} -> {pod}:8443\"{chance} -j {backend}"
            )?;
            writeln!(
                lines,
                "[0:0] -A {backend} -s {pod}/32 -m comment --comment \"{name}\" -j KUBE-MARK-MASQ"
            )?;
            writeln!(
                lines,
                "[0:0] -A {backend} -p tcp -m comment --comment \"{name}\" -m tcp -j DNAT --to-destination {pod}:8443"
            )?;
        }
    }
    Ok(format!(
        "*filter\n:FORWARD DROP [0:0]\nCOMMIT\n*nat\n:PREROUTING ACCEPT [0:0]\n:KUBE-MARK-MASQ - [0:0]\n{chains}\
         [0:0] -A PREROUTING -j KUBE-SERVICES\n{lines}COMMIT\n"
    ))
}

fn one_chain(rules: u32) -> Result<String> {
    let mut text = String::from(
        "table inet wall {\n\tchain forward {\n\t\ttype filter hook forward priority filter; policy drop;\n",
    );
    for number in 0..rules {
        let to = address([10, 64, 0, 0], number);
        writeln!(
            text,
            "\t\tiifname \"eth0\" tcp dport {{ 80, 443 }} ip daddr {to} counter packets 0 bytes 0 accept comment \"rule {number}\""
        )?;
    }
    Ok(text + "\t}\n}\n")
}
