//! Parses and validates a sandbox's spec.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use drover_api::{
    sandbox::{BatchSandbox, LABEL_OVERRIDES_ANNOTATION},
    schema::RawObject,
};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    spec::{count, invalid},
    strategic::{self, Schema},
    template::PodTemplate,
};
use serde_json::Value;

use crate::model::allocation::MAX_POOLED;

/// The endpoints of this many pods fit the API server's 256 KiB for annotations, even as IPv6
/// addresses.
pub(super) const MAX_REPLICAS: usize = 5000;

/// A sandbox with its templates parsed. The cache keeps them as text, so this lives for one round
/// only.
#[derive(Debug)]
pub(super) struct ParsedSandbox {
    pub(super) object: Arc<BatchSandbox>,
    pub(super) templates: Templates,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Templates {
    /// `spec.template`.
    pub(super) pod: Option<Value>,
    /// `spec.shardPatches`.
    pub(super) pod_patches: Option<Value>,
    /// `spec.taskTemplate`.
    pub(super) task: Option<Value>,
    /// `spec.shardTaskPatches`.
    pub(super) task_patches: Option<Value>,
}

impl Deref for ParsedSandbox {
    type Target = BatchSandbox;

    fn deref(&self) -> &BatchSandbox {
        &self.object
    }
}

impl ParsedSandbox {
    pub(super) fn new(object: Arc<BatchSandbox>) -> Self {
        let parse = |raw: &Option<RawObject>| raw.as_ref().map(RawObject::to_value);
        let templates = Templates {
            pod: parse(&object.spec.template),
            pod_patches: parse(&object.spec.shard_patches),
            task: parse(&object.spec.task_template),
            task_patches: parse(&object.spec.shard_task_patches),
        };
        Self { object, templates }
    }

    /// `object` with the pod template and the shard patches of `templates`.
    pub(super) fn edited(mut object: BatchSandbox, templates: Templates) -> Self {
        object.spec.template = templates.pod.as_ref().map(RawObject::from);
        object.spec.shard_patches = templates.pod_patches.as_ref().map(RawObject::from);
        Self {
            object: Arc::new(object),
            templates,
        }
    }

    /// Checks whether the sandbox can get any pod. An invalid shard patch affects only its own pod.
    pub(super) fn validate(&self) -> Result<(), Cause> {
        let has_state_per_pod = self.is_pooled() || self.spec.task_template.is_some();
        count(
            "spec.replicas",
            self.spec.replicas,
            if has_state_per_pod {
                MAX_POOLED
            } else {
                MAX_REPLICAS
            },
        )?;
        if self.is_pooled() {
            return Ok(());
        }
        patch_list("spec.shardPatches", self.templates.pod_patches.as_ref())?;
        label_overrides(self)?;
        PodTemplate::parse(self.templates.required_pod()?).map(drop)
    }
}

impl Templates {
    fn required_pod(&self) -> Result<&Value, Cause> {
        self.pod
            .as_ref()
            .ok_or_else(|| invalid("spec", "either template or poolRef is required"))
    }

    pub(super) fn pod_patch_count(&self) -> usize {
        self.pod_patches
            .as_ref()
            .and_then(Value::as_array)
            .map_or(0, Vec::len)
    }

    /// The pod template with the shard patch of `index`.
    pub(super) fn pod_at(&self, index: usize) -> Result<PodTemplate, Cause> {
        let patches = patch_list("spec.shardPatches", self.pod_patches.as_ref())?;
        let Some(patch) = shard(patches, index) else {
            return PodTemplate::parse(self.required_pod()?);
        };
        let invalid_patch =
            |problem: &str| invalid(&format!("spec.shardPatches[{index}]"), problem);
        let patched = strategic::apply(self.required_pod()?, patch, Schema::POD)
            .map_err(|error| invalid_patch(&error.to_string()))?;
        PodTemplate::parse(patched)
            .map_err(|cause| invalid_patch(&format!("with it, {}", cause.message)))
    }
}

pub(super) fn patch_list<'a>(
    field: &str,
    patches: Option<&'a Value>,
) -> Result<&'a [Value], Cause> {
    patches.map_or(Ok(&[]), |list| {
        list.as_array()
            .map(Vec::as_slice)
            .ok_or_else(|| invalid(field, "must be a list"))
    })
}

/// The patch for `index`, or `None` if that patch is missing or null.
pub(super) fn shard(patches: &[Value], index: usize) -> Option<&Value> {
    patches.get(index).filter(|patch| !patch.is_null())
}

/// OpenSandbox's server changes the labels of running pods itself, and keeps the changes here for
/// later pods.
pub(super) fn label_overrides(
    sandbox: &BatchSandbox,
) -> Result<BTreeMap<String, Option<String>>, Cause> {
    let text = sandbox
        .annotation(LABEL_OVERRIDES_ANNOTATION)
        .filter(|text| !text.is_empty());
    serde_json::from_str(text.unwrap_or("{}")).map_err(|error| {
        let fault = format!("must be a JSON object of strings and nulls: {error}");
        invalid(
            &format!("the annotation {LABEL_OVERRIDES_ANNOTATION}"),
            &fault,
        )
    })
}
