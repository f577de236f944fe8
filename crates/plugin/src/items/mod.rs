//! Turns a user's CSV, JSON Lines or text file into the items of an array. This module does no I/O.

mod table;
#[cfg(test)]
mod tests;

use std::path::Path;

use clap::ValueEnum;
use drover_api::batch::{ItemFormat, MAX_ITEMS, check_item, item_lines};
use serde_json::value::RawValue;

/// How a file holds its items.
#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(crate) enum FileFormat {
    /// A header, and a row for each item
    Csv,
    /// A JSON object for each item
    Jsonl,
    /// A line for each item
    Text,
}

impl FileFormat {
    pub(crate) fn of_name(file: &Path) -> Option<Self> {
        match &*file.extension()?.to_ascii_lowercase().to_string_lossy() {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            "txt" => Some(Self::Text),
            _ => None,
        }
    }

    pub(crate) fn item_format(self) -> Option<ItemFormat> {
        (self != Self::Text).then_some(ItemFormat::Json)
    }
}

/// What the user has said about a CSV file.
#[derive(Default)]
pub(crate) struct CsvOptions {
    pub(crate) delimiter: Option<u8>,
    /// The names of the columns, if the file has no header.
    pub(crate) columns: Vec<String>,
    /// Whether the first row is the header even if it looks like data.
    pub(crate) has_header: bool,
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum ItemsError {
    #[error("line {0} {1}")]
    Line(usize, String),
    #[error("it has no items")]
    Empty,
    #[error("it has more than {MAX_ITEMS} items")]
    TooMany,
}

/// The items that have been read so far, each as one line of text.
struct Items {
    lines: Vec<String>,
    format: Option<ItemFormat>,
}

impl Items {
    /// Adds an item that starts on the file's line `number`.
    fn add(&mut self, number: usize, item: String) -> Result<(), ItemsError> {
        if self.lines.len() == MAX_ITEMS as usize {
            return Err(ItemsError::TooMany);
        }
        check_item(&item, self.format)
            .map_err(|fault| ItemsError::Line(number, fault.to_string()))?;
        self.lines.push(item);
        Ok(())
    }
}

/// Returns one line for each item. A row of a CSV file becomes a JSON object.
pub(crate) fn parse(
    bytes: &[u8],
    format: FileFormat,
    csv: &CsvOptions,
) -> Result<Vec<String>, ItemsError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Files that have been concatenated each keep their byte-order mark.
    let text = text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace("\n\u{feff}", "\n");
    if is_malformed {
        let line = text
            .lines()
            .position(|line| line.contains(char::REPLACEMENT_CHARACTER));
        return Err(ItemsError::Line(
            line.unwrap_or(0) + 1,
            "is not UTF-8; save the file as UTF-8".into(),
        ));
    }
    let mut items = Items {
        lines: Vec::new(),
        format: format.item_format(),
    };
    match format {
        FileFormat::Csv => table::read(&text, csv, &mut items)?,
        FileFormat::Jsonl => read_json(&text, &mut items)?,
        FileFormat::Text => {
            item_lines(&text).try_for_each(|(number, line)| items.add(number, line.to_owned()))?
        }
    }
    if items.lines.is_empty() {
        return Err(ItemsError::Empty);
    }
    Ok(items.lines)
}

/// Reads objects that follow each other, as in JSON Lines or from jq, or that are in an array.
fn read_json(text: &str, items: &mut Items) -> Result<(), ItemsError> {
    let invalid = |error: serde_json::Error| {
        let message = error.to_string();
        let cause = message
            .rsplit_once(" at line ")
            .map_or(&*message, |(cause, _)| cause);
        ItemsError::Line(error.line(), format!("is not valid JSON: {cause}"))
    };
    let (mut line, mut counted) = (1, 0);
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(invalid)?;
        for object in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            let start = object.get().as_ptr().addr() - text.as_ptr().addr();
            line += text[counted..start].matches('\n').count();
            counted = start;
            // A JSON string holds no line break, so each break is between two tokens.
            items.add(line, object.get().lines().map(str::trim).collect())?;
        }
    }
    Ok(())
}
