//! Tests of misspelt fields in the templates of sandboxes and pools.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. A sandbox's `shardPatches` change the
//! template for single pods.

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox,
    Json, TestEnv, cases,
    fixtures::*,
    kinds::{Kind, *},
    sandboxes::*,
};
use serde_json::{Value, json};

use crate::pool::{annotations_patch, create_ready_sandbox, until_total_allocated_available};

cases! {
    Namespace: [
        a_misspelt_template_or_shard_patch_is_reported_and_creates_no_pod,
        a_misspelt_edit_is_reported_before_any_pod_is_needed,
        a_pool_with_a_newly_misspelt_template_keeps_and_grants_its_old_pods,
        a_misspelt_sandbox_of_an_older_controller_gets_pods_until_its_template_is_edited,
        a_misspelt_pool_of_an_older_controller_gets_pods_until_its_template_is_edited,
    ],
    LocalKubelet: [a_misspelt_task_template_is_reported],
}

const TYPO: &str = "readynessProbe";

fn misspelt(field: &str) -> Value {
    let mut template = idle_pod();
    template["spec"]["containers"][0][field] = json!({"exec": {"command": ["true"]}});
    template
}

async fn until_stalled_by_field(
    env: &TestEnv,
    kind: Kind,
    name: &str,
    field: &str,
) -> Result<Value> {
    let names_the_field = |object: &Value| {
        object.is("Stalled") && object.condition("Stalled").text("/message").contains(field)
    };
    env.api(kind)
        .until(name, &format!("names {field}"), names_the_field)
        .await
}

async fn a_misspelt_template_or_shard_patch_is_reported_and_creates_no_pod(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(SANDBOX)
        .create("template", spec(json!({"template": misspelt(TYPO)})))
        .await?;
    let patches = json!([null, {"spec": {"containers": [{"name": "c", "comand": ["true"]}]}}]);
    env.api(SANDBOX)
        .create(
            "shard",
            with_spec(sandbox(2), json!({"shardPatches": patches})),
        )
        .await?;
    env.api(POOL)
        .create(
            "pool",
            with_spec(pool(1, 1, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;
    env.api(POOL)
        .create(
            "empty",
            with_spec(pool(0, 1, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;

    let failed = until_stalled_by_field(
        &env,
        SANDBOX,
        "template",
        "spec.containers[0].readynessProbe",
    )
    .await?;
    assert_eq!(
        [
            failed.text("/status/phase"),
            failed.condition("Stalled").text("/reason")
        ],
        ["Failed", "UnknownField"]
    );
    until_stalled_by_field(&env, POOL, "pool", TYPO).await?;
    until_stalled_by_field(&env, POOL, "empty", TYPO).await?;
    env.api(SANDBOX).until_is("shard", "Ready").await?;
    env.api(SANDBOX)
        .patch("shard", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    until_stalled_by_field(&env, SANDBOX, "shard", "comand").await?;
    assert_eq!(names(&env.api(POD).all().await?), ["shard-0"]);

    env.api(SANDBOX).patch("template", sandbox(1)).await?;
    env.api(SANDBOX)
        .until_is("template", "AllReady")
        .await
        .map(drop)
}

async fn a_misspelt_edit_is_reported_before_any_pod_is_needed(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    create_ready_sandbox(&env, "s", sandbox(2)).await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"template": misspelt(TYPO)})))
        .await?;
    assert_eq!(
        until_stalled_by_field(&env, SANDBOX, "s", TYPO)
            .await?
            .text("/status/phase"),
        "Succeed"
    );
    env.api(SANDBOX)
        .patch("s", spec(json!({"replicas": 1})))
        .await?;
    env.api(POD).until_gone("s-1").await?;

    env.api(SANDBOX)
        .patch("s", spec(json!({"template": misspelt("livenessProbe")})))
        .await?;
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn a_misspelt_task_template_is_reported(env: TestEnv) -> Result<()> {
    // The controller calls the pod's address, which exists only in the cluster's network.
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let mut task = task("exit 0");
    task["spec"]["process"]["workingdir"] = json!("/tmp");
    env.api(SANDBOX)
        .create("s", with_spec(sandbox(1), json!({"taskTemplate": task})))
        .await?;
    until_stalled_by_field(&env, SANDBOX, "s", "spec.process.workingdir")
        .await
        .map(drop)
}

async fn a_pool_with_a_newly_misspelt_template_keeps_and_grants_its_old_pods(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(2, 9, "Delete"))
        .await?;
    until_total_allocated_available(&env, [2, 0, 2]).await?;
    let before = env.api(POD).all().await?;
    env.api(POOL)
        .patch(POOL_NAME, spec(json!({"template": misspelt(TYPO)})))
        .await?;
    until_stalled_by_field(&env, POOL, POOL_NAME, TYPO).await?;

    assert_eq!(
        create_ready_sandbox(&env, "s", pooled_sandbox(1))
            .await?
            .len(),
        1
    );
    env.api(POOL)
        .until(POOL_NAME, "has granted one", |pool| {
            pool.at("/status/allocated") == 1
        })
        .await?;
    let after = env.api(POD).all().await?;
    assert_eq!(names(&after), names(&before));
    assert!(!after.iter().any(Json::is_terminating));
    Ok(())
}

/// Deletes the only pod, and waits for its replacement.
async fn delete_pod_and_wait_for_replacement(env: &TestEnv) -> Result<()> {
    let old = env
        .api(POD)
        .until_any("one is ready", |pod| {
            pod.is("Ready") && !pod.is_terminating()
        })
        .await?;
    env.api(POD).delete(old.name()).await?;
    env.api(POD)
        .until_any("it is replaced", |pod| {
            pod.uid() != old.uid() && pod.is("Ready")
        })
        .await
        .map(drop)
}

async fn a_misspelt_sandbox_of_an_older_controller_gets_pods_until_its_template_is_edited(
    env: TestEnv,
) -> Result<()> {
    // An older controller, which did not check for unknown fields, leaves this status. The
    // sandbox's pod was lost while no controller ran.
    let mut stored = annotations_patch(json!({ENDPOINTS_ANNOTATION: r#"["127.0.0.9"]"#}));
    stored["spec"] = json!({"template": misspelt(TYPO)});
    env.api(SANDBOX).create("s", stored).await?;
    let status = json!({"observedGeneration": 1, "phase": "Succeed", "replicas": 1, "allocated": 1, "ready": 1});
    env.api(SANDBOX)
        .patch_subresource("s", "status", json!({"status": status}))
        .await?;
    let mut controller = env.start(Sandbox).await?;
    assert!(env.until_event("s", "UnknownField").await?.contains(TYPO));
    env.api(SANDBOX).until_is("s", "AllReady").await?;

    controller.stop().await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    let _controller = env.start(Sandbox).await?;
    delete_pod_and_wait_for_replacement(&env).await?;
    env.api(SANDBOX)
        .patch(
            "s",
            spec(json!({"template": misspelt("livenesProbe"), "replicas": 2})),
        )
        .await?;
    until_stalled_by_field(&env, SANDBOX, "s", "livenesProbe").await?;
    assert_eq!(names(&env.api(POD).all().await?), ["s-0"]);
    Ok(())
}

async fn a_misspelt_pool_of_an_older_controller_gets_pods_until_its_template_is_edited(
    env: TestEnv,
) -> Result<()> {
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(1, 2, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;
    let status = json!({"observedGeneration": 1, "revision": "0123456789abcdef", "total": 1, "available": 1});
    env.api(POOL)
        .patch_subresource(POOL_NAME, "status", json!({"status": status}))
        .await?;
    let _controller = env.start(Sandbox).await?;
    assert!(
        env.until_event(POOL_NAME, "UnknownField")
            .await?
            .contains(TYPO)
    );
    until_total_allocated_available(&env, [1, 0, 1]).await?;

    env.api(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 3}})))
        .await?;
    delete_pod_and_wait_for_replacement(&env).await?;
    let before = env
        .api(POD)
        .until_all("one is left", |all| all.len() == 1)
        .await?;
    env.api(POOL)
        .patch(
            POOL_NAME,
            spec(json!({"template": misspelt("livenesProbe")})),
        )
        .await?;
    until_stalled_by_field(&env, POOL, POOL_NAME, "livenesProbe").await?;
    assert_eq!(names(&env.api(POD).all().await?), names(&before));
    Ok(())
}
