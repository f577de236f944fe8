//! Normalizes templates for comparison. Templates that differ only in defaults or notation must
//! compare equal, or pods would be recreated needlessly.

use std::collections::BTreeSet;

use drover_core::quantity;
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::{Value, json};

use crate::compat::go_types::{self, QUANTITIES, QUANTITY_MAPS, TEXT_MAPS};

/// Removes the values that the API server would default, and gives each quantity one notation. The
/// result is for comparison only, and cannot be sent.
pub(crate) fn pod_template(mut template: PodTemplate) -> PodTemplate {
    for container in &mut template.containers {
        object("containers", container);
    }
    object("spec", &mut template.spec);
    template
}

/// The keys whose values differ.
pub(crate) fn differing_keys<'a>(
    old: &'a Object,
    new: &'a Object,
) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter()
        .filter(|key| old.get(*key) != new.get(*key))
}

/// Like [`pod_template`], for any part of a template. `object` is the value of the field `name`.
pub(super) fn object(name: &str, object: &mut Object) {
    go_types::rewrite(name, object);
    remove_defaults(name, object);
}

fn remove_defaults(name: &str, object: &mut Object) {
    if name == "containers" || name == "initContainers" {
        fill_requests(object);
        if pull_policy(object) == default_pull_policy(text(object, "image")) {
            object.remove("imagePullPolicy");
        }
    }
    if name == "spec"
        && let Some(account) = object.remove("serviceAccount")
    {
        object.entry("serviceAccountName").or_insert(account);
    }
    object.retain(|key, value| {
        let key = &**key;
        match value {
            Value::Object(_) if TEXT_MAPS.contains(&key) => {}
            Value::Object(fields) if QUANTITY_MAPS.contains(&key) => {
                fields.values_mut().for_each(normalize_quantity)
            }
            Value::Object(fields) => remove_defaults(key, fields),
            Value::Array(items) => {
                for item in items.iter_mut().filter_map(Value::as_object_mut) {
                    remove_defaults(key, item);
                }
                if key == "resizePolicy" {
                    items.retain(|policy| policy["restartPolicy"] != "NotRequired");
                }
            }
            _ if QUANTITIES.contains(&key) => normalize_quantity(value),
            _ => {}
        }
        default(name, key).is_none_or(|default| default != *value)
    });
}

/// The default value of the field `key` of `parent`.
fn default(parent: &str, key: &str) -> Option<Value> {
    Some(match (parent, key) {
        ("spec", "restartPolicy") => json!("Always"),
        ("spec", "dnsPolicy") => json!("ClusterFirst"),
        ("spec", "schedulerName") => json!("default-scheduler"),
        ("spec", "serviceAccountName") => json!("default"),
        ("spec", "terminationGracePeriodSeconds") => json!(30),
        ("spec", "enableServiceLinks") => json!(true),
        ("spec", "volumeMode") => json!("Filesystem"),
        (_, "securityContext" | "resources" | "metadata" | "status") => json!({}),
        (_, "resizePolicy") => json!([]),
        (_, "terminationMessagePath") => json!("/dev/termination-log"),
        (_, "terminationMessagePolicy") => json!("File"),
        ("ports", "protocol") => json!("TCP"),
        (_, "timeoutSeconds" | "successThreshold") => json!(1),
        (_, "periodSeconds") => json!(10),
        (_, "failureThreshold") => json!(3),
        ("httpGet", "scheme") => json!("HTTP"),
        ("httpGet", "path") => json!("/"),
        ("grpc", "service") | ("hostPath", "type") | ("options" | "sysctls", "value") => json!(""),
        ("fieldRef", "apiVersion") => json!("v1"),
        ("tolerations", "operator") => json!("Equal"),
        (_, "defaultMode") => json!(0o644),
        ("serviceAccountToken", "expirationSeconds") => json!(3600),
        (_, "divisor") => json!("0n"),
        ("metadata", "creationTimestamp") => Value::Null,
        _ => return None,
    })
}

/// A request that is omitted defaults to the limit.
fn fill_requests(container: &mut Object) {
    if let Some(Value::Object(resources)) = container.get_mut("resources")
        && let Some(Value::Object(limits)) = resources.get("limits").cloned()
        && let Value::Object(requests) = resources.entry("requests").or_insert(json!({}))
    {
        for (resource, limit) in limits {
            requests.entry(resource).or_insert(limit);
        }
    }
}

/// The effective `imagePullPolicy` of `container`.
pub(crate) fn pull_policy(container: &Object) -> &str {
    let written = Some(text(container, "imagePullPolicy")).filter(|policy| !policy.is_empty());
    written.unwrap_or_else(|| default_pull_policy(text(container, "image")))
}

fn default_pull_policy(image: &str) -> &'static str {
    let name = image.split('@').next().unwrap_or_default();
    let without_registry = name.rsplit('/').next().unwrap_or_default();
    let has_digest = image.contains('@');
    match without_registry.split_once(':') {
        Some((_, "latest")) => "Always",
        None if !has_digest => "Always",
        _ => "IfNotPresent",
    }
}

fn normalize_quantity(quantity: &mut Value) {
    if let Some(nanos) = quantity::of_json(quantity) {
        *quantity = format!("{nanos}n").into();
    }
}
