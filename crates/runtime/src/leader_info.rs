//! What a leader writes about itself on its Lease, so that tools can tell which controllers are running.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

/// The label of a controller's Lease, and of its chart's Deployment. Its value is the name of the controller's binary.
pub const CONTROLLER_LABEL: &str = "drover.dev/controller";
/// The annotation of a controller's Lease that holds a [`LeaderInfo`] as JSON.
pub const LEADER_ANNOTATION: &str = "drover.dev/leader";

/// The version of the replica that last held a Lease, and the objects that it serves.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LeaderInfo {
    /// The version of Drover.
    pub version: String,
    /// The value of `--namespace`. It is empty for all namespaces.
    pub namespace: String,
    /// The value of `--watch-label-selector`. It is empty for all objects.
    pub selector: String,
}

impl LeaderInfo {
    pub(crate) fn write(&self, controller: &str, lease: &mut ObjectMeta) {
        let labels = lease.labels.get_or_insert_default();
        labels.insert(CONTROLLER_LABEL.into(), controller.into());
        let annotations = lease.annotations.get_or_insert_default();
        annotations.insert(
            LEADER_ANNOTATION.into(),
            serde_json::json!(self).to_string(),
        );
    }
}

/// Returns a new `holderIdentity` for a replica that runs on `host`.
pub(crate) fn new_identity(host: &str) -> String {
    format!("{host}_{:016x}", fastrand::u64(..))
}

/// Returns the host or pod in a `holderIdentity`, if the holder is one of Drover's controllers. The
/// identity of a Go controller ends in a UUID instead.
pub fn host_of(identity: &str) -> Option<&str> {
    let (host, suffix) = identity.rsplit_once('_')?;
    u64::from_str_radix(suffix, 16).ok().map(|_| host)
}
