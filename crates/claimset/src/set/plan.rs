//! Turns a set's decision into writes.

use drover_api::claimset::keys;
use drover_runtime::{Plan, Write, names};

use super::{
    decide::{Decision, FINALIZER},
    observe::Observed,
    render,
};

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    let (set, changes) = (&*observed.set, &decision.changes);
    let mut plan = Plan::default().warn(decision.spec_error.clone());
    if changes.add_finalizer {
        plan = plan.write(Write::add_finalizer(set, FINALIZER));
    }
    if changes.remove_finalizer {
        plan = plan.write(Write::remove_finalizer(set, FINALIZER));
    }
    let creates = changes.create.iter().map(|new| {
        let create = render::create(set, new, observed.binder_shard.as_ref());
        if changes.confirm_set_exists {
            create.if_alive(set)
        } else {
            create
        }
    });
    let annotations = changes
        .accept_outdated
        .iter()
        .map(|&(claim, value)| Write::annotate(claim, keys::ACCEPTS_OUTDATED, value));
    let recount = changes
        .recount
        .as_ref()
        .map(|recount| Write::annotate(recount.pod, keys::CLAIMS_HASH, Some(&recount.hash)));
    plan.write(changes.delete.iter().copied().map(Write::delete))
        .write(
            changes
                .orphan
                .iter()
                .map(|claim| render::orphan(set, claim)),
        )
        .write(changes.adopt.iter().map(|claim| render::adopt(set, claim)))
        .write(changes.renew_salt.then(|| names::renew_salt(set)))
        .slow_start(creates)
        .write(annotations)
        .write(recount)
}
