//! Tests of tasks, in real pods under the real executor.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, Lab, Process, audit, cases, fixtures::*, images, kinds::*, poll,
    sandboxes::*,
};
use serde_json::{Value, json};

use crate::pool::{take, until_counts};

cases! {
    LocalKubelet: [
        each_way_to_end_shows_in_status,
        a_finished_task_frees_its_pod_and_is_remembered,
        a_task_follows_its_index_to_a_new_pod_and_never_to_a_copy,
        a_pod_is_reused_only_once_its_task_is_seen_to_stop,
    ],
}

/// Starts the controller, and creates a pool of executor pods.
async fn start(lab: &Lab, most: usize, recycle: &str) -> Result<Process> {
    images::push_executor(lab).await?;
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, most, recycle), json!({"template": executor()})),
        )
        .await?;
    lab.start_inside(Sandbox, &[]).await
}

fn tasked(replicas: usize, script: &str) -> Value {
    with(pooled(replicas), json!({"taskTemplate": task(script)}))
}

async fn until_tasks(lab: &Lab, name: &str, counts: [i64; 5]) -> Result<Value> {
    lab.of(SANDBOX)
        .until(name, &format!("has {counts:?} tasks"), |sandbox| {
            task_counts(sandbox) == counts
        })
        .await
}

async fn until_file(lab: &Lab, pod: &str, path: &str) -> Result<String> {
    poll(path, || async {
        Ok(Some(
            lab.exec(pod, "c", &format!("cat {path} 2>/dev/null"))
                .await?,
        )
        .filter(|text| !text.is_empty()))
    })
    .await
}

async fn each_way_to_end_shows_in_status(lab: Lab) -> Result<()> {
    let _controller = start(&lab, 9, "Delete").await?;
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
        lab.of(SANDBOX)
            .create(
                name,
                with(
                    tasked(1, r#"echo "$A" >/out"#),
                    json!({"shardTaskPatches": [patch]}),
                ),
            )
            .await?;
    }
    for (name, _, reason, detail) in &cases[1..] {
        let failed = until_tasks(&lab, name, [0, 0, 1, 0, 0]).await?;
        let condition = failed.condition("TaskFailed");
        assert!(
            condition["reason"] == *reason
                && condition.text("/message").contains(detail)
                && failed.is("Stalled"),
            "{failed}"
        );
        lab.until_event(name, reason).await?;
    }
    let good = until_tasks(&lab, "good", [0, 1, 0, 0, 0]).await?;
    assert!(
        good.is("AllReady") && good.text("/status/phase") == "Succeed",
        "{good}"
    );
    assert_eq!(
        lab.exec(&allocated_pods(&good)[0], "c", "cat /out").await?,
        "it's $(text)"
    );
    Ok(())
}

async fn a_finished_task_frees_its_pod_and_is_remembered(lab: Lab) -> Result<()> {
    // The pool's only pod returns to the pool, and cannot serve the same sandbox again.
    let mut controller = start(&lab, 1, "Noop").await?;
    let tasks = json!({"taskTemplate": task("true"), "shardTaskPatches": [null, task("exit 4")], "taskResourcePolicyWhenCompleted": "Release"});
    lab.of(SANDBOX)
        .create("pooled", with(pooled(2), tasks.clone()))
        .await?;
    lab.of(SANDBOX)
        .create(
            "own",
            with(spec(json!({"replicas": 2, "template": executor()})), tasks),
        )
        .await?;
    let is_over = |s: &Value| {
        task_counts(s) == [0, 1, 1, 0, 0]
            && s.at("/status/replicas") == 0
            // One list is in order of name, and the other of index.
            && BTreeSet::from_iter(listed(s, ALLOC_RELEASED)) == BTreeSet::from_iter(listed(s, ALLOC_STATUS))
    };
    lab.of(SANDBOX)
        .until_all("both are over", |all| all.iter().all(is_over))
        .await?;
    lab.of(POD)
        .until_all("all are gone", <[Value]>::is_empty)
        .await?;
    until_counts(&lab, [0, 0, 0]).await?;
    controller.stop().await?;

    let writes = audit::writes(&lab.cluster, Sandbox, &lab.namespace)?;
    let controller = lab.start_inside(Sandbox, &[]).await?;
    controller.until_idle_after_reconciles(3.0).await?;
    let mut since = audit::writes(&lab.cluster, Sandbox, &lab.namespace)?.split_off(writes.len());
    since.retain(|write| !write.starts_with("create events"));
    assert_eq!(
        (since, controller.reconciles().await?.requeued),
        (Vec::new(), 0.0)
    );
    Ok(())
}

async fn a_task_follows_its_index_to_a_new_pod_and_never_to_a_copy(lab: Lab) -> Result<()> {
    let _controller = start(&lab, 9, "Delete").await?;
    let index =
        |index: &str| json!({"spec": {"process": {"env": [{"name": "INDEX", "value": index}]}}});
    let sandbox = with(
        tasked(2, "echo $INDEX >>/runs; sleep 999"),
        json!({"shardTaskPatches": [index("0"), index("1")]}),
    );
    let first = take(&lab, "s", sandbox).await?;
    lab.of(POD).delete(&first[0]).await?;
    let is_replaced = |s: &Value| {
        s.is("AllReady")
            && allocated_pods(s).len() == 2
            && allocated_pods(s) != first
            && s.is("PodReplaced")
    };
    let original = lab
        .of(SANDBOX)
        .until("s", "has a new first pod", is_replaced)
        .await?;
    let second = allocated_pods(&original);

    let mut copy = tasked(1, "echo copy >>/runs");
    copy["metadata"] = json!({"annotations": {ALLOC_STATUS: original.annotation(ALLOC_STATUS)}, "finalizers": original.at("/metadata/finalizers")});
    let own = take(&lab, "copy", copy).await?;
    assert_eq!(until_file(&lab, &own[0], "/runs").await?, "copy");
    lab.of(SANDBOX).delete("copy").await?;
    lab.of(SANDBOX).until_gone("copy").await?;
    assert_eq!(
        [
            until_file(&lab, &second[0], "/runs").await?,
            until_file(&lab, &first[1], "/runs").await?
        ],
        ["0", "1"]
    );
    for pod in &second {
        assert_eq!(lab.exec(pod, "c", "pidof sleep | wc -w").await?, "1");
    }
    Ok(())
}

async fn a_pod_is_reused_only_once_its_task_is_seen_to_stop(lab: Lab) -> Result<()> {
    images::push_executor(&lab).await?;
    // The executor is not the first process, because no signal from inside a container can stop
    // that one.
    let mut template = executor();
    template["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", &format!("/workspace/server & {IDLE}")]);
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 1, "Noop"), json!({"template": template})),
        )
        .await?;
    let _controller = lab.start_inside(Sandbox, &[]).await?;
    let lingering =
        "trap 'sleep 1; echo stopped >>/log; exit' TERM; echo started >>/log; sleep 999 & wait";
    let pod = take(&lab, "a", tasked(1, lingering)).await?.remove(0);
    until_file(&lab, &pod, "/log").await?;
    lab.of(SANDBOX)
        .create("b", tasked(1, "echo next >>/log; echo 1 >/b; sleep 999"))
        .await?;
    lab.of(SANDBOX).delete("a").await?;
    until_file(&lab, &pod, "/b").await?;
    assert_eq!(
        lab.exec(&pod, "c", "cat /log").await?,
        "started\nstopped\nnext"
    );

    lab.exec(&pod, "c", "killall -9 server").await?;
    let silent = until_tasks(&lab, "b", [0, 0, 0, 0, 1]).await?;
    assert_eq!(
        silent.condition("Reconciling")["reason"],
        "ExecutorUnreachable"
    );
    lab.of(SANDBOX).delete("b").await?;
    assert_ne!(take(&lab, "c", pooled(1)).await?, [pod]);
    lab.of(SANDBOX).until_gone("b").await
}
