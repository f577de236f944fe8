//! Tests of `kubectl drover convert`, by the commands in the docs, and of `kubectl drover plan`.

use std::{env, fs};

use anyhow::{Context, Result};
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*, root,
};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    collaset_volumes::{
        Expansion, containers_with_mount, create_storage_class, pvc_templates_of_class,
    },
    plugin::{assert_contains, output, run_failing, run_json},
};

cases! {
    LocalKubelet: [
        a_stateful_set_is_converted_with_its_pods_and_their_files,
        a_deployment_is_converted_without_a_failed_request,
    ],
}

const UID: &str = "/metadata/uid";

/// Runs the commands of the docs for the `kind` called `s`, in a new directory.
async fn follow_the_docs(env: &TestEnv, kind: &str) -> Result<Value> {
    let page = fs::read_to_string(root().join("docs/collaset-convert.md"))?;
    let commands = page
        .split("```")
        .find_map(|block| block.strip_prefix("sh\n"))
        .context("no commands")?;
    let commands = commands
        .replace("statefulset/db", &format!("{kind}/s"))
        .replace("db.yaml", "s.yaml");
    let directory = tempfile::tempdir()?;
    let kubeconfig = directory.path().join("kubeconfig");
    fs::copy(env.cluster.kubeconfig(), &kubeconfig)?;
    let kubectl = env.cluster.kubectl().context("no kubectl")?;
    let path = [
        env.binaries.as_path(),
        kubectl.parent().unwrap(),
        "/bin".as_ref(),
        "/usr/bin".as_ref(),
    ];
    let script = format!(
        "kubectl config set-context --current --namespace={}\n{commands}",
        env.namespace
    );
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-ec", &script])
        .current_dir(&directory)
        .kill_on_drop(true);
    shell
        .env("PATH", env::join_paths(path)?)
        .env("KUBECONFIG", kubeconfig)
        .env("HOME", directory.path());
    output(&mut shell, 0).await?;
    Ok(serde_saphyr::from_slice(&fs::read(
        directory.path().join("s.yaml"),
    )?)?)
}

async fn plan(env: &TestEnv, manifest: &Value) -> Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    // As Notepad saves it.
    fs::write(
        &file,
        format!(
            "\u{feff}{}",
            serde_saphyr::to_string(manifest)?.replace('\n', "\r\n")
        ),
    )?;
    Ok(run_json(env, &format!("plan -f {}", file.path().display())).await?[0]["changes"].take())
}

async fn a_stateful_set_is_converted_with_its_pods_and_their_files(env: TestEnv) -> Result<()> {
    let _controller = env.start(CollaSet).await?;
    let class = create_storage_class(&env, "a", Expansion::Forbidden).await?;
    let mut stateful_set = collaset(2, containers_with_mount(OLD));
    stateful_set["spec"]["serviceName"] = json!("peers");
    stateful_set["spec"]["volumeClaimTemplates"] = pvc_templates_of_class(&class, "1Gi");
    stateful_set["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Delete"});
    env.api(STATEFUL_SET).create("s", stateful_set).await?;
    env.api(STATEFUL_SET)
        .until("s", "is ready", |it| it.at("/status/readyReplicas") == 2)
        .await?;
    let before = live_pods(&env).await?;
    for pod in &before {
        env.exec(pod.name(), "c", "hostname >/data/file").await?;
    }

    let mut manifest = follow_the_docs(&env, "statefulset").await?;
    let pods = live_pods(&env).await?;
    assert_eq!(values_at(&pods, UID), values_at(&before, UID));
    assert_eq!(
        values_at(&pods, "/metadata/ownerReferences/0/kind"),
        ["CollaSet"; 2]
    );
    assert_eq!(
        values_at(plan(&env, &manifest).await?.list(""), "/effect"),
        ["Keep"; 4]
    );

    manifest["spec"]["template"]["spec"]["containers"][0]["workingDir"] = json!("/tmp");
    let changes = plan(&env, &manifest).await?;
    assert_eq!(
        values_at(changes.list(""), "/effect"),
        ["Recreate", "Keep", "Recreate", "Keep"]
    );
    assert_contains(changes.text("/0/cause"), "workingDir");
    patch_spec(&env, manifest["spec"].take()).await?;
    for (old, new) in before.iter().zip(until_rolled_out(&env).await?) {
        assert_eq!(
            (new.name(), new.text("/spec/subdomain")),
            (old.name(), "peers")
        );
        assert_ne!(new.uid(), old.uid());
        assert_eq!(
            env.exec(new.name(), "c", "cat /data/file").await?,
            old.name()
        );
    }
    assert_eq!(names(&env.api(PVC).all().await?), ["data-s-0", "data-s-1"]);
    assert_contains(
        &run_failing(&env, "convert collaset/s").await?,
        "a deployment or a statefulset",
    );
    Ok(())
}

async fn a_deployment_is_converted_without_a_failed_request(env: TestEnv) -> Result<()> {
    let _controller = env.start(CollaSet).await?;
    create_service(&env).await?;
    let mut containers = server_containers(NEW);
    // Without this, a Deployment's pod stops while it still gets requests.
    containers[0]["lifecycle"] = json!({"preStop": {"exec": {"command": ["sleep", "3"]}}});
    let mut deployment = collaset(1, containers);
    deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = json!(30);
    env.api(DEPLOYMENT).create("s", deployment).await?;
    env.api(DEPLOYMENT)
        .until("s", "is ready", |it| it.at("/status/readyReplicas") == 1)
        .await?;
    without_a_failed_request(
        &env,
        "s",
        &live_pods(&env).await?,
        follow_the_docs(&env, "deployment"),
    )
    .await?;
    assert_eq!(
        (
            until_rolled_out(&env).await?.len(),
            env.api(DEPLOYMENT).all().await?.len()
        ),
        (1, 0)
    );
    Ok(())
}
