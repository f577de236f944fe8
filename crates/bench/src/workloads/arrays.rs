//! Runs an array to completion. An array is a RadixBatch whose jobs are made from a list of items.
//!
//! The floor is a client that sends only the minimum writes, in place of a controller.

use anyhow::{Result, ensure};
use drover_api::results::OWNER_LABEL;
use drover_e2e::{
    Json,
    fixtures::{pod_running, spec},
    kinds::{BATCH, CONFIG_MAP, JOB},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::{Sample, trial::Trial};

/// An array's default for `maxParallel`.
const PARALLEL: usize = 100;
const ITEMS_PER_CHUNK: usize = 1000;
const LINES_PER_CONFIG_MAP: usize = 50_000;
const MOST_LAST_JOBS: usize = 200;
const RESULTS_PER_CONFIG_MAP: usize = 400;
/// About as many results fit the default `results.maxTotalBytes`.
const MOST_EARLIER_RESULTS: usize = 200_000;

/// Runs a job for each of `size` indexes.
pub(super) async fn indexes(trial: &Trial, size: usize) -> Result<Sample> {
    complete(trial, json!({"count": size}), size, size).await
}

/// Runs the last jobs of an array in which `size` jobs have finished already, and have left their results.
pub(super) async fn last_jobs(trial: &Trial, size: usize) -> Result<Sample> {
    let (batches, jobs) = (trial.env.api(BATCH), size.min(MOST_LAST_JOBS));
    let (items, results) = (size + jobs, size.min(MOST_EARLIER_RESULTS));
    trial.stop_controller().await?;
    let batch = json!({"array": {"count": items}, "template": template(), "suspend": true});
    let batch = batches.create("a", spec(batch)).await?;
    let status = json!({"array": {"items": items, "next": size}});
    trial.user.patch_status(BATCH, "a", status).await?;
    let owner = json!({"apiVersion": BATCH.api_version, "kind": BATCH.name, "name": "a", "uid": batch.uid(), "controller": true});
    let metadata = json!({"labels": {OWNER_LABEL: batch.uid()}, "ownerReferences": [owner]});
    for (number, first) in (0..results).step_by(RESULTS_PER_CONFIG_MAP).enumerate() {
        let indexes = first..results.min(first + RESULTS_PER_CONFIG_MAP);
        let data = Value::from_iter(indexes.map(|index| (index.to_string(), "done")));
        let page = json!({"metadata": metadata, "data": data});
        let name = format!("a-earlier-{number}");
        trial.user.create(CONFIG_MAP, &name, page).await?;
    }
    trial.start_controller()?;
    if trial.floor.is_none() {
        batches.until_is("a", "Paused").await?;
    }
    let resume = trial
        .user
        .patch(BATCH, "a", spec(json!({"suspend": false})));
    measure(trial, resume, items, jobs, results + jobs).await
}

/// Runs `size` lines of ConfigMaps, with many lines in each job.
pub(super) async fn chunks(trial: &Trial, size: usize) -> Result<Sample> {
    let mut sources = Vec::new();
    for first in (0..size).step_by(LINES_PER_CONFIG_MAP) {
        let indexes = first..size.min(first + LINES_PER_CONFIG_MAP);
        let lines = Vec::from_iter(indexes.map(|index| format!("input-{index:07}")));
        let (name, data) = (format!("items-{first}"), json!({"items": lines.join("\n")}));
        trial
            .user
            .create(CONFIG_MAP, &name, json!({"immutable": true, "data": data}))
            .await?;
        sources.push(json!({"configMap": name, "key": "items"}));
    }
    let array = json!({"itemsFrom": sources, "itemsPerJob": ITEMS_PER_CHUNK});
    complete(trial, array, size, size.div_ceil(ITEMS_PER_CHUNK)).await
}

/// Runs the pods of [`indexes`] as one Indexed Job.
pub(super) async fn indexed_job(trial: &Trial, size: usize) -> Result<Sample> {
    let jobs = trial.cache(JOB).await?;
    let job = json!({"completionMode": "Indexed", "completions": size, "parallelism": PARALLEL, "template": template()});
    let run = async {
        trial.user.create(JOB, "a", spec(job)).await?;
        jobs.until("a", |job| job.is("Complete")).await
    };
    Ok(trial.measure(run).await?.0)
}

fn template() -> Value {
    let mut template = pod_running("hostname > /dev/termination-log");
    template["spec"]["restartPolicy"] = "Never".into();
    template
}

async fn complete(trial: &Trial, array: Value, items: usize, jobs: usize) -> Result<Sample> {
    let batch = spec(json!({"array": array, "template": template()}));
    measure(
        trial,
        trial.user.create(BATCH, "a", batch),
        items,
        jobs,
        jobs,
    )
    .await
}

/// Measures from `start` until the batch of `items` has run `jobs` jobs, and checks that it then has `results`.
async fn measure(
    trial: &Trial,
    start: impl Future<Output = Result<()>>,
    items: usize,
    jobs: usize,
    results: usize,
) -> Result<Sample> {
    let batches = trial.cache(BATCH).await?;
    let run = async {
        start.await?;
        if let Some(floor) = &trial.floor {
            let cache = trial.cache(JOB).await?;
            let run_job = async |index: usize| {
                let name = format!("a-{index}");
                floor
                    .create(JOB, &name, spec(json!({"template": template()})))
                    .await?;
                cache.until(&name, |job| job.is("Complete")).await?;
                floor.delete(JOB, &name).await
            };
            stream::iter(0..jobs)
                .map(Ok)
                .try_for_each_concurrent(PARALLEL, &run_job)
                .await?;
            let counts = json!({"succeeded": items, "failed": 0, "stopped": 0, "waiting": 0, "active": 0, "running": 0});
            let status = json!({"condition": {"type": "Completed"}, "counts": counts});
            floor.patch_status(BATCH, "a", status).await?;
        }
        batches
            .until("a", |batch| {
                batch.text("/status/condition/type") == "Completed"
            })
            .await
    };
    let (sample, (batch, _)) = trial.measure(run).await?;
    ensure!(
        batch.at("/status/counts/succeeded") == items,
        "items failed"
    );
    if trial.floor.is_none() {
        let config_maps = trial.env.api(CONFIG_MAP).all().await?;
        let pages = config_maps
            .iter()
            .filter(|it| it["metadata"]["labels"][OWNER_LABEL].is_string());
        let stored: usize = pages
            .filter_map(|page| Some(page["data"].as_object()?.len()))
            .sum();
        ensure!(
            stored == results,
            "{stored} of {results} results are stored"
        );
    }
    Ok(sample)
}
