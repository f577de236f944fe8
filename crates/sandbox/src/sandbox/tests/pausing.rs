//! Pausing a sandbox, which saves its files and deletes its pod, and resuming it.

use drover_api::sandbox::{POOL_FINALIZER, SandboxPhase};

use super::{
    own_pods::{ready, restarted, sandbox, waiting},
    *,
};
use crate::sandbox::source;

const NO_WRITES: [&str; 0] = [];

fn running() -> Fixture {
    let mut fixture = Fixture {
        sandbox: sandbox(1),
        own_pods: vec![ready(0)],
        ..Fixture::default()
    };
    fixture.reconcile();
    fixture
}

fn paused() -> Fixture {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture.set_snapshot("Succeed").own_pods.clear();
    fixture.reconcile();
    assert_eq!(fixture.phase(), Paused);
    fixture
}

impl Fixture {
    fn request_pause(&mut self, pause: bool) -> &mut Self {
        self.edit(json!({"spec": {"pause": pause}}))
    }

    fn extend_expiry(&mut self) -> &mut Self {
        let year = 3000 + self.sandbox["metadata"]["generation"].as_i64().unwrap();
        self.edit(json!({"spec": {"expireTime": format!("{year}-01-01T00:00:00Z")}}))
    }

    fn set_snapshot(&mut self, phase: &str) -> &mut Self {
        let owner = json!({"apiVersion": "v", "kind": "BatchSandbox", "name": "s", "uid": self.sandbox["metadata"]["uid"], "controller": true});
        self.snapshot = Some(json!({
            "metadata": {"name": "s-pause", "ownerReferences": [owner], "annotations": {"drover.dev/pullable-digests": "true"}},
            "spec": {"sandboxName": "s"},
            "status": {
                "phase": phase,
                "containers": [{"containerName": "c", "imageUri": "saved:1", "imageDigest": "sha256:d"}],
                "conditions": [{"type": "Failed", "status": if phase == "Failed" { "True" } else { "False" }, "message": "no route"}],
            },
        }));
        self
    }

    fn phase(&self) -> SandboxPhase {
        self.status().phase.unwrap()
    }

    fn reason(&self, type_: &str) -> String {
        conditions::find(&self.status().conditions, type_)
            .map(|condition| condition.reason.clone())
            .unwrap_or_default()
    }
}

#[test]
fn the_endpoint_goes_before_the_snapshot_and_the_pod_after_it() {
    let mut fixture = running();
    assert_eq!(
        (fixture.request_pause(true).reconcile(), fixture.phase()),
        (vec![], Pausing)
    );
    assert_eq!(
        described(&plan_at(&fixture.observe(), NOW)),
        ["update BatchSandbox s"]
    );
    assert_eq!(
        (
            fixture.reconcile(),
            fixture.annotation(ENDPOINTS_ANNOTATION)
        ),
        (vec!["create SandboxSnapshot s-pause".into()], json!([]))
    );
    assert_eq!(fixture.set_snapshot("Committing").reconcile(), NO_WRITES);
    assert_eq!(
        (fixture.set_snapshot("Succeed").reconcile(), fixture.phase()),
        (vec!["delete Pod s-0".into()], Pausing)
    );
    fixture.own_pods = vec![terminating(ready(0))];
    assert_eq!((fixture.reconcile(), fixture.phase()), (vec![], Pausing));
    fixture.own_pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(
        (fixture.reconcile(), types(&fixture.status())),
        (vec![], vec!["Paused"])
    );
}

#[test]
fn an_unrelated_edit_does_not_repeat_a_pause_or_a_resume() {
    let mut fixture = paused();
    assert_eq!(
        (
            fixture.extend_expiry().reconcile(),
            fixture.reconcile(),
            fixture.phase()
        ),
        (vec![], vec![], Paused)
    );
    let mut fixture = running();
    assert_eq!(
        (
            fixture.request_pause(false).reconcile(),
            fixture.extend_expiry().reconcile(),
            fixture.phase()
        ),
        (vec![], vec![], Succeed)
    );
}

#[test]
fn a_resume_pins_the_digest_before_the_pod_and_drops_the_snapshot_after_it() {
    let mut fixture = paused();
    fixture.flags = vec!["--resume-pull-secret=pull"];
    fixture.edit(
        json!({"spec": {"shardPatches": [{"spec": {"containers": [{"name": "c", "image": "blank"}]}}]}}),
    );
    assert_eq!(
        (fixture.request_pause(false).reconcile(), fixture.phase()),
        (vec![], Resuming)
    );
    assert_eq!(
        described(&plan_at(&fixture.observe(), NOW)),
        ["update BatchSandbox s"]
    );
    fixture.reconcile();
    let plan = plan_at(&fixture.observe(), NOW);
    let pod = &plan.writes().next().unwrap().body()["spec"];
    assert_eq!(pod["containers"][0]["image"], "saved:1@sha256:d");
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "pull"}]));

    fixture.own_pods = vec![ready(0)];
    assert_eq!((fixture.reconcile(), fixture.phase()), (vec![], Succeed));
    assert_eq!(
        (fixture.reconcile(), fixture.phase()),
        (vec!["delete SandboxSnapshot s-pause".into()], Succeed)
    );
}

#[test]
fn a_template_from_before_the_field_check_stays_exempt_through_a_resume() {
    use drover_runtime::FieldValidation::{Strict, Warn};

    use crate::{model::template_record::TemplateRecord, sandbox::field_checks};

    for (has_record, validation) in [(true, Strict), (false, Warn)] {
        let mut fixture = paused();
        if !has_record {
            fixture.edit(json!({"metadata": {"annotations": {TemplateRecord::ANNOTATION: null}}}));
        }
        fixture.request_pause(false).reconcile();
        assert_eq!(fixture.reconcile(), ["create Pod s-0"]);
        let sandbox = fixture.observe().sandbox;
        assert_eq!(field_checks::validation(&sandbox), validation);
    }
}

#[test]
fn a_digest_that_is_not_known_to_be_a_manifests_is_not_pinned() {
    let mut fixture = paused();
    fixture.snapshot.as_mut().unwrap()["metadata"]["annotations"] = json!({});
    fixture.request_pause(false).reconcile();
    fixture.reconcile();
    assert_eq!(
        fixture.sandbox["spec"]["template"]["spec"]["containers"][0]["image"],
        "saved:1"
    );
}

#[test]
fn a_request_that_comes_during_another_follows_it() {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture
        .request_pause(false)
        .set_snapshot("Succeed")
        .own_pods
        .clear();
    let mut phases = vec![];
    for pause in [None, None, Some(true), None] {
        pause
            .into_iter()
            .for_each(|pause| fixture.request_pause(pause).own_pods = vec![ready(0)]);
        phases.push((fixture.reconcile(), fixture.phase()));
    }
    assert_eq!(
        phases,
        [
            (vec![], Paused),
            (vec![], Resuming),
            (vec![], Succeed),
            (vec!["delete SandboxSnapshot s-pause".into()], Succeed)
        ]
    );
    fixture.snapshot = None;
    fixture.reconcile();
    assert_eq!(fixture.phase(), Pausing);
}

#[test]
fn a_failed_pause_restores_the_endpoint_and_the_task_and_keeps_the_pool_pod() {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let mut fixture = Fixture::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    fixture.reconcile();
    fixture.request_pause(true).reconcile();
    assert_eq!(
        (
            fixture.reconcile(),
            requests(&fixture.observe()).remove(0).1
        ),
        (vec![], ExecutorRequest::Refresh)
    );
    fixture
        .report("a", TaskState::Running(0))
        .reports
        .values_mut()
        .for_each(|report| report.is_refreshed = true);
    assert_eq!(requests(&fixture.observe())[0].1, ExecutorRequest::Stop);
    assert_eq!(
        fixture.report("a", TaskState::Stopped).reconcile(),
        ["create SandboxSnapshot s-pause"]
    );

    assert_eq!(
        fixture
            .set_snapshot("Failed")
            .report("a", TaskState::NoTask)
            .reconcile(),
        NO_WRITES
    );
    assert_eq!(
        (fixture.phase(), message(&fixture.status(), "PauseFailed")),
        (Succeed, "no route")
    );
    assert_eq!(
        (fixture.lists(), fixture.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["a"], null, null]), json!(["10.0.0.97"]))
    );
    assert!(matches!(
        requests(&fixture.observe())[0].1,
        ExecutorRequest::Run(0, _)
    ));
    assert_eq!(
        [fixture.reconcile(), fixture.extend_expiry().reconcile()].concat(),
        NO_WRITES
    );
    fixture.edit(json!({"spec": {"pause": null}}));
    assert_eq!(
        fixture.request_pause(true).reconcile(),
        ["delete SandboxSnapshot s-pause"]
    );
}

#[test]
fn a_pause_that_cannot_work_is_refused_at_once() {
    let mut fixtures = [running(), running(), running()];
    fixtures[0].edit(json!({"spec": {"replicas": 2}}));
    fixtures[1].flags = vec!["--snapshot-registry="];
    fixtures[2]
        .set_snapshot("Succeed")
        .snapshot
        .as_mut()
        .unwrap()["spec"]["sandboxName"] = json!("another");
    for (mut fixture, cause) in fixtures.into_iter().zip([
        "spec.replicas is 2",
        "--snapshot-registry",
        "belongs to something else",
    ]) {
        assert!(
            fixture
                .request_pause(true)
                .reconcile()
                .iter()
                .all(|write| write.starts_with("create Pod"))
        );
        assert!(
            fixture.phase() == Succeed && message(&fixture.status(), "PauseFailed").contains(cause),
            "{}",
            fixture.sandbox
        );
    }
}

#[test]
fn a_pod_that_is_lost_unsaved_fails_the_sandbox_for_good() {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture.set_snapshot("Committing").own_pods.clear();
    assert_eq!(fixture.reconcile(), NO_WRITES);
    fixture.set_snapshot("Failed").reconcile();
    fixture.own_pods = vec![ready(0)];
    fixture.reconcile();
    assert_eq!(
        (fixture.phase(), &*fixture.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_resume_that_would_start_blank_stays_paused() {
    let mut fixtures = [paused(), paused(), paused()];
    fixtures[0].snapshot = None;
    fixtures[1].set_snapshot("Committing");
    fixtures[2]
        .edit(json!({"spec": {"template": {"spec": {"containers": [{"name": "renamed"}]}}}}));
    for (mut fixture, reason) in
        fixtures
            .into_iter()
            .zip(["SnapshotNotFound", "SnapshotNotReady", "ContainerNotFound"])
    {
        assert_eq!(
            [
                fixture.request_pause(false).reconcile(),
                fixture.reconcile(),
                fixture.reconcile()
            ]
            .concat(),
            NO_WRITES
        );
        assert_eq!(
            (
                fixture.phase(),
                &*fixture.reason("ResumeFailed"),
                &*fixture.reason("Stalled")
            ),
            (Paused, reason, reason)
        );
    }
}

#[test]
fn a_failed_resume_keeps_its_snapshot_until_the_pod_starts_or_it_is_paused_again() {
    let mut fixture = paused();
    fixture.request_pause(false).reconcile();
    fixture.own_pods = vec![waiting(0, "containerStatuses", "ErrImagePull")];
    assert_eq!(
        (fixture.reconcile(), fixture.reconcile(), fixture.phase()),
        (vec![], vec![], Failed)
    );
    assert!(
        message(&fixture.status(), "ResumeFailed")
            .starts_with("1/1 observed pods failed during resume; ")
    );

    let mut again = fixture.clone();
    assert_eq!(
        [again.request_pause(true).reconcile(), again.reconcile()].concat(),
        ["delete Pod s-0"]
    );
    fixture.own_pods = vec![ready(0)];
    fixture.reconcile();
    assert_eq!(types(&fixture.status()), ["Ready", "AllReady"]);
}

#[test]
fn a_pooled_pause_forgets_the_pod_so_that_no_later_snapshot_finds_it() {
    let mut fixture = Fixture::pooled(pooled("s", 1), &[held_pod("a", "s")]);
    fixture.reconcile();
    fixture.request_pause(true).reconcile();
    fixture.set_snapshot("Succeed").pool_pods.clear();
    fixture.reconcile();
    assert_eq!(
        (fixture.phase(), fixture.lists()),
        (Paused, json!([null, null, null]))
    );
    assert_eq!(
        fixture.sandbox["spec"]["template"]["spec"]["containers"],
        json!([{"name": "c"}])
    );
    assert!(
        !fixture.sandbox.to_string().contains(POOL_FINALIZER)
            && fixture.sandbox["spec"]["poolRef"].is_null()
    );

    // A sandbox can list another sandbox's pod after OpenSandbox's controller has paused it, and if
    // its manifest is a copy.
    for sandbox in [sandbox(1), pooled("s", 1)] {
        let fixture = Fixture::pooled(listing(sandbox, STATUS, &["a"]), &[held_pod("a", "other")]);
        assert_eq!(source::of(&fixture.observe()).pods.unwrap().len(), 0);
    }
}

#[test]
fn a_lost_pod_is_still_reported_when_the_pause_is_requested_again() {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture.own_pods.clear();
    fixture.reconcile();
    fixture.own_pods = vec![ready(0)];
    fixture.request_pause(false).request_pause(true).reconcile();
    assert_eq!(
        (fixture.phase(), &*fixture.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_pool_that_comes_back_into_the_spec_does_not_take_the_restored_pod() {
    let mut fixture = Fixture::pooled(pooled("s", 1), &[held_pod("a", "s")]);
    fixture.reconcile();
    fixture.request_pause(true).reconcile();
    fixture.set_snapshot("Succeed").pool_pods.clear();
    fixture.reconcile();
    fixture.request_pause(false).reconcile();
    fixture.own_pods = vec![ready(0)];
    fixture.reconcile();
    fixture.snapshot = None;
    assert_eq!(
        (
            fixture.edit(json!({"spec": {"poolRef": "p"}})).reconcile(),
            fixture.status().ready
        ),
        (vec![], 1)
    );
}

#[test]
fn a_container_that_was_wiped_or_renamed_is_not_saved_as_if_it_were_whole() {
    for has_begun in [false, true] {
        let mut fixture = running();
        fixture.request_pause(true);
        if has_begun {
            fixture.reconcile();
        }
        fixture.own_pods = vec![restarted(1, 0)];
        assert_eq!((fixture.reconcile(), fixture.phase()), (vec![], Failed));
        assert_eq!(fixture.reason("PauseFailed"), "ContainerRestarted");
    }

    let mut fixture = running();
    let mut saved = |names: Value| {
        fixture.own_pods[0]["spec"]["containers"] = names;
        source::of(&fixture.observe())
            .pods
            .unwrap()
            .remove(0)
            .containers
            .ok()
    };
    assert_eq!(
        [
            saved(json!([{"name": "c"}, {"name": "injected"}])),
            saved(json!([{"name": "old"}]))
        ],
        [Some(vec!["c".into()]), None]
    );
}

#[test]
fn a_resumed_pod_that_has_run_is_deleted_only_to_retry_once_it_is_dead() {
    let mut fixture = paused();
    fixture.request_pause(false).reconcile();
    fixture.own_pods = vec![waiting(0, "containerStatuses", "CrashLoopBackOff")];
    fixture.own_pods[0]["status"]["containerStatuses"][0]["containerID"] = json!("1");
    fixture.reconcile();
    assert_eq!(
        (
            [fixture.request_pause(true).reconcile(), fixture.reconcile()].concat(),
            fixture.phase()
        ),
        (vec![], Failed)
    );
    fixture.own_pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(
        (
            fixture.reconcile(),
            fixture.request_pause(false).reconcile()
        ),
        (vec![], vec!["delete Pod s-0".into()])
    );
}

#[test]
fn a_snapshot_that_is_refused_ends_the_pause_without_a_detour_through_pending() {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture.reconcile();
    let observed = fixture.observe();
    let refused = Failure::new(
        plan_at(&observed, NOW).writes().next().unwrap(),
        "quota",
        FailureReason::Forbidden,
    );
    fixture.sandbox["status"] = json!(status_at(&observed, &[refused], NOW));
    assert_eq!(
        (fixture.phase(), fixture.reconcile(), fixture.phase()),
        (Pausing, vec![], Succeed)
    );
    assert!(message(&fixture.status(), "PauseFailed").ends_with("quota"));
}

#[test]
fn a_sandbox_that_an_earlier_release_has_resumed_keeps_its_saved_image_when_its_template_is_reset()
{
    const SAVED: &str = "r.example/s-c:snap-gen2-0a1b@sha256:d";
    let next_image = |pause: Value| {
        let pod = merged(
            ready(0),
            json!({"spec": {"containers": [{"name": "c", "image": SAVED}]}}),
        );
        let sandbox = merged(sandbox(1), json!({"spec": {"pause": pause}}));
        let mut fixture = Fixture {
            sandbox,
            own_pods: vec![pod],
            ..Fixture::default()
        };
        fixture.reconcile();
        fixture.own_pods.clear();
        fixture.reconcile();
        plan_at(&fixture.observe(), NOW)
            .writes()
            .next()
            .unwrap()
            .body()["spec"]["containers"][0]["image"]
            .clone()
    };
    assert_eq!(
        [next_image(json!(false)), next_image(Value::Null)],
        [json!(SAVED), Value::Null]
    );
}

#[test]
fn a_failed_pause_of_an_earlier_release_is_not_retried_by_the_upgrade() {
    let mut fixture = running();
    fixture.request_pause(true).reconcile();
    fixture.set_snapshot("Failed").reconcile();
    fixture.edit(json!({"metadata": {"annotations": {"drover.dev/state": null}}}));
    assert_eq!(
        (fixture.extend_expiry().reconcile(), fixture.phase()),
        (vec![], Succeed)
    );
}

#[test]
fn a_finished_task_is_stored_before_a_pause_and_is_not_stopped() {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let mut fixture = Fixture::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    fixture.reconcile();
    fixture.request_pause(true).reconcile();
    fixture
        .report("a", TaskState::Ended(0, Default::default()))
        .reports
        .values_mut()
        .for_each(|it| it.is_refreshed = true);
    assert_eq!(requests(&fixture.observe())[0].1, ExecutorRequest::Refresh);
    assert_eq!(fixture.reconcile(), ["create SandboxSnapshot s-pause"]);
    assert_eq!(
        (
            requests(&fixture.observe()).len(),
            fixture.status().task_succeed
        ),
        (0, 1)
    );
}

#[test]
fn the_environment_that_an_unprotected_executor_has_stored_is_never_saved() {
    let process = json!({"command": ["run"], "env": [{"name": "KEY", "value": "secret"}]});
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": process}}}});
    let mut fixture = Fixture::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    fixture.reconcile();
    fixture
        .report("a", TaskState::Ended(0, Default::default()))
        .reconcile();
    let refusal = |fixture: &Fixture| {
        source::of(&fixture.observe())
            .pods
            .unwrap()
            .remove(0)
            .containers
            .err()
    };
    assert_eq!(refusal(&fixture), None);
    let id = AccessCheckId::of(&decode(&fixture.pool_pods[0])).unwrap();
    fixture.access_checks.insert(
        id,
        AccessStatus {
            executor_was_up: true,
            access: Some(Access::Anyone),
        },
    );
    assert_eq!(refusal(&fixture).unwrap().reason, "ExecutorUnprotected");

    fixture.request_pause(true).reconcile();
    assert_eq!(
        (
            fixture.reconcile(),
            requests(&fixture.observe()).remove(0).1
        ),
        (vec![], ExecutorRequest::Stop)
    );
    assert_eq!(
        fixture.report("a", TaskState::Stopped).reconcile(),
        ["create SandboxSnapshot s-pause"]
    );
    assert_eq!(
        (refusal(&fixture), fixture.status().task_succeed),
        (None, 1)
    );
}

#[test]
fn a_volume_that_the_template_no_longer_has_is_still_saved() {
    let mut fixture = running();
    let volumes =
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "work", "emptyDir": {}}]}}}});
    let new = Fixture {
        sandbox: merged(sandbox(1), volumes),
        ..Fixture::default()
    };
    let made = plan_at(&new.observe(), NOW)
        .writes()
        .next()
        .unwrap()
        .body()
        .clone();
    fixture.own_pods = vec![merged(made, ready(0))];
    assert_eq!(
        source::of(&fixture.observe())
            .pods
            .unwrap()
            .remove(0)
            .template_volumes
            .unwrap(),
        ["work"]
    );
}

#[test]
fn edits_during_a_pause_reach_the_resumed_pod_but_a_pool_does_not_replace_its_template() {
    let mut fixture = paused();
    fixture.pool = Some(pool([0, 0, 0, 9]));
    // OpenSandbox's server resumes and changes the name of its egress Secret in one patch.
    let volumes = json!([{"name": "egress", "secret": {"secretName": "new"}}]);
    let template =
        json!({"spec": {"containers": [{"name": "c", "image": "blank"}], "volumes": volumes}});
    fixture
        .edit(json!({"spec": {"pause": false, "poolRef": "p", "template": template}}))
        .reconcile();
    fixture.reconcile();
    let pod = plan_at(&fixture.observe(), NOW)
        .writes()
        .next()
        .unwrap()
        .body()["spec"]
        .clone();
    assert_eq!(
        (&pod["containers"][0]["image"], &pod["volumes"]),
        (&json!("saved:1@sha256:d"), &volumes)
    );
}
