//! Gives each word of a name a replacement such as `nm4821`, in the words' own order.
//!
//! The order matters because Felix tries policies of equal `order` by their names. A replacement's digits are a
//! decimal fraction, so a later run can put a new word between any two.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use anyhow::ensure;

use crate::Key;

/// The names of policies are compared with these words, which stay. Each has the start of the replacements that must
/// come before it.
const KEPT_WORDS: [(&str, &str); 3] = [("default", "an"), ("knp", "id"), ("kube", "kr")];
const LAST_STEM: &str = "nm";
const MIN_DIGITS: usize = 4;
const MAX_DIGITS: usize = 36;
/// Each word gets one of at least this many numbers.
const MIN_CHOICES: u128 = 8;

fn stem(word: &str) -> &'static str {
    KEPT_WORDS.iter().find(|(kept, _)| word < *kept).map_or(LAST_STEM, |(_, stem)| stem)
}

/// The stem, and the digits of the nearest replacements with that stem.
type Gap = (&'static str, Option<String>, Option<String>);

impl Key {
    pub(crate) fn add_words(&mut self, words: BTreeSet<String>) -> anyhow::Result<()> {
        let mut gaps: BTreeMap<Gap, Vec<String>> = BTreeMap::new();
        for word in words {
            gaps.entry(self.gap_of(&word)).or_default().push(word);
        }
        gaps.into_iter().try_for_each(|(gap, words)| self.fill(&gap, words))
    }

    fn gap_of(&self, word: &str) -> Gap {
        let digits =
            |neighbour: Option<(&String, &String)>| Some(neighbour?.1.strip_prefix(stem(word))?.to_owned());
        let before = self.words.range::<str, _>((Bound::Unbounded, Bound::Excluded(word))).next_back();
        let after = self.words.range::<str, _>((Bound::Excluded(word), Bound::Unbounded)).next();
        (stem(word), digits(before), digits(after))
    }

    fn fill(&mut self, (stem, before, after): &Gap, words: Vec<String>) -> anyhow::Result<()> {
        let mut width = before.iter().chain(after).map(String::len).fold(MIN_DIGITS, usize::max);
        let (first, step) = loop {
            ensure!(width <= MAX_DIGITS, "the key has no room for more names; give --key a new file");
            let number =
                |digits: &Option<String>| format!("{:0<width$}", digits.as_ref()?).parse::<u128>().ok();
            let first = number(before).unwrap_or(0) + 1;
            let step = number(after).unwrap_or(10_u128.pow(width as u32)).saturating_sub(first)
                / words.len() as u128;
            if step >= MIN_CHOICES {
                break (first, step);
            }
            width += 1;
        };
        for (place, word) in (0..).zip(words) {
            let hash = self.hash("word", word.as_bytes());
            let choice = hash.iter().take(15).fold(0, |sum, &byte| sum << 8 | u128::from(byte)) % step;
            self.words.insert(word, format!("{stem}{:0width$}", first + place * step + choice));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacements_stay_in_order_and_unchanged_over_many_runs() {
        let mut key = Key::for_tests(1);
        for run in 0..20_u32 {
            let earlier = key.words.clone();
            let words = ["a", "deny", "kafka", "kong", "web"].into_iter().flat_map(|start| {
                (0..30_u32)
                    .map(move |number| format!("{start}{}", (number * 20 + run).wrapping_mul(2_654_435_761)))
            });
            key.add_words(words.collect()).unwrap();
            assert!(earlier.iter().all(|(word, replacement)| key.words[word] == *replacement));
        }
        key.words.extend(KEPT_WORDS.map(|(word, _)| (word.to_owned(), word.to_owned())));
        assert_eq!(key.words.len(), 3003);
        assert!(key.words.values().is_sorted_by(|one, next| one < next));
    }
}
