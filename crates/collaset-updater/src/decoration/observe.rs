//! Reads what the ControllerRevisions and the status of a PodDecoration depend on.

use std::sync::Arc;

use crate::{
    api::PodDecoration,
    caches::Caches,
    model::{decoration::SetWithPods, revision::Revisions},
};

pub(super) struct Observed {
    pub(super) decoration: Arc<PodDecoration>,
    /// All decorations of the namespace.
    pub(super) all: Vec<Arc<PodDecoration>>,
    pub(super) sets: Vec<SetWithPods>,
    /// The decoration's revisions, and the updated revisions of all CollaSets and decorations.
    pub(super) revisions: Revisions,
}

pub(super) fn observe(decoration: Arc<PodDecoration>, caches: &Caches) -> Observed {
    let all = caches.decorations_by_namespace.all(&*decoration);
    let sets = caches.sets_with_pods(&*decoration);
    let updated = all
        .iter()
        .filter_map(|other| Some(&*other.status.as_ref()?.updated_revision))
        .chain(sets.iter().map(|set| set.set.updated_revision()));
    Observed {
        revisions: caches.revisions_for(&*decoration, updated),
        decoration,
        all,
        sets,
    }
}
