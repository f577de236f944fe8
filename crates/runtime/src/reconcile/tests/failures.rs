use super::*;

const QUOTA: &str = "exceeded quota: q";

#[test]
fn answers_are_classified() {
    for (code, message, reason) in [
        (422, "spec.x: Required value", "Invalid"),
        (400, "admission webhook \"x\" denied the request", "Denied"),
        (403, QUOTA, "QuotaExceeded"),
        (403, "violates PodSecurity", "Forbidden"),
        (
            403,
            "pods is forbidden: User \"x\" cannot create",
            "Unauthorized",
        ),
        (500, "etcdserver: request is too large", "TooLarge"),
        (500, "failed calling webhook", "Unavailable"),
        (429, "too many requests", "Throttled"),
    ] {
        let mut cluster = cluster(1, SCALE);
        cluster.refuse(Verb::Create, "Pod", code, message).settle();
        assert_eq!(reported_failures(&cluster), json!([reason]));
    }
}

#[test]
fn a_refused_slow_start_costs_one_request_for_each_retry_and_one_warning() {
    let mut cluster = cluster(1, SCALE);
    cluster
        .settle()
        .refuse(Verb::Create, "Pod", 403, QUOTA)
        .take_requests();
    cluster.patch("Widget", "w", json!({"spec": {"replicas": 50}}));
    assert_eq!(pod_requests(&mut cluster), ["POST p1"]);
    for count in 0..100 {
        touch(&mut cluster, "p0", count);
        assert_eq!(cluster.settle().take_requests(), [""; 0]);
    }
    // The delays double from 50 ms, so ten minutes have room for fewer than 30 retries.
    let retries: usize = (0..600)
        .map(|_| pod_requests(cluster.advance(Duration::from_secs(1))).len())
        .sum();
    assert!((10..30).contains(&retries), "{retries}");
    assert_eq!(cluster.events().len(), 1);

    cluster.admit_all().advance(MINUTE).settle();
    assert_eq!(
        (cluster.all("Pod").len(), reported_failures(&cluster)),
        (50, json!([]))
    );
}

#[test]
fn a_new_spec_is_tried_at_once() {
    let mut cluster = cluster(1, SCALE);
    cluster
        .refuse(Verb::Create, "Pod", 422, "bad")
        .settle()
        .admit_all();
    cluster
        .patch("Widget", "w", json!({"spec": {"replicas": 2}}))
        .settle();
    assert_eq!(cluster.all("Pod").len(), 2);
}

#[test]
fn a_failing_write_does_not_hold_up_other_writes() {
    let plan = |observed: &Observed, _: &[Failure]| {
        Plan::default()
            .write(observed.creates())
            .write(observed.annotate_pods("seen"))
    };
    let mut cluster = cluster(1, with_plan(plan));
    cluster
        .settle()
        .refuse(Verb::Create, "Pod", 500, "failed calling webhook")
        .take_requests();
    let forget = json!({"metadata": {"annotations": null}});
    cluster.patch("Pod", "p0", forget.clone()).patch(
        "Widget",
        "w",
        json!({"spec": {"replicas": 9}}),
    );
    assert_eq!(
        pod_requests(&mut cluster),
        ["POST p1", "PATCH p0", "GET p1"]
    );
    assert_eq!(
        pod_requests(cluster.patch("Pod", "p0", forget)),
        ["PATCH p0"]
    );
}

#[test]
fn an_object_whose_writes_always_fail_does_not_block_similar_writes_for_ever() {
    let mut cluster = cluster(
        3,
        with_plan(|observed, _| Plan::default().write(observed.creates())),
    );
    cluster.admit(|write| {
        if write.name == "p0" {
            Err(refusal(500, "broken"))
        } else {
            Ok(())
        }
    });
    cluster.settle().advance(MINUTE).settle();
    assert_eq!(cluster.all("Pod").len(), 2);
}

#[test]
fn a_throttled_write_waits_and_is_neither_read_back_nor_reported() {
    let (mut cluster, mut is_first) = (cluster(1, SCALE), true);
    cluster.admit(move |_| {
        let mut status = refusal(429, "too many requests");
        status.details = serde_json::from_value(json!({"retryAfterSeconds": 7})).ok();
        if std::mem::take(&mut is_first) {
            Err(status)
        } else {
            Ok(())
        }
    });
    let start = cluster.now();
    assert_eq!(pod_requests(&mut cluster), ["POST p0", "POST p0"]);
    assert_eq!(
        (cluster.now(), cluster.events()),
        (start + Duration::from_secs(7), vec![])
    );
}

#[test]
fn a_write_that_a_webhook_undoes_is_retried_with_a_back_off() {
    for changes_the_version in [false, true] {
        let mut cluster = cluster(
            1,
            with_plan(|observed, _| {
                Plan::default()
                    .write(observed.creates())
                    .write(observed.annotate_pods("seen"))
            }),
        );
        cluster.admit(move |write| {
            if (write.verb, &*write.kind) == (Verb::Update, "Pod") {
                write.object = write.old.clone();
                if changes_the_version {
                    write.object["metadata"]["labels"]["at"] =
                        write.old["metadata"]["resourceVersion"].clone();
                }
            }
            Ok(())
        });
        assert_eq!(pod_requests(&mut cluster), ["POST p0", "PATCH p0"]);
        assert_eq!(reported_failures(&cluster), json!(["NoEffect"]));
        let retries: usize = (0..100)
            .map(|_| pod_requests(cluster.advance(Duration::from_secs(1))).len())
            .sum();
        assert!((5..20).contains(&retries), "{retries}");
    }
}

#[test]
fn a_write_that_fails_after_an_outage_does_not_block_those_that_failed_during_it() {
    let mut cluster = cluster(
        3,
        with_plan(|observed, _| Plan::default().write(observed.creates())),
    );
    cluster.refuse(Verb::Create, "Pod", 500, "down");
    (0..3).for_each(|_| _ = cluster.advance(MINUTE).settle());
    cluster.admit_all().admit(|write| {
        if write.name == "p0" {
            Err(refusal(500, "broken"))
        } else {
            Ok(())
        }
    });
    (0..2).for_each(|_| _ = cluster.advance(MINUTE).settle());
    assert_eq!(cluster.all("Pod").len(), 2);
}

#[test]
fn the_failure_of_a_replacement_write_stays_too() {
    let mut cluster = cluster(
        3,
        with_plan(|observed, failures| {
            let is_untried = |write: &Write| write.failure(failures).is_none();
            Plan::default().write(observed.creates().find(is_untried))
        }),
    );
    cluster.refuse(Verb::Create, "Pod", 403, QUOTA);
    assert_eq!(
        pod_requests(&mut cluster),
        ["POST p0", "POST p1", "POST p2"]
    );
}

#[test]
fn a_conflict_is_decided_again_and_is_no_failure() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, _| {
            Plan::default()
                .write(observed.creates())
                .write(observed.annotate_pods("seen"))
        }),
    );
    cluster.step();
    cluster.take_requests();
    cluster.hold_watches(true);
    touch(&mut cluster, "p0", 1);
    assert_eq!(
        pod_requests(&mut cluster),
        ["PATCH p0", "GET p0", "PATCH p0"]
    );
    assert_eq!(
        (reported_failures(&cluster), cluster.events()),
        (json!([]), vec![])
    );
}

#[test]
fn a_controller_can_replace_a_refused_write_with_another() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, failures| {
            let Some(pod) = observed.pods.first() else {
                return Plan::default().write(observed.creates());
            };
            let first = Write::annotate(&**pod, "first", Some(""));
            Plan::default().write(match first.failure(failures) {
                _ if pod.annotation("second").is_some() => None,
                Some(_) => Some(Write::annotate(&**pod, "second", Some("")).tagged("second")),
                None => Some(first),
            })
        }),
    );
    cluster.admit(
        |write| match write.object["metadata"]["annotations"].get("first") {
            Some(_) => Err(refusal(403, "no")),
            None => Ok(()),
        },
    );
    assert_eq!(
        pod_requests(&mut cluster),
        ["POST p0", "PATCH p0", "PATCH p0"]
    );
    assert_eq!(
        (reported_failures(&cluster), cluster.events()),
        (json!([]), vec![])
    );
}

#[test]
fn a_failure_stays_while_the_controller_leaves_its_write_out_because_of_it() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, failures| {
            Plan::default().write(
                observed
                    .creates()
                    .filter(|write| write.failure(failures).is_none()),
            )
        }),
    );
    assert_eq!(
        pod_requests(cluster.refuse(Verb::Create, "Pod", 403, QUOTA)),
        ["POST p0"]
    );
    assert_eq!(reported_failures(&cluster), json!(["QuotaExceeded"]));
    assert_eq!(pod_requests(cluster.advance(MINUTE)), ["POST p0"]);
}

#[test]
fn the_removal_of_an_object_that_has_the_name_enqueues_the_waiting_object() {
    for labels in [json!({LABEL: ""}), json!({})] {
        let mut cluster = cluster(2, SCALE);
        cluster
            .create("Pod", "p0", json!({"metadata": {"labels": labels}}))
            .settle();
        assert_eq!(
            (reported_failures(&cluster), cluster.all("Pod").len()),
            (json!(["NameTaken"]), 2)
        );
        cluster.take_requests();
        assert_eq!(pod_requests(cluster.delete("Pod", "p0")), ["POST p0"]);
        assert_eq!(reported_failures(&cluster), json!([]));
    }
}

#[test]
fn a_refused_dry_run_withholds_its_write_unless_the_quota_is_full() {
    for (message, is_sent) in [("violates PodSecurity", false), (QUOTA, true)] {
        let mut cluster = cluster(
            1,
            with_plan(|observed, _| {
                let guarded = observed
                    .annotate_pods("seen")
                    .map(|write| write.if_valid::<PodView>("next", json!({})));
                Plan::default().write(observed.creates()).write(guarded)
            }),
        );
        cluster.admit(move |write| {
            if write.is_dry_run {
                Err(refusal(403, message))
            } else {
                Ok(())
            }
        });
        let requests = pod_requests(&mut cluster);
        assert_eq!(requests[..2], ["POST p0", "POST next (dry run)"]);
        assert_eq!(requests.len(), 2 + usize::from(is_sent));
    }
}

#[test]
fn a_guard_sees_a_deletion_that_the_cache_has_missed() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, _| {
            let creates = observed
                .creates()
                .filter(|_| !observed.widget.is_terminating());
            Plan::default().write(creates.map(|write| write.if_alive(&*observed.widget)))
        }),
    );
    cluster.patch("Widget", "w", json!({"metadata": {"finalizers": ["f"]}}));
    cluster.hold_watches(true).delete("Widget", "w");
    assert_eq!(pod_requests(&mut cluster), [""; 0]);
    assert_eq!(reported_failures(&cluster), json!([]));
}

#[test]
fn a_write_to_a_kind_that_is_not_watched_fails_alone() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, _| {
            let unwatched = Write::create::<k8s_openapi::api::core::v1::Secret>("s", json!({}));
            Plan::default().write([unwatched]).write(observed.creates())
        }),
    );
    assert_eq!(pod_requests(&mut cluster), ["POST p0"]);
    assert_eq!(
        reported_failures(&cluster),
        json!([format!("{:?}", FailureReason::Invalid)])
    );
}

#[test]
fn a_failure_with_a_new_message_each_time_still_backs_off() {
    let status = |_: &Observed, failures: &[Failure], _| {
        StatusUpdate::immediate(json!({"message": failures.first().map(|it| &it.cause.message)}))
    };
    let (mut cluster, mut count) = (cluster(1, Script { status, ..SCALE }), 0);
    cluster.admit(move |write| {
        count += 1;
        if write.verb == Verb::Create {
            Err(refusal(403, &format!("answer {count}")))
        } else {
            Ok(())
        }
    });
    let attempts: usize = (0..100)
        .map(|_| pod_requests(cluster.advance(Duration::from_secs(1))).len())
        .sum();
    assert!((5..20).contains(&attempts), "{attempts}");
    assert_eq!(cluster.events().len(), 1);
}
