//! Simulates the committer on a simulated node, and containers that crash while the committer
//! works.
//!
//! Like the real committer, the simulation acts on the container that runs on the node, which the
//! pod's status may not show yet.
//!
//! The committer is the program that takes a snapshot of a pod. It freezes (suspends) the pod's
//! containers, pushes their files as images, and thaws (resumes) them.

use anyhow::Result;
use serde_json::{Value, json};

use super::Fault;
use crate::{Json, TestEnv, kinds::POD, sandboxes::restart_container};

/// This annotation of a pod holds the ID of a container that has crashed, which the pod's status
/// may still show as running.
const CRASHED_ANNOTATION: &str = "test.drover.dev/crashed";
const CONTAINER_ID: &str = "/status/containerStatuses/0/containerID";

/// Crashes the container of each running sandbox pod. The pod's status shows the restart at once
/// for [`Fault::Restart`], and otherwise only when a committer looks for the container.
pub(super) async fn crash(env: &TestEnv, fault: Fault) -> Result<()> {
    let is_running_sandbox_pod = |pod: &&Value| {
        pod.text("/status/phase") == "Running"
            && !pod.is_terminating()
            && pod.text("/spec/containers/0/name") == "c"
    };
    for pod in env
        .api(POD)
        .all()
        .await?
        .iter()
        .filter(is_running_sandbox_pod)
    {
        if fault == Fault::Restart {
            restart_container(env, pod.name(), "c").await?;
        } else {
            let crashed =
                json!({"metadata": {"annotations": {CRASHED_ANNOTATION: pod.at(CONTAINER_ID)}}});
            env.api(POD).patch(pod.name(), crashed).await?;
        }
    }
    Ok(())
}

/// Ends `pod` if it is a committer that the simulated node keeps running because its image has the
/// tag `waiting`. The termination message has the ID of the container that was saved.
pub(super) async fn finish(env: &TestEnv, pod: &Value) -> Result<()> {
    let committer = pod.at("/spec/containers/0");
    if !committer.text("/image").ends_with(":waiting")
        || pod.text("/status/phase") != "Running"
        || pod.is_terminating()
    {
        return Ok(());
    }
    let (exit_code, message) = match committer.text("/args/0") {
        "unpause" | "delete" => (0, String::new()),
        source => commit(env, committer, source).await?,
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
    env.api(POD)
        .patch_subresource(pod.name(), "status", patch)
        .await
        .map(drop)
}

/// Returns the committer's exit code and termination message for the pod `source`.
async fn commit(env: &TestEnv, committer: &Value, source: &str) -> Result<(i32, String)> {
    let Ok(mut pod) = env.api(POD).get(source).await else {
        return Ok((1, "the pod is gone".into()));
    };
    if pod.annotation(CRASHED_ANNOTATION) == pod.text(CONTAINER_ID) {
        restart_container(env, source, "c").await?;
        pod = env.api(POD).get(source).await?;
    }
    let running = pod.text(CONTAINER_ID);
    let expected = committer
        .list("/env")
        .iter()
        .find(|variable| variable["name"] == "SOURCE_CONTAINER_IDS");
    Ok(
        match expected.map(|variable| variable.text("/value").replacen("c:", "containerd://", 1)) {
            Some(expected) if expected != running => (1, "the container has been replaced".into()),
            _ => (0, json!({"saved": running}).to_string()),
        },
    )
}
