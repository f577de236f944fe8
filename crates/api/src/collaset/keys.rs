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

/// A label on the PVCs of a set, with the name of their template.
pub const PVC_TEMPLATE_NAME_LABEL: &str = "collaset.kusionstack.io/pvc-template-name";
/// A label on the PVCs of a set, with the hash of their template.
pub const PVC_TEMPLATE_HASH_LABEL: &str = "collaset.kusionstack.io/pvc-template-hash";
/// The label of a pod that pulls images for a set's update. Its value is the revision of that update, or is
/// empty if an image is a PodDecoration's.
pub const PRE_PULL_LABEL: &str = "drover.dev/pre-pull";

/// An annotation of a set that ends the wait of one step. Its value is an [`approval`].
pub const APPROVE_ANNOTATION: &str = "drover.dev/approve";
/// An annotation of a set that rolls back the revision which it names.
pub const ABORT_ANNOTATION: &str = "drover.dev/abort";
/// An annotation of a set that starts the rollout of the revision which it names again, after a rollback.
pub const RETRY_ANNOTATION: &str = "drover.dev/retry";

/// The value of [`APPROVE_ANNOTATION`] for `step`, counted from 1, of the rollout of `revision`.
pub fn approval(revision: &str, step: i32) -> String {
    format!("{revision}/{step}")
}

/// The finalizer of a CollaSet.
pub const SET_FINALIZER: &str = "apps.kusionstack.io/pre-reclaim";
/// The finalizer of a PodDecoration and of an OperationJob. KusionStack's controller also adds it to PodTransitionRules, from which
/// Drover only removes it.
pub const PROTECTED_FINALIZER: &str = "finalizer.operating.kusionstack.io/protected";
