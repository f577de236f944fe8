//! The steps that a snapshot can take. Each step depends on the one before, so a decision has at
//! most one. [`super`] explains the commit Job, the unpause Job, and freezing and thawing.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions::Cause, job::JobView};
use jiff::Timestamp;

use super::{image_cleanup::record::ImageRecord, target::Target};
use crate::model::{pool_pod::PoolPod, source::SourcePod};

pub(super) const FINALIZER: &str = "sandboxsnapshot.sandbox.opensandbox.io/cleanup";

pub(super) enum Action<'a> {
    /// Store the chosen pod and containers in the annotations, and add the finalizer.
    StoreTarget(Target<'a>),
    AddFinalizer,
    RemoveFinalizer,
    /// Annotate the pod of a Pool, so that it never goes to another sandbox.
    AnnotateAsSnapshotted(&'a PoolPod),
    /// Set or remove the annotation that says that the pod stays frozen after the commit.
    SetKeepsFrozen(Option<&'static str>),
    /// Store why the pod needs a thaw, or that it no longer needs one.
    SetNeedsThaw(Option<String>),
    CreateCommitJob(Target<'a>),
    CreateUnpauseJob(&'a SourcePod),
    /// Store the parts of the commit Job's result that the status has no field for.
    StoreResult {
        is_pullable: bool,
        saved_volumes: Option<String>,
    },
    /// Take the annotations that describe the images of this snapshot of a paused sandbox.
    CopyAnnotations(&'a SandboxSnapshot),
    /// Record the images for deletion, which happens once nothing names them.
    RecordImages,
    /// Give this other snapshot `deletionPolicy: Retain`.
    RetainImagesOf(&'a SandboxSnapshot),
    /// Delete a record, so that its images are kept.
    DeleteRecord(&'a ImageRecord),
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
