//! Renders pods from the revisions of a set and of its decorations.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    FieldValidation, Write, names,
    template::{INVALID_TEMPLATE, PodTemplate},
};
use kube::Resource;
use serde_json::{Value, json};

use super::{
    decoration, in_place,
    lifecycle::Lifecycle,
    pod::Pod,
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
        CONTROL,
        REVISION,
        INSTANCE_ID,
        TO_DELETE,
        TO_REPLACE,
        TO_EXCLUDE,
        REPLACED_BY_UPDATE,
        PAIR_NEW_ID,
        PAIR_ORIGIN_NAME,
        ORPHANED,
    ]
    .contains(&&**key)
        || key.starts_with(DECORATION_PREFIX)
        || Lifecycle::manages_label(key)
}

/// What all pods of a variant have in common.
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
            let content = revisions
                .get(&applied.revision)
                .filter(|revision| {
                    revision
                        .controller()
                        .is_some_and(|owner| owner.name == applied.name)
                })
                .and_then(|revision| revision.decoration())
                .ok_or_else(|| revision_not_found(&applied.revision))?;
            decorations.push((&applied.name, content));
        }
        decorations.sort_by_key(|(name, decoration)| (decoration.weight.unwrap_or(0), *name));

        let mut template = templates.pod.clone();
        for (name, decoration) in decorations {
            decoration::apply(&decoration.template, &mut template).map_err(|why| {
                Cause::new(
                    INVALID_TEMPLATE,
                    format!("PodDecoration {name} does not apply: {why}"),
                )
            })?;
        }
        template.labels.retain(|key, _| !is_managed_label(key));
        template
            .annotations
            .retain(|key, _| !in_place::ANNOTATIONS.contains(&&**key));
        let labels = variant.decorations().iter().map(|applied| {
            (
                format!("{}{}", keys::DECORATION_PREFIX, applied.name),
                applied.revision.clone(),
            )
        });
        template.labels.extend(labels);
        template
            .annotations
            .insert(keys::DECORATIONS.into(), variant.decorations_as_json());
        let template =
            template.with_labels([(keys::CONTROL, "true"), (keys::REVISION, &variant.revision)]);
        Ok(RenderedTemplate {
            template,
            source: templates.clone(),
        })
    }

    /// The pod of instance `id`. `pvcs` has the name of one PVC for each PVC template.
    pub(crate) fn pod(
        &self,
        set: &CollaSet,
        id: i64,
        labels: &[(&str, &str)],
        pvcs: &[&str],
    ) -> Value {
        let id = id.to_string();
        let mut template = self
            .template
            .clone()
            .with_labels(labels.iter().copied().chain([(keys::INSTANCE_ID, &*id)]));
        let mut put = |list: &str, item: Value, merge_key: &str| {
            decoration::upsert(&mut template.spec, list, item, &[merge_key])
        };
        put(
            "readinessGates",
            json!({"conditionType": traffic::GATE}),
            "conditionType",
        );
        for (PvcTemplate { name, .. }, pvc) in self.source.pvcs.iter().zip(pvcs) {
            put(
                "volumes",
                json!({"name": name, "persistentVolumeClaim": {"claimName": pvc}}),
                "name",
            );
        }
        if set.has_sequence_names() {
            template.spec.insert(
                "hostname".into(),
                names::join(&set.name().replace('.', "-"), &id).into(),
            );
        }
        let mut pod = template.into_pod(set);
        if !set.has_sequence_names() {
            pod["metadata"]["generateName"] = format!("{}-", set.name()).into();
        }
        pod
    }

    /// The creation of such a pod, for a dry run.
    pub(crate) fn dry_run(&self, set: &CollaSet) -> Write {
        let name = dry_run_name(set);
        Write::create::<Pod>(
            &name,
            self.pod(set, 0, &[], &vec![&*name; self.source.pvcs.len()]),
        )
    }

    /// Makes `write` depend on the API server accepting such a pod. Fields are validated strictly
    /// when a template becomes a revision, and not after that.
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
