//! A set of indexes that stays small in an object's status, whatever its pattern.

mod block;

use std::{borrow::Cow, collections::BTreeMap, fmt, iter, ops::Range, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use block::{BITS, Bits, Block};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const BITMAP_PREFIX: &str = "bitmap:";
/// A text up to this length is stored even if a bitmap is shorter, because people can read it.
const READABLE_LENGTH: usize = 1024;
/// The text of a set has only indexes below this, so that no text makes a set take much memory.
const INDEX_LIMIT: u32 = 10_000_000;

/// A set of indexes.
///
/// Its text is a list of inclusive ranges, such as `3,17-20`. Where that is long, the set is stored as
/// `bitmap:` and the base64 of one bit for each index, lowest bit first. A set of indexes below a million
/// therefore takes at most 167 KB.
///
/// In memory a set is a list of bitmap blocks, which its clones share. An operation with a small set reads only
/// the blocks in which that set has indexes, so its cost does not grow with the pattern of the large one.
#[derive(Clone, Default, Eq, PartialEq)]
pub struct IndexSet {
    /// The last block is not empty.
    blocks: Vec<Block>,
}

/// The text is not a set of indexes.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("{0:?} is not an index or a range such as 17-20")]
pub struct ParseError(String);

impl IndexSet {
    /// The most bytes that a stored set of indexes below `end` can take.
    pub fn max_stored_size(end: u32) -> usize {
        let bitmap = BITMAP_PREFIX.len() + (end as usize).div_ceil(8).div_ceil(3) * 4;
        bitmap.max(READABLE_LENGTH)
    }

    /// The number of indexes.
    pub fn len(&self) -> u32 {
        self.blocks.iter().map(Block::len).sum()
    }

    /// Whether the set has no index.
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Whether the set has `index`.
    pub fn contains(&self, index: u32) -> bool {
        self.block(index / BITS).contains(index % BITS)
    }

    /// The highest index.
    pub fn last(&self) -> Option<u32> {
        self.positions(0..self.capacity(), true).next_back()
    }

    /// The highest index below `end` that the set lacks.
    pub fn last_missing(&self, end: u32) -> Option<u32> {
        self.positions(0..end, false).next_back()
    }

    /// The longest ranges of consecutive indexes, in order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        let range_from = |from: u32| {
            let start = self.positions(from..self.capacity(), true).next()?;
            let end = self.positions(start..self.capacity(), false).next();
            Some(start..end.unwrap_or(self.capacity()))
        };
        iter::successors(range_from(0), move |previous| range_from(previous.end))
    }

    /// The indexes, in order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.positions(0..self.capacity(), true)
    }

    /// The indexes that are in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, Block::union)
    }

    /// The indexes that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        self.combine(other, Block::difference)
    }

    /// The indexes that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, Block::intersection)
    }

    fn new(mut blocks: Vec<Block>) -> Self {
        while blocks.pop_if(|block| block.len() == 0).is_some() {}
        Self { blocks }
    }

    fn block(&self, number: u32) -> &Block {
        self.blocks.get(number as usize).unwrap_or(&Block::Empty)
    }

    /// The end of the indexes that the blocks cover.
    fn capacity(&self) -> u32 {
        self.blocks.len() as u32 * BITS
    }

    /// The indexes of `range` that the set has, or that it lacks.
    fn positions(
        &self,
        range: Range<u32>,
        is_member: bool,
    ) -> impl DoubleEndedIterator<Item = u32> {
        split_into_blocks(range).flat_map(move |(number, bits)| {
            let positions = self.block(number).positions(bits, is_member);
            positions.map(move |bit| number * BITS + bit)
        })
    }

    fn combine(&self, other: &Self, operation: fn(&Block, &Block) -> Block) -> Self {
        let numbers = 0..self.capacity().max(other.capacity()) / BITS;
        Self::new(
            numbers
                .map(|at| operation(self.block(at), other.block(at)))
                .collect(),
        )
    }

    fn to_stored(&self) -> String {
        let end = self.last().map_or(0, |last| last + 1);
        let limit = Self::max_stored_size(end);
        // Each range takes at least two bytes, so a long list need not be written to see that it is too long.
        if self.ranges().nth(limit / 2).is_none() {
            let text = self.to_string();
            if text.len() <= limit {
                return text;
            }
        }
        let bytes = self.blocks.iter().flat_map(Block::bytes);
        let bytes: Vec<_> = bytes.take((end as usize).div_ceil(8)).collect();
        format!("{BITMAP_PREFIX}{}", BASE64_STANDARD.encode(bytes))
    }

    fn from_stored(text: &str) -> Result<Self, String> {
        let Some(encoded) = text.strip_prefix(BITMAP_PREFIX) else {
            return text.parse().map_err(|error: ParseError| error.to_string());
        };
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .map_err(|error| error.to_string())?;
        Ok(Self::new(
            bytes
                .chunks(BITS as usize / 8)
                .map(Block::from_bytes)
                .collect(),
        ))
    }
}

/// The number of each block that `range` touches, with the bits of that block that are in the range.
fn split_into_blocks(range: Range<u32>) -> impl DoubleEndedIterator<Item = (u32, Range<u32>)> {
    let numbers = if range.is_empty() {
        0..0
    } else {
        range.start / BITS..range.end.div_ceil(BITS)
    };
    numbers.map(move |number| {
        let first = number * BITS;
        (
            number,
            range.start.saturating_sub(first)..(range.end - first).min(BITS),
        )
    })
}

impl From<Range<u32>> for IndexSet {
    fn from(range: Range<u32>) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range<u32>> for IndexSet {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|range| range.start);
        let (mut blocks, mut partial) = (Vec::new(), BTreeMap::<u32, Bits>::new());
        let mut covered = 0;
        for Range { start, end } in ranges {
            for (number, bits) in split_into_blocks(start.max(covered)..end) {
                blocks.resize(number as usize + 1, Block::Empty);
                if bits == (0..BITS) {
                    blocks[number as usize] = Block::Full;
                } else {
                    partial.entry(number).or_default().insert(bits);
                }
                covered = end;
            }
        }
        for (number, bits) in partial {
            blocks[number as usize] = bits.into();
        }
        Self::new(blocks)
    }
}

impl FromStr for IndexSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < INDEX_LIMIT).then(|| first..last + 1)
        };
        let parts = text.split(',').filter(|_| !text.is_empty());
        parts
            .map(|part| parse(part).ok_or_else(|| ParseError(part.to_owned())))
            .collect()
    }
}

impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, range) in self.ranges().enumerate() {
            write!(f, "{}{}", if position == 0 { "" } else { "," }, range.start)?;
            if range.len() > 1 {
                write!(f, "-{}", range.end - 1)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl Serialize for IndexSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_stored())
    }
}

impl<'de> Deserialize<'de> for IndexSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_stored(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl JsonSchema for IndexSet {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "IndexSet".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, sync::Arc};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const END: u32 = 4 * BITS;

    /// A set and a plain model of it. The long ranges fill whole blocks, and sets of many ranges are stored as bitmaps.
    fn any_set() -> impl Strategy<Value = (IndexSet, BTreeSet<u32>)> {
        let short =
            (0..END - 20, 0..5_u32).prop_map(|(start, length)| start..start + length.pow(2));
        let long = (0..END, 0..END).prop_map(|(start, end)| start..end);
        let range = prop_oneof![200 => short, 1 => long];
        prop::collection::vec(range, 0..600).prop_map(|ranges| {
            (
                ranges.iter().cloned().collect(),
                ranges.into_iter().flatten().collect(),
            )
        })
    }

    fn of_model<'a>(model: impl Iterator<Item = &'a u32>) -> IndexSet {
        model.map(|index| *index..index + 1).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_set_behaves_like_its_model((a, model) in any_set(), (b, other) in any_set()) {
            prop_assert!(a.iter().eq(model.iter().copied()));
            prop_assert_eq!(a.len() as usize, model.len());
            prop_assert!((0..END + 1).all(|index| a.contains(index) == model.contains(&index)));
            prop_assert_eq!(a.last(), model.last().copied());
            for end in [0, BITS, END / 3, END] {
                prop_assert_eq!(a.last_missing(end), (0..end).rfind(|index| !model.contains(index)));
            }
            let ranges = Vec::from_iter(a.ranges());
            prop_assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
            prop_assert_eq!(a.union(&b), of_model(model.union(&other)));
            prop_assert_eq!(a.difference(&b), of_model(model.difference(&other)));
            prop_assert_eq!(a.intersection(&b), of_model(model.intersection(&other)));
            prop_assert_eq!(&a.to_string().parse::<IndexSet>().unwrap(), &a);
            prop_assert!(a.to_stored().len() <= IndexSet::max_stored_size(END));
            prop_assert_eq!(IndexSet::from_stored(&a.to_stored()), Ok(a));
        }
    }

    #[test]
    fn every_second_index_of_a_million_takes_167_kb() {
        let set: IndexSet = (0..500_000)
            .map(|half| 2 * half + 1..2 * half + 2)
            .collect();
        assert_eq!(set.to_stored().len(), 166_675);
        assert!(IndexSet::from_stored(&set.to_stored()) == Ok(set));
    }

    #[test]
    fn a_bitmap_has_the_lowest_bit_first() {
        let set = IndexSet::from_stored("bitmap:BQAAAAAAAACAAA==").unwrap();
        assert_eq!(set.to_string(), "0,2,71");
    }

    #[test]
    fn a_small_change_copies_only_the_block_that_it_touches() {
        let set: IndexSet = (0..50_000).map(|half| 2 * half..2 * half + 1).collect();
        let changed = set.union(&(7..8).into()).difference(&(8..9).into());
        let is_copied = |pair: &(&Block, &Block)| match pair {
            (Block::Mixed { bits: a, .. }, Block::Mixed { bits: b, .. }) => !Arc::ptr_eq(a, b),
            _ => true,
        };
        assert_eq!(
            set.blocks
                .iter()
                .zip(&changed.blocks)
                .filter(is_copied)
                .count(),
            1
        );
    }

    #[test]
    fn text_may_be_in_any_order_and_an_error_names_the_part() {
        assert_eq!(
            "20, 3,17 - 19".parse::<IndexSet>().unwrap().to_stored(),
            "3,17-20"
        );
        for part in ["x", "5-3", "-1", "1-", "10000000", "4294967295", ""] {
            assert_eq!(
                format!("1,{part}").parse::<IndexSet>(),
                Err(ParseError(part.into()))
            );
        }
    }
}
