//! The `emptyDir` volumes that a pause saves, and the init containers that restore them.
//!
//! They are stored in annotations. OpenSandbox's CRDs drop unknown status fields, and its server takes
//! each entry of `status.containers` for a container.

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::template::{Object, PodTemplate, text};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    image,
    job::COMMAND,
    observe::Report,
    pin::{self, ContainerIds},
};
use crate::{
    api::{SandboxSnapshot, SnapshotPhase},
    sandbox::SourcePod,
};

/// A JSON list of the names of the volumes to save.
pub(super) const CHOSEN_ANNOTATION: &str = "drover.dev/source-volumes";
/// [`SavedVolumes`], as JSON.
pub(super) const SAVED_ANNOTATION: &str = "drover.dev/saved-volumes";
/// [`Unsaved`], as JSON.
pub(super) const UNSAVED_ANNOTATION: &str = "drover.dev/unsaved-volumes";
/// Starts the name of each init container that restores a volume.
const RESTORER_PREFIX: &str = "drover-restore-";
/// The volume in which those note that they are done.
const RESTORED_VOLUME: &str = "drover-restored";

/// The volumes that a snapshot has saved.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub(crate) struct SavedVolumes(Vec<SavedVolume>);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct SavedVolume {
    name: String,
    /// The image that restores it.
    image: String,
    /// The container whose user the image has. Empty if that is not known.
    container: String,
}

/// `None` unless the snapshot has succeeded and has saved a volume.
pub(crate) fn saved_volumes(snapshot: &SandboxSnapshot) -> Option<SavedVolumes> {
    let has_succeeded = snapshot.stored_phase() == Some(SnapshotPhase::Succeed);
    snapshot
        .json_annotation(SAVED_ANNOTATION)
        .filter(|_| has_succeeded)
}

impl SavedVolumes {
    /// What the committer has saved of the chosen volumes; `None` if none was chosen.
    pub(super) fn reported(snapshot: &SandboxSnapshot, report: &Report) -> Option<Self> {
        let saved = chosen(snapshot).into_iter().map(|(name, image)| {
            match report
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
        Some(Self(saved.collect())).filter(|saved| !saved.0.is_empty())
    }

    /// Adds an init container for each volume to the pod that is about to be made, in place of earlier ones.
    pub(crate) fn restore_into(&self, template: &mut PodTemplate) -> Result<(), Cause> {
        let mut volumes = objects(&template.spec, "volumes");
        let mut inits = objects(&template.spec, "initContainers");
        volumes.retain(|volume| text(volume, "name") != RESTORED_VOLUME);
        inits.retain(|container| !text(container, "name").starts_with(RESTORER_PREFIX));
        for (index, saved) in self.0.iter().enumerate() {
            // Another kind of volume has files of its own, which the restore would delete.
            if !volumes
                .iter()
                .any(|volume| text(volume, "name") == saved.name && is_empty_dir(volume))
            {
                let message = format!(
                    "the template no longer has the emptyDir {:?}, whose files are saved",
                    saved.name
                );
                return Err(Cause::new("VolumeNotFound", message));
            }
            // It follows the init containers that fill the volume, since they expect it to be empty.
            let fills = |init: &Object| {
                text(init, "restartPolicy") != "Always" && writes_to(init, &saved.name)
            };
            let position = inits.iter().rposition(fills).map_or(0, |last| last + 1);
            let containers = || template.containers.iter();
            let model = containers()
                .find(|container| text(container, "name") == saved.container)
                .or_else(|| containers().find(|container| writes_to(container, &saved.name)))
                .or_else(|| containers().next());
            inits.insert(
                position,
                saved.restorer(index, model.unwrap_or(&Object::new())),
            );
        }
        volumes.push(object(json!({"name": RESTORED_VOLUME, "emptyDir": {}})));
        template.spec.insert("volumes".into(), volumes.into());
        template.spec.insert("initContainers".into(), inits.into());
        Ok(())
    }
}

impl SavedVolume {
    /// It has the security context and the resources of `model`, one of the pod's containers. So it passes
    /// the policies that `model` passes, and adds nothing to what the pod takes of a quota.
    fn restorer(&self, index: usize, model: &Object) -> Object {
        let part = |parent: &Object, field| {
            parent
                .get(field)
                .and_then(Value::as_object)
                .cloned()
                .unwrap_or_default()
        };
        let mut security = part(model, "securityContext");
        security.retain(|field, _| !["privileged", "procMount"].contains(&&**field));
        let [requests, limits] = ["requests", "limits"].map(|field| {
            let mut amounts = part(&part(model, "resources"), field);
            amounts.retain(|resource, _| {
                ["cpu", "memory", "ephemeral-storage"].contains(&&**resource)
            });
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

/// The name and the image of each volume to save.
///
/// Users can write the annotation, so it counts only for a pause, which freezes all that can write to a volume.
pub(super) fn chosen(snapshot: &SandboxSnapshot) -> Vec<(String, String)> {
    if !pin::keeps_frozen(snapshot) {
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

/// The names of a template's `emptyDir` volumes.
pub(crate) fn empty_dirs(template: &PodTemplate) -> Vec<String> {
    let volumes = objects(&template.spec, "volumes");
    volumes
        .iter()
        .filter(|volume| is_empty_dir(volume))
        .map(|volume| text(volume, "name").to_owned())
        .collect()
}

/// The volumes that a saved container may write to, and whose files go with the pod.
#[derive(Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(super) struct Unsaved {
    /// Generic ephemeral volumes.
    ephemeral: Vec<String>,
    /// `emptyDir` volumes in memory.
    memory: Vec<String>,
}

impl Unsaved {
    pub(super) fn of(snapshot: &SandboxSnapshot) -> Self {
        snapshot
            .json_annotation(UNSAVED_ANNOTATION)
            .unwrap_or_default()
    }

    /// Refuses a pause that would delete files on a disk.
    pub(super) fn check(&self) -> Result<(), Cause> {
        let Some(name) = self.ephemeral.first() else {
            return Ok(());
        };
        let message = format!(
            "volume {name:?} is a generic ephemeral volume, which is deleted with its pod and cannot be saved; \
             use an emptyDir or a PersistentVolumeClaim"
        );
        Err(Cause::new("UnsupportedVolume", message))
    }

    pub(super) fn warning(&self) -> Option<Cause> {
        let names = self.memory.join(", ");
        let message = format!(
            "these emptyDir volumes are in memory, and will be empty after the resume: {names}"
        );
        (!names.is_empty()).then(|| Cause::new("VolumeNotSaved", message))
    }
}

/// What [`choose`] goes by.
#[derive(Default, Deserialize, Serialize)]
struct Criteria {
    containers: Vec<String>,
    template_volumes: Option<Vec<String>>,
}

/// The value that [`CHOSEN_ANNOTATION`] has in a patch until [`choose`] has completed that.
pub(super) fn criteria(ids: &ContainerIds, pod: &SourcePod) -> String {
    json!(Criteria {
        containers: ids.keys().cloned().collect(),
        template_volumes: pod.template_volumes.clone()
    })
    .to_string()
}

/// Puts into `patch` the disk-backed `emptyDir` volumes of `pod` that a saved container may write to, and
/// those that are [`Unsaved`].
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
    // A volume that admission has added is added again at a resume. But if the template has a volume that
    // the pod lacks, one may have been renamed, and its files must not be dropped unnoticed.
    let is_in_pod = |name: &String| volumes.iter().any(|volume| text(volume, "name") == name);
    let own = criteria
        .template_volumes
        .filter(|own| own.iter().all(is_in_pod));
    let uses = containers
        .iter()
        .flat_map(|it| [objects(it, "volumeMounts"), objects(it, "volumeDevices")]);
    let writable: Vec<_> = uses.flatten().filter(is_writable).collect();
    let (mut names, mut unsaved) = (Vec::new(), Unsaved::default());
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
    if unsaved != Unsaved::default() {
        patch["metadata"]["annotations"][UNSAVED_ANNOTATION] = json!(unsaved).to_string().into();
    }
}

/// A volume that names no source is an `emptyDir` too.
fn is_empty_dir(volume: &Object) -> bool {
    volume
        .iter()
        .all(|(field, value)| field == "name" || field == "emptyDir" || value.is_null())
}

fn is_writable(mount: &Object) -> bool {
    mount.get("readOnly") != Some(&Value::Bool(true))
}

fn writes_to(container: &Object, volume: &str) -> bool {
    objects(container, "volumeMounts")
        .iter()
        .any(|mount| text(mount, "name") == volume && is_writable(mount))
}

fn objects(parent: &Object, field: &str) -> Vec<Object> {
    let list = parent.get(field).and_then(Value::as_array);
    list.into_iter()
        .flatten()
        .filter_map(Value::as_object)
        .cloned()
        .collect()
}

fn object(value: Value) -> Object {
    if let Value::Object(object) = value {
        object
    } else {
        Object::new()
    }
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
