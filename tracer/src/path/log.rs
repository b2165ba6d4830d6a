//! A leg's events, packed. Of a long connection it keeps the start, the end, and a little around its drops.

use crate::recording::Event;

/// Some 120 events.
const PART_BYTES: usize = 16 << 10;
/// An event's headers, and less than 256 bytes for the rest of it.
const MOST_PACKED: usize = podpath_common::MAX_HEADERS + 256;
const LAST_PARTS: usize = 3;
const PARTS_WITH_DROPS: usize = 2;

#[derive(Debug, Default)]
pub struct Log {
    parts: Vec<Part>,
    /// Events were given up somewhere after the first part.
    pub has_gap: bool,
}

#[derive(Debug, Default)]
struct Part {
    bytes: Vec<u8>,
    has_drop: bool,
}

impl Log {
    /// `forward` is kept with the event.
    pub fn push(&mut self, event: &Event, forward: bool, is_drop: bool) {
        if self.parts.last().is_none_or(|part| part.bytes.len() > PART_BYTES - MOST_PACKED) {
            self.parts.reserve_exact(1);
            self.parts.push(Part::default());
            self.thin();
        }
        let mut buffer = [0; MOST_PACKED];
        if let (Some(part), Ok(packed)) =
            (self.parts.last_mut(), postcard::to_slice(&(forward, event), &mut buffer))
        {
            // Doubling would leave a quarter of all memory unused.
            if part.bytes.capacity() - part.bytes.len() < packed.len() {
                part.bytes.reserve_exact(packed.len().max(256) + part.bytes.len() / 4);
            }
            part.bytes.extend_from_slice(packed);
            part.has_drop |= is_drop;
        }
    }

    fn thin(&mut self) {
        let middle = 1..self.parts.len().saturating_sub(LAST_PARTS);
        let Some(newest) = self.parts.get(middle.clone()).and_then(<[Part]>::last) else { return };
        if !newest.has_drop || middle.len() > PARTS_WITH_DROPS {
            self.parts.remove(middle.end - 1);
            self.has_gap = true;
        }
    }

    pub fn events(&self) -> impl Iterator<Item = (bool, Event)> {
        self.parts.iter().flat_map(|part| {
            let mut rest = part.bytes.as_slice();
            std::iter::from_fn(move || {
                let entry;
                (entry, rest) = postcard::take_from_bytes(rest).ok()?;
                Some(entry)
            })
        })
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes.capacity()).sum()
    }
}
