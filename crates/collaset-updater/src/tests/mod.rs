//! All four controllers together, against a namespace in memory.

mod claim_updates;
mod claims;
mod decorations;
mod invalid_specs;
mod kubelet;
mod membership;
mod replacing;
mod restoring;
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
const CLAIM: &str = "PersistentVolumeClaim";
const CLAIM_POLICY: &str = "claimUpdatePolicy";
const POLICY: &str = "updateStrategy.podUpgradePolicy";
const PARTITION: &str = "updateStrategy.rollingUpdate.byPartition.partition";
const MAX_UNAVAILABLE: &str = "updateStrategy.rollingUpdate.maxUnavailable";

fn claim_template(size: &str) -> Value {
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "www"}, "spec": spec}])
}

fn of_class(class: &str) -> Value {
    let mut templates = claim_template("1Gi");
    templates[0]["spec"]["storageClassName"] = json!(class);
    templates
}

fn mounted(world: &World, id: usize) -> Value {
    world
        .get(
            CLAIM,
            world
                .pod(id)
                .text("/spec/volumes/0/persistentVolumeClaim/claimName"),
        )
        .clone()
}

/// A set whose pods will have claims that may be recreated and are deleted when they are no longer used.
fn with_disposable_claims(replicas: usize) -> World {
    let mut world = with_claims(replicas);
    world.edit(CLAIM_POLICY, json!("Recreate")).edit(
        RETENTION,
        json!({"whenScaled": "Delete", "whenDeleted": "Delete"}),
    );
    world
}

/// A set whose pods will have claims.
fn with_claims(replicas: usize) -> World {
    let mut world = World::new(replicas);
    world.edit("volumeClaimTemplates", claim_template("1Gi"));
    world
}
