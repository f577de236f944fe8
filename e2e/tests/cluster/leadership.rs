//! Tests of leader election between two replicas.

use std::time::Duration;

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Process, TestEnv, cases,
    faults::{Driver, Fault, Proxy, Request, subjects},
    fixtures::*,
    kinds::*,
    poll,
};
use futures::future::try_join_all;
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::Value;

cases! {
    Local: [
        a_standby_touches_only_the_lease_and_takes_over_at_once_after_sigterm,
        a_standby_takes_over_when_a_killed_leaders_lease_expires,
        a_leader_without_a_connection_exits_by_its_renew_deadline,
    ],
    OwnControlPlane: [a_suspended_leader_sends_nothing_more_and_its_late_write_is_refused],
}

const SANDBOX_LEASE: &str = "2fa1c467.opensandbox.io";
const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);

/// A controller behind a proxy of its own.
struct Replica {
    proxy: Proxy,
    process: Process,
}

/// Starts a leader and a standby.
async fn start_leader_and_standby(
    env: &TestEnv,
    binary: Binary,
    args: &[&str],
) -> Result<(Replica, Replica)> {
    let start = async |role: &str| {
        let proxy = Proxy::start(env).await?;
        let process = proxy.spawn(binary, &[&["--leader-elect"], args].concat())?;
        process
            .until_logged(role, |line| line["message"] == role)
            .await?;
        anyhow::Ok(Replica {
            proxy,
            process: process.ready().await?,
        })
    };
    Ok((start("started").await?, start("standing by").await?))
}

async fn assert_a_sandbox_is_reconciled(env: &TestEnv) -> Result<()> {
    env.api(SANDBOX).create("s", sandbox(0)).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn a_standby_touches_only_the_lease_and_takes_over_at_once_after_sigterm(
    env: TestEnv,
) -> Result<()> {
    // The Lease lasts far longer than the test may take, so the standby can get it only if the
    // leader releases it.
    let (mut leader, standby) = start_leader_and_standby(
        &env,
        Binary::Sandbox,
        &["--leader-election-lease-duration=1h"],
    )
    .await?;
    assert_a_sandbox_is_reconciled(&env).await?;
    env.api(SANDBOX).delete("s").await?;
    assert_eq!(
        [
            leader.process.metric("leader_election").await?,
            standby.process.metric("leader_election").await?
        ],
        [1.0, 0.0]
    );
    let reads_the_lease = |request: &Request| {
        request.method == "GET" && (request.resource() == "leases" || request.uri == "/version")
    };
    assert!(
        standby.proxy.requests().iter().all(reads_the_lease),
        "{:?}",
        standby.proxy.requests()
    );

    assert!(leader.process.stop().await?.success());
    assert_a_sandbox_is_reconciled(&env).await?;
    assert_eq!(
        env.api(LEASE)
            .get(SANDBOX_LEASE)
            .await?
            .at("/spec/leaseTransitions"),
        1
    );
    Ok(())
}

async fn a_standby_takes_over_when_a_killed_leaders_lease_expires(env: TestEnv) -> Result<()> {
    let (leader, _standby) = start_leader_and_standby(&env, Binary::Sandbox, &[]).await?;
    let mut history = env.api(LEASE).history().await?;
    history
        .until("the Lease is renewed", |all| {
            all[0].at("/spec/renewTime") != all[0].at("/spec/acquireTime")
        })
        .await?;
    leader.process.signal(Signal::KILL)?;
    assert_a_sandbox_is_reconciled(&env).await?;

    let states = history
        .until("the standby has the Lease", |all| {
            all[0].at("/spec/leaseTransitions") == 1
        })
        .await?;
    let time = |state: &[Value], field| state[0].text(field).parse::<Timestamp>();
    let [.., last_renewed, taken] = states else {
        panic!("expected at least two versions of the Lease")
    };
    let waited = time(taken, "/spec/acquireTime")?
        .duration_since(time(last_renewed, "/spec/renewTime")?)
        .unsigned_abs();
    // The takeover must not be early, and must not take a second Lease duration. The exact delay is
    // a matter for a benchmark.
    assert!(
        (LEASE_DURATION..LEASE_DURATION * 3 / 2).contains(&waited),
        "{waited:?}"
    );
    Ok(())
}

async fn a_leader_without_a_connection_exits_by_its_renew_deadline(env: TestEnv) -> Result<()> {
    let (mut leader, _standby) = start_leader_and_standby(&env, Binary::Sandbox, &[]).await?;
    leader.proxy.start_outage();
    assert_eq!(leader.process.exit().await?.code(), Some(1));
    assert!(
        leader
            .process
            .log()?
            .last()
            .unwrap()
            .text("/message")
            .contains(&format!("was not renewed within {RENEW_DEADLINE:?}"))
    );
    assert_a_sandbox_is_reconciled(&env).await?;

    let requests = leader.proxy.requests();
    let renewal = requests.iter().rfind(|request| {
        request.resource() == "leases" && request.method != "GET" && request.code.is_some()
    });
    // The margin allows for the time that a request takes from the controller to the proxy.
    assert!(
        requests.last().unwrap().at < renewal.unwrap().at + RENEW_DEADLINE + Duration::from_secs(1)
    );
    Ok(())
}

async fn a_suspended_leader_sends_nothing_more_and_its_late_write_is_refused(
    env: TestEnv,
) -> Result<()> {
    drover_e2e::manifests::install_all_crds(&env.cluster.client()).await?;
    let suspend_leader = async |binary| {
        let (env, subject) = (
            TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?,
            subjects::of(binary),
        );
        // The late write would otherwise create the pod that pulls the image, and a create has no precondition.
        let no_pre_pull = (binary == Binary::CollaSet).then_some("--default-pre-pull=false");
        let flags = Vec::from_iter(subject.flags.iter().copied().chain(no_pre_pull));
        let (mut driver, (mut leader, _standby)) = (
            Driver::new(&env, &subject).await?,
            start_leader_and_standby(&env, binary, &flags).await?,
        );
        let mut steps = (subject.scenarios)().remove(0).steps.into_iter();
        driver.run_step(&steps.next().unwrap()).await?;
        driver.until_settled().await?;

        // The leader is suspended with a write in flight, and resumes to a backlog of events. For a
        // CollaSet, the write to the ResourceContext follows five dry runs and two writes of a
        // revision.
        leader
            .proxy
            .schedule(&[(if binary == Binary::CollaSet { 7 } else { 0 }, Fault::Hang)]);
        driver.run_step(&steps.next().unwrap()).await?;
        poll("the write that hangs", || async {
            Ok(leader
                .proxy
                .requests()
                .iter()
                .find_map(|request| request.fault))
        })
        .await?;
        leader.process.signal(Signal::STOP)?;
        driver.until_settled().await?;
        driver.run_step(&steps.next().unwrap()).await?;
        driver.until_settled().await?;

        let sent = leader.proxy.requests().len();
        leader.process.signal(Signal::CONT)?;
        assert_eq!(leader.process.exit().await?.code(), Some(1));
        let late: Vec<_> = leader.proxy.requests()[sent..]
            .iter()
            .map(ToString::to_string)
            .collect();
        assert_eq!(late, [""; 0], "{binary:?}");
        assert!(
            matches!(leader.proxy.deliver_withheld().await?[..], [404 | 409]),
            "{binary:?}"
        );
        driver.check_invariants().await
    };
    try_join_all(Binary::ALL.map(suspend_leader))
        .await
        .map(drop)
}
