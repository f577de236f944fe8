//! Detects a disruption: the end of a pod by an eviction, a preemption, a lost node or a deletion.
//!
//! The exit code does not show a disruption. Many programs exit with 0 on SIGTERM, and Kubernetes then counts the pod
//! as a success.

use std::{collections::HashSet, sync::Arc};

use drover_core::{
    conditions::{self, Cause, Condition},
    meta::MetaExt,
    pod::{DISRUPTION_TARGET, Phase, PodView},
};
use drover_runtime::Cache;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::time::add_seconds;
use crate::reasons::{self, DELETION_BY_POD_GC, TERMINATION_BY_KUBELET, is_disruption};

/// A pod that ended this long before its deletion was not ended by the deletion. The margin allows for the
/// node's clock, and for the API server, which moves `deletionTimestamp` to the time of the kubelet's final delete.
const MARGIN_SECONDS: i64 = 60;

fn disruption_target(pod: &PodView) -> Option<&Condition> {
    conditions::find_true(&pod.status.conditions, DISRUPTION_TARGET)
}

/// What has disrupted `pod`, if anything. `was_seen_to_end` says whether the pod is known to have ended by
/// itself, and `is_suspended` says whether its Job is suspended.
pub(crate) fn of(pod: &PodView, was_seen_to_end: bool, is_suspended: bool) -> Option<Cause> {
    if is_rejected_by_its_node(pod) {
        let message = format!("{}: {}", pod.status.reason, pod.status.message);
        return Some(Cause::new(reasons::REJECTED_BY_KUBELET, message));
    }
    let condition = disruption_target(pod);
    let is_disrupted = match condition.map(|condition| &*condition.reason) {
        // The kubelet and the pod garbage collector set the condition only on a pod that they end themselves.
        Some(TERMINATION_BY_KUBELET | DELETION_BY_POD_GC) => true,
        // The Eviction API also sets the condition on a pod that has already ended.
        _ if was_seen_to_end => false,
        _ if pod.is_terminating() => !ended_before_its_deletion(pod),
        // The condition is set before the pod is deleted, and the deletion may never happen.
        _ => condition.is_some() && pod.status.phase == Phase::Failed,
    };
    match condition {
        _ if !is_disrupted => None,
        Some(known) if is_disruption(&known.reason) => {
            Some(Cause::new(&known.reason, &known.message))
        }
        Some(unknown) => {
            let message = format!("{}: {}", unknown.reason, unknown.message);
            Some(Cause::new(reasons::DISRUPTED, message))
        }
        None if is_suspended => {
            let message = "the pod was deleted because its Job was suspended";
            Some(Cause::new(reasons::SUSPENDED, message))
        }
        None => {
            let message = "the pod was deleted before it was seen to end";
            Some(Cause::new(reasons::POD_DELETED, message))
        }
    }
}

/// Whether the kubelet has refused to start `pod` because the node is under pressure, full or shutting down.
/// The kubelet sets no condition in that case. Its other refusals, such as for a forbidden sysctl, are the pod's fault.
fn is_rejected_by_its_node(pod: &PodView) -> bool {
    let (reason, message) = (&*pod.status.reason, &pod.status.message);
    pod.status.phase == Phase::Failed
        && message.starts_with("Pod was rejected")
        && ([reasons::EVICTED, "NodeShutdown"].contains(&reason) || reason.starts_with("OutOf"))
}

/// Whether the pod's own fields prove that it ended before it was deleted. In case of doubt, the answer is no.
fn ended_before_its_deletion(pod: &PodView) -> bool {
    let states = || {
        pod.status
            .container_statuses
            .iter()
            .map(|status| &status.state)
    };
    // The control plane sets the phase of a lost node's pod to Failed, and leaves its container statuses unchanged.
    let has_exited = states().any(|state| state.terminated.is_some())
        && states().all(|state| !state.is_running());
    // A deletion increments the generation. If the status has an older generation, the kubelet reported the
    // end before it knew of the deletion.
    let reported = pod.status.observed_generation.unwrap_or(0);
    let is_reported_earlier = reported > 0 && Some(reported) < pod.metadata.generation;
    let exit_times = states().filter_map(|state| state.terminated.as_ref()?.finished_at.as_ref());
    let latest_end = exit_times
        .max()
        .and_then(|end| add_seconds(end, MARGIN_SECONDS));
    let is_long_before = latest_end.is_some() && latest_end < deletion_request_time(pod);
    pod.is_finished() && has_exited && (is_reported_earlier || is_long_before)
}

/// When the deletion of `pod` was requested, or when the pod became a `DisruptionTarget` if that was earlier.
fn deletion_request_time(pod: &PodView) -> Option<Timestamp> {
    let grace_period = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
    let grace_period_end = pod.metadata.deletion_timestamp.as_ref()?;
    let requested = add_seconds(grace_period_end, grace_period.checked_neg()?)?;
    let targeted =
        disruption_target(pod).and_then(|condition| condition.last_transition_time.as_ref());
    Some(targeted.map_or(requested, |time| time.0.min(requested)))
}

/// The UIDs of the pods that the watch has shown as finished and not disrupted. A reconcile can miss that
/// version of a pod if the pod is deleted a moment later, as clean-up tools do.
#[derive(Clone, Default)]
pub(crate) struct UndisruptedPods(Arc<Mutex<HashSet<String>>>);

impl UndisruptedPods {
    /// Returns a set that follows the changes of `pods`.
    pub(crate) fn track(pods: &Cache<PodView>) -> Self {
        let set = Self::default();
        let uids = set.0.clone();
        pods.on_change(move |old, new| {
            let mut uids = uids.lock();
            if let Some(old) = old
                && new.is_none_or(|new| new.uid_str() != old.uid_str())
            {
                uids.remove(old.uid_str());
            }
            if let Some(pod) = new
                && pod.is_finished()
                && !pod.is_terminating()
                && disruption_target(pod).is_none()
            {
                uids.insert(pod.uid_str().to_owned());
            }
        });
        set
    }

    /// The UIDs of those `pods` that are in the set, and are terminating or about to be. The other pods are
    /// left out because they cannot be mistaken for disrupted pods.
    pub(crate) fn among(&self, pods: &[Arc<PodView>]) -> HashSet<String> {
        let uids = self.0.lock();
        pods.iter()
            .filter(|pod| pod.is_terminating() || disruption_target(pod).is_some())
            .filter_map(|pod| uids.get(pod.uid_str()).cloned())
            .collect()
    }
}
