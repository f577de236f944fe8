//! Tells whether a CollaSet is ready, and otherwise which of its replicas it waits for and why. An
//! [`Instance`] is one replica, which may have no pod at the moment.

use std::collections::BTreeMap;

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::{Verb, Write};
use kube::Resource;

use super::{
    inputs::{Desired, Inputs},
    instances::{Action, Instance, Instances},
    pvc_update,
    rollout::Direction,
};
use crate::{
    model::{pod::Pod, revision::Revision},
    reasons,
};

/// The readiness of a set whose template has no revision yet.
pub(super) fn without_revision() -> Readiness {
    let message = "the template is not stored as a revision yet";
    Readiness::working(reasons::UPDATING, message)
}

/// The causes for the conditions `Scale` and `Update`, which report failed writes.
#[derive(Default)]
pub(super) struct WriteErrors {
    pub(super) scale: Option<Cause>,
    pub(super) update: Option<Cause>,
}

/// Attributes each failed write either to scaling or to an update.
pub(super) fn write_errors(inputs: &Inputs<'_>, by_id: &BTreeMap<i64, Instance>) -> WriteErrors {
    let is_scaling_in = by_id.values().any(Instance::is_scaled_in);
    let is_creating = by_id
        .values()
        .any(|instance| matches!(instance.action, Action::Create(_)));
    let mut errors = WriteErrors::default();
    for failure in inputs.failures {
        let has_pod =
            |instance: &&Instance| instance.pod.iter().any(|pod| pod.name() == failure.name);
        let action = by_id
            .values()
            .find(has_pod)
            .map(|instance| &instance.action);
        let (scale, update) = (&mut errors.scale, &mut errors.update);
        let is_for_revision = failure.kind == Revision::kind(&());
        let (error, reason) = match action {
            Some(Action::ScaleIn | Action::Exclude) => (scale, reasons::SCALE_IN_FAILED),
            None if is_scaling_in && failure.verb == Verb::Delete => {
                (scale, reasons::SCALE_IN_FAILED)
            }
            None if is_creating && !is_for_revision => (scale, reasons::SCALE_OUT_FAILED),
            _ => (update, reasons::UPDATE_FAILED),
        };
        error.get_or_insert_with(|| Cause::new(reason, &failure.cause.message));
    }
    errors
}

/// A refused PVC patch blocks the update until someone acts, whatever the API server's status code.
pub(super) fn of_refused_pvc_update(inputs: &Inputs<'_>, patches: &[Write]) -> Option<Readiness> {
    let failure = patches
        .iter()
        .filter_map(|patch| patch.failure(inputs.failures))
        .find(|failure| failure.reason.is_refusal())?;
    Some(Readiness::Stalled(if inputs.pvcs.may_recreate {
        failure.cause.clone()
    } else {
        pvc_update::data_loss_cause(&failure.cause.message)
    }))
}

/// The readiness of a set that has a valid spec and no failed write.
pub(super) fn of(instances: &Instances, desired: &Desired<'_>) -> Readiness {
    let pods = instances.staying().filter_map(Instance::active_pod);
    let available: Vec<_> = pods
        .filter(|pod| desired.inputs.is_available(pod))
        .collect();
    let is_updated = |pod: &Pod| pod.variant.revision == desired.updated && pod.progress.is_none();
    let updated = available.iter().filter(|pod| is_updated(pod)).count();
    let (available, replicas) = (available.len(), desired.spec.replicas);
    let counts = match desired.direction {
        Direction::Back(_) => format!(
            "{available} of {replicas} pods are available, {updated} on the last working revision"
        ),
        _ => format!("{available} of {replicas} pods are available, {updated} updated"),
    };
    let about = |subject: String, reason: &str, why: &str| {
        Cause::new(reason, format!("{counts}; {subject}: {why}"))
    };

    for instance in instances.iter() {
        if let Action::Blocked(cause) = &instance.action {
            return Readiness::Stalled(about(subject(instance), &cause.reason, &cause.message));
        }
    }
    // The failure of a pod that is about to be updated or deleted is not worth reporting.
    let unchanged = instances.iter().filter(|instance| {
        matches!(instance.action, Action::None | Action::Wait(_))
            && !instance.is_marked_for_deletion()
    });
    let unchanged_pods = unchanged.filter_map(|instance| Some(&*instance.pod.as_ref()?.view));
    if let Some(summary) = FailureSummary::of(unchanged_pods) {
        let (pod, failure) = (summary.sample, summary.primary);
        let subject = format!("pod {}", pod.name());
        let cause = about(subject, &failure.reason, &failure.message);
        return if failure.permanent && !pod.is_finished() {
            Readiness::Stalled(cause)
        } else {
            Readiness::Working(cause)
        };
    }
    if let Some(mut readiness) = instances.pre_pulls.failure.clone() {
        let (Readiness::Stalled(cause) | Readiness::Working(cause) | Readiness::Done(cause)) =
            &mut readiness;
        cause.message = format!("{counts}; {}", cause.message);
        return readiness;
    }
    let with_wait = |instance| Some((waiting_for(desired.inputs, instance)?, instance));
    let waits = instances.iter().filter_map(with_wait);
    if let Some(((_, reason, why), instance)) = waits.min_by_key(|((rank, ..), _)| *rank) {
        Readiness::Working(about(subject(instance), reason, &why))
    } else if let Some((pod, _)) = instances.unassigned.first() {
        let why = "its instance ID is missing, or is not assigned to it";
        Readiness::Working(about(format!("pod {}", pod.name()), reasons::SCALING, why))
    } else if instances.staying().count() < replicas {
        Readiness::working(reasons::SCALING, counts)
    } else if !desired.is_template_stored {
        without_revision()
    } else {
        Readiness::done(reasons::PODS_AVAILABLE, counts)
    }
}

/// How a message refers to `instance`.
fn subject(instance: &Instance) -> String {
    match &instance.pod {
        Some(pod) => format!("pod {}", pod.name()),
        None => format!("instance {}", instance.id),
    }
}

/// The state of an instance that is not ready. The instance with the lowest rank is reported,
/// because the other instances are likely to be waiting for it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Rank {
    InProgress,
    Unavailable,
    /// The instance's action is about to be carried out.
    Due,
    /// The instance's action waits for something outside the set.
    Held,
    /// The instance's action waits for other instances.
    Queued,
}

/// The rank, the reason and the message of what `instance` waits for, or `None` if it is ready.
fn waiting_for<'a>(inputs: &Inputs<'_>, instance: &'a Instance) -> Option<(Rank, &'a str, String)> {
    let Some(pod) = instance.active_pod() else {
        let why = match &instance.action {
            Action::Wait(cause) => {
                return Some((Rank::Unavailable, &cause.reason, cause.message.clone()));
            }
            _ if instance.pod.is_some() => "it is finished or terminating, and still exists",
            _ if instance.entry.is_scaling_in => "it is being scaled in",
            _ => "it has no pod yet",
        };
        return Some((Rank::Unavailable, reasons::SCALING, why.into()));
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
    if inputs.min_ready_end(pod).is_some() {
        return Some((
            rank,
            reason,
            "it has yet to be ready for minReadySeconds".into(),
        ));
    }
    let (rank, reason, why) = match &instance.action {
        Action::Wait(cause) if cause.reason != reasons::UPDATING => {
            (Rank::Held, &*cause.reason, &*cause.message)
        }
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
