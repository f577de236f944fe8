//! Compares two pod templates, and tells whether a running pod can take the difference.

use std::collections::{BTreeMap, BTreeSet};

use drover_core::pod::PodView;
use drover_runtime::template::{Object, PodTemplate, text};

use super::{
    resize::Amounts,
    startup::{Changed, containers},
};
use crate::model::revision::normalize::{self, differing_keys};

/// A difference between two templates that can be applied to a running pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct InPlaceChange {
    /// The new image of each container whose image changed.
    pub(super) images: BTreeMap<String, String>,
    /// The new amounts of each container whose CPU or memory changed.
    pub(super) resources: BTreeMap<String, Amounts>,
    /// Whether a `resizePolicy` asks for a restart for one of those.
    pub(super) resize_restarts: bool,
    /// The changed labels. `None` stands for a key that was dropped.
    pub(super) labels: BTreeMap<String, Option<String>>,
    pub(super) annotations: BTreeMap<String, Option<String>>,
    pub(super) added_finalizers: Vec<String>,
    pub(super) dropped_finalizers: Vec<String>,
    /// The names of the containers that a new pod has after admission, or none if they are unknown.
    pub(super) containers: BTreeSet<String>,
}

impl InPlaceChange {
    /// Compares the normalized forms of two templates, regardless of any running pod. The error is
    /// the first changed field that needs a new pod. Only the metadata, and the images, CPU and
    /// memory of containers and native sidecars, can change in place, and only if no process reads
    /// them just once, at its start.
    pub(crate) fn between(old: &PodTemplate, written: &PodTemplate) -> Result<Self, String> {
        let (old, new) = (
            normalize::pod_template(old.clone()),
            normalize::pod_template(written.clone()),
        );
        if let Some(field) =
            differing_keys(&old.spec, &new.spec).find(|field| *field != "initContainers")
        {
            return Err(format!("spec.{field}"));
        }
        let only_in = |these: &[String], those: &[String]| {
            these
                .iter()
                .filter(|f| !those.contains(f))
                .cloned()
                .collect()
        };
        let mut change = Self {
            labels: changes(&old.labels, &new.labels),
            annotations: changes(&old.annotations, &new.annotations),
            added_finalizers: only_in(&new.finalizers, &old.finalizers),
            dropped_finalizers: only_in(&old.finalizers, &new.finalizers),
            ..Self::default()
        };
        for list in ["containers", "initContainers"] {
            let [old, new, written] =
                [&old, &new, written].map(|template| containers(template, list));
            if old.len() != new.len() {
                return Err(format!("spec.{list}"));
            }
            for (position, ((old, new), written)) in
                old.into_iter().zip(new).zip(written).enumerate()
            {
                let keeps_running = list == "containers" || text(new, "restartPolicy") == "Always";
                change
                    .add_container(old, new, written, keeps_running)
                    .map_err(|field| format!("spec.{list}[{position}].{field}"))?;
            }
        }
        Changed {
            images: &change.images,
            resources: &change.resources,
            labels: &change.labels,
            annotations: &change.annotations,
        }
        .field_needing_restart(&new)
        .map_or(Ok(change), Err)
    }

    /// Whether `pod` has the containers that a new pod would get.
    pub(crate) fn matches_containers_of(&self, pod: &PodView) -> bool {
        let (spec, desired) = (&pod.spec, &self.containers);
        let names = || {
            spec.containers
                .iter()
                .chain(&spec.init_containers)
                .map(|container| &container.name)
        };
        desired.is_empty()
            || (names().count() == desired.len() && names().all(|name| desired.contains(name)))
    }

    /// Whether a container is restarted, so that the pod must be drained first.
    pub(crate) fn restarts(&self) -> bool {
        !self.images.is_empty() || self.resize_restarts
    }

    /// The field of a request or a limit that is removed. That is possible in place only if the pod
    /// never got the amount.
    pub(crate) fn removed_amount(&self) -> Option<String> {
        self.resources.iter().find_map(|(name, amounts)| {
            Some(format!(
                "spec.containers[{name:?}].{}",
                amounts.removed_amount()?
            ))
        })
    }

    /// Whether the change is complete as soon as it is written.
    pub(crate) fn is_metadata_only(&self) -> bool {
        self.images.is_empty() && self.resources.is_empty()
    }

    fn add_container(
        &mut self,
        old: &Object,
        new: &Object,
        written: &Object,
        keeps_running: bool,
    ) -> Result<(), String> {
        let name = text(new, "name");
        // The default policy depends on the tag. A pod cannot change its policy, so it could run a
        // stale `latest`.
        if normalize::pull_policy(new) == "Always" && normalize::pull_policy(old) != "Always" {
            return Err("imagePullPolicy".into());
        }
        for field in differing_keys(old, new) {
            match &**field {
                "image" if keeps_running => {
                    drop(self.images.insert(name.into(), text(new, "image").into()))
                }
                "resources" if keeps_running => {
                    let amounts = Amounts::between(old, new, written)?;
                    self.resize_restarts |= amounts.restart(new);
                    self.resources.insert(name.into(), amounts);
                }
                // The default policy depends on the tag, so the same policy may be the default in
                // one template only.
                "imagePullPolicy" if normalize::pull_policy(old) == normalize::pull_policy(new) => {
                }
                _ => return Err(field.clone()),
            }
        }
        Ok(())
    }
}

fn changes(
    old: &BTreeMap<String, String>,
    new: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let changed = old
        .keys()
        .chain(new.keys())
        .filter(|key| old.get(*key) != new.get(*key));
    changed
        .map(|key| (key.clone(), new.get(key).cloned()))
        .collect()
}
