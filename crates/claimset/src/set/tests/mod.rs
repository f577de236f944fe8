//! Fixtures for the tests of the CNClaimSet controller.

mod decisions;
mod order;
mod reconciles;
mod rollouts;

use drover_api::claimset::keys;
use serde_json::{Value, json};

use super::{decide::FINALIZER, members::Replica};
use crate::testing::view;

fn set(replicas: usize) -> Value {
    json!({
        "apiVersion": "core.matrixorigin.io/v1alpha1",
        "metadata": {"name": "s", "uid": "u", "finalizers": [FINALIZER]},
        "spec": {"replicas": replicas, "template": {"spec": {"selector": {}}}},
    })
}

/// Claim `c<index>`, in the phase that `state` starts with. A claim with a higher index is newer, and so is
/// its pod. `Surge` is a pending claim that accepts only a current pod.
fn replica(index: usize, state: &str) -> Replica {
    let phase = state.trim_end_matches(" migrating");
    let metadata = json!({
        "name": format!("c{index}"),
        "uid": format!("uid{index}"),
        "creationTimestamp": format!("2026-01-01T00:00:{index:02}Z"),
        "labels": {keys::INSTANCE_ID_LABEL: "id"},
        "annotations": (phase != "Surge").then(|| json!({keys::ACCEPTS_OUTDATED_ANNOTATION: "true"})),
        "deletionTimestamp": (phase == "Deleting").then_some("2026-01-01T00:00:00Z"),
    });
    let pod = matches!(phase, "Bound" | "Outdated").then(|| view(&json!({"metadata": metadata})));
    let spec =
        json!({"selector": {}, "sourcePod": (phase != state).then(|| json!({"podName": "old"}))});
    Replica {
        claim: view(&json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})),
        pod,
        zone: None,
    }
}
