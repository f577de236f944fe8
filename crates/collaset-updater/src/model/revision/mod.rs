//! The templates that a CollaSet or a PodDecoration has had, which are stored as
//! ControllerRevisions.

mod content;
mod history;
pub(crate) mod normalize;
mod variant;
mod view;

pub(crate) use content::{
    DecorationContent, PvcTemplate, RevisionContent, SetTemplates, decoration_fields, set_fields,
};
pub(crate) use history::History;
pub(crate) use variant::{DecorationRevision, Variant};
pub(crate) use view::{HASH_LABEL, LazyRevision, Revision, Revisions, UPDATE_CHECKS_ANNOTATION};
