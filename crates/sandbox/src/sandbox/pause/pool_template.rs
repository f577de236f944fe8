//! The template with which a pooled sandbox resumes. The snapshot stores it, because the pod and
//! the Pool may be deleted.
//!
//! Admission and the network plugin may refuse on a new pod what they added to the running pod, so
//! the template is that of the Pool. If the Pool was edited or deleted, the template is derived
//! from the pod, without injected containers and added annotations.

use drover_api::sandbox::{
    BatchSandbox, EVICT_LABEL, INDEX_LABEL, NAME_LABEL, POOL_LABEL, Pool, REVISION_LABEL,
    SandboxSnapshot,
};
use drover_core::meta::MetaExt;
use drover_runtime::{
    Write,
    template::{PodTemplate, text},
};
use serde_json::{Value, json};

use crate::{
    model::{
        containers,
        pool_pod::{PoolPod, TEMPLATE_ANNOTATIONS},
    },
    sandbox::pods::SandboxPod,
};

const ANNOTATION: &str = "drover.dev/pod-template";
/// OpenSandbox's server uses this label to find a pod that does not belong to a pool.
const ID_LABEL: &str = "opensandbox.io/id";
/// The fields of a pod's spec that the scheduler, admission or `kubectl debug` fill in.
const FILLED_IN: [&str; 5] = [
    "nodeName",
    "ephemeralContainers",
    "overhead",
    "priority",
    "preemptionPolicy",
];

/// The Pool's template, if `member` was created from its current revision.
pub(in crate::sandbox) fn unchanged(member: &SandboxPod) -> Option<Value> {
    let pool = member.pool.as_deref()?;
    let status = pool
        .status
        .as_ref()
        .filter(|status| status.observed_generation == pool.metadata.generation)?;
    if member.pod.label(REVISION_LABEL) != Some(&status.revision) {
        return None;
    }
    of_pool(pool)
}

fn of_pool(pool: &Pool) -> Option<Value> {
    PodTemplate::parse(pool.spec.template.as_ref()?.to_value())
        .ok()
        .map(clean)
}

/// Creates `snapshot` together with the template of `member`, which is one of a pool's pods.
pub(in crate::sandbox) fn create_with(
    name: &str,
    mut snapshot: Value,
    member: &SandboxPod,
    pod: &PoolPod,
) -> Write {
    let unchanged = unchanged(member);
    let template = unchanged
        .clone()
        .or_else(|| of_pool(member.pool.as_deref()?))
        .unwrap_or_default();
    snapshot["metadata"]["annotations"][ANNOTATION] = json!(template.to_string());
    let create = Write::create::<SandboxSnapshot>(name, snapshot);
    if unchanged.is_some() {
        create
    } else {
        create.filled_from(pod, take_from_pod)
    }
}

/// Replaces the Pool's current template in `snapshot` with a template that is derived from `pod`.
fn take_from_pod(snapshot: &mut Value, pod: Value) {
    let Ok(mut template) = PodTemplate::parse(pod) else {
        return;
    };
    let stored = &mut snapshot["metadata"]["annotations"][ANNOTATION];
    let present: Value =
        serde_json::from_str(stored.as_str().unwrap_or_default()).unwrap_or_default();
    let recorded = |key: &str| {
        Some(
            template
                .annotations
                .get(key)?
                .split(',')
                .map(String::from)
                .collect::<Vec<_>>(),
        )
    };
    let (names, keys) = (
        recorded(containers::ANNOTATION),
        recorded(TEMPLATE_ANNOTATIONS).unwrap_or_default(),
    );
    match names {
        Some(names) => {
            template.annotations.retain(|key, _| keys.contains(key));
            template
                .containers
                .retain(|container| names.iter().any(|name| name == text(container, "name")));
            if let Some(Value::Array(init)) = template.spec.get_mut("initContainers") {
                init.retain(|container| names.iter().any(|name| container["name"] == *name));
            }
        }
        None => {
            template
                .annotations
                .retain(|key, _| present["metadata"]["annotations"].get(key).is_some());
            // Admission sets the default account in a pod whose template names none. In a template,
            // naming an account would ask for a token.
            let is_added = |field: &str, name: &Value| {
                *name == "default" && present["spec"].get(field).is_none()
            };
            template.spec.retain(|field, value| {
                !(field.starts_with("serviceAccount") && is_added(field, value))
            });
        }
    }
    drop_token_mounts(&mut template);
    template.finalizers.clear();
    template
        .spec
        .retain(|field, _| !FILLED_IN.contains(&&**field));
    drop_unused_volumes(&mut template);
    *stored = json!(clean(template).to_string());
}

/// Admission mounts the service account's token again, if the pod should have it.
fn drop_token_mounts(template: &mut PodTemplate) {
    let init = template
        .spec
        .get_mut("initContainers")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    let all = template
        .containers
        .iter_mut()
        .chain(init.filter_map(Value::as_object_mut));
    for mounts in all.filter_map(|container| container.get_mut("volumeMounts")?.as_array_mut()) {
        mounts.retain(|mount| {
            !mount["name"]
                .as_str()
                .is_some_and(|name| name.starts_with("kube-api-access-"))
        });
    }
}

/// Admission adds the volumes of an injected container again.
fn drop_unused_volumes(template: &mut PodTemplate) {
    let all = template.all_containers();
    let uses =
        all.flat_map(|it| ["volumeMounts", "volumeDevices"].map(|list| it.get(list)?.as_array()));
    let used: Vec<_> = uses
        .flatten()
        .flatten()
        .map(|mount| mount["name"].clone())
        .collect();
    if let Some(Value::Array(volumes)) = template.spec.get_mut("volumes") {
        volumes.retain(|volume| used.contains(&volume["name"]));
    }
}

fn clean(mut template: PodTemplate) -> Value {
    PoolPod::strip_marks(&mut template);
    template.labels.retain(|key, _| {
        ![
            POOL_LABEL,
            REVISION_LABEL,
            EVICT_LABEL,
            NAME_LABEL,
            INDEX_LABEL,
        ]
        .contains(&&**key)
    });
    template.into_json()
}

/// The template that `snapshot` stores. A snapshot from another controller or from format version 1
/// stores none, and the Pool's template is then the best substitute.
pub(super) fn saved(snapshot: &SandboxSnapshot, pool: Option<&Pool>) -> Option<Value> {
    snapshot
        .json_annotation(ANNOTATION)
        .filter(Value::is_object)
        .or_else(|| of_pool(pool?))
}

/// Adapts `template` for use as the sandbox's own template.
pub(super) fn for_sandbox(sandbox: &BatchSandbox, template: Value) -> Value {
    match PodTemplate::parse(&template) {
        Ok(parsed) => parsed
            .with_labels(sandbox.label(ID_LABEL).map(|id| (ID_LABEL, id)))
            .into_json(),
        Err(_) => template,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_lists_nothing_keeps_no_token_and_no_annotation_that_its_pool_lacks() {
        let present = json!({"metadata": {"annotations": {"own": "new"}}});
        let mut snapshot = json!({"metadata": {"annotations": {ANNOTATION: present.to_string()}}});
        let spec = json!({
            "nodeName": "n",
            "serviceAccount": "default",
            "serviceAccountName": "default",
            "containers": [{"name": "c", "volumeMounts": [{"name": "kube-api-access-x"}, {"name": "work"}]}],
            "volumes": [{"name": "kube-api-access-x"}, {"name": "work"}],
        });
        take_from_pod(
            &mut snapshot,
            json!({"metadata": {"annotations": {"own": "old", "cni": "1"}}, "spec": spec}),
        );
        let template: Value = serde_json::from_str(
            snapshot["metadata"]["annotations"][ANNOTATION]
                .as_str()
                .unwrap(),
        )
        .unwrap();
        assert_eq!(template["metadata"]["annotations"], json!({"own": "old"}));
        let work = json!([{"name": "work"}]);
        assert_eq!(
            template["spec"],
            json!({"containers": [{"name": "c", "volumeMounts": work}], "volumes": work})
        );
    }
}
