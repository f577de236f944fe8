//! Tests of what the charts render for their values.

use std::{fs, path::Path};

use anyhow::Result;
use drover_e2e::{
    Binary, Json, TestEnv, cases,
    charts::{self, NAMESPACE, helm},
    kinds::*,
    manifests, root,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::charts::{chart, of_kind, render};

cases! {
    Namespace: [
        each_chart_passes_helm_lint_and_renders_its_crds_unchanged,
        a_chart_that_is_copied_without_links_renders_the_same_objects,
        a_parent_chart_can_hold_charts_of_different_versions,
        a_chart_accepts_managed_clusters_and_refuses_old_ones,
        an_invalid_value_is_refused_with_an_error_that_names_it,
        secrets_exec_and_editing_are_granted_only_on_request,
        the_charts_render_without_the_values_that_an_earlier_release_lacked,
        the_executor_key_namespace_applies_to_the_flag_and_the_role,
        the_optional_values_reach_objects_that_the_api_server_accepts,
        pods_are_replaced_one_by_one_only_if_they_share_a_lease,
    ],
}

/// Copies the directories and the regular files, as Flux does.
fn copy_without_links(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, target) = (entry.file_type()?, to.join(entry.file_name()));
        if kind.is_dir() {
            copy_without_links(&entry.path(), &target)?;
        } else if kind.is_file() {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}

async fn a_chart_that_is_copied_without_links_renders_the_same_objects(env: TestEnv) -> Result<()> {
    for binary in Binary::ALL {
        let copy = tempfile::tempdir()?;
        copy_without_links(&charts::path(binary), copy.path())?;
        let args = [
            "template",
            binary.name(),
            copy.path().to_str().unwrap(),
            "--namespace",
            NAMESPACE,
        ];
        let objects = manifests::parse(&helm(&env.cluster, &args, &Value::Null).await?)?;
        assert_eq!(objects, render(&env, binary, &Value::Null).await?);
        assert!(
            of_kind(&objects, "Deployment").is_object() && of_kind(&objects, CRD.name).is_object()
        );
    }
    Ok(())
}

/// The names of helper templates are global, so one chart's helpers could replace another's.
async fn a_parent_chart_can_hold_charts_of_different_versions(env: TestEnv) -> Result<()> {
    let parent = tempfile::tempdir()?;
    fs::write(
        parent.path().join("Chart.yaml"),
        "{apiVersion: v2, name: parent, version: 1.0.0}",
    )?;
    for binary in Binary::ALL {
        let copy = parent.path().join("charts").join(binary.name());
        copy_without_links(&charts::path(binary), &copy)?;
        let helpers = copy.join("templates/_helpers.tpl");
        let label = format!("app.kubernetes.io/name: of-{}", binary.name());
        let text = fs::read_to_string(&helpers)?
            .replace("app.kubernetes.io/name: {{ .Chart.Name | quote }}", &label);
        fs::write(helpers, text)?;
    }
    let rendered = helm(
        &env.cluster,
        &["template", "p", parent.path().to_str().unwrap()],
        &Value::Null,
    )
    .await?;
    let objects = manifests::parse(&rendered)?;
    let deployments = objects
        .iter()
        .filter(|object| object["kind"] == "Deployment");
    let has_own_label = |it: &&Value| {
        it.name().strip_prefix("p-") == it.label("app.kubernetes.io/name").strip_prefix("of-")
    };
    assert_eq!(deployments.filter(has_own_label).count(), Binary::ALL.len());
    Ok(())
}

async fn a_chart_accepts_managed_clusters_and_refuses_old_ones(env: TestEnv) -> Result<()> {
    for binary in Binary::ALL {
        for (version, is_accepted) in [("1.30.0-eks-a737599", true), ("1.29.9", false)] {
            let args = ["template", &chart(binary), "--kube-version", version];
            let result = helm(&env.cluster, &args, &Value::Null).await;
            assert_eq!(result.is_ok(), is_accepted, "{version}: {result:?}");
        }
    }
    Ok(())
}

async fn the_optional_values_reach_objects_that_the_api_server_accepts(env: TestEnv) -> Result<()> {
    let (digest, enabled) = (
        format!("sha256:{}", "a".repeat(64)),
        json!({"enabled": true}),
    );
    let spread = json!({"topologyKey": "rack", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"});
    let values = json!({
        "crds": {"enabled": false},
        "image": {"registry": "r.test", "tag": "1", "digest": digest},
        "commonLabels": {"team": "a", "app.kubernetes.io/name": "must-not-win"},
        "extraVolumes": [{"name": "v", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "v", "mountPath": "/v"}],
        "extraObjects": [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}-extra"}},
            "{apiVersion: v1, kind: LimitRange, metadata: {name: a}}\n---\n{apiVersion: v1, kind: Secret, metadata: {name: text}}",
            "{{ if false }}kind: Never{{ end }}",
        ],
        "topologySpreadConstraints": [spread],
        "networkPolicy": {"enabled": true, "metricsFrom": [{"podSelector": {}}], "apiServerTo": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
        "flowSchema": enabled,
    });
    for binary in Binary::ALL {
        let args = [
            "template",
            binary.name(),
            &chart(binary),
            "--namespace",
            &env.namespace,
        ];
        let objects = manifests::parse(&helm(&env.cluster, &args, &values).await?)?;
        for object in &objects {
            assert_eq!(object.label("team"), "a", "{object}");
            // The API server looks up a binding's role and a pod's ServiceAccount, which a dry run does not create.
            if !object.text("/kind").ends_with("Binding") && object["kind"] != "Pod" {
                manifests::dry_run(&env.cluster.client(), &env.namespace, object).await?;
            }
        }
        let template = of_kind(&objects, "Deployment").at("/spec/template");
        let container = template.at("/spec/containers/0");
        assert_eq!(
            container["image"],
            format!("r.test/{}:1@{digest}", binary.name())
        );
        assert_eq!(
            (
                template.label("team"),
                template.label("app.kubernetes.io/name")
            ),
            ("a", binary.name())
        );
        assert_eq!(template["spec"]["volumes"], values["extraVolumes"]);
        assert_eq!(container["volumeMounts"], values["extraVolumeMounts"]);
        let mut spread = spread.clone();
        spread["labelSelector"] = of_kind(&objects, "Deployment")["spec"]["selector"].clone();
        assert_eq!(
            template["spec"]["topologySpreadConstraints"],
            json!([spread])
        );
        assert_eq!(
            of_kind(&objects, "ConfigMap").name(),
            format!("{}-extra", binary.name())
        );
        assert_eq!(of_kind(&objects, "Secret").name(), "text");
        let egress = of_kind(&objects, "NetworkPolicy").list("/spec/egress");
        assert_eq!(egress[0]["to"], values["networkPolicy"]["apiServerTo"]);
        let reaches_executors = egress.iter().any(|rule| rule.at("/ports/0/port") == 5758);
        assert_eq!(reaches_executors, binary == Binary::Sandbox);
    }
    Ok(())
}

async fn pods_are_replaced_one_by_one_only_if_they_share_a_lease(env: TestEnv) -> Result<()> {
    for (values, replicas, strategy) in [
        (Value::Null, 2, "RollingUpdate"),
        (json!({"replicas": 0}), 0, "RollingUpdate"),
        (json!({"leaderElection": false}), 1, "Recreate"),
        (json!({"watchNamespace": "a"}), 2, "Recreate"),
        (json!({"watchLabelSelector": "a"}), 2, "Recreate"),
        (
            json!({"extraArgs": ["--leader-election-id", "a"]}),
            2,
            "Recreate",
        ),
    ] {
        let objects = render(&env, Binary::Batch, &values).await?;
        let spec = &of_kind(&objects, "Deployment")["spec"];
        assert_eq!(
            (&spec["replicas"], spec.text("/strategy/type")),
            (&json!(replicas), strategy),
            "{values}"
        );
        assert_eq!(
            of_kind(&objects, DISRUPTION_BUDGET.name).is_object(),
            replicas > 1
        );
    }

    // The pods of the installed release count too. The release has none here, and needs no image.
    let upgrade = async |selector: &str| {
        let values = json!({
            "replicas": 0, "watchLabelSelector": selector,
            "crds": {"enabled": false}, "rbac": {"create": false}, "priorityClass": {"create": false},
        });
        let args = [
            "upgrade",
            "--install",
            "drover-batch",
            &chart(Binary::Batch),
            "--namespace",
            &env.namespace,
        ];
        helm(&env.cluster, &args, &values).await?;
        anyhow::Ok(
            env.api(DEPLOYMENT)
                .get("drover-batch")
                .await?
                .text("/spec/strategy/type")
                .to_owned(),
        )
    };
    for (selector, strategy) in [
        ("", "RollingUpdate"),
        ("a", "Recreate"),
        ("", "Recreate"),
        ("", "RollingUpdate"),
    ] {
        assert_eq!(upgrade(selector).await?, strategy, "{selector}");
    }
    Ok(())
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
        (json!({"image": {"digest": "latest"}}), "digest"),
        (
            json!({"extraObjects": ["name: a"]}),
            "extraObjects is not a manifest",
        ),
        (
            json!({"podMonitor": {"enabled": true}, "serviceMonitor": {"enabled": true}}),
            "only one of",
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
        let snapshots = json!({"registry": registry, "allowPublic": null, "jobInSandboxNamespace": null, "jobPodPatch": null, "committerDigest": null});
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
    let added = [
        "defaults",
        "priorityClass",
        "flowSchema",
        "networkPolicy",
        "podMonitor",
        "commonLabels",
        "topologySpreadConstraints",
        "extraVolumes",
        "extraVolumeMounts",
        "extraObjects",
    ];
    let mut values = Value::from_iter(added.map(|name| (name, Value::Null)));
    values["image"] = json!({"digest": null});
    let objects = render(&env, Binary::CollaSet, &values).await?;
    let deployment = of_kind(&objects, "Deployment");
    assert!(
        deployment.is_object() && !deployment.to_string().contains("--default-"),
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
