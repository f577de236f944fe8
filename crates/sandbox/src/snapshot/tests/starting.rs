//! The choice of the pod, and the creation of the commit Job.

use super::*;
use crate::model::snapshots::{CONTAINERS_ANNOTATION, POD_ANNOTATION, check_pod};

/// This is longer than the default of `--commit-job-timeout`.
const OVERDUE_SECONDS: u64 = 11 * 60;

#[test]
fn a_pool_pod_is_barred_from_reuse_before_a_job_may_read_it() {
    let mut cluster = cluster(ordinary(), &[]);
    cluster.refuse(Verb::Update, "Pod", 500, "etcd is unavailable");
    assert_eq!(cluster.settled_writes(), [UPDATE_SNAPSHOT]);
    let writes = cluster.admit_all().wait(1).settled_writes();
    assert_eq!(writes, ["update Pod a", CREATE_COMMIT]);
    assert_eq!(
        cluster.json_annotation("Pod", "a", "drover.dev/snapshotted"),
        true
    );
}

#[test]
fn a_second_snapshot_of_a_sandbox_waits_for_the_first() {
    let mut cluster = committing(ordinary());
    cluster.add(SNAPSHOT, snapshot("second", "v"));
    assert_eq!(cluster.settled_writes(), ["update SandboxSnapshot second"]);
    add_pod(&mut cluster, COMMIT, exited(0, ""));
    assert_eq!(
        cluster.settled_writes(),
        [UPDATE_SNAPSHOT, "create Job second-commit"]
    );
}

#[test]
fn a_snapshot_fails_if_its_pod_or_its_container_is_replaced() {
    let mut cluster = chosen(ordinary(), &[]);
    replace_pod(&mut cluster);
    assert_failure(cluster.settle(), "SourcePodNotFound: ");

    let mut cluster = chosen(ordinary(), &[]);
    cluster.edit("Pod", "a", |pod| {
        pod["status"]["containerStatuses"][0]["containerID"] = json!("2")
    });
    assert_failure(cluster.settle(), "has been replaced");
}

#[test]
fn edited_annotations_can_fail_a_snapshot_but_cannot_select_another_pod() {
    for (key, value, reason) in [
        (POD_ANNOTATION, "another", "SourcePodNotFound: "),
        (
            CONTAINERS_ANNOTATION,
            r#"{"c": "containerd://another"}"#,
            "ContainerEnded: ",
        ),
    ] {
        let edited = merged(
            ordinary(),
            json!({"metadata": {"annotations": {key: value}}}),
        );
        let mut cluster = cluster(edited, &[]);
        assert_failure(cluster.settle(), reason);
        assert!(cluster.all("Job").is_empty());
    }
}

#[test]
fn a_pod_that_cannot_be_saved_is_recognized_from_its_object() {
    let check = |patch| check_pod(&decode(&merged(pool_pod("a"), patch)));
    for (patch, word) in [
        (
            json!({"status": {"containerStatuses": [{"containerID": "cri-o://1"}]}}),
            "cri-o",
        ),
        (json!({"spec": {"runtimeClassName": "gvisor"}}), "gVisor"),
        (json!({"spec": {"hostUsers": false}}), "user namespace"),
    ] {
        assert!(check(patch).unwrap_err().message.contains(word));
    }
    assert_eq!(check(json!({"spec": {"hostUsers": true}})), Ok(()));
}

#[test]
fn the_job_is_insecure_only_on_request_and_gets_its_secret_as_a_file() {
    let container = |flags| committer(&mut cluster(ordinary(), flags));
    let private = container(&[
        "--snapshot-registry=10.0.0.1:5000/local",
        "--snapshot-push-secret=push",
    ]);
    assert!(!private.to_string().contains("INSECURE") && !private.to_string().contains("push"));
    assert_eq!(
        private["volumeMounts"][1]["mountPath"],
        "/var/run/opensandbox/registry"
    );
    assert_eq!([&private["args"][0], &private["args"][1]], ["a", "ns"]);
    assert_eq!(private["env"][1]["value"], "a-uid");
    let insecure = container(&["--snapshot-registry-insecure"]);
    assert!(has_variable(&insecure, "SNAPSHOT_REGISTRY_INSECURE"));
}

#[test]
fn a_refused_job_fails_the_snapshot_and_an_outage_does_not() {
    let refused = |code| {
        let mut cluster = cluster(ordinary(), &[]);
        failure(cluster.refuse(Verb::Create, "Job", code, "no").settle())
    };
    assert!(refused(403).starts_with("BuildCommitJobFailed"));
    assert_eq!(refused(500), "");
}

#[test]
fn the_wait_for_a_taken_job_name_times_out() {
    let mut cluster = cluster(ordinary(), &[]);
    assert_eq!(
        failure(cluster.create("Job", COMMIT, json!({})).settle()),
        ""
    );
    assert_failure(cluster.wait(OVERDUE_SECONDS), "BuildCommitJobFailed: ");
    assert_failure(&cluster, "already exists");
}

#[test]
fn a_brief_401_or_outage_does_not_fail_a_snapshot_that_is_late() {
    for code in [401, 500] {
        let mut cluster = chosen(ordinary(), &[]);
        cluster.refuse(Verb::Create, "Job", code, "no");
        assert_eq!(failure(cluster.wait(OVERDUE_SECONDS)), "");
        assert_eq!(failure(cluster.wait(59)), "");
        assert_failure(cluster.wait(1), "BuildCommitJobFailed: ");
    }
}
