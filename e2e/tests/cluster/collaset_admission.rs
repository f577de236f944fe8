//! Tests of a CollaSet's updates under admission policies, webhooks and missing permissions.

use std::fs;

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet,
    Json, Lab,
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
        a_pod_is_put_back_when_only_the_real_patch_is_refused,
        no_pod_leaves_service_for_a_deletion_that_a_policy_refuses,
        a_pod_is_put_back_when_only_the_real_deletion_is_refused,
        a_missing_permission_does_not_count_as_a_refused_resize,
    ],
    OwnControlPlane: [an_updated_pod_is_what_admission_makes_of_a_new_one, a_webhook_may_adjust_a_resize],
}

const UID: &str = "/metadata/uid";

fn has_new_image() -> String {
    format!("object.spec.containers[0].image == '{NEW}'")
}

fn times_out_of_service(states: &[Vec<Value>]) -> usize {
    let mut closed: Vec<_> = states
        .iter()
        .map(|all| all.iter().any(|pod| !pod.is(GATE)))
        .collect();
    closed.dedup();
    closed.into_iter().filter(|is_closed| *is_closed).count()
}

/// Sets an image whose rollout needs the refused `operation`. Returns how often pods left service
/// before the set reported the refusal.
async fn drains_until_refused(lab: &Lab, operation: &str, refuses: &str) -> Result<usize> {
    let (controller, before) = settled(lab, collaset(2, on(OLD))).await?;
    refuse(lab, operation, refuses, "that image is not approved").await?;
    if operation == "DELETE" {
        edit(
            lab,
            json!({"updateStrategy": {"podUpgradePolicy": "Recreate"}}),
        )
        .await?;
    }
    let mut history = lab.of(POD).history().await?;
    set_containers(lab, on(NEW)).await?;
    let serves_and_says_why = |set: &Value| {
        set.is("Stalled")
            && set
                .condition("Stalled")
                .text("/message")
                .contains("that image is not approved")
            && set.at("/status/availableReplicas") == 2
    };
    lab.of(COLLASET)
        .until("s", "serves, and quotes the policy", serves_and_says_why)
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    lab.of(POD)
        .patch(
            before[0].name(),
            json!({"metadata": {"labels": {"seen": "1"}}}),
        )
        .await?;
    let states = history
        .until("the label", |all| {
            all.iter().any(|pod| pod.label("seen") == "1")
        })
        .await?;
    let drains = times_out_of_service(states);

    stop_refusing(lab).await?;
    assert_eq!(
        each(&rolled_out(lab).await?, UID) == each(&before, UID),
        operation == "UPDATE"
    );
    Ok(drains)
}

async fn no_pod_leaves_service_for_a_patch_that_a_policy_refuses(lab: Lab) -> Result<()> {
    assert_eq!(
        drains_until_refused(&lab, "UPDATE", &has_new_image()).await?,
        0
    );
    Ok(())
}

async fn a_pod_is_put_back_when_only_the_real_patch_is_refused(lab: Lab) -> Result<()> {
    assert_eq!(
        drains_until_refused(
            &lab,
            "UPDATE",
            &format!("!request.dryRun && {}", has_new_image())
        )
        .await?,
        1
    );
    Ok(())
}

async fn no_pod_leaves_service_for_a_deletion_that_a_policy_refuses(lab: Lab) -> Result<()> {
    assert_eq!(drains_until_refused(&lab, "DELETE", "true").await?, 0);
    Ok(())
}

async fn a_pod_is_put_back_when_only_the_real_deletion_is_refused(lab: Lab) -> Result<()> {
    assert_eq!(
        drains_until_refused(&lab, "DELETE", "!request.dryRun").await?,
        1
    );
    Ok(())
}

fn requesting(cpu: &str) -> Value {
    let mut containers = on(NEW);
    containers[0]["resources"] = json!({"requests": {"cpu": cpu}});
    containers
}

const CPU: &str = "/spec/containers/0/resources/requests/cpu";

async fn a_missing_permission_does_not_count_as_a_refused_resize(lab: Lab) -> Result<()> {
    let allow = async |pod_resources: &[&str]| {
        let rule = |groups: &[&str], resources: &[&str]| json!({"apiGroups": groups, "resources": resources, "verbs": ["*"]});
        let rules = [
            rule(&["apps", "apps.kusionstack.io", "events.k8s.io"], &["*"]),
            rule(&[""], pod_resources),
        ];
        let api = "rbac.authorization.k8s.io";
        let role = json!({"apiVersion": format!("{api}/v1"), "kind": "Role", "metadata": {"name": "r"}, "rules": rules});
        let binding = json!({
            "apiVersion": format!("{api}/v1"), "kind": "RoleBinding", "metadata": {"name": "r"},
            "roleRef": {"apiGroup": api, "kind": "Role", "name": "r"},
            "subjects": [{"apiGroup": api, "kind": "User", "name": "limited"}],
        });
        lab.apply(vec![role, binding]).await
    };
    allow(&["pods", "pods/status", "services", "persistentvolumeclaims"]).await?;
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(lab.cluster.controller_kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["as"] = json!("limited");
    let path = lab
        .cluster
        .directory()
        .join(format!("limited-{}.json", lab.namespace));
    fs::write(&path, kubeconfig.to_string())?;
    let _controller = lab
        .start_with(CollaSet, &["--kubeconfig", &path.to_string_lossy()])
        .await?;
    lab.of(COLLASET)
        .create("s", collaset(2, requesting("10m")))
        .await?;
    let before = rolled_out(&lab).await?;

    set_containers(&lab, requesting("20m")).await?;
    until_ready_message(&lab, "cannot patch resource \"pods/resize\"").await?;
    allow(&["*"]).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        (each(&after, UID), each(&after, CPU)),
        (each(&before, UID), vec![&json!("20m"); 2])
    );
    Ok(())
}

/// Rewrites images to a mirror, and on request injects a sidecar with a value that is new each
/// time.
fn mirror_and_inject(pod: &mut Value) {
    if pod.label("inject") == "true" {
        let mut sidecar = container("proxy", OLD, IDLE);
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

async fn an_updated_pod_is_what_admission_makes_of_a_new_one(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let _webhook = Webhook::start(&lab, &["CREATE"], &["pods"], mirror_and_inject).await?;
    let (_controller, mut pods) = settled(&lab, collaset(1, on(OLD))).await?;
    let metadata = |metadata: Value| json!({"metadata": metadata});
    let changes = [
        (
            metadata(json!({"labels": {"inject": "true"}})),
            false,
            "/spec/containers/1/name",
            "proxy".to_owned(),
        ),
        (
            json!({"spec": {"containers": on(NEW)}}),
            true,
            "/spec/containers/0/image",
            format!("localhost:5000/{NEW}"),
        ),
        (
            metadata(json!({"labels": {"tier": "1"}})),
            true,
            "/metadata/labels/tier",
            "1".into(),
        ),
        (
            metadata(json!({"annotations": {"proxy-level": "debug"}})),
            false,
            "/spec/containers/1/env/1/value",
            "debug".into(),
        ),
    ];
    for (change, is_in_place, field, value) in changes {
        edit(&lab, json!({"template": change})).await?;
        let after = rolled_out(&lab).await?;
        assert_eq!(
            (after[0].uid() == pods[0].uid(), after[0].text(field)),
            (is_in_place, &*value),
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

async fn a_webhook_may_adjust_a_resize(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let _webhook = Webhook::start(&lab, &["UPDATE"], &["pods/resize"], round_cpu_up).await?;
    let (_controller, before) = settled(&lab, collaset(3, requesting("50m"))).await?;
    // The webhook rewrites the second image so that the pod does not change.
    for cpu in ["70m", "80m"] {
        set_containers(&lab, requesting(cpu)).await?;
        let after = rolled_out(&lab).await?;
        assert_eq!(
            (each(&after, UID), each(&after, CPU)),
            (each(&before, UID), vec![&json!("100m"); 3])
        );
    }
    Ok(())
}
