//! Scenarios with sandboxes, pools and tasks. The release's sandbox is called `s`.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Json, Lab,
    fixtures::*,
    images,
    kinds::*,
    sandboxes::*,
    upgrade::{
        driver::{Driver, has_real_node},
        executors,
    },
};

/// A sandbox with two pods of its own.
pub(super) async fn leave_own_pods(driver: &mut Driver) -> Result<()> {
    create_sandbox(&driver.lab, "s", sandbox(2)).await.map(drop)
}

pub(super) async fn keeps_the_endpoints(driver: &mut Driver) -> Result<()> {
    driver
        .lab
        .of(SANDBOX)
        .patch("s", spec(json!({"replicas": 3})))
        .await?;
    let after = endpoints(&driver.lab.of(SANDBOX).until_is("s", "AllReady").await?);
    let before = endpoints(&driver.baseline.get(SANDBOX, "s")?);
    ensure!(
        after.len() == 3 && after[..2] == before,
        "the endpoints were {before:?} and are {after:?}"
    );
    Ok(())
}

/// A pool with two pods that a sandbox holds, and one that is idle.
pub(super) async fn leave_pool(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    lab.of(POOL).create(POOL_NAME, pool(1, 3, "Delete")).await?;
    create_sandbox(lab, "s", pooled(2)).await?;
    let marked = |all: &[Value]| {
        all.iter()
            .filter(|pod| !pod.annotation(HOLDER).is_empty())
            .count()
    };
    lab.of(POD)
        .until_all("two name their holder", |all| marked(all) == 2)
        .await?;
    lab.of(POOL)
        .until(POOL_NAME, "has an idle pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await
        .map(drop)
}

pub(super) async fn keeps_the_grants(driver: &mut Driver) -> Result<()> {
    let (lab, before) = (driver.lab.clone(), driver.baseline.get(SANDBOX, "s")?);
    let (granted, pods) = (allocated_pods(&before), driver.baseline.all(POD));
    let mut idle = names(&pods);
    idle.retain(|pod| !granted.iter().any(|name| name == pod));
    // The release's idle pod has no executor key, so it is replaced.
    idle.iter().for_each(|pod| driver.allow_changes(POD, pod));
    let next = allocated_pods(&create_sandbox(&lab, "next", pooled(1)).await?);
    ensure!(
        names(&pods).iter().all(|old| *old != next[0]),
        "a new sandbox got the release's pod {next:?}"
    );
    lab.of(POD).until_gone(idle[0]).await?;
    driver.check_undisturbed().await?;
    let after = lab.of(SANDBOX).until_is("s", "AllReady").await?;
    ensure!(
        allocated_pods(&after) == granted && endpoints(&after) == endpoints(&before),
        "its pods changed: {after}"
    );

    driver.allow_changes(SANDBOX, "s");
    lab.of(SANDBOX).delete("s").await?;
    for pod in &granted {
        driver.allow_changes(POD, pod);
        lab.of(POD).until_gone(pod).await?;
    }
    lab.of(SANDBOX).until_gone("s").await
}

/// A paused sandbox, whose files are only in its snapshot.
pub(super) async fn leave_paused(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    create_sandbox(lab, "s", sandbox(1)).await?;
    if has_real_node(lab) {
        images::push_committer(lab).await?;
        lab.exec("s-0", "c", "echo kept >/file").await?;
    }
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    lab.of(SANDBOX).until_is("s", "Paused").await?;
    lab.of(POD).until_gone("s-0").await
}

pub(super) async fn resumes_from_the_snapshot(driver: &mut Driver) -> Result<()> {
    let (lab, snapshot) = (
        driver.lab.clone(),
        driver.baseline.get(SNAPSHOT, "s-pause")?,
    );
    driver.check_undisturbed().await?;
    lab.of(SANDBOX).until_is("s", "Paused").await?;
    ensure!(
        lab.of(POD).get("s-0").await.is_err(),
        "the paused sandbox has a pod"
    );

    // A resume deletes the snapshot, with its Job and that Job's pod.
    for kind in [SNAPSHOT, JOB, POD] {
        driver.allow_changes(kind, "s-pause");
    }
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": false})))
        .await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await?;
    let pod = lab.of(POD).get("s-0").await?;
    let (image, saved) = (
        pod.text("/spec/containers/0/image"),
        snapshot.text("/status/containers/0/imageUri"),
    );
    ensure!(
        !saved.is_empty() && image.starts_with(saved),
        "it resumed from {image}, and not from {saved}"
    );
    if has_real_node(&lab) {
        let file = lab.exec("s-0", "c", "cat /file").await?;
        ensure!(file == "kept", "the resumed pod has lost its file: {file}");
    }
    Ok(())
}

const TASK_PODS: [&str; 4] = ["s-0", "s-1", "s-2", "s-3"];

/// Four tasks: the first has succeeded, the second has failed, and the others run.
pub(super) async fn leave_tasks(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    let long = format!("touch busy; echo run >>runs; {}", executors::WHILE_BUSY);
    let tasks = json!({
        "replicas": TASK_PODS.len(),
        "template": executors::pod_template(lab),
        "taskTemplate": task(&long),
        "shardTaskPatches": [task("echo run >>runs"), task("echo run >>runs; exit 3")],
    });
    lab.of(SANDBOX).create("s", spec(tasks)).await?;
    for pod in TASK_PODS {
        executors::start(lab, pod).await?;
    }
    lab.of(SANDBOX)
        .until("s", "runs two tasks", |s| task_counts(s) == [2, 1, 1, 0, 0])
        .await?;
    let has_begun = |pod: &&str| executors::directory(lab, pod).join("runs").exists();
    crate::poll("all tasks to begin", || async {
        Ok(TASK_PODS.iter().all(has_begun).then_some(()))
    })
    .await
}

/// The current executor opens the data directories of three pods. The last pod keeps its old
/// executor, as a pod does that is not restarted.
pub(super) async fn runs_each_task_once(driver: &mut Driver) -> Result<()> {
    let lab = &driver.lab;
    for (pod, exit_code) in TASK_PODS.into_iter().zip([Some(0), Some(3), None]) {
        executors::stop(lab, pod).await?;
        let tasks = executors::start(lab, pod).await?;
        let status = tasks.at("/0/processStatus");
        let is_kept = status["terminated"]["exitCode"].as_i64() == exit_code
            && status["running"].is_object() == exit_code.is_none();
        ensure!(is_kept, "the executor of {pod} now has the tasks {tasks}");
        let record = fs::read_to_string(
            executors::directory(lab, pod).join(format!("tasks/{pod}/task.json")),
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
    lab.of(SANDBOX)
        .until("s", "says that its four executors have no key", is_reported)
        .await?;
    for pod in &TASK_PODS[2..] {
        fs::remove_file(executors::directory(lab, pod).join("busy"))?;
    }
    lab.of(SANDBOX)
        .until("s", "has finished its tasks", |s| {
            task_counts(s) == [0, 3, 1, 0, 0]
        })
        .await?;
    for pod in TASK_PODS {
        let runs = fs::read_to_string(executors::directory(lab, pod).join("runs"))?
            .lines()
            .count();
        ensure!(runs == 1, "the task of {pod} ran {runs} times");
    }
    Ok(())
}

async fn create_sandbox(lab: &Lab, name: &str, sandbox: Value) -> Result<Value> {
    lab.of(SANDBOX).create(name, sandbox).await?;
    lab.of(SANDBOX).until_is(name, "AllReady").await
}
