//! The bitmap of a few thousand consecutive indexes.

use std::{array, ops::Range, sync::Arc};

const WORDS: usize = 64;
/// The number of indexes that a block covers.
pub(super) const BITS: u32 = WORDS as u32 * u64::BITS;

/// One bit for each index, lowest bit first.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct Bits([u64; WORDS]);

impl Default for Bits {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl Bits {
    /// Sets the bits in `range`, which must not be empty.
    pub(super) fn insert(&mut self, range: Range<u32>) {
        for word in range.start / u64::BITS..range.end.div_ceil(u64::BITS) {
            let first = word * u64::BITS;
            let (low, high) = (
                range.start.saturating_sub(first),
                (range.end - first).min(u64::BITS),
            );
            self.0[word as usize] |= u64::MAX >> (u64::BITS - (high - low)) << low;
        }
    }
}

/// A clone shares its bits, and an operation with an empty or a full block does not read them.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Block {
    Empty,
    Full,
    Mixed { len: u32, bits: Arc<Bits> },
}

impl From<Bits> for Block {
    fn from(bits: Bits) -> Self {
        match bits.0.iter().map(|word| word.count_ones()).sum() {
            0 => Self::Empty,
            BITS => Self::Full,
            len => Self::Mixed {
                len,
                bits: Arc::new(bits),
            },
        }
    }
}

impl Block {
    /// Missing bytes at the end count as zeros.
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let mut bits = Bits::default();
        for (position, byte) in bytes.iter().enumerate() {
            bits.0[position / 8] |= u64::from(*byte) << (position % 8 * 8);
        }
        bits.into()
    }

    pub(super) fn bytes(&self) -> impl Iterator<Item = u8> {
        self.words().iter().flat_map(|word| word.to_le_bytes())
    }

    fn words(&self) -> &[u64; WORDS] {
        match self {
            Self::Empty => &[0; WORDS],
            Self::Full => &[u64::MAX; WORDS],
            Self::Mixed { bits, .. } => &bits.0,
        }
    }

    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Empty => 0,
            Self::Full => BITS,
            Self::Mixed { len, .. } => *len,
        }
    }

    pub(super) fn contains(&self, bit: u32) -> bool {
        self.words()[(bit / u64::BITS) as usize] >> (bit % u64::BITS) & 1 == 1
    }

    /// The bits of `range` that have the value `is_set`.
    pub(super) fn positions(
        &self,
        range: Range<u32>,
        is_set: bool,
    ) -> impl DoubleEndedIterator<Item = u32> {
        let has_none = self.len() == if is_set { 0 } else { BITS };
        let range = if has_none { 0..0 } else { range };
        range.filter(move |bit| self.contains(*bit) == is_set)
    }

    pub(super) fn union(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Full, _) | (_, Self::Empty) => self.clone(),
            (Self::Empty, _) | (_, Self::Full) => other.clone(),
            _ => self.combine(other, |a, b| a | b),
        }
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Empty, _) | (_, Self::Full) => self.clone(),
            (Self::Full, _) | (_, Self::Empty) => other.clone(),
            _ => self.combine(other, |a, b| a & b),
        }
    }

    pub(super) fn difference(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Empty, _) | (_, Self::Empty) => self.clone(),
            (_, Self::Full) => Self::Empty,
            _ => self.combine(other, |a, b| a & !b),
        }
    }

    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        let (a, b) = (self.words(), other.words());
        Bits(array::from_fn(|at| operation(a[at], b[at]))).into()
    }
}
