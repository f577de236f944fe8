use super::{
    own_pods::{ready, restarted, sandbox, waiting},
    *,
};
use crate::{
    api::{POOL_FINALIZER, SandboxPhase},
    sandbox::{
        Source,
        executors::{Order, Seen},
        tasks,
    },
};

const NO_WRITES: [&str; 0] = [];

fn running() -> Scene {
    let mut scene = Scene {
        sandbox: sandbox(1),
        own_pods: vec![ready(0)],
        ..Scene::default()
    };
    scene.pass();
    scene
}

fn paused() -> Scene {
    let mut scene = running();
    scene.asks(true).pass();
    scene.has_snapshot("Succeed").own_pods.clear();
    scene.pass();
    assert_eq!(scene.phase(), Paused);
    scene
}

impl Scene {
    fn asks(&mut self, pause: bool) -> &mut Self {
        self.edit(json!({"spec": {"pause": pause}}))
    }

    fn renews(&mut self) -> &mut Self {
        let year = 3000 + self.sandbox["metadata"]["generation"].as_i64().unwrap();
        self.edit(json!({"spec": {"expireTime": format!("{year}-01-01T00:00:00Z")}}))
    }

    fn has_snapshot(&mut self, phase: &str) -> &mut Self {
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
    let mut scene = running();
    assert_eq!((scene.asks(true).pass(), scene.phase()), (vec![], Pausing));
    assert_eq!(
        described(&decide::plan(&scene.observe(), NOW)),
        ["update BatchSandbox s"]
    );
    assert_eq!(
        (scene.pass(), scene.annotation(ENDPOINTS_ANNOTATION)),
        (vec!["create SandboxSnapshot s-pause".into()], json!([]))
    );
    assert_eq!(scene.has_snapshot("Committing").pass(), NO_WRITES);
    assert_eq!(
        (scene.has_snapshot("Succeed").pass(), scene.phase()),
        (vec!["delete Pod s-0".into()], Pausing)
    );
    scene.own_pods = vec![terminating(ready(0))];
    assert_eq!((scene.pass(), scene.phase()), (vec![], Pausing));
    scene.own_pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(
        (scene.pass(), types(&scene.status())),
        (vec![], vec!["Paused"])
    );
}

#[test]
fn no_edit_replays_a_request() {
    let mut scene = paused();
    assert_eq!(
        (scene.renews().pass(), scene.pass(), scene.phase()),
        (vec![], vec![], Paused)
    );
    let mut scene = running();
    assert_eq!(
        (
            scene.asks(false).pass(),
            scene.renews().pass(),
            scene.phase()
        ),
        (vec![], vec![], Succeed)
    );
}

#[test]
fn a_resume_pins_the_digest_before_the_pod_and_drops_the_snapshot_after_it() {
    let mut scene = paused();
    scene.flags = vec!["--resume-pull-secret=pull"];
    scene.edit(
        json!({"spec": {"shardPatches": [{"spec": {"containers": [{"name": "c", "image": "blank"}]}}]}}),
    );
    assert_eq!(
        (scene.asks(false).pass(), scene.phase()),
        (vec![], Resuming)
    );
    assert_eq!(
        described(&decide::plan(&scene.observe(), NOW)),
        ["update BatchSandbox s"]
    );
    scene.pass();
    let plan = decide::plan(&scene.observe(), NOW);
    let pod = &plan.writes().next().unwrap().body()["spec"];
    assert_eq!(pod["containers"][0]["image"], "saved:1@sha256:d");
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "pull"}]));

    scene.own_pods = vec![ready(0)];
    assert_eq!((scene.pass(), scene.phase()), (vec![], Succeed));
    assert_eq!(
        (scene.pass(), scene.phase()),
        (vec!["delete SandboxSnapshot s-pause".into()], Succeed)
    );
}

#[test]
fn a_template_from_before_the_field_check_stays_exempt_through_a_resume() {
    use drover_runtime::FieldValidation::{Strict, Warn};

    use crate::{sandbox::field_checks, template_record::TemplateRecord};

    for (has_record, validation) in [(true, Strict), (false, Warn)] {
        let mut scene = paused();
        if !has_record {
            scene.edit(json!({"metadata": {"annotations": {TemplateRecord::ANNOTATION: null}}}));
        }
        scene.asks(false).pass();
        assert_eq!(scene.pass(), ["create Pod s-0"]);
        let sandbox = scene.observe().sandbox;
        assert_eq!(
            field_checks::record(&sandbox).validation(&field_checks::pod_hash(&sandbox.spec)),
            validation
        );
    }
}

#[test]
fn a_digest_that_is_not_known_to_be_a_manifests_is_not_pinned() {
    let mut scene = paused();
    scene.snapshot.as_mut().unwrap()["metadata"]["annotations"] = json!({});
    scene.asks(false).pass();
    scene.pass();
    assert_eq!(
        scene.sandbox["spec"]["template"]["spec"]["containers"][0]["image"],
        "saved:1"
    );
}

#[test]
fn a_request_that_comes_during_another_follows_it() {
    let mut scene = running();
    scene.asks(true).pass();
    scene.asks(false).has_snapshot("Succeed").own_pods.clear();
    let mut phases = vec![];
    for pause in [None, None, Some(true), None] {
        pause
            .into_iter()
            .for_each(|pause| scene.asks(pause).own_pods = vec![ready(0)]);
        phases.push((scene.pass(), scene.phase()));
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
    scene.snapshot = None;
    scene.pass();
    assert_eq!(scene.phase(), Pausing);
}

#[test]
fn a_failed_pause_restores_the_endpoint_and_the_task_and_keeps_the_pool_pod() {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let mut scene = Scene::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    scene.pass();
    scene.asks(true).pass();
    assert_eq!(
        (
            scene.pass(),
            tasks::errands(&scene.observe()).remove(0).order
        ),
        (vec![], Order::Check)
    );
    scene
        .hears("a", Seen::Running(0))
        .reports
        .values_mut()
        .for_each(|report| report.is_checked = true);
    assert_eq!(tasks::errands(&scene.observe())[0].order, Order::Stop);
    assert_eq!(
        scene.hears("a", Seen::Stopped).pass(),
        ["create SandboxSnapshot s-pause"]
    );

    assert_eq!(
        scene
            .has_snapshot("Failed")
            .hears("a", Seen::Nothing)
            .pass(),
        NO_WRITES
    );
    assert_eq!(
        (scene.phase(), message(&scene.status(), "PauseFailed")),
        (Succeed, "no route")
    );
    assert_eq!(
        (scene.lists(), scene.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["a"], null, null]), json!(["10.0.0.97"]))
    );
    assert!(matches!(
        tasks::errands(&scene.observe())[0].order,
        Order::Run(0, _)
    ));
    assert_eq!([scene.pass(), scene.renews().pass()].concat(), NO_WRITES);
    scene.edit(json!({"spec": {"pause": null}}));
    assert_eq!(scene.asks(true).pass(), ["delete SandboxSnapshot s-pause"]);
}

#[test]
fn a_pause_that_cannot_work_is_refused_at_once() {
    let mut scenes = [running(), running(), running()];
    scenes[0].edit(json!({"spec": {"replicas": 2}}));
    scenes[1].flags = vec!["--snapshot-registry="];
    scenes[2].has_snapshot("Succeed").snapshot.as_mut().unwrap()["spec"]["sandboxName"] =
        json!("another");
    for (mut scene, cause) in
        scenes
            .into_iter()
            .zip(["spec.replicas is 2", "--snapshot-registry", "is another's"])
    {
        assert!(
            scene
                .asks(true)
                .pass()
                .iter()
                .all(|write| write.starts_with("create Pod"))
        );
        assert!(
            scene.phase() == Succeed && message(&scene.status(), "PauseFailed").contains(cause),
            "{}",
            scene.sandbox
        );
    }
}

#[test]
fn a_pod_that_is_lost_unsaved_fails_the_sandbox_for_good() {
    let mut scene = running();
    scene.asks(true).pass();
    scene.has_snapshot("Committing").own_pods.clear();
    assert_eq!(scene.pass(), NO_WRITES);
    scene.has_snapshot("Failed").pass();
    scene.own_pods = vec![ready(0)];
    scene.pass();
    assert_eq!(
        (scene.phase(), &*scene.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_resume_that_would_start_blank_stays_paused() {
    let mut scenes = [paused(), paused(), paused()];
    scenes[0].snapshot = None;
    scenes[1].has_snapshot("Committing");
    scenes[2].edit(json!({"spec": {"template": {"spec": {"containers": [{"name": "renamed"}]}}}}));
    for (mut scene, reason) in
        scenes
            .into_iter()
            .zip(["SnapshotNotFound", "SnapshotNotReady", "ContainerNotFound"])
    {
        assert_eq!(
            [scene.asks(false).pass(), scene.pass(), scene.pass()].concat(),
            NO_WRITES
        );
        assert_eq!(
            (
                scene.phase(),
                &*scene.reason("ResumeFailed"),
                &*scene.reason("Stalled")
            ),
            (Paused, reason, reason)
        );
    }
}

#[test]
fn a_failed_resume_keeps_its_snapshot_until_the_pod_starts_or_it_is_paused_again() {
    let mut scene = paused();
    scene.asks(false).pass();
    scene.own_pods = vec![waiting(0, "containerStatuses", "ErrImagePull")];
    assert_eq!(
        (scene.pass(), scene.pass(), scene.phase()),
        (vec![], vec![], Failed)
    );
    assert!(
        message(&scene.status(), "ResumeFailed")
            .starts_with("1/1 observed pods failed during resume; ")
    );

    let mut again = scene.clone();
    assert_eq!(
        [again.asks(true).pass(), again.pass()].concat(),
        ["delete Pod s-0"]
    );
    scene.own_pods = vec![ready(0)];
    scene.pass();
    assert_eq!(types(&scene.status()), ["Ready", "AllReady"]);
}

#[test]
fn a_pooled_pause_forgets_the_pod_so_that_no_later_snapshot_finds_it() {
    let mut scene = Scene::pooled(pooled("s", 1), &[held_pod("a", "s")]);
    scene.pass();
    scene.asks(true).pass();
    scene.has_snapshot("Succeed").pool_pods.clear();
    scene.pass();
    assert_eq!(
        (scene.phase(), scene.lists()),
        (Paused, json!([null, null, null]))
    );
    assert_eq!(
        scene.sandbox["spec"]["template"]["spec"]["containers"],
        json!([{"name": "c"}])
    );
    assert!(
        !scene.sandbox.to_string().contains(POOL_FINALIZER)
            && scene.sandbox["spec"]["poolRef"].is_null()
    );

    // As OpenSandbox's controller leaves it, and as a copied manifest has it.
    for sandbox in [sandbox(1), pooled("s", 1)] {
        let scene = Scene::pooled(listing(sandbox, STATUS, &["a"]), &[held_pod("a", "other")]);
        assert_eq!(Source::of(&scene.observe()).pods.unwrap().len(), 0);
    }
}

#[test]
fn a_loss_stays_when_the_pause_is_asked_again() {
    let mut scene = running();
    scene.asks(true).pass();
    scene.own_pods.clear();
    scene.pass();
    scene.own_pods = vec![ready(0)];
    scene.asks(false).asks(true).pass();
    assert_eq!(
        (scene.phase(), &*scene.reason("PauseFailed")),
        (Failed, "PodNotFound")
    );
}

#[test]
fn a_pool_that_comes_back_into_the_spec_does_not_take_the_restored_pod() {
    let mut scene = Scene::pooled(pooled("s", 1), &[held_pod("a", "s")]);
    scene.pass();
    scene.asks(true).pass();
    scene.has_snapshot("Succeed").pool_pods.clear();
    scene.pass();
    scene.asks(false).pass();
    scene.own_pods = vec![ready(0)];
    scene.pass();
    scene.snapshot = None;
    assert_eq!(
        (
            scene.edit(json!({"spec": {"poolRef": "p"}})).pass(),
            scene.status().ready
        ),
        (vec![], 1)
    );
}

#[test]
fn a_container_that_was_wiped_or_renamed_is_not_saved_as_if_it_were_whole() {
    for has_begun in [false, true] {
        let mut scene = running();
        scene.asks(true);
        if has_begun {
            scene.pass();
        }
        scene.own_pods = vec![restarted(1, 0)];
        assert_eq!((scene.pass(), scene.phase()), (vec![], Failed));
        assert_eq!(scene.reason("PauseFailed"), "ContainerRestarted");
    }

    let mut scene = running();
    let mut saved = |names: Value| {
        scene.own_pods[0]["spec"]["containers"] = names;
        Source::of(&scene.observe())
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
    let mut scene = paused();
    scene.asks(false).pass();
    scene.own_pods = vec![waiting(0, "containerStatuses", "CrashLoopBackOff")];
    scene.own_pods[0]["status"]["containerStatuses"][0]["containerID"] = json!("1");
    scene.pass();
    assert_eq!(
        (
            [scene.asks(true).pass(), scene.pass()].concat(),
            scene.phase()
        ),
        (vec![], Failed)
    );
    scene.own_pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(
        (scene.pass(), scene.asks(false).pass()),
        (vec![], vec!["delete Pod s-0".into()])
    );
}

#[test]
fn a_snapshot_that_is_refused_ends_the_pause_without_a_detour_through_pending() {
    let mut scene = running();
    scene.asks(true).pass();
    scene.pass();
    let observed = scene.observe();
    let refused = drover_runtime::Failure::new(
        decide::plan(&observed, NOW).writes().next().unwrap(),
        "quota",
        drover_runtime::Refusal::Forbidden,
    );
    scene.sandbox["status"] = json!(status::status(&observed, &[refused], NOW));
    assert_eq!(
        (scene.phase(), scene.pass(), scene.phase()),
        (Pausing, vec![], Succeed)
    );
    assert!(message(&scene.status(), "PauseFailed").ends_with("quota"));
}

#[test]
fn a_sandbox_that_format_version_1_has_resumed_keeps_its_saved_image_when_its_template_is_reset() {
    const SAVED: &str = "r.example/s-c:snap-gen2-0a1b@sha256:d";
    let next_image = |pause: Value| {
        let pod = merged(
            ready(0),
            json!({"spec": {"containers": [{"name": "c", "image": SAVED}]}}),
        );
        let sandbox = merged(sandbox(1), json!({"spec": {"pause": pause}}));
        let mut scene = Scene {
            sandbox,
            own_pods: vec![pod],
            ..Scene::default()
        };
        scene.pass();
        scene.own_pods.clear();
        scene.pass();
        decide::plan(&scene.observe(), NOW)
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
fn a_failed_pause_of_format_version_1_is_not_retried_by_the_upgrade() {
    let mut scene = running();
    scene.asks(true).pass();
    scene.has_snapshot("Failed").pass();
    scene.edit(json!({"metadata": {"annotations": {"drover.dev/state": null}}}));
    assert_eq!((scene.renews().pass(), scene.phase()), (vec![], Succeed));
}

#[test]
fn a_finished_task_is_stored_before_a_pause_and_is_not_stopped() {
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": {"command": ["run"]}}}}});
    let mut scene = Scene::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    scene.pass();
    scene.asks(true).pass();
    scene
        .hears("a", Seen::Ended(0, Default::default()))
        .reports
        .values_mut()
        .for_each(|it| it.is_checked = true);
    assert_eq!(tasks::errands(&scene.observe())[0].order, Order::Check);
    assert_eq!(scene.pass(), ["create SandboxSnapshot s-pause"]);
    assert_eq!(
        (
            tasks::errands(&scene.observe()).len(),
            scene.status().task_succeed
        ),
        (0, 1)
    );
}

#[test]
fn the_environment_that_an_open_executor_has_stored_is_never_saved() {
    let process = json!({"command": ["run"], "env": [{"name": "KEY", "value": "secret"}]});
    let task = json!({"spec": {"taskTemplate": {"spec": {"process": process}}}});
    let mut scene = Scene::pooled(merged(pooled("s", 1), task), &[held_pod("a", "s")]);
    scene.pass();
    scene.hears("a", Seen::Ended(0, Default::default())).pass();
    let refusal = |scene: &Scene| {
        Source::of(&scene.observe())
            .pods
            .unwrap()
            .remove(0)
            .containers
            .err()
    };
    assert_eq!(refusal(&scene), None);
    scene.access.insert("a-uid".into(), Access::Anyone);
    assert_eq!(refusal(&scene).unwrap().reason, "ExecutorUnprotected");

    scene.asks(true).pass();
    assert_eq!(
        (
            scene.pass(),
            tasks::errands(&scene.observe()).remove(0).order
        ),
        (vec![], Order::Stop)
    );
    assert_eq!(
        scene.hears("a", Seen::Stopped).pass(),
        ["create SandboxSnapshot s-pause"]
    );
    assert_eq!((refusal(&scene), scene.status().task_succeed), (None, 1));
}

#[test]
fn a_volume_that_the_template_no_longer_has_is_still_saved() {
    let mut scene = running();
    let volumes =
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "work", "emptyDir": {}}]}}}});
    let new = Scene {
        sandbox: merged(sandbox(1), volumes),
        ..Scene::default()
    };
    let made = decide::plan(&new.observe(), NOW)
        .writes()
        .next()
        .unwrap()
        .body()
        .clone();
    scene.own_pods = vec![merged(made, ready(0))];
    assert_eq!(
        Source::of(&scene.observe())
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
    let mut scene = paused();
    scene.pool = Some(pool([0, 0, 0, 9]));
    // OpenSandbox's server resumes and changes the name of its egress Secret in one patch.
    let volumes = json!([{"name": "egress", "secret": {"secretName": "new"}}]);
    let template =
        json!({"spec": {"containers": [{"name": "c", "image": "blank"}], "volumes": volumes}});
    scene
        .edit(json!({"spec": {"pause": false, "poolRef": "p", "template": template}}))
        .pass();
    scene.pass();
    let pod = decide::plan(&scene.observe(), NOW)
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
