//! Tests of jobs whose pods are evicted, preempted or deleted.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. An attempt is one pod of a
//! job.

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, root};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, EvictParams};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Kubelet: [
        an_evicted_job_fails_or_runs_again_whatever_its_exit_code,
        a_disruption_is_recorded_even_if_the_controller_was_down,
        a_disruption_uses_up_no_attempt_and_overrides_the_failure_policy,
        a_pod_that_is_deleted_after_its_success_has_succeeded,
    ],
    Namespace: [
        an_evicted_job_of_the_last_release_is_not_reported_as_succeeded,
        a_job_of_the_last_release_is_replaced_despite_a_misspelt_field,
        a_preempted_job_reports_the_preemption,
        a_job_that_is_deleted_before_its_result_is_recorded_does_not_run_again,
        no_pod_outlives_its_batch,
    ],
    OwnControlPlane: [an_evicted_job_runs_again_on_a_crd_that_drops_drovers_status_fields],
}

const EVICTED: &str = "EvictionByEvictionAPI";
const EXITS_WITH_0: &str = "trap 'sleep 1; exit 0' TERM; echo started; sleep inf & wait";
const EXITS_WITH_143: &str = "trap 'exit 143' TERM; echo started; sleep inf & wait";

fn entry<'a>(batch: &'a Value, job: &str) -> &'a Value {
    batch
        .list("/status/jobStatuses")
        .iter()
        .find(|entry| entry["name"] == job)
        .unwrap_or(&Value::Null)
}

fn with_field(mut job: Value, field: &str, value: Value) -> Value {
    job[field] = value;
    job
}

async fn running_pod(env: &TestEnv, job: &str) -> Result<Value> {
    let is_running = |pod: &Value| {
        pod.label("radix-batch-job-name") == job && pod.is("Ready") && !pod.is_terminating()
    };
    env.api(POD)
        .until_any(&format!("a running pod of {job}"), is_running)
        .await
}

async fn evict(env: &TestEnv, pod: &Value) -> Result<()> {
    let pods = Api::<Pod>::namespaced(env.cluster.client(), &env.namespace);
    pods.evict(pod.name(), &EvictParams::default()).await?;
    Ok(())
}

/// Whether the job has ended, or runs its second pod.
fn has_ended_or_runs_again(entry: &Value) -> bool {
    ["Failed", "Succeeded"].contains(&entry.text("/phase"))
        || (entry["phase"] == "Running" && entry.text("/podStatuses/1/phase") == "Running")
}

async fn until_each_job_ends_or_runs_again(env: &TestEnv) -> Result<Value> {
    let is_true_of_all = |b: &Value| {
        !phases(b).is_empty()
            && b.list("/status/jobStatuses")
                .iter()
                .all(has_ended_or_runs_again)
    };
    env.api(BATCH)
        .until("b", "has ended each job or run it again", is_true_of_all)
        .await
}

async fn an_evicted_job_fails_or_runs_again_whatever_its_exit_code(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let jobs = json!([
        job("zero", EXITS_WITH_0),
        job("term", EXITS_WITH_143),
        with_field(job("zero-safe", EXITS_WITH_0), "safeToRestart", json!(true)),
        with_field(
            job("term-safe", EXITS_WITH_143),
            "safeToRestart",
            json!(true)
        ),
        with_field(job("zero-retry", EXITS_WITH_0), "backoffLimit", json!(1)),
        with_field(job("term-retry", EXITS_WITH_143), "backoffLimit", json!(1)),
    ]);
    let mut pods = env.api(POD).history().await?;
    env.api(BATCH).create("b", batch(jobs.clone())).await?;
    let mut evicted = Vec::new();
    for job in jobs.list("") {
        let pod = running_pod(&env, job.text("/name")).await?;
        env.first_line(pod.name()).await?;
        evict(&env, &pod).await?;
        evicted.push(pod);
    }

    let after = until_each_job_ends_or_runs_again(&env).await?;
    assert_eq!(
        phases(&after),
        [
            "Failed", "Failed", "Running", "Running", "Running", "Running"
        ]
    );
    for (entry, pod) in after.list("/status/jobStatuses").iter().zip(&evicted) {
        assert_eq!(
            [
                entry.text("/podStatuses/0/phase"),
                entry.text("/podStatuses/0/reason")
            ],
            ["Failed", EVICTED]
        );
        if entry["phase"] == "Failed" {
            assert!(
                entry["reason"] == EVICTED && entry.text("/message").contains(pod.name()),
                "{entry}"
            );
        } else {
            assert_eq!(entry["failed"], Value::Null, "{entry}");
        }
    }
    for state in pods
        .until("only the four new pods are left", |all| {
            all.len() == 4
                && all
                    .iter()
                    .all(|pod| pod.is("Ready") && evicted.iter().all(|old| old.uid() != pod.uid()))
        })
        .await?
    {
        let live = state
            .iter()
            .filter(|pod| !["Failed", "Succeeded"].contains(&pod.text("/status/phase")));
        let jobs: Vec<_> = live.map(|pod| pod.label("radix-batch-job-name")).collect();
        assert!(
            jobs.iter()
                .all(|job| jobs.iter().filter(|other| *other == job).count() == 1),
            "{jobs:?}"
        );
    }
    Ok(())
}

async fn a_disruption_is_recorded_even_if_the_controller_was_down(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Batch).await?;
    let safe = with_field(job("safe", EXITS_WITH_0), "safeToRestart", json!(true));
    let jobs = json!([
        job("evicted", EXITS_WITH_0),
        job("deleted", EXITS_WITH_0),
        safe
    ]);
    env.api(BATCH).create("b", batch(jobs)).await?;
    env.api(BATCH)
        .until("b", "runs", |b| phases(b) == ["Running"; 3])
        .await?;
    controller.stop().await?;
    for job in ["evicted", "deleted", "safe"] {
        let pod = running_pod(&env, job).await?;
        env.first_line(pod.name()).await?;
        if job == "deleted" {
            env.api(POD).delete(pod.name()).await?
        } else {
            evict(&env, &pod).await?
        }
    }
    env.api(JOB)
        .until_all("the Job controller has marked all as Complete", |all| {
            all.iter().all(|job| job.is("Complete"))
        })
        .await?;
    let is_stopped = |pod: &Value| pod.at("/metadata/deletionGracePeriodSeconds") == 0;
    env.api(POD)
        .until_all("the kubelet has stopped all", |all| {
            all.iter().all(is_stopped)
        })
        .await?;

    let _controller = env.start(Batch).await?;
    let after = until_each_job_ends_or_runs_again(&env).await?;
    assert_eq!(phases(&after), ["Failed", "Failed", "Running"]);
    assert_eq!(
        ["evicted", "deleted"].map(|job| entry(&after, job).text("/reason")),
        [EVICTED, "PodDeleted"]
    );
    env.api(POD)
        .until_all("only the new pod is left", |all| all.len() == 1)
        .await
        .map(drop)
}

async fn a_disruption_uses_up_no_attempt_and_overrides_the_failure_policy(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let fails_on_request = "trap 'exit 143' TERM; echo started; until [ -e /dev/shm/fail ]; do sleep 0.2; done; exit 3";
    let retried = |name| with_field(job(name, fails_on_request), "backoffLimit", json!(1));
    let policy = json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}}]});
    let jobs = json!([
        with_field(retried("evicted"), "failurePolicy", policy),
        retried("deleted")
    ]);
    env.api(BATCH).create("b", batch(jobs)).await?;

    let disrupt_and_fail_twice = async |job: &str| {
        for attempt in 0..3 {
            let has_attempt = |b: &Value| {
                let entry = entry(b, job);
                entry["phase"] == "Failed"
                    || entry.text(&format!("/podStatuses/{attempt}/phase")) == "Running"
            };
            let batch = env
                .api(BATCH)
                .until("b", "runs the next attempt", has_attempt)
                .await?;
            assert_ne!(
                entry(&batch, job)["phase"],
                "Failed",
                "before attempt {attempt}: {batch}"
            );
            let pod = env
                .api(POD)
                .get(entry(&batch, job).text(&format!("/podStatuses/{attempt}/name")))
                .await?;
            env.first_line(pod.name()).await?;
            match (attempt, job) {
                (0, "evicted") => evict(&env, &pod).await?,
                (0, _) => env.api(POD).delete(pod.name()).await?,
                _ => drop(env.exec(pod.name(), "c", "touch /dev/shm/fail").await?),
            }
        }
        anyhow::Ok(())
    };
    tokio::try_join!(
        disrupt_and_fail_twice("evicted"),
        disrupt_and_fail_twice("deleted")
    )?;
    let failed = env.api(BATCH).until_is("b", "Failed").await?;
    for entry in failed.list("/status/jobStatuses") {
        let seen = (
            entry.text("/reason"),
            &entry["failed"],
            entry.list("/podStatuses").len(),
        );
        assert_eq!(seen, ("BackoffLimitExceeded", &json!(2), 3), "{entry}");
    }
    Ok(())
}

/// Starts a job, and lets the job succeed while the controller is down.
async fn succeed_while_the_controller_is_down(env: &TestEnv) -> Result<Value> {
    env.skip_before(34, "telling whether a pod ended before its deletion")
        .await?;
    let mut controller = env.start(Batch).await?;
    let quota = spec(json!({"hard": {"pods": "0"}}));
    env.api(QUOTA).create("q", quota).await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/hard").is_object()
        })
        .await?;
    env.api(BATCH)
        .create("b", batch(json!([{"name": "x", "safeToRestart": true}])))
        .await?;
    env.api(JOB).until("b-x", "exists", |_| true).await?;
    controller.stop().await?;
    env.api(QUOTA).delete("q").await?;
    env.api(JOB).until_is("b-x", "Complete").await?;
    Ok(env.api(POD).all().await?.remove(0))
}

/// Starts the controller, and checks that the job succeeds with `pod` as its only attempt.
async fn assert_succeeds_with(env: &TestEnv, pod: &Value) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let done = env.api(BATCH).until_is("b", "Finished").await?;
    let attempts = entry(&done, "x").list("/podStatuses");
    assert!(
        done.is("Complete") && matches!(attempts, [only] if only["name"] == pod.name()),
        "{done}"
    );
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_pod_that_is_deleted_after_its_success_has_succeeded(env: TestEnv) -> Result<()> {
    let pod = succeed_while_the_controller_is_down(&env).await?;
    evict(&env, &pod).await?;
    assert_succeeds_with(&env, &pod).await
}

async fn a_job_that_is_deleted_before_its_result_is_recorded_does_not_run_again(
    env: TestEnv,
) -> Result<()> {
    let pod = succeed_while_the_controller_is_down(&env).await?;
    env.api(JOB).delete("b-x").await?;
    env.api(POD)
        .until_all("it is being deleted", |all| {
            all.iter().all(Json::is_terminating)
        })
        .await?;
    assert_succeeds_with(&env, &pod).await
}

/// Creates the batch `b`, and creates its Jobs as Drover's last release did.
async fn create_as_the_last_release(env: &TestEnv, template: Value, jobs: Value) -> Result<()> {
    let batch = env
        .api(BATCH)
        .create("b", spec(json!({"template": template, "jobs": jobs})))
        .await?;
    let owner = json!({"apiVersion": BATCH.api_version, "kind": BATCH.name, "name": "b", "uid": batch.uid(), "controller": true});
    for job in jobs.list("") {
        let labels = json!({"radix-batch-name": "b", "radix-batch-job-name": job["name"]});
        let mut template = pod_running("trap 'exit 0' TERM; sleep inf & wait");
        template["metadata"] = json!({"labels": labels});
        template["spec"]["restartPolicy"] = json!("Never");
        let backoff_limit = job["backoffLimit"].as_i64().unwrap_or(0);
        let made = json!({
            "metadata": {"labels": labels, "annotations": {"drover.dev/restart": ""}, "ownerReferences": [owner]},
            "spec": {"backoffLimit": backoff_limit, "podReplacementPolicy": "Failed", "template": template},
        });
        env.api(JOB)
            .create(&format!("b-{}", job.text("/name")), made)
            .await?;
    }
    Ok(())
}

async fn a_job_of_the_last_release_is_replaced_despite_a_misspelt_field(
    env: TestEnv,
) -> Result<()> {
    let mut misspelt = pod_running("exit 0");
    misspelt["spec"]["containers"][0]["comand"] = json!(["true"]);
    create_as_the_last_release(
        &env,
        misspelt,
        json!([{"name": "x", "safeToRestart": true}]),
    )
    .await?;
    let pod = running_pod(&env, "x").await?;
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .until("b", "reports the existing Jobs as running", |b| {
            phases(b) == ["Running"]
        })
        .await?;
    evict(&env, &pod).await?;
    let done = env
        .api(BATCH)
        .until("b", "is Stalled or Finished", |b| {
            b.is("Stalled") || b.is("Finished")
        })
        .await?;
    assert!(
        done.is("Complete") && entry(&done, "x").list("/podStatuses").len() == 2,
        "{done}"
    );
    Ok(())
}

async fn an_evicted_job_of_the_last_release_is_not_reported_as_succeeded(
    env: TestEnv,
) -> Result<()> {
    let jobs =
        json!([{"name": "before"}, {"name": "after"}, {"name": "retried", "backoffLimit": 1}]);
    create_as_the_last_release(&env, idle_pod(), jobs).await?;
    let (after, retried) = (
        running_pod(&env, "after").await?,
        running_pod(&env, "retried").await?,
    );
    let before = running_pod(&env, "before").await?;
    evict(&env, &before).await?;
    env.api(POD).until_gone(before.name()).await?;

    let mut controller = env.start(Batch).await?;
    env.api(BATCH)
        .until("b", "reports the existing Jobs as running", |b| {
            phases(b).ends_with(&["Running"; 2])
        })
        .await?;
    controller.stop().await?;
    evict(&env, &after).await?;
    evict(&env, &retried).await?;
    env.api(JOB)
        .until_all("the Job controller has marked all as Complete", |all| {
            all.iter().all(|job| job.is("Complete"))
        })
        .await?;

    let _controller = env.start(Batch).await?;
    let ended = until_each_job_ends_or_runs_again(&env).await?;
    assert_eq!(phases(&ended), ["Failed", "Failed", "Running"]);
    assert_eq!(
        ["before", "after"].map(|job| entry(&ended, job).text("/reason")),
        ["ResultUnknown", EVICTED]
    );
    Ok(())
}

async fn a_preempted_job_reports_the_preemption(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create("b", batch(json!([job("x", EXITS_WITH_0)])))
        .await?;
    let pod = running_pod(&env, "x").await?;
    // The test takes the scheduler's two steps itself. A real preemption would need a full node,
    // and other tests share the node.
    let mut conditions = pod.list("/status/conditions").to_vec();
    conditions.push(json!({"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": "to make room", "lastTransitionTime": Timestamp::now().to_string()}));
    env.api(POD)
        .patch_subresource(
            pod.name(),
            "status",
            json!({"status": {"conditions": conditions}}),
        )
        .await?;
    env.api(POD).delete(pod.name()).await?;
    let done = env.api(BATCH).until_is("b", "Finished").await?;
    assert_eq!(
        (phases(&done), entry(&done, "x").text("/reason")),
        (vec!["Failed"], "PreemptionByScheduler")
    );
    assert!(
        entry(&done, "x").text("/message").contains("to make room"),
        "{done}"
    );
    Ok(())
}

async fn no_pod_outlives_its_batch(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Batch).await?;
    for name in ["attended", "unattended", "recreated"] {
        env.api(BATCH)
            .create(name, batch(json!([job(name, IDLE_SCRIPT)])))
            .await?;
        running_pod(&env, name).await?;
    }
    env.api(BATCH).delete("attended").await?;
    env.api(POD)
        .until_all("two are left", |all| all.len() == 2)
        .await?;
    controller.stop().await?;
    env.api(BATCH).delete("unattended").await?;
    env.api(BATCH).delete("recreated").await?;
    env.api(BATCH)
        .create(
            "recreated",
            batch(json!([{"name": "recreated", "stop": true}])),
        )
        .await?;
    let _controller = env.start(Batch).await?;
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn an_evicted_job_runs_again_on_a_crd_that_drops_drovers_status_fields(
    env: TestEnv,
) -> Result<()> {
    let client = env.cluster.client();
    let mut crd = manifests::read(&root().join("crds/batch/radixbatches.yaml"))?.remove(0);
    let status =
        crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/status/properties");
    let added_by_drover = ["conditions", "counts", "reopenTime"];
    status
        .unwrap()
        .as_object_mut()
        .unwrap()
        .retain(|field, _| !added_by_drover.contains(&&**field));
    let file = env.cluster.directory().join("pruning-crd.yaml");
    std::fs::write(&file, crd.to_string())?;
    manifests::install_crds(&client, &file).await?;
    manifests::install_crds(&client, &root().join("e2e/fixtures/radixdeployments.yaml")).await?;
    let _controller = env.start(Batch).await?;
    let mut deployment = radix_deployment(IDLE_SCRIPT);
    deployment["spec"]["jobs"][0]["safeToRestart"] = json!(true);
    env.api(RADIX_DEPLOYMENT).create("d", deployment).await?;
    env.api(BATCH)
        .create(
            "b",
            batch_from_deployment(json!([{"name": "x"}, {"name": "y", "safeToRestart": false}])),
        )
        .await?;
    for job in ["x", "y"] {
        evict(&env, &running_pod(&env, job).await?).await?;
    }
    assert_eq!(
        phases(&until_each_job_ends_or_runs_again(&env).await?),
        ["Running", "Failed"]
    );
    Ok(())
}
