use std::sync::Arc;

use drover_core::conditions;
use drover_runtime::{Failure, Refusal};
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    decide, job,
    observe::{Observed, Surroundings},
    status,
};
use crate::{
    api::{SandboxSnapshotStatus, SnapshotPhase::*},
    grant::PoolPod,
    sandbox::{Source, SourcePod},
    testing::*,
};

fn snapshot(name: &str, uid: &str) -> Value {
    json!({"metadata": {"namespace": "ns", "name": name, "uid": uid}, "spec": {"sandboxName": "s"}})
}

/// A snapshot that has stored its choice of the pod `a`.
fn chosen() -> Value {
    let mut observed = observe(snapshot("n", "u"), held_pod("a", "s"), &[]);
    let plan = decide::plan(&observed, NOW);
    let patched = merged(snapshot("n", "u"), plan.writes().next().unwrap().body().clone());
    observed.snapshot = decode(&patched);
    merged(patched, json!({"status": status::status(&observed, &[], NOW)}))
}

fn observe(snapshot: Value, pod: Value, flags: &[&str]) -> Observed {
    let pod: Arc<PoolPod> = decode(&pod);
    let pod = SourcePod { view: pod.view.clone(), pool_pod: Some(pod), containers: Ok(vec!["c".into()]) };
    let source = Some(Source { sandbox: decode(&pooled("s", 1)), pods: Some(vec![pod]) });
    Observed {
        snapshot: decode(&snapshot),
        options: Arc::new(options(flags)),
        surroundings: Surroundings { source, ..Surroundings::default() },
    }
}

fn flagged() -> Value {
    annotated(held_pod("a", "s"), "drover.dev/snapshotted", json!(true))
}

fn with_job(job_status: Value, state: Option<Value>) -> Observed {
    let mut observed = observe(chosen(), flagged(), &[]);
    observed.surroundings.commit = Some(decode(
        &json!({"metadata": {"name": "n-commit", "creationTimestamp": NOW.to_string()}, "status": job_status}),
    ));
    observed
        .surroundings
        .pods
        .extend(state.map(|state| decode(&json!({"status": {"containerStatuses": [{"name": "injected", "state": {"terminated": {"exitCode": 0}}}, {"name": "commit", "state": state}]}}))));
    observed
}

fn ended(type_: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": "True", "reason": reason, "message": "the Job's words", "lastTransitionTime": NOW.to_string()}]})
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
        job::image(&decode(&snapshot(name, uid)), &decode(&pooled("s", 1)), "c", &options(&[]))
    };
    let id = "0123456789abcdef".repeat(2);
    assert!(image(&format!("osb-snap-{id}"), "u").starts_with(&format!("r.example/s/s-c:snap-{id}-")));
    assert_ne!(image("n", "one"), image("n", "other"));

    let job = |name: &str, uid, flags: &[&str]| {
        job::name(&decode(&snapshot(name, uid)), job::Role::Commit, &options(flags))
    };
    assert_eq!(job("n", "u", &[]), "n-commit");
    for (name, flags) in [("n".to_owned(), &["--commit-job-namespace=jobs"][..]), ("n".repeat(99), &[])] {
        assert!(
            job(&name, "one", flags) != job(&name, "other", flags) && job(&name, "one", flags).len() <= 63
        );
    }
}

#[test]
fn a_pool_pod_is_barred_from_reuse_before_a_job_may_read_it() {
    let writes = |pod| described(&decide::plan(&observe(chosen(), pod, &[]), NOW));
    assert_eq!([writes(held_pod("a", "s")), writes(flagged())], [["update Pod a"], ["create Job n-commit"]]);
    let namesake = merged(flagged(), json!({"metadata": {"uid": "another"}}));
    assert!(
        failure(status::status(&observe(chosen(), namesake, &[]), &[], NOW)).starts_with("SourcePodNotFound")
    );

    let mut second = observe(chosen(), flagged(), &[]);
    second.surroundings.is_behind_another = true;
    assert_eq!(decide::plan(&second, NOW).writes().count(), 0);
}

#[test]
fn the_job_is_insecure_only_on_request_and_gets_its_secret_as_a_file() {
    let container = |flags| {
        let plan = decide::plan(&observe(chosen(), flagged(), flags), NOW);
        plan.writes().next().unwrap().body()["spec"]["template"]["spec"]["containers"][0].clone()
    };
    let private = container(&["--snapshot-registry=10.0.0.1:5000/local", "--snapshot-push-secret=push"]);
    assert!(!private.to_string().contains("INSECURE") && !private.to_string().contains("push"));
    assert_eq!(private["volumeMounts"][1]["mountPath"], "/var/run/opensandbox/registry");
    assert_eq!(
        (&private["args"][0], &private["args"][1], &private["env"][1]["value"]),
        (&json!("a"), &json!("ns"), &json!("a-uid"))
    );
    assert!(container(&["--snapshot-registry-insecure"]).to_string().contains("SNAPSHOT_REGISTRY_INSECURE"));
}

#[test]
fn it_succeeds_with_the_digests_and_waits_a_while_for_them() {
    let message = json!({"containers": [{"name": "c", "digest": "sha256:d"}], "pullable": true}).to_string();
    let mut observed = with_job(json!({}), Some(json!({"terminated": {"exitCode": 0, "message": message}})));
    observed.surroundings.source = None;
    assert_eq!(status::status(&observed, &[], NOW).unwrap().phase, Some(Committing));
    observed.snapshot =
        decode(&merged(chosen(), decide::plan(&observed, NOW).writes().next().unwrap().body().clone()));
    let status = status::status(&observed, &[], NOW).unwrap();
    assert_eq!(status.phase, Some(Succeed));
    assert!(super::pinned_image(&observed.snapshot, &status.containers[0]).ends_with("@sha256:d"));

    let podless = with_job(ended("Complete", ""), None);
    let later = decide::plan(&podless, NOW).deadline().unwrap();
    assert_eq!(described(&decide::plan(&podless, later)), ["update SandboxSnapshot n"]);
}

#[test]
fn it_fails_with_the_committers_words_once_the_pod_is_thawed() {
    let mut observed = with_job(
        ended("Failed", "PodFailurePolicy"),
        Some(json!({"terminated": {"exitCode": 1, "message": "no route\n"}})),
    );
    assert_eq!(described(&decide::plan(&observed, NOW)), ["create Job n-unpause"]);
    assert_eq!(failure(status::status(&observed, &[], NOW)), "");
    observed.surroundings.unpause = Some(decode(&json!({"status": ended("Complete", "")})));
    assert_eq!(failure(status::status(&observed, &[], NOW)), "CommitJobFailed: no route");
}

#[test]
fn a_job_that_cannot_start_does_not_wait_for_its_deadline() {
    let unpullable = with_job(json!({"active": 1}), Some(json!({"waiting": {"reason": "ImagePullBackOff"}})));
    assert!(
        failure(status::status(&unpullable, &[], NOW))
            .contains("the committer cannot start: ImagePullBackOff")
    );
    let podless = with_job(json!({}), None);
    assert!(
        failure(status::status(&podless, &[], NOW + SignedDuration::from_mins(1)))
            .contains("has made no pod")
    );

    let due = observe(chosen(), flagged(), &[]);
    let refused = |refusal| [Failure::new(decide::plan(&due, NOW).writes().next().unwrap(), "no", refusal)];
    assert!(
        failure(status::status(&due, &refused(Refusal::Forbidden), NOW)).starts_with("BuildCommitJobFailed")
    );
    assert_eq!(failure(status::status(&due, &refused(Refusal::Transient), NOW)), "");
}

#[test]
fn no_wait_is_endless() {
    let stuck = with_job(ended("FailureTarget", "DeadlineExceeded"), Some(json!({"running": {}})));
    let later = decide::plan(&stuck, NOW).deadline().unwrap();
    assert_eq!(described(&decide::plan(&stuck, later)), ["create Job n-unpause"]);

    let due = observe(
        merged(chosen(), json!({"metadata": {"creationTimestamp": NOW.to_string()}})),
        flagged(),
        &[],
    );
    let taken = [Failure::new(decide::plan(&due, NOW).writes().next().unwrap(), "taken", Refusal::NameTaken)];
    assert_eq!(failure(status::status(&due, &taken, NOW)), "");
    assert!(failure(status::status(&due, &taken, NOW + SignedDuration::from_mins(11))).ends_with("taken"));
}

#[test]
fn a_brief_401_or_outage_does_not_fail_a_snapshot_that_is_late() {
    let (snapshot, late) = (
        merged(chosen(), json!({"metadata": {"creationTimestamp": NOW.to_string()}})),
        NOW + SignedDuration::from_mins(11),
    );
    for refusal in [Refusal::Unauthorized, Refusal::Transient] {
        let due = observe(snapshot.clone(), flagged(), &[]);
        let refused = [Failure::new(decide::plan(&due, late).writes().next().unwrap(), "no", refusal)];
        let first = status::status(&due, &refused, late);
        assert_eq!(failure(first.clone()), "");
        let still = observe(merged(snapshot.clone(), json!({"status": first})), flagged(), &[]);
        let after =
            |seconds| failure(status::status(&still, &refused, late + SignedDuration::from_secs(seconds)));
        assert_eq!(after(59), "");
        assert!(after(60).starts_with("BuildCommitJobFailed"));
    }
}

#[test]
fn a_deletion_waits_for_the_thaw_that_a_killed_committer_owes() {
    let mut observed = with_job(json!({"failed": 1}), None);
    let deleted =
        json!({"metadata": {"deletionTimestamp": NOW.to_string()}, "status": {"phase": "Committing"}});
    observed.snapshot = decode(&merged(chosen(), deleted));
    let plan = decide::plan(&observed, NOW);
    assert_eq!(described(&plan), ["create Job n-unpause"]);
    assert_eq!(described(&decide::plan(&observed, plan.deadline().unwrap())), ["delete Job n-commit"]);
}
