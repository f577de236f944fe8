//! The reasons of conditions and events. `docs/reference/reasons.md` is generated from their doc comments.

// The `Ready` condition of a CNClaim.
/// The reason of a CNClaim's `Ready` condition when the claim holds a ready pod that is not outdated.
pub(crate) const BOUND: &str = "Bound";
/// The reason of a CNClaim's `Ready` condition when its pod is ready, but comes from an older template or has the
/// label `matrixorigin.io/outdated`. The condition is still true.
pub(crate) const OUTDATED: &str = "Outdated";
/// The reason of a CNClaim's `Ready` condition while the controller is binding a pod that it has found for the
/// claim.
pub(crate) const BINDING: &str = "Binding";
/// The reason of a CNClaim's `Ready` condition when the API server refuses the update that binds a pod, for example
/// because of an admission policy. The controller retries.
pub(crate) const BIND_REFUSED: &str = "BindRefused";
/// The reason of a CNClaim's `Ready` condition while no ready, idle pod matches the claim, for example because new
/// pods are still starting.
pub(crate) const NO_IDLE_POD: &str = "NoIdlePod";
/// The reason of a CNClaim's `Ready` condition when its namespace has no pool with the requested name. A CNPool
/// without `podTemplate` does not count as a pool.
pub(crate) const UNKNOWN_POOL: &str = "UnknownPool";
/// The reason of a CNClaim's `Ready` condition when the pool's pods lack the pool name label or a valid phase
/// label, or when the claim's `selector` excludes the pods of its CNPool.
pub(crate) const POOL_MISLABELLED: &str = "PoolMislabelled";
/// The reason of a CNClaim's `Ready` condition while the claim waits because its CNPool has reached `maxPods`.
pub(crate) const POOL_EXHAUSTED: &str = "PoolExhausted";
/// A condition type of a CNPool, and a reason of the `Ready` condition of a CNPool or a waiting CNClaim. The pool's
/// pods cannot be created or do not start, and the message gives the error.
pub(crate) const PODS_CANNOT_START: &str = "PodsCannotStart";
/// The reason of a CNClaim's `Ready` condition when another claim holds the pod in `spec.podName`.
pub(crate) const POD_CLAIMED: &str = "PodClaimed";
/// The reason of a CNClaim's `Ready` condition when the pod in `spec.podName` is not ready, is not idle, or is
/// being replaced.
pub(crate) const POD_UNAVAILABLE: &str = "PodUnavailable";
/// The reason of a CNClaim's `Ready` condition when the claim holds a pod that is not ready. The claim keeps the
/// pod.
pub(crate) const POD_NOT_READY: &str = "PodNotReady";
/// The reason of a CNClaim's `Ready` condition when the pod in `spec.podName` was deleted, was relabelled or cannot
/// be found. The claim becomes `Lost`, unless it still holds the pod from which it is migrating.
pub(crate) const POD_GONE: &str = "PodGone";
/// The reason of a CNClaim's `Ready` condition when its pod has failed, has finished or has a container that will
/// not restart. It is also a Warning event on an idle pod that the controller deletes for the same cause.
pub(crate) const POD_ENDED: &str = "PodEnded";
/// The reason of a CNClaim's `Ready` condition when the claim is being deleted and has released its pod, but a
/// finalizer still keeps the claim.
pub(crate) const RELEASED: &str = "Released";
/// The reason of a CNClaim's `Ready` condition when the claim is `Lost` because its `expireTime` has passed.
pub(crate) const EXPIRED: &str = "Expired";
/// The reason of a CNClaim's `Ready` condition when the claim is `Lost` because its Lease was not renewed within
/// `leaseDurationSeconds`.
pub(crate) const LEASE_EXPIRED: &str = "LeaseExpired";
/// The reason of a CNClaim's `Ready` condition when the claim is `Lost` because it got no pod within
/// `waitTimeoutSeconds`.
pub(crate) const WAIT_TIMED_OUT: &str = "WaitTimedOut";

// The `Migrating` condition of a CNClaim.
/// A condition type of a CNClaim. The claim is moving from one pod to another.
pub(crate) const MIGRATING: &str = "Migrating";
/// The reason of a CNClaim's `Migrating` condition while its node is being drained and the claim needs a pod on
/// another node. It is also an event on the claim when the claim moves.
pub(crate) const NODE_DRAIN: &str = "NodeDrain";
/// The reason of a CNClaim's `Migrating` condition while the claim still holds the old pod, which `spec.sourcePod`
/// names.
pub(crate) const SOURCE_HELD: &str = "SourceHeld";
/// The reason of a CNClaim's `Migrating` condition when the claim has released the old pod, and that pod is
/// finishing its work.
pub(crate) const SOURCE_DRAINING: &str = "SourceDraining";

// The `Restarted` condition of a CNClaim.
/// A condition type of a CNClaim. A container has restarted since the claim bound its pod.
pub(crate) const RESTARTED: &str = "Restarted";
/// The reason of a CNClaim's `Restarted` condition. A container has restarted since the claim bound the pod, and
/// may have lost its state.
pub(crate) const CONTAINER_RESTARTED: &str = "ContainerRestarted";

// The conditions of a CNPool.
/// The reason of a CNPool's `Ready` condition when the pool has all the ready, idle pods that it wants, or as many
/// as `maxPods` allows.
pub(crate) const SPARES_READY: &str = "SparesReady";
/// The reason of a CNPool's `Ready` condition while the pool has fewer ready, idle pods than it wants, and no pod
/// reports an error.
pub(crate) const PODS_STARTING: &str = "PodsStarting";
/// The reason of a CNPool's `Ready` condition while the pool tests a new template with one pod. The pool uses the
/// previous template until that pod has been ready for `minReadySeconds`.
pub(crate) const TRYING_TEMPLATE: &str = "TryingTemplate";
/// The reason of a CNPool's `Ready` condition while the pool replaces idle pods, because of a new template or a
/// node drain.
pub(crate) const UPDATING: &str = "Updating";
/// A condition type of a CNPool. It is true while claims are waiting and need more pods than `maxPods` allows.
pub(crate) const EXHAUSTED: &str = "Exhausted";
/// The reason of a CNPool's `Exhausted` condition. The message compares the number of pods that claims need with
/// `maxPods`.
pub(crate) const MAX_PODS_REACHED: &str = "MaxPodsReached";

// The `Ready` condition of a CNClaimSet.
/// The reason of a CNClaimSet's `Ready` condition when all its claims hold ready pods that are not outdated.
pub(crate) const CLAIMS_BOUND: &str = "ClaimsBound";
/// The reason of a CNClaimSet's `Ready` condition while fewer than `replicas` claims hold a pod.
pub(crate) const CLAIMS_PENDING: &str = "ClaimsPending";
/// The reason of a CNClaimSet's `Ready` condition when all its claims hold pods, but a claim is not ready. The
/// message names that claim.
pub(crate) const CLAIMS_NOT_READY: &str = "ClaimsNotReady";
/// The reason of a CNClaimSet's `Ready` condition while the set waits to delete a claim that is migrating to
/// another pod.
pub(crate) const AWAITING_MIGRATION: &str = "AwaitingMigration";
/// The reason of a CNClaimSet's `Ready` condition while the set replaces claims that hold outdated pods.
pub(crate) const ROLLING_OUT: &str = "RollingOut";
/// A condition type of a CNClaimSet, which is true while `spec.paused` is true. It is also the reason of the set's
/// `Ready` condition when the pause keeps outdated claims from being replaced.
pub(crate) const PAUSED: &str = "Paused";
/// The reason of a CNClaimSet's `Ready` condition while the set deletes the claims that it has beyond `replicas`.
pub(crate) const SCALING_IN: &str = "ScalingIn";

/// An event on a CNPool when it deletes one of its pods. The message says why.
pub(crate) const SUCCESSFUL_DELETE: &str = "SuccessfulDelete";

// Events on a pod.
/// A Warning event on a ready pod that stays in the pool phase `Unknown`, so that no claim can bind it. The
/// selector of the pod's ReplicaSet excludes the phase `Idle`.
pub(crate) const NOT_OFFERED: &str = "NotOffered";
/// A Warning event on a released pod whose annotation `matrixorigin.io/score` cannot be read. The pod counts as
/// busy until `--drain-timeout`.
pub(crate) const INVALID_SCORE: &str = "InvalidScore";
/// An event on a released pod that the controller deleted because the pod still reported work at `--drain-timeout`.
pub(crate) const DRAIN_TIMED_OUT: &str = "DrainTimedOut";
/// A Warning event on a released pod that belongs to a Job. The controller leaves the pod `Draining`, because the
/// Job would count a deletion as a failure.
pub(crate) const JOB_POD_KEPT: &str = "JobPodKept";
