//! The types and reasons of conditions, and the reasons of events. Users and tools match on these
//! strings, so they must not change.

// Condition types. `Paused` and `Terminating` are reasons too.
/// A condition of a CollaSet that is true while `spec.paused` is true. It is also the reason of `Ready` while
/// a scale-in waits for the set to be resumed.
pub(crate) const PAUSED: &str = "Paused";
/// A condition of a CollaSet that is false if the last attempt to add or remove a pod had an error. It does
/// not say whether scaling has finished.
pub(crate) const SCALE: &str = "Scale";
/// A condition of a CollaSet that is being deleted, which becomes true when the cleanup is complete. It is
/// also the reason of `Ready` for a CollaSet or a PodDecoration that is being deleted.
pub(crate) const TERMINATING: &str = "Terminating";
/// A condition of a CollaSet that is false if the last attempt to update a pod had an error. It does not say
/// whether the rollout has finished.
pub(crate) const UPDATE: &str = "Update";

// Reasons of `Ready`, `Reconciling` and `Stalled`.
/// A reason of a CollaSet's `Stalled` condition. The controller holds an update because a pod would lose the
/// data in a PVC, and `spec.claimUpdatePolicy` is not `Recreate`.
pub(crate) const CLAIM_UPDATE_HELD: &str = "ClaimUpdateHeld";
/// A reason of a CollaSet's `Reconciling` condition. A new pod waits until the controller has checked a new
/// PodDecoration that selects the pod.
pub(crate) const DECORATION_NOT_READY: &str = "DecorationNotReady";
/// The reason of a PodTransitionRule's `Ready` condition when all of its rules are valid. The message says
/// how many pods the rules hold back.
pub(crate) const EVALUATED: &str = "Evaluated";
/// A reason of a CollaSet's `Stalled` condition. The update needs a new pod, which the policy `InPlaceOnly`
/// forbids.
pub(crate) const NOT_IN_PLACE: &str = "NotInPlace";
/// The reason of a true `Ready` condition of a CollaSet or a PodDecoration. The pods match the spec and are
/// available.
pub(crate) const PODS_AVAILABLE: &str = "PodsAvailable";
/// A reason of the `Reconciling` condition of a CollaSet or a PodDecoration. A pod is not available, and the
/// message says which pod.
pub(crate) const PODS_NOT_READY: &str = "PodsNotReady";
/// A reason of a CollaSet's `Stalled` condition, or of its `status.rollout.failure`. The set has made no
/// progress within `progressDeadlineSeconds` plus `minReadySeconds`.
pub(crate) const PROGRESS_DEADLINE_EXCEEDED: &str = "ProgressDeadlineExceeded";
/// A reason of a CollaSet's `Reconciling` condition. A new pod is not created yet, because a terminating or
/// ownerless pod still uses its PVC.
pub(crate) const PVC_IN_USE: &str = "PVCInUse";
/// A reason of a CollaSet's `Reconciling` condition. Pods are being added to the set or removed from it.
pub(crate) const SCALING: &str = "Scaling";
/// A reason of a CollaSet's `Stalled` condition, or of a warning event. A ControllerRevision that a pod needs
/// is missing or cannot be read.
pub(crate) const TARGET_CURRENT_REVISION_NOT_FOUND: &str = "TargetCurrentRevisionNotFound";
/// A reason of a CollaSet's `Stalled` condition. The API server refused a pod's update, and the message gives
/// the time of the next attempt.
pub(crate) const UPDATE_REFUSED: &str = "UpdateRefused";
/// A reason of the `Reconciling` condition of a CollaSet or a PodDecoration. Pods are being updated,
/// restarted or replaced.
pub(crate) const UPDATING: &str = "Updating";

// Reasons of `Scale` and `Update`.
/// The reason of a CollaSet's `Scale` condition when the last attempt to scale had no error.
pub(crate) const SCALED: &str = "Scaled";
/// A reason of a CollaSet's `Scale` condition. A request to remove a pod has failed, and the message has the
/// API server's answer.
pub(crate) const SCALE_IN_FAILED: &str = "ScaleInFailed";
/// A reason of a CollaSet's `Scale` condition. A request that is needed to add a pod has failed, and the
/// message has the API server's answer.
pub(crate) const SCALE_OUT_FAILED: &str = "ScaleOutFailed";
/// The reason of a CollaSet's `Update` condition when the last attempt to update had no error.
pub(crate) const UPDATED: &str = "Updated";
/// A reason of a CollaSet's `Update` condition. A request that is needed for an update has failed, and the
/// message has the API server's answer.
pub(crate) const UPDATE_FAILED: &str = "UpdateFailed";

// Reasons of `Terminating`.
/// The reason of a CollaSet's `Terminating` condition when the pods are gone and the set is about to
/// disappear.
pub(crate) const DELETED: &str = "Deleted";
/// A reason of a CollaSet's `Terminating` condition. The pods and PVCs of the deleted set are being deleted
/// or released.
pub(crate) const RECLAIMING_TARGETS_DELETION: &str = "ReclaimingTargetsDeletion";
/// A reason of a CollaSet's `Terminating` condition. The controller is removing the set's instance IDs from
/// its ResourceContext, and the message has the error if that fails.
pub(crate) const RECLAIM_RESOURCE_CONTEXT: &str = "ReclaimResourceContext";
/// A reason of a CollaSet's `Terminating` condition. A request failed while the controller was releasing or
/// deleting the set's PVCs.
pub(crate) const RECLAIM_SUB_RESOURCES_FAILED: &str = "ReclaimSubResourcesFailed";
/// A reason of a CollaSet's `Terminating` condition. A request failed while the set's pods were being deleted
/// or orphaned.
pub(crate) const RECLAIM_TARGETS_DELETION_FAILED: &str = "ReclaimTargetsDeletionFailed";

// Reasons of events.
/// A warning event of a CollaSet. A PVC was deleted because the set's `persistentVolumeClaimRetentionPolicy`
/// says `Delete`.
pub(crate) const DELETED_PVC: &str = "DeletedPVC";
/// A warning event of a CollaSet. A pod has the label `collaset.kusionstack.io/to-exclude` and is also listed
/// in `podToInclude`, so it stays in the set.
pub(crate) const DUP_EX_INCLUDED_TARGET: &str = "DupExIncludedTarget";
/// A warning event of a CollaSet, or a reason of its `Reconciling` condition. A pod cannot be excluded from
/// the set as requested, and the message says why.
pub(crate) const EXCLUDE_NOT_ALLOWED: &str = "ExcludeNotAllowed";
/// An event of a CollaSet. A pod was excluded from the set on request, and keeps running.
pub(crate) const EXCLUDE_TARGET: &str = "ExcludeTarget";
/// A warning event of a CollaSet. A pod in `podToInclude` cannot join the set, and the message says why.
pub(crate) const INCLUDE_NOT_ALLOWED: &str = "IncludeNotAllowed";
/// An event of a CollaSet. The set has adopted an existing pod.
pub(crate) const INCLUDE_TARGET: &str = "IncludeTarget";
/// An event of a CollaSet, or of a pod that belongs to no set. A pod with the label
/// `collaset.kusionstack.io/to-delete` was taken out of service and deleted.
pub(crate) const POD_DELETED: &str = "PodDeleted";
/// An event of a CollaSet. A pod was deleted because the set has more pods than it needs.
pub(crate) const SCALE_IN: &str = "ScaleIn";
/// An event of a CollaSet. The labels, annotations or size of a PVC were patched to match its template.
pub(crate) const UPDATED_PVC: &str = "UpdatedPVC";
/// An event of a CollaSet. A pod is being updated or restarted in place, or was deleted so that it can be
/// recreated for an update.
pub(crate) const UPDATE_TARGET: &str = "UpdateTarget";

// Reasons for rollouts with steps, and for rollbacks.
/// A reason in a CollaSet's `status.rollout.failure`. A user has aborted the rollout, for example with
/// `kubectl drover abort`.
pub(crate) const ABORTED: &str = "Aborted";
/// A reason of a CollaSet's `Reconciling` condition. A step of the rollout waits for `kubectl drover
/// promote`.
pub(crate) const AWAITING_APPROVAL: &str = "AwaitingApproval";
/// A reason of a CollaSet's `Reconciling` condition. A step of the rollout waits until its `holdSeconds` have
/// passed.
pub(crate) const HOLDING: &str = "Holding";
/// A warning event of a CollaSet. An annotation to approve, abort or retry a rollout did not match the
/// rollout's state, and was removed.
pub(crate) const REQUEST_IGNORED: &str = "RequestIgnored";
/// A reason of a CollaSet's `Stalled` condition, and a warning event. The rollout has failed or was aborted,
/// so the pods return to `status.currentRevision` until you change the template or retry.
pub(crate) const ROLLED_BACK: &str = "RolledBack";
/// A reason of a CollaSet's `Stalled` condition, and a warning event. The rollout has failed and cannot be
/// rolled back, because pods could lose the data in new PVCs or the old revision is missing.
pub(crate) const ROLLOUT_FAILED: &str = "RolloutFailed";
/// A reason in a CollaSet's `status.rollout.failure`. The webhook of a PodTransitionRule refused an updated
/// pod at the `PostCheck` stage.
pub(crate) const RULE_REFUSED: &str = "RuleRefused";
/// A reason in a CollaSet's `status.rollout.failure`. The containers of an updated pod restarted more than
/// `onFailure.maxRestarts` times.
pub(crate) const TOO_MANY_RESTARTS: &str = "TooManyRestarts";

// Reasons for what a pod needs before it leaves service.
/// A warning event of a CollaSet with `onNodeDrain: Replace`. Its pods have PVCs, so a node drain evicts them
/// without waiting for replacements.
pub(crate) const CANNOT_MOVE: &str = "CannotMove";
/// A reason of a CollaSet's `Reconciling` condition. An update or a restart waits because a
/// PodDisruptionBudget allows no disruption.
pub(crate) const DISRUPTION_BUDGET: &str = "DisruptionBudget";
/// A warning event of a CollaSet. Pods are updated before their node has pulled the new images, because the
/// pod that pulls them was refused or timed out.
pub(crate) const PRE_PULL_SKIPPED: &str = "PrePullSkipped";
/// A reason of a CollaSet's `Reconciling` condition. A pod stays in service until its node has pulled the new
/// images.
pub(crate) const PULLING_IMAGES: &str = "PullingImages";

// Reasons for PodTransitionRules and OperationJobs.
/// A reason of a failed target of an OperationJob, and of the job's `Stalled` condition. The pod has no
/// container or native sidecar with the given name.
pub(crate) const CONTAINER_NOT_FOUND: &str = "ContainerNotFound";
/// A reason of a failed target of an OperationJob, and of the job's `Stalled` condition. The target did not
/// finish within `activeDeadlineSeconds`.
pub(crate) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
/// A reason of a PodTransitionRule's `Stalled` condition, and a warning event. A webhook's host is not in the
/// controller's `--webhook-hosts`, so no pod passes that rule.
pub(crate) const HOST_NOT_ALLOWED: &str = "HostNotAllowed";
/// A reason of a failed target of an OperationJob, and of the job's `Stalled` condition. The pod does not
/// belong to a CollaSet.
pub(crate) const NOT_IN_COLLASET: &str = "NotInCollaSet";
/// A reason of a failed target of an OperationJob, and of the job's `Stalled` condition. No CollaSet has a
/// running pod with that name, or the pod was deleted before its replacement was available.
pub(crate) const POD_NOT_FOUND: &str = "PodNotFound";
/// The reason of an OperationJob's `Reconciling` condition. Some targets are in progress, or `spec.partition`
/// keeps them from starting.
pub(crate) const PROCESSING: &str = "Processing";
/// The reason of an OperationJob's `Ready` condition when all targets have succeeded.
pub(crate) const SUCCEEDED: &str = "Succeeded";
