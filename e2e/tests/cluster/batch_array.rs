//! Tests of arrays, of the policies for a whole batch, and of the plugin's commands for them.

use std::fs;

use anyhow::Result;
use drover_api::index_set::IndexSet;
use drover_cluster::images::NEW;
use drover_e2e::{Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, root};
use serde_json::{Value, json};

use crate::plugin::{assert_contains, output, plugin, run_failing, run_json, run_ok};

cases! {
    Namespace: [
        a_million_items_in_chunks_run_to_the_end,
        the_worst_pattern_of_a_million_items_fits_the_object,
        the_api_server_refuses_an_invalid_or_changed_array,
        a_quota_on_jobs_is_not_filled_by_finished_ones,
    ],
    LocalKubelet: [
        a_csv_with_flaky_rows_and_a_poison_row_runs_in_two_stages,
        the_example_stores_each_result_and_then_runs_its_second_stage,
        items_from_a_config_map_reach_their_jobs_as_text,
        a_job_that_runs_out_of_memory_gets_more,
    ],
}

fn array(array: Value, script: &str) -> Value {
    spec(json!({"array": array, "template": pod_running(script)}))
}

async fn results(env: &TestEnv, batch: &str) -> Result<Vec<Value>> {
    let rows = run_json(env, &format!("results radixbatch/{batch}")).await?;
    Ok(rows
        .list("")
        .iter()
        .map(|row| row["result"].clone())
        .collect())
}

async fn a_csv_with_flaky_rows_and_a_poison_row_runs_in_two_stages(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("rows.csv");
    fs::write(
        &file,
        "\u{feff}name;kind\r\n\"=a\r\n$(HOME)\";good\r\n\r\nb;flaky\r\nc;poison\r\nd;flaky\r\n",
    )?;
    // The jobs share this directory of the node. A flaky row fails once, and the poison row until it is cured.
    let script = r#"cd /shared; echo "reading $DROVER_ITEM_KIND"; echo >> "attempts-$DROVER_INDEX"
        [ "$DROVER_ITEM_KIND" = flaky ] && [ "$(wc -l < "attempts-$DROVER_INDEX")" = 1 ] && exit 1
        [ "$DROVER_ITEM_KIND" = poison ] && [ ! -e cure ] && exit 3
        printf '%s done' "$DROVER_ITEM_NAME" > /dev/termination-log"#;
    let line = format!(
        "run rows --image {NEW} --from {} --retries 1 --retry-delay 1s --after gate -- sh -c",
        file.display()
    );
    let (created, described) = output(plugin(&env, &line).arg(script), 0).await?;
    assert_eq!(created, "radixbatch/rows created\n");
    assert_contains(
        &described,
        "4 items; each job gets DROVER_INDEX, DROVER_ITEM, DROVER_ITEM_NAME, DROVER_ITEM_KIND",
    );
    run_ok(
        &env,
        &format!("run second --image {NEW} --count 1 --after rows -- true"),
    )
    .await?;
    let batches = env.api(BATCH);
    let mut template = batches.get("rows").await?.at("/spec/template").clone();
    template["spec"]["volumes"] =
        json!([{"name": "shared", "hostPath": {"path": directory.path()}}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "shared", "mountPath": "/shared"}]);
    batches
        .patch("rows", spec(json!({"template": template, "after": null})))
        .await?;

    assert_contains(
        &run_ok(&env, "wait radixbatch/rows --allow-failures").await?,
        "is done",
    );
    assert_contains(
        &run_failing(&env, "wait radixbatch/rows").await?,
        "pod rows-2-",
    );
    assert_contains(
        &run_failing(&env, "wait radixbatch/second").await?,
        "batch rows is stalled",
    );
    let status = run_ok(&env, "status radixbatch/rows --failed").await?;
    assert_contains(&status, "Failed items: 2\n  1 with Error, exit code 3\n");
    assert_eq!(
        run_ok(&env, "results radixbatch/rows --failed -o csv").await?,
        "JOB,PHASE,name,kind,RESULT\n2,Failed,c,poison,reading poison\n"
    );
    let logs = run_ok(&env, "logs radixbatch/rows --failed").await?;
    let ends: Vec<_> = logs
        .lines()
        .map(|line| line.rsplit(", ").next().unwrap())
        .collect();
    assert_eq!(
        ends,
        [
            "exit code 3 <==",
            "reading poison",
            "deleted <==",
            "reading poison"
        ],
        "{logs}"
    );
    assert!(
        env.api(JOB)
            .all()
            .await?
            .iter()
            .all(|job| job.name().starts_with("rows-"))
    );

    fs::write(directory.path().join("cure"), "")?;
    assert_contains(
        &run_ok(&env, "restart radixbatch/rows --failed").await?,
        "restart requested for item 2",
    );
    batches.until_is("second", "Complete").await?;
    let attempts = |index| {
        fs::read(directory.path().join(format!("attempts-{index}")))
            .unwrap()
            .len()
    };
    assert_eq!([0, 1, 2, 3].map(attempts), [1, 2, 3, 2]);
    env.api(POD)
        .until_all("all are gone", <[_]>::is_empty)
        .await?;
    assert_eq!(
        results(&env, "rows").await?,
        ["=a\n$(HOME) done", "b done", "c done", "d done"]
    );

    batches.delete("rows").await?;
    let are_gone = |all: &[Value]| all.iter().all(|it| !it.name().starts_with("rows-"));
    env.api(CONFIG_MAP)
        .until_all("those of the batch are gone", are_gone)
        .await
        .map(drop)
}

async fn the_example_stores_each_result_and_then_runs_its_second_stage(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.apply(manifests::read(&root().join("examples/batch-array.yaml"))?)
        .await?;
    env.api(BATCH).until_is("report", "Complete").await?;
    assert_eq!(
        results(&env, "areas").await?,
        ["20\n", "40\n", "60\n", "30\n", "60\n", "90\n"]
    );
    assert_contains(
        &run_failing(&env, "results radixbatch/report").await?,
        "needs spec.results",
    );
    assert_contains(
        &run_ok(&env, "logs radixbatch/report --job send").await?,
        "<==\nsent\n",
    );
    Ok(())
}

async fn items_from_a_config_map_reach_their_jobs_as_text(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let items = ["$(DROVER_INDEX) $$ `id` \\", " 'é\" "];
    env.api(CONFIG_MAP)
        .create(
            "items",
            json!({"immutable": true, "data": {"lines": items.join("\n")}}),
        )
        .await?;
    let script =
        r#"{ printf '%s|' "$DROVER_ITEM"; cat /mnt/payload/payload; } > /dev/termination-log"#;
    let mut batch = array(
        json!({"itemsFrom": [{"configMap": "items", "key": "lines"}]}),
        script,
    );
    batch["spec"]["maxParallel"] = json!(1);
    env.api(BATCH).create("b", batch).await?;
    env.api(BATCH).until_is("b", "Complete").await?;
    assert_eq!(
        results(&env, "b").await?,
        items.map(|item| format!("{item}|{item}\n"))
    );
    Ok(())
}

async fn a_job_that_runs_out_of_memory_gets_more(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    // The container runs for a moment first, because the runtime can miss a kill right after the start.
    let mut batch = batch(json!([job(
        "x",
        "sleep 1; exec dd if=/dev/zero of=/dev/null bs=48M count=1"
    )]));
    batch["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({"limits": {"memory": "32Mi"}});
    batch["spec"]["onOutOfMemory"] = json!({"max": "1Gi"});
    env.api(BATCH).create("b", batch).await?;
    let done = env.api(BATCH).until_is("b", "Finished").await?;
    let entry = done.at("/status/jobStatuses/0");
    let seen = ["/podStatuses/0/reason", "/memory", "/phase"].map(|field| entry.text(field));
    assert_eq!(seen, ["OOMKilled", "64Mi", "Succeeded"], "{entry}");
    Ok(())
}

async fn a_million_items_in_chunks_run_to_the_end(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut batch = array(
        json!({"count": 1_000_000, "itemsPerJob": 150_000}),
        "exit 0",
    );
    batch["spec"]["maxParallel"] = json!(4);
    env.api(BATCH).create("b", batch).await?;
    let done = env.api(BATCH).until_is("b", "Complete").await?;
    assert_eq!(done.at("/status/counts/succeeded"), 1_000_000);
    assert_eq!(
        *done.at("/status/array"),
        json!({"items": 1_000_000, "next": 1_000_000})
    );
    env.api(JOB)
        .until_all("all are gone", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn the_worst_pattern_of_a_million_items_fits_the_object(env: TestEnv) -> Result<()> {
    let every = |step: usize, first: u32| -> IndexSet {
        (first..1_000_000)
            .step_by(step)
            .map(|index| index..index + 1)
            .collect()
    };
    let batches = env.api(BATCH);
    let mut batch = array(json!({"count": 1_000_000}), "exit 0");
    batch["spec"]["maxParallel"] = json!(0);
    batches.create("b", batch).await?;
    let sets = json!({"items": 1_000_000, "next": 1_000_000, "failed": every(2, 1), "stopped": every(4, 0), "queued": every(8, 2)});
    batches
        .patch_subresource("b", "status", json!({"status": {"array": sets}}))
        .await?;
    let _controller = env.start(Batch).await?;
    let stored = batches.until_is("b", "Reconciling").await?;
    let counts = ["failed", "stopped", "waiting", "succeeded"]
        .map(|phase| &stored["status"]["counts"][phase]);
    assert_eq!(counts, [500_000, 250_000, 125_000, 125_000]);
    assert!(stored.to_string().len() < 512 << 10);
    Ok(())
}

async fn the_api_server_refuses_an_invalid_or_changed_array(env: TestEnv) -> Result<()> {
    let batches = env.api(BATCH);
    let matrix = json!([{"name": "A", "values": ["1"]}]);
    for (name, invalid, fault) in [
        (
            "b",
            json!({"count": 1_000_001}),
            "less than or equal to 1000000",
        ),
        (
            "b",
            json!({"count": 1, "matrix": matrix}),
            "exactly one of count, matrix and itemsFrom",
        ),
        (
            &"b".repeat(57),
            json!({"count": 1}),
            "at most 56 characters",
        ),
    ] {
        let error = batches
            .create(name, array(invalid, "exit 0"))
            .await
            .unwrap_err();
        assert_contains(&format!("{error:#}"), fault);
    }
    batches
        .create("b", array(json!({"count": 2}), "exit 0"))
        .await?;
    for (patch, fault) in [
        (json!({"array": {"count": 3}}), "cannot be changed"),
        (json!({"array": {"itemsPerJob": 2}}), "cannot be changed"),
        (
            json!({"array": null, "jobs": [{"name": "x"}]}),
            "array cannot be added or removed",
        ),
        (
            json!({"jobs": [{"name": "x"}]}),
            "exactly one of jobs and array",
        ),
        (json!({"maxFailed": "many"}), "spec.maxFailed"),
    ] {
        assert_contains(
            &format!("{:#}", batches.patch("b", spec(patch)).await.unwrap_err()),
            fault,
        );
    }
    Ok(())
}

async fn a_quota_on_jobs_is_not_filled_by_finished_ones(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(QUOTA)
        .create("q", spec(json!({"hard": {"count/jobs.batch": "2"}})))
        .await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/used").is_object()
        })
        .await?;
    env.api(BATCH)
        .create(
            "b",
            batch(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}])),
        )
        .await?;
    env.api(BATCH).until_is("b", "Complete").await.map(drop)
}
