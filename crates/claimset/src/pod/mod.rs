//! A pool's pod, and what its labels and annotations say.

mod owners;
pub(crate) mod patch;

use std::{collections::BTreeMap, sync::Arc};

use drover_api::schema::is_default;
use drover_core::{
    conditions,
    meta::MetaExt,
    pod::{Failure, Phase, PodView},
};
use kube::core::object::HasStatus;
use serde::{Deserialize, Serialize};

use crate::{
    api::{CNClaim, Workload, keys},
    deployment::{Origin, TEMPLATE_HASH},
};

/// The values of [`keys::PHASE`].
pub(crate) mod phase {
    pub(crate) const UNKNOWN: &str = "Unknown";
    pub(crate) const IDLE: &str = "Idle";
    pub(crate) const BOUND: &str = "Bound";
    pub(crate) const DRAINING: &str = "Draining";
    pub(crate) const TERMINATING: &str = "Terminating";
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodView")]
pub(crate) struct PoolPod {
    pub(crate) view: Arc<PodView>,
    record: Option<Box<Record>>,
    /// The recycler reconciles pods, but their status is the kubelet's.
    no_status: Option<()>,
}

/// What a binding has done to its pod, so that a release can undo exactly that.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    /// Tells the claim from a later one of the same name. Empty after the release.
    #[serde(skip_serializing_if = "is_default")]
    claim_uid: String,
    /// For each of `additionalPodLabels`, the value that the pod had before.
    #[serde(skip_serializing_if = "is_default")]
    replaced_labels: BTreeMap<String, Option<String>>,
    /// Whether the claim holds another pod too. Clearing it has a disruption budget recounted, which the
    /// release of that other pod does not.
    #[serde(skip_serializing_if = "is_default")]
    claim_holds_another_pod: bool,
    /// Kept until the drain is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
}

impl From<PodView> for PoolPod {
    fn from(view: PodView) -> Self {
        Self {
            record: view.json_annotation(keys::BINDING),
            view: Arc::new(view),
            no_status: None,
        }
    }
}

drover_runtime::pod_view!(PoolPod);

impl HasStatus for PoolPod {
    type Status = ();

    fn status(&self) -> Option<&()> {
        self.no_status.as_ref()
    }

    fn status_mut(&mut self) -> &mut Option<()> {
        &mut self.no_status
    }
}

impl PoolPod {
    pub(crate) fn phase(&self) -> &str {
        self.label(keys::PHASE).unwrap_or_default()
    }

    /// Such a pod would look bound, yet never be put to work: that takes calls into the database.
    /// On a pod with our record, the label is one of a claim's `additionalPodLabels`.
    pub(crate) fn is_matrixones(&self) -> bool {
        self.label("matrixorigin.io/component") == Some("CNSet") && self.record.is_none()
    }

    pub(crate) fn is_labelled_outdated(&self) -> bool {
        self.label(keys::OUTDATED).is_some()
    }

    /// Whether a claim can go on holding it.
    pub(crate) fn is_alive(&self) -> bool {
        !(self.is_terminating()
            || self.view.is_permanently_down()
            || self.view.status.phase == Phase::Unknown)
    }

    /// Whether it is in its pool, ready or not.
    pub(crate) fn is_spare(&self) -> bool {
        [phase::IDLE, phase::UNKNOWN].contains(&self.phase())
    }

    /// Why a spare pod does not become ready. One that has finished has none: its workload has made another.
    pub(crate) fn start_error(&self) -> Option<String> {
        if self.view.is_ready()
            || !self.is_spare()
            || self.view.is_finished()
            || self.is_terminating()
        {
            return None;
        }
        let unschedulable = || {
            let scheduled = conditions::find(&self.view.status.conditions, "PodScheduled")?;
            (scheduled.reason == "Unschedulable").then(|| scheduled.message.clone())
        };
        let error = Failure::of(&self.view)
            .map(|failure| failure.message)
            .or_else(unschedulable)?;
        Some(format!("pod {} cannot start: {error}", self.name()))
    }

    /// Whether the pod itself has nothing against a binding. One that was merely relabelled as idle still
    /// has its record, and has not been drained.
    pub(crate) fn is_bindable(&self) -> bool {
        self.phase() == phase::IDLE
            && self.record.is_none()
            && self.view.is_serving()
            && !self.is_labelled_outdated()
            && !self.is_matrixones()
    }

    /// The name of the claim that it is bound to.
    pub(crate) fn holder(&self) -> Option<&str> {
        self.label(keys::CLAIMED_BY)
            .filter(|name| !name.is_empty() && self.phase() == phase::BOUND)
    }

    /// The UID of the claim that we have bound it to.
    pub(crate) fn holder_uid(&self) -> Option<&str> {
        Some(&*self.record.as_ref()?.claim_uid).filter(|uid| !uid.is_empty())
    }

    pub(crate) fn is_held_by(&self, claim: &CNClaim) -> bool {
        self.holder() == Some(claim.name())
            && self
                .record
                .as_ref()
                .is_none_or(|it| it.claim_uid == claim.uid_str())
    }

    /// The Deployment that a binding has taken it from.
    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.record.as_ref()?.origin.as_ref()
    }

    /// Whether it may serve another claim after this one.
    pub(crate) fn is_reusable(&self) -> bool {
        self.label(keys::DIRECT_POD).is_none()
            && self.annotation(keys::DELETE_ON_RECLAIM).is_none()
            && ((self.origin().is_none() && self.controller().is_none()) || self.asks_for_reuse())
    }

    /// Whether a Job would count its deletion as a failure. At its `backoffLimit` a Job deletes all its pods,
    /// the bound ones too.
    pub(crate) fn deletion_counts_against_job(&self) -> bool {
        !self.view.is_finished() && self.controller().is_some_and(|owner| owner.kind == "Job")
    }

    /// The hash of its Deployment's template, if it is ready and either in its pool or bound.
    pub(crate) fn ready_template_hash(&self) -> Option<&str> {
        let hash = match self.origin() {
            Some(origin) => self.holder().map(|_| &*origin.template_hash),
            None => self.label(TEMPLATE_HASH),
        };
        hash.filter(|_| self.view.is_serving())
    }

    fn asks_for_reuse(&self) -> bool {
        self.annotation(keys::REUSE) == Some("true")
    }

    /// The work that the pod says it has left; `None` if that cannot be read.
    pub(crate) fn workload(&self) -> Option<Workload> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Score {
            session_count: i64,
            pipeline_count: i64,
            replica_count: i64,
        }
        let text = self.annotation(keys::SCORE).unwrap_or_default().trim();
        let score = match text.parse() {
            Ok(session_count) => Score {
                session_count,
                ..Score::default()
            },
            Err(_) if text.is_empty() => Score::default(),
            Err(_) => serde_json::from_str(text).ok()?,
        };
        Some(Workload {
            connections: score.session_count,
            pipelines: score.pipeline_count,
            replicas: score.replica_count,
        })
    }
}
