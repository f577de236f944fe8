//! The three lists of pool pods on a sandbox, which OpenSandbox's clients read and write.

use std::collections::BTreeSet;

use drover_core::{conditions::Cause, meta::MetaExt};
use serde::Deserialize;
use serde_json::json;

use super::{Notes, PoolPod};
use crate::api::{BatchSandbox, ENDPOINTS_ANNOTATION};

const STATUS: &str = "sandbox.opensandbox.io/alloc-status";
const RELEASE: &str = "sandbox.opensandbox.io/alloc-release";
const RELEASED: &str = "sandbox.opensandbox.io/alloc-released";

/// Three names and a task's outcome for each of this many fit the API server's 256 KiB for annotations.
pub(crate) const MAX_POOLED: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Allocation {
    /// The pod of each index; empty where one is awaited.
    pub(crate) pods: Vec<String>,
    /// The pods that are given back.
    pub(crate) release: BTreeSet<String>,
    /// Those of them that the sandbox no longer has.
    pub(crate) released: BTreeSet<String>,
}

#[derive(Deserialize)]
struct List {
    pods: Option<Vec<String>>,
}

impl Allocation {
    pub(crate) const ANNOTATIONS: [&str; 3] = [STATUS, RELEASE, RELEASED];

    /// The sandbox's lists and notes. A copy of another's manifest has neither.
    pub(crate) fn of(sandbox: &BatchSandbox) -> (Result<Self, Cause>, Notes) {
        let (notes, is_copy) = Notes::of(sandbox);
        (
            if is_copy {
                Ok(Self::default())
            } else {
                Self::parse(sandbox)
            },
            notes,
        )
    }

    fn parse(sandbox: &BatchSandbox) -> Result<Self, Cause> {
        let list = |key: &str| match sandbox
            .annotation(key)
            .filter(|text| !text.is_empty())
            .map(serde_json::from_str)
        {
            None => Ok(Vec::new()),
            Some(Ok(List { pods })) => Ok(pods.unwrap_or_default()),
            Some(Err(error)) => Err(Cause::new(
                "InvalidAllocation",
                format!(r#"the annotation {key} must have the form {{"pods":["name"]}}: {error}"#),
            )),
        };
        let set =
            |key| list(key).map(|pods| pods.into_iter().filter(|pod| !pod.is_empty()).collect());
        Ok(Self {
            pods: list(STATUS)?,
            release: set(RELEASE)?,
            released: set(RELEASED)?,
        })
    }

    /// For a sandbox whose lists cannot be read: whether anything on it speaks of `pod`.
    pub(crate) fn hints_at(sandbox: &BatchSandbox, pod: &PoolPod) -> bool {
        let has = |key, word: &str| {
            let mut words = sandbox
                .annotation(key)
                .unwrap_or_default()
                .split(|c: char| !c.is_alphanumeric() && !".-:".contains(c));
            !word.is_empty() && words.any(|found| found == word)
        };
        has(STATUS, pod.name()) || has(ENDPOINTS_ANNOTATION, &pod.view.status.pod_ip)
    }

    pub(crate) fn gives_back(&self, pod: &str) -> bool {
        self.release.contains(pod) || self.released.contains(pod)
    }

    /// How many pods a sandbox of `replicas` is to have. One that was given back is not replaced.
    pub(crate) fn wanted(&self, replicas: usize) -> usize {
        replicas
            - self
                .pods
                .iter()
                .take(replicas)
                .filter(|pod| self.gives_back(pod))
                .count()
    }

    /// The value of each annotation. OpenSandbox's server trusts the first only if it names the pool.
    pub(crate) fn annotations(&self, pool: &str) -> [(&'static str, Option<String>); 3] {
        let list =
            |pods: &BTreeSet<String>| (!pods.is_empty()).then(|| json!({"pods": pods}).to_string());
        let status = (!self.pods.is_empty())
            .then(|| json!({"pods": self.pods, "poolRef": pool}).to_string());
        [
            (STATUS, status),
            (RELEASE, list(&self.release)),
            (RELEASED, list(&self.released)),
        ]
    }
}
