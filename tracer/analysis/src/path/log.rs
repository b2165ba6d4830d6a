//! A leg's events, packed. Of a long connection it keeps the start, the end, and a little around its drops.

use podpath_recording::Event;

/// Some 120 events.
const PART_BYTES: usize = 16 << 10;
/// An event's headers, and less than 256 bytes for the rest of it.
const MAX_PACKED: usize = podpath_common::MAX_HEADERS + 256;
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
    /// The part before it was given up.
    after_gap: bool,
}

pub struct Entry {
    pub forward: bool,
    /// Events of one run have no gap between them.
    pub run: u8,
    pub event: Event,
}

impl Log {
    /// `forward` is kept with the event.
    pub fn push(&mut self, event: &Event, forward: bool, is_drop: bool) {
        if self.parts.last().is_none_or(|part| part.bytes.len() > PART_BYTES - MAX_PACKED) {
            self.parts.reserve_exact(1);
            self.parts.push(Part::default());
            self.thin();
        }
        let mut buffer = [0; MAX_PACKED];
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
            self.parts[middle.end - 1].after_gap = true;
            self.has_gap = true;
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let runs = self.parts.iter().scan(0, |run: &mut u8, part| {
            *run += u8::from(part.after_gap);
            Some((*run, part))
        });
        runs.flat_map(|(run, part)| {
            let mut rest = part.bytes.as_slice();
            std::iter::from_fn(move || {
                let (forward, event);
                ((forward, event), rest) = postcard::take_from_bytes(rest).ok()?;
                Some(Entry { forward, run, event })
            })
        })
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes.capacity()).sum()
    }
}
