//! The `results` command, which prints each job of a batch, or each task of a sandbox, with its stored result.

use std::collections::HashMap;

use drover_api::{batch::items_hash, results::OWNER_LABEL};

use crate::{
    cli::Output,
    cluster::Cluster,
    diagnosis::{Evidence, Query},
    error::Error,
    kind::Kind,
    object::{ArrayView, Fields, Object},
    results::{self, Row},
    sandbox::{self, TaskPhase},
    target::{self, Target},
    task_results, terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    target: &Target,
    only_failed: bool,
    output: Option<Output>,
) -> Result<(), Error> {
    let object = cluster.get(target).await?;
    if !keeps_results(&object) {
        return Err(Error::NoResults(target.clone()));
    }
    let pages = read_pages(cluster, &object).await?;
    if object.kind == Kind::BatchSandbox {
        let mut pods = Evidence::default();
        pods.read(cluster, object.namespace(), [Query::all(Kind::Pod)])
            .await;
        let rows = task_results::rows(&object, &pods.pods(), &by_key(&pages));
        print_tasks(&object, rows, only_failed, output)
    } else {
        print_jobs(cluster, &object, &by_key(&pages), only_failed, output).await
    }
}

pub(super) fn keeps_results(object: &Object) -> bool {
    let has = |field| !object.at(field).is_null();
    match object.kind {
        Kind::BatchSandbox => {
            sandbox::has_tasks(object) && (has("/spec/results") || has("/spec/maxParallel"))
        }
        _ => has("/spec/results") || has("/spec/array"),
    }
}

/// Reads the ConfigMaps with the results of `owner`. A result is stored before its owner says that the job or the
/// task has ended, so the owner must have been read first.
pub(super) async fn read_pages(cluster: &Cluster, owner: &Object) -> Result<Vec<Object>, Error> {
    cluster
        .list_labelled(Kind::ConfigMap, &format!("{OWNER_LABEL}={}", owner.uid()))
        .await
}

pub(super) fn by_key(pages: &[Object]) -> HashMap<&str, &str> {
    let data = pages
        .iter()
        .filter_map(|page| page.at("/data").as_object())
        .flatten();
    data.filter_map(|(key, result)| Some((&**key, result.as_str()?)))
        .collect()
}

fn print_tasks(
    sandbox: &Object,
    mut rows: Vec<task_results::Row>,
    only_failed: bool,
    output: Option<Output>,
) -> Result<(), Error> {
    let unfinished = rows.iter().filter(|row| !row.task.has_ended()).count();
    if unfinished > 0 {
        terminal::warn(&format!(
            "{unfinished} of {} tasks have not ended",
            rows.len()
        ));
    }
    if let Some(dropped) = sandbox.true_condition("ResultsDropped") {
        terminal::warn(&dropped.message);
    }
    rows.retain(|row| !only_failed || row.task.phase == TaskPhase::Failed);
    match output.map(Output::format) {
        Some(Some(format)) => terminal::print_as(format, &rows),
        Some(None) => terminal::print(&results::csv(task_results::cells(&rows, str::to_owned))?),
        None => terminal::print(&results::table(task_results::cells(
            &rows,
            task_results::last_line,
        ))?),
    }
}

async fn print_jobs(
    cluster: &Cluster,
    batch: &Object,
    stored: &HashMap<&str, &str>,
    only_failed: bool,
    output: Option<Output>,
) -> Result<(), Error> {
    let mut sources = Vec::new();
    if let Some(array) = batch.array() {
        sources = read_sources(cluster, &array).await?;
        if array.open_requests().next().is_some() {
            terminal::warn("a stop or a restart has been requested, and is not shown yet");
        }
    }
    let mut rows = results::rows(batch, &sources, stored);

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
        Some(None) => terminal::print(&results::csv(results::cells(&rows))?),
        None => terminal::print(&results::table(results::cells(&rows))?),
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
