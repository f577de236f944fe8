//! Tests of the patches for `pause`, `resume`, `stop` and `restart`. The kinds and their fields are
//! described in the parent module.

use super::*;
use crate::object::Fields;

/// Applies the verb's patches as the API server would, and returns the resulting spec. Returns null
/// if no patch is needed.
fn spec_after(verb: &Verb, object: &Object) -> Value {
    let mut object = object.clone();
    loop {
        match verb.edit(&object).unwrap() {
            Edit::Unchanged(_) => return Value::Null,
            Edit::ClearRequest(patch) => json_patch::patch(&mut object.json, &patch).unwrap(),
            Edit::Request(patch, _) => {
                json_patch::patch(&mut object.json, &patch).unwrap();
                return object.at("/spec").clone();
            }
        }
    }
}

fn sandbox(pause: Option<bool>, phase: &str, condition: &str) -> Object {
    let status = json!({"observedGeneration": 2, "phase": phase, "conditions": [{"type": condition, "status": "True"}]});
    Object::fake(
        Kind::BatchSandbox,
        "s",
        json!({"spec": {"replicas": 1, "pause": pause}, "status": status}),
    )
}

fn batch() -> Object {
    let jobs = json!([
        {"name": "good"}, {"name": "bad"}, {"name": "halted", "stop": true}, {"name": "busy"},
        {"name": "again", "restart": "1"}, {"name": "new"},
    ]);
    let phases = [
        ("again", "Failed"),
        ("busy", "Running"),
        ("halted", "Stopped"),
        ("bad", "Failed"),
        ("good", "Succeeded"),
    ];
    let entries = phases.map(|(name, phase)| json!({"name": name, "phase": phase}));
    Object::fake(
        Kind::RadixBatch,
        "b",
        json!({"spec": {"jobs": jobs}, "status": {"jobStatuses": entries}}),
    )
}

fn restart(jobs: &[&str]) -> Verb {
    Verb::Restart {
        jobs: names(jobs),
        phases: Vec::new(),
        run_id: "now".into(),
    }
}

fn restart_failed(jobs: &[&str]) -> Verb {
    Verb::Restart {
        jobs: names(jobs),
        phases: vec![FinalPhase::Failed],
        run_id: "now".into(),
    }
}

fn names(jobs: &[&str]) -> Vec<String> {
    jobs.iter().map(|job| job.to_string()).collect()
}

/// Returns the names of the jobs whose `field` has this value.
fn jobs_with(spec: &Value, field: &str, value: Value) -> Vec<String> {
    spec.list("/jobs")
        .iter()
        .filter(|job| job[field] == value)
        .map(|job| job.text("/name").into())
        .collect()
}

#[test]
fn a_sandbox_is_patched_only_for_a_new_or_failed_request() {
    for (verb, requested, phase, condition, expected) in [
        (Verb::Pause, None, "Succeed", "Ready", json!(true)),
        (
            Verb::Pause,
            Some(false),
            "Resuming",
            "Progressing",
            json!(true),
        ),
        (Verb::Pause, Some(true), "Paused", "Paused", Value::Null),
        (
            Verb::Pause,
            Some(true),
            "Succeed",
            "PauseFailed",
            json!(true),
        ),
        (Verb::Resume, Some(true), "Paused", "Paused", json!(false)),
        (Verb::Resume, None, "Paused", "Paused", json!(false)),
        (Verb::Resume, None, "Succeed", "Ready", Value::Null),
        (
            Verb::Resume,
            Some(false),
            "Succeed",
            "PauseFailed",
            Value::Null,
        ),
        (
            Verb::Resume,
            Some(false),
            "Failed",
            "ResumeFailed",
            json!(false),
        ),
    ] {
        let spec = spec_after(&verb, &sandbox(requested, phase, condition));
        assert_eq!(
            spec["pause"],
            expected,
            "{} with {requested:?} in {phase}, {condition}",
            verb.name()
        );
    }
}

#[test]
fn a_failed_pause_is_cleared_unless_the_spec_has_changed_since() {
    let mut failed = sandbox(Some(true), "Succeed", "PauseFailed");
    assert!(matches!(
        Verb::Pause.edit(&failed),
        Ok(Edit::ClearRequest(_))
    ));
    failed.json["metadata"]["generation"] = 3.into();
    assert!(matches!(Verb::Pause.edit(&failed), Ok(Edit::Unchanged(_))));
}

#[test]
fn an_impossible_edit_is_an_error() {
    let mut object = sandbox(None, "Succeed", "Ready");
    object.json["spec"]["replicas"] = 3.into();
    assert_eq!(
        Verb::Pause.edit(&object).unwrap_err(),
        EditError::Replicas(3)
    );
    object.json["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    assert_eq!(
        Verb::Resume.edit(&object).unwrap_err(),
        EditError::Terminating
    );
    assert_eq!(
        restart(&["bad", "nope"]).edit(&batch()).unwrap_err(),
        EditError::NoSuchJob("nope".into())
    );
}

#[test]
fn a_stop_skips_finished_jobs_but_not_one_that_is_about_to_restart() {
    let spec = spec_after(&Verb::Stop { jobs: Vec::new() }, &batch());
    assert_eq!(
        jobs_with(&spec, "stop", json!(true)),
        ["halted", "busy", "again", "new"]
    );
    assert_eq!(
        spec_after(
            &Verb::Stop {
                jobs: vec!["good".into(), "halted".into()]
            },
            &batch()
        ),
        Value::Null
    );
}

#[test]
fn a_restart_patches_the_selected_jobs_and_removes_their_stop() {
    let restarted = |verb| jobs_with(&spec_after(&verb, &batch()), "restart", json!("now"));
    assert_eq!(restarted(restart_failed(&[])), ["bad"]);
    assert_eq!(
        restarted(restart(&["b-busy", "good", "good"])),
        ["good", "busy"]
    );
    assert!(restarted(restart_failed(&["good"])).is_empty());
    let all = spec_after(&restart(&[]), &batch());
    assert_eq!(
        (
            jobs_with(&all, "restart", json!("now")).len(),
            jobs_with(&all, "stop", json!(true)).len()
        ),
        (6, 0)
    );
}

#[test]
fn a_patch_survives_a_new_status_but_not_a_new_spec_or_object() {
    let Ok(Edit::Request(patch, _)) = restart_failed(&[]).edit(&batch()) else {
        panic!("no patch")
    };
    for (field, value, applies) in [
        ("resourceVersion", json!("9"), true),
        ("generation", json!(3), false),
        ("uid", json!("x"), false),
    ] {
        let mut changed = batch().json;
        changed["metadata"][field] = value;
        assert_eq!(
            json_patch::patch(&mut changed, &patch).is_ok(),
            applies,
            "{field}"
        );
    }
}

fn restart_stopped() -> Verb {
    Verb::Restart {
        jobs: Vec::new(),
        phases: vec![FinalPhase::Stopped],
        run_id: "now".into(),
    }
}

#[test]
fn a_batch_is_paused_and_its_stopped_jobs_are_restarted() {
    assert_eq!(spec_after(&Verb::Pause, &batch())["suspend"], true);
    let spec = spec_after(&restart_stopped(), &batch());
    assert_eq!(jobs_with(&spec, "restart", json!("now")), ["halted"]);
}

#[test]
fn an_array_gets_requests_with_new_ids_and_loses_the_applied_ones() {
    let array = |requests: Value| {
        let status = json!({"array": {"items": 30, "next": 30, "failed": "7", "lastRequest": 4}});
        Object::fake(
            Kind::RadixBatch,
            "b",
            json!({"spec": {"array": {"count": 30, "requests": requests}}, "status": status}),
        )
    };
    let requests =
        |verb: Verb, earlier| spec_after(&verb, &array(earlier))["array"]["requests"].clone();
    assert_eq!(
        requests(restart_failed(&[]), json!([{"id": 4, "action": "Stop"}])),
        json!([{"id": 5, "action": "Rerun", "phases": ["Failed"]}])
    );
    assert_eq!(
        requests(
            restart(&["17-20", "b-3"]),
            json!([{"id": 9, "action": "Stop"}])
        ),
        json!([
            {"id": 9, "action": "Stop"},
            {"id": 10, "action": "Stop", "indexes": "3,17-20"},
            {"id": 11, "action": "Rerun", "indexes": "3,17-20"},
        ])
    );
    assert_eq!(requests(restart_stopped(), json!([])), Value::Null);
    assert_eq!(requests(restart_failed(&["8"]), json!([])), Value::Null);
    for wrong in ["30", "x", "", "5-3"] {
        assert_eq!(
            restart(&[wrong]).edit(&array(json!([]))).unwrap_err(),
            EditError::NoSuchJob(wrong.into())
        );
    }
}
