//! The images and volumes that a resumed sandbox's pod starts from. They are stored in an
//! annotation, because applying the user's manifest may reset the spec.

use std::collections::BTreeMap;

use drover_api::{
    sandbox::{BatchSandbox, SandboxSnapshot},
    schema::is_default,
};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{
    spec::invalid,
    template::{Object, PodTemplate, text},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    model::{
        saved_volumes::{self, SavedVolumes},
        snapshots::{is_pause_image, pinned_image},
    },
    options::SnapshotOptions,
    reasons,
};

/// The annotation of a pause's snapshot with the names of the pod's pull Secrets, as a JSON list.
const PULL_SECRETS_ANNOTATION: &str = "drover.dev/pull-secrets";

/// Completes a new snapshot with the pull Secrets of `pod`.
pub(super) fn note_pull_secrets(snapshot: &mut Value, pod: Value) {
    let secrets = pod["spec"]["imagePullSecrets"]
        .as_array()
        .into_iter()
        .flatten();
    let names: Vec<_> = secrets
        .filter_map(|secret| secret["name"].as_str())
        .collect();
    snapshot["metadata"]["annotations"][PULL_SECRETS_ANNOTATION] = json!(names).to_string().into();
}

/// Admission gives a pod the pull Secrets of its service account only if the pod names none. A pod
/// that gets `--resume-pull-secret` must therefore also get the Secrets that the paused pod had.
fn pull_secrets(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Vec<String> {
    if options.pull_secret.is_empty() {
        return Vec::new();
    }
    let earlier: Vec<String> = snapshot
        .json_annotation(PULL_SECRETS_ANNOTATION)
        .unwrap_or_default();
    earlier
        .into_iter()
        .chain([options.pull_secret.clone()])
        .collect()
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Restore {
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
    pub(super) const ANNOTATION: &str = "drover.dev/restore";

    pub(super) fn of(sandbox: &BatchSandbox) -> Result<Option<Self>, Cause> {
        let Some(text) = sandbox.annotation(Self::ANNOTATION) else {
            return Ok(None);
        };
        let restore: Self = serde_json::from_str(text).map_err(|error| {
            invalid(
                &format!("the annotation {}", Self::ANNOTATION),
                &error.to_string(),
            )
        })?;
        Ok((!restore.images.is_empty()).then_some(restore))
    }

    pub(super) fn from_snapshot(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Self {
        let images = snapshot
            .containers()
            .iter()
            .map(|it| (it.container_name.clone(), pinned_image(snapshot, it)));
        Self {
            time: snapshot
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0.to_string())
                .unwrap_or_default(),
            images: images.collect(),
            pull_secrets: pull_secrets(snapshot, options),
            volumes: saved_volumes::of_snapshot(snapshot),
        }
    }

    /// The annotation for a sandbox that has none, although `pod` has started from a pause's
    /// snapshot. That happens after `kubectl replace`, an adoption, a takeover, and a resume in
    /// format version 1.
    pub(super) fn recovered(sandbox: &BatchSandbox, pod: &PodView) -> Option<String> {
        if sandbox.annotation(Self::ANNOTATION).is_some() {
            return None;
        }
        if let Some(copy) = pod.annotation(Self::ANNOTATION) {
            return Some(copy.to_owned());
        }
        let saved = pod
            .spec
            .containers
            .iter()
            .filter(|container| is_pause_image(&container.image));
        let images: BTreeMap<_, _> = saved
            .map(|it| (it.name.clone(), it.image.clone()))
            .collect();
        // A sandbox that was never paused has such an image only because its user has chosen it.
        (sandbox.spec.pause.is_some() && !images.is_empty()).then(|| {
            Self {
                images,
                ..Self::default()
            }
            .to_text()
        })
    }

    pub(super) fn to_text(&self) -> String {
        json!(self).to_string()
    }

    pub(super) fn describe(&self) -> String {
        match &*self.time {
            "" => "the snapshot of the last pause".into(),
            time => format!("the snapshot of {time}"),
        }
    }

    /// Makes the pod of `template` start with the saved files, or says why it cannot.
    pub(super) fn apply(&self, template: &mut PodTemplate) -> Result<(), Cause> {
        let has = |name: &String| {
            template
                .containers
                .iter()
                .any(|container| text(container, "name") == name)
        };
        if let Some(name) = self.images.keys().find(|name| !has(name)) {
            let message =
                format!("the template no longer has the container {name:?}, whose files are saved");
            return Err(Cause::new(reasons::CONTAINER_NOT_FOUND, message));
        }
        template
            .containers
            .iter_mut()
            .for_each(|container| self.set_image(container));
        self.add_pull_secret(&mut template.spec);
        template
            .annotations
            .insert(Self::ANNOTATION.into(), self.to_text());
        self.volumes
            .iter()
            .try_for_each(|volumes| volumes.restore_into(template))
    }

    pub(super) fn set_image(&self, container: &mut Object) {
        let Some(image) = self.images.get(text(container, "name")) else {
            return;
        };
        container.insert("image".into(), json!(image));
        if text(container, "imagePullPolicy") == "Never" {
            container.insert("imagePullPolicy".into(), json!("IfNotPresent"));
        }
    }

    pub(super) fn add_pull_secret(&self, pod_spec: &mut Object) {
        let mut secrets = pod_spec
            .get("imagePullSecrets")
            .and_then(Value::as_array)
            .cloned()
            .unwrap_or_default();
        for name in &self.pull_secrets {
            if secrets.iter().all(|secret| secret["name"] != *name) {
                secrets.push(json!({"name": name}));
            }
        }
        pod_spec.extend((!secrets.is_empty()).then(|| ("imagePullSecrets".into(), secrets.into())));
    }
}
