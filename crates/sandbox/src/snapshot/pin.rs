//! The pod and the containers that a snapshot saves, as its annotations store them.
//!
//! Users can write these annotations. So each is compared with the sandbox's own pod, and can only narrow
//! the choice.

use std::collections::BTreeMap;

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{FINALIZER, volumes};
use crate::{
    api::{BatchSandbox, SandboxSnapshot, SnapshotPhase},
    sandbox::SourcePod,
};

/// The pod's UID.
pub(super) const POD_ANNOTATION: &str = "drover.dev/source-pod-uid";
/// A JSON object with the `containerID` of each container to save.
const CONTAINERS_ANNOTATION: &str = "drover.dev/source-containers";
/// A pause's snapshot has this from before its commit Job is made, until its deletion has thawed the pod.
const FROZEN_ANNOTATION: &str = "drover.dev/keeps-frozen";

pub(super) const CONTAINERD: &str = "containerd://";
const UNSUPPORTED: &str = "UnsupportedRuntime";

/// The `containerID` of each container, by its name.
pub(super) type ContainerIds = BTreeMap<String, String>;

/// Refuses a pod whose object shows that its files cannot be saved. The committer checks the rest.
pub(crate) fn check_pod(pod: &PodView) -> Result<(), Cause> {
    let refuse = |why: String| {
        Err(Cause::new(
            UNSUPPORTED,
            format!("pod {} cannot be saved: {why}", pod.name()),
        ))
    };
    let mut ids = pod
        .status
        .container_statuses
        .iter()
        .map(|container| &container.container_id);
    if let Some((runtime, _)) =
        ids.find_map(|id| id.split_once("://").filter(|_| !id.starts_with(CONTAINERD)))
    {
        return refuse(format!(
            "its node runs {runtime}, and snapshots need containerd"
        ));
    }
    let is_gvisor = |class: &&str| class.contains("gvisor") || class.contains("runsc");
    if let Some(class) = pod.spec.runtime_class_name.as_deref().filter(is_gvisor) {
        return refuse(format!(
            "its RuntimeClass is {class}, and gVisor keeps a container's files where containerd cannot read them"
        ));
    }
    if pod.spec.host_users == Some(false) {
        return refuse(
            "it runs in a user namespace (hostUsers: false), so its files would get wrong owners"
                .into(),
        );
    }
    Ok(())
}

/// The IDs of the containers called `names`, which must run and be those that the snapshot has stored.
pub(super) fn container_ids<'a>(
    snapshot: &SandboxSnapshot,
    pod: &PodView,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<ContainerIds, Cause> {
    check_pod(pod)?;
    let stored = stored_ids(snapshot).unwrap_or_default();
    let id = |name: &String| {
        let running = pod
            .container_status(name)
            .filter(|status| status.state.is_running());
        let lost = |what| {
            Cause::new(
                "ContainerEnded",
                format!("container {name:?} of pod {} {what}", pod.name()),
            )
        };
        match running.map(|status| &status.container_id) {
            None => Err(lost("is not running")),
            Some(id) if stored.get(name).is_some_and(|stored| stored != id) => Err(lost(
                "has been replaced since the snapshot was requested, so its files are gone",
            )),
            Some(id) => Ok((name.clone(), id.clone())),
        }
    };
    names.into_iter().map(id).collect()
}

/// The annotations with which a new snapshot saves the containers that `pod` has now, or fails.
pub(crate) fn pinning(pod: &PodView) -> Value {
    let ids = pod
        .status
        .container_statuses
        .iter()
        .map(|it| (it.name.clone(), it.container_id.clone()));
    json!({POD_ANNOTATION: pod.uid_str(), CONTAINERS_ANNOTATION: json!(ids.collect::<ContainerIds>()).to_string()})
}

/// `None` until they are stored. A snapshot that an earlier release began has none.
pub(super) fn stored_ids(snapshot: &SandboxSnapshot) -> Option<ContainerIds> {
    snapshot.json_annotation(CONTAINERS_ANNOTATION)
}

/// The write that stores the choice, with the finalizer; `None` if it is stored.
pub(super) fn store(
    snapshot: &SandboxSnapshot,
    sandbox: &BatchSandbox,
    pod: &SourcePod,
    ids: &ContainerIds,
) -> Option<Write> {
    let is_pause = is_for_pause(snapshot, sandbox);
    if snapshot.annotation(POD_ANNOTATION) == Some(pod.view.uid_str())
        && stored_ids(snapshot).as_ref() == Some(ids)
        && snapshot.annotation(volumes::CHOSEN_ANNOTATION).is_some() == is_pause
        && !keeps_frozen(snapshot)
    {
        return None;
    }
    let others = snapshot
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|held| *held != FINALIZER);
    let annotations = json!({
        POD_ANNOTATION: pod.view.uid_str(),
        CONTAINERS_ANNOTATION: json!(ids).to_string(),
        FROZEN_ANNOTATION: null,
        volumes::UNSAVED_ANNOTATION: null,
        volumes::CHOSEN_ANNOTATION: is_pause.then(|| volumes::criteria(ids, pod)),
    });
    let finalizers: Vec<_> = others.chain([FINALIZER]).collect();
    let write = Write::patch(
        snapshot,
        json!({"metadata": {"annotations": annotations, "finalizers": finalizers}}),
    );
    // The caches do not hold a pod's volumes.
    Some(match &pod.pool_pod {
        _ if !is_pause => write,
        Some(pod) => write.filled_from(&**pod, volumes::choose),
        None => write.filled_from(&*pod.view, volumes::choose),
    })
}

pub(super) fn is_for_pause(snapshot: &SandboxSnapshot, sandbox: &BatchSandbox) -> bool {
    snapshot
        .controller()
        .is_some_and(|owner| owner.uid == sandbox.uid_str())
}

/// Whether its commit Job is to leave the pod frozen.
pub(super) fn keeps_frozen(snapshot: &SandboxSnapshot) -> bool {
    snapshot.annotation(FROZEN_ANNOTATION).is_some()
}

/// Whether its pod is frozen for a pause, or is about to be.
pub(super) fn holds_frozen(snapshot: &SandboxSnapshot) -> bool {
    keeps_frozen(snapshot)
        && !snapshot.containers().is_empty()
        && snapshot.stored_phase() != Some(SnapshotPhase::Failed)
}

pub(super) fn set_keeps_frozen(snapshot: &SandboxSnapshot, keeps: bool) -> Write {
    Write::patch(
        snapshot,
        json!({"metadata": {"annotations": {FROZEN_ANNOTATION: keeps.then_some("true")}}}),
    )
}
