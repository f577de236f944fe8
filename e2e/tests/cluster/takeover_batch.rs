//! Tests of taking batches over from Radix's operator, and of leaving them so that the operator can
//! take them back.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A job runs once for each
//! value of its field `restart`.

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        the_jobs_of_the_radix_operator_are_kept_and_none_runs_again,
        a_restarted_job_has_the_labels_and_status_that_radix_expects,
    ],
}

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// Returns the labels by which Radix finds a job's Job, Service and pods.
fn labels(job: &str) -> Value {
    json!({
        "radix-app": "app", "radix-component": "compute", "radix-job-type": "job-scheduler",
        "radix-batch-name": "b", "radix-batch-job-name": job,
    })
}

/// Creates a job's Job and Service as Radix's operator does. The operator's Jobs do not say which
/// run they belong to, and may have a TTL from the start.
async fn add_children(env: &TestEnv, batch: &Value, job: &str, script: &str) -> Result<()> {
    let owner = json!({"apiVersion": BATCH.api_version, "kind": BATCH.name, "name": "b", "uid": batch.uid(), "controller": true});
    let (name, metadata) = (
        format!("b-{job}"),
        json!({"labels": labels(job), "ownerReferences": [owner]}),
    );
    let mut template = pod_running(script);
    template["metadata"] = json!({"labels": labels(job)});
    template["spec"]["restartPolicy"] = "Never".into();
    let spec = json!({"backoffLimit": 0, "ttlSecondsAfterFinished": 86400, "template": template});
    env.api(JOB)
        .create(&name, json!({"metadata": metadata, "spec": spec}))
        .await?;
    let spec = json!({"selector": labels(job), "ports": [{"name": "http", "port": 8080}]});
    env.api(SERVICE)
        .create(&name, json!({"metadata": metadata, "spec": spec}))
        .await
        .map(drop)
}

async fn uids(env: &TestEnv) -> Result<Vec<String>> {
    let all = [env.api(JOB).all().await?, env.api(POD).all().await?].concat();
    Ok(all
        .iter()
        .filter(|it| !it.is_terminating())
        .map(|it| it.uid().to_owned())
        .collect())
}

async fn the_jobs_of_the_radix_operator_are_kept_and_none_runs_again(env: TestEnv) -> Result<()> {
    env.api(RADIX_DEPLOYMENT)
        .create("d", radix_deployment(IDLE_SCRIPT))
        .await?;
    let jobs = json!([
        {"name": "restarted", "restart": "t1"}, {"name": "misreported", "restart": "t1"},
        {"name": "unseen"}, {"name": "expired"}, {"name": "stopped", "stop": true},
    ]);
    let batch = env
        .api(BATCH)
        .create("b", batch_from_deployment(jobs))
        .await?;
    for (job, script) in [
        ("restarted", IDLE_SCRIPT),
        ("misreported", IDLE_SCRIPT),
        ("unseen", "exit 0"),
    ] {
        add_children(&env, &batch, job, script).await?;
    }
    let earlier_pod = json!({"name": "earlier", "phase": "Running", "creationTime": LONG_AGO, "exitCode": 0, "restartCount": 0, "podIndex": 0});
    let entries = json!([
        // Radix lists pods by label, so its status includes the pods of the previous run.
        {"name": "restarted", "phase": "Active", "restart": "t1", "podStatuses": [earlier_pod]},
        // Radix has read the Job that it had just deleted.
        {"name": "misreported", "phase": "Failed", "restart": "t1", "creationTime": LONG_AGO, "endTime": LONG_AGO},
        {"name": "unseen", "phase": "Running"},
        {"name": "expired", "phase": "Succeeded", "creationTime": LONG_AGO, "endTime": LONG_AGO},
        {"name": "stopped", "phase": "Stopped", "endTime": LONG_AGO},
    ]);
    let status =
        json!({"condition": {"type": "Active", "activeTime": LONG_AGO}, "jobStatuses": entries});
    env.api(BATCH)
        .patch_subresource("b", "status", json!({"status": status}))
        .await?;
    let has_settled = |job: &Value| job.at("/status/ready") == 1 || job.is("Complete");
    env.api(JOB)
        .until("b-unseen", "has ended", |job| job.is("Complete"))
        .await?;
    env.api(JOB)
        .until_all("the others run", |all| all.iter().all(has_settled))
        .await?;
    let before = uids(&env).await?;

    let controller = env.start_with(Batch, &["--platform=radix"]).await?;
    let taken = env
        .api(BATCH)
        .until("b", "reports the Job that finished meanwhile", |b| {
            phases(b).get(2) == Some(&"Succeeded")
        })
        .await?;
    assert_eq!(
        phases(&taken),
        ["Running", "Running", "Succeeded", "Succeeded", "Stopped"]
    );
    let pods = taken.list("/status/jobStatuses/0/podStatuses");
    assert!(
        matches!(pods, [pod] if pod.text("/name").starts_with("b-restarted-")),
        "{pods:?}"
    );
    assert_eq!(
        taken.list("/status/jobStatuses")[3..],
        entries.list("")[3..]
    );
    assert_eq!(taken.text("/status/condition/activeTime"), LONG_AGO);
    env.api(SERVICE)
        .until_all("two are left", |all| {
            names(all) == ["b-misreported", "b-restarted"]
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(uids(&env).await?, before);
    Ok(())
}

async fn a_restarted_job_has_the_labels_and_status_that_radix_expects(env: TestEnv) -> Result<()> {
    let mut deployment = radix_deployment(IDLE_SCRIPT);
    deployment["spec"]["jobs"][0]["ports"] = json!([{"name": "http", "port": 8080}]);
    env.api(RADIX_DEPLOYMENT).create("d", deployment).await?;
    let batch = env
        .api(BATCH)
        .create(
            "b",
            batch_from_deployment(json!([{"name": "x", "restart": "t1"}])),
        )
        .await?;
    add_children(&env, &batch, "x", "exit 1").await?;
    let old = env.api(JOB).until_is("b-x", "Failed").await?;
    let entry = json!({"name": "x", "phase": "Failed", "creationTime": old.at("/metadata/creationTimestamp")});
    let status = json!({"condition": {"type": "Completed"}, "jobStatuses": [entry]});
    env.api(BATCH)
        .patch_subresource("b", "status", json!({"status": status}))
        .await?;

    let _controller = env.start(Batch).await?;
    let left = env
        .api(BATCH)
        .until("b", "runs again", |b| phases(b) == ["Running"])
        .await?;
    // With any other `restart` in the entry, Radix would restart the job once more. Radix also
    // skips a batch that is Completed.
    assert_eq!(
        (
            left.text("/status/jobStatuses/0/restart"),
            left.text("/status/condition/type")
        ),
        ("t1", "Active")
    );
    let (job, service) = (
        env.api(JOB).get("b-x").await?,
        env.api(SERVICE).get("b-x").await?,
    );
    assert_ne!(job.uid(), old.uid());
    let pod = env
        .api(POD)
        .until_any("the new Job has a pod", |pod| {
            pod.text("/metadata/ownerReferences/0/uid") == job.uid()
        })
        .await?;
    for (key, value) in labels("x").as_object().unwrap() {
        assert_eq!(
            [&job, &service, &pod].map(|child| child.label(key)),
            [value.text(""); 3],
            "{key}"
        );
    }
    // Radix enqueues a batch only for a Job that the batch controls, and reads the container that
    // has the name of the job definition in the RadixDeployment.
    assert_eq!(
        (
            job.text("/metadata/ownerReferences/0/uid"),
            job.at("/metadata/ownerReferences/0/controller")
        ),
        (batch.uid(), &json!(true))
    );
    assert_eq!(pod.text("/spec/containers/0/name"), "compute");
    Ok(())
}
