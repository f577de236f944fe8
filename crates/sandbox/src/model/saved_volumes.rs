//! The `emptyDir` volumes that a sandbox has saved as images in order to pause, and the init
//! containers that restore them when the sandbox resumes.
//!
//! The volumes are listed in annotations of the snapshot. The CRDs of OpenSandbox, the project that
//! defines this API, drop unknown status fields, and its server takes each entry of
//! `status.containers` for a container.

use drover_api::sandbox::{SandboxSnapshot, SnapshotPhase};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::template::{Object, PodTemplate, text};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    committer_pod::COMMAND,
    containers::{is_empty_dir, is_writable},
    json::objects,
};
use crate::reasons;

/// The annotation with [`SavedVolumes`] as JSON.
pub(crate) const SAVED_ANNOTATION: &str = "drover.dev/saved-volumes";
/// The annotation with [`UnsavedVolumes`] as JSON.
pub(crate) const UNSAVED_ANNOTATION: &str = "drover.dev/unsaved-volumes";
/// The prefix of the name of each init container that restores a volume.
const RESTORER_PREFIX: &str = "drover-restore-";
/// The volume in which those init containers record that they are done.
const RESTORED_VOLUME: &str = "drover-restored";

/// The volumes that a snapshot has saved.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub(crate) struct SavedVolumes(pub(crate) Vec<SavedVolume>);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct SavedVolume {
    pub(crate) name: String,
    /// The image that restores the volume.
    pub(crate) image: String,
    /// The container whose user the image runs as. It is empty if that is not known.
    pub(crate) container: String,
}

/// The saved volumes, or `None` unless the snapshot has succeeded and has saved a volume.
pub(crate) fn of_snapshot(snapshot: &SandboxSnapshot) -> Option<SavedVolumes> {
    if snapshot.stored_phase() != Some(SnapshotPhase::Succeed) {
        return None;
    }
    snapshot.json_annotation(SAVED_ANNOTATION)
}

impl SavedVolumes {
    /// Adds an init container for each volume to the template, and removes those of an earlier
    /// resume.
    pub(crate) fn restore_into(&self, template: &mut PodTemplate) -> Result<(), Cause> {
        let mut volumes = objects(&template.spec, "volumes");
        let mut inits = objects(&template.spec, "initContainers");
        volumes.retain(|volume| text(volume, "name") != RESTORED_VOLUME);
        inits.retain(|container| !text(container, "name").starts_with(RESTORER_PREFIX));
        for (index, saved) in self.0.iter().enumerate() {
            let name = &*saved.name;
            // Another kind of volume has files of its own, which the restore would delete.
            let is_target = |volume: &Object| text(volume, "name") == name && is_empty_dir(volume);
            if !volumes.iter().any(is_target) {
                let message = format!(
                    "the template no longer has the emptyDir {name:?}, whose files are saved"
                );
                return Err(Cause::new(reasons::VOLUME_NOT_FOUND, message));
            }
            // The restore follows the init containers that fill the volume, because they expect an
            // empty volume.
            let fills = |it: &Object| text(it, "restartPolicy") != "Always" && writes_to(it, name);
            let position = inits.iter().rposition(fills).map_or(0, |last| last + 1);
            let containers = || template.containers.iter();
            let model = containers()
                .find(|container| text(container, "name") == saved.container)
                .or_else(|| containers().find(|container| writes_to(container, name)))
                .or_else(|| containers().next());
            let restorer = saved.restorer(index, model.unwrap_or(&Object::new()));
            inits.insert(position, restorer);
        }
        volumes.push(object(json!({"name": RESTORED_VOLUME, "emptyDir": {}})));
        template.spec.insert("volumes".into(), volumes.into());
        template.spec.insert("initContainers".into(), inits.into());
        Ok(())
    }
}

impl SavedVolume {
    /// The init container that restores this volume. It has the security context and the resources
    /// of `model`, which is one of the pod's containers. It therefore passes the policies that
    /// `model` passes, and adds nothing to the pod's use of a quota.
    fn restorer(&self, index: usize, model: &Object) -> Object {
        let part = |parent: &Object, field| object(parent.get(field).cloned().unwrap_or_default());
        let mut security = part(model, "securityContext");
        security.retain(|field, _| !["privileged", "procMount"].contains(&&**field));
        let [requests, limits] = ["requests", "limits"].map(|field| {
            let mut amounts = part(&part(model, "resources"), field);
            amounts.retain(|name, _| ["cpu", "memory", "ephemeral-storage"].contains(&&**name));
            amounts
        });
        object(json!({
            "name": format!("{RESTORER_PREFIX}{index}"),
            "image": self.image,
            "command": [COMMAND, "restore", self.name],
            "volumeMounts": [
                {"name": self.name, "mountPath": "/volume"},
                {"name": RESTORED_VOLUME, "mountPath": "/restored"},
            ],
            "securityContext": security,
            "resources": {"requests": requests, "limits": limits},
        }))
    }
}

/// The volumes that a saved container may write to, and whose files are deleted with the pod.
#[derive(Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct UnsavedVolumes {
    /// Generic ephemeral volumes.
    pub(crate) ephemeral: Vec<String>,
    /// `emptyDir` volumes in memory.
    pub(crate) memory: Vec<String>,
}

impl UnsavedVolumes {
    pub(crate) fn of(snapshot: &SandboxSnapshot) -> Self {
        let volumes = snapshot.json_annotation(UNSAVED_ANNOTATION);
        volumes.unwrap_or_default()
    }

    /// Refuses a pause that would delete files on a disk.
    pub(crate) fn check(&self) -> Result<(), Cause> {
        let Some(name) = self.ephemeral.first() else {
            return Ok(());
        };
        let message = format!(
            "volume {name:?} is a generic ephemeral volume, which is deleted with its pod and cannot be saved; \
             use an emptyDir or a PersistentVolumeClaim"
        );
        Err(Cause::new(reasons::UNSUPPORTED_VOLUME, message))
    }

    pub(crate) fn warning(&self) -> Option<Cause> {
        let names = self.memory.join(", ");
        let message = format!(
            "these emptyDir volumes are in memory, and will be empty in a pod that starts from the snapshot: {names}"
        );
        (!names.is_empty()).then(|| Cause::new(reasons::VOLUME_NOT_SAVED, message))
    }
}

fn writes_to(container: &Object, volume: &str) -> bool {
    objects(container, "volumeMounts")
        .iter()
        .any(|mount| text(mount, "name") == volume && is_writable(mount))
}

/// Any value but a JSON object gives an empty object.
fn object(value: Value) -> Object {
    serde_json::from_value(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restores_after_the_init_containers_that_fill_the_volume_and_only_into_an_empty_dir() {
        let saved: SavedVolumes =
            serde_json::from_value(json!([{"name": "work", "image": "i", "container": "c"}]))
                .unwrap();
        let mounts = json!([{"name": "work"}]);
        let template = |volume: Value| {
            let inits = json!([{"name": "fill", "volumeMounts": mounts}, {"name": "side", "restartPolicy": "Always", "volumeMounts": mounts}]);
            let container = json!({
                "name": "c",
                "securityContext": {"runAsUser": 7, "privileged": true},
                "resources": {"limits": {"cpu": "1", "nvidia.com/gpu": 1}},
            });
            let spec =
                json!({"initContainers": inits, "containers": [container], "volumes": [volume]});
            PodTemplate::parse(json!({"spec": spec})).unwrap()
        };
        let mut pod = template(json!({"name": "work", "emptyDir": {}}));
        saved.restore_into(&mut pod).unwrap();
        let once = pod.clone();
        saved.restore_into(&mut pod).unwrap();
        assert_eq!(pod, once);
        let inits = objects(&pod.spec, "initContainers");
        assert_eq!(
            inits.iter().map(|it| text(it, "name")).collect::<Vec<_>>(),
            ["fill", "drover-restore-0", "side"]
        );
        assert_eq!(inits[1]["securityContext"], json!({"runAsUser": 7}));
        assert_eq!(inits[1]["resources"]["limits"], json!({"cpu": "1"}));

        for volume in [
            json!({"name": "other"}),
            json!({"name": "work", "persistentVolumeClaim": {}}),
        ] {
            assert_eq!(
                saved
                    .restore_into(&mut template(volume))
                    .unwrap_err()
                    .reason,
                "VolumeNotFound"
            );
        }
    }
}
