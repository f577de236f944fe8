//! Tests of which containers a snapshot saves, and of how long they stay frozen, on a real node.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. For a
//! snapshot, a Job runs the committer, a program that freezes (suspends) the pod's containers,
//! pushes their files as images and thaws (resumes) them.

use std::fs;

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Json, Process, TestEnv, cases, fixtures::*, kinds::*};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{committer::harness::Container, pause::SnapshotRegistry, pool::create_ready_sandbox};

cases! {
    LocalKubelet: [
        a_container_that_is_replaced_before_the_freeze_fails_the_snapshot,
        a_pause_keeps_the_pod_frozen_until_its_snapshot_is_deleted,
        a_frozen_pod_is_deleted_promptly_and_writes_nothing_more,
        a_snapshot_whose_job_is_in_the_sandboxs_namespace_ends_after_an_upgrade,
        a_default_liveness_probe_allows_a_pause_and_a_strict_one_fails_a_snapshot,
    ],
}

/// Starts a controller whose Jobs are in the test's namespace and, as by default, have no owner.
pub async fn start_with_registry(
    env: &TestEnv,
    more: &[&str],
) -> Result<(SnapshotRegistry, Process)> {
    let snapshots = SnapshotRegistry::new(env).await?;
    let controller = snapshots
        .start_controller(
            env,
            &[&["--commit-job-namespace", &env.namespace], more].concat(),
        )
        .await?;
    Ok((snapshots, controller))
}

pub async fn set_quota(env: &TestEnv, hard: Value) -> Result<()> {
    env.api(QUOTA)
        .create("q", spec(json!({"hard": hard})))
        .await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/used").is_object()
        })
        .await
        .map(drop)
}

pub async fn create_snapshot(env: &TestEnv, name: &str) -> Result<()> {
    env.api(SNAPSHOT)
        .create(name, spec(json!({"sandboxName": "s"})))
        .await
        .map(drop)
}

/// Waits for a snapshot's end, and returns the message of its failure, which is empty after a
/// success.
pub async fn snapshot_failure(env: &TestEnv, name: &str) -> Result<String> {
    let ended = env
        .api(SNAPSHOT)
        .until(name, "has ended", |it| it.is("Ready") || it.is("Failed"))
        .await?;
    Ok(ended.condition("Failed").text("/message").to_owned())
}

/// Takes a snapshot whose controller reference names the sandbox, so that the pod stays frozen as
/// in a pause. The snapshot is not called `s-pause`, so the sandbox ignores it.
async fn snapshot_as_a_pause(env: &TestEnv) -> Result<()> {
    let uid = env.api(SANDBOX).get("s").await?.uid().to_owned();
    let owner = json!({"apiVersion": SANDBOX.api_version, "kind": SANDBOX.name, "name": "s", "uid": uid, "controller": true});
    let snapshot = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"sandboxName": "s"}});
    env.api(SNAPSHOT).create("held", snapshot).await?;
    assert_eq!(snapshot_failure(env, "held").await?, "");
    Ok(())
}

async fn a_container_that_is_replaced_before_the_freeze_fails_the_snapshot(
    env: TestEnv,
) -> Result<()> {
    let _registry_and_controller = start_with_registry(&env, &[]).await?;
    create_ready_sandbox(
        &env,
        "s",
        spec(json!({"template": pod_running("until [ -e /die ]; do usleep 50000; done; exit 1")})),
    )
    .await?;
    // The Job gets its pod only after the restart.
    set_quota(&env, json!({"pods": 1})).await?;
    create_snapshot(&env, "n").await?;
    env.api(JOB).until_any("the Job exists", |_| true).await?;
    env.exec("s-0", "c", "touch /die").await?;
    let has_restarted =
        |pod: &Value| pod.is("Ready") && pod.at("/status/containerStatuses/0/restartCount") == 1;
    env.api(POD)
        .until("s-0", "has restarted", has_restarted)
        .await?;
    env.api(QUOTA).delete("q").await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(
        message.starts_with(r#"container "c": it has ended or been replaced"#),
        "{message:?}"
    );
    Ok(())
}

async fn a_pause_keeps_the_pod_frozen_until_its_snapshot_is_deleted(env: TestEnv) -> Result<()> {
    let (_registry, controller) = start_with_registry(&env, &[]).await?;
    let mut template = idle_pod();
    template["spec"]["initContainers"] = json!([container("sidecar", NEW, IDLE_SCRIPT)]);
    template["spec"]["initContainers"][0]["restartPolicy"] = json!("Always");
    create_ready_sandbox(&env, "s", spec(json!({"template": template}))).await?;
    let pod = env.api(POD).get("s-0").await?;
    let sidecar = json!({"status": {"containerStatuses": pod.at("/status/initContainerStatuses")}});
    let [main, sidecar] = [&pod, &sidecar].map(|pod| Container::of(&env, pod, 0));
    let states = async || anyhow::Ok([main.state().await?, sidecar.state().await?]);
    snapshot_as_a_pause(&env).await?;
    assert_eq!(states().await?, ["PAUSED"; 2]);

    create_snapshot(&env, "other").await?;
    let waits = |it: &Value| it.condition("Reconciling")["reason"] == "WaitingForPod";
    env.api(SNAPSHOT)
        .until("other", "waits for the frozen pod", waits)
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        (env.api(JOB).all().await?.len(), states().await?),
        (1, ["PAUSED"; 2].map(String::from))
    );

    env.api(SNAPSHOT).delete("held").await?;
    env.api(SNAPSHOT).until_gone("held").await?;
    assert_eq!(sidecar.state().await?, "RUNNING");
    assert_eq!(snapshot_failure(&env, "other").await?, "");
    assert_eq!(states().await?, ["RUNNING"; 2]);
    assert_eq!(
        env.exec(
            "s-0",
            "c",
            "cat /proc/[0-9]*/status | grep -c '^State:.*stopped'"
        )
        .await?,
        "0"
    );
    env.api(JOB)
        .until_all("only the other snapshot's Job is left", |all| {
            all.len() == 1
        })
        .await
        .map(drop)
}

async fn a_frozen_pod_is_deleted_promptly_and_writes_nothing_more(env: TestEnv) -> Result<()> {
    let _registry_and_controller = start_with_registry(&env, &[]).await?;
    let outside = env
        .cluster
        .directory()
        .join(format!("outside-{}", env.namespace));
    fs::create_dir(&outside)?;
    // The first process ignores SIGTERM. That process and its children all write to the node
    // continuously.
    let count = |file| format!("while :; do echo . >>/outside/{file}; done");
    let mut template = pod_running(&format!(
        "trap '' TERM; for n in 1 2 3; do ({}) & done; {}",
        count("child"),
        count("first")
    ));
    template["spec"]["terminationGracePeriodSeconds"] = json!(30);
    template["spec"]["volumes"] = json!([{"name": "outside", "hostPath": {"path": outside}}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "outside", "mountPath": "/outside"}]);
    template["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "500m"}});
    create_ready_sandbox(&env, "s", spec(json!({"template": template}))).await?;
    let uid = env.api(POD).get("s-0").await?.uid().to_owned();
    snapshot_as_a_pause(&env).await?;

    let sizes = || ["first", "child"].map(|file| fs::metadata(outside.join(file)).unwrap().len());
    let sizes_at_the_freeze = sizes();
    // The quota keeps the controller from creating another pod for the sandbox.
    set_quota(&env, json!({"pods": 0})).await?;
    env.api(POD)
        .delete_with("s-0", &DeleteParams::default().grace_period(1))
        .await?;
    env.api(POD)
        .until_all("the pod is gone", |all| {
            all.iter().all(|pod| pod.uid() != uid)
        })
        .await?;
    assert_eq!(sizes(), sizes_at_the_freeze);
    Ok(())
}

/// The last release created its Jobs in the sandbox's namespace, and stored no container IDs.
async fn a_snapshot_whose_job_is_in_the_sandboxs_namespace_ends_after_an_upgrade(
    env: TestEnv,
) -> Result<()> {
    let (snapshots, jobs) = (
        SnapshotRegistry::new(&env).await?,
        TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?,
    );
    for (name, is_killed) in [("pushed", false), ("killed", true)] {
        let mut controller = snapshots.start_controller(&env, &[]).await?;
        if !is_killed {
            create_ready_sandbox(&env, "s", sandbox(1)).await?;
        }
        set_quota(&env, json!({"pods": 1})).await?;
        create_snapshot(&env, name).await?;
        env.api(SNAPSHOT)
            .until(name, "is Committing", |it| {
                it.text("/status/phase") == "Committing"
            })
            .await?;
        controller.stop().await?;
        env.api(SNAPSHOT)
            .patch(
                name,
                json!({"metadata": {"annotations": {"drover.dev/source-containers": null}}}),
            )
            .await?;
        let container = Container::of(&env, &env.api(POD).get("s-0").await?, 0);
        if is_killed {
            env.api(JOB).delete("killed-commit").await?;
            container.freeze().await?;
        } else {
            env.api(QUOTA).delete("q").await?;
            env.api(POD)
                .until_any("the committer's pod exists", |pod| {
                    pod.name().starts_with("pushed-commit")
                })
                .await?;
        }

        let mut controller = snapshots
            .start_controller(&env, &["--commit-job-namespace", &jobs.namespace])
            .await?;
        let message = snapshot_failure(&env, name).await?;
        assert!(
            if is_killed {
                message.ends_with("upgrade has not succeeded")
            } else {
                message.is_empty()
            },
            "{message}"
        );
        assert_eq!(container.state().await?, "RUNNING");
        controller.stop().await?;
    }
    jobs.remove().await
}

async fn a_default_liveness_probe_allows_a_pause_and_a_strict_one_fails_a_snapshot(
    env: TestEnv,
) -> Result<()> {
    let _registry_and_controller = start_with_registry(&env, &[]).await?;
    let probed = |failures: u32| {
        let mut template = idle_pod();
        template["spec"]["containers"][0]["livenessProbe"] =
            json!({"exec": {"command": ["sh", "-c", ":"]}, "failureThreshold": failures});
        spec(json!({"template": template}))
    };
    create_ready_sandbox(&env, "strict", probed(1)).await?;
    env.api(SNAPSHOT)
        .create("n", spec(json!({"sandboxName": "strict"})))
        .await?;
    create_ready_sandbox(&env, "s", probed(3)).await?;
    snapshot_as_a_pause(&env).await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(
        message.contains("raise the livenessProbe's failureThreshold"),
        "{message:?}"
    );
    Ok(())
}
