//! Tests of mistakes in a batch's spec.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`.

use anyhow::Result;
use drover_e2e::{
    Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, poll, root,
};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        a_misspelt_field_stalls_the_batch_until_it_is_corrected,
        a_wrong_value_in_the_template_fails_no_job,
        a_misspelt_field_neither_ends_a_running_job_nor_blocks_a_stop,
        the_api_server_refuses_invalid_jobs,
    ],
    OwnControlPlane: [a_stored_batch_with_bad_names_can_be_updated_and_deleted],
}

/// Returns a patch that gives the template's container `field`.
fn container_with(field: &str, value: Value) -> Value {
    let mut template = pod_running("exit 0");
    template["spec"]["containers"][0][field] = value;
    spec(json!({"template": template}))
}

async fn assert_stalled_until_corrected(
    env: &TestEnv,
    mut faulty: Value,
    expected_part: &str,
) -> Result<()> {
    let _controller = env.start(Batch).await?;
    faulty["spec"]["jobs"] = (0..6).map(|n| json!({"name": format!("j{n}")})).collect();
    env.api(BATCH).create("b", faulty).await?;
    let stalled = env
        .api(BATCH)
        .until("b", "is Stalled or Finished", |b| {
            b.is("Stalled") || b.is("Finished")
        })
        .await?;
    assert_eq!(phases(&stalled), ["Waiting"; 6]);
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains(expected_part),
        "{stalled}"
    );
    assert!(
        stalled
            .list("/status/jobStatuses")
            .iter()
            .all(|entry| entry.text("/message").contains(expected_part))
    );
    assert_eq!(
        stalled.at("/status/observedGeneration"),
        stalled.at("/metadata/generation")
    );
    assert_eq!(env.api(JOB).all().await?.len(), 0);

    env.api(BATCH)
        .patch("b", spec(json!({"template": pod_running("exit 0")})))
        .await?;
    env.api(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn a_misspelt_field_stalls_the_batch_until_it_is_corrected(env: TestEnv) -> Result<()> {
    let misspelt = container_with("comand", json!(["sh", "-c", "exit 1"]));
    assert_stalled_until_corrected(&env, misspelt, "spec.template.spec.containers[0].comand").await
}

async fn a_wrong_value_in_the_template_fails_no_job(env: TestEnv) -> Result<()> {
    assert_stalled_until_corrected(
        &env,
        container_with("imagePullPolicy", json!("always")),
        "imagePullPolicy",
    )
    .await
}

async fn a_misspelt_field_neither_ends_a_running_job_nor_blocks_a_stop(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create(
            "b",
            batch(json!([job("x", IDLE_SCRIPT), job("y", IDLE_SCRIPT)])),
        )
        .await?;
    env.api(BATCH)
        .until("b", "runs", |b| phases(b) == ["Running"; 2])
        .await?;
    let running = env.api(JOB).get("b-x").await?;
    let mut edit = container_with("comand", json!([]));
    edit["spec"]["jobs"] = json!([{"name": "x", "restart": "1"}, {"name": "y", "stop": true}]);
    env.api(BATCH).patch("b", edit).await?;
    let is_stalled_or_finished =
        |b: &Value| phases(b)[1] == "Stopped" && (b.is("Stalled") || b.is("Finished"));
    let stalled = env
        .api(BATCH)
        .until("b", "is Stalled or Finished", is_stalled_or_finished)
        .await?;
    assert_eq!(
        (
            phases(&stalled),
            stalled.condition("Stalled").text("/reason")
        ),
        (vec!["Running", "Stopped"], "UnknownField")
    );
    assert_eq!(stalled.at("/status/observedGeneration"), 2);
    let kept = env.api(JOB).get("b-x").await?;
    assert!(kept.uid() == running.uid() && !kept.is_terminating());

    env.api(BATCH)
        .patch("b", container_with("args", json!([])))
        .await?;
    env.api(BATCH)
        .until("b", "has restarted", |b| {
            phases(b) == ["Succeeded", "Stopped"]
        })
        .await
        .map(drop)
}

async fn the_api_server_refuses_invalid_jobs(env: TestEnv) -> Result<()> {
    let rule = json!({"action": "failJob", "onExitCodes": {"operator": "In", "values": [1]}});
    let cases = [
        (json!({"name": "row_1"}), "spec.jobs[0].name"),
        (json!({"name": "Row2"}), "spec.jobs[0].name"),
        (json!({"name": ""}), "spec.jobs[0].name"),
        (json!({"name": "n".repeat(62)}), "63 characters"),
        (
            json!({"name": "x", "restart": "r".repeat(129)}),
            "spec.jobs[0].restart",
        ),
        (
            json!({"name": "x", "payloadSecretRef": {"name": "A_b", "key": "k"}}),
            "payloadSecretRef.name",
        ),
        (
            json!({"name": "x", "runtime": {"architecture": "x86"}}),
            "runtime.architecture",
        ),
        (
            json!({"name": "x", "failurePolicy": {"rules": [rule]}}),
            "rules[0].action",
        ),
    ];
    for (job, expected_part) in cases {
        let answer = env
            .api(BATCH)
            .dry_run_create("b", batch(json!([job])))
            .await;
        assert!(
            answer
                .as_ref()
                .is_err_and(|error| error.to_string().contains(expected_part)),
            "{job}: {answer:?}"
        );
    }
    env.api(BATCH)
        .create(
            "b",
            batch(json!([{"name": "a.csv"}, {"name": "n".repeat(61)}])),
        )
        .await?;
    let longer = env
        .api(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "n".repeat(62)}]})))
        .await;
    assert!(longer.is_err_and(|error| error.to_string().contains("63 characters")));
    Ok(())
}

async fn a_stored_batch_with_bad_names_can_be_updated_and_deleted(env: TestEnv) -> Result<()> {
    let (client, batches) = (env.cluster.client(), env.api(BATCH));
    let strict = manifests::read(&root().join("crds/batch/radixbatches.yaml"))?.remove(0);
    let mut lenient = strict.clone();
    manifests::remove_cel_rules(&mut lenient);
    let file = env.cluster.directory().join("lenient-crd.yaml");
    std::fs::write(&file, lenient.to_string())?;
    manifests::install_crds(&client, &file).await?;
    let mut jobs = json!([
        {"name": "Bad_Name"},
        {"name": "n".repeat(63)},
        {"name": "secret", "payloadSecretRef": {"name": "A_b", "key": "k"}},
        {"name": "restart", "restart": "r".repeat(129)},
    ]);
    let mut stored = batch(jobs.clone());
    stored["metadata"] = json!({"finalizers": ["example.com/hold"]});
    batches.create("b", stored).await?;
    let crds = kube::Api::<kube::api::DynamicObject>::all_with(client, &CRD.resource());
    let upgrade =
        kube::api::Patch::Merge(json!({"spec": {"versions": strict["spec"]["versions"]}}));
    crds.patch(strict.name(), &Default::default(), &upgrade)
        .await?;
    let is_strict = || async {
        Ok(batches
            .dry_run_create("new", batch(json!([{"name": "A"}])))
            .await
            .err())
    };
    poll("the CEL rules to apply", is_strict).await?;

    // Each stored job moves to another position, and is itself edited.
    let list = jobs.as_array_mut().unwrap();
    list.iter_mut()
        .for_each(|job| job["jobId"] = json!("edited"));
    list.insert(0, json!({"name": "good"}));
    batches
        .patch("b", spec(json!({"jobs": jobs, "maxParallel": 2})))
        .await?;
    let _controller = env.start(Batch).await?;
    let done = batches.until_is("b", "Finished").await?;
    assert_eq!(
        phases(&done),
        ["Succeeded", "Failed", "Failed", "Failed", "Succeeded"]
    );
    assert!(
        done.text("/status/jobStatuses/1/message")
            .contains("b-Bad_Name"),
        "{done}"
    );
    assert!(
        done.text("/status/jobStatuses/2/message")
            .contains("up to 63"),
        "{done}"
    );

    jobs[0]["name"] = json!("Also_Bad");
    assert!(
        batches
            .patch("b", spec(json!({"jobs": jobs})))
            .await
            .is_err()
    );
    batches.delete("b").await?;
    batches
        .patch("b", json!({"metadata": {"finalizers": null}}))
        .await?;
    batches.until_gone("b").await
}
