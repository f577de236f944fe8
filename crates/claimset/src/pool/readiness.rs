//! Decides what a CNPool's conditions say.

use drover_core::conditions::{Cause, Readiness};
use drover_runtime::{Failure, Verb};

use super::{
    decide::{IdlePods, NewPod},
    observe::Observed,
    spec::ValidatedSpec,
};
use crate::{model::PoolPod, reasons};

pub(super) struct Report {
    pub(super) readiness: Readiness,
    pub(super) exhausted: Option<Cause>,
    /// Why the pods for waiting claims do not start. A failure of the template on trial does not count.
    pub(super) cannot_start: Option<Cause>,
}

impl Report {
    /// The report of a pool that does nothing, because its spec is invalid.
    pub(super) fn stalled(cause: Cause) -> Self {
        Self {
            readiness: Readiness::Stalled(cause.clone()),
            exhausted: None,
            cannot_start: Some(cause),
        }
    }
}

pub(super) fn report(
    observed: &Observed,
    spec: &ValidatedSpec,
    idle: &IdlePods<'_>,
    new_pods: &[NewPod<'_>],
    failures: &[Failure],
) -> Report {
    let revisions = &observed.revisions;
    let is_for_current = |failure: &&Failure| {
        let mut planned = new_pods
            .iter()
            .filter(|it| Some(it.revision) == revisions.current());
        failure.verb == Verb::Create && planned.any(|it| it.name == failure.name)
    };
    let refusal = failures
        .iter()
        .filter(is_for_current)
        .find(|it| it.reason.is_refusal());
    let template_error = revisions.newest.as_ref().err();
    let cannot_start = (template_error
        .filter(|_| revisions.ready.is_none())
        .cloned())
    .or(refusal.map(|it| it.cause.clone()))
    .or_else(|| start_error(&idle.current));

    let others_waiting = observed.waiting - observed.waiting_surge;
    let (needed, max_pods) = (observed.in_use.len() + others_waiting, spec.max_pods);
    let message = format!("claims need {needed} pods, and maxPods is {max_pods}");
    Report {
        readiness: (template_error.cloned().map(Readiness::Stalled))
            .or_else(|| Failure::readiness_ignoring_names(failures))
            .unwrap_or_else(|| progress(observed, idle)),
        exhausted: (others_waiting > 0 && needed > max_pods)
            .then(|| Cause::new(reasons::MAX_PODS_REACHED, message)),
        cannot_start,
    }
}

fn start_error(pods: &[&PoolPod]) -> Option<Cause> {
    let message = pods.iter().find_map(|pod| pod.start_error())?;
    Some(Cause::new(reasons::PODS_CANNOT_START, message))
}

fn progress(observed: &Observed, idle: &IdlePods<'_>) -> Readiness {
    let (ready, wanted) = (idle.ready(), idle.wanted);
    let counts = format!("{} of {wanted} idle pods are ready", ready.min(wanted));
    if observed.revisions.on_trial().is_some() {
        let mut message =
            "the previous template is used until a pod of the new one has been ready for minReadySeconds"
                .to_owned();
        if let Some(error) = start_error(&idle.on_trial) {
            message += &format!("; {}", error.message);
        }
        Readiness::working(reasons::TRYING_TEMPLATE, message)
    } else if let Some(error) = start_error(&idle.current) {
        Readiness::Working(error)
    } else if !idle.outdated.is_empty() {
        Readiness::working(
            reasons::UPDATING,
            "idle pods are being replaced, for a new template or a node drain",
        )
    } else if ready < wanted {
        Readiness::working(reasons::PODS_STARTING, counts)
    } else {
        Readiness::done(reasons::SPARES_READY, counts)
    }
}
