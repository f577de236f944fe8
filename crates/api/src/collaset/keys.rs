//! The labels, annotations and finalizers of the CollaSet API, which comes from the KusionStack project. The
//! labels that take a pod out of service and put it back are not here, but in the controller.

/// A label that marks the pods and PVCs which this controller manages. Its value is always `true`.
pub const CONTROL_LABEL: &str = "kusionstack.io/control";
/// A pod label with the name of the pod's ControllerRevision.
pub const REVISION_LABEL: &str = "controller-revision-hash";
/// A label on pods and PVCs, with their number within the set.
pub const INSTANCE_ID_LABEL: &str = "collaset.kusionstack.io/instance-id";
/// A label on the pods and PVCs that were removed from a set without being deleted, as by `podToExclude`.
pub const ORPHANED_LABEL: &str = "collaset.kusionstack.io/orphaned";

/// A pod label that selects the pod for an update under `byLabel`. Any value counts.
pub const UPDATE_INCLUDED_LABEL: &str = "collaset.kusionstack.io/update-included";
/// A pod label that asks to take the pod out of service and then delete it. Any value counts.
pub const TO_DELETE_LABEL: &str = "collaset.kusionstack.io/to-delete";
/// A pod label that asks to replace the pod. Any value counts.
pub const TO_REPLACE_LABEL: &str = "collaset.kusionstack.io/to-replace";
/// A pod label that asks to remove the pod from its set without deleting it. Any value counts.
pub const TO_EXCLUDE_LABEL: &str = "collaset.kusionstack.io/to-exclude";

/// A label on a pod that the update policy `Replace` is replacing, with the revision of the new pod.
pub const REPLACED_BY_UPDATE_LABEL: &str = "collaset.kusionstack.io/replaced-by-replace-update";
/// A label on a pod that is being replaced, with the instance id of the replacement.
pub const PAIR_NEW_ID_LABEL: &str = "collaset.kusionstack.io/replace-pair-new-id";
/// A label on a replacement pod, with the name of the pod that it replaces.
pub const PAIR_ORIGIN_NAME_LABEL: &str = "collaset.kusionstack.io/replace-pair-origin-name";

/// The prefix of a pod label. The key ends with a PodDecoration's name, and the value is the revision of that
/// decoration which the pod has.
pub const DECORATION_PREFIX: &str = "poddecoration.kusionstack.io/pd-";
/// A pod annotation with the revisions of all the PodDecorations that the pod has.
pub const DECORATIONS_ANNOTATION: &str = "poddecoration.kusionstack.io/revisions";

/// The finalizer of a CollaSet.
pub const SET_FINALIZER: &str = "apps.kusionstack.io/pre-reclaim";
/// The finalizer of a PodDecoration. KusionStack's controller also adds it to PodTransitionRules, from which
/// Drover only removes it.
pub const PROTECTED_FINALIZER: &str = "finalizer.operating.kusionstack.io/protected";
