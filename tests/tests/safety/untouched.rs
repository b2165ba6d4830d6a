//! Looking changes nothing, and nothing is left.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use podpath_lab::{Backend, Cluster, Netns, Proxy, Seen, Tools, Wiring, patience};
use podpath_tests::pair::{CLOSED, OPEN, Pair, plain, records};

use crate::trace_b;

/// All that is configured in a namespace, without what traffic alone moves.
fn configuration(netns: &Netns) -> Result<String> {
    let tables = ["ip_tables_names", "ip6_tables_names", "arp_tables_names"];
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    let legacy = netns.enter(|| Ok(tables.map(read)))?;
    let mut text = format!("{legacy:?}\n");
    text += &netns.run(
        "ip -details link\nip address\nip route show table all\nip -6 route show table all\nip rule\nip -6 rule
         ip neighbour show nud permanent\ntc qdisc\nnft --stateless list ruleset\nipset save",
    )?;
    // Asking for a legacy table that is absent would create it.
    for (program, tables) in ["iptables-legacy", "ip6tables-legacy"].iter().zip(&legacy) {
        for table in tables.lines() {
            text += &netns.run(&format!("{program} -t {table} -S"))?;
        }
    }
    let sysctls = netns.command("grep").args(["-rs", "", "/proc/sys/net"]).output()?.stdout;
    let sysctls = String::from_utf8_lossy(&sysctls);
    assert!(sysctls.contains("ip_forward:"));
    text.extend(sysctls.split_inclusive('\n').filter(|line| !line.contains("nf_conntrack_count")));
    Ok(text)
}

#[test]
fn rules_links_routes_and_sysctls_are_the_same_during_and_after() -> Result<()> {
    for (backend, proxy) in [
        (Backend::Legacy, Proxy::Iptables),
        (Backend::Nft, Proxy::Iptables),
        (Backend::Nftables, Proxy::Nftables),
    ] {
        let pair = Pair::of(Cluster { backend, proxy, ..Pair::cluster(Wiring::CALICO) })?;
        let (b, web) = (pair.lab.at("b")?, pair.lab.at("web")?);
        let state = || Ok::<_, anyhow::Error>(configuration(b)? + &configuration(web)?);
        let before = state()?;
        let assert_same = |when: &str| -> Result<()> {
            let now = state()?;
            let change = before.lines().zip(now.lines()).find(|(before, now)| before != now);
            assert!(now == before, "{backend:?}, {when}: {change:?}");
            Ok(())
        };
        let trace = trace_b(&plain(), &pair, &["--hooks", "-w", &pair.file("b.podpath")])?;
        pair.call(OPEN, Seen::Answered)?;
        pair.call(CLOSED, Seen::Refused)?;
        assert_same("during the trace")?;
        trace.stop()?.with_verdicts()?;
        plain().run(Some(b), &["doctor"])?.with_verdicts()?;
        assert_same("after trace and doctor")?;
    }
    Ok(())
}

#[test]
fn a_node_without_rules_gets_no_table() -> Result<()> {
    let node = Netns::new(&Tools::default())?;
    let before = configuration(&node)?;
    plain().trace(&node, &["--port", "80"])?.stop()?.with_verdicts()?;
    plain().run(Some(&node), &["doctor"])?.with_verdicts()?;
    assert!(configuration(&node)? == before, "{}", configuration(&node)?);
    Ok(())
}

/// The kind and id of each BPF program, map and link that a process holds.
fn bpf_objects(pid: u32) -> Result<BTreeSet<(&'static str, String)>> {
    let mut objects = BTreeSet::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        let info = fs::read_to_string(entry?.path()).unwrap_or_default();
        for kind in ["prog", "map", "link"] {
            let ids = info.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix("_id:"));
            objects.extend(ids.map(|id| (kind, id.trim().to_owned())));
        }
    }
    Ok(objects)
}

#[test]
fn after_kill_9_no_bpf_object_is_left_and_the_file_opens_with_a_warning() -> Result<()> {
    let Ok(bpftool) = Tools::default().command("bpftool") else {
        podpath_tests::skip("bpftool");
        return Ok(());
    };
    let exists = |(kind, id): &(&str, String)| {
        Command::new(bpftool.get_program())
            .args([kind, "show", "id", id])
            .output()
            .is_ok_and(|run| run.status.success())
    };
    let pair = Pair::up()?;
    let file = pair.file("b.podpath");
    let mounts = || fs::read_to_string("/proc/self/mountinfo").map(|all| all.matches(" bpf ").count());
    let mounts_before = mounts()?;
    let mut trace = trace_b(&plain(), &pair, &["--hooks", "-w", &file])?;
    let objects = bpf_objects(trace.id())?;
    assert!(objects.iter().filter(|(kind, _)| *kind == "prog").count() >= 3, "{objects:?}");
    assert!(objects.iter().all(exists), "{objects:?}");

    let sport = pair.call(CLOSED, Seen::Refused)?;
    let is_written = || {
        records(&file).is_ok_and(|all| all.iter().filter(|record| record["record"] == "event").count() >= 8)
    };
    eventually("the events are written", is_written);
    trace.signal(Signal::SIGKILL)?;
    trace.wait()?;
    // The kernel frees them after a grace period.
    eventually("the BPF objects are gone", || !objects.iter().any(exists));
    assert_eq!(mounts()?, mounts_before);

    let report = plain().run(None, &["report", &file, "-o", "json"])?;
    assert!(report.stderr.contains("warning") && report.stderr.contains("cut short"), "{report:?}");
    assert_eq!(podpath_tests::pair::verdict(&report.json()?, sport)?["cause"], "no_listener");
    Ok(())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience();
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
