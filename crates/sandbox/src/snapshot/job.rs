//! The names and the pods of the Jobs that run the committer.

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

/// A commit pod in a sandbox's namespace, while Jobs are created in another namespace. These pods
/// have a type of their own, so that they get a cache of their own.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "CommitPod")]
pub(super) struct LegacyCommitPod {
    pub(super) view: Arc<CommitPod>,
}

impl From<CommitPod> for LegacyCommitPod {
    fn from(pod: CommitPod) -> Self {
        Self {
            view: Arc::new(pod),
        }
    }
}

drover_runtime::pod_view!(LegacyCommitPod);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Role {
    Commit,
    /// Thaws the containers, after a committer was killed or a pause was abandoned.
    Unpause,
}

/// The Job gets OpenSandbox's name if that name is unique: in the snapshot's own namespace, and
/// without truncation.
pub(super) fn name(snapshot: &SandboxSnapshot, role: Role, options: &SnapshotOptions) -> String {
    let role = if role == Role::Commit {
        "commit"
    } else {
        "unpause"
    };
    let plain = format!("{}-{role}", snapshot.name());
    if options.job_namespace.is_none() && plain.len() <= LABEL_LIMIT {
        return plain;
    }
    names::join(
        snapshot.name(),
        &format!("{}-{role}", hash::sha256_prefix(snapshot.uid_str(), 12)),
    )
}
