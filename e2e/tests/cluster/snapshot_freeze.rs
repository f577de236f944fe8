//! Tests of which containers a snapshot saves, and of how long they stay frozen, on a real node.

use std::fs;

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Json, Lab, Process, cases, fixtures::*, kinds::*};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{committer::harness::Container, pause::SnapshotRegistry, pool::take};

cases! {
    LocalKubelet: [
        a_container_that_is_replaced_before_the_freeze_fails_the_snapshot,
        a_pause_holds_the_pod_frozen_until_its_snapshot_is_deleted,
        a_frozen_pod_goes_promptly_and_writes_nothing_more,
        a_snapshot_whose_job_is_in_the_sandboxs_namespace_ends_after_an_upgrade,
        a_default_liveness_probe_allows_a_pause_and_a_strict_one_fails_a_snapshot,
    ],
}

/// Starts a controller whose Jobs are in the lab's namespace and, as by default, have no owner.
pub async fn start(lab: &Lab, more: &[&str]) -> Result<(SnapshotRegistry, Process)> {
    let snapshots = SnapshotRegistry::new(lab).await?;
    let controller = snapshots
        .controller(
            lab,
            &[&["--commit-job-namespace", &lab.namespace], more].concat(),
        )
        .await?;
    Ok((snapshots, controller))
}

pub async fn set_quota(lab: &Lab, hard: Value) -> Result<()> {
    lab.of(QUOTA)
        .create("q", spec(json!({"hard": hard})))
        .await?;
    lab.of(QUOTA)
        .until("q", "is in force", |quota| {
            quota.at("/status/used").is_object()
        })
        .await
        .map(drop)
}

pub async fn snapshot(lab: &Lab, name: &str) -> Result<()> {
    lab.of(SNAPSHOT)
        .create(name, spec(json!({"sandboxName": "s"})))
        .await
        .map(drop)
}

/// Waits for a snapshot's end, and returns the message of its failure, which is empty after a success.
pub async fn failure(lab: &Lab, name: &str) -> Result<String> {
    let ended = lab
        .of(SNAPSHOT)
        .until(name, "has ended", |it| it.is("Ready") || it.is("Failed"))
        .await?;
    Ok(ended.condition("Failed").text("/message").to_owned())
}

/// Takes a snapshot that the sandbox controls, as a pause does, but under a name that the sandbox ignores.
async fn snapshot_as_a_pause(lab: &Lab) -> Result<()> {
    let uid = lab.of(SANDBOX).get("s").await?.uid().to_owned();
    let owner = json!({"apiVersion": SANDBOX.api_version, "kind": SANDBOX.name, "name": "s", "uid": uid, "controller": true});
    let snapshot = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"sandboxName": "s"}});
    lab.of(SNAPSHOT).create("held", snapshot).await?;
    assert_eq!(failure(lab, "held").await?, "");
    Ok(())
}

async fn a_container_that_is_replaced_before_the_freeze_fails_the_snapshot(lab: Lab) -> Result<()> {
    let _running = start(&lab, &[]).await?;
    take(
        &lab,
        "s",
        spec(json!({"template": running("until [ -e /die ]; do usleep 50000; done; exit 1")})),
    )
    .await?;
    // The Job gets its pod only after the restart.
    set_quota(&lab, json!({"pods": 1})).await?;
    snapshot(&lab, "n").await?;
    lab.of(JOB).until_any("the Job is made", |_| true).await?;
    lab.exec("s-0", "c", "touch /die").await?;
    let has_restarted =
        |pod: &Value| pod.is("Ready") && pod.at("/status/containerStatuses/0/restartCount") == 1;
    lab.of(POD)
        .until("s-0", "has restarted", has_restarted)
        .await?;
    lab.of(QUOTA).delete("q").await?;
    let message = failure(&lab, "n").await?;
    assert!(
        message.starts_with(r#"container "c": it has ended or been replaced"#),
        "{message:?}"
    );
    Ok(())
}

async fn a_pause_holds_the_pod_frozen_until_its_snapshot_is_deleted(lab: Lab) -> Result<()> {
    let (_rig, controller) = start(&lab, &[]).await?;
    let mut template = idle();
    template["spec"]["initContainers"] = json!([container("sidecar", NEW, IDLE)]);
    template["spec"]["initContainers"][0]["restartPolicy"] = json!("Always");
    take(&lab, "s", spec(json!({"template": template}))).await?;
    let pod = lab.of(POD).get("s-0").await?;
    let sidecar = json!({"status": {"containerStatuses": pod.at("/status/initContainerStatuses")}});
    let [main, sidecar] = [&pod, &sidecar].map(|pod| Container::of(&lab, pod, 0));
    let states = async || anyhow::Ok([main.state().await?, sidecar.state().await?]);
    snapshot_as_a_pause(&lab).await?;
    assert_eq!(states().await?, ["PAUSED"; 2]);

    snapshot(&lab, "other").await?;
    let waits = |it: &Value| it.condition("Reconciling")["reason"] == "WaitingForPod";
    lab.of(SNAPSHOT).until("other", "waits", waits).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(
        (lab.of(JOB).all().await?.len(), states().await?),
        (1, ["PAUSED"; 2].map(String::from))
    );

    lab.of(SNAPSHOT).delete("held").await?;
    lab.of(SNAPSHOT).until_gone("held").await?;
    assert_eq!(sidecar.state().await?, "RUNNING");
    assert_eq!(failure(&lab, "other").await?, "");
    assert_eq!(states().await?, ["RUNNING"; 2]);
    assert_eq!(
        lab.exec(
            "s-0",
            "c",
            "cat /proc/[0-9]*/status | grep -c '^State:.*stopped'"
        )
        .await?,
        "0"
    );
    lab.of(JOB)
        .until_all("only the other's is left", |all| all.len() == 1)
        .await
        .map(drop)
}

async fn a_frozen_pod_goes_promptly_and_writes_nothing_more(lab: Lab) -> Result<()> {
    let _running = start(&lab, &[]).await?;
    let outside = lab
        .cluster
        .directory()
        .join(format!("outside-{}", lab.namespace));
    fs::create_dir(&outside)?;
    // The first process ignores SIGTERM. That process and its children all write to the node
    // continuously.
    let count = |file| format!("while :; do echo . >>/outside/{file}; done");
    let mut template = running(&format!(
        "trap '' TERM; for n in 1 2 3; do ({}) & done; {}",
        count("child"),
        count("first")
    ));
    template["spec"]["terminationGracePeriodSeconds"] = json!(30);
    template["spec"]["volumes"] = json!([{"name": "outside", "hostPath": {"path": outside}}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "outside", "mountPath": "/outside"}]);
    template["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "500m"}});
    take(&lab, "s", spec(json!({"template": template}))).await?;
    let uid = lab.of(POD).get("s-0").await?.uid().to_owned();
    snapshot_as_a_pause(&lab).await?;

    let sizes = || ["first", "child"].map(|file| fs::metadata(outside.join(file)).unwrap().len());
    let at_the_cut_off = sizes();
    // Otherwise the controller would create another pod for the sandbox.
    set_quota(&lab, json!({"pods": 0})).await?;
    lab.of(POD)
        .delete_with("s-0", &DeleteParams::default().grace_period(1))
        .await?;
    lab.of(POD)
        .until_all("the pod is gone", |all| {
            all.iter().all(|pod| pod.uid() != uid)
        })
        .await?;
    assert_eq!(sizes(), at_the_cut_off);
    Ok(())
}

/// The last release created its Jobs in the sandbox's namespace, and stored no container IDs.
async fn a_snapshot_whose_job_is_in_the_sandboxs_namespace_ends_after_an_upgrade(
    lab: Lab,
) -> Result<()> {
    let (snapshots, jobs) = (
        SnapshotRegistry::new(&lab).await?,
        Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?,
    );
    for (name, is_killed) in [("pushed", false), ("killed", true)] {
        let mut controller = snapshots.controller(&lab, &[]).await?;
        if !is_killed {
            take(&lab, "s", sandbox(1)).await?;
        }
        set_quota(&lab, json!({"pods": 1})).await?;
        snapshot(&lab, name).await?;
        lab.of(SNAPSHOT)
            .until(name, "commits", |it| {
                it.text("/status/phase") == "Committing"
            })
            .await?;
        controller.stop().await?;
        lab.of(SNAPSHOT)
            .patch(
                name,
                json!({"metadata": {"annotations": {"drover.dev/source-containers": null}}}),
            )
            .await?;
        let container = Container::of(&lab, &lab.of(POD).get("s-0").await?, 0);
        if is_killed {
            lab.of(JOB).delete("killed-commit").await?;
            container.pause().await?;
        } else {
            lab.of(QUOTA).delete("q").await?;
            lab.of(POD)
                .until_any("the committer is made", |pod| {
                    pod.name().starts_with("pushed-commit")
                })
                .await?;
        }

        let mut controller = snapshots
            .controller(&lab, &["--commit-job-namespace", &jobs.namespace])
            .await?;
        let message = failure(&lab, name).await?;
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
    lab: Lab,
) -> Result<()> {
    let _running = start(&lab, &[]).await?;
    let probed = |failures: u32| {
        let mut template = idle();
        template["spec"]["containers"][0]["livenessProbe"] =
            json!({"exec": {"command": ["sh", "-c", ":"]}, "failureThreshold": failures});
        spec(json!({"template": template}))
    };
    take(&lab, "strict", probed(1)).await?;
    lab.of(SNAPSHOT)
        .create("n", spec(json!({"sandboxName": "strict"})))
        .await?;
    take(&lab, "s", probed(3)).await?;
    snapshot_as_a_pause(&lab).await?;
    let message = failure(&lab, "n").await?;
    assert!(
        message.contains("raise the livenessProbe's failureThreshold"),
        "{message:?}"
    );
    Ok(())
}
