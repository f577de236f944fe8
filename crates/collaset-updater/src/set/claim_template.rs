//! From a claim template to a new PersistentVolumeClaim, or to the patch of an existing one.

use std::collections::HashSet;

use drover_core::meta::MetaExt;
use drover_runtime::{
    spec,
    template::{Object, controlled_by, without_ignored_fields},
};
use kube::core::Selector;
use serde_json::{Value, json};

use crate::{
    api::{CollaSet, keys},
    claim::{
        Claim, EXPANSION_REFUSED, KEPT_BY, SUPERSEDED, TEMPLATE_HASH, TEMPLATE_NAME, requested_size,
    },
    revision::ClaimTemplate,
};

/// A retained claim has no owner, and may carry the label by which Argo CD tracks the set. Without these
/// options, Argo CD would take the claim for a resource that was removed from Git, and delete it.
const ARGO_CD_OPTIONS: [(&str, &[&str]); 2] = [
    (
        "argocd.argoproj.io/sync-options",
        &["Prune=false", "Delete=false"],
    ),
    ("argocd.argoproj.io/compare-options", &["IgnoreExtraneous"]),
];

/// The annotations to set on a claim without an owner, given a way to read its `present` ones. Options that
/// it has already, with whatever value, stay as they are.
pub(super) fn argo_cd_annotations<'a>(present: impl Fn(&str) -> Option<&'a str>) -> Object {
    let mut annotations = Object::new();
    for (key, wanted) in ARGO_CD_OPTIONS {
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
        options.extend(wanted.iter().filter(|option| !is_set(option)));
        if options.len() > known {
            annotations.insert(key.into(), options.join(",").into());
        }
    }
    annotations
}

/// The claim of `template` for `id`.
pub(super) fn render(
    set: &CollaSet,
    selector: &Selector,
    template: &ClaimTemplate,
    id: i64,
) -> Value {
    // Fields that a claim does not have stay in, so that the API server names them.
    let mut claim = without_ignored_fields(template.written.clone());
    let part = |key: &str| {
        claim["metadata"][key]
            .as_object()
            .cloned()
            .unwrap_or_default()
    };
    let (mut labels, mut annotations) = (part("labels"), part("annotations"));
    // Whatever the selector looks at, so that a later set with that selector finds the claim.
    let selected: HashSet<_> = selector
        .clone()
        .into_iter()
        .map(|expression| spec::key_of(&expression).to_owned())
        .collect();
    let selected = set
        .template_labels()
        .into_iter()
        .filter(|(key, _)| selected.contains(key));
    labels.extend(selected.map(|(key, value)| (key, value.into())));
    labels.remove(keys::ORPHANED);
    let ours = [
        (keys::CONTROL, "true"),
        (keys::INSTANCE_ID, &id.to_string()),
        (TEMPLATE_NAME, &template.name),
        (TEMPLATE_HASH, &template.hash),
    ];
    labels.extend(ours.map(|(key, value)| (key.to_owned(), json!(value))));
    annotations.retain(|key, _| ![KEPT_BY, SUPERSEDED, EXPANSION_REFUSED].contains(&&**key));
    if set.retains_claims_when_deleted() {
        annotations.extend(argo_cd_annotations(|key| annotations.get(key)?.as_str()));
        annotations.insert(KEPT_BY.into(), set.uid_str().into());
    }
    let metadata = &mut claim["metadata"];
    metadata["generateName"] = format!("{}-{}-", set.name(), template.name).into();
    (metadata["labels"], metadata["annotations"]) = (labels.into(), annotations.into());
    metadata["ownerReferences"] = json!(Vec::from_iter(
        (!set.retains_claims_when_deleted()).then(|| controlled_by(set))
    ));
    claim
}

/// The merge patch that gives `claim` the labels, annotations and size of `new`, or `None` if it has them.
/// `new` and `old` are [rendered](render), and `old` is from the claim's source, if that is known. What
/// the template has not changed stays as others have left it.
pub(super) fn patch(claim: &Claim, old: Option<&Value>, new: &Value) -> Option<Value> {
    let mut patch = json!({});
    for part in ["labels", "annotations"] {
        let wanted = &new["metadata"][part];
        let entries = |claim: &'_ Value| {
            claim["metadata"][part]
                .as_object()
                .cloned()
                .unwrap_or_default()
        };
        for key in entries(new)
            .keys()
            .chain(old.map(entries).unwrap_or_default().keys())
        {
            let is_changed = match old {
                Some(old) => old["metadata"][part][key] != wanted[key],
                None => key != TEMPLATE_HASH && !is_bookkeeping(key),
            };
            let present = if part == "labels" {
                claim.label(key)
            } else {
                claim.annotation(key)
            };
            if is_changed && present != wanted[key].as_str() {
                patch["metadata"][part][key] = wanted[key].clone();
            }
        }
    }
    let size = requested_size(&new["spec"]);
    // Kubernetes lets an expansion that has not happened be corrected to a smaller one.
    let corrects_expansion = size < claim.size()
        && old.is_some_and(|old| requested_size(&old["spec"]) > size)
        && claim.capacity().is_some_and(|capacity| capacity < size);
    if size > claim.size() || corrects_expansion {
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
fn is_bookkeeping(key: &str) -> bool {
    key == KEPT_BY || ARGO_CD_OPTIONS.iter().any(|(options, _)| *options == key)
}
