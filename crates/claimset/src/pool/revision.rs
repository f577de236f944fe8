//! Works out from which template a CNPool creates its pods.
//!
//! A new template is first tried with one pod. Until that pod has been ready for `minReadySeconds`, the pool keeps creating
//! pods from the last template that passed such a trial, which its status stores.

use drover_api::{
    claimset::{CNPool, PoolRevision, keys},
    schema::RawObject,
};
use drover_core::conditions::Cause;
use drover_runtime::{drain, names, service, template::PodTemplate};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::model::{PoolPod, cn_pool};

const DEFAULT_MIN_READY_SECONDS: i32 = 10;
const FIELD: &str = "spec.podTemplate";
/// A template that was copied from a pod may have these, which would tie each new pod to that pod's claim.
const IGNORED_LABELS: [&str; 4] = [
    keys::CLAIMED_BY_LABEL,
    keys::OUTDATED_LABEL,
    service::LABEL,
    drain::LABEL,
];
const IGNORED_ANNOTATIONS: [&str; 2] = [keys::BINDING_ANNOTATION, keys::SURGE_POD_ANNOTATION];

pub(super) struct Revisions {
    /// The template in the spec.
    pub(super) newest: Result<PoolRevision, Cause>,
    /// The latest template that is known to work, as the stored status has it.
    pub(super) ready: Option<PoolRevision>,
    min_ready: SignedDuration,
}

impl Revisions {
    pub(super) fn of(pool: &CNPool) -> Self {
        let min_ready = pool
            .spec
            .min_ready_seconds
            .unwrap_or(DEFAULT_MIN_READY_SECONDS);
        Self {
            min_ready: SignedDuration::from_secs(min_ready.into()),
            newest: parse(pool),
            ready: pool
                .status
                .as_ref()
                .and_then(|it| it.ready_revision.clone()),
        }
    }

    /// When the newest template becomes the ready one, if one of `pods` is ready and has it.
    pub(super) fn promotion_time<'a>(
        &self,
        pods: impl Iterator<Item = &'a PoolPod>,
    ) -> Option<Timestamp> {
        let (newest, duration) = match &self.ready {
            Some(_) => (self.on_trial()?, self.min_ready),
            None => (self.newest.as_ref().ok()?, SignedDuration::ZERO),
        };
        let ready = pods.filter(|pod| has_revision(pod, newest) && pod.view.is_serving());
        let since = |pod: &PoolPod| {
            pod.view
                .ready_since()
                .map_or(Timestamp::UNIX_EPOCH, |it| it.0)
        };
        ready.map(since).min()?.checked_add(duration).ok()
    }

    /// The template of the pods that are created for claims and as spares.
    pub(super) fn current(&self) -> Option<&PoolRevision> {
        self.ready.as_ref().or(self.newest.as_ref().ok())
    }

    /// The template that is being tried.
    pub(super) fn on_trial(&self) -> Option<&PoolRevision> {
        let (newest, ready) = (self.newest.as_ref().ok()?, self.ready.as_ref()?);
        (newest.hash != ready.hash).then_some(newest)
    }
}

pub(super) fn has_revision(pod: &PoolPod, revision: &PoolRevision) -> bool {
    pod.pool_revision() == Some(&revision.hash)
}

fn parse(pool: &CNPool) -> Result<PoolRevision, Cause> {
    let raw = pool
        .spec
        .pod_template
        .clone()
        .unwrap_or_default()
        .to_value();
    // The hash covers only what the user wrote, so that no later release replaces the pods.
    let hash = names::hash(&json!([raw, pool.spec.pod_labels]).to_string());
    let mut template = PodTemplate::parse_at(FIELD, raw)?;
    template.labels = cn_pool::pod_labels(pool);
    template
        .labels
        .retain(|key, _| !IGNORED_LABELS.contains(&&**key));
    template
        .annotations
        .retain(|key, _| !IGNORED_ANNOTATIONS.contains(&&**key));
    let template = template.with_labels([(keys::POOL_REVISION_LABEL, &*hash)]);
    Ok(PoolRevision {
        pod_template: RawObject::from(&template.into_json()),
        hash,
    })
}
