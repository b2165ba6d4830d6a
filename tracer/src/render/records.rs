//! A recording's records as JSON lines, in the shape of format version 1. An event shows its header bytes, and
//! beside them what they mean.

use std::io::{self, Write};

use serde::Serialize;

use podpath_analysis::path::Packet;
use podpath_recording::{Header, Record, v1};

pub fn header(header: &Header, out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line {
        record: &'static str,
        #[serde(flatten)]
        header: v1::Header,
    }
    line(&Line { record: "header", header: header.clone().into() }, out)
}

pub fn record(record: Record, out: &mut impl Write) -> io::Result<()> {
    let event = match &record {
        Record::Event(event) => event,
        Record::Snapshot(snapshot) => return line(&v1::printable_snapshot(snapshot), out),
        _ => return line(&v1::Record::from(record), out),
    };
    let (headers, packet) = (hex::encode(&event.headers), Packet::parse(event));
    let lacks_direction = event.lacks_direction();
    let mut fields = serde_json::to_value(v1::Record::from(record))?;
    fields["headers"] = headers.into();
    if lacks_direction {
        fields["kind"] = "seen".into();
    }
    fields["packet"] = serde_json::to_value(packet)?;
    line(&fields, out)
}

fn line(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    super::json::write_escaped(&serde_json::to_string(value)?, out)?;
    writeln!(out)
}
