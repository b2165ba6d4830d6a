//! The counters in a block of a dump, taken out of its lines.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, iter};

/// The words that nft and ipset print before a number that traffic or time changes.
const LABELS: [&str; 3] = ["packets", "bytes", "timeout"];

/// Where in the block a counter's `0` is, and the counter's value.
pub type Count = (usize, u64);

/// Pairs of varints: the distance from the previous counter, and the value.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Counts(pub Arc<[u8]>);

impl Counts {
    pub fn iter(&self) -> impl Iterator<Item = Count> {
        let (mut rest, mut offset) = (&*self.0, 0_usize);
        iter::from_fn(move || {
            let ((distance, value), after) = postcard::take_from_bytes::<Count>(rest).ok()?;
            (rest, offset) = (after, offset.checked_add(distance)?);
            Some((offset, value))
        })
    }

    /// Whether they were read whole, and each has a `0` of its own in these lines.
    pub fn fit(&self, lines: &str) -> bool {
        self.iter().map(|(offset, _)| offset).is_sorted_by(|a, b| a < b)
            && self.iter().all(|(offset, _)| lines.as_bytes().get(offset) == Some(&b'0'))
            && self.iter().collect::<Self>() == *self
    }

    /// The counters that differ from `earlier`, with 0 for those that were reset.
    pub fn changes_since(&self, earlier: &Self) -> Self {
        let mut changes: BTreeMap<usize, u64> = self.iter().collect();
        for (offset, value) in earlier.iter() {
            if *changes.entry(offset).or_default() == value {
                changes.remove(&offset);
            }
        }
        changes.into_iter().collect()
    }

    pub fn changed_by(&self, changes: &Self) -> Self {
        let all: BTreeMap<usize, u64> = self.iter().chain(changes.iter()).collect();
        all.into_iter().filter(|&(_, value)| value != 0).collect()
    }

    /// A byte of a varint is less than three digits.
    pub fn max_digits(&self) -> usize {
        self.0.len() * 3
    }

    pub fn fill_in(&self, lines: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut written = 0;
        for (offset, value) in self.iter() {
            write!(f, "{}{value}", &lines[written..offset])?;
            written = offset + 1;
        }
        f.write_str(&lines[written..])
    }
}

/// They come in the order of their offsets.
impl FromIterator<Count> for Counts {
    fn from_iter<T: IntoIterator<Item = Count>>(counts: T) -> Self {
        let (mut bytes, mut previous) = (Vec::new(), 0);
        for (offset, value) in counts {
            // Writing to a vector does not fail.
            let _ = postcard::to_io(&(offset - previous, value), &mut bytes);
            previous = offset;
        }
        Self(bytes.into())
    }
}

/// Appends the line with its counters at 0, and notes those that were not.
pub fn append_zeroed(line: &str, lines: &mut String, counts: &mut Vec<Count>) {
    let mut copied = 0;
    let mut take_number = |start: usize| {
        let digits = line[start..].split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        if let Some(value) = digits.parse().ok().filter(|_| !digits.starts_with('0')) {
            lines.push_str(&line[copied..start]);
            counts.push((lines.len(), value));
            lines.push('0');
            copied = start + digits.len();
        }
    };
    // iptables prints `[packets:bytes]` before a rule, and after a chain's policy.
    if line.starts_with(['[', ':']) {
        if let Some((open, colon)) = line.find('[').and_then(|open| Some((open, line[open..].find(':')?))) {
            take_number(open + 1);
            take_number(open + colon + 1);
        }
    } else if LABELS.iter().any(|label| line.contains(label)) {
        let spaces = line.match_indices(' ').map(|(space, _)| space);
        let labelled = spaces.filter(|&space| LABELS.iter().any(|label| line[..space].ends_with(label)));
        labelled.for_each(|space| take_number(space + 1));
    }
    lines.push_str(&line[copied..]);
}
