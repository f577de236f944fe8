//! Parses Kubernetes objects from YAML or JSON.

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use crate::object::Fields;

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

fn documents(text: &str) -> Result<(Vec<Document>, Option<ParseError>), ParseError> {
    // Try JSON first. YAML is a superset of JSON, but does not allow several values in a row, as jq
    // prints them.
    let as_json = match json(text) {
        Ok(documents) => return Ok((documents, None)),
        Err(error) => error,
    };
    let line = |number: u64| {
        text.lines()
            .zip(1..)
            .find_map(|(line, at)| (at == number).then_some(line))
            .unwrap_or_default()
    };
    // The YAML parser would read a `//` or `/*` comment as part of the next key.
    if ["//", "/*"].iter().any(|mark| {
        line(as_json.line)
            .get(as_json.column.saturating_sub(1) as usize..)
            .is_some_and(|rest| rest.starts_with(mark))
    }) {
        return Err(ParseError {
            cause: "a comment must start with #".into(),
            ..as_json
        });
    }
    let repeated_key = match yaml(text, DuplicateKeyPolicy::Error) {
        Ok(documents) => return Ok((documents, None)),
        Err(error) => error,
    };
    match yaml(text, DuplicateKeyPolicy::LastWins) {
        Ok(documents) => Ok((documents, Some(repeated_key))),
        // Report the error of the parser that got further, because the file was most likely written
        // in its format.
        Err(as_yaml)
            if text.trim_start().starts_with(['{', '['])
                && as_json.position() >= as_yaml.position() =>
        {
            Err(as_json)
        }
        Err(as_yaml)
            if (as_yaml.line.saturating_sub(1)..=as_yaml.line)
                .any(|near| line(near).contains('\u{a0}')) =>
        {
            Err(ParseError {
                cause: as_yaml.cause + "; there is a no-break space on this line or the one before",
                ..as_yaml
            })
        }
        Err(as_yaml) => Err(as_yaml),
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

fn json(text: &str) -> Result<Vec<Document>, ParseError> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut line, mut start) = (Vec::new(), 1, 0);
    let breaks = |text: &str| text.matches('\n').count() as u64;
    while let Some(value) = values.next() {
        let value = value.map_err(|error| {
            ParseError::new(
                error.line() as u64,
                error.column() as u64,
                &error.to_string(),
            )
        })?;
        let read = text.get(start..values.byte_offset()).unwrap_or_default();
        (line, start) = (line + breaks(read), values.byte_offset());
        documents.push((line - breaks(read.trim_start()), value));
    }
    Ok(documents)
}

fn yaml(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Document>, ParseError> {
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

/// Rejects a misspelt kind. It would be assessed as a custom kind, which could report a failing
/// object as healthy.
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

fn flatten_into(mut value: Value, what: &str, objects: &mut Vec<Value>) -> Result<(), String> {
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
                Some(_) => return Err(format!("the items of {what} are not a list")),
            }
        }
        (Value::Object(_), _) if kind.is_empty() => return Err(format!("{what} has no kind")),
        (Value::Object(_), _) if version.is_empty() => {
            return Err(format!("{what} has no apiVersion"));
        }
        (Value::Object(_), _) => {
            objects.push(value);
            return Ok(());
        }
        _ => return Err(format!("{what} is not a Kubernetes object")),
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
        flatten_into(item, &format!("item {number} of {what}"), objects)?;
    }
    Ok(())
}
