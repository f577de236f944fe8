//! Tests of mistakes in a batch's spec.

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, Lab, cases, fixtures::*, kinds::*, manifests, poll, root};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        a_misspelt_field_stalls_the_batch_until_it_is_corrected,
        a_wrong_value_in_the_template_fails_no_job,
        a_misspelt_field_ends_no_running_job_and_blocks_no_stop,
        the_api_server_refuses_what_can_never_work,
    ],
    OwnControlPlane: [a_stored_batch_with_bad_names_can_be_updated_and_deleted],
}

/// A patch that gives the template's container `field`.
fn container_with(field: &str, value: Value) -> Value {
    let mut template = running("exit 0");
    template["spec"]["containers"][0][field] = value;
    spec(json!({"template": template}))
}

async fn stalls_until_corrected(lab: &Lab, mut faulty: Value, blamed: &str) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    faulty["spec"]["jobs"] = (0..6).map(|n| json!({"name": format!("j{n}")})).collect();
    lab.of(BATCH).create("b", faulty).await?;
    let stalled = lab
        .of(BATCH)
        .until("b", "has a verdict", |b| {
            b.is("Stalled") || b.is("Finished")
        })
        .await?;
    assert_eq!(phases(&stalled), ["Waiting"; 6]);
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains(blamed),
        "{stalled}"
    );
    assert!(
        stalled
            .list("/status/jobStatuses")
            .iter()
            .all(|entry| entry.text("/message").contains(blamed))
    );
    assert_eq!(
        stalled.at("/status/observedGeneration"),
        stalled.at("/metadata/generation")
    );
    assert_eq!(lab.of(JOB).all().await?.len(), 0);

    lab.of(BATCH)
        .patch("b", spec(json!({"template": running("exit 0")})))
        .await?;
    lab.of(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn a_misspelt_field_stalls_the_batch_until_it_is_corrected(lab: Lab) -> Result<()> {
    let misspelt = container_with("comand", json!(["sh", "-c", "exit 1"]));
    stalls_until_corrected(&lab, misspelt, "spec.template.spec.containers[0].comand").await
}

async fn a_wrong_value_in_the_template_fails_no_job(lab: Lab) -> Result<()> {
    stalls_until_corrected(
        &lab,
        container_with("imagePullPolicy", json!("always")),
        "imagePullPolicy",
    )
    .await
}

async fn a_misspelt_field_ends_no_running_job_and_blocks_no_stop(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    lab.of(BATCH)
        .create("b", batch(json!([job("x", IDLE), job("y", IDLE)])))
        .await?;
    lab.of(BATCH)
        .until("b", "runs", |b| phases(b) == ["Running"; 2])
        .await?;
    let running = lab.of(JOB).get("b-x").await?;
    let mut edit = container_with("comand", json!([]));
    edit["spec"]["jobs"] = json!([{"name": "x", "restart": "1"}, {"name": "y", "stop": true}]);
    lab.of(BATCH).patch("b", edit).await?;
    let has_verdict =
        |b: &Value| phases(b)[1] == "Stopped" && (b.is("Stalled") || b.is("Finished"));
    let stalled = lab
        .of(BATCH)
        .until("b", "has a verdict", has_verdict)
        .await?;
    assert_eq!(
        (
            phases(&stalled),
            stalled.condition("Stalled").text("/reason")
        ),
        (vec!["Running", "Stopped"], "UnknownField")
    );
    assert_eq!(stalled.at("/status/observedGeneration"), 2);
    let kept = lab.of(JOB).get("b-x").await?;
    assert!(kept.uid() == running.uid() && !kept.is_terminating());

    lab.of(BATCH)
        .patch("b", container_with("args", json!([])))
        .await?;
    lab.of(BATCH)
        .until("b", "has restarted", |b| {
            phases(b) == ["Succeeded", "Stopped"]
        })
        .await
        .map(drop)
}

async fn the_api_server_refuses_what_can_never_work(lab: Lab) -> Result<()> {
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
    for (job, blamed) in cases {
        let answer = lab.of(BATCH).try_create("b", batch(json!([job]))).await;
        assert!(
            answer
                .as_ref()
                .is_err_and(|error| error.to_string().contains(blamed)),
            "{job}: {answer:?}"
        );
    }
    lab.of(BATCH)
        .create(
            "b",
            batch(json!([{"name": "a.csv"}, {"name": "n".repeat(61)}])),
        )
        .await?;
    let longer = lab
        .of(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "n".repeat(62)}]})))
        .await;
    assert!(longer.is_err_and(|error| error.to_string().contains("63 characters")));
    Ok(())
}

async fn a_stored_batch_with_bad_names_can_be_updated_and_deleted(lab: Lab) -> Result<()> {
    let (client, batches) = (lab.cluster.client(), lab.of(BATCH));
    let strict = manifests::read(&root().join("crds/batch/radixbatches.yaml"))?.remove(0);
    let mut lenient = strict.clone();
    manifests::remove_cel_rules(&mut lenient);
    let file = lab.cluster.directory().join("lenient-crd.yaml");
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
            .try_create("new", batch(json!([{"name": "A"}])))
            .await
            .err())
    };
    poll("the rules to apply", is_strict).await?;

    // Each stored job moves to another position, and is itself edited.
    let list = jobs.as_array_mut().unwrap();
    list.iter_mut()
        .for_each(|job| job["jobId"] = json!("edited"));
    list.insert(0, json!({"name": "good"}));
    batches
        .patch("b", spec(json!({"jobs": jobs, "maxParallel": 2})))
        .await?;
    let _controller = lab.start(Batch).await?;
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
