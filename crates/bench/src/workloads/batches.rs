//! Runs batches to completion.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. The pod template comes
//! from a RadixDeployment.
//!
//! The floor is a client that sends only the minimum writes, in place of a controller.

use anyhow::{Result, ensure};
use drover_e2e::{
    Json,
    fixtures::{batch_from_deployment, pod_running, radix_deployment},
    kinds::{BATCH, JOB, RADIX_DEPLOYMENT},
};
use serde_json::{Value, json};

use super::{for_each_concurrently, names};
use crate::{Sample, trial::Trial};

/// The maximum number of jobs that Radix's scheduler puts into one batch.
const JOBS_PER_BATCH: usize = 500;

pub(super) async fn complete(trial: &Trial, size: usize) -> Result<Sample> {
    let batches = trial.cache(BATCH).await?;
    let floor = match &trial.floor {
        Some(floor) => Some((floor, trial.cache(JOB).await?)),
        None => None,
    };
    // The `--before` command for Radix's own controller may have created a RadixDeployment that
    // Radix accepts.
    if trial.env.api(RADIX_DEPLOYMENT).all().await?.is_empty() {
        trial
            .user
            .create(RADIX_DEPLOYMENT, "d", radix_deployment("exit 0"))
            .await?;
    }
    let run = async |name: &str, jobs: usize| {
        let jobs = names("j", jobs);
        let mut batch =
            batch_from_deployment(jobs.iter().map(|job| json!({"name": job})).collect());
        batch["metadata"]["labels"] =
            json!({"radix-app": "app", "radix-component": "compute", "radix-batch-type": "batch"});
        trial.user.create(BATCH, name, batch).await?;
        if let Some((floor, cache)) = &floor {
            let mut template = pod_running("exit 0");
            template["spec"]["restartPolicy"] = "Never".into();
            let run_job = async |job: &str| {
                let full_name = format!("{name}-{job}");
                floor
                    .create(JOB, &full_name, json!({"spec": {"template": template}}))
                    .await?;
                cache.until(&full_name, |job| job.is("Complete")).await?;
                Ok(json!({"name": job, "phase": "Succeeded"}))
            };
            let entries = for_each_concurrently(&jobs, run_job).await?;
            floor
                .patch_status(
                    BATCH,
                    name,
                    json!({"condition": {"type": "Completed"}, "jobStatuses": entries}),
                )
                .await?;
        }
        let (done, _) = batches
            .until(name, |batch| {
                batch.text("/status/condition/type") == "Completed"
            })
            .await?;
        let has_succeeded = |job: &&Value| job["phase"] == "Succeeded";
        ensure!(
            done.list("/status/jobStatuses")
                .iter()
                .filter(has_succeeded)
                .count()
                == jobs.len(),
            "jobs failed"
        );
        Ok(())
    };
    run("warm-up", 1).await?;
    let names = names("b", size.div_ceil(JOBS_PER_BATCH));
    Ok(trial
        .measure(for_each_concurrently(&names, async |name| {
            run(name, size / names.len()).await
        }))
        .await?
        .0)
}
