//! Rewrites templates into the form that they have after a round trip through Kubernetes' Go types.
//! KusionStack, the Go project that defines this API, hashes that form to name revisions, and
//! Drover has to arrive at the same names. Unlike the Go types, this code keeps unknown fields.

use drover_core::quantity;
use drover_runtime::{json::as_go_prints, template::Object};
use serde_json::{Value, json};

/// Fields that hold a quantity for each resource.
pub(crate) const QUANTITY_MAPS: [&str; 3] = ["limits", "requests", "overhead"];
/// Fields that hold a map of strings, whose keys the user chooses.
pub(crate) const TEXT_MAPS: [&str; 6] = [
    "labels",
    "annotations",
    "nodeSelector",
    "matchLabels",
    "options",
    "volumeAttributes",
];
/// Fields that hold one quantity.
pub(crate) const QUANTITIES: [&str; 2] = ["sizeLimit", "divisor"];

/// Scalars that Go omits when they are false, 0 or empty, whatever their parent is.
const OMITTED_IF_ZERO: &str = "apiVersion audience chapAuthDiscovery chapAuthSession containerName \
    datasetName datasetUUID directory dnsPolicy effect failureThreshold group \
    host hostIP hostIPC hostNetwork hostPID hostPort hostname imagePullPolicy \
    initialDelaySeconds ip iscsiInterface keyring level medium nodeName \
    partition periodSeconds pool prefix priorityClassName protectionDomain \
    protocol restartPolicy revision role schedulerName scheme secretFile \
    serviceAccount serviceAccountName sslEnabled stdin stdinOnce storageMode \
    storagePolicyID storagePolicyName storagePool subPath subPathExpr subdomain \
    successThreshold tenant terminationMessagePath terminationMessagePolicy \
    timeoutSeconds tty user volumeName volumeNamespace workingDir";

/// The order of the fields of a PersistentVolumeClaim, at any depth.
const PVC_FIELDS: &str = "apiGroup kind apiVersion metadata spec status \
    name generateName namespace creationTimestamp labels annotations finalizers \
    accessModes selector resources volumeName storageClassName volumeMode dataSource dataSourceRef \
    matchLabels matchExpressions key operator values";

/// Rewrites `object`, which is the value of the field `name`, without changing its effect.
pub(crate) fn rewrite(name: &str, object: &mut Object) {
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
                for item in items.iter_mut().filter_map(Value::as_object_mut) {
                    rewrite(key, item);
                }
                !items.is_empty()
            }
            _ if QUANTITIES.contains(&key) => {
                canonicalize(value);
                true
            }
            _ => !((*value == false || *value == 0 || *value == "") && omits_zero(name, key)),
        }
    });
    // Go prints these fields even if they are unset.
    let always: &[_] = match name {
        "containers" | "initContainers" => &[("resources", json!({}))],
        "httpHeaders" => &[("value", json!(""))],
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

/// Whether Go leaves out the field `key` of `parent` when it is false, 0 or empty.
fn omits_zero(parent: &str, key: &str) -> bool {
    match key {
        // In these two volume sources, the fields are pointers.
        "readOnly" | "fsType" => !["csi", "azureDisk"].contains(&parent),
        "value" => ["env", "tolerations"].contains(&parent),
        "key" | "operator" => parent == "tolerations",
        "path" => ["httpGet", "cephfs"].contains(&parent),
        "type" => parent == "seLinuxOptions",
        "name" => parent != "primaryContainers",
        "secretName" => parent == "secret",
        _ => OMITTED_IF_ZERO.split(' ').any(|omitted| omitted == key),
    }
}

/// Rewrites `quantity` in the shortest exact form of the notation that it uses.
fn canonicalize(quantity: &mut Value) {
    let Some(nanos) = quantity::of_json(quantity) else {
        return;
    };
    let text = quantity.as_str().unwrap_or_default();
    // This divides by `base` while that is exact, and counts the divisions.
    let reduce = |mut amount: i128, base: i128, most: usize| {
        let mut power = 0;
        while amount != 0 && amount % base == 0 && power < most {
            (amount, power) = (amount / base, power + 1);
        }
        (amount, power)
    };
    const ONE: i128 = 1_000_000_000;
    let (decimal, power) = reduce(nanos, 1000, 9);
    let has_exponent = text.contains(['e', 'E']) && text.ends_with(|c: char| c.is_ascii_digit());
    let canonical = if nanos == 0 {
        "0".to_owned()
    } else if text.ends_with('i') && nanos % ONE == 0 && nanos.abs() >= 1024 * ONE {
        let (amount, power) = reduce(nanos / ONE, 1024, 6);
        let suffix = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power];
        format!("{amount}{suffix}")
    } else if has_exponent && power != 3 {
        format!("{decimal}e{}", power as i32 * 3 - 9)
    } else {
        let suffix = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"][power];
        format!("{decimal}{suffix}")
    };
    *quantity = canonical.into();
}

/// A PVC template as Go prints it: fields in the order of their declaration, and maps sorted.
pub(crate) fn print_pvc(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            let position = |key: &str| PVC_FIELDS.split(' ').position(|known| known == key);
            fields.sort_by_key(|(key, _)| position(key).unwrap_or(usize::MAX));
            let print = |(key, value): (&String, &Value)| {
                let is_map = TEXT_MAPS.contains(&key.as_str());
                let print_value = if is_map { as_go_prints } else { print_pvc };
                format!("{}:{}", json!(key), print_value(value))
            };
            let printed: Vec<_> = fields.into_iter().map(print).collect();
            format!("{{{}}}", printed.join(","))
        }
        Value::Array(items) => {
            let printed: Vec<_> = items.iter().map(print_pvc).collect();
            format!("[{}]", printed.join(","))
        }
        scalar => as_go_prints(scalar),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_value_is_omitted_or_kept_depending_on_its_parent_field() {
        let mut spec = json!({
            "tolerations": [{"key": "", "operator": "Exists", "value": ""}],
            "httpGet": {"port": 80, "path": "", "host": "", "httpHeaders": [{"name": "A"}]},
            "dnsConfig": {"options": [{"name": "edns0", "value": ""}]},
            "csi": {"readOnly": false, "fsType": ""},
            "nfs": {"readOnly": false, "path": ""},
        });
        rewrite("spec", spec.as_object_mut().unwrap());
        let go_types = json!({
            "tolerations": [{"operator": "Exists"}],
            "httpGet": {"port": 80, "httpHeaders": [{"name": "A", "value": ""}]},
            "dnsConfig": {"options": [{"name": "edns0", "value": ""}]},
            "csi": {"readOnly": false, "fsType": ""},
            "nfs": {"path": ""},
        });
        assert_eq!(spec, go_types);
    }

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
