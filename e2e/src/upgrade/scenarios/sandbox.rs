//! Upgrade scenarios with sandboxes, pools and tasks. The sandbox that is created under Drover's
//! last release is called `s`.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. A task is a command that a sandbox
//! runs in each of its pods, through a server in the pod that is called the executor. A pause takes
//! a snapshot of the sandbox's pod and deletes the pod, and a resume starts a new pod from the
//! snapshot.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Json, TestEnv,
    fixtures::*,
    images,
    kinds::*,
    sandboxes::*,
    upgrade::{
        driver::{Driver, has_real_node},
        executors,
    },
};

/// Leaves a sandbox with two pods of its own.
pub(super) async fn leave_own_pods(driver: &mut Driver) -> Result<()> {
    create_ready_sandbox(&driver.env, "s", sandbox(2))
        .await
        .map(drop)
}

pub(super) async fn keeps_the_endpoints(driver: &mut Driver) -> Result<()> {
    driver
        .env
        .api(SANDBOX)
        .patch("s", spec(json!({"replicas": 3})))
        .await?;
    let after = endpoints(&driver.env.api(SANDBOX).until_is("s", "AllReady").await?);
    let before = endpoints(&driver.baseline.get(SANDBOX, "s")?);
    ensure!(
        after.len() == 3 && after[..2] == before,
        "the endpoints were {before:?} and are {after:?}"
    );
    Ok(())
}

/// Leaves a pool with two pods that a sandbox holds, and one that is idle.
pub(super) async fn leave_pool(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 3, "Delete"))
        .await?;
    create_ready_sandbox(env, "s", pooled_sandbox(2)).await?;
    let count_granted = |all: &[Value]| {
        all.iter()
            .filter(|pod| !pod.annotation(HOLDER_ANNOTATION).is_empty())
            .count()
    };
    env.api(POD)
        .until_all("two are annotated with their sandbox", |all| {
            count_granted(all) == 2
        })
        .await?;
    env.api(POOL)
        .until(POOL_NAME, "has an idle pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await
        .map(drop)
}

pub(super) async fn keeps_the_grants(driver: &mut Driver) -> Result<()> {
    let (env, before) = (driver.env.clone(), driver.baseline.get(SANDBOX, "s")?);
    let (granted, pods) = (allocated_pods(&before), driver.baseline.all(POD));
    let mut idle = names(&pods);
    idle.retain(|pod| !granted.iter().any(|name| name == pod));
    // The idle pod from before the upgrade is replaced, because it lacks the key with which an
    // executor verifies the controller's calls.
    idle.iter().for_each(|pod| driver.allow_changes(POD, pod));
    let next = allocated_pods(&create_ready_sandbox(&env, "next", pooled_sandbox(1)).await?);
    ensure!(
        names(&pods).iter().all(|old| *old != next[0]),
        "a new sandbox got the release's pod {next:?}"
    );
    env.api(POD).until_gone(idle[0]).await?;
    driver.check_undisturbed().await?;
    let after = env.api(SANDBOX).until_is("s", "AllReady").await?;
    ensure!(
        allocated_pods(&after) == granted && endpoints(&after) == endpoints(&before),
        "the sandbox's pods changed: {after}"
    );

    driver.allow_changes(SANDBOX, "s");
    env.api(SANDBOX).delete("s").await?;
    for pod in &granted {
        driver.allow_changes(POD, pod);
        env.api(POD).until_gone(pod).await?;
    }
    env.api(SANDBOX).until_gone("s").await
}

/// Leaves a paused sandbox, whose files are only in its snapshot.
pub(super) async fn leave_paused(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    create_ready_sandbox(env, "s", sandbox(1)).await?;
    if has_real_node(env) {
        images::push_committer(env).await?;
        env.exec("s-0", "c", "echo kept >/file").await?;
    }
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    env.api(SANDBOX).until_is("s", "Paused").await?;
    env.api(POD).until_gone("s-0").await
}

pub(super) async fn resumes_from_the_snapshot(driver: &mut Driver) -> Result<()> {
    let (env, snapshot) = (
        driver.env.clone(),
        driver.baseline.get(SNAPSHOT, "s-pause")?,
    );
    driver.check_undisturbed().await?;
    env.api(SANDBOX).until_is("s", "Paused").await?;
    ensure!(
        env.api(POD).get("s-0").await.is_err(),
        "the paused sandbox has a pod"
    );

    // A resume deletes the snapshot, with its Job and that Job's pod.
    for kind in [SNAPSHOT, JOB, POD] {
        driver.allow_changes(kind, "s-pause");
    }
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": false})))
        .await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    let pod = env.api(POD).get("s-0").await?;
    let (image, saved) = (
        pod.text("/spec/containers/0/image"),
        snapshot.text("/status/containers/0/imageUri"),
    );
    ensure!(
        !saved.is_empty() && image.starts_with(saved),
        "the sandbox resumed from {image}, and not from {saved}"
    );
    if has_real_node(&env) {
        let file = env.exec("s-0", "c", "cat /file").await?;
        ensure!(file == "kept", "the resumed pod has lost its file: {file}");
    }
    Ok(())
}

const TASK_PODS: [&str; 4] = ["s-0", "s-1", "s-2", "s-3"];

/// Leaves four tasks: the first has succeeded, the second has failed, and the others run.
pub(super) async fn leave_tasks(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    let long = format!("touch busy; echo run >>runs; {}", executors::WHILE_BUSY);
    let tasks = json!({
        "replicas": TASK_PODS.len(),
        "template": executors::pod_template(env),
        "taskTemplate": task(&long),
        "shardTaskPatches": [task("echo run >>runs"), task("echo run >>runs; exit 3")],
    });
    env.api(SANDBOX).create("s", spec(tasks)).await?;
    for pod in TASK_PODS {
        executors::start(env, pod).await?;
    }
    env.api(SANDBOX)
        .until("s", "runs two tasks", |s| {
            task_counts(s)
                == TaskCounts {
                    running: 2,
                    succeeded: 1,
                    failed: 1,
                    ..NO_TASKS
                }
        })
        .await?;
    let has_begun = |pod: &&str| executors::directory(env, pod).join("runs").exists();
    crate::poll("all tasks to begin", || async {
        Ok(TASK_PODS.iter().all(has_begun).then_some(()))
    })
    .await
}

/// The current executor opens the data directories of three pods. The last pod keeps its old
/// executor, as a pod does that is not restarted.
pub(super) async fn runs_each_task_once(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    for (pod, exit_code) in TASK_PODS.into_iter().zip([Some(0), Some(3), None]) {
        executors::stop(env, pod).await?;
        let tasks = executors::start(env, pod).await?;
        let status = tasks.at("/0/processStatus");
        let is_kept = status["terminated"]["exitCode"].as_i64() == exit_code
            && status["running"].is_object() == exit_code.is_none();
        ensure!(is_kept, "the executor of {pod} now has the tasks {tasks}");
        let record = fs::read_to_string(
            executors::directory(env, pod).join(format!("tasks/{pod}/task.json")),
        )?;
        ensure!(
            !record.contains("echo run"),
            "the record of {pod} still has the task's arguments: {record}"
        );
    }
    let is_reported = |s: &Value| {
        s.condition("ExecutorUnprotected")
            .text("/message")
            .contains("and of 3 more")
    };
    env.api(SANDBOX)
        .until("s", "says that its four executors have no key", is_reported)
        .await?;
    for pod in &TASK_PODS[2..] {
        fs::remove_file(executors::directory(env, pod).join("busy"))?;
    }
    env.api(SANDBOX)
        .until("s", "has finished its tasks", |s| {
            task_counts(s)
                == TaskCounts {
                    succeeded: 3,
                    failed: 1,
                    ..NO_TASKS
                }
        })
        .await?;
    for pod in TASK_PODS {
        let runs = fs::read_to_string(executors::directory(env, pod).join("runs"))?
            .lines()
            .count();
        ensure!(runs == 1, "the task of {pod} ran {runs} times");
    }
    Ok(())
}

async fn create_ready_sandbox(env: &TestEnv, name: &str, sandbox: Value) -> Result<Value> {
    env.api(SANDBOX).create(name, sandbox).await?;
    env.api(SANDBOX).until_is(name, "AllReady").await
}
