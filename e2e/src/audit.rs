//! What the controllers asked of the API server, in its own words.

use std::fs;

use anyhow::{Context, Result};
use drover_cluster::Cluster;
use serde_json::Value;

use crate::{Binary, Json};

/// The writes that `binary` has sent to `namespace`, refused ones included, each as a line such as
/// `patch pods/status web-0 200`.
pub fn writes(cluster: &Cluster, binary: Binary, namespace: &str) -> Result<Vec<String>> {
    let log = fs::read_to_string(cluster.audit_log().context("only a local cluster has an audit log")?)?;
    let events = log
        .lines()
        .filter(|line| line.contains(namespace))
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let is_write = |event: &Value| {
        event.text("/userAgent").starts_with(binary.name())
            && event.text("/objectRef/namespace") == namespace
            && !matches!(event.text("/verb"), "get" | "list" | "watch")
    };
    let describe = |event: Value| {
        let [resource, subresource, name] = ["resource", "subresource", "name"]
            .map(|key| event["objectRef"][key].as_str().unwrap_or_default());
        let resource = format!("{resource}/{subresource}");
        format!(
            "{} {} {name} {}",
            event.text("/verb"),
            resource.trim_end_matches('/'),
            event.at("/responseStatus/code")
        )
    };
    Ok(events.filter(is_write).map(describe).collect())
}
