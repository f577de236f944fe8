//! The record of a deleted snapshot's images: a ConfigMap in the namespace of the commit Jobs.
//!
//! The images outlive their snapshot, because a resumed sandbox runs on them. They can also outlive that sandbox
//! and its namespace, so the record is an object of its own.

use drover_api::sandbox::{DeletionPolicy, SandboxSnapshot};
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Write};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::ConfigMap,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::Resource;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    model::{hash, saved_volumes},
    options::SnapshotOptions,
    snapshot::{image, target::VOLUMES_ANNOTATION},
};

pub(in crate::snapshot) const LABEL: &str = "drover.dev/snapshot-images";
/// The annotation with the last [`FailedAttempt`] as JSON.
const FAILURE_ANNOTATION: &str = "drover.dev/deletion-failed";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ConfigMap)]
pub(in crate::snapshot) struct ImageRecord {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    pub(super) data: RecordData,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct RecordData {
    pub(super) namespace: String,
    pub(super) snapshot: String,
    /// One image on each line, with its digest if that is known.
    pub(super) images: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct FailedAttempt {
    /// The number of attempts so far.
    pub(super) attempts: u32,
    pub(super) time: Time,
    /// The UID of the Job that has failed.
    pub(super) job: String,
    pub(super) message: String,
}

impl ImageRecord {
    /// The images, by their tags alone. A digest is reported by the commit Job, and serves only to find the
    /// objects that name an image by it.
    pub(super) fn tagged_images(&self) -> impl Iterator<Item = &str> {
        self.data
            .images
            .lines()
            .map(|image| image.split_once('@').map_or(image, |(tagged, _)| tagged))
    }

    /// Whether the images are in the repository of the record's tenant, and this process sees all that could use them.
    pub(super) fn is_served(
        &self,
        watched_namespace: Option<&str>,
        options: &SnapshotOptions,
    ) -> bool {
        let namespace = &*self.data.namespace;
        let prefix = image::prefix(namespace, options);
        watched_namespace.is_none_or(|watched| watched == namespace)
            && (options.job_namespace.is_some() || Key::of(self).namespace() == namespace)
            && self.tagged_images().all(|image| image.starts_with(&prefix))
    }

    pub(super) fn last_failure(&self) -> Option<FailedAttempt> {
        self.json_annotation(FAILURE_ANNOTATION)
    }

    pub(super) fn store_failure(&self, job: &str, message: &str, now: Timestamp) -> Write {
        let failure = FailedAttempt {
            attempts: self
                .last_failure()
                .map_or(0, |it| it.attempts)
                .saturating_add(1),
            time: Time(now),
            job: job.to_owned(),
            message: message.to_owned(),
        };
        Write::annotate(self, FAILURE_ANNOTATION, Some(&json!(failure).to_string()))
    }
}

pub(in crate::snapshot) fn retains_images(snapshot: &SandboxSnapshot) -> bool {
    snapshot.spec.deletion_policy == Some(DeletionPolicy::Retain)
}

/// The key of the record for `snapshot`.
pub(in crate::snapshot) fn key(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Key {
    let name = format!(
        "snapshot-images-{}",
        hash::sha256_prefix(snapshot.uid_str(), 16)
    );
    match &options.job_namespace {
        Some(namespace) => Key::new(namespace, &name),
        None => Key::in_namespace_of(snapshot, &name),
    }
}

/// The write that records the images of `snapshot`, or `None` if it has none to delete.
pub(in crate::snapshot) fn create(
    snapshot: &SandboxSnapshot,
    options: &SnapshotOptions,
) -> Option<Write> {
    if !options.is_configured() || options.keeps_images || retains_images(snapshot) {
        return None;
    }
    let images = own_images(snapshot, options);
    let data = RecordData {
        namespace: Key::of(snapshot).namespace().to_owned(),
        snapshot: snapshot.name().to_owned(),
        images: images.join("\n"),
    };
    let record = json!({"metadata": {"labels": {LABEL: "true"}}, "data": data});
    let create = Write::create::<ImageRecord>(key(snapshot, options).name(), record);
    (!images.is_empty()).then(|| create.in_namespace(options.job_namespace.as_deref()))
}

/// The images that the snapshot's own Job may have pushed, even if the snapshot has failed.
fn own_images(snapshot: &SandboxSnapshot, options: &SnapshotOptions) -> Vec<String> {
    let containers = snapshot.containers().iter();
    let mut images: Vec<_> = containers
        .filter(|it| image::is_own(snapshot, &it.container_name, &it.image_uri, options))
        .map(|it| {
            format!("{}@{}", it.image_uri, it.image_digest)
                .trim_end_matches('@')
                .to_owned()
        })
        .collect();
    if images.is_empty() {
        return images;
    }
    let chosen: Vec<String> = snapshot
        .json_annotation(VOLUMES_ANNOTATION)
        .unwrap_or_default();
    let saved = saved_volumes::of_snapshot(snapshot)
        .into_iter()
        .flat_map(|it| it.0);
    let mut volumes: Vec<_> = saved.map(|it| it.name).chain(chosen).collect();
    volumes.sort();
    volumes.dedup();
    let valid = volumes
        .iter()
        .filter(|name| drover_core::names::is_dns_subdomain(name));
    images.extend(valid.filter_map(|name| image::of_volume(snapshot, name)));
    images
}
