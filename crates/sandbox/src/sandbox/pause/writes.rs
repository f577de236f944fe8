//! The writes of each step of a pause or a resume.

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::{Step, edits, pool_template, restore::note_pull_secrets, snapshot_name};
use crate::{
    api::{BatchSandbox, SandboxPhase, SandboxSnapshot},
    sandbox::{
        blueprint, field_checks, metadata,
        observe::{Member, Observed},
        tasks::{self, Stop},
    },
    snapshot::pinning,
};

/// A saved pod is frozen, and has nothing left to finish. With 0, the API server would forget it while it runs.
const GRACE_SECONDS: u32 = 1;

/// The writes of the present step. One that changes the sandbox must be the only one of its round.
pub(in crate::sandbox) fn writes(observed: &Observed) -> Vec<Write> {
    let sandbox = &*observed.sandbox;
    let living: Vec<_> = observed
        .members()
        .filter(|member| !member.pod.is_terminating())
        .collect();
    match &observed.step {
        Step::Running(Some(snapshot)) | Step::Asked(Some(snapshot)) => {
            vec![Write::delete(&**snapshot)]
        }
        Step::Quiescing if is_quiet(observed, &living) => living
            .first()
            .map(|member| create_snapshot(observed, member))
            .into_iter()
            .collect(),
        Step::Saved(resumed) if !living.is_empty() => {
            let is_needed = sandbox.stored_phase() == Some(SandboxPhase::Pausing);
            let resumed = resumed.as_deref().filter(|_| is_needed);
            living
                .iter()
                .map(|member| if_resumable(observed, delete(member), resumed))
                .collect()
        }
        Step::Detaching(edited) => edits::patch(sandbox, edited).into_iter().collect(),
        Step::Resuming(Some(write)) => vec![write.clone()],
        _ => Vec::new(),
    }
}

/// A pool's pod must have its holder's mark, by which the sandbox finds it after it has left the pool.
fn is_quiet(observed: &Observed, living: &[&Member]) -> bool {
    let is_quiet = |member: &&Member| {
        tasks::stop(observed, member) != Stop::Awaited
            && member.grant.as_ref().is_none_or(|pod| pod.mark.is_some())
    };
    metadata::update(observed).is_none() && living.iter().all(is_quiet)
}

fn create_snapshot(observed: &Observed, member: &Member) -> Write {
    let sandbox = &*observed.sandbox;
    // The labels put it in the sandbox's shard. OpenSandbox's server knows its own snapshots by these three.
    let mut labels = sandbox.labels().clone();
    labels.retain(|key, _| {
        !["snapshot-id", "snapshot-scope", "source-sandbox-id"]
            .contains(&key.trim_start_matches("opensandbox.io/"))
    });
    let metadata = json!({"labels": labels, "annotations": pinning(&member.pod), "ownerReferences": [controlled_by(sandbox)]});
    let (name, snapshot) = (
        snapshot_name(sandbox),
        json!({"metadata": metadata, "spec": {"sandboxName": sandbox.name()}}),
    );
    match &member.grant {
        None => {
            let create = Write::create::<SandboxSnapshot>(&name, snapshot)
                .filled_from(&*member.pod, note_pull_secrets);
            if_resumable(observed, create, Some(sandbox))
        }
        Some(pod) => {
            let detached = pool_template::unchanged(member)
                .map(|template| edits::detached(sandbox, Some(template)));
            if_resumable(
                observed,
                pool_template::create_with(&name, snapshot, member, pod)
                    .filled_from(&**pod, note_pull_secrets),
                detached.as_ref(),
            )
        }
    }
}

fn delete(member: &Member) -> Write {
    let delete = member
        .grant
        .as_deref()
        .map_or_else(|| Write::delete(&*member.pod), Write::delete);
    delete.with_grace_period(GRACE_SECONDS).with_event(
        "SuccessfulDelete",
        format!("Deleted pod {}: it is saved", member.pod.name()),
    )
}

/// Withholds `write` if the API server would refuse the pod of `resumed`.
fn if_resumable(observed: &Observed, write: Write, resumed: Option<&BatchSandbox>) -> Write {
    let Some(resumed) = resumed else { return write };
    let Some((name, pod)) = blueprint::pod_object(resumed, 0, &observed.keys) else {
        return write;
    };
    let validation =
        field_checks::record(resumed).validation(&field_checks::pod_hash(&resumed.spec));
    write.if_accepted(Write::create::<PodView>(&name, pod).with_field_validation(validation))
}
