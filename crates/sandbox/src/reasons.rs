//! The condition types of this controller, and the reasons of its conditions and events.

// Condition types. A few of them also serve as reasons.
/// A condition of a BatchSandbox. Exactly the wanted pods exist, each is ready or has completed,
/// and their tasks have started.
pub(crate) const ALL_READY: &str = "AllReady";
/// A condition and a Warning event of a BatchSandbox. A pod's task executor trusts a key that is no
/// longer in the controller's Secret, so the controller cannot start, watch or stop the pod's task.
pub(crate) const EXECUTOR_KEY_MISSING: &str = "ExecutorKeyMissing";
/// A condition and a Warning event of a BatchSandbox: a pod's task executor accepts unsigned calls
/// from anyone who can reach it. Also a reason of a SandboxSnapshot's `Failed`, if the task of such
/// a pod has an `env`.
pub(crate) const EXECUTOR_UNPROTECTED: &str = "ExecutorUnprotected";
/// A condition of a Pool. Sandboxes are waiting, and together they need more pods than `poolMax`
/// allows.
pub(crate) const EXHAUSTED: &str = "Exhausted";
/// A condition of a SandboxSnapshot that has failed and will not be retried. Also a reason of a
/// BatchSandbox's `TaskFailed`: the task exited with a code other than 0.
pub(crate) const FAILED: &str = "Failed";
/// A condition of a BatchSandbox or a Pool that has `spec.network`. Other NetworkPolicies select
/// its pods too, so the traffic that those policies allow is allowed as well.
pub(crate) const OTHER_NETWORK_POLICIES: &str = "OtherNetworkPolicies";
/// A condition of a BatchSandbox, and that condition's usual reason. The sandbox has no pods, and
/// its files are kept in a snapshot or on its PVCs.
pub(crate) const PAUSED: &str = "Paused";
/// A condition of a BatchSandbox. The last pause was refused or has failed, and the controller does
/// not repeat a requested pause until you request it again.
pub(crate) const PAUSE_FAILED: &str = "PauseFailed";
/// A condition of a BatchSandbox: a pod has failed, a container was restarted, or no pod can be
/// created. Also a reason of `TaskFailed`, for a task that died because its pod failed.
pub(crate) const POD_FAILED: &str = "PodFailed";
/// A condition of a BatchSandbox that has lost at least one pod with its files. The condition
/// counts the lost pods, and stays after they are replaced.
pub(crate) const POD_REPLACED: &str = "PodReplaced";
/// A condition of a BatchSandbox that lacks pods and cannot expect any soon, because its Pool is
/// missing or full, or because no Pool fits.
pub(crate) const POOL_ALLOCATION_PENDING: &str = "PoolAllocationPending";
/// A condition of a BatchSandbox whose phase is `Pending`, `Pausing` or `Resuming`.
pub(crate) const PROGRESSING: &str = "Progressing";
/// A condition and a Warning event of a BatchSandbox. At least one task's result was over a limit
/// in `spec.results`, and was not stored in full.
pub(crate) const RESULTS_DROPPED: &str = "ResultsDropped";
/// A condition of a BatchSandbox. The controller cannot create a pod from the saved files, or the
/// resumed pod has failed.
pub(crate) const RESUME_FAILED: &str = "ResumeFailed";
/// A condition and a Warning event of a BatchSandbox. The controller cannot lower the resource
/// requests of the idle pods, which keep running as they are.
pub(crate) const SHRINK_FAILED: &str = "ShrinkFailed";
/// A condition of a BatchSandbox. The sandbox is idle, and the controller has lowered the resource
/// requests of its pods until the next activity.
pub(crate) const SHRUNK: &str = "Shrunk";
/// A condition of a BatchSandbox. At least one task has failed, and the reason is that of the
/// failed task with the lowest index.
pub(crate) const TASK_FAILED: &str = "TaskFailed";
/// A condition of a BatchSandbox. Some entries of `spec.shardTaskPatches` apply to no task.
pub(crate) const TASK_PATCHES_IGNORED: &str = "TaskPatchesIgnored";

// Reasons.
/// An event of a BatchSandbox. The sandbox has taken over a pod or a snapshot that an earlier
/// sandbox of the same name left behind.
pub(crate) const ADOPTED: &str = "Adopted";
/// A reason of a BatchSandbox's `AllReady`. Every wanted pod is ready, and any tasks have started.
pub(crate) const ALL_PODS_READY: &str = "AllPodsReady";
/// A reason of a SandboxSnapshot's `Failed`. The BatchSandbox in `spec.sandboxName` does not exist
/// in the snapshot's namespace.
pub(crate) const BATCH_SANDBOX_LOOKUP_FAILED: &str = "BatchSandboxLookupFailed";
/// A reason of a Pool's `Ready`. The Pool has as many idle pods as it should have, and they are
/// ready and up to date.
pub(crate) const BUFFER_READY: &str = "BufferReady";
/// A reason of a SandboxSnapshot's `Failed`. The controller could not create the Job that saves the
/// files, for example because Pod Security admission refuses the Job's pod.
pub(crate) const BUILD_COMMIT_JOB_FAILED: &str = "BuildCommitJobFailed";
/// A reason of a BatchSandbox's `Stalled`, and a Warning event. `onNodeDrain: Move` has no effect,
/// because the sandbox cannot be paused.
pub(crate) const CANNOT_MOVE: &str = "CannotMove";
/// A reason of a SandboxSnapshot's `Reconciling`. A Job is saving the pod's files as images and
/// pushing them to the registry.
pub(crate) const COMMITTING: &str = "Committing";
/// A reason of a SandboxSnapshot's `Failed`. The Job that saves the files could not start, has
/// failed or has timed out.
pub(crate) const COMMIT_JOB_FAILED: &str = "CommitJobFailed";
/// A reason of a BatchSandbox's `AllReady`, and of its `Ready` condition, which is then false. The
/// first container of every pod has exited with code 0 and will not be restarted.
pub(crate) const COMPLETED: &str = "Completed";
/// A reason of a SandboxSnapshot's `Failed`. A container that the snapshot should save is not
/// running, or was restarted after the snapshot was requested.
pub(crate) const CONTAINER_ENDED: &str = "ContainerEnded";
/// A reason of a BatchSandbox's `ResumeFailed`, or of `Stalled` on an object with a `snapshotRef`.
/// The snapshot has the files of a container that is not in the pod template.
pub(crate) const CONTAINER_NOT_FOUND: &str = "ContainerNotFound";
/// A reason of a BatchSandbox's `PodFailed`, `TaskFailed` or `PauseFailed`. A container was
/// restarted while the sandbox was in use, and has lost its files and memory.
pub(crate) const CONTAINER_RESTARTED: &str = "ContainerRestarted";
/// An event of a SandboxSnapshot. The controller has created a Job that saves the pod's files or
/// unfreezes the pod.
pub(crate) const CREATED_JOB: &str = "CreatedJob";
/// A reason of a BatchSandbox's `Progressing`. None of the sandbox's pods is ready yet.
pub(crate) const CREATING: &str = "Creating";
/// A reason of `Reconciling` on a BatchSandbox or a Pool. The controller is writing the
/// NetworkPolicy for `spec.network`, and creates or hands out no pod until that is done.
pub(crate) const CREATING_NETWORK_POLICY: &str = "CreatingNetworkPolicy";
/// A reason of a BatchSandbox's `Reconciling`. The task executor of a ready pod does not answer the
/// controller, or rejects its calls.
pub(crate) const EXECUTOR_UNREACHABLE: &str = "ExecutorUnreachable";
/// An event of a BatchSandbox. The controller has deleted the sandbox with its files, because
/// `spec.expireTime` has passed.
pub(crate) const EXPIRED: &str = "Expired";
/// A Warning event of a SandboxSnapshot that has failed with the reason `BuildCommitJobFailed`. The
/// controller could not create the Job that saves the files.
pub(crate) const FAILED_CREATE_JOB: &str = "FailedCreateJob";
/// A reason of a BatchSandbox's `Paused` or `Shrunk`: `spec.idlePolicy` took effect because there
/// was no activity. Also the event for the deletion of an idle sandbox.
pub(crate) const IDLE: &str = "Idle";
/// An event of the ConfigMap that listed a deleted snapshot's images. The images have been deleted
/// from the registry.
pub(crate) const IMAGES_DELETED: &str = "ImagesDeleted";
/// A Warning event of a deleted SandboxSnapshot, or of the ConfigMap that lists its images. The
/// images could not be deleted from the registry.
pub(crate) const IMAGES_NOT_DELETED: &str = "ImagesNotDeleted";
/// A reason of `OtherNetworkPolicies` on a BatchSandbox or a Pool, and a Warning event. `egress:
/// Internet` has no effect, because another NetworkPolicy limits the pods' egress and
/// `extendOtherPolicies` is not set.
pub(crate) const INTERNET_NOT_OPENED: &str = "InternetNotOpened";
/// A reason of a BatchSandbox's `Stalled`. One of the `sandbox.opensandbox.io/alloc-…` annotations,
/// which list the sandbox's pool pods, is not valid JSON of the expected form.
pub(crate) const INVALID_ALLOCATION: &str = "InvalidAllocation";
/// A reason of a BatchSandbox's `TaskFailed`. A task cannot start, because `spec.taskTemplate` or
/// the task's entry in `spec.shardTaskPatches` is invalid.
pub(crate) const INVALID_TASK: &str = "InvalidTask";
/// A Warning event of a SandboxSnapshot that has failed with the reason `CommitJobFailed`. The Job
/// that saves the files could not start, has failed or has timed out.
pub(crate) const JOB_FAILED: &str = "JobFailed";
/// An event of a SandboxSnapshot. Its images have been pushed to the registry.
pub(crate) const JOB_SUCCEEDED: &str = "JobSucceeded";
/// A reason of a BatchSandbox's `PauseFailed`. The controller has kept the pod, because it could
/// not create a new one when the sandbox is resumed.
pub(crate) const NOT_RESUMABLE: &str = "NotResumable";
/// A reason of a SandboxSnapshot's `Failed`. The containers in the sandbox's template no longer
/// match those of the running pod, so some files would be lost.
pub(crate) const NO_CONTAINERS: &str = "NoContainers";
/// A reason of a BatchSandbox's `PoolAllocationPending`. The sandbox has `poolRef: "*"`, and no
/// Pool in its namespace fits.
pub(crate) const NO_MATCHING_POOL: &str = "NoMatchingPool";
/// A reason of a BatchSandbox's `PauseFailed`. The sandbox has `pauseMode: Volumes` and a pod
/// without a PVC, so a pause would keep none of that pod's files.
pub(crate) const NO_VOLUMES: &str = "NoVolumes";
/// A reason of a BatchSandbox's `PodFailed`, `TaskFailed` or `PauseFailed`. A container ran out of
/// memory and was killed.
pub(crate) const OOM_KILLED: &str = "OOMKilled";
/// A reason of a BatchSandbox's `Progressing` and `Reconciling`. The controller is stopping the
/// tasks, saving the files or deleting the pods for a pause.
pub(crate) const PAUSE_IN_PROGRESS: &str = "PauseInProgress";
/// A reason of a BatchSandbox's `Reconciling`. A pause is requested and has not begun, for example
/// because the previous pause's snapshot is still being deleted.
pub(crate) const PAUSE_REQUESTED: &str = "PauseRequested";
/// A reason of a BatchSandbox's `Stalled` or `Reconciling`, and a Warning event. Finished tasks
/// keep their pods, which fill the Pool or the quota that the remaining tasks need.
pub(crate) const PODS_HELD_BY_FINISHED_TASKS: &str = "PodsHeldByFinishedTasks";
/// A reason of `Reconciling` on a BatchSandbox or a Pool. Fewer pods are ready than wanted, and the
/// message names a pod that is unschedulable, unready or still terminating.
pub(crate) const PODS_NOT_READY: &str = "PodsNotReady";
/// A reason of a BatchSandbox's `Ready`. At least one of the sandbox's pods is ready.
pub(crate) const PODS_READY: &str = "PodsReady";
/// An event of a Pool. The Pool has deleted an idle pod that has the label
/// `pool.opensandbox.io/evict`.
pub(crate) const POD_EVICTED: &str = "PodEvicted";
/// A reason of a BatchSandbox's `PodReplaced`, and a Warning event. A pod in use was deleted or
/// evicted, or a pool pod ended, and the files outside its PVCs are lost.
pub(crate) const POD_LOST: &str = "PodLost";
/// A reason of a BatchSandbox's `PauseFailed`. The pod was lost during a pause, before its files
/// were saved, and the sandbox stays `Failed`.
pub(crate) const POD_NOT_FOUND: &str = "PodNotFound";
/// A reason of a BatchSandbox's `PoolAllocationPending`. The sandbox's Pool has reached `poolMax`,
/// and all its pods are in use.
pub(crate) const POOL_EXHAUSTED: &str = "PoolExhausted";
/// An event of a BatchSandbox. `spec.poolRef` was removed or set to `"*"`, and the sandbox stays
/// with the Pool whose pods it has.
pub(crate) const POOL_KEPT: &str = "PoolKept";
/// The reason of a Pool's `Exhausted`. Sandboxes need more pods than `poolMax` allows.
pub(crate) const POOL_MAX_REACHED: &str = "PoolMaxReached";
/// A reason of a BatchSandbox's `PoolAllocationPending`, and a Warning event. The Pool in
/// `spec.poolRef` does not exist in the sandbox's namespace, or is being deleted.
pub(crate) const POOL_NOT_FOUND: &str = "PoolNotFound";
/// A Warning event of a BatchSandbox. `spec.poolRef` has no effect, because the sandbox already had
/// pods from its own template.
pub(crate) const POOL_REF_IGNORED: &str = "PoolRefIgnored";
/// A reason of a BatchSandbox's `Reconciling`. The pods are ready, and the controller has yet to
/// write their IPs to the annotation `sandbox.opensandbox.io/endpoints`.
pub(crate) const PUBLISHING_ENDPOINTS: &str = "PublishingEndpoints";
/// A reason of a Pool's `Reconciling`. The Pool is deleting, restarting or freeing pods that
/// sandboxes have released.
pub(crate) const RECYCLING: &str = "Recycling";
/// A reason of a SandboxSnapshot's `Failed`. The controller was started without
/// `--snapshot-registry`, so it cannot take snapshots.
pub(crate) const REGISTRY_NOT_CONFIGURED: &str = "RegistryNotConfigured";
/// A reason of a BatchSandbox's `Reconciling`. The sandbox is active again, but a pod keeps its
/// lowered resource requests until its node has room.
pub(crate) const RESIZE_PENDING: &str = "ResizePending";
/// A reason of a BatchSandbox's `Progressing`. The sandbox is being resumed, and no new pod is
/// ready yet.
pub(crate) const RESUME_IN_PROGRESS: &str = "ResumeInProgress";
/// A reason of `Reconciling` on a BatchSandbox or a Pool. The controller is removing pods that are
/// no longer needed.
pub(crate) const SCALING_IN: &str = "ScalingIn";
/// A reason of a BatchSandbox's `PauseFailed`: the pod's files could not be saved. Also a reason of
/// `Stalled` on a BatchSandbox or a Pool whose `snapshotRef` names a failed snapshot.
pub(crate) const SNAPSHOT_FAILED: &str = "SnapshotFailed";
/// A Warning event of a SandboxSnapshot that is being deleted. The deletion waits, because a paused
/// sandbox or a `snapshotRef` still needs the snapshot.
pub(crate) const SNAPSHOT_IN_USE: &str = "SnapshotInUse";
/// A reason of a BatchSandbox's `ResumeFailed`. The SandboxSnapshot of the pause, which names the
/// saved images, no longer exists.
pub(crate) const SNAPSHOT_NOT_FOUND: &str = "SnapshotNotFound";
/// A reason of a BatchSandbox's `ResumeFailed`. The SandboxSnapshot of the pause exists, but its
/// phase is not `Succeed`.
pub(crate) const SNAPSHOT_NOT_READY: &str = "SnapshotNotReady";
/// The reason of a SandboxSnapshot's `Ready`. The snapshot's images are in the registry.
pub(crate) const SNAPSHOT_READY: &str = "SnapshotReady";
/// A reason of a SandboxSnapshot's `Failed`. The sandbox has no running pod, or no longer has the
/// pod that the snapshot was saving.
pub(crate) const SOURCE_POD_NOT_FOUND: &str = "SourcePodNotFound";
/// A reason of a SandboxSnapshot's `Reconciling`. The controller is about to create the Job that
/// saves the files, or to reuse the images of a paused sandbox.
pub(crate) const STARTING: &str = "Starting";
/// An event of a BatchSandbox or a Pool. The controller has created a pod.
pub(crate) const SUCCESSFUL_CREATE: &str = "SuccessfulCreate";
/// An event of a BatchSandbox or a Pool: the controller has deleted a pod, and the message says
/// why. It is a Warning if a Pool deleted a released pod because it could not restart the pod's
/// containers.
pub(crate) const SUCCESSFUL_DELETE: &str = "SuccessfulDelete";
/// The reason of a BatchSandbox's `TaskPatchesIgnored`, and a Warning event.
/// `spec.shardTaskPatches` has more entries than `spec.replicas`, or there is no
/// `spec.taskTemplate`.
pub(crate) const SURPLUS_TASK_PATCHES: &str = "SurplusTaskPatches";
/// A reason of a BatchSandbox's `AllReady`. Every task has ended, and its pod has been released.
pub(crate) const TASKS_FINISHED: &str = "TasksFinished";
/// A reason of a BatchSandbox's `Reconciling`. The pods are ready, and some tasks have not started
/// yet.
pub(crate) const TASKS_PENDING: &str = "TasksPending";
/// A reason of a BatchSandbox's `TaskFailed`. The task executor has not listed a started task for
/// 20 seconds, so the task counts as failed.
pub(crate) const TASK_LOST: &str = "TaskLost";
/// A reason of a SandboxSnapshot's `Reconciling`. Saving the files has failed, and a second Job is
/// making sure that the pod is no longer frozen.
pub(crate) const THAWING: &str = "Thawing";
/// A Warning event of a SandboxSnapshot. The Job that unfreezes the pod has failed, so the pod may
/// still be frozen, and the controller keeps trying.
pub(crate) const THAW_FAILED: &str = "ThawFailed";
/// A reason of a BatchSandbox's `PauseFailed`. A pause that takes a snapshot needs `replicas: 1`.
pub(crate) const UNSUPPORTED_REPLICAS: &str = "UnsupportedReplicas";
/// A reason of a BatchSandbox's `PauseFailed` or a SandboxSnapshot's `Failed`. The pod's files
/// cannot be saved, because it runs without containerd, under gVisor, or with `hostUsers: false`.
pub(crate) const UNSUPPORTED_RUNTIME: &str = "UnsupportedRuntime";
/// A reason of `Failed` on the SandboxSnapshot of a pause. A container can write to a generic
/// ephemeral volume, which cannot be saved and would be deleted with the pod.
pub(crate) const UNSUPPORTED_VOLUME: &str = "UnsupportedVolume";
/// A reason of a Pool's `Reconciling`. The only ready idle pod has an old template, and `poolMax`
/// leaves no room to try the new template first.
pub(crate) const UPDATE_NEEDS_ROOM: &str = "UpdateNeedsRoom";
/// A reason of a Pool's `Reconciling`. The Pool is replacing idle pods that have an old template or
/// an old key for the task executor.
pub(crate) const UPDATING: &str = "Updating";
/// A reason of a BatchSandbox's `ResumeFailed`, or of `Stalled` on an object with a `snapshotRef`.
/// The snapshot has the files of an `emptyDir` volume that is not in the pod template.
pub(crate) const VOLUME_NOT_FOUND: &str = "VolumeNotFound";
/// A Warning event of a SandboxSnapshot or a paused BatchSandbox. An `emptyDir` volume in memory is
/// not saved, and will be empty in a pod that starts from the snapshot.
pub(crate) const VOLUME_NOT_SAVED: &str = "VolumeNotSaved";
/// A reason of a SandboxSnapshot's `Reconciling`. Another snapshot is using the pod, or the
/// controller does not know yet which pods the sandbox has.
pub(crate) const WAITING_FOR_POD: &str = "WaitingForPod";
/// A reason of a BatchSandbox's `Reconciling`. The sandbox is waiting for ready pods from a Pool
/// that is not full.
pub(crate) const WAITING_FOR_POOL: &str = "WaitingForPool";
/// A reason of `Reconciling` on a BatchSandbox or a Pool. The SandboxSnapshot in `spec.snapshotRef`
/// does not exist in the namespace, or is not ready yet.
pub(crate) const WAITING_FOR_SNAPSHOT: &str = "WaitingForSnapshot";
