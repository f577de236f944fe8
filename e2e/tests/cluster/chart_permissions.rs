//! Runs other modules' tests against each chart's pod. Together those tests need every permission
//! that the chart grants.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use drover_e2e::{Binary, Json, TestEnv, cases, charts, manifests};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

cases! {
    LocalKubelet: [
        the_sandbox_chart_grants_what_is_used_and_no_more,
        the_batch_chart_grants_what_is_used_and_no_more,
        the_collaset_chart_grants_what_is_used_and_no_more,
        the_claimset_chart_grants_what_is_used_and_no_more,
    ],
}

async fn the_sandbox_chart_grants_what_is_used_and_no_more(env: TestEnv) -> Result<()> {
    let tests = [
        "sandbox::a_sandbox_is_deleted_at_its_updated_expiry_time",
        "pool::a_wildcard_pool_ref_chooses_a_pool_by_the_configured_filters",
        "pool::a_released_pod_is_restarted_for_the_next_sandbox_or_else_deleted",
        "pause::a_sandbox_that_needs_no_privileges_resumes_with_its_files",
        "sandbox_evaluation::a_failed_task_is_shown_and_rerun_alone",
        "sandbox_forks::a_registry_that_does_not_delete_is_reported_and_blocks_nothing",
        "sandbox_idle::a_client_keeps_one_address_across_a_shrink_a_pause_and_a_resume",
        "sandbox_workspaces::a_pool_pods_workspace_stays_with_its_sandbox_and_reaches_no_other",
        "nodes::a_sandbox_that_should_move_has_a_budget_for_its_pods",
    ];
    let values = json!({"allowExec": true, "profilesNamespace": "any", "watchNodes": true, "snapshots": {"registry": "any"}});
    check(&env, Binary::Sandbox, values, &tests).await
}

async fn the_batch_chart_grants_what_is_used_and_no_more(env: TestEnv) -> Result<()> {
    let tests = [
        "batch::a_finished_job_does_not_run_again",
        "batch::a_batch_fails_at_its_timeouts_and_is_deleted_after_its_ttl",
        "batch_array::items_from_a_config_map_reach_their_jobs_as_text",
        "batch_radix::a_job_gets_its_secret_its_payload_edited_variables_and_a_service",
        "batch_radix::a_job_waits_for_its_pvc_and_its_key_vault",
    ];
    check(
        &env,
        Binary::Batch,
        charts::optional_permissions(Binary::Batch),
        &tests,
    )
    .await
}

async fn the_collaset_chart_grants_what_is_used_and_no_more(env: TestEnv) -> Result<()> {
    let tests = [
        "collaset::a_resize_that_the_node_refuses_is_reported_and_can_be_corrected",
        "collaset_members::pvcs_and_revisions_that_nothing_uses_are_deleted",
        "collaset_decorations::the_example_adds_a_sidecar_to_one_pod_at_a_time_and_removes_it",
        "collaset_canary::an_operation_job_replaces_a_pod_of_a_set_that_has_a_budget_for_drains",
    ];
    check(&env, Binary::CollaSet, json!({"watchNodes": true}), &tests).await
}

async fn the_claimset_chart_grants_what_is_used_and_no_more(env: TestEnv) -> Result<()> {
    let tests = [
        "claimset::a_deleted_set_releases_its_pods_first",
        "claimset::invalid_objects_are_reported_and_do_not_affect_valid_ones",
        "claimset_pool::a_released_pod_drains_after_its_claim_is_gone_and_is_not_bound_again",
        "claimset_sessions::an_expired_claim_gives_up_its_service_its_budget_and_its_pod",
    ];
    check(&env, Binary::ClaimSet, json!({"watchNodes": true}), &tests).await
}

/// Runs `tests` against the chart of `binary`, and checks in the audit log that no request was
/// refused and that each permission was used. `values` must turn on all of the chart's permissions.
async fn check(env: &TestEnv, binary: Binary, values: Value, tests: &[&str]) -> Result<()> {
    let cases = crate::all_cases();
    let run = async |name: &&str| {
        let case = cases
            .iter()
            .find(|case| case.name == *name)
            .with_context(|| format!("there is no test {name}"))?;
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let env = env.with_charts().await?;
        (case.run)(env.clone())
            .await
            .with_context(|| format!("{name}{}", env.controller_logs()))?;
        env.remove().await
    };
    stream::iter(tests)
        .map(run)
        .buffer_unordered(2)
        .try_collect::<()>()
        .await?;

    let account = format!(
        "system:serviceaccount:{}:{}-",
        charts::NAMESPACE,
        binary.name()
    );
    let log = fs::read_to_string(env.cluster.audit_log().unwrap())?;
    let requests: Vec<Value> = log
        .lines()
        .filter(|line| line.contains(&account))
        .flat_map(serde_json::from_str)
        .collect();
    let permission = |request: &Value| {
        let [group, resource, subresource] = ["apiGroup", "resource", "subresource"]
            .map(|key| request["objectRef"].text(&format!("/{key}")).to_owned());
        format!(
            "{} {group}/{}",
            request.text("/verb"),
            format!("{resource}/{subresource}").trim_end_matches('/')
        )
    };
    // A request that is throttled has no decision.
    let is_refused =
        |request: &&Value| request["annotations"]["authorization.k8s.io/decision"] == "forbid";
    assert_eq!(
        requests
            .iter()
            .filter(is_refused)
            .map(permission)
            .collect::<Vec<_>>(),
        [""; 0],
        "RBAC refused these requests"
    );

    let mut used: BTreeSet<_> = requests.iter().map(permission).collect();
    // A server-side apply that creates an object is logged as a `patch`, and also needs `create`.
    let has_created = |request: &&Value| request["responseStatus"]["code"] == 201;
    used.extend(
        requests
            .iter()
            .filter(has_created)
            .map(|it| permission(it).replace("patch ", "create ")),
    );
    // The verb `get` counts as used if `list` is, because a get is sent only after a conflict and
    // reveals no more than a list. An exec is logged as a `get`, but from Kubernetes 1.35 its
    // WebSocket also needs the verb `create`.
    let is_used = |granted: &String| {
        let equivalent = granted
            .replace("get ", "list ")
            .replace("create /pods/exec", "get /pods/exec");
        used.contains(granted) || used.contains(&equivalent)
    };
    let unused: Vec<_> = granted_permissions(env, binary, values)
        .await?
        .into_iter()
        .filter(|granted| !is_used(granted))
        .collect();
    assert_eq!(
        unused, [""; 0],
        "the chart grants these permissions, but no test used them"
    );
    Ok(())
}

async fn granted_permissions(
    env: &TestEnv,
    binary: Binary,
    mut values: Value,
) -> Result<BTreeSet<String>> {
    // An admission plugin checks the permission on finalizers, so no request for it is logged.
    values["rbac"] = json!({"aggregateTo": {"view": false}, "ownerFinalizers": false});
    // The roles for `helm test` belong to another ServiceAccount.
    values["test"] = json!({"enabled": false});
    let rendered = charts::helm(
        &env.cluster,
        &["template", &format!("charts/{}", binary.name())],
        &values,
    )
    .await?;
    let mut granted = BTreeSet::new();
    for rule in manifests::parse(&rendered)?
        .iter()
        .flat_map(|object| object.list("/rules"))
    {
        for (resource, verb) in rule
            .list("/resources")
            .iter()
            .flat_map(|resource| rule.list("/verbs").iter().map(move |verb| (resource, verb)))
        {
            granted.insert(format!(
                "{} {}/{}",
                verb.text(""),
                rule.text("/apiGroups/0"),
                resource.text("")
            ));
        }
    }
    assert!(granted.contains("create events.k8s.io/events"));
    Ok(granted)
}
