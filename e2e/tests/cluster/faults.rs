//! A seeded sample of `cargo xtask faults`, which injects each fault at each write of a controller,
//! and tests of the faults that take too long for that command.
//!
//! [`drover_e2e::faults`] has the scenarios and the invariants.

use std::time::Duration;

use anyhow::Result;
use drover_e2e::{
    Binary, Json, TestEnv, cases,
    faults::{self, Driver, Fault, Invariant, PARENT, Proxy, Subject, subjects},
    fixtures::*,
    kinds::*,
    manifests, poll,
};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

cases! {
    OwnControlPlane: [
        the_controllers_recover_from_a_minute_without_the_api_server,
        sandboxes_survive_sampled_faults,
        pools_survive_sampled_faults,
        pauses_survive_sampled_faults,
        evaluations_survive_sampled_faults,
        a_result_survives_a_restart_before_its_outcome_is_stored,
        forks_survive_sampled_faults,
        workspaces_survive_sampled_faults,
        batches_survive_sampled_faults,
        arrays_survive_sampled_faults,
        collasets_survive_sampled_faults,
        canaries_survive_sampled_faults,
        claim_sets_survive_sampled_faults,
        claim_pools_survive_sampled_faults,
        the_harness_detects_a_brief_violation_and_a_different_final_state,
    ],
    Local: [
        a_write_that_is_never_answered_times_out_and_is_retried,
        a_deletion_that_the_watch_missed_is_noticed_after_the_relist,
        a_controller_sees_its_own_writes_while_its_watch_lags,
        a_404_from_a_starting_api_server_is_not_taken_for_a_deletion,
    ],
}

async fn sandboxes_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::of(Binary::Sandbox)).await
}

async fn pools_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::POOLS).await
}

async fn pauses_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::PAUSES).await
}

async fn evaluations_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::EVALUATIONS).await
}

async fn a_result_survives_a_restart_before_its_outcome_is_stored(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let subject = subjects::EVALUATIONS;
    let mut scenario = (subject.scenarios)().remove(1);
    scenario.steps.truncate(1);
    // The first result is among these writes. Its exact position depends on timing.
    let kills =
        |points: &mut Vec<_>| *points = (5..12).map(|write| (write, Fault::KillAfter)).collect();
    let summary = faults::sweep(&env, &subject, &scenario, kills).await;
    assert!(
        summary.violations.is_empty() && summary.injected == 7,
        "{summary:?}"
    );
    Ok(())
}

async fn forks_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::FORKS).await
}

async fn workspaces_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::WORKSPACES).await
}

async fn batches_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::of(Binary::Batch)).await
}

async fn arrays_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::ARRAYS).await
}

async fn collasets_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::of(Binary::CollaSet)).await
}

async fn canaries_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::CANARIES).await
}

async fn claim_sets_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::of(Binary::ClaimSet)).await
}

async fn claim_pools_survive_sampled_faults(env: TestEnv) -> Result<()> {
    assert_survives_sampled_faults(&env, subjects::CLAIM_POOLS).await
}

/// Injects each fault once, at one write of one of the scenarios, and makes two random runs.
async fn assert_survives_sampled_faults(env: &TestEnv, subject: Subject) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let mut rng = fastrand::Rng::with_seed(1);
    let scenarios = (subject.scenarios)();
    let mut summary = faults::random(env, &subject, 0..2).await;
    for (position, scenario) in scenarios.iter().enumerate() {
        let sample = |points: &mut Vec<(usize, Fault)>| {
            let (first, writes) = (points[0].0, points.len() / subject.faults().len());
            let faults = subject
                .faults()
                .into_iter()
                .skip(position)
                .step_by(scenarios.len());
            *points = faults
                .map(|fault| (first + writes * rng.usize(..100) / 100, fault))
                .collect();
        };
        summary += faults::sweep(env, &subject, scenario, sample).await;
    }
    assert!(
        summary.violations.is_empty(),
        "{}",
        summary.violations.join("\n")
    );
    assert!(summary.injected >= subject.faults().len(), "{summary:?}");
    Ok(())
}

async fn the_harness_detects_a_brief_violation_and_a_different_final_state(
    env: TestEnv,
) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let subject = subjects::of(Binary::Sandbox);
    let mut scenario = (subject.scenarios)().remove(0);
    scenario.steps.truncate(1);
    let fail_the_first_write = |points: &mut Vec<_>| *points = vec![(0, Fault::Answer(500))];

    // This invariant is broken only between the failure and its retry, and so never in a run
    // without faults or at the end.
    let never_fails = &[Invariant {
        name: "no create fails",
        holds: |transition| {
            Some(
                transition.updated(SANDBOX)?.1.condition("Reconciling")["reason"] != "FailedCreate",
            )
        },
    }];
    let summary = faults::sweep(
        &env,
        &Subject {
            invariants: never_fails,
            ..subject.clone()
        },
        &scenario,
        fail_the_first_write,
    )
    .await;
    let report = "cargo xtask faults --only sandbox/life --fault Answer500 --write 0\n    \"no create fails\" is broken";
    assert!(
        matches!(&summary.violations[..], [only] if only.starts_with(report)),
        "{summary:?}"
    );

    let by_uid = Subject {
        state: |namespace| json!(namespace.get(SANDBOX, PARENT).map(Json::uid)),
        ..subject
    };
    let summary = faults::sweep(&env, &by_uid, &scenario, fail_the_first_write).await;
    assert!(
        matches!(&summary.violations[..], [only] if only.contains("it settled differently")),
        "{summary:?}"
    );
    Ok(())
}

async fn the_controllers_recover_from_a_minute_without_the_api_server(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let mut running = Vec::new();
    for subject in Binary::ALL.map(subjects::of) {
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let (mut driver, controller) = (
            Driver::new(&env, &subject).await?,
            env.start_with(subject.binary, subject.flags).await?,
        );
        let mut steps = (subject.scenarios)().remove(0).steps.into_iter();
        driver.run_step(&steps.next().unwrap()).await?;
        driver.until_settled().await?;
        running.push((driver, controller, steps));
    }
    // This sandbox expires during the outage.
    let mut expiring = sandbox(0);
    expiring["spec"]["expireTime"] =
        json!((Timestamp::now() + SignedDuration::from_secs(15)).to_string());
    env.api(SANDBOX).create("expiring", expiring).await?;
    let expiring_controller = env.start(Binary::Sandbox).await?;

    let controllers: Vec<_> = running
        .iter()
        .map(|(_, controller, _)| controller)
        .chain([&expiring_controller])
        .collect();
    let unanswered = || {
        try_join_all(
            controllers
                .iter()
                .map(|controller| controller.metric(r#"code="<error>""#)),
        )
    };
    let outage = async {
        tokio::time::sleep(Duration::from_secs(60)).await;
        unanswered().await
    };
    for (controller, requests) in controllers
        .iter()
        .zip(env.cluster.without_api_server(outage).await??)
    {
        let mut log = controller.log()?;
        log.retain(|line| line["level"] != "DEBUG");
        let watches = log
            .iter()
            .filter(|line| line["message"] == "the watch failed; retrying")
            .count();
        // With backoff, a watch makes 22 attempts in a minute, and the deletion of the expired
        // sandbox is tried 11 times.
        let allowed = 24 * watches + 20;
        assert!(
            requests < allowed as f64,
            "{requests} requests for {watches} watches"
        );
        // Each watch logs that it failed, and that it works again.
        assert!(log.len() <= 2 * watches + 8, "{log:?}");
    }

    env.api(SANDBOX).until_gone("expiring").await?;
    let remaining_steps = running.iter_mut().map(|(driver, _, steps)| async move {
        for step in steps {
            driver.run_step(&step).await?;
            driver.until_settled().await?;
        }
        driver.check_invariants().await
    });
    try_join_all(remaining_steps).await.map(drop)
}

async fn a_write_that_is_never_answered_times_out_and_is_retried(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    proxy.schedule(&[(0, Fault::Hang)]);
    let _controller = proxy.spawn(Binary::Sandbox, &[])?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    assert!(
        env.until_event("s", "FailedCreate")
            .await?
            .contains("no answer")
    );
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(proxy.deliver_withheld().await?, [409]);
    Ok(())
}

async fn a_deletion_that_the_watch_missed_is_noticed_after_the_relist(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    proxy.schedule(&[(0, Fault::CutWatch("pods"))]);
    let _controller = proxy.spawn(Binary::Sandbox, &[])?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    env.api(SANDBOX).until_is("s", "Progressing").await?;
    env.api(POD).delete("s-0").await?;
    env.api(POD).until_gone("s-0").await?;
    proxy.end_lasting_faults();
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    let lists = proxy.requests().into_iter().filter(|request| {
        request.to_string().starts_with("GET pods ") && request.uri.contains("batch-sandbox")
    });
    assert_eq!(lists.count(), 2);
    Ok(())
}

async fn a_controller_sees_its_own_writes_while_its_watch_lags(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    proxy.schedule(&[(0, Fault::HoldWatch("pods"))]);
    let controller = proxy.spawn(Binary::Sandbox, &[])?;
    env.api(SANDBOX).create("s", sandbox(2)).await?;
    env.api(POD)
        .until_all("both are ready", |all| {
            all.len() == 2 && all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let stale = env.api(SANDBOX).get("s").await?;
    assert_eq!(
        [stale.at("/status/replicas"), stale.at("/status/ready")],
        [2, 0]
    );
    assert_eq!(
        proxy
            .requests()
            .iter()
            .filter(|request| request.to_string().starts_with("POST pods"))
            .count(),
        2
    );
    proxy.end_lasting_faults();
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn a_404_from_a_starting_api_server_is_not_taken_for_a_deletion(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    let _controller = proxy.spawn(Binary::Sandbox, &[])?.ready().await?;
    proxy.schedule(&[(0, Fault::Unrouted)]);
    env.api(SANDBOX).create("s", sandbox(0)).await?;
    let has_read_again = || async {
        Ok(proxy
            .requests()
            .iter()
            .any(|r| r.to_string() == "GET batchsandboxes/s")
            .then_some(()))
    };
    poll("the read that follows a 404", has_read_again).await?;
    proxy.end_lasting_faults();
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}
