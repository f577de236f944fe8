use std::sync::Arc;

use drover_api::sandbox::{SandboxSnapshotStatus, SnapshotPhase::*};
use drover_core::conditions;
use drover_runtime::{Failure, FailureReason, Plan};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    decide::decide, image, job, observe::Observed, outcome::ObservedJob, plan::plan,
    stage::SnapshotStage, status,
};
use crate::{
    model::{
        pool_pod::PoolPod,
        snapshots::{check_pod, pinned_image},
        source::{SourcePod, SourceSandbox},
    },
    testing::*,
};

fn plan_at(observed: &Observed, now: Timestamp) -> Plan {
    plan(observed, &decide(observed, &[], now))
}

fn status_at(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<SandboxSnapshotStatus> {
    status::build(observed, &decide(observed, failures, now))
}

fn snapshot(name: &str, uid: &str) -> Value {
    json!({"metadata": {"namespace": "ns", "name": name, "uid": uid}, "spec": {"sandboxName": "s"}})
}

/// A snapshot that has stored its choice of the pod `a`.
fn chosen() -> Value {
    let mut observed = observe(snapshot("n", "u"), held_pod("a", "s"), &[]);
    let plan = plan_at(&observed, NOW);
    let patched = merged(
        snapshot("n", "u"),
        plan.writes().next().unwrap().body().clone(),
    );
    observed.snapshot = decode(&patched);
    merged(patched, json!({"status": status_at(&observed, &[], NOW)}))
}

fn observe(snapshot: Value, pod: Value, flags: &[&str]) -> Observed {
    let pod: Arc<PoolPod> = decode(&pod);
    let pod = SourcePod {
        view: pod.view.clone(),
        pool_pod: Some(pod),
        containers: Ok(vec!["c".into()]),
        template_volumes: None,
    };
    let source = Some(SourceSandbox {
        sandbox: decode(&pooled("s", 1)),
        pods: Some(vec![pod]),
    });
    Observed {
        snapshot: decode(&snapshot),
        options: Arc::new(options(flags)),
        source,
        commit: None,
        unpause: None,
        legacy_pods: Vec::new(),
        is_another_snapshot_committing: false,
        is_pod_frozen_by_pause: false,
    }
}

fn snapshotted_pod() -> Value {
    annotated(held_pod("a", "s"), "drover.dev/snapshotted", json!(true))
}

fn with_job(job_status: Value, state: Option<Value>) -> Observed {
    let mut observed = observe(chosen(), snapshotted_pod(), &[]);
    let pod = |state| json!({"status": {"containerStatuses": [{"name": "injected", "state": {"terminated": {"exitCode": 0}}}, {"name": "commit", "state": state}]}});
    observed.commit = observed_job(json!({"status": job_status}), state.map(pod).as_slice());
    observed
}

/// A Job and its pods, all made just now.
fn observed_job(job: Value, pods: &[Value]) -> Option<ObservedJob> {
    let named = |name, object: &Value| {
        merged(
            json!({"metadata": {"name": name, "uid": name, "creationTimestamp": NOW.to_string()}}),
            object.clone(),
        )
    };
    let pods = pods.iter().map(|pod| decode(&named("pod", pod))).collect();
    Some(ObservedJob {
        job: decode(&named("n-commit", &job)),
        pods,
        warnings: Vec::new(),
    })
}

fn ended(type_: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": "True", "reason": reason, "message": "the Job's words", "lastTransitionTime": NOW.to_string()}]})
}

/// Applies the first write of the plan, which must store that the pod needs a thaw.
#[track_caller]
fn store_the_need_to_thaw(observed: &mut Observed, now: Timestamp) {
    let patch = plan_at(observed, now)
        .writes()
        .next()
        .unwrap()
        .body()
        .clone();
    assert!(
        patch["metadata"]["annotations"]["drover.dev/needs-thaw"].is_string(),
        "{patch}"
    );
    observed.snapshot = decode(&merged(json!(*observed.snapshot), patch));
}

fn failure(status: Option<SandboxSnapshotStatus>) -> String {
    let status = status.unwrap();
    conditions::find_true(&status.conditions, "Failed")
        .map(|failed| format!("{}: {}", failed.reason, failed.message))
        .unwrap_or_default()
}

#[test]
fn no_two_snapshots_share_an_image_or_a_job() {
    let image = |name: &str, uid| {
        image::of_container(
            &decode(&snapshot(name, uid)),
            &decode(&pooled("s", 1)),
            "c",
            &options(&[]),
        )
    };
    let id = "0123456789abcdef".repeat(2);
    assert!(
        image(&format!("osb-snap-{id}"), "u")
            .starts_with(&format!("r.example/s/ns:snap-{id}-s-c-"))
    );
    assert_ne!(image("n", "one"), image("n", "other"));

    let job = |name: &str, uid, flags: &[&str]| {
        job::name(
            &decode(&snapshot(name, uid)),
            job::JobRole::Commit,
            &options(flags),
        )
    };
    assert_eq!(job("n", "u", &[]), "n-commit");
    for (name, flags) in [
        ("n".to_owned(), &["--commit-job-namespace=jobs"][..]),
        ("n".repeat(99), &[]),
    ] {
        assert!(
            job(&name, "one", flags) != job(&name, "other", flags)
                && job(&name, "one", flags).len() <= 63
        );
    }
}

#[test]
fn a_pool_pod_is_barred_from_reuse_before_a_job_may_read_it() {
    let writes = |pod| described(&plan_at(&observe(chosen(), pod, &[]), NOW));
    assert_eq!(
        [writes(held_pod("a", "s")), writes(snapshotted_pod())],
        [["update Pod a"], ["create Job n-commit"]]
    );
    let same_name = merged(snapshotted_pod(), json!({"metadata": {"uid": "another"}}));
    assert!(
        failure(status_at(&observe(chosen(), same_name, &[]), &[], NOW))
            .starts_with("SourcePodNotFound")
    );

    let mut second = observe(chosen(), snapshotted_pod(), &[]);
    second.is_another_snapshot_committing = true;
    assert_eq!(plan_at(&second, NOW).writes().count(), 0);
}

#[test]
fn the_job_is_insecure_only_on_request_and_gets_its_secret_as_a_file() {
    let container = |flags| {
        let plan = plan_at(&observe(chosen(), snapshotted_pod(), flags), NOW);
        plan.writes().next().unwrap().body()["spec"]["template"]["spec"]["containers"][0].clone()
    };
    let private = container(&[
        "--snapshot-registry=10.0.0.1:5000/local",
        "--snapshot-push-secret=push",
    ]);
    assert!(!private.to_string().contains("INSECURE") && !private.to_string().contains("push"));
    assert_eq!(
        private["volumeMounts"][1]["mountPath"],
        "/var/run/opensandbox/registry"
    );
    assert_eq!(
        (
            &private["args"][0],
            &private["args"][1],
            &private["env"][1]["value"]
        ),
        (&json!("a"), &json!("ns"), &json!("a-uid"))
    );
    assert!(
        container(&["--snapshot-registry-insecure"])
            .to_string()
            .contains("SNAPSHOT_REGISTRY_INSECURE")
    );
}

#[test]
fn a_snapshot_succeeds_with_the_digests_and_waits_a_while_for_them() {
    let message =
        json!({"containers": [{"name": "c", "digest": "sha256:d"}], "pullable": true}).to_string();
    let mut observed = with_job(
        json!({}),
        Some(json!({"terminated": {"exitCode": 0, "message": message}})),
    );
    observed.source = None;
    assert_eq!(
        status_at(&observed, &[], NOW).unwrap().phase,
        Some(Committing)
    );
    observed.snapshot = decode(&merged(
        chosen(),
        plan_at(&observed, NOW)
            .writes()
            .next()
            .unwrap()
            .body()
            .clone(),
    ));
    let status = status_at(&observed, &[], NOW).unwrap();
    assert_eq!(status.phase, Some(Succeed));
    assert!(pinned_image(&observed.snapshot, &status.containers[0]).ends_with("@sha256:d"));

    let podless = with_job(ended("Complete", ""), None);
    let later = plan_at(&podless, NOW).deadline().unwrap();
    assert_eq!(
        described(&plan_at(&podless, later)),
        ["update SandboxSnapshot n"]
    );
}

#[test]
fn a_snapshot_fails_with_the_committers_message_once_the_pod_is_thawed() {
    let mut observed = with_job(
        ended("Failed", "PodFailurePolicy"),
        Some(json!({"terminated": {"exitCode": 1, "message": "no route\n"}})),
    );
    assert_eq!(
        described(&plan_at(&observed, NOW)),
        ["create Job n-unpause"]
    );
    assert_eq!(failure(status_at(&observed, &[], NOW)), "");
    observed.unpause = observed_job(json!({"status": ended("Complete", "")}), &[exited(0)]);
    assert_eq!(
        failure(status_at(&observed, &[], NOW)),
        "CommitJobFailed: no route"
    );
}

#[test]
fn a_job_that_cannot_start_does_not_wait_for_its_deadline() {
    let unpullable = with_job(
        json!({"active": 1}),
        Some(json!({"waiting": {"reason": "ImagePullBackOff"}})),
    );
    assert!(
        failure(status_at(&unpullable, &[], NOW))
            .contains("the committer cannot start: ImagePullBackOff")
    );
    let podless = with_job(json!({}), None);
    assert!(
        failure(status_at(&podless, &[], NOW + SignedDuration::from_mins(1)))
            .contains("has created no pod")
    );

    let due = observe(chosen(), snapshotted_pod(), &[]);
    let refused = |refusal| {
        [Failure::new(
            plan_at(&due, NOW).writes().next().unwrap(),
            "no",
            refusal,
        )]
    };
    assert!(
        failure(status_at(&due, &refused(FailureReason::Forbidden), NOW))
            .starts_with("BuildCommitJobFailed")
    );
    assert_eq!(
        failure(status_at(&due, &refused(FailureReason::Unavailable), NOW)),
        ""
    );
}

#[test]
fn the_waits_for_a_stuck_job_and_for_a_taken_job_name_time_out() {
    let mut stuck = with_job(
        ended("FailureTarget", "DeadlineExceeded"),
        Some(json!({"running": {}})),
    );
    let later = plan_at(&stuck, NOW).deadline().unwrap();
    store_the_need_to_thaw(&mut stuck, later);
    assert_eq!(described(&plan_at(&stuck, later)), ["create Job n-unpause"]);

    let due = observe(
        merged(
            chosen(),
            json!({"metadata": {"creationTimestamp": NOW.to_string()}}),
        ),
        snapshotted_pod(),
        &[],
    );
    let taken = [Failure::new(
        plan_at(&due, NOW).writes().next().unwrap(),
        "taken",
        FailureReason::NameTaken,
    )];
    assert_eq!(failure(status_at(&due, &taken, NOW)), "");
    assert!(
        failure(status_at(&due, &taken, NOW + SignedDuration::from_mins(11))).ends_with("taken")
    );
}

#[test]
fn a_brief_401_or_outage_does_not_fail_a_snapshot_that_is_late() {
    let (snapshot, late) = (
        merged(
            chosen(),
            json!({"metadata": {"creationTimestamp": NOW.to_string()}}),
        ),
        NOW + SignedDuration::from_mins(11),
    );
    for refusal in [FailureReason::Unauthorized, FailureReason::Unavailable] {
        let due = observe(snapshot.clone(), snapshotted_pod(), &[]);
        let refused = [Failure::new(
            plan_at(&due, late).writes().next().unwrap(),
            "no",
            refusal,
        )];
        let first = status_at(&due, &refused, late);
        assert_eq!(failure(first.clone()), "");
        let still = observe(
            merged(snapshot.clone(), json!({"status": first})),
            snapshotted_pod(),
            &[],
        );
        let after = |seconds| {
            failure(status_at(
                &still,
                &refused,
                late + SignedDuration::from_secs(seconds),
            ))
        };
        assert_eq!(after(59), "");
        assert!(after(60).starts_with("BuildCommitJobFailed"));
    }
}

#[test]
fn a_deletion_waits_for_the_thaw_after_a_killed_committer() {
    let mut observed = with_job(json!({"failed": 1}), None);
    let deleted = json!({"metadata": {"deletionTimestamp": NOW.to_string()}, "status": {"phase": "Committing"}});
    observed.snapshot = decode(&merged(chosen(), deleted));
    store_the_need_to_thaw(&mut observed, NOW);
    assert_eq!(described(&plan_at(&observed, NOW)), ["delete Job n-commit"]);
    observed.commit = None;
    let later = NOW + SignedDuration::from_hours(1);
    assert_eq!(
        described(&plan_at(&observed, later)),
        ["create Job n-unpause"]
    );
    observed.unpause = observed_job(json!({"status": ended("Failed", "")}), &[exited(1)]);
    assert_eq!(plan_at(&observed, later).warnings()[0].reason, "ThawFailed");

    observed.unpause = observed_job(json!({}), &[exited(0)]);
    let patch = plan_at(&observed, later)
        .writes()
        .next()
        .unwrap()
        .body()
        .clone();
    observed.snapshot = decode(&merged(json!(*observed.snapshot), patch));
    observed.unpause = None;
    assert_eq!(
        plan_at(&observed, later).writes().next().unwrap().body()["metadata"]["finalizers"],
        json!([])
    );
}

fn exited(code: i32) -> Value {
    let state = json!({"terminated": {"exitCode": code, "message": "its words"}});
    json!({"status": {"containerStatuses": [{"name": "commit", "containerID": "1", "state": state}]}})
}

/// A pause's snapshot in `phase`, whose commit Job has been made.
fn pausing(phase: &str) -> Value {
    let owner = json!({"apiVersion": "v", "kind": "BatchSandbox", "name": "s", "uid": "s-uid", "controller": true});
    let metadata =
        json!({"ownerReferences": [owner], "annotations": {"drover.dev/keeps-frozen": "true"}});
    merged(
        chosen(),
        json!({"metadata": metadata, "status": {"phase": phase}}),
    )
}

#[test]
fn a_tag_is_legal_and_unique_however_long_the_names() {
    let long = merged(
        snapshot("n", "u"),
        json!({"spec": {"sandboxName": "s".repeat(253)}}),
    );
    let tags = ["a", "b"].map(|end| {
        let name = format!("{}{end}", "c".repeat(62));
        let image = image::of_container(
            &decode(&long),
            &decode(&pooled("s", 1)),
            &name,
            &options(&[]),
        );
        image.strip_prefix("r.example/s/ns:").unwrap().to_owned()
    });
    assert!(
        tags[0] != tags[1] && tags[0].len() == 128 && tags[0].contains("sss-ccc"),
        "{tags:?}"
    );
    let pause = image::of_container(
        &decode(&pausing("Pending")),
        &decode(&pooled("s", 1)),
        "c",
        &options(&[]),
    );
    assert!(
        pause.starts_with("r.example/s/ns:snap-gen1-s-c-"),
        "{pause}"
    );
}

#[test]
fn edited_annotations_can_fail_a_snapshot_but_cannot_select_another_pod() {
    let replaced = merged(
        snapshotted_pod(),
        json!({"status": {"containerStatuses": [{"name": "c", "containerID": "2", "state": {"running": {}}}]}}),
    );
    assert!(
        failure(status_at(&observe(chosen(), replaced, &[]), &[], NOW))
            .contains("has been replaced")
    );
    for (key, value, reason) in [
        ("drover.dev/source-pod-uid", "another", "SourcePodNotFound"),
        (
            "drover.dev/source-containers",
            r#"{"c": "containerd://another"}"#,
            "ContainerEnded",
        ),
    ] {
        let written = merged(
            snapshot("n", "u"),
            json!({"metadata": {"annotations": {key: value}}}),
        );
        assert!(
            failure(status_at(
                &observe(written, snapshotted_pod(), &[]),
                &[],
                NOW
            ))
            .starts_with(reason)
        );
    }
}

#[test]
fn a_pod_that_cannot_be_saved_is_recognized_from_its_object() {
    for (patch, word) in [
        (
            json!({"status": {"containerStatuses": [{"containerID": "cri-o://1"}]}}),
            "cri-o",
        ),
        (json!({"spec": {"runtimeClassName": "gvisor"}}), "gVisor"),
        (json!({"spec": {"hostUsers": false}}), "user namespace"),
    ] {
        assert!(
            check_pod(&decode(&merged(pool_pod("a"), patch)))
                .unwrap_err()
                .message
                .contains(word)
        );
    }
    assert_eq!(
        check_pod(&decode(&merged(
            pool_pod("a"),
            json!({"spec": {"hostUsers": true}})
        ))),
        Ok(())
    );
}

#[test]
fn a_pod_that_is_stuck_or_a_job_that_is_suspended_fails_after_a_minute() {
    let creating = json!({"status": {"containerStatuses": [{"name": "commit", "state": {"waiting": {"reason": "ContainerCreating"}}}]}});
    let warning = json!({"involvedObject": {"uid": "pod"}, "reason": "FailedCreatePodSandBox", "message": "no IP"});
    for (job, pods, words) in [
        (json!({"spec": {"suspend": true}}), vec![], "is suspended"),
        (
            json!({}),
            vec![creating],
            "still ContainerCreating after 60 s: FailedCreatePodSandBox: no IP",
        ),
    ] {
        let mut observed = observe(chosen(), snapshotted_pod(), &[]);
        observed.commit = observed_job(job, &pods).map(|job| ObservedJob {
            warnings: vec![decode(&warning)],
            ..job
        });
        assert_eq!(failure(status_at(&observed, &[], NOW)), "");
        let end = plan_at(&observed, NOW).deadline().unwrap();
        assert_eq!(end, NOW + SignedDuration::from_mins(1));
        assert!(failure(status_at(&observed, &[], end)).contains(words));
    }
}

#[test]
fn a_deleted_pause_stays_until_its_pod_is_thawed() {
    let mut observed = observe(terminating(pausing("Succeed")), snapshotted_pod(), &[]);
    assert_eq!(
        described(&plan_at(&observed, NOW)),
        ["create Job n-unpause"]
    );
    observed.unpause = observed_job(json!({"status": ended("Failed", "")}), &[exited(1)]);
    let waiting = plan_at(&observed, NOW);
    assert_eq!(
        (waiting.writes().count(), &*waiting.warnings()[0].reason),
        (0, "ThawFailed")
    );
    assert!(
        described(&plan_at(&observed, waiting.deadline().unwrap()))[0].starts_with("delete Job")
    );

    let replaced = merged(snapshotted_pod(), json!({"metadata": {"uid": "resumed"}}));
    let resumed = observe(terminating(pausing("Succeed")), replaced, &[]);
    assert_eq!(
        described(&plan_at(&resumed, NOW)),
        ["update SandboxSnapshot n"]
    );
}

#[test]
fn a_pause_that_succeeds_after_it_was_abandoned_is_thawed() {
    let mut observed = observe(pausing("Failed"), snapshotted_pod(), &[]);
    observed.commit = observed_job(json!({}), &[exited(0)]);
    store_the_need_to_thaw(&mut observed, NOW);
    assert_eq!(
        described(&plan_at(&observed, NOW)),
        ["create Job n-unpause"]
    );
}

#[test]
fn no_other_snapshot_thaws_a_pod_that_a_pause_keeps_frozen() {
    let mut observed = with_job(ended("Failed", "PodFailurePolicy"), None);
    observed.is_pod_frozen_by_pause = true;
    assert_eq!(plan_at(&observed, NOW).writes().count(), 0);
}

#[test]
fn a_committer_that_ignores_the_volumes_fails_the_pause() {
    let snapshot = annotated(
        pausing("Committing"),
        "drover.dev/source-volumes",
        json!(["work"]),
    );
    let mut observed = observe(snapshot, snapshotted_pod(), &[]);
    let mut pod = exited(0);
    pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"] =
        json!({"containers": [{"name": "c"}]}).to_string().into();
    observed.commit = observed_job(json!({}), &[pod]);
    observed.unpause = observed_job(json!({}), &[exited(0)]);
    assert!(failure(status_at(&observed, &[], NOW)).contains("has not saved the emptyDir volumes"));
}

#[test]
fn a_snapshot_of_an_earlier_release_follows_its_jobs_pod_or_thaws() {
    let unpinned = json!({"metadata": {"annotations": {"drover.dev/source-containers": null}}, "status": {"phase": "Committing"}});
    let next = |pods: &[Value]| {
        let mut observed = observe(
            merged(chosen(), unpinned.clone()),
            snapshotted_pod(),
            &["--commit-job-namespace=jobs"],
        );
        observed.legacy_pods = observed_job(json!({}), pods).unwrap().pods;
        if matches!(decide(&observed, &[], NOW).stage, SnapshotStage::Thawing(_)) {
            store_the_need_to_thaw(&mut observed, NOW);
        }
        described(&plan_at(&observed, NOW)).concat()
    };
    assert_eq!(next(&[json!({})]), "");
    assert_eq!(next(&[exited(0)]), "update SandboxSnapshot n");
    assert!(next(&[exited(137)]).ends_with("-unpause") && next(&[]).ends_with("-unpause"));
}

#[test]
fn only_a_pause_saves_volumes() {
    let next = |snapshot| {
        let snapshot = annotated(snapshot, "drover.dev/source-volumes", json!(["work"]));
        plan_at(&observe(snapshot, snapshotted_pod(), &[]), NOW)
            .writes()
            .next()
            .unwrap()
            .body()
            .to_string()
    };
    assert!(next(pausing("Pending")).contains("SNAPSHOT_VOLUMES"));
    assert!(!next(chosen()).contains("SNAPSHOT_VOLUMES"));
    let imitation = annotated(chosen(), "drover.dev/keeps-frozen", json!(true));
    assert!(next(imitation).contains(r#""drover.dev/keeps-frozen":null"#));
}

/// A pause's snapshot that has chosen among `volumes`, of which its container has `mounts`.
fn pausing_with(volumes: Value, mounts: Value) -> Observed {
    let mut patch = annotated(
        json!({}),
        "drover.dev/source-volumes",
        json!({"containers": ["c"]}),
    );
    let spec = json!({"volumes": volumes, "containers": [{"name": "c", "volumeMounts": mounts}]});
    super::volumes::choose(&mut patch, json!({"spec": spec}));
    observe(merged(pausing("Pending"), patch), snapshotted_pod(), &[])
}

#[test]
fn a_writable_ephemeral_volume_fails_a_pause_before_its_job() {
    let with = |mount| {
        pausing_with(
            json!([{"name": "scratch", "ephemeral": {}}]),
            json!([mount]),
        )
    };
    let writable = with(json!({"name": "scratch"}));
    assert!(
        failure(status_at(&writable, &[], NOW))
            .starts_with(r#"UnsupportedVolume: volume "scratch""#)
    );
    assert_eq!(plan_at(&writable, NOW).writes().count(), 0);
    let read_only = with(json!({"name": "scratch", "readOnly": true}));
    assert_eq!(
        described(&plan_at(&read_only, NOW)),
        ["create Job n-commit"]
    );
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
    let mut observed = pausing_with(json!(volumes), mounts);
    observed.commit = observed_job(json!({}), &[]);
    let plan = plan_at(&observed, NOW);
    let [warning] = plan.warnings() else {
        panic!("{:?}", plan.warnings())
    };
    assert!(
        warning.reason == "VolumeNotSaved" && warning.message.ends_with(": cache"),
        "{warning:?}"
    );
}

/// A pause whose commit Job has failed with these pods.
fn failed_pause(pods: &[Value]) -> Observed {
    let snapshot = merged(
        pausing("Committing"),
        json!({"metadata": {"creationTimestamp": NOW.to_string()}}),
    );
    let mut observed = observe(snapshot, snapshotted_pod(), &[]);
    observed.commit = observed_job(json!({"status": ended("Failed", "")}), pods);
    observed
}

#[test]
fn a_pod_that_may_be_frozen_is_thawed_however_many_jobs_that_takes() {
    let mut unthawed = exited(1);
    unthawed["status"]["containerStatuses"][0]["state"]["terminated"]["message"] =
        json!("container \"c\": it is still frozen");
    for pods in [
        vec![exited(137)],
        vec![exited(137), exited(1)],
        vec![unthawed],
    ] {
        let mut observed = failed_pause(&pods);
        store_the_need_to_thaw(&mut observed, NOW);
        let plan = plan_at(&observed, NOW);
        let refused = [Failure::new(
            plan.writes().next().unwrap(),
            "no",
            FailureReason::Forbidden,
        )];
        assert_eq!(
            status_at(&observed, &refused, NOW).unwrap().phase,
            Some(Committing)
        );

        observed.unpause = observed_job(json!({"status": ended("Failed", "")}), &[exited(1)]);
        assert_eq!(
            status_at(&observed, &[], NOW).unwrap().phase,
            Some(Committing)
        );
        let late = NOW + SignedDuration::from_hours(1);
        assert!(failure(status_at(&observed, &[], late)).contains("thawed did not succeed"));
        let waiting = plan_at(&observed, NOW);
        assert_eq!(waiting.warnings()[0].reason, "ThawFailed");
        assert!(
            described(&plan_at(&observed, waiting.deadline().unwrap()))[0]
                .starts_with("delete Job")
        );

        // The failed unpause Job is deleted, and the commit Job's TTL has expired.
        (observed.commit, observed.unpause) = (None, None);
        assert_eq!(
            described(&plan_at(&observed, NOW)),
            ["create Job n-unpause"]
        );
        observed.unpause = observed_job(json!({}), &[exited(0)]);
        assert!(failure(status_at(&observed, &[], NOW)).starts_with("CommitJobFailed"));

        (observed.source, observed.unpause) = (None, None);
        assert_eq!(status_at(&observed, &[], NOW).unwrap().phase, Some(Failed));
    }
}

#[test]
fn a_committer_that_has_thawed_the_pod_itself_needs_no_second_job_to_succeed() {
    let mut observed = failed_pause(&[exited(1)]);
    observed.unpause = observed_job(json!({"status": ended("Failed", "")}), &[exited(1)]);
    assert_eq!(status_at(&observed, &[], NOW).unwrap().phase, Some(Failed));
}

#[test]
fn a_refused_second_commit_job_stores_the_need_to_thaw_before_the_snapshot_fails() {
    let observed = observe(pausing("Committing"), snapshotted_pod(), &[]);
    let create = plan_at(&observed, NOW).writes().next().unwrap().clone();
    for (reason, write) in [
        (FailureReason::Forbidden, "update SandboxSnapshot n"),
        (FailureReason::QuotaExceeded, "update SandboxSnapshot n"),
        (FailureReason::Unavailable, "create Job n-commit"),
    ] {
        let failures = [Failure::new(&create, "no", reason)];
        assert_eq!(
            described(&plan(&observed, &decide(&observed, &failures, NOW))),
            [write]
        );
        assert_eq!(
            status_at(&observed, &failures, NOW).unwrap().phase,
            Some(Committing)
        );
    }
}

#[test]
fn a_deleted_pause_that_shows_no_freeze_goes_on_if_its_unpause_job_is_refused() {
    let observed = observe(terminating(pausing("Pending")), snapshotted_pod(), &[]);
    let create = plan_at(&observed, NOW).writes().next().unwrap().clone();
    for (reason, write) in [
        (FailureReason::Forbidden, "update SandboxSnapshot n"),
        (FailureReason::QuotaExceeded, "create Job n-unpause"),
    ] {
        let failures = [Failure::new(&create, "no", reason)];
        assert_eq!(
            described(&plan(&observed, &decide(&observed, &failures, NOW))),
            [write]
        );
    }
}
