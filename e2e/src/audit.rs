//! Reads the controllers' requests from the API server's audit log.

use std::fs;

use anyhow::{Context, Result};
use drover_cluster::Cluster;
use serde_json::Value;

use crate::{Binary, Json};

/// Returns the writes that `binary` has sent to `namespace`, including refused ones. Each write is
/// a line such as `patch pods/status web-0 200`.
pub fn writes(cluster: &Cluster, binary: Binary, namespace: &str) -> Result<Vec<String>> {
    let is_write = |line: &String| {
        !["get ", "list ", "watch "]
            .iter()
            .any(|verb| line.starts_with(verb))
    };
    Ok(requests(cluster, binary, namespace)?
        .into_iter()
        .map(|(_, line)| line)
        .filter(is_write)
        .collect())
}

/// Returns the reads and writes that `binary` has sent to `namespace`, each with the time at which
/// the API server received it.
pub fn requests(
    cluster: &Cluster,
    binary: Binary,
    namespace: &str,
) -> Result<Vec<(String, String)>> {
    let log = fs::read_to_string(
        cluster
            .audit_log()
            .context("only a local cluster has an audit log")?,
    )?;
    let events = log
        .lines()
        .filter(|line| line.contains(namespace))
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let is_from_binary = |event: &Value| {
        event.text("/userAgent").starts_with(binary.name())
            && event.text("/objectRef/namespace") == namespace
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
    Ok(events
        .filter(is_from_binary)
        .map(|event| {
            (
                event.text("/requestReceivedTimestamp").to_owned(),
                describe(event),
            )
        })
        .collect())
}
