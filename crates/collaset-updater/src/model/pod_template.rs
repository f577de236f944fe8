//! Renders pods from the template of a CollaSet, and from the PodDecorations that add to that
//! template. A [`Variant`] names the revision of each.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    FieldValidation, Write, drain, names,
    template::{INVALID_TEMPLATE, PodTemplate},
};
use kube::Resource;
use serde_json::{Value, json};

use super::{
    decoration, in_place,
    lifecycle::Lifecycle,
    pod::Pod,
    restart,
    revision::{DecorationContent, PvcTemplate, Revisions, SetTemplates, Variant},
    traffic,
};
use crate::{
    api::{CollaSet, keys},
    reasons,
};

/// Whether the controller manages this label. Such labels are removed from a template: one that was
/// copied from a pod could otherwise get each new pod deleted or replaced.
pub(crate) fn is_managed_label(key: &String) -> bool {
    use keys::*;
    [
        CONTROL_LABEL,
        REVISION_LABEL,
        INSTANCE_ID_LABEL,
        TO_DELETE_LABEL,
        TO_REPLACE_LABEL,
        TO_EXCLUDE_LABEL,
        REPLACED_BY_UPDATE_LABEL,
        PAIR_NEW_ID_LABEL,
        PAIR_ORIGIN_NAME_LABEL,
        ORPHANED_LABEL,
        PRE_PULL_LABEL,
        drain::LABEL,
    ]
    .contains(&&**key)
        || key.starts_with(DECORATION_PREFIX)
        || Lifecycle::manages_label(key)
}

/// The pod template of one [`Variant`], with its decorations applied.
pub(crate) struct RenderedTemplate {
    pub(crate) template: PodTemplate,
    /// The templates of the set's revision.
    pub(crate) source: Arc<SetTemplates>,
}

impl RenderedTemplate {
    /// Applies the decorations of `variant` to `templates`. `draft` is the name and the content of
    /// one more decoration, which has no revision yet.
    pub(crate) fn new(
        templates: &Arc<SetTemplates>,
        variant: &Variant,
        draft: Option<(&str, &DecorationContent)>,
        revisions: &Revisions,
    ) -> Result<Self, Cause> {
        let mut decorations = Vec::from_iter(draft);
        for applied in variant.decorations() {
            let not_found = || revision_not_found(&applied.revision);
            let revision = revisions.get(&applied.revision).ok_or_else(not_found)?;
            match (revision.controller(), revision.decoration()) {
                (Some(owner), Some(content)) if owner.name == applied.name => {
                    decorations.push((&applied.name, content));
                }
                _ => return Err(not_found()),
            }
        }
        decorations.sort_by_key(|(name, decoration)| (decoration.weight.unwrap_or(0), *name));

        let mut template = templates.pod.clone();
        for (name, decoration) in decorations {
            if let Err(why) = decoration::apply(&decoration.template, &mut template) {
                let message = format!("PodDecoration {name} does not apply: {why}");
                return Err(Cause::new(INVALID_TEMPLATE, message));
            }
        }

        let (labels, annotations) = (&mut template.labels, &mut template.annotations);
        labels.retain(|key, _| !is_managed_label(key));
        labels.insert(keys::CONTROL_LABEL.into(), "true".into());
        labels.insert(keys::REVISION_LABEL.into(), variant.revision.to_string());
        for applied in variant.decorations() {
            let key = format!("{}{}", keys::DECORATION_PREFIX, applied.name);
            labels.insert(key, applied.revision.clone());
        }
        for key in in_place::ANNOTATIONS.iter().chain(&restart::ANNOTATIONS) {
            annotations.remove(*key);
        }
        annotations.insert(
            keys::DECORATIONS_ANNOTATION.into(),
            variant.decorations_as_json(),
        );
        Ok(Self {
            template,
            source: templates.clone(),
        })
    }

    /// The pod of the instance `id`. `pvcs` has the name of one PVC for each PVC template.
    pub(crate) fn pod(
        &self,
        set: &CollaSet,
        id: i64,
        labels: &[(&str, &str)],
        pvcs: &[&str],
    ) -> Value {
        let id = id.to_string();
        let labels = labels
            .iter()
            .copied()
            .chain([(keys::INSTANCE_ID_LABEL, &*id)]);
        let mut template = self.template.clone().with_labels(labels);
        let spec = &mut template.spec;
        let gate = json!({"conditionType": traffic::READINESS_GATE});
        decoration::upsert(spec, "readinessGates", gate, &["conditionType"]);
        for (PvcTemplate { name, .. }, claim) in self.source.pvcs.iter().zip(pvcs) {
            drover_runtime::pvc::mount(&mut template, name, claim);
        }
        if set.has_sequence_names() || !set.spec.service_name.is_empty() {
            let hostname = names::join(&set.name().replace('.', "-"), &id);
            template.spec.insert("hostname".into(), hostname.into());
        }
        let mut pod = template.into_pod(set);
        if !set.has_sequence_names() {
            pod["metadata"]["generateName"] = format!("{}-", set.name()).into();
        }
        pod
    }

    /// The create request for a pod from this template, to be sent as a dry run.
    pub(crate) fn dry_run(&self, set: &CollaSet) -> Write {
        let name = dry_run_name(set);
        let pvcs = vec![name.as_str(); self.source.pvcs.len()];
        Write::create::<Pod>(&name, self.pod(set, 0, &[], &pvcs))
    }

    /// Makes `write` conditional on a successful dry run of a pod from this template. Fields are
    /// validated strictly when a template becomes a revision, and not after that.
    pub(crate) fn guard(&self, set: &CollaSet, write: Write, fields: FieldValidation) -> Write {
        write.if_accepted(self.dry_run(set).with_field_validation(fields))
    }
}

pub(crate) fn revision_not_found(revision: &str) -> Cause {
    Cause::new(
        reasons::TARGET_CURRENT_REVISION_NOT_FOUND,
        format!("the ControllerRevision {revision:?} is missing or cannot be read"),
    )
}

/// The name of an object that is created only in a dry run.
pub(crate) fn dry_run_name(set: &impl Resource) -> String {
    names::join(set.name(), "trial")
}
