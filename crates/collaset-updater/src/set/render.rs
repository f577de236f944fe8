//! Renders the templates of a set's pods, and the owner references of its children.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    View,
    template::{INVALID_TEMPLATE, controlled_by},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::{
    api::CollaSet,
    model::{
        pod_template::{RenderedTemplate, revision_not_found},
        revision::{Revisions, Variant},
    },
};

type Rendered = Result<Arc<RenderedTemplate>, Cause>;

/// Renders each variant once.
pub(super) struct Renderer<'a> {
    revisions: &'a Revisions,
    selector: Selector,
    rendered: RefCell<HashMap<Variant, Rendered>>,
}

impl<'a> Renderer<'a> {
    pub(super) fn new(revisions: &'a Revisions, selector: Selector) -> Self {
        Self {
            revisions,
            selector,
            rendered: RefCell::default(),
        }
    }

    /// The variant of an included pod may have the revision of another set.
    pub(super) fn render(&self, variant: &Variant) -> Rendered {
        if let Some(known) = self.rendered.borrow().get(variant) {
            return known.clone();
        }
        let rendered = match self
            .revisions
            .get(&variant.revision)
            .and_then(|revision| revision.set_templates())
        {
            Some(templates) => {
                RenderedTemplate::new(templates, variant, None, self.revisions).map(Arc::new)
            }
            None => Err(revision_not_found(&variant.revision)),
        };
        self.rendered
            .borrow_mut()
            .insert(variant.clone(), rendered.clone());
        rendered
    }

    /// Like `render`, for a variant that a pod is going to get. The set's selector must match it.
    pub(super) fn target(&self, variant: &Variant) -> Rendered {
        let rendered = self.render(variant)?;
        if !self.selector.matches(&rendered.template.labels) {
            return Err(Cause::new(
                INVALID_TEMPLATE,
                format!("spec.selector would not match a pod of {variant}"),
            ));
        }
        Ok(rendered)
    }
}

/// The owner references of `object`, with or without one to `set`.
pub(super) fn owners(object: &impl View, set: &CollaSet, is_owned: bool) -> Vec<OwnerReference> {
    let others = object
        .owner_references()
        .iter()
        .filter(|owner| owner.uid != set.uid_str());
    others
        .cloned()
        .chain(is_owned.then(|| controlled_by(set)))
        .collect()
}
