//! The labels, annotations and finalizers of the API, but for those of the lifecycle.

/// On a pod or a claim, always `true`.
pub const CONTROL: &str = "kusionstack.io/control";
/// On a pod: the whole name of its revision.
pub const REVISION: &str = "controller-revision-hash";
/// On a pod or a claim: its number within its set.
pub const INSTANCE_ID: &str = "collaset.kusionstack.io/instance-id";
/// On a pod or a claim that has been excluded.
pub const ORPHANED: &str = "collaset.kusionstack.io/orphaned";

// Requests on a pod. Any value counts.
pub const UPDATE_INCLUDED: &str = "collaset.kusionstack.io/update-included";
pub const TO_DELETE: &str = "collaset.kusionstack.io/to-delete";
pub const TO_REPLACE: &str = "collaset.kusionstack.io/to-replace";
pub const TO_EXCLUDE: &str = "collaset.kusionstack.io/to-exclude";

/// On a pod that the policy replaces: the revision of its replacement.
pub const REPLACED_BY_UPDATE: &str = "collaset.kusionstack.io/replaced-by-replace-update";
/// On a pod that is being replaced.
pub const PAIR_NEW_ID: &str = "collaset.kusionstack.io/replace-pair-new-id";
/// On its replacement.
pub const PAIR_ORIGIN_NAME: &str = "collaset.kusionstack.io/replace-pair-origin-name";

/// Followed by a decoration's name, on a pod: the revision of it that the pod has.
pub const DECORATION_PREFIX: &str = "poddecoration.kusionstack.io/pd-";
/// An annotation with all of those.
pub const DECORATIONS: &str = "poddecoration.kusionstack.io/revisions";

pub const SET_FINALIZER: &str = "apps.kusionstack.io/pre-reclaim";
/// On decorations, and on the rules that KusionStack's controller has seen.
pub const PROTECTED_FINALIZER: &str = "finalizer.operating.kusionstack.io/protected";
