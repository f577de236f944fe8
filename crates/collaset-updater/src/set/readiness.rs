//! Where a set stands, and the pod and the thing that it waits for.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::{Failure, FailureSummary},
};
use jiff::SignedDuration;

use super::{
    Observed,
    roster::{Course, Roster, Slot},
};
use crate::api::CollaSet;

/// How long the set may go without progress.
pub(super) fn patience(set: &CollaSet) -> Option<SignedDuration> {
    let seconds = set.spec.update_strategy.progress_deadline_seconds;
    (seconds > 0 && !set.spec.paused).then(|| SignedDuration::from_secs(seconds.into()))
}

pub(super) fn of(observed: &Observed, roster: &Roster) -> Readiness {
    let staying = || roster.slots.values().filter(|slot| slot.stays());
    let available = || {
        staying()
            .filter_map(Slot::live)
            .filter(|pod| pod.is_available())
    };
    let updated = available()
        .filter(|pod| pod.variant.revision == roster.revisions.updated && pod.progress.is_none());
    let count = format!(
        "{} of {} pods are available, {} updated",
        available().count(),
        roster.goal.replicas,
        updated.count()
    );
    let about = |reason: &str, subject: &str, why: &str| {
        Cause::new(reason, format!("{count}; {subject}: {why}"))
    };

    for (id, slot) in &roster.slots {
        if let Course::Blocked(cause) = &slot.course {
            return Readiness::Stalled(about(&cause.reason, &subject(*id, slot), &cause.message));
        }
    }
    // A pod that is about to get something else will not fail in this way for long.
    let settled = roster
        .slots
        .values()
        .filter(|slot| matches!(slot.course, Course::Rest | Course::Wait(_)) && !slot.is_doomed());
    if let Some(FailureSummary {
        sample,
        primary:
            Failure {
                reason,
                message,
                permanent,
                ..
            },
        ..
    }) = FailureSummary::of(settled.filter_map(|slot| Some(&*slot.pod.as_ref()?.view)))
    {
        let cause = about(&reason, &format!("pod {}", sample.name()), &message);
        return if permanent && !sample.is_finished() {
            Readiness::Stalled(cause)
        } else {
            Readiness::Working(cause)
        };
    }
    let waits = roster
        .slots
        .iter()
        .filter_map(|(id, slot)| Some((awaited(observed, slot)?, *id, slot)));
    if let Some(((_, reason, why), id, slot)) = waits.min_by_key(|((rank, ..), ..)| *rank) {
        return Readiness::Working(about(reason, &subject(id, slot), &why));
    }
    match roster.extras.first() {
        Some((pod, _)) => Readiness::Working(about(
            "Scaling",
            &format!("pod {}", pod.name()),
            "it has no place in the set",
        )),
        None if staying().count() < roster.goal.replicas => Readiness::working("Scaling", count),
        None if observed.updated.is_none() => {
            Readiness::working("Updating", "the template is not stored as a revision yet")
        }
        None => Readiness::done("PodsAvailable", count),
    }
}

fn subject(id: i64, slot: &Slot) -> String {
    slot.pod.as_ref().map_or_else(
        || format!("instance {id}"),
        |pod| format!("pod {}", pod.name()),
    )
}

/// What others wait for in turn is told first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Rank {
    UnderWay,
    Unavailable,
    Due,
    Queued,
}

fn awaited<'a>(observed: &Observed, slot: &'a Slot) -> Option<(Rank, &'a str, String)> {
    let Some(pod) = slot.live() else {
        let (reason, why) = match &slot.course {
            Course::Wait(cause) => (&*cause.reason, &*cause.message),
            _ if slot.pod.is_some() => ("Scaling", "it has ended, and is not gone yet"),
            _ if slot.entry.is_leaving => ("Scaling", "it is being given up"),
            _ => ("Scaling", "it has no pod yet"),
        };
        return Some((Rank::Unavailable, reason, why.into()));
    };
    let is_updating =
        slot.operation().is_some() || pod.progress.is_some() || slot.entry.origin.is_some();
    let (rank, reason) = match slot.course {
        Course::ScaleIn => (Rank::UnderWay, "Scaling"),
        _ if is_updating => (Rank::UnderWay, "Updating"),
        _ => (Rank::Unavailable, "PodsNotReady"),
    };
    if let Some(why) = observed.surroundings.awaited(pod, observed.now) {
        return Some((rank, reason, why));
    }
    let (rank, reason, why) = match &slot.course {
        Course::Wait(cause) => (Rank::Queued, &*cause.reason, &*cause.message),
        Course::PatchClaims(_) => (Rank::Due, "Updating", "its PVCs are being updated"),
        Course::Replace => (Rank::Queued, "Updating", "it is being replaced"),
        Course::AwaitDryRuns | Course::InPlace(..) | Course::Recreate(..) => {
            (Rank::Due, "Updating", "it is about to be updated")
        }
        Course::ScaleIn | Course::Exclude => (Rank::Due, "Scaling", "it is about to leave the set"),
        Course::Seat => (Rank::Due, "Scaling", "it is about to join the set"),
        _ if slot.is_doomed() => (Rank::Due, "Scaling", "it is about to be deleted"),
        _ if is_updating => (Rank::Due, "Updating", "its update is ending"),
        Course::Rest | Course::Fill(_) | Course::Blocked(_) => return None,
    };
    Some((rank, reason, why.into()))
}
