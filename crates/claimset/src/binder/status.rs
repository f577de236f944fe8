//! What a claim says of itself.

use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{Failure, Refusal, spec::json_size};
use jiff::Timestamp;
use kube::ResourceExt;

use super::observe::{Observed, Serving, Source, Standing, pod_gone};
use crate::{
    CLAIM_SIZE_LIMIT,
    api::{Binding, CNClaim, CNClaimStatus, ClaimPhase, Migration, Store},
};

/// The reason while the API server refuses the writes that would give the claim a pod.
pub(super) const BIND_REFUSED: &str = "BindRefused";
pub(crate) const POD_NOT_READY: &str = "PodNotReady";
const MIGRATING: &str = "Migrating";

pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<CNClaimStatus> {
    let claim = &*observed.claim;
    let is_lingering = claim.is_terminating() && !claim.finalizers().is_empty();
    let loss = match &observed.standing {
        Standing::Foreign => return None,
        // Another's finalizer can keep the claim, whose pod may be another tenant's by now.
        _ if is_lingering && claim.is_ready() && observed.held.is_empty() => Some(Cause::new(
            "Released",
            "the claim is deleted, and has released its pod",
        )),
        _ if claim.is_terminating() => return None,
        Standing::Rests(_) => return None,
        Standing::Lost(cause) => Some(cause.clone()),
        Standing::Expects(deadline) if *deadline <= now => Some(pod_gone(claim)),
        _ => None,
    };
    let mut status = claim.status.clone().unwrap_or_default();
    status.observed_generation = claim.metadata.generation;
    let (binding, source) = (
        &mut status.binding,
        observed.source.as_ref().filter(|_| loss.is_none()),
    );
    binding.pod_ip.clear();
    binding.migrate = match source {
        Some(Source::Draining(work)) => Some(Migration {
            source: work.clone(),
        }),
        _ => None,
    };
    match &observed.serving {
        _ if loss.is_some() => binding.phase = Some(ClaimPhase::Lost),
        Some(serving) => record_binding(binding, claim, serving, now),
        None => (binding.phase, binding.store) = (Some(ClaimPhase::Pending), Store::default()),
    }

    let readiness = loss
        .map(Readiness::Stalled)
        .or_else(|| trouble(observed, failures));
    let mut conditions = Editor::standard(&mut status.conditions, claim.metadata.generation, now);
    conditions.readiness(&readiness.unwrap_or_else(|| progress(observed)));
    conditions.set_while(
        MIGRATING,
        source.and_then(|source| migration(claim, source)).as_ref(),
    );
    Some(status)
}

fn record_binding(
    binding: &mut Binding,
    claim: &CNClaim,
    Serving {
        pod, is_outdated, ..
    }: &Serving,
    now: Timestamp,
) {
    if binding.store.pod_name != pod.name() {
        binding.store = Store {
            pod_name: pod.name().to_owned(),
            ..Store::default()
        };
    }
    binding.phase = Some(if *is_outdated {
        ClaimPhase::Outdated
    } else {
        ClaimPhase::Bound
    });
    binding.pod_ip.clone_from(&pod.view.status.pod_ip);
    binding.bound_time.get_or_insert_with(|| stored_time(now));
    binding
        .store
        .bound_time
        .get_or_insert_with(|| stored_time(now));
    // A claim keeps its pod while its spec is refused, say for its size.
    if json_size(&claim.spec.cn_labels) <= CLAIM_SIZE_LIMIT {
        binding.store.labels.clone_from(&claim.spec.cn_labels);
        binding.store.labels.sort_by(|a, b| a.key.cmp(&b.key));
    }
}

fn trouble(observed: &Observed, failures: &[Failure]) -> Option<Readiness> {
    let mut readiness = Failure::readiness(failures)?;
    let is_refused = failures
        .iter()
        .any(|failure| !matches!(failure.refusal, Refusal::Transient | Refusal::Unauthorized));
    if let (Standing::MayTake(..), Readiness::Working(cause) | Readiness::Stalled(cause), true) =
        (&observed.standing, &mut readiness, is_refused)
    {
        cause.reason = BIND_REFUSED.into();
    }
    Some(readiness)
}

fn progress(observed: &Observed) -> Readiness {
    match (&observed.standing, &observed.serving) {
        (Standing::Holds(pod), Some(serving)) if pod.name() == serving.pod.name() => {
            holding(serving)
        }
        (Standing::Holds(pod) | Standing::MayTake(pod, _), _) => {
            Readiness::working("Binding", format!("binding to pod {}", pod.name()))
        }
        (Standing::Waits(cause), _) => Readiness::Working(cause.clone()),
        (Standing::Refused(cause) | Standing::Lost(cause), _) => Readiness::Stalled(cause.clone()),
        (Standing::Expects(_) | Standing::Rests(_) | Standing::Foreign, _) => {
            Readiness::Working(pod_gone(&observed.claim))
        }
    }
}

fn holding(
    Serving {
        pod,
        is_outdated,
        rollout_error,
    }: &Serving,
) -> Readiness {
    let bound = format!("bound to pod {}", pod.name());
    match (pod.view.is_ready(), is_outdated) {
        (false, _) => Readiness::working(POD_NOT_READY, format!("{bound}, which is not ready")),
        (true, true) => {
            let error = rollout_error
                .as_ref()
                .map(|error| format!("; of the new template, {error}"));
            Readiness::done(
                "Outdated",
                format!("{bound}, which is outdated{}", error.unwrap_or_default()),
            )
        }
        (true, false) => Readiness::done("Bound", bound),
    }
}

fn migration(claim: &CNClaim, source: &Source) -> Option<Cause> {
    let name = &claim.spec.source_pod.as_ref()?.pod_name;
    match source {
        Source::Held(_) => Some(Cause::new(
            "SourceHeld",
            format!("pod {name} has not been released yet"),
        )),
        Source::Draining(_) => Some(Cause::new(
            "SourceDraining",
            format!("pod {name} is draining"),
        )),
        Source::Left => None,
    }
}
