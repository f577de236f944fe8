//! Reads the rows of a CSV file as JSON items, whose fields are named by the file's header.

use drover_api::batch::item_with_fields;

use super::{CsvOptions, Items, ItemsError};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The number of rows from which the delimiter is chosen.
const SAMPLE_ROWS: usize = 100;

struct Row {
    line: usize,
    fields: Vec<String>,
}

fn fault<T>(line: usize, fault: impl Into<String>) -> Result<T, ItemsError> {
    Err(ItemsError::Line(line, fault.into()))
}

impl Row {
    /// Whether the row has `width` fields, apart from empty ones at its end.
    fn has_width(&self, width: usize) -> bool {
        self.fields.len() >= width
            && self.fields[width..]
                .iter()
                .all(|field| field.trim().is_empty())
    }

    fn filled_width(&self) -> usize {
        self.fields
            .iter()
            .rposition(|field| !field.trim().is_empty())
            .map_or(0, |last| last + 1)
    }
}

/// The rows that are not empty.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Result<Row, ItemsError>> {
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text.as_bytes());
    // Text from memory that is valid UTF-8 cannot fail to be read.
    let records = reader.into_records().flatten();
    records
        .filter(|record| record.iter().any(|field| !field.trim().is_empty()))
        .map(|record| {
            // The position is that of the blank lines before the record.
            let (line, start) = record
                .position()
                .map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
            let from_position = text.get(start..).unwrap_or_default();
            let raw = from_position.trim_start_matches('\n');
            let line = line + from_position.len() - raw.len();
            match after_fields(raw, &record) {
                Some(_) => Ok(Row {
                    line,
                    fields: record.iter().map(str::to_owned).collect(),
                }),
                None => fault(
                    line,
                    "has a quote that is not closed at the end of its field",
                ),
            }
        })
}

/// The rest of `raw`, if that starts with the fields of `record` in valid quoting. The csv crate accepts any
/// quoting, and lets a stray quote take the rows that follow.
fn after_fields<'a>(raw: &'a str, record: &csv::StringRecord) -> Option<&'a str> {
    record.iter().try_fold(raw, |rest, field| {
        let rest = match rest.strip_prefix('"') {
            Some(quoted) => quoted
                .strip_prefix(&field.replace('"', "\"\""))?
                .strip_prefix('"')?,
            None => rest.strip_prefix(field)?,
        };
        Some(rest.get(1..).unwrap_or_default())
    })
}

/// Chooses the one delimiter that splits the header and the first rows alike.
fn choose_delimiter(text: &str, options: &CsvOptions) -> Result<u8, ItemsError> {
    let samples = DELIMITERS.map(|delimiter| {
        let of_file = rows(text, delimiter).take(SAMPLE_ROWS).flatten();
        (
            char::from(delimiter),
            options
                .header()
                .into_iter()
                .chain(of_file)
                .collect::<Vec<_>>(),
        )
    });
    let line = samples
        .iter()
        .filter_map(|(_, rows)| Some(rows.first()?.line))
        .min()
        .unwrap_or(1);
    let splitting: Vec<_> = samples
        .iter()
        .filter(|(_, rows)| rows.first().is_some_and(|header| header.fields.len() > 1))
        .collect();
    let is_consistent = |(_, rows): &&&(char, Vec<Row>)| {
        rows.iter().all(|row| row.has_width(rows[0].filled_width()))
    };
    let consistent: Vec<_> = splitting.iter().filter(is_consistent).collect();
    let splits_last_rows = |(_, rows): &&(char, Vec<Row>)| {
        rows.len() > 1
            && rows[rows.len() / 2..]
                .iter()
                .all(|row| row.fields.len() > 1)
    };
    match (&splitting[..], &consistent[..]) {
        ([(delimiter, _)], _) | (_, [(delimiter, _)]) => Ok(*delimiter as u8),
        ([], _) => match samples.iter().find(splits_last_rows) {
            Some((delimiter, _)) => fault(
                line,
                format!(
                    "has one column, but later rows are split by {delimiter:?}; remove any title above the header, or give --delimiter tab if there is only one column"
                ),
            ),
            None => Ok(b','),
        },
        ([(first, _), (second, _), ..], _) => fault(
            line,
            format!("could be split by {first:?} or by {second:?}; choose with --delimiter"),
        ),
    }
}

impl CsvOptions {
    /// The header that the user has given in place of the file's.
    fn header(&self) -> Option<Row> {
        (!self.columns.is_empty()).then(|| Row {
            line: 1,
            fields: self.columns.clone(),
        })
    }
}

/// Whether a column's `name` is more likely a value of a file that has no header.
fn seems_to_be_data(name: &str) -> bool {
    name.contains("://")
        || (name.contains(|c: char| c.is_ascii_digit()) && name.parse::<f64>().is_ok())
}

pub(super) fn read(text: &str, options: &CsvOptions, items: &mut Items) -> Result<(), ItemsError> {
    // Excel reads the delimiter from such a first line. Its line break stays, so that the lines keep their numbers.
    let (declared, text) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, b'\n', ..] => (Some(*delimiter), &text[5..]),
        _ => (None, text),
    };
    let delimiter = options
        .delimiter
        .or(declared)
        .map_or_else(|| choose_delimiter(text, options), Ok)?;
    let mut rows = rows(text, delimiter);
    let header = match options.header() {
        Some(header) => header,
        None => rows.next().ok_or(ItemsError::Empty)??,
    };
    let names: Vec<_> = header.fields.iter().map(|name| name.trim()).collect();
    let is_header_certain = options.has_header || !options.columns.is_empty();
    if let Some(name) = names
        .iter()
        .find(|name| !is_header_certain && seems_to_be_data(name))
    {
        return fault(
            header.line,
            format!(
                "has {name:?}, so it seems not to be a header; give --header if it is, or name the columns with --columns"
            ),
        );
    }
    // In a file that is typed as `a, b`, the space belongs to the delimiter.
    let is_padded = names.len() > 1 && header.fields[1..].iter().all(|name| name.starts_with(' '));
    let width = header.filled_width();
    for row in rows {
        let row = row?;
        let Row { line, ref fields } = row;
        if !row.has_width(width) {
            return fault(
                line,
                format!(
                    "has {} fields, but line {} names {width} columns",
                    fields.len(),
                    header.line
                ),
            );
        }
        let values = fields.iter().zip(0..).map(|(value, column)| {
            value
                .strip_prefix(' ')
                .filter(|_| is_padded && column > 0)
                .unwrap_or(value)
        });
        let values: Vec<_> = values.collect();
        if values == names {
            return fault(line, "repeats the header; remove it");
        }
        if is_padded
            && header
                .fields
                .iter()
                .chain(fields)
                .any(|field| field.starts_with(" \""))
        {
            return fault(
                line,
                "or the header has a space before a quote; remove the spaces after the delimiters",
            );
        }
        let cells = names.iter().copied().zip(values);
        if let Some(column) = cells
            .clone()
            .position(|(name, value)| name.is_empty() && !value.is_empty())
        {
            return fault(
                header.line,
                format!(
                    "has no name for column {}; name it, or remove any title above the header",
                    column + 1
                ),
            );
        }
        items.add(
            line,
            item_with_fields(cells.filter(|(name, _)| !name.is_empty())),
        )?;
    }
    Ok(())
}
