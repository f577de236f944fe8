//! A pool's pod, and the annotations that the controller puts on it. A pod's holder is the sandbox
//! to which the pool has assigned the pod.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{
    sandbox::{BatchSandbox, HOLDER_ANNOTATION, Pool},
    schema::is_default,
};
use drover_core::{meta::MetaExt, names::is_dns_subdomain, pod::PodView};
use drover_runtime::{Write, drain, service, template::PodTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{containers, original_requests, workspace};

/// The UID of the sandbox that held the pod last. That sandbox may still list the pod, and must not
/// adopt it.
const LAST_HOLDER_ANNOTATION: &str = "drover.dev/last-holder";
/// A snapshot's Job may read the files of a pod with this annotation at any later time, so the pod
/// must never go to another sandbox.
const SNAPSHOTTED_ANNOTATION: &str = "drover.dev/snapshotted";
/// The annotation with a [`RestartRecord`] as JSON.
const RESTART_RECORD_ANNOTATION: &str = "sandbox.opensandbox.io/restart-record";

/// The keys of the template's own annotations, separated by commas. A network plugin adds other
/// annotations to the pod.
pub(crate) const TEMPLATE_KEYS_ANNOTATION: &str = "drover.dev/template-annotations";

/// The sandbox that holds a pod. The default value stands for an annotation that cannot be parsed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Holder {
    pub(crate) name: String,
    pub(crate) uid: String,
    /// How often the pod's containers had exited before the pod was assigned. Those exits do not
    /// concern this holder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) restarts: i32,
}

/// The progress of restarting the containers of a pod that its holder has given back.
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

    /// Whether a sandbox may adopt the pod by listing it, provided that no other sandbox lists it.
    /// The controller of OpenSandbox, the project that defines this API, does not annotate pods, so
    /// Drover takes over that controller's grants by adoption.
    pub(crate) fn is_adoptable_by(&self, sandbox_uid: &str) -> bool {
        self.is_alive()
            && self.holder.is_none()
            && self.annotation(LAST_HOLDER_ANNOTATION) != Some(sandbox_uid)
    }

    /// The record of the restart that began when the holder with this UID released the pod.
    pub(crate) fn restart_record(&self, holder_uid: &str) -> Option<RestartRecord> {
        self.json_annotation(RESTART_RECORD_ANNOTATION)
            .filter(|record: &RestartRecord| record.uid == holder_uid)
    }

    pub(crate) fn store_restart_record(&self, record: &RestartRecord) -> Write {
        Write::annotate(
            self,
            RESTART_RECORD_ANNOTATION,
            Some(&json!(record).to_string()),
        )
        .tagged("restart")
    }

    /// Records `holder` on the pod, in an annotation and an owner reference.
    pub(crate) fn mark_held_by(&self, holder: &Holder) -> Write {
        let mut owners = self.owners_except(holder);
        owners.push(OwnerReference {
            api_version: BatchSandbox::api_version(&()).into(),
            kind: BatchSandbox::kind(&()).into(),
            name: holder.name.clone(),
            uid: holder.uid.clone(),
            ..OwnerReference::default()
        });
        let annotations =
            json!({HOLDER_ANNOTATION: json!(holder).to_string(), LAST_HOLDER_ANNOTATION: null});
        let metadata = json!({"annotations": annotations, "ownerReferences": owners});
        Write::patch(self, json!({"metadata": metadata})).tagged("mark")
    }

    pub(crate) fn is_owned_by(&self, holder: &Holder) -> bool {
        let mut owners = self.owner_references().iter();
        owners.any(|owner| owner.uid == holder.uid)
    }

    /// Removes `holder` from the pod, so that the pod can go to another sandbox.
    pub(crate) fn free(&self, holder: &Holder) -> Write {
        let owners = self.owners_except(holder);
        let annotations = json!({HOLDER_ANNOTATION: null, LAST_HOLDER_ANNOTATION: holder.uid, RESTART_RECORD_ANNOTATION: null});
        let metadata = json!({"annotations": annotations, "labels": {drain::LABEL: null}, "ownerReferences": owners});
        Write::patch(self, json!({"metadata": metadata})).tagged("free")
    }

    fn owners_except(&self, holder: &Holder) -> Vec<OwnerReference> {
        let owners = self.owner_references().iter();
        owners.filter(|it| it.uid != holder.uid).cloned().collect()
    }

    pub(crate) fn is_snapshotted(&self) -> bool {
        self.annotation(SNAPSHOTTED_ANNOTATION).is_some()
    }

    /// Whether the pod must never go to another sandbox. A snapshot's Job may still read its files, its workspaces
    /// belong to its holder, clients of the holder's Service may still reach it, or its requests are lowered.
    pub(crate) fn is_tied_to_holder(&self) -> bool {
        self.is_snapshotted()
            || self.annotation(workspace::POD_ANNOTATION).is_some()
            || self.label(service::LABEL).is_some()
            || self.annotation(original_requests::ANNOTATION).is_some()
    }

    pub(crate) fn annotate_as_snapshotted(&self) -> Write {
        Write::annotate(self, SNAPSHOTTED_ANNOTATION, Some("true"))
    }

    /// Removes the controller's annotations. A template that was copied from a pod in use must not
    /// create pods that already have a holder.
    pub(crate) fn strip_controller_annotations(template: &mut PodTemplate) {
        let keys = [
            HOLDER_ANNOTATION,
            LAST_HOLDER_ANNOTATION,
            SNAPSHOTTED_ANNOTATION,
            RESTART_RECORD_ANNOTATION,
            TEMPLATE_KEYS_ANNOTATION,
            containers::ANNOTATION,
            containers::VOLUMES_ANNOTATION,
            workspace::POD_ANNOTATION,
        ];
        template
            .annotations
            .retain(|key, _| !keys.contains(&&**key));
    }
}

drover_runtime::pod_view!(PoolPod);
