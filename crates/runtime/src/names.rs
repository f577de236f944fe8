//! Names for the objects that a controller creates.

use std::hash::Hasher;

use drover_core::meta::MetaExt;
use fnv::FnvHasher;
use serde_json::json;

use crate::{View, Write};

const SALT_ANNOTATION: &str = "drover.dev/name-salt";

/// The longest label value, and so the longest name of an object that a label refers to.
pub const LABEL_LIMIT: usize = 63;

/// The length of a [`suffix`].
pub const SUFFIX_LENGTH: usize = 5;

/// A suffix like those of `generateName`, but the same for the same `parts`, so that a create that
/// is sent twice makes one object.
pub fn suffix<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let mut hasher = FnvHasher::default();
    for part in parts {
        hasher.write(part.as_bytes());
        hasher.write(&[0]);
    }
    let base = ALPHABET.len() as u64;
    std::iter::successors(Some(hasher.finish()), |rest| Some(rest / base))
        .take(SUFFIX_LENGTH)
        .map(|rest| char::from(ALPHABET[(rest % base) as usize]))
        .collect()
}

/// A part for the suffixes of `owner`'s children, which changes only by [`renew_salt`].
pub fn salt(owner: &impl View) -> &str {
    owner.annotation(SALT_ANNOTATION).unwrap_or_default()
}

/// Gives `owner`'s later children other names, for when a child that is leaving has one that is needed.
///
/// Merely passing over that name would not do. It is free again once the child has gone, so the retry of
/// a create would choose differently, and a first attempt that lands late would make a second object.
pub fn renew_salt(owner: &impl View) -> Write {
    Write::patch(
        owner,
        json!({"metadata": {"annotations": {SALT_ANNOTATION: suffix([salt(owner)])}}}),
    )
}

/// Whether most kinds allow `name`. One that they allow is also safe in a URL and in a selector.
pub fn is_legal(name: &str) -> bool {
    let is_part = |part: &str| {
        !(part.is_empty() || part.starts_with('-') || part.ends_with('-'))
            && part
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    name.len() <= 253 && name.split('.').all(is_part)
}

/// Whether `value` can be a label's value.
pub fn is_label_value(value: &str) -> bool {
    value.len() <= LABEL_LIMIT
        && value
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && value.trim_matches(['-', '_', '.']) == value
}

/// Whether `key` can be a label's key.
pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_legal) && !name.is_empty() && is_label_value(name)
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
    fn a_legal_name_has_nothing_that_a_url_or_a_selector_would_read() {
        assert!(is_legal("a-1.b"));
        for illegal in [
            "",
            "..",
            "a/b",
            "a?b",
            "a,b",
            "A",
            "a-",
            "a..b",
            &"a".repeat(254),
        ] {
            assert!(!is_legal(illegal), "{illegal}");
        }
    }

    #[test]
    fn labels_follow_the_api_servers_rules() {
        assert!(["", "A_b.c-1"].into_iter().all(is_label_value));
        assert!(
            !["a b", "-a", "a.", "a/b", "é", &"a".repeat(64)]
                .into_iter()
                .any(is_label_value)
        );
        assert!(["A", "x.io/A_b"].into_iter().all(is_label_key));
        assert!(
            !["", "x.io/", "/a", "X.io/a", "a/b/c"]
                .into_iter()
                .any(is_label_key)
        );
    }

    #[test]
    fn a_long_prefix_is_cut_to_a_legal_name() {
        assert_eq!(join(&"a".repeat(99), "bcdfg").len(), LABEL_LIMIT);
        assert!(join(&format!("{}.b", "a".repeat(56)), "bcdfg").ends_with("a-bcdfg"));
    }
}
