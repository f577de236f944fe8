//! Reads and prints JSON as Kubernetes does.

use serde_json::Value;

/// The items of `list`. A value that is missing, or is not an array, has none.
pub fn items<'a>(list: impl Into<Option<&'a Value>>) -> std::slice::Iter<'a, Value> {
    let list = list.into().and_then(Value::as_array);
    list.map(|list| list.iter()).unwrap_or_default()
}

/// Prints `value` compactly, with sorted keys and the escapes of Go's encoder.
///
/// The API server keeps some fields byte for byte, such as a ControllerRevision's `data`. If those
/// bytes are not the ones that it prints itself, any later patch seems to change them.
pub fn as_go_prints(value: &Value) -> String {
    let plain = value.to_string();
    let mut escaped = String::with_capacity(plain.len());
    for c in plain.chars() {
        match c {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                escaped += &format!("\\u{:04x}", u32::from(c))
            }
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_are_sorted_and_html_is_escaped() {
        assert_eq!(
            super::as_go_prints(&serde_json::json!({"b": "x & y", "a": 1})),
            r#"{"a":1,"b":"x \u0026 y"}"#
        );
    }
}
