//! The steps that a snapshot can take. Each step depends on the one before, so a round takes at
//! most one.

use drover_core::{conditions::Cause, job::JobView};
use jiff::{SignedDuration, Timestamp};

use crate::model::{pool_pod::PoolPod, snapshots::ContainerIds, source::SourcePod};

pub(super) const FINALIZER: &str = "sandboxsnapshot.sandbox.opensandbox.io/cleanup";

pub(super) enum Action<'a> {
    /// Store the chosen pod and containers in the annotations, and add the finalizer.
    StoreTarget {
        pod: &'a SourcePod,
        ids: ContainerIds,
        is_for_pause: bool,
    },
    AddFinalizer,
    RemoveFinalizer,
    /// Keep a pool pod from being reused.
    MarkSnapshotted(&'a PoolPod),
    SetKeepsFrozen(bool),
    /// Store why the pod needs a thaw, or that it no longer needs one.
    SetNeedsThaw(Option<String>),
    CreateCommitJob(&'a SourcePod, ContainerIds),
    CreateUnpauseJob(&'a SourcePod),
    /// Store the parts of the committer's result that the status has no field for.
    StoreResult {
        is_pullable: bool,
        saved_volumes: Option<String>,
    },
    DeleteJob(&'a JobView),
    /// Delete a Job in the foreground, so that it stays visible until its pods have stopped.
    StopJob(&'a JobView),
}

#[derive(Default)]
pub(super) struct NextStep<'a> {
    pub(super) action: Option<Action<'a>>,
    pub(super) requeue_at: Option<Timestamp>,
    pub(super) warnings: Vec<Cause>,
}

impl NextStep<'_> {
    pub(super) fn wait_until(requeue_at: Option<Timestamp>) -> Self {
        Self {
            requeue_at,
            ..Self::default()
        }
    }

    /// Waits until it is known which pods the sandbox holds. No watch event tells a snapshot that.
    pub(super) fn wait_for_source(now: Timestamp) -> Self {
        Self::wait_until(now.checked_add(SignedDuration::from_secs(1)).ok())
    }

    pub(super) fn with_warning(mut self, warning: Option<Cause>) -> Self {
        self.warnings.extend(warning);
        self
    }
}

impl<'a> From<Action<'a>> for NextStep<'a> {
    fn from(action: Action<'a>) -> Self {
        Self {
            action: Some(action),
            ..Self::default()
        }
    }
}
