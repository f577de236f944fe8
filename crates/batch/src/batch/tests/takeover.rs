//! Tests of batches whose status comes from a backup, or from the operator of the Radix platform, which
//! Drover has replaced. A *run* is a job's execution for one value of its `restart` field.

use drover_api::batch::RESTORED_STATUS_ANNOTATION;

use super::*;

#[test]
fn a_restored_status_keeps_done_jobs_from_running_and_a_bad_one_stops_everything() {
    let restoring = |annotation: &str| {
        let metadata = json!({"annotations": {RESTORED_STATUS_ANNOTATION: annotation}});
        World::inline(json!([{"name": "x"}, {"name": "y"}]))
            .patch("RadixBatch", "b", json!({"metadata": metadata}))
            .with_status(json!({"observedGeneration": -1}))
            .settle()
    };
    let good = restoring(r#"{"jobStatuses": [{"name": "x", "phase": "Succeeded"}]}"#);
    assert_eq!(good.writes(), ["create Job b-y"]);
    assert_eq!(good.phases(), [JobPhase::Succeeded, JobPhase::Waiting]);

    let bad = restoring("{");
    assert_eq!(bad.writes(), NONE);
    assert_eq!(bad.batch()["status"], json!({"observedGeneration": -1}));
    assert!(bad.cluster.events()[0].starts_with("Warning InvalidRestoredStatus"));
    let with_own_status = bad.with_status(json!(good.status())).settle();
    assert_eq!(with_own_status.writes(), ["create Job b-y"]);
}

#[test]
fn reconciled_is_renewed_only_with_a_field_that_radixs_crd_keeps() {
    let pruned = json!({"status": {"conditions": null, "counts": null}});
    let world = one_job()
        .with_job("x", json!({"active": 1}))
        .settle()
        .patch("RadixBatch", "b", pruned)
        .reconcile_again();
    assert!(world.status().counts.is_some());
    assert_eq!(json!(world.status().reconciled), time(0));
    let done = world.with_job("x", ended("Complete")).settle();
    assert_eq!(json!(done.status().reconciled), time(1));
}

/// A running Job that Radix made at second 10 for the restart `t1`, and the entry that Radix wrote.
fn restarted_by_radix(entry: Value) -> World {
    World::inline(json!([{"name": "x", "restart": "t1"}]))
        .with_job("x", json!({"active": 1}))
        .with_pod(10, json!({"phase": "Running"}))
        .patch(
            "Job",
            "b-x",
            json!({"metadata": {"creationTimestamp": time(10)}}),
        )
        .with_status(json!({"jobStatuses": [entry]}))
        .at(20)
        .settle()
}

#[test]
fn a_result_that_radix_took_from_the_run_before_does_not_end_the_present_one() {
    let ended = |phase, created| {
        restarted_by_radix(
            json!({"name": "x", "phase": phase, "restart": "t1", "creationTime": time(created), "endTime": time(15)}),
        )
    };
    for phase in ["Failed", "Succeeded"] {
        let world = ended(phase, 0);
        let entry = world.entry();
        assert_eq!(
            (world.writes(), entry.phase, &*entry.restart, entry.end_time),
            (vec![], JobPhase::Active, "t1", None)
        );
        assert_eq!(world.reconcile_again().writes(), NONE);
    }
    for world in [ended("Failed", 10), ended("Stopped", 0)] {
        assert_eq!(
            world.writes(),
            ["delete Job b-x"],
            "a result of the current run must lead to the deletion of its Job"
        );
    }
}

#[test]
fn pods_that_radix_listed_from_the_run_before_are_no_attempts() {
    let pod = |name, created, index| json!({"name": name, "phase": "Running", "creationTime": time(created), "podIndex": index, "exitCode": 0, "restartCount": 0});
    let pods = [pod("earlier", 0, 0), pod("p89", 10, 1)];
    let world = restarted_by_radix(
        json!({"name": "x", "phase": "Active", "restart": "t1", "podStatuses": pods}),
    );
    let attempts: Vec<_> = world
        .entry()
        .pod_statuses
        .into_iter()
        .map(|pod| (pod.name, pod.pod_index))
        .collect();
    assert_eq!(attempts, [("p89".into(), 0)]);
}
