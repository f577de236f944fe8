//! CNClaim and CNClaimSet of `core.matrixorigin.io/v1alpha1`. Doc comments here are the CRDs'
//! descriptions.

mod claim;
mod claim_set;

use crate::{cel, schema::crd_with_optional_spec as crd};
pub use claim::*;
pub use claim_set::*;
use drover_core::names::{LABEL_LIMIT, SUFFIX_LENGTH};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, ValidationRule,
};

/// A set's name starts those of its claims, which go into a label on their pods.
pub const LONGEST_SET_NAME: usize = LABEL_LIMIT - SUFFIX_LENGTH - 1;

/// The labels and annotations on claims and on the pods of pools.
pub mod keys {
    /// On a claim: its id within its set.
    pub const INSTANCE_ID: &str = "claim.matrixorigin.io/instance-id";
    /// An annotation on a set's claim: if `true`, the set lacks pods, so one of an older template will do.
    pub const ACCEPTS_OUTDATED: &str = "drover.dev/accepts-outdated-pod";
    /// On a claim and its pod: the set's name.
    pub const SET_NAME: &str = "matrixorigin.io/claimset";
    /// On a pod and its claim: the pool's name.
    pub const POOL_NAME: &str = "pool.matrixorigin.io/pool-name";
    /// On a pod: `Unknown`, `Idle`, `Bound`, `Draining` or `Terminating`. A pod without it is never touched.
    pub const PHASE: &str = "pool.matrixorigin.io/phase";
    /// On a pod: its claim's name.
    pub const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";
    /// On a pod: its claim's `ownerName`.
    pub const OWNER: &str = "matrixorigin.io/owner";
    /// On a pod: its previous claim's `ownerName`.
    pub const LAST_OWNER: &str = "matrixorigin.io/last-owner";
    /// On a pod, with any value: it is not bound any more, and its claim is to be replaced.
    pub const OUTDATED: &str = "matrixorigin.io/outdated";
    /// An annotation on a pod: when it was released.
    pub const RECLAIMED_AT: &str = "matrixorigin.io/reclaimed-at";
    /// On a pod, with any value: it is deleted after its drain.
    pub const DIRECT_POD: &str = "pool.matrixorigin.io/direct-pod";
    /// An annotation on a pod, with any value: the same.
    pub const DELETE_ON_RECLAIM: &str = "matrixorigin.io/delete-on-reclaim";
    /// An annotation on a pod: the work that it has left, which its drain waits for.
    pub const SCORE: &str = "matrixorigin.io/score";
    /// An annotation on a workload's pod: if `true`, it returns to the pool after its drain.
    pub const REUSE: &str = "drover.dev/reuse";
    /// An annotation on a pod of a set: a hash of the set's claims. Its change has disruption budgets recounted.
    pub const CLAIMS_HASH: &str = "drover.dev/claims-hash";
    /// An annotation on a pod: its claim's UID, the labels that were replaced, and its Deployment.
    pub const BINDING: &str = "drover.dev/binding";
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
    vec![claim, set]
}

/// The field behind a claim's scale subresource. Only Kubernetes reads it, and a set's template lacks it.
fn claim_replicas() -> JSONSchemaProps {
    let rule = ValidationRule {
        rule: "self == 1".into(),
        message: Some("a claim holds one pod; a CNClaimSet holds several".into()),
        ..ValidationRule::default()
    };
    JSONSchemaProps {
        description: Some(
            "Always 1: the number of pods that a PodDisruptionBudget expects of the claim.".into(),
        ),
        type_: Some("integer".into()),
        format: Some("int32".into()),
        default: Some(JSON(1.into())),
        x_kubernetes_validations: Some(vec![rule]),
        ..JSONSchemaProps::default()
    }
}
