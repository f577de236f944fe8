//! The volumes that a pause saves, drops or fails for.

use super::*;
use crate::snapshot::target::VOLUMES_ANNOTATION;

/// A cluster with a new pause, whose pod has `volumes`, of which its container has `mounts`.
fn pause_with(volumes: Value, mounts: Value) -> Cluster {
    let mut cluster = cluster(pause(), &[]);
    let spec = json!({"volumes": volumes, "containers": [{"name": "c", "volumeMounts": mounts}]});
    cluster.patch("Pod", "a", json!({"spec": spec}));
    cluster
}

fn pause_with_empty_dir() -> Cluster {
    pause_with(
        json!([{"name": "work", "emptyDir": {}}]),
        json!([{"name": "work"}]),
    )
}

#[test]
fn only_a_pause_saves_volumes() {
    assert!(has_variable(
        &committer(&mut pause_with_empty_dir()),
        "SNAPSHOT_VOLUMES"
    ));
    for keeps_frozen in [None, Some("true")] {
        let mut cluster = chosen(ordinary(), &[]);
        let annotations =
            json!({VOLUMES_ANNOTATION: r#"["work"]"#, FROZEN_ANNOTATION: keeps_frozen});
        cluster.patch(
            SNAPSHOT,
            "n",
            json!({"metadata": {"annotations": annotations}}),
        );
        assert!(!has_variable(&committer(&mut cluster), "SNAPSHOT_VOLUMES"));
        assert_eq!(stored(&cluster).annotation(FROZEN_ANNOTATION), None);
    }
}

#[test]
fn a_committer_that_ignores_the_volumes_fails_the_pause() {
    let mut cluster = pause_with_empty_dir();
    let result = json!({"containers": [{"name": "c"}]});
    add_pod(cluster.settle(), COMMIT, exited(0, &result.to_string()));
    add_pod(cluster.settle(), UNPAUSE, exited(0, ""));
    assert_failure(cluster.settle(), "has not saved the emptyDir volumes");
}

#[test]
fn a_writable_ephemeral_volume_fails_a_pause_before_its_job() {
    let with = |mount| {
        pause_with(
            json!([{"name": "scratch", "ephemeral": {}}]),
            json!([mount]),
        )
    };
    let mut writable = with(json!({"name": "scratch"}));
    assert_eq!(writable.settled_writes(), [UPDATE_SNAPSHOT]);
    assert_failure(&writable, r#"UnsupportedVolume: volume "scratch""#);
    let mut read_only = with(json!({"name": "scratch", "readOnly": true}));
    assert_eq!(read_only.settled_writes().last().unwrap(), CREATE_COMMIT);
}

#[test]
fn a_pause_names_the_volumes_in_memory_that_it_drops() {
    let volumes = ["cache", "shm", "read"]
        .map(|name| json!({"name": name, "emptyDir": {"medium": "Memory"}}));
    let mounts = json!([
        {"name": "cache", "mountPath": "/cache"},
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "read", "mountPath": "/read", "readOnly": true},
    ]);
    let messages = warnings(
        pause_with(json!(volumes), mounts).settle(),
        "VolumeNotSaved",
    );
    assert!(
        matches!(&messages[..], [message] if message.ends_with(": cache")),
        "{messages:?}"
    );
}
