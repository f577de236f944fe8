//! What a set says of itself.

use std::collections::BTreeSet;

use drover_core::{
    conditions::{Cause, Editor, RECONCILING, Readiness},
    health::{self, Lifetime},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::{Failure, Refusal, Verb, spec::tally};
use jiff::Timestamp;

use crate::{
    api::CollaSetStatus,
    observe::{Goal, Member, Observed, Route, Updated},
    updater::Progress,
};

pub(crate) fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CollaSetStatus> {
    let set = &*observed.set;
    if set.is_terminating() {
        return None;
    }
    let mut status = set.status.clone().unwrap_or_default();
    status.observed_generation = set.metadata.generation;
    if let Ok(Goal { revision: Updated::Stored(updated), .. }) = &observed.goal {
        updated.name().clone_into(&mut status.updated_revision);
        status.collision_count = status.collision_count.max(updated.collision_count());
    }

    if failures.iter().any(|failure| failure.refusal == Refusal::NameTaken) {
        status.collision_count = status.collision_count.saturating_add(1);
    }

    let count = |test: &dyn Fn(&Member) -> bool| tally(observed.live().filter(|member| test(member)));
    let is_updated = |member: &Member| member.revision_name() == status.updated_revision;
    status.replicas = count(&|_| true);
    status.scheduled_replicas = count(&|member| member.pod.is_scheduled());
    status.ready_replicas = count(&|member| member.pod.is_serving());
    status.available_replicas = count(&is_available);
    status.operating_replicas = count(&|member| member.progress != Progress::Idle);
    status.updated_replicas = count(&is_updated);
    // The revision label moves before any container does, so it is not enough.
    status.updated_available_replicas = count(&|member| is_updated(member) && is_available(member));
    status.updated_ready_replicas = status.updated_available_replicas;
    status.terminating_replicas = tally(observed.pods.iter().filter(|member| member.pod.is_terminating()));
    let rolled_out = status.updated_ready_replicas >= status.replicas.max(set.spec.replicas.unwrap_or(0));
    if rolled_out || status.current_revision.is_empty() {
        status.current_revision.clone_from(&status.updated_revision);
    }

    let readiness = match &observed.goal {
        Err(cause) => Readiness::Stalled(cause.clone()),
        Ok(goal) => Failure::readiness(failures).unwrap_or_else(|| readiness(observed, goal)),
    };
    let mut conditions = Editor::standard(&mut status.conditions, set.metadata.generation, now);
    if let Ok(goal) = &observed.goal {
        report_errors(&mut conditions, observed, goal, failures);
    }
    conditions.readiness(&readiness);
    conditions
        .set_while("Paused", set.spec.paused.then(|| Cause::new("Paused", "spec.paused is true")).as_ref());
    if set.spec.paused {
        conditions.remove(RECONCILING);
    }
    Some(status)
}

fn is_available(member: &Member) -> bool {
    member.pod.is_serving() && member.progress == Progress::Idle
}

/// KusionStack's `Scale` and `Update`, which say whether the last attempt at each met an error.
fn report_errors(conditions: &mut Editor<'_>, observed: &Observed, goal: &Goal, failures: &[Failure]) {
    let reason = |failure: &Failure| match (failure.verb, &goal.revision) {
        (Verb::Create, Updated::Stored(_)) => "ScaleOutFailed",
        (Verb::Delete, _) if observed.live().count() > goal.replicas => "ScaleInFailed",
        _ => "UpdateFailed",
    };
    for (type_, fine) in [("Scale", "Scaled"), ("Update", "Updated")] {
        match failures.iter().find(|failure| reason(failure).starts_with(type_)) {
            Some(failure) => {
                conditions.set(type_, false, &Cause::new(reason(failure), &failure.cause.message))
            }
            None => conditions.set(type_, true, &Cause::new(fine, "")),
        }
    }
}

fn readiness(observed: &Observed, goal: &Goal) -> Readiness {
    let Updated::Stored(updated) = &goal.revision else {
        return Readiness::working("Updating", "the template is not stored as a revision yet");
    };
    let (current, stale): (Vec<_>, Vec<_>) =
        observed.live().partition(|member| member.revision_name() == updated.name());
    let pods = current.len() + stale.len();
    if current.len() < goal.updated_replicas && !stale.is_empty() {
        let revisions: BTreeSet<_> = stale.iter().map(|member| member.revision_name()).collect();
        let blocked = revisions.into_iter().find_map(|revision| match observed.route(goal, revision) {
            Route::Blocked(cause) => Some(Readiness::Stalled(cause)),
            Route::InPlace(_) | Route::Recreate => None,
        });
        let progress = format!("{} of {} pods are updated", current.len(), goal.updated_replicas);
        return blocked.unwrap_or_else(|| Readiness::working("Updating", progress));
    }
    if pods != goal.replicas {
        let ended = FailureSummary::of(
            observed.pods.iter().map(|member| &*member.pod).filter(|pod| pod.is_finished()),
        );
        let why = ended
            .map(|ended| format!("; pod {}: {}", ended.sample.name(), ended.primary.message))
            .unwrap_or_default();
        return Readiness::working(
            "Scaling",
            format!("there are {pods} pods, and {} are wanted{why}", goal.replicas),
        );
    }
    let count = format!(
        "{} of {pods} pods are available",
        observed.live().filter(|member| is_available(member)).count()
    );
    if let Some(FailureSummary { sample, primary, .. }) =
        FailureSummary::of(observed.live().map(|member| &*member.pod))
    {
        let cause =
            Cause::new(primary.reason, format!("{count}; pod {}: {}", sample.name(), primary.message));
        return if primary.permanent { Readiness::Stalled(cause) } else { Readiness::Working(cause) };
    }
    let Some(Member { pod, progress }) = observed.live().find(|member| !is_available(member)) else {
        return Readiness::done("PodsAvailable", count);
    };
    let (reason, awaited) = match progress {
        Progress::Awaiting(container) => {
            ("Updating", format!("container {container:?} has not started on its new image"))
        }
        Progress::Finished => ("Updating", "its update is ending".to_owned()),
        Progress::Idle => ("PodsNotReady", health::of_pod(pod, Lifetime::LongRunning).message),
    };
    Readiness::working(reason, format!("{count}; pod {}: {awaited}", pod.name()))
}
