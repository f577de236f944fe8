//! Chooses the `emptyDir` volumes that a snapshot saves. The snapshot of a pause saves volumes, and so does one with
//! `spec.saveVolumes`.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{meta::MetaExt, names::is_dns_subdomain};
use drover_runtime::template::text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    commit_result::CommitResult,
    image,
    target::{self, Target, VOLUMES_ANNOTATION},
};
use crate::model::{
    containers::is_writable,
    json::objects,
    saved_volumes::{SavedVolume, SavedVolumes, UNSAVED_ANNOTATION, UnsavedVolumes},
};

/// The name and the image of each volume to save.
pub(super) fn chosen(snapshot: &SandboxSnapshot) -> Vec<(String, String)> {
    if !target::should_leave_pod_frozen(snapshot) && !snapshot.spec.save_volumes {
        return Vec::new();
    }
    let names: Option<Vec<String>> = snapshot.json_annotation(VOLUMES_ANNOTATION);
    let valid = names.iter().flatten().filter(|name| is_dns_subdomain(name));
    let with_image = |name: &String| Some((name.clone(), image::of_volume(snapshot, name)?));
    valid.filter_map(with_image).collect()
}

/// The input of [`choose`].
#[derive(Default, Deserialize, Serialize)]
struct Criteria {
    containers: Vec<String>,
    template_volumes: Option<Vec<String>>,
}

/// The value that [`VOLUMES_ANNOTATION`] has in a patch until [`choose`] has completed the patch.
pub(super) fn criteria(target: &Target<'_>) -> String {
    let criteria = Criteria {
        containers: target.ids.keys().cloned().collect(),
        template_volumes: target.pod.template_volumes.clone(),
    };
    json!(criteria).to_string()
}

/// Puts into `patch` the disk-backed `emptyDir` volumes of `pod` that a saved container may write
/// to, and those that are [`UnsavedVolumes`].
pub(super) fn choose(patch: &mut Value, pod: Value) {
    let annotation = &mut patch["metadata"]["annotations"][VOLUMES_ANNOTATION];
    let criteria = serde_json::from_str(annotation.as_str().unwrap_or_default());
    let criteria: Criteria = criteria.unwrap_or_default();
    let spec = pod["spec"].as_object().cloned().unwrap_or_default();
    let (volumes, mut containers) = (objects(&spec, "volumes"), objects(&spec, "containers"));
    let is_saved = |name: &str| criteria.containers.iter().any(|saved| saved == name);
    containers.retain(|container| is_saved(text(container, "name")));
    // A volume that admission has added is added again at a resume. But if the template has a
    // volume that the pod lacks, a volume may have been renamed, and its files must not be dropped
    // unnoticed.
    let is_in_pod = |name: &String| volumes.iter().any(|volume| text(volume, "name") == name);
    let own = criteria.template_volumes;
    let own = own.filter(|own| own.iter().all(is_in_pod));
    let writable: Vec<_> = containers
        .iter()
        .flat_map(|it| [objects(it, "volumeMounts"), objects(it, "volumeDevices")].concat())
        .filter(is_writable)
        .collect();
    let (mut names, mut unsaved) = (Vec::new(), UnsavedVolumes::default());
    for volume in &volumes {
        let name = text(volume, "name").to_owned();
        let mounts = writable.iter().filter(|mount| text(mount, "name") == name);
        let paths: Vec<_> = mounts.map(|mount| text(mount, "mountPath")).collect();
        let is_own = own.as_ref().is_none_or(|own| own.contains(&name));
        let is_shm = |path: &&str| path.trim_end_matches('/') == "/dev/shm";
        let source = |field| volume.get(field).and_then(Value::as_object);
        match source("emptyDir").map(|empty_dir| text(empty_dir, "medium")) {
            _ if paths.is_empty() => {}
            Some("") if is_own => names.push(name),
            Some(_) if is_own && !paths.iter().all(is_shm) => unsaved.memory.push(name),
            None if source("ephemeral").is_some() => unsaved.ephemeral.push(name),
            _ => {}
        }
    }
    *annotation = json!(names).to_string().into();
    if unsaved != UnsavedVolumes::default() {
        patch["metadata"]["annotations"][UNSAVED_ANNOTATION] = json!(unsaved).to_string().into();
    }
}

/// The chosen volumes as the snapshot's Job has saved them, or `None` if no volume was chosen.
pub(super) fn saved(snapshot: &SandboxSnapshot, result: &CommitResult) -> Option<SavedVolumes> {
    let mut saved = Vec::new();
    for (name, image) in chosen(snapshot) {
        let pushed = result.volumes.iter().flatten().find(|it| it.name == name);
        saved.push(SavedVolume {
            name,
            image: pushed.map_or(image.clone(), |it| format!("{image}@{}", it.digest)),
            container: pushed.map(|it| it.container.clone()).unwrap_or_default(),
        });
    }
    (!saved.is_empty()).then_some(SavedVolumes(saved))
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
                json!({"metadata": {"annotations": {VOLUMES_ANNOTATION: criteria.to_string()}}});
            choose(&mut patch, pod.clone());
            assert_eq!(
                patch["metadata"]["annotations"][VOLUMES_ANNOTATION],
                expected.to_string()
            );
        }
    }
}
