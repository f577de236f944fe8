//! Tests of the commands in docs/compatibility.md that replace another project's Helm chart with
//! Drover's. The test runs the commands as they are written there.

use anyhow::{Context, Result};
use drover_cluster::HelmVersion;
use drover_e2e::{
    Binary, Json, TestEnv, cases,
    charts::{self, helm},
    fixtures::*,
    kinds::*,
    manifests, pages, root,
};
use kube::api::{Api, DynamicObject};
use serde_json::{Value, json};

use crate::charts::install_and_wait;

cases! {
    OwnNode: [another_charts_crds_are_adopted_with_their_objects],
}

async fn another_charts_crds_are_adopted_with_their_objects(env: TestEnv) -> Result<()> {
    // The old chart's CRDs are plain templates, which an uninstall deletes, and have no scale
    // subresource.
    let mut objects = manifests::read(&root().join("crds/sandbox"))?;
    for crd in &mut objects {
        crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    }
    objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}}));
    install_and_wait(&env, "theirs", &objects, "2m").await?;
    let before = env.api(SANDBOX).create("s", sandbox(1)).await?;

    charts::prepare(&env, Binary::Sandbox).await?;
    let mut blocks = pages::steps("docs/compatibility.md")?.into_iter();
    let steps = blocks
        .find(|block| block.script.contains("resource-policy=keep"))
        .context("the page has no steps")?
        .script;
    let version = drover_e2e::suite::helm_version()?;
    let steps = match version {
        HelmVersion::Three => steps.replace(" --force-conflicts", ""),
        HelmVersion::Four => steps,
    };
    let output = pages::shell(&env, &steps)
        .await?
        .envs([
            ("RELEASE", "theirs"),
            ("NAMESPACE", &env.namespace),
            ("CHART", "drover-sandbox"),
            ("REGISTRY", ""),
            ("PODS", "app=theirs"),
        ])
        .output()
        .await?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    assert_eq!(
        names(&env.api(CONFIG_MAP).all().await?),
        ["kube-root-ca.crt"]
    );
    assert_eq!(
        helm(
            &env.cluster,
            &["list", "--all-namespaces", "--short"],
            &Value::Null
        )
        .await?,
        "drover-sandbox\n"
    );
    let crds = Api::<DynamicObject>::all_with(env.cluster.client(), &CRD.resource());
    let crd = json!(crds.get("batchsandboxes.sandbox.opensandbox.io").await?);
    assert_eq!(crd.annotation("helm.sh/resource-policy"), "keep");
    assert!(crd.at("/spec/versions/0/subresources/scale").is_object());
    assert_eq!(
        env.api(SANDBOX).until_is("s", "AllReady").await?.uid(),
        before.uid()
    );
    Ok(())
}
