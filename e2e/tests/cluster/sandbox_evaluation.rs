//! Tests of a sandbox's task results, and of the plugin's commands for tasks.

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, cases, fixtures::spec, images, kinds::*, sandboxes::*,
};
use serde_json::{Value, json};

use crate::plugin::{assert_contains, output, plugin, run_failing, run_json, run_ok};

cases! {
    LocalKubelet: [
        a_failed_task_is_shown_and_rerun_alone,
        an_invalid_task_does_not_hold_up_the_others,
        a_sandbox_says_that_its_finished_tasks_hold_the_pods_that_it_needs,
    ],
}

async fn create_pool(env: &TestEnv, max: usize) -> Result<Value> {
    images::push_executor(env).await?;
    let with_executors = with_spec(
        pool(max, max, "Delete"),
        json!({"template": executor_template()}),
    );
    env.api(POOL).create(POOL_NAME, with_executors).await
}

async fn a_failed_task_is_shown_and_rerun_alone(env: TestEnv) -> Result<()> {
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    create_pool(&env, 1).await?;
    let script = |failing: i32| {
        task(&format!(
            r#"hostname; [ $DROVER_INDEX != {failing} ] || {{ printf '=bad\033[2J\n' >&2; exit 7; }}"#
        ))
    };
    let tasks = json!({"maxParallel": 1, "taskTemplate": script(0)});
    env.api(SANDBOX)
        .create("s", with_spec(pooled_sandbox(3), tasks))
        .await?;
    // The first task fails, and the wait goes on until the others have ended.
    assert_contains(
        &run_failing(&env, "wait bsbx/s").await?,
        "1 of 3 tasks failed",
    );
    let before = run_json(&env, "results bsbx/s").await?;
    assert_eq!(
        Vec::from_iter(before.list("").iter().map(|row| &row["exitCode"])),
        [7, 0, 0]
    );
    run_ok(&env, "wait bsbx/s --allow-failures").await?;

    let status = run_ok(&env, "status bsbx/s").await?;
    let rows = Vec::from_iter(
        status
            .lines()
            .skip_while(|line| !line.starts_with("TASK"))
            .skip(1),
    );
    assert!(
        rows.len() == 3 && rows[0].contains("Failed      7") && rows[2].contains("Succeeded"),
        "{status}"
    );
    assert_contains(
        &run_ok(&env, "results bsbx/s --failed -o csv").await?,
        ",'=bad\\u{1b}[2J\n",
    );
    assert_contains(
        &run_ok(&env, "logs s --failed").await?,
        "==> task 0, exit code 7 <==",
    );
    assert_eq!(
        run_ok(&env, "logs s --index 2").await?,
        before.text("/2/stdout")
    );
    let (_, error) = output(&mut plugin(&env, "exec s --index 1 -- true"), 1).await?;
    assert_contains(&error, "has no pod with index 1: its task has ended");

    // `kubectl replace` removes the annotations, and the outcomes then come from the results.
    env.api(SANDBOX)
        .patch("s", json!({"metadata": {"annotations": null}}))
        .await?;
    env.api(SANDBOX)
        .until("s", "has its outcomes again", |it| {
            it.annotation("drover.dev/state").contains("outcomes")
        })
        .await?;
    let summary = |rows: &Value| {
        Vec::from_iter(
            rows.list("")
                .iter()
                .map(|it| json!([it["exitCode"], it["stdout"]])),
        )
    };
    assert_eq!(
        summary(&run_json(&env, "results bsbx/s").await?),
        summary(&before)
    );

    env.api(SANDBOX)
        .patch("s", spec(json!({"taskTemplate": script(9)})))
        .await?;
    assert_contains(
        &run_ok(&env, "restart bsbx/s --failed").await?,
        "for 1 task",
    );
    run_ok(&env, "wait bsbx/s").await?;
    let after = run_json(&env, "results bsbx/s").await?;
    assert_eq!(summary(&after)[1..], summary(&before)[1..]);
    assert!(
        after[0]["exitCode"] == 0
            && after[0]["stderr"] == ""
            && after[0]["stdout"] != before[0]["stdout"],
        "{after}"
    );
    assert_contains(
        &run_ok(&env, "restart bsbx/s --failed").await?,
        "no task has failed",
    );
    Ok(())
}

async fn a_sandbox_says_that_its_finished_tasks_hold_the_pods_that_it_needs(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    create_pool(&env, 1).await?;
    env.api(SANDBOX)
        .create(
            "s",
            with_spec(pooled_sandbox(2), json!({"taskTemplate": task("true")})),
        )
        .await?;
    let stalled = env.api(SANDBOX).until_is("s", "Stalled").await?;
    assert_eq!(
        stalled.condition("Stalled")["reason"],
        "PodsHeldByFinishedTasks"
    );
    assert_contains(
        &run_failing(&env, "wait bsbx/s").await?,
        "set spec.maxParallel",
    );
    assert_contains(&run_failing(&env, "results bsbx/s").await?, "spec.results");
    env.api(SANDBOX)
        .patch(
            "s",
            spec(json!({"taskResourcePolicyWhenCompleted": "Release"})),
        )
        .await?;
    assert_contains(&run_ok(&env, "wait bsbx/s").await?, "2/2 tasks");
    Ok(())
}

async fn an_invalid_task_does_not_hold_up_the_others(env: TestEnv) -> Result<()> {
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    images::push_executor(&env).await?;
    let tasks = json!({
        "replicas": 2,
        "maxParallel": 1,
        "results": {"maxBytes": 3},
        "template": executor_template(),
        "taskTemplate": task(r#"echo output | tee "$DROVER_RESULT_FILE""#),
        "shardTaskPatches": [{"spec": {"process": {"comand": []}}}],
    });
    env.api(SANDBOX).create("s", spec(tasks)).await?;
    assert_contains(&run_failing(&env, "wait bsbx/s").await?, "comand");
    let results = run_json(&env, "results bsbx/s").await?;
    assert_eq!(
        json!([
            results[0]["reason"],
            results[1]["stdout"],
            results[1]["result"]
        ]),
        json!(["InvalidTask", "ut\n", null])
    );
    env.api(SANDBOX)
        .until_is("s", "ResultsDropped")
        .await
        .map(drop)
}
