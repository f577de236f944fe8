//! Decides the next step for a pool pod that no CNClaim holds.
//!
//! A pod that its claim has released first drains, which means that it finishes its work. It is then
//! reused or deleted.

use drover_api::claimset::{Workload, keys};
use drover_core::meta::MetaExt;
use jiff::{SignedDuration, Timestamp};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::observe::Observed;
use crate::{
    compat,
    model::{PoolPod, phase, pod_patch::Rejoin},
};

/// The minimum age at which a pod that is permanently down is deleted. The delay prevents a tight loop
/// if the replacements fail too.
const REPLACEMENT_DELAY: SignedDuration = SignedDuration::from_secs(30);

pub(super) enum Decision<'a> {
    Nothing,
    /// Label the pod as idle, and return it to its controller if it has left that.
    MakeIdle(Option<Rejoin<'a>>),
    /// The pod is ready, but its ReplicaSet does not select idle pods. The ReplicaSet would replace
    /// every pod that is labelled as idle, without end.
    WarnSelectorExcludesIdle,
    /// Release the pod, because its claim is gone without having released it.
    ReleaseAbandoned {
        claim: &'a str,
        uid: &'a str,
        now: Timestamp,
    },
    /// Release the pod, because somebody has changed the labels that tie it to its claim.
    ReleaseRelabelled(Timestamp),
    /// The time of the release cannot be parsed, so the drain starts again at this time.
    RestartDrain(Timestamp),
    WaitUntil(Timestamp),
    /// The pod's report of its remaining work cannot be parsed, so the pod counts as busy until this time.
    WaitWithInvalidScore(Timestamp),
    Delete,
    /// Delete a pod that can never be ready, so that its controller replaces it.
    DeletePermanentlyDown,
    /// Delete a pod that still reports work at the drain's timeout.
    DeleteBusy,
    /// The drain has ended, but a Job would count the pod's deletion as a failure.
    KeepJobPod,
}

pub(super) fn decide(observed: &Observed, now: Timestamp) -> Decision<'_> {
    let pod = &*observed.pod;
    if compat::is_database_pod(pod) || pod.is_terminating() {
        return Decision::Nothing;
    }
    match (pod.phase(), pod.claim_name(), pod.claim_uid()) {
        (phase::TERMINATING, ..) => Decision::Delete,
        (_, Some(claim), Some(uid)) if observed.labelled_claim_uid.as_deref() != Some(uid) => {
            Decision::ReleaseAbandoned { claim, uid, now }
        }
        (_, Some(_), Some(_)) => Decision::Nothing,
        (_, None, Some(_)) => Decision::ReleaseRelabelled(now),
        (phase::DRAINING, ..) => drain(observed, now),
        // A pod that has left its controller is drained whatever its phase label says.
        _ if pod.binding_record.is_some() && pod.leaves_its_controller() => drain(observed, now),
        (phase::UNKNOWN, ..) if pod.view.is_serving() => decide_newly_ready(observed),
        _ if pod.is_idle_or_starting() && needs_replacement(pod) => replace(pod, now),
        _ => Decision::Nothing,
    }
}

fn decide_newly_ready(observed: &Observed) -> Decision<'_> {
    let Some(replica_set) = &observed.replica_set else {
        if observed.pod.expects_replica_set() {
            return Decision::Nothing;
        }
        return Decision::MakeIdle(None);
    };
    let mut labels = observed.pod.labels().clone();
    labels.insert(keys::PHASE_LABEL.into(), phase::IDLE.into());
    match Selector::try_from(replica_set.spec.selector.clone()) {
        Ok(selector) if selector.matches(&labels) => Decision::MakeIdle(None),
        _ => Decision::WarnSelectorExcludesIdle,
    }
}

/// Whether the pod can never be ready, and its controller may still count it as a replica.
///
/// Neither a ReplicaSet nor a Job counts a finished pod. A Job's unfinished pods
/// [must not be deleted](PoolPod::deletion_counts_against_job).
fn needs_replacement(pod: &PoolPod) -> bool {
    let is_exempt = |kind: &str| kind == "Job" || (kind == "ReplicaSet" && pod.view.is_finished());
    pod.view.is_permanently_down()
        && pod
            .controller()
            .is_some_and(|owner| !is_exempt(&owner.kind))
}

fn replace(pod: &PoolPod, now: Timestamp) -> Decision<'_> {
    let created = pod.view.metadata.creation_timestamp.as_ref();
    match created.and_then(|created| created.0.checked_add(REPLACEMENT_DELAY).ok()) {
        Some(until) if until > now => Decision::WaitUntil(until),
        _ => Decision::DeletePermanentlyDown,
    }
}

fn drain(observed: &Observed, now: Timestamp) -> Decision<'_> {
    let Observed { pod, drain, .. } = observed;
    let released_at = match pod.annotation(keys::RECLAIMED_AT_ANNOTATION) {
        Some(time) if !pod.view.is_finished() => time.parse::<Timestamp>(),
        _ => return finish_drain(observed),
    };
    let Ok(released_at) = released_at else {
        return Decision::RestartDrain(now);
    };
    let work = pod.remaining_work();
    let is_busy = work != Some(Workload::default());
    let mut duration = drain.min_delay;
    if is_busy {
        duration = duration.max(drain.timeout);
    }
    match released_at.checked_add(duration).unwrap_or(Timestamp::MAX) {
        end if end > now && work.is_none() => Decision::WaitWithInvalidScore(end),
        end if end > now => Decision::WaitUntil(end),
        _ if !is_busy => finish_drain(observed),
        _ if pod.deletion_counts_against_job() => Decision::KeepJobPod,
        _ => Decision::DeleteBusy,
    }
}

/// Decides what follows a drain that has not timed out.
fn finish_drain(observed: &Observed) -> Decision<'_> {
    let pod = &*observed.pod;
    // A ReplicaSet would count a dead or outdated pod as a replica, although no claim could bind it.
    let can_rejoin = pod.is_reusable() && pod.is_alive() && !pod.is_labelled_outdated();
    let replica_set = observed.replica_set_to_rejoin.as_deref();
    let pool = observed.pool_to_rejoin.as_deref();
    match replica_set
        .map(Rejoin::ReplicaSet)
        .or(pool.map(Rejoin::Pool))
    {
        Some(rejoin) if can_rejoin => Decision::MakeIdle(Some(rejoin)),
        _ if pod.is_reusable() && !pod.leaves_its_controller() => Decision::MakeIdle(None),
        _ if pod.deletion_counts_against_job() => Decision::KeepJobPod,
        _ => Decision::Delete,
    }
}
