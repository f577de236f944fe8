//! Simulates the committer on a simulated node, and containers that crash while the committer
//! works.
//!
//! Like the real committer, the simulation acts on the container that runs on the node, which the
//! pod's status may not show yet.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Json, Lab, kinds::POD, sandboxes::restart_container};

/// This annotation of a pod holds the ID of a container that has crashed, which the pod's status
/// may still show as running.
const CRASHED: &str = "test.drover.dev/crashed";
const CONTAINER_ID: &str = "/status/containerStatuses/0/containerID";

/// Restarts the container of each sandbox pod that runs.
pub(super) async fn crash(lab: &Lab, is_reported: bool) -> Result<()> {
    let runs = |pod: &&Value| {
        pod.text("/status/phase") == "Running"
            && !pod.is_terminating()
            && pod.text("/spec/containers/0/name") == "c"
    };
    for pod in lab.of(POD).all().await?.iter().filter(runs) {
        if is_reported {
            restart_container(lab, pod.name(), "c").await?;
        } else {
            let crashed = json!({"metadata": {"annotations": {CRASHED: pod.at(CONTAINER_ID)}}});
            lab.of(POD).patch(pod.name(), crashed).await?;
        }
    }
    Ok(())
}

/// Ends `pod` if it is a waiting committer. The termination message has the ID of the container
/// that was saved.
pub(super) async fn finish(lab: &Lab, pod: &Value) -> Result<()> {
    let committer = pod.at("/spec/containers/0");
    if !committer.text("/image").ends_with(":waiting")
        || pod.text("/status/phase") != "Running"
        || pod.is_terminating()
    {
        return Ok(());
    }
    let (exit_code, message) = match committer.text("/args/0") {
        "unpause" => (0, String::new()),
        source => commit(lab, committer, source).await?,
    };
    let mut container = pod.at("/status/containerStatuses/0").clone();
    container["state"] = json!({"terminated": {"exitCode": exit_code, "message": message}});
    container["ready"] = json!(false);
    let phase = if exit_code == 0 {
        "Succeeded"
    } else {
        "Failed"
    };
    let status = json!({"phase": phase, "conditions": [], "containerStatuses": [container]});
    let patch = json!({"metadata": {"resourceVersion": pod.at("/metadata/resourceVersion")}, "status": status});
    lab.of(POD)
        .patch_subresource(pod.name(), "status", patch)
        .await
        .map(drop)
}

async fn commit(lab: &Lab, committer: &Value, source: &str) -> Result<(i32, String)> {
    let Ok(mut pod) = lab.of(POD).get(source).await else {
        return Ok((1, "the pod is gone".into()));
    };
    if pod.annotation(CRASHED) == pod.text(CONTAINER_ID) {
        restart_container(lab, source, "c").await?;
        pod = lab.of(POD).get(source).await?;
    }
    let running = pod.text(CONTAINER_ID);
    let pinned = committer
        .list("/env")
        .iter()
        .find(|variable| variable["name"] == "SOURCE_CONTAINER_IDS");
    Ok(
        match pinned.map(|variable| variable.text("/value").replacen("c:", "containerd://", 1)) {
            Some(pinned) if pinned != running => (1, "the container has been replaced".into()),
            _ => (0, json!({"saved": running}).to_string()),
        },
    )
}
