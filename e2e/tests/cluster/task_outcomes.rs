//! Tests that a task's outcome is final, and that a task that dies with its container gets an
//! outcome.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A task is a
//! command that a sandbox runs in each of its pods, through a server in the pod that is called the
//! executor. A Pool keeps idle pods ready, and grants (allocates) them to sandboxes.

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, cases, fixtures::*, images, kinds::*, sandboxes::*,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{pause::SnapshotRegistry, pool::create_ready_sandbox};

cases! {
    LocalKubelet: [
        a_finished_task_does_not_run_again_in_a_new_pod,
        a_finished_task_does_not_run_again_after_a_resume,
        a_task_that_dies_with_its_container_has_failed,
        a_task_keeps_running_while_its_sandbox_is_recreated,
    ],
}

/// Creates a sandbox `own` with a template and a sandbox `pooled` with a pool, which both run
/// `script` in pods of `template`.
async fn create_both(
    env: &TestEnv,
    suffix: &str,
    template: Value,
    script: &str,
) -> Result<[String; 2]> {
    let names = ["own", "pooled"].map(|kind| format!("{kind}{suffix}"));
    env.api(POOL)
        .create(
            &names[1],
            with_spec(pool(0, 2, "Delete"), json!({"template": template})),
        )
        .await?;
    env.api(SANDBOX)
        .create(
            &names[0],
            spec(json!({"template": template, "taskTemplate": task(script)})),
        )
        .await?;
    env.api(SANDBOX)
        .create(
            &names[1],
            spec(json!({"poolRef": names[1], "taskTemplate": task(script)})),
        )
        .await?;
    Ok(names)
}

fn pod_of(sandbox: &Value) -> String {
    allocated_pods(sandbox)
        .pop()
        .unwrap_or_else(|| format!("{}-0", sandbox.name()))
}

async fn a_finished_task_does_not_run_again_in_a_new_pod(env: TestEnv) -> Result<()> {
    images::push_executor(&env).await?;
    let controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let mut history = env.api(SANDBOX).history().await?;
    for name in create_both(&env, "", executor_template(), "touch /ran; exit 4").await? {
        let failed = env.api(SANDBOX).until_is(&name, "TaskFailed").await?;
        env.api(POD).delete(&pod_of(&failed)).await?;
        let has_new_pod =
            |s: &Value| s.name() == name && s.is("PodReplaced") && s.at("/status/ready") == 1;
        let states = history
            .until("it has a new pod", |all| all.iter().any(has_new_pod))
            .await?
            .concat();
        let since: Vec<_> = states
            .iter()
            .filter(|s| s.name() == name)
            .skip_while(|s| !s.is("TaskFailed"))
            .collect();
        assert!(
            since.iter().all(|s| task_counts(s) == ONE_FAILED),
            "{since:?}"
        );
        controller.until_idle_after_reconciles(1.0).await?;
        assert!(
            env.exec(&pod_of(since.last().unwrap()), "c", "ls /ran")
                .await?
                .contains("No such file")
        );
    }
    Ok(())
}

async fn a_finished_task_does_not_run_again_after_a_resume(env: TestEnv) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let mut controller = snapshots.start_controller(&env, &[]).await?;
    let script = "echo run >>/runs; until [ -e /end ]; do usleep 50000; done";
    create_ready_sandbox(
        &env,
        "s",
        spec(json!({"template": executor_template(), "taskTemplate": task(script)})),
    )
    .await?;
    // The task ends after the last poll, so the controller can learn the outcome only as part of
    // the pause.
    controller.stop().await?;
    env.exec(
        "s-0",
        "c",
        "touch /end; while pgrep -f '[e]cho run' >/dev/null; do usleep 50000; done",
    )
    .await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    assert_eq!(
        task_counts(&env.api(SANDBOX).until_is("s", "Paused").await?),
        ONE_SUCCEEDED
    );

    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": false})))
        .await?;
    assert_eq!(
        task_counts(&env.api(SANDBOX).until_is("s", "AllReady").await?),
        ONE_SUCCEEDED
    );
    assert_eq!(env.exec("s-0", "c", "cat /runs").await?, "run");
    Ok(())
}

/// On cgroup v2 the kernel kills every process of a container that runs out of memory. On cgroup v1
/// the kernel kills only one process, so here the container's first process ends as soon as the
/// task's child has been killed.
async fn a_task_that_dies_with_its_container_has_failed(env: TestEnv) -> Result<()> {
    images::push_executor(&env).await?;
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let mut names = Vec::new();
    for policy in ["Always", "Never"] {
        let mut template = executor_template();
        template["spec"]["restartPolicy"] = json!(policy);
        let first_process =
            "/workspace/server & until [ -e /killed ]; do usleep 20000; done; exit 137";
        template["spec"]["containers"][0]["command"] = json!(["sh", "-c", first_process]);
        template["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "96Mi"}});
        let script = "dd if=/dev/zero of=/dev/null bs=1G count=1; touch /killed; sleep 999";
        names.extend(create_both(&env, &policy.to_lowercase(), template, script).await?);
    }
    for name in names {
        let failed = env.api(SANDBOX).until_is(&name, "TaskFailed").await?;
        assert_eq!(
            failed.condition("TaskFailed")["reason"],
            "OOMKilled",
            "{failed}"
        );
        assert_eq!(task_counts(&failed), ONE_FAILED);
    }
    Ok(())
}

async fn a_task_keeps_running_while_its_sandbox_is_recreated(env: TestEnv) -> Result<()> {
    images::push_executor(&env).await?;
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let sandbox = spec(
        json!({"template": executor_template(), "taskTemplate": task("echo run >>/runs; sleep 999")}),
    );
    create_ready_sandbox(&env, "s", sandbox.clone()).await?;
    env.api(SANDBOX)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    env.api(SANDBOX).until_gone("s").await?;
    create_ready_sandbox(&env, "s", sandbox).await?;
    assert_eq!(
        env.exec("s-0", "c", "cat /runs; pidof sleep | wc -w")
            .await?,
        "run\n1"
    );
    Ok(())
}
