//! What a real trace's snapshots say that they hold.

use std::path::Path;

use anyhow::{Context, Result};
use podpath_recording::{Reader, Record, Section, Snapshot};
use podpath_tests::pair::{Pair, plain};
use serde_json::Value;

use crate::{Parts, SNAPSHOT};

fn snapshots(file: &Path) -> Result<Vec<Snapshot>> {
    let mut snapshots = Vec::new();
    for record in Reader::open(file)? {
        if let Record::Snapshot(snapshot) = record? {
            snapshots.push(Snapshot::clone(&snapshot));
        }
    }
    Ok(snapshots)
}

#[test]
fn a_trace_lists_the_sections_that_would_be_derived_without_the_list() -> Result<()> {
    let pair = Pair::up()?;
    let file = pair.lab.record(&plain(), &["b"], &[] as &[&str])?.stop()?.remove(0);
    let stated = snapshots(&file)?;
    let node = stated.first().context("no snapshot")?;
    assert!(node.has(Section::VirtualServers) && node.virtual_servers.is_empty(), "{node:#?}");

    let mut parts = Parts::of(&file)?;
    for (_, body) in parts.frames.iter_mut().filter(|(tag, _)| *tag == SNAPSHOT) {
        let mut fields: serde_json::Map<String, Value> = serde_json::from_slice(body)?;
        fields.remove("sections").context("a snapshot lists no sections")?;
        *body = serde_json::to_vec(&fields)?;
    }
    let derived = snapshots(&parts.write(pair.file("older.podpath").into())?)?;
    // Release 0.1.0 had no section after the firewall.
    let mut released = stated;
    released.iter_mut().for_each(|it| it.sections.retain(|&section| section <= Section::Firewall));
    assert_eq!(derived, released);
    Ok(())
}
