//! The reasons in a batch's status and events. `docs/batch.md` explains them to users.
//!
//! A lower-case *job* is an item of `spec.jobs`, a *Job* is the Kubernetes object that runs it, and an
//! *attempt* is one of its pods.

// The reasons of a batch's conditions.
pub(crate) const JOBS_DONE: &str = "JobsDone";
pub(crate) const JOBS_FAILED: &str = "JobsFailed";
pub(crate) const JOBS_STOPPED: &str = "JobsStopped";
pub(crate) const JOBS_UNFINISHED: &str = "JobsUnfinished";
pub(crate) const RESULTS_DROPPED: &str = "ResultsDropped";

// These say why no job of a batch can start.
pub(crate) const INVALID_DEPLOYMENT_REFERENCE: &str = "InvalidDeploymentReference";
pub(crate) const INVALID_RESTORED_STATUS: &str = "InvalidRestoredStatus";
pub(crate) const TEMPLATES_NOT_ALLOWED: &str = "TemplatesNotAllowed";

// These say which policy keeps a job from starting.
pub(crate) const DEPENDENCY_CYCLE: &str = "DependencyCycle";
pub(crate) const MAX_FAILED_EXCEEDED: &str = "MaxFailedExceeded";
pub(crate) const PREDECESSOR_FAILED: &str = "PredecessorFailed";
pub(crate) const TRIAL_FAILED: &str = "TrialFailed";
pub(crate) const WAITING_FOR_PREDECESSOR: &str = "WaitingForPredecessor";
pub(crate) const WAITING_FOR_TRIAL: &str = "WaitingForTrial";

// These say why a job has no Job yet.
pub(crate) const FAILED_READ: &str = "FailedRead";
pub(crate) const INVALID_ITEMS: &str = "InvalidItems";
pub(crate) const ITEMS_NOT_FOUND: &str = "ItemsNotFound";
pub(crate) const INVALID_PAYLOAD: &str = "InvalidPayload";
pub(crate) const JOB_REFUSED: &str = "JobRefused";
pub(crate) const PAYLOAD_NOT_FOUND: &str = "PayloadNotFound";
pub(crate) const PREVIOUS_RUN_ENDING: &str = "PreviousRunEnding";
pub(crate) const PVC_NOT_FOUND: &str = "ClaimNotFound";
pub(crate) const QUEUED: &str = "Queued";
pub(crate) const SECRET_NOT_FOUND: &str = "SecretNotFound";
pub(crate) const SECRET_PROVIDER_CLASS_NOT_FOUND: &str = "SecretProviderClassNotFound";
pub(crate) const UNKNOWN_VOLUME_MOUNT: &str = "UnknownVolumeMount";

// These say why a job that has a Job is not running.
pub(crate) const BACK_OFF: &str = "BackOff";
pub(crate) const CONTAINERS_STILL_RUNNING: &str = "ContainersStillRunning";
pub(crate) const FINISHING: &str = "Finishing";
pub(crate) const NO_POD: &str = "NoPod";
pub(crate) const OUT_OF_MEMORY: &str = "OutOfMemory";
pub(crate) const POD_NOT_READY: &str = "PodNotReady";
pub(crate) const SCHEDULING_GATED: &str = "SchedulingGated";
pub(crate) const STARTING: &str = "Starting";

// These say why a job or an attempt has ended.
pub(crate) const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
pub(crate) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
pub(crate) const EVICTED: &str = "Evicted";
pub(crate) const INVALID_NAME: &str = "InvalidName";
pub(crate) const JOB_DELETED: &str = "JobDeleted";
pub(crate) const OOM_KILLED: &str = "OOMKilled";
pub(crate) const POD_FAILURE_POLICY: &str = "PodFailurePolicy";
pub(crate) const POD_NOT_FOUND: &str = "PodNotFound";
pub(crate) const RESULT_UNKNOWN: &str = "ResultUnknown";
pub(crate) const START_TIMEOUT: &str = "StartTimeout";

// These say what has disrupted a pod, that is, ended it from outside.
pub(crate) const DELETION_BY_POD_GC: &str = "DeletionByPodGC";
pub(crate) const DELETION_BY_TAINT_MANAGER: &str = "DeletionByTaintManager";
pub(crate) const DISRUPTED: &str = "Disrupted";
pub(crate) const EVICTION_BY_EVICTION_API: &str = "EvictionByEvictionAPI";
pub(crate) const POD_DELETED: &str = "PodDeleted";
pub(crate) const PREEMPTION_BY_SCHEDULER: &str = "PreemptionByScheduler";
pub(crate) const REJECTED_BY_KUBELET: &str = "RejectedByKubelet";
pub(crate) const SUSPENDED: &str = "Suspended";
pub(crate) const TERMINATION_BY_KUBELET: &str = "TerminationByKubelet";

/// Whether a job or an attempt with this `reason` was disrupted. The status has no field for a
/// disruption, because the controller also runs on the CRD of the Radix platform, which would prune
/// a new field.
pub(crate) fn is_disruption(reason: &str) -> bool {
    [
        DELETION_BY_POD_GC,
        DELETION_BY_TAINT_MANAGER,
        DISRUPTED,
        EVICTION_BY_EVICTION_API,
        POD_DELETED,
        PREEMPTION_BY_SCHEDULER,
        REJECTED_BY_KUBELET,
        SUSPENDED,
        TERMINATION_BY_KUBELET,
    ]
    .contains(&reason)
}
