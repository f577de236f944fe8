//! The short hashes that are stored in names, labels and annotations.

use serde_json::Value;
use sha2::{Digest, Sha256};

/// The first `digits` hexadecimal digits of the SHA-256 of `text`.
pub(crate) fn sha256_prefix(text: &str, digits: usize) -> String {
    hex_prefix(&Sha256::digest(text), digits)
}

fn hex_prefix(bytes: &[u8], digits: usize) -> String {
    let prefix = bytes.iter().take(digits / 2);
    prefix.map(|byte| format!("{byte:02x}")).collect()
}

/// The hash of a template and its patches. Null fields do not count, since a merge patch drops
/// them.
pub(crate) fn template_hash(template: Option<&Value>, patches: Option<&Value>) -> String {
    fn add(digest: &mut Sha256, value: &Value) {
        match value {
            Value::Object(fields) => {
                digest.update("{");
                for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
                    digest.update(key);
                    digest.update(":");
                    add(digest, value);
                }
                digest.update("}");
            }
            Value::Array(items) => {
                digest.update("[");
                items.iter().for_each(|item| add(digest, item));
                digest.update("]");
            }
            scalar => digest.update(format!("{scalar},")),
        }
    }
    let mut digest = Sha256::new();
    for part in [template, patches] {
        add(&mut digest, part.unwrap_or(&Value::Null));
    }
    hex_prefix(&digest.finalize(), 16)
}
