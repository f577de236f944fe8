//! Tests of the binder, which reconciles CNClaims, against the in-memory API server.

mod binding;
mod deployments;
mod failures;
mod migration;
mod node_drains;
mod pending_queue;
mod sessions;

use drover_api::claimset::keys;
use serde_json::{Value, json};

use crate::testing::{Fixture, labels};

/// Claim `a`, bound to pod `p`.
fn bound() -> Fixture {
    Fixture::binder().bound(json!({}), json!({}))
}

/// A patch that binds a pod as MatrixOne's operator does, without the annotation [`keys::BINDING_ANNOTATION`].
fn held_by(claim: &str) -> Value {
    labels(json!({keys::PHASE_LABEL: "Bound", keys::CLAIMED_BY_LABEL: claim}))
}

fn database_pod() -> Value {
    labels(json!({"matrixorigin.io/component": "CNSet"}))
}
