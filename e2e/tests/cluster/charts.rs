//! Tests of the images and the charts, from a push to an uninstall.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets). The executor is the server that runs commands in a sandbox's pod.

use std::fs;

use anyhow::{Result, ensure};
use drover_cluster::images::{MISSING, NEW};
use drover_core::health;
use drover_e2e::{
    Binary, Json, Objects, TestEnv, binaries, cases,
    charts::{self, NAMESPACE, helm},
    collasets, images,
    kinds::*,
    manifests,
    registry::Registry,
    root,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::chart_monitoring;

cases! {
    Namespace: [
        each_chart_passes_helm_lint_and_renders_its_crds_unchanged,
        an_invalid_value_is_refused_with_an_error_that_names_it,
        secrets_exec_and_editing_are_granted_only_on_request,
        the_charts_render_without_the_values_that_an_earlier_release_lacked,
        the_executor_key_namespace_applies_to_the_flag_and_the_role,
        the_argo_cd_health_script_agrees_with_drover_core,
    ],
    LocalKubelet: [the_pushed_executor_image_runs_and_a_non_root_user_can_copy_its_binary],
    OwnNode: [the_charts_install_upgrade_and_uninstall_without_touching_users_objects],
}

fn chart(binary: Binary) -> String {
    format!("charts/{}", binary.name())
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

async fn each_chart_passes_helm_lint_and_renders_its_crds_unchanged(env: TestEnv) -> Result<()> {
    for binary in Binary::ALL {
        helm(&env.cluster, &["lint", &chart(binary)], &Value::Null).await?;
        let metadata = manifests::read(&charts::path(binary).join("Chart.yaml"))?.remove(0);
        assert_eq!(
            [&metadata["version"], &metadata["appVersion"]],
            [env!("CARGO_PKG_VERSION"); 2]
        );
        let specs = |objects: Vec<Value>| {
            objects
                .into_iter()
                .filter(|it| it["kind"] == CRD.name)
                .map(|crd| {
                    serde_json::from_value::<CustomResourceDefinition>(crd)
                        .unwrap()
                        .spec
                })
                .collect::<Vec<_>>()
        };
        assert_eq!(
            specs(render(&env, binary, &Value::Null).await?),
            specs(manifests::read(
                &root().join("crds").join(binary.short_name())
            )?)
        );
        assert_eq!(
            specs(render(&env, binary, &json!({"crds": {"enabled": false}})).await?).len(),
            0
        );
    }
    Ok(())
}

async fn an_invalid_value_is_refused_with_an_error_that_names_it(env: TestEnv) -> Result<()> {
    for (values, name) in [
        (json!({"replica": 2}), "replica"),
        (json!({"log": {"level": "loud"}}), "level"),
        (json!({"watchNamespace": "a,b"}), "watchNamespace"),
        (
            json!({"replicas": 2, "leaderElection": false}),
            "needs leaderElection",
        ),
        (
            json!({"serviceAccount": {"create": false}}),
            "serviceAccount.name",
        ),
        (json!({"fullnameOverride": "1.x"}), "cannot name a Service"),
    ] {
        let error = render(&env, Binary::Batch, &values)
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(name), "{error}");
    }
    let selector = "tier in (a,b),!x # \"y\": z";
    let objects = render(
        &env,
        Binary::Batch,
        &json!({"watchLabelSelector": selector}),
    )
    .await?;
    let args = objects
        .iter()
        .flat_map(|object| object.list("/spec/template/spec/containers/0/args"));
    assert_eq!(
        args.filter(|arg| **arg == format!("--watch-label-selector={selector}"))
            .count(),
        1
    );
    Ok(())
}

/// After `helm upgrade --reuse-values`, the values that a newer chart version has added are
/// missing. The test removes their defaults with a null.
async fn the_charts_render_without_the_values_that_an_earlier_release_lacked(
    env: TestEnv,
) -> Result<()> {
    for registry in ["", "saved.test"] {
        let snapshots = json!({"registry": registry, "allowPublic": null, "jobInSandboxNamespace": null, "jobPodPatch": null});
        assert_eq!(
            render(
                &env,
                Binary::Sandbox,
                &json!({"executorKeyNamespace": null, "snapshots": snapshots})
            )
            .await?,
            render(
                &env,
                Binary::Sandbox,
                &json!({"snapshots": {"registry": registry}})
            )
            .await?
        );
    }
    let objects = render(&env, Binary::CollaSet, &json!({"defaults": null})).await?;
    let deployment = objects
        .iter()
        .find(|object| object["kind"] == "Deployment")
        .unwrap();
    assert!(
        !deployment.to_string().contains("--default-"),
        "{deployment}"
    );
    Ok(())
}

async fn the_executor_key_namespace_applies_to_the_flag_and_the_role(env: TestEnv) -> Result<()> {
    for (values, namespace) in [
        (Value::Null, NAMESPACE),
        (json!({"executorKeyNamespace": "keys"}), "keys"),
    ] {
        let objects = render(&env, Binary::Sandbox, &values).await?;
        let mut args = objects
            .iter()
            .flat_map(|object| object.list("/spec/template/spec/containers/0/args"));
        assert!(args.any(|arg| *arg == format!("--executor-key-namespace={namespace}")));
        let granted = objects
            .iter()
            .filter(|object| object.name().ends_with(":executor-keys"));
        assert_eq!(
            granted
                .map(|it| it.text("/metadata/namespace"))
                .collect::<Vec<_>>(),
            [namespace; 2]
        );
    }
    Ok(())
}

async fn secrets_exec_and_editing_are_granted_only_on_request(env: TestEnv) -> Result<()> {
    // Any job with a port needs these permissions.
    let services = json!({"apiGroups": [""], "resources": ["services"], "verbs": ["get", "list", "watch", "create", "delete"]});
    assert!(
        render(&env, Binary::Batch, &Value::Null)
            .await?
            .iter()
            .any(|role| role.list("/rules").contains(&services))
    );
    for (binary, word, values) in [
        (Binary::Batch, "\"secrets\"", json!({"allowSecrets": true})),
        (Binary::Sandbox, "pods/exec", json!({"allowExec": true})),
        (
            Binary::ClaimSet,
            "aggregate-to-edit",
            json!({"rbac": {"aggregateTo": {"edit": true}}}),
        ),
        (
            Binary::CollaSet,
            "collasets/finalizers",
            json!({"rbac": {"ownerFinalizers": true}}),
        ),
    ] {
        for (values, is_granted) in [(Value::Null, false), (values, true)] {
            let mut roles = render(&env, binary, &values)
                .await?
                .into_iter()
                .filter(|it| it.text("/kind").ends_with("Role"));
            assert_eq!(
                roles.any(|role| role.to_string().contains(word)),
                is_granted,
                "{word}"
            );
        }
        let tenant = json!({"watchNamespace": "a", "crds": {"enabled": false}, "rbac": {"aggregateTo": {"view": false}}});
        assert!(
            render(&env, binary, &tenant)
                .await?
                .iter()
                .all(|object| !object.text("/metadata/namespace").is_empty())
        );
    }
    Ok(())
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
    image.push(&name, credentials.path(), insecure).await?;
    assert_eq!(
        images::build_stripped(&env, binaries::EXECUTOR)
            .await?
            .digest(),
        image.digest()
    );

    let probe = json!({"httpGet": {"path": "/health", "port": 5758}, "periodSeconds": 1});
    let container = json!({"name": "c", "image": format!("shipped/executor@{}", image.digest()), "readinessProbe": probe});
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
            env.api(kind).get(name).await?.is(done),
            "Helm has not waited for the {}",
            kind.name
        );
    }
    let mut broken = manifests::example(Binary::CollaSet)?;
    broken[0]["spec"]["template"]["spec"]["containers"] = collasets::idle_containers(MISSING);
    broken[0]["metadata"]["name"] = json!("broken");
    let error = install_and_wait(&env, "broken", &broken, "5s")
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("not ready") && error.contains("broken"),
        "{error}"
    );
    env.api(COLLASET).delete("broken").await?;
    env.api(COLLASET).until_gone("broken").await?;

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

/// Upgrades the CollaSet chart to two replicas, and checks that an outdated CRD is brought up to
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
        "--force-conflicts",
    ];
    helm(&env.cluster, &args, &json!({"replicas": 2})).await?;
    assert_eq!(
        crds.get("collasets.apps.kusionstack.io")
            .await?
            .data
            .at("/spec/names/shortNames"),
        &json!(["cls"])
    );
    Ok(())
}
