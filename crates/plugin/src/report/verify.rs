//! Holds an object's status against its pods. A status stays as it is while its controller is down.

use drover_api::claimset::CNPool;
use drover_core::{
    conditions::READY,
    health::{Code, Health},
};

use super::{ChildIndex, Progress, TreeNode, WaitResult, has_finished, outcome};
use crate::{
    kind::Kind,
    object::{Fields, Object, unsigned},
};

/// The reason of the cause of an object whose pods contradict its status.
const CONTRADICTED: &str = "Contradicted";

/// Returns the number of pods that the object's status counts as ready. Finished work does not depend on
/// its pods, and counts none.
pub(crate) fn pods_counted_as_ready(object: &Object) -> u64 {
    match object.kind {
        Kind::BatchSandbox if !has_finished(object) => object.count("/status/ready"),
        Kind::Pool => object.count("/status/available"),
        Kind::CollaSet => object.count("/status/availableReplicas"),
        Kind::CNPool => unsigned(object.status::<CNPool>().counts.idle),
        Kind::CNClaim => object.is_condition_true(READY).into(),
        Kind::CNClaimSet => object.count("/status/readyReplicas"),
        _ => 0,
    }
}

/// Returns how many of the pods that the status would count are ready.
fn ready_pods(object: &Object, index: &ChildIndex<'_>) -> u64 {
    let counts = |child: &&Object| match child.kind {
        Kind::Pod if object.kind == Kind::Pool && index.is_granted(child) => false,
        Kind::Pod => child.is_condition_true(READY) && !child.is_terminating(),
        // A claim that MatrixOne has bound says nothing about its pod's readiness.
        Kind::CNClaim => ready_pods(child, index) >= pods_counted_as_ready(child),
        _ => false,
    };
    index.children(object).into_iter().filter(counts).count() as u64
}

impl TreeNode {
    /// Replaces the health of an object that says that all is well, if fewer pods are ready than its status
    /// counts. `index` must have all pods of the namespace.
    pub(crate) fn verified(self, object: &Object, index: &ChildIndex<'_>) -> Self {
        let (counted, ready) = (pods_counted_as_ready(object), ready_pods(object, index));
        let seems_well = self.status == Code::Healthy || outcome(object) == Some(WaitResult::Done);
        if !seems_well || ready >= counted {
            return self;
        }
        let health = Health {
            status: Code::Progressing,
            message: format!(
                "the status is out of date: only {ready} of the {counted} pods that it counts are ready; \
                 the controller is behind, or not running"
            ),
        };
        Self {
            progress: self.progress.map(|it| Progress {
                done: it.done.min(ready),
                ..it
            }),
            created: self.created,
            children: self.children,
            ..Self::new(self.kind, &self.namespace, &self.name, health, CONTRADICTED)
        }
    }

    /// Whether the pods contradict the object's status.
    pub(crate) fn is_contradicted(&self) -> bool {
        self.cause
            .as_ref()
            .is_some_and(|cause| cause.reason == CONTRADICTED)
    }
}
