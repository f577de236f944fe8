//! Turns the decision about a pool's pod into a write, a warning or a deadline.

use drover_api::claimset::{
    CNClaim,
    keys::{PHASE_LABEL, SCORE_ANNOTATION},
};
use drover_core::conditions::Cause;
use drover_runtime::{Plan, Write};

use super::decide::Decision;
use crate::{
    model::{PoolPod, pod_patch},
    reasons,
};

pub(super) fn plan(pod: &PoolPod, decision: &Decision<'_>) -> Plan {
    let write = |write| Plan::default().write([write]);
    let warn = |reason, message: &str| Plan::default().warn([Cause::new(reason, message)]);
    match *decision {
        Decision::Nothing => Plan::default(),
        Decision::MakeIdle(rejoin) => write(pod_patch::make_idle(pod, rejoin)),
        Decision::WarnSelectorExcludesIdle => {
            let message = format!(
                "the selector of the pod's ReplicaSet excludes {PHASE_LABEL}=Idle; use that phase in the selector and the template"
            );
            warn(reasons::NOT_OFFERED, &message)
        }
        Decision::ReleaseAbandoned { claim, uid, now } => {
            write(pod_patch::release(pod, None, now).if_gone::<CNClaim>(claim, uid))
        }
        Decision::ReleaseRelabelled(now) => write(pod_patch::release(pod, None, now)),
        Decision::RestartDrain(now) => write(pod_patch::restart_drain(pod, now)),
        Decision::WaitUntil(end) => Plan::default().requeue_at(Some(end)),
        Decision::WaitWithInvalidScore(end) => {
            let expected = "a number, or JSON with sessionCount, pipelineCount and replicaCount";
            let message =
                format!("{SCORE_ANNOTATION} is not {expected}, so the pod counts as busy");
            warn(reasons::INVALID_SCORE, &message).requeue_at(Some(end))
        }
        Decision::Delete => write(Write::delete(pod)),
        Decision::DeletePermanentlyDown => write(Write::delete(pod).with_warning(
            reasons::POD_ENDED,
            "deleted a pod that can never be ready, so that its workload replaces it",
        )),
        Decision::DeleteBusy => write(Write::delete(pod).with_event(
            reasons::DRAIN_TIMED_OUT,
            "deleted a pod that still reported work at the end of its drain",
        )),
        Decision::KeepJobPod => warn(
            reasons::JOB_POD_KEPT,
            "the pod stays Draining and is not deleted, since its Job would count that as a failure and \
             could then delete pods that are in use; use a Deployment as the pool",
        ),
    }
}
