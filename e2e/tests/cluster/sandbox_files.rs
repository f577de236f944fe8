//! Tests that a sandbox with a template keeps its pods, and reports the loss of one.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A user's files
//! are in the containers, so they are lost with a pod or by a container's restart. A task is a
//! command that a sandbox runs in each of its pods, through a server in the pod that is called the
//! executor.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, sandboxes::*,
};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, EvictParams};
use serde_json::{Value, json};

use crate::pool::{annotations_patch, create_ready_sandbox};

cases! {
    Namespace: [
        an_eviction_is_reported_and_scaling_in_is_not,
        a_recreated_sandbox_adopts_its_pods,
        a_clean_exit_completes_a_sandbox_permanently,
        a_name_prefix_and_label_overrides_apply_to_new_pods,
        surplus_task_patches_are_reported,
    ],
    Kubelet: [a_failing_pull_is_pending_with_the_image_and_the_error],
    OwnControlPlane: [
        a_restart_of_an_injected_sidecar_does_not_fail_the_sandbox,
        a_clean_exit_is_failed_on_a_crd_without_the_phase_completed,
    ],
}

/// Waits for an event of the type Warning, and returns its message.
pub async fn until_warning(env: &TestEnv, name: &str, reason: &str) -> Result<String> {
    let is_match = |event: &Value| {
        event.text("/involvedObject/name") == name
            && event["reason"] == reason
            && event["type"] == "Warning"
    };
    Ok(env
        .api(EVENT)
        .until_any(&format!("the warning {reason}"), is_match)
        .await?
        .text("/message")
        .to_owned())
}

async fn an_eviction_is_reported_and_scaling_in_is_not(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    create_ready_sandbox(&env, "s", sandbox(2)).await?;
    for replicas in [1, 2] {
        sandboxes
            .patch("s", spec(json!({"replicas": replicas})))
            .await?;
        assert!(!sandboxes.until_is("s", "AllReady").await?.is("PodReplaced"));
    }

    let until_lost = async |message: &str| {
        sandboxes
            .until("s", message, |s| {
                s.is("AllReady") && s.condition("PodReplaced")["message"] == message
            })
            .await
    };
    Api::<Pod>::namespaced(env.cluster.client(), &env.namespace)
        .evict("s-1", &EvictParams::default())
        .await?;
    assert_eq!(
        until_warning(&env, "s", "PodLost").await?,
        "Lost pod s-1 with its files"
    );
    until_lost("pods lost with their files: 1; the last was s-1").await?;

    controller.stop().await?;
    env.api(POD).delete("s-0").await?;
    env.api(POD).until_gone("s-0").await?;
    let _controller = env.start(Sandbox).await?;
    until_lost("pods lost with their files: 2; the last was s-0")
        .await
        .map(drop)
}

async fn a_recreated_sandbox_adopts_its_pods(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    create_ready_sandbox(&env, "s", sandbox(2)).await?;
    let before = env.api(POD).all().await?;
    env.api(SANDBOX)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    env.api(SANDBOX).until_gone("s").await?;

    // The controller does not adopt the second pod, which it would only have to delete.
    for replicas in [1, 2] {
        match replicas {
            1 => env.api(SANDBOX).create("s", sandbox(1)).await?,
            _ => env.api(SANDBOX).patch("s", sandbox(2)).await?,
        };
        let again = env.api(SANDBOX).until_is("s", "AllReady").await?;
        assert_eq!(
            (endpoints(&again).len(), again.is("PodReplaced")),
            (replicas, false)
        );
        let pods = env.api(POD).all().await?;
        assert!(pods.iter().map(Json::uid).eq(before.iter().map(Json::uid)));
        assert_eq!(
            pods.iter()
                .filter(|pod| pod.text("/metadata/ownerReferences/0/uid") == again.uid())
                .count(),
            replicas
        );
    }
    Ok(())
}

fn exiting_cleanly() -> Value {
    let mut template = pod_running("exit 0");
    template["spec"]["restartPolicy"] = json!("Never");
    template
}

async fn a_clean_exit_completes_a_sandbox_permanently(env: TestEnv) -> Result<()> {
    let controller = env.start(Sandbox).await?;
    let mut with_sidecar = exiting_cleanly();
    with_sidecar["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("egress", images::NEW, IDLE_SCRIPT));
    for (name, template) in [("alone", exiting_cleanly()), ("beside", with_sidecar)] {
        env.api(SANDBOX)
            .create(name, spec(json!({"template": template})))
            .await?;
        let done = env
            .api(SANDBOX)
            .until(name, "has completed", |s| {
                s.text("/status/phase") == "Completed"
            })
            .await?;
        let ready = done.condition("Ready");
        assert_eq!([&ready["status"], &ready["reason"]], ["False", "Completed"]);
        assert!(
            ready
                .text("/message")
                .starts_with(&format!("pod {name}-0: container \"c\" exited with code 0"))
        );
        assert!(done.is("AllReady") && !done.is("PodFailed"), "{done}");

        env.api(POD).delete(&format!("{name}-0")).await?;
        let later = env
            .api(SANDBOX)
            .until(name, "has no pod", |s| s.at("/status/replicas") == 0)
            .await?;
        assert_eq!(
            (
                later.text("/status/phase"),
                later.condition("Ready"),
                later.is("PodReplaced")
            ),
            ("Completed", ready, false)
        );
    }
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(names(&env.api(POD).all().await?), [""; 0]);
    Ok(())
}

async fn a_clean_exit_is_failed_on_a_crd_without_the_phase_completed(env: TestEnv) -> Result<()> {
    let mut crd =
        manifests::read(&drover_e2e::root().join("crds/sandbox/batchsandboxes.yaml"))?.remove(0);
    let phase = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/phase/enum";
    crd.pointer_mut(phase)
        .unwrap()
        .as_array_mut()
        .unwrap()
        .retain(|phase| phase != "Completed");
    manifests::install_all_crds(&env.cluster.client()).await?;
    env.cluster_api(CRD)
        .patch(crd.name(), json!({"spec": crd["spec"]}))
        .await?;
    env.api(SANDBOX).create("probe", sandbox(0)).await?;
    let is_refused = || async {
        let completed = json!({"status": {"phase": "Completed"}});
        env.api(SANDBOX)
            .patch_subresource("probe", "status", json!({"status": {"phase": null}}))
            .await?;
        Ok(env
            .api(SANDBOX)
            .patch_subresource("probe", "status", completed)
            .await
            .err())
    };
    drover_e2e::poll("the older CRD to be in force", is_refused).await?;

    let _controller = env.start(Sandbox).await?;
    env.api(SANDBOX)
        .create("s", spec(json!({"template": exiting_cleanly()})))
        .await?;
    let done = env
        .api(SANDBOX)
        .until("s", "has ended", |s| s.text("/status/phase") == "Failed")
        .await?;
    assert_eq!(done.condition("Ready")["reason"], "Completed");
    Ok(())
}

async fn a_failing_pull_is_pending_with_the_image_and_the_error(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut history = env.api(SANDBOX).history().await?;
    let mut unpullable = sandbox(1);
    unpullable["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::MISSING);
    env.api(SANDBOX).create("s", unpullable).await?;
    let reports_pull_error = |all: &[Value]| {
        all.iter().any(|s| {
            ["ErrImagePull", "ImagePullBackOff"]
                .contains(&s.condition("Progressing").text("/reason"))
        })
    };
    let states = history
        .until(
            "the sandbox reports the image pull error",
            reports_pull_error,
        )
        .await?
        .concat();
    assert!(
        states
            .iter()
            .all(|s| ["", "Pending"].contains(&s.text("/status/phase"))),
        "{states:?}"
    );
    let message = states
        .last()
        .unwrap()
        .condition("Progressing")
        .text("/message");
    assert!(
        message.contains(images::MISSING) && message.contains("not found"),
        "{message}"
    );
    Ok(())
}

async fn a_name_prefix_and_label_overrides_apply_to_new_pods(env: TestEnv) -> Result<()> {
    const OVERRIDES: &str = "sandbox.opensandbox.io/pod-label-overrides";
    let _controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    let mut prefixed = with_spec(sandbox(1), json!({"podNamePrefix": "team.a"}));
    prefixed["spec"]["template"]["metadata"] =
        json!({"labels": {"kept": "1", "changed": "1", "removed": "1"}});
    for (bad, expected_part) in [
        (json!({"podNamePrefix": "Team"}), "spec.podNamePrefix"),
        (json!({"poolRef": "p"}), "with poolRef"),
    ] {
        let refusal = sandboxes
            .dry_run_create("bad", with_spec(prefixed.clone(), bad))
            .await
            .unwrap_err();
        assert!(
            format!("{refusal:#}").contains(expected_part),
            "{refusal:#}"
        );
    }
    create_ready_sandbox(&env, "s", prefixed).await?;
    assert!(
        sandboxes
            .patch("s", spec(json!({"podNamePrefix": null})))
            .await
            .is_err()
    );
    let old = env.api(POD).get("team.a-s-0").await?;

    sandboxes
        .patch(
            "s",
            annotations_patch(json!({OVERRIDES: r#"{"changed": 2}"#})),
        )
        .await?;
    assert!(
        sandboxes
            .until_is("s", "Stalled")
            .await?
            .condition("Stalled")
            .text("/message")
            .contains(OVERRIDES)
    );
    let overrides =
        json!({"changed": "2", "removed": null, "batch-sandbox.sandbox.opensandbox.io/name": null});
    sandboxes
        .patch(
            "s",
            annotations_patch(json!({OVERRIDES: overrides.to_string()})),
        )
        .await?;
    sandboxes.until_is("s", "AllReady").await?;
    env.api(POD).delete(old.name()).await?;
    let new = env
        .api(POD)
        .until(old.name(), "is recreated", |pod| pod.uid() != old.uid())
        .await?;
    let keys = [
        "kept",
        "changed",
        "removed",
        "batch-sandbox.sandbox.opensandbox.io/name",
    ];
    assert_eq!(keys.map(|key| new.label(key)), ["1", "2", "", "s"]);
    Ok(())
}

async fn surplus_task_patches_are_reported(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    // The sandbox gets no pod, so the controller calls no executor.
    let tasks = json!({"taskTemplate": task("true"), "shardTaskPatches": [task("a"), task("b"), task("c")]});
    env.api(SANDBOX)
        .create("s", with_spec(pooled_sandbox(2), tasks))
        .await?;
    let message =
        "1 of the 3 entries of spec.shardTaskPatches run no task, since spec.replicas is 2";
    assert_eq!(
        until_warning(&env, "s", "SurplusTaskPatches").await?,
        message
    );
    env.api(SANDBOX).until_is("s", "TaskPatchesIgnored").await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"replicas": 3})))
        .await?;
    assert!(
        !env.api(SANDBOX)
            .until_is("s", "PoolAllocationPending")
            .await?
            .is("TaskPatchesIgnored")
    );
    Ok(())
}

async fn a_restart_of_an_injected_sidecar_does_not_fail_the_sandbox(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let inject = |pod: &mut Value| {
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(container("proxy", images::NEW, IDLE_SCRIPT));
    };
    let _webhook =
        drover_e2e::admission::Webhook::start(&env, &["CREATE"], &["pods"], inject).await?;
    let controller = env.start(Sandbox).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(0, 1, "Delete"))
        .await?;
    for (name, sandbox) in [("pooled", pooled_sandbox(1)), ("own", sandbox(1))] {
        let pod = create_ready_sandbox(&env, name, sandbox)
            .await?
            .pop()
            .unwrap_or(format!("{name}-0"));
        restart_container(&env, &pod, "proxy").await?;
        env.api(SANDBOX)
            .patch(name, spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
            .await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let seen = env
            .api(SANDBOX)
            .until(name, "is AllReady or Stalled", |s| {
                s.is("AllReady") || s.is("Stalled")
            })
            .await?;
        assert!(seen.is("AllReady"), "{seen}");

        restart_container(&env, &pod, "c").await?;
        assert!(
            until_warning(&env, name, "ContainerRestarted")
                .await?
                .contains(r#"container "c" was restarted"#)
        );
        assert_eq!(
            env.api(SANDBOX)
                .until_is(name, "Stalled")
                .await?
                .text("/status/phase"),
            "Failed"
        );
    }
    Ok(())
}
