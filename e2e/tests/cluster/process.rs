//! Tests of what every controller does as a process.

use std::{fs, net::TcpListener, path::Path};

use anyhow::Result;
use drover_e2e::{Binary, TIMEOUT, TestEnv, cases, fixtures::*, kinds::*};
use serde_json::json;

cases! {
    Namespace: [
        a_missing_cluster_is_reported_in_one_line,
        a_taken_port_is_reported_in_one_line,
        a_controller_serves_probes_and_metrics_and_stops_cleanly,
        a_controller_acts_only_on_its_namespace_and_label_selector,
    ],
    OwnControlPlane: [missing_crds_are_reported_in_one_line],
}

const NO_PORTS: [&str; 2] = ["--metrics-bind-address=0", "--health-probe-bind-address=0"];

/// Runs a controller that is expected to fail, and returns the one line that it prints.
async fn fatal_error(
    env: &TestEnv,
    binary: Binary,
    kubeconfig: Option<&Path>,
    args: &[&str],
) -> Result<String> {
    let mut command = tokio::process::Command::new(env.binaries.join(binary.name()));
    command
        .args(args)
        .env_clear()
        .env("HOME", env.cluster.directory())
        .envs(kubeconfig.map(|path| ("KUBECONFIG", path)));
    let output = tokio::time::timeout(TIMEOUT, command.kill_on_drop(true).output()).await??;
    let message = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(
        (output.status.code(), message.lines().count()),
        (Some(1), 1),
        "{message}"
    );
    Ok(message)
}

async fn a_missing_cluster_is_reported_in_one_line(env: TestEnv) -> Result<()> {
    // The socket is bound but not listening, so no other process can take the port and connections
    // are refused.
    let unlistening = tokio::net::TcpSocket::new_v4()?;
    unlistening.bind("127.0.0.1:0".parse()?)?;
    let server = format!("https://{}", unlistening.local_addr()?);
    let kubeconfig = tempfile::NamedTempFile::new()?;
    let cluster =
        json!({"name": "c", "cluster": {"server": server, "insecure-skip-tls-verify": true}});
    let config = json!({"current-context": "c", "clusters": [cluster], "contexts": [{"name": "c", "context": {"cluster": "c"}}]});
    fs::write(&kubeconfig, config.to_string())?;

    for binary in Binary::ALL {
        assert!(
            fatal_error(&env, binary, None, &[])
                .await?
                .contains("no cluster to connect to: pass --kubeconfig")
        );
        let message = fatal_error(&env, binary, Some(kubeconfig.path()), &[]).await?;
        assert!(
            message.contains(&format!("cannot reach the API server at {server}"))
                && message.contains("refused"),
            "{message}"
        );
    }
    Ok(())
}

async fn missing_crds_are_reported_in_one_line(env: TestEnv) -> Result<()> {
    for binary in Binary::ALL {
        let message = fatal_error(&env, binary, Some(env.cluster.kubeconfig()), &NO_PORTS).await?;
        assert!(
            message.contains("is not installed")
                && message.ends_with(&format!("-f crds/{}/\n", binary.short_name())),
            "{message}"
        );
    }
    Ok(())
}

async fn a_taken_port_is_reported_in_one_line(env: TestEnv) -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let args = [
        &format!("--metrics-bind-address={}", taken.local_addr()?),
        NO_PORTS[1],
        "--namespace",
        &env.namespace,
    ];
    assert!(
        fatal_error(&env, Binary::Sandbox, Some(env.cluster.kubeconfig()), &args)
            .await?
            .contains("set --metrics-bind-address")
    );
    Ok(())
}

async fn a_controller_serves_probes_and_metrics_and_stops_cleanly(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Binary::Sandbox).await?;
    assert_eq!(
        (
            controller.probe("/healthz").await?,
            controller.probe("/metrics").await?
        ),
        (200, 404)
    );
    env.api(SANDBOX).create("s", sandbox(0)).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert!(
        controller
            .metric(
                r#"controller_runtime_reconcile_total{controller="batchsandbox",result="success"}"#
            )
            .await?
            >= 1.0
    );
    assert!(
        controller
            .metric(r#"rest_client_requests_total{code="200""#)
            .await?
            >= 3.0
    );
    assert_eq!(
        controller
            .metric("controller_runtime_reconcile_errors_total")
            .await?,
        0.0
    );

    assert!(controller.stop().await?.success());
    assert!(
        controller
            .log()?
            .iter()
            .all(|line| line["level"] == "INFO" || line["level"] == "DEBUG")
    );
    Ok(())
}

async fn a_controller_acts_only_on_its_namespace_and_label_selector(env: TestEnv) -> Result<()> {
    let elsewhere = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
    let labelled =
        |shard: &str| json!({"metadata": {"labels": {"shard": shard}}, "spec": sandbox(0)["spec"]});
    elsewhere.api(SANDBOX).create("a", labelled("a")).await?;
    for shard in ["a", "b"] {
        env.api(SANDBOX).create(shard, labelled(shard)).await?;
    }
    let first = env
        .start_with(
            Binary::Sandbox,
            &["--leader-elect", "--watch-label-selector=shard=a"],
        )
        .await?;
    env.api(SANDBOX).until_is("a", "AllReady").await?;
    first.until_idle_after_reconciles(1.0).await?;
    let untouched = [
        elsewhere.api(SANDBOX).get("a").await?,
        env.api(SANDBOX).get("b").await?,
    ];
    elsewhere.remove().await?;
    assert_eq!(
        untouched.map(|mut sandbox| sandbox["status"]["observedGeneration"].take()),
        [-1, -1]
    );

    // Another selector has another Lease, so both replicas lead.
    let _second = env
        .start_with(
            Binary::Sandbox,
            &["--leader-elect", "--watch-label-selector=shard notin (a)"],
        )
        .await?;
    env.api(SANDBOX).until_is("b", "AllReady").await?;
    assert_eq!(env.api(LEASE).all().await?.len(), 2);
    Ok(())
}
