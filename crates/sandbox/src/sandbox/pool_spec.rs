//! What a pooled sandbox keeps of its Pool's spec, for the pods that it creates after it has left the Pool.
//!
//! A sandbox leaves its Pool when it is paused, and when it has to replace a pod that had workspaces. The Pool may
//! have been edited or deleted by then. The copy is an annotation, so that one write both stores it and leaves the
//! Pool, without an edit of the spec.

use drover_api::sandbox::{BatchSandbox, PauseMode, Pool, SourceSpec};
use drover_core::{conditions::Cause, meta::MetaExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{observe::Observed, pause::pool_template};
use crate::model::{
    fork::{self, Fork, ResolvedFork},
    pause_state,
};

pub(super) const ANNOTATION: &str = "drover.dev/pool-spec";

#[derive(Deserialize, Serialize)]
struct Stored {
    /// The UID of the sandbox. Another UID shows that the manifest is a copy.
    uid: String,
    spec: SourceSpec,
}

pub(super) fn stored(sandbox: &BatchSandbox) -> Option<SourceSpec> {
    let stored: Stored = sandbox.json_annotation(ANNOTATION)?;
    (stored.uid == sandbox.uid_str()).then_some(stored.spec)
}

/// The annotation for `spec`, or `None` if there is nothing to keep.
pub(super) fn annotation(sandbox: &BatchSandbox, spec: SourceSpec) -> Option<String> {
    let uid = sandbox.uid_str().to_owned();
    (spec != SourceSpec::default()).then(|| json!(Stored { uid, spec }).to_string())
}

/// The snapshot from which `pool` starts its pods.
pub(super) fn fork_of(observed: &Observed, pool: &Pool) -> ResolvedFork {
    let (inputs, reference) = (&observed.inputs, pool.spec.snapshot_ref.as_ref());
    let is_named = |snapshot: &&_| reference.is_some_and(|it| it.name == MetaExt::name(*snapshot));
    Fork::resolve(
        reference,
        inputs.related.pool_snapshot.as_deref().filter(is_named),
        &inputs.options,
    )
}

/// What the sandbox should keep now. The template and the claim templates stay as they were first stored, so that
/// a later edit of the Pool does not reach the sandbox. The network follows the Pool's, as it does for the Pool's pods.
pub(super) fn current(observed: &Observed) -> SourceSpec {
    let stored = stored(&observed.sandbox);
    let keeps_volumes = pause_state::mode(&observed.sandbox) == PauseMode::Volumes
        || !observed.sandbox.workspaces.is_empty();
    let has_anything_to_keep = |pool: &&Pool| {
        let spec = &pool.spec;
        keeps_volumes
            || stored.is_some()
            || spec.network.is_some()
            || spec.snapshot_ref.is_some()
            || !spec.volume_claim_templates.is_empty()
    };
    let pool = observed.pool.as_deref().filter(has_anything_to_keep);
    let Some((pool, Ok(fork))) = pool.map(|pool| (pool, fork_of(observed, pool))) else {
        return stored.unwrap_or_default();
    };
    let SourceSpec {
        volume_claim_templates,
        network,
        ..
    } = fork::spec_of_pool(&pool.spec, fork.as_deref());
    if let Some(stored) = stored.filter(|it| it.template.is_some()) {
        return SourceSpec { network, ..stored };
    }
    let needs_template = keeps_volumes || !volume_claim_templates.is_empty();
    let template: Option<Value> = needs_template
        .then(|| pool_template::of_pool(observed, pool))
        .flatten();
    SourceSpec {
        template: template.as_ref().map(Into::into),
        volume_claim_templates,
        network,
    }
}

/// Refuses to let the sandbox leave its Pool while it is not known which network and volumes its pods should have.
pub(super) fn check_known(observed: &Observed) -> Result<(), Cause> {
    let pool = observed
        .pool
        .as_deref()
        .filter(|_| stored(&observed.sandbox).is_none());
    pool.map_or(Ok(()), |pool| {
        fork_of(observed, pool)
            .map(drop)
            .map_err(|it| it.cause().clone())
    })
}

/// The annotation for a sandbox that has its own pods and no template, because `kubectl replace` has removed what it
/// had kept of its Pool.
pub(super) fn recovered(observed: &Observed) -> Option<String> {
    let pool = observed
        .pool
        .as_deref()
        .filter(|_| observed.sandbox.templates.pod.is_none())?;
    let template =
        pool_template::for_sandbox(&observed.sandbox, pool_template::of_pool(observed, pool)?);
    annotation(
        &observed.sandbox,
        SourceSpec {
            template: Some((&template).into()),
            ..current(observed)
        },
    )
}
