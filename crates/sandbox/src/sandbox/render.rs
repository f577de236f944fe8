//! Builds each pod that a sandbox creates from its template.

use drover_api::sandbox::{BatchSandbox, INDEX_LABEL, NAME_LABEL};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{FieldValidation, Write, template::PodTemplate};

use super::{restore::Restore, spec::ParsedSandbox};
use crate::{
    model::{containers, pod_defaults},
    signing_keys::keyring::Keyring,
};

pub(super) fn pod_name(sandbox: &BatchSandbox, index: usize) -> String {
    match &*sandbox.spec.pod_name_prefix {
        "" => format!("{}-{index}", sandbox.name()),
        prefix => format!("{prefix}-{}-{index}", sandbox.name()),
    }
}

/// The template of the pod of `index`, with the saved images and the labels that the sandbox's
/// annotations add to it.
pub(super) fn full_template(sandbox: &ParsedSandbox, index: usize) -> Result<PodTemplate, Cause> {
    let mut template = sandbox.templates.pod_at(index)?;
    // Only a sandbox of one pod can be paused.
    if index == 0
        && let Some(restore) = Restore::of(sandbox)?
    {
        restore.apply(&mut template)?;
    }
    for (key, value) in sandbox.label_overrides()? {
        match value {
            Some(value) => template.labels.insert(key, value),
            None => template.labels.remove(&key),
        };
    }
    Ok(template)
}

/// The write that creates the pod of `index`, or `None` if its template is invalid.
pub(super) fn create_pod(
    sandbox: &ParsedSandbox,
    index: usize,
    keys: &Keyring,
    validation: FieldValidation,
) -> Option<Write> {
    let mut template = pod_defaults::apply(full_template(sandbox, index).ok()?, keys);
    containers::record(&mut template);
    let index_text = index.to_string();
    let labels = [(NAME_LABEL, sandbox.name()), (INDEX_LABEL, &index_text)];
    let pod = template.with_labels(labels).into_pod(&**sandbox);
    Some(Write::create::<PodView>(&pod_name(sandbox, index), pod).with_field_validation(validation))
}
