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

/// Runs a job for each of `size` indexes.
pub(super) async fn indexes(trial: &Trial, size: usize) -> Result<Sample> {
    complete(trial, json!({"count": size}), size, size).await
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
    let batches = trial.cache(BATCH).await?;
    let run = async {
        trial
            .user
            .create(
                BATCH,
                "a",
                spec(json!({"array": array, "template": template()})),
            )
            .await?;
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
        let results: usize = pages
            .filter_map(|page| Some(page["data"].as_object()?.len()))
            .sum();
        ensure!(results == jobs, "{results} of {jobs} results are stored");
    }
    Ok(sample)
}
