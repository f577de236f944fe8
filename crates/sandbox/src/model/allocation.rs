//! The three annotations of a sandbox that list the pods which it has from a Pool. OpenSandbox, the
//! project that defines this API, has clients that read and write them. To release a pod is to give
//! it back to the Pool.

use std::collections::BTreeSet;

use drover_api::sandbox::{
    ALLOC_RELEASE_ANNOTATION, ALLOC_RELEASED_ANNOTATION, ALLOC_STATUS_ANNOTATION, BatchSandbox,
    ENDPOINTS_ANNOTATION,
};
use drover_core::{conditions::Cause, meta::MetaExt};
use serde::Deserialize;
use serde_json::json;

use super::{pool_pod::PoolPod, state::StateAnnotation};
use crate::reasons;

pub(crate) use drover_api::sandbox::MAX_POOLED;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Allocation {
    /// The name of the pod at each index. The name is empty while the index has no pod.
    pub(crate) pods: Vec<String>,
    /// The pods that the sandbox releases.
    pub(crate) release: BTreeSet<String>,
    /// The released pods that the pool has taken back.
    pub(crate) released: BTreeSet<String>,
}

#[derive(Deserialize)]
struct List {
    pods: Option<Vec<String>>,
}

impl Allocation {
    pub(crate) const ANNOTATIONS: [&str; 3] = [
        ALLOC_STATUS_ANNOTATION,
        ALLOC_RELEASE_ANNOTATION,
        ALLOC_RELEASED_ANNOTATION,
    ];

    /// The sandbox's lists and its state annotation. A copy of another sandbox's manifest counts as
    /// having neither.
    pub(crate) fn of(sandbox: &BatchSandbox) -> (Result<Self, Cause>, StateAnnotation) {
        let (stored_state, is_copy) = StateAnnotation::of(sandbox);
        if is_copy {
            return (Ok(Self::default()), stored_state);
        }
        (Self::parse(sandbox), stored_state)
    }

    fn parse(sandbox: &BatchSandbox) -> Result<Self, Cause> {
        let list = |key: &str| match sandbox.annotation(key) {
            None | Some("") => Ok(Vec::new()),
            Some(text) => match serde_json::from_str(text) {
                Ok(List { pods }) => Ok(pods.unwrap_or_default()),
                Err(error) => Err(Cause::new(
                    reasons::INVALID_ALLOCATION,
                    format!(
                        r#"the annotation {key} must have the form {{"pods":["name"]}}: {error}"#
                    ),
                )),
            },
        };
        let to_set = |pods: Vec<String>| pods.into_iter().filter(|pod| !pod.is_empty()).collect();
        Ok(Self {
            pods: list(ALLOC_STATUS_ANNOTATION)?,
            release: to_set(list(ALLOC_RELEASE_ANNOTATION)?),
            released: to_set(list(ALLOC_RELEASED_ANNOTATION)?),
        })
    }

    /// Whether the annotations of a sandbox whose lists cannot be parsed contain the name or the IP
    /// of `pod`.
    pub(crate) fn mentions_pod(sandbox: &BatchSandbox, pod: &PoolPod) -> bool {
        let has = |key, word: &str| {
            let text = sandbox.annotation(key).unwrap_or_default();
            let mut words = text.split(|c: char| !c.is_alphanumeric() && !".-:".contains(c));
            !word.is_empty() && words.any(|found| found == word)
        };
        has(ALLOC_STATUS_ANNOTATION, pod.name())
            || has(ENDPOINTS_ANNOTATION, &pod.view.status.pod_ip)
    }

    pub(crate) fn releases(&self, pod: &str) -> bool {
        self.release.contains(pod) || self.released.contains(pod)
    }

    /// How many pods a sandbox of `replicas` should have. A released pod is not replaced.
    pub(crate) fn wanted(&self, replicas: usize) -> usize {
        let listed = self.pods.iter().take(replicas);
        replicas - listed.filter(|pod| self.releases(pod)).count()
    }

    /// The value of each annotation. OpenSandbox's server trusts `alloc-status` only if it names
    /// the pool.
    pub(crate) fn annotations(&self, pool: &str) -> [(&'static str, Option<String>); 3] {
        let list =
            |pods: &BTreeSet<String>| (!pods.is_empty()).then(|| json!({"pods": pods}).to_string());
        let status = (!self.pods.is_empty())
            .then(|| json!({"pods": self.pods, "poolRef": pool}).to_string());
        [
            (ALLOC_STATUS_ANNOTATION, status),
            (ALLOC_RELEASE_ANNOTATION, list(&self.release)),
            (ALLOC_RELEASED_ANNOTATION, list(&self.released)),
        ]
    }
}
