//! Tests of tasks, in real pods under the real executor.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A task is a
//! command that a sandbox runs in each of its pods, through a server in the pod that is called the
//! executor. A Pool keeps idle pods ready, and grants (allocates) them to sandboxes.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, Process, TestEnv, audit, cases, fixtures::*, images, kinds::*, poll,
    sandboxes::*,
};
use serde_json::{Value, json};

use crate::pool::{create_ready_sandbox, until_total_allocated_available};

cases! {
    LocalKubelet: [
        the_status_reports_each_way_in_which_a_task_can_end,
        a_finished_task_releases_its_pod_and_keeps_its_result,
        a_new_pod_runs_the_task_of_its_index_and_a_copied_sandbox_gets_its_own_pod,
        a_pod_is_reused_only_once_its_task_is_seen_to_stop,
    ],
}

/// Starts the controller, and creates a pool of executor pods.
async fn start(env: &TestEnv, max_pods: usize, recycle: &str) -> Result<Process> {
    images::push_executor(env).await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(
                pool(0, max_pods, recycle),
                json!({"template": executor_template()}),
            ),
        )
        .await?;
    env.start_in_cluster_network(Sandbox, &[]).await
}

fn sandbox_with_task(replicas: usize, script: &str) -> Value {
    with_spec(
        pooled_sandbox(replicas),
        json!({"taskTemplate": task(script)}),
    )
}

async fn until_tasks(env: &TestEnv, name: &str, counts: TaskCounts) -> Result<Value> {
    env.api(SANDBOX)
        .until(name, &format!("has {counts:?}"), |sandbox| {
            task_counts(sandbox) == counts
        })
        .await
}

async fn until_file(env: &TestEnv, pod: &str, path: &str) -> Result<String> {
    poll(path, || async {
        Ok(Some(
            env.exec(pod, "c", &format!("cat {path} 2>/dev/null"))
                .await?,
        )
        .filter(|text| !text.is_empty()))
    })
    .await
}

async fn the_status_reports_each_way_in_which_a_task_can_end(env: TestEnv) -> Result<()> {
    let _controller = start(&env, 9, "Delete").await?;
    let process = |process: Value| json!({"spec": {"process": process}});
    let cases = [
        (
            "good",
            process(json!({"env": [{"name": "A", "value": "it's $(text)"}]})),
            "",
            "",
        ),
        (
            "bad",
            task("exit 1"),
            "Failed",
            "task bad-0 ended with code 1",
        ),
        (
            "slow",
            json!({"spec": {"timeoutSeconds": 1, "process": {"command": ["sleep", "99"]}}}),
            "TaskTimeout",
            "code 137",
        ),
        (
            "nowhere",
            process(json!({"workingDir": "/absent"})),
            "StartError",
            "/absent",
        ),
        (
            "unknown",
            process(json!({"command": ["no-such-program"]})),
            "StartError",
            "no-such-program",
        ),
        (
            "mistyped",
            process(json!({"args": [3600]})),
            "InvalidTask",
            "spec.shardTaskPatches[0]: spec.process.args[0]: invalid type",
        ),
    ];
    for (name, patch, ..) in &cases {
        env.api(SANDBOX)
            .create(
                name,
                with_spec(
                    sandbox_with_task(1, r#"echo "$A" >/out"#),
                    json!({"shardTaskPatches": [patch]}),
                ),
            )
            .await?;
    }
    for (name, _, reason, detail) in &cases[1..] {
        let failed = until_tasks(&env, name, ONE_FAILED).await?;
        let condition = failed.condition("TaskFailed");
        assert!(
            condition["reason"] == *reason
                && condition.text("/message").contains(detail)
                && failed.is("Stalled"),
            "{failed}"
        );
        env.until_event(name, reason).await?;
    }
    let good = until_tasks(&env, "good", ONE_SUCCEEDED).await?;
    assert!(
        good.is("AllReady") && good.text("/status/phase") == "Succeed",
        "{good}"
    );
    assert_eq!(
        env.exec(&allocated_pods(&good)[0], "c", "cat /out").await?,
        "it's $(text)"
    );
    Ok(())
}

async fn a_finished_task_releases_its_pod_and_keeps_its_result(env: TestEnv) -> Result<()> {
    // The pool's only pod returns to the pool, and cannot serve the same sandbox again.
    let mut controller = start(&env, 1, "Noop").await?;
    let tasks = json!({"taskTemplate": task("true"), "shardTaskPatches": [null, task("exit 4")], "taskResourcePolicyWhenCompleted": "Release"});
    env.api(SANDBOX)
        .create("pooled", with_spec(pooled_sandbox(2), tasks.clone()))
        .await?;
    env.api(SANDBOX)
        .create(
            "own",
            with_spec(
                spec(json!({"replicas": 2, "template": executor_template()})),
                tasks,
            ),
        )
        .await?;
    let has_released_its_pods = |s: &Value| {
        task_counts(s) == TaskCounts { succeeded: 1, failed: 1, ..NO_TASKS }
            && s.at("/status/replicas") == 0
            // One annotation lists the pods by name, and the other by index.
            && BTreeSet::from_iter(pods_in_annotation(s, ALLOC_RELEASED_ANNOTATION)) == BTreeSet::from_iter(pods_in_annotation(s, ALLOC_STATUS_ANNOTATION))
    };
    env.api(SANDBOX)
        .until_all(
            "both have finished their tasks and released their pods",
            |all| all.iter().all(has_released_its_pods),
        )
        .await?;
    env.api(POD)
        .until_all("all are gone", <[Value]>::is_empty)
        .await?;
    until_total_allocated_available(&env, [0, 0, 0]).await?;
    controller.stop().await?;

    let writes = audit::writes(&env.cluster, Sandbox, &env.namespace)?;
    let controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    controller.until_idle_after_reconciles(3.0).await?;
    let mut since = audit::writes(&env.cluster, Sandbox, &env.namespace)?.split_off(writes.len());
    since.retain(|write| !write.starts_with("create events"));
    assert_eq!(
        (since, controller.reconciles().await?.requeued),
        (Vec::new(), 0.0)
    );
    Ok(())
}

async fn a_new_pod_runs_the_task_of_its_index_and_a_copied_sandbox_gets_its_own_pod(
    env: TestEnv,
) -> Result<()> {
    let _controller = start(&env, 9, "Delete").await?;
    let index =
        |index: &str| json!({"spec": {"process": {"env": [{"name": "INDEX", "value": index}]}}});
    let sandbox = with_spec(
        sandbox_with_task(2, "echo $INDEX >>/runs; sleep 999"),
        json!({"shardTaskPatches": [index("0"), index("1")]}),
    );
    let first = create_ready_sandbox(&env, "s", sandbox).await?;
    env.api(POD).delete(&first[0]).await?;
    let is_replaced = |s: &Value| {
        s.is("AllReady")
            && allocated_pods(s).len() == 2
            && allocated_pods(s) != first
            && s.is("PodReplaced")
    };
    let original = env
        .api(SANDBOX)
        .until("s", "has a new first pod", is_replaced)
        .await?;
    let second = allocated_pods(&original);

    let mut copy = sandbox_with_task(1, "echo copy >>/runs");
    copy["metadata"] = json!({"annotations": {ALLOC_STATUS_ANNOTATION: original.annotation(ALLOC_STATUS_ANNOTATION)}, "finalizers": original.at("/metadata/finalizers")});
    let own = create_ready_sandbox(&env, "copy", copy).await?;
    assert_eq!(until_file(&env, &own[0], "/runs").await?, "copy");
    env.api(SANDBOX).delete("copy").await?;
    env.api(SANDBOX).until_gone("copy").await?;
    assert_eq!(
        [
            until_file(&env, &second[0], "/runs").await?,
            until_file(&env, &first[1], "/runs").await?
        ],
        ["0", "1"]
    );
    for pod in &second {
        assert_eq!(env.exec(pod, "c", "pidof sleep | wc -w").await?, "1");
    }
    Ok(())
}

async fn a_pod_is_reused_only_once_its_task_is_seen_to_stop(env: TestEnv) -> Result<()> {
    images::push_executor(&env).await?;
    // The executor is not the first process, because a container's first process cannot be killed
    // from inside the container.
    let mut template = executor_template();
    template["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", &format!("/workspace/server & {IDLE_SCRIPT}")]);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(1, 1, "Noop"), json!({"template": template})),
        )
        .await?;
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let lingering =
        "trap 'sleep 1; echo stopped >>/log; exit' TERM; echo started >>/log; sleep 999 & wait";
    let pod = create_ready_sandbox(&env, "a", sandbox_with_task(1, lingering))
        .await?
        .remove(0);
    until_file(&env, &pod, "/log").await?;
    env.api(SANDBOX)
        .create(
            "b",
            sandbox_with_task(1, "echo next >>/log; echo 1 >/b; sleep 999"),
        )
        .await?;
    env.api(SANDBOX).delete("a").await?;
    until_file(&env, &pod, "/b").await?;
    assert_eq!(
        env.exec(&pod, "c", "cat /log").await?,
        "started\nstopped\nnext"
    );

    env.exec(&pod, "c", "killall -9 server").await?;
    let silent = until_tasks(&env, "b", ONE_UNKNOWN).await?;
    assert_eq!(
        silent.condition("Reconciling")["reason"],
        "ExecutorUnreachable"
    );
    env.api(SANDBOX).delete("b").await?;
    assert_ne!(
        create_ready_sandbox(&env, "c", pooled_sandbox(1)).await?,
        [pod]
    );
    env.api(SANDBOX).until_gone("b").await
}
