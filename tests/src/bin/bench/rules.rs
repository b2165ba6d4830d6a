//! `podpath explain` on 100,000 rules, in the shape that kube-proxy gives them and as one long nftables chain.

use std::fmt::Write;

use anyhow::Result;
use podpath_lab::Scratch;

use crate::big_rules::{address, iptables_services};
use crate::report::run;
use crate::table::{Sample, Table};

const RULES: u32 = 100_000;
const RUNS: usize = 9;
/// No rule takes it, so it meets every rule of the long chain.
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

/// The packet meets every Service's first rule, and FORWARD's policy drops it.
fn services(rules: u32) -> Result<String> {
    Ok(format!(
        "*filter\n:FORWARD DROP [0:0]\nCOMMIT\n*nat\n:PREROUTING ACCEPT [0:0]\n:KUBE-MARK-MASQ - [0:0]\n\
         :KUBE-SERVICES - [0:0]\n{}[0:0] -A PREROUTING -j KUBE-SERVICES\nCOMMIT\n",
        iptables_services(0..rules / 10)?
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
