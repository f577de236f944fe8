//! Joins a batch's jobs with their items and results, and renders them. This module does no I/O.

use std::{
    collections::{HashMap, HashSet},
    io, iter,
};

use drover_api::{
    batch::{ItemFormat, item_fields, item_lines, matrix_item},
    index_set::IndexSet,
};
use serde::{Serialize, Serializer};

use crate::{
    error::Error,
    object::{ArrayView, Object},
    render::{Cell, Table},
    terminal,
};

/// One job. Its serialized form is the output of `-o json`.
#[derive(Debug, Serialize)]
pub(crate) struct Row<'a> {
    job: String,
    pub(crate) phase: &'a str,
    /// The fields of the job's item. A line of text has the one field `item`, and a job with several items has `indexes`.
    #[serde(serialize_with = "as_map", skip_serializing_if = "Vec::is_empty")]
    item: Vec<(String, String)>,
    result: Option<&'a str>,
}

fn as_map<S: Serializer>(fields: &[(String, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(name, value)| (name, value)))
}

impl Row<'_> {
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.phase, "Succeeded" | "Failed" | "Stopped")
    }
}

/// Returns a row for each job. `sources` has the text of each of `spec.array.itemsFrom`, and `stored` has the
/// results by the names of their jobs.
pub(crate) fn rows<'a>(
    batch: &'a Object,
    sources: &[String],
    stored: &HashMap<&str, &'a str>,
) -> Vec<Row<'a>> {
    let row = |job: String, phase, item| Row {
        // The result of a job that runs again is removed only when its new run starts.
        result: stored
            .get(&*job)
            .copied()
            .filter(|_| matches!(phase, "Succeeded" | "Failed")),
        job,
        phase,
        item,
    };
    let listed = batch.jobs().map(|job| (job.name(), job.phase()));
    let Some(array) = batch.array() else {
        return listed
            .map(|(name, phase)| row(name.to_owned(), phase, Vec::new()))
            .collect();
    };
    let listed: HashMap<_, _> = listed.collect();
    let mut items = items(&array, sources);
    let layout = array.layout();
    let all = IndexSet::from(0..layout.items);
    let of_index = |index: u32| {
        let phase = listed
            .get(&*index.to_string())
            .copied()
            .unwrap_or_else(|| array.phase_without_entry(index));
        let item = match layout.items_per_job {
            1 => items.next().unwrap_or_default(),
            _ => vec![(
                "indexes".into(),
                IndexSet::from(layout.whole_jobs(index..index + 1)).to_string(),
            )],
        };
        row(index.to_string(), phase, item)
    };
    layout.jobs_in(&all).map(of_index).collect()
}

/// The fields of each item. The items of a source whose text is empty have none.
fn items<'a>(
    array: &'a ArrayView,
    sources: &'a [String],
) -> impl Iterator<Item = Vec<(String, String)>> {
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let of_matrix = (0..array.layout().items).filter(|_| !array.spec.matrix.is_empty());
    let of_matrix = of_matrix.map(move |index| {
        matrix_item(&array.spec.matrix, index)
            .into_iter()
            .map(owned)
            .collect()
    });
    let sources = array
        .spec
        .items_from
        .iter()
        .zip(&array.status.sources)
        .zip(sources);
    of_matrix.chain(sources.flat_map(move |((source, stored), text)| {
        let count = stored.items.try_into().unwrap_or(0);
        let fields = item_lines(text).map(move |(_, line)| match source.format {
            Some(ItemFormat::Json) => item_fields(line).unwrap_or_default(),
            _ => vec![owned(("item", line))],
        });
        fields.chain(iter::repeat(Vec::new())).take(count)
    }))
}

/// The header, and then the cells of each row.
pub(crate) fn cells<'a>(rows: &'a [Row<'_>]) -> impl Iterator<Item = Vec<&'a str>> {
    let mut seen = HashSet::new();
    let fields = rows
        .iter()
        .flat_map(|row| &row.item)
        .map(|(name, _)| &**name);
    let fields: Vec<_> = fields.filter(|name| seen.insert(*name)).collect();
    let header = [&["JOB", "PHASE"], &fields[..], &["RESULT"]].concat();
    iter::once(header).chain(rows.iter().map(move |row| {
        let value = |field: &&str| {
            row.item
                .iter()
                .find(|(name, _)| name == field)
                .map_or("", |(_, value)| value)
        };
        let result = row
            .result
            .unwrap_or_default()
            .trim_end_matches(['\r', '\n']);
        [&*row.job, row.phase]
            .into_iter()
            .chain(fields.iter().map(value))
            .chain([result])
            .collect()
    }))
}

pub(crate) fn table(rows: impl Iterator<Item = Vec<impl AsRef<str>>>) -> Result<String, Error> {
    let mut table = Table::default();
    rows.for_each(|row| table.row(row.into_iter().map(Cell::from)));
    table.finish()
}

pub(crate) fn csv(mut rows: impl Iterator<Item = Vec<impl AsRef<str>>>) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let mut write = || -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(&mut bytes);
        rows.try_for_each(|row| {
            writer.write_record(row.iter().map(|cell| csv_cell(cell.as_ref())))
        })?;
        writer.flush()
    };
    write().map_err(Error::Output)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Puts an apostrophe before a text that a spreadsheet would take for a formula. In some languages a spreadsheet
/// splits a CSV file at semicolons, so that a cell can also start within the text.
fn csv_cell(text: &str) -> String {
    let mut cell = String::new();
    for part in terminal::escape(text).split_inclusive([';', '\t', '\n']) {
        let value = part.trim_end_matches([';', '\t', '\n']);
        let is_number =
            value.ends_with(|c: char| c.is_ascii_digit()) && value.parse::<f64>().is_ok();
        if value
            .trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@'])
            && !is_number
        {
            cell.push('\'');
        }
        cell += part;
    }
    cell
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kind::Kind;

    fn batch() -> Object {
        let sources = json!([{"configMap": "gone", "key": "k"}, {"configMap": "a", "key": "k", "format": "JSON"}]);
        let array = json!({"items": 5, "next": 5, "queued": "4", "failed": "2", "sources": [{"items": 1, "hash": ""}, {"items": 4, "hash": ""}]});
        let status = json!({"array": array, "jobStatuses": [{"name": "3", "phase": "Running"}]});
        Object::fake(
            Kind::RadixBatch,
            "b",
            json!({"spec": {"array": {"itemsFrom": sources}}, "status": status}),
        )
    }

    #[test]
    fn each_result_stands_beside_its_own_item_and_stays_text() {
        let sources = [
            String::new(),
            "{\"n\":\"@a\"}\n{\"n\":\"b\"}\n{\"n\":-1.5}\n{\"m\":\"d\"}\n".into(),
        ];
        let stored = [
            ("0", "x,\ny\n"),
            ("1", " =1+1"),
            ("2", "\x1b[2Jbad"),
            ("4", "of an earlier run"),
        ]
        .into();
        let batch = batch();
        let rows = rows(&batch, &sources, &stored);
        assert_eq!(
            csv(cells(&rows)).unwrap(),
            "JOB,PHASE,n,m,RESULT\n0,Succeeded,,,\"x,\ny\"\n1,Succeeded,'@a,,' =1+1\n2,Failed,b,,\\u{1b}[2Jbad\n\
             3,Running,-1.5,,\n4,Waiting,,d,\n"
        );
        assert_eq!(csv_cell("x;=1;-2\n@y"), "x;'=1;-2\n'@y");
        assert!(!table(cells(&rows)).unwrap().contains('\x1b'));
        assert_eq!(
            json!(rows[1]),
            json!({"job": "1", "phase": "Succeeded", "item": {"n": "@a"}, "result": " =1+1"})
        );
    }
}
