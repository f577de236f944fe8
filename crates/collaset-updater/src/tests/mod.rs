//! All four controllers together, against a namespace in memory.

mod claims;
mod decorations;
mod kubelet;
mod membership;
mod replacing;
mod revisions;
mod rules;
mod scaling;
mod updating;
mod world;

use serde_json::{Value, json};
use world::{Object, World};

use crate::api::keys;

const HOLD: &str = "prot.podopslifecycle.kusionstack.io/test";
const RETENTION: &str = "scaleStrategy.persistentVolumeClaimRetentionPolicy";
const POLICY: &str = "updateStrategy.podUpgradePolicy";
const PARTITION: &str = "updateStrategy.rollingUpdate.byPartition.partition";
const MAX_UNAVAILABLE: &str = "updateStrategy.rollingUpdate.maxUnavailable";

fn claim_template(size: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "www"}, "spec": spec}])
}

/// A set whose pods will have claims.
fn with_claims(replicas: usize) -> World {
    let mut world = World::new(replicas);
    world.edit("volumeClaimTemplates", claim_template("1Gi"));
    world
}
