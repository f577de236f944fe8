//! Tears down a terminating set. The retained PVCs are released first, then the pods are drained
//! and deleted, then the other PVCs are deleted, and finally the ids are freed.

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};
use drover_runtime::Write;

use super::{inputs::Inputs, pod_writes::PodWrites};
use crate::{api::keys, model::context, reasons::*};

/// The garbage collector removes this finalizer when it has orphaned the children.
const ORPHAN_FINALIZER: &str = "orphan";
/// The garbage collector removes this finalizer when it has deleted the children.
const FOREGROUND_FINALIZER: &str = "foregroundDeletion";

/// The content of the condition `Terminating`.
pub(super) struct Teardown {
    pub(super) is_complete: bool,
    pub(super) cause: Cause,
}

/// Adds the writes of the next step to `out`.
pub(super) fn tear_down(inputs: &Inputs<'_>, out: &mut PodWrites<'_>) -> Teardown {
    let (set, observed) = (inputs.set, inputs.observed);
    let in_progress = |reason: &str, failed_reason: &str, message: &str| Teardown {
        is_complete: false,
        cause: match inputs.failures.first() {
            Some(failure) => Cause::new(failed_reason, &failure.cause.message),
            None => Cause::new(reason, message),
        },
    };
    if set.has_finalizer(ORPHAN_FINALIZER) {
        return in_progress(
            RECLAIMING_TARGETS_DELETION,
            RECLAIM_TARGETS_DELETION_FAILED,
            "the garbage collector is orphaning the pods",
        );
    }
    out.writes.pvcs.extend(inputs.pvcs.ownership_patches());
    if out.writes.pvcs.is_empty() && observed.pods.is_empty() {
        out.writes.pvcs.extend(inputs.pvcs.set_deletions());
    }
    if !out.writes.pvcs.is_empty() {
        return in_progress(
            RECLAIMING_TARGETS_DELETION,
            RECLAIM_SUB_RESOURCES_FAILED,
            "PVCs are being released or deleted",
        );
    }
    if let Some(sample) = observed.pods.iter().max_by_key(|pod| pod.is_active()) {
        observed.pods.iter().for_each(|pod| out.delete(pod));
        let why = if sample.is_active() {
            inputs.operations.waiting_for(sample)
        } else {
            None
        };
        let message = format!(
            "{} pods are left; pod {}: {}",
            observed.pods.len(),
            sample.name(),
            why.as_deref().unwrap_or("it is being deleted")
        );
        return in_progress(
            RECLAIMING_TARGETS_DELETION,
            RECLAIM_TARGETS_DELETION_FAILED,
            &message,
        );
    }
    let freed = observed.entries().map(|(id, _)| (id, None)).collect();
    if let Some(write) = context::write(observed.context.as_deref(), set.context_name(), &freed) {
        out.writes.set.push(write);
        return in_progress(
            RECLAIM_RESOURCE_CONTEXT,
            RECLAIM_RESOURCE_CONTEXT,
            "the ids are being freed",
        );
    }
    // The set reports the end of its teardown before it disappears.
    if set
        .status
        .as_ref()
        .is_some_and(|status| conditions::is_true(&status.conditions, TERMINATING))
    {
        out.writes
            .set
            .extend(Write::remove_finalizer(set, keys::SET_FINALIZER));
    }
    Teardown {
        is_complete: true,
        cause: Cause::new(DELETED, "the pods are gone"),
    }
}

/// Reports the PVCs that the garbage collector deletes in a foreground deletion of the set.
pub(super) fn warnings(inputs: &Inputs<'_>) -> Vec<Cause> {
    if inputs.set.has_finalizer(FOREGROUND_FINALIZER) {
        inputs.pvcs.set_deletion_events().collect()
    } else {
        Vec::new()
    }
}
