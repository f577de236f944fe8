//! Adds what a simulated node lacks for sandboxes, because it runs no containers.
//!
//! The additions are the executor (the server in a pod that runs the sandbox's commands), the
//! [`committer`] (the program that takes snapshots), and containers that restart when a Pool asks
//! for that.

use std::{collections::HashMap, fs, process::Command};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::{process::Child, task::JoinSet};

use super::committer;
use crate::{
    Json, TestEnv, binaries, images,
    kinds::POD,
    sandboxes::{RESTART_RECORD_ANNOTATION, status_after_restart},
};

/// Simulates the containers of the test's pods until the returned task set is dropped.
pub(super) async fn start(env: &TestEnv) -> Result<JoinSet<()>> {
    let (env, mut pods) = (env.clone(), env.api(POD).history().await?);
    let serve = async move {
        let mut executors = HashMap::new();
        loop {
            for (pod, removed) in pods.next_changes().await {
                let is_executor = pod.text("/spec/containers/0/image") == images::EXECUTOR;
                if removed || pod.text("/status/phase") != "Running" {
                    executors.remove(pod.uid());
                } else if is_executor && !executors.contains_key(pod.uid()) {
                    executors.insert(
                        pod.uid().to_owned(),
                        start_executor(&env, &pod)
                            .inspect_err(|error| eprintln!("No executor: {error:#}")),
                    );
                }
                // An error means that the pod has changed, so the watch will deliver its next
                // version.
                let _ = restart_if_asked(&env, &pod).await;
                let _ = committer::finish(&env, &pod).await;
            }
        }
    };
    Ok(JoinSet::from_iter([serve]))
}

/// Starts the real executor on the pod's loopback address. Tasks start in a directory that belongs
/// to the pod.
fn start_executor(env: &TestEnv, pod: &Value) -> Result<Child> {
    let directory = env.cluster.directory().join("pods").join(pod.uid());
    fs::create_dir_all(&directory)?;
    let mut command = Command::new(env.binaries.join(binaries::EXECUTOR));
    command
        .current_dir(&directory)
        .arg("--data-dir")
        .arg(directory.join("tasks"));
    command.arg(format!("--listen-addr={}:5758", pod.text("/status/podIP")));
    for variable in pod.list("/spec/containers/0/env") {
        // The only variable from the downward API is the pod's UID.
        command.env(
            variable.text("/name"),
            variable["value"].as_str().unwrap_or(pod.uid()),
        );
    }
    Ok(env.cluster.spawn(command, &directory.join("log"))?)
}

/// Reports a container's restart once the controller has recorded in the pod's annotation that it
/// tries to restart the container, because a simulated node cannot run the restart command.
async fn restart_if_asked(env: &TestEnv, pod: &Value) -> Result<()> {
    let record: Value = serde_json::from_str(pod.annotation(RESTART_RECORD_ANNOTATION))?;
    let container = pod.at("/status/containerStatuses/0");
    if record["containers"][container.text("/name")] == container["containerID"] {
        let metadata = json!({"resourceVersion": pod.at("/metadata/resourceVersion")});
        let patch = json!({"metadata": metadata, "status": status_after_restart(pod, container.text("/name"))});
        env.api(POD)
            .patch_subresource(pod.name(), "status", patch)
            .await?;
    }
    Ok(())
}
