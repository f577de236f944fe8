//! Queries about a CNPool, which the reconcilers of its pods and of the CNClaims on them share.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{
    claimset::{CNClaim, CNPool, keys},
    schema::RawObject,
};
use drover_core::meta::MetaExt;
use drover_runtime::Key;
use kube::core::SelectorExt;
use serde::Deserialize;

use super::{caches::Caches, claim, phase, pod::PoolPod};

/// Whether the pool is Drover's. A pool without `spec.podTemplate` belongs to MatrixOne's operator.
pub(crate) fn is_managed(pool: &CNPool) -> bool {
    pool.spec.pod_template.is_some() && !pool.is_terminating()
}

/// The labels of an idle pod of the pool's present template, apart from its revision.
pub(crate) fn pod_labels(pool: &CNPool) -> BTreeMap<String, String> {
    let template = pool.spec.pod_template.as_ref();
    let mut labels = template.and_then(labels_in).unwrap_or_default();
    labels.extend(pool.spec.pod_labels.clone());
    labels.insert(keys::POOL_NAME_LABEL.into(), pool.name().into());
    labels.insert(keys::PHASE_LABEL.into(), phase::IDLE.into());
    labels
}

fn labels_in(template: &RawObject) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Template {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        labels: BTreeMap<String, String>,
    }
    Some(template.parse::<Template>().ok()?.metadata.labels)
}

/// The labels of an idle pod of each template that the pool uses.
pub(crate) fn idle_pod_labels(pool: &CNPool) -> Vec<BTreeMap<String, String>> {
    let ready = pool
        .status
        .as_ref()
        .and_then(|it| it.ready_revision.as_ref());
    let of_ready = ready.and_then(|it| labels_in(&it.pod_template));
    [pod_labels(pool)].into_iter().chain(of_ready).collect()
}

/// The hashes of the templates that are in use, as the status has them: the newest one, and the newest one that
/// is known to work.
pub(crate) fn revisions(pool: &CNPool) -> [Option<&str>; 2] {
    let status = pool.status.as_ref();
    let ready = status.and_then(|it| it.ready_revision.as_ref());
    [status.map(|it| &*it.revision), ready.map(|it| &*it.hash)]
}

/// Whether `pod` has a template that the pool no longer uses. A pod is not outdated by a template that is still
/// being tried.
pub(crate) fn is_outdated(pool: &CNPool, pod: &PoolPod) -> bool {
    let [newest, ready] = revisions(pool);
    ready.is_some() && ![newest, ready].contains(&pod.pool_revision())
}

/// Whether `pod` has a template that is still being tried. No claim may bind such a pod.
pub(crate) fn is_on_trial(pool: &CNPool, pod: &PoolPod) -> bool {
    let [newest, ready] = revisions(pool);
    ready.is_some() && ready != newest && pod.pool_revision() == newest
}

impl Caches {
    /// The CNPool that has created `pod`, or a later one of the same name.
    pub(crate) fn pool_of(&self, pod: &PoolPod) -> Option<Arc<CNPool>> {
        let key = Key::in_namespace_of(pod, pod.cn_pool_name()?);
        self.pools.get(&key).filter(|pool| is_managed(pool))
    }

    /// The CNPool that starts a pod for `claim`. A claim that names no pool counts for the first one that it selects.
    pub(crate) fn pool_for(&self, claim: &CNClaim) -> Option<Arc<CNPool>> {
        let pools = match claim::pool_name(claim) {
            "" => self.managed_pools.all(claim),
            name => Vec::from_iter(self.pools.get(&Key::in_namespace_of(claim, name))),
        };
        let mut pools = pools.into_iter().filter(|pool| is_managed(pool)).peekable();
        pools.peek()?;
        let selector = claim::validate("spec", &claim.spec).ok()?;
        pools.find(|pool| {
            self.pool_labels
                .of(pool)
                .iter()
                .any(|labels| selector.matches(labels))
        })
    }
}
