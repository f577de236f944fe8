//! Finds changes of metadata and resources that a running pod accepts, but that its processes read
//! only at their start.

use std::collections::BTreeMap;

use drover_runtime::{
    json::items,
    template::{Object, PodTemplate, text},
};
use serde_json::Value;

use super::change::{InPlaceChange, is_revision_key};

/// An annotation whose key has one of these words, in any case, is there to restart the pod when it
/// changes. kubectl's `restartedAt` and the `checksum/config` of Helm charts are the usual ones.
const RESTART_WORDS: [&str; 5] = ["checksum", "hash", "reload", "restart", "rollme"];

/// Prefixes of the annotations that network plugins and container runtimes read when they set up
/// the pod.
const SETUP_PREFIXES: [&str; 8] = [
    "cni.projectcalico.org/",
    "container.apparmor.security.beta.kubernetes.io/",
    "dev.gvisor.",
    "io.katacontainers.",
    "io.kubernetes.cri",
    "k8s.v1.cni.cncf.io/",
    "kubernetes.io/egress-bandwidth",
    "kubernetes.io/ingress-bandwidth",
];

/// Returns a changed field whose new value a running process would not see, because the update does
/// not restart the process.
pub(super) fn field_needing_restart(
    change: &InPlaceChange,
    template: &PodTemplate,
) -> Option<String> {
    if let Some(key) = change.annotations.keys().find(|key| needs_new_pod(key)) {
        return Some(format!(
            "metadata.annotations[{key:?}] (which takes effect when the pod starts)"
        ));
    }
    for list in ["containers", "initContainers"] {
        for container in containers(template, list) {
            let mut sources = read_at_start(template, list, container).into_iter();
            if let Some(field) = sources.find_map(|source| stale_field(change, container, source)) {
                let name = text(container, "name");
                return Some(format!(
                    "{field} (which container {name:?} reads at its start)"
                ));
            }
        }
    }
    None
}

/// Whether a change of this annotation has its effect only in a new pod.
fn needs_new_pod(key: &str) -> bool {
    let lowercase = key.to_lowercase();
    RESTART_WORDS.iter().any(|word| lowercase.contains(word))
        || SETUP_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

/// The field that a downward API `source` of `container` refers to, if it changes and the container is
/// not restarted after that.
fn stale_field(change: &InPlaceChange, container: &Object, source: &Value) -> Option<String> {
    let name = text(container, "name");
    if let Some(path) = source["fieldRef"]["fieldPath"].as_str() {
        let changes = refers_to(path, "metadata.labels", &change.labels)
            || refers_to(path, "metadata.annotations", &change.annotations);
        return (changes && !change.images.contains_key(name)).then(|| path.to_owned());
    }
    let reference = source["resourceFieldRef"].as_object()?;
    let resource = text(reference, "resource");
    let owner = match text(reference, "containerName") {
        "" => name,
        other => other,
    };
    let amounts = change.resources.get(owner)?;
    // The image is patched before the resources, so a container that restarts for a new image still
    // reads the old values.
    let is_restarted = owner == name && amounts.restarts(container);
    (amounts.has(resource) && !is_restarted).then(|| format!("resources.{resource}"))
}

/// Whether `path` selects one of the `changed` keys of the map called `field`. If `path` selects the
/// whole map, the keys that hold a pod's revisions are ignored, because every update changes them.
fn refers_to(path: &str, field: &str, changed: &BTreeMap<String, Option<String>>) -> bool {
    match path.strip_prefix(field) {
        Some("") => !changed.keys().all(|key| is_revision_key(key)),
        Some(key) => changed.contains_key(key.trim_matches(['[', ']', '\''])),
        None => false,
    }
}

/// The downward API sources that the container sees only at its start: environment variables, files
/// mounted with `subPath`, and all files of an init container that is not a sidecar.
fn read_at_start<'a>(
    template: &'a PodTemplate,
    list: &str,
    container: &'a Object,
) -> Vec<&'a Value> {
    let variables = items(container.get("env"));
    let mut sources: Vec<_> = variables.map(|variable| &variable["valueFrom"]).collect();
    for mount in items(container.get("volumeMounts")) {
        let has_sub_path = mount["subPath"].is_string() || mount["subPathExpr"].is_string();
        let mut volumes = items(template.spec.get("volumes"));
        if (has_sub_path || !keeps_running(list, container))
            && let Some(volume) = volumes.find(|volume| volume["name"] == mount["name"])
        {
            sources.extend(items(&volume["downwardAPI"]["items"]));
            for projection in items(&volume["projected"]["sources"]) {
                sources.extend(items(&projection["downwardAPI"]["items"]));
            }
        }
    }
    sources
}

/// The containers in `list`, which is `containers` or `initContainers`.
pub(super) fn containers<'a>(template: &'a PodTemplate, list: &str) -> Vec<&'a Object> {
    if list == "containers" {
        return template.containers.iter().collect();
    }
    let containers = items(template.spec.get(list));
    containers.filter_map(Value::as_object).collect()
}

/// Whether a container of `list` is an app container or a native sidecar.
pub(super) fn keeps_running(list: &str, container: &Object) -> bool {
    list == "containers" || text(container, "restartPolicy") == "Always"
}
