//! Tests of a CNClaim's expiry, Service and reported causes.

use std::{future::pending, sync::Arc};

use drover_api::claimset::keys;
use drover_runtime::{Verb, service};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::bound;
use crate::{
    binder::lease::LeaseTimer,
    testing::{Fixture, labels},
};

fn with_service() -> Value {
    json!({"service": {"ports": [{"port": 80}]}})
}

#[test]
fn an_expired_claim_releases_its_pod_and_service_and_is_deleted_an_hour_later() {
    let mut test = bound();
    let expire_at = |time: &str| json!({"spec": {"expireTime": format!("1970-01-12T{time}Z")}});
    test.patch("a", json!({"spec": with_service()}));
    test.patch("a", expire_at("13:46:50")).settle();
    test.patch("a", expire_at("13:47:00"));
    assert_eq!(test.advance(19).settled("a"), "Bound p Bound");
    assert_eq!(test.json("a")["status"]["address"], "a.ns.svc");
    assert_eq!(test.advance(1).settle(), "status p a");
    assert_eq!(
        [test.claim_state("a"), test.pod_state("p")],
        ["Lost - Expired", "Draining"]
    );
    assert_eq!(test.label("p", service::LABEL), "");
    assert_eq!(
        (
            test.cluster.all("Service"),
            &test.json("a")["status"]["address"]
        ),
        (vec![], &Value::Null)
    );
    assert_eq!(test.advance(3599).settle(), "");
    test.advance(1).settle();
    assert_eq!(test.json("a"), Value::Null);
}

#[test]
fn a_claim_that_cannot_expire_is_deleted_after_its_loss_only_on_request() {
    let mut test = bound();
    assert_eq!(test.delete("p").settled("a"), "Lost - PodGone");
    assert_eq!(test.advance(86_400).settle(), "");
    test.patch("a", json!({"spec": {"ttlSecondsAfterLost": 60}}))
        .settle();
    assert_eq!(test.json("a"), Value::Null);
}

#[test]
fn the_wait_timeout_ends_only_a_claim_without_a_pod() {
    let timeout = json!({"waitTimeoutSeconds": 30});
    let mut test = Fixture::binder().bound(timeout.clone(), json!({}));
    // The fixture dates this claim 4 s after the start.
    test.add_claim("b", timeout).settle();
    assert_eq!(test.advance(34).settled("b"), "Pending - NoIdlePod");
    assert_eq!(test.advance(1).settled("b"), "Lost - WaitTimedOut");
    assert!(
        test.message("b", "Ready")
            .contains("no ready, idle pod matches")
    );
    assert_eq!(test.add_pod("q", json!({})).settle(), "");
    assert_eq!(test.claim_state("a"), "Bound p Bound");
}

#[test]
fn a_claim_ends_when_the_timer_of_its_lease_reports() {
    let elapsed = Arc::new(Notify::new());
    let for_timer = elapsed.clone();
    let mut test = Fixture::with_mocks(|manager| {
        manager.mock_task::<LeaseTimer, _>(move |context| {
            let elapsed = for_timer.clone();
            async move {
                elapsed.notified().await;
                context.report(true);
                pending().await
            }
        });
    });
    test.add_claim("a", json!({"leaseDurationSeconds": 30}))
        .settle();
    assert_eq!(test.json("a")["status"]["leaseName"], "cnclaim-a");
    assert_eq!(test.add_pod("p", json!({})).settled("a"), "Bound p Bound");

    // The timer reports on a renewal that is no longer the latest.
    test.cluster
        .patch("Lease", "cnclaim-a", json!({"spec": {"renewTime": "now"}}));
    test.settle();
    elapsed.notify_one();
    assert_eq!(test.settled("a"), "Bound p Bound");

    test.add_claim("b", json!({"leaseDurationSeconds": 30}));
    test.add_pod("q", json!({})).settle();
    elapsed.notify_one();
    assert_eq!(
        [test.settled("b"), test.pod_state("q")],
        ["Lost - LeaseExpired", "Draining"]
    );
}

#[test]
fn a_refused_service_is_reported_and_does_not_hold_up_the_binding() {
    let mut test = Fixture::binder();
    test.cluster
        .refuse(Verb::Create, "Service", 403, "exceeded quota");
    test.add_claim("a", with_service()).settle();
    assert_eq!(
        test.add_pod("p", json!({})).settled("a"),
        "Bound p FailedCreate"
    );
    assert_eq!(test.label("p", service::LABEL), "a");
}

#[test]
fn a_refused_service_does_not_hide_that_the_pod_is_not_ready() {
    let mut test = Fixture::binder();
    test.cluster
        .refuse(Verb::Create, "Service", 403, "exceeded quota");
    test.add_pod("p", json!({}));
    test.add_claim("a", with_service()).settle();
    test.patch("p", json!({"status": {"conditions": []}}));
    assert_eq!(test.settled("a"), "Bound p PodNotReady");
    let conditions = test.json("a")["status"]["conditions"].to_string();
    assert!(conditions.contains("exceeded quota"), "{conditions}");
}

#[test]
fn a_claim_cannot_put_its_pod_behind_the_service_of_another() {
    let mut test = Fixture::binder();
    test.add_claim("a", json!({"additionalPodLabels": {service::LABEL: "b"}}));
    assert_eq!(
        test.add_pod("p", json!({})).settled("a"),
        "Pending - InvalidSpec"
    );
}

#[test]
fn a_waiting_claim_follows_its_pool_from_unknown_to_empty() {
    let mut test = Fixture::binder();
    assert_eq!(
        test.add_pool_claim("a", json!({})).settled("a"),
        "Pending - UnknownPool"
    );
    assert_eq!(
        test.add_replica_set("v1", 1).settled("a"),
        "Pending - PoolMislabelled"
    );
    assert!(test.message("a", "Ready").contains("Deployment warm"));

    let in_pool =
        |phase: Value| labels(json!({keys::POOL_NAME_LABEL: "warm", keys::PHASE_LABEL: phase}));
    assert_eq!(
        test.add_pod("p", in_pool(Value::Null)).settled("a"),
        "Pending - PoolMislabelled"
    );
    assert!(
        test.message("a", "Ready")
            .starts_with("pod p of pool warm lacks")
    );
    assert_eq!(
        test.patch("p", in_pool(json!("Bound"))).settled("a"),
        "Pending - NoIdlePod"
    );
    assert_eq!(
        test.delete("p").delete("v1").settled("a"),
        "Pending - UnknownPool"
    );
}

#[test]
fn a_claim_reports_only_the_restarts_since_its_binding() {
    let restarted = |count: u8| {
        let last = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        json!({"status": {"containerStatuses": [{"name": "c", "restartCount": count, "lastState": last}]}})
    };
    let mut test = Fixture::binder().bound(json!({}), restarted(2));
    assert_eq!(test.condition("a", "Restarted"), "");
    assert_eq!(test.patch("p", restarted(3)).settle(), "status");
    assert_eq!(test.json("a")["status"]["restarts"], 1);
    assert!(
        test.message("a", "Restarted")
            .contains("code 137 (OOMKilled)")
    );
}
