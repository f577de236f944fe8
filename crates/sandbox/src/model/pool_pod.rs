//! A pool's pod, and the annotations that the controller puts on it.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{
    sandbox::{BatchSandbox, HOLDER_ANNOTATION, Pool},
    schema::is_default,
};
use drover_core::{meta::MetaExt, names::is_dns_subdomain, pod::PodView};
use drover_runtime::{Write, template::PodTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::containers;

/// The UID of the sandbox that held the pod last. That sandbox may still list the pod, and must not
/// adopt it.
const LAST_HOLDER: &str = "drover.dev/last-holder";
/// A commit Job may read a pod with this annotation at any later time, so the pod must never go to
/// another sandbox.
const SNAPSHOTTED: &str = "drover.dev/snapshotted";
pub(crate) const RESTART_RECORD: &str = "sandbox.opensandbox.io/restart-record";

/// The keys of the template's own annotations, separated by commas. A network plugin adds others to
/// the pod.
pub(crate) const TEMPLATE_ANNOTATIONS: &str = "drover.dev/template-annotations";

/// The sandbox that holds a pod. The default value stands for an annotation that cannot be parsed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Holder {
    pub(crate) name: String,
    pub(crate) uid: String,
    /// How often the pod's containers had exited before the grant. Those exits do not concern this
    /// holder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) restarts: i32,
}

/// The progress of restarting a released pod.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RestartRecord {
    /// The holder's name.
    pub(crate) id: String,
    pub(crate) uid: String,
    pub(crate) start_time: Time,
    /// The ID that each container had before the restart.
    pub(crate) containers: BTreeMap<String, String>,
    pub(crate) last_retry_time: Time,
    pub(crate) retry_count: u32,
}

/// Pool pods have a type of their own, so that they get a cache of their own.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodView")]
pub(crate) struct PoolPod {
    pub(crate) view: Arc<PodView>,
    pub(crate) holder: Option<Holder>,
}

impl From<PodView> for PoolPod {
    fn from(view: PodView) -> Self {
        // The name is validated because it goes into a URL.
        let read = |_| {
            view.json_annotation(HOLDER_ANNOTATION)
                .filter(|holder: &Holder| is_dns_subdomain(&holder.name))
                .unwrap_or_default()
        };
        Self {
            holder: view.annotation(HOLDER_ANNOTATION).map(read),
            view: Arc::new(view),
        }
    }
}

impl PoolPod {
    /// Whether the pod is neither terminating nor finished.
    pub(crate) fn is_alive(&self) -> bool {
        !self.is_terminating() && !self.view.is_finished()
    }

    pub(crate) fn is_controlled_by(&self, pool: &Pool) -> bool {
        self.controller()
            .is_some_and(|owner| owner.uid == pool.uid_str())
    }

    /// Whether a sandbox may adopt the pod by listing it, if no other sandbox does. OpenSandbox's
    /// controller does not annotate pods, so this is how its allocations are taken over.
    pub(crate) fn is_adoptable_by(&self, sandbox_uid: &str) -> bool {
        self.is_alive()
            && self.holder.is_none()
            && self.annotation(LAST_HOLDER) != Some(sandbox_uid)
    }

    /// The record of the restart that follows the holder with this UID.
    pub(crate) fn restart_record(&self, holder_uid: &str) -> Option<RestartRecord> {
        self.json_annotation(RESTART_RECORD)
            .filter(|record: &RestartRecord| record.uid == holder_uid)
    }

    pub(crate) fn mark_held_by(&self, holder: &Holder) -> Write {
        let owner = OwnerReference {
            api_version: BatchSandbox::api_version(&()).into(),
            kind: BatchSandbox::kind(&()).into(),
            name: holder.name.clone(),
            uid: holder.uid.clone(),
            ..OwnerReference::default()
        };
        self.set_holder(
            holder,
            Some(&owner),
            json!({HOLDER_ANNOTATION: json!(holder).to_string(), LAST_HOLDER: null}),
        )
        .tagged("mark")
    }

    pub(crate) fn is_owned_by(&self, holder: &Holder) -> bool {
        self.owner_references()
            .iter()
            .any(|owner| owner.uid == holder.uid)
    }

    pub(crate) fn free(&self, holder: &Holder) -> Write {
        self.set_holder(
            holder,
            None,
            json!({HOLDER_ANNOTATION: null, LAST_HOLDER: holder.uid, RESTART_RECORD: null}),
        )
        .tagged("free")
    }

    fn set_holder(
        &self,
        holder: &Holder,
        owner: Option<&OwnerReference>,
        annotations: serde_json::Value,
    ) -> Write {
        let others = self
            .owner_references()
            .iter()
            .filter(|other| other.uid != holder.uid);
        let owners: Vec<_> = others.chain(owner).collect();
        Write::patch(
            self,
            json!({"metadata": {"annotations": annotations, "ownerReferences": owners}}),
        )
    }

    pub(crate) fn is_snapshotted(&self) -> bool {
        self.annotation(SNAPSHOTTED).is_some()
    }

    pub(crate) fn mark_snapshotted(&self) -> Write {
        self.annotate(json!({SNAPSHOTTED: "true"}))
    }

    pub(crate) fn annotate(&self, annotations: serde_json::Value) -> Write {
        Write::patch(self, json!({"metadata": {"annotations": annotations}}))
    }

    /// Removes the controller's annotations. A template that was copied from a pod in use must not
    /// create pods that already have a holder.
    pub(crate) fn strip_marks(template: &mut PodTemplate) {
        let marks = [
            HOLDER_ANNOTATION,
            LAST_HOLDER,
            SNAPSHOTTED,
            RESTART_RECORD,
            TEMPLATE_ANNOTATIONS,
            containers::ANNOTATION,
            containers::VOLUMES_ANNOTATION,
        ];
        template
            .annotations
            .retain(|key, _| !marks.contains(&&**key));
    }
}

drover_runtime::pod_view!(PoolPod);
