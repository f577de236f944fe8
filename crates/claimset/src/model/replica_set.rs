//! The ReplicaSet fields that the controller caches, and the Deployment revision that a ReplicaSet stands for.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use k8s_openapi::{
    api::apps::v1::ReplicaSet,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference},
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

pub(super) const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";
const REVISION_ANNOTATION: &str = "deployment.kubernetes.io/revision";

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = ReplicaSet)]
#[serde(default)]
pub(crate) struct ReplicaSetView {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    pub(super) metadata: ObjectMeta,
    pub(crate) spec: ReplicaSetSpec,
    status: ReplicaSetStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ReplicaSetSpec {
    pub(crate) selector: LabelSelector,
    replicas: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ReplicaSetStatus {
    replicas: i32,
}

impl ReplicaSetView {
    pub(crate) fn deployment(&self) -> Option<&OwnerReference> {
        self.controller()
            .filter(|owner| is_apps_kind(owner, "Deployment"))
    }

    /// Returns `None` if no Deployment controls this ReplicaSet.
    pub(crate) fn deployment_revision(&self) -> Option<DeploymentRevision> {
        let deployment = self.deployment()?;
        Some(DeploymentRevision {
            name: deployment.name.clone(),
            uid: deployment.uid.clone(),
            revision: self.revision(),
            template_hash: self
                .label(TEMPLATE_HASH_LABEL)
                .unwrap_or_default()
                .to_owned(),
        })
    }

    pub(super) fn revision(&self) -> u64 {
        let revision = self.annotation(REVISION_ANNOTATION).unwrap_or_default();
        revision.parse().unwrap_or(0)
    }

    /// Whether the ReplicaSet controller is about to delete some of its pods.
    pub(crate) fn is_scaling_in(&self) -> bool {
        matches!(self.spec.replicas, Some(desired) if desired == 0 || desired < self.status.replicas)
    }

    /// Whether a change can alter which revision of a Deployment is the newest. Most updates cannot:
    /// they change only the counts in the status, as happens whenever a claim takes a pod.
    pub(crate) fn is_revision_change(old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) -> bool {
        let identity = |it: &Arc<Self>| (it.uid(), it.deployment_revision(), it.is_terminating());
        old.map(identity) != new.map(identity)
    }
}

pub(super) fn is_apps_kind(owner: &OwnerReference, kind: &str) -> bool {
    owner.kind == kind && owner.api_version == "apps/v1"
}

/// A Deployment and one of its pod templates. A bound pod stores this in an annotation, because the binding
/// takes the pod out of its ReplicaSet.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeploymentRevision {
    #[serde(rename = "deployment")]
    pub(crate) name: String,
    pub(super) uid: String,
    pub(super) revision: u64,
    pub(super) template_hash: String,
}

impl DeploymentRevision {
    /// A reference to the Deployment as an owner that is not the controller.
    pub(super) fn owner_reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: "apps/v1".into(),
            kind: "Deployment".into(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            ..OwnerReference::default()
        }
    }
}
