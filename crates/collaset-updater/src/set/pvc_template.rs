//! Renders a PVC from one of a CollaSet's `volumeClaimTemplates`, or the patch that makes an
//! existing PVC match its template.

use drover_core::meta::MetaExt;
use drover_runtime::{
    pvc,
    template::{Object, controlled_by},
};
use serde_json::{Value, json};

use super::spec::ValidatedSpec;
use crate::{
    api::{CollaSet, keys},
    model::{
        pvc::{
            EXPANSION_REFUSED_ANNOTATION, KEPT_BY_ANNOTATION, Pvc, SUPERSEDED_ANNOTATION,
            TEMPLATE_HASH_LABEL, TEMPLATE_NAME_LABEL, requested_size,
        },
        revision::PvcTemplate,
    },
};

/// A retained PVC has no owner, and may carry the label by which Argo CD tracks the set. Without
/// these options, Argo CD would take the PVC for a resource that was removed from Git, and delete
/// it.
const ARGO_CD_OPTIONS: [(&str, &[&str]); 2] = [
    (
        "argocd.argoproj.io/sync-options",
        &["Prune=false", "Delete=false"],
    ),
    ("argocd.argoproj.io/compare-options", &["IgnoreExtraneous"]),
];

/// The Argo CD annotations that a PVC without an owner still lacks. `get` reads an annotation of
/// the PVC. Options that the PVC already has keep their values.
pub(super) fn argo_cd_annotations<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Object {
    let mut annotations = Object::new();
    for (key, desired) in ARGO_CD_OPTIONS {
        let existing = get(key).unwrap_or_default();
        let is_set = |option: &str| {
            let mut names = existing.split(',').map(|set| set.trim().split('=').next());
            names.any(|name| name == option.split('=').next())
        };
        let missing = Vec::from_iter(desired.iter().copied().filter(|option| !is_set(option)));
        if !missing.is_empty() {
            let separator = if existing.is_empty() { "" } else { "," };
            let options = format!("{existing}{separator}{}", missing.join(","));
            annotations.insert(key.into(), options.into());
        }
    }
    annotations
}

/// A copy of the labels or the annotations of a rendered PVC.
fn metadata_map(pvc: &Value, field: &str) -> Object {
    let map = pvc["metadata"][field].as_object();
    map.cloned().unwrap_or_default()
}

/// The PVC of `template` for the replica with the given `id`.
pub(super) fn render(
    set: &CollaSet,
    spec: &ValidatedSpec,
    template: &PvcTemplate,
    id: i64,
) -> Value {
    let id = id.to_string();
    let selected = spec.selected_labels.iter();
    let labels = selected.map(|(key, value)| (&**key, &**value)).chain([
        (keys::CONTROL_LABEL, "true"),
        (keys::INSTANCE_ID_LABEL, &id),
        (TEMPLATE_NAME_LABEL, &template.name),
        (TEMPLATE_HASH_LABEL, &template.hash),
    ]);
    let mut pvc = pvc::from_template(template.written.clone(), labels);
    let mut labels = metadata_map(&pvc, "labels");
    labels.remove(keys::ORPHANED_LABEL);
    let mut annotations = metadata_map(&pvc, "annotations");
    annotations.retain(|key, _| {
        ![
            KEPT_BY_ANNOTATION,
            SUPERSEDED_ANNOTATION,
            EXPANSION_REFUSED_ANNOTATION,
        ]
        .contains(&&**key)
    });
    let mut owners = Vec::new();
    if set.retains_pvcs_when_deleted() {
        annotations.extend(argo_cd_annotations(|key| annotations.get(key)?.as_str()));
        annotations.insert(KEPT_BY_ANNOTATION.into(), set.uid_str().into());
    } else {
        owners.push(controlled_by(set));
    }
    let metadata = &mut pvc["metadata"];
    metadata["generateName"] = format!("{}-{}-", set.name(), template.name).into();
    (metadata["labels"], metadata["annotations"]) = (labels.into(), annotations.into());
    metadata["ownerReferences"] = json!(owners);
    pvc
}

/// The merge patch that gives `pvc` the labels, annotations and size of `new`, or `None` if it has
/// them. `new` and `old` are [rendered](render), and `old` is from the template that the PVC last
/// matched, if that is known. Values that the template has not changed are left alone.
pub(super) fn patch(pvc: &Pvc, old: Option<&Value>, new: &Value) -> Option<Value> {
    let mut patch = json!({});
    for part in ["labels", "annotations"] {
        let desired = &new["metadata"][part];
        let old_entries = old.map(|old| metadata_map(old, part)).unwrap_or_default();
        for key in metadata_map(new, part).keys().chain(old_entries.keys()) {
            let is_changed = match old {
                Some(old) => old["metadata"][part][key] != desired[key],
                None => key != TEMPLATE_HASH_LABEL && !is_set_by_retention_policy(key),
            };
            let actual = if part == "labels" {
                pvc.label(key)
            } else {
                pvc.annotation(key)
            };
            if is_changed && actual != desired[key].as_str() {
                patch["metadata"][part][key] = desired[key].clone();
            }
        }
    }
    let size = requested_size(&new["spec"]);
    // Kubernetes lets a user lower the requested size while an expansion has not succeeded.
    let corrects_expansion = size < pvc.size()
        && old.is_some_and(|old| requested_size(&old["spec"]) > size)
        && pvc.capacity().is_some_and(|capacity| capacity < size);
    if size > pvc.size() || corrects_expansion {
        patch["spec"]["resources"]["requests"]["storage"] =
            new["spec"]["resources"]["requests"]["storage"].clone();
    }
    if patch == json!({}) {
        return None;
    }
    patch["metadata"]["labels"][TEMPLATE_HASH_LABEL] =
        new["metadata"]["labels"][TEMPLATE_HASH_LABEL].clone();
    Some(patch)
}

/// Whether the retention policy governs this annotation, and not the template.
fn is_set_by_retention_policy(key: &str) -> bool {
    key == KEPT_BY_ANNOTATION || ARGO_CD_OPTIONS.iter().any(|(options, _)| *options == key)
}
