//! From revisions to pods.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    FieldValidation, Write, names,
    template::{INVALID_TEMPLATE, PodTemplate},
};
use kube::{
    Resource,
    core::{Selector, SelectorExt},
};
use serde_json::{Value, json};

use crate::{
    api::{CollaSet, keys},
    caches::Namespace,
    decoration::{self, Decorations},
    lifecycle::Lifecycle,
    pod::Pod,
    revision::{Blueprint, ClaimTemplate, Decor, Revision, Variant},
    traffic, updater,
};

pub(super) const REVISION_NOT_FOUND: &str = "TargetCurrentRevisionNotFound";

/// Whether the controller writes this label. A template that has one, as when it was copied from a
/// pod, would otherwise have each new pod deleted or replaced.
pub(super) fn is_ours(key: &String) -> bool {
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
        || Lifecycle::owns(key)
}

/// What all pods of a variant have in common.
pub(super) struct Rendered {
    pub(super) template: PodTemplate,
    pub(super) blueprint: Arc<Blueprint>,
}

/// Renders each variant once.
pub(super) struct Renderer<'a, N> {
    pub(super) namespace: &'a N,
    selector: Selector,
    rendered: RefCell<HashMap<Variant, Result<Arc<Rendered>, Cause>>>,
}

impl<'a, N: Namespace> Renderer<'a, N> {
    pub(super) fn new(namespace: &'a N, selector: Selector) -> Self {
        Self {
            namespace,
            selector,
            rendered: RefCell::default(),
        }
    }

    /// The revision may be another set's, for a pod that was taken in.
    pub(super) fn render(&self, variant: &Variant) -> Result<Arc<Rendered>, Cause> {
        if let Some(known) = self.rendered.borrow().get(variant) {
            return known.clone();
        }
        let revision = self.namespace.revision(&variant.revision);
        let blueprint = revision
            .as_deref()
            .and_then(Revision::blueprint)
            .ok_or_else(|| not_found(&variant.revision));
        let rendered = blueprint
            .and_then(|blueprint| self.decorate(blueprint, variant, None))
            .map(Arc::new);
        self.rendered
            .borrow_mut()
            .insert(variant.clone(), rendered.clone());
        rendered
    }

    /// Like `render`, for a variant that a pod is to get.
    pub(super) fn target(&self, variant: &Variant) -> Result<Arc<Rendered>, Cause> {
        let rendered = self.render(variant)?;
        if !self.selector.matches(&rendered.template.labels) {
            return Err(Cause::new(
                INVALID_TEMPLATE,
                format!("spec.selector would not match a pod of {variant}"),
            ));
        }
        Ok(rendered)
    }

    /// With a `draft` of a decoration too, by its name.
    pub(super) fn decorate(
        &self,
        blueprint: &Arc<Blueprint>,
        variant: &Variant,
        draft: Option<(&str, &Decor)>,
    ) -> Result<Rendered, Cause> {
        let mut revisions = Vec::new();
        for applied in variant.decorations() {
            let is_genuine = |revision: &Arc<Revision>| {
                revision
                    .controller()
                    .is_some_and(|owner| owner.name == applied.name)
            };
            revisions.push((
                applied,
                self.namespace
                    .revision(&applied.revision)
                    .filter(is_genuine),
            ));
        }
        let mut decors = Vec::from_iter(draft);
        for (applied, revision) in &revisions {
            decors.push((
                &applied.name,
                revision
                    .as_deref()
                    .and_then(Revision::decor)
                    .ok_or_else(|| not_found(&applied.revision))?,
            ));
        }
        decors.sort_by_key(|(name, decor)| (decor.weight.unwrap_or(0), *name));

        let mut template = blueprint.pod.clone();
        for (name, decor) in decors {
            decoration::apply(&decor.template, &mut template).map_err(|why| {
                Cause::new(
                    INVALID_TEMPLATE,
                    format!("PodDecoration {name} does not apply: {why}"),
                )
            })?;
        }
        template.labels.retain(|key, _| !is_ours(key));
        template
            .annotations
            .retain(|key, _| !updater::ANNOTATIONS.contains(&&**key));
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
        Ok(Rendered {
            template,
            blueprint: blueprint.clone(),
        })
    }
}

fn not_found(revision: &str) -> Cause {
    Cause::new(
        REVISION_NOT_FOUND,
        format!("the ControllerRevision {revision:?} is missing or cannot be read"),
    )
}

impl Rendered {
    /// The pod of `id`. `claims` are the names of those for the blueprint's claim templates.
    pub(super) fn pod(
        &self,
        set: &CollaSet,
        id: i64,
        labels: &[(&str, &str)],
        claims: &[&str],
    ) -> Value {
        let id = id.to_string();
        let mut template = self
            .template
            .clone()
            .with_labels(labels.iter().copied().chain([(keys::INSTANCE_ID, &*id)]));
        let mut put = |list: &str, item: Value, identity: &str| {
            item.as_object()
                .into_iter()
                .for_each(|item| decoration::put(&mut template.spec, list, item, &[identity]));
        };
        put(
            "readinessGates",
            json!({"conditionType": traffic::GATE}),
            "conditionType",
        );
        for (ClaimTemplate { name, .. }, claim) in self.blueprint.claims.iter().zip(claims) {
            put(
                "volumes",
                json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}),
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
    pub(super) fn trial(&self, set: &CollaSet) -> Write {
        let name = trial_name(set);
        Write::create::<Pod>(
            &name,
            self.pod(set, 0, &[], &vec![&*name; self.blueprint.claims.len()]),
        )
    }

    /// Withholds `write` unless the API server would accept such a pod. Fields are validated strictly when
    /// a template becomes a revision, and not again.
    pub(super) fn guard(&self, set: &CollaSet, write: Write, fields: FieldValidation) -> Write {
        write.if_accepted(self.trial(set).with_field_validation(fields))
    }
}

/// Withholds `write` unless the API server would accept a pod of `set` with the `draft` of a decoration.
pub(crate) fn guard_decoration(
    write: Write,
    set: &CollaSet,
    draft: (&str, &Decor),
    others: &Decorations,
    namespace: &impl Namespace,
) -> Write {
    let revision = namespace.revision(set.updated_revision());
    let Some(blueprint) = revision.as_deref().and_then(Revision::blueprint) else {
        return write;
    };
    let others = others
        .latest_for(&blueprint.pod.labels)
        .into_iter()
        .filter(|applied| applied.name != draft.0);
    let variant = Variant::new(set.updated_revision().into(), others);
    match Renderer::new(namespace, Selector::default()).decorate(blueprint, &variant, Some(draft)) {
        Ok(rendered) => rendered.guard(set, write, FieldValidation::Strict),
        // The set will say so itself, and keep its pods as they are.
        Err(_) => write,
    }
}

/// For an object that is only created in a dry run.
pub(super) fn trial_name(set: &impl Resource) -> String {
    names::join(set.name(), "trial")
}
