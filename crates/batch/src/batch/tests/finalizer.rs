//! Tests of the finalizer that keeps a pod until the status says how it ended.

use drover_api::batch::BATCH_UID_ANNOTATION;

use super::*;

fn active() -> World {
    one_job().settle().with_job("x", json!({"active": 1}))
}

#[test]
fn a_running_pod_that_is_deleted_loses_the_finalizer_once_that_is_stored() {
    for grace in [0, 30] {
        let metadata = with(deleted_at(41), "deletionGracePeriodSeconds", json!(grace));
        let deleted = active()
            .with_kept_pod(0, running())
            .settle()
            .with_pod_having(0, running(), metadata)
            .settle_without_status();
        assert!(deleted.pod_finalizers().is_empty());
        assert_eq!(deleted.settle().pod_finalizers(), [json!([])]);
    }
}

#[test]
fn a_pod_is_kept_from_its_start_until_the_result_is_stored() {
    let started = active().with_pod(0, running()).settle();
    assert_eq!(started.pod_finalizers(), [json!([POD_FINALIZER])]);
    let ended_first = started.with_pod(0, exited(0)).settle();
    assert!(ended_first.pod_finalizers().is_empty());
    let complete = ended_first
        .with_job("x", ended("Complete"))
        .settle_without_status();
    assert!(complete.pod_finalizers().is_empty());
    assert_eq!(complete.settle().pod_finalizers(), [json!([])]);
}

#[test]
fn a_pod_that_no_job_needs_loses_the_finalizer() {
    let held = || active().with_kept_pod(0, running()).settle();
    let stopped = held()
        .set("jobs/0/stop", json!(true))
        .remove_all("Job")
        .with_pod_having(0, running(), deleted_at(30));
    let removed = held().set("jobs/0/name", json!("y"));
    let owner = json!({"ownerReferences": controlled_by("Job", "debug", "other")});
    let copied = held().with_pod_having(0, running(), owner);
    for world in [stopped, removed, copied] {
        assert_eq!(world.settle().pod_finalizers(), [json!([])]);
    }
}

#[test]
fn a_pod_that_gets_the_finalizer_late_also_gets_the_uid_of_its_batch() {
    let taken_over = one_job()
        .with_job("x", json!({"active": 1}))
        .with_pod(0, running())
        .settle();
    let pod = taken_over.cluster.get("Pod", "p99");
    assert_eq!(pod["metadata"]["annotations"][BATCH_UID_ANNOTATION], "u");
}
