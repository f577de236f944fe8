//! The names and the pods of a snapshot's Jobs. The Jobs run the committer, a program that freezes a
//! pod's processes and saves its containers' files as images.

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{meta::MetaExt, names::LABEL_LIMIT, pod::PodStatus};
use drover_runtime::names;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;

use crate::{model::hash, options::SnapshotOptions};

pub(super) const SNAPSHOT_LABEL: &str = "sandbox.opensandbox.io/sandbox-snapshot-name";

/// A pod of one of these Jobs.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Pod)]
#[serde(default)]
pub(super) struct CommitPod {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    pub(super) metadata: ObjectMeta,
    pub(super) status: PodStatus,
}

/// The pod of a Job that an earlier release has created in a sandbox's namespace. These pods have a
/// type of their own, so that they get a cache of their own.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "CommitPod")]
pub(super) struct LegacyCommitPod {
    pub(super) view: Arc<CommitPod>,
}

impl From<CommitPod> for LegacyCommitPod {
    fn from(pod: CommitPod) -> Self {
        Self { view: pod.into() }
    }
}

drover_runtime::pod_view!(LegacyCommitPod);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum JobRole {
    /// Saves the containers' files.
    Commit,
    /// Lets frozen processes continue, after a committer was killed or a pause was abandoned.
    Unpause,
}

/// The controller of OpenSandbox, the project that defines this API, calls a Job
/// `<snapshot>-<role>`. That name is kept where it is unique: in the snapshot's own namespace, and
/// without truncation.
pub(super) fn name(snapshot: &SandboxSnapshot, role: JobRole, options: &SnapshotOptions) -> String {
    let role = match role {
        JobRole::Commit => "commit",
        JobRole::Unpause => "unpause",
    };
    let plain = format!("{}-{role}", snapshot.name());
    if options.job_namespace.is_none() && plain.len() <= LABEL_LIMIT {
        return plain;
    }
    let hash = hash::sha256_prefix(snapshot.uid_str(), 12);
    names::join(snapshot.name(), &format!("{hash}-{role}"))
}
