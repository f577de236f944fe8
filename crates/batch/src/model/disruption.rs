//! Finds out whether something outside a pod has ended it: an eviction, a preemption, a lost node or a deletion.
//!
//! The exit code does not show that. Many programs exit with 0 on SIGTERM, and Kubernetes then counts the pod
//! as a success.

use std::{collections::HashSet, sync::Arc};

use drover_core::{
    conditions::{self, Cause, Condition},
    meta::MetaExt,
    pod::{DISRUPTION_TARGET, Phase, PodView},
};
use drover_runtime::Cache;
use parking_lot::Mutex;

use super::time::after;
use crate::reasons::{self, is_disruption};

/// A pod that ended this long before its deletion was not ended by the deletion. The margin allows for the
/// node's clock, and for the API server, which moves `deletionTimestamp` to the time of the kubelet's final delete.
const MARGIN_SECONDS: i64 = 60;

fn disruption_target(pod: &PodView) -> Option<&Condition> {
    conditions::find_true(&pod.status.conditions, DISRUPTION_TARGET)
}

/// What has disrupted `pod`, if anything. `was_seen_to_end` says whether the pod is known to have ended by itself.
pub(crate) fn of(pod: &PodView, was_seen_to_end: bool, is_suspended: bool) -> Option<Cause> {
    if is_rejected_by_its_node(pod) {
        return Some(Cause::new(
            reasons::REJECTED_BY_KUBELET,
            format!("{}: {}", pod.status.reason, pod.status.message),
        ));
    }
    let target = disruption_target(pod);
    let is_disrupted = match target {
        // The kubelet and the pod garbage collector set the condition only on a pod that they end themselves.
        Some(target)
            if [reasons::TERMINATION_BY_KUBELET, reasons::DELETION_BY_POD_GC]
                .contains(&&*target.reason) =>
        {
            true
        }
        // The Eviction API also sets the condition on a pod that has already ended.
        _ if was_seen_to_end => false,
        _ if pod.is_terminating() => !ended_before_its_deletion(pod),
        // The condition is set before the pod is deleted, and the deletion may never happen.
        target => target.is_some() && pod.status.phase == Phase::Failed,
    };
    is_disrupted.then(|| match target {
        Some(target) if is_disruption(&target.reason) => {
            Cause::new(&target.reason, &target.message)
        }
        Some(target) => Cause::new(
            reasons::DISRUPTED,
            format!("{}: {}", target.reason, target.message),
        ),
        None if is_suspended => Cause::new(
            reasons::SUSPENDED,
            "the pod was deleted because its Job was suspended",
        ),
        None => Cause::new(
            reasons::POD_DELETED,
            "the pod was deleted before it was seen to end",
        ),
    })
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
    // A deletion increments the generation. If the status has an older generation, the kubelet reported the
    // end before it knew of the deletion.
    let is_reported_earlier = pod.status.observed_generation.zip(pod.metadata.generation);
    let is_reported_earlier =
        is_reported_earlier.is_some_and(|(seen, current)| 0 < seen && seen < current);
    let is_long_before = || {
        let exits = pod
            .status
            .container_statuses
            .iter()
            .filter_map(|status| status.state.terminated.as_ref());
        let end = exits.filter_map(|exit| exit.finished_at.as_ref()).max()?;
        let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
        let deletion = after(
            pod.metadata.deletion_timestamp.as_ref()?.0,
            grace.checked_neg()?,
        )?;
        let targeted_at =
            disruption_target(pod).and_then(|target| target.last_transition_time.as_ref());
        Some(
            after(end.0, MARGIN_SECONDS)?
                < targeted_at.map_or(deletion, |time| time.0.min(deletion)),
        )
    };
    // The control plane sets the phase of a lost node's pod to Failed, and leaves its container statuses unchanged.
    let has_exited = pod
        .status
        .container_statuses
        .iter()
        .any(|status| status.state.terminated.is_some())
        && pod
            .status
            .container_statuses
            .iter()
            .all(|status| !status.state.is_running());
    pod.is_finished() && has_exited && (is_reported_earlier || is_long_before() == Some(true))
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

    /// The members among those `pods` that are terminating or about to be. Other pods never look disrupted.
    pub(crate) fn among(&self, pods: &[Arc<PodView>]) -> HashSet<String> {
        let uids = self.0.lock();
        pods.iter()
            .filter(|pod| pod.is_terminating() || disruption_target(pod).is_some())
            .filter_map(|pod| uids.get(pod.uid_str()).cloned())
            .collect()
    }
}
