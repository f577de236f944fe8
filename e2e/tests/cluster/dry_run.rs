//! Tests of `--dry-run`, with which a controller logs each write and sends none.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Process, TestEnv, audit, cases, images, kinds::*, manifests, sandboxes::*,
};
use serde_json::{Value, json};

cases! {
    Local: [
        a_dry_run_logs_the_writes_for_each_example_and_sends_none,
        a_dry_run_logs_no_write_for_a_ready_set_until_it_is_edited,
    ],
    LocalKubelet: [a_dry_run_starts_no_task],
}

const FLAGS: [&str; 2] = ["--dry-run", "--leader-elect"];

async fn until_write_is_logged(controller: &Process, verb: &str, resource: &str) -> Result<Value> {
    let message = format!("would {verb}");
    let is_match = |line: &Value| line["message"] == message && line["resource"] == resource;
    controller
        .until_logged(&format!("{message} {resource}"), is_match)
        .await
}

fn logged_writes(controller: &Process) -> Result<Vec<Value>> {
    Ok(controller
        .log()?
        .into_iter()
        .filter(|line| line.text("/message").starts_with("would "))
        .collect())
}

async fn a_dry_run_logs_the_writes_for_each_example_and_sends_none(env: TestEnv) -> Result<()> {
    let children = ["pods", "jobs", "pods", "cnclaims"];
    for (binary, children) in Binary::ALL.into_iter().zip(children) {
        let mut controller = env.start_with(binary, &FLAGS).await?;
        env.apply(manifests::example(binary)?).await?;
        until_write_is_logged(&controller, "create", children).await?;
        controller
            .until_logged("a status", |line| line["subresource"] == "status")
            .await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let warnings: Vec<_> = controller
            .log()?
            .into_iter()
            .filter(|line| line["level"] == "WARN")
            .collect();
        assert_eq!(warnings, [Value::Null; 0]);
        assert!(controller.stop().await?.success());

        let (kind, name, _) = binary.example();
        assert_ne!(
            env.api(kind)
                .get(name)
                .await?
                .at("/status/observedGeneration"),
            1
        );
        assert_eq!(
            audit::writes(&env.cluster, binary, &env.namespace)?,
            [""; 0]
        );
    }
    Ok(())
}

async fn a_dry_run_logs_no_write_for_a_ready_set_until_it_is_edited(env: TestEnv) -> Result<()> {
    let mut real = env.start(Binary::CollaSet).await?;
    env.apply(manifests::example(Binary::CollaSet)?).await?;
    env.api(COLLASET).until_is("web", "Ready").await?;
    real.until_idle_after_reconciles(1.0).await?;
    real.stop().await?;
    let pods = env.api(POD).all().await?;

    let controller = env.start_with(Binary::CollaSet, &FLAGS).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(logged_writes(&controller)?, [Value::Null; 0]);

    // The deletion comes after the writes that take the pod out of service.
    env.api(COLLASET)
        .patch("web", json!({"spec": {"replicas": 1}}))
        .await?;
    let deletion = until_write_is_logged(&controller, "delete", "pods").await?;
    assert!(
        pods.iter().any(|pod| pod.name() == deletion["name"]),
        "{deletion}"
    );
    let labels = |pods: Vec<Value>| {
        pods.into_iter()
            .map(|pod| pod["metadata"]["labels"].clone())
    };
    let now = env.api(POD).all().await?;
    assert!(
        now.iter()
            .all(|pod| pod.at("/metadata/deletionTimestamp").is_null())
    );
    assert!(labels(now).eq(labels(pods)));
    Ok(())
}

async fn a_dry_run_starts_no_task(env: TestEnv) -> Result<()> {
    // A task is a command that the controller starts in a sandbox's pod, through an HTTP call to
    // the executor there.
    images::push_executor(&env).await?;
    let mut real = env.start(Binary::Sandbox).await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(
                pool(1, 1, "Delete"),
                json!({"template": executor_template()}),
            ),
        )
        .await?;
    env.api(POOL)
        .until(POOL_NAME, "has a pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await?;
    real.stop().await?;

    let controller = env
        .start_in_cluster_network(Binary::Sandbox, &FLAGS)
        .await?;
    let mut task = task("sleep 99");
    task["spec"]["process"]["env"] = json!([{"name": "API_KEY", "value": "fake-api-key"}]);
    env.api(SANDBOX)
        .create(
            "s",
            with_spec(pooled_sandbox(1), json!({"taskTemplate": task})),
        )
        .await?;
    let is_start = |line: &Value| line["message"] == "would set the tasks";
    let start = controller
        .until_logged("the start of the task", is_start)
        .await?;
    assert!(
        !json!(controller.log()?)
            .to_string()
            .contains("fake-api-key"),
        "{start}"
    );
    assert_eq!(start["tasks"], "s-0");
    let pod = env.api(POD).all().await?.remove(0);
    assert_eq!(
        env.exec(pod.name(), "c", "ls /var/lib/sandbox/tasks")
            .await?,
        ""
    );
    Ok(())
}
