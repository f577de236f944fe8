//! What KusionStack, the Go project that defines this API, stores for PodDecorations in its webhook
//! and its controller.

use drover_api::schema::RawObject;
use drover_runtime::template::text;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::api::{DecorationTemplate, PodDecoration};

pub(crate) const INJECT_POLICY: &str = "injectPolicy";
pub(crate) const INJECT_BEFORE: &str = "BeforePrimaryContainer";
pub(crate) const INJECT_AFTER: &str = "AfterPrimaryContainer";

/// Fills in the default policies, as KusionStack's webhook does. They are part of a revision's
/// hash.
pub(crate) fn with_defaults(mut template: DecorationTemplate) -> DecorationTemplate {
    for patch in &mut template.metadata {
        if patch.patch_policy.is_empty() {
            patch.patch_policy = "Retain".into();
        }
    }
    for patch in &mut template.primary_containers {
        if patch.target_policy.is_empty() {
            patch.target_policy = "All".into();
        }
    }
    for container in &mut template.containers {
        let mut fields = container.to_map();
        if text(&fields, INJECT_POLICY).is_empty() {
            fields.insert(INJECT_POLICY.into(), INJECT_BEFORE.into());
            *container = RawObject::from(&Value::from(fields));
        }
    }
    template
}

/// Strategic merge directives that remove the owner references to decorations that KusionStack adds
/// to a pod. A pod with a second owner outlives the foreground deletion of its set, and a pod with
/// no other owner is deleted with the decoration.
pub(crate) fn owner_reference_removals(pod: &impl Resource) -> Vec<Value> {
    let references = pod.owner_references().iter().filter(|owner| {
        owner.kind == PodDecoration::kind(&())
            && owner.api_version == PodDecoration::api_version(&())
    });
    references
        .map(|owner| json!({"uid": owner.uid, "$patch": "delete"}))
        .collect()
}
