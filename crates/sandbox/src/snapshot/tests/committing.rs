//! How a snapshot follows its commit Job.

use super::*;
use crate::model::{
    committer_pod::{POD_LABEL, SNAPSHOT_ANNOTATION},
    snapshots::{CONTAINERS_ANNOTATION, pinned_image},
};

#[test]
fn a_snapshot_succeeds_once_its_result_is_stored_even_if_the_sandbox_is_gone() {
    let mut cluster = committing(ordinary());
    let result = json!({"containers": [{"name": "c", "digest": "sha256:d"}], "pullable": true});
    add_pod(&mut cluster, COMMIT, exited(0, &result.to_string()));
    cluster.delete("BatchSandbox", "s");
    cluster.refuse(Verb::Update, SNAPSHOT, 500, "etcd is unavailable");
    assert_eq!(phase(cluster.settle()), "Committing");
    assert_eq!(phase(cluster.admit_all().wait(1)), "Succeed");
    let snapshot = stored(&cluster);
    assert!(pinned_image(&snapshot, &snapshot.containers()[0]).ends_with("@sha256:d"));
}

#[test]
fn a_snapshot_waits_a_while_for_the_pod_of_a_complete_job() {
    let mut cluster = committing(ordinary());
    end_job(&mut cluster, COMMIT, "Complete", "");
    assert_eq!(cluster.settle().wait(29).settled_writes(), NO_WRITES);
    assert_eq!(cluster.wait(1).settled_writes(), [UPDATE_SNAPSHOT]);
    assert_eq!(phase(&cluster), "Succeed");
}

#[test]
fn a_job_that_cannot_start_does_not_wait_for_its_deadline() {
    let mut cluster = committing(ordinary());
    cluster.patch("Job", COMMIT, json!({"status": {"active": 1}}));
    add_pod(
        &mut cluster,
        COMMIT,
        json!({"waiting": {"reason": "ImagePullBackOff"}}),
    );
    assert_failure(
        cluster.settle(),
        "the committer cannot start: ImagePullBackOff",
    );

    assert_failure(committing(ordinary()).wait(60), "has created no pod");
}

#[test]
fn a_pod_that_is_stuck_or_a_job_that_is_suspended_fails_after_a_minute() {
    let mut suspended = committing(ordinary());
    suspended.patch("Job", COMMIT, json!({"spec": {"suspend": true}}));

    let mut stuck = committing(ordinary());
    let pod = add_pod(
        &mut stuck,
        COMMIT,
        json!({"waiting": {"reason": "ContainerCreating"}}),
    );
    let warning = json!({"type": "Warning", "involvedObject": {"name": pod, "uid": pod}, "reason": "FailedCreatePodSandBox", "message": "no IP"});
    stuck.create("Event", "no-ip", warning);

    for (mut cluster, words) in [
        (suspended, "is suspended"),
        (
            stuck,
            "still ContainerCreating after 60 s: FailedCreatePodSandBox: no IP",
        ),
    ] {
        assert_eq!(failure(cluster.settle().wait(59)), "");
        assert_failure(cluster.wait(1), words);
    }
}

#[test]
fn a_snapshot_of_an_earlier_release_follows_its_jobs_pod_or_thaws() {
    let writes = |state: Option<Value>| {
        let mut cluster = chosen(ordinary(), &["--commit-job-namespace=jobs"]);
        let unpinned = json!({"metadata": {"annotations": {CONTAINERS_ANNOTATION: null}}, "status": {"phase": "Committing"}});
        cluster.patch(SNAPSHOT, "n", unpinned);
        if let Some(state) = state {
            let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": COMMIT, "uid": "job", "controller": true});
            let metadata = json!({"labels": {POD_LABEL: "true"}, "annotations": {SNAPSHOT_ANNOTATION: "ns/n"}, "ownerReferences": [owner]});
            cluster.create(
                "Pod",
                "legacy",
                json!({"metadata": metadata, "status": pod_status(state)}),
            );
        }
        cluster.settled_writes()
    };
    assert_eq!(writes(Some(json!({"waiting": {}}))), NO_WRITES);
    assert_eq!(writes(Some(exited(0, ""))), [UPDATE_SNAPSHOT]);
    for state in [Some(exited(137, "")), None] {
        let writes = writes(state);
        assert!(
            matches!(&writes[..], [first, job] if first == UPDATE_SNAPSHOT && job.ends_with("-unpause")),
            "{writes:?}"
        );
    }
}
