//! What both a pause and the snapshot reconciler need to know about a SandboxSnapshot.

use std::collections::BTreeMap;

use drover_api::sandbox::{ContainerSnapshot, SandboxSnapshot};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use serde_json::{Value, json};

use crate::reasons;

/// This annotation is `true` if the digests are those of manifests. OpenSandbox's committer reports
/// local image IDs.
pub(crate) const PULLABLE_ANNOTATION: &str = "drover.dev/pullable-digests";
/// The annotation with the UID of the pod to save.
pub(crate) const POD_ANNOTATION: &str = "drover.dev/source-pod-uid";
/// The annotation with a JSON object that holds the `containerID` of each container to save.
pub(crate) const CONTAINERS_ANNOTATION: &str = "drover.dev/source-containers";
pub(crate) const CONTAINERD: &str = "containerd://";
/// How the tag of every saved image starts.
pub(crate) const TAG_PREFIX: &str = "snap-";
/// What follows [`TAG_PREFIX`] in the image of a pause, also under OpenSandbox's controller.
pub(crate) const PAUSE_TAG_LABEL: &str = "gen";

/// Whether `image` was saved by a pause.
pub(crate) fn is_pause_image(image: &str) -> bool {
    image.contains(&format!(":{TAG_PREFIX}{PAUSE_TAG_LABEL}"))
}

/// The `containerID` of each container, by its name.
pub(crate) type ContainerIds = BTreeMap<String, String>;

/// Refuses a pod whose object shows that its files cannot be saved. The committer checks the rest.
pub(crate) fn check_pod(pod: &PodView) -> Result<(), Cause> {
    let refuse = |why: String| {
        Err(Cause::new(
            reasons::UNSUPPORTED_RUNTIME,
            format!("pod {} cannot be saved: {why}", pod.name()),
        ))
    };
    let ids = pod
        .status
        .container_statuses
        .iter()
        .map(|container| &container.container_id);
    let mut foreign = ids.filter(|id| !id.starts_with(CONTAINERD));
    if let Some((runtime, _)) = foreign.find_map(|id| id.split_once("://")) {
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

/// The annotations that make a new snapshot save exactly the containers that `pod` has now, or else
/// fail.
pub(crate) fn target_annotations(pod: &PodView) -> Value {
    let ids = pod
        .status
        .container_statuses
        .iter()
        .map(|it| (it.name.clone(), it.container_id.clone()));
    json!({POD_ANNOTATION: pod.uid_str(), CONTAINERS_ANNOTATION: json!(ids.collect::<ContainerIds>()).to_string()})
}

/// The image reference with which a node pulls the saved `container`.
pub(crate) fn pinned_image(snapshot: &SandboxSnapshot, container: &ContainerSnapshot) -> String {
    match snapshot.annotation(PULLABLE_ANNOTATION) == Some("true")
        && !container.image_digest.is_empty()
    {
        true => format!("{}@{}", container.image_uri, container.image_digest),
        false => container.image_uri.clone(),
    }
}

pub(crate) fn not_configured() -> Cause {
    Cause::new(
        reasons::REGISTRY_NOT_CONFIGURED,
        "the controller was started without --snapshot-registry",
    )
}
