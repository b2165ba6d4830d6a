//! A recording's records as JSON lines. An event shows its header bytes, and beside them what they say.

use std::io::{self, Write};

use serde::Serialize;

use crate::path::Packet;
use crate::recording::{Header, Record};

pub fn header(header: &Header, out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        record: &'static str,
        #[serde(flatten)]
        header: &'a Header,
    }
    line(&Line { record: "header", header }, out)
}

pub fn record(record: &Record, out: &mut impl Write) -> io::Result<()> {
    let Record::Event(event) = record else { return line(record, out) };
    let mut fields = serde_json::to_value(record)?;
    fields["headers"] = hex::encode(&event.headers).into();
    fields["packet"] = serde_json::to_value(Packet::parse(event))?;
    line(&fields, out)
}

fn line(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    super::json::write_escaped(&serde_json::to_string(value)?, out)?;
    writeln!(out)
}
