//! Tells the containers and volumes of a pod's template from those that admission has injected,
//! such as a mesh's proxy.

use std::sync::Arc;

use drover_core::{
    meta::MetaExt,
    pod::{ContainerStatus, Phase, PodView, Terminated},
};
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::Value;

use super::json::objects;

/// The pod annotation with the names of the template's containers and init containers, separated by
/// commas.
pub(crate) const ANNOTATION: &str = "drover.dev/template-containers";
/// The pod annotation with the names of the template's `emptyDir` volumes, if there are any.
pub(crate) const VOLUMES_ANNOTATION: &str = "drover.dev/template-volumes";

/// Adds the annotations that list the template's containers and volumes.
pub(crate) fn record(template: &mut PodTemplate) {
    let names = template.all_containers().map(|it| text(it, "name"));
    let names = names.collect::<Vec<_>>().join(",");
    let (volumes, annotations) = (empty_dirs(template), &mut template.annotations);
    annotations.insert(ANNOTATION.into(), names);
    match &*volumes {
        [] => annotations.remove(VOLUMES_ANNOTATION),
        volumes => annotations.insert(VOLUMES_ANNOTATION.into(), volumes.join(",")),
    };
}

/// The `emptyDir` volumes of the template that `pod` was created from, if the pod lists them.
pub(crate) fn template_volumes(pod: &PodView) -> Option<Vec<String>> {
    pod.annotation(ANNOTATION)?;
    Some(match pod.annotation(VOLUMES_ANNOTATION) {
        Some(names) => names.split(',').map(String::from).collect(),
        None => Vec::new(),
    })
}

/// In a pod that lacks [`ANNOTATION`], every container counts as the template's.
fn is_from_template(pod: &PodView, container: &str) -> bool {
    pod.annotation(ANNOTATION)
        .is_none_or(|names| names.split(',').any(|name| name == container))
}

/// The pod without its injected containers. Their statuses are kept until the pod runs, because
/// such a container can keep the pod from starting.
pub(crate) fn without_injected(pod: Arc<PodView>) -> Arc<PodView> {
    let mut containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
    if containers.all(|container| is_from_template(&pod, &container.name)) {
        return pod;
    }
    let mut view = PodView::clone(&pod);
    let mut containers = pod.spec.containers.to_vec();
    containers.retain(|container| is_from_template(&pod, &container.name));
    view.spec.containers = containers.into();
    if pod.status.phase == Phase::Running {
        let own_statuses = |statuses: &[ContainerStatus]| {
            let is_own = |status: &&ContainerStatus| is_from_template(&pod, &status.name);
            statuses.iter().filter(is_own).cloned().collect()
        };
        view.status.container_statuses = own_statuses(&pod.status.container_statuses);
        view.status.init_container_statuses = own_statuses(&pod.status.init_container_statuses);
    }
    Arc::new(view)
}

/// How the container's latest run has ended, if any has.
pub(crate) fn last_exit(container: &ContainerStatus) -> Option<&Terminated> {
    let current = container.state.terminated.as_deref();
    current.or(container.last_state.terminated.as_deref())
}

/// Whether the container has run, and does not run now.
pub(crate) fn is_down(container: &ContainerStatus) -> bool {
    !container.state.is_running() && last_exit(container).is_some()
}

/// The total number of exits of the template's app containers. The kubelet counts a restart only
/// once the next run begins.
pub(crate) fn exits(pod: &PodView) -> i32 {
    let statuses = pod.status.container_statuses.iter();
    statuses
        .filter(|status| is_from_template(pod, &status.name))
        .map(|status| status.restart_count.saturating_add(is_down(status).into()))
        .fold(0, i32::saturating_add)
}

/// The names of a template's `emptyDir` volumes.
pub(crate) fn empty_dirs(template: &PodTemplate) -> Vec<String> {
    let volumes = objects(&template.spec, "volumes");
    let empty_dirs = volumes.iter().filter(|volume| is_empty_dir(volume));
    empty_dirs.map(|it| text(it, "name").into()).collect()
}

/// A volume that names no source is an `emptyDir` too.
pub(crate) fn is_empty_dir(volume: &Object) -> bool {
    volume
        .iter()
        .all(|(field, value)| field == "name" || field == "emptyDir" || value.is_null())
}

pub(crate) fn is_writable(mount: &Object) -> bool {
    mount.get("readOnly") != Some(&Value::Bool(true))
}
