//! Turns the decision about a CNPool into writes, a warning and a deadline.

use drover_api::claimset::{CNPool, keys::SURGE_POD_ANNOTATION};
use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, Plan, Write, names, template::controlled_by};
use serde_json::json;

use super::{
    decide::{Decision, NewPod},
    observe::Observed,
};
use crate::model::PoolPod;

pub(super) fn plan(observed: &Observed, Decision { changes, .. }: &Decision<'_>) -> Plan {
    let pool = &*observed.pool;
    let deletions = changes.deletions.iter().map(|(pod, why)| {
        let message = format!("Deleted pod {}: {why}", pod.name());
        Write::delete(*pod).with_event(crate::reasons::SUCCESSFUL_DELETE, message)
    });
    let former_surge_pods = changes.former_surge_pods.iter();
    let plan = Plan::default()
        .warn(observed.revisions.newest.clone().err())
        .requeue_at(changes.deadlines.iter().copied().min())
        .write(deletions)
        .write(former_surge_pods.map(|pod| Write::annotate(*pod, SURGE_POD_ANNOTATION, None)));
    if changes.renews_names {
        return plan.write([names::renew_salt(pool)]);
    }
    plan.slow_start(changes.new_pods.iter().map(|pod| create(pool, pod)))
}

fn create(
    pool: &CNPool,
    NewPod {
        name,
        revision,
        is_surge,
    }: &NewPod<'_>,
) -> Write {
    let mut pod = revision.pod_template.to_value();
    let mut metadata = json!({"ownerReferences": [controlled_by(pool)]});
    if *is_surge {
        metadata["annotations"] = json!({SURGE_POD_ANNOTATION: "true"});
    }
    json_patch::merge(&mut pod, &json!({"metadata": metadata}));
    // The tag keeps a refusal of the template on trial from delaying the pods of the other.
    Write::create::<PoolPod>(name, pod)
        .with_field_validation(FieldValidation::Strict)
        .tagged(&revision.hash)
}
