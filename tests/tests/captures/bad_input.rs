//! Captures that were cut short, damaged, or made to hurt.

use std::fs;

use anyhow::Result;
use podpath_lab::Finished;
use podpath_tests::pair::{assert_refused, list, plain};
use podpath_tests::pcap::{Connection, ETHERNET, pcap};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::crafted::gzip;
use crate::run;
use crate::session::OVERLAY;

/// A section header without options.
const SECTION: &[u8] =
    b"\n\r\r\n\x1c\0\0\0\x4d\x3c\x2b\x1a\x01\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\x1c\0\0\0";

fn connections(count: u32) -> Vec<u8> {
    pcap(ETHERNET, false, (0..count).flat_map(|number| Connection::new(number, 80).whole(100)))
}

fn report_on(bytes: &[u8]) -> Result<Finished> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("node.pcap");
    fs::write(&file, bytes)?;
    plain().report(&[file], None, &["-o", "json"])
}

#[test]
fn a_capture_that_was_cut_short_gives_its_whole_part_with_a_warning() -> Result<()> {
    let (file, whole) = (connections(200), connections(150).len());
    let packed = gzip(&file);
    for (bytes, flows) in [
        (&file[..whole + 7], 150..=150),
        (&file[..whole + 40], 150..=150),
        (&packed[..packed.len() / 2], 50..=150),
    ] {
        let run = report_on(bytes)?;
        assert_eq!(run.status.code(), Some(0), "{run:?}");
        assert!(run.stderr.contains("node.pcap was cut short"), "{run:?}");
        assert!(flows.contains(&list(&run.json()?["flows"]).len()), "{run:?}");
    }
    let empty = report_on(&file[..24])?;
    assert!(empty.status.code() == Some(3) && empty.stderr.contains("has no packets"), "{empty:?}");
    Ok(())
}

#[test]
fn what_is_no_readable_capture_is_refused_with_the_reason() -> Result<()> {
    let file = connections(2);
    let with = |at: usize, bytes: &[u8]| [&file[..at], bytes, &file[at + bytes.len()..]].concat();
    let mut bad_checksum = gzip(&file);
    let checksum = bad_checksum.len() - 8;
    bad_checksum[checksum] ^= 1;
    let cases: [(Vec<u8>, &[&str]); 9] = [
        (Vec::new(), &["holds nothing"]),
        (file[..20].to_vec(), &["holds nothing"]),
        (b"tcpdump: eth9: No such device exists\n".to_vec(), &["not a podpath recording", "pcap"]),
        (gzip(b"some log file"), &["not a podpath recording", "pcap"]),
        (with(32, &[0xff; 4]), &["at byte 24", "claims 4294967295 bytes", "1 MiB"]),
        ([SECTION, b"\x06\0\0\0\xf0\xff\xff\x7f\0\0\0\0"].concat(), &["at byte 28", "16 MiB"]),
        ([&file[..], &[0; 4096]].concat(), &["damaged", "editcap"]),
        (bad_checksum, &["damaged", "checksum"]),
        (with(20, &[105]), &["link type 105"]),
    ];
    for (bytes, words) in cases {
        assert_refused(&report_on(&bytes)?, &[&["node.pcap"], words].concat());
    }
    Ok(())
}

#[test]
fn a_gzip_bomb_is_refused() -> Result<()> {
    let start = connections(0);
    let huge_packets = pcap(ETHERNET, false, [(0, vec![0; 1 << 20])]);
    let bomb = [gzip(&start), gzip(&huge_packets[start.len()..]).repeat(4096)].concat();
    assert_refused(&report_on(&bomb)?, &["64 MiB plus 256 times its size", "gunzip"]);
    Ok(())
}

/// The reader and the analysis, in this profile with checked arithmetic.
#[test]
fn no_mutation_makes_podpath_panic() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    run(session.folder(), "editcap -F pcap -s 150 -r any/a.pcap seed.pcap 1-150")?;
    run(session.folder(), "editcap -F pcapng -s 150 -r dumpcap/b.pcapng seed.pcapng 1-80")?;
    let seeds = session.files("seed.pcap seed.pcapng").iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let rounds = std::env::var("PODPATH_MUTATIONS").map_or(Ok(60), |rounds| rounds.parse())?;
    let (folder, mut judged) = (tempfile::tempdir()?, 0);
    for round in 0..rounds {
        let mut random = StdRng::seed_from_u64(round);
        for (name, seed) in ["a.pcap", "b.pcapng"].into_iter().zip(&seeds) {
            let mut bytes = seed.clone();
            for _ in 0..random.random_range(0..16) {
                bytes[random.random_range(0..seed.len())] =
                    [0, 0xff, random.random()][random.random_range(0..3)];
            }
            fs::write(folder.path().join(name), bytes)?;
        }
        let format = ["text", "json", "html", "pcapng"][round as usize % 4];
        let run = plain().report(&[folder.path().into()], None, &["-o", format])?;
        assert!(
            matches!(run.status.code(), Some(0..=3)) && !run.stderr.contains("panicked"),
            "round {round}: {run:?}"
        );
        judged += u64::from(run.status.code() != Some(2));
    }
    assert!(judged > 0, "every mutation was refused");
    Ok(())
}
