//! The lists of a strategic merge patch: how they merge, and the order in which their items end up.

use std::{
    collections::{HashMap, HashSet},
    mem::{discriminant, take},
};

use serde_json::Value;

use super::{
    Directive, Error, Nulls, PATCH, SET_ORDER, as_list, merge_object,
    table::{Fields, Strategy},
    without_directives,
};
use crate::template::Object;

/// The position of the first item with each merge key in a list.
type Positions = HashMap<Value, usize>;

/// Merges `patch` into `items`. Returns the positions that a `$setElementOrder` treats as the original ones.
pub fn merge(
    items: &mut Vec<Value>,
    patch: &[Value],
    strategy: Option<Strategy>,
) -> Result<Positions, Error> {
    match strategy {
        Some(Strategy::Keyed(key, fields) | Strategy::KeyedUnions(key, fields)) => {
            merge_keyed(items, patch, key, fields)
        }
        Some(Strategy::Set) => {
            check_scalars(items, patch)?;
            let before = positions(&*items);
            let mut seen = HashSet::new();
            *items = items
                .iter()
                .chain(patch)
                .filter(|item| seen.insert(*item))
                .cloned()
                .collect();
            sort_items(items, None, &positions(patch), &before)?;
            Ok(before)
        }
        Some(Strategy::Object(_)) | None => {
            *items = patch.to_vec();
            Ok(Positions::new())
        }
    }
}

fn merge_keyed(
    items: &mut Vec<Value>,
    patch: &[Value],
    key: &str,
    fields: Fields,
) -> Result<Positions, Error> {
    let (mut changes, mut deleted, mut replace) = (Vec::new(), HashSet::new(), false);
    for (index, item) in patch.iter().enumerate() {
        let in_this_item = |error: Error| error.in_item(index);
        match item
            .get(PATCH)
            .map(Directive::parse)
            .transpose()
            .map_err(in_this_item)?
        {
            None => changes.push((index, key_of(item, Some(key)).map_err(in_this_item)?, item)),
            Some(Directive::Delete) => {
                _ = deleted.insert(key_of(item, Some(key)).map_err(in_this_item)?)
            }
            Some(Directive::Replace) => replace = true,
        }
    }
    let wanted = positions(changes.iter().map(|(_, id, _)| *id));
    if replace {
        *items = changes.iter().map(|(_, _, item)| (*item).clone()).collect();
        sort_items(items, Some(key), &wanted, &Positions::new())?;
        return Ok(wanted);
    }

    let length = keys(items, Some(key)).map_err(Error::in_original)?.len();
    items.retain(|item| !deleted.contains(&item[key]));
    let before = positions(items.iter().map(|item| &item[key]));
    let mut current = before.clone();
    for (index, id, change) in changes {
        // Of several items with one key, such as a port's TCP and UDP, only the first is patched.
        match (
            current
                .get(id)
                .and_then(|position| items.get_mut(*position)),
            change,
        ) {
            (Some(Value::Object(item)), Value::Object(change)) => {
                merge_object(item, change, fields).map_err(|error| error.in_item(index))?;
            }
            _ => {
                current.insert(id.clone(), items.len());
                items.push(change.clone());
            }
        }
    }
    sort_items(items, Some(key), &wanted, &before)?;
    // Kubernetes edits the original in place, so a new item that fills the room left by a deleted
    // one is treated as an old one. `kubectl apply` sends such a patch for every renamed item.
    current.retain(|_, position| *position < length);
    Ok(current)
}

/// Merges the list `name` of `target` with its patch, if it has one, and obeys `$setElementOrder`.
pub fn merge_in_order(
    target: &mut Object,
    name: &str,
    patch: Option<&Value>,
    order: &[Value],
    strategy: Option<Strategy>,
) -> Result<(), Error> {
    if patch.is_none() && !target.contains_key(name) {
        return Ok(());
    }
    let key = strategy.and_then(Strategy::merge_key);
    let order = keys(order, key).map_err(|error| error.in_field(&format!("{SET_ORDER}/{name}")))?;
    let items = ordered(target.remove(name), patch, &order, strategy)
        .map_err(|error| error.in_field(name))?;
    target.insert(name.into(), items.into());
    Ok(())
}

fn ordered(
    original: Option<Value>,
    patch: Option<&Value>,
    order: &[&Value],
    strategy: Option<Strategy>,
) -> Result<Vec<Value>, Error> {
    let key = strategy.and_then(Strategy::merge_key);
    let is_new = original.is_none();
    let mut items = match original {
        None => Vec::new(),
        Some(Value::Array(items)) => items,
        Some(_) => return Err(Error::new("a list is required").in_original()),
    };
    let changes = patch.map(as_list).transpose()?.unwrap_or_default();
    if items.is_empty() && changes.is_empty() {
        return Err(Error::new(format!("{SET_ORDER} has no items to order")));
    }
    if key.is_none() {
        check_scalars(&items, changes)?;
    }
    check_order(changes, order, key)?;
    let before = if is_new {
        items.extend(
            changes
                .iter()
                .filter_map(|item| without_directives(item, Nulls::Keep)),
        );
        Positions::new()
    } else if patch.is_some() {
        merge(&mut items, changes, strategy)?
    } else {
        positions(keys(&items, key).map_err(Error::in_original)?)
    };
    if !order.is_empty() {
        sort_items(&mut items, key, &positions(order.iter().copied()), &before)?;
    }
    Ok(items)
}

/// The patch's items, except deletions, must all be in `order`, and in that order.
fn check_order(patch: &[Value], order: &[&Value], key: Option<&str>) -> Result<(), Error> {
    if order.is_empty() {
        return Ok(());
    }
    let mut rest = order.iter();
    for (index, item) in patch.iter().enumerate() {
        let fits = match item.get(PATCH) {
            Some(directive) => directive == "delete" || rest.len() > 0,
            None => {
                let id = key_of(item, key).map_err(|error| error.in_item(index))?;
                rest.any(|listed| *listed == id)
            }
        };
        if !fits {
            return Err(
                Error::new(format!("{SET_ORDER} omits this item or has it earlier")).in_item(index),
            );
        }
    }
    Ok(())
}

/// Puts the items that `wanted` names in its order, and inserts the others by their old positions.
/// A new item has no old position, so it goes before the items that have not been inserted yet.
fn sort_items(
    items: &mut Vec<Value>,
    key: Option<&str>,
    wanted: &Positions,
    before: &Positions,
) -> Result<(), Error> {
    let (mut named, mut others) = (Vec::new(), Vec::new());
    for (index, item) in take(items).into_iter().enumerate() {
        let id = key_of(&item, key).map_err(|error| error.in_item(index))?;
        let old = before.get(id).copied();
        match wanted.get(id) {
            Some(position) => named.push((*position, old, item)),
            None => others.push((old, item)),
        }
    }
    named.sort_by_key(|(position, ..)| *position);
    others.sort_by_key(|(old, _)| *old);
    let mut others = others.into_iter().peekable();
    for (_, old, item) in named {
        while let Some((_, other)) = others.next_if(|(other, _)| other.is_some() && *other < old) {
            items.push(other);
        }
        items.push(item);
    }
    items.extend(others.map(|(_, other)| other));
    Ok(())
}

/// Both lists must hold scalars, all of one type.
pub fn check_scalars(original: &[Value], patch: &[Value]) -> Result<(), Error> {
    keys(original, None).map_err(Error::in_original)?;
    keys(patch, None)?;
    let types: HashSet<_> = original.iter().chain(patch).map(discriminant).collect();
    if types.len() > 1 {
        Err(Error::new("the items differ in type"))
    } else {
        Ok(())
    }
}

/// What identifies each item: its field `key`, or the item itself if there is no key.
pub fn keys<'a>(items: &'a [Value], key: Option<&str>) -> Result<Vec<&'a Value>, Error> {
    let id = |(index, item)| key_of(item, key).map_err(|error| error.in_item(index));
    items.iter().enumerate().map(id).collect()
}

fn key_of<'a>(item: &'a Value, key: Option<&str>) -> Result<&'a Value, Error> {
    let is_scalar =
        |value: &Value| matches!(value, Value::Bool(_) | Value::Number(_) | Value::String(_));
    let fault = match key {
        None if is_scalar(item) => return Ok(item),
        None => "a string, number or boolean is required".into(),
        Some(_) if !item.is_object() => "an object is required".into(),
        Some(key) => match &item[key] {
            id if is_scalar(id) => return Ok(id),
            Value::Null => format!("the merge key {key:?} is missing"),
            _ => format!("the merge key {key:?} must be a string, number or boolean"),
        },
    };
    Err(Error::new(fault))
}

fn positions<'a>(keys: impl IntoIterator<Item = &'a Value>) -> Positions {
    let mut positions = Positions::new();
    for (position, key) in keys.into_iter().enumerate() {
        positions.entry(key.clone()).or_insert(position);
    }
    positions
}
