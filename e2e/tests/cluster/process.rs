//! Tests of what every controller does as a process.

use std::{fs, net::TcpListener, path::Path};

use anyhow::Result;
use drover_e2e::{Binary, Lab, TIMEOUT, cases, fixtures::*, kinds::*};
use serde_json::json;

cases! {
    Namespace: [
        says_in_one_line_that_there_is_no_cluster,
        says_in_one_line_that_its_port_is_taken,
        serves_probes_and_metrics_and_stops_cleanly,
        acts_only_on_its_namespace_and_its_labels,
    ],
    OwnControlPlane: [says_in_one_line_that_its_crds_are_missing],
}

const NO_PORTS: [&str; 2] = ["--metrics-bind-address=0", "--health-probe-bind-address=0"];

/// Runs a controller that is to fail, and returns the one line that it prints.
async fn fatal_error(
    lab: &Lab,
    binary: Binary,
    kubeconfig: Option<&Path>,
    args: &[&str],
) -> Result<String> {
    let mut command = tokio::process::Command::new(lab.binaries.join(binary.name()));
    command
        .args(args)
        .env_clear()
        .env("HOME", lab.cluster.directory())
        .envs(kubeconfig.map(|path| ("KUBECONFIG", path)));
    let output = tokio::time::timeout(TIMEOUT, command.kill_on_drop(true).output()).await??;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(
        (output.status.code(), said.lines().count()),
        (Some(1), 1),
        "{said}"
    );
    Ok(said)
}

async fn says_in_one_line_that_there_is_no_cluster(lab: Lab) -> Result<()> {
    // The socket is bound but not listening, so no other process can take the port and connections
    // are refused.
    let deaf = tokio::net::TcpSocket::new_v4()?;
    deaf.bind("127.0.0.1:0".parse()?)?;
    let server = format!("https://{}", deaf.local_addr()?);
    let kubeconfig = tempfile::NamedTempFile::new()?;
    let cluster =
        json!({"name": "c", "cluster": {"server": server, "insecure-skip-tls-verify": true}});
    let config = json!({"current-context": "c", "clusters": [cluster], "contexts": [{"name": "c", "context": {"cluster": "c"}}]});
    fs::write(&kubeconfig, config.to_string())?;

    for binary in Binary::ALL {
        assert!(
            fatal_error(&lab, binary, None, &[])
                .await?
                .contains("no cluster to connect to: pass --kubeconfig")
        );
        let said = fatal_error(&lab, binary, Some(kubeconfig.path()), &[]).await?;
        assert!(
            said.contains(&format!("cannot reach the API server at {server}"))
                && said.contains("refused"),
            "{said}"
        );
    }
    Ok(())
}

async fn says_in_one_line_that_its_crds_are_missing(lab: Lab) -> Result<()> {
    for binary in Binary::ALL {
        let said = fatal_error(&lab, binary, Some(lab.cluster.kubeconfig()), &NO_PORTS).await?;
        assert!(
            said.contains("is not installed")
                && said.ends_with(&format!("-f crds/{}/\n", binary.topic())),
            "{said}"
        );
    }
    Ok(())
}

async fn says_in_one_line_that_its_port_is_taken(lab: Lab) -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let args = [
        &format!("--metrics-bind-address={}", taken.local_addr()?),
        NO_PORTS[1],
        "--namespace",
        &lab.namespace,
    ];
    assert!(
        fatal_error(&lab, Binary::Sandbox, Some(lab.cluster.kubeconfig()), &args)
            .await?
            .contains("set --metrics-bind-address")
    );
    Ok(())
}

async fn serves_probes_and_metrics_and_stops_cleanly(lab: Lab) -> Result<()> {
    let mut controller = lab.start(Binary::Sandbox).await?;
    assert_eq!(
        (
            controller.probe("/healthz").await?,
            controller.probe("/metrics").await?
        ),
        (200, 404)
    );
    lab.of(SANDBOX).create("s", sandbox(0)).await?;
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

async fn acts_only_on_its_namespace_and_its_labels(lab: Lab) -> Result<()> {
    let elsewhere = Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?;
    let labelled =
        |shard: &str| json!({"metadata": {"labels": {"shard": shard}}, "spec": sandbox(0)["spec"]});
    elsewhere.of(SANDBOX).create("a", labelled("a")).await?;
    for shard in ["a", "b"] {
        lab.of(SANDBOX).create(shard, labelled(shard)).await?;
    }
    let first = lab
        .start_with(
            Binary::Sandbox,
            &["--leader-elect", "--watch-label-selector=shard=a"],
        )
        .await?;
    lab.of(SANDBOX).until_is("a", "AllReady").await?;
    first.until_idle_after_reconciles(1.0).await?;
    let untouched = [
        elsewhere.of(SANDBOX).get("a").await?,
        lab.of(SANDBOX).get("b").await?,
    ];
    elsewhere.remove().await?;
    assert_eq!(
        untouched.map(|mut sandbox| sandbox["status"]["observedGeneration"].take()),
        [-1, -1]
    );

    // Another selector has another Lease, so both replicas lead.
    let _second = lab
        .start_with(
            Binary::Sandbox,
            &["--leader-elect", "--watch-label-selector=shard notin (a)"],
        )
        .await?;
    lab.of(SANDBOX).until_is("b", "AllReady").await?;
    assert_eq!(lab.of(LEASE).all().await?.len(), 2);
    Ok(())
}
