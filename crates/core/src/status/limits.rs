//! Tracks the parts of a status that the installed CRD does not store.
//!
//! The CRD may be older than the controller, or may come from another project. The API server then
//! prunes unknown fields, and refuses a phase or a condition type that is not in the schema's
//! `enum`. These limits are learned from the API server's responses, because a controller that is
//! confined to a namespace may not read CRDs.

use std::collections::BTreeSet;

use kube::core::Status;
use serde_json::Value;

#[derive(Debug, Default)]
pub(super) struct SchemaLimits {
    /// The paths of the fields that the API server prunes, such as
    /// `/conditions/observedGeneration`. A path has no list indexes, so it applies to every item of
    /// a list.
    pruned: BTreeSet<String>,
    /// The condition types that fail validation.
    refused_conditions: BTreeSet<String>,
    /// The values of `phase` that fail validation.
    refused_phases: BTreeSet<String>,
}

impl SchemaLimits {
    pub(super) fn is_empty(&self) -> bool {
        self.pruned.is_empty()
            && self.refused_conditions.is_empty()
            && self.refused_phases.is_empty()
    }

    /// Whether two statuses differ in anything that can be stored.
    pub(super) fn differ(&self, mut old: Value, mut new: Value) -> bool {
        self.prune(&mut old);
        self.prune(&mut new);
        old != new
    }

    /// Removes everything that the API server would prune or refuse.
    pub(super) fn prune(&self, status: &mut Value) {
        self.drop_refused(status);
        for path in &self.pruned {
            remove_path(status, &path.split('/').skip(1).collect::<Vec<_>>());
        }
    }

    /// Removes the phase and the conditions for which the API server would refuse the whole write.
    pub(super) fn drop_refused(&self, status: &mut Value) {
        let Some(fields) = status.as_object_mut() else {
            return;
        };
        if fields
            .get("phase")
            .and_then(Value::as_str)
            .is_some_and(|phase| self.refused_phases.contains(phase))
        {
            fields.remove("phase");
        }
        if self.refused_conditions.is_empty() {
            return;
        }
        let Some(Value::Array(conditions)) = fields.get_mut("conditions") else {
            return;
        };
        conditions.retain(|condition| {
            !condition["type"]
                .as_str()
                .is_some_and(|type_| self.refused_conditions.contains(type_))
        });
        if conditions.is_empty() {
            fields.remove("conditions");
        }
    }

    /// Records the fields that were sent but not stored. The writer keeps sending those fields. If
    /// one of them is stored after all, the CRD has been upgraded, so all limits are forgotten.
    pub(super) fn learn_from_reply(&mut self, sent: &Value, stored: &Value) {
        let (mut kept, mut pruned) = (BTreeSet::new(), BTreeSet::new());
        classify_paths(sent, stored, "", &mut kept, &mut pruned);
        if !self.pruned.is_disjoint(&kept) {
            *self = Self::default();
        }
        self.pruned.extend(pruned.difference(&kept).cloned());
    }

    /// Records the phase and the condition types that a validation error names. Returns whether
    /// there were any, in which case the write can be retried without them.
    pub(super) fn learn_from_refusal(&mut self, sent: &Value, refusal: &Status) -> bool {
        let causes = refusal.details.iter().flat_map(|details| &details.causes);
        let mut causes = causes.filter(|cause| cause.reason == "FieldValueNotSupported");
        // The error names a condition by its index, as in `status.conditions[1].type`.
        let condition_type = |field: &str| {
            let (_, index) = field.strip_suffix("].type")?.split_once("conditions[")?;
            let condition = &sent["conditions"][index.parse::<usize>().ok()?];
            condition["type"].as_str().map(str::to_owned)
        };
        let refused: Vec<String> = causes
            .clone()
            .filter_map(|cause| condition_type(&cause.field))
            .collect();
        let is_phase_refused =
            causes.any(|cause| ["phase", "status.phase"].contains(&&*cause.field));
        let phase = if is_phase_refused {
            sent["phase"].as_str()
        } else {
            None
        };
        self.refused_phases.extend(phase.map(str::to_owned));
        let learned = !refused.is_empty() || phase.is_some();
        self.refused_conditions.extend(refused);
        learned
    }
}

/// Adds the path of each field of `sent` to `kept` if `stored` has the field, and to `pruned`
/// otherwise.
fn classify_paths(
    sent: &Value,
    stored: &Value,
    prefix: &str,
    kept: &mut BTreeSet<String>,
    pruned: &mut BTreeSet<String>,
) {
    match (sent, stored) {
        (Value::Object(sent), Value::Object(stored)) => {
            for (key, value) in sent {
                let path = format!("{prefix}/{key}");
                if let Some(stored) = stored.get(key) {
                    classify_paths(value, stored, &path, kept, pruned);
                    kept.insert(path);
                } else if !value.is_null() {
                    pruned.insert(path);
                }
            }
        }
        (Value::Array(sent), Value::Array(stored)) => {
            for (sent, stored) in sent.iter().zip(stored) {
                classify_paths(sent, stored, prefix, kept, pruned);
            }
        }
        _ => {}
    }
}

fn remove_path(value: &mut Value, path: &[&str]) {
    match (value, path) {
        (Value::Array(items), _) => items.iter_mut().for_each(|item| remove_path(item, path)),
        (Value::Object(fields), [last]) => drop(fields.remove(*last)),
        (Value::Object(fields), [first, rest @ ..]) => {
            if let Some(field) = fields.get_mut(*first) {
                remove_path(field, rest);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pruned_field_is_not_compared_until_the_crd_stores_it() {
        let sent =
            json!({"ready": 1, "extra": 2, "conditions": [{"type": "A", "observedGeneration": 1}]});
        let stored = json!({"ready": 1, "conditions": [{"type": "A"}]});
        let mut limits = SchemaLimits::default();
        assert!(limits.differ(stored.clone(), sent.clone()));

        limits.learn_from_reply(&sent, &stored);
        assert!(!limits.differ(stored.clone(), sent.clone()));
        assert!(limits.differ(
            json!({"ready": 0, "conditions": [{"type": "A"}]}),
            sent.clone()
        ));

        limits.learn_from_reply(&sent, &sent);
        assert!(limits.differ(stored, sent));
    }

    #[test]
    fn a_refused_condition_type_or_phase_is_left_out() {
        let refusal = |field: &str| -> Status {
            let causes =
                json!([{"reason": "FieldValueNotSupported", "field": field, "message": ""}]);
            serde_json::from_value(json!({"code": 422, "details": {"causes": causes}})).unwrap()
        };
        let mut status = json!({"conditions": [{"type": "Ready"}, {"type": "AllReady"}]});
        let mut limits = SchemaLimits::default();
        assert!(!limits.learn_from_refusal(&status, &refusal("status.phase")));
        assert!(limits.learn_from_refusal(&status, &refusal("status.conditions[1].type")));
        limits.drop_refused(&mut status);
        assert_eq!(status, json!({"conditions": [{"type": "Ready"}]}));

        let mut statuses = [json!({"phase": "New"}), json!({"phase": "Old"})];
        assert!(limits.learn_from_refusal(&statuses[0], &refusal("status.phase")));
        statuses
            .iter_mut()
            .for_each(|status| limits.drop_refused(status));
        assert_eq!(statuses, [json!({}), json!({"phase": "Old"})]);
    }
}
