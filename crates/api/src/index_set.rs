//! A set of indexes that stays small in an object's status, whatever its pattern.

use std::{borrow::Cow, fmt, ops::Range, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const BITMAP_PREFIX: &str = "bitmap:";
/// A text up to this length is stored even if a bitmap is shorter, because people can read it.
const READABLE_LENGTH: usize = 1024;

/// A set of indexes.
///
/// Its text is a list of inclusive ranges, such as `3,17-20`. Where that is long, the set is stored as
/// `bitmap:` and the base64 of one bit for each index, lowest bit first. A set of indexes below a million
/// therefore takes at most 167 KB.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct IndexSet {
    /// The ranges are sorted and not empty, and no two of them touch.
    ranges: Vec<Range<u32>>,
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
        self.ranges
            .iter()
            .map(|range| range.end - range.start)
            .sum()
    }

    /// Whether the set has no index.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Whether the set has `index`.
    pub fn contains(&self, index: u32) -> bool {
        let position = self.ranges.partition_point(|range| range.end <= index);
        self.ranges
            .get(position)
            .is_some_and(|range| range.start <= index)
    }

    /// The longest ranges of consecutive indexes, in order.
    pub fn ranges(&self) -> &[Range<u32>] {
        &self.ranges
    }

    /// The indexes, in order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.ranges.iter().cloned().flatten()
    }

    /// The indexes that are in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.ranges.iter().chain(&other.ranges).cloned().collect()
    }

    /// The indexes that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let (mut ranges, mut holes) = (Vec::new(), other.ranges.iter().peekable());
        for Range { mut start, end } in self.ranges.iter().cloned() {
            while let Some(hole) = holes.peek().filter(|hole| hole.start < end) {
                if start < hole.start {
                    ranges.push(start..hole.start);
                }
                start = start.max(hole.end);
                if hole.end > end {
                    break;
                }
                holes.next();
            }
            if start < end {
                ranges.push(start..end);
            }
        }
        Self { ranges }
    }

    /// The indexes that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    fn to_stored(&self) -> String {
        let end = self.ranges.last().map_or(0, |last| last.end);
        let limit = Self::max_stored_size(end);
        // Each range takes at least two bytes, so a long list need not be written to see that it is too long.
        if self.ranges.len() <= limit / 2 {
            let text = self.to_string();
            if text.len() <= limit {
                return text;
            }
        }
        let mut bits = vec![0_u8; (end as usize).div_ceil(8)];
        for index in self.iter() {
            bits[index as usize / 8] |= 1 << (index % 8);
        }
        format!("{BITMAP_PREFIX}{}", BASE64_STANDARD.encode(bits))
    }

    fn from_stored(text: &str) -> Result<Self, String> {
        let Some(encoded) = text.strip_prefix(BITMAP_PREFIX) else {
            return text.parse().map_err(|error: ParseError| error.to_string());
        };
        let bits = BASE64_STANDARD
            .decode(encoded)
            .map_err(|error| error.to_string())?;
        let mut set = Self::default();
        for (byte, first) in bits.into_iter().zip((0_u32..).step_by(8)) {
            for index in (0..8)
                .filter(|bit| byte >> bit & 1 == 1)
                .map(|bit| first + bit)
            {
                set.push(index..index + 1);
            }
        }
        Ok(set)
    }

    /// Adds a range that starts no lower than the last one.
    fn push(&mut self, range: Range<u32>) {
        match self.ranges.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => self.ranges.push(range),
        }
    }
}

impl From<Range<u32>> for IndexSet {
    fn from(range: Range<u32>) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range<u32>> for IndexSet {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        // This sort merges lists that are already sorted in linear time.
        ranges.sort_by_key(|range| range.start);
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.push(range));
        set
    }
}

impl FromStr for IndexSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last).then_some(first..last.checked_add(1)?)
        };
        let parts = text.split(',').filter(|_| !text.is_empty());
        parts
            .map(|part| parse(part).ok_or_else(|| ParseError(part.to_owned())))
            .collect()
    }
}

impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, range) in self.ranges.iter().enumerate() {
            write!(f, "{}{}", if position == 0 { "" } else { "," }, range.start)?;
            if range.len() > 1 {
                write!(f, "-{}", range.end - 1)?;
            }
        }
        Ok(())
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
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A set and a plain model of it. Long sets are stored as bitmaps.
    fn any_set() -> impl Strategy<Value = (IndexSet, BTreeSet<u32>)> {
        let range =
            (0..3000_u32, 0..5_u32).prop_map(|(start, length)| start..start + length.pow(2));
        prop::collection::vec(range, 0..400).prop_map(|ranges| {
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
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_set_behaves_like_its_model((a, model) in any_set(), (b, other) in any_set()) {
            prop_assert!(a.iter().eq(model.iter().copied()));
            prop_assert_eq!(a.len() as usize, model.len());
            prop_assert!((0..3020).all(|index| a.contains(index) == model.contains(&index)));
            prop_assert_eq!(a.union(&b), of_model(model.union(&other)));
            prop_assert_eq!(a.difference(&b), of_model(model.difference(&other)));
            prop_assert_eq!(a.intersection(&b), of_model(model.intersection(&other)));
            prop_assert_eq!(&a.to_string().parse::<IndexSet>().unwrap(), &a);
            prop_assert!(a.to_stored().len() <= IndexSet::max_stored_size(3020));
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
    fn text_may_be_in_any_order_and_an_error_names_the_part() {
        assert_eq!(
            "20, 3,17 - 19".parse::<IndexSet>().unwrap().to_stored(),
            "3,17-20"
        );
        for part in ["x", "5-3", "-1", "1-", "4294967295", ""] {
            assert_eq!(
                format!("1,{part}").parse::<IndexSet>(),
                Err(ParseError(part.into()))
            );
        }
    }
}
