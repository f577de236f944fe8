//! Tells whether a set is ready, and otherwise which pod it waits for and why.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::{Failure, FailureSummary},
};
use drover_runtime::{Verb, Write};
use kube::Resource;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    pvc_update,
};
use crate::{model::revision::Revision, reasons};

/// The readiness of a set whose template has no revision yet.
pub(super) fn without_revision() -> Readiness {
    Readiness::working(
        reasons::UPDATING,
        "the template is not stored as a revision yet",
    )
}

/// The causes for the conditions `Scale` and `Update`, which report failed writes.
#[derive(Default)]
pub(super) struct WriteErrors {
    pub(super) scale: Option<Cause>,
    pub(super) update: Option<Cause>,
}

pub(super) fn write_errors(inputs: &Inputs<'_>, instances: Option<&Instances>) -> WriteErrors {
    let all = || {
        instances
            .into_iter()
            .flat_map(|instances| instances.by_id.values())
    };
    let mut errors = WriteErrors::default();
    for failure in inputs.failures {
        let subject = all().find(|instance| {
            instance
                .pod
                .as_ref()
                .is_some_and(|pod| pod.name() == failure.name)
        });
        let (error, reason) = match subject.map(|instance| &instance.action) {
            Some(Action::ScaleIn | Action::Exclude) => {
                (&mut errors.scale, reasons::SCALE_IN_FAILED)
            }
            None if failure.verb == Verb::Delete && all().any(Instance::is_scaled_in) => {
                (&mut errors.scale, reasons::SCALE_IN_FAILED)
            }
            None if failure.kind != Revision::kind(&())
                && all().any(|instance| matches!(instance.action, Action::Create(_))) =>
            {
                (&mut errors.scale, reasons::SCALE_OUT_FAILED)
            }
            _ => (&mut errors.update, reasons::UPDATE_FAILED),
        };
        error.get_or_insert_with(|| Cause::new(reason, &failure.cause.message));
    }
    errors
}

/// A refused PVC patch holds the update until someone acts, whatever the API server's status code.
pub(super) fn of_refused_pvc_update(inputs: &Inputs<'_>, patches: &[Write]) -> Option<Readiness> {
    let failure = patches
        .iter()
        .filter_map(|patch| patch.failure(inputs.failures))
        .find(|failure| failure.reason.is_refusal())?;
    Some(Readiness::Stalled(if inputs.pvcs.may_recreate {
        failure.cause.clone()
    } else {
        pvc_update::held(&failure.cause.message)
    }))
}

/// The readiness of a set that has a valid spec and no failed write.
pub(super) fn of(instances: &Instances, desired: &Desired<'_>) -> Readiness {
    let staying = || instances.by_id.values().filter(|instance| instance.stays());
    let available = || {
        staying()
            .filter_map(Instance::active_pod)
            .filter(|pod| pod.is_available())
    };
    let updated =
        available().filter(|pod| pod.variant.revision == desired.updated && pod.progress.is_none());
    let count = format!(
        "{} of {} pods are available, {} updated",
        available().count(),
        desired.spec.replicas,
        updated.count()
    );
    let about = |reason: &str, subject: &str, why: &str| {
        Cause::new(reason, format!("{count}; {subject}: {why}"))
    };

    for (id, instance) in &instances.by_id {
        if let Action::Blocked(cause) = &instance.action {
            return Readiness::Stalled(about(
                &cause.reason,
                &subject(*id, instance),
                &cause.message,
            ));
        }
    }
    // The failure of a pod that is about to be updated or deleted is not worth reporting.
    let settled = instances.by_id.values().filter(|instance| {
        matches!(instance.action, Action::None | Action::Wait(_))
            && !instance.is_marked_for_deletion()
    });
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
    }) = FailureSummary::of(settled.filter_map(|instance| Some(&*instance.pod.as_ref()?.view)))
    {
        let cause = about(&reason, &format!("pod {}", sample.name()), &message);
        return if permanent && !sample.is_finished() {
            Readiness::Stalled(cause)
        } else {
            Readiness::Working(cause)
        };
    }
    let waits = instances
        .by_id
        .iter()
        .filter_map(|(id, instance)| Some((waiting_for(desired.inputs, instance)?, *id, instance)));
    if let Some(((_, reason, why), id, instance)) = waits.min_by_key(|((rank, ..), ..)| *rank) {
        return Readiness::Working(about(reason, &subject(id, instance), &why));
    }
    match instances.unassigned.first() {
        Some((pod, _)) => Readiness::Working(about(
            reasons::SCALING,
            &format!("pod {}", pod.name()),
            "it belongs to no instance of the set",
        )),
        None if staying().count() < desired.spec.replicas => {
            Readiness::working(reasons::SCALING, count)
        }
        None if !desired.is_template_stored => without_revision(),
        None => Readiness::done(reasons::PODS_AVAILABLE, count),
    }
}

fn subject(id: i64, instance: &Instance) -> String {
    instance.pod.as_ref().map_or_else(
        || format!("instance {id}"),
        |pod| format!("pod {}", pod.name()),
    )
}

/// The lowest rank is reported, because the other instances are likely to be waiting for that one.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Rank {
    InProgress,
    Unavailable,
    Due,
    Queued,
}

fn waiting_for<'a>(inputs: &Inputs<'_>, instance: &'a Instance) -> Option<(Rank, &'a str, String)> {
    let Some(pod) = instance.active_pod() else {
        let (reason, why) = match &instance.action {
            Action::Wait(cause) => (&*cause.reason, &*cause.message),
            _ if instance.pod.is_some() => (
                reasons::SCALING,
                "it is finished or terminating, and still exists",
            ),
            _ if instance.entry.is_scaling_in => (reasons::SCALING, "it is being scaled in"),
            _ => (reasons::SCALING, "it has no pod yet"),
        };
        return Some((Rank::Unavailable, reason, why.into()));
    };
    let is_updating =
        instance.operation().is_some() || pod.progress.is_some() || instance.entry.origin.is_some();
    let (rank, reason) = match instance.action {
        Action::ScaleIn => (Rank::InProgress, reasons::SCALING),
        _ if is_updating => (Rank::InProgress, reasons::UPDATING),
        _ => (Rank::Unavailable, reasons::PODS_NOT_READY),
    };
    if let Some(why) = inputs.operations.waiting_for(pod) {
        return Some((rank, reason, why));
    }
    let (rank, reason, why) = match &instance.action {
        Action::Wait(cause) => (Rank::Queued, &*cause.reason, &*cause.message),
        Action::PatchPvcs(_) => (Rank::Due, reasons::UPDATING, "its PVCs are being updated"),
        Action::Replace => (Rank::Queued, reasons::UPDATING, "it is being replaced"),
        Action::AwaitDryRuns | Action::InPlace(..) | Action::Recreate(..) => {
            (Rank::Due, reasons::UPDATING, "it is about to be updated")
        }
        Action::ScaleIn | Action::Exclude => {
            (Rank::Due, reasons::SCALING, "it is about to leave the set")
        }
        Action::Adopt => (Rank::Due, reasons::SCALING, "it is about to join the set"),
        _ if instance.is_marked_for_deletion() => {
            (Rank::Due, reasons::SCALING, "it is about to be deleted")
        }
        _ if is_updating => (Rank::Due, reasons::UPDATING, "its update is ending"),
        Action::None | Action::Create(_) | Action::Blocked(_) => return None,
    };
    Some((rank, reason, why.into()))
}
