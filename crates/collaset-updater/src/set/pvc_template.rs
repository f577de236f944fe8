//! Renders a new PVC from its template, or the patch of an existing PVC.

use drover_core::meta::MetaExt;
use drover_runtime::template::{Object, controlled_by, without_ignored_fields};
use serde_json::{Value, json};

use super::spec::ValidatedSpec;
use crate::{
    api::{CollaSet, keys},
    model::{
        pvc::{
            EXPANSION_REFUSED, KEPT_BY, Pvc, SUPERSEDED, TEMPLATE_HASH, TEMPLATE_NAME,
            requested_size,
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

/// The annotations to set on a PVC without an owner. `present` reads the PVC's annotations. Options
/// that the PVC already has keep their values.
pub(super) fn argo_cd_annotations<'a>(present: impl Fn(&str) -> Option<&'a str>) -> Object {
    let mut annotations = Object::new();
    for (key, desired) in ARGO_CD_OPTIONS {
        let mut options: Vec<_> = present(key)
            .into_iter()
            .filter(|options| !options.is_empty())
            .collect();
        let is_set = |option: &str| {
            let name = option.split('=').next();
            present(key)
                .unwrap_or_default()
                .split(',')
                .any(|set| set.trim().split('=').next() == name)
        };
        let known = options.len();
        options.extend(desired.iter().filter(|option| !is_set(option)));
        if options.len() > known {
            annotations.insert(key.into(), options.join(",").into());
        }
    }
    annotations
}

/// The PVC of `template` for `id`.
pub(super) fn render(
    set: &CollaSet,
    spec: &ValidatedSpec,
    template: &PvcTemplate,
    id: i64,
) -> Value {
    // Unknown fields are kept, so that the API server reports them.
    let mut pvc = without_ignored_fields(template.written.clone());
    let part = |key: &str| {
        pvc["metadata"][key]
            .as_object()
            .cloned()
            .unwrap_or_default()
    };
    let (mut labels, mut annotations) = (part("labels"), part("annotations"));
    labels.extend(
        spec.selected_labels
            .iter()
            .map(|(key, value)| (key.clone(), json!(value))),
    );
    labels.remove(keys::ORPHANED);
    let managed = [
        (keys::CONTROL, "true"),
        (keys::INSTANCE_ID, &id.to_string()),
        (TEMPLATE_NAME, &template.name),
        (TEMPLATE_HASH, &template.hash),
    ];
    labels.extend(managed.map(|(key, value)| (key.to_owned(), json!(value))));
    annotations.retain(|key, _| ![KEPT_BY, SUPERSEDED, EXPANSION_REFUSED].contains(&&**key));
    if set.retains_pvcs_when_deleted() {
        annotations.extend(argo_cd_annotations(|key| annotations.get(key)?.as_str()));
        annotations.insert(KEPT_BY.into(), set.uid_str().into());
    }
    let metadata = &mut pvc["metadata"];
    metadata["generateName"] = format!("{}-{}-", set.name(), template.name).into();
    (metadata["labels"], metadata["annotations"]) = (labels.into(), annotations.into());
    metadata["ownerReferences"] = json!(Vec::from_iter(
        (!set.retains_pvcs_when_deleted()).then(|| controlled_by(set))
    ));
    pvc
}

/// The merge patch that gives `pvc` the labels, annotations and size of `new`, or `None` if it has
/// them. `new` and `old` are [rendered](render), and `old` is from the PVC's source template, if
/// that is known. Values that the template has not changed are left alone.
pub(super) fn patch(pvc: &Pvc, old: Option<&Value>, new: &Value) -> Option<Value> {
    let mut patch = json!({});
    for part in ["labels", "annotations"] {
        let desired = &new["metadata"][part];
        let entries = |pvc: &'_ Value| {
            pvc["metadata"][part]
                .as_object()
                .cloned()
                .unwrap_or_default()
        };
        for key in entries(new)
            .keys()
            .chain(old.map(entries).unwrap_or_default().keys())
        {
            let is_changed = match old {
                Some(old) => old["metadata"][part][key] != desired[key],
                None => key != TEMPLATE_HASH && !is_set_by_retention_policy(key),
            };
            let present = if part == "labels" {
                pvc.label(key)
            } else {
                pvc.annotation(key)
            };
            if is_changed && present != desired[key].as_str() {
                patch["metadata"][part][key] = desired[key].clone();
            }
        }
    }
    let size = requested_size(&new["spec"]);
    // Kubernetes lets an expansion that has not happened be corrected to a smaller one.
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
    patch["metadata"]["labels"][TEMPLATE_HASH] = new["metadata"]["labels"][TEMPLATE_HASH].clone();
    Some(patch)
}

/// Whether the retention policy governs this annotation, and not the template.
fn is_set_by_retention_policy(key: &str) -> bool {
    key == KEPT_BY || ARGO_CD_OPTIONS.iter().any(|(options, _)| *options == key)
}
