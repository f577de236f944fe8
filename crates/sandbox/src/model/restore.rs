//! The images and volumes that a pod starts from, in a resumed sandbox or with a `snapshotRef`.
//!
//! A pause saves the pod's files as images, which a SandboxSnapshot lists. The resume copies that
//! list into an annotation of the sandbox, because applying the user's manifest may reset the spec.

use std::collections::BTreeMap;

use drover_api::{
    sandbox::{BatchSandbox, SandboxSnapshot},
    schema::is_default,
};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{
    json::items,
    spec::invalid,
    template::{Object, PodTemplate, text},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    model::{
        saved_volumes::{self, SavedVolumes},
        snapshots::{is_image_saved_by_pause, pinned_image},
    },
    options::SnapshotOptions,
    reasons,
};

/// The annotation of a snapshot with the names of the pod's pull Secrets, as a JSON list.
pub(crate) const PULL_SECRETS_ANNOTATION: &str = "drover.dev/pull-secrets";

/// Adds the names of the pull Secrets of `pod` to a new snapshot.
pub(crate) fn record_pull_secrets(snapshot: &mut Value, pod: Value) {
    let secrets = items(&pod["spec"]["imagePullSecrets"]);
    let names: Vec<_> = secrets.filter_map(|it| it["name"].as_str()).collect();
    snapshot["metadata"]["annotations"][PULL_SECRETS_ANNOTATION] = json!(names).to_string().into();
}

/// Admission gives a pod the pull Secrets of its service account only if the pod names none. A pod
/// that gets `--resume-pull-secret` must therefore also get the Secrets that the paused pod had.
fn pull_secrets(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Vec<String> {
    if options.pull_secret.is_empty() {
        return Vec::new();
    }
    let recorded = snapshot.json_annotation(PULL_SECRETS_ANNOTATION);
    let mut names: Vec<String> = recorded.unwrap_or_default();
    names.push(options.pull_secret.clone());
    names
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Restore {
    /// When the snapshot was created. It is empty if that is not known.
    #[serde(skip_serializing_if = "is_default")]
    time: String,
    /// The saved image of each container.
    images: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pull_secrets: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    volumes: Option<SavedVolumes>,
}

impl Restore {
    /// This annotation is on the sandbox, and on each pod that starts from the snapshot. `{}`
    /// restores nothing.
    pub(crate) const ANNOTATION: &str = "drover.dev/restore";

    pub(crate) fn of(sandbox: &BatchSandbox) -> Result<Option<Self>, Cause> {
        let Some(text) = sandbox.annotation(Self::ANNOTATION) else {
            return Ok(None);
        };
        let field = format!("the annotation {}", Self::ANNOTATION);
        let restore: Self =
            serde_json::from_str(text).map_err(|error| invalid(&field, &error.to_string()))?;
        Ok((!restore.images.is_empty()).then_some(restore))
    }

    pub(crate) fn from_snapshot(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Self {
        let containers = snapshot.containers().iter();
        let images = containers.map(|it| (it.container_name.clone(), pinned_image(snapshot, it)));
        let created = snapshot.metadata.creation_timestamp.as_ref();
        Self {
            time: created.map(|time| time.0.to_string()).unwrap_or_default(),
            images: images.collect(),
            pull_secrets: pull_secrets(snapshot, options),
            volumes: saved_volumes::of_snapshot(snapshot),
        }
    }

    /// The annotation for a sandbox that has none, although `pod` has started from a pause's
    /// snapshot. That happens after `kubectl replace`, after the pod was adopted, and if another
    /// controller or an earlier release of Drover has resumed the sandbox.
    pub(crate) fn recovered(sandbox: &BatchSandbox, pod: &PodView) -> Option<String> {
        if sandbox.annotation(Self::ANNOTATION).is_some() {
            return None;
        }
        if let Some(copy) = pod.annotation(Self::ANNOTATION) {
            return Some(copy.to_owned());
        }
        let mut restore = Self::default();
        let containers = pod.spec.containers.iter();
        let saved = containers.filter(|container| is_image_saved_by_pause(&container.image));
        restore.images = saved
            .map(|it| (it.name.clone(), it.image.clone()))
            .collect();
        // A sandbox that was never paused has such an image only because its user has chosen it, or has forked it.
        (sandbox.spec.pause.is_some()
            && sandbox.spec.snapshot_ref.is_none()
            && !restore.images.is_empty())
        .then(|| restore.to_text())
    }

    pub(crate) fn to_text(&self) -> String {
        json!(self).to_string()
    }

    pub(crate) fn describe(&self) -> String {
        match &*self.time {
            "" => "the snapshot of the last pause".into(),
            time => format!("the snapshot of {time}"),
        }
    }

    /// Makes the pod of `template` start with the saved files, or says why it cannot.
    pub(crate) fn apply(&self, template: &mut PodTemplate) -> Result<(), Cause> {
        let containers = &mut template.containers;
        let has = |name: &str| containers.iter().any(|it| text(it, "name") == name);
        if let Some(name) = self.images.keys().find(|name| !has(name)) {
            let message =
                format!("the template no longer has the container {name:?}, whose files are saved");
            return Err(Cause::new(reasons::CONTAINER_NOT_FOUND, message));
        }
        containers.iter_mut().for_each(|it| self.set_image(it));
        self.add_pull_secrets(&mut template.spec);
        let annotations = &mut template.annotations;
        annotations.insert(Self::ANNOTATION.into(), self.to_text());
        match &self.volumes {
            Some(volumes) => volumes.restore_into(template),
            None => Ok(()),
        }
    }

    /// Gives `container` its saved image. That image is in a registry, so it must be pulled.
    pub(crate) fn set_image(&self, container: &mut Object) {
        let Some(image) = self.images.get(text(container, "name")) else {
            return;
        };
        container.insert("image".into(), json!(image));
        if text(container, "imagePullPolicy") == "Never" {
            container.insert("imagePullPolicy".into(), json!("IfNotPresent"));
        }
    }

    pub(crate) fn add_pull_secrets(&self, pod_spec: &mut Object) {
        let existing = pod_spec.get("imagePullSecrets").into_iter().flat_map(items);
        let mut secrets: Vec<_> = existing.cloned().collect();
        for name in &self.pull_secrets {
            if secrets.iter().all(|secret| secret["name"] != *name) {
                secrets.push(json!({"name": name}));
            }
        }
        if !secrets.is_empty() {
            pod_spec.insert("imagePullSecrets".into(), secrets.into());
        }
    }
}
