//! Which templates of a sandbox or a pool are checked for unknown fields.
//!
//! A template that was in use under an earlier controller, which had no such check, is exempt until
//! it is edited, so that its lost pods are still replaced. An object from such a controller has no
//! record, whereas this controller stores one before a pool's first status, and together with a
//! sandbox's first endpoints.

use drover_api::schema::is_default;
use drover_core::meta::MetaExt;
use drover_runtime::{FieldValidation, View, Write};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Each field is the [hash](super::hash::template_hash) of a template, or empty. The record is an
/// annotation, so any CRD can hold it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct TemplateRecord {
    /// The pod template whose unknown fields are dropped, with a warning.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) exempt_pod_template_hash: String,
    /// The task template whose unknown fields are ignored, with a warning.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) exempt_task_template_hash: String,
    /// The pod template that needs no dry run.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) checked: String,
}

impl TemplateRecord {
    pub(crate) const ANNOTATION: &str = "drover.dev/templates";

    /// A record that cannot be read exempts nothing.
    pub(crate) fn stored(object: &impl View) -> Option<Self> {
        let text = object.annotation(Self::ANNOTATION)?;
        Some(serde_json::from_str(text).unwrap_or_default())
    }

    /// How to create a pod from the template with this hash.
    pub(crate) fn validation(&self, pod_template: &str) -> FieldValidation {
        if self.exempt_pod_template_hash == pod_template {
            FieldValidation::Warn
        } else {
            FieldValidation::Strict
        }
    }

    pub(crate) fn as_annotation(&self) -> Value {
        json!(self).to_string().into()
    }

    pub(crate) fn store(&self, object: &impl View) -> Write {
        Write::annotate(object, Self::ANNOTATION, self.as_annotation().as_str())
    }
}
