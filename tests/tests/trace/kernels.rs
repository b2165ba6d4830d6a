//! Kernels that lack something. podpath is shown this kernel's BTF with a name changed.

use anyhow::{Context, Result, ensure};
use podpath_lab::{Podpath, Seen};
use podpath_tests::pair::{OPEN, Pair, records, verdict};
use podpath_tests::surroundings::Surroundings;

use crate::*;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

fn find_string(btf: &[u8], name: &str) -> Result<usize> {
    let whole = format!("\0{name}\0");
    let at = btf.windows(whole.len()).rposition(|bytes| bytes == whole.as_bytes());
    Ok(at.with_context(|| format!("this kernel's BTF has no {name}"))? + 1)
}

/// A podpath that takes this for the kernel's BTF.
fn shown(pair: &Pair, btf: &[u8]) -> Result<Podpath> {
    let edited = pair.file("vmlinux");
    std::fs::write(&edited, btf)?;
    let mount = format!("cp {edited} /run/btf; mount -n --bind /run/btf {VMLINUX}");
    Ok(Surroundings::host().after(&mount).podpath())
}

/// Traces a delivered and a dropped connection, and gives the warnings and the dropped one's verdict.
fn trace_without(pair: &Pair, names: &[&str]) -> Result<(String, Value)> {
    let mut btf = std::fs::read(VMLINUX)?;
    for name in names {
        let at = find_string(&btf, name)?;
        btf[at] = b'Z';
    }
    let recording = pair.lab.record(&shown(pair, &btf)?, &["b"], &["-o", "json"])?;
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
    for detail in ["conntrack entry", "offloaded segments", "a packet's mark", "input device"] {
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

/// Whether the hook that drops is observed. Where it is not, one line must say so.
fn observes_hooks(pair: &Pair, podpath: &Podpath) -> Result<bool> {
    let recording = pair.lab.record(podpath, &["b"], &["--hooks", "-o", "json"])?;
    let port = pair.call(BLOCKED, Seen::Timeout)?;
    let (files, mut runs) = recording.finish()?;
    let run = runs.remove(0);
    let report = run.json()?;
    assert_names_the_rule(verdict(&report, port)?);
    let hops = list(&report["flows"][0]["hops"]);
    let is_observed = hops.iter().any(|hop| hop["event"] == "hook_drop" && hop["hook"] == "forward");
    let said = run.stderr.lines().filter(|line| line.contains("--hooks has no effect")).count();
    assert_eq!(records(&files[0])?[0]["features"]["hooks"], is_observed);
    assert_eq!(said, usize::from(!is_observed), "{}", run.stderr);
    Ok(is_observed)
}

#[test]
fn hooks_are_hops_or_one_line_says_that_they_are_not() -> Result<()> {
    let is_observed = observes_hooks(&guarded()?, &plain())?;
    assert!(is_observed || !guest::is_guest(), "the guests' kernels allow it");
    Ok(())
}

/// Moves a function to a new last id. The kernel has no such id, so it refuses fentry and fexit.
fn renumber(btf: &mut Vec<u8>, function: &str) -> Result<()> {
    const FUNC: u8 = 12;
    let word = |at: usize| u32::from_le_bytes(btf[at..at + 4].try_into().unwrap());
    let (header, types, strings_at) = (word(4) as usize, word(12), word(16));
    let strings = header + strings_at as usize;
    let name = (find_string(btf, function)? - strings) as u32;
    let at = (header..strings).step_by(4).find(|&at| word(at) == name && btf[at + 7] == FUNC);
    let at = at.with_context(|| format!("{function} is no function"))?;
    let moved = btf[at..at + 12].to_vec();
    btf[at..at + 4].fill(0);
    btf[12..16].copy_from_slice(&(types + 12).to_le_bytes());
    btf[16..20].copy_from_slice(&(strings_at + 12).to_le_bytes());
    btf.splice(strings..strings, moved);
    Ok(())
}

#[test]
#[ignore = "it needs kprobes, so it runs in a guest"]
fn where_fexit_is_refused_kprobes_observe_the_hooks() -> Result<()> {
    let (pair, mut btf) = (guarded()?, std::fs::read(VMLINUX)?);
    renumber(&mut btf, "nf_hook_slow")?;
    let podpath = shown(&pair, &btf)?;
    let trace = podpath.trace(pair.lab.at("b")?, &["--hooks"])?;
    let kprobes = std::fs::read_to_string("/sys/kernel/debug/kprobes/list")?;
    assert_eq!(kprobes.matches(" nf_hook_slow+").count(), 2, "{kprobes}");
    trace.stop()?;
    assert!(observes_hooks(&pair, &podpath)?);
    Ok(())
}
