//! Reads lists in templates, which are carried as JSON.

use serde_json::Value;

/// The items of `list`. A value that is missing, or is not an array, has none.
pub(super) fn items<'a>(list: impl Into<Option<&'a Value>>) -> &'a [Value] {
    match list.into() {
        Some(Value::Array(items)) => items,
        _ => &[],
    }
}
