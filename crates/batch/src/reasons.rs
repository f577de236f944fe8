//! The reasons in a batch's status and events. The constants' doc comments become the users' reference.
//!
//! A lower-case *job* is an item of `spec.jobs`, a *Job* is the Kubernetes object that runs it, and an
//! *attempt* is one of its pods.

// The reasons of a batch's conditions.
/// A reason of a RadixBatch's conditions: every job has succeeded.
pub(crate) const JOBS_DONE: &str = "JobsDone";
/// A reason of a RadixBatch's conditions: every job has finished, and at least one job has failed.
pub(crate) const JOBS_FAILED: &str = "JobsFailed";
/// A reason of a RadixBatch's conditions: every job has finished and none has failed, but at least one job was
/// stopped.
pub(crate) const JOBS_STOPPED: &str = "JobsStopped";
/// A reason of a RadixBatch's conditions: some jobs are still waiting or running.
pub(crate) const JOBS_UNFINISHED: &str = "JobsUnfinished";
/// A condition type of a RadixBatch, and its reason: some results were over a limit of `spec.results` and were
/// not stored. The condition stays true from then on.
pub(crate) const RESULTS_DROPPED: &str = "ResultsDropped";

// These say why no job of a batch can start.
/// A reason of a RadixBatch and its waiting jobs: the RadixDeployment or the job definition that
/// `spec.radixDeploymentJobRef` names is missing or unusable. No job starts.
pub(crate) const INVALID_DEPLOYMENT_REFERENCE: &str = "InvalidDeploymentReference";
/// A Warning event on a RadixBatch: the annotation `equinor.com/velero-restored-status` is not a valid status.
/// No job starts until you correct or remove the annotation.
pub(crate) const INVALID_RESTORED_STATUS: &str = "InvalidRestoredStatus";
/// A reason of a RadixBatch and its waiting jobs: the batch has `spec.template`, but the controller's
/// `--platform` or `--inline-templates` turns templates off.
pub(crate) const TEMPLATES_NOT_ALLOWED: &str = "TemplatesNotAllowed";

// These say which policy keeps a job from starting.
/// A reason of a RadixBatch and its waiting jobs: jobs or batches wait for each other through `after`, so they
/// can never start.
pub(crate) const DEPENDENCY_CYCLE: &str = "DependencyCycle";
/// A reason of a RadixBatch and its waiting jobs: more jobs have failed than `spec.maxFailed` allows, so no
/// further job starts.
pub(crate) const MAX_FAILED_EXCEEDED: &str = "MaxFailedExceeded";
/// A reason of a RadixBatch and its waiting jobs: a job in `after` has failed or was stopped, or a batch in
/// `spec.after` is stalled. The waiting jobs start once that job or batch has succeeded.
pub(crate) const PREDECESSOR_FAILED: &str = "PredecessorFailed";
/// A reason of a RadixBatch and its waiting jobs: too many jobs of `spec.trial` have failed or were stopped, so
/// the other jobs do not start.
pub(crate) const TRIAL_FAILED: &str = "TrialFailed";
/// A reason of a RadixBatch and its waiting jobs: a job or a batch in `after` has not succeeded yet, or the
/// batch does not exist yet.
pub(crate) const WAITING_FOR_PREDECESSOR: &str = "WaitingForPredecessor";
/// A reason of a waiting job: the jobs of `spec.trial` run first, and have not all finished.
pub(crate) const WAITING_FOR_TRIAL: &str = "WaitingForTrial";

// These say why a job has no Job yet.
/// A reason of a RadixBatch or an unfinished job: the controller cannot read an object that the job needs, such
/// as a Secret. The controller may lack the permission.
pub(crate) const FAILED_READ: &str = "FailedRead";
/// A reason of a RadixBatch and its waiting jobs: the array has no items, or a ConfigMap in `itemsFrom` is not
/// immutable, lacks the key, has an invalid line or was recreated with other items.
pub(crate) const INVALID_ITEMS: &str = "InvalidItems";
/// A reason of a RadixBatch and its waiting jobs: a ConfigMap in `spec.array.itemsFrom` does not exist.
pub(crate) const ITEMS_NOT_FOUND: &str = "ItemsNotFound";
/// A reason of a waiting or failed job: its payload cannot be mounted. The Secret has an invalid name or lacks
/// Radix's labels, or the job definition in the RadixDeployment has no `payload.path`.
pub(crate) const INVALID_PAYLOAD: &str = "InvalidPayload";
/// A reason of an unfinished job: the API server refuses its Kubernetes Job or its Service, because of a quota,
/// a policy, a taken name or a wrong value in the template. The controller keeps trying.
pub(crate) const JOB_REFUSED: &str = "JobRefused";
/// A reason of a waiting job: the Secret or the key in its `payloadSecretRef` does not exist.
pub(crate) const PAYLOAD_NOT_FOUND: &str = "PayloadNotFound";
/// A reason of an unfinished job: its earlier Kubernetes Job or pod has not gone yet, for example after a
/// restart.
pub(crate) const PREVIOUS_RUN_ENDING: &str = "PreviousRunEnding";
/// A reason of a waiting job from a RadixDeployment: no PVC has the labels of one of its blob mounts.
pub(crate) const PVC_NOT_FOUND: &str = "ClaimNotFound";
/// A reason of a waiting job: the batch already runs as many jobs as `maxParallel`, or the room in its status,
/// allows.
pub(crate) const QUEUED: &str = "Queued";
/// A reason of a waiting job from a RadixDeployment: there is not exactly one Secret for its `secrets`, or a key
/// vault's SecretProviderClass defines no Secret for one of its variables.
pub(crate) const SECRET_NOT_FOUND: &str = "SecretNotFound";
/// A reason of a waiting job from a RadixDeployment: no SecretProviderClass has the labels of one of its key
/// vaults.
pub(crate) const SECRET_PROVIDER_CLASS_NOT_FOUND: &str = "SecretProviderClassNotFound";
/// A reason of a waiting job from a RadixDeployment: it has a kind of volume mount that Drover does not
/// support.
pub(crate) const UNKNOWN_VOLUME_MOUNT: &str = "UnknownVolumeMount";

// These say why a job that has a Job is not running.
/// A reason of an unfinished job: its last pod has failed, and the job waits for a retry.
pub(crate) const BACK_OFF: &str = "BackOff";
/// A reason of an unfinished job: its first container has ended, but other containers of the pod are still
/// running.
pub(crate) const CONTAINERS_STILL_RUNNING: &str = "ContainersStillRunning";
/// A reason of an unfinished job: its pod or its Kubernetes Job has ended. The controller waits for the other
/// to end too, or for the result to be stored.
pub(crate) const FINISHING: &str = "Finishing";
/// A reason of a waiting job: its Kubernetes Job has created no pod in 30 seconds. The events of the Kubernetes
/// Job say why.
pub(crate) const NO_POD: &str = "NoPod";
/// A reason of an unfinished job: its pod ran out of memory, and the job is about to run again with more, as
/// `spec.onOutOfMemory` asks.
pub(crate) const OUT_OF_MEMORY: &str = "OutOfMemory";
/// A reason of an unfinished job: its first container has started, but the pod fails a readiness probe or its
/// node does not answer.
pub(crate) const POD_NOT_READY: &str = "PodNotReady";
/// A reason of an unfinished job: its pod has a scheduling gate. This wait does not count against
/// `startTimeoutSeconds`.
pub(crate) const SCHEDULING_GATED: &str = "SchedulingGated";
/// A reason of an unfinished job: its Kubernetes Job or its pod is being created or started.
pub(crate) const STARTING: &str = "Starting";

// These say why a job or an attempt has ended.
/// A reason of a failed job: its pod has failed, and no retry is left.
pub(crate) const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
/// A reason of a failed job or a RadixBatch: the batch has exceeded `spec.activeDeadlineSeconds`. On a job's
/// pod, it means that the pod has exceeded its own time limit.
pub(crate) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
/// A reason of a failed job or its pod: the pod exceeded its own storage limit. This counts as a failure, and
/// not as a disruption.
pub(crate) const EVICTED: &str = "Evicted";
/// A reason of a failed job: `<batch>-<job>` is not a valid name for a Kubernetes Job.
pub(crate) const INVALID_NAME: &str = "InvalidName";
/// A reason of a succeeded or failed job: someone deleted its Kubernetes Job after the last pod had ended. The
/// job has that pod's outcome.
pub(crate) const JOB_DELETED: &str = "JobDeleted";
/// A reason of a job's pod in `podStatuses`: the first container was killed because it ran out of memory.
pub(crate) const OOM_KILLED: &str = "OOMKilled";
/// A reason of a failed job: an exit code matched a `FailJob` rule of its `failurePolicy`.
pub(crate) const POD_FAILURE_POLICY: &str = "PodFailurePolicy";
/// A reason of a job's pod in `podStatuses`: the pod disappeared before the controller saw it end.
pub(crate) const POD_NOT_FOUND: &str = "PodNotFound";
/// A reason of a failed job: its Kubernetes Job is complete, but the pod disappeared before the controller saw
/// it end. The pod may have been evicted before its work was done.
pub(crate) const RESULT_UNKNOWN: &str = "ResultUnknown";
/// A reason of a failed job: its pod waited longer than `spec.startTimeoutSeconds` for a node, an image or a
/// volume.
pub(crate) const START_TIMEOUT: &str = "StartTimeout";

// These say what has disrupted a pod, that is, ended it from outside.
/// A reason of a job or its pod, after a disruption: Kubernetes deleted the pod because the pod's node was
/// lost.
pub(crate) const DELETION_BY_POD_GC: &str = "DeletionByPodGC";
/// A reason of a job or its pod, after a disruption: Kubernetes deleted the pod because its node has a
/// `NoExecute` taint that the pod does not tolerate.
pub(crate) const DELETION_BY_TAINT_MANAGER: &str = "DeletionByTaintManager";
/// A reason of a job or its pod: the pod was ended from outside, for a cause that has no reason of its own. The
/// message names the cause.
pub(crate) const DISRUPTED: &str = "Disrupted";
/// A reason of a job or its pod, after a disruption: the pod was evicted, for example by a node drain or an
/// autoscaler.
pub(crate) const EVICTION_BY_EVICTION_API: &str = "EvictionByEvictionAPI";
/// A reason of a job or its pod, after a disruption: someone deleted the pod before it was seen to end.
pub(crate) const POD_DELETED: &str = "PodDeleted";
/// A reason of a job or its pod, after a disruption: the scheduler removed the pod to make room for a pod of
/// higher priority.
pub(crate) const PREEMPTION_BY_SCHEDULER: &str = "PreemptionByScheduler";
/// A reason of a job or its pod, after a disruption: the node refused to start the pod, because the node was
/// full, under pressure or shutting down.
pub(crate) const REJECTED_BY_KUBELET: &str = "RejectedByKubelet";
/// A reason of a RadixBatch, a job or its pod: the batch has `spec.suspend: true`, or the job's Kubernetes Job
/// is suspended, for example by Kueue.
pub(crate) const SUSPENDED: &str = "Suspended";
/// A reason of a job or its pod, after a disruption: the kubelet ended the running pod, because of node
/// pressure or a node shutdown.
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
