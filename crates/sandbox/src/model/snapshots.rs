//! What both the sandbox reconciler and the snapshot reconciler know about a SandboxSnapshot.
//!
//! A snapshot's Job runs the committer, a program that saves each container's files as an image. A
//! sandbox takes a snapshot in order to pause. OpenSandbox is the project that defines this API.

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
/// What follows [`TAG_PREFIX`] in the tag of an image that was saved to pause a sandbox.
/// OpenSandbox's controller uses the same text.
pub(crate) const PAUSE_TAG_INFIX: &str = "gen";

/// Whether `image` was saved in order to pause a sandbox, judging by its tag.
pub(crate) fn is_image_saved_by_pause(image: &str) -> bool {
    image.contains(&format!(":{TAG_PREFIX}{PAUSE_TAG_INFIX}"))
}

/// The `containerID` of each container, by its name.
pub(crate) type ContainerIds = BTreeMap<String, String>;

/// Refuses a pod whose object shows that its files cannot be saved. The committer checks the rest.
pub(crate) fn check_pod(pod: &PodView) -> Result<(), Cause> {
    let statuses = pod.status.container_statuses.iter();
    let mut runtimes = statuses.filter_map(|status| Some(status.container_id.split_once("://")?.0));
    let class = pod.spec.runtime_class_name.as_deref().unwrap_or_default();
    let why = if let Some(runtime) = runtimes.find(|runtime| *runtime != "containerd") {
        format!("its node runs {runtime}, and snapshots need containerd")
    } else if class.contains("gvisor") || class.contains("runsc") {
        format!(
            "its RuntimeClass is {class}, and gVisor keeps a container's files where containerd cannot read them"
        )
    } else if pod.spec.host_users == Some(false) {
        "it runs in a user namespace (hostUsers: false), so its files would get wrong owners".into()
    } else {
        return Ok(());
    };
    let message = format!("pod {} cannot be saved: {why}", pod.name());
    Err(Cause::new(reasons::UNSUPPORTED_RUNTIME, message))
}

/// The annotations that make a new snapshot save exactly the containers that `pod` has now, or else
/// fail.
pub(crate) fn target_annotations(pod: &PodView) -> Value {
    let statuses = pod.status.container_statuses.iter();
    let ids = statuses.map(|status| (status.name.clone(), status.container_id.clone()));
    json!({POD_ANNOTATION: pod.uid_str(), CONTAINERS_ANNOTATION: json!(ids.collect::<ContainerIds>()).to_string()})
}

/// The image reference with which a node pulls the saved `container`.
pub(crate) fn pinned_image(snapshot: &SandboxSnapshot, container: &ContainerSnapshot) -> String {
    let (image, digest) = (&container.image_uri, &container.image_digest);
    if snapshot.annotation(PULLABLE_ANNOTATION) == Some("true") && !digest.is_empty() {
        return format!("{image}@{digest}");
    }
    image.clone()
}

pub(crate) fn not_configured() -> Cause {
    let message = "the controller was started without --snapshot-registry";
    Cause::new(reasons::REGISTRY_NOT_CONFIGURED, message)
}
