use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Batch, Json, Lab, cases, fixtures::*, kinds::*, manifests, root};
use serde_json::{Value, json};

cases! {
    Namespace: [
        runs_to_completed_and_a_bad_job_harms_only_itself,
        stops_jobs_even_without_their_deployment,
        a_finished_job_does_not_run_again,
        restores_its_status_from_the_annotation,
        needs_exactly_one_source_of_pods,
        illegal_and_taken_names_harm_only_their_jobs,
        a_name_that_another_batch_has_and_a_bad_policy_block_no_stop,
        keeps_its_phase_and_times_between_attempts,
        gives_up_at_its_time_limits_and_is_then_deleted,
    ],
    Kubelet: [waits_for_its_deployment_and_gives_each_job_its_input],
    OwnControlPlane: [starts_without_radix_and_notices_when_it_arrives],
}

const RESTORED: &str = "equinor.com/velero-restored-status";

pub fn phases(batch: &Value) -> Vec<&str> {
    batch
        .list("/status/jobStatuses")
        .iter()
        .map(|entry| entry.text("/phase"))
        .collect()
}

async fn until_invalid_reference(lab: &Lab) -> Result<Value> {
    let reported =
        |batch: &Value| batch.text("/status/condition/reason") == "InvalidDeploymentReference";
    lab.of(BATCH)
        .until("b", "reports its reference", reported)
        .await
}

async fn runs_to_completed_and_a_bad_job_harms_only_itself(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let mut history = lab.of(BATCH).history().await?;
    let bad_quantity = json!({"name": "much", "resources": {"limits": {"cpu": "lots"}}});
    lab.of(BATCH)
        .create(
            "b",
            batch(json!([bad_quantity, job("fails", "exit 3"), {"name": "good"}])),
        )
        .await?;
    let states = history
        .until("Finished", |all| {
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
        "it is unset, and then set for good: {active_times:?}"
    );
    Ok(())
}

async fn waits_for_its_deployment_and_gives_each_job_its_input(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    lab.of(BATCH)
        .create(
            "b",
            referring(json!([{"name": "one"}, {"name": "two", "variables": {"GREETING": "bye"}}])),
        )
        .await?;
    let waiting = until_invalid_reference(&lab).await?;
    assert_eq!(waiting.text("/status/condition/type"), "Waiting");
    assert_eq!(
        waiting.text("/status/condition/message"),
        "radixdeployment 'd' not found"
    );

    lab.of(RADIX_DEPLOYMENT)
        .create(
            "d",
            deployment("echo $GREETING from $RADIX_JOB_NAME as $(id -u)"),
        )
        .await?;
    let done = lab.of(BATCH).until_is("b", "Complete").await?;
    assert_eq!(done.at("/status/condition/reason"), &Value::Null);
    let pods = lab.of(POD).all().await?;
    assert_eq!(
        lab.first_line(pods[0].name()).await?,
        "hello from b-one as 1000"
    );
    assert_eq!(
        lab.first_line(pods[1].name()).await?,
        "bye from b-two as 1000"
    );
    Ok(())
}

async fn stops_jobs_even_without_their_deployment(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let batches = lab.of(BATCH);
    let jobs = |x: bool, y: bool| json!([{"name": "x", "stop": x}, {"name": "y", "stop": y}, {"name": "never", "stop": true}]);
    lab.of(RADIX_DEPLOYMENT)
        .create("d", deployment(IDLE))
        .await?;
    batches.create("b", referring(jobs(false, false))).await?;
    batches
        .until("b", "runs", |batch| {
            phases(batch) == ["Running", "Running", "Stopped"]
        })
        .await?;
    lab.of(RADIX_DEPLOYMENT).delete("d").await?;
    let blocked = until_invalid_reference(&lab).await?;
    let mut history = batches.history().await?;

    batches
        .patch("b", spec(json!({"jobs": jobs(true, false)})))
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
    lab.of(JOB)
        .until_all("only one is left", |all| names(all) == ["b-y"])
        .await?;

    batches
        .patch("b", spec(json!({"jobs": jobs(false, true)})))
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
    lab.of(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_finished_job_does_not_run_again(lab: Lab) -> Result<()> {
    let mut controller = lab.start(Batch).await?;
    lab.of(BATCH)
        .create("b", batch(json!([{"name": "short"}, job("long", IDLE)])))
        .await?;
    lab.of(JOB)
        .until("b-short", "may expire", |job| {
            job.at("/spec/ttlSecondsAfterFinished") == 86400
        })
        .await?;
    let before = lab
        .of(BATCH)
        .until("b", "has its pod", |b| {
            b.text("/status/jobStatuses/0/podStatuses/0/phase") == "Succeeded"
        })
        .await?;
    let pod = lab
        .of(POD)
        .until_any("its pod", |pod| pod.name().starts_with("b-short"))
        .await?;
    lab.of(POD).delete(pod.name()).await?;
    lab.of(POD).until_gone(pod.name()).await?;
    controller.stop().await?;
    lab.of(JOB).delete("b-short").await?;

    lab.start(Batch)
        .await?
        .until_idle_after_reconciles(1.0)
        .await?;
    assert_eq!(names(&lab.of(JOB).all().await?), ["b-long"]);
    assert_eq!(
        lab.of(BATCH).get("b").await?.at("/status/jobStatuses/0"),
        before.at("/status/jobStatuses/0")
    );
    Ok(())
}

async fn restores_its_status_from_the_annotation(lab: Lab) -> Result<()> {
    let controller = lab.start(Batch).await?;
    let mut restored = batch(json!([{"name": "done"}, {"name": "left"}]));
    restored["metadata"] = json!({"annotations": {RESTORED: "{not json"}});
    lab.of(BATCH).create("b", restored).await?;
    assert!(
        lab.until_event("b", "InvalidRestoredStatus")
            .await?
            .contains(RESTORED)
    );
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        lab.of(BATCH).get("b").await?["status"],
        json!({"observedGeneration": -1})
    );
    assert_eq!(lab.of(JOB).all().await?.len(), 0);

    let entry = json!({"name": "done", "phase": "Succeeded", "endTime": "2020-01-01T00:00:00Z"});
    let status = json!({"condition": {"type": "Active", "activeTime": "2020-01-01T00:00:00Z"}, "jobStatuses": [entry]});
    lab.of(BATCH)
        .patch(
            "b",
            json!({"metadata": {"annotations": {RESTORED: status.to_string()}}}),
        )
        .await?;
    let done = lab.of(BATCH).until_is("b", "Complete").await?;
    assert_eq!(
        (
            done.at("/status/jobStatuses/0"),
            done.text("/status/condition/activeTime")
        ),
        (&entry, "2020-01-01T00:00:00Z")
    );
    assert_eq!(names(&lab.of(JOB).all().await?), ["b-left"]);
    Ok(())
}

async fn needs_exactly_one_source_of_pods(lab: Lab) -> Result<()> {
    let mut both = referring(json!([{"name": "x"}]));
    both["spec"]["template"] = idle();
    for bad in [both, spec(json!({"jobs": [{"name": "x"}]}))] {
        let refusal = lab.of(BATCH).create("b", bad).await.unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains("exactly one of template and radixDeploymentJobRef"),
            "{refusal}"
        );
    }
    Ok(())
}

async fn starts_without_radix_and_notices_when_it_arrives(lab: Lab) -> Result<()> {
    let client = lab.cluster.client();
    manifests::install_crds(&client, &root().join("crds/batch")).await?;
    let _controller = lab.start(Batch).await?;
    lab.of(BATCH)
        .create("b", referring(json!([{"name": "x"}])))
        .await?;
    until_invalid_reference(&lab).await?;
    manifests::install_crds(&client, &root().join("e2e/fixtures/radixdeployments.yaml")).await?;
    lab.of(RADIX_DEPLOYMENT)
        .create("d", deployment("exit 0"))
        .await?;
    lab.of(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn illegal_and_taken_names_harm_only_their_jobs(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let with_port = |jobs| {
        let mut batch = batch(jobs);
        batch["spec"]["template"]["spec"]["containers"][0]["ports"] =
            json!([{"containerPort": 80}]);
        batch
    };
    let foreign = lab
        .of(SERVICE)
        .create("b-taken", spec(json!({"ports": [{"port": 1}]})))
        .await?;
    let bad_quantity = json!({"name": "much", "resources": {"limits": {"cpu": "lots"}}});
    lab.of(BATCH)
        .create(
            "b",
            with_port(json!([{"name": "taken"}, bad_quantity, {"name": "good"}])),
        )
        .await?;
    lab.of(BATCH)
        .create("run.4535", with_port(json!([{"name": "abcdefgh"}])))
        .await?;
    let failed = lab.of(BATCH).until_is("run.4535", "Failed").await?;
    assert!(
        failed
            .text("/status/jobStatuses/0/message")
            .contains("Service run.4535-abcdefgh"),
        "{failed}"
    );
    let mixed = lab
        .of(BATCH)
        .until("b", "has run what it can", |b| {
            phases(b) == ["Waiting", "Failed", "Succeeded"]
        })
        .await?;
    assert!(
        mixed
            .text("/status/jobStatuses/0/message")
            .contains("already exists"),
        "{mixed}"
    );
    lab.of(SERVICE)
        .until_all("only the foreign one is left", |all| all.len() == 1)
        .await?;
    assert_eq!(lab.of(SERVICE).get("b-taken").await?, foreign);
    Ok(())
}

async fn a_name_that_another_batch_has_and_a_bad_policy_block_no_stop(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let batches = lab.of(BATCH);
    batches
        .create("a-b", batch(json!([job("c", IDLE)])))
        .await?;
    let theirs = lab
        .of(JOB)
        .until_any("it exists", |job| job.name() == "a-b-c")
        .await?;
    let on_success =
        json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [0]}}]});
    let mut jobs =
        json!([{"name": "b-c"}, {"name": "zero", "failurePolicy": on_success}, job("last", IDLE)]);
    batches.create("a", batch(jobs.clone())).await?;
    batches
        .until("a", "runs what it can", |b| {
            phases(b) == ["Waiting", "Failed", "Running"]
        })
        .await?;

    jobs[2]["stop"] = json!(true);
    batches.patch("a", spec(json!({"jobs": jobs}))).await?;
    let stopped = batches
        .until("a", "has stopped", |b| {
            phases(b) == ["Waiting", "Failed", "Stopped"]
        })
        .await?;
    assert_eq!(stopped.text("/status/jobStatuses/0/reason"), "JobRefused");
    assert_eq!(
        lab.of(JOB).get("a-b-c").await?.at("/metadata/uid"),
        theirs.at("/metadata/uid")
    );
    Ok(())
}

async fn keeps_its_phase_and_times_between_attempts(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let mut history = lab.of(BATCH).history().await?;
    let mut retried = job("x", "sleep 2; exit 3");
    retried["backoffLimit"] = json!(1);
    lab.of(BATCH).create("b", batch(json!([retried]))).await?;
    let has_both = |b: &Value| {
        b.is("Failed") && b.text("/status/jobStatuses/0/podStatuses/1/phase") == "Failed"
    };
    let states = history
        .until("two failed attempts", |all| all.iter().any(has_both))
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

async fn gives_up_at_its_time_limits_and_is_then_deleted(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let batches = lab.of(BATCH);
    batches
        .create(
            "b",
            batch(json!([{"name": "stuck", "image": images::MISSING}, job("long", IDLE)])),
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
        .until("b", "has given one up", |b| {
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
    lab.of(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    batches
        .patch("b", spec(json!({"ttlSecondsAfterFinished": 2})))
        .await?;
    batches.until_gone("b").await
}
