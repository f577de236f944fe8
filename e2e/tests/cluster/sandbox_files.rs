//! Tests that a sandbox with a template keeps its pods, and reports the loss of one.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Sandbox, Json, Lab, cases, fixtures::*, kinds::*, manifests, sandboxes::*,
};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, EvictParams};
use serde_json::{Value, json};

use crate::pool::{annotations, take};

cases! {
    Namespace: [
        an_eviction_is_reported_and_scaling_in_is_not,
        a_recreated_sandbox_adopts_its_pods,
        a_clean_exit_completes_it_for_good,
        a_prefix_and_label_overrides_reach_new_pods,
        surplus_task_patches_are_reported,
    ],
    Kubelet: [a_failing_pull_is_pending_with_the_image_and_the_error],
    OwnControlPlane: [
        only_a_restart_of_the_templates_own_containers_is_a_loss,
        a_clean_exit_is_failed_on_a_crd_without_the_phase_completed,
    ],
}

/// Waits for an event of the type Warning, and returns its message.
pub async fn until_warning(lab: &Lab, name: &str, reason: &str) -> Result<String> {
    let concerns = |event: &Value| {
        event.text("/involvedObject/name") == name
            && event["reason"] == reason
            && event["type"] == "Warning"
    };
    Ok(lab
        .of(EVENT)
        .until_any(&format!("the warning {reason}"), concerns)
        .await?
        .text("/message")
        .to_owned())
}

async fn an_eviction_is_reported_and_scaling_in_is_not(lab: Lab) -> Result<()> {
    let mut controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
    take(&lab, "s", sandbox(2)).await?;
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
    Api::<Pod>::namespaced(lab.cluster.client(), &lab.namespace)
        .evict("s-1", &EvictParams::default())
        .await?;
    assert_eq!(
        until_warning(&lab, "s", "PodLost").await?,
        "Lost pod s-1 with its files"
    );
    until_lost("pods lost with their files: 1; the last was s-1").await?;

    controller.stop().await?;
    lab.of(POD).delete("s-0").await?;
    lab.of(POD).until_gone("s-0").await?;
    let _controller = lab.start(Sandbox).await?;
    until_lost("pods lost with their files: 2; the last was s-0")
        .await
        .map(drop)
}

async fn a_recreated_sandbox_adopts_its_pods(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    take(&lab, "s", sandbox(2)).await?;
    let before = lab.of(POD).all().await?;
    lab.of(SANDBOX)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    lab.of(SANDBOX).until_gone("s").await?;

    // The controller does not adopt the second pod, which it would only have to delete.
    for replicas in [1, 2] {
        match replicas {
            1 => lab.of(SANDBOX).create("s", sandbox(1)).await?,
            _ => lab.of(SANDBOX).patch("s", sandbox(2)).await?,
        };
        let again = lab.of(SANDBOX).until_is("s", "AllReady").await?;
        assert_eq!(
            (endpoints(&again).len(), again.is("PodReplaced")),
            (replicas, false)
        );
        let pods = lab.of(POD).all().await?;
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
    let mut template = running("exit 0");
    template["spec"]["restartPolicy"] = json!("Never");
    template
}

async fn a_clean_exit_completes_it_for_good(lab: Lab) -> Result<()> {
    let controller = lab.start(Sandbox).await?;
    let mut with_sidecar = exiting_cleanly();
    with_sidecar["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("egress", images::NEW, IDLE));
    for (name, template) in [("alone", exiting_cleanly()), ("beside", with_sidecar)] {
        lab.of(SANDBOX)
            .create(name, spec(json!({"template": template})))
            .await?;
        let done = lab
            .of(SANDBOX)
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

        lab.of(POD).delete(&format!("{name}-0")).await?;
        let later = lab
            .of(SANDBOX)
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
    assert_eq!(names(&lab.of(POD).all().await?), [""; 0]);
    Ok(())
}

async fn a_clean_exit_is_failed_on_a_crd_without_the_phase_completed(lab: Lab) -> Result<()> {
    let mut crd =
        manifests::read(&drover_e2e::root().join("crds/sandbox/batchsandboxes.yaml"))?.remove(0);
    let phase = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/phase/enum";
    crd.pointer_mut(phase)
        .unwrap()
        .as_array_mut()
        .unwrap()
        .retain(|phase| phase != "Completed");
    manifests::install_all_crds(&lab.cluster.client()).await?;
    lab.cluster_wide(CRD)
        .patch(crd.name(), json!({"spec": crd["spec"]}))
        .await?;
    lab.of(SANDBOX).create("probe", sandbox(0)).await?;
    let is_refused = || async {
        let completed = json!({"status": {"phase": "Completed"}});
        lab.of(SANDBOX)
            .patch_subresource("probe", "status", json!({"status": {"phase": null}}))
            .await?;
        Ok(lab
            .of(SANDBOX)
            .patch_subresource("probe", "status", completed)
            .await
            .err())
    };
    drover_e2e::poll("the older CRD to be in force", is_refused).await?;

    let _controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX)
        .create("s", spec(json!({"template": exiting_cleanly()})))
        .await?;
    let done = lab
        .of(SANDBOX)
        .until("s", "has ended", |s| s.text("/status/phase") == "Failed")
        .await?;
    assert_eq!(done.condition("Ready")["reason"], "Completed");
    Ok(())
}

async fn a_failing_pull_is_pending_with_the_image_and_the_error(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let mut history = lab.of(SANDBOX).history().await?;
    let mut unpullable = sandbox(1);
    unpullable["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::MISSING);
    lab.of(SANDBOX).create("s", unpullable).await?;
    let says_why = |all: &[Value]| {
        all.iter().any(|s| {
            ["ErrImagePull", "ImagePullBackOff"]
                .contains(&s.condition("Progressing").text("/reason"))
        })
    };
    let states = history.until("it names the pull", says_why).await?.concat();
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

async fn a_prefix_and_label_overrides_reach_new_pods(lab: Lab) -> Result<()> {
    const OVERRIDES: &str = "sandbox.opensandbox.io/pod-label-overrides";
    let _controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
    let mut prefixed = with(sandbox(1), json!({"podNamePrefix": "team.a"}));
    prefixed["spec"]["template"]["metadata"] =
        json!({"labels": {"kept": "1", "changed": "1", "removed": "1"}});
    for (bad, named) in [
        (json!({"podNamePrefix": "Team"}), "spec.podNamePrefix"),
        (json!({"poolRef": "p"}), "with poolRef"),
    ] {
        let refusal = sandboxes
            .try_create("bad", with(prefixed.clone(), bad))
            .await
            .unwrap_err();
        assert!(format!("{refusal:#}").contains(named), "{refusal:#}");
    }
    take(&lab, "s", prefixed).await?;
    assert!(
        sandboxes
            .patch("s", spec(json!({"podNamePrefix": null})))
            .await
            .is_err()
    );
    let old = lab.of(POD).get("team.a-s-0").await?;

    sandboxes
        .patch("s", annotations(json!({OVERRIDES: r#"{"changed": 2}"#})))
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
        .patch("s", annotations(json!({OVERRIDES: overrides.to_string()})))
        .await?;
    sandboxes.until_is("s", "AllReady").await?;
    lab.of(POD).delete(old.name()).await?;
    let new = lab
        .of(POD)
        .until(old.name(), "is made again", |pod| pod.uid() != old.uid())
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

async fn surplus_task_patches_are_reported(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    // The sandbox gets no pod, so the controller calls no executor.
    let tasks = json!({"taskTemplate": task("true"), "shardTaskPatches": [task("a"), task("b"), task("c")]});
    lab.of(SANDBOX).create("s", with(pooled(2), tasks)).await?;
    let message =
        "1 of the 3 entries of spec.shardTaskPatches run no task, since spec.replicas is 2";
    assert_eq!(
        until_warning(&lab, "s", "SurplusTaskPatches").await?,
        message
    );
    lab.of(SANDBOX).until_is("s", "TaskPatchesIgnored").await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"replicas": 3})))
        .await?;
    assert!(
        !lab.of(SANDBOX)
            .until_is("s", "PoolAllocationPending")
            .await?
            .is("TaskPatchesIgnored")
    );
    Ok(())
}

async fn only_a_restart_of_the_templates_own_containers_is_a_loss(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let inject = |pod: &mut Value| {
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(container("proxy", images::NEW, IDLE));
    };
    let _webhook =
        drover_e2e::admission::Webhook::start(&lab, &["CREATE"], &["pods"], inject).await?;
    let controller = lab.start(Sandbox).await?;
    lab.of(POOL).create(POOL_NAME, pool(0, 1, "Delete")).await?;
    for (name, sandbox) in [("pooled", pooled(1)), ("own", sandbox(1))] {
        let pod = take(&lab, name, sandbox)
            .await?
            .pop()
            .unwrap_or(format!("{name}-0"));
        restart_container(&lab, &pod, "proxy").await?;
        lab.of(SANDBOX)
            .patch(name, spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
            .await?;
        controller.until_idle_after_reconciles(1.0).await?;
        let seen = lab
            .of(SANDBOX)
            .until(name, "is observed", |s| s.is("AllReady") || s.is("Stalled"))
            .await?;
        assert!(seen.is("AllReady"), "{seen}");

        restart_container(&lab, &pod, "c").await?;
        assert!(
            until_warning(&lab, name, "ContainerRestarted")
                .await?
                .contains(r#"container "c" was restarted"#)
        );
        assert_eq!(
            lab.of(SANDBOX)
                .until_is(name, "Stalled")
                .await?
                .text("/status/phase"),
            "Failed"
        );
    }
    Ok(())
}
