//! The text of an array's items, as the controller and its clients both read it.

use std::{collections::HashMap, fmt, hash::Hasher};

use fnv::FnvHasher;
use serde::{
    Deserializer as _,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{ItemFormat, MatrixVariable};

/// The most items in an array.
pub const MAX_ITEMS: u32 = 1_000_000;
/// The most bytes in one item.
pub const MAX_ITEM_BYTES: usize = 64 << 10;
/// The most bytes in the items of one job. A pod's annotations, which carry them, may have twice as much.
pub const MAX_JOB_BYTES: usize = 128 << 10;
/// The most ConfigMaps that the items of an array can come from.
pub const MAX_SOURCES: usize = 256;
/// The variable that holds a job's item. Each field of a JSON item has a variable that starts with this name.
pub const ITEM_VARIABLE: &str = "DROVER_ITEM";

/// Why a line cannot be an item. The message follows the words "line N".
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum InvalidItem {
    /// The line is longer than [`MAX_ITEM_BYTES`].
    #[error("has more than {MAX_ITEM_BYTES} bytes")]
    TooLong,
    /// The line or one of its fields has a NUL character.
    #[error("has a NUL character, which a variable cannot hold")]
    Nul,
    /// The format is JSON, and the line is not an object.
    #[error("is not a JSON object")]
    NotAnObject,
    /// Two fields have the same [variable](field_variable).
    #[error("has the fields {0:?} and {1:?}, which would both be the variable {variable}; rename one", variable = field_variable(.0))]
    SameVariable(String, String),
}

/// The name of the variable for a field of a JSON item, such as `DROVER_ITEM_FIRST_NAME` for `first name`. A shell
/// knows only ASCII names, so any other character becomes its code point, such as `U00E9`.
pub fn field_variable(field: &str) -> String {
    let mut name = format!("{ITEM_VARIABLE}_");
    for c in field.chars() {
        match c {
            _ if c.is_ascii_alphanumeric() => name.push(c.to_ascii_uppercase()),
            _ if c.is_ascii() => name.push('_'),
            _ => name += &format!("U{:04X}", u32::from(c)),
        }
    }
    name
}

/// The hash by which `status.array.sources` recognises the text of a ConfigMap. It is 64-bit FNV-1a.
pub fn items_hash(text: &str) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(text.as_bytes());
    format!("{:016x}", hasher.finish())
}

/// The items in the text of a ConfigMap, each with the number of its line.
pub fn item_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty())
}

/// Checks that a job can get `line` as its item.
pub fn check_item(line: &str, format: Option<ItemFormat>) -> Result<(), InvalidItem> {
    if line.len() > MAX_ITEM_BYTES {
        return Err(InvalidItem::TooLong);
    }
    if line.contains('\0') {
        return Err(InvalidItem::Nul);
    }
    if format == Some(ItemFormat::Json) {
        let mut variables = HashMap::new();
        for (field, value) in item_fields(line)? {
            if value.contains('\0') {
                return Err(InvalidItem::Nul);
            }
            if let Some(earlier) = variables.insert(field_variable(&field), field.clone()) {
                return Err(InvalidItem::SameVariable(earlier, field));
            }
        }
    }
    Ok(())
}

/// The fields of a JSON item, in their order. A string loses its quotes, null is empty, and any other value is
/// its JSON as it was written, so that no number is rounded.
pub fn item_fields(line: &str) -> Result<Vec<(String, String)>, InvalidItem> {
    struct Fields;
    impl<'de> Visitor<'de> for Fields {
        type Value = Vec<(String, String)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut fields = Vec::new();
            while let Some((name, raw)) = map.next_entry::<String, &RawValue>()? {
                let text = serde_json::from_str::<Option<String>>(raw.get());
                fields.push((
                    name,
                    text.map_or_else(|_| raw.get().to_owned(), Option::unwrap_or_default),
                ));
            }
            Ok(fields)
        }
    }
    let mut json = serde_json::Deserializer::from_str(line);
    let fields = json
        .deserialize_map(Fields)
        .and_then(|fields| json.end().map(|()| fields));
    fields.map_err(|_| InvalidItem::NotAnObject)
}

/// The JSON item that has these fields, in their order.
pub fn item_with_fields<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let field = |(name, value): (&str, &str)| {
        format!("{}:{}", serde_json::json!(name), serde_json::json!(value))
    };
    format!(
        "{{{}}}",
        fields.into_iter().map(field).collect::<Vec<_>>().join(",")
    )
}

/// The name and the value of each variable in the item `index` of a matrix.
pub fn matrix_item(matrix: &[MatrixVariable], index: u32) -> Vec<(&str, &str)> {
    let (mut rest, mut values) = (index as usize, Vec::new());
    for variable in matrix.iter().rev() {
        let count = variable.values.len().max(1);
        values.extend(
            variable
                .values
                .get(rest % count)
                .map(|value| (&*variable.name, &**value)),
        );
        rest /= count;
    }
    values.reverse();
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_keep_their_order_and_their_digits() {
        let fields =
            item_fields(r#"{"z": "a\nb", "id": 12345678901234567890123, "n": null, "x": [1.50]}"#);
        let expected = [
            ("z", "a\nb"),
            ("id", "12345678901234567890123"),
            ("n", ""),
            ("x", "[1.50]"),
        ];
        assert_eq!(
            fields.unwrap(),
            expected.map(|(name, value)| (name.to_owned(), value.to_owned()))
        );
    }

    #[test]
    fn variable_names_and_stored_hashes_never_change() {
        assert_eq!(field_variable("café no.1"), "DROVER_ITEM_CAFU00E9_NO_1");
        assert_eq!(items_hash("a"), "af63dc4c8601ec8c");
    }

    #[test]
    fn a_line_that_no_variable_can_hold_is_refused() {
        let check = |line: &str| check_item(line, Some(ItemFormat::Json)).unwrap_err();
        assert_eq!(
            check(r#"{"a b": 1, "A_b": 2}"#),
            InvalidItem::SameVariable("a b".into(), "A_b".into())
        );
        assert_eq!(
            check(r#"{"a": 1, "a": 2}"#),
            InvalidItem::SameVariable("a".into(), "a".into())
        );
        assert_eq!(check(r#"{"a": "\u0000"}"#), InvalidItem::Nul);
        assert_eq!(check("{} {}"), InvalidItem::NotAnObject);
        assert_eq!(check(&" ".repeat(MAX_ITEM_BYTES + 1)), InvalidItem::TooLong);
    }
}
