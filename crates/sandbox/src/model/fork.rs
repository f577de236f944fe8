//! A fork is a sandbox or a Pool whose pods start from the SandboxSnapshot that its `snapshotRef` names.

use std::sync::Arc;

use drover_api::{
    sandbox::{PoolSpec, SandboxSnapshot, SnapshotPhase, SnapshotReference, SourceSpec},
    schema::RawObject,
};
use drover_core::{
    conditions::{self, Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{spec::invalid, template::PodTemplate};

use super::restore::Restore;
use crate::{
    options::SnapshotOptions,
    reasons::{self, FAILED},
};

/// What a fork takes from its snapshot.
#[derive(Debug)]
pub(crate) struct Fork {
    restore: Restore,
    /// The fields of the saved sandbox, which apply unless the fork has its own.
    pub(crate) source: SourceSpec,
    pub(crate) snapshot_uid: String,
}

/// `None` for an object without a `snapshotRef`. The error says why no pod can start from the snapshot.
pub(crate) type ResolvedFork = Result<Option<Arc<Fork>>, Readiness>;

impl Fork {
    /// `snapshot` is the one that `reference` names, if it exists.
    pub(crate) fn resolve(
        reference: Option<&SnapshotReference>,
        snapshot: Option<&SandboxSnapshot>,
        options: &SnapshotOptions,
    ) -> ResolvedFork {
        let Some(SnapshotReference { name }) = reference else {
            return Ok(None);
        };
        let waiting = |state: &str| {
            Readiness::working(
                reasons::WAITING_FOR_SNAPSHOT,
                format!("SandboxSnapshot {name} {state}"),
            )
        };
        let snapshot = snapshot.ok_or_else(|| waiting("does not exist in this namespace"))?;
        // The fork would block the deletion of this snapshot, and the sandbox needs its name for the next pause.
        if is_of_a_pause(snapshot) {
            let fault = "names the snapshot of a pause; create a SandboxSnapshot of the paused sandbox, and name that";
            return Err(Readiness::Stalled(invalid("spec.snapshotRef", fault)));
        }
        let status = snapshot.status.as_ref();
        match snapshot.stored_phase() {
            Some(SnapshotPhase::Succeed) => Ok(Some(Arc::new(Self {
                restore: Restore::from_snapshot(snapshot, options),
                source: status
                    .and_then(|it| it.source_spec.clone())
                    .unwrap_or_default(),
                snapshot_uid: snapshot.uid_str().to_owned(),
            }))),
            Some(SnapshotPhase::Failed) => {
                let failed = status.and_then(|it| conditions::find_true(&it.conditions, FAILED));
                let why = failed.map_or("", |it| &it.message);
                let message = format!("SandboxSnapshot {name} has failed: {why}");
                Err(Readiness::Stalled(Cause::new(
                    reasons::SNAPSHOT_FAILED,
                    message,
                )))
            }
            _ => Err(waiting("is not ready yet")),
        }
    }

    /// Makes the pod of `template` start with the saved files, or says why it cannot.
    pub(crate) fn restore_into(&self, template: &mut PodTemplate) -> Result<(), Cause> {
        self.restore.apply(template)?;
        // On a pod, this annotation means that its sandbox was resumed.
        template.annotations.remove(Restore::ANNOTATION);
        Ok(())
    }
}

/// Whether a sandbox has created `snapshot` for its pause. Nothing can be forked from such a snapshot.
pub(crate) fn is_of_a_pause(snapshot: &SandboxSnapshot) -> bool {
    snapshot
        .controller()
        .is_some_and(|owner| owner.kind == "BatchSandbox")
}

/// The error of an object that has no template, and gets none from its `fork`.
pub(crate) fn missing_template() -> Cause {
    invalid(
        "spec.template",
        "is required, because the snapshot does not have the template of its source",
    )
}

/// The fields that describe a Pool's pods, with those of its snapshot in place of the ones that it lacks.
pub(crate) fn spec_of_pool(pool: &PoolSpec, fork: Option<&Fork>) -> SourceSpec {
    let source = fork.map(|fork| &fork.source);
    SourceSpec {
        template: pool
            .template
            .as_ref()
            .or(source.and_then(|it| it.template.as_ref()))
            .cloned(),
        volume_claim_templates: match source {
            Some(source) if pool.volume_claim_templates.is_empty() => {
                source.volume_claim_templates.clone()
            }
            _ => pool.volume_claim_templates.clone(),
        },
        network: pool
            .network
            .as_ref()
            .or(source.and_then(|it| it.network.as_ref()))
            .cloned(),
    }
}

/// The pod template of a Pool, with the files of its snapshot.
pub(crate) fn restored_template(
    template: Option<&RawObject>,
    fork: Option<&Fork>,
) -> Result<PodTemplate, Cause> {
    let missing = || match fork {
        Some(_) => missing_template(),
        None => invalid("spec.template", "is required"),
    };
    let mut template = PodTemplate::parse(template.ok_or_else(missing)?.to_value())?;
    fork.map_or(Ok(()), |fork| fork.restore_into(&mut template))?;
    Ok(template)
}
