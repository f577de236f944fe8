//! Tests of the images and the charts, from a push to an uninstall.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets). The executor is the server that runs commands in a sandbox's pod.

use std::fs;

use anyhow::{Result, ensure};
use drover_cluster::{
    HelmVersion,
    images::{MISSING, NEW},
};
use drover_core::health;
use drover_e2e::{
    Binary, Json, Objects, TestEnv, binaries, cases,
    charts::{self, NAMESPACE, helm},
    collasets, images,
    kinds::*,
    manifests,
    registry::Registry,
    root, strict, suite,
};
use drover_packaging::{Image, push_index};
use serde_json::{Value, json};

use crate::chart_monitoring;

cases! {
    Namespace: [the_argo_cd_health_script_agrees_with_drover_core],
    LocalKubelet: [the_pushed_executor_image_runs_and_a_non_root_user_can_copy_its_binary],
    OwnNode: [the_charts_install_upgrade_and_uninstall_without_touching_users_objects],
}

pub fn chart(binary: Binary) -> String {
    format!("charts/{}", binary.name())
}

/// Returns the first object of `kind`, or null.
pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects
        .iter()
        .find(|object| object["kind"] == kind)
        .unwrap_or(&Value::Null)
}

pub async fn render(env: &TestEnv, binary: Binary, values: &Value) -> Result<Vec<Value>> {
    manifests::parse(
        &helm(
            &env.cluster,
            &[
                "template",
                binary.name(),
                &chart(binary),
                "--namespace",
                NAMESPACE,
            ],
            values,
        )
        .await?,
    )
}

fn as_lua(value: &Value) -> String {
    match value {
        Value::Object(fields) => format!(
            "{{{}}}",
            fields
                .iter()
                .map(|(key, value)| format!("{key}={},", as_lua(value)))
                .collect::<String>()
        ),
        Value::Array(items) => {
            format!(
                "{{{}}}",
                items
                    .iter()
                    .map(|item| as_lua(item) + ",")
                    .collect::<String>()
            )
        }
        scalar => scalar.to_string(),
    }
}

/// The Lua script is the health check that users install in Argo CD.
async fn the_argo_cd_health_script_agrees_with_drover_core(env: TestEnv) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut any_object = |_| {
        let mut types = ["Ready", "Reconciling", "Stalled", "Paused", "Scale"];
        rng.shuffle(&mut types);
        let (count, observed) = (rng.usize(..4), [-1, 2, 2, 2][rng.usize(..4)]);
        let condition = |type_: &&str| {
            let (status, observed) = (
                ["True", "False"][rng.usize(..2)],
                [1, 2, 2, 2][rng.usize(..4)],
            );
            json!({"type": type_, "status": status, "message": format!("of {type_}"), "observedGeneration": observed})
        };
        let conditions: Vec<_> = types[..count].iter().map(condition).collect();
        json!({"kind": "CollaSet", "metadata": {"generation": 2}, "status": {"observedGeneration": observed, "conditions": conditions}})
    };
    let mut objects: Vec<_> = (0..300).map(&mut any_object).collect();
    let batches_with_no_conditions = [
        ("Active", "Running", health::Code::Progressing),
        ("Completed", "Stopped", health::Code::Degraded),
        ("Completed", "Failed", health::Code::Degraded),
        ("Completed", "Succeeded", health::Code::Healthy),
    ];
    for (type_, phase, code) in batches_with_no_conditions {
        let jobs = json!([{"phase": "Succeeded"}, {"phase": phase}]);
        let status =
            json!({"observedGeneration": 2, "condition": {"type": type_}, "jobStatuses": jobs});
        let batch = json!({"apiVersion": "radix.equinor.com/v1", "kind": "RadixBatch", "metadata": {"generation": 2}, "status": status});
        assert_eq!(health::assess(&batch).unwrap().status, code);
        objects.push(batch);
    }
    // The script runs as in Argo CD: on Lua 5.1, with only the basic library.
    let program = format!(
        "for _, obj in ipairs({}) do local it = setfenv(loadfile(arg[1]), {{obj = obj, ipairs = ipairs}})() print(it.status .. ' ' .. it.message) end",
        as_lua(&json!(objects))
    );
    let file = env.cluster.directory().join("health-test.lua");
    fs::write(&file, program)?;
    let mut lua = tokio::process::Command::new(drover_cluster::program("lua5.1", "lua5.1").await?);
    let output = lua
        .arg(file)
        .arg(root().join("charts/common/health.lua"))
        .output()
        .await?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let expected = objects
        .iter()
        .map(|object| health::assess(object).unwrap())
        .map(|it| format!("{:?} {}", it.status, it.message));
    assert_eq!(
        String::from_utf8(output.stdout)?
            .lines()
            .collect::<Vec<_>>(),
        expected.collect::<Vec<_>>()
    );
    Ok(())
}

async fn the_pushed_executor_image_runs_and_a_non_root_user_can_copy_its_binary(
    env: TestEnv,
) -> Result<()> {
    let (registry, image) = (
        Registry::start(&env).await?,
        images::build_stripped(&env, binaries::EXECUTOR).await?,
    );
    let (port, _forwarding) = env.cluster.forward(registry.port())?;
    let (name, credentials) = (
        format!("127.0.0.1:{port}/shipped/executor:1"),
        tempfile::tempdir()?,
    );
    let insecure = true;
    assert!(
        image
            .push(&name, credentials.path(), insecure)
            .await
            .is_err()
    );
    let login = registry
        .pull_secret()
        .replace(&registry.address(), &format!("127.0.0.1:{port}"));
    fs::write(credentials.path().join("config.json"), login)?;
    // As in a release, the image goes through an archive, and the node pulls an index.
    let from_archive = [Image::from_archive(&image.archive("executor:1")?)?];
    let index = push_index(&from_archive, &name, credentials.path(), insecure).await?;
    assert_eq!(from_archive[0].digest(), image.digest());
    assert_eq!(
        images::build_stripped(&env, binaries::EXECUTOR)
            .await?
            .digest(),
        image.digest()
    );

    let probe = json!({"httpGet": {"path": "/health", "port": 5758}, "periodSeconds": 1});
    let container =
        json!({"name": "c", "image": format!("shipped/executor@{index}"), "readinessProbe": probe});
    env.api(POD)
        .create("p", json!({"spec": {"containers": [container]}}))
        .await?;
    env.api(POD).until_is("p", "Ready").await?;
    let script = "cp /workspace/server /tmp/copy && /tmp/copy --help >/dev/null && id -u";
    assert_eq!(env.exec("p", "c", script).await?, "65532");
    Ok(())
}

/// Installs or upgrades a user's chart that holds `objects`, and waits as Helm does. Each object
/// must stay ready once it is ready, which a pool of idle pods does not. Helm may see a change
/// after its wait has ended, and then fails.
pub async fn install_and_wait(
    env: &TestEnv,
    name: &str,
    objects: &[Value],
    timeout: &str,
) -> Result<String> {
    let directory = env.cluster.directory().join("user-chart");
    fs::create_dir_all(directory.join("templates"))?;
    fs::write(
        directory.join("Chart.yaml"),
        "{apiVersion: v2, name: user, version: 1.0.0}",
    )?;
    fs::write(
        directory.join("templates/all.yaml"),
        objects
            .iter()
            .map(|object| format!("---\n{object}\n"))
            .collect::<String>(),
    )?;
    let args = [
        "upgrade",
        "--install",
        name,
        directory.to_str().unwrap(),
        "--namespace",
        &env.namespace,
        "--wait",
        "--timeout",
        timeout,
    ];
    helm(&env.cluster, &args, &Value::Null).await
}

async fn the_charts_install_upgrade_and_uninstall_without_touching_users_objects(
    env: TestEnv,
) -> Result<()> {
    strict::apply(&env.cluster, &env.namespace).await?;
    let waits_for_custom_resources = suite::helm_version()? == HelmVersion::Four;
    let deploy = async |binary: Binary, values: Value| {
        let args = [
            "upgrade",
            "--install",
            binary.name(),
            &chart(binary),
            "--namespace",
            NAMESPACE,
            "--wait",
        ];
        helm(&env.cluster, &args, &values).await
    };
    let system = |kind| Objects::new(env.cluster.client(), NAMESPACE, kind);
    for binary in [
        Binary::CollaSet,
        Binary::Sandbox,
        Binary::Batch,
        Binary::ClaimSet,
    ] {
        charts::prepare(&env, binary).await?;
        deploy(binary, Value::Null).await?;
        let (kind, name, done) = binary.example();
        let (awaited, pools): (Vec<_>, _) = manifests::example(binary)?
            .into_iter()
            .partition(|object| object["kind"] == kind.name);
        env.apply(pools).await?;
        install_and_wait(&env, binary.short_name(), &awaited, "2m").await?;
        assert!(
            !waits_for_custom_resources || env.api(kind).get(name).await?.is(done),
            "Helm has not waited for the {}",
            kind.name
        );
        env.api(kind).until_is(name, done).await?;
    }
    if waits_for_custom_resources {
        helm_fails_for_a_set_that_is_not_ready(&env).await?;
    }

    chart_monitoring::check(&env).await?;

    let before = env.api(POD).all().await?;
    upgrade_over_an_outdated_crd(&env).await?;
    system(DISRUPTION_BUDGET)
        .until(Binary::CollaSet.name(), "allows one disruption", |budget| {
            budget.at("/status/disruptionsAllowed") == 1
        })
        .await?;

    for binary in Binary::ALL {
        helm(
            &env.cluster,
            &["uninstall", binary.name(), "--namespace", NAMESPACE],
            &Value::Null,
        )
        .await?;
    }
    system(POD)
        .until_all("the controllers are gone", <[_]>::is_empty)
        .await?;
    for (kind, name, done) in Binary::ALL.map(Binary::example) {
        assert!(env.api(kind).get(name).await?.is(done));
    }
    assert_eq!(
        collasets::values_at(&env.api(POD).all().await?, "/metadata/uid"),
        collasets::values_at(&before, "/metadata/uid")
    );

    // A new release adopts the CRDs, and its controller resumes work on the existing objects.
    deploy(Binary::CollaSet, Value::Null).await?;
    let change =
        json!({"spec": {"template": {"spec": {"containers": collasets::idle_containers(NEW)}}}});
    env.api(COLLASET).patch("web", change).await?;
    env.api(COLLASET).until_is("web", "Ready").await.map(drop)
}

/// Upgrades the CollaSet chart, and checks that an outdated CRD is brought up to
/// date.
async fn upgrade_over_an_outdated_crd(env: &TestEnv) -> Result<()> {
    let crds =
        kube::Api::<kube::api::DynamicObject>::all_with(env.cluster.client(), &CRD.resource());
    let outdated = json!({"spec": {"names": {"shortNames": ["old"]}}});
    let as_helm = kube::api::PatchParams {
        field_manager: Some("helm".into()),
        ..Default::default()
    };
    crds.patch(
        "collasets.apps.kusionstack.io",
        &as_helm,
        &kube::api::Patch::Merge(outdated),
    )
    .await?;
    let args = [
        "upgrade",
        Binary::CollaSet.name(),
        &chart(Binary::CollaSet),
        "--namespace",
        NAMESPACE,
        "--wait",
    ];
    // Only Helm 4 uses server-side apply.
    let force = (suite::helm_version()? == HelmVersion::Four).then_some("--force-conflicts");
    let args: Vec<_> = args.into_iter().chain(force).collect();
    helm(&env.cluster, &args, &Value::Null).await?;
    assert_eq!(
        crds.get("collasets.apps.kusionstack.io")
            .await?
            .data
            .at("/spec/names/shortNames"),
        &json!(["cls"])
    );
    Ok(())
}

async fn helm_fails_for_a_set_that_is_not_ready(env: &TestEnv) -> Result<()> {
    let mut broken = manifests::example(Binary::CollaSet)?;
    broken[0]["spec"]["template"]["spec"]["containers"] = collasets::idle_containers(MISSING);
    broken[0]["metadata"]["name"] = json!("broken");
    let error = install_and_wait(env, "broken", &broken, "5s")
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("not ready") && error.contains("broken"),
        "{error}"
    );
    env.api(COLLASET).delete("broken").await?;
    env.api(COLLASET).until_gone("broken").await
}
