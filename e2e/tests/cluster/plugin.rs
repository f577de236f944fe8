//! Tests of `kubectl drover` against the controllers.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use std::{ffi::OsStr, fs, os::unix::fs::symlink, process::Stdio};

use anyhow::{Context, Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary::*,
    Json, TIMEOUT, TestEnv,
    binaries::PLUGIN,
    cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    manifests, poll, root,
    sandboxes::{POOL_NAME, pool, pooled_sandbox},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
    time::timeout,
};

use crate::{batch::phases, pause::SnapshotRegistry};

cases! {
    Namespace: [
        a_batch_is_stopped_and_its_failed_job_restarted,
        status_shows_the_pods_of_pooled_sandboxes_and_claims,
    ],
    Local: [kubectl_runs_the_plugin_and_gets_completions_from_it],
    LocalKubelet: [
        a_stuck_rollout_is_explained_paused_and_awaited,
        a_sandbox_is_paused_at_the_second_try_and_resumed,
    ],
    OwnControlPlane: [the_plugin_works_with_one_crd_and_patches_only_the_spec_that_it_read],
}

fn command(env: &TestEnv, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env("KUBECONFIG", env.cluster.kubeconfig())
        .env("HOME", env.cluster.directory())
        .kill_on_drop(true);
    command
}

pub fn plugin(env: &TestEnv, line: &str) -> Command {
    let mut command = command(env, env.binaries.join(PLUGIN));
    command.args(["-n", &env.namespace]).args(line.split(' '));
    // Some commands run kubectl.
    if let Some(directory) = env
        .cluster
        .kubectl()
        .and_then(|it| Some(it.parent()?.to_owned()))
    {
        command.env("PATH", directory);
    }
    command
}

/// Checks that the plugin exits with `code`, and returns its standard output and standard error.
pub async fn output(command: &mut Command, code: i32) -> Result<(String, String)> {
    let output = timeout(TIMEOUT, command.output())
        .await
        .with_context(|| format!("{command:?} did not end"))??;
    let (out, err) = (
        String::from_utf8(output.stdout)?,
        String::from_utf8(output.stderr)?,
    );
    ensure!(
        output.status.code() == Some(code),
        "{command:?} ended with {}:\n{out}{err}",
        output.status
    );
    Ok((out, err))
}

/// Runs the plugin, checks that it succeeds, and returns its standard output.
pub async fn run_ok(env: &TestEnv, line: &str) -> Result<String> {
    Ok(output(&mut plugin(env, line), 0).await?.0)
}

/// Runs the plugin, checks that it fails, and returns the last line of its standard error.
pub async fn run_failing(env: &TestEnv, line: &str) -> Result<String> {
    Ok(output(&mut plugin(env, line), 1)
        .await?
        .1
        .lines()
        .last()
        .unwrap_or_default()
        .to_owned())
}

pub async fn run_json(env: &TestEnv, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        &run_ok(env, &format!("{line} -o json")).await?,
    )?)
}

/// Runs `kubectl drover wait`, and makes `change` only once the plugin is waiting. Checks that the
/// plugin exits with `code`, and returns its standard error.
async fn wait_during(
    env: &TestEnv,
    target: &str,
    change: impl Future<Output = Result<()>>,
    code: i32,
) -> Result<String> {
    let mut child = plugin(env, &format!("wait {target}"))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut stderr, mut err) = (
        BufReader::new(child.stderr.take().context("no stderr")?),
        String::new(),
    );
    timeout(TIMEOUT, stderr.read_line(&mut err)).await??;
    ensure!(err.starts_with("waiting: "), "{err}");
    change.await?;
    timeout(TIMEOUT, stderr.read_to_string(&mut err)).await??;
    ensure!(child.wait().await?.code() == Some(code), "{err}");
    Ok(err)
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

async fn a_batch_is_stopped_and_its_failed_job_restarted(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let jobs = json!([
        job("good", "exit 0"),
        job("bad", "exit 3"),
        job("long", IDLE_SCRIPT)
    ]);
    env.api(BATCH).create("b", batch(jobs)).await?;
    env.api(BATCH)
        .until("b", "has one job left", |b| {
            phases(b) == ["Succeeded", "Failed", "Running"]
        })
        .await?;
    let stop = async {
        assert_eq!(
            run_ok(&env, "stop rb/b").await?,
            "radixbatch/b stop requested for job long\n"
        );
        Ok(())
    };
    let stderr_text = wait_during(&env, "rb/b", stop, 1).await?;
    assert_contains(&stderr_text, "waiting: 2/3 jobs");
    assert_contains(&stderr_text, "error: radixbatch/b has failed: pod b-bad-");
    assert_contains(&stderr_text, ", container c: exited with code 3");

    let tree = run_json(&env, "status radixbatch b").await?;
    let jobs: Vec<_> = tree
        .list("/children")
        .iter()
        .map(|job| (job.text("/name"), job.text("/status")))
        .collect();
    assert_eq!(
        jobs,
        [
            ("b-good", "Healthy"),
            ("b-bad", "Degraded"),
            ("b-long", "Suspended")
        ]
    );
    assert_eq!(
        (
            tree.text("/children/0/message"),
            tree.text("/children/1/children/0/kind")
        ),
        ("succeeded", "Pod")
    );

    let mut corrected = env.api(BATCH).get("b").await?.at("/spec/jobs").clone();
    corrected[1] = job("bad", "exit 0");
    env.api(BATCH)
        .patch("b", spec(json!({"jobs": corrected})))
        .await?;
    assert_contains(
        &run_ok(&env, "restart rb/b --failed").await?,
        "restart requested for job bad",
    );
    assert_contains(
        &run_failing(&env, "wait rb/b").await?,
        "has failed: 2 succeeded, 0 failed, 1 stopped",
    );
    assert_contains(
        &run_ok(&env, "restart rb/b --failed").await?,
        "unchanged: no job has failed",
    );
    run_ok(&env, "restart rb/b --job long").await?;
    env.api(BATCH)
        .until("b", "runs the stopped job", |b| {
            phases(b) == ["Succeeded", "Succeeded", "Running"]
        })
        .await
        .map(drop)
}

async fn a_stuck_rollout_is_explained_paused_and_awaited(env: TestEnv) -> Result<()> {
    // The image is on the node's own registry, which answers that it has no such image.
    const MISSING: &str = "localhost:5000/absent:1";
    let _controller = env.start(CollaSet).await?;
    let web = |image| collaset(1, json!([container("app", image, IDLE_SCRIPT)]));
    env.api(COLLASET).create("web", web(MISSING)).await?;
    env.api(COLLASET)
        .until("web", "reports the image pull error", |set| {
            set.condition("Ready").text("/reason").contains("ImagePull")
        })
        .await?;
    let cause = format!(
        "pod {}, container app: image not found: {MISSING}",
        env.api(POD).all().await?[0].name()
    );
    assert_eq!(
        run_ok(&env, "status cls/web").await?.lines().next(),
        Some(&*cause)
    );
    assert_contains(&run_ok(&env, "status").await?, &cause);
    let timeout_error = run_failing(&env, "wait cls/web --timeout=3s").await?;
    assert_eq!(
        timeout_error,
        format!("error: collaset/web is not done after 3s: 0/1 pods; {cause}")
    );

    assert_eq!(
        run_ok(&env, "pause cls/web").await?,
        "collaset/web paused\n"
    );
    env.api(COLLASET).patch("web", web(NEW)).await?;
    env.api(COLLASET).until_is("web", "Paused").await?;
    assert_eq!(
        run_json(&env, "status cls/web").await?["status"],
        "Suspended"
    );
    wait_during(
        &env,
        "cls/web",
        async { run_ok(&env, "resume cls/web").await.map(drop) },
        0,
    )
    .await?;
    assert!(env.api(COLLASET).get("web").await?.is("Ready"));
    Ok(())
}

async fn status_shows_the_pods_of_pooled_sandboxes_and_claims(env: TestEnv) -> Result<()> {
    let _controllers = (env.start(Sandbox).await?, env.start(ClaimSet).await?);
    env.api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    env.api(SANDBOX).create("s", pooled_sandbox(1)).await?;
    env.api(POD).create("warm", idle_pool_pod()).await?;
    env.api(CLAIM_SET).create("tenant", claim_set(1)).await?;
    for target in ["bsbx/s", "pool/p", "cnclaimset/tenant"] {
        run_ok(&env, &format!("wait {target}")).await?;
    }
    let pooled_pod = env.api(POD).all().await?.remove(0);
    assert_eq!(
        run_json(&env, "status bsbx/s")
            .await?
            .text("/children/0/name"),
        pooled_pod.name()
    );
    assert_eq!(
        run_json(&env, "status cnclaimset/tenant")
            .await?
            .text("/children/0/children/0/name"),
        "warm"
    );
    let rows = run_json(&env, "status").await?;
    let rows: Vec<_> = rows
        .list("")
        .iter()
        .map(|row| (row.text("/kind"), row.text("/status")))
        .collect();
    assert_eq!(
        rows,
        ["BatchSandbox", "Pool", "CNClaimSet", "CNClaim"].map(|kind| (kind, "Healthy"))
    );

    env.api(SANDBOX).create("late", pooled_sandbox(1)).await?;
    let stderr_text = wait_during(&env, "bsbx/late", env.api(SANDBOX).delete("late"), 1).await?;
    assert_contains(&stderr_text, "error: batchsandbox/late was deleted");
    assert_contains(
        &run_failing(&env, "wait bsbx/late").await?,
        "batchsandbox/late is not found in namespace",
    );
    Ok(())
}

async fn a_sandbox_is_paused_at_the_second_try_and_resumed(env: TestEnv) -> Result<()> {
    let without_registry = env.start(Sandbox).await?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    run_ok(&env, "wait bsbx/s").await?;
    run_ok(&env, "pause bsbx/s").await?;
    assert_contains(&run_failing(&env, "wait bsbx/s").await?, "registry");
    drop(without_registry);

    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    assert_eq!(
        run_ok(&env, "pause bsbx/s").await?,
        "batchsandbox/s pause requested\n"
    );
    assert_eq!(run_json(&env, "wait bsbx/s").await?["status"], "Suspended");
    assert_contains(
        &run_ok(&env, "status bsbx/s").await?,
        "sandboxsnapshot/s-pause",
    );
    run_ok(&env, "resume bsbx/s").await?;
    assert_eq!(run_json(&env, "wait bsbx/s").await?["status"], "Healthy");
    Ok(())
}

async fn kubectl_runs_the_plugin_and_gets_completions_from_it(env: TestEnv) -> Result<()> {
    let path = tempfile::tempdir()?;
    for name in [PLUGIN, "kubectl_complete-drover"] {
        symlink(env.binaries.join(PLUGIN), path.path().join(name))?;
    }
    let kubectl = async |args: &[&str]| {
        let mut kubectl = command(&env, env.cluster.kubectl().context("no kubectl")?);
        anyhow::Ok(
            output(kubectl.env("PATH", path.path()).args(args), 0)
                .await?
                .0,
        )
    };
    env.api(BATCH)
        .create("unserved", batch(json!([{"name": "x"}])))
        .await?;
    let table = kubectl(&["drover", "status", "-A"]).await?;
    let row = table
        .lines()
        .find(|row| row.starts_with(&env.namespace))
        .context("no row")?;
    assert_contains(row, "radixbatch/unserved");
    assert_contains(
        &kubectl(&[
            "__complete",
            "drover",
            "stop",
            "-n",
            &env.namespace,
            "rb/un",
        ])
        .await?,
        "rb/unserved\n",
    );
    Ok(())
}

async fn the_plugin_works_with_one_crd_and_patches_only_the_spec_that_it_read(
    env: TestEnv,
) -> Result<()> {
    assert_eq!(
        run_failing(&env, "status").await?,
        "error: the cluster has none of Drover's CRDs"
    );
    manifests::install_crds(&env.cluster.client(), &root().join("crds/batch")).await?;
    env.api(BATCH)
        .create("b", batch(json!([{"name": "x"}])))
        .await?;
    let (table, warnings) = output(&mut plugin(&env, "status"), 0).await?;
    assert_contains(&table, "no controller has reported on it yet");
    assert_eq!(warnings, "");
    assert_contains(
        &run_failing(&env, "status pool/p").await?,
        "does not have the CRD pools.sandbox.opensandbox.io",
    );

    assert_contains(
        &run_failing(&env, "status --as reader").await?,
        "is forbidden",
    );
    let rbac = |kind: &str, mut object: Value| {
        (object["apiVersion"], object["kind"]) =
            (json!("rbac.authorization.k8s.io/v1"), json!(kind));
        object["metadata"] = json!({"name": "reader"});
        object
    };
    let rules = json!([{"apiGroups": ["radix.equinor.com"], "resources": ["radixbatches"], "verbs": ["get", "list"]}]);
    let binding = json!({"roleRef": {"kind": "Role", "name": "reader"}, "subjects": [{"kind": "User", "name": "reader"}]});
    env.apply(vec![
        rbac("Role", json!({"rules": rules})),
        rbac("RoleBinding", binding),
    ])
    .await?;
    let as_reader = || async {
        Ok(output(&mut plugin(&env, "status --as reader"), 0)
            .await
            .ok())
    };
    let (table, warnings) = poll("the role to take effect", as_reader).await?;
    assert_contains(&table, "radixbatch/b");
    assert_contains(&warnings, "warning: cannot list pods: pods is forbidden");
    assert_contains(
        &run_failing(&env, "wait rb/b --as reader").await?,
        "cannot watch radixbatch/b",
    );
    assert_contains(
        &run_failing(&env, "stop rb/b --as reader").await?,
        "cannot change radixbatch/b",
    );

    // The proxy withholds the patch, so that other writes come between the read and the patch.
    let proxy = Proxy::start(&env).await?;
    let mut files = fs::read_dir(env.cluster.directory())?.flatten();
    let kubeconfig = files
        .find(|file| file.file_name().to_string_lossy().starts_with("proxy-"))
        .context("no proxy")?;
    proxy.schedule(&[(0, Fault::LandLate)]);
    output(
        plugin(&env, "stop rb/b --kubeconfig").arg(kubeconfig.path()),
        1,
    )
    .await?;
    env.api(BATCH)
        .patch_subresource("b", "status", json!({"status": {"message": "new"}}))
        .await?;
    assert_eq!(proxy.deliver_withheld().await?, [200]);
    env.api(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "y"}]})))
        .await?;
    assert_eq!(proxy.deliver_withheld().await?, [422]);
    assert_eq!(
        env.api(BATCH).get("b").await?.at("/spec/jobs"),
        &json!([{"name": "y"}])
    );
    Ok(())
}
