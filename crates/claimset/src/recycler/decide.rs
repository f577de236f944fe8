//! The write that a pod needs.

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Plan, Verb, Write};
use jiff::{SignedDuration, Timestamp};

use super::observe::{Fate, Observed, Stage};
use crate::{
    api::{CNClaim, Workload, keys},
    pod::{PoolPod, patch},
};

/// The least age at which a pod that has ended is deleted. Its replacement may end as soon as it starts.
const REPLACEMENT_DELAY: SignedDuration = SignedDuration::from_secs(30);

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let (pod, plan) = (&*observed.pod, Plan::default());
    match &observed.stage {
        Stage::AtRest => plan,
        Stage::Started => plan.write([patch::make_idle(pod, None)]),
        Stage::SelectedAsStarting => plan.warn([Cause::new(
            "NotOffered",
            format!(
                "its workload's selector excludes {}=Idle; use that phase in the selector and the template",
                keys::PHASE
            ),
        )]),
        Stage::Ended => {
            let created = pod.view.metadata.creation_timestamp.as_ref();
            match created.and_then(|created| created.0.checked_add(REPLACEMENT_DELAY).ok()) {
                Some(due) if due > now => plan.requeue_at(Some(due)),
                _ => plan.write([Write::delete(pod).with_warning(
                    "PodEnded",
                    "deleted a pod that can never be ready, so that its workload replaces it",
                )]),
            }
        }
        Stage::Abandoned { claim, uid } => {
            plan.write([patch::release(pod, None, now).if_gone::<CNClaim>(claim, uid)])
        }
        Stage::Relabelled => plan.write([patch::release(pod, None, now)]),
        Stage::Draining(fate) => drain(observed, fate, now),
        Stage::Condemned => plan.write([Write::delete(pod)]),
    }
}

fn drain(Observed { pod, drain, .. }: &Observed, fate: &Fate, now: Timestamp) -> Plan {
    let (pod, plan) = (&**pod, Plan::default());
    let finish = match fate {
        Fate::Idle(home) => patch::make_idle(pod, home.as_deref()),
        Fate::Deleted => Write::delete(pod),
    };
    let Some(stamp) = pod
        .annotation(keys::RECLAIMED_AT)
        .filter(|_| !pod.view.is_finished())
    else {
        return end_drain(pod, finish);
    };
    let Ok(released) = stamp.parse::<Timestamp>() else {
        return plan.write([patch::stamp(pod, now)]);
    };

    let workload = pod.workload();
    let (duration, write) = if workload == Some(Workload::default()) {
        (drain.min_delay, finish)
    } else {
        let why = "deleted a pod that still reported work at the end of its drain";
        (
            drain.timeout.max(drain.min_delay),
            Write::delete(pod).with_event("DrainTimedOut", why),
        )
    };
    let unreadable = workload.is_none().then(|| {
        let expected = "a number, or JSON with sessionCount, pipelineCount and replicaCount";
        Cause::new(
            "InvalidScore",
            format!(
                "{} is not {expected}, so the pod counts as busy",
                keys::SCORE
            ),
        )
    });
    let end = released.checked_add(duration).unwrap_or(Timestamp::MAX);
    if end > now {
        plan.requeue_at(Some(end)).warn(unreadable)
    } else {
        end_drain(pod, write)
    }
}

fn end_drain(pod: &PoolPod, write: Write) -> Plan {
    if write.verb() == Verb::Delete && pod.deletion_counts_against_job() {
        let why = "the pod stays Draining and is not deleted, since its Job would count that as a failure and \
                   could then delete pods that are in use; use a Deployment as the pool";
        return Plan::default().warn([Cause::new("JobPodKept", why)]);
    }
    Plan::default().write([write])
}
