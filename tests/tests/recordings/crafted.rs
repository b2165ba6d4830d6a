//! Small files that are made to take as much memory as they can. `report` reads or refuses each within its bound.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use podpath_lab::{Finished, Scratch};
use podpath_recording::{Dump, DumpSource, Reader, Record, Snapshot, Writer};
use podpath_tests::pair::plain;

/// What docs/recording.md states.
const BOUND: u64 = 256 << 20;
const BOUND_FOR_EACH_BYTE: u64 = 4096;

fn real() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1/server-1.podpath")
}

fn crafted(file: &Path, edit: impl Fn(Record) -> Vec<Record>) -> Result<()> {
    let reader = Reader::open(&real())?;
    let mut writer = Writer::new(Vec::new(), &reader.header().clone())?;
    for record in reader {
        edit(record?).iter().try_for_each(|record| writer.write(record))?;
    }
    let plain = zstd::decode_all(writer.finish()?.as_slice())?;
    Ok(zstd::stream::copy_encode(plain.as_slice(), File::create(file)?, 9)?)
}

fn bounded_report(file: &Path) -> Result<Finished> {
    let size = fs::metadata(file)?.len();
    assert!(size < 64 << 10, "{size}");
    let capped = plain().through("prlimit", &[format!("--data={}", BOUND + size * BOUND_FOR_EACH_BYTE)]);
    capped.report(&[file.into()], None, &["-o", "json"])
}

/// It grows the content until `report` refuses it, so the last file that is read is within half of the largest.
fn assert_bounded(what: &str, first_count: usize, edit: impl Fn(Record, usize) -> Vec<Record>) -> Result<()> {
    let scratch = Scratch::new()?;
    let file = scratch.path().join("crafted.podpath");
    for doubling in 0..8 {
        crafted(&file, |record| edit(record, first_count << doubling))?;
        let run = bounded_report(&file)?;
        if run.status.code() == Some(2) {
            assert!(doubling > 0 && run.stderr.contains("PODPATH_UNBOUNDED"), "{what}: {}", run.stderr);
            return Ok(());
        }
        assert!(
            matches!(run.status.code(), Some(0 | 1 | 3)),
            "{what}, doubled {doubling} times: {}",
            run.stderr
        );
    }
    panic!("{what}: no file was refused")
}

fn in_node(record: Record, edit: impl Fn(&mut Snapshot)) -> Vec<Record> {
    match record {
        Record::Snapshot(mut snapshot) if snapshot.host_device.is_none() && snapshot.firewall.is_some() => {
            edit(Arc::make_mut(&mut snapshot));
            vec![Record::Snapshot(snapshot)]
        }
        other => vec![other],
    }
}

#[test]
fn rules_and_members_by_the_hundred_thousand() -> Result<()> {
    for (source, start, repeated, end) in [
        (DumpSource::IptablesLegacy, "*filter\n:INPUT ACCEPT [0:0]\n", "-A INPUT\n", "COMMIT\n"),
        (DumpSource::Nftables, "table ip t {\nchain c {\n", "x;", "\n}\n}\n"),
        (
            DumpSource::Nftables,
            "table ip t {\nchain c {\ntcp dport vmap { ",
            "1 : drop,",
            "1 : drop }\n}\n}\n",
        ),
        (
            DumpSource::Nftables,
            "table ip t {\nset s {\ntype inet_service\nelements = { ",
            "1,",
            "1 }\n}\n}\n",
        ),
    ] {
        assert_bounded(repeated, 25_000, |record, count| {
            let dump = Dump { source, text: format!("{start}{}{end}", repeated.repeat(count)).into() };
            in_node(record, |snapshot| snapshot.firewall.get_or_insert_default().dumps.push(dump.clone()))
        })?;
    }
    Ok(())
}

#[test]
fn empty_sentences_by_the_million() -> Result<()> {
    assert_bounded("gaps", 200_000, |record, count| {
        in_node(record, |it| it.gaps = vec![String::new(); count])
    })
}

#[test]
fn the_same_events_again_and_again() -> Result<()> {
    let events: Vec<_> =
        Reader::open(&real())?.flatten().filter(|it| matches!(it, Record::Event(_))).collect();
    assert_bounded("events", 15_000, |record, count| match record {
        Record::End(end) => {
            let last = [Record::End(end)];
            events.iter().cycle().take(count).cloned().chain(last).collect()
        }
        other => vec![other],
    })
}

#[test]
fn a_user_who_trusts_the_file_can_lift_the_bound() -> Result<()> {
    let scratch = Scratch::new()?;
    let file = [scratch.path().join("crafted.podpath")];
    crafted(&file[0], |record| in_node(record, |it| it.gaps = vec![String::new(); 1_200_000]))?;
    assert_eq!(plain().report(&file, None, &[])?.status.code(), Some(2));
    assert_eq!(plain().env("PODPATH_UNBOUNDED", "1").report(&file, None, &[])?.status.code(), Some(1));
    Ok(())
}
