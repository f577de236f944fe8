//! A seeded sample of `cargo xtask faults`, and the faults that take too long to sweep.

use std::time::Duration;

use anyhow::Result;
use drover_e2e::{
    Binary, Json, Lab, cases,
    faults::{self, Driver, Fault, Invariant, MAIN, Proxy, Subject, subjects},
    fixtures::*,
    kinds::*,
    manifests, poll,
};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

cases! {
    OwnControlPlane: [
        a_minute_without_the_api_server_loses_nothing,
        sandbox_passes_a_sample,
        pools_pass_a_sample,
        pauses_pass_a_sample,
        batch_passes_a_sample,
        collaset_passes_a_sample,
        claimset_passes_a_sample,
        the_sweep_notices_a_brief_violation_and_a_different_end,
    ],
    Local: [
        a_write_that_is_never_answered_is_given_up,
        a_deletion_that_the_watch_missed_is_noticed_after_the_relist,
        a_held_watch_hides_others_writes_but_not_our_own,
        a_404_that_is_not_about_the_object_does_not_hide_it,
    ],
}

async fn sandbox_passes_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::of(Binary::Sandbox)).await
}

async fn pools_pass_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::POOLS).await
}

async fn pauses_pass_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::PAUSES).await
}

async fn batch_passes_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::of(Binary::Batch)).await
}

async fn collaset_passes_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::of(Binary::CollaSet)).await
}

async fn claimset_passes_a_sample(lab: Lab) -> Result<()> {
    passes_a_sample(&lab, subjects::of(Binary::ClaimSet)).await
}

/// Injects each fault once, at one write of one of the scenarios, and makes two random runs.
async fn passes_a_sample(lab: &Lab, subject: Subject) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let mut rng = fastrand::Rng::with_seed(1);
    let scenarios = (subject.scenarios)();
    let mut summary = faults::random(lab, &subject, 0..2).await;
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
        summary += faults::sweep(lab, &subject, scenario, sample).await;
    }
    assert!(
        summary.violations.is_empty(),
        "{}",
        summary.violations.join("\n")
    );
    assert!(summary.injected >= subject.faults().len(), "{summary:?}");
    Ok(())
}

async fn the_sweep_notices_a_brief_violation_and_a_different_end(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let sound = subjects::of(Binary::Sandbox);
    let mut scenario = (sound.scenarios)().remove(0);
    scenario.steps.truncate(1);
    let fail_the_first_write = |points: &mut Vec<_>| *points = vec![(0, Fault::Answer(500))];

    // This invariant is broken only between the failure and its retry, and so never in an
    // undisturbed run or at the end.
    let never_fails = &[Invariant {
        name: "no create fails",
        holds: |transition| {
            Some(
                transition.updated(SANDBOX)?.1.condition("Reconciling")["reason"] != "FailedCreate",
            )
        },
    }];
    let summary = faults::sweep(
        &lab,
        &Subject {
            invariants: never_fails,
            ..sound.clone()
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
        state: |world| json!(world.get(SANDBOX, MAIN).map(Json::uid)),
        ..sound
    };
    let summary = faults::sweep(&lab, &by_uid, &scenario, fail_the_first_write).await;
    assert!(
        matches!(&summary.violations[..], [only] if only.contains("it settled differently")),
        "{summary:?}"
    );
    Ok(())
}

async fn a_minute_without_the_api_server_loses_nothing(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let mut running = Vec::new();
    for subject in Binary::ALL.map(subjects::of) {
        let lab = Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?;
        let (mut driver, controller) = (
            Driver::new(&lab, &subject).await?,
            lab.start_with(subject.binary, subject.flags).await?,
        );
        let mut steps = (subject.scenarios)().remove(0).steps.into_iter();
        driver.take(&steps.next().unwrap()).await?;
        driver.until_settled().await?;
        running.push((driver, controller, steps));
    }
    // This sandbox expires during the outage.
    let mut expiring = sandbox(0);
    expiring["spec"]["expireTime"] =
        json!((Timestamp::now() + SignedDuration::from_secs(15)).to_string());
    lab.of(SANDBOX).create("expiring", expiring).await?;
    let expirer = lab.start(Binary::Sandbox).await?;

    let controllers: Vec<_> = running
        .iter()
        .map(|(_, controller, _)| controller)
        .chain([&expirer])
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
        .zip(lab.cluster.without_api_server(outage).await??)
    {
        let mut log = controller.log()?;
        log.retain(|line| line["level"] != "DEBUG");
        let watches = log
            .iter()
            .filter(|line| line["message"] == "the watch failed; retrying")
            .count();
        // With backoff, a watch makes 22 attempts in a minute, and the expired sandbox makes 11.
        let allowed = 24 * watches + 20;
        assert!(
            requests < allowed as f64,
            "{requests} requests for {watches} watches"
        );
        // Each watch logs that it failed, and that it works again.
        assert!(log.len() <= 2 * watches + 8, "{log:?}");
    }

    lab.of(SANDBOX).until_gone("expiring").await?;
    let go_on = running.iter_mut().map(|(driver, _, steps)| async move {
        for step in steps {
            driver.take(&step).await?;
            driver.until_settled().await?;
        }
        driver.check_invariants().await
    });
    try_join_all(go_on).await.map(drop)
}

async fn a_write_that_is_never_answered_is_given_up(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    proxy.schedule(&[(0, Fault::Hang)]);
    let _controller = proxy.spawn(Binary::Sandbox, &[])?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    assert!(
        lab.until_event("s", "FailedCreate")
            .await?
            .contains("no answer")
    );
    lab.of(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(proxy.deliver_withheld().await?, [409]);
    Ok(())
}

async fn a_deletion_that_the_watch_missed_is_noticed_after_the_relist(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    proxy.schedule(&[(0, Fault::CutWatch("pods"))]);
    let _controller = proxy.spawn(Binary::Sandbox, &[])?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    lab.of(SANDBOX).until_is("s", "Progressing").await?;
    lab.of(POD).delete("s-0").await?;
    lab.of(POD).until_gone("s-0").await?;
    proxy.heal();
    lab.of(SANDBOX).until_is("s", "AllReady").await?;
    let lists = proxy.requests().into_iter().filter(|request| {
        request.to_string().starts_with("GET pods ") && request.uri.contains("batch-sandbox")
    });
    assert_eq!(lists.count(), 2);
    Ok(())
}

async fn a_held_watch_hides_others_writes_but_not_our_own(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    proxy.schedule(&[(0, Fault::HoldWatch("pods"))]);
    let controller = proxy.spawn(Binary::Sandbox, &[])?;
    lab.of(SANDBOX).create("s", sandbox(2)).await?;
    lab.of(POD)
        .until_all("both are ready", |all| {
            all.len() == 2 && all.iter().all(|pod| pod.is("Ready"))
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let blind = lab.of(SANDBOX).get("s").await?;
    assert_eq!(
        [blind.at("/status/replicas"), blind.at("/status/ready")],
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
    proxy.heal();
    lab.of(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn a_404_that_is_not_about_the_object_does_not_hide_it(lab: Lab) -> Result<()> {
    let proxy = Proxy::start(&lab).await?;
    let _controller = proxy.spawn(Binary::Sandbox, &[])?.ready().await?;
    proxy.schedule(&[(0, Fault::Unrouted)]);
    lab.of(SANDBOX).create("s", sandbox(0)).await?;
    let has_read_again = || async {
        Ok(proxy
            .requests()
            .iter()
            .any(|r| r.to_string() == "GET batchsandboxes/s")
            .then_some(()))
    };
    poll("the read that follows a 404", has_read_again).await?;
    proxy.heal();
    lab.of(SANDBOX).until_is("s", "AllReady").await.map(drop)
}
