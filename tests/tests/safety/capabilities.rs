//! The least capabilities that work, as docs/security.md lists them.

use anyhow::Result;
use podpath_lab::{Finished, Seen};
use podpath_tests::pair::{OPEN, Pair, assert_refused, verdict};
use podpath_tests::surroundings::{RULE_TOOLS, Surroundings};

use crate::trace_b;

const LEAST: [&str; 3] = ["bpf", "perfmon", "net_admin"];
/// With these, a trace sees all that root's would.
const ALL: [&str; 5] = ["net_admin", "net_raw", "sys_admin", "sys_chroot", "sys_ptrace"];

fn without<'a>(all: &[&'a str], missing: &str) -> Vec<&'a str> {
    all.iter().copied().filter(|&name| name != missing).collect()
}

fn refused_call(surroundings: &Surroundings, pair: &Pair) -> Result<(Finished, u16)> {
    let trace = trace_b(&surroundings.podpath(), pair, &[])?;
    let sport = pair.call(OPEN, Seen::Refused)?;
    Ok((trace.stop()?.with_verdicts()?, sport))
}

#[test]
fn three_capabilities_trace_and_a_fourth_names_the_rule() -> Result<()> {
    let pair = Pair::up()?;
    pair.lab.at("b")?.run(&format!("iptables-nft -I FORWARD -p tcp --dport {OPEN} -j REJECT"))?;
    let (run, sport) = refused_call(&Surroundings::host().capabilities(&LEAST), &pair)?;
    assert_eq!(verdict(&run.json()?, sport)?["cause"], "firewall", "{run:?}");
    let four = [&LEAST[..], &["net_raw"]].concat();
    let (run, sport) = refused_call(&Surroundings::host().capabilities(&four), &pair)?;
    assert_eq!(verdict(&run.json()?, sport)?["rule"]["chain"], "FORWARD", "{run:?}");

    for missing in LEAST {
        let podpath = Surroundings::host().capabilities(&without(&LEAST, missing)).podpath();
        let run = podpath.run(Some(pair.lab.at("b")?), &["trace", "--duration", "1s"])?;
        assert_refused(&run, &[&format!("lacks CAP_{}.", missing.to_uppercase())]);
    }
    Ok(())
}

/// The hardest case: a legacy rule inside a pod, and the only iptables in kube-proxy's container.
#[test]
fn five_capabilities_see_everything_and_each_one_that_lacks_is_warned_of() -> Result<()> {
    let pair = Pair::up()?;
    pair.lab.at("web")?.run(&format!("iptables-legacy -A INPUT -p tcp --dport {OPEN} -j REJECT"))?;
    let _proxy =
        Surroundings::container().programs(&RULE_TOOLS).resident(pair.lab.at("b")?, "kube-proxy", &[])?;
    let (run, sport) = refused_call(&Surroundings::container().capabilities(&ALL), &pair)?;
    assert_eq!(verdict(&run.json()?, sport)?["rule"]["backend"], "iptables-legacy", "{run:?}");

    for missing in without(&ALL, "net_admin") {
        let kept = [without(&ALL, missing), LEAST.into()].concat();
        let (run, sport) = refused_call(&Surroundings::container().capabilities(&kept), &pair)?;
        let report = run.json()?;
        let verdict = verdict(&report, sport)?;
        assert!(verdict["rule"].is_null() && verdict["outcome"] == "refused", "{missing}: {verdict:#}");
        let name = format!("CAP_{}", missing.to_uppercase());
        assert!(run.stderr.contains(&name) || run.stdout.contains(&name), "nothing names {name}: {run:?}");
    }
    Ok(())
}
