//! The labels, annotations and finalizers of the API, except for those of the PodOpsLifecycle.

/// A label on pods and PVCs, whose value is always `true`.
pub const CONTROL: &str = "kusionstack.io/control";
/// On a pod: the whole name of its revision.
pub const REVISION: &str = "controller-revision-hash";
/// A label on pods and PVCs, with their number within the set.
pub const INSTANCE_ID: &str = "collaset.kusionstack.io/instance-id";
/// A label on the pods and PVCs that a set has excluded.
pub const ORPHANED: &str = "collaset.kusionstack.io/orphaned";

/// A pod label that selects the pod for an update under `byLabel`. Any value counts.
pub const UPDATE_INCLUDED: &str = "collaset.kusionstack.io/update-included";
/// A pod label that asks to drain and delete the pod. Any value counts.
pub const TO_DELETE: &str = "collaset.kusionstack.io/to-delete";
/// A pod label that asks to replace the pod. Any value counts.
pub const TO_REPLACE: &str = "collaset.kusionstack.io/to-replace";
/// A pod label that asks the set to release the pod. Any value counts.
pub const TO_EXCLUDE: &str = "collaset.kusionstack.io/to-exclude";

/// On a pod that the policy replaces: the revision of its replacement.
pub const REPLACED_BY_UPDATE: &str = "collaset.kusionstack.io/replaced-by-replace-update";
/// A label on a pod that is being replaced, with the instance id of the replacement.
pub const PAIR_NEW_ID: &str = "collaset.kusionstack.io/replace-pair-new-id";
/// A label on a replacement pod, with the name of the pod that it replaces.
pub const PAIR_ORIGIN_NAME: &str = "collaset.kusionstack.io/replace-pair-origin-name";

/// Followed by a decoration's name, on a pod: the revision of it that the pod has.
pub const DECORATION_PREFIX: &str = "poddecoration.kusionstack.io/pd-";
/// A pod annotation with the revisions of all the pod's decorations.
pub const DECORATIONS: &str = "poddecoration.kusionstack.io/revisions";

/// The finalizer of a CollaSet.
pub const SET_FINALIZER: &str = "apps.kusionstack.io/pre-reclaim";
/// On decorations, and on the rules that KusionStack's controller has seen.
pub const PROTECTED_FINALIZER: &str = "finalizer.operating.kusionstack.io/protected";
