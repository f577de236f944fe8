//! Tests of how the controllers respond to 429s, and of their own limit on requests.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, Json, TestEnv, cases, collasets,
    faults::{Fault, Proxy, Request},
    fixtures::*,
    kinds::*,
    poll,
};
use futures::future::join_all;
use serde_json::{Value, json};

cases! {
    Local: [
        a_throttled_write_is_repeated_after_retry_after_with_no_get_and_no_warning,
        the_qps_limit_applies_to_writes_but_not_to_the_lease,
    ],
}

async fn a_throttled_write_is_repeated_after_retry_after_with_no_get_and_no_warning(
    env: TestEnv,
) -> Result<()> {
    let workloads = [
        (Binary::Sandbox, SANDBOX, sandbox(1), "AllReady"),
        (
            Binary::Batch,
            BATCH,
            batch(json!([{"name": "j"}])),
            "Complete",
        ),
        (
            Binary::CollaSet,
            COLLASET,
            collaset(1, collasets::idle_containers(NEW)),
            "Ready",
        ),
        (Binary::ClaimSet, CLAIM_SET, claim_set(0), "Ready"),
    ];
    let check = async |(binary, kind, object, done): (Binary, Kind, Value, &str)| {
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let result = throttle_the_first_write(&env, binary, kind, object, done).await;
        env.remove().await?;
        result.map_err(|error| error.context(binary.name()))
    };
    let results = join_all(workloads.map(check)).await;
    let errors: Vec<_> = results
        .into_iter()
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    assert!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

/// Throttles the first write for `object` three times, and then waits for the condition `done`.
async fn throttle_the_first_write(
    env: &TestEnv,
    binary: Binary,
    kind: Kind,
    object: Value,
    done: &str,
) -> Result<()> {
    // This number of seconds exceeds the controller's delay after a 429 with no `Retry-After`.
    const RETRY_AFTER: u64 = 2;
    let proxy = Proxy::start(env).await?;
    let controller = proxy.spawn(binary, &[])?.ready().await?;
    proxy.schedule(&[(
        0,
        Fault::Lasting429 {
            retry_after: RETRY_AFTER,
        },
    )]);
    env.api(kind).create("x", object).await?;
    let attempts = poll("three attempts at the write", || async {
        let mut attempts = proxy.requests();
        attempts.retain(|request| request.blocked_by.is_some());
        if let Some(first) = attempts.first().cloned() {
            attempts.retain(|request| request.is_repeat_of(&first));
        }
        Ok((attempts.len() >= 3).then_some(attempts))
    })
    .await?;
    let gets = proxy
        .requests()
        .iter()
        .filter(|request| {
            request.at > attempts[0].at && request.resource() == attempts[0].resource()
        })
        .filter(|request| request.method == "GET" && !request.is_watch())
        .count();
    proxy.end_lasting_faults();
    env.api(kind).until_is("x", done).await?;
    controller.until_idle_after_reconciles(1.0).await?;

    // A slow machine can only lengthen a delay.
    let delays: Vec<_> = attempts
        .windows(2)
        .map(|pair| pair[1].at - pair[0].at)
        .collect();
    let events = env.api(EVENT).all().await?;
    let warnings = events
        .iter()
        .filter(|event| {
            event["type"] == "Warning" && event.text("/involvedObject/kind") == kind.name
        })
        .count();
    ensure!(
        delays
            .iter()
            .all(|delay| *delay >= Duration::from_secs(RETRY_AFTER))
            && gets == 0
            && warnings == 0,
        "{} was retried after {delays:?}, with {gets} GETs and {warnings} Warning events",
        attempts[0]
    );
    Ok(())
}

async fn the_qps_limit_applies_to_writes_but_not_to_the_lease(env: TestEnv) -> Result<()> {
    const QPS: f64 = 3.0;
    const BURST: f64 = 4.0;
    const PODS: usize = 16;
    let flags = [
        &*format!("--kube-api-qps={QPS}"),
        &format!("--kube-api-burst={BURST}"),
        "--leader-elect",
        "--leader-election-retry-period=50ms",
    ];
    let proxy = Proxy::start(&env).await?;
    let _controller = proxy.spawn(Binary::Sandbox, &flags)?.ready().await?;

    // The pods are never scheduled, so they cost the node nothing.
    let mut unscheduled = sandbox(PODS);
    unscheduled["spec"]["template"]["spec"]["schedulerName"] = json!("none");
    let start = Instant::now();
    env.api(SANDBOX).create("s", unscheduled).await?;
    env.api(POD)
        .until_all("all exist", |all| all.len() == PODS)
        .await?;

    let mut requests = proxy.requests();
    requests.retain(|request| request.at > start);
    let writes: Vec<_> = requests
        .iter()
        .filter(|request| request.is_write())
        .collect();
    let end = writes.last().unwrap().at;
    let allowed = (BURST + QPS * (end - start).as_secs_f64()).ceil() as usize;
    assert!(
        writes.len() <= allowed,
        "{} writes where the limit allows {allowed}",
        writes.len()
    );

    // If the limit applied to the Lease, its renewals could not outnumber the requests that the
    // limit allows.
    let is_renewal = |request: &&Request| {
        request.resource() == "leases" && request.method != "GET" && request.at < end
    };
    let renewals = requests.iter().filter(is_renewal).count();
    assert!(
        renewals > allowed,
        "{renewals} renewals where the limit allows {allowed} requests"
    );
    Ok(())
}
