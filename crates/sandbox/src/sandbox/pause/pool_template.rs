//! The template with which a paused sandbox resumes, if its pod came from a Pool. The pause's
//! SandboxSnapshot stores the template in an annotation, because the pod and the Pool may be deleted.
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
    json::items,
    template::{PodTemplate, text},
};
use serde_json::{Value, json};

use crate::{
    model::{
        containers, fork, original_requests,
        pool_pod::{PoolPod, TEMPLATE_KEYS_ANNOTATION},
        workspace,
    },
    sandbox::{observe::Observed, pods::SandboxPod, pool_spec},
};

const ANNOTATION: &str = "drover.dev/pod-template";
/// The server of OpenSandbox, the project that defines this API, uses this label to find a pod that
/// does not belong to a Pool.
const ID_LABEL: &str = "opensandbox.io/id";
/// The fields of a pod's spec that the scheduler, admission or `kubectl debug` fill in.
const FILLED_IN: [&str; 5] = [
    "nodeName",
    "ephemeralContainers",
    "overhead",
    "priority",
    "preemptionPolicy",
];

/// The Pool's template, if `pod` was created from its current revision.
pub(in crate::sandbox) fn if_unchanged(observed: &Observed, pod: &SandboxPod) -> Option<Value> {
    let pool = pod.pool.as_deref()?;
    let status = pool.status.as_ref()?;
    let is_current = status.observed_generation == pool.metadata.generation
        && pod.label(REVISION_LABEL) == Some(&status.revision);
    if is_current {
        of_pool(observed, pool)
    } else {
        None
    }
}

/// The template from which `pool` creates pods now, with the files of its snapshot.
pub(in crate::sandbox) fn of_pool(observed: &Observed, pool: &Pool) -> Option<Value> {
    let fork = pool_spec::fork_of(observed, pool).ok()?;
    let spec = fork::spec_of_pool(&pool.spec, fork.as_deref());
    let template = fork::restored_template(spec.template.as_ref(), fork.as_deref());
    template.ok().map(without_pool_metadata)
}

/// The write that creates `snapshot`, with the template of `pod` in its annotation.
pub(in crate::sandbox) fn create_snapshot(
    observed: &Observed,
    name: &str,
    mut snapshot: Value,
    pod: &SandboxPod,
    pool_pod: &PoolPod,
) -> Write {
    let template = pod
        .pool
        .as_deref()
        .and_then(|pool| of_pool(observed, pool))
        .unwrap_or_default();
    snapshot["metadata"]["annotations"][ANNOTATION] = json!(template.to_string());
    let create = Write::create::<SandboxSnapshot>(name, snapshot);
    match if_unchanged(observed, pod) {
        Some(_) => create,
        None => create.filled_from(pool_pod, derive_from_pod),
    }
}

/// Replaces the Pool's current template in `snapshot` with a template that is derived from `pod`.
fn derive_from_pod(snapshot: &mut Value, pod: Value) {
    let Ok(mut template) = PodTemplate::parse(pod) else {
        return;
    };
    original_requests::restore_in(&mut template);
    drop_workspaces(&mut template);
    let stored = &mut snapshot["metadata"]["annotations"][ANNOTATION];
    let (annotations, spec) = (&mut template.annotations, &mut template.spec);
    if let Some(names) = annotations.get(containers::ANNOTATION).cloned() {
        // The pod lists the containers and the annotations of the template that it was created from.
        let keys = annotations.get(TEMPLATE_KEYS_ANNOTATION).cloned();
        let lists = |list: &str, item: &str| list.split(',').any(|listed| listed == item);
        annotations.retain(|key, _| keys.as_ref().is_some_and(|keys| lists(keys, key)));
        let containers = &mut template.containers;
        containers.retain(|container| lists(&names, text(container, "name")));
        if let Some(Value::Array(init)) = spec.get_mut("initContainers") {
            init.retain(|it| it["name"].as_str().is_some_and(|name| lists(&names, name)));
        }
    } else {
        let pool_template: Value =
            serde_json::from_str(stored.as_str().unwrap_or_default()).unwrap_or_default();
        annotations.retain(|key, _| pool_template["metadata"]["annotations"].get(key).is_some());
        // Admission sets the default service account in a pod whose template names none. In a
        // template, naming an account would ask for a token.
        spec.retain(|field, name| {
            let is_default_account = field.starts_with("serviceAccount") && *name == "default";
            !is_default_account || pool_template["spec"].get(field).is_some()
        });
    }
    spec.retain(|field, _| !FILLED_IN.contains(&&**field));
    template.finalizers.clear();
    drop_token_mounts(&mut template);
    drop_unused_volumes(&mut template);
    *stored = json!(without_pool_metadata(template).to_string());
}

/// The sandbox adds its workspaces to each of its pods. In the template they would reach its forks and its copies.
fn drop_workspaces(template: &mut PodTemplate) {
    let names = template
        .annotations
        .get(workspace::POD_ANNOTATION)
        .cloned()
        .unwrap_or_default();
    if let Some(Value::Array(volumes)) = template.spec.get_mut("volumes") {
        volumes.retain(|volume| names.split(',').all(|name| volume["name"] != name));
    }
}

/// Admission mounts the service account's token again, if the pod should have it.
fn drop_token_mounts(template: &mut PodTemplate) {
    let init = template.spec.get_mut("initContainers");
    let init = init.and_then(Value::as_array_mut).into_iter().flatten();
    let init = init.filter_map(Value::as_object_mut);
    let is_token = |name: &str| name.starts_with("kube-api-access-");
    for container in template.containers.iter_mut().chain(init) {
        if let Some(Value::Array(mounts)) = container.get_mut("volumeMounts") {
            mounts.retain(|mount| !mount["name"].as_str().is_some_and(is_token));
        }
    }
}

/// Admission adds the volumes of an injected container again.
fn drop_unused_volumes(template: &mut PodTemplate) {
    let containers = template.all_containers();
    let lists = containers.flat_map(|it| [it.get("volumeMounts"), it.get("volumeDevices")]);
    let mounts = lists.flatten().flat_map(items);
    let used: Vec<_> = mounts.map(|mount| mount["name"].clone()).collect();
    if let Some(Value::Array(volumes)) = template.spec.get_mut("volumes") {
        volumes.retain(|volume| used.contains(&volume["name"]));
    }
}

/// Removes the labels and annotations that would tie a new pod to the Pool or to another sandbox.
fn without_pool_metadata(mut template: PodTemplate) -> Value {
    PoolPod::strip_controller_annotations(&mut template);
    let pool_labels = [POOL_LABEL, REVISION_LABEL, EVICT_LABEL];
    for label in pool_labels.into_iter().chain([NAME_LABEL, INDEX_LABEL]) {
        template.labels.remove(label);
    }
    template.into_json()
}

/// `template` without the labels that name its sandbox or its Pool, so that a fork is not taken for its source.
pub(in crate::sandbox) fn for_fork(mut template: PodTemplate) -> Value {
    template.labels.remove(ID_LABEL);
    without_pool_metadata(template)
}

/// The template that `snapshot` stores. A snapshot from another controller or from an earlier
/// release of Drover stores none, and the Pool's template is then the best substitute.
pub(super) fn saved(
    observed: &Observed,
    snapshot: &SandboxSnapshot,
    pool: Option<&Pool>,
) -> Option<Value> {
    let stored = snapshot.json_annotation(ANNOTATION);
    stored
        .filter(Value::is_object)
        .or_else(|| of_pool(observed, pool?))
}

/// Adapts `template` for use as the sandbox's own template.
pub(in crate::sandbox) fn for_sandbox(sandbox: &BatchSandbox, template: Value) -> Value {
    let id_label = sandbox.label(ID_LABEL).map(|id| (ID_LABEL, id));
    match PodTemplate::parse(&template) {
        Ok(parsed) => parsed.with_labels(id_label).into_json(),
        Err(_) => template,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_lists_nothing_keeps_no_token_no_workspace_and_no_annotation_that_its_pool_lacks()
    {
        let present = json!({"metadata": {"annotations": {"own": "new"}}});
        let mut snapshot = json!({"metadata": {"annotations": {ANNOTATION: present.to_string()}}});
        let spec = json!({
            "nodeName": "n",
            "serviceAccount": "default",
            "serviceAccountName": "default",
            "containers": [{"name": "c", "volumeMounts": [{"name": "kube-api-access-x"}, {"name": "work"}, {"name": "data"}]}],
            "volumes": [{"name": "kube-api-access-x"}, {"name": "work"}, {"name": "data"}],
        });
        derive_from_pod(
            &mut snapshot,
            json!({"metadata": {"annotations": {"own": "old", "cni": "1", workspace::POD_ANNOTATION: "data"}}, "spec": spec}),
        );
        let template: Value = serde_json::from_str(
            snapshot["metadata"]["annotations"][ANNOTATION]
                .as_str()
                .unwrap(),
        )
        .unwrap();
        assert_eq!(template["metadata"]["annotations"], json!({"own": "old"}));
        let mounts = json!([{"name": "work"}, {"name": "data"}]);
        assert_eq!(
            template["spec"],
            json!({"containers": [{"name": "c", "volumeMounts": mounts}], "volumes": [{"name": "work"}]})
        );
    }
}
