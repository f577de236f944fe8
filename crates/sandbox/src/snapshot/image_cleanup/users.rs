//! Finds the objects that name a saved image.
//!
//! An image is recognised by its tag, which has a hash of its snapshot's UID, or by its digest. Both are found in
//! the text of a template, which therefore need not be parsed.

use std::{borrow::Cow, sync::Arc, time::Duration};

use drover_api::{
    sandbox::{BatchSandbox, Pool, SandboxSnapshot},
    schema::RawObject,
};
use drover_core::{pod::PodView, text::error_chain};
use drover_runtime::{Index, Task, TaskContext, View};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::record::{ImageRecord, retains_images};
use crate::{
    caches::Caches,
    model::{pool_pod::PoolPod, snapshots::TAG_PREFIX},
};

const PAGE_SIZE: u32 = 500;
/// A pod that the first scan finds is often about to go, so the delay between scans starts short, and doubles.
const FIRST_RESCAN_DELAY: Duration = Duration::from_secs(1);
const MAX_RESCAN_DELAY: Duration = Duration::from_mins(10);

/// An object that can name saved images.
pub(super) trait NamesImages: View {
    /// The texts in which the names can be.
    fn texts(&self) -> impl Iterator<Item = &str>;

    /// The tags and the digests that the object names.
    fn image_keys(&self) -> Vec<Cow<'_, str>> {
        let mut keys: Vec<_> = self.texts().flat_map(keys_in).map(Cow::from).collect();
        keys.sort();
        keys.dedup();
        keys
    }
}

fn keys_in(text: &str) -> impl Iterator<Item = &str> {
    let starts = text
        .match_indices(TAG_PREFIX)
        .chain(text.match_indices("sha256:"));
    starts.filter_map(|(start, _)| {
        let is_end = |c: char| !c.is_ascii_alphanumeric() && !"._-:".contains(c);
        let is_in_name = text[..start].ends_with(|c: char| c.is_ascii_alphanumeric() || c == '-');
        text[start..].split(is_end).next().filter(|_| !is_in_name)
    })
}

impl NamesImages for PodView {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.spec
            .containers
            .iter()
            .chain(&self.spec.init_containers)
            .map(|it| &*it.image)
    }
}

impl NamesImages for PoolPod {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.view.texts()
    }
}

impl NamesImages for BatchSandbox {
    /// Annotations hold the images of the last pause, and the template of a Pool that the sandbox has left.
    fn texts(&self) -> impl Iterator<Item = &str> {
        let templates = self.spec.template.iter().chain(&self.spec.shard_patches);
        templates
            .map(RawObject::as_str)
            .chain(own_annotations(self))
    }
}

impl NamesImages for Pool {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.spec.template.iter().map(RawObject::as_str)
    }
}

impl NamesImages for SandboxSnapshot {
    fn texts(&self) -> impl Iterator<Item = &str> {
        let source = self
            .status
            .as_ref()
            .and_then(|it| it.source_spec.as_ref()?.template.as_ref());
        let images = self.containers().iter().map(|it| &*it.image_uri);
        images
            .chain(source.map(RawObject::as_str))
            .chain(own_annotations(self))
    }
}

impl NamesImages for ImageRecord {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.data.images.lines()
    }
}

fn own_annotations(object: &impl ResourceExt) -> impl Iterator<Item = &str> {
    let annotations = object.annotations().iter();
    annotations
        .filter(|(key, _)| key.starts_with("drover.dev/"))
        .map(|(_, value)| &**value)
}

/// How the cached objects use the images of a record.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Usage {
    Unused,
    InUse,
    /// Only snapshots with `deletionPolicy: Retain` name the images.
    Retained,
}

/// The cached objects of all namespaces, by the images that they name.
pub(super) struct Users {
    own_pods: Index<PodView>,
    pool_pods: Index<PoolPod>,
    sandboxes: Index<BatchSandbox>,
    pools: Index<Pool>,
    snapshots: Index<SandboxSnapshot>,
}

impl Users {
    pub(super) fn index(caches: &Caches) -> Self {
        Self {
            own_pods: caches.own_pods.index_cluster_wide(NamesImages::image_keys),
            pool_pods: caches.pool_pods.index_cluster_wide(NamesImages::image_keys),
            sandboxes: caches.sandboxes.index_cluster_wide(NamesImages::image_keys),
            pools: caches.pools.index_cluster_wide(NamesImages::image_keys),
            snapshots: caches.snapshots.index_cluster_wide(NamesImages::image_keys),
        }
    }

    /// An image passes from a snapshot to a sandbox or a Pool, and from those to pods. The caches are read in
    /// that order, so that an image is not missed on its way.
    pub(super) fn usage(&self, record: &ImageRecord) -> Usage {
        let keys = record.image_keys();
        let snapshots = users(&self.snapshots, record, &keys);
        let is_in_use = !snapshots.iter().all(|it| retains_images(it))
            || !users(&self.sandboxes, record, &keys).is_empty()
            || !users(&self.pools, record, &keys).is_empty()
            || !users(&self.own_pods, record, &keys).is_empty()
            || !users(&self.pool_pods, record, &keys).is_empty();
        match (is_in_use, snapshots.is_empty()) {
            (true, _) => Usage::InUse,
            (false, true) => Usage::Unused,
            (false, false) => Usage::Retained,
        }
    }
}

fn users<V: View>(index: &Index<V>, record: &ImageRecord, keys: &[Cow<'_, str>]) -> Vec<Arc<V>> {
    keys.iter().flat_map(|key| index.get(record, key)).collect()
}

/// Lists all pods of a namespace, because a pod that no sandbox or Pool has created is in no cache.
pub(super) struct PodScan(pub(super) Client);

#[derive(Clone, PartialEq)]
pub(super) struct ScanRequest {
    pub(super) namespace: String,
    pub(super) keys: Vec<String>,
}

impl Task for PodScan {
    type Id = ();
    type Input = ScanRequest;
    /// Whether a pod names one of the images. The scan is repeated until none does.
    type Output = Result<bool, String>;

    async fn run(&self, context: &TaskContext<Self>) {
        let mut delay = FIRST_RESCAN_DELAY;
        loop {
            let found = self
                .is_named(&context.input())
                .await
                .map_err(|error| error_chain(&error));
            context.report(found.clone());
            if found == Ok(false) {
                return;
            }
            tokio::time::sleep(delay).await;
            delay = MAX_RESCAN_DELAY.min(delay * 2);
        }
    }
}

impl PodScan {
    async fn is_named(&self, request: &ScanRequest) -> kube::Result<bool> {
        let pods = Api::<PodView>::namespaced(self.0.clone(), &request.namespace);
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = pods.list(&params).await?;
            let mut named = page.items.iter().flat_map(NamesImages::image_keys);
            if named.any(|key| request.keys.iter().any(|wanted| *wanted == key)) {
                return Ok(true);
            }
            params.continue_token = page
                .metadata
                .continue_
                .clone()
                .filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(false);
            }
        }
    }
}
