//! Tests of the NetworkPolicies of sandboxes and pools. The test clusters store policies, but do not enforce them.

use std::collections::BTreeSet;

use anyhow::Result;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, audit, cases, fixtures::*, kinds::*, sandboxes::*,
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_pools_policy_exists_before_its_first_pod_and_until_its_last,
        a_policy_opens_nothing_that_the_namespace_closes_unless_asked_to,
    ],
    Local: [a_plain_sandbox_gets_no_policy_service_or_other_new_object],
}

fn version(object: &Value) -> u64 {
    object.text("/metadata/resourceVersion").parse().unwrap()
}

fn allows_internet(policy: &Value) -> bool {
    policy.at("/spec/egress").to_string().contains("0.0.0.0/0")
}

async fn a_pools_policy_exists_before_its_first_pod_and_until_its_last(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut pods = env.api(POD).history().await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(1, 1, "Delete"), json!({"network": {}})),
        )
        .await?;
    let pod = pods
        .until("there is one", |all| !all.is_empty())
        .await?
        .last()
        .unwrap()[0]
        .clone();
    let policy = env.api(NETWORK_POLICY).get("drover-pool-p").await?;
    assert!(
        version(&policy) < version(&pod) && allows_internet(&policy),
        "{policy}"
    );
    assert!(
        policy
            .at("/spec/egress")
            .to_string()
            .contains("169.254.0.0/16"),
        "{policy}"
    );
    let selector = policy
        .at("/spec/podSelector/matchLabels")
        .as_object()
        .unwrap();
    assert!(!selector.is_empty() && selector.iter().all(|(key, value)| value == pod.label(key)));

    let finalizers = |list: Value| json!({"metadata": {"finalizers": list}});
    env.api(POD)
        .patch(pod.name(), finalizers(json!(["example.com/keep"])))
        .await?;
    env.api(POOL).delete(POOL_NAME).await?;
    env.api(POD)
        .until(pod.name(), "is terminating", Json::is_terminating)
        .await?;
    assert_eq!(
        env.api(NETWORK_POLICY).get(policy.name()).await?.uid(),
        policy.uid()
    );
    env.api(POD)
        .patch(pod.name(), finalizers(Value::Null))
        .await?;
    env.api(NETWORK_POLICY).until_gone(policy.name()).await
}

async fn a_policy_opens_nothing_that_the_namespace_closes_unless_asked_to(
    env: TestEnv,
) -> Result<()> {
    const NAME: &str = "drover-sandbox-s";
    let _controller = env.start(Sandbox).await?;
    let (sandboxes, policies) = (env.api(SANDBOX), env.api(NETWORK_POLICY));
    sandboxes
        .create(
            "s",
            with_spec(sandbox(1), json!({"network": {"egress": "Internet"}})),
        )
        .await?;
    policies
        .until(NAME, "allows the Internet", allows_internet)
        .await?;

    policies
        .create(
            "deny",
            spec(json!({"podSelector": {}, "policyTypes": ["Egress"]})),
        )
        .await?;
    policies
        .until(NAME, "allows nothing", |it| {
            it.list("/spec/egress").is_empty()
        })
        .await?;
    let withheld = sandboxes.until_is("s", "OtherNetworkPolicies").await?;
    assert_eq!(
        withheld.condition("OtherNetworkPolicies")["reason"],
        "InternetNotOpened"
    );
    sandboxes
        .patch("s", spec(json!({"network": {"extendOtherPolicies": true}})))
        .await?;
    policies
        .until(NAME, "allows the Internet", allows_internet)
        .await?;

    // A rule without a destination would allow every one.
    let by_port = json!({"egress": "None", "allowEgress": [{"ports": [{"port": 443}]}]});
    sandboxes
        .patch("s", spec(json!({"network": by_port})))
        .await?;
    let invalid = sandboxes.until_is("s", "Stalled").await?;
    assert!(
        invalid
            .condition("Stalled")
            .text("/message")
            .contains("allowEgress[0]"),
        "{invalid}"
    );
    sandboxes.patch("s", spec(json!({"network": null}))).await?;
    policies.until_gone(NAME).await
}

async fn a_plain_sandbox_gets_no_policy_service_or_other_new_object(env: TestEnv) -> Result<()> {
    let controller = env.start(Sandbox).await?;
    let at_start = audit::requests(&env.cluster, Sandbox, &env.namespace)?.len();
    env.api(SANDBOX).create("s", sandbox(2)).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let requests = audit::requests(&env.cluster, Sandbox, &env.namespace)?.split_off(at_start);
    let kinds = requests
        .iter()
        .filter(|(_, it)| !it.starts_with("watch"))
        .filter_map(|(_, it)| it.split([' ', '/']).nth(1));
    assert!(
        BTreeSet::from_iter(kinds).is_subset(&["batchsandboxes", "events", "pods"].into()),
        "{requests:?}"
    );
    assert_eq!(
        requests
            .iter()
            .filter(|(_, it)| it.contains(" pods") && !it.starts_with("watch"))
            .count(),
        2,
        "{requests:?}"
    );
    Ok(())
}
