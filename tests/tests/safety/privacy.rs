//! A recording can go on a ticket, and only its owner can read it until then.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use podpath_lab::{Client, Cluster, Family, Seen, Serve, Wiring};
use podpath_tests::pair::{CLOSED, OPEN, Pair, assert_refused, list, plain, records};
use podpath_tests::surroundings::Surroundings;

/// Any four bytes of it in a row count as a leak.
const MARKER: &[u8] = b"Zq~Xj^Vk";

fn holds_marker(bytes: &[u8]) -> bool {
    let pieces: Vec<&[u8]> = MARKER.windows(4).collect();
    bytes.windows(4).any(|window| pieces.contains(&window))
}

#[test]
fn no_payload_is_recorded_or_printed() -> Result<()> {
    let pair = Pair::of(Cluster { dual_stack: true, ..Pair::cluster(Wiring::CALICO) })?;
    let (lab, client) = (&pair.lab, pair.lab.at("client")?);
    let _udp = lab.serve("web", Serve::Udp, OPEN)?;
    lab.at("b")?.run(
        "iptables-legacy -A FORWARD -p udp --dport 7 -j REJECT --reject-with icmp-admin-prohibited
         ip6tables-legacy -A FORWARD -p udp --dport 7 -j REJECT --reject-with icmp6-adm-prohibited
         iptables-legacy -A FORWARD -p udp --dport 9 -j DROP",
    )?;
    let podpath = plain().env("SECRET", String::from_utf8_lossy(MARKER).as_ref());
    let recording = lab.record(&podpath, &["a", "b"], &["--hooks", "--to", "0.0.0.0/0", "--to", "::/0"])?;
    let mut sent = 0;
    for family in [Family::V4, Family::V6] {
        let web = lab.cluster.ip("web", family)?;
        // The second size is fragmented, and a later fragment begins with payload.
        for payload in [MARKER.repeat(8), MARKER.repeat(500)] {
            for (call, seen) in [
                (Client::tcp((web, OPEN)), Seen::Answered),
                (Client::udp((web, OPEN)), Seen::Answered),
                (Client::udp((web, CLOSED)), Seen::Refused),
                (Client::one_way((web, 7)), Seen::Sent),
                (Client::one_way((web, 9)), Seen::Sent),
                (Client::one_way((web, OPEN)).ttl(2), Seen::Sent),
                // Anyone can send to a tunnel's port, and then what follows the UDP header is no header.
                (Client::one_way((lab.cluster.ip("b", family)?, 8472)), Seen::Sent),
                (Client::ping(web), Seen::Answered),
            ] {
                assert_eq!(call.clone().payload(payload.clone()).run(client)?.seen, seen, "{call:?}");
                sent += 1;
            }
        }
        let (mut stream, mut bulk) = (Client::tcp((web, OPEN)).connect(client)?, MARKER.repeat(8000));
        stream.write_all(&bulk)?;
        stream.read_exact(&mut bulk)?;
        assert!(holds_marker(&bulk));
    }
    let files = recording.stop()?;

    for file in &files {
        let bytes = zstd::decode_all(fs::File::open(file)?)?;
        assert!(!holds_marker(&bytes), "{} holds payload", file.display());
        // A pointer into x86-64's kernel text, as JSON or a tool would print it.
        let text = String::from_utf8_lossy(&bytes);
        assert!(
            !text.contains("ffffffff8") && !text.contains("184467440715"),
            "a kernel address is recorded"
        );
    }
    let report = plain().report(&files, None, &["-o", "json"])?.json()?;
    assert!(list(&report["flows"]).len() >= sent, "the traffic was not recorded: {report:#}");
    for format in ["text", "json", "html", "pcapng"] {
        let printed =
            plain().command(None).arg("report").args(&files).args(["-v", "-o", format]).output()?.stdout;
        assert!(!printed.is_empty() && !holds_marker(&printed), "{format}");
    }
    Ok(())
}

#[test]
fn a_recording_is_its_owners_alone_and_replaces_no_file_unasked() -> Result<()> {
    let pair = Pair::up()?;
    let (file, link, b) = (pair.file("b.podpath"), pair.file("link.podpath"), Some(pair.lab.at("b")?));
    let lax = Surroundings::host().after("umask 0").podpath();
    let trace = |file: &str, more: &[&str]| {
        lax.run(b, &[&["trace", "--duration", "10ms", "-w", file], more].concat())
    };
    let mode = || fs::metadata(&file).map(|file| file.permissions().mode() & 0o7777);
    trace(&file, &[])?.with_verdicts()?;
    assert_eq!(mode()?, 0o600);

    fs::write(&file, "last week's evidence")?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o666))?;
    symlink(&file, &link)?;
    assert_refused(&trace(&file, &[])?, &["exists", "--force"]);
    assert_refused(&trace(&link, &["--force"])?, &["symbolic link"]);
    // A trace that can't start has nothing to put in its place.
    assert_refused(&trace(&file, &["--force", "--", "no-such-program"])?, &["no-such-program"]);
    assert_eq!(fs::read_to_string(&file)?, "last week's evidence");

    trace(&file, &["--force"])?.with_verdicts()?;
    assert_eq!(mode()?, 0o600);
    assert!(records(&file)?.last().is_some_and(|last| last["record"] == "end"));
    Ok(())
}
