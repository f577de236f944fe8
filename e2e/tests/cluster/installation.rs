//! Tests of installing a controller on a cluster of its own, and of what kubectl then shows.

use std::fs;

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, Json, Objects, TestEnv, cases,
    charts::{self, NAMESPACE, helm},
    collasets,
    fixtures::names,
    images,
    kinds::*,
    manifests, root, strict,
};
use serde_json::{Value, json};

use crate::charts::chart;

cases! {
    OwnNode: [
        the_plain_manifests_install_working_controllers,
        a_failed_upgrade_leaves_the_old_controller_at_work,
    ],
}

async fn the_plain_manifests_install_working_controllers(env: TestEnv) -> Result<()> {
    strict::apply(&env.cluster, &env.namespace).await?;
    for binary in Binary::ALL {
        images::load(&env, binary.name()).await?;
        let file = env.cluster.directory().join("manifest.yaml");
        let manifest = charts::plain_manifest(binary, &charts::path(binary), &Value::Null).await?;
        assert!(!manifest.contains("Helm") && !manifest.contains("helm.sh"));
        fs::write(&file, manifest)?;
        env.kubectl(&["apply", "--server-side", "-f", file.to_str().unwrap()])
            .await?;
        env.apply(manifests::example(binary)?).await?;
    }
    for (kind, name, done) in Binary::ALL.map(Binary::example) {
        env.api(kind).until_is(name, done).await?;
    }

    let table = env
        .kubectl(&["get", "drover", "--namespace", &env.namespace])
        .await?;
    let table = table.split_whitespace().collect::<Vec<_>>().join(" ");
    for row in [
        "PHASE DESIRED READY TASK_RUNNING TASK_SUCCEED TASK_FAILED",
        "/agents Succeed 2 2 0 0 0 ",
        "/squares Completed JobsDone 0 0 0 3 0 0 ",
        "/web 2 2 2 2 ",
        "/tenant 3 3 3 ",
    ] {
        assert!(table.contains(row), "{row}: {table}");
    }

    // The documented way to uninstall leaves the objects, the executors' keys and the other controllers.
    let page = fs::read_to_string(root().join("docs/install.md"))?.replace("\\\n", "");
    let line = page
        .lines()
        .find(|line| line.starts_with("kubectl delete --namespace"));
    env.kubectl(&Vec::from_iter(line.unwrap().split_whitespace().skip(1)))
        .await?;
    assert!(env.api(SANDBOX).get("agents").await?.is("AllReady"));
    let kinds =
        "deployments,services,pdb,roles,clusterroles,clusterrolebindings,priorityclasses,secrets";
    let left = env
        .kubectl(&["get", kinds, "--all-namespaces", "--output=name"])
        .await?;
    assert!(!left.contains("drover-sandbox"), "{left}");
    assert!(
        left.contains("secret/drover-executor-keys")
            && left.contains("deployment.apps/drover-batch")
    );
    Ok(())
}

async fn a_failed_upgrade_leaves_the_old_controller_at_work(env: TestEnv) -> Result<()> {
    let (binary, system) = (Binary::CollaSet, |kind| {
        Objects::new(env.cluster.client(), NAMESPACE, kind)
    });
    charts::prepare(&env, binary).await?;
    let args = [
        "upgrade",
        "--install",
        binary.name(),
        &chart(binary),
        "--namespace",
        NAMESPACE,
    ];
    let values = json!({"flowSchema": {"enabled": true}});
    let notes = helm(&env.cluster, &[&args[..], &["--wait"]].concat(), &values).await?;
    assert!(
        notes.contains("examples/collaset.yaml") && notes.contains("image.registry is empty"),
        "{notes}"
    );
    let old = system(POD).all().await?;
    assert_eq!(collasets::values_at(&old, "/spec/priority"), [1_000_000; 2]);
    assert_eq!(
        collasets::values_at(&old, "/spec/securityContext/runAsUser"),
        [strict::UID; 2]
    );

    // Only the Lease's requests leave the small priority level of the strict profile.
    let metrics = env.kubectl(&["get", "--raw=/metrics"]).await?;
    for (schema, level) in [
        ("drover-collaset-updater.drover-system", "leader-election"),
        (strict::NAME, strict::NAME),
    ] {
        let series = format!(
            r#"dispatched_requests_total{{flow_schema="{schema}",priority_level="{level}"}}"#
        );
        assert!(metrics.contains(&series), "{series}");
    }

    helm(&env.cluster, &args, &json!({"image": {"tag": "missing"}})).await?;
    let cannot_pull = |pod: &Value| {
        pod.text("/status/containerStatuses/0/state/waiting/reason")
            .contains("ImagePull")
    };
    system(POD)
        .until_any("a new pod cannot pull its image", cannot_pull)
        .await?;
    env.apply(manifests::example(binary)?).await?;
    env.api(COLLASET).until_is("web", "Ready").await?;
    let now = system(POD).all().await?;
    assert!(names(&old).iter().any(|name| names(&now).contains(name)));

    // A good upgrade replaces both pods, and one of the new ones takes over.
    let values = json!({"log": {"level": "debug"}});
    helm(&env.cluster, &args, &values).await?;
    let are_new = |pods: &[Value]| {
        pods.len() == 2 && !names(pods).iter().any(|name| names(&old).contains(name))
    };
    system(POD)
        .until_all("both pods are replaced", are_new)
        .await?;
    let template = json!({"spec": {"containers": collasets::idle_containers(NEW)}});
    env.api(COLLASET)
        .patch("web", json!({"spec": {"template": template}}))
        .await?;
    env.api(COLLASET).until_is("web", "Ready").await.map(drop)
}
