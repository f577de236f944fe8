//! Starts, replaces and records task executors. An executor is the server in a sandbox's pod that
//! runs the sandbox's command, which is called a task.
//!
//! Each pod has a directory on this machine, in which its executor and its task run. On a real node
//! the pod mounts that directory, and both run in the pod's container. On a simulated node both are
//! plain processes, and the executor listens on the pod's loopback address.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use tokio::process::Child;

use super::driver::has_real_node;
use crate::{Json, TestEnv, binaries::EXECUTOR, fixtures, kinds::POD, poll};

/// A task with this script runs for as long as its working directory has the file `busy`.
pub(super) const WHILE_BUSY: &str = "while [ -e busy ]; do sleep 0.2; done";

/// Returns the directory that holds each executor's binary and log. Its subdirectory `pods` holds
/// the files that [`record`] reads.
fn shared_directory(env: &TestEnv) -> PathBuf {
    env.cluster.directory().join(&env.namespace)
}

/// The working directory of a pod's executor and task. The executor's data directory is `tasks` in
/// it.
pub(super) fn directory(env: &TestEnv, pod: &str) -> PathBuf {
    shared_directory(env).join("pods").join(pod)
}

/// The template of a pod in which [`start`] can run an executor.
pub(super) fn pod_template(env: &TestEnv) -> Value {
    let mut template = fixtures::idle_pod();
    if has_real_node(env) {
        let (spec, path) = (&mut template["spec"], shared_directory(env));
        spec["volumes"] =
            json!([{"name": "shared", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}]);
        spec["containers"][0]["volumeMounts"] = json!([{"name": "shared", "mountPath": path}]);
    }
    template
}

/// Starts the test's build of the executor for `pod`, and returns the executor's tasks.
pub(super) async fn start(env: &TestEnv, pod: &str) -> Result<Value> {
    fs::create_dir_all(directory(env, pod))?;
    let program = shared_directory(env).join(format!("{pod}.executor"));
    if program.exists() {
        fs::remove_file(&program)?;
    }
    fs::copy(env.binaries.join(EXECUTOR), program)?;
    let script = format!(
        "../../{pod}.executor --data-dir=tasks --listen-addr=$ADDRESS >>../../{pod}.log 2>&1 & echo $! >../../{pod}.pid"
    );
    run(env, pod, &script).await?;
    poll(&format!("the executor of {pod} to answer"), || {
        tasks(env, pod)
    })
    .await
}

/// Stops the executor of `pod`, which leaves its task running.
pub(super) async fn stop(env: &TestEnv, pod: &str) -> Result<()> {
    run(env, pod, &format!("kill $(cat ../../{pod}.pid)")).await?;
    let has_stopped = || async { Ok(tasks(env, pod).await?.is_none().then_some(())) };
    poll(&format!("the executor of {pod} to stop"), has_stopped).await
}

/// Returns the executor's tasks, or `None` while the executor does not answer.
async fn tasks(env: &TestEnv, pod: &str) -> Result<Option<Value>> {
    Ok(
        serde_json::from_str(&run(env, pod, "wget -Y off -qO- http://$ADDRESS/getTasks").await?)
            .ok(),
    )
}

/// Runs a script in the pod's directory, with the executor's address in `ADDRESS`, and returns its
/// output.
async fn run(env: &TestEnv, pod: &str, script: &str) -> Result<String> {
    let running = env.api(POD).until_is(pod, "Ready").await?;
    let (ip, directory) = (running.text("/status/podIP"), directory(env, pod));
    let script = format!("cd '{}'; ADDRESS={ip}:5758; {script}", directory.display());
    if has_real_node(env) {
        return env.exec(pod, "c", &script).await;
    }
    let output = shared_directory(env).join(format!("{pod}.output"));
    fs::write(&output, "")?;
    shell(env, &script, &output).await?.wait().await?;
    Ok(fs::read_to_string(output)?)
}

/// Starts a process in its own process group, which ends with the cluster at the latest.
async fn shell(env: &TestEnv, script: &str, output: &Path) -> Result<Child> {
    let mut shell = Command::new(drover_cluster::busybox().await?);
    shell.args(["sh", "-c", script]);
    Ok(env.cluster.spawn(shell, output)?)
}

/// Returns the files of each pod with an executor, as a map from the path in the pod's directory to
/// the text.
pub(super) fn record(env: &TestEnv) -> Result<Value> {
    let mut pods = Map::new();
    for pod in fs::read_dir(directory(env, "")).into_iter().flatten() {
        let (pod, mut files) = (pod?, Map::new());
        let mut pending = vec![pod.path()];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(fs::read_dir(&path)?.flatten().map(|entry| entry.path()));
            } else {
                let text = fs::read_to_string(&path)?.replace(&pid_space()?, "");
                files.insert(
                    path.strip_prefix(pod.path())?.display().to_string(),
                    text.into(),
                );
            }
        }
        pods.insert(pod.file_name().display().to_string(), files.into());
    }
    Ok(pods.into())
}

/// Writes what [`record`] has read, and starts an executor for each pod.
pub(super) async fn restore(env: &TestEnv, pods: &Value) -> Result<()> {
    for (pod, files) in pods.as_object().into_iter().flatten() {
        let files = files
            .as_object()
            .context("a pod's files are not a JSON object")?;
        for (name, text) in files {
            let path = directory(env, pod).join(name);
            fs::create_dir_all(path.parent().context("a file has no directory")?)?;
            fs::write(path, text.text(""))?;
        }
        for task in files
            .keys()
            .filter_map(|name| name.strip_suffix("/task.json"))
        {
            if !files.contains_key(&format!("{task}/exit")) {
                simulate_running_task(env, pod, task).await?;
            }
        }
        start(env, pod).await?;
    }
    Ok(())
}

/// A running process cannot be recorded. This function therefore starts a process that ends as the
/// task would have, and writes that process's identity into the task's `task.json`, in the last
/// release's format.
async fn simulate_running_task(env: &TestEnv, pod: &str, task: &str) -> Result<()> {
    let directory = directory(env, pod);
    let script = format!(
        "cd '{}'; {WHILE_BUSY}; echo 0 >{task}/exit",
        directory.display()
    );
    let mut process = shell(env, &script, &directory.join(task).join("stdout.log")).await?;
    let pid = process.id().context("the simulated task has ended")?;
    tokio::spawn(async move { process.wait().await });

    let file = directory.join(task).join("task.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&file)?)?;
    let group = &mut record["group"];
    (group["id"], group["pidSpace"]) = (pid.into(), pid_space()?.into());
    (group["session"], group["leaderStarted"]) =
        (stat(pid, SESSION)?.into(), stat(pid, START_TIME)?.into());
    Ok(fs::write(file, record.to_string())?)
}

/// Returns the identity of the boot and of the PID namespace in which a stored PID is valid, in the
/// release's format.
fn pid_space() -> Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = fs::read_link("/proc/self/ns/pid")?;
    Ok(format!(
        "{} {} {}",
        boot.trim(),
        namespace.display(),
        stat(1, START_TIME)?
    ))
}

const SESSION: usize = 6;
const START_TIME: usize = 22;

/// Returns a field of `/proc/<pid>/stat`, as proc(5) numbers them.
fn stat(pid: u32, field: usize) -> Result<u64> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let value = line
        .rsplit_once(") ")
        .and_then(|(_, fields)| fields.split(' ').nth(field - 3));
    Ok(value
        .with_context(|| format!("process {pid} has no field {field}"))?
        .parse()?)
}
