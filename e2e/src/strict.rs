//! The strict profile: the policies of a production cluster, for the namespaces of the chart tests.
//!
//! | Policy | Stands for |
//! |---|---|
//! | The `restricted` level of Pod Security, and an arbitrary UID for a pod that names none | OpenShift |
//! | A LimitRange, and a quota on CPU and memory | A shared cluster |
//! | A webhook that injects a sidecar | A service mesh |
//! | A webhook that rewrites images | A registry mirror's policy |
//! | An API priority level of about three seats, for all controllers together | A busy API server |
//!
//! Every local cluster also has the admission plugin `OwnerReferencesPermissionEnforcement`.

use anyhow::Result;
use drover_cluster::{Cluster, images};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{
    Json, Objects, admission, charts,
    fixtures::{IDLE_SCRIPT, container, spec},
    kinds::{
        CONFIG_MAP, FLOW_SCHEMA, LIMIT_RANGE, MUTATING_WEBHOOK, NAMESPACES, PRIORITY_LEVEL, QUOTA,
    },
};

/// The name of each of the profile's objects.
pub const NAME: &str = "strict";
/// The UID of a pod that names none. OpenShift assigns UIDs of this size.
pub const UID: u32 = 1_000_650_000;
/// The name of the injected sidecar.
const SIDECAR: &str = "mesh";
/// The prefix that the profile gives to the name of an image.
pub(crate) const REGISTRY: &str = "docker.io/library/";
const LABEL: &str = "test.drover.dev/profile";

/// Applies the profile to `namespace`, unless it has it. This does nothing on a cluster that is not
/// local, whose API server cannot reach the webhooks.
pub async fn apply(cluster: &Cluster, namespace: &str) -> Result<()> {
    static APPLYING: Mutex<()> = Mutex::const_new(());
    if cluster.audit_log().is_none() {
        return Ok(());
    }
    let _guard = APPLYING.lock().await;
    let api = |kind| Objects::new(cluster.client(), namespace, kind);
    if api(QUOTA).get(NAME).await.is_ok() {
        return Ok(());
    }
    prepare_cluster(cluster).await?;
    let labels = json!({LABEL: NAME, "pod-security.kubernetes.io/enforce": "restricted"});
    Objects::cluster_wide(cluster.client(), NAMESPACES)
        .patch(namespace, json!({"metadata": {"labels": labels}}))
        .await?;
    let limits = json!({
        "type": "Container",
        "defaultRequest": {"cpu": "2m", "memory": "8Mi"},
        "default": {"memory": "1Gi"},
        "max": {"memory": "1Gi"},
    });
    api(LIMIT_RANGE)
        .create(NAME, spec(json!({"limits": [limits]})))
        .await?;
    // The quota is too large to run out. It requires amounts, which the LimitRange supplies.
    let hard = json!({"requests.cpu": "10k", "requests.memory": "1Ti", "limits.memory": "1Ti"});
    api(QUOTA).create(NAME, spec(json!({"hard": hard}))).await?;
    let is_enforced = |quota: &Value| quota.at("/status/used").is_object();
    api(QUOTA).until(NAME, "is enforced", is_enforced).await?;
    admission::until_webhooks_apply(&api(CONFIG_MAP)).await
}

/// Creates the cluster-scoped objects, unless the cluster has them.
async fn prepare_cluster(cluster: &Cluster) -> Result<()> {
    let api = |kind| Objects::cluster_wide(cluster.client(), kind);
    if api(MUTATING_WEBHOOK).get(NAME).await.is_ok() {
        return Ok(());
    }
    let queuing = json!({"queues": 16, "handSize": 2, "queueLengthLimit": 4});
    let limited = json!({
        "nominalConcurrencyShares": 1, "lendablePercent": 0, "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Queue", "queuing": queuing},
    });
    let level = json!({"type": "Limited", "limited": limited});
    api(PRIORITY_LEVEL).create(NAME, spec(level)).await?;
    let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true});
    let accounts = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": charts::NAMESPACE, "name": "*"}});
    let schema = json!({
        "priorityLevelConfiguration": {"name": NAME},
        "matchingPrecedence": 8000,
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": [accounts], "resourceRules": [everything]}],
    });
    api(FLOW_SCHEMA).create(NAME, spec(schema)).await?;

    let selector = json!({"matchLabels": {LABEL: NAME}});
    let webhooks = [
        admission::lasting_webhook(cluster, selector.clone(), "CREATE", admit)?,
        admission::lasting_webhook(cluster, selector, "UPDATE", rewrite_images)?,
    ];
    let configuration = json!({"webhooks": webhooks});
    api(MUTATING_WEBHOOK)
        .create(NAME, configuration)
        .await
        .map(drop)
}

fn admit(pod: &mut Value) {
    // Like OpenShift, the webhook fills in what `restricted` asks for. The controllers' pods get only
    // a UID, so that the charts have to pass by themselves.
    let is_controller = pod.label("app.kubernetes.io/part-of") == "drover";
    if !is_controller {
        let context = &mut pod["spec"]["securityContext"];
        set_default(&mut context["runAsNonRoot"], json!(true));
        set_default(
            &mut context["seccompProfile"],
            json!({"type": "RuntimeDefault"}),
        );
        containers(pod).for_each(restrict);
    }
    for field in ["runAsUser", "fsGroup"] {
        set_default(&mut pod["spec"]["securityContext"][field], json!(UID));
    }
    inject_sidecar(pod);
    rewrite_images(pod);
}

fn restrict(container: &mut Value) {
    let context = &mut container["securityContext"];
    set_default(&mut context["allowPrivilegeEscalation"], json!(false));
    set_default(&mut context["capabilities"], json!({"drop": ["ALL"]}));
}

/// Injects a native sidecar before the other init containers, as Istio does.
fn inject_sidecar(pod: &mut Value) {
    let mut sidecar = container(SIDECAR, images::OLD, IDLE_SCRIPT);
    sidecar["restartPolicy"] = json!("Always");
    let amounts = json!({"cpu": "1m", "memory": "4Mi"});
    sidecar["resources"] = json!({"requests": amounts, "limits": {"memory": "64Mi"}});
    restrict(&mut sidecar);
    let own = pod.list("/spec/initContainers").iter().cloned();
    pod["spec"]["initContainers"] = [sidecar].into_iter().chain(own).collect();
}

/// Writes out the registry of each image. The node still finds the image, but its name has changed.
fn rewrite_images(pod: &mut Value) {
    for container in containers(pod) {
        if !container.text("/image").contains('/') {
            container["image"] = json!(format!("{REGISTRY}{}", container.text("/image")));
        }
    }
}

fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod["spec"].as_object_mut().into_iter().flatten();
    let lists =
        fields.filter(|(name, _)| ["containers", "initContainers"].contains(&name.as_str()));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten()
}

fn set_default(field: &mut Value, value: Value) {
    if field.is_null() {
        *field = value;
    }
}
