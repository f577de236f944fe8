//! Renders the pod template of each variant that a CollaSet uses. A [`Variant`] is a revision of
//! the set, together with one revision of each PodDecoration that adds to the pod.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use drover_core::conditions::Cause;
use drover_runtime::template::INVALID_TEMPLATE;
use kube::core::{Selector, SelectorExt};

use crate::model::{
    pod_template::{RenderedTemplate, revision_not_found},
    revision::{Revisions, Variant},
};

type Rendered = Result<Arc<RenderedTemplate>, Cause>;

/// Renders each variant only once, because many pods share it.
pub(super) struct Renderer<'a> {
    revisions: &'a Revisions,
    selector: Selector,
    cache: RefCell<HashMap<Variant, Rendered>>,
}

impl<'a> Renderer<'a> {
    pub(super) fn new(revisions: &'a Revisions, selector: Selector) -> Self {
        Self {
            revisions,
            selector,
            cache: RefCell::default(),
        }
    }

    /// The revision may belong to another set, if the pod has joined through `podToInclude`.
    pub(super) fn render(&self, variant: &Variant) -> Rendered {
        let mut cache = self.cache.borrow_mut();
        if let Some(rendered) = cache.get(variant) {
            return rendered.clone();
        }
        let revision = self.revisions.get(&variant.revision);
        let rendered = revision
            .and_then(|revision| revision.set_templates())
            .ok_or_else(|| revision_not_found(&variant.revision))
            .and_then(|templates| RenderedTemplate::new(templates, variant, None, self.revisions))
            .map(Arc::new);
        cache.insert(variant.clone(), rendered.clone());
        rendered
    }

    /// Renders a variant that a pod is going to get, and fails if the set would not select the pod.
    pub(super) fn render_target(&self, variant: &Variant) -> Rendered {
        let rendered = self.render(variant)?;
        if !self.selector.matches(&rendered.template.labels) {
            let message = format!("spec.selector would not match a pod of {variant}");
            return Err(Cause::new(INVALID_TEMPLATE, message));
        }
        Ok(rendered)
    }
}
