use std::sync::Arc;

use drover_api::sandbox::REVISION_LABEL;
use drover_runtime::Plan;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    creation_order::CreationOrder,
    decide,
    observe::{Inputs, Observed},
    recycle,
    restarter::Restarter,
};
use crate::{model::ledger::Ledger, testing::*};

const LEDGER: &str = "drover.dev/ledger";

/// A pod that has no revision label gets the current revision.
fn observe(pool: &Value, pods: &[Value], sandboxes: &[Value]) -> Observed {
    let with = |pods: &[Value]| {
        let mut sandboxes = decode_all(sandboxes);
        CreationOrder::default().sort(&mut sandboxes);
        let inputs = Inputs {
            ledger: Arc::new(Ledger::of(&decode(pool))),
            pods: decode_all(pods),
            sandboxes,
            running_restarts: Default::default(),
            find_sandbox: &|_| None,
            keys: Arc::default(),
            find_pod: &|_| None,
        };
        Observed::new(decode(pool), inputs)
    };
    let current = json!({"metadata": {"labels": {REVISION_LABEL: with(&[]).revision}}});
    with(
        &pods
            .iter()
            .map(|pod| merged(current.clone(), pod.clone()))
            .collect::<Vec<_>>(),
    )
}

fn plan_at(observed: &Observed, now: Timestamp) -> Plan {
    super::plan::plan(observed, &decide::decide(observed, &[], now))
}

fn plan(pool: &Value, pods: &[Value], sandboxes: &[Value]) -> Plan {
    plan_at(&observe(pool, pods, sandboxes), NOW)
}

/// The writes, with each new pod called `*`.
fn writes(pool: &Value, pods: &[Value], sandboxes: &[Value]) -> Vec<String> {
    let hide = |write: String| {
        if write.starts_with("create Pod p-") {
            "create *".into()
        } else {
            write
        }
    };
    described(&plan(pool, pods, sandboxes))
        .into_iter()
        .map(hide)
        .collect()
}

fn written(plan: &Plan, annotation: &str) -> Value {
    let annotations = &plan.writes().next().unwrap().body()["metadata"]["annotations"];
    serde_json::from_str(annotations[annotation].as_str().unwrap_or("null")).unwrap()
}

fn unready(name: &str) -> Value {
    merged(pool_pod(name), json!({"status": {"conditions": []}}))
}

fn unlimited(capacity: [i32; 4]) -> Value {
    merged(
        pool(capacity),
        json!({"spec": {"scaleStrategy": {"maxUnavailable": "100%"}}}),
    )
}

fn recycling(strategy: &str) -> Value {
    merged(
        pool([0, 9, 0, 9]),
        json!({"spec": {"recycleStrategy": {"type": strategy}}}),
    )
}

#[test]
fn the_buffer_is_refilled_only_from_outside_its_bounds_and_within_max_unavailable() {
    assert_eq!(writes(&pool([1, 3, 0, 5]), &[], &[]), ["create *"]);
    assert_eq!(writes(&pool([1, 3, 0, 5]), &[unready("a")], &[]), [""; 0]);
    assert_eq!(
        writes(&unlimited([2, 6, 0, 9]), &[pool_pod("a")], &[]),
        ["create *"; 3]
    );
    assert_eq!(writes(&unlimited([0, 0, 3, 2]), &[], &[]), ["create *"; 2]);
}

#[test]
fn starting_pods_count_against_the_shortfall_and_terminating_ones_against_pool_max() {
    let (starting, waiter) = (["a", "b", "c", "d"].map(unready), [pooled("s", 3)]);
    assert_eq!(
        writes(&unlimited([1, 1, 0, 9]), &starting, &waiter),
        [""; 0]
    );
    assert_eq!(
        writes(&unlimited([0, 0, 0, 9]), &starting, &waiter),
        [""; 0],
        "a pod was created or deleted although enough pods are starting for the sandbox"
    );
    assert_eq!(
        writes(
            &unlimited([0, 0, 0, 3]),
            &[terminating(pool_pod("a")), unready("b")],
            &waiter
        ),
        ["create *"]
    );
}

#[test]
fn a_lowered_pool_max_deletes_unready_pods_first_and_never_held_ones() {
    let pods = [
        held_pod("a", "s"),
        pool_pod("b"),
        pool_pod("c"),
        unready("d"),
    ];
    let holder = [listing(pooled("s", 1), STATUS, &["a"])];
    assert_eq!(
        writes(&pool([0, 9, 0, 0]), &pods, &holder),
        ["delete Pod d"]
    );
    assert_eq!(
        writes(&unlimited([0, 9, 0, 0]), &pods, &holder),
        ["delete Pod d", "delete Pod b", "delete Pod c"]
    );
}

#[test]
fn the_oldest_waiter_is_served_first_and_as_fully_as_can_be() {
    let older = merged(
        pooled("z", 2),
        json!({"metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"}}),
    );
    let expired = merged(
        pooled("e", 1),
        json!({"spec": {"expireTime": NOW.to_string()}}),
    );
    let pods = [
        pool_pod("a"),
        pool_pod("b"),
        pool_pod("c"),
        unready("d"),
        held_pod("e", "gone"),
    ];
    let plan = plan(
        &pool([0, 9, 0, 9]),
        &pods,
        &[expired, terminating(pooled("t", 1)), pooled("n", 2), older],
    );
    assert_eq!(described(&plan), ["update Pool p"]);
    let grants = &written(&plan, LEDGER)["grants"];
    assert_eq!(
        [&grants["z-uid"]["pods"], &grants["n-uid"]["pods"]],
        [&json!({"a": 0, "b": 0}), &json!({"c": 0})]
    );
}

#[test]
fn a_granted_pod_is_marked_once_published_and_then_leaves_the_ledger() {
    let grants =
        json!({"grants": {"s-uid": {"name": "s", "at": NOW.as_second(), "pods": {"a": 0}}}});
    let (pool, pod) = (
        annotated(pool([0, 9, 0, 9]), LEDGER, grants),
        [pool_pod("a")],
    );
    let unpublished = observe(&pool, &pod, &[pooled("s", 1), pooled("next", 0)]);
    let waiting = plan_at(&unpublished, NOW);
    assert_eq!(described(&waiting), [""; 0]);
    assert_eq!(
        described(&plan_at(&unpublished, waiting.deadline().unwrap())),
        ["update Pod a"]
    );

    assert_eq!(
        writes(&pool, &pod, &[]),
        ["delete Pod a"],
        "the pod was not deleted although its holder vanished before the pod was marked"
    );
    assert_eq!(
        written(
            &plan(&pool, &[held_pod("a", "s")], &[pooled("s", 1)]),
            LEDGER
        ),
        json!({"epoch": 0})
    );
}

#[test]
fn marking_waits_a_while_for_other_sandboxes_to_publish_their_pods() {
    let grant = |name: &str, pod: &str, age: i64| json!({"name": name, "at": NOW.as_second() - age, "pods": {pod: 0}});
    let counts = drover_api::sandbox::BatchSandboxStatus {
        phase: Some(drover_api::sandbox::SandboxPhase::Succeed),
        ..Default::default()
    };
    let served = merged(
        listing(pooled("s", 1), STATUS, &["a"]),
        json!({"status": counts}),
    );
    let writes = |ages: [i64; 2]| {
        let grants = json!({"grants": {"s-uid": grant("s", "a", ages[0]), "t-uid": grant("t", "b", ages[1])}});
        let pool = annotated(pool([0, 9, 0, 9]), LEDGER, grants);
        writes(
            &pool,
            &[pool_pod("a"), pool_pod("b")],
            &[served.clone(), pooled("t", 1)],
        )
    };
    assert_eq!(writes([0, 0]), [""; 0]);
    assert_eq!(writes([10, 0]), ["update Pod a"]);
    assert_eq!(writes([0, 10]), ["update Pod a", "update Pod b"]);
}

#[test]
fn the_older_of_two_sandboxes_that_list_a_pod_adopts_it_unless_it_has_released_it() {
    let lists = |name, created: &str| {
        listing(
            merged(
                pooled(name, 1),
                json!({"metadata": {"creationTimestamp": created}}),
            ),
            STATUS,
            &["a"],
        )
    };
    let (newer, older) = (
        lists("newer", "1970-01-01T00:00:02Z"),
        lists("older", "1970-01-01T00:00:01Z"),
    );
    let holder = |pod: Value, older: Value| {
        written(
            &plan(&pool([0, 9, 0, 1]), &[pod], &[newer.clone(), older]),
            "drover.dev/holder",
        )["name"]
            .take()
    };
    assert_eq!(holder(pool_pod("a"), older.clone()), "older");
    assert_eq!(
        holder(pool_pod("a"), listing(older.clone(), RELEASED, &["a"])),
        "newer"
    );
    assert_eq!(
        holder(
            pool_pod("a"),
            annotated(older.clone(), RELEASE, json!("garbled"))
        ),
        "newer"
    );
    let recycled = merged(
        pool_pod("a"),
        json!({"metadata": {"annotations": {"drover.dev/last-holder": "older-uid"}}}),
    );
    assert_eq!(holder(recycled, older), "newer");
}

#[test]
fn a_pod_is_recycled_only_once_its_holder_has_released_it_and_stopped_its_task() {
    let releasing = |name| listing(listing(pooled(name, 1), STATUS, &["a"]), RELEASE, &["a"]);
    let stopped = |name| {
        annotated(
            releasing(name),
            "drover.dev/state",
            json!({"uid": format!("{name}-uid"), "stopped": [0]}),
        )
    };
    let with_tasks = merged(
        terminating(releasing("s")),
        json!({"metadata": {"finalizers": [drover_api::sandbox::TASK_FINALIZER]}}),
    );
    let pod = [held_pod("a", "s")];
    let published = annotated(
        terminating(pooled("s", 1)),
        drover_api::sandbox::ENDPOINTS_ANNOTATION,
        json!(["10.0.0.97"]),
    );
    for sandboxes in [
        &[releasing("s")][..],
        &[with_tasks],
        &[published],
        &[pooled("s", 1), stopped("other")],
    ] {
        assert_eq!(writes(&recycling("Delete"), &pod, sandboxes), [""; 0]);
    }
    assert_eq!(
        writes(&recycling("Delete"), &pod, &[stopped("s")]),
        ["delete Pod a"]
    );
    assert_eq!(
        writes(&recycling("Noop"), &pod, &[stopped("s")]),
        ["update Pod a"]
    );
    assert_eq!(writes(&recycling("Noop"), &pod, &[]), ["delete Pod a"]);
}

#[test]
fn a_restart_is_keyed_by_uid_waits_for_each_attempt_and_gives_up() {
    const RECORD: &str = "sandbox.opensandbox.io/restart-record";
    let (pool, deleted) = (recycling("Restart"), [terminating(pooled("s", 1))]);
    let recorded = |uid: &str, container: &str, attempt: i32| {
        let record = json!({"id": "s", "uid": uid, "startTime": NOW.to_string(), "lastRetryTime": NOW.to_string(), "containers": {"c": container}, "retryCount": attempt});
        observe(
            &pool,
            &[annotated(held_pod("a", "s"), RECORD, record)],
            &deleted,
        )
    };
    let of_earlier_holder = recorded("earlier-uid", "0", 1);
    assert_eq!(
        written(&plan_at(&of_earlier_holder, NOW), RECORD)["containers"],
        json!({"c": "1"})
    );
    assert_eq!(recycle::restart_attempts(&of_earlier_holder), []);

    let due = NOW + SignedDuration::from_secs(30);
    for (attempt, then) in [(2, "update Pod a"), (3, "delete Pod a")] {
        let observed = recorded("s-uid", "1", attempt);
        assert_eq!(
            plan_at(&observed, NOW).tasks::<Restarter>()[0].1.command,
            ["kill", "1"]
        );
        assert_eq!(
            (
                plan_at(&observed, NOW).deadline(),
                described(&plan_at(&observed, due))
            ),
            (Some(due), vec![then.into()])
        );
    }
    let mut restarted = recorded("s-uid", "0", 1);
    assert_eq!(
        written(&plan_at(&restarted, NOW), "drover.dev/holder"),
        Value::Null
    );
    let running = recycle::restart_attempts(&recorded("s-uid", "1", 1));
    restarted.running_restarts.extend(running.clone());
    let while_running = plan_at(&restarted, NOW);
    assert_eq!(
        (
            described(&while_running),
            while_running.tasks::<Restarter>()
        ),
        (vec![], &running[..])
    );
    assert_eq!(
        writes(
            &pool,
            &[merged(
                held_pod("a", "s"),
                json!({"status": {"phase": "Pending"}})
            )],
            &deleted
        ),
        ["delete Pod a"]
    );
}

#[test]
fn an_update_takes_all_unready_pods_and_ready_ones_within_its_budget() {
    let old = |pod| {
        merged(
            pod,
            json!({"metadata": {"labels": {REVISION_LABEL: "old"}}}),
        )
    };
    let pool = merged(
        unlimited([0, 9, 0, 9]),
        json!({"spec": {"updateStrategy": {"maxUnavailable": 2}}}),
    );
    let pods = [
        old(pool_pod("a")),
        old(pool_pod("b")),
        old(unready("c")),
        old(held_pod("d", "s")),
    ];
    assert_eq!(
        writes(&pool, &pods, &[pooled("s", 1)]),
        ["delete Pod c", "delete Pod a", "create *", "create *"]
    );
    let broken = merged(
        pool,
        json!({"spec": {"template": {"spec": {"containers": []}}}}),
    );
    assert_eq!(writes(&broken, &pods, &[pooled("s", 1)]), [""; 0]);
}

#[test]
fn a_new_pod_keeps_its_name_across_retries_and_avoids_the_name_of_a_terminating_pod() {
    let marked =
        json!({"spec": {"template": {"metadata": {"annotations": {"drover.dev/holder": "x"}}}}});
    let pool = merged(unlimited([2, 2, 0, 9]), marked);
    let first = plan(&pool, &[], &[]);
    let made: Vec<_> = first
        .writes()
        .map(|write| &write.body()["metadata"])
        .collect();
    assert_eq!(made[0]["annotations"].get("drover.dev/holder"), None);
    let name = |position: usize| made[position]["name"].as_str().unwrap();
    assert_eq!(
        described(&plan(&pool, &[unready(name(1))], &[])),
        [format!("create Pod {}", name(0))]
    );
    assert_eq!(
        written(&plan(&pool, &[terminating(unready(name(0)))], &[]), LEDGER),
        json!({"epoch": 1})
    );
}

#[test]
fn a_stalled_template_without_a_pod_is_not_exempt_when_the_record_is_lost() {
    let is_exempt = |conditions: &Value, pods: &[Value]| {
        let mut pool = merged(
            pool([1, 1, 0, 9]),
            json!({"metadata": {"annotations": null}}),
        );
        let revision = observe(&pool, &[], &[]).revision;
        pool["status"] = json!(drover_api::sandbox::PoolStatus {
            revision,
            ..Default::default()
        });
        pool["status"]["conditions"] = conditions.clone();
        !observe(&pool, pods, &[])
            .missing_template_record()
            .unwrap()
            .exempt_pod_template_hash
            .is_empty()
    };
    let stalled = json!([{"type": "Stalled", "status": "True", "reason": "UnknownField"}]);
    let old = merged(
        pool_pod("a"),
        json!({"metadata": {"labels": {REVISION_LABEL: "old"}}}),
    );
    assert!(!is_exempt(&stalled, &[old]));
    assert!(is_exempt(&stalled, &[pool_pod("a")]));
    assert!(is_exempt(&json!([]), &[]));
}

#[test]
fn an_ended_pod_that_still_runs_counts_against_pool_max_and_passes_on_its_failures() {
    const FAILURES: &str = "drover.dev/failed-predecessors";
    let ended = json!({
        "metadata": {"creationTimestamp": (NOW - SignedDuration::from_secs(60)).to_string()},
        "spec": {"restartPolicy": "Never"},
        "status": {"containerStatuses": [{"name": "c", "state": {"terminated": {"exitCode": 1}}}]},
    });
    let ended = [annotated(merged(unready("a"), ended), FAILURES, json!(2))];
    let pool = unlimited([1, 1, 0, 1]);
    let pool = annotated(
        pool.clone(),
        LEDGER,
        written(&plan(&pool, &ended, &[]), LEDGER),
    );
    assert_eq!(writes(&pool, &ended, &[]), ["delete Pod a"]);
    assert!(!writes(&pool, &ended.map(terminating), &[]).contains(&"create *".into()));
    assert_eq!(written(&plan(&pool, &[], &[]), FAILURES), 3);
    assert_eq!(
        written(&plan(&pool, &[unready("b")], &[]), LEDGER),
        json!({"epoch": 0})
    );
}

#[test]
fn by_default_an_outdated_pod_goes_only_once_its_replacement_is_ready() {
    const REPLACES: &str = "drover.dev/replaces";
    let old = merged(
        pool_pod("a"),
        json!({"metadata": {"labels": {REVISION_LABEL: "old"}}}),
    );
    let pool = pool([1, 1, 0, 9]);
    let first = plan(&pool, std::slice::from_ref(&old), &[]);
    let made: Vec<_> = first
        .writes()
        .map(|write| &write.body()["metadata"]["annotations"][REPLACES])
        .collect();
    assert_eq!(made, ["a"]);

    let with_old_pod = |new: Value| {
        [
            old.clone(),
            merged(new, json!({"metadata": {"annotations": {REPLACES: "a"}}})),
        ]
    };
    assert_eq!(writes(&pool, &with_old_pod(unready("b")), &[]), [""; 0]);
    assert_eq!(
        writes(&pool, &with_old_pod(pool_pod("b")), &[]),
        ["delete Pod a"]
    );

    // A replacement that ends is made again, and the next one waits longer.
    let ended = with_old_pod(merged(unready("b"), json!({"status": {"phase": "Failed"}})));
    let pool = annotated(
        pool.clone(),
        LEDGER,
        written(&plan(&pool, &ended, &[]), LEDGER),
    );
    assert_eq!(writes(&pool, &ended, &[]), ["delete Pod b"]);
    assert_eq!(
        written(&plan(&pool, &[old], &[]), "drover.dev/failed-predecessors"),
        1
    );
}

#[test]
fn an_ended_pod_stays_until_its_holder_has_stored_how_its_task_died() {
    let ended = [merged(
        held_pod("a", "s"),
        json!({"status": {"phase": "Failed"}}),
    )];
    let with_task = merged(
        pooled("s", 1),
        json!({"metadata": {"finalizers": [drover_api::sandbox::TASK_FINALIZER]}}),
    );
    let deletes = |sandbox: Value| {
        writes(&pool([0, 0, 0, 9]), &ended, &[sandbox]).contains(&"delete Pod a".into())
    };
    assert!(!deletes(listing(with_task.clone(), STATUS, &["a"])));
    assert!(deletes(with_task) && deletes(listing(pooled("s", 1), STATUS, &["a"])));
}
