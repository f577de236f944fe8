//! Turns the decision for a snapshot into its status.

use drover_api::sandbox::{SandboxSnapshotStatus, SnapshotPhase};
use drover_core::{conditions::Editor, meta::MetaExt};

use super::{decide::Decision, observe::Observed, stage::SnapshotStage};
use crate::reasons::FAILED;

pub(super) fn build(observed: &Observed, decision: &Decision<'_>) -> Option<SandboxSnapshotStatus> {
    let (snapshot, generation) = (&*observed.snapshot, observed.snapshot.metadata.generation);
    if snapshot.is_terminating() {
        return None;
    }
    let mut status = snapshot.status.clone().unwrap_or_default();
    status.observed_generation = generation;
    let Some((phase, readiness)) = &decision.phase else {
        for condition in &mut status.conditions {
            if let Some(stored) = &mut condition.observed_generation {
                *stored = generation.unwrap_or(*stored);
            }
        }
        return Some(status);
    };
    match &decision.stage {
        SnapshotStage::Chosen(target, containers) if target.is_stored_in(snapshot) => {
            status.source_pod_name = target.pod.view.name().into();
            status.source_node_name = target.pod.view.spec.node_name.clone();
            status.containers.clone_from(containers);
            status.source_spec = observed.source.as_ref().and_then(|it| it.spec.clone());
        }
        SnapshotStage::Copying(source) if *phase == SnapshotPhase::Succeed => {
            status.containers = source.containers().to_vec();
            status.source_spec = source.status.as_ref().and_then(|it| it.source_spec.clone());
        }
        SnapshotStage::Succeeded(result) if *phase == SnapshotPhase::Succeed => {
            for container in &mut status.containers {
                let name = &container.container_name;
                let pushed = result.containers.iter().find(|it| it.name == *name);
                container.image_digest = pushed.map(|it| it.digest.clone()).unwrap_or_default();
            }
        }
        _ => {}
    }
    status.phase = Some(*phase);
    let mut conditions = Editor::sparse(&mut status.conditions, generation, decision.now);
    conditions.set(FAILED, *phase == SnapshotPhase::Failed, readiness.cause());
    conditions.readiness(readiness);
    Some(status)
}
