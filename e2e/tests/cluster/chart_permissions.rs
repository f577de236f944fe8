//! Runs other modules' tests against each chart's pod. Together those tests need every permission
//! that the chart grants.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use drover_e2e::{Binary, Json, Lab, cases, charts, manifests};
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

async fn the_sandbox_chart_grants_what_is_used_and_no_more(lab: Lab) -> Result<()> {
    let tests = [
        "sandbox::expires_at_a_time_that_can_be_moved",
        "pool::assigns_the_pool_that_fits_by_the_profile",
        "pool::restarts_a_pod_for_each_tenant_or_deletes_it",
        "pause::pool_pods_come_back_with_exactly_their_files",
    ];
    let values =
        json!({"allowExec": true, "profilesNamespace": "any", "snapshots": {"registry": "any"}});
    check(&lab, Binary::Sandbox, values, &tests).await
}

async fn the_batch_chart_grants_what_is_used_and_no_more(lab: Lab) -> Result<()> {
    let tests = [
        "batch::a_finished_job_does_not_run_again",
        "batch::gives_up_at_its_time_limits_and_is_then_deleted",
        "batch_radix::a_job_gets_its_secret_payload_edits_and_service",
        "batch_radix::a_job_waits_for_its_pvc_and_its_key_vault",
    ];
    check(&lab, Binary::Batch, charts::switches(Binary::Batch), &tests).await
}

async fn the_collaset_chart_grants_what_is_used_and_no_more(lab: Lab) -> Result<()> {
    let tests = [
        "collaset::a_resize_that_the_node_refuses_says_why_and_is_rolled_back",
        "collaset_members::pvcs_and_revisions_that_nothing_uses_are_deleted",
        "collaset_decorations::the_example_adds_a_sidecar_one_pod_at_a_time_and_takes_it_away",
    ];
    check(&lab, Binary::CollaSet, json!({}), &tests).await
}

async fn the_claimset_chart_grants_what_is_used_and_no_more(lab: Lab) -> Result<()> {
    let tests = [
        "claimset::releases_its_pods_before_it_goes",
        "claimset::reports_bad_objects_and_serves_their_neighbour",
        "claimset_pool::a_released_pod_outlives_its_claim_for_its_drain_and_serves_no_other",
    ];
    check(&lab, Binary::ClaimSet, json!({}), &tests).await
}

/// `values` render all of the chart's permissions.
async fn check(lab: &Lab, binary: Binary, values: Value, tests: &[&str]) -> Result<()> {
    let cases = crate::all_cases();
    let run = async |name: &&str| {
        let case = cases
            .iter()
            .find(|case| case.name == *name)
            .with_context(|| format!("there is no test {name}"))?;
        let lab = Lab {
            uses_charts: true,
            ..Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?
        };
        (case.run)(lab.clone())
            .await
            .with_context(|| format!("{name}{}", lab.controller_logs()))?;
        lab.remove().await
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
    let log = fs::read_to_string(lab.cluster.audit_log().unwrap())?;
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
    let is_refused =
        |request: &&Value| request["annotations"]["authorization.k8s.io/decision"] != "allow";
    assert_eq!(
        requests
            .iter()
            .filter(is_refused)
            .map(permission)
            .collect::<Vec<_>>(),
        [""; 0],
        "refused"
    );

    let used: BTreeSet<_> = requests.iter().map(permission).collect();
    // A get is sent only after a conflict, and reveals no more than a list. From Kubernetes 1.35, a
    // WebSocket also needs the verb create.
    let is_used = |granted: &String| {
        let equivalent = granted
            .replace("get ", "list ")
            .replace("create /pods/exec", "get /pods/exec");
        used.contains(granted) || used.contains(&equivalent)
    };
    let unused: Vec<_> = granted(lab, binary, values)
        .await?
        .into_iter()
        .filter(|granted| !is_used(granted))
        .collect();
    assert_eq!(unused, [""; 0], "never used");
    Ok(())
}

async fn granted(lab: &Lab, binary: Binary, mut values: Value) -> Result<BTreeSet<String>> {
    values["rbac"] = json!({"aggregateTo": {"view": false}});
    let rendered = charts::helm(
        &lab.cluster,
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
