//! Builds each pod that a sandbox creates from its template.

use drover_api::sandbox::{BatchSandbox, INDEX_LABEL, NAME_LABEL};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{FieldValidation, Write, drain, pvc, service, template::PodTemplate};

use super::{node_drain, spec::ParsedSandbox, workspaces};
use crate::{
    model::{containers, pod_defaults, restore::Restore},
    signing_keys::keyring::Keyring,
};

pub(super) fn pod_name(sandbox: &BatchSandbox, index: usize) -> String {
    match &*sandbox.spec.pod_name_prefix {
        "" => format!("{}-{index}", sandbox.name()),
        prefix => format!("{prefix}-{}-{index}", sandbox.name()),
    }
}

/// The template of the pod of `index`, with its saved images, its workspaces and the labels that an
/// annotation adds to it.
pub(super) fn full_template(sandbox: &ParsedSandbox, index: usize) -> Result<PodTemplate, Cause> {
    let fork = sandbox.fork.as_ref().map_err(|it| it.cause().clone())?;
    let mut template = sandbox.templates.pod_at(index)?;
    // Only a sandbox of one pod can be paused with its images.
    if index == 0
        && let Some(restore) = Restore::of(sandbox)?
    {
        restore.apply(&mut template)?;
    } else if let Some(fork) = fork {
        fork.restore_into(&mut template)?;
    }
    for (volume, claim) in workspaces::claims_at(sandbox, index)? {
        pvc::mount(&mut template, &volume, &claim);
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
    let selected = [
        (service::LABEL, sandbox.spec.service.is_some()),
        (drain::LABEL, node_drain::should_move(sandbox)),
    ];
    let selected = selected.into_iter().filter(|(_, is_selected)| *is_selected);
    let labels = labels
        .into_iter()
        .chain(selected.map(|(key, _)| (key, sandbox.uid_str())));
    let pod = template.with_labels(labels).into_pod(&**sandbox);
    Some(Write::create::<PodView>(&pod_name(sandbox, index), pod).with_field_validation(validation))
}
