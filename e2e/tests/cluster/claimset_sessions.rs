//! Tests of CNPools, and of claims that expire, have a Service or move off a drained node.
//!
//! A claim is a CNClaim, which is bound to one pod of a pool.

use std::time::{Duration, Instant};

use anyhow::Result;
use drover_cluster::{ENDPOINT_ANNOTATION, ZONED_NODES};
use drover_e2e::{
    Binary::ClaimSet, Json, TestEnv, cases, collasets::call, fixtures::*, kinds::*, manifests,
    poll, root,
};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    claimset::{NO_DELAYS, PHASE_LABEL},
    plugin::{assert_contains, run_failing, run_ok},
};

cases! {
    OwnControlPlane: [an_outage_of_the_api_server_expires_no_lease],
    OwnZones: [a_drain_moves_a_claim_whose_service_keeps_an_endpoint_and_no_drain_hangs],
    Local: [an_expired_claim_gives_up_its_service_its_budget_and_its_pod],
    LocalKubelet: [the_example_serves_a_session_at_its_address_and_reports_a_restart],
    Kubelet: [
        a_burst_of_claims_waits_for_one_pod_start_and_the_pool_returns_to_its_spares,
        only_a_client_that_renews_keeps_its_pod_across_a_restart_of_the_controller,
    ],
    Namespace: [
        the_plugin_claims_a_pod_or_says_why_it_cannot,
        a_bound_pod_outlives_its_pool_and_the_api_server_refuses_what_cannot_work,
    ],
}

const POOL_NAME: &str = "warm";
const LEASE_SECONDS: u64 = 6;

async fn add_pool(env: &TestEnv, pool: Value) -> Result<()> {
    env.api(CLAIM_POOL).create(POOL_NAME, pool).await?;
    env.api(CLAIM_POOL)
        .until_is(POOL_NAME, "Ready")
        .await
        .map(drop)
}

/// Creates a claim on the pool, and waits until it is ready.
async fn bind(env: &TestEnv, name: &str, mut claim: Value) -> Result<Value> {
    claim["poolName"] = POOL_NAME.into();
    env.api(CLAIM).create(name, spec(claim)).await?;
    env.api(CLAIM).until_is(name, "Ready").await
}

async fn until_lost(env: &TestEnv, name: &str, reason: &str) -> Result<Value> {
    let has_reason = |claim: &Value| claim.condition("Stalled")["reason"] == reason;
    env.api(CLAIM).until(name, reason, has_reason).await
}

fn moving_claim() -> Value {
    json!({"onNodeDrain": "Move", "service": {"ports": [{"port": 80}]}})
}

/// Runs `work` while a client renews the Lease of the claim `name` each second.
async fn while_renewing<T>(
    env: &TestEnv,
    name: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let renew = async {
        loop {
            let renewal = spec(json!({"renewTime": format!("{:.6}", Timestamp::now())}));
            // A renewal that fails is made up for by the next.
            let _ = env
                .api(LEASE)
                .patch(&format!("cnclaim-{name}"), renewal)
                .await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        result = work => result,
        never = renew => never,
    }
}

async fn a_burst_of_claims_waits_for_one_pod_start_and_the_pool_returns_to_its_spares(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    let mut pool = claim_pool(json!({"maxIdle": 2}));
    let probe =
        json!({"exec": {"command": ["true"]}, "initialDelaySeconds": 4, "periodSeconds": 1});
    pool["spec"]["podTemplate"]["spec"]["containers"][0]["readinessProbe"] = probe;
    add_pool(&env, pool).await?;

    let (pods, mut history) = (env.api(POD), env.api(POD).history().await?);
    let names = Vec::from_iter((0..8).map(|number| format!("u{number}")));
    try_join_all(names.iter().map(|name| bind(&env, name, json!({})))).await?;
    let count =
        |pods: &[Value], test: fn(&Value) -> bool| pods.iter().filter(|pod| test(pod)).count();
    let is_bound = |pod: &Value| pod.label(PHASE_LABEL) == "Bound";
    let states = history
        .until("8 are bound", |pods| count(pods, is_bound) == 8)
        .await?;
    // Every claim's pod was started before the first new pod was ready, so no claim waited for a second start.
    let first_start = states
        .iter()
        .find(|pods| count(pods, |pod| pod.is("Ready")) > 2);
    assert_eq!(first_start.unwrap().len(), 10);
    assert!(states.iter().all(|pods| pods.len() <= 10));

    for name in &names {
        env.api(CLAIM).delete(name).await?;
    }
    let are_spares =
        |pods: &[Value]| pods.len() == 2 && pods.iter().all(|it| it.label(PHASE_LABEL) == "Idle");
    pods.until_all("the spares are left", are_spares).await?;
    let has_spares = |pool: &Value| {
        pool.is("Ready") && ["idle", "bound"].map(|it| &pool["status"][it]) == [2, 0]
    };
    env.api(CLAIM_POOL)
        .until(POOL_NAME, "has 2 spares", has_spares)
        .await
        .map(drop)
}

async fn only_a_client_that_renews_keeps_its_pod_across_a_restart_of_the_controller(
    env: TestEnv,
) -> Result<()> {
    let mut controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&env, claim_pool(json!({"maxIdle": 2}))).await?;
    let leased = json!({"leaseDurationSeconds": LEASE_SECONDS});
    let work = async {
        let renewing = bind(&env, "renewing", leased.clone()).await?;
        let silent = while_renewing(&env, "silent", async {
            let claim = bind(&env, "silent", leased.clone()).await?;
            controller.stop().await?;
            Ok(claim)
        });
        let silent = silent.await?;
        let restart = Instant::now();
        let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
        until_lost(&env, "silent", "LeaseExpired").await?;
        assert!(restart.elapsed().as_secs() >= LEASE_SECONDS);
        env.api(POD)
            .until_gone(silent.text("/spec/podName"))
            .await?;
        assert_eq!(
            env.api(CLAIM).get("renewing").await?["status"],
            renewing["status"]
        );
        Ok(())
    };
    while_renewing(&env, "renewing", work).await
}

async fn an_outage_of_the_api_server_expires_no_lease(env: TestEnv) -> Result<()> {
    const DURATION: Duration = Duration::from_secs(2 * LEASE_SECONDS);
    manifests::install_all_crds(&env.cluster.client()).await?;
    let _controller = env.start(ClaimSet).await?;
    add_pool(&env, claim_pool(json!({"maxIdle": 2}))).await?;
    let leased = json!({"leaseDurationSeconds": DURATION.as_secs()});
    let work = async {
        bind(&env, "renewing", leased.clone()).await?;
        bind(&env, "silent", leased.clone()).await?;
        let (end, ended) = oneshot::channel();
        let outage = env.cluster.without_api_server(async {
            tokio::time::sleep(DURATION).await;
            end.send(())
        });
        // The API server answers for a while before it reports that it is ready.
        let first_answer = async {
            ended.await?;
            let answers = || async { Ok(env.api(CLAIM).get("silent").await.ok()) };
            poll("an answer", answers).await.map(|_| Instant::now())
        };
        let (outage, first_answer) = tokio::join!(outage, first_answer);
        assert!(outage?.is_ok());
        until_lost(&env, "silent", "LeaseExpired").await?;
        assert!(
            first_answer?.elapsed() >= DURATION / 2,
            "the client had no time to renew"
        );
        assert!(env.api(CLAIM).get("renewing").await?.is("Ready"));
        Ok(())
    };
    while_renewing(&env, "renewing", work).await
}

async fn a_drain_moves_a_claim_whose_service_keeps_an_endpoint_and_no_drain_hangs(
    env: TestEnv,
) -> Result<()> {
    let flags = [
        "--watch-nodes",
        "--migration-delay=2s",
        "--drain-min-delay=2s",
    ];
    let _controller = env.start_with(ClaimSet, &flags).await?;
    let [first, second, third] = ZONED_NODES;
    env.kubectl(&["cordon", second, third]).await?;
    let mut pool = claim_pool(json!({"maxIdle": 1}));
    pool["spec"]["podTemplate"]["metadata"] = json!({"annotations": {ENDPOINT_ANNOTATION: ""}});
    add_pool(&env, pool).await?;
    let old = bind(&env, "a", moving_claim()).await?;
    env.kubectl(&["uncordon", second]).await?;

    let ready_pods = |slices: &[Value]| {
        let endpoints = slices.iter().flat_map(|slice| slice.list("/endpoints"));
        let ready = endpoints.filter(|it| it["conditions"]["ready"] == true);
        Vec::from_iter(ready.map(|it| it.text("/targetRef/name").to_owned()))
    };
    let mut slices = env
        .api(ENDPOINT_SLICE)
        .history_of("kubernetes.io/service-name=a")
        .await?;
    let has_old = |slices: &[Value]| ready_pods(slices) == [old.text("/spec/podName")];
    let start = slices.until("the pod is ready", has_old).await?.len();
    env.kubectl(&["drain", first, "--timeout=2m"]).await?;
    let moved = env.api(CLAIM).until_is("a", "Ready").await?;
    assert_eq!(moved.text("/spec/nodeName"), second);
    assert_eq!(moved.text("/status/address"), old.text("/status/address"));
    let has_new = |slices: &[Value]| ready_pods(slices) == [moved.text("/spec/podName")];
    let states = slices.until("only the new pod is ready", has_new).await?;
    assert!(states[start..].iter().all(|it| !ready_pods(it).is_empty()));

    // Now no node is left to move to.
    let timeout = spec(json!({"nodeDrainTimeoutSeconds": 2}));
    env.api(CLAIM).patch("a", timeout).await?;
    env.kubectl(&["drain", second, "--timeout=2m"]).await?;
    until_lost(&env, "a", "PodGone").await.map(drop)
}

async fn an_expired_claim_gives_up_its_service_its_budget_and_its_pod(env: TestEnv) -> Result<()> {
    let _controller = env
        .start_with(ClaimSet, &[NO_DELAYS, &["--watch-nodes"]].concat())
        .await?;
    // A pod that is not the pool's has the name of its first one, so the pool has to choose other names.
    let pool = env
        .api(CLAIM_POOL)
        .create(POOL_NAME, claim_pool(json!({"maxIdle": 0})))
        .await?;
    let taken = drover_runtime::names::suffix([pool.uid(), "", "0"]);
    env.api(POD)
        .create(&format!("{POOL_NAME}-{taken}"), idle_pod())
        .await?;
    let mut claim = moving_claim();
    claim["leaseDurationSeconds"] = 600.into();
    let claim = bind(&env, "a", claim).await?;
    assert_eq!(
        claim.text("/status/address"),
        format!("a.{}.svc", env.namespace)
    );
    env.api(LEASE).get(claim.text("/status/leaseName")).await?;
    let protects = |it: &Value| {
        ["currentHealthy", "disruptionsAllowed"].map(|count| &it["status"][count]) == [1, 0]
    };
    env.api(DISRUPTION_BUDGET)
        .until_any("it protects the pod", protects)
        .await?;

    let now = format!("{:.0}", Timestamp::now());
    env.api(CLAIM)
        .patch("a", spec(json!({"expireTime": now})))
        .await?;
    until_lost(&env, "a", "Expired").await?;
    env.api(POD).until_gone(claim.text("/spec/podName")).await?;
    for kind in [SERVICE, DISRUPTION_BUDGET] {
        env.api(kind)
            .until_all("there are none", <[_]>::is_empty)
            .await?;
    }
    env.api(CLAIM)
        .patch("a", spec(json!({"ttlSecondsAfterLost": 0})))
        .await?;
    env.api(CLAIM).until_gone("a").await
}

async fn the_example_serves_a_session_at_its_address_and_reports_a_restart(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    env.apply(manifests::read(
        &root().join("examples/claimset-sessions.yaml"),
    )?)
    .await?;
    let claim = env.api(CLAIM).until_is("alice", "Ready").await?;
    let pod = claim.text("/spec/podName");
    let url = format!(
        "http://{}",
        env.api(SERVICE).get("alice").await?.text("/spec/clusterIP")
    );
    assert_eq!(poll("an answer", || call(&env, &url)).await?.trim(), pod);

    // The command may be killed with its container.
    let _ = env.exec(pod, "server", "kill 1").await;
    let restarted = env.api(CLAIM).until_is("alice", "Restarted").await?;
    assert_eq!(restarted["status"]["restarts"], 1);
    assert_contains(
        restarted.condition("Restarted").text("/message"),
        "container server",
    );
    Ok(())
}

async fn the_plugin_claims_a_pod_or_says_why_it_cannot(env: TestEnv) -> Result<()> {
    let _controller = env.start(ClaimSet).await?;
    add_pool(&env, claim_pool(json!({"maxIdle": 0, "maxPods": 2}))).await?;
    let address = run_ok(&env, "claim warm alice --port 80 --expire-after 1h").await?;
    assert_eq!(address, format!("alice.{}.svc\n", env.namespace));
    let ip = run_ok(&env, "claim warm").await?;
    let claims = env.api(CLAIM).all().await?;
    assert_eq!(ip.trim(), claims[1].text("/status/podIP"));

    let mut unlabelled = idle_pod();
    unlabelled["metadata"] = json!({"labels": {"pool.matrixorigin.io/pool-name": "plain"}});
    env.api(POD).create("p", unlabelled).await?;
    let causes = [
        ("warm", "has reached its maxPods"),
        ("typo", "there is no CNPool typo"),
        ("plain", "pod p of pool plain lacks the label"),
    ];
    let refusals = causes.map(async |(pool, cause)| {
        assert_contains(
            &run_failing(&env, &format!("claim {pool} --timeout 5s")).await?,
            cause,
        );
        anyhow::Ok(())
    });
    try_join_all(refusals).await?;
    env.api(CLAIM)
        .until_all("only the bound ones are left", |all| all.len() == 2)
        .await
        .map(drop)
}

async fn a_bound_pod_outlives_its_pool_and_the_api_server_refuses_what_cannot_work(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(ClaimSet, NO_DELAYS).await?;
    add_pool(&env, claim_pool(json!({"maxIdle": 1}))).await?;
    let claim = bind(&env, "a", json!({})).await?;
    env.api(CLAIM_POOL).delete(POOL_NAME).await?;
    let is_left = |pods: &[Value]| {
        names(pods) == [claim.text("/spec/podName")]
            && pods[0].list("/metadata/ownerReferences").len() == 1
    };
    let pods = env
        .api(POD)
        .until_all("only the bound pod is left", is_left)
        .await?;
    assert!(!pods[0].is_terminating());
    env.api(CLAIM).delete("a").await?;
    env.api(POD)
        .until_all("there are none", <[_]>::is_empty)
        .await?;

    let mut set = claim_set(1);
    set["spec"]["template"]["spec"]["leaseDurationSeconds"] = 5.into();
    for (kind, object, message) in [
        (CLAIM, spec(json!({"ownerName": "a"})), "needs a poolName"),
        (CLAIM_SET, set, "cannot be used in a set"),
    ] {
        let error = env.api(kind).dry_run_create("x", object).await.unwrap_err();
        assert_contains(&format!("{error:#}"), message);
    }
    Ok(())
}
