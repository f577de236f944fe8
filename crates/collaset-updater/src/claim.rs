//! A PersistentVolumeClaim with the control label.

use drover_core::{meta::MetaExt, quantity};
use k8s_openapi::{api::core::v1::PersistentVolumeClaim, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;
use serde_json::Value;

use crate::revision::{ClaimTemplate, History};

pub(crate) const TEMPLATE_NAME: &str = "collaset.kusionstack.io/pvc-template-name";
pub(crate) const TEMPLATE_HASH: &str = "collaset.kusionstack.io/pvc-template-hash";
/// An annotation with the UID of a set whose claims outlive it. It stands in for an owner reference,
/// since a foreground deletion of the set would delete the claim before we could remove that.
pub(crate) const KEPT_BY: &str = "drover.dev/kept-by";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = PersistentVolumeClaim)]
pub(crate) struct Claim {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    access_modes: Vec<String>,
    storage_class_name: Option<String>,
    #[serde(rename = "resources", deserialize_with = "storage")]
    size: i128,
}

fn storage<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<i128, D::Error> {
    Ok(quantity::of_json(&Value::deserialize(deserializer)?["requests"]["storage"]).unwrap_or(0))
}

impl Claim {
    /// The UID of the set that it belongs to, or that it belonged to until that was deleted.
    pub(crate) fn holder(&self) -> Option<&str> {
        self.controller().map(|owner| &*owner.uid).or_else(|| self.annotation(KEPT_BY))
    }

    /// Older claims have it only in their name, `<set>-<template>-<suffix>`.
    pub(crate) fn template_name(&self, set: &str) -> Option<&str> {
        let in_name = || Some(self.name().strip_prefix(set)?.strip_prefix('-')?.rsplit_once('-')?.0);
        self.label(TEMPLATE_NAME).or_else(in_name)
    }

    /// Whether it is as `template` asks. A hash that differs proves nothing unless it is known as
    /// another template's: it may have been taken differently, and a false mismatch costs the data.
    pub(crate) fn serves(&self, template: &ClaimTemplate, history: &History) -> bool {
        let hash = self.label(TEMPLATE_HASH).unwrap_or_default();
        let past = history
            .iter()
            .filter_map(|revision| revision.blueprint())
            .flat_map(|blueprint| &blueprint.claims);
        if let Some(source) = [template].into_iter().chain(past).find(|known| known.hash == hash) {
            return source.means(template);
        }
        Spec::deserialize(&template.written["spec"]).is_ok_and(|wanted| {
            self.spec.size >= wanted.size
                && wanted.access_modes.iter().all(|mode| self.spec.access_modes.contains(mode))
                && wanted.storage_class_name.is_none_or(|class| Some(class) == self.spec.storage_class_name)
        })
    }
}
