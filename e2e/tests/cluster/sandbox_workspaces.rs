//! Tests of the PersistentVolumeClaims that a sandbox or a Pool makes for each pod.

use anyhow::Result;
use drover_e2e::{Binary::Sandbox, Json, TestEnv, cases, fixtures::*, kinds::*, sandboxes::*};
use serde_json::{Value, json};

use crate::{
    collaset_volumes::{Expansion, create_storage_class, pvc_templates_of_class},
    plugin::run_ok,
    pool::{annotations_patch, create_ready_sandbox},
};

cases! {
    LocalKubelet: [
        each_pod_of_a_paused_sandbox_gets_its_own_workspace_back,
        a_sandbox_that_has_left_its_pool_keeps_its_network_when_it_is_replaced,
        a_pool_pods_workspace_stays_with_its_sandbox_and_reaches_no_other,
    ],
}

/// The fields that give each pod a workspace at `/data`.
async fn with_workspace(env: &TestEnv) -> Result<Value> {
    let class = create_storage_class(env, "a", Expansion::Forbidden).await?;
    let mut template = idle_pod();
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    Ok(json!({"template": template, "volumeClaimTemplates": pvc_templates_of_class(&class, "1Gi")}))
}

async fn each_pod_of_a_paused_sandbox_gets_its_own_workspace_back(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let fields = with_spec(
        spec(json!({"replicas": 2, "pauseMode": "Volumes"})),
        with_workspace(&env).await?,
    );
    env.api(SANDBOX).create("s", fields).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    for pod in ["s-0", "s-1"] {
        env.exec(pod, "c", "hostname >/data/name").await?;
    }
    run_ok(&env, "pause bsbx/s").await?;
    run_ok(&env, "wait bsbx/s").await?;
    env.api(POD)
        .until_all("there are none", <[_]>::is_empty)
        .await?;
    run_ok(&env, "resume bsbx/s").await?;
    run_ok(&env, "wait bsbx/s").await?;
    for pod in ["s-0", "s-1"] {
        assert_eq!(env.exec(pod, "c", "cat /data/name").await?, pod);
    }

    // A later sandbox of the same name is another tenant.
    env.api(SANDBOX).delete("s").await?;
    env.api(SANDBOX).until_gone("s").await?;
    let class = format!("{}-a", env.namespace);
    let mut later = sandbox(1);
    later["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    later["spec"]["volumeClaimTemplates"] = pvc_templates_of_class(&class, "1Gi");
    env.api(SANDBOX).create("s", later).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(env.exec("s-0", "c", "ls /data").await?, "");
    env.api(PVC)
        .until_all("one is left", |all| all.len() == 1)
        .await
        .map(drop)
}

async fn a_pool_pods_workspace_stays_with_its_sandbox_and_reaches_no_other(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Noop"), with_workspace(&env).await?),
        )
        .await?;
    let released = create_ready_sandbox(&env, "first", pooled_sandbox(1)).await?;
    env.exec(&released[0], "c", "echo secret >/data/file")
        .await?;
    let release = json!({ALLOC_RELEASE_ANNOTATION: json!({"pods": released}).to_string()});
    env.api(SANDBOX)
        .patch("first", annotations_patch(release))
        .await?;
    env.api(PVC)
        .until_gone(&format!("{}-data", released[0]))
        .await?;

    let fields = json!({"pauseMode": "Volumes", "service": {"ports": [{"port": 80}]}});
    let pods = create_ready_sandbox(&env, "s", with_spec(pooled_sandbox(1), fields)).await?;
    assert_eq!(
        env.exec(&pods[0], "c", "ls /data; echo mine >/data/file")
            .await?,
        ""
    );
    let selector = env
        .api(SERVICE)
        .get("s")
        .await?
        .at("/spec/selector")
        .clone();
    let is_selected = |pod: &Value| {
        selector
            .as_object()
            .unwrap()
            .iter()
            .all(|(key, value)| value == pod.label(key))
    };
    env.api(POD)
        .until(&pods[0], "is selected", is_selected)
        .await?;

    env.api(POD).delete(&pods[0]).await?;
    env.api(POD)
        .until("s-0", "is ready and selected", |pod| {
            pod.is("Ready") && is_selected(pod)
        })
        .await?;
    assert_eq!(env.exec("s-0", "c", "cat /data/file").await?, "mine");
    for command in ["pause", "wait", "resume", "wait"] {
        run_ok(&env, &format!("{command} bsbx/s")).await?;
    }
    assert_eq!(
        run_ok(&env, "exec s -c c -- cat /data/file").await?,
        "mine\n"
    );
    assert!(env.api(SANDBOX).get("s").await?.is("PodReplaced"));
    env.api(SANDBOX).delete("s").await?;
    env.api(PVC)
        .until_all("there are none", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn a_sandbox_that_has_left_its_pool_keeps_its_network_when_it_is_replaced(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let closed = with_spec(pool(0, 1, "Delete"), json!({"network": {"egress": "None"}}));
    env.api(POOL)
        .create(POOL_NAME, with_spec(closed, with_workspace(&env).await?))
        .await?;
    let pods = create_ready_sandbox(&env, "s", pooled_sandbox(1)).await?;
    env.exec(&pods[0], "c", "echo mine >/data/file").await?;
    env.api(POD).delete(&pods[0]).await?;
    let first = env.api(POD).until_is("s-0", "Ready").await?;
    let policy = env.api(NETWORK_POLICY).get("drover-sandbox-s").await?;

    // `kubectl replace` removes the annotations.
    env.api(SANDBOX)
        .patch("s", json!({"metadata": {"annotations": null}}))
        .await?;
    env.until_event("s", "PoolRefIgnored").await?;
    env.api(POD).delete("s-0").await?;
    env.api(POD)
        .until("s-0", "is replaced", |pod| {
            pod.uid() != first.uid() && pod.is("Ready")
        })
        .await?;
    assert_eq!(env.exec("s-0", "c", "cat /data/file").await?, "mine");
    assert_eq!(
        env.api(NETWORK_POLICY).get(policy.name()).await?.uid(),
        policy.uid()
    );
    Ok(())
}
