//! The edits that a pause and a resume make to a sandbox. Each edit is made on a copy first, so
//! that the pod which would result can be checked before the edit is stored.

use std::sync::Arc;

use drover_api::sandbox::{
    KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_FINALIZER, PauseStatus, Pool, SandboxSnapshot,
};
use drover_core::{conditions::Cause, meta::MetaExt, status::replacing};
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::pool_template;
use crate::{
    model::{
        allocation::Allocation, pause_state, restore::Restore, template_record::TemplateRecord,
    },
    sandbox::{
        field_checks,
        observe::Observed,
        pool_spec, render,
        spec::{ParsedSandbox, Templates},
    },
};

/// Only a requested pause of the root filesystem edits the spec, because the clients of OpenSandbox, the project that
/// defines this API, expect that. A new sandbox that has adopted the snapshot of such a pause does the same.
fn may_edit_spec(sandbox: &ParsedSandbox) -> bool {
    pause_state::current(sandbox) == Some(PauseStatus::default())
        || (sandbox.stored_phase().is_none() && sandbox.workspaces.is_empty())
}

/// A copy of a sandbox that no longer takes its pods from a Pool. It creates them from `template`, or else from the
/// template that it has kept. A Pool's pods start from the Pool's images and with new workspaces, so a sandbox cannot
/// get its files back in one.
pub(in crate::sandbox) fn without_pool(
    observed: &Observed,
    template: Option<Value>,
) -> ParsedSandbox {
    let sandbox = &observed.sandbox;
    let mut kept = pool_spec::current(observed);
    let template = template.or_else(|| kept.template.take().map(|it| it.to_value()));
    let template = template.map(|template| pool_template::for_sandbox(sandbox, template));
    let mut edited = sandbox.clone();
    let object = Arc::make_mut(&mut edited.object);
    object.finalizers_mut().retain(|it| it != POOL_FINALIZER);
    if may_edit_spec(sandbox) {
        object.spec.pool_ref.clear();
        kept.template = None;
        if template.is_some() {
            // `spec.shardPatches` had no effect on the Pool's pod, and must have none on the next pod.
            (edited.templates.pod, edited.templates.pod_patches) = (template, None);
        }
    } else {
        kept.template = template.as_ref().map(Into::into);
    }
    let annotations = object.annotations_mut();
    let of_pool = [KEPT_POOL_ANNOTATION, pool_spec::ANNOTATION];
    annotations
        .retain(|key, _| !Allocation::ANNOTATIONS.contains(&&**key) && !of_pool.contains(&&**key));
    annotations.insert(LEFT_POOL_ANNOTATION.into(), sandbox.uid_str().into());
    annotations
        .extend(pool_spec::annotation(sandbox, kept).map(|it| (pool_spec::ANNOTATION.into(), it)));
    edited.inherit_from_pool();
    edited
}

/// A copy of the sandbox whose next pod starts from `snapshot`, or the reason why that pod could
/// not be created.
pub(in crate::sandbox) fn resumed(
    observed: &Observed,
    snapshot: &SandboxSnapshot,
    pool: Option<&Pool>,
) -> Result<ParsedSandbox, Cause> {
    let sandbox = &observed.sandbox;
    let mut edited = if sandbox.is_pooled() {
        without_pool(observed, pool_template::saved(observed, snapshot, pool))
    } else {
        sandbox.clone()
    };
    let restore = Restore::from_snapshot(snapshot, &observed.inputs.options);
    let templates = &mut edited.templates;
    if may_edit_spec(sandbox) {
        set_images(templates, &restore);
    }
    let annotations = Arc::make_mut(&mut edited.object).annotations_mut();
    annotations.insert(Restore::ANNOTATION.into(), restore.to_text());
    if sandbox.is_pooled() || *templates != sandbox.templates {
        let record = field_checks::record_after_edit(sandbox, templates);
        annotations.insert(TemplateRecord::ANNOTATION.into(), json!(record).to_string());
    }
    render::full_template(&edited, 0)?;
    Ok(edited)
}

fn set_images(templates: &mut Templates, restore: &Restore) {
    let first_patch = templates.pod_patches.as_mut().and_then(|it| it.get_mut(0));
    for template in templates.pod.iter_mut().chain(first_patch) {
        if let Some(Value::Array(containers)) = template.pointer_mut("/spec/containers") {
            let containers = containers.iter_mut().filter_map(Value::as_object_mut);
            for container in containers.filter(|it| !it.contains_key("$patch")) {
                restore.set_image(container);
            }
        }
    }
    if let Some(Value::Object(spec)) = templates.pod.as_mut().and_then(|it| it.get_mut("spec")) {
        restore.add_pull_secrets(spec);
    }
}

/// Whether `edited` has yet to be stored. The templates are compared after parsing, because the API
/// server escapes JSON text differently than this controller.
pub(in crate::sandbox) fn differ(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> bool {
    sandbox.metadata != edited.metadata
        || sandbox.spec.pool_ref != edited.spec.pool_ref
        || sandbox.templates != edited.templates
}

/// The patch that turns `sandbox` into `edited`.
pub(in crate::sandbox) fn patch(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> Write {
    let (old, new) = (sandbox.annotations(), edited.annotations());
    let keys = old.keys().chain(new.keys());
    let changed = keys.filter(|key| old.get(*key) != new.get(*key));
    let annotations = Map::from_iter(changed.map(|key| (key.clone(), json!(new.get(key)))));
    let mut patch =
        json!({"metadata": {"annotations": annotations, "finalizers": edited.finalizers()}});
    if may_edit_spec(sandbox) {
        patch["spec"] = json!({
            "poolRef": Some(&edited.spec.pool_ref).filter(|pool| !pool.is_empty()),
            "template": edited.templates.pod.as_ref().map(|new| replacing(&json!(sandbox.templates.pod), new)),
            "shardPatches": edited.templates.pod_patches,
        });
    }
    Write::patch(&**sandbox, patch).tagged("pause")
}
