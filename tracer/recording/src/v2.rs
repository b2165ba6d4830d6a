//! Format version 2. It is version 1 but for a snapshot's dumps, of which it stores only what changed.
//!
//! Their texts are empty in the snapshot's JSON. Each comes before it in a record of its own, in postcard: the
//! namespace, the source, and the [`Piece`]s.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::counts::Counts;
use crate::dump_text::{Block, KnownBlocks};
use crate::format::MAX_FRAME;
use crate::memory_bound::MemoryBound;
use crate::reader::damaged;
use crate::{Dump, DumpSource, DumpText, NetnsId, ReadError, Snapshot, v1};

/// Beyond so many earlier dumps, the writer keeps only the node's.
const MAX_REMEMBERED: usize = 512;
const MAX_BLOCKS: usize = 4 << 20;

/// Numbers are positions among the blocks of the last dump of the same namespace and source.
#[derive(Serialize, Deserialize)]
enum Piece<'a> {
    Unchanged { first: usize, count: usize },
    Recounted { position: usize, changes: &'a [u8] },
    New { lines: &'a str, counts: &'a [u8] },
}

/// The last dump of each namespace and source.
#[derive(Default)]
pub(crate) struct LastDumps(HashMap<(NetnsId, DumpSource), DumpText>);

impl LastDumps {
    pub fn get(&self, netns: NetnsId, source: DumpSource) -> Option<&DumpText> {
        self.0.get(&(netns, source))
    }

    /// Returns the one before.
    pub fn set(&mut self, netns: NetnsId, dump: &Dump) -> Option<DumpText> {
        self.0.insert((netns, dump.source), dump.text.clone())
    }
}

/// The body of each dump's record, and then the snapshot's.
pub(crate) fn encode_snapshot(
    snapshot: &Snapshot,
    last: &mut LastDumps,
) -> io::Result<(Vec<Vec<u8>>, Vec<u8>)> {
    if snapshot.host_device.is_none() && last.0.len() > MAX_REMEMBERED {
        last.0.retain(|&(netns, _), _| netns == snapshot.netns);
    }
    let (mut outline, mut bodies) = (snapshot.clone(), Vec::new());
    for dump in outline.firewall.iter_mut().flat_map(|firewall| &mut firewall.dumps) {
        let (mut body, earlier) = (Vec::new(), last.set(snapshot.netns, dump));
        put(&(snapshot.netns, dump.source), &mut body)?;
        encode_text(&std::mem::take(&mut dump.text), &KnownBlocks::of(earlier.as_ref()), &mut body)?;
        bodies.push(body);
    }
    Ok((bodies, v1::encode_snapshot(outline)?))
}

fn encode_text(text: &DumpText, known: &KnownBlocks<'_>, body: &mut Vec<u8>) -> io::Result<()> {
    let mut rest = &*text.0;
    while let [block, ..] = rest {
        let mut count = 1;
        match known.position(&block.lines) {
            Some(first) if known.all[first].counts == block.counts => {
                count = rest.iter().zip(&known.all[first..]).take_while(|(a, b)| a == b).count();
                put(&Piece::Unchanged { first, count }, body)
            }
            Some(position) => {
                let changes = block.counts.changes_since(&known.all[position].counts);
                put(&Piece::Recounted { position, changes: &changes.0 }, body)
            }
            None => put(&Piece::New { lines: &block.lines, counts: &block.counts.0 }, body),
        }?;
        rest = &rest[count..];
    }
    Ok(())
}

fn put(value: &impl Serialize, body: &mut Vec<u8>) -> io::Result<()> {
    postcard::to_io(value, body).map(drop).map_err(io::Error::other)
}

pub(crate) fn decode_dump(
    mut body: &[u8],
    last: &mut LastDumps,
    bound: &mut MemoryBound,
) -> Result<Dump, ReadError> {
    let (netns, source) = take(&mut body)?;
    let dump =
        Dump { source, text: decode_text(&mut body, &KnownBlocks::of(last.get(netns, source)), bound)? };
    bound.add_rules(&dump.text, last.set(netns, &dump).as_ref()).map(|()| dump)
}

/// `dumps` are those that came since the last snapshot.
pub(crate) fn decode_snapshot(
    json: &[u8],
    dumps: Vec<Dump>,
    bound: &mut MemoryBound,
) -> Result<Snapshot, ReadError> {
    let mut snapshot = v1::decode_snapshot(json, &mut LastDumps::default(), bound)?;
    if let Some(firewall) = &mut snapshot.firewall {
        if !firewall.dumps.iter().map(|it| it.source).eq(dumps.iter().map(|it| it.source)) {
            return Err(damaged("a snapshot's rules are missing"));
        }
        firewall.dumps = dumps;
    }
    Ok(snapshot)
}

fn decode_text(
    body: &mut &[u8],
    known: &KnownBlocks<'_>,
    bound: &mut MemoryBound,
) -> Result<DumpText, ReadError> {
    let misfit = || damaged("a snapshot's rules do not fit those of the snapshot before");
    let counts_in = |lines: &str, bytes: &[u8]| {
        Some(Counts(Arc::from(bytes))).filter(|counts| counts.fit(lines)).ok_or_else(misfit)
    };
    let (mut blocks, mut length) = (Vec::<Block>::new(), 0);
    while !body.is_empty() {
        let before = blocks.len();
        match take(body)? {
            Piece::Unchanged { first, count } => {
                let run = known.all.get(first..).and_then(|from| from.get(..count));
                blocks.extend_from_slice(run.ok_or_else(misfit)?);
            }
            Piece::Recounted { position, changes } => {
                let Block { lines, counts } = known.all.get(position).ok_or_else(misfit)?;
                let counts = counts.changed_by(&counts_in(lines, changes)?);
                bound.add(counts.0.len())?;
                blocks.push(Block { lines: lines.clone(), counts });
            }
            Piece::New { lines, counts } => blocks.push(known.block(lines, counts_in(lines, counts)?)),
        }
        bound.add((blocks.len() - before) * 2 * size_of::<Block>())?;
        length += blocks[before..].iter().map(|block| block.lines.len()).sum::<usize>();
        if length > MAX_FRAME as usize || blocks.len() > MAX_BLOCKS {
            return Err(damaged("a snapshot's rules are larger than the format allows"));
        }
    }
    Ok(DumpText(blocks.into()))
}

fn take<'a, T: Deserialize<'a>>(body: &mut &'a [u8]) -> Result<T, ReadError> {
    let (value, rest) = postcard::take_from_bytes(body).map_err(damaged)?;
    *body = rest;
    Ok(value)
}
