//! Tests of templates that the API server refuses.

use std::sync::Arc;

use drover_runtime::{Controller, FieldValidation, Write};

use super::*;
use crate::batch::{
    Batches,
    observe::{Observed, RelatedObjects},
};

fn three_jobs() -> World {
    World::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}])).set("maxParallel", json!(2))
}

#[test]
fn an_unknown_field_holds_every_job_and_is_tried_with_one_until_the_spec_changes() {
    let answer = "strict decoding error: unknown field \"comand\"";
    let world = three_jobs()
        .refusing(Verb::Create, "Job", 400, answer)
        .settle();
    let status = world.status();
    let states: Vec<_> = status.job_statuses.iter().map(state).collect();
    assert_eq!(states, [(JobPhase::Waiting, "UnknownField"); 3]);
    assert!(world.is_stalled());
    let mut retried = world.wait(60).settle();
    assert_eq!(retried.requested("POST jobs"), ["b-x"]);

    retried.cluster.admit_all();
    let edited = retried
        .set("template/spec/containers/0/command", json!(["run"]))
        .settle_without_status();
    assert_eq!(edited.created_jobs(), ["b-x", "b-y"]);
    let entries = edited.settle().status().job_statuses;
    assert!(entries.iter().all(|entry| entry.reason != "UnknownField"));
}

#[test]
fn an_invalid_value_fails_only_a_job_that_sets_it() {
    let answer = "spec.template.spec.containers[0].resources.limits[cpu]: Invalid value";
    let own = three_jobs().set("jobs/0/resources", json!({"limits": {"cpu": "-1"}}));
    for (world, phase, is_stalled) in [
        (own, JobPhase::Failed, false),
        (three_jobs(), JobPhase::Waiting, true),
    ] {
        let world = world.refusing_name("b-x", 422, answer).settle();
        assert_eq!(
            (world.entry().phase, world.is_stalled()),
            (phase, is_stalled)
        );
    }
}

#[test]
fn a_job_is_blamed_only_for_its_own_name_variables_and_container() {
    let world = || {
        three_jobs()
            .set("jobs/0/variables", json!({"A=B": "1"}))
            .set("jobs/0/image", json!("i"))
    };
    let cases = [
        (r#"metadata.name: Invalid value: "b-x""#, JobPhase::Failed),
        (
            r#"spec.containers[0].env[12].name: Invalid value: "A=B": no"#,
            JobPhase::Failed,
        ),
        (
            r#"spec.containers[0].env[0].name: Invalid value: "C=D": no"#,
            JobPhase::Waiting,
        ),
        (
            r#"env[0].valueFrom.fieldRef.fieldPath: Invalid value: "metadata.namespce""#,
            JobPhase::Waiting,
        ),
        (
            "spec.containers[1].image: Required value",
            JobPhase::Waiting,
        ),
    ];
    for (answer, phase) in cases {
        let refused = world().refusing_name("b-x", 422, answer).settle();
        assert_eq!(refused.entry().phase, phase, "{answer}");
    }
}

/// The field validation of the create that is planned for `batch` once its children are gone. This
/// asks the plan, because the in-memory API server does not record the parameters of a request.
fn planned_validation(batch: Value) -> FieldValidation {
    let related = RelatedObjects::default();
    let batch = Arc::new(serde_json::from_value(batch).unwrap());
    let observed = Observed::new(batch, related, Arc::new(world::options(&[])));
    let plan = Batches::plan(&observed, &Batches::decide(&observed, &[], START));
    let create: &Write = plan.writes().next().unwrap();
    let mut all = [FieldValidation::Strict, FieldValidation::Warn].into_iter();
    all.find(|validation| create.clone().with_field_validation(*validation) == *create)
        .unwrap()
}

#[test]
fn a_replacement_tolerates_unknown_fields_until_the_template_is_edited() {
    let new = || one_job().set("jobs/0/safeToRestart", json!(true));
    let lost = || evicted(new().settle(), 0).settle().remove_all("Job");
    assert_eq!(planned_validation(lost().batch()), FieldValidation::Warn);

    // With no slot, the status is stored and no Job is created.
    let queued = |world: World| {
        world
            .set("maxParallel", json!(0))
            .settle()
            .set("maxParallel", Value::Null)
    };
    let restarted = queued(lost().set("jobs/0/restart", json!("1")));
    let edited = || lost().set("template/spec/containers/0/comand", json!([]));
    let reverted = queued(edited()).set("template", new().batch()["spec"]["template"].take());
    for world in [queued(new()), restarted, edited(), reverted] {
        assert_eq!(planned_validation(world.batch()), FieldValidation::Strict);
    }

    let answer = "strict decoding error: unknown field \"comand\"";
    let stalled = new()
        .settle()
        .refusing_name("b-v", 400, answer)
        .refusing_name("b-w", 400, answer)
        .set("jobs", json!([{"name": "v"}, {"name": "w"}, {"name": "x"}]))
        .settle()
        .remove_all("Job")
        .wait(60)
        .settle();
    assert!(stalled.is_stalled());
    assert_eq!(stalled.requested("POST jobs"), ["b-v", "b-x"]);
}

#[test]
fn the_rules_on_a_jobs_fields_exempt_stored_values_without_ratcheting() {
    let crd = json!(drover_api::batch::crds()[0]);
    let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    let fields = &spec["properties"]["jobs"]["items"]["properties"];
    for field in [
        &fields["name"],
        &fields["restart"],
        &fields["payloadSecretRef"]["properties"]["name"],
    ] {
        let rule = &field["x-kubernetes-validations"][0];
        assert!(
            rule["optionalOldSelf"] == true && rule["rule"].to_string().contains("oldSelf.value()"),
            "{rule}"
        );
    }
}
