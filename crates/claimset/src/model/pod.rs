//! A pod of a pool, and the meaning of its labels and annotations.
//!
//! The label [`keys::PHASE_LABEL`] makes a pod part of a pool. A CNClaim binds an idle pod by changing that label.
//! When the claim releases the pod, the pod drains, which means that it finishes its work.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{
    claimset::{CNClaim, Workload, keys},
    schema::is_default,
};
use drover_core::{
    conditions,
    meta::MetaExt,
    pod::{Failure, Phase, PodView},
};
use kube::Resource;
use serde::{Deserialize, Serialize};

use super::replica_set::{DeploymentRevision, TEMPLATE_HASH_LABEL, is_apps_kind};

/// The values of the label [`keys::PHASE_LABEL`].
pub(crate) mod phase {
    pub(crate) const UNKNOWN: &str = "Unknown";
    pub(crate) const IDLE: &str = "Idle";
    pub(crate) const BOUND: &str = "Bound";
    pub(crate) const DRAINING: &str = "Draining";
    pub(crate) const TERMINATING: &str = "Terminating";
    pub(crate) const ALL: [&str; 5] = [UNKNOWN, IDLE, BOUND, DRAINING, TERMINATING];
}

/// The cached fields of a pod, with its annotation [`keys::BINDING_ANNOTATION`] parsed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodView")]
pub(crate) struct PoolPod {
    pub(crate) view: Arc<PodView>,
    pub(crate) binding_record: Option<Box<BindingRecord>>,
}

/// The annotation [`keys::BINDING_ANNOTATION`]. It records what a binding has changed, so that a release can undo it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BindingRecord {
    /// The UID distinguishes the claim from a later one of the same name. It is empty after the release.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) claim_uid: String,
    /// For each key in `additionalPodLabels`, the value that the pod had before.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) replaced_labels: BTreeMap<String, Option<String>>,
    /// Whether the claim also holds another pod, as in a migration. When the other pod is released,
    /// this field is cleared. That change to the remaining pod makes Kubernetes update the status
    /// of its PodDisruptionBudget.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) claim_holds_another_pod: bool,
    /// How often the pod's containers had restarted before the binding.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) earlier_restarts: i32,
    /// The Deployment that the pod was taken from. It stays recorded until the drain ends.
    #[serde(rename = "origin", skip_serializing_if = "Option::is_none")]
    pub(super) deployment: Option<DeploymentRevision>,
}

impl From<PodView> for PoolPod {
    fn from(view: PodView) -> Self {
        Self {
            binding_record: view.json_annotation(keys::BINDING_ANNOTATION),
            view: Arc::new(view),
        }
    }
}

drover_runtime::pod_view!(PoolPod);

impl PoolPod {
    /// The value of the phase label, which is unrelated to `status.phase`.
    pub(crate) fn phase(&self) -> &str {
        self.label(keys::PHASE_LABEL).unwrap_or_default()
    }

    pub(crate) fn is_labelled_outdated(&self) -> bool {
        self.label(keys::OUTDATED_LABEL).is_some()
    }

    pub(crate) fn is_controlled_by(&self, object: &impl Resource) -> bool {
        self.controller()
            .is_some_and(|owner| owner.uid == object.uid_str())
    }

    /// The hash of the template from which a CNPool has created the pod.
    pub(crate) fn pool_revision(&self) -> Option<&str> {
        self.label(keys::POOL_REVISION_LABEL)
    }

    /// The name of the CNPool that has created the pod.
    pub(crate) fn cn_pool_name(&self) -> Option<&str> {
        self.pool_revision().and(self.label(keys::POOL_NAME_LABEL))
    }

    /// Whether only a [surge claim](super::claim::is_surge) may bind the pod.
    pub(crate) fn is_surge(&self) -> bool {
        self.annotation(keys::SURGE_POD_ANNOTATION).is_some()
    }

    /// Whether a binding takes the pod away from its controller, as it does for a Deployment and a CNPool.
    pub(crate) fn leaves_its_controller(&self) -> bool {
        self.former_deployment().is_some() || self.pool_revision().is_some()
    }

    /// How often the pod's containers have restarted since it was bound.
    pub(crate) fn restarts_since_binding(&self) -> i32 {
        let record = self.binding_record.as_ref();
        record.map_or(0, |it| (self.view.restarts() - it.earlier_restarts).max(0))
    }

    /// Whether a claim can continue to hold this pod.
    pub(crate) fn is_alive(&self) -> bool {
        !(self.is_terminating()
            || self.view.is_permanently_down()
            || self.view.status.phase == Phase::Unknown)
    }

    pub(crate) fn is_idle_or_starting(&self) -> bool {
        [phase::IDLE, phase::UNKNOWN].contains(&self.phase())
    }

    /// Why an idle or starting pod does not become ready. A finished pod has such an error only in a CNPool,
    /// because other controllers have replaced it.
    pub(crate) fn start_error(&self) -> Option<String> {
        let is_replaced = self.view.is_finished() && self.pool_revision().is_none();
        let has_ended = is_replaced || self.is_terminating();
        if self.view.is_ready() || has_ended || !self.is_idle_or_starting() {
            return None;
        }
        let unschedulable = || {
            let scheduled = conditions::find(&self.view.status.conditions, "PodScheduled")?;
            (scheduled.reason == "Unschedulable").then(|| scheduled.message.clone())
        };
        let failure = Failure::of(&self.view).map(|failure| failure.message);
        let error = failure.or_else(unschedulable)?;
        Some(format!("pod {} cannot start: {error}", self.name()))
    }

    /// Whether the pod's own state allows a binding. A bound pod that somebody has relabelled as idle still
    /// has its binding record, and has not been drained.
    pub(crate) fn is_bindable(&self) -> bool {
        self.phase() == phase::IDLE
            && self.binding_record.is_none()
            && self.view.is_serving()
            && !self.is_labelled_outdated()
    }

    /// The name of the claim that the pod's labels bind it to.
    pub(crate) fn claim_name(&self) -> Option<&str> {
        if self.phase() != phase::BOUND {
            return None;
        }
        self.label(keys::CLAIMED_BY_LABEL)
            .filter(|name| !name.is_empty())
    }

    /// The UID of the claim that Drover has bound the pod to.
    pub(crate) fn claim_uid(&self) -> Option<&str> {
        Some(&*self.binding_record.as_ref()?.claim_uid).filter(|uid| !uid.is_empty())
    }

    /// Whether the pod is bound to `claim`. A pod that MatrixOne's operator has bound has no binding record,
    /// so only the name can be compared.
    pub(crate) fn is_held_by(&self, claim: &CNClaim) -> bool {
        let record = self.binding_record.as_ref();
        self.claim_name() == Some(claim.name())
            && record.is_none_or(|record| record.claim_uid == claim.uid_str())
    }

    /// The Deployment that a binding has taken the pod from. Only a bound or draining pod has one.
    pub(crate) fn former_deployment(&self) -> Option<&DeploymentRevision> {
        self.binding_record.as_ref()?.deployment.as_ref()
    }

    /// Whether the pod may serve another claim after its present one.
    pub(crate) fn is_reusable(&self) -> bool {
        let is_standalone = !self.leaves_its_controller() && self.controller().is_none();
        self.label(keys::DIRECT_POD_LABEL).is_none()
            && self
                .annotation(keys::DELETE_ON_RECLAIM_ANNOTATION)
                .is_none()
            && (is_standalone || self.has_reuse_annotation())
    }

    pub(super) fn has_reuse_annotation(&self) -> bool {
        self.annotation(keys::REUSE_ANNOTATION) == Some("true")
    }

    /// Whether a Job would count the pod's deletion as a failure. A Job that reaches its `backoffLimit`
    /// deletes all of its pods, including the bound ones.
    pub(crate) fn deletion_counts_against_job(&self) -> bool {
        !self.view.is_finished() && self.controller().is_some_and(|owner| owner.kind == "Job")
    }

    /// Whether the pod belongs to a Deployment's ReplicaSet, judging by the pod alone. Nothing is decided for
    /// such a pod until its ReplicaSet is cached.
    pub(crate) fn expects_replica_set(&self) -> bool {
        let is_replica_set = |owner| is_apps_kind(owner, "ReplicaSet");
        self.label(TEMPLATE_HASH_LABEL).is_some() && self.controller().is_some_and(is_replica_set)
    }

    /// The hash of the Deployment's pod template, if the pod is ready and has not been released.
    pub(crate) fn ready_template_hash(&self) -> Option<&str> {
        if !self.view.is_serving() {
            return None;
        }
        match self.former_deployment() {
            Some(deployment) => self.claim_name().and(Some(&deployment.template_hash)),
            None => self.label(TEMPLATE_HASH_LABEL),
        }
    }

    /// The work that the pod reports in [`keys::SCORE_ANNOTATION`], or `None` if that annotation cannot be parsed.
    pub(crate) fn remaining_work(&self) -> Option<Workload> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Score {
            session_count: i64,
            pipeline_count: i64,
            replica_count: i64,
        }
        let text = self
            .annotation(keys::SCORE_ANNOTATION)
            .unwrap_or_default()
            .trim();
        let mut score = Score::default();
        if let Ok(sessions) = text.parse() {
            score.session_count = sessions;
        } else if !text.is_empty() {
            score = serde_json::from_str(text).ok()?;
        }
        Some(Workload {
            connections: score.session_count,
            pipelines: score.pipeline_count,
            replicas: score.replica_count,
        })
    }
}
