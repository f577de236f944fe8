//! CNClaim, CNClaimSet and CNPool of `core.matrixorigin.io/v1alpha1`, an API from the operator of the MatrixOne
//! database. Doc comments here are the CRDs' descriptions.

mod claim;
mod claim_set;
mod pool;

use crate::{cel, schema::crd_with_optional_spec as crd};
pub use claim::*;
pub use claim_set::*;
use drover_core::names::{LABEL_LIMIT, SUFFIX_LENGTH};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, ValidationRule,
};
pub use pool::*;

/// The maximum length of a set's name. It is the prefix of its claims' names, which must fit into a pod label.
pub const LONGEST_SET_NAME: usize = LABEL_LIMIT - SUFFIX_LENGTH - 1;

/// The labels and annotations on claims and on the pods of pools.
pub mod keys {
    /// This label holds a claim's ID within its set.
    pub const INSTANCE_ID_LABEL: &str = "claim.matrixorigin.io/instance-id";
    /// A set gives a claim this annotation, with the value `true`, if the claim may bind a pod of an older template.
    pub const ACCEPTS_OUTDATED_ANNOTATION: &str = "drover.dev/accepts-outdated-pod";
    /// This label holds the set's name, on a claim and on its pod.
    pub const SET_NAME_LABEL: &str = "matrixorigin.io/claimset";
    /// This label holds the pool's name, on a pod and on its claim.
    pub const POOL_NAME_LABEL: &str = "pool.matrixorigin.io/pool-name";
    /// This pod label is `Unknown`, `Idle`, `Bound`, `Draining` or `Terminating`. A pod without it is ignored.
    pub const PHASE_LABEL: &str = "pool.matrixorigin.io/phase";
    /// This pod label holds the name of the pod's claim.
    pub const CLAIMED_BY_LABEL: &str = "pool.matrixorigin.io/claimed-by";
    /// This pod label holds the `ownerName` of the pod's claim.
    pub const OWNER_LABEL: &str = "matrixorigin.io/owner";
    /// This pod label holds the `ownerName` of the pod's previous claim.
    pub const LAST_OWNER_LABEL: &str = "matrixorigin.io/last-owner";
    /// A pod with this label gets no new binding, and a set replaces the claim that holds it.
    pub const OUTDATED_LABEL: &str = "matrixorigin.io/outdated";
    /// This pod annotation holds the time at which a claim released the pod. The pod then drains, which means
    /// that it finishes its work.
    pub const RECLAIMED_AT_ANNOTATION: &str = "matrixorigin.io/reclaimed-at";
    /// A pod with this label is deleted after its drain.
    pub const DIRECT_POD_LABEL: &str = "pool.matrixorigin.io/direct-pod";
    /// A pod with this annotation is deleted after its drain.
    pub const DELETE_ON_RECLAIM_ANNOTATION: &str = "matrixorigin.io/delete-on-reclaim";
    /// This pod annotation reports the remaining work, which a drain waits for.
    pub const SCORE_ANNOTATION: &str = "matrixorigin.io/score";
    /// If this annotation is `true`, a pod that has a controller returns to the pool after its drain.
    pub const REUSE_ANNOTATION: &str = "drover.dev/reuse";
    /// This pod annotation holds a hash of a set's claims. A change makes Kubernetes update the status of the
    /// pod's PodDisruptionBudget.
    pub const CLAIMS_HASH_ANNOTATION: &str = "drover.dev/claims-hash";
    /// This label holds the hash of the template from which a CNPool has created the pod.
    pub const POOL_REVISION_LABEL: &str = "drover.dev/pool-revision";
    /// A CNPool gives this annotation to the pod that a rollout adds beyond `maxPods`. Only a claim that replaces
    /// an outdated claim can bind that pod.
    pub const SURGE_POD_ANNOTATION: &str = "drover.dev/surge-pod";
    /// This annotation holds the zone in which a claim prefers its pod.
    pub const PREFERRED_ZONE_ANNOTATION: &str = "drover.dev/preferred-zone";
    /// This label marks the Lease of a claim. Its value is the claim's UID.
    pub const LEASE_LABEL: &str = "drover.dev/lease-of";
    /// This pod annotation holds the claim's UID, the labels that the binding replaced, and the pod's Deployment.
    pub const BINDING_ANNOTATION: &str = "drover.dev/binding";
}

/// The CRDs that the controllers serve.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let (mut claim, mut set) = (crd::<CNClaim>(), crd::<CNClaimSet>());
    cel::limit_name(
        &mut claim,
        LABEL_LIMIT,
        "since it goes into a label on the pod",
    );
    cel::limit_name(
        &mut set,
        LONGEST_SET_NAME,
        "since its claims' names go into a label on their pods",
    );
    for spec in cel::roots(&mut claim).filter_map(|root| root.properties.as_mut()?.get_mut("spec"))
    {
        spec.properties
            .get_or_insert_default()
            .insert("replicas".into(), claim_replicas());
    }
    let mut pool = crate::schema::crd::<CNPool>();
    cel::require_at_creation(
        &mut pool,
        &format!("!has(self.spec.podTemplate) || size(self.metadata.name) <= {LABEL_LIMIT}"),
        &format!(
            "metadata.name must have at most {LABEL_LIMIT} characters, since it goes into a label on the pods"
        ),
    );
    vec![claim, set, pool]
}

/// The field for a claim's scale subresource. Only Kubernetes reads it, and a set's template does not have it.
fn claim_replicas() -> JSONSchemaProps {
    let rule = ValidationRule {
        rule: "self == 1".into(),
        message: Some("a claim holds one pod; a CNClaimSet holds several".into()),
        ..ValidationRule::default()
    };
    JSONSchemaProps {
        description: Some(
            "The number of pods that a PodDisruptionBudget expects for the claim. It is always 1."
                .into(),
        ),
        type_: Some("integer".into()),
        format: Some("int32".into()),
        default: Some(JSON(1.into())),
        x_kubernetes_validations: Some(vec![rule]),
        ..JSONSchemaProps::default()
    }
}
