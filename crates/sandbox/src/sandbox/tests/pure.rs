//! Pure functions, whose results the API server or the runtime would hide.

use std::sync::Arc;

use drover_api::sandbox::{INDEX_LABEL, NAME_LABEL};
use drover_runtime::{FieldValidation, testing::parse_args};

use super::*;
use crate::sandbox::{
    allocated_pods::PoolLookup,
    decide::decide,
    field_checks,
    observe::{Inputs, Observed},
    plan, render, status,
};

fn without_pods(sandbox: &Value) -> Observed {
    let pools = PoolLookup {
        pool: None,
        ledger: Arc::default(),
        marked: Vec::new(),
        find_pod: &|_| None,
        find_pool: &|_| None,
    };
    let inputs = Inputs {
        orphans: Vec::new(),
        candidate_pools: Vec::new(),
        profiles: None,
        reports: Default::default(),
        access_checks: Default::default(),
        keys: Arc::default(),
        snapshot: None,
        related: Default::default(),
        options: Arc::new(parse_args(&[REGISTRY])),
    };
    Observed::new(decode(sandbox), Vec::new(), pools, inputs)
}

#[test]
fn the_plan_for_a_huge_sandbox_is_bounded() {
    let plan = plan::plan(&decide(&without_pods(&sandbox(5000)), &[], START));
    assert!((1..1000).contains(&plan.writes().count()));
}

#[test]
fn a_new_sandbox_has_no_status_before_its_first_create() {
    assert_eq!(
        status::build(&decide(&without_pods(&sandbox(2)), &[], START)),
        None
    );
}

#[test]
fn a_pod_has_the_labels_and_the_owner_whatever_the_template_says() {
    let mut sandbox = sandbox(1);
    sandbox["spec"]["template"]["metadata"] =
        json!({"name": "x", "namespace": "y", "labels": {INDEX_LABEL: "9"}});
    let sandbox = ParsedSandbox::new(decode(&sandbox));
    let create =
        render::create_pod(&sandbox, 0, &Default::default(), FieldValidation::Strict).unwrap();
    let metadata = &create.body()["metadata"];
    assert_eq!(metadata["name"], "s-0");
    assert_eq!(metadata["namespace"], Value::Null);
    assert_eq!(
        metadata["labels"],
        json!({NAME_LABEL: "s", INDEX_LABEL: "0"})
    );
    assert_eq!(metadata["ownerReferences"][0]["uid"], "u");
    assert_eq!(metadata["ownerReferences"][0]["blockOwnerDeletion"], true);
}

#[test]
fn a_template_that_the_status_reports_as_misspelt_is_not_exempt_when_the_record_is_lost() {
    let exempt = |reason: &str, message: &str| {
        let stalled =
            json!({"type": "Stalled", "status": "True", "reason": reason, "message": message});
        let status = json!(BatchSandboxStatus {
            observed_generation: Some(3),
            ..Default::default()
        });
        let status = merged(status, json!({"conditions": [stalled]}));
        let stored = json!({"spec": {"taskTemplate": {"spec": {"proces": {}}}}, "status": status});
        let stored = annotated(
            merged(sandbox(1), stored),
            ENDPOINTS_ANNOTATION,
            json!(["ip0"]),
        );
        let record = field_checks::record(&ParsedSandbox::new(decode(&stored)));
        [
            record.exempt_pod_template_hash,
            record.exempt_task_template_hash,
        ]
        .map(|hash| !hash.is_empty())
    };
    assert_eq!(exempt("PodFailed", ""), [true, true]);
    assert_eq!(exempt("UnknownField", ""), [false, true]);
    assert_eq!(
        exempt(
            "InvalidTask",
            "spec.taskTemplate: unknown field \"spec.proces\""
        ),
        [true, false]
    );
}
