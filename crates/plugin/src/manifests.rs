//! Parses Kubernetes objects from YAML or JSON.

use std::path::Path;

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use crate::{error::Error, input, object::Fields, terminal};

/// An error in a file, and its position.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub(crate) struct ParseError {
    line: u64,
    column: u64,
    cause: String,
}

/// A value, and the line on which it starts.
type Document = (u64, Value);

/// Reads the objects in the file at `path`, and warns of a duplicate key.
pub(crate) fn read(path: &Path) -> Result<Vec<Value>, Error> {
    let (file, bytes) = (input::name(path), input::read(path)?);
    let (objects, duplicate_key) = parse(&bytes).map_err(|source| Error::Manifest {
        file: file.clone(),
        source,
    })?;
    if let Some(error) = duplicate_key {
        terminal::warn(&format!("{file}: {error}; the last value is used"));
    }
    Ok(objects)
}

/// Returns the objects in a file, with lists flattened. Also returns any duplicate key error, which
/// kubectl would ignore.
pub(crate) fn parse(bytes: &[u8]) -> Result<(Vec<Value>, Option<ParseError>), ParseError> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let (documents, duplicate_key) = documents(&text)?;
    let mut objects = Vec::new();
    for (line, document) in documents {
        flatten_into(document, "the document", &mut objects).map_err(|cause| ParseError {
            line,
            column: 0,
            cause,
        })?;
    }
    Ok((objects, duplicate_key))
}

/// Parses the text as JSON or as YAML. Also returns the error for a duplicate key, if there is one.
fn documents(text: &str) -> Result<(Vec<Document>, Option<ParseError>), ParseError> {
    // Try JSON first, because jq prints several JSON values in a row, which is not valid YAML.
    let json_error = match parse_json(text) {
        Ok(documents) => return Ok((documents, None)),
        Err(error) => error,
    };
    let line = |number: u64| {
        text.lines()
            .zip(1..)
            .find(|(_, line_number)| *line_number == number)
            .map_or("", |(line, _)| line)
    };
    // The YAML parser would read a `//` or `/*` comment as part of the next key.
    let error_column = json_error.column.saturating_sub(1) as usize;
    let from_error = line(json_error.line)
        .get(error_column..)
        .unwrap_or_default();
    if from_error.starts_with("//") || from_error.starts_with("/*") {
        return Err(ParseError {
            cause: "a comment must start with #".into(),
            ..json_error
        });
    }
    // The YAML is parsed strictly, and then with duplicate keys allowed. If only the second parse
    // succeeds, the first error is about a duplicate key.
    let duplicate_key = match parse_yaml(text, DuplicateKeyPolicy::Error) {
        Ok(documents) => return Ok((documents, None)),
        Err(error) => error,
    };
    match parse_yaml(text, DuplicateKeyPolicy::LastWins) {
        Ok(documents) => Ok((documents, Some(duplicate_key))),
        // Report the error of the parser that got further, because the file was most likely written
        // in its format.
        Err(yaml_error)
            if text.trim_start().starts_with(['{', '['])
                && json_error.position() >= yaml_error.position() =>
        {
            Err(json_error)
        }
        Err(yaml_error)
            if (yaml_error.line.saturating_sub(1)..=yaml_error.line)
                .any(|near| line(near).contains('\u{a0}')) =>
        {
            Err(ParseError {
                cause: yaml_error.cause
                    + "; there is a no-break space on this line or the one before",
                ..yaml_error
            })
        }
        Err(yaml_error) => Err(yaml_error),
    }
}

impl ParseError {
    fn new(line: u64, column: u64, message: &str) -> Self {
        // Both parsers end their messages with the position.
        let cause = message
            .rsplit_once(" at line ")
            .map_or(message, |(cause, _)| cause);
        Self {
            line,
            column,
            cause: format!("{cause} (column {column})"),
        }
    }

    fn position(&self) -> (u64, u64) {
        (self.line, self.column)
    }
}

fn parse_json(text: &str) -> Result<Vec<Document>, ParseError> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut line, mut start) = (Vec::new(), 1, 0);
    let count_newlines = |text: &str| text.matches('\n').count() as u64;
    while let Some(value) = values.next() {
        let value = value.map_err(|error| {
            ParseError::new(
                error.line() as u64,
                error.column() as u64,
                &error.to_string(),
            )
        })?;
        let consumed = text.get(start..values.byte_offset()).unwrap_or_default();
        line += count_newlines(consumed);
        start = values.byte_offset();
        documents.push((line - count_newlines(consumed.trim_start()), value));
    }
    Ok(documents)
}

fn parse_yaml(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Document>, ParseError> {
    let options = serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        // A dump of a cluster is large, so the size limits are raised. The limits on depth and on
        // aliases stay.
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: text.len().saturating_mul(4).max(64 << 20),
        },
    };
    let documents = serde_saphyr::from_multiple_with_options::<Spanned<Value>>(text, options)
        .map_err(|error| {
            let (line, column) = error
                .location()
                .map_or((1, 1), |position| (position.line(), position.column()));
            ParseError::new(
                line,
                column,
                &error.render_with_formatter(&UserMessageFormatter),
            )
        })?;
    Ok(documents
        .into_iter()
        .map(|document| (document.referenced.line(), document.value))
        .collect())
}

/// Rejects a misspelt kind. The object would otherwise be assessed as a custom resource, and could
/// be reported as healthy while it is failing.
fn check_spelling(version: &str, kind: &str) -> Result<(), String> {
    const BUILT_IN: [&str; 12] = [
        "APIService",
        "DaemonSet",
        "Deployment",
        "HorizontalPodAutoscaler",
        "Ingress",
        "Job",
        "List",
        "PersistentVolumeClaim",
        "Pod",
        "ReplicaSet",
        "Service",
        "StatefulSet",
    ];
    let group = version.split_once('/').map_or("", |(group, _)| group);
    let is_built_in = !group.contains('.') || group.ends_with(".k8s.io");
    match BUILT_IN
        .iter()
        .find(|known| is_built_in && known.eq_ignore_ascii_case(kind))
    {
        Some(known) if *known != kind => Err(format!("the kind {kind:?} must be spelt {known}")),
        _ if kind.contains(|c: char| !c.is_ascii_alphanumeric() && c != '-') => {
            Err(format!("{kind:?} is not a valid kind"))
        }
        _ => Ok(()),
    }
}

/// Appends `value` to `objects`, or its items if it is a list. `description` names the value in
/// errors.
fn flatten_into(
    mut value: Value,
    description: &str,
    objects: &mut Vec<Value>,
) -> Result<(), String> {
    let (version, kind) = (
        value.text("/apiVersion").to_owned(),
        value.text("/kind").to_owned(),
    );
    check_spelling(&version, &kind)?;
    let (items, item_kind) = match (&mut value, kind.strip_suffix("List")) {
        (Value::Null, _) => return Ok(()),
        (Value::Array(items), _) => (std::mem::take(items), ""),
        (Value::Object(fields), Some(item_kind))
            if item_kind.is_empty() || fields.contains_key("items") =>
        {
            match fields.remove("items") {
                Some(Value::Array(items)) => (items, item_kind),
                None | Some(Value::Null) => return Ok(()),
                Some(_) => return Err(format!("the items of {description} are not a list")),
            }
        }
        (Value::Object(_), _) if kind.is_empty() => {
            return Err(format!("{description} has no kind"));
        }
        (Value::Object(_), _) if version.is_empty() => {
            return Err(format!("{description} has no apiVersion"));
        }
        (Value::Object(_), _) => {
            objects.push(value);
            return Ok(());
        }
        _ => return Err(format!("{description} is not a Kubernetes object")),
    };
    for (number, mut item) in (1..).zip(items) {
        // The items of a typed list, such as a PodList, have no `kind` or `apiVersion` of their
        // own.
        if !item_kind.is_empty()
            && let Some(fields) = item.as_object_mut()
        {
            fields.entry("kind").or_insert_with(|| item_kind.into());
            fields
                .entry("apiVersion")
                .or_insert_with(|| version.clone().into());
        }
        flatten_into(item, &format!("item {number} of {description}"), objects)?;
    }
    Ok(())
}
