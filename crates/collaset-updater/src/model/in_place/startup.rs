//! Finds changes of metadata and resources that a running pod accepts, but that its processes read
//! only at their start.

use std::collections::BTreeMap;

use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::Value;

use super::resize::Amounts;
use crate::api::keys;

/// An annotation whose key has one of these words, in any case, is there to restart the pod when it
/// changes. kubectl's `restartedAt` and the `checksum/config` of Helm charts are the usual ones.
const RESTART_WORDS: [&str; 5] = ["checksum", "hash", "reload", "restart", "rollme"];

/// Prefixes of the annotations that network plugins and container runtimes read when they set up
/// the pod.
const SANDBOX_ANNOTATIONS: [&str; 8] = [
    "cni.projectcalico.org/",
    "container.apparmor.security.beta.kubernetes.io/",
    "dev.gvisor.",
    "io.katacontainers.",
    "io.kubernetes.cri",
    "k8s.v1.cni.cncf.io/",
    "kubernetes.io/egress-bandwidth",
    "kubernetes.io/ingress-bandwidth",
];

/// The fields that an in-place update changes.
pub(super) struct Changed<'a> {
    pub(super) images: &'a BTreeMap<String, String>,
    pub(super) resources: &'a BTreeMap<String, Amounts>,
    pub(super) labels: &'a BTreeMap<String, Option<String>>,
    pub(super) annotations: &'a BTreeMap<String, Option<String>>,
}

impl Changed<'_> {
    /// A changed field that a process in a pod of `template` would not see, because the update does
    /// not restart that process.
    pub(super) fn field_needing_restart(&self, template: &PodTemplate) -> Option<String> {
        let is_read_at_start = |key: &&String| {
            RESTART_WORDS
                .iter()
                .any(|word| key.to_lowercase().contains(word))
                || SANDBOX_ANNOTATIONS
                    .iter()
                    .any(|prefix| key.starts_with(prefix))
        };
        if let Some(key) = self.annotations.keys().find(is_read_at_start) {
            return Some(format!(
                "metadata.annotations[{key:?}] (which takes effect when the pod starts)"
            ));
        }
        ["containers", "initContainers"]
            .into_iter()
            .find_map(|list| {
                containers(template, list)
                    .into_iter()
                    .find_map(|container| {
                        let runs_once = list == "initContainers"
                            && text(container, "restartPolicy") != "Always";
                        let mut sources = read_at_start(template, container, runs_once);
                        let field =
                            sources.find_map(|source| self.stale_field(container, source))?;
                        Some(format!(
                            "{field} (which container {:?} reads at its start)",
                            text(container, "name")
                        ))
                    })
            })
    }

    /// The field that a downward API `source` of `container` refers to, if it changes and the
    /// container is not restarted after that.
    fn stale_field(&self, container: &Object, source: &Value) -> Option<String> {
        let name = text(container, "name");
        if let Some(path) = source["fieldRef"]["fieldPath"].as_str() {
            let changes = refers_to(path, "metadata.labels", self.labels)
                || refers_to(path, "metadata.annotations", self.annotations);
            return (changes && !self.images.contains_key(name)).then(|| path.to_owned());
        }
        let reference = source["resourceFieldRef"].as_object()?;
        let resource = text(reference, "resource");
        let owner = Some(text(reference, "containerName"))
            .filter(|owner| !owner.is_empty())
            .unwrap_or(name);
        let amounts = self
            .resources
            .get(owner)
            .filter(|amounts| amounts.has(resource))?;
        // A new image does not help: the resize is a later write.
        (owner != name || !amounts.restart(container)).then(|| format!("resources.{resource}"))
    }
}

/// Whether `path` is one of the `changed` keys of the map called `field`, or that whole map. The
/// labels and annotations that record a pod's revisions change in every update, and count only when
/// they are named.
fn refers_to(path: &str, field: &str, changed: &BTreeMap<String, Option<String>>) -> bool {
    let is_record = |key: &String| {
        [keys::REVISION, keys::DECORATIONS].contains(&&**key)
            || key.starts_with(keys::DECORATION_PREFIX)
    };
    match path.strip_prefix(field) {
        Some("") => !changed.keys().all(is_record),
        Some(key) => changed.contains_key(key.trim_matches(['[', ']', '\''])),
        None => false,
    }
}

/// The downward API sources of the container's variables, and of its files that are not refreshed:
/// those under a `subPath`, and all of them if the container `runs_once`.
fn read_at_start<'a>(
    template: &'a PodTemplate,
    container: &'a Object,
    runs_once: bool,
) -> impl Iterator<Item = &'a Value> {
    let list = |value: Option<&'a Value>| value.and_then(Value::as_array).into_iter().flatten();
    let is_fixed = move |mount: &&Value| {
        runs_once || mount["subPath"].is_string() || mount["subPathExpr"].is_string()
    };
    let volumes = list(container.get("volumeMounts"))
        .filter(is_fixed)
        .filter_map(move |mount| {
            list(template.spec.get("volumes")).find(|volume| volume["name"] == mount["name"])
        });
    let files = volumes
        .flat_map(move |volume| {
            [volume]
                .into_iter()
                .chain(list(volume["projected"].get("sources")))
        })
        .flat_map(move |source| list(source["downwardAPI"].get("items")));
    list(container.get("env"))
        .map(|variable| &variable["valueFrom"])
        .chain(files)
}

pub(super) fn containers<'a>(template: &'a PodTemplate, list: &str) -> Vec<&'a Object> {
    if list == "containers" {
        return template.containers.iter().collect();
    }
    template
        .spec
        .get(list)
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object)
        .collect()
}
