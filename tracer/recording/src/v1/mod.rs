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

pub use self::additions::Program;
pub use self::additions::printable_snapshot;
pub(crate) use self::additions::{decode_snapshot, encode_snapshot};
pub use self::event::*;
pub use self::filter::*;
pub use self::record::*;
pub use self::snapshot::*;
pub use self::state::*;
use crate::format::tag;
use crate::memory_bound::MemoryBound;
use crate::reader::damaged;
use crate::{ReadError, json};

pub(crate) fn knows(tag: u8) -> bool {
    (tag::HEADER..=tag::END).contains(&tag)
}

pub(crate) fn decode_header(body: &[u8], bound: &mut MemoryBound) -> Result<crate::Header, ReadError> {
    json::parse::<Header>(body, bound).map(Into::into)
}

/// Any record but a snapshot.
pub(crate) fn decode(tag: u8, body: &[u8], bound: &mut MemoryBound) -> Result<crate::Record, ReadError> {
    use crate::Record;
    Ok(match tag {
        tag::EVENT => {
            bound.add_event()?;
            Record::Event(postcard::from_bytes::<Event>(body).map_err(damaged)?.into())
        }
        tag::DROP_SITE => Record::DropSite(json::parse(body, bound)?),
        tag::LOSS => Record::Loss(json::parse(body, bound)?),
        tag::TICK => Record::Tick { time: serde_json::from_slice(body).map_err(damaged)? },
        tag::END => Record::End(json::parse(body, bound)?),
        _ => return Err(damaged("a record is out of place")),
    })
}

pub(crate) fn encode_header(header: &crate::Header) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Header::from(header.clone()))?)
}
