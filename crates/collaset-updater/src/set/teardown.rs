//! A set that is being deleted: the claims that stay are released, then its pods are drained and deleted,
//! then the claims that go, then its ids.

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};
use drover_runtime::{Failure, Plan, Write};

use super::{Observed, steps::Steps};
use crate::{api::keys, context::Context};

pub(super) const TERMINATING: &str = "Terminating";
/// The garbage collector holds it until it has set the children free.
const ORPHAN_FINALIZER: &str = "orphan";
/// The garbage collector holds it while it deletes the children.
const FOREGROUND_FINALIZER: &str = "foregroundDeletion";

enum Phase {
    Orphaning,
    Claims(Vec<Write>),
    Pods,
    Ids(Box<Write>),
    Done,
}

fn phase(observed: &Observed) -> Phase {
    let set = &*observed.set;
    let releases: Vec<_> = observed.claims.policy_changes().collect();
    let deletions: Vec<_> = observed.claims.leaving_with_the_set().collect();
    let ids = observed
        .context
        .iter()
        .flat_map(|context| context.entries_of(set.name()))
        .map(|(id, _)| (id, None));
    match Context::store(
        observed.context.as_deref(),
        set.context_name(),
        &ids.collect(),
    ) {
        _ if set.has_finalizer(ORPHAN_FINALIZER) => Phase::Orphaning,
        _ if !releases.is_empty() => Phase::Claims(releases),
        _ if !observed.pods.is_empty() => Phase::Pods,
        _ if !deletions.is_empty() => Phase::Claims(deletions),
        Some(write) => Phase::Ids(Box::new(write)),
        None => Phase::Done,
    }
}

pub(super) fn plan(observed: &Observed) -> Plan {
    let set = &*observed.set;
    let collected = observed
        .claims
        .events_of_the_sets_deletion()
        .filter(|_| set.has_finalizer(FOREGROUND_FINALIZER));
    let plan = Plan::default().warn(collected);
    match phase(observed) {
        Phase::Orphaning => plan,
        Phase::Claims(writes) => plan.write(writes),
        Phase::Pods => {
            let mut steps = Steps::new(observed);
            observed.pods.iter().for_each(|pod| steps.delete(pod));
            steps.add_to(plan)
        }
        Phase::Ids(write) => plan.write([*write]),
        Phase::Done
            if set
                .status
                .as_ref()
                .is_some_and(|status| conditions::is_true(&status.conditions, TERMINATING)) =>
        {
            plan.write(Write::remove_finalizer(set, keys::SET_FINALIZER))
        }
        Phase::Done => plan.requeue_at(Some(observed.now)),
    }
}

/// Whether nothing is left, and else what is.
pub(super) fn condition(observed: &Observed, failures: &[Failure]) -> (bool, Cause) {
    let (reason, failed, message) = match phase(observed) {
        Phase::Done => return (true, Cause::new("Deleted", "the pods are gone")),
        Phase::Orphaning => (
            "ReclaimingTargetsDeletion",
            "",
            "the garbage collector is orphaning the pods".into(),
        ),
        Phase::Claims(_) => (
            "ReclaimingTargetsDeletion",
            "ReclaimSubResourcesFailed",
            "PVCs are being released or deleted".into(),
        ),
        Phase::Ids(_) => (
            "ReclaimResourceContext",
            "ReclaimResourceContext",
            "the ids are being freed".into(),
        ),
        Phase::Pods => {
            let why = observed
                .pods
                .iter()
                .max_by_key(|pod| pod.is_live())
                .map(|pod| {
                    let why = observed
                        .surroundings
                        .awaited(pod, observed.now)
                        .filter(|_| pod.is_live());
                    format!(
                        "; pod {}: {}",
                        pod.name(),
                        why.as_deref().unwrap_or("it is being deleted")
                    )
                });
            let message = format!(
                "{} pods are left{}",
                observed.pods.len(),
                why.unwrap_or_default()
            );
            (
                "ReclaimingTargetsDeletion",
                "ReclaimTargetsDeletionFailed",
                message,
            )
        }
    };
    (
        false,
        failures.first().map_or_else(
            || Cause::new(reason, message),
            |failure| Cause::new(failed, &failure.cause.message),
        ),
    )
}
