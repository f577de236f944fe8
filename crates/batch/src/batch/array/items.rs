//! Counts an array's items, and gives each job its own as variables and as the payload.

use std::{collections::BTreeMap, ops::Range};

use drover_api::batch::{
    Array, ArrayStatus, ITEM_VARIABLE, ItemFormat, MAX_ITEMS, MAX_JOB_BYTES, field_variable,
    item_fields, item_with_fields, matrix_item,
};
use drover_core::conditions::Cause;
use drover_runtime::spec;

use super::sources::{MAX_LOADED, Sources};
use crate::{inputs::Blocked, reasons};

/// What a job gets of its items.
#[derive(Debug)]
pub(in crate::batch) struct JobInput {
    /// The values are escaped, so that the kubelet expands no `$(NAME)` in them.
    pub(in crate::batch) variables: BTreeMap<String, String>,
    /// One line for each item. The items of `count` are only their indexes, so those jobs get none.
    pub(in crate::batch) payload: Option<String>,
}

/// Records in `status` the sources that have been read, and at last the number of items.
pub(in crate::batch) fn count<'a>(
    array: &'a Array,
    status: &mut ArrayStatus,
    sources: &Sources<'a>,
) -> Result<(), Blocked> {
    if status.items.is_some() {
        return Ok(());
    }
    let unread = array.items_from.iter().skip(status.sources.len());
    let reads: Vec<_> = unread
        .take(MAX_LOADED)
        .map(|source| sources.get(source, None))
        .collect();
    for lines in reads {
        status.sources.push(lines?.status());
    }
    if status.sources.len() < array.items_from.len() {
        return Err(Blocked::Reading);
    }
    let items = match array.count {
        Some(count) => count.max(0) as usize,
        None if array.matrix.is_empty() => status
            .sources
            .iter()
            .map(|it| it.items.max(0) as usize)
            .sum(),
        None => array.matrix.iter().fold(1, |product: usize, it| {
            product.saturating_mul(it.values.len())
        }),
    };
    if items == 0 {
        return Err(Blocked::Terminal(Cause::new(
            reasons::INVALID_ITEMS,
            "spec.array has no items",
        )));
    }
    spec::within(
        "the number of items in spec.array",
        items,
        MAX_ITEMS as usize,
    )
    .map_err(Blocked::Terminal)?;
    status.items = items.try_into().ok();
    Ok(())
}

/// The input of the job that has the items `indexes`.
pub(in crate::batch) fn input<'a>(
    array: &'a Array,
    status: &ArrayStatus,
    indexes: Range<u32>,
    sources: &Sources<'a>,
) -> Result<JobInput, Blocked> {
    let mut variables = BTreeMap::from([
        ("DROVER_INDEX".to_owned(), indexes.start.to_string()),
        (
            "DROVER_LAST_INDEX".to_owned(),
            indexes.end.saturating_sub(1).to_string(),
        ),
    ]);
    // The last job of an array may have one item, and must still get it as the others do.
    let is_grouped = array.items_per_job.is_some_and(|size| size > 1);
    let mut payload = None;
    if array.count.is_none() {
        let mut text = String::new();
        let mut add = |line: &str| {
            text.extend([line, "\n"]);
            let what = "the size in bytes of the job's items";
            spec::within(what, text.len(), MAX_JOB_BYTES)
                .map_err(Blocked::Terminal)
                .map(drop)
        };
        let of_item = if array.matrix.is_empty() {
            from_sources(array, status, indexes, sources, &mut add)?
        } else {
            from_matrix(array, indexes, &mut add)?
        };
        variables.extend(of_item.into_iter().filter(|_| !is_grouped));
        payload = Some(text);
    }
    variables
        .values_mut()
        .for_each(|value| *value = value.replace('$', "$$"));
    Ok(JobInput { variables, payload })
}

type Variables = Vec<(String, String)>;

/// Passes the line of each item to `add`, and returns the variables of the last.
fn from_matrix(
    array: &Array,
    indexes: Range<u32>,
    add: &mut dyn FnMut(&str) -> Result<(), Blocked>,
) -> Result<Variables, Blocked> {
    let mut values = Vec::new();
    for index in indexes {
        values = matrix_item(&array.matrix, index);
        add(&item_with_fields(values.iter().copied()))?;
    }
    Ok(values
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect())
}

/// Passes the line of each item to `add`, and returns the variables of the last.
fn from_sources<'a>(
    array: &'a Array,
    status: &ArrayStatus,
    indexes: Range<u32>,
    sources: &Sources<'a>,
    add: &mut dyn FnMut(&str) -> Result<(), Blocked>,
) -> Result<Variables, Blocked> {
    let (mut first, mut used, mut last) = (0_u32, 0, None);
    for (source, stored) in array.items_from.iter().zip(&status.sources) {
        let end = first.saturating_add(stored.items.max(0).cast_unsigned());
        let wanted = indexes.start.max(first)..indexes.end.min(end);
        if !wanted.is_empty() {
            used += 1;
            spec::within(
                "the number of ConfigMap keys with the job's items",
                used,
                MAX_LOADED,
            )
            .map_err(Blocked::Terminal)?;
            let lines = sources.get(source, Some(stored))?;
            for line in wanted.filter_map(|index| lines.item((index - first) as usize)) {
                add(line)?;
                last = Some((line, source.format));
            }
        }
        first = end;
    }
    Ok(last
        .map(|(line, format)| variables_of_line(line, format))
        .unwrap_or_default())
}

fn variables_of_line(line: &str, format: Option<ItemFormat>) -> Variables {
    let mut variables = vec![(ITEM_VARIABLE.to_owned(), line.to_owned())];
    if format == Some(ItemFormat::Json) {
        let fields = item_fields(line).unwrap_or_default().into_iter();
        variables.extend(fields.map(|(field, value)| (field_variable(&field), value)));
    }
    variables
}
