//! The `health` command, which assesses the objects in YAML or JSON files without a cluster.

use std::path::PathBuf;

use drover_core::health::{self, Code};
use serde::Serialize;
use serde_json::Value;

use crate::{
    cli::Format,
    error::Error,
    kind::Kind,
    manifests,
    object::Fields,
    render::{Cell, Table},
    terminal,
};

/// The health of one object. Its serialized form is the output of `-o json`.
#[derive(Serialize)]
struct ObjectHealth {
    kind: String,
    name: String,
    /// This is `None` for an object that has no health, such as a ConfigMap.
    status: Option<Code>,
    message: String,
}

pub(super) fn run(files: &[PathBuf], output: Option<Format>) -> Result<(), Error> {
    let mut results = Vec::new();
    for file in files {
        results.extend(manifests::read(file)?.iter().map(assess));
    }
    if let Some(format) = output {
        return terminal::print_as(format, &results);
    }
    if results.is_empty() {
        terminal::note("No objects found.");
        return Ok(());
    }
    let mut table = Table::default();
    table.row(["KIND", "NAME", "HEALTH", "MESSAGE"].map(Cell::from));
    for ObjectHealth {
        kind,
        name,
        status,
        message,
    } in results
    {
        table.row([
            kind.into(),
            name.into(),
            Cell::health(status),
            message.into(),
        ]);
    }
    terminal::print(&table.finish()?)
}

fn assess(object: &Value) -> ObjectHealth {
    let name = match object.at("/metadata/name") {
        Value::Null => object.text("/metadata/generateName").to_owned(),
        Value::String(name) => name.clone(),
        // YAML reads an unquoted name such as `7` as a number.
        unquoted => unquoted.to_string(),
    };
    let (status, message) = health::assess(object)
        .map(|health| (health.status, health.message))
        .unzip();
    ObjectHealth {
        kind: object.text("/kind").to_owned(),
        name,
        status,
        message: message.unwrap_or_else(|| why_unassessed(object).to_owned()),
    }
}

fn why_unassessed(object: &Value) -> &'static str {
    let has_status = object["status"]
        .as_object()
        .is_some_and(|it| !it.is_empty());
    let is_drovers = Kind::CUSTOM
        .iter()
        .map(|kind| kind.resource())
        .any(|it| object["kind"] == it.kind && object["apiVersion"] == it.api_version);
    match (has_status, is_drovers) {
        (true, _) => "its status has no conditions that tell its health",
        (false, true) => {
            "it has no status, which its controller writes once it is applied; kubectl apply --dry-run=server validates it"
        }
        (false, false) => "it has no status to assess",
    }
}
