//! Tests of templates that the API server refuses.

use super::*;

fn three_jobs() -> Scenario {
    Scenario::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]))
        .set("maxParallel", json!(2))
}

#[test]
fn an_unknown_field_holds_every_job_and_is_tried_with_one_until_the_spec_changes() {
    let mut scenario = three_jobs();
    let failure = Failure::of_unknown_fields(
        scenario.plan().writes().next().unwrap(),
        "unknown field \"comand\"",
    );
    let status = scenario.status_after(&[failure]).unwrap();
    assert!(
        status
            .job_statuses
            .iter()
            .all(|it| it.phase == JobPhase::Waiting && it.reason == "UnknownField")
    );
    assert!(drover_core::conditions::is_true(
        &status.conditions,
        "Stalled"
    ));
    scenario.batch["status"] = json!(status);
    assert_eq!(scenario.writes(), ["create Job b-x"]);

    scenario.batch["metadata"]["generation"] = json!(2);
    assert_eq!(scenario.writes(), ["create Job b-x", "create Job b-y"]);
    assert!(
        scenario
            .status()
            .job_statuses
            .iter()
            .all(|entry| entry.reason != "UnknownField")
    );
}

#[test]
fn an_invalid_value_fails_only_a_job_that_sets_it() {
    let answer = "spec.template.spec.containers[0].resources.limits[cpu]: Invalid value";
    let own = three_jobs().set("jobs/0/resources", json!({"limits": {"cpu": "-1"}}));
    for (scenario, phase, is_stalled) in [
        (own, JobPhase::Failed, false),
        (three_jobs(), JobPhase::Waiting, true),
    ] {
        let failure = Failure::new(
            scenario.plan().writes().next().unwrap(),
            answer,
            FailureReason::Invalid,
        );
        let status = scenario.status_after(&[failure]).unwrap();
        assert_eq!(status.job_statuses[0].phase, phase);
        assert_eq!(
            drover_core::conditions::is_true(&status.conditions, "Stalled"),
            is_stalled
        );
    }
}

#[test]
fn a_missing_permission_fails_no_job() {
    let scenario = three_jobs();
    let failure = Failure::new(
        scenario.plan().writes().next().unwrap(),
        "no",
        FailureReason::Unauthorized,
    );
    assert_eq!(
        scenario.status_after(&[failure]).unwrap().job_statuses[0].phase,
        JobPhase::Waiting
    );
}

#[test]
fn a_job_is_blamed_only_for_its_own_name_variables_and_container() {
    let scenario = three_jobs()
        .set("jobs/0/variables", json!({"A=B": "1"}))
        .set("jobs/0/image", json!("i"));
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
        let failure = Failure::new(
            scenario.plan().writes().next().unwrap(),
            answer,
            FailureReason::Invalid,
        );
        assert_eq!(
            scenario.status_after(&[failure]).unwrap().job_statuses[0].phase,
            phase,
            "{answer}"
        );
    }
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
