use super::*;

/// A status with a counter, which is the message of the pod's status, and a condition that follows a label.
fn status(observed: &Observed) -> Value {
    let is_ready = observed.widget.label("ready").unwrap_or("False");
    let count = observed.pods.first().map(|pod| &pod.status.message);
    json!({"count": count, "conditions": [{"type": "Ready", "status": is_ready, "observedGeneration": 1}]})
}

const DEBOUNCED: Script = Script {
    status: |observed, _, _| StatusUpdate::debounced(status(observed)),
    ..SCALE
};

fn rate_limited(script: Script) -> Cluster {
    let mut cluster = Cluster::rate_limited(|manager| register(manager, script));
    cluster.create("Widget", "w", json!({"spec": {"replicas": 1}}));
    cluster
}

/// Changes the counter ten times, and returns the number of status writes.
fn count_to_ten(cluster: &mut Cluster) -> usize {
    cluster.settle().take_requests();
    for count in 1..=10 {
        touch(cluster, "p0", count);
        cluster.settle();
    }
    cluster.take_requests().len()
}

#[test]
fn counters_are_debounced_also_on_a_crd_that_prunes_conditions() {
    let prunings: [fn(&mut Value); 3] = [
        |_| {},
        |status| drop(status.as_object_mut().unwrap().remove("conditions")),
        |status| {
            drop(
                status["conditions"][0]
                    .as_object_mut()
                    .unwrap()
                    .remove("observedGeneration"),
            )
        },
    ];
    for prune in prunings {
        let mut cluster = rate_limited(DEBOUNCED);
        cluster.admit(move |write| {
            write.object.get_mut("status").into_iter().for_each(prune);
            Ok(())
        });
        assert_eq!(count_to_ten(&mut cluster), 0);
        cluster.advance(Duration::from_millis(250)).settle();
        assert_eq!(cluster.get("Widget", "w")["status"]["count"], "10");
        assert_eq!(cluster.advance(MINUTE).settle().take_requests().len(), 1);
    }
}

#[test]
fn a_change_that_the_crd_would_prune_causes_no_requeue() {
    let mut cluster = rate_limited(DEBOUNCED);
    cluster.admit(|write| {
        if let Some(Value::Object(status)) = write.object.get_mut("status") {
            status.remove("count");
        }
        Ok(())
    });
    assert_eq!(count_to_ten(&mut cluster), 0);
    assert!(!cluster.advance(MINUTE).step());
}

#[test]
fn a_changed_condition_and_an_immediate_update_are_not_debounced() {
    let mut cluster = rate_limited(DEBOUNCED);
    cluster
        .settle()
        .patch(
            "Widget",
            "w",
            json!({"metadata": {"labels": {"ready": "True"}}}),
        )
        .settle();
    assert_eq!(
        cluster.get("Widget", "w")["status"]["conditions"][0]["status"],
        "True"
    );

    let immediate = Script {
        status: |observed, _, _| StatusUpdate::immediate(status(observed)),
        ..SCALE
    };
    assert_eq!(count_to_ten(&mut rate_limited(immediate)), 10);
}

#[test]
fn large_statuses_share_one_rate() {
    let mut cluster = rate_limited(Script {
        plan: |_, _| Plan::default(),
        status: |observed, _, _| {
            StatusUpdate::debounced(
                json!({"padding": "x".repeat(20_000), "count": observed.widget.label("count").unwrap_or_default()}),
            )
        },
    });
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i"];
    for name in names {
        cluster.create("Widget", name, json!({"spec": {"replicas": 0}}));
    }
    cluster.settle().take_writes();
    for name in names {
        cluster.patch(
            "Widget",
            name,
            json!({"metadata": {"labels": {"count": "1"}}}),
        );
    }
    let early = cluster
        .advance(Duration::from_secs(1))
        .settle()
        .take_writes()
        .len();
    let late = cluster.advance(MINUTE).settle().take_writes().len();
    assert!(
        early < late && early + late == names.len(),
        "{early} {late}"
    );
}

#[test]
fn an_ignored_field_is_written_only_with_another_change() {
    let mut cluster = cluster(
        1,
        Script {
            status: |observed, _, now| {
                let status = json!({"at": now.as_second(), "pods": observed.pods.len()});
                StatusUpdate::immediate(status).ignoring_field("at")
            },
            ..SCALE
        },
    );
    cluster.settle().advance(MINUTE);
    assert_eq!(count_to_ten(&mut cluster), 0);
    cluster
        .patch("Widget", "w", json!({"spec": {"replicas": 2}}))
        .settle();
    assert_eq!(
        cluster.get("Widget", "w")["status"]["at"],
        cluster.now().as_second()
    );
}

#[test]
fn a_status_that_cannot_be_stored_is_reported_and_holds_up_no_write() {
    let mut cluster = cluster(1, DEBOUNCED);
    cluster.admit(|write| match write.subresource {
        Some(_) => Err(refusal(500, "etcdserver: request is too large")),
        None => Ok(()),
    });
    assert_eq!(count_to_ten(&mut cluster), 0);
    assert_eq!(pod_requests(cluster.delete("Pod", "p0")), ["POST p0"]);
    let [event] = cluster
        .advance(MINUTE)
        .settle()
        .events()
        .try_into()
        .unwrap();
    assert!(event.starts_with("Warning LimitExceeded"), "{event}");
    cluster.admit_all().advance(MINUTE).settle();
    assert!(cluster.get("Widget", "w")["status"].is_object());
}

#[test]
fn the_costly_part_of_a_status_is_left_out_until_the_write_is_due() {
    use std::sync::atomic::{AtomicUsize, Ordering};

    static COMPLETIONS: AtomicUsize = AtomicUsize::new(0);
    let mut cluster = rate_limited(Script {
        status: |observed, _, _| {
            StatusUpdate::debounced_with(status(observed), |status: &mut Value| {
                COMPLETIONS.fetch_add(1, Ordering::Relaxed);
                status["detail"] = status["count"].clone();
            })
        },
        ..SCALE
    });
    assert_eq!(count_to_ten(&mut cluster), 0);
    assert_eq!(COMPLETIONS.load(Ordering::Relaxed), 1);
    cluster.advance(Duration::from_secs(1)).settle();
    assert_eq!(cluster.get("Widget", "w")["status"]["detail"], "10");
}
