//! Tests of `--dry-run`, with which a controller logs each write and sends none.

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Lab, Process, audit, cases, images, kinds::*, manifests, sandboxes::*,
};
use serde_json::{Value, json};

cases! {
    Local: [it_follows_each_example_to_its_last_write, it_is_silent_at_rest_and_shows_what_an_edit_would_do],
    LocalKubelet: [it_starts_no_task],
}

const FLAGS: [&str; 2] = ["--dry-run", "--leader-elect"];

async fn until_it_would(controller: &Process, verb: &str, resource: &str) -> Result<Value> {
    let message = format!("would {verb}");
    let is_it = |line: &Value| line["message"] == message && line["resource"] == resource;
    controller
        .until_logged(&format!("{message} {resource}"), is_it)
        .await
}

fn logged_writes(controller: &Process) -> Result<Vec<Value>> {
    Ok(controller
        .log()?
        .into_iter()
        .filter(|line| line.text("/message").starts_with("would "))
        .collect())
}

async fn it_follows_each_example_to_its_last_write(lab: Lab) -> Result<()> {
    let children = ["pods", "jobs", "pods", "cnclaims"];
    for (binary, children) in Binary::ALL.into_iter().zip(children) {
        let mut controller = lab.start_with(binary, &FLAGS).await?;
        lab.apply(manifests::example(binary)?).await?;
        until_it_would(&controller, "create", children).await?;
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
            lab.of(kind)
                .get(name)
                .await?
                .at("/status/observedGeneration"),
            1
        );
        assert_eq!(
            audit::writes(&lab.cluster, binary, &lab.namespace)?,
            [""; 0]
        );
    }
    Ok(())
}

async fn it_is_silent_at_rest_and_shows_what_an_edit_would_do(lab: Lab) -> Result<()> {
    let mut real = lab.start(Binary::CollaSet).await?;
    lab.apply(manifests::example(Binary::CollaSet)?).await?;
    lab.of(COLLASET).until_is("web", "Ready").await?;
    real.until_idle_after_reconciles(1.0).await?;
    real.stop().await?;
    let pods = lab.of(POD).all().await?;

    let controller = lab.start_with(Binary::CollaSet, &FLAGS).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(logged_writes(&controller)?, [Value::Null; 0]);

    // The deletion comes after the writes that drain the pod.
    lab.of(COLLASET)
        .patch("web", json!({"spec": {"replicas": 1}}))
        .await?;
    let deletion = until_it_would(&controller, "delete", "pods").await?;
    assert!(
        pods.iter().any(|pod| pod.name() == deletion["name"]),
        "{deletion}"
    );
    let metadata = |pods: Vec<Value>| {
        pods.into_iter()
            .map(|pod| pod["metadata"]["labels"].clone())
    };
    let now = lab.of(POD).all().await?;
    assert!(
        now.iter()
            .all(|pod| pod.at("/metadata/deletionTimestamp").is_null())
    );
    assert!(metadata(now).eq(metadata(pods)));
    Ok(())
}

async fn it_starts_no_task(lab: Lab) -> Result<()> {
    images::push_executor(&lab).await?;
    let mut real = lab.start(Binary::Sandbox).await?;
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 1, "Delete"), json!({"template": executor()})),
        )
        .await?;
    lab.of(POOL)
        .until(POOL_NAME, "has a pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await?;
    real.stop().await?;

    let controller = lab.start_inside(Binary::Sandbox, &FLAGS).await?;
    let mut task = task("sleep 99");
    task["spec"]["process"]["env"] = json!([{"name": "API_KEY", "value": "fake-api-key"}]);
    lab.of(SANDBOX)
        .create("s", with(pooled(1), json!({"taskTemplate": task})))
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
    let pod = lab.of(POD).all().await?.remove(0);
    assert_eq!(
        lab.exec(pod.name(), "c", "ls /var/lib/sandbox/tasks")
            .await?,
        ""
    );
    Ok(())
}
