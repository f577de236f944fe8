//! The `results` command, which prints each job of a batch with its item and its stored result.

use std::collections::HashMap;

use drover_api::{batch::items_hash, results::OWNER_LABEL};

use crate::{
    cli::Output,
    cluster::Cluster,
    error::Error,
    kind::Kind,
    object::{ArrayView, Fields},
    results::{self, Row},
    target::{self, Target},
    terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    target: &Target,
    only_failed: bool,
    output: Option<Output>,
) -> Result<(), Error> {
    let batch = cluster.get(target).await?;
    if batch.array().is_none() && batch.at("/spec/results").is_null() {
        return Err(Error::NoResults(target.clone()));
    }
    // A result is stored before the status says that its job has finished, so the batch must be read first.
    let pages = cluster
        .list_labelled(Kind::ConfigMap, &format!("{OWNER_LABEL}={}", batch.uid()))
        .await?;
    let data = pages
        .iter()
        .filter_map(|page| page.at("/data").as_object())
        .flatten();
    let stored: HashMap<_, _> = data
        .filter_map(|(job, result)| Some((&**job, result.as_str()?)))
        .collect();
    let mut sources = Vec::new();
    if let Some(array) = batch.array() {
        sources = read_sources(cluster, &array).await?;
        if array.open_requests().next().is_some() {
            terminal::warn("a stop or a restart has been requested, and is not shown yet");
        }
    }
    let mut rows = results::rows(&batch, &sources, &stored);

    let unfinished = rows.iter().filter(|row| !row.is_finished()).count();
    if unfinished > 0 {
        terminal::warn(&format!(
            "{unfinished} of {} jobs have not finished",
            rows.len()
        ));
    }
    if let Some(dropped) = batch.true_condition("ResultsDropped") {
        terminal::warn(&dropped.message);
    } else if stored.is_empty() && rows.iter().any(Row::is_finished) {
        terminal::note(
            "No job has left a result. A job does so by writing to /dev/termination-log.",
        );
    }
    rows.retain(|row| !only_failed || row.phase == "Failed");
    match output.map(Output::format) {
        Some(Some(format)) => terminal::print_as(format, &rows),
        Some(None) => terminal::print(&results::csv(&rows)?),
        None => terminal::print(&results::table(&rows)?),
    }
}

/// The text of each of `spec.array.itemsFrom`. The text of a ConfigMap that is gone or has changed is empty, because
/// the results are still worth printing.
async fn read_sources(cluster: &Cluster, array: &ArrayView) -> Result<Vec<String>, Error> {
    let mut texts = Vec::new();
    for (source, stored) in array.spec.items_from.iter().zip(&array.status.sources) {
        let name = target::validate_name("name", &source.config_map)?;
        let mut text = match cluster
            .get(&Target {
                kind: Kind::ConfigMap,
                name,
            })
            .await
        {
            Ok(config_map) => config_map.at("/data")[&source.key]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            Err(Error::NotFound { .. }) => String::new(),
            Err(error) => return Err(error),
        };
        if items_hash(&text) != stored.hash {
            terminal::warn(&format!(
                "configmap/{} is gone or has changed, so its items are not shown",
                source.config_map
            ));
            text.clear();
        }
        texts.push(text);
    }
    Ok(texts)
}
