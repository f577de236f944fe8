//! Chooses the `emptyDir` volumes that a pause saves.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::meta::MetaExt;
use drover_runtime::template::text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{commit_result::CommitResult, image, target};
use crate::model::{
    containers::{is_writable, objects},
    saved_volumes::{SavedVolume, SavedVolumes, UNSAVED_ANNOTATION, UnsavedVolumes},
    snapshots::ContainerIds,
    source::SourcePod,
};

/// The annotation with a JSON list of the names of the volumes to save.
pub(super) const CHOSEN_ANNOTATION: &str = "drover.dev/source-volumes";

/// The name and the image of each volume to save.
///
/// Users can write the annotation, so it counts only for a pause, which freezes every container
/// that can write to a volume.
pub(super) fn chosen(snapshot: &SandboxSnapshot) -> Vec<(String, String)> {
    if !target::should_leave_pod_frozen(snapshot) {
        return Vec::new();
    }
    let names: Vec<String> = snapshot
        .json_annotation(CHOSEN_ANNOTATION)
        .unwrap_or_default();
    let is_name = |name: &String| drover_core::names::is_dns_subdomain(name);
    names
        .into_iter()
        .filter(is_name)
        .filter_map(|name| Some((name.clone(), image::of_volume(snapshot, &name)?)))
        .collect()
}

/// The input of [`choose`].
#[derive(Default, Deserialize, Serialize)]
struct Criteria {
    containers: Vec<String>,
    template_volumes: Option<Vec<String>>,
}

/// The value that [`CHOSEN_ANNOTATION`] has in a patch until [`choose`] has completed the patch.
pub(super) fn criteria(ids: &ContainerIds, pod: &SourcePod) -> String {
    json!(Criteria {
        containers: ids.keys().cloned().collect(),
        template_volumes: pod.template_volumes.clone()
    })
    .to_string()
}

/// Puts into `patch` the disk-backed `emptyDir` volumes of `pod` that a saved container may write
/// to, and those that are [`UnsavedVolumes`].
pub(super) fn choose(patch: &mut Value, pod: Value) {
    let annotation = &mut patch["metadata"]["annotations"][CHOSEN_ANNOTATION];
    let criteria: Criteria =
        serde_json::from_str(annotation.as_str().unwrap_or_default()).unwrap_or_default();
    let spec = pod["spec"].as_object().cloned().unwrap_or_default();
    let (volumes, mut containers) = (objects(&spec, "volumes"), objects(&spec, "containers"));
    containers.retain(|container| {
        criteria
            .containers
            .iter()
            .any(|saved| saved == text(container, "name"))
    });
    // A volume that admission has added is added again at a resume. But if the template has a
    // volume that the pod lacks, one may have been renamed, and its files must not be dropped
    // unnoticed.
    let is_in_pod = |name: &String| volumes.iter().any(|volume| text(volume, "name") == name);
    let own = criteria
        .template_volumes
        .filter(|own| own.iter().all(is_in_pod));
    let uses = containers
        .iter()
        .flat_map(|it| [objects(it, "volumeMounts"), objects(it, "volumeDevices")]);
    let writable: Vec<_> = uses.flatten().filter(is_writable).collect();
    let (mut names, mut unsaved) = (Vec::new(), UnsavedVolumes::default());
    for volume in &volumes {
        let name = text(volume, "name").to_owned();
        let mounts: Vec<_> = writable
            .iter()
            .filter(|mount| text(mount, "name") == name)
            .collect();
        let is_own = own.as_ref().is_none_or(|own| own.contains(&name));
        let is_shared_memory = mounts
            .iter()
            .all(|it| text(it, "mountPath").trim_end_matches('/') == "/dev/shm");
        match volume
            .get("emptyDir")
            .and_then(Value::as_object)
            .map(|source| text(source, "medium"))
        {
            _ if mounts.is_empty() => {}
            Some("") if is_own => names.push(name),
            Some(_) if is_own && !is_shared_memory => unsaved.memory.push(name),
            None if volume.get("ephemeral").is_some_and(Value::is_object) => {
                unsaved.ephemeral.push(name)
            }
            _ => {}
        }
    }
    *annotation = json!(names).to_string().into();
    if unsaved != UnsavedVolumes::default() {
        patch["metadata"]["annotations"][UNSAVED_ANNOTATION] = json!(unsaved).to_string().into();
    }
}

/// The chosen volumes as the committer has saved them, or `None` if no volume was chosen.
pub(super) fn saved(snapshot: &SandboxSnapshot, result: &CommitResult) -> Option<SavedVolumes> {
    let saved = chosen(snapshot).into_iter().map(|(name, image)| {
        match result
            .volumes
            .iter()
            .flatten()
            .find(|pushed| pushed.name == name)
        {
            Some(pushed) => SavedVolume {
                name,
                image: format!("{image}@{}", pushed.digest),
                container: pushed.container.clone(),
            },
            None => SavedVolume {
                name,
                image,
                container: String::new(),
            },
        }
    });
    Some(SavedVolumes(saved.collect())).filter(|saved| !saved.0.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saves_the_templates_disk_backed_volumes_that_a_saved_container_writes_to() {
        let mounts = json!([{"name": "work"}, {"name": "memory"}, {"name": "claim"}, {"name": "injected"}, {"name": "read", "readOnly": true}]);
        let pod = json!({"spec": {
            "containers": [{"name": "c", "volumeMounts": mounts}, {"name": "proxy", "volumeMounts": [{"name": "read"}]}],
            "volumes": [
                {"name": "work", "emptyDir": {}},
                {"name": "memory", "emptyDir": {"medium": "Memory"}},
                {"name": "claim", "persistentVolumeClaim": {"claimName": "x"}},
                {"name": "injected", "emptyDir": {}},
                {"name": "read", "emptyDir": {}},
            ],
        }});
        for (template_volumes, expected) in [
            (json!(["work", "memory", "read"]), json!(["work"])),
            (json!(["renamed"]), json!(["work", "injected"])),
            (json!(null), json!(["work", "injected"])),
        ] {
            let criteria = json!({"containers": ["c"], "template_volumes": template_volumes});
            let mut patch =
                json!({"metadata": {"annotations": {CHOSEN_ANNOTATION: criteria.to_string()}}});
            choose(&mut patch, pod.clone());
            assert_eq!(
                patch["metadata"]["annotations"][CHOSEN_ANNOTATION],
                expected.to_string()
            );
        }
    }
}
