//! The reasons of conditions and events. `docs/claimset.md` describes them.

// The `Ready` condition of a CNClaim.
pub(crate) const BOUND: &str = "Bound";
pub(crate) const OUTDATED: &str = "Outdated";
pub(crate) const BINDING: &str = "Binding";
pub(crate) const BIND_REFUSED: &str = "BindRefused";
pub(crate) const NO_IDLE_POD: &str = "NoIdlePod";
pub(crate) const UNKNOWN_POOL: &str = "UnknownPool";
pub(crate) const POOL_MISLABELLED: &str = "PoolMislabelled";
pub(crate) const POOL_EXHAUSTED: &str = "PoolExhausted";
/// This is also a condition of a CNPool.
pub(crate) const PODS_CANNOT_START: &str = "PodsCannotStart";
pub(crate) const POD_CLAIMED: &str = "PodClaimed";
pub(crate) const POD_UNAVAILABLE: &str = "PodUnavailable";
pub(crate) const POD_NOT_READY: &str = "PodNotReady";
pub(crate) const POD_GONE: &str = "PodGone";
/// This is also the reason of the event for the deletion of an idle pod that has ended.
pub(crate) const POD_ENDED: &str = "PodEnded";
pub(crate) const RELEASED: &str = "Released";
pub(crate) const EXPIRED: &str = "Expired";
pub(crate) const LEASE_EXPIRED: &str = "LeaseExpired";
pub(crate) const WAIT_TIMED_OUT: &str = "WaitTimedOut";

// The `Migrating` condition of a CNClaim.
pub(crate) const NODE_DRAIN: &str = "NodeDrain";
pub(crate) const SOURCE_HELD: &str = "SourceHeld";
pub(crate) const SOURCE_DRAINING: &str = "SourceDraining";

// The `Restarted` condition of a CNClaim.
pub(crate) const CONTAINER_RESTARTED: &str = "ContainerRestarted";

// The conditions of a CNPool.
pub(crate) const SPARES_READY: &str = "SparesReady";
pub(crate) const PODS_STARTING: &str = "PodsStarting";
pub(crate) const TRYING_TEMPLATE: &str = "TryingTemplate";
pub(crate) const UPDATING: &str = "Updating";
pub(crate) const EXHAUSTED: &str = "Exhausted";
pub(crate) const MAX_PODS_REACHED: &str = "MaxPodsReached";

// The `Ready` condition of a CNClaimSet.
pub(crate) const CLAIMS_BOUND: &str = "ClaimsBound";
pub(crate) const CLAIMS_PENDING: &str = "ClaimsPending";
pub(crate) const CLAIMS_NOT_READY: &str = "ClaimsNotReady";
pub(crate) const AWAITING_MIGRATION: &str = "AwaitingMigration";
pub(crate) const ROLLING_OUT: &str = "RollingOut";
/// This is also a condition.
pub(crate) const PAUSED: &str = "Paused";
pub(crate) const SCALING_IN: &str = "ScalingIn";

// Events on a pod.
pub(crate) const NOT_OFFERED: &str = "NotOffered";
pub(crate) const INVALID_SCORE: &str = "InvalidScore";
pub(crate) const DRAIN_TIMED_OUT: &str = "DrainTimedOut";
pub(crate) const JOB_POD_KEPT: &str = "JobPodKept";
