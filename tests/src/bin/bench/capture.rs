//! `podpath report` on captures of 1 GB. Their traffic is made up, and one connection in the middle of each is refused.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use podpath_tests::pcap::{ACK, Connection, ETHERNET, Frame, RST, SEGMENT, SYN, pcap, record};

use crate::report::{run, timed};
use crate::table::Table;

const BYTES: usize = 1_000_000_000;
const RUNS: usize = 3;
const BULK_FLOWS: u32 = 8;

/// What fills a capture, with its snap length.
const SHAPES: [(&str, Traffic, usize); 4] = [
    ("8 downloads", Traffic::Bulk, usize::MAX),
    ("8 downloads, snap length 96", Traffic::Bulk, 96),
    ("connections of 100 bytes", Traffic::Connections(100), usize::MAX),
    ("connections of 200 kB, snap length 96", Traffic::Connections(200_000), 96),
];

#[derive(Clone, Copy)]
enum Traffic {
    Bulk,
    /// Each with an answer of so many bytes.
    Connections(usize),
}

pub fn measure(keep: Option<&Path>, table: &mut Table) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = keep.unwrap_or(scratch.path());
    fs::create_dir_all(folder)?;
    for (index, (what, traffic, snap_length)) in SHAPES.into_iter().enumerate() {
        let file = folder.join(format!("node-{index}.pcap"));
        let packets = write(&file, traffic, snap_length)?;
        let (seconds, mib) = timed(RUNS, || run("report", &[&file]))?;
        table.goal(
            &format!("`report` on a capture of 1 GB: {what} ({:.1} million packets)", packets as f64 / 1e6),
            format_args!("{}, {mib:.0} MiB", seconds.show(2, " s")),
            "under 15 s and 500 MiB",
            seconds.median() < 15.0 && mib < 500.0,
        );
        if keep.is_none() {
            fs::remove_file(file)?;
        }
    }
    Ok(())
}

/// Returns the number of packets.
fn write(path: &Path, traffic: Traffic, snap_length: usize) -> Result<usize> {
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(&pcap(ETHERNET, false, []))?;
    let mut downloads: Vec<_> = (0..BULK_FLOWS).map(|number| Connection::new(number, 443)).collect();
    let (mut bytes, mut packets, mut has_refused) = (0, 0, false);
    for number in 0.. {
        let mut frames: Vec<Frame> = match traffic {
            Traffic::Bulk if number < BULK_FLOWS => downloads[number as usize].open(),
            Traffic::Bulk => downloads[(number % BULK_FLOWS) as usize].answer(2 * SEGMENT),
            Traffic::Connections(answer) => Connection::new(number, 443).whole(answer),
        };
        if bytes > BYTES / 2 && !std::mem::replace(&mut has_refused, true) {
            let mut refused = Connection::new(number, 8443);
            frames.extend([refused.send(true, SYN, 0), refused.send(false, RST | ACK, 0)]);
        }
        for record in frames.iter().map(|frame| record(frame, snap_length, false)) {
            file.write_all(&record)?;
            (bytes, packets) = (bytes + record.len(), packets + 1);
        }
        if bytes >= BYTES {
            break;
        }
    }
    file.flush()?;
    Ok(packets)
}
