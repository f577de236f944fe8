//! Kubernetes' strategic merge patch, applied locally and to JSON, so that unknown fields survive.
//!
//! The results are those of `kubectl patch --local`, including its oddities: a new item of a list and
//! anything that replaces its original are taken as written, with their nulls and directives.
//!
//! This implementation differs where kubectl refuses an unknown field, crashes, or answers by
//! accident:
//!
//! - A merge key must be a scalar, and `$deleteFromPrimitiveList` a list of scalars.
//! - A value that is both added to a list and deleted from it is deleted.
//! - A value that a set holds twice keeps its first place.
//! - An empty `$setElementOrder` orders nothing.
//! - A directive in the original is only data.

mod list;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use serde_json::Value;

use crate::template::Object;
use table::{Fields, Strategy};

const PATCH: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const DELETE_FROM: &str = "$deleteFromPrimitiveList";
const SET_ORDER: &str = "$setElementOrder";

/// Says which lists of a document merge, and by what key.
#[derive(Clone, Copy, Debug)]
pub struct Schema(Fields);

impl Schema {
    /// The metadata and spec of a Pod or a pod template.
    pub const POD: Self = Self(table::POD);
    /// A stored Pod, whose conditions merge too.
    pub(crate) const POD_WITH_STATUS: Self = Self(&[
        table::POD[0],
        table::POD[1],
        (
            "status",
            Strategy::Object(&[("conditions", Strategy::Keyed("type", &[]))]),
        ),
    ]);
    /// A sandbox's task template, in which only `spec.process.env` merges.
    pub const TASK: Self = Self(table::TASK);
}

/// Why a patch does not apply. An index in the path counts the patch's items, unless the message
/// says that the original is at fault.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{}: {fault}", .path.strip_prefix('.').unwrap_or("the top level"))]
pub struct Error {
    /// Each caller prepends its part as the error is returned, so a patch that applies builds no path.
    path: String,
    fault: String,
}

impl Error {
    fn new(fault: impl Into<String>) -> Self {
        Self {
            path: String::new(),
            fault: fault.into(),
        }
    }

    fn in_field(self, name: &str) -> Self {
        Self {
            path: format!(".{}{}", name.escape_debug(), self.path),
            ..self
        }
    }

    fn in_item(self, index: usize) -> Self {
        Self {
            path: format!("[{index}]{}", self.path),
            ..self
        }
    }

    fn in_original(self) -> Self {
        Self {
            fault: format!("in the original, {}", self.fault),
            ..self
        }
    }
}

/// Applies `patch` to `original`. Each must be an object, or null for an empty one.
pub fn apply(original: &Value, patch: &Value, schema: Schema) -> Result<Value, Error> {
    let empty = Object::new();
    let [original, patch] = [original, patch].map(|document| match document {
        Value::Object(object) => Ok(object),
        Value::Null => Ok(&empty),
        _ => Err(Error::new("an object is required")),
    });
    let mut merged = original.map_err(Error::in_original)?.clone();
    merge_object(&mut merged, patch?, schema.0)?;
    Ok(merged.into())
}

fn merge_object(target: &mut Object, patch: &Object, fields: Fields) -> Result<(), Error> {
    if let Some(directive) = patch.get(PATCH) {
        *target = match Directive::parse(directive)? {
            Directive::Delete => Object::new(),
            Directive::Replace => patch.clone(),
        };
        target.remove(PATCH);
        return Ok(());
    }
    if let Some(names) = patch.get(RETAIN_KEYS) {
        retain_keys(target, patch, names)?;
    }
    let mut ordered = HashSet::new();
    for (directive, name, order) in list_directives(patch, SET_ORDER) {
        let (name, order) = (
            name?,
            as_list(order).map_err(|error| error.in_field(directive))?,
        );
        list::merge_in_order(
            target,
            name,
            patch.get(name),
            order,
            Strategy::of(fields, name),
        )?;
        ordered.insert(name);
    }
    for (name, value) in patch {
        if !is_directive(name) && !ordered.contains(name.as_str()) {
            merge_field(target, name, value, Strategy::of(fields, name))
                .map_err(|error| error.in_field(name))?;
        }
    }
    for (directive, name, unwanted) in list_directives(patch, DELETE_FROM) {
        let name = name?;
        let unwanted = as_list(unwanted).map_err(|error| error.in_field(directive))?;
        let keys = list::keys(unwanted, None).map_err(|error| error.in_field(directive))?;
        if let Some(Value::Array(items)) = target.get_mut(name) {
            list::check_scalars(items, unwanted).map_err(|error| error.in_field(name))?;
            let keys = HashSet::<_>::from_iter(keys);
            items.retain(|item| !keys.contains(item));
        }
    }
    Ok(())
}

fn merge_field(
    target: &mut Object,
    name: &str,
    patch: &Value,
    strategy: Option<Strategy>,
) -> Result<(), Error> {
    match (target.get_mut(name), patch) {
        (Some(Value::Object(object)), Value::Object(patch)) => {
            let fields = if let Some(Strategy::Object(fields)) = strategy {
                fields
            } else {
                &[]
            };
            merge_object(object, patch, fields)?;
        }
        (Some(Value::Array(items)), Value::Array(patch)) => {
            list::merge(items, patch, strategy)?;
        }
        _ => {
            match without_directives(patch, Nulls::Drop).filter(|value| !value.is_null()) {
                Some(value) => target.insert(name.into(), value),
                None => target.remove(name),
            };
        }
    }
    Ok(())
}

fn retain_keys(target: &mut Object, patch: &Object, names: &Value) -> Result<(), Error> {
    let names = as_list(names).map_err(|error| error.in_field(RETAIN_KEYS))?;
    let names: HashSet<_> = names.iter().filter_map(Value::as_str).collect();
    let mut set = patch
        .iter()
        .filter(|(name, value)| !value.is_null() && !is_directive(name));
    if let Some((name, _)) = set.find(|(name, _)| !names.contains(name.as_str())) {
        return Err(
            Error::new(format!("the field is set, but {RETAIN_KEYS} leaves it out")).in_field(name),
        );
    }
    target.retain(|name, _| names.contains(name.as_str()));
    Ok(())
}

/// The value of `$patch`.
enum Directive {
    Delete,
    Replace,
}

impl Directive {
    fn parse(value: &Value) -> Result<Self, Error> {
        match value.as_str() {
            Some("delete") => Ok(Self::Delete),
            Some("replace") => Ok(Self::Replace),
            _ => Err(Error::new(format!(
                r#"{PATCH} must be "delete" or "replace""#
            ))),
        }
    }
}

fn is_directive(name: &str) -> bool {
    name == RETAIN_KEYS || name.starts_with(SET_ORDER) || name.starts_with(DELETE_FROM)
}

/// Each directive of the form `prefix/list`: its full name, the list's name, and its value.
fn list_directives<'a>(
    patch: &'a Object,
    prefix: &'static str,
) -> impl Iterator<Item = (&'a str, Result<&'a str, Error>, &'a Value)> {
    patch.iter().filter_map(move |(directive, value)| {
        let malformed = || Error::new(format!("the form is {prefix}/LIST")).in_field(directive);
        let name = directive
            .strip_prefix(prefix)?
            .strip_prefix('/')
            .ok_or_else(malformed);
        Some((directive.as_str(), name, value))
    })
}

fn as_list(value: &Value) -> Result<&[Value], Error> {
    value
        .as_array()
        .map(Vec::as_slice)
        .ok_or_else(|| Error::new("a list is required"))
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Nulls {
    Drop,
    Keep,
}

/// Returns the value to store for a part of a patch that has no counterpart in the original. An
/// object that holds `$patch` is dropped, even if the directive is `replace`.
fn without_directives(value: &Value, nulls: Nulls) -> Option<Value> {
    match value {
        Value::Object(object) => {
            let fields = object
                .iter()
                .filter(|(_, value)| nulls == Nulls::Keep || !value.is_null());
            if fields.clone().any(|(name, _)| name == PATCH) {
                return None;
            }
            Some(
                fields
                    .filter_map(|(name, value)| Some((name, without_directives(value, nulls)?)))
                    .collect(),
            )
        }
        Value::Array(items) => Some(
            items
                .iter()
                .filter_map(|item| without_directives(item, nulls))
                .collect(),
        ),
        scalar => Some(scalar.clone()),
    }
}
