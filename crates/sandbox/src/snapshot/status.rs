//! Turns the decision for a snapshot into its status.

use drover_api::sandbox::{SandboxSnapshotStatus, SnapshotPhase};
use drover_core::{conditions::Editor, meta::MetaExt};

use super::{action::Action, decide::Decision, observe::Observed, stage::Stage};
use crate::reasons::FAILED;

pub(super) fn build(observed: &Observed, decision: &Decision<'_>) -> Option<SandboxSnapshotStatus> {
    let (snapshot, generation) = (&*observed.snapshot, observed.snapshot.metadata.generation);
    if snapshot.is_terminating() {
        return None;
    }
    let mut status = snapshot.status.clone().unwrap_or_default();
    status.observed_generation = generation;
    let Some((phase, readiness)) = &decision.phase else {
        for stored in status
            .conditions
            .iter_mut()
            .filter_map(|it| it.observed_generation.as_mut())
        {
            *stored = generation.unwrap_or(*stored);
        }
        return Some(status);
    };
    let is_target_stored = !matches!(decision.next.action, Some(Action::StoreTarget { .. }));
    match &decision.stage {
        Stage::Chosen {
            pod, containers, ..
        } if is_target_stored => {
            status.source_pod_name = pod.view.name().into();
            status.source_node_name.clone_from(&pod.view.spec.node_name);
            status.containers.clone_from(containers);
        }
        Stage::Succeeded(result) if *phase == SnapshotPhase::Succeed => {
            for container in &mut status.containers {
                let pushed = result
                    .containers
                    .iter()
                    .find(|pushed| pushed.name == container.container_name);
                container.image_digest = pushed
                    .map(|pushed| pushed.digest.clone())
                    .unwrap_or_default();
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
