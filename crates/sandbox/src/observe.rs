//! A sandbox and its pods, read once for a decision.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{spec, template::PodTemplate};

use crate::api::{BatchSandbox, BatchSandboxSpec, INDEX_LABEL, SandboxPhase};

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
    let template = sandbox.template.as_ref();
    PodTemplate::parse(
        template.ok_or_else(|| spec::invalid("spec", "either template or poolRef is required"))?,
    )
}
