//! Format version 1. Its types are frozen: files hold them, and they are the released `podpath::recording`.
//! A field that a later release adds to a snapshot goes in [`additions`].

mod additions;
mod convert;
mod event;
mod filter;
mod record;
mod snapshot;
mod state;

use std::io;
use std::sync::Arc;

pub use self::additions::Program;
pub use self::additions::printable_snapshot;
pub use self::event::*;
pub use self::filter::*;
pub use self::record::*;
pub use self::snapshot::*;
pub use self::state::*;
use crate::format::tag;
use crate::reader::damaged;
use crate::{ReadError, json};

pub(crate) fn knows(tag: u8) -> bool {
    (tag::HEADER..=tag::END).contains(&tag)
}

pub(crate) fn decode_header(body: &[u8]) -> Result<crate::Header, ReadError> {
    json::parse::<Header>(body).map(Into::into)
}

pub(crate) fn decode(tag: u8, body: &[u8]) -> Result<crate::Record, ReadError> {
    use crate::Record;
    Ok(match tag {
        tag::EVENT => Record::Event(postcard::from_bytes::<Event>(body).map_err(damaged)?.into()),
        tag::DROP_SITE => Record::DropSite(json::parse(body)?),
        tag::SNAPSHOT => Record::Snapshot(Arc::new(additions::decode_snapshot(body)?)),
        tag::LOSS => Record::Loss(json::parse(body)?),
        tag::TICK => Record::Tick { time: json::parse(body)? },
        tag::END => Record::End(json::parse(body)?),
        _ => return Err(damaged("a record is out of place")),
    })
}

pub(crate) fn encode_header(header: &crate::Header) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Header::from(header.clone()))?)
}

/// Appends the record to `body`, and returns its tag.
pub(crate) fn encode(record: &crate::Record, body: &mut Vec<u8>) -> io::Result<u8> {
    use serde_json::to_writer;

    use crate::Record;
    Ok(match record {
        Record::Event(event) => {
            postcard::to_io(&Event::from(event.clone()), body).map_err(io::Error::other)?;
            tag::EVENT
        }
        Record::DropSite(site) => to_writer(body, site).map(|()| tag::DROP_SITE)?,
        Record::Snapshot(snapshot) => additions::encode_snapshot(snapshot, body).map(|()| tag::SNAPSHOT)?,
        Record::Loss(loss) => to_writer(body, loss).map(|()| tag::LOSS)?,
        Record::Tick { time } => to_writer(body, time).map(|()| tag::TICK)?,
        Record::End(end) => to_writer(body, end).map(|()| tag::END)?,
    })
}
