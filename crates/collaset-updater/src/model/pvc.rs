//! A cached PersistentVolumeClaim (PVC), and how it compares with a PVC template of a CollaSet.
//! Only PVCs with the label `kusionstack.io/control` are cached.

use drover_core::{meta::MetaExt, quantity};
use drover_runtime::json::items;
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::Deserialize;
use serde_json::Value;

use super::revision::{History, PvcTemplate};

pub(crate) use crate::api::keys::{
    PVC_TEMPLATE_HASH_LABEL as TEMPLATE_HASH_LABEL, PVC_TEMPLATE_NAME_LABEL as TEMPLATE_NAME_LABEL,
};

/// An annotation with the UID of a set that retains its PVCs. It replaces the owner reference,
/// because a foreground deletion of the set would delete the PVC before the controller could remove
/// the reference.
pub(crate) const KEPT_BY_ANNOTATION: &str = "drover.dev/kept-by";
/// An annotation on a retained PVC whose pod now mounts another PVC of the same template.
pub(crate) const SUPERSEDED_ANNOTATION: &str = "drover.dev/superseded";
/// An annotation with the hash of a template whose size the API server has refused for this PVC.
pub(crate) const EXPANSION_REFUSED_ANNOTATION: &str = "drover.dev/expansion-refused";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = PersistentVolumeClaim)]
pub(crate) struct Pvc {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    capacity: Value,
    allocated_resource_statuses: Value,
}

/// How a PVC compares with the template of its name.
#[derive(Debug, PartialEq)]
pub(crate) enum TemplateMatch {
    /// The PVC was created from the template, or has been patched to match it.
    Exact,
    /// At most the labels, the annotations and the size differ.
    Patchable,
    /// Only a new PVC can match the template. The text says why, with the PVC as its subject.
    Incompatible(String),
}

/// The size that the spec of a PVC or a template asks for.
pub(crate) fn requested_size(spec: &Value) -> i128 {
    quantity::of_json(&spec["resources"]["requests"]["storage"]).unwrap_or(0)
}

impl Pvc {
    /// The UID of the set that owns the PVC, or that owned it until the set was deleted.
    pub(crate) fn owner_uid(&self) -> Option<&str> {
        let controller = self.controller().map(|owner| &*owner.uid);
        controller.or_else(|| self.annotation(KEPT_BY_ANNOTATION))
    }

    /// The name of the PVC's template. An older PVC lacks the label, and has the template's name
    /// only in its own name, `<set>-<template>-<suffix>`.
    pub(crate) fn template_name(&self, set: &str) -> Option<&str> {
        self.label(TEMPLATE_NAME_LABEL).or_else(|| {
            let rest = self.name().strip_prefix(set)?.strip_prefix('-')?;
            rest.rsplit_once('-').map(|(template, _suffix)| template)
        })
    }

    pub(crate) fn size(&self) -> i128 {
        requested_size(&self.spec)
    }

    pub(crate) fn is_superseded(&self) -> bool {
        self.annotation(SUPERSEDED_ANNOTATION).is_some()
    }

    /// The template from which the PVC was last created or patched. Returns `None` if no revision
    /// has a template with the PVC's hash: the revision may be gone, or another controller may hash
    /// differently.
    pub(crate) fn source<'a>(&self, history: &History<'a>) -> Option<&'a PvcTemplate> {
        let hash = self.label(TEMPLATE_HASH_LABEL)?;
        history
            .newest_first()
            .filter_map(|revision| revision.set_templates())
            .flat_map(|templates| &templates.pvcs)
            .find(|template| template.hash == hash)
    }

    /// Compares the PVC with `template`. `updated_is_current` says that `template` is the one that
    /// all pods last had, as in a rollback. A PVC that has grown meanwhile then stays as large as
    /// it is.
    pub(crate) fn compare(
        &self,
        template: &PvcTemplate,
        history: &History<'_>,
        updated_is_current: bool,
    ) -> TemplateMatch {
        let desired = &template.written["spec"];
        let size = requested_size(desired);
        if self.is_expansion_infeasible(size) {
            return TemplateMatch::Incompatible("cannot be expanded by its storage driver".into());
        }
        let cannot_change =
            |field: &str| TemplateMatch::Incompatible(format!("cannot change its {field}"));
        let Some(source) = self.source(history) else {
            let field = self.differing_field(desired);
            return field.map_or(TemplateMatch::Patchable, cannot_change);
        };
        if source.is_equivalent_to(template) {
            return TemplateMatch::Exact;
        }
        // A template may spell out what the PVC has by default, such as its storage class.
        let is_already_set = |field: &str| {
            let key = field.strip_prefix("spec.");
            key.is_some_and(|key| self.spec[key] == desired[key])
        };
        let differences = source.immutable_differences(template);
        if let Some(field) = differences.iter().find(|field| !is_already_set(field)) {
            return cannot_change(field);
        }
        if size < requested_size(&source.written["spec"])
            && size < self.capacity().unwrap_or(self.size())
            && !updated_is_current
        {
            return TemplateMatch::Incompatible("cannot shrink".into());
        }
        TemplateMatch::Patchable
    }

    /// A PVC that has never had a volume holds no data.
    pub(crate) fn has_been_bound(&self) -> bool {
        let volume = self.spec["volumeName"].as_str();
        volume.is_some_and(|volume| !volume.is_empty())
    }

    pub(crate) fn capacity(&self) -> Option<i128> {
        quantity::of_json(&self.status.capacity["storage"])
    }

    fn is_expansion_infeasible(&self, size: i128) -> bool {
        let state = self.status.allocated_resource_statuses["storage"].as_str();
        state.is_some_and(|state| state.ends_with("Infeasible"))
            && size >= self.size()
            && self.capacity().is_some_and(|capacity| capacity < size)
    }

    /// Compares a PVC whose source template is unknown. Only the fields that the API server stores
    /// unchanged are compared.
    pub(crate) fn differing_field(&self, desired: &Value) -> Option<&'static str> {
        let has_mode = |mode| items(&self.spec["accessModes"]).any(|own| own == mode);
        let differs = |key| !desired[key].is_null() && desired[key] != self.spec[key];
        if !items(&desired["accessModes"]).all(has_mode) {
            Some("spec.accessModes")
        } else if differs("storageClassName") {
            Some("spec.storageClassName")
        } else {
            differs("volumeMode").then_some("spec.volumeMode")
        }
    }
}
