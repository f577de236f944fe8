//! A sandbox and its pods, read once for a decision.

use std::{collections::HashSet, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{spec, template::PodTemplate};
use serde_json::json;

use crate::api::{BatchSandbox, BatchSandboxSpec, ENDPOINTS_ANNOTATION, INDEX_LABEL, SandboxPhase};

/// The endpoints of this many fit the API server's 256 KiB for annotations, even as IPv6 addresses.
const MAX_REPLICAS: usize = 5000;

pub(crate) struct Observed {
    pub(crate) sandbox: Arc<BatchSandbox>,
    /// By index, then name.
    pub(crate) pods: Vec<Member>,
    /// What to make pods from, or why none can be made.
    pub(crate) template: Result<PodTemplate, Cause>,
}

pub(crate) struct Member {
    /// `usize::MAX` for a pod whose index cannot be told, which makes it one too many.
    pub(crate) index: usize,
    pub(crate) pod: Arc<PodView>,
}

impl Observed {
    pub(crate) fn new(sandbox: Arc<BatchSandbox>, pods: Vec<Arc<PodView>>) -> Self {
        let mut pods: Vec<_> = pods.into_iter().map(|pod| Member { index: index_of(&pod), pod }).collect();
        pods.sort_by(|a, b| (a.index, a.pod.name()).cmp(&(b.index, b.pod.name())));
        Self { template: template(&sandbox.spec), sandbox, pods }
    }

    pub(crate) fn replicas(&self) -> usize {
        self.sandbox.spec.replicas.try_into().unwrap_or(0)
    }

    pub(crate) fn stored_phase(&self) -> Option<SandboxPhase> {
        self.sandbox.status.as_ref()?.phase
    }

    /// A pooled sandbox's pods are the pool's, so none of them is among ours.
    pub(crate) fn is_pooled(&self) -> bool {
        !self.sandbox.spec.pool_ref.is_empty()
    }

    /// The value that the endpoints annotation should have, if it has another.
    pub(crate) fn unpublished_endpoints(&self) -> Option<String> {
        let wanted = json!(self.views().map(|pod| &pod.status.pod_ip).collect::<Vec<_>>()).to_string();
        (!self.is_pooled() && self.sandbox.annotation(ENDPOINTS_ANNOTATION).unwrap_or("[]") != wanted)
            .then_some(wanted)
    }

    /// Whether a client that reads the annotation finds a pod that is ready.
    pub(crate) fn is_reachable(&self) -> bool {
        let published =
            self.sandbox.annotation(ENDPOINTS_ANNOTATION).and_then(|json| serde_json::from_str(json).ok());
        let published: HashSet<&str> = published.unwrap_or_default();
        self.views().any(|pod| pod.is_serving() && published.contains(&*pod.status.pod_ip))
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = &PodView> {
        self.pods.iter().map(|member| &*member.pod)
    }
}

fn index_of(pod: &PodView) -> usize {
    let from_name = || pod.name().rsplit_once('-')?.1.parse().ok();
    pod.label(INDEX_LABEL).and_then(|index| index.parse().ok()).or_else(from_name).unwrap_or(usize::MAX)
}

fn template(sandbox: &BatchSandboxSpec) -> Result<PodTemplate, Cause> {
    spec::refuse_unsupported([
        ("spec.poolRef", !sandbox.pool_ref.is_empty()),
        ("spec.shardPatches", !sandbox.shard_patches.is_empty()),
        ("spec.taskTemplate", sandbox.task_template.is_some()),
    ])?;
    spec::count("spec.replicas", sandbox.replicas, MAX_REPLICAS)?;
    let template = sandbox.template.as_ref();
    PodTemplate::parse(
        template.ok_or_else(|| spec::invalid("spec", "either template or poolRef is required"))?,
    )
}
