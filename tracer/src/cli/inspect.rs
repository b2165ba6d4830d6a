//! `podpath inspect`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;

use super::Exit;
use crate::inputs::Source;
use crate::render::{self, records};
use podpath_recording::Record;

/// Print all that a recording holds, as JSON lines
#[derive(clap::Args)]
pub struct Args {
    /// A recording that `podpath trace -w` wrote, or a pcap or pcapng file
    #[arg(value_name = "FILE")]
    file: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    match Source::among(&[args.file]).iter().try_for_each(print) {
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) => {}
        result => result?,
    }
    Ok(Exit::NoFault)
}

fn print(source: &Source) -> anyhow::Result<()> {
    let cannot_read = || format!("cannot read {}", source.path().display());
    let cannot_write = "cannot write to standard output";
    let mut reader = source.open().with_context(cannot_read)?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    records::header(reader.header(), &mut out).context(cannot_write)?;
    let mut has_end = false;
    for record in &mut reader {
        let record = record.with_context(cannot_read)?;
        has_end |= matches!(record, Record::End(_));
        records::record(record, &mut out).context(cannot_write)?;
    }
    out.flush().context(cannot_write)?;
    reader.warning(source.path()).iter().for_each(render::warn);
    if !has_end {
        render::warn(format_args!(
            "{} was cut short, for example by a kill or a full disk; these are its complete records",
            source.path().display()
        ));
    }
    Ok(())
}
