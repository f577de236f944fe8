//! Compares two pod templates, and tells whether a running pod can be updated from one to the other.

use std::collections::BTreeMap;

use drover_runtime::template::{Object, PodTemplate, text};

use super::{
    change::InPlaceChange,
    resize::Amounts,
    startup::{containers, field_needing_restart, keeps_running},
};
use crate::model::revision::normalize::{self, differing_keys, pull_policy};

impl InPlaceChange {
    /// Compares the normalized forms of two templates, regardless of any running pod. The error is
    /// the first changed field that needs a new pod. Only the metadata, and the images, CPU and
    /// memory of containers and native sidecars, can change in place, and only if no process reads
    /// them just once, at its start. `written` is the new template as the user wrote it.
    pub(crate) fn between(old: &PodTemplate, written: &PodTemplate) -> Result<Self, String> {
        let old = normalize::pod_template(old.clone());
        let new = normalize::pod_template(written.clone());
        let mut fields = differing_keys(&old.spec, &new.spec);
        if let Some(field) = fields.find(|field| *field != "initContainers") {
            return Err(format!("spec.{field}"));
        }
        let mut change = Self {
            labels: changes(&old.labels, &new.labels),
            annotations: changes(&old.annotations, &new.annotations),
            added_finalizers: difference(&new.finalizers, &old.finalizers),
            dropped_finalizers: difference(&old.finalizers, &new.finalizers),
            ..Self::default()
        };
        for list in ["containers", "initContainers"] {
            let [old, new, written] = [&old, &new, written].map(|pod| containers(pod, list));
            if old.len() != new.len() {
                return Err(format!("spec.{list}"));
            }
            for (position, old) in old.into_iter().enumerate() {
                change
                    .add_container(list, old, new[position], written[position])
                    .map_err(|field| format!("spec.{list}[{position}].{field}"))?;
            }
        }
        field_needing_restart(&change, &new).map_or(Ok(change), Err)
    }

    /// Adds the changes to one container of `list`. The error is a field that needs a new pod.
    fn add_container(
        &mut self,
        list: &str,
        old: &Object,
        new: &Object,
        written: &Object,
    ) -> Result<(), String> {
        let name = text(new, "name");
        // The default policy depends on the tag. A pod cannot change its policy, so it could run a
        // stale `latest`.
        if pull_policy(new) == "Always" && pull_policy(old) != "Always" {
            return Err("imagePullPolicy".into());
        }
        for field in differing_keys(old, new) {
            match field.as_str() {
                "image" if keeps_running(list, new) => {
                    self.images.insert(name.into(), text(new, "image").into());
                }
                "resources" if keeps_running(list, new) => {
                    let amounts = Amounts::between(old, new, written)?;
                    self.resize_restarts |= amounts.restarts(new);
                    self.resources.insert(name.into(), amounts);
                }
                // The default policy depends on the tag, so the same policy may be the default in
                // one template only.
                "imagePullPolicy" if pull_policy(old) == pull_policy(new) => {}
                _ => return Err(field.clone()),
            }
        }
        Ok(())
    }
}

/// The items of `these` that are not among `those`.
fn difference(these: &[String], those: &[String]) -> Vec<String> {
    Vec::from_iter(these.iter().filter(|item| !those.contains(item)).cloned())
}

/// The new value of each key whose value differs. `None` stands for a key that `new` lacks.
fn changes(
    old: &BTreeMap<String, String>,
    new: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let keys = old.keys().chain(new.keys());
    keys.filter(|key| old.get(*key) != new.get(*key))
        .map(|key| (key.clone(), new.get(key).cloned()))
        .collect()
}
