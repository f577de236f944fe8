//! A set that is being deleted: its claims by their policy, then its pods, drained, then its ids.

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};
use drover_runtime::{Failure, Plan, Write};

use super::{Observed, decide::Steps};
use crate::{api::keys, context::Context};

pub(super) const TERMINATING: &str = "Terminating";
/// The garbage collector holds it until it has set the children free.
const ORPHAN_FINALIZER: &str = "orphan";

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
    let ids =
        observed.context.iter().flat_map(|context| context.entries_of(set.name())).map(|(id, _)| (id, None));
    match Context::store(observed.context.as_deref(), set.context_name(), &ids.collect()) {
        _ if set.holds_finalizer(ORPHAN_FINALIZER) => Phase::Orphaning,
        _ if !releases.is_empty() => Phase::Claims(releases),
        _ if !observed.pods.is_empty() => Phase::Pods,
        Some(write) => Phase::Ids(Box::new(write)),
        None => Phase::Done,
    }
}

pub(super) fn plan(observed: &Observed) -> Plan {
    let (set, plan) = (&*observed.set, Plan::default());
    match phase(observed) {
        Phase::Orphaning => plan,
        Phase::Claims(releases) => plan.write(releases),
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
        Phase::Done => plan.wake_at(Some(observed.now)),
    }
}

/// Whether nothing is left, and else what is.
pub(super) fn condition(observed: &Observed, failures: &[Failure]) -> (bool, Cause) {
    let (reason, failed, message) = match phase(observed) {
        Phase::Done => return (true, Cause::new("Deleted", "the pods are gone")),
        Phase::Orphaning => {
            ("ReclaimingTargetsDeletion", "", "the garbage collector is orphaning the pods".into())
        }
        Phase::Claims(_) => {
            ("ReclaimingTargetsDeletion", "ReclaimSubResourcesFailed", "claims are being released".into())
        }
        Phase::Ids(_) => {
            ("ReclaimResourceContext", "ReclaimResourceContext", "the ids are being freed".into())
        }
        Phase::Pods => {
            let why = observed.pods.iter().max_by_key(|pod| pod.is_live()).map(|pod| {
                let why = observed.surroundings.awaited(pod, observed.now).filter(|_| pod.is_live());
                format!("; pod {}: {}", pod.name(), why.as_deref().unwrap_or("it is being deleted"))
            });
            let message = format!("{} pods are left{}", observed.pods.len(), why.unwrap_or_default());
            ("ReclaimingTargetsDeletion", "ReclaimTargetsDeletionFailed", message)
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
