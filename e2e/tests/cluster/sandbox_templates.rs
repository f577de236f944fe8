//! Tests of misspelt fields in the templates of sandboxes and pools.

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox,
    Json, Lab, cases,
    fixtures::*,
    kinds::{Kind, *},
    sandboxes::*,
};
use serde_json::{Value, json};

use crate::pool::{annotations, take, until_counts};

cases! {
    Namespace: [
        a_misspelt_template_or_shard_patch_is_named_and_makes_no_pod,
        a_misspelt_edit_is_named_before_any_pod_is_needed,
        a_pool_with_a_newly_misspelt_template_keeps_and_grants_its_old_pods,
        a_sandbox_from_before_the_check_keeps_replacing_its_pods_until_its_template_is_edited,
        a_pool_from_before_the_check_keeps_replacing_its_pods_until_its_template_is_edited,
    ],
    LocalKubelet: [a_misspelt_task_is_named],
}

const TYPO: &str = "readynessProbe";

fn misspelt(field: &str) -> Value {
    let mut template = idle();
    template["spec"]["containers"][0][field] = json!({"exec": {"command": ["true"]}});
    template
}

async fn until_named(lab: &Lab, kind: Kind, name: &str, field: &str) -> Result<Value> {
    let names_it = |object: &Value| {
        object.is("Stalled") && object.condition("Stalled").text("/message").contains(field)
    };
    lab.of(kind)
        .until(name, &format!("names {field}"), names_it)
        .await
}

async fn a_misspelt_template_or_shard_patch_is_named_and_makes_no_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX)
        .create("template", spec(json!({"template": misspelt(TYPO)})))
        .await?;
    let patches = json!([null, {"spec": {"containers": [{"name": "c", "comand": ["true"]}]}}]);
    lab.of(SANDBOX)
        .create("shard", with(sandbox(2), json!({"shardPatches": patches})))
        .await?;
    lab.of(POOL)
        .create(
            "pool",
            with(pool(1, 1, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;
    lab.of(POOL)
        .create(
            "empty",
            with(pool(0, 1, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;

    let failed = until_named(
        &lab,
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
    until_named(&lab, POOL, "pool", TYPO).await?;
    until_named(&lab, POOL, "empty", TYPO).await?;
    lab.of(SANDBOX).until_is("shard", "Ready").await?;
    lab.of(SANDBOX)
        .patch("shard", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    until_named(&lab, SANDBOX, "shard", "comand").await?;
    assert_eq!(names(&lab.of(POD).all().await?), ["shard-0"]);

    lab.of(SANDBOX).patch("template", sandbox(1)).await?;
    lab.of(SANDBOX)
        .until_is("template", "AllReady")
        .await
        .map(drop)
}

async fn a_misspelt_edit_is_named_before_any_pod_is_needed(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    take(&lab, "s", sandbox(2)).await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"template": misspelt(TYPO)})))
        .await?;
    assert_eq!(
        until_named(&lab, SANDBOX, "s", TYPO)
            .await?
            .text("/status/phase"),
        "Succeed"
    );
    lab.of(SANDBOX)
        .patch("s", spec(json!({"replicas": 1})))
        .await?;
    lab.of(POD).until_gone("s-1").await?;

    lab.of(SANDBOX)
        .patch("s", spec(json!({"template": misspelt("livenessProbe")})))
        .await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn a_misspelt_task_is_named(lab: Lab) -> Result<()> {
    // The controller calls the pod's address, which exists only in the cluster's network.
    let _controller = lab.start_inside(Sandbox, &[]).await?;
    let mut task = task("exit 0");
    task["spec"]["process"]["workingdir"] = json!("/tmp");
    lab.of(SANDBOX)
        .create("s", with(sandbox(1), json!({"taskTemplate": task})))
        .await?;
    until_named(&lab, SANDBOX, "s", "spec.process.workingdir")
        .await
        .map(drop)
}

async fn a_pool_with_a_newly_misspelt_template_keeps_and_grants_its_old_pods(
    lab: Lab,
) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(2, 9, "Delete")).await?;
    until_counts(&lab, [2, 0, 2]).await?;
    let before = lab.of(POD).all().await?;
    lab.of(POOL)
        .patch(POOL_NAME, spec(json!({"template": misspelt(TYPO)})))
        .await?;
    until_named(&lab, POOL, POOL_NAME, TYPO).await?;

    assert_eq!(take(&lab, "s", pooled(1)).await?.len(), 1);
    lab.of(POOL)
        .until(POOL_NAME, "has granted one", |pool| {
            pool.at("/status/allocated") == 1
        })
        .await?;
    let after = lab.of(POD).all().await?;
    assert_eq!(names(&after), names(&before));
    assert!(!after.iter().any(Json::is_terminating));
    Ok(())
}

/// Deletes the only pod, and waits for its replacement.
async fn lose_pod(lab: &Lab) -> Result<()> {
    let old = lab
        .of(POD)
        .until_any("one is ready", |pod| {
            pod.is("Ready") && !pod.is_terminating()
        })
        .await?;
    lab.of(POD).delete(old.name()).await?;
    lab.of(POD)
        .until_any("it is replaced", |pod| {
            pod.uid() != old.uid() && pod.is("Ready")
        })
        .await
        .map(drop)
}

async fn a_sandbox_from_before_the_check_keeps_replacing_its_pods_until_its_template_is_edited(
    lab: Lab,
) -> Result<()> {
    // A controller without the check leaves this status. The sandbox's pod was lost while no
    // controller ran.
    let mut stored = annotations(json!({ENDPOINTS: r#"["127.0.0.9"]"#}));
    stored["spec"] = json!({"template": misspelt(TYPO)});
    lab.of(SANDBOX).create("s", stored).await?;
    let status = json!({"observedGeneration": 1, "phase": "Succeed", "replicas": 1, "allocated": 1, "ready": 1});
    lab.of(SANDBOX)
        .patch_subresource("s", "status", json!({"status": status}))
        .await?;
    let mut controller = lab.start(Sandbox).await?;
    assert!(lab.until_event("s", "UnknownField").await?.contains(TYPO));
    lab.of(SANDBOX).until_is("s", "AllReady").await?;

    controller.stop().await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    let _controller = lab.start(Sandbox).await?;
    lose_pod(&lab).await?;
    lab.of(SANDBOX)
        .patch(
            "s",
            spec(json!({"template": misspelt("livenesProbe"), "replicas": 2})),
        )
        .await?;
    until_named(&lab, SANDBOX, "s", "livenesProbe").await?;
    assert_eq!(names(&lab.of(POD).all().await?), ["s-0"]);
    Ok(())
}

async fn a_pool_from_before_the_check_keeps_replacing_its_pods_until_its_template_is_edited(
    lab: Lab,
) -> Result<()> {
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 2, "Delete"), json!({"template": misspelt(TYPO)})),
        )
        .await?;
    let status = json!({"observedGeneration": 1, "revision": "0123456789abcdef", "total": 1, "available": 1});
    lab.of(POOL)
        .patch_subresource(POOL_NAME, "status", json!({"status": status}))
        .await?;
    let _controller = lab.start(Sandbox).await?;
    assert!(
        lab.until_event(POOL_NAME, "UnknownField")
            .await?
            .contains(TYPO)
    );
    until_counts(&lab, [1, 0, 1]).await?;

    lab.of(POOL)
        .patch(POOL_NAME, spec(json!({"capacitySpec": {"poolMax": 3}})))
        .await?;
    lose_pod(&lab).await?;
    let before = lab
        .of(POD)
        .until_all("one is left", |all| all.len() == 1)
        .await?;
    lab.of(POOL)
        .patch(
            POOL_NAME,
            spec(json!({"template": misspelt("livenesProbe")})),
        )
        .await?;
    until_named(&lab, POOL, POOL_NAME, "livenesProbe").await?;
    assert_eq!(names(&lab.of(POD).all().await?), names(&before));
    Ok(())
}
