//! Templates in the form that KusionStack's Go types give them, which its hashes are taken of. Unlike
//! those types, this keeps the fields that it does not know.

use drover_core::quantity;
use drover_runtime::{json::as_go_prints, template::Object};
use serde_json::{Value, json};

/// Fields that hold a quantity for each resource.
pub(super) const QUANTITY_MAPS: [&str; 3] = ["limits", "requests", "overhead"];
/// Fields whose keys are the user's.
pub(super) const TEXT_MAPS: [&str; 6] =
    ["labels", "annotations", "nodeSelector", "matchLabels", "options", "volumeAttributes"];
pub(super) const QUANTITIES: [&str; 2] = ["sizeLimit", "divisor"];

/// Scalars that Go leaves out when they are false, 0 or empty.
const OMITTED_IF_ZERO: [&str; 28] = [
    "effect",
    "failureThreshold",
    "hostIP",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostPort",
    "hostname",
    "imagePullPolicy",
    "initialDelaySeconds",
    "medium",
    "nodeName",
    "operator",
    "periodSeconds",
    "priorityClassName",
    "protocol",
    "readOnly",
    "serviceAccountName",
    "stdin",
    "stdinOnce",
    "subPath",
    "subPathExpr",
    "subdomain",
    "successThreshold",
    "timeoutSeconds",
    "tty",
    "value",
    "workingDir",
];

/// The order of the fields of a PersistentVolumeClaim, at any depth.
const CLAIM_FIELDS: [&str; 26] = [
    "apiGroup",
    "kind",
    "apiVersion",
    "metadata",
    "spec",
    "status",
    "name",
    "generateName",
    "namespace",
    "creationTimestamp",
    "labels",
    "annotations",
    "finalizers",
    "accessModes",
    "selector",
    "resources",
    "volumeName",
    "storageClassName",
    "volumeMode",
    "dataSource",
    "dataSourceRef",
    "matchLabels",
    "matchExpressions",
    "key",
    "operator",
    "values",
];

/// Rewrites `object`, the value of the field `name`. It means the same afterwards.
pub(super) fn rewrite(name: &str, object: &mut Object) {
    object.retain(|key, value| {
        let key = &**key;
        match value {
            Value::Null => false,
            Value::Object(fields) if TEXT_MAPS.contains(&key) => !fields.is_empty(),
            Value::Object(fields) if QUANTITY_MAPS.contains(&key) => {
                fields.retain(|_, amount| !amount.is_null());
                fields.values_mut().for_each(canonicalize);
                !fields.is_empty()
            }
            Value::Object(fields) => {
                rewrite(key, fields);
                true
            }
            Value::Array(items) => {
                items.iter_mut().filter_map(Value::as_object_mut).for_each(|item| rewrite(key, item));
                !items.is_empty()
            }
            _ if QUANTITIES.contains(&key) => {
                canonicalize(value);
                true
            }
            // In these two, it is a pointer.
            _ if key == "readOnly" && ["csi", "azureDisk"].contains(&name) => true,
            _ => !(OMITTED_IF_ZERO.contains(&key) && (*value == false || *value == 0 || *value == "")),
        }
    });
    let always: &[_] = match name {
        "containers" | "initContainers" => &[("resources", json!({}))],
        "resourceFieldRef" => &[("divisor", json!("0"))],
        "volumeClaimTemplates" => &[("status", json!({}))],
        _ => &[],
    };
    for (key, value) in always {
        object.entry(*key).or_insert(value.clone());
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.insert("creationTimestamp".into(), Value::Null);
    }
}

/// The shortest exact spelling in the notation that `quantity` is written in.
fn canonicalize(quantity: &mut Value) {
    let Some(nanos) = quantity::of_json(quantity) else { return };
    let text = quantity.as_str().unwrap_or_default();
    let reduce = |mut amount: i128, base: i128, most: usize| {
        let mut power = 0;
        while amount != 0 && amount % base == 0 && power < most {
            (amount, power) = (amount / base, power + 1);
        }
        (amount, power)
    };
    const ONE: i128 = 1_000_000_000;
    let (decimal, power) = reduce(nanos, 1000, 9);
    *quantity = if nanos == 0 {
        "0".into()
    } else if text.ends_with('i') && nanos % ONE == 0 && nanos.abs() >= 1024 * ONE {
        let (amount, power) = reduce(nanos / ONE, 1024, 6);
        format!("{amount}{}", ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power]).into()
    } else if text.contains(['e', 'E']) && text.ends_with(|c: char| c.is_ascii_digit()) && power != 3 {
        format!("{decimal}e{}", power as i32 * 3 - 9).into()
    } else {
        format!("{decimal}{}", ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"][power]).into()
    };
}

/// A claim template as Go prints it: fields in the order of their declaration, and maps sorted.
pub(super) fn print_claim(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields.sort_by_key(|(key, _)| {
                CLAIM_FIELDS.iter().position(|known| known == key).unwrap_or(usize::MAX)
            });
            let print = |(key, value): (&String, &Value)| {
                let is_map = TEXT_MAPS.contains(&&**key);
                format!("{}:{}", json!(key), if is_map { as_go_prints(value) } else { print_claim(value) })
            };
            format!("{{{}}}", fields.into_iter().map(print).collect::<Vec<_>>().join(","))
        }
        Value::Array(items) => format!("[{}]", items.iter().map(print_claim).collect::<Vec<_>>().join(",")),
        scalar => as_go_prints(scalar),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_spelled_as_the_api_server_spells_them() {
        let spellings = json!([
            [1, "1"],
            [0.5, "500m"],
            ["1000m", "1"],
            ["1024Mi", "1Gi"],
            ["1.5Gi", "1536Mi"],
            ["0.5Ki", "512"],
            ["1000M", "1G"],
            ["1500e3", "1500e3"],
            ["1048576", "1048576"],
            ["0Gi", "0"],
            ["lots", "lots"],
        ]);
        for pair in spellings.as_array().unwrap() {
            let mut quantity = pair[0].clone();
            canonicalize(&mut quantity);
            assert_eq!(quantity, pair[1]);
        }
    }
}
