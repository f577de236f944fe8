//! A StatefulSet's pods and PVCs get the labels that a CollaSet gives its own, so that the CollaSet adopts them.

use drover_api::collaset::keys;
use drover_collaset_controller::preview;
use drover_core::quantity;
use serde_json::{Value, json};

use super::{Conversion, ConvertError, Step, rounded_down};
use crate::object::{Fields, Object};

const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// `pods` and `revisions` are the StatefulSet's, and `pvcs` are all of its namespace.
pub(crate) fn from_stateful_set(
    source: &Object,
    pods: &[Object],
    pvcs: &[Object],
    revisions: &[Object],
) -> Result<Conversion, ConvertError> {
    let (mut conversion, name) = (Conversion::of(source)?, source.name());
    if source.count("/spec/ordinals/start") != 0 {
        return Err(ConvertError::Ordinals);
    }
    // The CollaSet takes the pods for those of its template.
    let is_outdated =
        |pod: &Object| pod.label(keys::REVISION_LABEL) != source.text("/status/updateRevision");
    if source.has_stale_status() || pods.iter().any(is_outdated) {
        return Err(ConvertError::RollingOut);
    }
    conversion.merge(json!({"spec": spec(source)}));
    replace_label_references(&mut conversion.set["spec"]["template"]);

    let revision = preview::first_revision_name(&conversion.set)?;
    let own_labels = |id: u32| {
        format!(
            "{}=true {}={id}",
            keys::CONTROL_LABEL,
            keys::INSTANCE_ID_LABEL
        )
    };
    // The selectors make a second run of the script skip the pods that are gone or are labelled already.
    let old_revision = format!(
        "{}={}",
        keys::REVISION_LABEL,
        source.text("/status/updateRevision")
    );
    let label_pod = |pod: &Object| {
        let (labels, pod) = (own_labels(ordinal(pod.name(), name)?), pod.name());
        let selectors = format!("--field-selector metadata.name={pod} -l {old_revision}");
        Some(format!(
            "kubectl label --overwrite pods {selectors} {labels} {}={revision}",
            keys::REVISION_LABEL
        ))
    };
    let mut label_pvcs = Vec::new();
    for template in source.list("/spec/volumeClaimTemplates") {
        let volume = template.text("/metadata/name");
        // No template has the hash `adopted`, so the controller compares the PVC with its template by their fields.
        let of_template = format!(
            "{}={volume} {}=adopted",
            keys::PVC_TEMPLATE_NAME_LABEL,
            keys::PVC_TEMPLATE_HASH_LABEL
        );
        for pvc in pvcs {
            // A PVC's name has only harmless characters, and so has a `volume` that is part of one.
            let Some(id) = ordinal(pvc.name(), &format!("{volume}-{name}")) else {
                continue;
            };
            conversion.notes.extend(compare(pvc, &template["spec"])?);
            let labels = format!(
                "{} {of_template}{}",
                own_labels(id),
                selected_labels(source)
            );
            label_pvcs.push(format!(
                "kubectl label --overwrite pvc {} {labels}",
                pvc.name()
            ));
        }
    }
    let delete_revisions = revisions.iter().map(|it| {
        format!(
            "kubectl delete controllerrevision {} --ignore-not-found",
            it.name()
        )
    });
    let delete = [format!(
        "kubectl delete statefulset {name} --cascade=orphan --ignore-not-found"
    )]
    .into_iter()
    .chain(delete_revisions);
    conversion.steps.extend([
        Step::new("Label the PVCs.", label_pvcs),
        Step::new(
            "Delete the StatefulSet and its revisions. The pods and the PVCs stay.",
            delete,
        ),
        Step::new(
            "Label the pods, so that they are kept.",
            pods.iter().filter_map(label_pod),
        ),
        Step::create(source),
    ]);
    conversion.notes.push(format!("New pods lack the labels {POD_NAME_LABEL} and {POD_INDEX_LABEL}. A Service that selects one must select {} instead.", keys::INSTANCE_ID_LABEL));
    if source.text("/spec/podManagementPolicy") != "Parallel" {
        conversion.notes.push("A CollaSet creates its pods at once, and does not update them in the order of their numbers.".into());
    }
    Ok(conversion)
}

/// The part of the CollaSet's spec that only a StatefulSet has.
fn spec(source: &Object) -> Value {
    let spec = source.at("/spec");
    let rolling = spec.at("/updateStrategy/rollingUpdate");
    let rolling_update = json!({
        "maxUnavailable": rounded_down(&rolling["maxUnavailable"], spec.count("/replicas")).max(1),
        "byPartition": (rolling.count("/partition") > 0).then(|| json!({"partition": rolling["partition"]})),
        "byLabel": (spec.text("/updateStrategy/type") == "OnDelete").then(|| json!({})),
    });
    let claim = |template: &Value| {
        let mut claim = json!({"metadata": template["metadata"], "spec": template["spec"]});
        json_patch::merge(
            &mut claim,
            &json!({"metadata": {"creationTimestamp": null}}),
        );
        claim
    };
    let claims = Vec::from_iter(spec.list("/volumeClaimTemplates").iter().map(claim));
    json!({
        "serviceName": Some(spec.text("/serviceName")).filter(|name| !name.is_empty()),
        // The controller's default could be a policy that lets an adopted PVC go.
        "claimUpdatePolicy": "Patch",
        "namingStrategy": {"podNamingSuffixPolicy": "PersistentSequence"},
        "updateStrategy": {"rollingUpdate": rolling_update},
        "scaleStrategy": {"persistentVolumeClaimRetentionPolicy": spec["persistentVolumeClaimRetentionPolicy"]},
        "volumeClaimTemplates": (!claims.is_empty()).then_some(claims),
    })
}

/// Fails if the controller could not make `pvc` match the `desired` spec, and returns a note if it would expand it.
fn compare(pvc: &Object, desired: &Value) -> Result<Option<String>, ConvertError> {
    if let Some(field) = preview::differing_pvc_field(&pvc.json, desired)? {
        return Err(ConvertError::DifferentPvc {
            pvc: pvc.name().to_owned(),
            field,
        });
    }
    let size = |spec: &Value| quantity::of_json(spec.at("/resources/requests/storage"));
    let is_smaller = size(pvc.at("/spec")) < size(desired);
    Ok(is_smaller.then(|| {
        format!(
            "PVC {} is smaller than its template, and will be expanded.",
            pvc.name()
        )
    }))
}

/// The number in `name`, if that is `<prefix>-<number>`.
fn ordinal(name: &str, prefix: &str) -> Option<u32> {
    let digits = name.strip_prefix(prefix)?.strip_prefix('-')?;
    digits
        .parse()
        .ok()
        .filter(|number: &u32| number.to_string() == digits)
}

/// The template's labels that the selector needs, as arguments. A set adopts only the PVCs that its selector
/// matches, and a PVC that was made by hand or restored may lack them.
fn selected_labels(source: &Object) -> String {
    let selector = source.at("/spec/selector");
    let is_selected = |key: &str| {
        selector["matchLabels"][key].is_string()
            || selector
                .list("/matchExpressions")
                .iter()
                .any(|it| it["key"] == key)
    };
    let labels = source
        .at("/spec/template/metadata/labels")
        .as_object()
        .into_iter()
        .flatten();
    let selected = labels.filter(|(key, _)| is_selected(key));
    selected
        .map(|(key, value)| format!(" {key}={}", value.text("")))
        .collect()
}

/// Points the downward API at fields that a CollaSet's pod has too, and that have the same values.
fn replace_label_references(value: &mut Value) {
    let label = |key: &str| format!("metadata.labels['{key}']");
    match value {
        Value::Object(fields) => {
            match fields.get_mut("fieldPath") {
                Some(path) if *path == label(POD_NAME_LABEL) => *path = "metadata.name".into(),
                Some(path) if *path == label(POD_INDEX_LABEL) => {
                    *path = label(keys::INSTANCE_ID_LABEL).into()
                }
                _ => {}
            }
            fields.values_mut().for_each(replace_label_references);
        }
        Value::Array(items) => items.iter_mut().for_each(replace_label_references),
        _ => {}
    }
}
