//! What a set says of itself.

use drover_core::{
    conditions::{Cause, Editor, RECONCILING, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{
    Failure, Refusal, Verb,
    spec::{self, count_i32},
};
use kube::Resource;

use super::{
    claim_update,
    observe::{Observed, Stage},
    readiness,
    roster::{Course, Roster},
    teardown,
};
use crate::{api::CollaSetStatus, claim::Claim, operation, pod::Pod, revision::Revision};

pub(crate) fn status(observed: &Observed, failures: &[Failure]) -> CollaSetStatus {
    let set = &*observed.set;
    let mut status = set.status.clone().unwrap_or_default();
    status.observed_generation = set.metadata.generation;
    if let Some(updated) = &observed.updated {
        updated.name().clone_into(&mut status.updated_revision);
        status.collision_count = status.collision_count.max(updated.collision_count());
    }
    if failures
        .iter()
        .any(|failure| failure.refusal == Refusal::NameTaken && failure.kind == Revision::kind(&()))
    {
        status.collision_count = status.collision_count.saturating_add(1);
    }
    let selector = set
        .spec
        .selector
        .as_ref()
        .and_then(|selector| spec::selector("", selector).ok());
    status.selector = selector
        .map(|selector| selector.to_string())
        .unwrap_or_default();
    count(observed, &mut status);

    let ending = set
        .is_terminating()
        .then(|| teardown::condition(observed, failures));
    let failed = refused_claim_update(observed, failures).or_else(|| Failure::readiness(failures));
    let readiness = match (&observed.stage, failed, &ending) {
        (_, _, Some((_, cause))) => Readiness::working("Terminating", &cause.message),
        (Stage::Invalid(cause), ..) => Readiness::Stalled(cause.clone()),
        (Stage::Running(roster), ..) if let Some(fault) = roster.goal.faults.first() => {
            Readiness::Stalled(fault.clone())
        }
        (_, Some(failed), _) => failed,
        (Stage::Running(roster), ..) => readiness::of(observed, roster),
        _ => Readiness::working("Updating", "the template is not stored as a revision yet"),
    };
    let readiness = mind_deadline(observed, &mut status, readiness);

    let mut conditions = Editor::standard(
        &mut status.conditions,
        set.metadata.generation,
        observed.now,
    );
    match &observed.stage {
        Stage::Running(roster) => report_errors(&mut conditions, Some(roster), failures),
        Stage::Preparing => report_errors(&mut conditions, None, failures),
        Stage::Invalid(_) | Stage::Terminating => {}
    }
    conditions.readiness(&readiness);
    conditions.set_while(
        "Paused",
        set.spec
            .paused
            .then(|| Cause::new("Paused", "spec.paused is true"))
            .as_ref(),
    );
    match ending {
        Some((is_over, cause)) => conditions.set(teardown::TERMINATING, is_over, &cause),
        None if set.spec.paused => conditions.remove(RECONCILING),
        None => {}
    }
    status
}

/// A claim that cannot be expanded holds the update until someone acts, whatever the API server's code.
fn refused_claim_update(observed: &Observed, failures: &[Failure]) -> Option<Readiness> {
    let Stage::Running(roster) = &observed.stage else {
        return None;
    };
    let refusal = failures.iter().find(|failure| {
        (failure.verb, &*failure.kind) == (Verb::Update, &Claim::kind(&()))
            && matches!(failure.refusal, Refusal::Invalid | Refusal::Forbidden)
    })?;
    let is_updating_claims = roster
        .slots
        .values()
        .any(|slot| matches!(slot.course, Course::PatchClaims(_)));
    let cause = if observed.claims.may_recreate {
        refusal.cause.clone()
    } else {
        claim_update::held(&refusal.cause.message)
    };
    is_updating_claims.then_some(Readiness::Stalled(cause))
}

fn count(observed: &Observed, status: &mut CollaSetStatus) {
    let pods = || {
        observed
            .pods
            .iter()
            .filter(|pod| pod.is_live() || observed.set.has_sequence_names())
    };
    let count = |test: &dyn Fn(&Pod) -> bool| count_i32(pods().filter(|pod| test(pod)));
    let is_updated = |pod: &Pod| *pod.variant.revision == *status.updated_revision;
    // The revision label moves before any container does, so it is not enough.
    let runs_updated = |pod: &Pod| is_updated(pod) && pod.progress.is_none();
    status.replicas = count(&|_| true);
    status.scheduled_replicas = count(&|pod| pod.view.is_scheduled());
    status.ready_replicas = count(&|pod| pod.view.is_serving());
    status.available_replicas = count(&Pod::is_available);
    status.operating_replicas =
        count(&|pod| pod.lifecycle.running(operation::SET).is_some() || pod.progress.is_some());
    status.updated_replicas = count(&is_updated);
    status.updated_ready_replicas = count(&|pod| runs_updated(pod) && pod.view.is_serving());
    status.updated_available_replicas = count(&|pod| runs_updated(pod) && pod.is_available());
    status.terminating_replicas =
        count_i32(observed.pods.iter().filter(|pod| pod.is_terminating()));
    let is_rolled_out =
        status.updated_ready_replicas >= status.replicas.max(observed.set.replicas());
    if is_rolled_out {
        status.current_revision.clone_from(&status.updated_revision);
    } else if !status.updated_revision.is_empty() {
        status.current_revision = observed
            .current_revision(&status.updated_revision)
            .to_owned();
    }
}

/// A set that has come no closer to its spec for too long is stalled.
fn mind_deadline(
    observed: &Observed,
    status: &mut CollaSetStatus,
    readiness: Readiness,
) -> Readiness {
    let set = &*observed.set;
    let since = status.last_progress_time.take();
    let (Some(patience), Readiness::Working(cause), false) =
        (readiness::patience(set), &readiness, set.is_terminating())
    else {
        return readiness;
    };
    let distance = |status: &CollaSetStatus| status.replicas.abs_diff(set.replicas());
    let has_progressed = set.status.as_ref().is_none_or(|old| {
        old.observed_generation != status.observed_generation
            || status.updated_replicas > old.updated_replicas
            || status.updated_available_replicas > old.updated_available_replicas
            || status.available_replicas > old.available_replicas
            || distance(status) < distance(old)
    });
    let since = status.last_progress_time.insert(
        since
            .filter(|_| !has_progressed)
            .unwrap_or_else(|| stored_time(observed.now)),
    );
    if observed.now.duration_since(since.0) < patience {
        return readiness;
    }
    Readiness::Stalled(Cause::new(
        "ProgressDeadlineExceeded",
        format!(
            "no progress for {} s: {}",
            patience.as_secs(),
            cause.message
        ),
    ))
}

/// KusionStack's `Scale` and `Update`, which say whether the last attempt at each met an error.
fn report_errors(conditions: &mut Editor<'_>, roster: Option<&Roster>, failures: &[Failure]) {
    let slots = || roster.into_iter().flat_map(|roster| roster.slots.values());
    let reason = |failure: &Failure| {
        let subject = slots().find(|slot| {
            slot.pod
                .as_ref()
                .is_some_and(|pod| pod.name() == failure.name)
        });
        match subject.map(|slot| &slot.course) {
            Some(Course::ScaleIn | Course::Exclude) => "ScaleInFailed",
            Some(_) => "UpdateFailed",
            None if failure.verb == Verb::Delete && slots().any(|slot| slot.has_departed()) => {
                "ScaleInFailed"
            }
            None if failure.kind != Revision::kind(&())
                && slots().any(|slot| matches!(slot.course, Course::Fill(_))) =>
            {
                "ScaleOutFailed"
            }
            None => "UpdateFailed",
        }
    };
    for (type_, fine) in [("Scale", "Scaled"), ("Update", "Updated")] {
        match failures
            .iter()
            .find(|failure| reason(failure).starts_with(type_))
        {
            Some(failure) => conditions.set(
                type_,
                false,
                &Cause::new(reason(failure), &failure.cause.message),
            ),
            None => conditions.set(type_, true, &Cause::new(fine, "")),
        }
    }
}
