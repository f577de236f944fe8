//! Tears down a terminating CollaSet, in this order:
//!
//! 1. The PVCs that the set retains lose their owner reference.
//! 2. The pods are taken out of service and deleted.
//! 3. The other PVCs are deleted.
//! 4. The ids of the set's replicas are removed from the ResourceContext that stores them.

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
    let deleting =
        |failed, message: &str| in_progress(RECLAIMING_TARGETS_DELETION, failed, message);
    if set.has_finalizer(ORPHAN_FINALIZER) {
        let message = "the garbage collector is orphaning the pods";
        return deleting(RECLAIM_TARGETS_DELETION_FAILED, message);
    }
    out.writes.pvcs.extend(inputs.pvcs.ownership_patches());
    if out.writes.pvcs.is_empty() && observed.pods.is_empty() {
        out.writes.pvcs.extend(inputs.pvcs.teardown_deletions());
    }
    if !out.writes.pvcs.is_empty() {
        let message = "PVCs are being released or deleted";
        return deleting(RECLAIM_SUB_RESOURCES_FAILED, message);
    }
    if let Some(sample) = observed.pods.iter().max_by_key(|pod| pod.is_active()) {
        observed.pods.iter().for_each(|pod| out.delete(pod));
        let why = match inputs.operations.waiting_for(sample) {
            Some(why) if sample.is_active() => why,
            _ => "it is being deleted".into(),
        };
        let count = observed.pods.len();
        let message = format!("{count} pods are left; pod {}: {why}", sample.name());
        return deleting(RECLAIM_TARGETS_DELETION_FAILED, &message);
    }
    let freed = observed.entries().map(|(id, _)| (id, None)).collect();
    if let Some(write) = context::write(observed.context.as_deref(), set.context_name(), &freed) {
        out.writes.set.push(write);
        let message = "the ids are being freed";
        return in_progress(RECLAIM_RESOURCE_CONTEXT, RECLAIM_RESOURCE_CONTEXT, message);
    }
    // The finalizer stays until the status has reported the end of the teardown.
    let status = set.status.as_ref();
    if status.is_some_and(|status| conditions::is_true(&status.conditions, TERMINATING)) {
        let removal = Write::remove_finalizer(set, keys::SET_FINALIZER);
        out.writes.set.extend(removal);
    }
    Teardown {
        is_complete: true,
        cause: Cause::new(DELETED, "the pods are gone"),
    }
}

/// Reports the PVCs that the garbage collector deletes in a foreground deletion of the set.
pub(super) fn warnings(inputs: &Inputs<'_>) -> Vec<Cause> {
    if inputs.set.has_finalizer(FOREGROUND_FINALIZER) {
        inputs.pvcs.teardown_events().collect()
    } else {
        Vec::new()
    }
}
