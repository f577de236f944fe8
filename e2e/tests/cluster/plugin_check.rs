//! Tests of what the plugin says about the controllers: `check`, `helm test`, and a status that no
//! controller keeps up to date.

use std::process::Stdio;

use anyhow::{Context, Result};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, Json, TIMEOUT, TestEnv,
    binaries::PLUGIN,
    cases,
    charts::{self, NAMESPACE, helm},
    collasets,
    fixtures::*,
    images,
    kinds::*,
    manifests, pages, poll, root,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use crate::{
    charts::chart,
    plugin::{assert_contains, output, plugin, run_failing, run_json, run_ok},
    plugin_causes::{Breakage, until_explained},
};

cases! {
    Local: [
        a_status_that_the_pods_contradict_is_not_trusted,
        a_watch_shows_each_change_until_the_object_is_deleted,
    ],
    OwnControlPlane: [check_finds_an_original_that_is_still_active],
    OwnNode: [check_and_helm_test_examine_an_installation],
}

/// Runs `check` in all namespaces, and returns its table with single spaces.
async fn check(env: &TestEnv, arguments: &str, code: i32) -> Result<String> {
    let mut check = pages::shell(env, &format!("kubectl drover check {arguments}")).await?;
    let (table, error) = output(&mut check, code).await?;
    Ok(Vec::from_iter((table + &error).split_whitespace()).join(" "))
}

async fn a_status_that_the_pods_contradict_is_not_trusted(env: TestEnv) -> Result<()> {
    let mut controller = env
        .start_with(Binary::CollaSet, &["--leader-elect"])
        .await?;
    env.api(COLLASET)
        .create("s", collaset(2, collasets::idle_containers(NEW)))
        .await?;
    run_ok(&env, "wait collaset/s").await?;
    assert!(run_json(&env, "status collaset/s").await?["noController"].is_null());

    controller.stop().await?;
    let absence = format!(
        "no controller seems to be running: no replica holds the Lease {}/",
        env.namespace
    );
    let status = run_json(&env, "status collaset/s").await?;
    assert_eq!(status["status"], "Healthy");
    assert_contains(status.text("/noController"), &absence);

    for pod in env.api(POD).all().await? {
        env.api(POD).force_delete(pod.name()).await?;
    }
    let contradiction = "only 0 of the 2 pods that it counts are ready";
    assert_contains(&run_ok(&env, "status collaset/s").await?, &absence);
    assert_contains(&run_ok(&env, "status").await?, contradiction);
    let error = run_failing(&env, "wait collaset/s --timeout=3s").await?;
    assert_contains(&error, "is not done after");

    let _controller = env
        .start_with(Binary::CollaSet, &["--leader-elect"])
        .await?;
    run_ok(&env, "wait collaset/s").await?;
    assert_eq!(env.api(POD).all().await?.len(), 2);
    Ok(())
}

async fn a_watch_shows_each_change_until_the_object_is_deleted(env: TestEnv) -> Result<()> {
    let sandboxes = env.api(SANDBOX);
    sandboxes.create("s", sandbox(1)).await?;
    let mut watch = plugin(&env, "status batchsandbox/s --watch")
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut until_row = async |parts: [&str; 2]| loop {
        let line = timeout(TIMEOUT, lines.next_line())
            .await??
            .context("the watch has ended")?;
        if parts.iter().all(|part| line.contains(part)) {
            return anyhow::Ok(());
        }
    };
    until_row(["batchsandbox/s", "no controller has reported"]).await?;
    let _controller = env.start(Binary::Sandbox).await?;
    until_row(["pod/s-0", "Healthy"]).await?;
    sandboxes.patch("s", spec(json!({"replicas": 2}))).await?;
    until_row(["pod/s-1", "Healthy"]).await?;
    sandboxes.delete("s").await?;
    assert_eq!(timeout(TIMEOUT, watch.wait()).await??.code(), Some(1));
    Ok(())
}

async fn check_finds_an_original_that_is_still_active(env: TestEnv) -> Result<()> {
    assert_contains(
        &check(&env, "", 1).await?,
        "none of Drover's controllers was found",
    );
    manifests::install_crds(&env.cluster.client(), &root().join("crds/collaset")).await?;
    assert_contains(
        &check(&env, Binary::CollaSet.name(), 1).await?,
        "Replicas Failed no Deployment and no leader",
    );
    let _controller = env
        .start_with(Binary::CollaSet, &["--leader-elect"])
        .await?;
    env.api(LEASE)
        .until_any("the controller leads", |_| true)
        .await?;
    let table = check(&env, "", 0).await?;
    assert_contains(&table, "Leader Passed");
    assert_contains(&table, "Original Passed");

    let mut original = idle_pod();
    original["metadata"] = json!({"labels": {"control-plane": "kusionstack-kuperator"}});
    env.api(POD).create("kuperator", original).await?;
    env.api(POD)
        .until("kuperator", "runs", |pod| {
            pod["status"]["phase"] == "Running"
        })
        .await?;
    let webhook = "kusionstack-controller-manager-mutating";
    env.cluster_api(MUTATING_WEBHOOK)
        .create(webhook, json!({}))
        .await?;
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/serviceName";
    let removal = json!([{"op": "remove", "path": field}]).to_string();
    env.kubectl(&[
        "patch",
        "crd/collasets.apps.kusionstack.io",
        "--type=json",
        "-p",
        &removal,
    ])
    .await?;
    let table = check(&env, "", 1).await?;
    for part in [
        "is running in the pod",
        webhook,
        "drops the fields spec.serviceName;",
        "2 of the checks failed",
    ] {
        assert_contains(&table, part);
    }
    Ok(())
}

async fn check_and_helm_test_examine_an_installation(env: TestEnv) -> Result<()> {
    let (binary, name) = (Binary::Batch, Binary::Batch.name());
    charts::prepare(&env, binary).await?;
    images::load(&env, PLUGIN).await?;
    let helm = async |args: &[&str], values: Value| {
        helm(
            &env.cluster,
            &[args, &["--namespace", NAMESPACE]].concat(),
            &values,
        )
        .await
    };
    let install = ["upgrade", "--install", name, &chart(binary), "--wait"];
    helm(&install, json!({"networkPolicy": {"enabled": true}})).await?;
    let log = helm(&["test", name, "--logs"], Value::Null).await?;
    assert_eq!(log.matches(" Passed ").count(), 6, "{log}");

    // By default the chart withholds the permission to read Secrets.
    let job = json!({"name": "a", "payloadSecretRef": {"name": "missing", "key": "k"}});
    let breakage = Breakage {
        kind: BATCH,
        name: "secret",
        object: batch(json!([job])),
        phrases: &[
            "the Secret missing",
            "set the chart's value allowSecrets to true",
        ],
    };
    until_explained(&env, vec![breakage]).await?;

    let role = format!("clusterrole/{NAMESPACE}:{name}");
    let removal = r#"[{"op": "remove", "path": "/rules/1"}]"#;
    env.kubectl(&["patch", &role, "--type=json", "-p", removal])
        .await?;
    let is_refused = || async { Ok(check(&env, "", 1).await.ok()) };
    let table = poll("the permission is missed", is_refused).await?;
    assert_contains(&table, "may not patch radixbatches/status drover-batch");
    assert!(helm(&["test", name], Value::Null).await.is_err());

    // A release for one namespace may read nothing outside namespaces.
    helm(&install, json!({"watchNamespace": env.namespace})).await?;
    let log = helm(&["test", name, "--logs"], Value::Null).await?;
    assert_eq!(
        (
            log.matches(" Passed ").count(),
            log.matches(" Skipped ").count()
        ),
        (4, 2),
        "{log}"
    );

    env.kubectl(&[
        "scale",
        "deployment",
        name,
        "--namespace",
        NAMESPACE,
        "--replicas=0",
    ])
    .await?;
    let has_no_leader = || async {
        Ok(check(&env, name, 1)
            .await
            .ok()
            .filter(|it| it.contains("no replica holds the Lease")))
    };
    assert_contains(
        &poll("the leader stops", has_no_leader).await?,
        "Leader Failed",
    );
    Ok(())
}
