//! Kernels before 5.17 give no drop reason. A cause must then find its proof in the node's state.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use podpath_tests::pair::list;
use serde_json::Value;

use crate::{Parts, SNAPSHOT, report};

const DROP_SITE: u8 = 3;

/// Golden cases, and the function in which Linux 5.10 makes that drop. It reports none for PAWS, and `tcp_drop`
/// stands for that, because podpath ignores it.
const CASES: [(&str, &str, &str); 11] = [
    ("udp-receiver-too-slow", "udp_queue_rcv_one_skb", "socket_buffer"),
    ("socket-wants-higher-ttl", "tcp_v4_rcv", "socket_filter"),
    ("socket-wants-md5", "tcp_v4_rcv", "socket_filter"),
    ("socket-filter-rejects", "udp_queue_rcv_one_skb", "socket_filter"),
    ("timestamps-go-back", "tcp_drop", "tcp_timestamp"),
    ("rate-limit-burst-too-small", "kfree_skb_list", "queue"),
    ("rate-limit-exceeded", "__dev_queue_xmit", "queue"),
    ("balancer-returns-own-packet", "ip_rcv_finish_core", "martian"),
    ("translated-to-loopback", "ip_rcv_finish_core", "martian"),
    ("ipsec-refuses-reply", "ip_forward", "ipsec"),
    ("hairpin-off", "br_handle_frame_finish", "bridge"),
];

fn case_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/golden/lab-{name}"))
}

/// The file as such a kernel would have written it. A drop that is no fault becomes one of TCP's.
fn without_reasons(file: &Path, function: &str, copy: PathBuf) -> Result<PathBuf> {
    let mut parts = Parts::of(file)?.edit_header(|header| {
        header["features"]["drop_reasons"] = false.into();
        Ok(())
    })?;
    for (_, body) in parts.frames.iter_mut().filter(|(tag, _)| *tag == DROP_SITE) {
        let mut site: podpath_recording::DropSite = serde_json::from_slice(body)?;
        let is_harmless = site.drop_class() == podpath_recording::DropClass::Harmless;
        (site.function, site.reason) = (Some(if is_harmless { "tcp_drop" } else { function }.into()), None);
        *body = serde_json::to_vec(&site)?;
    }
    parts.write(copy)
}

#[test]
fn the_state_alone_gives_the_same_cause() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    for (name, function, cause) in CASES {
        let folder = case_folder(name);
        let [a, b] = ["node-a.podpath", "node-b.podpath"]
            .map(|file| without_reasons(&folder.join(file), function, scratch.path().join(file)));
        let json = report(&[&a?, &b?])?.json()?;
        let verdicts = list(&json["flows"]).iter().map(|flow| &flow["verdict"]);
        let failed: Vec<&Value> = verdicts.filter(|verdict| verdict["outcome"] != "delivered").collect();
        let facts: Vec<_> = failed.iter().map(|it| [&it["outcome"], &it["cause"], &it["evidence"]]).collect();
        assert_eq!(facts, [["dropped", cause, "inferred"]], "{name}: {failed:#?}");
    }
    Ok(())
}

/// The verdict on a case's drop, had it been in this function and with these snapshots. The limits that these tests
/// need are the whole machine's, so no scenario sets them.
fn verdict_with(name: &str, function: &str, edit: impl Fn(&mut Value)) -> Result<Value> {
    let scratch = tempfile::tempdir()?;
    let file = case_folder(name).join("node-b.podpath");
    let mut parts = Parts::of(&without_reasons(&file, function, scratch.path().join("old"))?)?;
    for (_, body) in parts.frames.iter_mut().filter(|(tag, _)| *tag == SNAPSHOT) {
        let mut snapshot: Value = serde_json::from_slice(body)?;
        edit(&mut snapshot);
        *body = serde_json::to_vec(&snapshot)?;
    }
    let json = report(&[&parts.write(scratch.path().join("edited"))?])?.json()?;
    let failed = list(&json["flows"]).iter().find(|flow| flow["verdict"]["outcome"] == "dropped");
    Ok(failed.context("no flow was dropped")?["verdict"].clone())
}

#[test]
fn exhausted_udp_memory_is_told_from_a_filter() -> Result<()> {
    let verdict = verdict_with("socket-filter-rejects", "udp_queue_rcv_one_skb", |snapshot| {
        snapshot["sysctls"]["net.ipv4.udp_mem"] = "100\t200\t300".into();
        snapshot["counters"]["sockstat.UDP.mem"] = 301.into();
    })?;
    assert_eq!(verdict["cause"], "socket_buffer", "{verdict:#}");
    assert!(verdict["why"].to_string().contains("301 pages, and net.ipv4.udp_mem allows 300"), "{verdict:#}");
    Ok(())
}

#[test]
fn a_full_cpu_backlog_gets_a_larger_one() -> Result<()> {
    let verdict = verdict_with("rate-limit-exceeded", "enqueue_to_backlog", |snapshot| {
        snapshot["sysctls"]["net.core.netdev_max_backlog"] = "1000".into();
        snapshot["counters"]["softnet.dropped"] = snapshot["time"].clone();
    })?;
    assert_eq!(verdict["cause"], "queue", "{verdict:#}");
    assert_eq!(verdict["fix"], "sysctl -w net.core.netdev_max_backlog=4000");
    Ok(())
}
