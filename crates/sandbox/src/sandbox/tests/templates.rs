//! Which templates are checked for unknown fields.

use super::{own_pods::sandbox, *};
use crate::sandbox::field_checks;

#[test]
fn an_edited_template_is_dry_run_once_even_if_the_sandbox_never_had_replicas() {
    let mut fixture = Fixture {
        sandbox: sandbox(0),
        ..Fixture::default()
    };
    let plan = plan_at(&fixture.observe(), NOW);
    assert_eq!(described(&plan), ["update BatchSandbox s"]);
    fixture.edit(plan.writes().next().unwrap().body().clone());
    assert_eq!(plan_at(&fixture.observe(), NOW).writes().count(), 0);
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
