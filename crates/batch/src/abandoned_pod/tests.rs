use drover_api::batch::{APP_LABEL, BATCH_LABEL, BATCH_UID_ANNOTATION, POD_FINALIZER};
use drover_runtime::testing::{Cluster, parse_args};
use serde_json::json;

/// A pod of a batch that is out of scope, so that only the controller for abandoned pods acts.
fn cluster_with_pod_of(batch_uid: &str) -> Cluster {
    let options = parse_args(&["--scope=without-radix-app"]);
    let mut cluster = Cluster::new(|manager| crate::register(manager, options));
    let batch =
        json!({"uid": "u", "labels": {APP_LABEL: "app"}, "finalizers": ["example.com/keep"]});
    let pod = json!({
        "labels": {BATCH_LABEL: "b"},
        "annotations": {BATCH_UID_ANNOTATION: batch_uid},
        "finalizers": [POD_FINALIZER],
    });
    cluster
        .create(
            "RadixBatch",
            "b",
            json!({"metadata": batch, "spec": {"jobs": []}}),
        )
        .create("Pod", "p", json!({"metadata": pod}))
        .settle();
    cluster
}

#[test]
fn a_pod_keeps_the_finalizer_until_its_batch_is_deleted() {
    let mut cluster = cluster_with_pod_of("u");
    assert!(cluster.take_requests().is_empty());
    cluster.delete("RadixBatch", "b").settle();
    assert_eq!(cluster.take_requests(), ["PATCH pods p"]);
    assert!(!cluster.get("Pod", "p").to_string().contains(POD_FINALIZER));
}

#[test]
fn a_live_read_confirms_that_the_batch_is_gone() {
    assert_eq!(
        cluster_with_pod_of("earlier").take_requests(),
        ["GET radixbatches b", "PATCH pods p"]
    );
}
