//! The types and reasons of conditions, and the reasons of events. Users and tools match on these
//! strings, so they must not change.

// Condition types. `Paused` and `Terminating` are reasons too.
pub(crate) const PAUSED: &str = "Paused";
pub(crate) const SCALE: &str = "Scale";
pub(crate) const TERMINATING: &str = "Terminating";
pub(crate) const UPDATE: &str = "Update";

// Reasons of `Ready`, `Reconciling` and `Stalled`.
pub(crate) const CLAIM_UPDATE_HELD: &str = "ClaimUpdateHeld";
pub(crate) const DECORATION_NOT_READY: &str = "DecorationNotReady";
pub(crate) const EVALUATED: &str = "Evaluated";
pub(crate) const NOT_IN_PLACE: &str = "NotInPlace";
pub(crate) const PODS_AVAILABLE: &str = "PodsAvailable";
pub(crate) const PODS_NOT_READY: &str = "PodsNotReady";
pub(crate) const PROGRESS_DEADLINE_EXCEEDED: &str = "ProgressDeadlineExceeded";
pub(crate) const PVC_IN_USE: &str = "PVCInUse";
pub(crate) const SCALING: &str = "Scaling";
pub(crate) const TARGET_CURRENT_REVISION_NOT_FOUND: &str = "TargetCurrentRevisionNotFound";
pub(crate) const UPDATE_REFUSED: &str = "UpdateRefused";
pub(crate) const UPDATING: &str = "Updating";

// Reasons of `Scale` and `Update`.
pub(crate) const SCALED: &str = "Scaled";
pub(crate) const SCALE_IN_FAILED: &str = "ScaleInFailed";
pub(crate) const SCALE_OUT_FAILED: &str = "ScaleOutFailed";
pub(crate) const UPDATED: &str = "Updated";
pub(crate) const UPDATE_FAILED: &str = "UpdateFailed";

// Reasons of `Terminating`.
pub(crate) const DELETED: &str = "Deleted";
pub(crate) const RECLAIMING_TARGETS_DELETION: &str = "ReclaimingTargetsDeletion";
pub(crate) const RECLAIM_RESOURCE_CONTEXT: &str = "ReclaimResourceContext";
pub(crate) const RECLAIM_SUB_RESOURCES_FAILED: &str = "ReclaimSubResourcesFailed";
pub(crate) const RECLAIM_TARGETS_DELETION_FAILED: &str = "ReclaimTargetsDeletionFailed";

// Reasons of events.
pub(crate) const DELETED_PVC: &str = "DeletedPVC";
pub(crate) const DUP_EX_INCLUDED_TARGET: &str = "DupExIncludedTarget";
pub(crate) const EXCLUDE_NOT_ALLOWED: &str = "ExcludeNotAllowed";
pub(crate) const EXCLUDE_TARGET: &str = "ExcludeTarget";
pub(crate) const INCLUDE_NOT_ALLOWED: &str = "IncludeNotAllowed";
pub(crate) const INCLUDE_TARGET: &str = "IncludeTarget";
pub(crate) const POD_DELETED: &str = "PodDeleted";
pub(crate) const SCALE_IN: &str = "ScaleIn";
pub(crate) const UPDATED_PVC: &str = "UpdatedPVC";
pub(crate) const UPDATE_TARGET: &str = "UpdateTarget";

// Reasons for rollouts with steps, and for rollbacks.
pub(crate) const ABORTED: &str = "Aborted";
pub(crate) const AWAITING_APPROVAL: &str = "AwaitingApproval";
pub(crate) const HOLDING: &str = "Holding";
pub(crate) const REQUEST_IGNORED: &str = "RequestIgnored";
pub(crate) const ROLLED_BACK: &str = "RolledBack";
pub(crate) const ROLLOUT_FAILED: &str = "RolloutFailed";
pub(crate) const RULE_REFUSED: &str = "RuleRefused";
pub(crate) const TOO_MANY_RESTARTS: &str = "TooManyRestarts";

// Reasons for what a pod needs before it leaves service.
pub(crate) const CANNOT_MOVE: &str = "CannotMove";
pub(crate) const DISRUPTION_BUDGET: &str = "DisruptionBudget";
pub(crate) const PRE_PULL_SKIPPED: &str = "PrePullSkipped";
pub(crate) const PULLING_IMAGES: &str = "PullingImages";

// Reasons for PodTransitionRules and OperationJobs.
pub(crate) const CONTAINER_NOT_FOUND: &str = "ContainerNotFound";
pub(crate) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
pub(crate) const HOST_NOT_ALLOWED: &str = "HostNotAllowed";
pub(crate) const NOT_IN_COLLASET: &str = "NotInCollaSet";
pub(crate) const POD_NOT_FOUND: &str = "PodNotFound";
pub(crate) const PROCESSING: &str = "Processing";
pub(crate) const SUCCEEDED: &str = "Succeeded";
