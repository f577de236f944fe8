//! The API server's rules for names and labels.

/// The longest label value, and so the longest name of an object that a label refers to.
pub const LABEL_LIMIT: usize = 63;

/// The length of the suffix that `generateName` adds.
pub const SUFFIX_LENGTH: usize = 5;

/// Whether `name` is a DNS subdomain, as most kinds require. Such a name is also safe in a URL and
/// in a selector.
pub fn is_dns_subdomain(name: &str) -> bool {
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
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dns_subdomain_has_no_character_that_is_special_in_a_url_or_a_selector() {
        assert!(is_dns_subdomain("a-1.b"));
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
            assert!(!is_dns_subdomain(illegal), "{illegal}");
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
}
