//! Reads the batch of a pod from the cache.

use std::sync::Arc;

use drover_api::batch::{BATCH_LABEL, RadixBatch};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Key, Undecodable};

pub(super) struct Observed {
    pub(super) pod: Arc<PodView>,
    /// The batch whose name is in the pod's label.
    pub(super) batch: Option<Result<Arc<RadixBatch>, Arc<Undecodable>>>,
}

impl Observed {
    pub(super) fn new(pod: Arc<PodView>, batches: &Cache<RadixBatch>) -> Self {
        let name = pod.label(BATCH_LABEL).unwrap_or_default();
        Self {
            batch: batches.lookup(&Key::in_namespace_of(&*pod, name)),
            pod,
        }
    }
}
