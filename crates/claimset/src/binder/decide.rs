//! The writes that a claim needs. A binding takes three, each in a round of its own.

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use serde_json::json;

use super::{
    observe::{Observed, Standing},
    pool_pod,
};
use crate::api::{CNClaim, keys};

const FINALIZER: &str = "matrixorigin.io/cn-claim-manager";

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let (claim, plan) = (&*observed.claim, Plan::default());
    let release_all_but = |kept: &'_ str| {
        let others = observed.held.iter().filter(|pod| pod.name() != kept);
        others.map(|pod| Write::patch(&**pod, pool_pod::releasing_patch(pod, claim, now))).collect::<Vec<_>>()
    };
    match &observed.standing {
        _ if claim.is_terminating() && observed.held.is_empty() => {
            plan.write(Write::remove_finalizer(claim, FINALIZER))
        }
        Standing::Foreign => plan,
        _ if claim.is_terminating() => plan.write(release_all_but("")),
        // Before any pod is taken, or a deletion could strand it.
        _ if !claim.holds_finalizer(FINALIZER) => plan.write(Write::add_finalizer(claim, FINALIZER)),
        Standing::MayTake(pod) | Standing::Holds(pod) => match pool_pod::holding_patch(pod, claim) {
            Some(patch) => plan.write([Write::patch(&**pod, patch)]),
            None => match record_pod(claim, pod) {
                Some(record) => plan.write([record]),
                None => plan.write(release_all_but(pod.name())),
            },
        },
        Standing::Expects(deadline) => plan.wake_at(Some(*deadline).filter(|deadline| *deadline > now)),
        Standing::Refused(cause) => plan.warn([cause.clone()]),
        Standing::Waits(_) | Standing::Lost(_) => plan,
    }
}

fn record_pod(claim: &CNClaim, pod: &PodView) -> Option<Write> {
    let spec = &claim.spec;
    let pool = pod.label(keys::POOL_NAME);
    let recorded = spec.pod_name == pod.name()
        && spec.node_name == pod.spec.node_name
        && pool.is_none_or(|pool| spec.pool_name == pool && claim.label(keys::POOL_NAME) == Some(pool));
    let patch = json!({
        "metadata": {"labels": {keys::POOL_NAME: pool}},
        "spec": {"podName": pod.name(), "nodeName": pod.spec.node_name, "poolName": pool},
    });
    (!recorded).then(|| Write::patch(claim, patch))
}
