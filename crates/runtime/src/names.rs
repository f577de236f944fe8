//! Names for the objects that a controller creates.

use std::hash::Hasher;

use drover_core::{
    meta::MetaExt,
    names::{LABEL_LIMIT, SUFFIX_LENGTH},
};
use fnv::FnvHasher;

use crate::{View, Write};

const SALT_ANNOTATION: &str = "drover.dev/name-salt";

/// A suffix like those of `generateName`, but the same for the same `parts`, so that a create that
/// is sent twice makes only one object.
pub fn suffix<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let base = ALPHABET.len() as u64;
    std::iter::successors(Some(number(parts)), |rest| Some(rest / base))
        .take(SUFFIX_LENGTH)
        .map(|rest| char::from(ALPHABET[(rest % base) as usize]))
        .collect()
}

/// A hash of `parts`. It is the same in every release.
pub fn number<'a>(parts: impl IntoIterator<Item = &'a str>) -> u64 {
    let mut hasher = FnvHasher::default();
    for part in parts {
        hasher.write(part.as_bytes());
        hasher.write(&[0]);
    }
    hasher.finish()
}

/// A 64-bit hash of `text`, in hexadecimal. It is the same in every release.
pub fn hash(text: &str) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(text.as_bytes());
    format!("{:016x}", hasher.finish())
}

/// The salt that is hashed into the name suffixes of `owner`'s children. Only [`renew_salt`]
/// changes the salt.
pub fn salt(owner: &impl View) -> &str {
    owner.annotation(SALT_ANNOTATION).unwrap_or_default()
}

/// Gives `owner`'s future children other names. Use it when another object has a name that a child needs.
///
/// Skipping the taken name would not be safe. The name becomes free when that object is gone, so the retry of
/// a create would choose differently, and a first attempt that is applied late would make a second child.
pub fn renew_salt(owner: &impl View) -> Write {
    Write::annotate(owner, SALT_ANNOTATION, Some(&suffix([salt(owner)]))).tagged("salt")
}

/// `<prefix>-<suffix>`, with the prefix cut so that the whole fits [`LABEL_LIMIT`].
pub fn join(prefix: &str, suffix: &str) -> String {
    let room = LABEL_LIMIT.saturating_sub(suffix.len() + 1);
    format!(
        "{}-{suffix}",
        prefix[..prefix.floor_char_boundary(room)].trim_end_matches('.')
    )
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn suffixes_repeat_for_the_same_parts_only() {
        assert_eq!(suffix(["uid", "1"]), suffix(["uid", "1"]));
        assert_ne!(suffix(["a", "bc"]), suffix(["ab", "c"]));
        let distinct: HashSet<_> = (0..500).map(|i| suffix(["uid", &i.to_string()])).collect();
        assert_eq!(distinct.len(), 500);
    }

    #[test]
    fn a_long_prefix_is_cut_to_a_legal_name() {
        assert_eq!(join(&"a".repeat(99), "bcdfg").len(), LABEL_LIMIT);
        assert!(join(&format!("{}.b", "a".repeat(56)), "bcdfg").ends_with("a-bcdfg"));
    }
}
