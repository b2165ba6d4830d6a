//! Files that are not, or no longer, whole recordings.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use podpath_lab::{Finished, Seen};
use podpath_tests::pair::{CLOSED, OPEN, Pair, assert_refused, list, plain};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{HEADER, PREAMBLE, Parts, SNAPSHOT, frame_head, report};

fn recorded() -> Result<(Pair, PathBuf)> {
    let pair = Pair::up()?;
    let recording = pair.lab.record(&plain(), &["b"], &[] as &[&str])?;
    for _ in 0..3 {
        pair.call(OPEN, Seen::Answered)?;
        pair.call(CLOSED, Seen::Refused)?;
    }
    let file = recording.stop()?.remove(0);
    Ok((pair, file))
}

fn assert_both_refuse(file: &Path, words: &[&str]) -> Result<()> {
    for command in ["report", "inspect"] {
        let name = file.to_string_lossy();
        assert_refused(&plain().run(None, &[command, &name])?, &[words, &[&name]].concat());
    }
    Ok(())
}

#[test]
fn a_file_that_is_no_recording_or_a_newer_one() -> Result<()> {
    let (pair, whole) = recorded()?;
    let file = PathBuf::from(pair.file("other.podpath"));
    assert_both_refuse(&file, &["No such file"])?;
    for bytes in [b"-A INPUT -j DROP\n".to_vec(), zstd::encode_all(&b"some other compressed file"[..], 1)?] {
        fs::write(&file, bytes)?;
        assert_both_refuse(&file, &["not a podpath recording", "podpath trace -w"])?;
    }
    fs::write(&file, "")?;
    assert_both_refuse(&file, &["holds nothing"])?;

    let mut newer = Parts::of(&whole)?;
    newer.preamble[PREAMBLE - 4] += 1;
    assert_both_refuse(&newer.write(file.clone())?, &["version 3", "newer podpath"])?;
    // One bad file among good ones is not passed over.
    assert_refused(&report(&[&whole, &file])?, &["other.podpath"]);
    Ok(())
}

/// No flow is called failed but for what the whole recording shows.
fn assert_invents_nothing(run: &Finished) -> Result<()> {
    for flow in list(&run.json()?["flows"]) {
        let true_outcome = if flow["dport"] == CLOSED { "refused" } else { "delivered" };
        assert!(
            ["unknown", true_outcome].iter().any(|outcome| flow["verdict"]["outcome"] == *outcome),
            "{flow:#}"
        );
    }
    Ok(())
}

/// The reader's own test cuts at every byte. This one cuts after every record, and sees what `report` makes of it.
#[test]
fn a_recording_cut_after_any_record_warns_and_invents_no_fault() -> Result<()> {
    let (pair, whole) = recorded()?;
    let mut parts = Parts::of(&whole)?;
    while parts.frames.pop().is_some() && !parts.frames.is_empty() {
        let run = report(&[&parts.write(pair.file("cut.podpath").into())?])?.with_verdicts()?;
        assert!(run.stderr.contains("cut short"), "{run:?}");
        assert_invents_nothing(&run)?;
    }
    Ok(())
}

#[test]
fn flipped_bytes_give_an_error_or_a_warning_and_never_a_crash() -> Result<()> {
    let (pair, whole) = recorded()?;
    let (file, expected) = (PathBuf::from(pair.file("flipped.podpath")), report(&[&whole])?.stdout);
    let (packed, unpacked) = (fs::read(&whole)?, Parts::of(&whole)?);
    let mut random = StdRng::seed_from_u64(7);
    for _ in 0..100 {
        let mut bytes = packed.clone();
        bytes[random.random_range(0..packed.len())] ^= 1 << random.random_range(0..8);
        fs::write(&file, bytes)?;
        let run = report(&[&file])?;
        match run.status.code() {
            Some(2) => assert_refused(&run, &["flipped.podpath"]),
            _ => assert!(run.stderr.contains("cut short") || run.stdout == expected, "{run:?}"),
        }
        assert!(matches!(run.status.code(), Some(0..=3)), "{run:?}");
    }
    // Under a good checksum, damage reaches the code that reads packets.
    let events: Vec<usize> = (0..unpacked.frames.len()).filter(|&at| unpacked.frames[at].0 == 2).collect();
    for _ in 0..100 {
        let mut parts = Parts { preamble: unpacked.preamble.clone(), frames: unpacked.frames.clone() };
        for _ in 0..4 {
            let event = &mut parts.frames[events[random.random_range(0..events.len())]].1;
            let at = random.random_range(0..event.len());
            event[at] = random.random();
        }
        let run = report(&[&parts.write(file.clone())?])?;
        assert!(matches!(run.status.code(), Some(0..=3)), "{run:?}");
    }
    Ok(())
}

#[test]
fn a_decompression_bomb_is_refused_within_256_mib() -> Result<()> {
    let (pair, whole) = recorded()?;
    let mut opening = Parts::of(&whole)?;
    opening.frames.retain(|(tag, _)| *tag == HEADER);
    let tick = [frame_head(6, 1 << 20), b"0".to_vec(), vec![b' '; (1 << 20) - 1]].concat();
    let links = |count: usize| {
        [&frame_head(SNAPSHOT, 14 + 3 * count)[..], b"{\"links\":[{}", &b",{}".repeat(count), b"]}"].concat()
    };
    let capped = plain().through("prlimit", &[format!("--as={}", 256 << 20)]);
    for (lead, filling, words) in [
        // 8 GiB of records that are each valid.
        (Vec::new(), tick, "decompresses to more than"),
        // One record that goes on and on.
        (frame_head(SNAPSHOT, 299 << 20), vec![b' '; 1 << 20], "decompresses to more than"),
        (frame_head(SNAPSHOT, u32::MAX as usize), vec![0; 1 << 20], "damaged"),
        // Small enough, but a hundred times larger once parsed.
        (links(4 << 20), vec![0; 1 << 20], "damaged"),
    ] {
        let file = pair.file("bomb.podpath");
        let mut bomb = File::create(&file)?;
        bomb.write_all(&zstd::encode_all([opening.bytes(), lead].concat().as_slice(), 1)?)?;
        bomb.write_all(&zstd::encode_all(filling.as_slice(), 1)?.repeat(8192))?;
        assert_refused(&capped.run(None, &["report", &file])?, &[words]);
        let inspected = capped.run(None, &["inspect", &file])?;
        assert!(
            inspected.status.code() == Some(2) && inspected.stderr.contains(words),
            "{}",
            inspected.stderr
        );
    }
    Ok(())
}
