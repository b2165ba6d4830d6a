//! A set of small numbers.

use std::ops::{BitAndAssign, BitOrAssign, SubAssign};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bits(Vec<u64>);

impl Bits {
    /// Of the numbers below `limit`. A full one may hold a few more.
    pub fn new(limit: usize, is_full: bool) -> Self {
        Self(vec![if is_full { u64::MAX } else { 0 }; limit.div_ceil(64)])
    }

    pub fn contains(&self, number: usize) -> bool {
        self.0[number / 64] >> (number % 64) & 1 == 1
    }

    pub fn set(&mut self, number: usize, is_in: bool) {
        let word = &mut self.0[number / 64];
        *word = *word & !(1 << (number % 64)) | u64::from(is_in) << (number % 64);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    fn combine(&mut self, other: &Self, combine: impl Fn(u64, u64) -> u64) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = combine(*own, *other));
    }
}

impl BitAndAssign<&Self> for Bits {
    fn bitand_assign(&mut self, other: &Self) {
        self.combine(other, |own, other| own & other);
    }
}

impl BitOrAssign<&Self> for Bits {
    fn bitor_assign(&mut self, other: &Self) {
        self.combine(other, |own, other| own | other);
    }
}

impl SubAssign<&Self> for Bits {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, |own, other| own & !other);
    }
}
