//! Whether something outside a pod ended it: an eviction, a preemption, a lost node or a deletion.
//!
//! The exit code does not tell. Many programs answer SIGTERM by exiting with 0, and Kubernetes then counts
//! the pod as a success.

use std::{collections::HashSet, sync::Arc};

use drover_core::{
    conditions::{self, Cause, Condition},
    meta::MetaExt,
    pod::{DISRUPTION_TARGET, Phase, PodView},
};
use parking_lot::Mutex;

use crate::{observe::after, pod::JobPod};

pub(crate) const SUSPENDED: &str = "Suspended";
const POD_DELETED: &str = "PodDeleted";
const BY_KUBELET: &str = "TerminationByKubelet";
pub(crate) const REJECTED: &str = "RejectedByKubelet";
const BY_POD_GC: &str = "DeletionByPodGC";
/// Stands for a reason of the condition that is not in [`REASONS`].
const OTHER: &str = "Disrupted";
/// The reason is all that marks a disrupted attempt in the status: Radix's CRD would drop a new field.
const REASONS: [&str; 9] = [
    "EvictionByEvictionAPI",
    "PreemptionByScheduler",
    "DeletionByTaintManager",
    BY_POD_GC,
    BY_KUBELET,
    REJECTED,
    OTHER,
    POD_DELETED,
    SUSPENDED,
];
/// A pod that ended this long before its deletion did not end because of it. The margin allows for the
/// node's clock, and for the API server, which moves `deletionTimestamp` to the kubelet's own, last deletion.
const MARGIN_SECONDS: i64 = 60;

/// Whether an attempt or a job with this `reason` was disrupted.
pub(crate) fn is_disruption(reason: &str) -> bool {
    REASONS.contains(&reason)
}

fn target(pod: &PodView) -> Option<&Condition> {
    conditions::find_true(&pod.status.conditions, DISRUPTION_TARGET)
}

/// What has disrupted `pod`, if anything. `was_seen_to_end` says whether it is known to have ended by itself.
pub(crate) fn of(pod: &PodView, was_seen_to_end: bool, is_suspended: bool) -> Option<Cause> {
    if is_rejected_by_its_node(pod) {
        return Some(Cause::new(
            REJECTED,
            format!("{}: {}", pod.status.reason, pod.status.message),
        ));
    }
    let target = target(pod);
    let is_disrupted = match target {
        // These two set the condition only on a pod that has not ended, and end the pod themselves.
        Some(target) if [BY_KUBELET, BY_POD_GC].contains(&&*target.reason) => true,
        // The Eviction API sets the condition on a pod that has ended, too.
        _ if was_seen_to_end => false,
        _ if pod.is_terminating() => !ended_before_its_deletion(pod),
        // The condition comes before the deletion, which may never follow.
        target => target.is_some() && pod.status.phase == Phase::Failed,
    };
    is_disrupted.then(|| match target {
        Some(target) if is_disruption(&target.reason) => {
            Cause::new(&target.reason, &target.message)
        }
        Some(target) => Cause::new(OTHER, format!("{}: {}", target.reason, target.message)),
        None if is_suspended => Cause::new(
            SUSPENDED,
            "the pod was deleted because its Job was suspended",
        ),
        None => Cause::new(POD_DELETED, "the pod was deleted before it was seen to end"),
    })
}

/// Whether the kubelet has refused to start `pod` because the node is under pressure, full or shutting down.
/// It sets no condition then. Its other refusals, such as of a forbidden sysctl, are the pod's own fault.
fn is_rejected_by_its_node(pod: &PodView) -> bool {
    let (reason, message) = (&*pod.status.reason, &pod.status.message);
    pod.status.phase == Phase::Failed
        && message.starts_with("Pod was rejected")
        && (["Evicted", "NodeShutdown"].contains(&reason) || reason.starts_with("OutOf"))
}

/// Whether the pod itself proves that. If it is in doubt, the answer is no.
fn ended_before_its_deletion(pod: &PodView) -> bool {
    // A deletion raises the generation, so the kubelet reported this end before it knew of one.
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
        let announcement = target(pod).and_then(|target| target.last_transition_time.as_ref());
        Some(
            after(end.0, MARGIN_SECONDS)?
                < announcement.map_or(deletion, |time| time.0.min(deletion)),
        )
    };
    // The control plane fails the pod of a lost node, and leaves the rest of its status as it was.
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

/// The UIDs of the pods that the watch has shown as ended and not disrupted. A pass can miss that version
/// of a pod that is deleted a moment later, as clean-up tools do.
#[derive(Clone, Default)]
pub(crate) struct CleanEnds(Arc<Mutex<HashSet<String>>>);

impl CleanEnds {
    pub(crate) fn note(&self, old: Option<&JobPod>, new: Option<&JobPod>) {
        let mut uids = self.0.lock();
        if let Some(gone) = old.filter(|old| new.is_none_or(|new| new.uid_str() != old.uid_str())) {
            uids.remove(gone.uid_str());
        }
        let ended =
            new.filter(|pod| pod.is_finished() && !pod.is_terminating() && target(pod).is_none());
        uids.extend(ended.map(|pod| pod.uid_str().to_owned()));
    }

    /// Those among `pods` that are being deleted, or are about to be. For the others it makes no difference.
    pub(crate) fn among(&self, pods: &[Arc<JobPod>]) -> HashSet<String> {
        let uids = self.0.lock();
        let deleted = pods
            .iter()
            .filter(|pod| pod.is_terminating() || target(pod).is_some());
        deleted
            .filter_map(|pod| uids.get(pod.uid_str()).cloned())
            .collect()
    }
}
