//! Tests of `kubectl drover` against the controllers.

use std::{ffi::OsStr, fs, os::unix::fs::symlink, process::Stdio};

use anyhow::{Context, Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary::*,
    Json, Lab, TIMEOUT,
    binaries::PLUGIN,
    cases,
    faults::{Fault, Proxy},
    fixtures::*,
    kinds::*,
    manifests, poll, root,
    sandboxes::{POOL_NAME, pool, pooled},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
    time::timeout,
};

use crate::{batch::phases, pause::SnapshotRegistry};

cases! {
    Namespace: [a_batch_is_stopped_and_its_failed_job_restarted, trees_reach_the_pods_of_pools_and_claims],
    Local: [kubectl_runs_it_and_asks_it_for_completions],
    LocalKubelet: [a_stuck_rollout_is_explained_paused_and_awaited, a_sandbox_is_paused_at_the_second_try_and_resumed],
    OwnControlPlane: [one_crd_is_enough_and_a_patch_is_for_the_spec_that_was_read],
}

fn command(lab: &Lab, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env("KUBECONFIG", lab.cluster.kubeconfig())
        .env("HOME", lab.cluster.directory())
        .kill_on_drop(true);
    command
}

fn plugin(lab: &Lab, line: &str) -> Command {
    let mut command = command(lab, lab.binaries.join(PLUGIN));
    command.args(["-n", &lab.namespace]).args(line.split(' '));
    command
}

/// Checks that the plugin exits with `code`, and returns its standard output and standard error.
async fn output(command: &mut Command, code: i32) -> Result<(String, String)> {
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

async fn succeeds(lab: &Lab, line: &str) -> Result<String> {
    Ok(output(&mut plugin(lab, line), 0).await?.0)
}

/// Returns the last line of the plugin's standard error.
async fn fails(lab: &Lab, line: &str) -> Result<String> {
    Ok(output(&mut plugin(lab, line), 1)
        .await?
        .1
        .lines()
        .last()
        .unwrap_or_default()
        .to_owned())
}

async fn json_of(lab: &Lab, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        &succeeds(lab, &format!("{line} -o json")).await?,
    )?)
}

/// Runs a `wait` as [`output`] does, and makes `change` only once the plugin is waiting.
async fn wait_during(
    lab: &Lab,
    target: &str,
    change: impl Future<Output = Result<()>>,
    code: i32,
) -> Result<String> {
    let mut child = plugin(lab, &format!("wait {target}"))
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
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

async fn a_batch_is_stopped_and_its_failed_job_restarted(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let jobs = json!([
        job("good", "exit 0"),
        job("bad", "exit 3"),
        job("long", IDLE)
    ]);
    lab.of(BATCH).create("b", batch(jobs)).await?;
    lab.of(BATCH)
        .until("b", "has one job left", |b| {
            phases(b) == ["Succeeded", "Failed", "Running"]
        })
        .await?;
    let stop = async {
        assert_eq!(
            succeeds(&lab, "stop rb/b").await?,
            "radixbatch/b stop requested for job long\n"
        );
        Ok(())
    };
    let said = wait_during(&lab, "rb/b", stop, 1).await?;
    assert_has(&said, "waiting: 2/3 jobs");
    assert_has(&said, "error: radixbatch/b has failed: pod b-bad-");
    assert_has(&said, ", container c: exited with code 3");

    let tree = json_of(&lab, "status radixbatch b").await?;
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

    let mut corrected = lab.of(BATCH).get("b").await?.at("/spec/jobs").clone();
    corrected[1] = job("bad", "exit 0");
    lab.of(BATCH)
        .patch("b", spec(json!({"jobs": corrected})))
        .await?;
    assert_has(
        &succeeds(&lab, "restart rb/b --failed").await?,
        "restart requested for job bad",
    );
    assert_has(
        &fails(&lab, "wait rb/b").await?,
        "has failed: 2 succeeded, 0 failed, 1 stopped",
    );
    assert_has(
        &succeeds(&lab, "restart rb/b --failed").await?,
        "unchanged: no job has failed",
    );
    succeeds(&lab, "restart rb/b --job long").await?;
    lab.of(BATCH)
        .until("b", "runs the stopped job", |b| {
            phases(b) == ["Succeeded", "Succeeded", "Running"]
        })
        .await
        .map(drop)
}

async fn a_stuck_rollout_is_explained_paused_and_awaited(lab: Lab) -> Result<()> {
    // The image is on the node's own registry, which answers that it has no such image.
    const MISSING: &str = "localhost:5000/absent:1";
    let _controller = lab.start(CollaSet).await?;
    let web = |image| collaset(1, json!([container("app", image, IDLE)]));
    lab.of(COLLASET).create("web", web(MISSING)).await?;
    lab.of(COLLASET)
        .until("web", "cannot pull", |set| {
            set.condition("Ready").text("/reason").contains("ImagePull")
        })
        .await?;
    let cause = format!(
        "pod {}, container app: image not found: {MISSING}",
        lab.of(POD).all().await?[0].name()
    );
    assert_eq!(
        succeeds(&lab, "status cls/web").await?.lines().next(),
        Some(&*cause)
    );
    assert_has(&succeeds(&lab, "status").await?, &cause);
    let late = fails(&lab, "wait cls/web --timeout=3s").await?;
    assert_eq!(
        late,
        format!("error: collaset/web is not done after 3s: 0/1 pods; {cause}")
    );

    assert_eq!(
        succeeds(&lab, "pause cls/web").await?,
        "collaset/web paused\n"
    );
    lab.of(COLLASET).patch("web", web(NEW)).await?;
    lab.of(COLLASET).until_is("web", "Paused").await?;
    assert_eq!(
        json_of(&lab, "status cls/web").await?["status"],
        "Suspended"
    );
    wait_during(
        &lab,
        "cls/web",
        async { succeeds(&lab, "resume cls/web").await.map(drop) },
        0,
    )
    .await?;
    assert!(lab.of(COLLASET).get("web").await?.is("Ready"));
    Ok(())
}

async fn trees_reach_the_pods_of_pools_and_claims(lab: Lab) -> Result<()> {
    let _controllers = (lab.start(Sandbox).await?, lab.start(ClaimSet).await?);
    lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    lab.of(SANDBOX).create("s", pooled(1)).await?;
    lab.of(POD).create("warm", idle_pool_pod()).await?;
    lab.of(CLAIM_SET).create("tenant", claim_set(1)).await?;
    for target in ["bsbx/s", "pool/p", "cnclaimset/tenant"] {
        succeeds(&lab, &format!("wait {target}")).await?;
    }
    let pooled_pod = lab.of(POD).all().await?.remove(0);
    assert_eq!(
        json_of(&lab, "status bsbx/s")
            .await?
            .text("/children/0/name"),
        pooled_pod.name()
    );
    assert_eq!(
        json_of(&lab, "status cnclaimset/tenant")
            .await?
            .text("/children/0/children/0/name"),
        "warm"
    );
    let rows = json_of(&lab, "status").await?;
    let rows: Vec<_> = rows
        .list("")
        .iter()
        .map(|row| (row.text("/kind"), row.text("/status")))
        .collect();
    assert_eq!(
        rows,
        ["BatchSandbox", "Pool", "CNClaimSet", "CNClaim"].map(|kind| (kind, "Healthy"))
    );

    lab.of(SANDBOX).create("late", pooled(1)).await?;
    let said = wait_during(&lab, "bsbx/late", lab.of(SANDBOX).delete("late"), 1).await?;
    assert_has(&said, "error: batchsandbox/late was deleted");
    assert_has(
        &fails(&lab, "wait bsbx/late").await?,
        "batchsandbox/late is not found in namespace",
    );
    Ok(())
}

async fn a_sandbox_is_paused_at_the_second_try_and_resumed(lab: Lab) -> Result<()> {
    let without_registry = lab.start(Sandbox).await?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    succeeds(&lab, "wait bsbx/s").await?;
    succeeds(&lab, "pause bsbx/s").await?;
    assert_has(&fails(&lab, "wait bsbx/s").await?, "registry");
    drop(without_registry);

    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    assert_eq!(
        succeeds(&lab, "pause bsbx/s").await?,
        "batchsandbox/s pause requested\n"
    );
    assert_eq!(json_of(&lab, "wait bsbx/s").await?["status"], "Suspended");
    assert_has(
        &succeeds(&lab, "status bsbx/s").await?,
        "sandboxsnapshot/s-pause",
    );
    succeeds(&lab, "resume bsbx/s").await?;
    assert_eq!(json_of(&lab, "wait bsbx/s").await?["status"], "Healthy");
    Ok(())
}

async fn kubectl_runs_it_and_asks_it_for_completions(lab: Lab) -> Result<()> {
    let path = tempfile::tempdir()?;
    for name in [PLUGIN, "kubectl_complete-drover"] {
        symlink(lab.binaries.join(PLUGIN), path.path().join(name))?;
    }
    let kubectl = async |args: &[&str]| {
        let mut kubectl = command(&lab, lab.cluster.kubectl().context("no kubectl")?);
        anyhow::Ok(
            output(kubectl.env("PATH", path.path()).args(args), 0)
                .await?
                .0,
        )
    };
    lab.of(BATCH)
        .create("unserved", batch(json!([{"name": "x"}])))
        .await?;
    let table = kubectl(&["drover", "status", "-A"]).await?;
    let row = table
        .lines()
        .find(|row| row.starts_with(&lab.namespace))
        .context("no row")?;
    assert_has(row, "radixbatch/unserved");
    assert_has(
        &kubectl(&[
            "__complete",
            "drover",
            "stop",
            "-n",
            &lab.namespace,
            "rb/un",
        ])
        .await?,
        "rb/unserved\n",
    );
    Ok(())
}

async fn one_crd_is_enough_and_a_patch_is_for_the_spec_that_was_read(lab: Lab) -> Result<()> {
    assert_eq!(
        fails(&lab, "status").await?,
        "error: the cluster has none of Drover's CRDs"
    );
    manifests::install_crds(&lab.cluster.client(), &root().join("crds/batch")).await?;
    lab.of(BATCH)
        .create("b", batch(json!([{"name": "x"}])))
        .await?;
    let (table, warnings) = output(&mut plugin(&lab, "status"), 0).await?;
    assert_has(&table, "no controller has reported on it yet");
    assert_eq!(warnings, "");
    assert_has(
        &fails(&lab, "status pool/p").await?,
        "does not have the CRD pools.sandbox.opensandbox.io",
    );

    assert_has(&fails(&lab, "status --as reader").await?, "is forbidden");
    let rbac = |kind: &str, mut object: Value| {
        (object["apiVersion"], object["kind"]) =
            (json!("rbac.authorization.k8s.io/v1"), json!(kind));
        object["metadata"] = json!({"name": "reader"});
        object
    };
    let rules = json!([{"apiGroups": ["radix.equinor.com"], "resources": ["radixbatches"], "verbs": ["get", "list"]}]);
    let binding = json!({"roleRef": {"kind": "Role", "name": "reader"}, "subjects": [{"kind": "User", "name": "reader"}]});
    lab.apply(vec![
        rbac("Role", json!({"rules": rules})),
        rbac("RoleBinding", binding),
    ])
    .await?;
    let as_reader = || async {
        Ok(output(&mut plugin(&lab, "status --as reader"), 0)
            .await
            .ok())
    };
    let (table, warnings) = poll("the role to take effect", as_reader).await?;
    assert_has(&table, "radixbatch/b");
    assert_has(&warnings, "warning: cannot list pods: pods is forbidden");
    assert_has(
        &fails(&lab, "wait rb/b --as reader").await?,
        "cannot watch radixbatch/b",
    );
    assert_has(
        &fails(&lab, "stop rb/b --as reader").await?,
        "cannot change radixbatch/b",
    );

    // The proxy withholds the patch, so that other writes come between the read and the patch.
    let proxy = Proxy::start(&lab).await?;
    let mut files = fs::read_dir(lab.cluster.directory())?.flatten();
    let kubeconfig = files
        .find(|file| file.file_name().to_string_lossy().starts_with("proxy-"))
        .context("no proxy")?;
    proxy.schedule(&[(0, Fault::LandLate)]);
    output(
        plugin(&lab, "stop rb/b --kubeconfig").arg(kubeconfig.path()),
        1,
    )
    .await?;
    lab.of(BATCH)
        .patch_subresource("b", "status", json!({"status": {"message": "new"}}))
        .await?;
    assert_eq!(proxy.deliver_withheld().await?, [200]);
    lab.of(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "y"}]})))
        .await?;
    assert_eq!(proxy.deliver_withheld().await?, [422]);
    assert_eq!(
        lab.of(BATCH).get("b").await?.at("/spec/jobs"),
        &json!([{"name": "y"}])
    );
    Ok(())
}
