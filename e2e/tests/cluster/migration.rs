//! Tests of the steps in docs/compatibility.md, as they are written there.

use std::{env, fs};

use anyhow::{Context, Result};
use drover_e2e::{
    Binary, Json, Lab, cases,
    charts::{self, helm},
    fixtures::*,
    kinds::*,
    manifests, root,
};
use kube::api::{Api, DynamicObject};
use serde_json::{Value, json};

use crate::charts::install_and_wait;

cases! {
    OwnNode: [another_charts_crds_are_adopted_with_their_objects],
}

async fn another_charts_crds_are_adopted_with_their_objects(lab: Lab) -> Result<()> {
    // The old chart's CRDs are plain templates, which an uninstall deletes, and have no scale
    // subresource.
    let mut objects = manifests::read(&root().join("crds/sandbox"))?;
    for crd in &mut objects {
        crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    }
    objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}}));
    install_and_wait(&lab, "theirs", &objects, "2m").await?;
    let before = lab.of(SANDBOX).create("s", sandbox(1)).await?;

    charts::prepare(&lab, Binary::Sandbox).await?;
    let page = fs::read_to_string(root().join("docs/compatibility.md"))?;
    let mut blocks = page
        .split("```sh")
        .filter_map(|block| block.split("```").next());
    let steps = blocks
        .find(|block| block.contains("resource-policy=keep"))
        .context("the page has no steps")?;
    let tools = [
        drover_cluster::helm().await?,
        lab.cluster.kubectl().context("no kubectl")?.into(),
    ];
    let path = tools
        .iter()
        .filter_map(|tool| Some(tool.parent()?.to_owned()));
    let path =
        env::join_paths(path.chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    let output = tokio::process::Command::new("bash")
        .args(["-euo", "pipefail", "-c", steps])
        .current_dir(root())
        .envs([
            ("RELEASE", "theirs"),
            ("NAMESPACE", &lab.namespace),
            ("CHART", "drover-sandbox"),
            ("REGISTRY", ""),
            ("PODS", "app=theirs"),
        ])
        .envs([
            ("KUBECONFIG", lab.cluster.kubeconfig()),
            ("HOME", lab.cluster.directory()),
        ])
        .env("PATH", path)
        .output()
        .await?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    assert_eq!(
        names(&lab.of(CONFIG_MAP).all().await?),
        ["kube-root-ca.crt"]
    );
    assert_eq!(
        helm(
            &lab.cluster,
            &["list", "--all-namespaces", "--short"],
            &Value::Null
        )
        .await?,
        "drover-sandbox\n"
    );
    let crds = Api::<DynamicObject>::all_with(lab.cluster.client(), &CRD.resource());
    let crd = json!(crds.get("batchsandboxes.sandbox.opensandbox.io").await?);
    assert_eq!(crd.annotation("helm.sh/resource-policy"), "keep");
    assert!(crd.at("/spec/versions/0/subresources/scale").is_object());
    assert_eq!(
        lab.of(SANDBOX).until_is("s", "AllReady").await?.uid(),
        before.uid()
    );
    Ok(())
}
