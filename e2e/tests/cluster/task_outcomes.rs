//! Tests that a task's outcome is final, and that a task that dies with its container gets an
//! outcome.

use anyhow::Result;
use drover_e2e::{Binary::Sandbox, Json, Lab, cases, fixtures::*, images, kinds::*, sandboxes::*};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{pause::SnapshotRegistry, pool::take};

cases! {
    LocalKubelet: [
        a_finished_task_does_not_run_again_in_a_new_pod,
        a_finished_task_does_not_run_again_after_a_resume,
        a_task_that_dies_with_its_container_has_failed,
        a_task_runs_on_while_its_sandbox_is_recreated,
    ],
}

/// A template sandbox called `own` and a pooled one, which both run `script` in pods of `template`.
async fn create_both(
    lab: &Lab,
    suffix: &str,
    template: Value,
    script: &str,
) -> Result<[String; 2]> {
    let names = ["own", "pooled"].map(|kind| format!("{kind}{suffix}"));
    lab.of(POOL)
        .create(
            &names[1],
            with(pool(0, 2, "Delete"), json!({"template": template})),
        )
        .await?;
    lab.of(SANDBOX)
        .create(
            &names[0],
            spec(json!({"template": template, "taskTemplate": task(script)})),
        )
        .await?;
    lab.of(SANDBOX)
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

async fn a_finished_task_does_not_run_again_in_a_new_pod(lab: Lab) -> Result<()> {
    images::push_executor(&lab).await?;
    let controller = lab.start_inside(Sandbox, &[]).await?;
    let mut history = lab.of(SANDBOX).history().await?;
    for name in create_both(&lab, "", executor(), "touch /ran; exit 4").await? {
        let failed = lab.of(SANDBOX).until_is(&name, "TaskFailed").await?;
        lab.of(POD).delete(&pod_of(&failed)).await?;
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
            since.iter().all(|s| task_counts(s) == [0, 0, 1, 0, 0]),
            "{since:?}"
        );
        controller.until_idle_after_reconciles(1.0).await?;
        assert!(
            lab.exec(&pod_of(since.last().unwrap()), "c", "ls /ran")
                .await?
                .contains("No such file")
        );
    }
    Ok(())
}

async fn a_finished_task_does_not_run_again_after_a_resume(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let mut controller = snapshots.controller(&lab, &[]).await?;
    let script = "echo run >>/runs; until [ -e /end ]; do usleep 50000; done";
    take(
        &lab,
        "s",
        spec(json!({"template": executor(), "taskTemplate": task(script)})),
    )
    .await?;
    // The task ends after the last poll, so the controller can learn the outcome only as part of
    // the pause.
    controller.stop().await?;
    lab.exec(
        "s-0",
        "c",
        "touch /end; while pgrep -f '[e]cho run' >/dev/null; do usleep 50000; done",
    )
    .await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    assert_eq!(
        task_counts(&lab.of(SANDBOX).until_is("s", "Paused").await?),
        [0, 1, 0, 0, 0]
    );

    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": false})))
        .await?;
    assert_eq!(
        task_counts(&lab.of(SANDBOX).until_is("s", "AllReady").await?),
        [0, 1, 0, 0, 0]
    );
    assert_eq!(lab.exec("s-0", "c", "cat /runs").await?, "run");
    Ok(())
}

/// On cgroup v2 the kernel kills every process of a container that runs out of memory. A node with cgroup v1 kills
/// one, so here the container's first process ends as soon as the task's child has been killed.
async fn a_task_that_dies_with_its_container_has_failed(lab: Lab) -> Result<()> {
    images::push_executor(&lab).await?;
    let _controller = lab.start_inside(Sandbox, &[]).await?;
    let mut names = Vec::new();
    for policy in ["Always", "Never"] {
        let mut template = executor();
        template["spec"]["restartPolicy"] = json!(policy);
        let first_process =
            "/workspace/server & until [ -e /killed ]; do usleep 20000; done; exit 137";
        template["spec"]["containers"][0]["command"] = json!(["sh", "-c", first_process]);
        template["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "96Mi"}});
        let script = "dd if=/dev/zero of=/dev/null bs=1G count=1; touch /killed; sleep 999";
        names.extend(create_both(&lab, &policy.to_lowercase(), template, script).await?);
    }
    for name in names {
        let failed = lab.of(SANDBOX).until_is(&name, "TaskFailed").await?;
        assert_eq!(
            failed.condition("TaskFailed")["reason"],
            "OOMKilled",
            "{failed}"
        );
        assert_eq!(task_counts(&failed), [0, 0, 1, 0, 0]);
    }
    Ok(())
}

async fn a_task_runs_on_while_its_sandbox_is_recreated(lab: Lab) -> Result<()> {
    images::push_executor(&lab).await?;
    let _controller = lab.start_inside(Sandbox, &[]).await?;
    let sandbox =
        spec(json!({"template": executor(), "taskTemplate": task("echo run >>/runs; sleep 999")}));
    take(&lab, "s", sandbox.clone()).await?;
    lab.of(SANDBOX)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    lab.of(SANDBOX).until_gone("s").await?;
    take(&lab, "s", sandbox).await?;
    assert_eq!(
        lab.exec("s-0", "c", "cat /runs; pidof sleep | wc -w")
            .await?,
        "run\n1"
    );
    Ok(())
}
