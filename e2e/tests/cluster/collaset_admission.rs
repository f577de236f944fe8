//! Tests of a CollaSet's updates under admission policies, webhooks and missing permissions.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Before an update or a deletion, the controller drains the pod: it sets a readiness gate to
//! false, and waits for the pod's traffic to end. Before the drain, the controller tries the update
//! or the deletion as a dry run.

use std::fs;

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet,
    Json, TestEnv,
    admission::{Webhook, refuse, stop_refusing},
    cases,
    collasets::*,
    fixtures::*,
    kinds::*,
    manifests,
};
use serde_json::{Value, json};

cases! {
    Local: [
        no_pod_leaves_service_for_a_patch_that_a_policy_refuses,
        a_pod_returns_to_service_if_its_patch_is_refused_after_a_successful_dry_run,
        no_pod_leaves_service_for_a_deletion_that_a_policy_refuses,
        a_pod_returns_to_service_if_its_deletion_is_refused_after_a_successful_dry_run,
        a_missing_permission_does_not_count_as_a_refused_resize,
    ],
    OwnControlPlane: [
        an_updated_pod_has_the_same_webhook_mutations_as_a_new_one,
        a_webhook_may_adjust_a_resize,
    ],
}

const UID: &str = "/metadata/uid";

fn has_new_image() -> String {
    format!("object.spec.containers[0].image == '{NEW}'")
}

fn times_out_of_service(states: &[Vec<Value>]) -> usize {
    let mut out_of_service: Vec<_> = states
        .iter()
        .map(|all| all.iter().any(|pod| !pod.is(READINESS_GATE)))
        .collect();
    out_of_service.dedup();
    out_of_service.into_iter().filter(|is_out| *is_out).count()
}

/// Sets an image whose rollout needs the refused `operation`. Returns how often pods left service
/// before the set reported the refusal.
async fn count_drains_until_refused(
    env: &TestEnv,
    operation: &str,
    condition: &str,
) -> Result<usize> {
    let (controller, before) = start_with_set(env, collaset(2, idle_containers(OLD))).await?;
    refuse(env, operation, condition, "that image is not approved").await?;
    if operation == "DELETE" {
        patch_spec(
            env,
            json!({"updateStrategy": {"podUpgradePolicy": "Recreate"}}),
        )
        .await?;
    }
    let mut history = pod_history(env).await?;
    set_containers(env, idle_containers(NEW)).await?;
    let is_available_and_stalled = |set: &Value| {
        set.is("Stalled")
            && set
                .condition("Stalled")
                .text("/message")
                .contains("that image is not approved")
            && set.at("/status/availableReplicas") == 2
    };
    env.api(COLLASET)
        .until(
            "s",
            "is available, and quotes the policy",
            is_available_and_stalled,
        )
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    env.api(POD)
        .patch(
            before[0].name(),
            json!({"metadata": {"labels": {"seen": "1"}}}),
        )
        .await?;
    let states = history
        .until("the watch has delivered the test's label", |all| {
            all.iter().any(|pod| pod.label("seen") == "1")
        })
        .await?;
    let drains = times_out_of_service(states);

    stop_refusing(env).await?;
    assert_eq!(
        values_at(&until_rolled_out(env).await?, UID) == values_at(&before, UID),
        operation == "UPDATE"
    );
    Ok(drains)
}

async fn no_pod_leaves_service_for_a_patch_that_a_policy_refuses(env: TestEnv) -> Result<()> {
    assert_eq!(
        count_drains_until_refused(&env, "UPDATE", &has_new_image()).await?,
        0
    );
    Ok(())
}

async fn a_pod_returns_to_service_if_its_patch_is_refused_after_a_successful_dry_run(
    env: TestEnv,
) -> Result<()> {
    assert_eq!(
        count_drains_until_refused(
            &env,
            "UPDATE",
            &format!("!request.dryRun && {}", has_new_image())
        )
        .await?,
        1
    );
    Ok(())
}

async fn no_pod_leaves_service_for_a_deletion_that_a_policy_refuses(env: TestEnv) -> Result<()> {
    assert_eq!(count_drains_until_refused(&env, "DELETE", "true").await?, 0);
    Ok(())
}

async fn a_pod_returns_to_service_if_its_deletion_is_refused_after_a_successful_dry_run(
    env: TestEnv,
) -> Result<()> {
    assert_eq!(
        count_drains_until_refused(&env, "DELETE", "!request.dryRun").await?,
        1
    );
    Ok(())
}

fn containers_requesting(cpu: &str) -> Value {
    let mut containers = idle_containers(NEW);
    containers[0]["resources"] = json!({"requests": {"cpu": cpu}});
    containers
}

const CPU: &str = "/spec/containers/0/resources/requests/cpu";

async fn a_missing_permission_does_not_count_as_a_refused_resize(env: TestEnv) -> Result<()> {
    let allow = async |pod_resources: &[&str]| {
        let rule = |groups: &[&str], resources: &[&str]| json!({"apiGroups": groups, "resources": resources, "verbs": ["*"]});
        let rules = [
            rule(
                &["apps", "apps.kusionstack.io", "events.k8s.io", "policy"],
                &["*"],
            ),
            rule(&[""], pod_resources),
        ];
        let api = "rbac.authorization.k8s.io";
        let role = json!({"apiVersion": format!("{api}/v1"), "kind": "Role", "metadata": {"name": "r"}, "rules": rules});
        let binding = json!({
            "apiVersion": format!("{api}/v1"), "kind": "RoleBinding", "metadata": {"name": "r"},
            "roleRef": {"apiGroup": api, "kind": "Role", "name": "r"},
            "subjects": [{"apiGroup": api, "kind": "User", "name": "limited"}],
        });
        env.apply(vec![role, binding]).await
    };
    allow(&["pods", "pods/status", "services", "persistentvolumeclaims"]).await?;
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(env.cluster.controller_kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["as"] = json!("limited");
    let path = env
        .cluster
        .directory()
        .join(format!("limited-{}.json", env.namespace));
    fs::write(&path, kubeconfig.to_string())?;
    let _controller = env
        .start_with(CollaSet, &["--kubeconfig", &path.to_string_lossy()])
        .await?;
    env.api(COLLASET)
        .create("s", collaset(2, containers_requesting("10m")))
        .await?;
    let before = until_rolled_out(&env).await?;

    set_containers(&env, containers_requesting("20m")).await?;
    until_ready_message(&env, "cannot patch resource \"pods/resize\"").await?;
    allow(&["*"]).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(
        (values_at(&after, UID), values_at(&after, CPU)),
        (values_at(&before, UID), vec![&json!("20m"); 2])
    );
    Ok(())
}

/// How a change of the template is expected to reach the pod.
#[derive(Eq, PartialEq)]
enum Update {
    InPlace,
    Recreate,
}

/// Rewrites images to a mirror, and on request injects a sidecar with a value that is new each
/// time.
fn mirror_and_inject(pod: &mut Value) {
    if pod.label("inject") == "true" {
        let mut sidecar = container("proxy", OLD, IDLE_SCRIPT);
        sidecar["env"] = json!([
            {"name": "TOKEN", "value": fastrand::u64(..).to_string()},
            {"name": "LEVEL", "value": pod.annotation("proxy-level")},
        ]);
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(sidecar);
    }
    let image = format!("localhost:5000/{}", pod.text("/spec/containers/0/image"));
    pod["spec"]["containers"][0]["image"] = json!(image);
}

async fn an_updated_pod_has_the_same_webhook_mutations_as_a_new_one(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let _webhook = Webhook::start(&env, &["CREATE"], &["pods"], mirror_and_inject).await?;
    let (_controller, mut pods) = start_with_set(&env, collaset(1, idle_containers(OLD))).await?;
    let metadata = |metadata: Value| json!({"metadata": metadata});
    let changes = [
        (
            metadata(json!({"labels": {"inject": "true"}})),
            Update::Recreate,
            "/spec/containers/1/name",
            "proxy".to_owned(),
        ),
        (
            json!({"spec": {"containers": idle_containers(NEW)}}),
            Update::InPlace,
            "/spec/containers/0/image",
            format!("localhost:5000/{NEW}"),
        ),
        (
            metadata(json!({"labels": {"tier": "1"}})),
            Update::InPlace,
            "/metadata/labels/tier",
            "1".into(),
        ),
        (
            metadata(json!({"annotations": {"proxy-level": "debug"}})),
            Update::Recreate,
            "/spec/containers/1/env/1/value",
            "debug".into(),
        ),
    ];
    for (change, update, field, value) in changes {
        patch_spec(&env, json!({"template": change})).await?;
        let after = until_rolled_out(&env).await?;
        assert_eq!(
            (after[0].uid() == pods[0].uid(), after[0].text(field)),
            (update == Update::InPlace, &*value),
            "{change}"
        );
        pods = after;
    }
    Ok(())
}

fn round_cpu_up(pod: &mut Value) {
    let millicores: u32 = pod.text(CPU).trim_end_matches('m').parse().unwrap();
    *pod.pointer_mut(CPU).unwrap() = json!(format!("{}m", millicores.next_multiple_of(50)));
}

async fn a_webhook_may_adjust_a_resize(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let _webhook = Webhook::start(&env, &["UPDATE"], &["pods/resize"], round_cpu_up).await?;
    let (_controller, before) =
        start_with_set(&env, collaset(3, containers_requesting("50m"))).await?;
    // The webhook rounds both requests up to 100m, so the second resize does not change the pod.
    for cpu in ["70m", "80m"] {
        set_containers(&env, containers_requesting(cpu)).await?;
        let after = until_rolled_out(&env).await?;
        assert_eq!(
            (values_at(&after, UID), values_at(&after, CPU)),
            (values_at(&before, UID), vec![&json!("100m"); 3])
        );
    }
    Ok(())
}
