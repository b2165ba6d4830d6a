//! A trace that waits for a fault: `--failures-only`, `--ring`, `--stop-on-fault`, and causes that are long gone.

use anyhow::{Context, Result};
use jiff::Timestamp;
use podpath_lab::wiring::veth_name;
use podpath_lab::{Client, Pod, Seen, Serve};
use podpath_tests::load::{ShortCalls, paced};
use podpath_tests::pair::{CLOSED, OPEN, Pair, list, records, verdict};

use crate::*;

/// The node's full snapshots that are in the recording by now.
fn full_snapshots(pair: &Pair) -> Result<Vec<Value>> {
    let is_full = |record: &Value| record["host_device"].is_null() && record["firewall"].is_object();
    Ok(records(file(pair))?.into_iter().filter(is_full).collect())
}

/// Drops one connection by a rule that is then deleted, and gives that connection's port.
fn passing_rule(pair: &Pair) -> Result<u16> {
    firewall(pair, "-I")?;
    let port = pair.call(BLOCKED, Seen::Timeout)?;
    let has_rule = |snapshot: &Value| snapshot["firewall"].to_string().contains(RULE);
    wait_for("a snapshot with the rule", || Ok(full_snapshots(pair)?.iter().any(has_rule)))?;
    firewall(pair, "-D").map(|()| port)
}

/// Does to a trace what an hour on a node does: so many new snapshots that it gives up the old ones.
fn let_time_pass(pair: &Pair) -> Result<()> {
    for number in 0..12 {
        pair.lab.at("b")?.ip(&format!("route add blackhole 192.0.2.{number}\n"))?;
        pair.call(CLOSED + 100 + number, Seen::Refused)?;
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

fn flow(report: &Value, port: u16) -> Result<&Value> {
    list(&report["flows"]).iter().find(|flow| flow["sport"] == port).context("the flow is not reported")
}

#[test]
fn failures_only_records_and_lists_no_delivered_flow() -> Result<()> {
    let pair = Pair::up()?;
    let trace = trace_b(&pair, &["--failures-only", "-o", "json"])?;
    pair.call(OPEN, Seen::Answered)?;
    let port = passing_rule(&pair)?;
    pair.call(OPEN, Seen::Answered)?;
    let run = trace.stop()?;
    assert_exit(&run, 1);
    for report in [run.json()?, report(&[file(&pair)])?] {
        assert_eq!(outcomes(&report), ["dropped"]);
        assert_names_the_rule(verdict(&report, port)?);
    }
    let is_other = |record: &Value| record["record"] == "event" && record["packet"]["tuple"]["sport"] != port;
    assert!(!records(file(&pair))?.iter().any(is_other));
    Ok(())
}

#[test]
fn failures_only_keeps_a_query_that_gets_no_answer_but_no_datagram_that_needs_none() -> Result<()> {
    let pair = Pair::up()?;
    let (lab, client) = (&pair.lab, pair.lab.ip("client")?);
    let _servers = (
        lab.serve("web", Serve::Dns, 53)?,
        lab.serve("client", Serve::Sink, 53)?,
        lab.serve("client", Serve::Sink, 514)?,
    );
    let trace = trace_b(&pair, &["--failures-only", "-o", "json"])?;
    Client::dns((lab.ip("web")?, 53)).run(lab.at("client")?)?;
    Client::one_way((client, 514)).run(lab.at("web")?)?;
    let unanswered = Client::dns((client, 53)).awaiting(Seen::Timeout).run(lab.at("web")?)?.from.port();
    for report in [trace.stop()?.json()?, report(&[file(&pair)])?] {
        assert_eq!(outcomes(&report), ["unknown"], "{report:#}");
        flow(&report, unanswered)?;
    }
    Ok(())
}

#[test]
fn what_failures_only_left_out_is_not_taken_for_lost() -> Result<()> {
    let pair = Pair::up()?;
    let client_node = pair.lab.record(&plain(), &["a"], &[""; 0])?;
    let server_node = trace_b(&pair, &["--failures-only"])?;
    pair.call(OPEN, Seen::Answered)?;
    assert_exit(&server_node.stop()?, 0);
    assert_eq!(outcomes(&report(&[client_node.stop()?, vec![file(&pair)]].concat())?), ["delivered"]);
    Ok(())
}

#[test]
fn stop_on_fault_outlasts_delivered_flows_and_ends_at_the_first_that_fails() -> Result<()> {
    let pair = Pair::up()?;
    let trace = trace_b(&pair, &["--stop-on-fault"])?;
    pair.call(OPEN, Seen::Answered)?;
    wait_for("a delivered flow", || Ok(trace.stdout()?.contains("delivered")))?;
    firewall(&pair, "-I")?;
    let port = pair.call(BLOCKED, Seen::Timeout)?;
    assert_exit(&trace.wait()?, 1);
    assert_names_the_rule(verdict(&report(&[file(&pair)])?, port)?);
    assert_eq!(records(file(&pair))?.last().context("no record")?["why"], "--stop-on-fault");
    Ok(())
}

const MAX_SIZE: u64 = 300_000;

/// Makes short connections from one port after another, until there is enough.
fn fill(pair: &Pair, mut is_enough: impl FnMut() -> Result<bool>) -> Result<()> {
    let calls = ShortCalls::new(pair.lab.at("web")?, (pair.lab.ip("web")?, 7000).into())?;
    let mut ports = 10_000..30_000;
    wait_for("the recording to fill", || {
        pair.lab
            .at("client")?
            .enter(|| paced(50, 1000, |_| calls.call(ports.next().context("no port is left")?)))?;
        assert!(file(pair).metadata()?.len() <= MAX_SIZE);
        is_enough()
    })
}

#[test]
fn max_size_ends_the_trace_with_a_whole_file() -> Result<()> {
    let pair = Pair::up()?;
    let trace = trace_b(&pair, &["--max-size", &MAX_SIZE.to_string()])?;
    fill(&pair, || Ok(trace.stdout()?.contains("Recorded on b")))?;
    let run = trace.wait()?;
    assert!(run.stderr.contains("ended at --max-size"), "{}", run.stderr);
    assert!(file(&pair).metadata()?.len() <= MAX_SIZE);
    let report = report(&[file(&pair)])?;
    assert!(report.get("warnings").is_none(), "{}", report["warnings"]);
    assert!(outcomes(&report).iter().all(|&outcome| outcome == "delivered" || outcome == "unknown"));
    Ok(())
}

#[test]
fn ring_keeps_the_newest_part_within_max_size() -> Result<()> {
    let pair = Pair::up()?;
    let trace = trace_b(&pair, &["--ring", "--max-size", &MAX_SIZE.to_string()])?;
    let early = pair.call(CLOSED, Seen::Refused)?;
    let (mut length, mut cuts) = (0, 0);
    fill(&pair, || {
        let now = file(&pair).metadata()?.len();
        cuts += u32::from(now < std::mem::replace(&mut length, now));
        Ok(cuts >= 2)
    })?;
    firewall(&pair, "-I")?;
    let late = pair.call(BLOCKED, Seen::Timeout)?;
    assert_exit(&trace.stop()?, 1);

    assert!((MAX_SIZE / 2..=MAX_SIZE).contains(&file(&pair).metadata()?.len()));
    let report = report(&[file(&pair)])?;
    assert!(flow(&report, early).is_err());
    assert_names_the_rule(verdict(&report, late)?);
    let failed = outcomes(&report).into_iter().filter(|outcome| !["delivered", "unknown"].contains(outcome));
    assert_eq!(failed.count(), 1);
    Ok(())
}

#[test]
fn a_rule_and_a_pod_that_are_long_gone_are_named_with_the_time() -> Result<()> {
    let mut pair = Pair::up()?;
    let trace = trace_b(&pair, &["--failures-only", "-o", "json"])?;
    let began = Timestamp::now();
    let by_rule = passing_rule(&pair)?;

    pair.lab.add_pod(Pod::new("jobs/brief", "b"))?;
    pair.lab.sync()?;
    let (brief, objects) = (pair.lab.ip("brief")?, pair.lab.write_objects()?);
    let veth = veth_name(&pair.lab.cluster, pair.lab.cluster.find_pod("brief")?);
    let has_pod = |full: bool| {
        let is_its = |record: &Value| record["addresses"].to_string().contains(&format!("{brief}/"));
        Ok(records(file(&pair))?
            .iter()
            .any(|record| is_its(record) && (!full || record["firewall"].is_object())))
    };
    wait_for("the pod to be found", || has_pod(false))?;
    pair.lab.at("brief")?.run("iptables-nft -A INPUT -p tcp -j DROP")?;
    let in_pod = Client::tcp((brief, OPEN)).awaiting(Seen::Timeout).run(pair.lab.at("client")?)?.from.port();
    wait_for("the pod's rules to be read", || has_pod(true))?;
    let ended = Timestamp::now();

    // Another pod takes over its address.
    pair.lab.remove_pod("brief")?;
    pair.lab.add_pod(Pod::new("jobs/next", "b"))?;
    pair.lab.sync()?;
    assert_eq!(pair.lab.ip("next")?, brief);
    let_time_pass(&pair)?;

    let live = trace.stop()?.json()?;
    let later = plain().report(&[file(&pair)], Some(&objects), &["-o", "json"])?.json()?;
    for report in [&live, &later] {
        assert_names_the_rule(verdict(report, by_rule)?);
        assert_eq!(verdict(report, in_pod)?["rule"]["text"], "-A INPUT -p tcp -j DROP", "{report:#}");
        assert!(list(&flow(report, in_pod)?["hops"]).iter().any(|hop| hop["device"] == veth), "{report:#}");
        for port in [by_rule, in_pod] {
            let time: Timestamp = flow(report, port)?["first_seen"].as_str().context("no time")?.parse()?;
            assert!((began..ended).contains(&time), "{time} is not between {began} and {ended}");
        }
    }
    assert_eq!(flow(&later, in_pod)?["server"]["pod"], "jobs/brief");
    Ok(())
}

#[test]
fn a_reused_ifindex_has_the_name_that_it_had_at_the_time() -> Result<()> {
    let pair = Pair::up()?;
    let node = pair.lab.at("b")?;
    let trace = trace_b(&pair, &["--to", "198.51.100.0/24"])?;
    let mut ports = Vec::new();
    for name in ["first", "second", "third"] {
        // A veth whose far end stays on the node leads to no pod, and nothing answers there.
        node.ip(&format!(
            "link add {name} index 77 up arp off type veth peer name far\nlink set far up\n\
             route add 198.51.100.0/24 dev {name}\n"
        ))?;
        node.settle()?;
        let is_known = |record: &Value| list(&record["links"]).iter().any(|link| link["name"] == name);
        wait_for("the device to be noticed", || Ok(records(file(&pair))?.iter().any(is_known)))?;
        let attempt = Client::tcp(([198, 51, 100, 1], OPEN)).awaiting(Seen::Timeout).run(node)?;
        ports.push((name, attempt.from.port()));
        node.ip(&format!("link delete {name}\n"))?;
    }
    trace.stop()?;
    let report = report(&[file(&pair)])?;
    for (name, port) in ports {
        assert_eq!(flow(&report, port)?["hops"][0]["device"], name, "{report:#}");
    }
    Ok(())
}
