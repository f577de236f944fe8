//! Reads parts of pods and templates that the controller handles as JSON. A part that is missing or
//! has the wrong type counts as unset.

use drover_runtime::{json::items, template::Object};
use serde_json::Value;

/// Copies of the objects in the list at `field`.
pub(crate) fn objects(parent: &Object, field: &str) -> Vec<Object> {
    let items = items(parent.get(field));
    items.filter_map(Value::as_object).cloned().collect()
}

/// The number in `value`, if it is an integer above 0.
pub(crate) fn positive(value: &Value) -> Option<u32> {
    let number = u32::try_from(value.as_u64()?).ok()?;
    (number > 0).then_some(number)
}
