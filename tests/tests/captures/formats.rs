//! The same packets give the same answers in every form that a capture is saved in.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::Result;
use podpath_tests::pair::{list, plain, records};
use podpath_tests::pcap::{ETHERNET, LINUX_SLL, RAW, pcap};
use serde_json::Value;

use crate::crafted::{frames_of, gzip};
use crate::session::{OVERLAY, ROUTED, port};
use crate::{brief, flow, report, run};

/// What does not depend on the link layer.
fn answers(report: &Value) -> Vec<String> {
    let answer = |flow: &Value| {
        format!(
            "{} {} {} {}",
            flow["sport"], flow["first_seen"], flow["verdict"]["outcome"], flow["timing"]["retransmissions"]
        )
    };
    list(&report["flows"]).iter().map(answer).collect()
}

#[test]
fn conversions_change_nothing() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    let (expected, root) = (report(&session.files("nic/a.pcap"))?, session.folder());
    assert!(answers(&expected).len() >= 15);
    let conversions = [
        "editcap -F pcapng nic/a.pcap DIR/a.pcapng",
        "editcap -F nsecpcap nic/a.pcap DIR/a.cap",
        "editcap -F pcap -s 160 nic/a.pcap DIR/a.pcap",
        "editcap -F pcap -C 14 -L -T rawip nic/a.pcap DIR/a.pcap",
        "editcap -F pcapng -c 40 nic/a.pcap DIR/a.pcapng",
        "editcap -F pcapng -a 3:comment --capture-comment text nic/a.pcap DIR/a.pcapng",
        "mergecap -F pcap -w DIR/a.pcap nic/a.pcap nic/a.pcap",
    ];
    for (index, conversion) in conversions.into_iter().enumerate() {
        let folder = root.join(format!("converted-{index}"));
        fs::create_dir(&folder)?;
        run(root, &conversion.replace("DIR", &folder.to_string_lossy()))?;
        let converted = report(&[folder])?;
        assert_eq!(answers(&converted), answers(&expected), "{conversion}");
        assert_eq!(
            (&converted["nodes"], &converted["warnings"]),
            (&expected["nodes"], &Value::Null),
            "{conversion}"
        );
    }
    Ok(())
}

#[test]
fn byte_order_vlans_gzip_sections_and_rotation_change_nothing() -> Result<()> {
    let Some(session) = &*ROUTED else { return Ok(()) };
    let expected = answers(&report(&session.files("nic/a.pcap"))?);
    let original = fs::read(session.folder().join("nic/a.pcap"))?;
    let frames = frames_of(&original);
    let reframed = |link_type, change: fn(&[u8]) -> Vec<u8>| {
        pcap(link_type, true, frames.iter().map(|(time, frame)| (*time, change(frame))))
    };
    let (early, late) = frames.split_at(frames.len() / 2);
    let [early, late] = [early, late].map(|part| pcap(ETHERNET, false, part.iter().cloned()));
    let variants: [&[(&str, Vec<u8>)]; 6] = [
        &[("a.pcap", reframed(ETHERNET, |frame| [frame, b"FCS!"].concat()))],
        &[(
            "a.pcap",
            reframed(ETHERNET, |it| [&it[..12], b"\x88\xa8\0\x05\x81\0\0\x07", &it[12..]].concat()),
        )],
        &[("a.pcap", reframed(RAW, |frame| frame[14..].to_vec()))],
        &[(
            "a.pcap",
            reframed(LINUX_SLL, |frame| {
                [b"\0\x03\0\x01\0\x06", &frame[6..12], b"\0\0", &frame[12..]].concat()
            }),
        )],
        &[("a.pcap.gz", [gzip(&original[..999]), gzip(&original[999..])].concat())],
        &[
            ("a.pcap1.gz", gzip(&early)),
            ("a.pcap0", late),
            ("a.pcap2", Vec::new()),
            ("notes.txt", b"text".into()),
        ],
    ];
    for (index, files) in variants.into_iter().enumerate() {
        let folder = tempfile::tempdir()?;
        files.iter().try_for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes))?;
        let report = report(&[folder.path().into()])?;
        assert_eq!(answers(&report), expected, "variant {index}");
        assert_eq!((list(&report["nodes"]).len(), &report["nodes"][0]["name"]), (1, &"a".into()));
    }

    run(session.folder(), "editcap -F pcapng -r nic/a.pcap first.ng 1-50")?;
    run(session.folder(), "editcap -F pcapng nic/a.pcap second.ng 1-50")?;
    let sections = session.files("first.ng second.ng").iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let mut piped = plain().command(None);
    let mut piped = piped
        .args(["report", "/dev/stdin", "-o", "json"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    piped.stdin.take().expect("a pipe").write_all(&sections.concat())?;
    // Nothing was captured between two sections, so a silence that spans them proves nothing.
    let is_other = |answer: &&String| !answer.starts_with(&port::MUTE.to_string());
    let joined = answers(&serde_json::from_slice(&piped.wait_with_output()?.stdout)?);
    assert_eq!(
        Vec::from_iter(joined.iter().filter(is_other)),
        Vec::from_iter(expected.iter().filter(is_other))
    );
    Ok(())
}

#[test]
fn inspect_has_the_segments_that_tshark_has() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    for file in ["nic/b.pcap", "any/a.pcap", "dumpcap/b.pcapng"] {
        let fields = "-e frame.time_epoch -e tcp.srcport -e tcp.seq_raw -e tcp.len";
        let expected =
            run(session.folder(), &format!("tshark -n -r {file} -Y tcp&&!icmp -T fields {fields}"))?;
        let records = records(session.folder().join(file))?;
        let segments = records.iter().filter(|record| record["packet"]["type"] == "tcp").map(|record| {
            let (time, packet) = (record["time"].as_u64().unwrap_or_default(), &record["packet"]);
            let (seconds, nanos) = (time / 1_000_000_000, time % 1_000_000_000);
            format!(
                "{seconds}.{nanos:09}\t{}\t{}\t{}\n",
                packet["tuple"]["sport"], packet["seq"], packet["payload"]
            )
        });
        assert!(expected.lines().count() > 50);
        assert_eq!(segments.collect::<String>(), expected, "{file}");
    }
    Ok(())
}

#[test]
fn a_short_snap_length_gives_the_same_outcomes_or_a_warning() -> Result<()> {
    let Some((routed, overlay)) = ROUTED.as_ref().zip(OVERLAY.as_ref()) else { return Ok(()) };
    // These end with TCP's flags in IPv6, and before its timestamps in IPv4.
    for snap_length in [68, 54] {
        run(routed.folder(), &format!("editcap -s {snap_length} nic/b.pcap b.pcapng"))?;
        let report = report(&routed.files("nic/a.pcap b.pcapng"))?;
        for (sport, verdict) in
            [(port::HEALTHY, "delivered - b"), (port::LOST, "lost - a"), (port::REFUSED, "refused - b")]
        {
            assert_eq!(brief(flow(&report, sport)), verdict, "{snap_length}");
        }
        assert_eq!(flow(&report, port::HEALTHY)["verdict"]["degraded"], Value::Null);
        assert_eq!(flow(&report, port::IPV6)["verdict"]["node"] == "b", snap_length == 68);
    }
    run(overlay.folder(), "editcap -s 68 nic/a.pcap short.pcap")?;
    let report = report(&overlay.files("short.pcap"))?;
    assert!(list(&report["flows"]).iter().all(|flow| flow["dport"] != 4789), "{report:#}");
    assert!(report["warnings"].to_string().contains("snap length"), "{report:#}");
    Ok(())
}

#[test]
fn podpaths_own_pcapng_is_a_capture_of_each_node() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    for input in ["trace", "nic"] {
        let file = session.folder().join(format!("from-{input}.pcapng"));
        let mut write = plain().command(None);
        write
            .arg("report")
            .args(session.files(input))
            .args(["-o", "pcapng"])
            .stdout(fs::File::create(&file)?)
            .status()?;
        let report = report(&[file])?;
        assert_eq!(Vec::from_iter(list(&report["nodes"]).iter().map(|node| &node["name"])), ["a", "b"]);
        // A trace leaves out packets of busy flows, so nothing is lost for being absent.
        for (sport, verdict) in
            [(port::HEALTHY, "delivered - b"), (port::DROPPED, "unknown - b"), (port::LOST, "unknown - a")]
        {
            assert_eq!(brief(flow(&report, sport)), verdict, "{input}");
        }
        assert_eq!(flow(&report, port::HEALTHY)["timing"]["retransmissions"], 0);
    }
    Ok(())
}

#[test]
fn a_report_that_is_saved_in_the_folder_is_no_input() -> Result<()> {
    let Some(session) = &*ROUTED else { return Ok(()) };
    let folder = tempfile::tempdir()?;
    fs::copy(session.folder().join("nic/a.pcap"), folder.path().join("node.pcap"))?;
    let before = report(&[folder.path().into()])?;
    let saved = fs::File::create(folder.path().join("report.pcapng"))?;
    let status = plain()
        .command(None)
        .arg("report")
        .arg(folder.path())
        .args(["-o", "pcapng"])
        .stdout(saved)
        .status()?;
    assert_eq!((status.code(), report(&[folder.path().into()])?), (Some(1), before));
    Ok(())
}

#[test]
fn files_of_one_name_are_told_apart_by_their_folders() -> Result<()> {
    let Some(session) = &*ROUTED else { return Ok(()) };
    let folder = tempfile::tempdir()?;
    let copy = |node: &str| -> Result<_> {
        let path = folder.path().join(Path::new(node).join("eth0.pcap"));
        fs::create_dir(folder.path().join(node))?;
        fs::copy(session.folder().join(format!("nic/{node}.pcap")), &path)?;
        Ok(path)
    };
    let report = report(&[copy("b")?, copy("a")?, folder.path().join("a")])?;
    assert_eq!(list(&report["nodes"]).len(), 2);
    assert_eq!(brief(flow(&report, port::LOST)), "lost - a/eth0");
    Ok(())
}
