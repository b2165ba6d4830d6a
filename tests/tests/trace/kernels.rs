//! Kernels that lack something. podpath is shown this kernel's BTF with a name changed.

use anyhow::{Context, Result, ensure};
use podpath_lab::Seen;
use podpath_tests::pair::{OPEN, Pair, records, verdict};
use podpath_tests::surroundings::Surroundings;

use crate::*;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

/// Traces a delivered and a dropped connection, and gives the warnings and the dropped one's verdict.
fn trace_without(pair: &Pair, names: &[&str]) -> Result<(String, Value)> {
    let mut btf = std::fs::read(VMLINUX)?;
    for name in names {
        let whole = format!("\0{name}\0");
        let at = btf.windows(whole.len()).rposition(|bytes| bytes == whole.as_bytes());
        btf[at.with_context(|| format!("this kernel's BTF has no {name}"))? + 1] = b'Z';
    }
    let edited = pair.file("vmlinux");
    std::fs::write(&edited, btf)?;
    let podpath = Surroundings::host()
        .after(&format!("cp {edited} /run/btf; mount -n --bind /run/btf {VMLINUX}"))
        .podpath();
    let recording = pair.lab.record(&podpath, &["b"], &["-o", "json"])?;
    let (delivered, dropped) = (pair.call(OPEN, Seen::Answered)?, pair.call(BLOCKED, Seen::Timeout)?);
    let run = recording.finish()?.1.remove(0);
    let report = run.json()?;
    ensure!(verdict(&report, delivered)?["outcome"] == "delivered", "without {names:?}: {report:#}");
    Ok((run.stderr, verdict(&report, dropped)?.clone()))
}

fn guarded() -> Result<Pair> {
    let pair = Pair::up()?;
    firewall(&pair, "-I").map(|()| pair)
}

#[test]
fn missing_fields_cost_detail_and_not_the_rule() -> Result<()> {
    let (warnings, verdict) = trace_without(&guarded()?, &["_nfct", "gso_size", "mark", "skb_iif"])?;
    for detail in ["conntrack entry", "offloaded segments", "a packet's mark", "came in by"] {
        assert!(warnings.contains(detail), "{warnings}");
    }
    assert_names_the_rule(&verdict);
    Ok(())
}

#[test]
fn without_the_drop_tracepoint_a_failed_flow_is_not_called_delivered() -> Result<()> {
    let (warnings, verdict) = trace_without(&guarded()?, &["btf_trace_kfree_skb"])?;
    assert!(warnings.contains("Drops are not seen"), "{warnings}");
    assert!(verdict["outcome"] == "unknown" || verdict["evidence"] == "inferred", "{verdict:#}");
    Ok(())
}

#[test]
fn without_the_transmit_tracepoint_a_drop_is_still_seen() -> Result<()> {
    let (warnings, verdict) = trace_without(&guarded()?, &["btf_trace_net_dev_queue"])?;
    assert!(warnings.contains("Packets that are sent are not seen"), "{warnings}");
    assert_names_the_rule(&verdict);
    Ok(())
}

#[test]
fn without_a_way_to_any_packet_the_trace_is_refused() -> Result<()> {
    let error = trace_without(&guarded()?, &["data_len"]).expect_err("a refusal").to_string();
    assert!(error.contains("exit status: 2") && error.contains("sk_buff"), "{error}");
    Ok(())
}

#[test]
fn hooks_are_hops_or_one_line_says_that_they_are_not() -> Result<()> {
    let pair = guarded()?;
    let trace = trace_b(&pair, &["--hooks", "-o", "json"])?;
    let port = pair.call(BLOCKED, Seen::Timeout)?;
    let run = trace.stop()?;
    let report = run.json()?;
    assert_names_the_rule(verdict(&report, port)?);
    let hops = list(&report["flows"][0]["hops"]);
    let is_observed = hops.iter().any(|hop| hop["event"] == "hook_drop" && hop["hook"] == "forward");
    let said = run.stderr.lines().filter(|line| line.contains("--hooks has no effect")).count();
    assert_eq!(records(file(&pair))?[0]["features"]["hooks"], is_observed);
    assert_eq!(said, usize::from(!is_observed), "{}", run.stderr);
    assert!(is_observed || !guest::is_guest(), "the guests' kernels allow it: {}", run.stderr);
    Ok(())
}
