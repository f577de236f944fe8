//! Validates the spec of a PodDecoration.

use drover_core::conditions::Cause;
use serde_json::Value;

use crate::{
    api::PodDecoration,
    model::{
        decoration::strategy,
        revision::{RevisionContent, decoration_fields},
    },
};

pub(super) struct ValidatedSpec {
    /// The fields that a revision stores, and their parsed form.
    pub(super) fields: Value,
    pub(super) content: RevisionContent,
}

pub(super) fn validate(decoration: &PodDecoration) -> Result<ValidatedSpec, Cause> {
    strategy::validate(decoration)?;
    let fields = decoration_fields(&decoration.spec)?;
    Ok(ValidatedSpec {
        content: RevisionContent::parse_decoration(&fields)?,
        fields,
    })
}
