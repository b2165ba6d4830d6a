//! What a rule tool printed, held so that snapshots share all that did not change between them.
//!
//! The text is cut into blocks at lines that are picked by their hash, so a new rule changes only the block that it
//! is in. Counters change all the time and everywhere, so they are kept beside the lines.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::counts::{self, Counts};

const MIN_LINES: usize = 4;
const USUAL_LINES: u64 = 32;
const MAX_LINES: usize = 256;

/// Displays exactly as the tool printed it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct DumpText(pub(crate) Arc<[Block]>);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Block {
    /// Whole lines, in which every counter is 0.
    pub lines: Arc<str>,
    pub counts: Counts,
}

impl DumpText {
    /// Takes memory only for what `earlier` does not have.
    pub fn sharing(text: &str, earlier: Option<&Self>) -> Self {
        let known = KnownBlocks::of(earlier);
        let (mut blocks, mut lines, mut counts, mut length) = (Vec::new(), String::new(), Vec::new(), 0);
        let mut rest = text.split_inclusive('\n').peekable();
        while let Some(line) = rest.next() {
            let start = lines.len();
            counts::append_zeroed(line, &mut lines, &mut counts);
            length += 1;
            let is_picked = || FixedState::default().hash_one(&lines[start..]).is_multiple_of(USUAL_LINES);
            if length == MAX_LINES || rest.peek().is_none() || (length >= MIN_LINES && is_picked()) {
                blocks.push(known.block(&lines, counts.drain(..).collect()));
                lines.clear();
                length = 0;
            }
        }
        Self(blocks.into())
    }

    /// The length, with every counter as one digit.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|block| block.lines.len()).sum()
    }

    /// With every counter at 0.
    pub fn lines(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().flat_map(|block| block.lines.lines())
    }

    /// Whether one of [`Self::lines`] has this in it.
    pub fn contains(&self, part: &str) -> bool {
        self.0.iter().any(|block| block.lines.contains(part))
    }

    /// For each of [`Self::lines`] that has this in it, that line and all after it.
    pub fn lines_from<'a>(&'a self, part: &'a str) -> impl Iterator<Item = impl Iterator<Item = &'a str>> {
        let blocks = self.0.iter().enumerate().filter(move |(_, block)| block.lines.contains(part));
        blocks.flat_map(move |(index, block)| {
            let found = block.lines.lines().enumerate().filter(move |(_, line)| line.contains(part));
            found
                .map(move |(skipped, _)| self.0[index..].iter().flat_map(|it| it.lines.lines()).skip(skipped))
        })
    }

    /// As `to_string`, without the spare capacity that it would leave.
    pub fn printed(&self) -> String {
        let digits: usize = self.0.iter().map(|block| block.counts.max_digits()).sum();
        let mut text = String::with_capacity(self.bytes() + digits);
        let _ = fmt::write(&mut text, format_args!("{self}"));
        text
    }
}

impl<T: AsRef<str>> From<T> for DumpText {
    fn from(text: T) -> Self {
        Self::sharing(text.as_ref(), None)
    }
}

impl fmt::Display for DumpText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|block| block.counts.fill_in(&block.lines, f))
    }
}

impl fmt::Debug for DumpText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.printed().fmt(f)
    }
}

/// An earlier text's blocks, by their lines.
pub(crate) struct KnownBlocks<'a> {
    pub all: &'a [Block],
    positions: HashMap<&'a str, usize>,
}

impl<'a> KnownBlocks<'a> {
    pub fn of(earlier: Option<&'a DumpText>) -> Self {
        let all = earlier.map_or(&[][..], |text| &text.0);
        Self { all, positions: all.iter().enumerate().map(|(at, block)| (&*block.lines, at)).collect() }
    }

    pub fn position(&self, lines: &str) -> Option<usize> {
        self.positions.get(lines).copied()
    }

    pub fn block(&self, lines: &str, counts: Counts) -> Block {
        match self.position(lines).map(|at| &self.all[at]) {
            Some(known) if known.counts == counts => known.clone(),
            Some(known) => Block { lines: known.lines.clone(), counts },
            None => Block { lines: lines.into(), counts },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_is_printed_as_it_came() {
        for text in [
            "",
            "no newline",
            "[12:3456] -A INPUT -j DROP\r\n:INPUT ACCEPT [0:99]\n[007:18446744073709551616] -A é\n[",
            "\t\tcounter packets 10 bytes 0 quota 5 bytes drop comment \"packets é packets 1\"\npackets 7",
            "add hosts 10.0.0.1 timeout 59 packets 3 bytes 180\n\n\n",
        ] {
            assert_eq!(DumpText::from(text).printed(), text);
            assert_eq!(DumpText::from(text.repeat(500)).printed(), text.repeat(500));
        }
    }

    #[test]
    fn a_new_rule_and_new_counters_leave_the_other_lines_shared() {
        let rules = |count: u32, extra: u32| -> String {
            let numbers = (0..10_000).filter(|&number| number != 5000 + extra);
            numbers.map(|number| format!("[{count}:{number}] -A INPUT -m mark --mark {number}\n")).collect()
        };
        let earlier = DumpText::from(rules(1, 0));
        let later = DumpText::sharing(&rules(1000, 5000), Some(&earlier));
        let is_shared = |block: &&Block| earlier.0.iter().any(|it| Arc::ptr_eq(&it.lines, &block.lines));
        assert!(later.0.len() > 100);
        assert!((1..=3).contains(&later.0.iter().filter(|block| !is_shared(block)).count()));
        assert_eq!(later.printed(), rules(1000, 5000));
    }
}
