//! Tests of stopping and restarting single jobs.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A job runs once for each
//! value of its field `restart`.

use std::{collections::HashSet, process::Stdio};

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Batch,
    Json, TestEnv, cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    manifests, root,
};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [a_corrected_image_and_a_restart_recover_a_job],
    Kubelet: [a_new_run_waits_for_the_old_pod],
    Local: [
        one_restart_value_gives_one_run_despite_failed_writes_and_a_crash,
        a_stop_deletes_a_job_that_the_watch_has_not_delivered_yet,
    ],
    LocalKubelet: [the_example_fails_until_its_one_bad_job_is_restarted],
}

async fn set_jobs(env: &TestEnv, jobs: Value) -> Result<Value> {
    env.api(BATCH).patch("b", spec(json!({"jobs": jobs}))).await
}

async fn a_corrected_image_and_a_restart_recover_a_job(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create("b", batch(json!([{"name": "x", "image": images::MISSING}])))
        .await?;
    let reports_pull_error = |b: &Value| {
        b.text("/status/jobStatuses/0/podStatuses/0/reason") == "ImagePullBackOff"
            && phases(b) == ["Active"]
    };
    let stuck = env
        .api(BATCH)
        .until("b", "reports the image pull error", reports_pull_error)
        .await?;
    assert_eq!(
        stuck.text("/status/jobStatuses/0/podStatuses/0/phase"),
        "Pending"
    );
    set_jobs(&env, json!([{"name": "x", "restart": "1"}])).await?;
    let has_run = |b: &Value| {
        b.is("Complete") && b.image("/status/jobStatuses/0/podStatuses/0/image") == images::NEW
    };
    env.api(BATCH)
        .until("b", "has run the new image", has_run)
        .await
        .map(drop)
}

async fn a_new_run_waits_for_the_old_pod(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    // The job ignores SIGTERM, so its pod takes the whole grace period and then fails.
    let mut slow = batch(json!([job("x", "sleep inf")]));
    slow["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = json!(5);
    env.api(BATCH).create("b", slow).await?;
    env.api(BATCH)
        .until("b", "runs", |b| phases(b) == ["Running"])
        .await?;
    let (mut pods, mut batches) = (
        env.api(POD).history().await?,
        env.api(BATCH).history().await?,
    );
    let old = pods.latest().remove(0);
    set_jobs(&env, json!([{"name": "x", "restart": "1"}])).await?;

    for state in pods
        .until("the new pod has succeeded", |all| {
            all.iter()
                .any(|pod| pod.text("/status/phase") == "Succeeded")
        })
        .await?
    {
        assert!(
            state
                .iter()
                .filter(|pod| !["Failed", "Succeeded"].contains(&pod.text("/status/phase")))
                .count()
                <= 1
        );
    }
    let states = batches
        .until("it is complete", |all| all[0].is("Complete"))
        .await?
        .concat();
    let new_run: Vec<_> = states
        .iter()
        .map(|b| b.at("/status/jobStatuses/0"))
        .filter(|entry| entry["restart"] == "1")
        .collect();
    assert!(new_run.iter().all(
        |entry| !entry["podStatuses"].to_string().contains(old.name())
            && entry["phase"] != "Failed"
    ));
    assert!(
        new_run
            .iter()
            .any(|entry| entry["reason"] == "PreviousRunEnding"),
        "{new_run:?}"
    );
    Ok(())
}

async fn one_restart_value_gives_one_run_despite_failed_writes_and_a_crash(
    env: TestEnv,
) -> Result<()> {
    const JOBS: usize = 12;
    let proxy = Proxy::start(&env).await?;
    let mut controller = proxy.spawn(Batch, &[])?;
    let jobs = |restart: &str| {
        (0..JOBS)
            .map(|n| json!({"name": format!("j{n}"), "restart": restart, "command": ["sh", "-c", "exit 1"]}))
            .collect()
    };
    let mut history = env.api(JOB).history().await?;
    env.api(BATCH).create("b", batch(jobs(""))).await?;
    // After a restart the controller deletes every Job. The proxy then refuses three status writes,
    // lets the fourth through, and kills the controller once the first new Job is created.
    let faults = [Fault::Answer(500), Fault::Answer(500), Fault::Answer(500)]
        .into_iter()
        .zip(JOBS..)
        .chain([(Fault::KillAfter, JOBS + 4)]);
    for (runs, restart) in [(1, ""), (2, "t1"), (2, "t1"), (3, "t2")] {
        if runs == 2
            && !proxy
                .requests()
                .iter()
                .any(|request| request.fault.is_some())
        {
            proxy.schedule(
                &faults
                    .clone()
                    .map(|(fault, write)| (write, fault))
                    .collect::<Vec<_>>(),
            );
            set_jobs(&env, jobs(restart)).await?;
            controller.exit().await?;
            controller = proxy.spawn(Batch, &[])?;
        }
        set_jobs(&env, jobs(restart)).await?;
        let is_recorded = |entry: &Value| {
            entry.text("/restart") == restart && entry.text("/podStatuses/0/phase") == "Failed"
        };
        env.api(BATCH)
            .until("b", "has failed again", |b| {
                b.is("Failed") && b.list("/status/jobStatuses").iter().all(is_recorded)
            })
            .await?;
        let has_ttl = |job: &Value| {
            job.annotation("drover.dev/restart") == restart
                && job.at("/spec/ttlSecondsAfterFinished").is_number()
        };
        let seen = history
            .until("all have a TTL", |all| {
                all.len() == JOBS && all.iter().all(has_ttl)
            })
            .await?
            .concat();
        assert_eq!(
            seen.iter().map(Json::uid).collect::<HashSet<_>>().len(),
            runs * JOBS
        );
        controller.until_idle_after_reconciles(1.0).await?;
    }
    let faulted_resources: Vec<_> = proxy
        .requests()
        .iter()
        .filter(|request| request.fault.is_some())
        .map(|request| request.resource().to_owned())
        .collect();
    assert_eq!(
        faulted_resources,
        ["radixbatches", "radixbatches", "radixbatches", "jobs"]
    );
    Ok(())
}

async fn a_stop_deletes_a_job_that_the_watch_has_not_delivered_yet(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    proxy.schedule(&[(0, Fault::HoldWatch("jobs"))]);
    let _controller = proxy.spawn(Batch, &[])?;
    env.api(BATCH)
        .create("b", batch(json!([job("x", IDLE_SCRIPT)])))
        .await?;
    env.api(JOB).until("b-x", "exists", |_| true).await?;
    set_jobs(&env, json!([{"name": "x", "stop": true}])).await?;
    let stopped = env.api(BATCH).until_is("b", "Finished").await?;
    assert!(
        phases(&stopped) == ["Stopped"] && stopped.at("/status/jobStatuses/0/endTime").is_string(),
        "{stopped}"
    );
    env.api(JOB).until_gone("b-x").await?;
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn the_example_fails_until_its_one_bad_job_is_restarted(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut history = env.api(POD).history().await?;
    env.apply(manifests::read(
        &root().join("examples/batch-restart.yaml"),
    )?)
    .await?;
    let kubectl = |args: &[&str]| {
        let mut command = tokio::process::Command::new(env.cluster.kubectl().unwrap());
        command
            .env("KUBECONFIG", env.cluster.kubeconfig())
            .env("HOME", env.cluster.directory());
        command
            .args(["--namespace", &env.namespace])
            .args(args)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
    };
    let mut waiting = kubectl(&[
        "wait",
        "--for=condition=Complete",
        "--timeout=5m",
        "radixbatch/halves",
    ])?;

    let failed = env.api(BATCH).until_is("halves", "Failed").await?;
    let before = env.api(JOB).all().await?;
    assert_eq!(
        (
            phases(&failed)[12],
            failed.at("/status/counts/succeeded"),
            waiting.try_wait()?
        ),
        ("Failed", &json!(19), None)
    );
    let table = String::from_utf8(
        kubectl(&["get", "radixbatches"])?
            .wait_with_output()
            .await?
            .stdout,
    )?;
    assert!(
        table
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .contains("halves Completed JobsFailed 0 0 0 19 1 0"),
        "{table}"
    );

    let again = r#"[{"op": "add", "path": "/spec/jobs/12/payload", "value": "26"}, {"op": "add", "path": "/spec/jobs/12/restart", "value": "1"}]"#;
    assert!(
        kubectl(&["patch", "radixbatch", "halves", "--type=json", "-p", again])?
            .wait()
            .await?
            .success()
    );
    assert!(waiting.wait().await?.success());
    let after = env.api(JOB).all().await?;
    assert_eq!(
        after
            .iter()
            .zip(&before)
            .filter(|(new, old)| new.uid() != old.uid())
            .count(),
        1
    );
    let has_succeeded = |pod: &Value| pod.text("/status/phase") == "Succeeded";
    let states = history
        .until("all have succeeded", |all| {
            all.iter().filter(|pod| has_succeeded(pod)).count() == 20
        })
        .await?;
    let running = |state: &Vec<Value>| {
        state
            .iter()
            .filter(|pod| !has_succeeded(pod) && pod.text("/status/phase") != "Failed")
            .count()
    };
    assert_eq!(states.iter().map(running).max(), Some(4));
    for (pod, half) in history
        .latest()
        .iter()
        .filter(|pod| has_succeeded(pod))
        .zip(1..)
    {
        assert_eq!(env.first_line(pod.name()).await?, half.to_string());
    }
    Ok(())
}
