//! Derives a chart's `values.schema.json` from its default values.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

/// The keywords to add to the schema of a value, by the value's path.
pub(super) type Constraints = BTreeMap<String, Map<String, Value>>;

pub(super) fn of_values(values: &Value, constraints: &Constraints) -> Value {
    let mut schema = schema("", values, constraints);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    // A parent chart passes the values `global` and `enabled` to its subcharts.
    schema["properties"]["global"] = json!({"type": "object"});
    schema["properties"]["enabled"] = json!({"type": "boolean"});
    schema
}

/// Derives the JSON schema of the value at `path` from its default, and adds its `constraints`.
fn schema(path: &str, default: &Value, constraints: &Constraints) -> Value {
    let mut schema = match default {
        Value::Object(fields) if !fields.is_empty() => {
            let field = |(key, value)| {
                (
                    key,
                    schema(
                        format!("{path}.{key}").trim_start_matches('.'),
                        value,
                        constraints,
                    ),
                )
            };
            json!({"type": "object", "additionalProperties": false, "properties": Value::from_iter(fields.iter().map(field))})
        }
        Value::Object(_) => json!({"type": "object"}),
        Value::Array(_) => json!({"type": "array"}),
        Value::Bool(_) => json!({"type": "boolean"}),
        Value::Number(_) => json!({"type": "integer"}),
        Value::String(_) | Value::Null => json!({"type": "string"}),
    };
    constraints
        .get(path)
        .into_iter()
        .flatten()
        .for_each(|(key, value)| schema[key] = value.clone());
    schema
}
