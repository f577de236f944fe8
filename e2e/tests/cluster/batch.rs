//! Tests of a batch's life cycle.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A batch has its own pod
//! template, or refers to a RadixDeployment that has one.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, root};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_batch_completes_and_an_invalid_job_fails_alone,
        jobs_can_be_stopped_after_their_radix_deployment_is_deleted,
        a_finished_job_does_not_run_again,
        a_batch_restores_its_status_from_the_backup_annotation,
        a_batch_needs_either_a_template_or_a_radix_deployment,
        an_invalid_or_taken_service_name_affects_only_its_job,
        a_taken_job_name_and_an_invalid_failure_policy_do_not_block_a_stop,
        a_job_keeps_its_phase_and_start_time_between_attempts,
        a_batch_fails_at_its_timeouts_and_is_deleted_after_its_ttl,
    ],
    Kubelet: [a_batch_waits_for_its_radix_deployment_and_each_job_gets_its_variables],
    OwnControlPlane: [the_controller_notices_a_radix_deployment_crd_that_is_installed_later],
}

/// The annotation in which Radix's backups keep a batch's status.
const RESTORED_STATUS: &str = "equinor.com/velero-restored-status";

/// Returns the phase of each job.
pub fn phases(batch: &Value) -> Vec<&str> {
    batch
        .list("/status/jobStatuses")
        .iter()
        .map(|entry| entry.text("/phase"))
        .collect()
}

async fn until_invalid_reference(env: &TestEnv) -> Result<Value> {
    let reported =
        |batch: &Value| batch.text("/status/condition/reason") == "InvalidDeploymentReference";
    env.api(BATCH)
        .until("b", "reports the missing RadixDeployment", reported)
        .await
}

async fn a_batch_completes_and_an_invalid_job_fails_alone(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut history = env.api(BATCH).history().await?;
    let bad_quantity = json!({"name": "much", "resources": {"limits": {"cpu": "lots"}}});
    env.api(BATCH)
        .create(
            "b",
            batch(json!([bad_quantity, job("fails", "exit 3"), {"name": "good"}])),
        )
        .await?;
    let states = history
        .until("the batch is Finished", |all| {
            all.iter().any(|batch| batch.is("Finished"))
        })
        .await?;

    let done = states.iter().flatten().last().unwrap();
    assert_eq!(phases(done), ["Failed", "Failed", "Succeeded"]);
    assert_eq!(done.text("/status/condition/type"), "Completed");
    assert!(done.is("Failed") && !done.is("Complete"));
    assert!(
        done.text("/status/jobStatuses/0/message")
            .contains("b-much"),
        "{done}"
    );
    assert_eq!(
        done.text("/status/jobStatuses/1/reason"),
        "BackoffLimitExceeded"
    );
    let mut active_times: Vec<_> = states
        .iter()
        .flatten()
        .map(|batch| batch.text("/status/condition/activeTime"))
        .collect();
    active_times.dedup();
    assert_eq!(
        active_times.len(),
        2,
        "activeTime must be unset, and then set once: {active_times:?}"
    );
    Ok(())
}

async fn a_batch_waits_for_its_radix_deployment_and_each_job_gets_its_variables(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create(
            "b",
            batch_from_deployment(
                json!([{"name": "one"}, {"name": "two", "variables": {"GREETING": "bye"}}]),
            ),
        )
        .await?;
    let waiting = until_invalid_reference(&env).await?;
    assert_eq!(waiting.text("/status/condition/type"), "Waiting");
    assert_eq!(
        waiting.text("/status/condition/message"),
        "radixdeployment 'd' not found"
    );

    env.api(RADIX_DEPLOYMENT)
        .create(
            "d",
            radix_deployment("echo $GREETING from $RADIX_JOB_NAME as $(id -u)"),
        )
        .await?;
    let done = env.api(BATCH).until_is("b", "Complete").await?;
    assert_eq!(done.at("/status/condition/reason"), &Value::Null);
    let pods = env.api(POD).all().await?;
    assert_eq!(
        env.first_line(pods[0].name()).await?,
        "hello from b-one as 1000"
    );
    assert_eq!(
        env.first_line(pods[1].name()).await?,
        "bye from b-two as 1000"
    );
    Ok(())
}

async fn jobs_can_be_stopped_after_their_radix_deployment_is_deleted(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let batches = env.api(BATCH);
    let jobs_stopping = |stopped: &[&str]| {
        let [x, y] = ["x", "y"].map(|name| json!({"name": name, "stop": stopped.contains(&name)}));
        json!([x, y, {"name": "never", "stop": true}])
    };
    env.api(RADIX_DEPLOYMENT)
        .create("d", radix_deployment(IDLE_SCRIPT))
        .await?;
    batches
        .create("b", batch_from_deployment(jobs_stopping(&[])))
        .await?;
    batches
        .until("b", "runs", |batch| {
            phases(batch) == ["Running", "Running", "Stopped"]
        })
        .await?;
    env.api(RADIX_DEPLOYMENT).delete("d").await?;
    let blocked = until_invalid_reference(&env).await?;
    let mut history = batches.history().await?;

    batches
        .patch("b", spec(json!({"jobs": jobs_stopping(&["x"])})))
        .await?;
    let states = history
        .until("x is stopped", |all| {
            phases(&all[0]) == ["Stopped", "Running", "Stopped"]
        })
        .await?;
    assert_eq!(blocked.text("/status/condition/type"), "Active");
    assert!(
        states
            .concat()
            .iter()
            .all(|b| b.at("/status/condition") == blocked.at("/status/condition"))
    );
    env.api(JOB)
        .until_all("only one is left", |all| names(all) == ["b-y"])
        .await?;

    batches
        .patch("b", spec(json!({"jobs": jobs_stopping(&["y"])})))
        .await?;
    let done = batches.until_is("b", "Finished").await?;
    assert_eq!(
        (phases(&done), done.at("/status/condition/reason")),
        (vec!["Stopped"; 3], &Value::Null)
    );
    assert!(
        done.at("/status/jobStatuses/2/startTime").is_null()
            && done.at("/status/jobStatuses/2/endTime").is_string()
    );
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_finished_job_does_not_run_again(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Batch).await?;
    env.api(BATCH)
        .create(
            "b",
            batch(json!([{"name": "short"}, job("long", IDLE_SCRIPT)])),
        )
        .await?;
    env.api(JOB)
        .until("b-short", "has a TTL", |job| {
            job.at("/spec/ttlSecondsAfterFinished") == 86400
        })
        .await?;
    let before = env
        .api(BATCH)
        .until("b", "reports the succeeded pod", |b| {
            b.text("/status/jobStatuses/0/podStatuses/0/phase") == "Succeeded"
        })
        .await?;
    let pod = env
        .api(POD)
        .until_any("the short job has a pod", |pod| {
            pod.name().starts_with("b-short")
        })
        .await?;
    env.api(POD).delete(pod.name()).await?;
    env.api(POD).until_gone(pod.name()).await?;
    controller.stop().await?;
    env.api(JOB).delete("b-short").await?;

    env.start(Batch)
        .await?
        .until_idle_after_reconciles(1.0)
        .await?;
    assert_eq!(names(&env.api(JOB).all().await?), ["b-long"]);
    assert_eq!(
        env.api(BATCH).get("b").await?.at("/status/jobStatuses/0"),
        before.at("/status/jobStatuses/0")
    );
    Ok(())
}

async fn a_batch_restores_its_status_from_the_backup_annotation(env: TestEnv) -> Result<()> {
    let controller = env.start(Batch).await?;
    let mut restored = batch(json!([{"name": "done"}, {"name": "left"}]));
    restored["metadata"] = json!({"annotations": {RESTORED_STATUS: "{not json"}});
    env.api(BATCH).create("b", restored).await?;
    assert!(
        env.until_event("b", "InvalidRestoredStatus")
            .await?
            .contains(RESTORED_STATUS)
    );
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        env.api(BATCH).get("b").await?["status"],
        json!({"observedGeneration": -1})
    );
    assert_eq!(env.api(JOB).all().await?.len(), 0);

    let entry = json!({"name": "done", "phase": "Succeeded", "endTime": "2020-01-01T00:00:00Z"});
    let status = json!({"condition": {"type": "Active", "activeTime": "2020-01-01T00:00:00Z"}, "jobStatuses": [entry]});
    env.api(BATCH)
        .patch(
            "b",
            json!({"metadata": {"annotations": {RESTORED_STATUS: status.to_string()}}}),
        )
        .await?;
    let done = env.api(BATCH).until_is("b", "Complete").await?;
    assert_eq!(
        (
            done.at("/status/jobStatuses/0"),
            done.text("/status/condition/activeTime")
        ),
        (&entry, "2020-01-01T00:00:00Z")
    );
    assert_eq!(names(&env.api(JOB).all().await?), ["b-left"]);
    Ok(())
}

async fn a_batch_needs_either_a_template_or_a_radix_deployment(env: TestEnv) -> Result<()> {
    let mut both = batch_from_deployment(json!([{"name": "x"}]));
    both["spec"]["template"] = idle_pod();
    for bad in [both, spec(json!({"jobs": [{"name": "x"}]}))] {
        let refusal = env.api(BATCH).create("b", bad).await.unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains("exactly one of template and radixDeploymentJobRef"),
            "{refusal}"
        );
    }
    Ok(())
}

async fn the_controller_notices_a_radix_deployment_crd_that_is_installed_later(
    env: TestEnv,
) -> Result<()> {
    let client = env.cluster.client();
    manifests::install_crds(&client, &root().join("crds/batch")).await?;
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create("b", batch_from_deployment(json!([{"name": "x"}])))
        .await?;
    until_invalid_reference(&env).await?;
    manifests::install_crds(&client, &root().join("e2e/fixtures/radixdeployments.yaml")).await?;
    env.api(RADIX_DEPLOYMENT)
        .create("d", radix_deployment("exit 0"))
        .await?;
    env.api(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn an_invalid_or_taken_service_name_affects_only_its_job(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let with_port = |jobs| {
        let mut batch = batch(jobs);
        batch["spec"]["template"]["spec"]["containers"][0]["ports"] =
            json!([{"containerPort": 80}]);
        batch
    };
    let foreign = env
        .api(SERVICE)
        .create("b-taken", spec(json!({"ports": [{"port": 1}]})))
        .await?;
    let bad_quantity = json!({"name": "much", "resources": {"limits": {"cpu": "lots"}}});
    env.api(BATCH)
        .create(
            "b",
            with_port(json!([{"name": "taken"}, bad_quantity, {"name": "good"}])),
        )
        .await?;
    env.api(BATCH)
        .create("run.4535", with_port(json!([{"name": "abcdefgh"}])))
        .await?;
    let failed = env.api(BATCH).until_is("run.4535", "Failed").await?;
    assert!(
        failed
            .text("/status/jobStatuses/0/message")
            .contains("Service run.4535-abcdefgh"),
        "{failed}"
    );
    let mixed = env
        .api(BATCH)
        .until("b", "has run the valid job", |b| {
            phases(b) == ["Waiting", "Failed", "Succeeded"]
        })
        .await?;
    assert!(
        mixed
            .text("/status/jobStatuses/0/message")
            .contains("already exists"),
        "{mixed}"
    );
    env.api(SERVICE)
        .until_all("only the foreign one is left", |all| all.len() == 1)
        .await?;
    assert_eq!(env.api(SERVICE).get("b-taken").await?, foreign);
    Ok(())
}

async fn a_taken_job_name_and_an_invalid_failure_policy_do_not_block_a_stop(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let batches = env.api(BATCH);
    batches
        .create("a-b", batch(json!([job("c", IDLE_SCRIPT)])))
        .await?;
    let other_batchs_job = env
        .api(JOB)
        .until_any("the Job exists", |job| job.name() == "a-b-c")
        .await?;
    let on_success =
        json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [0]}}]});
    let mut jobs = json!([{"name": "b-c"}, {"name": "zero", "failurePolicy": on_success}, job("last", IDLE_SCRIPT)]);
    batches.create("a", batch(jobs.clone())).await?;
    batches
        .until("a", "runs the valid job", |b| {
            phases(b) == ["Waiting", "Failed", "Running"]
        })
        .await?;

    jobs[2]["stop"] = json!(true);
    batches.patch("a", spec(json!({"jobs": jobs}))).await?;
    let stopped = batches
        .until("a", "has stopped the last job", |b| {
            phases(b) == ["Waiting", "Failed", "Stopped"]
        })
        .await?;
    assert_eq!(stopped.text("/status/jobStatuses/0/reason"), "JobRefused");
    assert_eq!(
        env.api(JOB).get("a-b-c").await?.at("/metadata/uid"),
        other_batchs_job.at("/metadata/uid")
    );
    Ok(())
}

async fn a_job_keeps_its_phase_and_start_time_between_attempts(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut history = env.api(BATCH).history().await?;
    let mut retried = job("x", "sleep 2; exit 3");
    retried["backoffLimit"] = json!(1);
    env.api(BATCH).create("b", batch(json!([retried]))).await?;
    let has_two_failed_attempts = |b: &Value| {
        b.is("Failed") && b.text("/status/jobStatuses/0/podStatuses/1/phase") == "Failed"
    };
    let states = history
        .until("two attempts have failed", |all| {
            all.iter().any(has_two_failed_attempts)
        })
        .await?
        .concat();
    let begun: Vec<_> = states
        .iter()
        .skip_while(|b| b.at("/status/condition/activeTime").is_null())
        .collect();
    let times = |b: &Value| {
        json!([
            b.at("/status/condition/activeTime"),
            b.at("/status/jobStatuses/0/startTime")
        ])
    };
    assert!(
        begun
            .iter()
            .all(|b| phases(b) != ["Waiting"] && times(b) == times(begun[0]))
    );
    let attempts = begun[begun.len() - 1].list("/status/jobStatuses/0/podStatuses");
    assert_eq!(
        attempts
            .iter()
            .map(|pod| json!([pod["podIndex"], pod["exitCode"]]))
            .collect::<Value>(),
        json!([[0, 3], [1, 3]])
    );
    Ok(())
}

async fn a_batch_fails_at_its_timeouts_and_is_deleted_after_its_ttl(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let batches = env.api(BATCH);
    batches
        .create(
            "b",
            batch(json!([{"name": "stuck", "image": images::MISSING}, job("long", IDLE_SCRIPT)])),
        )
        .await?;
    let is_stuck = |b: &Value| {
        b.text("/status/jobStatuses/0/podStatuses/0/reason")
            .contains("ImagePull")
    };
    batches
        .until("b", "has one stuck and one running", |b| {
            is_stuck(b) && phases(b) == ["Active", "Running"]
        })
        .await?;
    batches
        .patch("b", spec(json!({"startTimeoutSeconds": 1})))
        .await?;
    batches
        .until("b", "has failed the stuck job", |b| {
            phases(b) == ["Failed", "Running"]
        })
        .await?;
    batches
        .patch("b", spec(json!({"activeDeadlineSeconds": 1})))
        .await?;
    let failed = batches.until_is("b", "Failed").await?;
    assert_eq!(
        [0, 1].map(|job| failed.list("/status/jobStatuses")[job].text("/reason")),
        ["StartTimeout", "DeadlineExceeded"]
    );
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    batches
        .patch("b", spec(json!({"ttlSecondsAfterFinished": 2})))
        .await?;
    batches.until_gone("b").await
}
