//! Tests of taking batches over from Radix's operator, and of leaving them so that the operator can
//! take them back.

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, Lab, cases, fixtures::*, kinds::*};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [goes_on_with_radixs_jobs_and_runs_none_again, leaves_a_restarted_job_as_radix_looks_for_it],
}

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// Radix finds a job's Job, Service and pods by these labels.
fn labels(job: &str) -> Value {
    json!({
        "radix-app": "app", "radix-component": "compute", "radix-job-type": "job-scheduler",
        "radix-batch-name": "b", "radix-batch-job-name": job,
    })
}

/// Radix's Jobs do not say which run they belong to, and may have a TTL from the start.
async fn add_children(lab: &Lab, batch: &Value, job: &str, script: &str) -> Result<()> {
    let owner = json!({"apiVersion": BATCH.api_version, "kind": BATCH.name, "name": "b", "uid": batch.uid(), "controller": true});
    let (name, metadata) = (
        format!("b-{job}"),
        json!({"labels": labels(job), "ownerReferences": [owner]}),
    );
    let mut template = running(script);
    template["metadata"] = json!({"labels": labels(job)});
    template["spec"]["restartPolicy"] = "Never".into();
    let spec = json!({"backoffLimit": 0, "ttlSecondsAfterFinished": 86400, "template": template});
    lab.of(JOB)
        .create(&name, json!({"metadata": metadata, "spec": spec}))
        .await?;
    let spec = json!({"selector": labels(job), "ports": [{"name": "http", "port": 8080}]});
    lab.of(SERVICE)
        .create(&name, json!({"metadata": metadata, "spec": spec}))
        .await
        .map(drop)
}

async fn uids(lab: &Lab) -> Result<Vec<String>> {
    let all = [lab.of(JOB).all().await?, lab.of(POD).all().await?].concat();
    Ok(all
        .iter()
        .filter(|it| !it.is_terminating())
        .map(|it| it.uid().to_owned())
        .collect())
}

async fn goes_on_with_radixs_jobs_and_runs_none_again(lab: Lab) -> Result<()> {
    lab.of(RADIX_DEPLOYMENT)
        .create("d", deployment(IDLE))
        .await?;
    let jobs = json!([
        {"name": "restarted", "restart": "t1"}, {"name": "misreported", "restart": "t1"},
        {"name": "unseen"}, {"name": "expired"}, {"name": "stopped", "stop": true},
    ]);
    let batch = lab.of(BATCH).create("b", referring(jobs)).await?;
    for (job, script) in [
        ("restarted", IDLE),
        ("misreported", IDLE),
        ("unseen", "exit 0"),
    ] {
        add_children(&lab, &batch, job, script).await?;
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
    lab.of(BATCH)
        .patch_subresource("b", "status", json!({"status": status}))
        .await?;
    let has_settled = |job: &Value| job.at("/status/ready") == 1 || job.is("Complete");
    lab.of(JOB)
        .until("b-unseen", "has ended", |job| job.is("Complete"))
        .await?;
    lab.of(JOB)
        .until_all("the others run", |all| all.iter().all(has_settled))
        .await?;
    let before = uids(&lab).await?;

    let controller = lab.start_with(Batch, &["--platform=radix"]).await?;
    let taken = lab
        .of(BATCH)
        .until("b", "is taken over", |b| {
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
    lab.of(SERVICE)
        .until_all("two are left", |all| {
            names(all) == ["b-misreported", "b-restarted"]
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(uids(&lab).await?, before);
    Ok(())
}

async fn leaves_a_restarted_job_as_radix_looks_for_it(lab: Lab) -> Result<()> {
    let mut deployment = deployment(IDLE);
    deployment["spec"]["jobs"][0]["ports"] = json!([{"name": "http", "port": 8080}]);
    lab.of(RADIX_DEPLOYMENT).create("d", deployment).await?;
    let batch = lab
        .of(BATCH)
        .create("b", referring(json!([{"name": "x", "restart": "t1"}])))
        .await?;
    add_children(&lab, &batch, "x", "exit 1").await?;
    let old = lab.of(JOB).until_is("b-x", "Failed").await?;
    let entry = json!({"name": "x", "phase": "Failed", "creationTime": old.at("/metadata/creationTimestamp")});
    let status = json!({"condition": {"type": "Completed"}, "jobStatuses": [entry]});
    lab.of(BATCH)
        .patch_subresource("b", "status", json!({"status": status}))
        .await?;

    let _controller = lab.start(Batch).await?;
    let left = lab
        .of(BATCH)
        .until("b", "runs again", |b| phases(b) == ["Running"])
        .await?;
    // With any other value Radix would restart the job once more. Radix also skips a batch that is
    // Completed.
    assert_eq!(
        (
            left.text("/status/jobStatuses/0/restart"),
            left.text("/status/condition/type")
        ),
        ("t1", "Active")
    );
    let (job, service) = (
        lab.of(JOB).get("b-x").await?,
        lab.of(SERVICE).get("b-x").await?,
    );
    assert_ne!(job.uid(), old.uid());
    let pod = lab
        .of(POD)
        .until_any("the new pod", |pod| {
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
    // has the component's name.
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
