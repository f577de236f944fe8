//! Tests of CollaSets, and the fixtures that they share.

mod availability;
mod failures;
mod invalid_specs;
mod limits;
mod membership;
mod node_drains;
mod pre_pulls;
mod previews;
mod pvc_updates;
mod pvcs;
mod replacing;
mod restarts;
mod restoring;
mod revisions;
mod rollbacks;
mod scaling;
mod steps;
mod updating;

use drover_runtime::Verb;
use serde_json::{Value, json};

use crate::{
    api::keys,
    testing::{
        MAX_SURGE, MAX_UNAVAILABLE, ON_FAILURE, Object, PARTITION, POLICY, PVC, STEPS, World,
    },
};

const TRAFFIC_FINALIZER: &str = "prot.podopslifecycle.kusionstack.io/test";
const RETENTION: &str = "scaleStrategy.persistentVolumeClaimRetentionPolicy";
const PVC_POLICY: &str = "claimUpdatePolicy";

fn pvc_template(size: &str) -> Value {
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "www"}, "spec": spec}])
}

fn of_class(class: &str) -> Value {
    let mut templates = pvc_template("1Gi");
    templates[0]["spec"]["storageClassName"] = json!(class);
    templates
}

fn mounted(world: &World, id: usize) -> Value {
    world
        .get(
            PVC,
            world
                .pod(id)
                .text("/spec/volumes/0/persistentVolumeClaim/claimName"),
        )
        .clone()
}

/// A set whose pods will have PVCs that may be recreated and are deleted when they are no longer
/// used.
fn with_disposable_pvcs(replicas: usize) -> World {
    let mut world = with_pvcs(replicas);
    world.edit(PVC_POLICY, json!("Recreate")).edit(
        RETENTION,
        json!({"whenScaled": "Delete", "whenDeleted": "Delete"}),
    );
    world
}

/// A set whose pods will have PVCs.
fn with_pvcs(replicas: usize) -> World {
    let mut world = World::new(replicas);
    world.edit("volumeClaimTemplates", pvc_template("1Gi"));
    world
}

fn memory(limit: &str) -> Value {
    json!({"image": "a", "resources": {"limits": {"memory": limit}}})
}

fn updated_revision(world: &World) -> String {
    world.set().text("/status/updatedRevision").to_owned()
}

/// The most pods that have had `image` at once since the last edit.
fn most_with(world: &World, image: &str) -> usize {
    let count = |pods: &Vec<Value>| {
        pods.iter()
            .filter(|pod| pod.text("/spec/containers/0/image") == image)
            .count()
    };
    world.pod_history.iter().map(count).max().unwrap_or(0)
}
