//! No failure and no deletion of a snapshot leaves its pod frozen.

use super::*;

const DELETE_UNPAUSE: &str = "delete Job n-unpause";
const QUOTA: &str = "exceeded quota";

/// A cluster with a pause's snapshot in `phase`, whose commit Job is gone.
fn pause_without_job(phase: &str) -> Cluster {
    let mut cluster = committing(pause());
    cluster.delete("Job", COMMIT);
    cluster.patch(SNAPSHOT, "n", json!({"status": {"phase": phase}}));
    cluster
}

fn needs_thaw(cluster: &Cluster) -> bool {
    thaw::stored(&stored(cluster)).is_some()
}

/// Expects that the need to thaw is stored, and that the unpause Job is created after that.
#[track_caller]
fn assert_starts_to_thaw(cluster: &mut Cluster) {
    assert_eq!(cluster.settled_writes(), [UPDATE_SNAPSHOT, CREATE_UNPAUSE]);
    assert!(needs_thaw(cluster));
}

/// Fails the unpause Job, and expects a warning and, after a delay, another Job.
#[track_caller]
fn assert_retries_a_failed_thaw(cluster: &mut Cluster) {
    fail_job(cluster, UNPAUSE);
    assert_eq!(cluster.settle().wait(29).settled_writes(), NO_WRITES);
    assert_eq!(warnings(cluster, "ThawFailed").len(), 1);
    assert_eq!(
        cluster.wait(1).settled_writes(),
        [DELETE_UNPAUSE, CREATE_UNPAUSE]
    );
}

#[test]
fn a_snapshot_fails_with_the_committers_message_once_the_pod_is_thawed() {
    let mut cluster = committing(ordinary());
    fail_job(&mut cluster, COMMIT);
    assert_eq!(cluster.settled_writes(), [CREATE_UNPAUSE]);
    assert_eq!(failure(&cluster), "");
    add_pod(&mut cluster, UNPAUSE, exited(0, ""));
    end_job(&mut cluster, UNPAUSE, "Complete", "");
    assert_eq!(failure(cluster.settle()), "CommitJobFailed: no route");
}

#[test]
fn a_committer_that_has_thawed_the_pod_itself_needs_no_second_job_to_succeed() {
    let mut cluster = committing(pause());
    fail_job(&mut cluster, COMMIT);
    fail_job(cluster.settle(), UNPAUSE);
    assert_eq!(phase(cluster.settle()), "Failed");
}

#[test]
fn the_wait_for_a_stuck_job_times_out() {
    let mut cluster = committing(ordinary());
    add_pod(&mut cluster, COMMIT, json!({"running": {}}));
    end_job(&mut cluster, COMMIT, "FailureTarget", "DeadlineExceeded");
    assert_eq!(cluster.settle().wait(59).settled_writes(), NO_WRITES);
    assert_starts_to_thaw(cluster.wait(1));
}

/// A pause whose committers have ended in `states`. Its first unpause Job was refused, its second
/// has failed, and its third is new. The commit Job's TTL has expired.
fn thawing_again(states: &[Value]) -> Cluster {
    let mut cluster = committing(pause());
    for state in states {
        add_pod(&mut cluster, COMMIT, state.clone());
    }
    end_job(&mut cluster, COMMIT, "Failed", "");
    cluster.refuse(Verb::Create, "Job", 403, "no");
    assert_eq!(phase(cluster.settle()), "Committing");
    assert_starts_to_thaw(cluster.admit_all().wait(1));
    assert_retries_a_failed_thaw(&mut cluster);
    cluster.delete("Job", COMMIT).delete("Job", UNPAUSE);
    assert_eq!(cluster.settled_writes(), [CREATE_UNPAUSE]);
    assert_eq!(phase(&cluster), "Committing");
    cluster
}

#[test]
fn a_pod_that_may_be_frozen_is_thawed_however_many_jobs_that_takes() {
    for states in [
        &[exited(137, "")][..],
        &[exited(137, ""), exited(1, "no route")],
        &[exited(1, "container \"c\": it is still frozen")],
    ] {
        let mut thawed = thawing_again(states);
        add_pod(&mut thawed, UNPAUSE, exited(0, ""));
        assert_failure(thawed.settle(), "CommitJobFailed: ");

        let mut late = thawing_again(states);
        fail_job(&mut late, UNPAUSE);
        assert_failure(late.wait(3600), "thawed did not succeed");

        let mut gone = thawing_again(states);
        assert_eq!(phase(gone.delete("BatchSandbox", "s").settle()), "Failed");
    }
}

#[test]
fn a_refused_second_commit_job_stores_the_need_to_thaw_before_the_snapshot_fails() {
    for (code, message, is_refusal) in [(403, "no", true), (403, QUOTA, true), (500, "no", false)] {
        let mut cluster = pause_without_job("Committing");
        cluster.refuse(Verb::Create, "Job", code, message).settle();
        assert_eq!(needs_thaw(&cluster), is_refusal);
        assert_eq!(phase(&cluster), "Committing");
        cluster.take_writes();
        let next = if is_refusal {
            CREATE_UNPAUSE
        } else {
            CREATE_COMMIT
        };
        assert_eq!(cluster.admit_all().wait(1).settled_writes(), [next]);
    }
}

#[test]
fn a_pause_that_succeeds_after_it_was_abandoned_is_thawed() {
    let mut cluster = committing(pause());
    cluster.patch(SNAPSHOT, "n", json!({"status": {"phase": "Failed"}}));
    add_pod(&mut cluster, COMMIT, exited(0, ""));
    assert_starts_to_thaw(&mut cluster);
}

#[test]
fn no_other_snapshot_thaws_a_pod_that_a_pause_keeps_frozen() {
    let mut cluster = committing(ordinary());
    let metadata =
        json!({"name": "s-pause", "uid": "v", "annotations": {FROZEN_ANNOTATION: "true"}});
    let succeeded = json!({"metadata": metadata, "status": {"phase": "Succeed"}});
    let pause = merged(merged(cluster.get(SNAPSHOT, "n"), pause()), succeeded);
    end_job(
        cluster.add(SNAPSHOT, pause),
        COMMIT,
        "Failed",
        "PodFailurePolicy",
    );
    assert_eq!(cluster.settled_writes(), NO_WRITES);
    assert_eq!(phase(&cluster), "Failed");
}

#[test]
fn a_deletion_waits_for_the_thaw_after_a_killed_committer() {
    let mut cluster = committing(ordinary());
    cluster.patch("Job", COMMIT, json!({"status": {"failed": 1}}));
    cluster.refuse(Verb::Create, "Job", 500, "etcd is unavailable");
    let writes = cluster.delete(SNAPSHOT, "n").settled_writes();
    assert_eq!(writes, [UPDATE_SNAPSHOT, "delete Job n-commit"]);
    assert!(needs_thaw(&cluster));

    assert_eq!(
        cluster.admit_all().wait(3600).settled_writes(),
        [CREATE_UNPAUSE]
    );
    assert_retries_a_failed_thaw(&mut cluster);
    add_pod(&mut cluster, UNPAUSE, exited(0, ""));
    assert_eq!(cluster.settle().find(SNAPSHOT, "n"), None);
    assert_eq!(
        [COMMIT, UNPAUSE].map(|job| cluster.find("Job", job)),
        [None, None]
    );
}

#[test]
fn a_deleted_pause_stays_until_its_pod_is_thawed() {
    let mut cluster = pause_without_job("Succeed");
    assert_eq!(
        cluster.delete(SNAPSHOT, "n").settled_writes(),
        [CREATE_UNPAUSE]
    );
    assert_retries_a_failed_thaw(&mut cluster);
    add_pod(&mut cluster, UNPAUSE, exited(0, ""));
    assert_eq!(cluster.settle().find(SNAPSHOT, "n"), None);
}

#[test]
fn a_deleted_pause_does_not_thaw_the_pod_of_a_resumed_sandbox() {
    let mut cluster = pause_without_job("Succeed");
    replace_pod(&mut cluster);
    let mut writes = cluster.delete(SNAPSHOT, "n").settled_writes();
    writes.retain(|write| !write.contains("snapshot-images-"));
    assert_eq!(writes, [UPDATE_SNAPSHOT]);
    assert_eq!(cluster.find(SNAPSHOT, "n"), None);
}

#[test]
fn a_deleted_pause_that_shows_no_freeze_goes_on_if_its_unpause_job_is_refused() {
    let refused = |message| {
        let mut cluster = pause_without_job("Pending");
        cluster.refuse(Verb::Create, "Job", 403, message);
        let requests = cluster.delete(SNAPSHOT, "n").settle().take_requests();
        assert!(requests.contains(&"POST jobs n-unpause".into()));
        cluster
    };
    assert_eq!(refused("no").find(SNAPSHOT, "n"), None);
    assert_eq!(
        refused(QUOTA).admit_all().wait(1).settled_writes(),
        [CREATE_UNPAUSE]
    );
}
